use super::{Row, Sampler, Traits, require_fraction};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::neutral;

/// Keeps the likeliest tokens until their probabilities add up to `p`. 1 keeps all.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TopP(pub f32);

impl Sampler for TopP {
    fn name(&self) -> &'static str {
        "top_p"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::TOKEN_BLIND
    }

    fn check(&self, _: usize) -> Result<()> {
        require_fraction("top_p", self.0)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.keep_mass(inputs.per_row("p", neutral::MASS))
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(self.0);
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        if self.0 < 1.0 {
            let mut mass = 0.0;
            let last = candidates.probs().into_iter().position(|prob| {
                mass += prob;
                mass >= f64::from(self.0)
            });
            candidates.truncate(last.map_or(usize::MAX, |last| row.min_keep().max(last + 1)));
        }
    }
}
