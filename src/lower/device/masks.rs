//! Bitmasks on a device, at little more than a bit for each token.

use super::rows::GONE;
use crate::graph::{Bits, Graph, Tensor, View};
use crate::{Device, Result};

/// The masks of a step, after a first one that allows everything. A row refers to its mask by its place in this table,
/// so a row without a mask uploads nothing.
pub(super) struct Masks(Bits);

impl Masks {
    /// The place of the mask that allows everything.
    pub(super) const NONE: f32 = 0.0;

    pub(super) fn new(device: &Device, n_tokens: usize, capacity: usize) -> Result<Self> {
        let bits = Bits::new(device, "masks", [n_tokens, 1 + capacity])?;
        bits.write(0, [&vec![u32::MAX; n_tokens.div_ceil(32)][..]].into_iter())?;
        Ok(Self(bits))
    }

    pub(super) fn n_bytes(&self) -> usize {
        self.0.buffer.n_bytes()
    }

    /// Adds a mask to those of a step, and returns its place.
    pub(super) fn add<'a>(masks: &mut Vec<&'a [u32]>, mask: &'a [u32]) -> f32 {
        masks.push(mask);
        masks.len() as f32
    }

    /// Uploads the masks of a step. Returns the bytes written.
    pub(super) fn upload(&self, masks: &[&[u32]]) -> Result<usize> {
        self.0.write(1, masks.iter().copied())
    }

    /// Registers the masks with a graph beforehand, since no buffer can be added while a sampler is being built.
    pub(super) fn admit(&self, graph: &Graph) {
        graph.admit(&self.0.buffer);
    }

    /// Adds `GONE` to the logits that the mask at each row's place does not allow.
    pub(super) fn apply<'g>(&self, logits: Tensor<'g>, places: View<'g>) -> Tensor<'g> {
        let signs = logits.graph().expand_bits(&self.0, places.trusted_index(self.0.buffer.shape()[1]));
        (logits + signs.affine(-GONE / 2.0, GONE / 2.0).view(0..logits.width())).named("masked")
    }
}
