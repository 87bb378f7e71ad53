//! Calibrates a drafter's estimates against how often its guesses have recently been accepted.

/// Estimates from 0 to 1 are sorted into this many equal bins.
const N_BINS: usize = 8;
/// The factor on a tally at each new guess, so that recent guesses count most.
const DECAY: f32 = 0.97;
/// A bin's rate is smoothed towards the drafter's own estimate, which counts as this many guesses.
const PRIOR: f32 = 3.0;
/// The estimate that a drafter typically gives a guess which it is confident of.
const CONFIDENT: f32 = 0.9;

/// A decaying count of accepted guesses, and the total weight of all guesses.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    accepted: f32,
    weight: f32,
}

impl Tally {
    fn add(&mut self, weight: f32, accepted: bool) {
        self.accepted = DECAY * self.accepted + f32::from(accepted);
        self.weight = DECAY * self.weight + weight;
    }
}

/// Turns a drafter's estimate of acceptance into a measured one.
#[derive(Debug, Default)]
pub(super) struct Acceptance {
    /// The guesses in each bin, with a weight of 1 each.
    bins: [Tally; N_BINS],
    /// All guesses, each weighted by its estimate. The ratio corrects the estimates in bins that have had few guesses.
    overall: Tally,
}

impl Acceptance {
    /// The chance that a guess is accepted, given the drafter's `estimate` of that.
    pub(super) fn chance(&self, estimate: f32) -> f32 {
        let correction = (self.overall.accepted + 1.0) / (self.overall.weight + 1.0);
        let Tally { accepted, weight } = self.bins[bin(estimate)];
        (accepted + PRIOR * (estimate * correction).min(1.0)) / (weight + PRIOR)
    }

    /// The chance that a guess which the drafter is confident of is accepted.
    pub(super) fn confident_chance(&self) -> f32 {
        self.chance(CONFIDENT)
    }

    pub(super) fn record(&mut self, estimate: f32, accepted: bool) {
        self.bins[bin(estimate)].add(1.0, accepted);
        self.overall.add(estimate, accepted);
    }
}

fn bin(estimate: f32) -> usize {
    ((estimate * N_BINS as f32) as usize).min(N_BINS - 1)
}
