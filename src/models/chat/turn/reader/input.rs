//! A queue of the model's output that a reader has received, but not yet consumed.

use std::collections::VecDeque;

use crate::Vocabulary;
use crate::constraint::schema::Unit;
use crate::models::chat::format::Atom;

/// The reader cannot go on until more output arrives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Waiting;

#[derive(Clone)]
pub(super) struct Input {
    units: VecDeque<Unit>,
    vocabulary: Vocabulary,
    /// Whether the output has ended, so that an unfinished marker does not match instead of waiting.
    pub is_whole: bool,
}

impl Input {
    pub(super) fn new(vocabulary: &Vocabulary) -> Self {
        Self { units: VecDeque::new(), vocabulary: vocabulary.clone(), is_whole: false }
    }

    pub(super) fn extend(&mut self, units: impl IntoIterator<Item = Unit>) {
        self.units.extend(units);
    }

    pub(super) fn clear(&mut self) {
        self.units.clear();
    }

    pub(super) fn get(&self, index: usize) -> Result<Unit, Waiting> {
        self.units.get(index).copied().ok_or(Waiting)
    }

    /// The next byte of text, without taking it. Tokens at the front are first replaced by their text, if they have
    /// any.
    pub(super) fn peek(&mut self) -> Result<u8, Waiting> {
        loop {
            match self.get(0)? {
                Unit::Byte(byte) => return Ok(byte),
                Unit::Token(_) => self.spell_out(),
            }
        }
    }

    /// Takes the next byte. If a token comes first, it is replaced by its text and the result is `None`, so that the
    /// caller looks for markers again.
    pub(super) fn take_byte(&mut self) -> Result<Option<u8>, Waiting> {
        let Unit::Byte(byte) = self.get(0)? else {
            self.spell_out();
            return Ok(None);
        };
        self.skip(1);
        Ok(Some(byte))
    }

    /// Replaces the token at the front by the bytes of its text.
    fn spell_out(&mut self) {
        if let Some(Unit::Token(token)) = self.units.pop_front() {
            self.vocabulary
                .text_bytes(token)
                .iter()
                .rev()
                .for_each(|&byte| self.units.push_front(Unit::Byte(byte)));
        }
    }

    pub(super) fn skip(&mut self, n_units: usize) {
        self.units.drain(..n_units);
    }

    /// Takes the longest of `markers` that comes next, and returns the value that is paired with it.
    pub(super) fn take_any<'a, A: Copy + Into<Atom> + 'a, T>(
        &mut self,
        markers: impl IntoIterator<Item = (&'a [A], T)>,
    ) -> Result<Option<T>, Waiting> {
        let mut longest = None;
        for (marker, meaning) in markers {
            if let Some(len) = self.marker_end(marker, 0)?
                && longest.as_ref().is_none_or(|&(best, _)| len > best)
            {
                longest = Some((len, meaning));
            }
        }
        Ok(longest.map(|(len, meaning)| {
            self.skip(len);
            meaning
        }))
    }

    /// Takes `marker` if it comes next.
    pub(super) fn take(&mut self, marker: &[Unit]) -> Result<bool, Waiting> {
        Ok(self.take_any([(marker, ())])?.is_some())
    }

    /// The index after `marker`, if the marker matches from the index `at` on.
    pub(super) fn marker_end<A: Copy + Into<Atom>>(
        &self,
        marker: &[A],
        mut at: usize,
    ) -> Result<Option<usize>, Waiting> {
        for &atom in marker {
            let end = match atom.into() {
                Atom::Unit(_) if self.is_whole && at == self.units.len() => at,
                Atom::Unit(unit) => at + usize::from(self.get(at)? == unit),
                Atom::Id => {
                    self.run_end(at, |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))?
                }
                Atom::Index => self.run_end(at, |byte| byte.is_ascii_digit())?,
            };
            if end == at {
                return Ok(None);
            }
            at = end;
        }
        Ok(Some(at))
    }

    /// The index after the run of bytes that starts at `start` and that `fit` accepts.
    pub(super) fn run_end(&self, start: usize, fit: impl Fn(u8) -> bool) -> Result<usize, Waiting> {
        let len = self.units.range(start..).position(|unit| !matches!(*unit, Unit::Byte(byte) if fit(byte)));
        len.map(|len| start + len).or(self.is_whole.then_some(self.units.len())).ok_or(Waiting)
    }

    /// The text of the first `n_units` units, which must be bytes.
    pub(super) fn text(&mut self, n_units: usize) -> String {
        crate::constraint::schema::leading_text(&self.units.make_contiguous()[..n_units]).0
    }
}
