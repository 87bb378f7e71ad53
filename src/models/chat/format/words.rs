//! Compares and cuts renderings by whole words. Compared by bytes, `<tool_call>` and `<think>` would seem to share
//! `<t`.

use std::ops::Range;

use crate::models::chat::controls::Controls;

/// Whether `text` is like `<tool_call>`, `<|end|>` or `[TOOL_CALLS]`.
pub(in crate::models::chat) fn is_tag(text: &str) -> bool {
    tag_len(text) == Some(text.len())
}

/// The length of the tag that `text` starts with, if it starts with one.
fn tag_len(text: &str) -> Option<usize> {
    let (close, fits): (_, fn(char) -> bool) = match text.chars().next()? {
        '<' => ('>', |c| !matches!(c, '<' | '>' | '\n')),
        '[' => (']', |c| c.is_ascii_uppercase() || matches!(c, '_' | '/' | ' ')),
        _ => return None,
    };
    let inside = text[1..].find(|c| !fits(c)).filter(|&len| len >= 3)?;
    text[1 + inside..].starts_with(close).then_some(inside + 2)
}

/// Splits text into words. A word is a tag, a marker token's name, a run of letters and digits, or any other character.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    pub markers: &'a Controls,
}

impl Words<'_> {
    fn marker_len(self, text: &str) -> Option<usize> {
        tag_len(text).or_else(|| self.markers.longest_at(text).map(|(_, len)| len))
    }

    pub(super) fn split(self, mut text: &str) -> Vec<&str> {
        let mut words = Vec::new();
        while let Some(first) = text.chars().next() {
            let run = text.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(text.len());
            let word;
            (word, text) = text.split_at(self.marker_len(text).unwrap_or(run.max(first.len_utf8())));
            words.push(word);
        }
        words
    }

    /// Where the tags and marker tokens in `text` are.
    pub(super) fn tags(self, text: &str) -> Vec<Range<usize>> {
        let mut end = 0;
        let tags = self.split(text).into_iter().filter_map(|word| {
            end += word.len();
            self.marker_len(word).map(|_| end - word.len()..end)
        });
        tags.collect()
    }

    pub(super) fn first_tag(self, text: &str) -> Option<Range<usize>> {
        self.tags(text).into_iter().next()
    }

    /// The length in bytes of the words that both texts start with.
    pub(super) fn common_start(self, a: &str, b: &str) -> usize {
        common(self.split(a).into_iter().zip(self.split(b)))
    }

    /// The length in bytes of the words that both texts end with.
    pub(super) fn common_end(self, a: &str, b: &str) -> usize {
        common(self.split(a).into_iter().rev().zip(self.split(b).into_iter().rev()))
    }
}

fn common<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> usize {
    pairs.take_while(|(a, b)| a == b).map(|(word, _)| word.len()).sum()
}

/// What follows the first `word` in `text`.
pub(super) fn after<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    Some(text.split_once(word)?.1)
}

/// What precedes the first `word` in `text`.
pub(super) fn before<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    Some(text.split_once(word)?.0)
}

pub(super) fn between<'a>(text: &'a str, first: &str, second: &str) -> Option<&'a str> {
    before(after(text, first)?, second)
}

/// The whitespace that `text` starts with.
pub(super) fn blanks(text: &str) -> &str {
    &text[..text.len() - text.trim_start().len()]
}
