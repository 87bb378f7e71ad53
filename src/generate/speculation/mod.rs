//! Speculative decoding: a drafter guesses the next tokens, and the target model checks them all in one pass.
//!
//! The target samples after every draft token, and a draft token is kept if it equals the sample before it. Noise is
//! keyed by position, so each row draws what plain decoding would have drawn there, whatever the drafter guessed.

mod acceptance;
mod costs;
mod draft;
mod frontier;
mod model;
mod narrowed;
mod ngram;
mod pacer;
mod speculator;
mod tree;

pub use draft::{Draft, Drafter};
pub use model::ModelDrafter;
pub use ngram::NgramDrafter;
pub(super) use speculator::Speculator;
pub use tree::DraftNode;
pub(super) use tree::Tree;

use crate::{Chain, ContextParams, Error, Layout, Limits, Ranking, Readback, Result};

/// The size and shape of drafts. It also gives the context parameters that such drafts need.
///
/// The default is a chain of at most 8 tokens, whose length adapts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Speculation {
    max_tokens: usize,
    branches: usize,
    fixed: bool,
}

impl Default for Speculation {
    fn default() -> Self {
        Self { max_tokens: 8, branches: 1, fixed: false }
    }
}

impl Speculation {
    /// The most tokens in a draft, over all its branches. With 0, nothing is drafted.
    pub fn max_tokens(mut self, n: usize) -> Self {
        self.max_tokens = n;
        self
    }

    /// The most leaves of a draft, from 1 (a chain) to 64. Each takes a sequence.
    pub fn branches(mut self, n: usize) -> Self {
        self.branches = n;
        self
    }

    /// Verifies every draft whole, whatever that costs.
    ///
    /// Otherwise drafts are cut to the length that is expected to pay, going by measured acceptance and measured times.
    /// That makes batch widths, and with them a real model's rounding, differ from run to run.
    pub fn fixed(mut self, fixed: bool) -> Self {
        self.fixed = fixed;
        self
    }

    /// See [`max_tokens`](Self::max_tokens).
    pub fn get_max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// See [`branches`](Self::branches).
    pub fn get_branches(&self) -> usize {
        self.branches
    }

    /// `params` with the sequences and outputs that the target needs for `n_slots` samples at once.
    /// Its layout needs nothing extra.
    ///
    /// Here and in [`draft_params`](Self::draft_params), [`poll`](ContextParams::poll) is switched off,
    /// because the two contexts take turns on the same processors.
    pub fn target_params(&self, params: ContextParams, n_slots: usize) -> ContextParams {
        let n_outputs = n_slots.saturating_mul(self.max_tokens.saturating_add(1));
        self.draft_params(params, n_slots).n_sampling_outputs_max(n_outputs)
    }

    /// `params` with the sequences and outputs that a [`ModelDrafter`] needs for `n_slots` samples.
    pub fn draft_params(&self, params: ContextParams, n_slots: usize) -> ContextParams {
        params.n_seq_max(n_slots.saturating_mul(self.branches)).n_sampling_outputs_max(n_slots).poll(false)
    }

    /// The layout of a [`ModelDrafter`] whose target has `layout`: the same samplers, reading back each row's best few
    /// tokens. A draft context that was made with another layout is switched to this one.
    pub fn draft_layout(&self, layout: impl Into<Layout>) -> Layout {
        Layout { readback: self.draft_readback(), ..layout.into() }
    }

    /// What a [`ModelDrafter`] samples with when the target samples with `chain`.
    fn draft_chain(&self, chain: &Chain) -> Chain {
        chain.clone().readback(self.draft_readback())
    }

    fn draft_readback(&self) -> Readback {
        // Even a chain reads back two tokens, since the lack of a second shows that sampling was greedy.
        let n = self.branches.max(2);
        Readback::default().top(Ranking::Drawn, n).top(Ranking::Raw, n)
    }

    /// Checks that a context can hold and rewind these drafts for `n_slots` samples. `model` names it in messages.
    fn check(&self, model: &str, limits: Limits, n_slots: usize) -> Result<()> {
        let Self { max_tokens, branches, .. } = *self;
        if !(1..=Tree::MAX_BRANCHES).contains(&branches) {
            let rule = format!("must be from 1 to {}", Tree::MAX_BRANCHES);
            return Err(Error::invalid("draft branches", branches, rule));
        }
        if branches > 1 && !limits.can_branch {
            let rule = format!(
                "the {model} model's memory cannot branch: that takes kv_unified, swa_full and no recurrent state"
            );
            return Err(Error::invalid("draft branches", branches, rule));
        }
        if max_tokens > limits.max_rewind {
            let n = limits.max_rewind;
            let rule = format!("the {model} model's memory can rewind {n} tokens; see n_rs_seq and swa_full");
            return Err(Error::invalid("draft length", max_tokens, rule));
        }
        if limits.n_seq_max < n_slots * branches {
            let rule = format!("the {model} context needs {branches} for each of {n_slots} slots");
            return Err(Error::invalid("n_seq_max", limits.n_seq_max, rule));
        }
        Ok(())
    }
}
