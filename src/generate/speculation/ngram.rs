//! Drafts that copy what followed the same tokens earlier.

use std::collections::HashMap;
use std::iter::successors;

use super::frontier::{Frontier, Guess};
use super::{Draft, Drafter, Speculation};
use crate::constraint::Constraint;
use crate::{Chain, Context, Error, Result, Token};

/// A look-up visits this many of the newest occurrences, and compares this many tokens at each, so
/// its time does not grow with the history.
const MAX_MATCHES: usize = 32;
const MAX_MATCH_LEN: usize = 32;

/// Looks the newest tokens up in the prompt and the output, and guesses that the same follows again.
///
/// It needs no second model, and suits edits, quotations and repetitive formats.
#[derive(Debug)]
pub struct NgramDrafter {
    min_match: usize,
    indices: Vec<Index>,
}

impl Default for NgramDrafter {
    fn default() -> Self {
        Self { min_match: 2, indices: Vec::new() }
    }
}

impl NgramDrafter {
    /// How many tokens must match, from 1 to 32 (2). Longer matches always count for more.
    #[must_use]
    pub fn min_match(mut self, n: usize) -> Self {
        self.min_match = n;
        self
    }
}

impl Drafter for NgramDrafter {
    fn attach(&mut self, _: &Context, _: &Speculation, n_slots: usize) -> Result<()> {
        if !(1..=MAX_MATCH_LEN).contains(&self.min_match) {
            return Err(Error::invalid(
                "min_match",
                self.min_match,
                format!("must be from 1 to {MAX_MATCH_LEN}"),
            ));
        }
        self.indices.resize_with(n_slots, Index::default);
        Ok(())
    }

    fn begin(&mut self, slot: usize, _: &[Token], _: &Chain, _: Option<&dyn Constraint>) -> Result<()> {
        self.indices[slot] = Index::default();
        Ok(())
    }

    fn draft(&mut self, drafts: &mut [Draft<'_>]) -> Result<()> {
        for draft in drafts {
            let history = draft.history();
            let mut frontier = Frontier::new();
            frontier
                .offer(continuations(history, &self.indices[draft.slot()].matches(history, self.min_match)));
            while let Some((_, _, guess)) = frontier.grow(draft) {
                frontier.offer(continuations(history, &guess.state));
            }
        }
        Ok(())
    }
}

/// The `len` tokens before `end` equal the newest ones.
#[derive(Clone, Copy)]
struct Match {
    end: usize,
    len: usize,
}

/// Hash chains over the n-grams of one history.
#[derive(Debug, Default)]
struct Index {
    newest: HashMap<u64, usize>,
    /// For the n-gram that starts at each position, the start of the last one with the same hash.
    previous: Vec<Option<usize>>,
}

impl Index {
    /// Catches up with `history`, and finds its last `n` or more tokens earlier in it, newest first.
    fn matches(&mut self, history: &[Token], n: usize) -> Vec<Match> {
        for (start, ngram) in history.windows(n).enumerate().skip(self.previous.len()) {
            let hash =
                ngram.iter().fold(0u64, |hash, &t| (hash ^ u64::from(t)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            self.previous.push(self.newest.insert(hash, start));
        }
        let starts = successors(self.previous.last().copied().flatten(), |&start| self.previous[start]);
        let measure = |end: usize| {
            let pairs = history[..end].iter().rev().zip(history.iter().rev());
            Match { end, len: pairs.take(MAX_MATCH_LEN).take_while(|(a, b)| a == b).count() }
        };
        starts.take(MAX_MATCHES).map(|start| measure(start + n)).filter(|found| found.len >= n).collect()
    }
}

/// The tokens that follow `matches`, each with the matches that it prolongs.
fn continuations(history: &[Token], matches: &[Match]) -> Vec<Guess<Vec<Match>>> {
    // Each matching token doubles a match's vote.
    let vote = |found: &Match| (found.len.min(MAX_MATCH_LEN) as f32).exp2();
    let mut guesses: Vec<Guess<Vec<Match>>> = Vec::new();
    let mut total = 0.0;
    for found in matches {
        let Some(&token) = history.get(found.end) else { continue };
        let i = guesses.iter().position(|guess| guess.token == token).unwrap_or_else(|| {
            guesses.push(Guess { token, probability: 0.0, state: Vec::new() });
            guesses.len() - 1
        });
        guesses[i].probability += vote(found);
        guesses[i].state.push(Match { end: found.end + 1, len: found.len + 1 });
        total += vote(found);
    }
    for guess in &mut guesses {
        let longest = guess.state.iter().map(|found| found.len).max().unwrap_or(0) as f32;
        guess.probability *= (longest - 1.0) / (longest + 1.0) / total;
    }
    guesses
}
