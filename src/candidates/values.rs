//! A sampler's per-row inputs, as the host writes them: all rows in one array, for one upload.

use super::inputs::{Field, MASK_BITS};
use crate::kernels::program::{LIST_BLOCK, column};
use crate::noise::{self, BLOCK, Key};
use crate::{Error, Result, Token};

/// A change to one token's logit: `(if x > 0 { x / shrink } else { x * shrink }) + add`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Edit {
    /// Above 0. A value above 1 makes the token less likely, whatever its logit's sign.
    pub shrink: f32,
    /// Added afterwards. -inf bans the token.
    pub add: f32,
}

/// The edits of one row, at most one for each token.
#[derive(Debug, Default)]
pub struct Edits {
    list: Vec<(Token, Edit)>,
    /// For each token, one more than its place in the list.
    places: Vec<u32>,
    /// A token that is out of range, and somewhere for its edit to go.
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

    fn clear(&mut self) {
        self.list.drain(..).for_each(|(token, _)| self.places[token as usize] = 0);
        self.stray = None;
    }
}

/// The array that is uploaded: headers, two constant blocks for empty lists, then the live lists.
pub(crate) struct Staging {
    data: Vec<f32>,
    header_width: usize,
    /// A block of zeros. The one after it holds edits that change nothing.
    zero_block: usize,
    n_tokens: usize,
    portable: bool,
    edits: Edits,
}

impl Staging {
    pub(crate) fn new(fields: &[Field], n_tokens: usize, n_rows_max: usize, portable: bool) -> Self {
        let header_width = Self::header_width(fields);
        let zero_block = (header_width * n_rows_max).div_ceil(LIST_BLOCK);
        let mut data = vec![0.0; (zero_block + 1) * LIST_BLOCK];
        data.extend([[0.0, 1.0, 0.0, 0.0]; LIST_BLOCK / 4].as_flattened());
        let has_edits = fields.iter().any(|field| matches!(field, Field::Edits { .. }));
        let edits = Edits { places: vec![0; if has_edits { n_tokens } else { 0 }], ..Edits::default() };
        Self { data, header_width, zero_block, n_tokens, portable, edits }
    }

    pub(crate) fn header_width(fields: &[Field]) -> usize {
        column::COUNT + fields.iter().map(|field| field.n_columns()).sum::<usize>()
    }

    /// The blocks that `n_rows_max` full rows take.
    pub(crate) fn n_blocks(fields: &[Field], n_tokens: usize, n_rows_max: usize) -> usize {
        let lists: usize = fields.iter().map(|field| field.n_blocks(n_tokens)).sum();
        (Self::header_width(fields) * n_rows_max).div_ceil(LIST_BLOCK) + 2 + lists * n_rows_max
    }

    pub(crate) fn data(&self) -> &[f32] {
        &self.data
    }

    /// Drops all lists.
    pub(crate) fn clear(&mut self) {
        self.truncate(0);
    }

    /// Drops the lists that were written since the array was `len` long.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.data.truncate(len.max((self.zero_block + 2) * LIST_BLOCK));
    }

    /// Starts a row with the columns that every row has.
    pub(crate) fn row(&mut self, row: usize, common: [f32; column::COUNT]) -> Values<'_> {
        let start = row * self.header_width;
        self.data[start..][..column::COUNT].copy_from_slice(&common);
        Values { next: start + column::COUNT, staging: self, name: "", fields: &[], error: None }
    }
}

/// Where a sampler writes one row's inputs, in the order in which it declared them in
/// [`Inputs`](super::Inputs). Inputs that it leaves out at the end are neutral.
///
/// A value that is out of order, out of range or beyond a capacity fails the batch.
pub struct Values<'a> {
    staging: &'a mut Staging,
    /// The next header value.
    next: usize,
    name: &'static str,
    fields: &'a [Field],
    error: Option<Error>,
}

impl<'a> Values<'a> {
    /// Writes a value, which must be finite.
    pub fn per_row(&mut self, value: f32) {
        if self.take(|field| matches!(field, Field::PerRow { .. })).is_some() {
            if !value.is_finite() {
                self.fail(value, "an input must be finite");
            }
            self.column(value);
        }
    }

    /// Writes the edits that `fill` makes.
    pub fn edits(&mut self, fill: impl FnOnce(&mut Edits)) {
        let Some(Field::Edits { capacity }) = self.take(|field| matches!(field, Field::Edits { .. })) else {
            return;
        };
        let Staging { data, edits, n_tokens, .. } = &mut *self.staging;
        edits.clear();
        fill(edits);
        let (n_tokens, n_edits) = (*n_tokens, edits.list.len());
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
        let start = data.len();
        data.resize(start + (4 * n_edits).next_multiple_of(LIST_BLOCK), 0.0);
        for (i, values) in data[start..].as_chunks_mut().0.iter_mut().enumerate() {
            // Writing one edit twice is harmless, so the last fills its block.
            let (token, Edit { shrink, add }) = edits.list[i.min(n_edits - 1)];
            let ban = add == f32::NEG_INFINITY;
            *values = [token as f32, shrink, if ban { 0.0 } else { add.min(f32::MAX) }, f32::from(ban)];
        }
        self.end_list(start, 4 * n_edits, self.staging.zero_block + 1);
    }

    /// Writes a mask: bit `id % 32` of word `id / 32`, where 1 is allowed. `None` allows everything.
    pub fn mask(&mut self, allowed: Option<&[u32]>) {
        if self.take(|field| field == Field::Mask).is_none() {
            return;
        }
        let (start, n_words) = (self.staging.data.len(), self.staging.n_tokens.div_ceil(32));
        let words = match allowed {
            Some(words) if words.len() < n_words => {
                return self
                    .fail(format_args!("{} words", words.len()), format_args!("a mask needs {n_words}"));
            }
            Some(words) => &words[..n_words],
            None => &[],
        };
        if self.staging.portable {
            // Inverted, so that the block of zeros allows everything.
            let pieces = words.iter().flat_map(|word| [!word & 0xffff, !word >> MASK_BITS]);
            self.staging.data.extend(pieces.map(|piece| piece as f32));
        } else {
            self.staging.data.extend_from_slice(bytemuck::cast_slice(words));
        }
        self.end_list(start, self.staging.data.len() - start, self.staging.zero_block);
    }

    /// Writes the row's noise: for the kernel its key, and otherwise the shifts that it gives.
    pub(crate) fn noise(&mut self, key: Option<Key>) {
        if self.take(|field| field == Field::Noise).is_none() {
            return;
        }
        let Staging { data, n_tokens, portable, .. } = &mut *self.staging;
        let (start, n_blocks) = (data.len(), n_tokens.div_ceil(noise::BLOCK));
        let unit = |bits: u32| bits as f32 / (1 << 23) as f32;
        match key {
            Some(key) if *portable => {
                data.resize(start + 2 * (BLOCK + n_blocks), 0.0);
                let (lanes, blocks) = data[start..].split_at_mut(2 * BLOCK);
                for (lane, (shift, low)) in (0..BLOCK).map(|lane| (lane, key.lane(lane))) {
                    (lanes[lane], lanes[BLOCK + lane]) = (unit(shift), (unit(low) + unit(1) / 2.0) * unit(1));
                }
                // Less 1, so that the sum of all three terms stays exact in F32.
                for (block, (shift, row)) in (0..n_blocks).map(|block| (block, key.block(block))) {
                    (blocks[block], blocks[n_blocks + block]) = (unit(shift) - 1.0, row as f32);
                }
            }
            Some(key) => data.extend_from_slice(bytemuck::cast_slice(&[key.0])),
            None => {}
        }
        self.end_list(start, self.staging.data.len() - start, self.staging.zero_block);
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

    fn take(&mut self, expected: impl FnOnce(Field) -> bool) -> Option<Field> {
        let field = self.fields.split_off_first().copied().filter(|&field| expected(field));
        if field.is_none() {
            self.fail("its inputs", "write must give the inputs that build declared, in the same order");
        }
        field
    }

    fn column(&mut self, value: f32) {
        self.staging.data[self.next] = value;
        self.next += 1;
    }

    fn end_list(&mut self, start: usize, len: usize, block_if_empty: usize) {
        let (first, n_blocks) = (start / LIST_BLOCK, len.div_ceil(LIST_BLOCK));
        self.staging.data.resize(start + n_blocks * LIST_BLOCK, 0.0);
        let columns = match (self.staging.portable, n_blocks) {
            (_, 0) => [block_if_empty, 0],
            (true, _) => [first + n_blocks - 1, n_blocks - 1],
            (false, _) => [first, len],
        };
        columns.into_iter().for_each(|value| self.column(value as f32));
    }

    fn fail(&mut self, value: impl std::fmt::Display, rule: impl std::fmt::Display) {
        self.error.get_or_insert_with(|| Error::invalid(self.name, value, rule));
    }
}
