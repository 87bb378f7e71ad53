//! A sampler's per-row inputs, as the graph sees them.
//!
//! In the portable form a list's two header columns are its last block and its number of blocks
//! less one. Reading past the end repeats the last block, so a list uploads only what is live.

use std::ops::Deref;

use crate::graph::{Graph, Tensor};
use crate::kernels::program::{LIST_BLOCK, column};
use crate::noise::BLOCK;

/// Mask bits in each F32 of the portable form.
pub(super) const MASK_BITS: usize = 16;

/// An input, in the order in which a sampler declares and writes them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Field {
    PerRow { neutral: f32 },
    Edits { capacity: usize },
    Mask,
    Noise,
}

impl Field {
    pub(crate) fn n_columns(self) -> usize {
        if matches!(self, Self::PerRow { .. }) { 1 } else { 2 }
    }

    /// The blocks that one row's list can take in the portable form, which is the larger.
    pub(crate) fn n_blocks(self, n_tokens: usize) -> usize {
        let len = match self {
            Self::PerRow { .. } => 0,
            Self::Edits { capacity } => 4 * capacity.max(1),
            Self::Mask => n_tokens.div_ceil(32) * (32 / MASK_BITS),
            Self::Noise => 2 * (BLOCK + n_tokens.div_ceil(BLOCK)),
        };
        len.div_ceil(LIST_BLOCK)
    }
}

/// Where a sampler declares its inputs. [`Values`](super::Values) writes them in the same order.
pub struct Inputs<'g> {
    /// `[width, rows]`.
    header: Tensor<'g>,
    /// `[LIST_BLOCK, blocks]`.
    blocks: Tensor<'g>,
    n_tokens: usize,
    next_column: usize,
    pub(crate) capacity: usize,
    pub(crate) fields: Vec<Field>,
}

/// One value for each row. It dereferences to a `[1, rows]` tensor.
#[derive(Debug, Clone, Copy)]
pub struct PerRow<'g> {
    tensor: Tensor<'g>,
    pub(crate) column: usize,
}

impl<'g> Deref for PerRow<'g> {
    type Target = Tensor<'g>;

    fn deref(&self) -> &Tensor<'g> {
        &self.tensor
    }
}

/// A list for each row.
#[derive(Debug, Clone, Copy)]
pub(super) struct List<'g> {
    pub column: usize,
    header: Tensor<'g>,
    blocks: Tensor<'g>,
    n_blocks: usize,
}

impl<'g> List<'g> {
    /// The lists at their full capacity, as `[values, rows]`.
    pub(super) fn fetch(self) -> Tensor<'g> {
        let (last, span) = (self.header.column(self.column), self.header.column(self.column + 1));
        let n_rows = self.header.n_rows();
        let wanted = self.header.graph().arange(self.n_blocks).repeat([self.n_blocks, n_rows]);
        let blocks = (wanted - span).clamp(f32::MIN, 0.0) + last;
        self.blocks
            .select_rows(blocks.clamp_to_index(self.blocks.n_rows()))
            .reshape([self.n_blocks * LIST_BLOCK, n_rows])
    }
}

/// Changes to a few tokens of each row, for [`Candidates::edit`](super::Candidates::edit).
#[derive(Debug, Clone, Copy)]
pub struct EditsInput<'g>(pub(super) List<'g>);

/// A bitmask for each row, for [`Candidates::mask`](super::Candidates::mask).
#[derive(Debug, Clone, Copy)]
pub struct MaskInput<'g>(pub(super) List<'g>);

#[derive(Debug, Clone, Copy)]
pub(crate) struct NoiseInput<'g>(pub(super) List<'g>);

impl<'g> Inputs<'g> {
    pub(crate) fn new(header: Tensor<'g>, blocks: Tensor<'g>, n_tokens: usize) -> Self {
        Self { header, blocks, n_tokens, next_column: column::COUNT, capacity: 0, fields: Vec::new() }
    }

    /// The graph that is being built.
    pub fn graph(&self) -> &'g Graph {
        self.header.graph()
    }

    /// The number of tokens in the vocabulary.
    pub fn n_vocab(&self) -> usize {
        self.n_tokens
    }

    /// The capacity that the layout gives this sampler; see [`Sampler::capacity`](crate::Sampler::capacity).
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// A value for each row. Rows whose chain lacks this sampler get `neutral`, which must leave
    /// the candidates as they are. `name` labels the node in dumps.
    pub fn per_row(&mut self, name: &str, neutral: f32) -> PerRow<'g> {
        assert!(neutral.is_finite(), "the neutral value of {name} is {neutral}");
        let column = self.declare(Field::PerRow { neutral });
        PerRow { tensor: self.header.column(column).named(name), column }
    }

    /// Up to [`capacity`](Self::capacity) edits for each row. None is neutral.
    pub fn edits(&mut self) -> EditsInput<'g> {
        EditsInput(self.list(Field::Edits { capacity: self.capacity.min(self.n_tokens) }))
    }

    /// A bitmask for each row. None is neutral.
    pub fn mask(&mut self) -> MaskInput<'g> {
        MaskInput(self.list(Field::Mask))
    }

    pub(crate) fn noise(&mut self) -> NoiseInput<'g> {
        NoiseInput(self.list(Field::Noise))
    }

    fn list(&mut self, field: Field) -> List<'g> {
        List {
            column: self.declare(field),
            header: self.header,
            blocks: self.blocks,
            n_blocks: field.n_blocks(self.n_tokens),
        }
    }

    fn declare(&mut self, field: Field) -> usize {
        self.fields.push(field);
        self.next_column += field.n_columns();
        self.next_column - field.n_columns()
    }
}
