use super::{Row, Sampler, Traits};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::neutral;
use crate::{Error, Result};

/// Keeps the best `k` tokens. 0 keeps all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TopK {
    k: usize,
    pub(crate) max: Option<usize>,
}

impl TopK {
    /// Top-k in a layout that allows any `k`.
    pub fn new(k: usize) -> Self {
        Self { k, max: None }
    }

    /// Limits the layout to a `k` from 1 to `max`. The samplers after this one then work on `max` candidates instead of
    /// the whole vocabulary.
    #[must_use]
    pub fn max(self, max: usize) -> Self {
        Self { max: Some(max), ..self }
    }
}

impl Sampler for TopK {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::NARROWS | Traits::TOKEN_BLIND
    }

    fn check(&self, _: usize) -> Result<()> {
        match self.max {
            Some(0) => Err(Error::invalid("max_top_k", 0, "must be at least 1")),
            Some(max) if self.size() > max => {
                Err(Error::invalid("top_k", self.k, format_args!("must be from 1 to max_top_k ({max})")))
            }
            _ => Ok(()),
        }
    }

    fn size(&self) -> usize {
        if self.k == 0 { usize::MAX } else { self.k }
    }

    fn capacity(&self) -> usize {
        self.max.unwrap_or(usize::MAX)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.keep_best(inputs.per_row("k", neutral::COUNT), inputs.capacity())
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.per_row((self.size() as f32).min(neutral::COUNT));
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        candidates.truncate(self.size());
    }
}
