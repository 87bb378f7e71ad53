//! A sampler's per-row inputs, as the graph sees them.

use std::marker::PhantomData;
use std::ops::Deref;

use crate::graph::{Graph, Tensor};
use crate::program::inputs::{Column, Field, List, column};

/// Where a sampler declares its inputs. [`Values`](super::Values) writes them in the same order.
pub struct Inputs<'g> {
    /// `[width, rows]`.
    header: Tensor<'g>,
    n_tokens: usize,
    next_column: usize,
    pub(crate) capacity: usize,
    pub(crate) fields: Vec<Field>,
}

/// One value for each row. It dereferences to a `[1, rows]` tensor.
#[derive(Debug, Clone, Copy)]
pub struct PerRow<'g> {
    tensor: Tensor<'g>,
    pub(crate) column: Column,
}

impl<'g> Deref for PerRow<'g> {
    type Target = Tensor<'g>;

    fn deref(&self) -> &Tensor<'g> {
        &self.tensor
    }
}

/// Changes to a few tokens of each row, for [`Candidates::edit`](super::Candidates::edit).
#[derive(Debug, Clone, Copy)]
pub struct EditsInput<'g> {
    pub(super) list: List,
    pub(super) capacity: usize,
    graph: PhantomData<Tensor<'g>>,
}

/// A bitmask for each row, for [`Candidates::mask`](super::Candidates::mask).
#[derive(Debug, Clone, Copy)]
pub struct MaskInput<'g> {
    pub(super) list: List,
    graph: PhantomData<Tensor<'g>>,
}

impl<'g> Inputs<'g> {
    pub(crate) fn new(header: Tensor<'g>, n_tokens: usize) -> Self {
        Self { header, n_tokens, next_column: column::COUNT, capacity: 0, fields: Vec::new() }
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

    /// Declares a value for each row. Rows whose chain lacks this sampler get `neutral`, which must leave the
    /// candidates as they are. `name` labels the node in dumps.
    ///
    /// # Panics
    /// If `neutral` is not finite.
    pub fn per_row(&mut self, name: &str, neutral: f32) -> PerRow<'g> {
        assert!(neutral.is_finite(), "the neutral value of {name} is {neutral}");
        let column = self.declare(Field::PerRow { neutral });
        PerRow { tensor: self.header.column(column).named(name), column }
    }

    /// Declares up to [`capacity`](Self::capacity) edits for each row. A row with no edits is left as it is.
    pub fn edits(&mut self) -> EditsInput<'g> {
        let capacity = self.capacity.min(self.n_tokens);
        EditsInput { list: List(self.declare(Field::Edits { capacity })), capacity, graph: PhantomData }
    }

    /// Declares a bitmask for each row. A row with no mask is left as it is.
    pub fn mask(&mut self) -> MaskInput<'g> {
        MaskInput { list: List(self.declare(Field::Mask)), graph: PhantomData }
    }

    pub(crate) fn noise(&mut self) -> List {
        List(self.declare(Field::Noise))
    }

    fn declare(&mut self, field: Field) -> Column {
        self.fields.push(field);
        self.next_column += field.n_columns();
        self.next_column - field.n_columns()
    }
}
