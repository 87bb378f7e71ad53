//! Matrix products that give each token the bits that it would get alone.
//!
//! For several tokens, ggml may pick a kernel that sums in another order. Here each thread has ggml multiply a slab
//! of the weights by one token at a time, on a backend of the thread's own.

use std::ops::Range;
use std::ptr;

use ggml_sys as sys;

use super::probe::KernelProbe;
use super::{ThreadShare, row_at, shape};
use crate::graph::{Executor, nodes};
use crate::{Irreproducible, Result};

/// A slab starts at a multiple of this many rows, so that it splits no group of repacked rows.
const SLAB_ALIGNMENT: usize = 16;
/// The size of a slab of repacked weights. ggml reads the whole slab again for each token, so it should fit in a core's
/// cache.
const REPACKED_SLAB_BYTES: usize = 384 << 10;

/// A matrix product that is computed slab by slab. It keeps the operation and the weights, which the node loses when it
/// is turned into a custom node.
#[derive(Clone, Copy)]
pub(super) struct SlabProduct {
    pub(super) op: sys::ggml_op,
    pub(super) weights: *const sys::ggml_tensor,
}

impl SlabProduct {
    /// Prepares a `MUL_MAT` or `MUL_MAT_ID` node to be replaced. `None` if the node is reproducible as it is.
    ///
    /// # Safety
    /// The node's sources are live.
    pub(super) unsafe fn take_over(
        node: &mut sys::ggml_tensor,
        probe: &mut KernelProbe,
    ) -> Result<Option<Self>> {
        // The CPU runs a product with a Hadamard matrix as a transform of each row by itself.
        if node.op == sys::GGML_OP_MUL_MAT && node.op_params[1] == sys::GGML_HINT_SRC0_IS_HADAMARD as i32 {
            return Ok(None);
        }
        // SAFETY: as the caller promises. A tensor's buffer and what it is a view of are null or live.
        let (weights, input, group) = unsafe {
            let (weights, input) = (&*node.src[0], &*node.src[1]);
            let whole = weights.view_src.as_ref().unwrap_or(weights);
            let is_weights = !whole.buffer.is_null()
                && sys::ggml_backend_buffer_get_usage(whole.buffer) == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
            if !is_weights && !nodes::is_adapter_factor(whole) {
                return Err(Irreproducible::Operation("a product of two activations".into()).into());
            }
            (weights, input, nodes::interleaved_rows(whole).map_err(Irreproducible::Storage)?)
        };
        let is_batch_invariant = if probe.has_accelerator() {
            // The scheduler would give the accelerator only the products that are large enough, which depends on the
            // batch.
            false
        } else if node.op == sys::GGML_OP_MUL_MAT_ID {
            // Repacked experts always take one token at a time.
            input.ne[2] == 1 || group > 1
        } else {
            // SAFETY: the weights are live, in the CPU's memory.
            input.ne[1] == 1
                || weights.view_src.is_null()
                    && input.type_ == sys::GGML_TYPE_F32
                    && unsafe { probe.is_batch_invariant(weights, group) }?
        };
        if is_batch_invariant {
            return Ok(None);
        }
        let product = Self { op: node.op, weights: node.src[0] };
        if group > 1 {
            // The CPU refuses repacked weights as the source of any node but a product.
            node.src[0] = ptr::null_mut();
        }
        Ok(Some(product))
    }

    /// Computes one thread's share of the rows of weights, a slab at a time.
    ///
    /// # Safety
    /// `node` is running, `self` came from [`take_over`](Self::take_over) on it, and no other thread has the same
    /// share.
    pub(super) unsafe fn run(
        self,
        node: &sys::ggml_tensor,
        share: ThreadShare,
        executor: &mut Executor,
    ) -> Result<()> {
        // SAFETY: the weights outlive the graph.
        let weights = unsafe { &*self.weights };
        let n_rows = shape(weights)[1];
        let per_thread = n_rows.div_ceil(share.n_threads).next_multiple_of(SLAB_ALIGNMENT);
        let most = if weights.extra.is_null() { per_thread } else { REPACKED_SLAB_BYTES / weights.nb[1] };
        let per_slab = per_thread.div_ceil(per_thread.div_ceil(most.max(1))).next_multiple_of(SLAB_ALIGNMENT);
        let end = n_rows.min((share.thread + 1) * per_thread);
        for start in (share.thread * per_thread..end).step_by(per_slab) {
            // SAFETY: as the caller promises, and these rows are this thread's.
            unsafe { self.multiply(node, start..end.min(start + per_slab), executor) }?;
        }
        Ok(())
    }

    /// Computes the results of `node` for some rows of the weights, one token at a time.
    ///
    /// # Safety
    /// With these weights and this operation, `node` is a product that the CPU can run, and all its tensors have their
    /// data. The rows are whole groups, and nothing else touches their results.
    pub(super) unsafe fn multiply(
        self,
        node: &sys::ggml_tensor,
        rows: Range<usize>,
        executor: &mut Executor,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        let (mut slab, input) = unsafe { (*self.weights, &*node.src[1]) };
        (slab.ne[1], slab.data) = (rows.len() as i64, row_at(&slab, [rows.start, 0, 0]));
        let mut out = sys::ggml_tensor { op: self.op, op_params: Default::default(), ..*node };
        (out.ne[0], out.data) = (slab.ne[1], node.data.wrapping_byte_add(rows.start * size_of::<f32>()));
        if self.op == sys::GGML_OP_MUL_MAT_ID {
            out.src[0] = &raw mut slab;
            // SAFETY: this is the node with fewer rows. The reference kernels take one token at a time.
            return unsafe { executor.run([&raw mut out].into_iter()) };
        }
        let ([.., n2, n3], [.., slab_n2, slab_n3]) = (shape(input), shape(&slab));
        for (i2, i3) in (0..n3).flat_map(|i3| (0..n2).map(move |i2| (i2, i3))) {
            let data = row_at(&slab, [0, i2 / (n2 / slab_n2), i3 / (n3 / slab_n3)]);
            let mut matrix = sys::ggml_tensor { ne: [slab.ne[0], slab.ne[1], 1, 1], data, ..slab };
            let (mut input, mut out) = (as_single_rows(input, i2, i3), as_single_rows(&out, i2, i3));
            out.src[..2].copy_from_slice(&[&raw mut matrix, &raw mut input]);
            // SAFETY: this is one matrix of the node, with fewer rows.
            unsafe { executor.run([&raw mut out].into_iter()) }?;
        }
        Ok(())
    }
}

/// The matrix at `[i2, i3]` of a tensor, as a stack of matrices of one row each. ggml multiplies each of those with its
/// kernel for a single token.
fn as_single_rows(tensor: &sys::ggml_tensor, i2: usize, i3: usize) -> sys::ggml_tensor {
    let ([width, n_rows, ..], [value, row, ..]) = (tensor.ne, tensor.nb);
    let nb = [value, row, row, row * n_rows as usize];
    sys::ggml_tensor { ne: [width, 1, n_rows, 1], nb, data: row_at(tensor, [0, i2, i3]), ..*tensor }
}
