//! Computes chosen logits with the output layer's own nodes, on a copy of just their rows of weights.
//!
//! ggml picks a kernel by the weights' type and layout and by the number of hidden states. All of those are
//! the same here as in the model's graph, so the logits come out with the same bits.

use std::ptr;

use ggml_sys as sys;
use smallvec::SmallVec;

use super::OutputLayer;
use crate::graph::Threads;
use crate::graph::executor::Executor;
use crate::graph::nodes::matrix_like;
use crate::{Result, Token};

/// Rows are copied and multiplied in pieces of at most this many, so that the copies are still in the CPU's cache when
/// the product reads them.
const MAX_PIECE_ROWS: usize = 96;
/// ggml's kernels work on up to this many rows at a time, so a piece is padded to about a multiple of it.
const KERNEL_ROWS: usize = 16;

/// The executor and the scratch memory with which one thread computes logits.
pub(crate) struct Product {
    executor: Executor,
    /// The copied rows of weights. They are stored as `u128` for its alignment.
    weights: Vec<u128>,
    out: Vec<f32>,
}

impl Product {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { executor: Executor::alone()?, weights: Vec::new(), out: Vec::new() })
    }

    /// Appends to `logits` those of the tokens `ids`, which must be in ascending order.
    ///
    /// `hidden` holds all hidden states of the batch, `index` picks the one whose logits are wanted, and `terms` are
    /// what adapters add to its products. Returns the number of rows of weights that were multiplied.
    pub(crate) fn logits(
        &mut self,
        layer: &OutputLayer,
        hidden: &[f32],
        index: usize,
        terms: &[&[f32]],
        ids: &[Token],
        logits: &mut Vec<f32>,
    ) -> Result<usize> {
        // The kernel depends on the number of hidden states, so the whole batch is multiplied as it is in the model's
        // graph. A reproducible graph computes each state as if it were alone.
        let alone = &hidden[index * layer.width()..][..layer.width()];
        let (hidden, index) = if layer.is_reproducible { (alone, 0) } else { (hidden, index) };
        let (group, group_bytes) = (layer.group, layer.group * layer.row_bytes());
        self.weights
            .resize(((MAX_PIECE_ROWS + KERNEL_ROWS) * layer.row_bytes()).div_ceil(size_of::<u128>()), 0);
        let groups = ids.chunk_by(|a, b| *a as usize / group == *b as usize / group);
        let (mut groups, mut n_computed) = (groups.peekable(), 0);
        while groups.peek().is_some() {
            let piece: SmallVec<[&[Token]; MAX_PIECE_ROWS]> =
                groups.by_ref().take(MAX_PIECE_ROWS / group).collect();
            let copies = bytemuck::cast_slice_mut(&mut self.weights).chunks_exact_mut(group_bytes);
            for (ids, copy) in piece.iter().zip(copies) {
                let first = ids[0] as usize / group * group;
                copy.copy_from_slice(layer.bytes(first..first + group));
            }
            // Some kernels are picked only if the number of rows is a multiple of 2 or 4. So the piece is padded to a
            // number that leaves the same remainder by 4 as the layer's does.
            let shortfall = layer.n_rows().wrapping_neg() % 4;
            let n_rows = (piece.len() * group + shortfall).next_multiple_of(KERNEL_ROWS) - shortfall;
            let weights = bytemuck::cast_slice(&self.weights);
            let add_terms = |out: &mut [f32]| {
                for (ids, out) in piece.iter().zip(out[index * n_rows..].chunks_mut(group)) {
                    for id in ids.iter().map(|&id| id as usize) {
                        terms.iter().for_each(|term| out[id % group] += term[id]);
                    }
                }
            };
            layer.multiply(
                &mut self.executor,
                &weights[..n_rows * layer.row_bytes()],
                hidden,
                &mut self.out,
                add_terms,
            )?;
            for (ids, out) in piece.iter().zip(self.out[index * n_rows..].chunks(group)) {
                logits.extend(ids.iter().map(|&id| out[id as usize % group]));
            }
            n_computed += piece.len() * group;
        }
        Ok(n_computed)
    }
}

impl OutputLayer {
    /// Every logit of each hidden state, as the model's graph computes them.
    pub(crate) fn all_logits(&self, threads: &mut Threads, hidden: &[f32]) -> Result<Vec<f32>> {
        // SAFETY: the threads are borrowed until the executor is dropped.
        let (mut executor, mut logits) = (unsafe { Executor::new(threads) }?, Vec::new());
        self.multiply(&mut executor, self.bytes(0..self.n_rows()), hidden, &mut logits, |_| ())?;
        Ok(logits)
    }

    /// Runs the layer's nodes on `weights`, which must be whole groups of its rows, aligned as the originals are.
    /// `edit` may change the products before the elementwise nodes get them.
    fn multiply(
        &self,
        executor: &mut Executor,
        weights: &[u8],
        hidden: &[f32],
        out: &mut Vec<f32>,
        edit: impl FnOnce(&mut [f32]),
    ) -> Result<()> {
        let (n_rows, n_states) = (weights.len() / self.row_bytes(), hidden.len() / self.width());
        assert!(n_rows > 0 && n_rows.is_multiple_of(self.group) && n_states > 0);
        out.resize(n_rows * n_states, 0.0);
        let floats = |like: &sys::ggml_tensor, data: *const f32, width| sys::ggml_tensor {
            buffer: ptr::null_mut(),
            ..matrix_like(like, data.cast(), [width, n_states], width * size_of::<f32>())
        };
        let mut weights =
            matrix_like(&self.weights, weights.as_ptr(), [self.width(), n_rows], self.row_bytes());
        let mut hidden = floats(&self.nodes[0], hidden.as_ptr(), self.width());
        hidden.op = sys::GGML_OP_NONE;
        // The elementwise nodes work in place.
        let out = out.as_mut_ptr();
        let mut nodes: SmallVec<[_; 4]> = self.nodes.iter().map(|node| floats(node, out, n_rows)).collect();
        nodes[0].src[..2].copy_from_slice(&[&raw mut weights, &raw mut hidden]);
        let (n_nodes, nodes) = (nodes.len(), nodes.as_mut_ptr());
        // SAFETY: these are nodes that the CPU runs in the model's graph, and `Site::find` has counted them. Their
        // shapes agree with each other and with the slices, of which only `out` is written.
        unsafe {
            (1..n_nodes).for_each(|index| (*nodes.add(index)).src[0] = nodes.add(index - 1));
            executor.run([nodes].into_iter())?;
            edit(std::slice::from_raw_parts_mut(out, n_rows * n_states));
            if n_nodes > 1 { executor.run((1..n_nodes).map(|index| nodes.add(index))) } else { Ok(()) }
        }
    }
}
