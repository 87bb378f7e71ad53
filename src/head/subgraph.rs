//! A handle on a layout's graph nodes, and the methods of [`Layout`] that inspect them without running them.

use std::sync::Arc;

use crate::candidates::Compiled;
use crate::graph::DumpFormat;
use crate::samplers::Stage;
use crate::{Cost, Device, HeadParams, Layout, Result};

/// The graph side of a [`Head`](super::Head), for a host that builds its graph in a callback.
/// Cheap to clone.
#[derive(Clone)]
pub struct Subgraph(pub(crate) Arc<Compiled>);

impl Subgraph {
    /// The nodes that the subgraph adds to a graph.
    pub fn n_nodes(&self) -> usize {
        self.0.n_nodes
    }

    /// The room that a ggml context and a ggml graph each need for it, in tensors.
    pub fn n_tensors(&self) -> usize {
        self.0.n_tensors
    }
}

impl Layout {
    /// The nodes that this layout adds to a graph, for any number of rows and any values.
    ///
    /// # Errors
    /// As [`Head::new`](crate::Head::new).
    pub fn n_nodes(&self, device: &Device, params: &HeadParams) -> Result<usize> {
        Ok(self.compile(device, params)?.n_nodes)
    }

    /// Prints the nodes that this layout adds to a graph with the most rows.
    ///
    /// # Errors
    /// As [`Head::new`](crate::Head::new).
    pub fn dump(&self, device: &Device, params: &HeadParams, format: DumpFormat) -> Result<String> {
        Ok(self.compile(device, params)?.largest()?.dump(format))
    }

    /// What a step with the most rows costs.
    ///
    /// # Errors
    /// As [`Head::new`](crate::Head::new).
    pub fn cost(&self, device: &Device, params: &HeadParams) -> Result<Cost> {
        self.compile(device, params)?.cost()
    }

    pub(super) fn compile(&self, device: &Device, params: &HeadParams) -> Result<Compiled> {
        Stage::compile(&self.stages, self.readback, self.min_keep, device, params)
    }
}
