use super::{Row, Sampler, Traits, require_not_negative};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::{Op, neutral};

/// Keeps the tokens whose logit is within `n` standard deviations of the best. 0 keeps all.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TopNSigma(pub f32);

impl Sampler for TopNSigma {
    fn name(&self) -> &'static str {
        "top_n_sigma"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::TOKEN_BLIND
    }

    fn check(&self, _: usize) -> Result<()> {
        require_not_negative("top_n_sigma", self.0)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.then(Op::TopNSigma(inputs.per_row("n", neutral::SIGMAS).column))
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(self.0);
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        let Some(best) = candidates.first().map(|best| best.logit).filter(|_| self.0 > 0.0) else { return };
        let count = candidates.len() as f64;
        let mean = candidates.iter().map(|candidate| candidate.logit).sum::<f64>() / count;
        let variance =
            candidates.iter().map(|candidate| (candidate.logit - mean).powi(2)).sum::<f64>() / count;
        candidates.retain(|_, candidate| candidate.logit >= best - f64::from(self.0) * variance.sqrt());
    }
}
