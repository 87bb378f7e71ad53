use super::{Row, Sampler, Traits, require_fraction};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::{Op, neutral};

/// "Exclude top choices": at times, drops all but the least likely of the tokens whose probability
/// reaches a threshold. It does nothing if that would leave fewer than `min_keep`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Xtc {
    /// The chance that the sampler acts at a position. Like the draw, the decision depends only on the seed, the stream
    /// and the position.
    pub probability: f32,
    /// The probability from which a token is a top choice. Above 0.5 the sampler does nothing, since at most one token
    /// can reach it.
    pub threshold: f32,
}

impl Xtc {
    /// The threshold for this row, which is neutral if the sampler does not act here.
    fn threshold(&self, row: &Row<'_>) -> f32 {
        if row.uniform(0) < f64::from(self.probability) { self.threshold } else { neutral::THRESHOLD }
    }
}

impl Sampler for Xtc {
    fn name(&self) -> &'static str {
        "xtc"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::TOKEN_BLIND
    }

    fn check(&self, _: usize) -> Result<()> {
        require_fraction("xtc_probability", self.probability)?;
        require_fraction("xtc_threshold", self.threshold)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.then(Op::Xtc(inputs.per_row("threshold", neutral::THRESHOLD).column))
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(self.threshold(row));
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let threshold = f64::from(self.threshold(row));
        let n_dropped =
            candidates.probs().iter().filter(|&&prob| prob >= threshold).count().saturating_sub(1);
        if candidates.len() - n_dropped >= row.min_keep() {
            candidates.retain(|rank, _| rank >= n_dropped);
        }
    }
}
