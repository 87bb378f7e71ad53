//! The inputs of all rows of a step, packed into one array of floats.
//!
//! The array starts with a header for each row, all of the same width. A header holds the row's scalars, and says where
//! its lists (edits, masks and the key of the noise) are. The lists follow the headers, each padded to whole blocks.

use std::ops::Index;

use super::noise::Key;
use super::{Program, Ranking, Readback};
use crate::Token;

/// The number of values in one block of a list.
pub(crate) const LIST_BLOCK: usize = 64;

/// An edit of one logit, as `[id, shrink, add, ban]`. A `ban` other than 0 drops the token.
pub(crate) type PackedEdit = [f32; 4];

/// The index of a value in a row's header.
pub(crate) type Column = usize;

/// The column where a header describes a list. It holds the list's first block, and the next column its length.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct List(pub Column);

/// The columns that every header starts with.
pub(crate) mod column {
    /// The row of the result tables that this row fills.
    pub const SLOT: usize = 0;
    /// The fewest tokens that a cut may leave.
    pub const MIN_KEEP: usize = 1;
    /// The bits of the row's [`Wants`](super::Wants).
    pub const WANTS: usize = 2;
    /// The number of these common columns.
    pub const COUNT: usize = 3;
}

bitflags::bitflags! {
    /// What a row asks to have back besides its token.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Wants: u32 {
        const RAW = 1 << Ranking::Raw as u32;
        const FINAL = 1 << Ranking::Final as u32;
        const DRAWN = 1 << Ranking::Drawn as u32;
        const DISTRIBUTION = 1 << 8;
        /// The drawn token's log-probability, which a stateful sampler learns from.
        const FEEDBACK = 1 << 9;
        /// The rankings need not be exact: a screen may base them on only the logits that it computed for the draw.
        const ESTIMATES = 1 << 10;
        /// The score of the token whose id is the header's last value. A row that wants nothing else needs no draw.
        const SCORE = 1 << 11;
    }
}

impl Wants {
    pub(crate) fn new(readback: Readback, feedback: bool) -> Self {
        let mut wants: Self = readback.sections().map(|(ranking, ..)| Self::ranking(ranking)).collect();
        wants.set(Self::DISTRIBUTION, readback.get_distribution());
        wants.set(Self::FEEDBACK, feedback);
        wants.set(Self::SCORE, readback.score);
        wants
    }

    pub(crate) fn ranking(ranking: Ranking) -> Self {
        Self::from_bits_retain(1 << ranking as u32)
    }
}

/// The kind of one input of a sampler. A sampler writes its inputs in the order in which it declared them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Field {
    PerRow { neutral: f32 },
    Edits { capacity: usize },
    Mask,
    Noise,
}

impl Field {
    /// The columns that the input takes in a header: one for a value, and two for a [`List`].
    pub(crate) fn n_columns(self) -> usize {
        if matches!(self, Self::PerRow { .. }) { 1 } else { 2 }
    }

    /// The most blocks that one row's list takes.
    fn n_blocks(self, n_tokens: usize) -> usize {
        let len = match self {
            Self::PerRow { .. } => 0,
            Self::Edits { capacity } => 4 * capacity,
            Self::Mask => n_tokens.div_ceil(32),
            Self::Noise => size_of::<Key>() / size_of::<f32>(),
        };
        len.div_ceil(LIST_BLOCK)
    }
}

/// Whether a bitmask allows a token.
pub(crate) fn allows(mask: &[u32], token: Token) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

/// One row's view of the inputs. Indexing it gives a value of its header.
#[derive(Clone, Copy)]
pub(crate) struct RowInputs<'a> {
    pub header: &'a [f32],
    all: &'a [f32],
    pub n_tokens: usize,
}

impl<'a> RowInputs<'a> {
    pub(crate) fn new(all: &'a [f32], header_width: usize, n_tokens: usize, row: usize) -> Self {
        Self { header: &all[row * header_width..][..header_width], all, n_tokens }
    }

    pub(crate) fn min_keep(self) -> usize {
        self[column::MIN_KEEP] as usize
    }

    pub(crate) fn wants(self) -> Wants {
        Wants::from_bits_retain(self[column::WANTS] as u32)
    }

    /// The token that the row scores, if it scores one.
    pub(crate) fn scored(self) -> Option<Token> {
        self.header.last().filter(|_| self.wants().contains(Wants::SCORE)).map(|&token| token as Token)
    }

    /// Whether the row needs a draw, which is so unless it only scores a token.
    pub(crate) fn draws(self) -> bool {
        self.wants() != Wants::SCORE
    }

    pub(crate) fn is_empty(self, List(column): List) -> bool {
        self[column + 1] == 0.0
    }

    /// Reads a list of edits, which has at most one entry for each id.
    pub(crate) fn edits(self, list: List) -> &'a [PackedEdit] {
        self.list(list).as_chunks().0
    }

    /// Reads a mask, where bit `id % 32` of word `id / 32` allows a token.
    pub(crate) fn mask(self, list: List) -> &'a [u32] {
        bytemuck::cast_slice(self.list(list))
    }

    /// Reads the key of the row's noise. It is `None` if the row has no noise.
    pub(crate) fn key(self, list: List) -> Option<Key> {
        bytemuck::try_pod_read_unaligned(bytemuck::cast_slice(self.list(list))).ok().map(Key)
    }

    fn list(self, List(column): List) -> &'a [f32] {
        &self.all[self[column] as usize * LIST_BLOCK..][..self[column + 1] as usize]
    }
}

impl Index<Column> for RowInputs<'_> {
    type Output = f32;

    fn index(&self, column: Column) -> &f32 {
        &self.header[column]
    }
}

/// The inputs of a step, while the host writes them.
pub(crate) struct Staging {
    data: Vec<f32>,
    header_width: usize,
    /// The index in `data` where the headers end and the lists start.
    lists: usize,
    /// The index in `data` of the next header value to write.
    next: usize,
    n_rows: usize,
    pub n_tokens: usize,
}

impl Staging {
    pub(crate) fn new(program: &Program, n_rows_max: usize) -> Self {
        let (header_width, n_tokens) = (program.header_width(), program.n_tokens);
        let lists = (header_width * n_rows_max).next_multiple_of(LIST_BLOCK);
        Self { data: vec![0.0; lists], header_width, lists, next: 0, n_rows: 0, n_tokens }
    }

    /// The size of the array, in blocks, when `n_rows_max` rows fill every list to its capacity.
    pub(crate) fn n_blocks(program: &Program, n_rows_max: usize) -> usize {
        let lists: usize =
            program.fields.iter().flatten().map(|field| field.n_blocks(program.n_tokens)).sum();
        (program.header_width() * n_rows_max).div_ceil(LIST_BLOCK) + lists * n_rows_max
    }

    pub(crate) fn data(&self) -> &[f32] {
        &self.data
    }

    pub(crate) fn rows(&self) -> impl ExactSizeIterator<Item = RowInputs<'_>> + Clone {
        (0..self.n_rows).map(|row| RowInputs::new(&self.data, self.header_width, self.n_tokens, row))
    }

    pub(crate) fn clear(&mut self) {
        self.data.truncate(self.lists);
        self.n_rows = 0;
    }

    /// Adds a row. Its header starts with `common`, and `write` gives the rest. If `write` fails, no row is added.
    pub(crate) fn add_row<E>(
        &mut self,
        common: [f32; column::COUNT],
        write: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let len = self.data.len();
        self.next = self.n_rows * self.header_width;
        common.into_iter().for_each(|value| self.value(value));
        write(self).inspect(|()| self.n_rows += 1).inspect_err(|_| self.data.truncate(len))
    }

    /// Writes the next column.
    pub(crate) fn value(&mut self, value: f32) {
        self.data[self.next] = value;
        self.next += 1;
    }

    /// Writes the next list, which `append` adds to the end of the array.
    pub(crate) fn list(&mut self, append: impl FnOnce(&mut Vec<f32>)) {
        let start = self.data.len();
        append(&mut self.data);
        let len = self.data.len() - start;
        self.data.resize(start + len.next_multiple_of(LIST_BLOCK), 0.0);
        self.value((start / LIST_BLOCK) as f32);
        self.value(len as f32);
    }
}
