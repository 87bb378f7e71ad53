//! The screened head: the source that computes only the logits that can win.
//!
//! A scan of a low-bit copy of the output layer bounds every logit from above. The kernel then asks for exact
//! logits, best bound first, until the bounds on the rest prove its result. docs/screening.md derives the chance
//! that a bound is wrong.

mod bounds;
mod dot;
mod plan;
mod rotation;
mod sketch;
mod source;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(super) use bounds::Queries;
pub(crate) use plan::Plan;
pub(crate) use sketch::Sketch;
pub(crate) use source::Spent;
pub(super) use source::{Output, ScreenWorker};

use crate::error::Unscreened;
use crate::graph::{OutputLayer, Product, Threads};
use crate::program::noise::Key;
use crate::{Result, Token};

/// A bound is an estimate plus this many standard deviations of its error.
const SIGMAS: f32 = 7.0;
/// The most outputs in a screened batch. With more, the real head's cost is well shared among them, and too often one
/// of them needs the real head anyway.
pub(crate) const MAX_OUTPUTS: usize = dot::ROWS;
/// Roughly how many logits of each output [`is_bit_equal`] compares.
const N_CHECKED: usize = 200;

/// What the screen is to do in one batch.
pub(crate) struct Task {
    pub layer: Arc<OutputLayer>,
    /// The low-bit copy of the layer, if it is ready to be scanned.
    pub sketch: Option<Arc<Sketch>>,
    /// For each number of outputs, whether [`is_bit_equal`] has been seen to hold.
    pub is_bit_equal: [bool; MAX_OUTPUTS + 1],
    /// The plan of each output, or `None` for one that the screen cannot serve.
    pub plans: Vec<Option<Plan>>,
    /// The most rows of weights that may be multiplied for one output before the screen gives up.
    pub budget: usize,
}

/// A forward pass whose outputs all had a plan. A batch may be split into several passes.
pub(crate) struct Attempt {
    /// The row in the batch of each output, and the work that it took.
    pub outputs: Vec<(usize, Spent)>,
    /// Whether any output needs a scan of the low-bit copy.
    pub scans: bool,
    pub ending: Ending,
}

/// How an [`Attempt`] ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The screen did not run: the low-bit copy was missing, or [`is_bit_equal`] was not confirmed for this number of
    /// outputs.
    Unprepared,
    /// The real head had to run after all.
    GaveUp,
    /// The screen drew every output, and the real head was skipped.
    Settled,
}

impl Sketch {
    /// The queries for the hidden states with these indices.
    pub(super) fn queries(
        &self,
        layer: &OutputLayer,
        hidden: &[f32],
        indices: &[usize],
    ) -> Option<Queries<'_>> {
        let state = |&index: &usize| &hidden[index * layer.width()..][..layer.width()];
        let mut states: Vec<_> = indices.iter().flat_map(state).copied().collect();
        layer.round(&mut states);
        Queries::new(self, layer.transform, &states)
    }

    /// Checks that the sketch agrees with the layer's weights, on its first and last chunks of rows.
    pub(crate) fn check(&self, layer: &OutputLayer) -> Result<(), Unscreened> {
        let (hidden, mut product) = (made_up_states(layer, 1), Product::new()?);
        let queries = self.queries(layer, &hidden, &[0]).ok_or(Unscreened::Weights)?;
        let (mut ids, mut bounds, mut logits) = (Vec::new(), Vec::new(), Vec::new());
        for chunk in (0..self.n_chunks()).filter(|&chunk| chunk == 0 || chunk + 1 == self.n_chunks()) {
            let (tokens, start) = (self.chunk_tokens(chunk), bounds.len());
            bounds.resize(start + tokens.len(), 0.0);
            queries.scan(chunk, &[], &mut [&mut bounds[start..]]);
            ids.extend(tokens.filter(|&id| id < self.n_rows).map(|id| id as Token));
        }
        product.logits(layer, &hidden, 0, &[], &ids, &mut logits)?;
        let mut errors = ids.iter().zip(bounds).zip(logits).filter_map(|((&id, bound), logit)| {
            self.error(layer.transform, queries.length(0), id, bound, logit)
        });
        if errors.all(|error| error.abs() <= SIGMAS) {
            Ok(())
        } else {
            Err(Unscreened::SetUp("the copy does not agree with the weights".into()))
        }
    }
}

/// Whether logits that are computed separately are bit for bit those of the whole layer, in a batch of `n_outputs`.
///
/// They should be, since the same ggml kernel should compute both. But ggml picks the kernel, and its choice differs by
/// machine.
pub(crate) fn is_bit_equal(layer: &OutputLayer, threads: &mut Threads, n_outputs: usize) -> Result<bool> {
    let (hidden, n_rows) = (made_up_states(layer, n_outputs), layer.n_rows());
    let mut ids: Vec<_> = (0..n_rows as Token).rev().step_by(n_rows.div_ceil(N_CHECKED) | 1).collect();
    ids.reverse();
    let (mut product, mut apart) = (Product::new()?, Vec::new());
    for index in 0..n_outputs {
        product.logits(layer, &hidden, index, &[], &ids, &mut apart)?;
    }
    let all = layer.all_logits(threads, &hidden)?;
    let whole = all.chunks(n_rows).flat_map(|logits| ids.iter().map(|&id| logits[id as usize]));
    Ok(whole.map(f32::to_bits).eq(apart.into_iter().map(f32::to_bits)))
}

fn made_up_states(layer: &OutputLayer, n: usize) -> Vec<f32> {
    (0..n * layer.width()).map(|at| Key::new(0, 0, at, 0).uniform() as f32 - 0.5).collect()
}
