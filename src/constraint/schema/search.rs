//! Whether some string meets several demands at once, and whether masks can afford to ask.
//!
//! Under an intersection, the lexer searches for a completion from every new state. That search is blind,
//! and can wander for as long as a `maxLength` allows. So its cost is tried out here, on a few random
//! strings, while the schema can still be refused.

use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};
use llguidance::derivre::{AlphabetInfo, ExprRef, RegexAst, RegexBuilder};

use super::TooCostly;

/// derivre's fuel for one search: a quarter of what a mask has by default, since escapes add to it there.
const SEARCH_FUEL: u64 = 500_000;
const TRIAL_FUEL: u64 = 6_000_000;
/// The fuel that counts as one unit of a schema's work.
const FUEL_PER_WORK: u64 = 10;

const N_STRINGS: usize = 4;
const N_CHARACTERS: usize = 48;
/// How many ways on are searched at each character.
const N_BRANCHES: usize = 6;

pub(super) struct Search {
    exprs: ExprSet,
    derivatives: DerivCache,
    relevance: RelevanceCache,
    start: ExprRef,
}

impl Search {
    /// Asks `question` about the strings that meet all `demands`, and adds what that took to `work`.
    pub(super) fn run<T>(
        demands: Vec<RegexAst>,
        work: &mut usize,
        question: impl FnOnce(&mut Self) -> Result<T, TooCostly>,
    ) -> Result<T, TooCostly> {
        let mut builder = RegexBuilder::new();
        let start = builder.mk(&RegexAst::And(demands)).map_err(|_| TooCostly)?;
        // This readies the expressions as the lexer does.
        let (_, exprs, starts) = AlphabetInfo::from_exprset(builder.into_exprset(), &[start]);
        let mut search = Self {
            exprs,
            derivatives: DerivCache::new(),
            relevance: RelevanceCache::new(),
            start: starts[0],
        };
        let answer = question(&mut search);
        *work += (search.exprs.cost() / FUEL_PER_WORK) as usize;
        answer
    }

    pub(super) fn is_empty(&mut self) -> Result<bool, TooCostly> {
        Ok(!self.can_complete(self.start)?)
    }

    fn can_complete(&mut self, state: ExprRef) -> Result<bool, TooCostly> {
        self.relevance.is_non_empty_limited(&mut self.exprs, state, SEARCH_FUEL).map_err(|_| TooCostly)
    }

    /// Spells a few strings, the same ones each time.
    pub(super) fn try_out(&mut self) -> Result<(), TooCostly> {
        let mut random = 0u32;
        for _ in 0..N_STRINGS {
            let mut state = self.start;
            for _ in 0..N_CHARACTERS {
                random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                let nexts = self.ways_on(state, random)?;
                let Some(&next) = nexts.get((random >> 8) as usize % nexts.len().max(1)) else { break };
                state = next;
            }
        }
        Ok(())
    }

    /// Some of the states that one more character leads to, and that can be completed.
    fn ways_on(&mut self, state: ExprRef, random: u32) -> Result<Vec<ExprRef>, TooCostly> {
        let mut nexts = Vec::new();
        // With an odd stride, this is each ASCII character once.
        for character in (0..128).map(|i| ((random >> 25) + i * (random >> 18 | 1)) as u8 % 128) {
            let next = self.derivatives.derivative(&mut self.exprs, state, character);
            if !nexts.contains(&next) && self.can_complete(next)? {
                nexts.push(next);
            }
            if nexts.len() == N_BRANCHES {
                break;
            }
        }
        if self.exprs.cost() > TRIAL_FUEL { Err(TooCostly) } else { Ok(nexts) }
    }
}
