//! The hidden states of a batch's tokens, which a model's multi-token-prediction layer takes as input.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Token;

/// The last layer's output for each token of the last batch that gave any.
#[cfg_attr(not(feature = "llama"), allow(dead_code))]
pub(crate) struct HiddenStates {
    width: usize,
    owners: Vec<StateOwner>,
    /// One row of `width` values for each of `owners`.
    values: Vec<f32>,
}

/// The token that a hidden state belongs to.
struct StateOwner {
    token: Token,
    position: usize,
    seqs: SmallVec<[usize; 2]>,
}

#[cfg(feature = "llama")]
impl HiddenStates {
    pub(crate) fn new(width: usize) -> Self {
        Self { width, owners: Vec::new(), values: Vec::new() }
    }

    pub(crate) fn clear(&mut self) {
        self.owners.clear();
        self.values.clear();
    }

    /// Appends a state for each token.
    pub(crate) fn extend<'a>(&mut self, tokens: impl Iterator<Item = super::StepToken<'a>>, values: &[f32]) {
        self.owners.extend(tokens.map(|t| StateOwner {
            token: t.token,
            position: t.position,
            seqs: t.seqs.into(),
        }));
        self.values.extend_from_slice(values);
        assert_eq!(self.values.len(), self.owners.len() * self.width);
    }
}

impl HiddenStates {
    pub(crate) fn width(&self) -> usize {
        self.width
    }

    /// The states of one sequence's tokens, in order.
    fn of(&self, seq: usize) -> impl Iterator<Item = (&StateOwner, &[f32])> {
        let rows = self.owners.iter().zip(self.values.chunks_exact(self.width));
        rows.filter(move |(owner, _)| owner.seqs.contains(&seq))
    }

    /// The state of a sequence's newest token.
    pub(crate) fn last_of(&self, seq: usize) -> Option<&[f32]> {
        self.of(seq).last().map(|(_, state)| state)
    }

    /// The position and the state of each token of `history` that was in the batch. The batch may have held a tree of
    /// drafts in the sequences `branches`, so the states come from the branch that follows `history` furthest.
    pub(crate) fn along(&self, branches: Range<usize>, history: &[Token]) -> Vec<(usize, &[f32])> {
        let is_kept = |(owner, _): &(&StateOwner, _)| history.get(owner.position) == Some(&owner.token);
        let path =
            |seq| self.of(seq).take_while(is_kept).map(|(owner, state)| (owner.position, state)).collect();
        branches.map(path).max_by_key(Vec::len).unwrap_or_default()
    }
}
