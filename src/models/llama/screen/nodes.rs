//! Puts the screen's nodes into llama.cpp's graphs.

use std::sync::Arc;

use ggml_sys as sys;

use crate::candidates::Compiled;
use crate::graph::{Foreign, OutputLayer, Site};
use crate::head::Subgraph;
use crate::lower::Lowering;
use crate::lower::cpu::{KernelForm, Screener};
use crate::program::Op;
use crate::{Result, Unscreened};

/// The screen's nodes, and the output layer that they precede in the newest graph.
pub(in crate::models::llama) struct ScreenNodes {
    pub screener: Screener,
    /// The newest graph's output layer, or the reason that it cannot be screened. `None` before the first graph.
    pub layer: Option<Result<Arc<OutputLayer>, Unscreened>>,
    is_reproducible: bool,
}

impl ScreenNodes {
    pub(in crate::models::llama) fn new(is_reproducible: bool) -> Self {
        Self { screener: Screener::new(), layer: None, is_reproducible }
    }

    /// Adds the subgraph as [`Subgraph::attach_raw`] does, and a screen too if the graph allows one.
    ///
    /// # Safety
    /// As for [`Subgraph::attach_raw`], and `rows` is not null. The graph is not allocated yet, no older graph runs
    /// again, and the model outlives every use of [`layer`](Self::layer).
    pub(in crate::models::llama) unsafe fn attach_with(
        &mut self,
        subgraph: &Subgraph,
        context: *mut sys::ggml_context,
        cgraph: *mut sys::ggml_cgraph,
        logits: *mut sys::ggml_tensor,
        rows: *mut sys::ggml_tensor,
    ) -> Result<()> {
        let Compiled { device, params, program, .. } = &*subgraph.0;
        self.screener.disarm();
        // SAFETY: as the caller promises. The screen's nodes use only the hidden states, `rows` and buffers.
        unsafe {
            let found = Site::find(cgraph, logits);
            subgraph.attach_raw(context, cgraph, logits, rows)?;
            let (site, layer) = match found {
                Ok((site, mut layer)) => {
                    layer.is_reproducible = self.is_reproducible;
                    (Some(site), Ok(Arc::new(layer)))
                }
                Err(reason) => (None, Err(reason)),
            };
            self.layer = Some(layer);
            let (Some(site), Ok(form)) = (site, kernel_of(subgraph)) else { return Ok(()) };
            let foreign =
                Foreign { context, cgraph, logits: site.hidden, rows, rows_bound: params.n_rows_max };
            let bypass = site.precede(|| {
                foreign.extend(device, Screener::N_TENSORS, 0, form, |form, hidden, rows| {
                    self.screener.attach(form, hidden, rows);
                    rows.expect("llama.cpp's graphs have row indices")
                })
            })?;
            self.screener.arm(form, &program.ops, bypass);
        }
        Ok(())
    }
}

/// The subgraph's CPU kernel, if that runs the whole chain as one node, as a screen requires.
pub(in crate::models::llama) fn kernel_of(subgraph: &Subgraph) -> Result<&KernelForm, Unscreened> {
    match &subgraph.0.lowering {
        Lowering::Kernel(_) if subgraph.0.program.ops.contains(&Op::Tensors) => Err(Unscreened::Tensors),
        Lowering::Kernel(form) => Ok(form),
        Lowering::Device(_) | Lowering::Shortlist(_) => Err(Unscreened::Form),
    }
}
