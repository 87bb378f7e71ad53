//! What samplers are written against: [`Candidates`] in the graph, and [`HostCandidates`] on one row.

mod compiled;
mod host;
mod inputs;
mod values;

pub(crate) use compiled::{Build, Compiled};
pub use host::{Candidate, HostCandidates};
pub use inputs::{EditsInput, Inputs, MaskInput, PerRow};
pub use values::{Edit, Edits, Values};

use crate::graph::Tensor;
use crate::lower::{DeviceRows, Nodes};
use crate::program::Op;
use crate::program::inputs::column;

/// The tokens that each row can still draw, in the graph.
///
/// The methods that take inputs are the primitives. Every [`Form`](crate::Form) implements them, and the kernel skips
/// one in a row where its input is neutral.
///
/// For anything else, take a tensor such as [`probs`](Self::probs), compute with it, and give the
/// result to [`keep`](Self::keep) or [`with_logits`](Self::with_logits). Such tensors are
/// `[width, rows]` and in id order. The width is the vocabulary's, or that of a narrow window.
/// A sampler that takes one rules out [`Form::Shortlist`](crate::Form::Shortlist).
#[must_use]
pub struct Candidates<'g>(Nodes<'g>);

impl<'g> Candidates<'g> {
    /// Changes the logits of a few tokens.
    pub fn edit(self, edits: EditsInput<'g>) -> Self {
        self.then(Op::Edit { edits: edits.list, capacity: edits.capacity })
    }

    /// Drops the tokens that a bitmask does not allow.
    pub fn mask(self, mask: MaskInput<'g>) -> Self {
        self.then(Op::Mask(mask.list))
    }

    /// Keeps the best `k` tokens, and at least one. No row's `k` may exceed `capacity`. With a small capacity, the
    /// device form narrows every row to that many tokens, so the sampler must declare that it
    /// [`NARROWS`](crate::samplers::Traits::NARROWS).
    pub fn keep_best(self, k: PerRow<'g>, capacity: usize) -> Self {
        self.then(Op::KeepBest { k: k.column, capacity })
    }

    /// Keeps the shortest best-first prefix whose mass reaches `p`, and at least the row's
    /// `min_keep`. 1 is neutral.
    pub fn keep_mass(self, p: PerRow<'g>) -> Self {
        self.then(Op::KeepMass(p.column))
    }

    /// Keeps the tokens whose logit is at most `gap` below the best, and at least the row's
    /// `min_keep`. 10³⁰ is neutral.
    pub fn keep_within(self, gap: PerRow<'g>) -> Self {
        self.then(Op::KeepWithin(gap.column))
    }

    /// Divides the logits by `t`. 0 keeps only the best token, and 1 is neutral.
    pub fn temperature(self, t: PerRow<'g>) -> Self {
        self.then(Op::Temperature(t.column))
    }

    /// The logits, within ±10¹⁵. The values for tokens that are gone are unspecified.
    pub fn logits(&mut self) -> Tensor<'g> {
        self.0.tensors().scaled()
    }

    /// 1 for a token that can still be drawn, and 0 for one that is gone.
    pub fn alive(&mut self) -> Tensor<'g> {
        self.0.tensors().alive()
    }

    /// The log-probabilities. They are finite, and hugely negative for tokens that are gone.
    pub fn logprobs(&mut self) -> Tensor<'g> {
        self.0.tensors().logprobs()
    }

    /// The probabilities, which are 0 for tokens that are gone.
    pub fn probs(&mut self) -> Tensor<'g> {
        self.logprobs().exp()
    }

    /// The token id of each candidate.
    pub fn ids(&mut self) -> Tensor<'g> {
        self.0.tensors().ids()
    }

    /// Keeps the tokens where `keep` is above 0.
    ///
    /// # Panics
    /// If `keep` does not have the shape of the candidates.
    pub fn keep(mut self, keep: Tensor<'g>) -> Self {
        self.check_shape("keep", keep).keep(keep.step());
        self
    }

    /// Gives the tokens that are alive new logits, which saturate at ±10¹⁵.
    ///
    /// # Panics
    /// If `logits` does not have the shape of the candidates.
    pub fn with_logits(mut self, logits: Tensor<'g>) -> Self {
        self.check_shape("with_logits", logits).replace_by_any(logits);
        self
    }

    /// The fewest tokens that a cut may leave in each row, as a column.
    pub fn min_keep(&self) -> Tensor<'g> {
        self.0.header.column(column::MIN_KEEP).named("min_keep")
    }

    pub(crate) fn then(mut self, op: Op) -> Self {
        self.0.push(op);
        self
    }

    fn check_shape(&mut self, op: &str, tensor: Tensor<'g>) -> &mut DeviceRows<'g> {
        let row = self.0.tensors();
        let [width, n_rows] = row.shape();
        assert!(
            tensor.shape() == [width, n_rows, 1, 1],
            "{op}: {tensor:?} for candidates of [{width}, {n_rows}]"
        );
        row
    }
}
