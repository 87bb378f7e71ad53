use super::{Row, Sampler, Traits, require_fraction};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::{Op, neutral};

/// Keeps the tokens whose surprise is closest to the entropy, until their probabilities add up to
/// more than `p`. The best token may not be among them. 1 keeps all.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Typical(pub f32);

impl Sampler for Typical {
    fn name(&self) -> &'static str {
        "typical"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::TOKEN_BLIND
    }

    fn check(&self, _: usize) -> Result<()> {
        require_fraction("typical_p", self.0)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.then(Op::Typical(inputs.per_row("p", neutral::MASS).column))
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(self.0);
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        if self.0 >= 1.0 {
            return;
        }
        let (logprobs, entropy) = (candidates.logprobs(), candidates.entropy());
        let distance = |rank: usize| (-logprobs[rank] - entropy).abs();
        let mut ranks: Vec<_> = (0..candidates.len()).collect();
        ranks.sort_by(|&a, &b| {
            distance(a).total_cmp(&distance(b)).then(candidates[a].token.cmp(&candidates[b].token))
        });
        let (mut kept, mut mass) = (vec![false; ranks.len()], 0.0);
        for (n_kept, rank) in ranks.into_iter().enumerate() {
            kept[rank] = mass <= f64::from(self.0) || n_kept < row.min_keep();
            mass += logprobs[rank].exp();
        }
        candidates.retain(|rank, _| kept[rank]);
    }
}
