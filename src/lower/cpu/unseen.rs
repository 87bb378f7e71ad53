//! Bounds on the tokens whose logits a source has not given, and how the steps move those bounds.

use super::softmax::Softmax;

/// What is known of the tokens that a source has not listed. Any of them may be dead.
#[derive(Debug, Clone, Copy)]
pub(super) struct Unseen {
    /// An upper bound on their number.
    pub count: usize,
    /// An upper bound on their logits. An unseen token with this very logit could win a tie, so a proof must beat it
    /// strictly.
    pub ceiling: f32,
    /// A bound on their noise: none scores better in the draw than a token with the ceiling as its logit and this
    /// noise.
    pub luck: f64,
    pub mass: Option<Mass>,
    /// Whether no result counts as proven until every token of the row's top-k is known. Later ops then sum the same
    /// list as they would in a whole row, and so get the same bits.
    pub needs_top_k: bool,
}

/// Bounds on the sum of `exp((logit - reference) / temperature)` over the unseen tokens.
#[derive(Debug, Clone, Copy)]
pub(super) struct Mass {
    pub reference: f64,
    pub temperature: f64,
    pub low: f64,
    pub high: f64,
}

impl Mass {
    fn weight(&self, logit: f32) -> f64 {
        ((f64::from(logit) - self.reference) / self.temperature).exp()
    }
}

impl Unseen {
    /// A lower and an upper bound on the sum of the unseen tokens' weights.
    pub(super) fn weights(&self, softmax: Softmax) -> [f64; 2] {
        let most = self.count as f64 * softmax.nats(self.ceiling).exp();
        let measured = self.mass.filter(|mass| (mass.temperature / softmax.temperature - 1.0).abs() < 1e-12);
        match measured.map(|mass| (mass, mass.weight(softmax.best))) {
            Some((mass, unit)) if unit.is_normal() => [mass.low, mass.high].map(|sum| (sum / unit).min(most)),
            _ => [0.0, most],
        }
    }

    /// The best score that an unseen token can have in the draw.
    pub(super) fn best_score(&self, softmax: Softmax) -> f64 {
        softmax.nats(self.ceiling) + self.luck
    }

    /// Loosens the bounds for edits of `n_edits` unseen tokens, none of which leaves a logit above `highest`.
    pub(super) fn edit(&mut self, n_edits: usize, highest: f32) {
        if let Some(mass) = self.mass.as_mut().filter(|_| n_edits > 0) {
            mass.low = (mass.low - n_edits as f64 * mass.weight(self.ceiling)).max(0.0);
            // An edit may also raise a logit that stays under the ceiling.
            mass.high += n_edits as f64 * mass.weight(highest);
        }
        self.ceiling = self.ceiling.max(highest);
    }

    /// Loosens the bounds for a step that may have killed any of the unseen tokens.
    pub(super) fn thin(&mut self) {
        if let Some(mass) = &mut self.mass {
            mass.low = 0.0;
        }
    }

    /// Rescales the bounds after every logit was divided by `temperature`. `ceiling` is the divided ceiling.
    pub(super) fn divide(&mut self, temperature: f64, ceiling: f32) {
        self.ceiling = ceiling;
        if let Some(mass) = &mut self.mass {
            mass.reference /= temperature;
            mass.temperature /= temperature;
        }
    }
}
