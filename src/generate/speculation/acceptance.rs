//! What a drafter's estimates have lately been worth.

const LEVELS: usize = 8;
/// How much of a tally survives each new trial.
const MEMORY: f32 = 0.97;
/// How many trials the drafter's own estimate counts as.
const PRIOR: f32 = 3.0;

#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    accepted: f32,
    weight: f32,
}

impl Tally {
    fn add(&mut self, weight: f32, accepted: bool) {
        self.accepted = MEMORY * self.accepted + f32::from(accepted);
        self.weight = MEMORY * self.weight + weight;
    }
}

/// Turns a drafter's estimate of acceptance into a measured one.
#[derive(Debug, Default)]
pub(super) struct Acceptance {
    /// Trials at each level of the estimate.
    levels: [Tally; LEVELS],
    /// All trials, weighed by their estimates. It speaks for the levels that have had few.
    overall: Tally,
}

impl Acceptance {
    pub(super) fn chance(&self, estimate: f32) -> f32 {
        let trust = (self.overall.accepted + 1.0) / (self.overall.weight + 1.0);
        let Tally { accepted, weight } = self.levels[level(estimate)];
        (accepted + PRIOR * (estimate * trust).min(1.0)) / (weight + PRIOR)
    }

    pub(super) fn record(&mut self, estimate: f32, accepted: bool) {
        self.levels[level(estimate)].add(1.0, accepted);
        self.overall.add(estimate, accepted);
    }
}

fn level(estimate: f32) -> usize {
    ((estimate * LEVELS as f32) as usize).min(LEVELS - 1)
}
