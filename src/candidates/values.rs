//! A sampler's per-row inputs, as the host writes them.

use crate::program::inputs::{Field, Staging};
use crate::program::noise::Key;
use crate::{Error, Result, Token};

/// A change to one token's logit: `(if x > 0 { x / shrink } else { x * shrink }) + add`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Edit {
    /// The factor by which the logit moves down, which must be above 0. A value above 1 makes the token less likely,
    /// whatever the sign of its logit.
    pub shrink: f32,
    /// The value that is added after shrinking. -inf bans the token.
    pub add: f32,
}

/// The edits of one row, at most one for each token.
#[derive(Debug, Default)]
pub struct Edits {
    list: Vec<(Token, Edit)>,
    /// For each token, one more than its index in `list`, or 0 if it has no edit.
    places: Vec<u32>,
    /// The last token that was out of range, kept for the error message, with a dummy edit for `entry` to return.
    stray: Option<(Token, Edit)>,
}

impl Edits {
    /// The edit of `token`, which starts as no change.
    pub fn entry(&mut self, token: Token) -> &mut Edit {
        let unchanged = (token, Edit { shrink: 1.0, add: 0.0 });
        let Some(place) = self.places.get_mut(token as usize) else {
            return &mut self.stray.insert(unchanged).1;
        };
        if *place == 0 {
            self.list.push(unchanged);
            *place = self.list.len() as u32;
        }
        &mut self.list[*place as usize - 1].1
    }

    /// Bans `token`.
    pub fn ban(&mut self, token: Token) {
        self.entry(token).add = f32::NEG_INFINITY;
    }

    /// The edits so far.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Edit> {
        self.list.iter_mut().map(|(_, edit)| edit)
    }

    fn reset(&mut self, n_tokens: usize) {
        self.list.drain(..).for_each(|(token, _)| self.places[token as usize] = 0);
        self.places.resize(n_tokens, 0);
        self.stray = None;
    }
}

/// Where a sampler writes one row's inputs, in the order in which it declared them in
/// [`Inputs`](super::Inputs). Inputs that it leaves out at the end are neutral.
///
/// A value that is out of order, out of range or beyond a capacity fails the batch.
pub struct Values<'a> {
    staging: &'a mut Staging,
    /// Scratch memory, in which each list of edits is put together.
    edits: &'a mut Edits,
    /// The name of the sampler that is writing, for error messages.
    name: &'static str,
    /// The inputs that the sampler has yet to write.
    fields: &'a [Field],
    error: Option<Error>,
}

impl<'a> Values<'a> {
    pub(crate) fn new(staging: &'a mut Staging, edits: &'a mut Edits) -> Self {
        Self { staging, edits, name: "", fields: &[], error: None }
    }

    /// Writes a value, which must be finite.
    pub fn per_row(&mut self, value: f32) {
        if self.take(|field| matches!(field, Field::PerRow { .. })).is_some() {
            if !value.is_finite() {
                self.fail(value, "an input must be finite");
            }
            self.staging.value(value);
        }
    }

    /// Writes the edits that `fill` makes.
    pub fn edits(&mut self, fill: impl FnOnce(&mut Edits)) {
        let Some(Field::Edits { capacity }) = self.take(|field| matches!(field, Field::Edits { .. })) else {
            return;
        };
        let (edits, n_tokens) = (&mut *self.edits, self.staging.n_tokens);
        edits.reset(n_tokens);
        fill(edits);
        let n_edits = edits.list.len();
        let valid = |edit: &Edit| edit.shrink > 0.0 && edit.shrink.is_finite() && !edit.add.is_nan();
        if let Some((token, _)) = edits.stray {
            return self
                .fail(format_args!("token {token}"), format_args!("the vocabulary has {n_tokens} tokens"));
        } else if let Some(&(_, edit)) = edits.list.iter().find(|(_, edit)| !valid(edit)) {
            return self.fail(format_args!("{edit:?}"), "shrink must be finite and above 0, and add not NaN");
        } else if n_edits > capacity {
            return self
                .fail(format_args!("{n_edits} edits"), format_args!("the layout has room for {capacity}"));
        }
        self.staging.list(|data| {
            data.extend(edits.list.iter().flat_map(|&(token, Edit { shrink, add })| {
                let ban = add == f32::NEG_INFINITY;
                [token as f32, shrink, if ban { 0.0 } else { add.min(f32::MAX) }, f32::from(ban)]
            }));
        });
    }

    /// Writes a mask: bit `id % 32` of word `id / 32`, where 1 is allowed. `None` allows everything.
    pub fn mask(&mut self, allowed: Option<&[u32]>) {
        if self.take(|field| field == Field::Mask).is_none() {
            return;
        }
        let n_words = self.staging.n_tokens.div_ceil(32);
        let words = match allowed {
            Some(words) if words.len() < n_words => {
                return self
                    .fail(format_args!("{} words", words.len()), format_args!("a mask needs {n_words}"));
            }
            Some(words) => &words[..n_words],
            None => &[],
        };
        self.staging.list(|data| data.extend_from_slice(bytemuck::cast_slice(words)));
    }

    /// Writes the key of the row's noise. `None` makes the draw greedy.
    pub(crate) fn noise(&mut self, key: Option<Key>) {
        if self.take(|field| field == Field::Noise).is_some() {
            let bits = key.map(|key| key.0);
            self.staging.list(|data| data.extend_from_slice(bytemuck::cast_slice(bits.as_slice())));
        }
    }

    /// Lets `write` fill one sampler's fields, and makes the rest of them neutral.
    pub(crate) fn sampler(
        &mut self,
        name: &'static str,
        fields: &'a [Field],
        write: impl FnOnce(&mut Self),
    ) -> Result<()> {
        (self.name, self.fields) = (name, fields);
        write(self);
        while let Some(field) = self.fields.first() {
            match *field {
                Field::PerRow { neutral } => self.per_row(neutral),
                Field::Edits { .. } => self.edits(|_| ()),
                Field::Mask => self.mask(None),
                Field::Noise => self.noise(None),
            }
        }
        self.error.take().map_or(Ok(()), Err)
    }

    /// Moves past the next input, and returns it if it is of the `expected` kind. Otherwise records an error.
    fn take(&mut self, expected: impl FnOnce(Field) -> bool) -> Option<Field> {
        let field = self.fields.split_off_first().copied().filter(|&field| expected(field));
        if field.is_none() {
            self.fail("its inputs", "write must give the inputs that build declared, in the same order");
        }
        field
    }

    fn fail(&mut self, value: impl std::fmt::Display, rule: impl std::fmt::Display) {
        self.error.get_or_insert_with(|| Error::invalid(self.name, value, rule));
    }
}
