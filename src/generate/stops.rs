//! A request's stop strings as one automaton, which all its samples share.

use std::collections::HashMap;

/// How much of some stop string the text ends in.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Prefix(u32);

#[derive(Clone, Copy, Default)]
struct Facts {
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
    prefixes: Vec<Facts>,
    longer: HashMap<(Prefix, u8), Prefix>,
}

impl Stops {
    /// The strings together must be shorter than 4 GiB.
    pub(super) fn new(strings: &[String]) -> Self {
        let mut stops =
            Self { strings: strings.to_vec(), prefixes: vec![Facts::default()], longer: HashMap::new() };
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

    fn extend(&mut self, prefix: Prefix, byte: u8) -> Prefix {
        let Facts { len, fallback, .. } = self.facts(prefix);
        let fallback = if len == 0 { prefix } else { self.next(fallback, byte) };
        let facts = Facts { len: len + 1, fallback, stop: self.facts(fallback).stop };
        *self.longer.entry((prefix, byte)).or_insert_with(|| {
            self.prefixes.push(facts);
            Prefix(self.prefixes.len() as u32 - 1)
        })
    }

    fn facts(&self, prefix: Prefix) -> Facts {
        self.prefixes[prefix.0 as usize]
    }

    pub(super) fn next(&self, mut prefix: Prefix, byte: u8) -> Prefix {
        loop {
            match self.longer.get(&(prefix, byte)) {
                Some(&longer) => return longer,
                None if prefix == Prefix::default() => return prefix,
                None => prefix = self.facts(prefix).fallback,
            }
        }
    }

    pub(super) fn len(&self, prefix: Prefix) -> usize {
        self.facts(prefix).len as usize
    }

    /// The longest stop string that `prefix` ends in.
    pub(super) fn completed(&self, prefix: Prefix) -> Option<&str> {
        Some(&self.strings[self.facts(prefix).stop? as usize])
    }
}
