//! Finds the places in a text where the newest tokens of a history occur.

use std::collections::HashMap;
use std::iter::successors;
use std::num::NonZeroUsize;

use crate::Token;

/// A look-up visits at most this many occurrences, newest first, so that its time does not grow with the text.
const MAX_MATCHES: usize = 32;
/// A look-up compares at most this many tokens at each occurrence.
pub(super) const MAX_MATCH_LEN: usize = 32;

/// A place in a text where the `len` tokens before `rest` equal the last tokens of the history.
#[derive(Clone, Copy)]
pub(super) struct Match<'a> {
    pub(super) len: usize,
    pub(super) rest: &'a [Token],
}

/// An index of a text that only grows. Positions that follow the same `n` tokens are linked in a hash chain.
#[derive(Debug)]
pub(super) struct NgramIndex {
    n: usize,
    /// For the hash of each n-gram, the position after its newest occurrence.
    newest: HashMap<u64, NonZeroUsize>,
    /// For each position, the one before it in its chain.
    previous: Vec<Option<NonZeroUsize>>,
}

impl NgramIndex {
    pub(super) fn new(n: usize) -> Self {
        Self { n, newest: HashMap::new(), previous: Vec::new() }
    }

    /// Indexes the positions that `text` has gained. Those before `first` are skipped, so no draft starts from them.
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

/// The hash of the last `n` tokens, or `None` if there are fewer.
fn hash(tokens: &[Token], n: usize) -> Option<u64> {
    let ngram = &tokens[tokens.len().checked_sub(n)?..];
    Some(ngram.iter().fold(0, |hash, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}
