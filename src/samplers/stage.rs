//! A sampler's place in a layout, and the compilation of a list of such stages into a subgraph.

use std::any::Any;
use std::sync::Arc;

use super::{LogitBias, Sampler, Traits};
use crate::candidates::{Build, Candidates, Compiled, Inputs};
use crate::error::within;
use crate::program::{HeadParams, Program};
use crate::{Device, Readback, Result};

/// The most logits that a row may have.
const MAX_LOGITS: usize = 1 << 20;

/// A sampler, with the capacity that a layout gives it.
#[derive(Debug, Clone)]
pub(crate) struct Stage {
    pub sampler: Arc<dyn Sampler>,
    pub capacity: usize,
}

impl Stage {
    pub(crate) fn new(sampler: impl Sampler) -> Self {
        Self { capacity: sampler.capacity(), sampler: Arc::new(sampler) }
    }

    /// A stage that bans the suppressed tokens of `params`, if there are any. It runs before every row's chain.
    pub(crate) fn suppressing(params: &HeadParams) -> Option<Self> {
        let bans = params.suppressed.iter().map(|&token| (token, f32::NEG_INFINITY));
        (!params.suppressed.is_empty()).then(|| Self::new(LogitBias::new(bans)))
    }

    /// The sampler, if it is an `S`.
    pub(crate) fn get<S: Sampler>(&self) -> Option<&S> {
        (&*self.sampler as &dyn Any).downcast_ref()
    }

    pub(crate) fn same_type(&self, other: &Self) -> bool {
        (&*self.sampler as &dyn Any).type_id() == (&*other.sampler as &dyn Any).type_id()
    }

    pub(crate) fn has(&self, traits: Traits) -> bool {
        self.sampler.traits().contains(traits)
    }

    /// The capacity that this stage needs to serve a row whose chain lacks the sampler.
    pub(crate) fn size_if_absent(&self) -> usize {
        if self.has(Traits::NARROWS) { usize::MAX } else { 0 }
    }

    pub(crate) fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        inputs.capacity = self.capacity;
        inputs.graph().scope(self.sampler.name(), || self.sampler.build(inputs, candidates))
    }

    /// Builds the subgraph that applies `stages` and draws. `min_keep` says whether any row may have a
    /// [`min_keep`](super::Row::min_keep) above 1.
    pub(crate) fn compile(
        stages: &[Self],
        readback: Readback,
        min_keep: bool,
        device: &Device,
        params: &HeadParams,
    ) -> Result<Compiled> {
        let n_tokens = within("n_vocab", params.n_tokens, MAX_LOGITS)?;
        within("n_vocab", n_tokens, within("n_logits", params.width, MAX_LOGITS)?)?;
        readback.check()?;
        let bans = Self::suppressing(params);
        bans.iter().try_for_each(|bans| bans.sampler.check(n_tokens))?;

        let feedback = stages.iter().any(|stage| stage.has(Traits::STATEFUL));
        let outline = Program {
            n_tokens,
            readback: readback.clipped(n_tokens),
            min_keep,
            feedback,
            ..Program::default()
        };
        let build = |mut stage: Self| -> Build {
            if stage.has(Traits::PENALISES) {
                stage.capacity = stage.capacity.min(params.n_ctx);
            }
            Box::new(move |inputs, candidates| stage.build(inputs, candidates))
        };
        Compiled::new(device, params, outline, bans.iter().chain(stages).cloned().map(build).collect())
    }
}
