//! Sums, maxima and sorts along a row, built so as to avoid the backends' known faults.
//!
//! There is no `SOFT_MAX` here: above 16,384 columns Vulkan's gives NaN on masked rows.

use std::ops::Range;

use ggml_sys as sys;

use super::tensor::MAX_EXACT_INTEGER;
use super::{Index, MAX_GATHER, Tensor};

/// Vulkan's `CUMSUM` writes out of bounds unless the number of rows is at most this, or a multiple of it.
const CUMSUM_ROWS: usize = 512;

/// The widest row whose running sum is one `CUMSUM` node. A wider row is summed in blocks.
const MAX_DIRECT_CUMSUM: usize = 1024;

/// Values are clamped to this magnitude before a sort or a maximum, because Vulkan's `TOP_K` overflows from 2⁶⁵ on.
const ORDER_LIMIT: f32 = 1e18;

/// The order of each row of a matrix, largest first. Ties fall either way.
#[derive(Debug, Clone, Copy)]
pub struct Permutation<'g>(Indices<'g>);

#[derive(Debug, Clone, Copy)]
enum Indices<'g> {
    /// The column of each rank.
    Gather(Index<'g>),
    /// The rank of each column, for rows too wide to gather. A scatter takes one GPU thread for each value, where a
    /// gather takes a whole thread group.
    Scatter(Index<'g>),
}

impl<'g> Permutation<'g> {
    /// The values of a matrix of the same shape, in this order.
    ///
    /// # Panics
    /// If the shape of `values` does not fit the matrix that was ordered.
    pub fn apply(self, values: Tensor<'g>) -> Tensor<'g> {
        match self.0 {
            Indices::Gather(columns) => values.gather(columns),
            Indices::Scatter(ranks) => values.scatter(ranks, values),
        }
    }
}

impl<'g> Tensor<'g> {
    /// Each row's sum, as a column.
    pub fn sum(self) -> Self {
        self.unary(sys::ggml_sum_rows)
    }

    /// The running sum along each row of a matrix, the value itself included.
    ///
    /// # Panics
    /// If the tensor is not a matrix, or has more than 512 rows.
    pub fn cumsum(self) -> Self {
        let [width, n_rows] = self.matrix("cumsum");
        assert!(n_rows <= CUMSUM_ROWS, "cumsum: [{width}, {n_rows}] has more than {CUMSUM_ROWS} rows");
        if width <= MAX_DIRECT_CUMSUM {
            return self.unary(sys::ggml_cumsum);
        }
        // One long F32 sum would drop its small terms, so sum within blocks and then across them.
        let block = width.div_ceil(CUMSUM_ROWS);
        let blocks = self.pad(block * CUMSUM_ROWS).reshape([block, CUMSUM_ROWS * n_rows]);
        let totals = blocks.sum().reshape([CUMSUM_ROWS, n_rows]);
        let before = (totals.unary(sys::ggml_cumsum) - totals).reshape([1, CUMSUM_ROWS * n_rows]);
        (blocks.unary(sys::ggml_cumsum) + before).reshape([block * CUMSUM_ROWS, n_rows]).slice(0..width)
    }

    /// The largest value in each row of a matrix, as a column. It is limited to ±10¹⁸.
    ///
    /// # Panics
    /// If the tensor is not a matrix.
    pub fn row_max(self) -> Self {
        self.finite(ORDER_LIMIT).row_max_finite()
    }

    /// The column of the largest value in each row of a matrix. Ties go to the lowest column.
    ///
    /// # Panics
    /// If the tensor is not a matrix.
    pub fn argmax(self) -> Index<'g> {
        self.finite(ORDER_LIMIT).argmax_finite()
    }

    /// The columns of the `k` largest values in each row of a matrix, in no order.
    ///
    /// # Panics
    /// If the tensor is not a matrix, or `k` is not from 1 to the width.
    pub fn top_k(self, k: usize) -> Index<'g> {
        self.finite(ORDER_LIMIT).top_k_finite(k)
    }

    /// The order of each row of a matrix, largest first.
    pub fn order(self) -> Permutation<'g> {
        self.finite(ORDER_LIMIT).order_finite()
    }

    // The methods below require values without NaN. `top_k_finite` also requires them to be within `ORDER_LIMIT`.

    fn row_max_finite(self) -> Self {
        self.gather(self.any_argmax())
    }

    fn argmax_finite(self) -> Index<'g> {
        // Each backend breaks ties in its own way, so they are broken here first. The sign is 0 at every maximum and -1
        // elsewhere, and subtracting a small ramp leaves the lowest of those columns on top.
        let column = self.graph.arange(self.width()) / MAX_EXACT_INTEGER as f32;
        ((self - self.row_max_finite()).sign() - column).any_argmax()
    }

    fn top_k_finite(self, k: usize) -> Index<'g> {
        let [width, n_rows] = self.matrix("top_k");
        assert!((1..=width).contains(&k) && width <= MAX_EXACT_INTEGER, "top_k: {k} of [{width}, {n_rows}]");
        if k == 1 {
            // Vulkan's TOP_K would pick the smallest of negative values.
            return self.argmax_finite();
        }
        // SAFETY: the tensor is contiguous F32, and k is within a row.
        let raw = self.graph.node(|context| unsafe { sys::ggml_top_k(context, self.raw, k as i32) });
        // A NaN that slipped through a backend's fast-math could leave an index unwritten.
        Index { graph: self.graph, raw, bound: width }.to_tensor().clamp_to_index(width)
    }

    /// The columns that have these ranks in each row of a matrix, as a [view](Index::columns). Rank 0 is the largest
    /// value, and ties fall either way.
    pub(crate) fn ranks(self, ranks: Range<usize>) -> Index<'g> {
        self.argsort().columns(ranks)
    }

    /// The largest of every `size` values along each row of a matrix. Those beyond the last whole group are
    /// dropped. One GPU thread reads a whole group.
    pub(crate) fn pool_max(self, size: usize) -> Self {
        let [width, n_rows] = self.matrix("pool");
        // ggml works out the result's width in F32.
        assert!((1..=width).contains(&size) && width < 1 << 22, "pool: {size} of [{width}, {n_rows}]");
        let size = size as i32;
        // SAFETY: the tensor is contiguous F32, and has a whole group.
        self.graph.tensor(|context| unsafe {
            sys::ggml_pool_1d(context, self.raw, sys::GGML_OP_POOL_MAX, size, size, 0)
        })
    }

    /// ggml's `ARGMAX` with no safeguards: the column of the largest value in each row. Every row must hold a value
    /// above `f32::MIN`, and ties fall either way.
    pub(crate) fn bare_argmax(self) -> Index<'g> {
        let [width, n_rows] = self.matrix("argmax");
        // SAFETY: the tensor is a contiguous F32 matrix.
        let raw = self.graph.node(|context| unsafe { sys::ggml_argmax(context, self.raw) });
        Index { graph: self.graph, raw, bound: width }.reshape([1, n_rows])
    }

    /// As [`order`](Self::order), without the clamp.
    pub(crate) fn order_finite(self) -> Permutation<'g> {
        let (columns, width, n_rows) = (self.argsort(), self.width(), self.n_rows());
        if width <= MAX_GATHER {
            return Permutation(Indices::Gather(columns));
        }
        let ranks = self.graph.arange(width).repeat([width, n_rows]);
        Permutation(Indices::Scatter(ranks.scatter(columns, ranks).clamp_to_index(width)))
    }

    fn argsort(self) -> Index<'g> {
        let [width, n_rows] = self.matrix("order");
        assert!(width <= MAX_EXACT_INTEGER, "order: [{width}, {n_rows}] is wider than 2^24");
        // SAFETY: the tensor is contiguous F32 without NaN, so the result is a permutation.
        let raw = self
            .graph
            .node(|context| unsafe { sys::ggml_argsort(context, self.raw, sys::GGML_SORT_ORDER_DESC) });
        Index { graph: self.graph, raw, bound: width }
    }

    /// The column of any one of each row's maxima. It is in bounds whatever the row holds.
    fn any_argmax(self) -> Index<'g> {
        // CUDA and Metal answer -1 for a row of NaN.
        self.bare_argmax().to_tensor().clamp_to_index(self.width())
    }
}
