//! Sums and maxima of rows of any width.
//!
//! Vulkan and Metal reduce a whole row on only 32 threads or so. A wide row is therefore reduced block by block first.

use super::sieve::{PADDING, TAG};
use crate::graph::{Index, MAX_GATHER, Tensor, View};
use crate::program::MAX_FAN;

const BLOCK: usize = MAX_FAN * MAX_FAN;

/// Each row's sum, as a column.
pub(super) fn sum(values: Tensor<'_>) -> Tensor<'_> {
    let width = values.width();
    if width <= MAX_GATHER {
        return values.sum();
    }
    block_sums(values.pad_with(width.next_multiple_of(BLOCK), 0.0), BLOCK).sum()
}

/// The sum of each block of a matrix whose rows are whole blocks. Vulkan rounds the number of blocks up, and its robust
/// buffer access, which ggml leaves on for sums, drops the extra results.
pub(super) fn block_sums(values: Tensor<'_>, block: usize) -> Tensor<'_> {
    let (n_blocks, n_rows) = (values.width() / block, values.n_rows());
    values.reshape([block, n_blocks * n_rows]).sum().reshape([n_blocks, n_rows])
}

/// The largest value in each row of a matrix, and the first column that has it. Both are columns.
pub(super) struct Maximum<'g> {
    pub value: Tensor<'g>,
    pub column: Tensor<'g>,
}

/// The maximum of each row of finite values. Only the nodes of the field that is used will run.
pub(super) fn maximum(values: Tensor<'_>) -> Maximum<'_> {
    let width = values.width();
    if width <= BLOCK {
        let value = values.pool_max(width);
        return Maximum { value, column: first_at(values, value).to_tensor() };
    }
    let values = values.pad_with(width.next_multiple_of(BLOCK), PADDING);
    let maxima = values.pool_max(MAX_FAN).pool_max(MAX_FAN);
    let value = maxima.pool_max(maxima.width());
    let block = first_at(maxima, value);
    let lane = first_at(View::from(values).gather_groups(BLOCK, block), value);
    Maximum { value, column: block.to_tensor() * BLOCK as f32 + lane.to_tensor() }
}

/// The first column of each row that holds `maximum`. Backends break ties differently, so this leaves none: the sign is
/// 0 at every maximum and -1 elsewhere, and a small ramp favours the lowest column.
fn first_at<'g>(values: Tensor<'g>, maximum: Tensor<'g>) -> Index<'g> {
    ((values - maximum).sign() - values.graph().ramp(values.width(), TAG)).bare_argmax()
}
