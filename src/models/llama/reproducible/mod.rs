//! Rewrites llama.cpp's graphs, so that a token's logits do not depend on the batch, the cache's order or the threads.
//!
//! Attention and matrix products are the two operations whose rounding depends on those things. Their nodes are turned
//! into custom nodes in place, so a graph keeps its size. Every other operation must be one that is known to round all
//! tokens alike, or the model is refused.

mod adapters;
mod attention;
mod mixer;
mod probe;
mod product;

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use ggml_sys as sys;
use parking_lot::Mutex;

use self::attention::Attention;
use self::mixer::Mixer;
use self::probe::KernelProbe;
use self::product::SlabProduct;
use crate::error::panic_message;
use crate::graph::{Executor, nodes};
use crate::{Error, Irreproducible, Result};

/// Rewrites one context's graphs, and owns the memory that the rewritten nodes work in. It must outlive the graphs.
pub(super) struct Rewriter {
    probe: Mutex<KernelProbe>,
    /// For each node of the first graph that rounds along a row, its operation and the row's length. Later graphs must
    /// have the same list.
    row_lengths: Mutex<Option<Vec<(sys::ggml_op, i64)>>>,
    /// A worker for each thread.
    workers: Vec<Mutex<Worker>>,
    /// The first error in a rewritten node, which cannot be returned through ggml.
    error: Mutex<Option<Error>>,
}

/// What one thread needs to run its share of a rewritten node.
struct Worker {
    executor: Executor,
    mixer: Mixer,
}

/// What a rewritten node does.
#[derive(Clone, Copy)]
enum Replacement {
    Attention(Attention),
    Product(SlabProduct),
}

/// A rewritten node's `op_params`. They start with ggml's `ggml_custom_op_params`.
#[derive(Clone, Copy)]
#[repr(C)]
struct CustomParams {
    function: sys::ggml_custom_op_t,
    n_tasks: c_int,
    rewriter: *const Rewriter,
    replacement: Replacement,
}

const _: () = assert!(size_of::<CustomParams>() <= sys::GGML_MAX_OP_PARAMS as usize);

impl Rewriter {
    pub(super) fn new(n_threads: usize) -> Result<Self> {
        let worker = |_| {
            let executor = Executor::alone()?.with_reference_kernels()?;
            Ok(Mutex::new(Worker { executor, mixer: Mixer::new() }))
        };
        let workers = (0..n_threads).map(worker).collect::<Result<_>>()?;
        Ok(Self {
            probe: Mutex::new(KernelProbe::new()?),
            row_lengths: Mutex::default(),
            workers,
            error: Mutex::default(),
        })
    }

    /// Rewrites a model's nodes. Fails if its logits would still not be reproducible, but the graph can run either way.
    ///
    /// # Safety
    /// The nodes are those of a graph that is not allocated yet. The graph will run on the CPU, and `self` is neither
    /// moved nor dropped until it has run for the last time.
    pub(super) unsafe fn rewrite(&self, model_nodes: &[*mut sys::ggml_tensor]) -> Result<()> {
        use sys::*;
        // SAFETY: as the caller promises.
        unsafe { adapters::sort_terms(model_nodes) };
        let (mut row_lengths, mut is_truncated) = (Vec::new(), false);
        for &node in model_nodes {
            // SAFETY: as the caller promises, the node and its sources are live, and nothing else is using them.
            unsafe {
                let node = &mut *node;
                match node.op {
                    // These move values, or round each by itself as IEEE 754 prescribes.
                    GGML_OP_NONE | GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE => {}
                    GGML_OP_CONT | GGML_OP_CPY | GGML_OP_DUP | GGML_OP_CONCAT | GGML_OP_REPEAT
                    | GGML_OP_PAD => {}
                    GGML_OP_GET_ROWS | GGML_OP_SET_ROWS | GGML_OP_FILL | GGML_OP_CLAMP | GGML_OP_ADD_ID => {}
                    GGML_OP_ADD | GGML_OP_SUB | GGML_OP_MUL | GGML_OP_DIV | GGML_OP_SQR | GGML_OP_SQRT => {}
                    // One thread does each row of these, and its rounding depends on that row alone.
                    GGML_OP_NORM | GGML_OP_RMS_NORM | GGML_OP_L2_NORM | GGML_OP_SCALE | GGML_OP_UNARY
                    | GGML_OP_GLU | GGML_OP_ROPE | GGML_OP_SOFT_MAX | GGML_OP_SUM_ROWS | GGML_OP_ARGSORT
                    | GGML_OP_TOP_K => {
                        // Without outputs the last layer has no rows, and llama.cpp leaves some of its nodes out.
                        is_truncated |= node.ne.contains(&0);
                        row_lengths.extend((!is_truncated).then_some((node.op, (*node.src[0]).ne[0])));
                    }
                    GGML_OP_FLASH_ATTN_EXT => {
                        let attention = Attention::take_over(node)?;
                        self.replace(node, Replacement::Attention(attention));
                    }
                    GGML_OP_MUL_MAT | GGML_OP_MUL_MAT_ID => {
                        if let Some(product) = SlabProduct::take_over(node, &mut self.probe.lock())? {
                            self.replace(node, Replacement::Product(product));
                        }
                    }
                    _ => return Err(Irreproducible::Operation(nodes::text(ggml_op_desc(node))).into()),
                }
            }
        }
        // If a node's row ran across tokens, each token would be rounded by its place in the batch. The length of such
        // a row changes with the batch, so it shows as a difference from the first graph.
        let mut first = self.row_lengths.lock();
        let first = first.get_or_insert_with(|| row_lengths.clone());
        let is_alike = if is_truncated { first.starts_with(&row_lengths) } else { *first == row_lengths };
        if is_alike { Ok(()) } else { Err(Irreproducible::Shape.into()) }
    }

    /// Lets the next graph differ from those before it, as it does after a change of adapters.
    pub(super) fn expect_another_graph(&self) {
        *self.row_lengths.lock() = None;
    }

    /// Returns the first error in a rewritten node since this was last called.
    pub(super) fn take_error(&self) -> Result<()> {
        self.error.lock().take().map_or(Ok(()), Err)
    }

    fn replace(&self, node: &mut sys::ggml_tensor, replacement: Replacement) {
        let params =
            CustomParams { function: Some(run), n_tasks: sys::GGML_N_TASKS_MAX, rewriter: self, replacement };
        node.op = sys::GGML_OP_CUSTOM;
        // SAFETY: `op_params` has room for a `CustomParams`, as is asserted at compile time.
        unsafe { node.op_params.as_mut_ptr().cast::<CustomParams>().write_unaligned(params) };
    }
}

/// Does one thread's share of a rewritten node.
unsafe extern "C-unwind" fn run(
    node: *mut sys::ggml_tensor,
    thread: c_int,
    n_threads: c_int,
    _: *mut c_void,
) {
    // SAFETY: ggml passes a node whose parameters `replace` has written, and the rewriter outlives its graph.
    let (node, rewriter, replacement) = unsafe {
        let params = ptr::addr_of!((*node).op_params).cast::<CustomParams>().read_unaligned();
        (&*node, &*params.rewriter, params.replacement)
    };
    let share =
        ThreadShare { thread: thread as usize, n_threads: rewriter.workers.len().min(n_threads as usize) };
    let Some(worker) = rewriter.workers.get(share.thread) else { return };
    let Worker { executor, mixer } = &mut *worker.lock();
    // SAFETY: the node is running, and each thread has another share.
    let result = catch_unwind(AssertUnwindSafe(|| unsafe {
        match replacement {
            Replacement::Attention(attention) => {
                attention.run(node, share, mixer);
                Ok(())
            }
            Replacement::Product(product) => product.run(node, share, executor),
        }
    }));
    let panicked = |payload: Box<_>| Error::Backend(format!("a node panicked: {}", panic_message(&*payload)));
    if let Err(error) = result.map_err(panicked).flatten() {
        rewriter.error.lock().get_or_insert(error);
    }
}

/// One thread's index among the `n_threads` that run a node, which decides its share of the work.
#[derive(Clone, Copy)]
struct ThreadShare {
    thread: usize,
    n_threads: usize,
}

/// The address of a tensor's row, by its index in dimensions 1 to 3.
fn row_at(tensor: &sys::ggml_tensor, index: [usize; 3]) -> *mut c_void {
    tensor
        .data
        .wrapping_byte_add(index.iter().zip(&tensor.nb[1..]).map(|(index, stride)| index * stride).sum())
}

fn shape(tensor: &sys::ggml_tensor) -> [usize; 4] {
    tensor.ne.map(|n| n as usize)
}
