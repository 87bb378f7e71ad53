use super::{Row, Sampler, Traits, require_not_negative};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::neutral;

/// Divides the logits by a temperature. 0 keeps only the best token.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Temperature(pub f32);

/// Applies the temperature `t` on the host.
pub(super) fn divide(candidates: &mut HostCandidates, t: f64) {
    if t == 0.0 { candidates.truncate(1) } else { candidates.map_logits(|candidate| candidate.logit / t) }
}

impl Sampler for Temperature {
    fn name(&self) -> &'static str {
        "temperature"
    }

    fn traits(&self) -> Traits {
        if self.0 == 0.0 { Traits::TRUNCATES | Traits::TOKEN_BLIND } else { Traits::TOKEN_BLIND }
    }

    fn check(&self, _: usize) -> Result<()> {
        require_not_negative("temperature", self.0)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.temperature(inputs.per_row("t", neutral::TEMPERATURE))
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(self.0);
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        divide(candidates, self.0.into());
    }
}
