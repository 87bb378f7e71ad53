//! Attaches the sampling nodes to a raw ggml graph, for hosts that build theirs without this crate.

#![allow(unsafe_code)]

use ggml_sys::{ggml_cgraph, ggml_context, ggml_tensor};

use crate::candidates::Compiled;
use crate::graph::Foreign;
use crate::head::Subgraph;
use crate::lower::N_LEAFS;
use crate::{Form, Result};

impl Subgraph {
    /// Adds the nodes to a raw graph, after `logits`, and returns the tokens as an I32 tensor of
    /// `[1, rows]`. That tensor is not in the graph until the host expands something that uses it.
    /// In [`Form::Shortlist`] the graph never has the tokens, and the result is null.
    ///
    /// `logits` is contiguous F32 of `[n_logits, rows]`, where `rows` may be 0. Row `i` uses the
    /// inputs that were staged `i`th; or, if `rows` is not null, those staged `rows[i]`th, which
    /// lets one upload serve several graphs.
    ///
    /// # Errors
    /// If the tensors have the wrong type or shape, the context was not made with `no_alloc`, or the
    /// context or the graph has no room for [`n_tensors`](Self::n_tensors) more. No sampling node is
    /// then added.
    ///
    /// # Safety
    /// - The pointers are valid, and nothing else uses them during the call.
    /// - `cgraph` holds `logits` and `rows` with what they depend on, or has room for all that. Each
    ///   of its other leafs is the source of one of its nodes.
    /// - The graph runs on the head's device, and only while this subgraph or its head is alive.
    /// - `rows` then holds distinct values below the number of staged rows.
    /// - One such graph runs at a time. [`Head::upload`](crate::Head::upload) returns before it
    ///   starts, and it has finished (`ggml_backend_synchronize`) before the head's next upload or
    ///   [`read`](crate::Head::read).
    /// - On an RPC device, no other thread uses that server while the host starts the graph.
    pub unsafe fn attach_raw(
        &self,
        context: *mut ggml_context,
        cgraph: *mut ggml_cgraph,
        logits: *mut ggml_tensor,
        rows: *mut ggml_tensor,
    ) -> Result<*mut ggml_tensor> {
        let foreign = Foreign { context, cgraph, logits, rows, rows_bound: self.0.params.n_rows_max };
        // SAFETY: the caller promises that the pointers are valid and not otherwise in use, and that the graph runs
        // only while the subgraph's buffers are alive.
        let tokens = unsafe {
            foreign.extend(&self.0.device, self.n_tensors() - N_LEAFS, N_LEAFS, &*self.0, Compiled::attach)
        }?;
        Ok(if self.0.lowering.form() == Form::Shortlist { std::ptr::null_mut() } else { tokens })
    }
}
