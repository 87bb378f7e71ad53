//! Finds the places in a text where the newest tokens of a history occur.

use std::collections::HashMap;
use std::iter::successors;
use std::num::NonZeroUsize;

use crate::Token;

/// A look-up visits this many of the newest occurrences, and compares this many tokens at each, so
/// its time does not grow with the text.
const MAX_MATCHES: usize = 32;
pub(super) const MAX_MATCH_LEN: usize = 32;

/// A place where the `len` tokens before `rest` equal the newest ones.
#[derive(Clone, Copy)]
pub(super) struct Match<'a> {
    pub(super) len: usize,
    pub(super) rest: &'a [Token],
}

/// Hash chains over a text that only grows. They link the positions that follow the same `n` tokens.
#[derive(Debug)]
pub(super) struct Index {
    n: usize,
    newest: HashMap<u64, NonZeroUsize>,
    /// For each position, the one before it in its chain.
    previous: Vec<Option<NonZeroUsize>>,
}

impl Index {
    pub(super) fn new(n: usize) -> Self {
        Self { n, newest: HashMap::new(), previous: Vec::new() }
    }

    /// Catches up with `text`. New positions before `first` are left out, so nothing is copied from them.
    pub(super) fn extend(&mut self, text: &[Token], first: usize) {
        for position in self.previous.len()..text.len() {
            let entry = hash(&text[..position], self.n).zip(NonZeroUsize::new(position));
            let entry = entry.filter(|_| position >= first);
            self.previous.push(entry.and_then(|(hash, position)| self.newest.insert(hash, position)));
        }
    }

    /// The places in `text` where `n` or more of the last tokens of `history` occur, newest first.
    pub(super) fn matches<'a>(&self, text: &'a [Token], history: &[Token]) -> Vec<Match<'a>> {
        let newest = hash(history, self.n).and_then(|hash| self.newest.get(&hash).copied());
        let measure = |position: NonZeroUsize| {
            let (before, rest) = text.split_at(position.get());
            let pairs = before.iter().rev().zip(history.iter().rev());
            Match { len: pairs.take(MAX_MATCH_LEN).take_while(|(a, b)| a == b).count(), rest }
        };
        let positions = successors(newest, |position| self.previous[position.get()]);
        positions.take(MAX_MATCHES).map(measure).filter(|found| found.len >= self.n).collect()
    }
}

/// Of the last `n` tokens, if there are as many.
fn hash(tokens: &[Token], n: usize) -> Option<u64> {
    let ngram = &tokens[tokens.len().checked_sub(n)?..];
    Some(ngram.iter().fold(0, |hash, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}
