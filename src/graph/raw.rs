//! Where the safe layer meets raw ggml: adding nodes to a host's own graph, custom ops, and placeholder tensors.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use ggml_sys as sys;

use super::builder::Raw;
use super::{Buffer, Device, Graph, Index, Tensor};
use crate::error::panic_message;
use crate::{Error, Result};

/// Calls `build`, and turns a panic over a shape or a node count into an error.
pub(crate) fn try_build<T>(build: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(build)).map_err(|payload| Error::Graph(panic_message(&*payload)))
}

/// A host's graph and the tensors that sampling starts from.
pub(crate) struct Foreign {
    pub context: *mut sys::ggml_context,
    pub cgraph: *mut sys::ggml_cgraph,
    pub logits: Raw,
    /// For each row of logits, the index of its row of the samplers' inputs. Null if the two are in the same order.
    pub rows: Raw,
    /// A number above every value in `rows`.
    pub rows_bound: usize,
}

impl Foreign {
    /// Checks the host's tensors, and that its graph has room for `budget` more tensors and `n_leafs` more leafs. Then
    /// calls `build` with `with`, the logits and the rows, and returns the indices that it made.
    ///
    /// # Safety
    /// The pointers are valid, the graph has room for `logits` and `rows`, each of its other leafs is
    /// some node's source, and `rows` holds distinct values below `rows_bound` when it runs.
    pub(crate) unsafe fn extend<T>(
        &self,
        device: &Device,
        budget: usize,
        n_leafs: usize,
        with: &T,
        build: impl for<'g> FnOnce(&'g T, Tensor<'g>, Option<Index<'g>>) -> Index<'g>,
    ) -> Result<Raw> {
        // SAFETY: the pointers are valid, and the room is checked before anything is added.
        unsafe {
            // Copies, because ggml writes to the tensors' names and flags below.
            let (logits, rows) = (*self.logits, self.rows.as_ref().copied());
            let (logits, rows) = (&logits, rows.as_ref());
            if logits.type_ != sys::GGML_TYPE_F32 || !sys::ggml_is_contiguous(logits) || logits.view_offs != 0
            {
                return Err(Error::invalid(
                    "logits",
                    "a tensor",
                    "must be F32, contiguous and not an offset view",
                ));
            }
            if rows.is_some_and(|rows| {
                rows.type_ != sys::GGML_TYPE_I32
                    || rows.ne != [logits.ne[1], 1, 1, 1]
                    || !sys::ggml_is_contiguous(rows)
            }) {
                return Err(Error::invalid(
                    "rows",
                    "a tensor",
                    "must be contiguous I32, with one value for each row of logits",
                ));
            }
            if !sys::ggml_get_no_alloc(self.context) {
                return Err(Error::invalid("ggml context", "allocating", "must be made with no_alloc"));
            }
            for tensor in [self.logits, self.rows].into_iter().filter(|tensor| !tensor.is_null()) {
                sys::ggml_build_forward_expand(self.cgraph, tensor);
            }
            let free_bytes = sys::ggml_get_mem_size(self.context) - sys::ggml_used_mem(self.context);
            let size = sys::ggml_graph_size(self.cgraph) as usize;
            for (what, room, needed) in [
                ("tensors in the ggml context", free_bytes / sys::ggml_tensor_overhead(), budget),
                ("nodes in the ggml graph", size - sys::ggml_graph_n_nodes(self.cgraph) as usize, budget),
                ("leafs in the ggml graph", size.saturating_sub(self.count_leafs()), n_leafs),
            ] {
                if room < needed {
                    let rule = format_args!("sampling needs {needed}");
                    return Err(Error::invalid(format_args!("room for {what}"), room, rule));
                }
            }
            let graph = Graph::borrow(device, self.context, self.cgraph, budget);
            let rows = rows.map(|_| Index { graph: &graph, raw: self.rows, bound: self.rows_bound });
            try_build(|| build(with, Tensor { graph: &graph, raw: self.logits }, rows).raw)
        }
    }

    /// Counts the leafs among the nodes' sources, `logits` and `rows`. ggml has no function that returns its own count.
    ///
    /// # Safety
    /// The pointers are valid.
    unsafe fn count_leafs(&self) -> usize {
        // SAFETY: the indices are in range, and a node's sources are null or live.
        let mut leafs: Vec<_> = unsafe {
            (0..sys::ggml_graph_n_nodes(self.cgraph))
                .flat_map(|i| (*sys::ggml_graph_node(self.cgraph, i)).src)
                .chain([self.logits, self.rows])
                .filter(|tensor| tensor.as_ref().is_some_and(|tensor| tensor.op == sys::GGML_OP_NONE))
                .collect()
        };
        leafs.sort_unstable();
        leafs.dedup();
        leafs.len()
    }
}

/// Work that the CPU does as one node.
pub(crate) trait CustomOp: Any + Send + Sync {
    /// Does the share of the work that falls to `thread` of `n_threads`. ggml calls this on every thread. It must not
    /// panic.
    ///
    /// # Safety
    /// `node` is the node that [`Graph::custom`] made for this op, with its data in host memory.
    unsafe fn run(&self, node: &sys::ggml_tensor, thread: usize, n_threads: usize);
}

/// An argument of a custom op.
#[derive(Clone, Copy)]
pub(crate) enum Argument<'a, 'g> {
    Tensor(Tensor<'g>),
    Index(Index<'g>),
    Buffer(&'a Buffer),
}

impl Graph {
    /// A `[width, n_rows]` node that runs `op`. If the graph is borrowed, the caller keeps `op` alive.
    pub(crate) fn custom<'g, Op: CustomOp>(
        &'g self,
        op: &Arc<Op>,
        [width, n_rows]: [usize; 2],
        arguments: &[Argument<'_, 'g>],
    ) -> Tensor<'g> {
        unsafe extern "C-unwind" fn call<Op: CustomOp>(
            node: Raw,
            thread: c_int,
            n_threads: c_int,
            op: *mut c_void,
        ) {
            // SAFETY: ggml passes back the node and the pointer that it was given.
            unsafe { (*op.cast::<Op>()).run(&*node, thread as usize, n_threads as usize) }
        }
        assert!(self.device().is_cpu() && arguments.len() < sys::GGML_MAX_SRC as usize);
        let mut sources = [ptr::null_mut(); sys::GGML_MAX_SRC as usize];
        for (source, &argument) in sources.iter_mut().zip(arguments) {
            *source = match argument {
                Argument::Tensor(tensor) => self.own(tensor),
                Argument::Index(index) => index.raw,
                Argument::Buffer(buffer) => self.import(buffer),
            };
        }
        self.keep(op.clone());
        let (data, n) = (Arc::as_ptr(op).cast_mut().cast(), arguments.len() as c_int);
        // SAFETY: the sources are this graph's, and `data` stays alive and matches `call`.
        self.tensor(|context| unsafe {
            let (kind, sources) = (sys::GGML_TYPE_F32, sources.as_mut_ptr());
            sys::ggml_custom_4d(
                context,
                kind,
                width as i64,
                n_rows as i64,
                1,
                1,
                sources,
                n,
                Some(call::<Op>),
                sys::GGML_N_TASKS_MAX,
                data,
            )
        })
    }

    /// A matrix that stands in for a model's logits in a graph that never runs.
    pub(crate) fn placeholder(&self, name: &str, [width, n_rows]: [usize; 2]) -> Tensor<'_> {
        // SAFETY: the caller has checked the sizes, and the new tensor is not shared.
        let tensor = self.tensor(|context| unsafe {
            sys::ggml_new_tensor_2d(context, sys::GGML_TYPE_F32, width as i64, n_rows as i64)
        });
        // SAFETY: as above.
        unsafe { super::builder::set_name(tensor.raw, "", name) };
        tensor
    }

    /// As [`placeholder`](Self::placeholder), for a list of indices.
    pub(crate) fn placeholder_index(&self, name: &str, len: usize, bound: usize) -> Index<'_> {
        // SAFETY: as in `placeholder`.
        let raw =
            self.node(|context| unsafe { sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_I32, len as i64) });
        // SAFETY: as above.
        unsafe { super::builder::set_name(raw, "", name) };
        Index { graph: self, raw, bound }
    }
}
