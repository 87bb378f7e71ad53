use super::{Row, Sampler, Traits};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::inputs::allows;

/// Keeps the tokens in the row's mask, which comes from the sequence's
/// [`Constraint`](crate::constraint::Constraint) or from [`Batch::mask`](crate::Batch::mask).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bitmask;

impl Sampler for Bitmask {
    fn name(&self) -> &'static str {
        "bitmask"
    }

    fn traits(&self) -> Traits {
        Traits::MASKS | Traits::CONSTRAINS | Traits::TOKEN_BLIND
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.mask(inputs.mask())
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.mask(row.mask());
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        candidates.retain(|_, candidate| row.mask().is_none_or(|mask| allows(mask, candidate.token)));
    }
}
