//! The hidden states that a batch leaves, from which a model's multi-token-prediction layer goes on.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Token;

/// The last layer's output for each token of the last batch that gave any.
#[cfg_attr(not(feature = "llama"), allow(dead_code))]
pub(crate) struct HiddenStates {
    width: usize,
    places: Vec<Place>,
    values: Vec<f32>,
}

struct Place {
    token: Token,
    position: usize,
    seqs: SmallVec<[usize; 2]>,
}

#[cfg(feature = "llama")]
impl HiddenStates {
    pub(crate) fn new(width: usize) -> Self {
        Self { width, places: Vec::new(), values: Vec::new() }
    }

    pub(crate) fn clear(&mut self) {
        self.places.clear();
        self.values.clear();
    }

    /// Appends a state for each token.
    pub(crate) fn extend<'a>(&mut self, tokens: impl Iterator<Item = super::StepToken<'a>>, values: &[f32]) {
        self.places.extend(tokens.map(|t| Place {
            token: t.token,
            position: t.position,
            seqs: t.seqs.into(),
        }));
        self.values.extend_from_slice(values);
        assert_eq!(self.values.len(), self.places.len() * self.width);
    }
}

impl HiddenStates {
    pub(crate) fn width(&self) -> usize {
        self.width
    }

    /// The states of one sequence's tokens, in order.
    fn of(&self, seq: usize) -> impl Iterator<Item = (&Place, &[f32])> {
        let rows = self.places.iter().zip(self.values.chunks_exact(self.width));
        rows.filter(move |(place, _)| place.seqs.contains(&seq))
    }

    /// The state of a sequence's newest token.
    pub(crate) fn last_of(&self, seq: usize) -> Option<&[f32]> {
        self.of(seq).last().map(|(_, state)| state)
    }

    /// The states of those tokens of `history` that were in the batch, by position. They are taken from the one of
    /// `branches` that agrees with it furthest.
    pub(crate) fn along(&self, branches: Range<usize>, history: &[Token]) -> Vec<(usize, &[f32])> {
        let is_kept = |(place, _): &(&Place, _)| history.get(place.position) == Some(&place.token);
        let path =
            |seq| self.of(seq).take_while(is_kept).map(|(place, state)| (place.position, state)).collect();
        branches.map(path).max_by_key(Vec::len).unwrap_or_default()
    }
}
