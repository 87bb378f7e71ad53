//! A request's stop strings as one automaton, which all its samples share.

use std::collections::HashMap;

/// A state of the automaton: the longest prefix of any stop string that the text ends in. The default is the empty
/// prefix.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Prefix(u32);

/// What the automaton knows about one prefix.
#[derive(Clone, Copy, Default)]
struct PrefixNode {
    len: u32,
    /// The longest shorter prefix that this one ends in.
    fallback: Prefix,
    /// The index of the longest stop string that this prefix ends in.
    stop: Option<u32>,
}

/// Aho and Corasick's automaton. The crate of that name does not tell how much text to hold back, and
/// its size can grow with the square of the input.
pub(super) struct Stops {
    strings: Vec<String>,
    prefixes: Vec<PrefixNode>,
    /// The edges of the trie: the prefix that a prefix becomes with one more byte.
    longer: HashMap<(Prefix, u8), Prefix>,
}

impl Stops {
    /// The strings together must be shorter than 4 GiB.
    pub(super) fn new(strings: &[String]) -> Self {
        let mut stops =
            Self { strings: strings.to_vec(), prefixes: vec![PrefixNode::default()], longer: HashMap::new() };
        // All strings grow a byte at a time, so that a fallback is complete before anything needs it.
        let mut growing: Vec<_> =
            (0..).zip(strings).map(|(index, string)| (index, Prefix::default(), string.as_bytes())).collect();
        while !growing.is_empty() {
            growing.retain_mut(|(index, prefix, rest)| {
                let Some(&byte) = rest.split_off_first() else { return false };
                *prefix = stops.extend(*prefix, byte);
                if rest.is_empty() {
                    stops.prefixes[prefix.0 as usize].stop = Some(*index);
                }
                true
            });
        }
        stops
    }

    /// Returns the prefix that is `prefix` followed by `byte`, and adds it to the trie if it is new.
    fn extend(&mut self, prefix: Prefix, byte: u8) -> Prefix {
        let PrefixNode { len, fallback, .. } = self.node(prefix);
        let fallback = if len == 0 { prefix } else { self.next(fallback, byte) };
        let node = PrefixNode { len: len + 1, fallback, stop: self.node(fallback).stop };
        *self.longer.entry((prefix, byte)).or_insert_with(|| {
            self.prefixes.push(node);
            Prefix(self.prefixes.len() as u32 - 1)
        })
    }

    fn node(&self, prefix: Prefix) -> PrefixNode {
        self.prefixes[prefix.0 as usize]
    }

    /// The state after `byte`.
    pub(super) fn next(&self, mut prefix: Prefix, byte: u8) -> Prefix {
        loop {
            match self.longer.get(&(prefix, byte)) {
                Some(&longer) => return longer,
                None if prefix == Prefix::default() => return prefix,
                None => prefix = self.node(prefix).fallback,
            }
        }
    }

    /// The length of `prefix`, which is how many bytes of the text must be held back.
    pub(super) fn len(&self, prefix: Prefix) -> usize {
        self.node(prefix).len as usize
    }

    /// The longest stop string that `prefix` ends in.
    pub(super) fn completed(&self, prefix: Prefix) -> Option<&str> {
        Some(&self.strings[self.node(prefix).stop? as usize])
    }
}
