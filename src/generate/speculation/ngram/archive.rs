//! The outputs of finished samples, kept for later ones to draft from.

use std::mem;

use super::index::{MAX_MATCH_LEN, Match, NgramIndex};
use crate::Token;

/// Stands before each entry. No model has this token, so neither a match nor a draft runs across it.
pub(super) const SEPARATOR: Token = Token::MAX;

/// The smallest capacity, at which each half still holds a separator, the end of a prompt, and some output.
pub(super) const MIN_CAPACITY: usize = 4 * MAX_MATCH_LEN;

/// N-grams of this length get a second index. A short n-gram such as `": "` occurs more often than a look-up visits,
/// which would hide a long match in an older output.
const LONG_MATCH: usize = 8;

/// Holds a bounded number of tokens in two halves. When the newer half is full, the older is dropped.
#[derive(Debug)]
pub(super) struct Archive {
    half_capacity: usize,
    min_match: usize,
    newer: ArchiveHalf,
    older: ArchiveHalf,
}

impl Archive {
    /// `capacity` is at least [`MIN_CAPACITY`].
    pub(super) fn new(capacity: usize, min_match: usize) -> Self {
        let (newer, older) = (ArchiveHalf::new(min_match), ArchiveHalf::new(min_match));
        Self { half_capacity: capacity / 2, min_match, newer, older }
    }

    /// Keeps `output`, or as much of its start as fits in a half. The end of the prompt is kept too, so
    /// that the output's first tokens can be found, but is never drafted.
    pub(super) fn add(&mut self, prompt: &[Token], output: &[Token]) {
        let lead = &prompt[prompt.len().saturating_sub(MAX_MATCH_LEN)..];
        let output = &output[..output.len().min(self.half_capacity - 1 - lead.len())];
        if self.newer.text.len() + 1 + lead.len() + output.len() > self.half_capacity {
            self.older = mem::replace(&mut self.newer, ArchiveHalf::new(self.min_match));
        }
        self.newer.add(lead, output);
    }

    /// The places where the last tokens of `history` occur.
    pub(super) fn matches(&self, history: &[Token]) -> Vec<Match<'_>> {
        [&self.newer, &self.older].into_iter().flat_map(|half| half.matches(history)).collect()
    }
}

/// A series of entries, each made of a separator, the end of a prompt and an output.
#[derive(Debug)]
struct ArchiveHalf {
    text: Vec<Token>,
    /// One index for each n-gram length, longest first. A look-up uses the first that has a match.
    indices: Vec<NgramIndex>,
}

impl ArchiveHalf {
    fn new(min_match: usize) -> Self {
        let lengths = (LONG_MATCH > min_match).then_some(LONG_MATCH).into_iter().chain([min_match]);
        Self { text: Vec::new(), indices: lengths.map(NgramIndex::new).collect() }
    }

    fn add(&mut self, lead: &[Token], output: &[Token]) {
        self.text.push(SEPARATOR);
        self.text.extend(lead);
        let first = self.text.len();
        self.text.extend(output);
        for index in &mut self.indices {
            index.extend(&self.text, first);
        }
    }

    fn matches(&self, history: &[Token]) -> Vec<Match<'_>> {
        let mut found = self.indices.iter().map(|index| index.matches(&self.text, history));
        found.find(|matches| !matches.is_empty()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The token after each match.
    fn next(archive: &Archive, history: &[Token]) -> Vec<Token> {
        archive.matches(history).iter().map(|found| found.rest[0]).collect()
    }

    #[test]
    fn a_prompt_leads_to_its_output_and_is_not_copied() {
        let mut archive = Archive::new(MIN_CAPACITY, 2);
        archive.add(&[1, 2, 3, 4], &[5, 6]);
        assert_eq!(next(&archive, &[3, 4]), [5]);
        assert_eq!(next(&archive, &[4, 5]), [6]);
        assert!(next(&archive, &[1, 2]).is_empty() && next(&archive, &[2, 3]).is_empty());
    }

    #[test]
    fn a_long_match_is_found_behind_many_short_ones() {
        let mut archive = Archive::new(10_000, 2);
        archive.add(&[0], &[1, 2, 3, 4, 5, 6, 7, 8, 9]);
        (0..100).for_each(|_| archive.add(&[0], &[7, 8, 0]));
        assert_eq!(next(&archive, &[1, 2, 3, 4, 5, 6, 7, 8]), [9]);
    }

    #[test]
    fn it_keeps_the_newest_outputs_within_its_capacity() {
        let mut archive = Archive::new(MIN_CAPACITY, 2);
        for i in 1..300 {
            let (prompt, output) = (vec![i; 2 + i as usize % 50], vec![0; 1 + i as usize % 90]);
            archive.add(&prompt, &output);
            assert!(archive.newer.text.len() + archive.older.text.len() <= MIN_CAPACITY);
            assert_eq!(next(&archive, &[i, i]), [0]);
            assert_eq!(next(&archive, &[i - 1, i - 1]).is_empty(), i == 1);
        }
        assert!(next(&archive, &[200, 200]).is_empty());
    }
}
