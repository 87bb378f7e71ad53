//! Cuts, sums and draws in a row that has unseen tokens.
//!
//! Every step works on the tokens that are known, and states here what must hold for the unseen ones to make no
//! difference. If a requirement fails, the row is marked as unproven. The remaining steps still run, but the caller
//! discards their result and asks the source for more logits.

use super::block::DEAD;
use super::deferred::Nucleus;
use super::select::{Goal, Order, SHORT_LIST};
use super::softmax::{Softmax, round_up};
use super::survivors::Survivors;
use super::unseen::Unseen;
use crate::program::noise::Key;

/// A sum of weights counts as known if both of its bounds are within this relative distance of their midpoint.
const TOTAL_TOLERANCE: f64 = 4e-5;
/// An upper bound on the relative rounding error of the kernel's own sums.
const ROUNDING: f64 = 1e-6;

/// Bounds on where the deferred cuts end. Whether a logit between the two survives depends on the unseen tokens.
#[derive(Clone, Copy)]
pub(super) struct Edge {
    /// Every token from this logit up survives the cuts.
    sure: f32,
    /// No token below this logit survives the cuts.
    possible: f32,
    unseen: Unseen,
}

impl Survivors<'_> {
    /// Whether all results so far are those that the whole row would give.
    pub(super) fn is_proven(&self) -> bool {
        self.is_proven
    }

    /// Marks the row as unproven if it has unseen tokens and `holds` is false for their bounds.
    #[inline]
    pub(super) fn require(&mut self, holds: impl FnOnce(Unseen) -> bool) {
        if let Some(unseen) = self.unseen {
            self.is_proven &= holds(unseen);
        }
    }

    /// Requires that a logit beats every unseen one.
    #[inline]
    pub(super) fn require_above(&mut self, logit: Option<f32>) {
        self.require(|unseen| logit.is_some_and(|logit| logit > unseen.ceiling));
    }

    /// Requires that the cuts so far leave no unseen token.
    pub(super) fn require_all(&mut self) {
        self.row();
        self.require(|_| false);
    }

    /// The sum of all weights, given the sum over the `known` tokens. It requires tight bounds on the unseen mass.
    pub(super) fn total_with_unseen(&mut self, softmax: Softmax, known: f64) -> f64 {
        let Some([low, high]) = self.unseen.map(|unseen| unseen.weights(softmax)) else { return known };
        let total = known + (low + high) / 2.0;
        self.is_proven &= total.is_finite() && (high - low) / 2.0 <= TOTAL_TOLERANCE * total;
        if self.is_proven { total } else { known }
    }

    /// Requires that no known token is so near a threshold, given in nats below the best, that the error of
    /// [`total_with_unseen`](Self::total_with_unseen) could put it on the other side.
    pub(super) fn require_clear_of(&mut self, softmax: Softmax, nats: f64) {
        if self.unseen.is_some() {
            let [low, high] = [-2.0, 2.0].map(|side| round_up(softmax.logit(nats + side * TOTAL_TOLERANCE)));
            self.is_proven &= self.row.count(low) == self.row.count(high);
        }
    }

    /// Requires that rounding cannot move a top-p cut. A draw from the whole row would add the same weights in another
    /// order, unless both rows have been narrowed to the same short list.
    pub(super) fn require_firm_nucleus(&mut self, softmax: Softmax, mass: f64) {
        let is_short_list =
            self.row.floor == f32::MIN && self.row.list().is_some_and(|ids| ids.len() <= SHORT_LIST);
        if self.is_partial && !is_short_list {
            let [shortest, longest] = [1.0 - ROUNDING, 1.0 + ROUNDING].map(|factor| {
                let prefix = self.prefix_of(softmax, Order::BestFirst, Goal::Mass(mass * factor), 0);
                prefix.map_or(self.row.count(DEAD), |prefix| prefix.len)
            });
            self.is_proven &= shortest == longest;
        }
    }

    /// Finds where the deferred cuts end. Returns `None` if no unseen token is left. That includes the case where the
    /// deferred top-k is made up of known tokens, after which the row needs no more proofs.
    pub(super) fn edge(&mut self) -> Option<Edge> {
        let unseen = self.unseen?;
        self.deferred.patch(&mut self.row, DEAD);
        let above = unseen.ceiling.next_up();
        let n_above = self.row.count(above);
        self.is_proven &= n_above > 0;
        if !self.is_proven || self.deferred.top_k.is_some_and(|k| k <= n_above) {
            self.unseen = None;
            return None;
        }

        let floor = self.deferred.floor.max(self.row.floor);
        // Only a token above the ceiling has a known rank, and a known mass ahead of it.
        let is_by_rank = self.deferred.top_k.is_some() || self.deferred.nucleus.is_some();
        let mut edge =
            Edge { sure: if is_by_rank { floor.max(above) } else { floor }, possible: floor, unseen };
        if let Some(Nucleus { temperature, p, min_keep, .. }) = self.deferred.nucleus {
            let softmax = Softmax::new(&self.row, temperature)?;
            let (known, [low, high]) = match self.deferred.top_k {
                Some(k) => (
                    Softmax::above(above.max(self.row.floor), softmax.best, temperature).total(&self.row),
                    [0.0, (k - n_above) as f64 * softmax.nats(unseen.ceiling).exp()],
                ),
                None => (softmax.total(&self.row), unseen.weights(softmax)),
            };
            let [shortest, longest] = [(known + low) * (1.0 - ROUNDING), (known + high) * (1.0 + ROUNDING)]
                .map(|total| self.prefix_of(softmax, Order::BestFirst, Goal::Mass(p * total), min_keep));
            if let Some(prefix) = shortest {
                edge.sure = edge.sure.max(prefix.floor_without_ties());
            }
            if let Some(prefix) = longest.filter(|prefix| prefix.floor() >= above) {
                edge.possible = edge.possible.max(prefix.floor());
            }
        }
        Some(edge)
    }

    /// Replaces the deferred cuts by a plain floor. That requires the fate of every known token to be certain.
    pub(super) fn resolve_cuts(&mut self) {
        let Some(Edge { sure, possible, mut unseen }) = self.edge() else { return };
        let is_by_rank = self.deferred.top_k.take().is_some() | self.deferred.nucleus.take().is_some();
        self.deferred.floor = possible;
        self.is_proven &= !unseen.needs_top_k;
        if possible > unseen.ceiling {
            self.is_proven &= self.row.count(possible) == self.row.count(sure);
            self.unseen = None;
        } else {
            self.is_proven &= !is_by_rank;
            unseen.thin();
            self.unseen = Some(unseen);
        }
    }

    /// Draws among the tokens that may survive the cuts. The result is proven if that winner surely survives, and no
    /// unseen token could beat it.
    pub(super) fn draw_within(
        &mut self,
        Edge { sure, possible, unseen }: Edge,
        key: Option<Key>,
    ) -> Option<u32> {
        self.is_proven &= !unseen.needs_top_k;
        let softmax = Softmax::new(&self.row, self.temperature)?;
        let best = self.row.first(softmax.best)?;
        let Some(key) = key else { return Some(best) };
        let winner = self.winner(best, possible, softmax, key);
        self.is_proven &= winner.id == best || winner.logit >= sure;
        self.is_proven &= possible > unseen.ceiling || winner.score > unseen.best_score(softmax);
        Some(winner.id)
    }
}
