//! Matrix products that give each token the bits that it would get alone.
//!
//! For several tokens, ggml may pick a kernel that sums in another order. Here each thread has ggml multiply a slab
//! of the weights by one token at a time, on a backend of the thread's own.

use std::ops::Range;
use std::ptr;

use ggml_sys as sys;

use super::probe::Probe;
use super::{Share, row_at, shape};
use crate::graph::{Executor, nodes};
use crate::{Irreproducible, Result};

/// A slab starts at a multiple of this many rows, so that it splits no group of repacked ones.
const GROUP: usize = 16;
/// ggml goes through all of a repacked slab for each token, so it should stay in a core's cache.
const REPACKED_SLAB_BYTES: usize = 384 << 10;

/// What a product's node no longer says once it is a custom one.
#[derive(Clone, Copy)]
pub(super) struct SlabProduct {
    pub(super) op: sys::ggml_op,
    pub(super) weights: *const sys::ggml_tensor,
}

impl SlabProduct {
    /// Prepares a `MUL_MAT` or `MUL_MAT_ID` node to be replaced. `None` if it is right as it is.
    ///
    /// # Safety
    /// The node's sources are live.
    pub(super) unsafe fn take_over(node: &mut sys::ggml_tensor, probe: &mut Probe) -> Result<Option<Self>> {
        // The CPU runs this as a transform of each row.
        if node.op == sys::GGML_OP_MUL_MAT && node.op_params[1] == sys::GGML_HINT_SRC0_IS_HADAMARD as i32 {
            return Ok(None);
        }
        // SAFETY: as the caller promises. A tensor's buffer and what it is a view of are null or live.
        let (weights, input, group) = unsafe {
            let (weights, input) = (&*node.src[0], &*node.src[1]);
            let whole = weights.view_src.as_ref().unwrap_or(weights);
            let is_weights = !whole.buffer.is_null()
                && sys::ggml_backend_buffer_get_usage(whole.buffer) == sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
            if !is_weights && !nodes::is_adapters(whole) {
                return Err(Irreproducible::Operation("a product of two activations".into()).into());
            }
            (weights, input, nodes::interleaved_rows(whole).map_err(Irreproducible::Storage)?)
        };
        let is_right = if probe.has_accelerator() {
            // The scheduler would give it those products that are large enough.
            false
        } else if node.op == sys::GGML_OP_MUL_MAT_ID {
            // Repacked experts always take one token at a time.
            input.ne[2] == 1 || group > 1
        } else {
            // SAFETY: the weights are live, in the CPU's memory.
            input.ne[1] == 1
                || weights.view_src.is_null()
                    && input.type_ == sys::GGML_TYPE_F32
                    && unsafe { probe.is_equal_at_any_width(weights, group) }?
        };
        if is_right {
            return Ok(None);
        }
        let product = Self { op: node.op, weights: node.src[0] };
        if group > 1 {
            // The CPU declines any node but a product that has repacked weights as a source.
            node.src[0] = ptr::null_mut();
        }
        Ok(Some(product))
    }

    /// # Safety
    /// `node` is the running node that this took over, and no other thread has the same share.
    pub(super) unsafe fn run(
        self,
        node: &sys::ggml_tensor,
        share: Share,
        executor: &mut Executor,
    ) -> Result<()> {
        // SAFETY: the weights outlive the graph.
        let weights = unsafe { &*self.weights };
        let n_rows = shape(weights)[1];
        let per_thread = n_rows.div_ceil(share.n_threads).next_multiple_of(GROUP);
        let most = if weights.extra.is_null() { per_thread } else { REPACKED_SLAB_BYTES / weights.nb[1] };
        let per_slab = per_thread.div_ceil(per_thread.div_ceil(most.max(1))).next_multiple_of(GROUP);
        let end = n_rows.min((share.thread + 1) * per_thread);
        for start in (share.thread * per_thread..end).step_by(per_slab) {
            // SAFETY: as the caller promises, and these rows are this thread's.
            unsafe { self.multiply(node, start..end.min(start + per_slab), executor) }?;
        }
        Ok(())
    }

    /// Computes those results of `node` that some rows of the weights give.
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
            let (mut input, mut out) = (one_by_one(input, i2, i3), one_by_one(&out, i2, i3));
            out.src[..2].copy_from_slice(&[&raw mut matrix, &raw mut input]);
            // SAFETY: this is one matrix of the node, with fewer rows.
            unsafe { executor.run([&raw mut out].into_iter()) }?;
        }
        Ok(())
    }
}

/// One matrix of a tensor, as a stack of matrices that have one row each.
fn one_by_one(tensor: &sys::ggml_tensor, i2: usize, i3: usize) -> sys::ggml_tensor {
    let ([width, n_rows, ..], [value, row, ..]) = (tensor.ne, tensor.nb);
    let nb = [value, row, row, row * n_rows as usize];
    sys::ggml_tensor { ne: [width, 1, n_rows, 1], nb, data: row_at(tensor, [0, i2, i3]), ..*tensor }
}
