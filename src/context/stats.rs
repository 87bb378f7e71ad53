//! Counters and timers for a context's work.

use std::time::Duration;

/// What a context has done since it was created.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Batches that went through the model.
    pub forward_passes: usize,
    /// The nodes that sampling adds to each graph.
    pub sampling_nodes: usize,
    /// Bytes of sampler inputs sent to the device.
    pub bytes_written: usize,
    /// Bytes of results read from the device.
    pub bytes_read: usize,
    /// Outputs that needed their whole row of logits, because a shortlist proved too little, or for any reason while a
    /// [screen](crate::Context::screening) was in use.
    pub whole_rows: usize,
    /// Rows of the output layer that were computed, over all outputs. Without a screen, each output takes one for
    /// every token of the vocabulary.
    pub head_rows: usize,
    /// Graphs of a [`Forward`](crate::Forward) model that did not fit the reserved plan.
    pub replans: usize,
    /// How often the graph had to be reserved again, each time for about the cost of a step: for other adapters,
    /// for another layout, or to discard tokens.
    pub reserves: usize,
    /// Time in the graph, which holds both the model and the samplers, with uploads and reads.
    pub forward: Duration,
    /// Time spent checking batches and preparing the samplers' inputs.
    pub inputs: Duration,
    /// Time spent in constraints.
    pub constraints: Duration,
}
