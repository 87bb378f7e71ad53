//! Drafts from a model's own multi-token-prediction layer.
//!
//! The layer is a draft model that reads each token together with the hidden state of the token before. For the
//! history those states are the target's, so the layer reads along after each of the target's passes. Within a draft
//! they are its own.

use super::ModelDrafter;
use crate::generate::slots::common_prefix;
use crate::{Context, Error, Result, Token};

#[cfg(feature = "llama")]
impl ModelDrafter {
    /// A drafter that runs the multi-token-prediction (MTP) layer of `model`, for a generator on `target`.
    ///
    /// `model` is the target's own, or a file that holds just its MTP layers, and was loaded with
    /// [`load_mtp`](crate::ModelParams::load_mtp). The layer gets a context with `params` and with what
    /// [`draft_params`](super::Speculation::draft_params) adds. `target` keeps its hidden states from now on, and
    /// reserves again for that.
    ///
    /// # Errors
    /// If `model` has no such layer that llama.cpp can run, or does not suit `target`; and as for [`Context::new`].
    pub fn mtp(
        model: &crate::Model,
        target: &mut Context,
        speculation: super::Speculation,
        params: crate::ContextParams,
    ) -> Result<Self> {
        let n_slots = (target.limits().n_seq_max / speculation.get_branches().max(1)).max(1);
        let params = speculation.draft_params(params, n_slots);
        Ok(Self::new(target.mtp_context(model, speculation.draft_layout(target.layout()), params)?))
    }
}

impl ModelDrafter {
    /// Starts `seq` from whichever slot has read most of `prompt`. The target does likewise, and will then give no
    /// states for those tokens.
    pub(super) fn share_prefix(&mut self, seq: usize, prompt: &[Token]) -> Result<()> {
        let n_shared = |seq| self.ctx.history(seq).map_or(0, |history| common_prefix(history, prompt));
        let best = (0..self.slots.len())
            .map(|slot| self.seq(slot))
            .max_by_key(|&other| (n_shared(other), other == seq));
        self.ctx.fork(best.unwrap_or(seq), seq)
    }

    /// Reads the tokens that the target has kept of its last batch.
    pub(super) fn read_along(&mut self, target: &Context) -> Result<()> {
        match self.try_reading_along(target) {
            Err(Error::CacheFull) => {
                self.clear_idle();
                self.try_reading_along(target)
            }
            result => result,
        }
    }

    fn try_reading_along(&mut self, target: &Context) -> Result<()> {
        let Some(states) = target.engine.hidden_states() else { return Ok(()) };
        let (zeros, limits, mut reading) = (vec![0.0; states.width()], self.ctx.limits(), None);
        self.batch.clear();
        let mut newest = Vec::new();
        for slot in 0..self.slots.len() {
            let (seq, history) = (self.seq(slot), target.history(self.seq(slot))?);
            let rows = states.along(seq..self.seq(slot + 1), history);
            let (Some(_), Some(&(first, _)), Some(&last)) = (&self.slots[slot], rows.first(), rows.last())
            else {
                continue;
            };
            if history.len() > limits.n_ctx {
                continue;
            }
            // Beyond the batch's first token the cache holds the last draft, which was read with guessed states.
            for i in self.rewind(slot, &history[..=first])?..history.len() {
                let row = i.checked_sub(first + 1).and_then(|index| rows.get(index)).map(|&(_, state)| state);
                // The first token has no state before it. Nor has one whose prefix only the target had cached.
                let kept = self.slot(slot).state_before(i);
                self.add(slot, history, i, false, row.or(kept.as_deref()).unwrap_or(&zeros));
                reading = Some(slot);
                if self.batch.len() == limits.n_batch {
                    self.decode(slot)?;
                }
            }
            newest.push((slot, last));
        }
        if let Some(slot) = reading.filter(|_| !self.batch.is_empty()) {
            self.decode(slot)?;
        }
        for (slot, (position, state)) in newest {
            self.slot(slot).newest_state = Some((position, state.into()));
        }
        Ok(())
    }
}
