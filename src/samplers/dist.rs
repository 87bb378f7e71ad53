//! The two ways to end a chain.

use super::{Row, Sampler, Traits};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::{Op, neutral};

/// Draws the best token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Greedy;

impl Sampler for Greedy {
    fn name(&self) -> &'static str {
        "greedy"
    }

    fn traits(&self) -> Traits {
        Traits::DRAWS | Traits::TOKEN_BLIND | Traits::TRUNCATES
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.temperature(inputs.per_row("t", neutral::TEMPERATURE))
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(0.0);
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        candidates.truncate(1);
    }
}

/// Draws a token by its probability: the one whose logit plus Gumbel noise is the largest. The noise
/// depends only on the chain's seed and stream, the position and the token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dist;

impl Sampler for Dist {
    fn name(&self) -> &'static str {
        "dist"
    }

    fn traits(&self) -> Traits {
        Traits::DRAWS | Traits::RANDOM | Traits::TOKEN_BLIND | Traits::TRUNCATES
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.then(Op::Noise(inputs.noise()))
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.noise(Some(row.draw_key()));
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let key = row.draw_key();
        let scores: Vec<_> = candidates
            .iter()
            .zip(candidates.logprobs())
            .map(|(candidate, logprob)| logprob + key.gumbel(candidate.token))
            .collect();
        let winner = (0..scores.len()).min_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        candidates.retain(|rank, _| Some(rank) == winner);
    }
}
