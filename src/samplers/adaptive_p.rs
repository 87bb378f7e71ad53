use super::{Row, Sampler, State, Traits, require, require_fraction};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::{ADAPTIVE_SHARPNESS, ADAPTIVE_WIDTH, Op, neutral};

/// Favours tokens whose probability is near a target, and moves the target so that the moving
/// average of the drawn tokens' probabilities stays there.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AdaptiveP {
    /// The probability to aim for.
    pub target: f32,
    /// The weight of the past in the average, from 0 to 0.99.
    pub decay: f32,
}

impl AdaptiveP {
    /// The moving average of the drawn tokens' probabilities. It starts at the target.
    fn average(&self, state: Option<State>) -> f64 {
        state.map_or(self.target.into(), |[average, _]| average)
    }

    /// The probability to favour in this row. It is as far from the target as the average is, on the other side.
    fn aim(&self, row: &Row<'_>) -> f64 {
        (2.0 * f64::from(self.target) - self.average(row.state())).clamp(0.0, 1.0)
    }
}

impl Sampler for AdaptiveP {
    fn name(&self) -> &'static str {
        "adaptive_p"
    }

    fn traits(&self) -> Traits {
        Traits::STATEFUL | Traits::RESHAPES
    }

    fn check(&self, _: usize) -> Result<()> {
        require_fraction("adaptive_target", self.target)?;
        require("adaptive_decay", self.decay, 0.0..=0.99, "from 0 to 0.99")
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.then(Op::Adaptive(inputs.per_row("aim", neutral::AIM).column))
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(self.aim(row) as f32);
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let mut distances = candidates
            .probs()
            .into_iter()
            .map(|prob| (prob - self.aim(row)).abs() / f64::from(ADAPTIVE_WIDTH));
        candidates.map_logits(|_| {
            distances.next().map_or(0.0, |d| -f64::from(ADAPTIVE_SHARPNESS) * d * d / (1.0 + d))
        });
    }

    fn next_state(&self, state: Option<State>, logprob: f64) -> State {
        let decay = f64::from(self.decay);
        [decay * self.average(state) + (1.0 - decay) * logprob.exp(), 0.0]
    }
}
