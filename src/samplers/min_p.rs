use super::{Row, Sampler, Traits, require_fraction};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::neutral;

/// Keeps the tokens that are at least `p` times as likely as the best. 0 keeps all.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MinP(pub f32);

impl Sampler for MinP {
    fn name(&self) -> &'static str {
        "min_p"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::TOKEN_BLIND
    }

    fn check(&self, _: usize) -> Result<()> {
        require_fraction("min_p", self.0)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.keep_within(inputs.per_row("gap", neutral::GAP))
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.per_row((-self.0.ln()).min(neutral::GAP));
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let probs = candidates.probs();
        candidates.retain(|rank, _| rank < row.min_keep() || probs[rank] >= f64::from(self.0) * probs[0]);
    }
}
