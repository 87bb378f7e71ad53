//! Indices whose bound is known, and the gathers and scatters that take them.
//!
//! An index out of bounds makes ggml abort on the CPU, and write out of bounds on a GPU. So every [`Index`] carries a
//! bound, which each gather and scatter checks as the graph is built.

use std::ops::Range;
use std::{fmt, ptr};

use ggml_sys as sys;

use super::builder::Raw;
use super::tensor::MAX_EXACT_INTEGER;
use super::{Graph, Tensor, View};

/// The most values that a row can gather. A GPU spends a whole thread group on each.
pub const MAX_GATHER: usize = 4096;

/// An I32 matrix whose values are all below [`bound`](Self::bound).
#[derive(Clone, Copy)]
pub struct Index<'g> {
    pub(super) graph: &'g Graph,
    pub(super) raw: Raw,
    pub(super) bound: usize,
}

impl<'g> Index<'g> {
    /// A number above every index.
    pub fn bound(self) -> usize {
        self.bound
    }

    /// The length of a row, and the number of rows.
    pub fn shape(self) -> [usize; 2] {
        // SAFETY: the tensor lives as long as its graph.
        let ne = unsafe { (*self.raw).ne };
        [ne[0] as usize, ne[1] as usize]
    }

    /// The number of indices.
    pub fn len(self) -> usize {
        self.shape().iter().product()
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The indices as floats.
    pub fn to_tensor(self) -> Tensor<'g> {
        // SAFETY: every backend copies I32 to F32.
        self.graph.tensor(|context| unsafe { sys::ggml_cast(context, self.raw, sys::GGML_TYPE_F32) })
    }

    /// A view of some columns, without a copy. The result is not contiguous, so it may only be gathered by,
    /// concatenated, or converted to floats.
    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        assert!(!columns.is_empty() && columns.end <= self.shape()[0], "columns: {columns:?} of {self:?}");
        // SAFETY: the columns lie inside the tensor.
        Self { raw: unsafe { self.graph.columns(self.raw, columns) }, ..self }
    }

    /// Each row followed by the same row of `other`.
    pub(crate) fn concat(self, other: Self) -> Self {
        assert!(self.shape()[1] == other.shape()[1], "concat: {self:?} and {other:?}");
        let (second, bound) = (other.within(self.graph), self.bound.max(other.bound));
        // SAFETY: both are I32 matrices with as many rows, and CONCAT takes any strides.
        let raw = self.graph.node(|context| unsafe { sys::ggml_concat(context, self.raw, second, 0) });
        Self { raw, bound, ..self }
    }

    pub(super) fn reshape(self, [width, n_rows]: [usize; 2]) -> Self {
        // SAFETY: the tensor is live.
        assert!(width * n_rows == self.len() && unsafe { sys::ggml_is_contiguous(self.raw) });
        // SAFETY: the tensor is contiguous, and the sizes agree.
        let raw = self
            .graph
            .node(|context| unsafe { sys::ggml_reshape_2d(context, self.raw, width as i64, n_rows as i64) });
        Self { raw, ..self }
    }

    /// The indices as one row, for use in `graph`.
    pub(super) fn flat(self, graph: &Graph) -> Raw {
        self.reshape([self.len(), 1]).within(graph)
    }

    /// The tensor's pointer, after a check that it belongs to `graph`.
    pub(super) fn within(self, graph: &Graph) -> Raw {
        assert!(ptr::eq(graph, self.graph), "the index belongs to another graph");
        self.raw
    }
}

impl fmt::Debug for Index<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Index{:?} below {}", self.shape(), self.bound)
    }
}

impl<'g> Tensor<'g> {
    /// A matrix's values as indices, rounded down and clamped to `0..bound`.
    ///
    /// # Panics
    /// If the tensor is not a matrix, or `bound` is not from 1 to 2²⁴.
    pub fn to_index(self, bound: usize) -> Index<'g> {
        self.finite(bound as f32).clamp_to_index(bound)
    }

    /// As [`to_index`](Self::to_index), for values that cannot be NaN.
    pub(crate) fn clamp_to_index(self, bound: usize) -> Index<'g> {
        self.matrix("to_index");
        assert!(
            (1..=MAX_EXACT_INTEGER).contains(&bound),
            "to_index: the bound {bound} is not from 1 to 2^24"
        );
        View::from(self.clamp(0.0, (bound - 1) as f32)).trusted_index(bound)
    }

    /// From each row of a matrix, the values at that row's indices.
    ///
    /// # Panics
    /// If the rows differ in number, the indices may be out of bounds, or a row has more than
    /// [`MAX_GATHER`] of them.
    pub fn gather(self, columns: Index<'g>) -> Self {
        let ([width, n_rows], shape) = (self.matrix("gather"), columns.shape());
        assert!(
            shape[1] == n_rows && shape[0] <= MAX_GATHER && columns.bound <= width,
            "gather: {columns:?} from [{width}, {n_rows}], at most {MAX_GATHER} a row"
        );
        View::from(self).gather(columns)
    }

    /// The given rows of a matrix, as `[width, rows.len()]`.
    ///
    /// # Panics
    /// If the indices may be out of bounds.
    pub fn select_rows(self, rows: Index<'g>) -> Self {
        let [width, n_rows] = self.matrix("select_rows");
        assert!(rows.bound <= n_rows, "select_rows: {rows:?} from [{width}, {n_rows}]");
        self.graph.get_rows(self.raw, [width, n_rows], rows)
    }

    /// A copy of a matrix with `values` at each row's indices. If an index comes twice, it gets
    /// either value.
    ///
    /// # Panics
    /// If the shapes differ, or the indices may be out of bounds.
    pub fn scatter(self, columns: Index<'g>, values: Self) -> Self {
        self.unary(sys::ggml_cont).scatter_in_place(columns, values)
    }

    /// As [`scatter`](Self::scatter), for a computed tensor that nothing else reads afterwards.
    pub(crate) fn scatter_in_place(self, columns: Index<'g>, values: Self) -> Self {
        let ([width, n_rows], shape) = (self.matrix("scatter"), columns.shape());
        assert!(
            shape[1] == n_rows && columns.bound <= width && values.matrix("scatter") == shape,
            "scatter: {values:?} by {columns:?} into [{width}, {n_rows}]"
        );
        let to = self.reshape([1, width, n_rows]).raw;
        let from = self.graph.own(values.reshape([1, shape[0], n_rows]));
        let columns = columns.within(self.graph);
        // SAFETY: the shapes agree, and the indices are in bounds. `ggml_set_rows` divides by the number of index rows,
        // so that is set to at least 1 during the call. A node without rows never runs.
        let scattered = self.graph.tensor(|context| unsafe {
            (*columns).ne[1] = n_rows.max(1) as i64;
            let node = sys::ggml_set_rows(context, to, from, columns);
            (*columns).ne[1] = n_rows as i64;
            node
        });
        scattered.reshape([width, n_rows])
    }
}
