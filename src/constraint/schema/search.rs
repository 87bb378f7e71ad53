//! Finds out whether some string meets several demands at once, and whether masks for such strings are affordable.
//!
//! Under an intersection of regular expressions, the lexer searches for a completion from every new state. That search
//! is blind, and can go on for as long as a `maxLength` allows. So its cost is measured here on a few pseudo-random
//! strings, while the schema can still be refused. The work is done by derivre, llguidance's regex engine, which counts
//! it as *fuel*.

use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};
use llguidance::derivre::{AlphabetInfo, ExprRef, RegexAst, RegexBuilder};

use super::TooCostly;

/// The fuel for one search. It is a quarter of a mask's default, since the real lexer must also handle escapes.
const SEARCH_FUEL: u64 = 500_000;
/// The fuel for all searches of [`StringSearch::check_mask_cost`] together.
const TRIAL_FUEL: u64 = 6_000_000;
/// The fuel that counts as one unit of a schema's work.
const FUEL_PER_WORK: u64 = 10;

/// How many strings are tried.
const N_STRINGS: usize = 4;
/// The most characters in each string.
const N_CHARACTERS: usize = 48;
/// How many different next states are looked for at each character.
const N_SUCCESSORS: usize = 6;

/// An intersection of regular expressions, with derivre's caches for searching it.
pub(super) struct StringSearch {
    exprs: ExprSet,
    derivatives: DerivCache,
    relevance: RelevanceCache,
    start: ExprRef,
}

impl StringSearch {
    /// Asks `question` about the strings that meet all `demands`, and adds what that took to `work`.
    pub(super) fn run<T>(
        demands: Vec<RegexAst>,
        work: &mut usize,
        question: impl FnOnce(&mut Self) -> Result<T, TooCostly>,
    ) -> Result<T, TooCostly> {
        let mut builder = RegexBuilder::new();
        let start = builder.mk(&RegexAst::And(demands)).map_err(|_| TooCostly)?;
        // This prepares the expressions in the same way as the lexer does.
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

    /// Generates a few strings as a model might, and fails if the searches along the way cost too much.
    pub(super) fn check_mask_cost(&mut self) -> Result<(), TooCostly> {
        let mut random = 0u32;
        for _ in 0..N_STRINGS {
            let mut state = self.start;
            for _ in 0..N_CHARACTERS {
                // A linear congruential generator with a fixed seed, so that a schema always gets the same verdict.
                random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                let nexts = self.successors(state, random)?;
                let Some(&next) = nexts.get((random >> 8) as usize % nexts.len().max(1)) else { break };
                state = next;
            }
        }
        Ok(())
    }

    /// Some of the states that one more character leads to, and that can be completed.
    fn successors(&mut self, state: ExprRef, random: u32) -> Result<Vec<ExprRef>, TooCostly> {
        let mut nexts = Vec::new();
        // A random start and an odd stride visit each ASCII character once.
        for character in (0..128).map(|i| ((random >> 25) + i * (random >> 18 | 1)) as u8 % 128) {
            let next = self.derivatives.derivative(&mut self.exprs, state, character);
            if !nexts.contains(&next) && self.can_complete(next)? {
                nexts.push(next);
            }
            if nexts.len() == N_SUCCESSORS {
                break;
            }
        }
        if self.exprs.cost() > TRIAL_FUEL { Err(TooCostly) } else { Ok(nexts) }
    }
}
