//! Drafts from a model's own multi-token-prediction layer.
//!
//! The layer is a draft model that reads each token together with the hidden state of the token before. For tokens of
//! the history, those states come from the target, so the layer reads along after each of the target's passes. For
//! tokens of a draft, it uses its own states.

use super::{HiddenState, ModelDrafter};
use crate::generate::slots::common_prefix;
use crate::{Context, Error, Result, Token};

/// What ties an MTP layer to its target.
#[cfg_attr(not(feature = "llama"), allow(dead_code))]
pub(super) struct MtpLink {
    target_id: u64,
    /// For each slot, the last token that the target has decoded. It is kept after the sample ends, for a later prompt
    /// that continues from there.
    newest: Vec<Option<TargetState>>,
}

/// The target's hidden state for the token at `position`.
#[derive(Clone)]
struct TargetState {
    position: usize,
    state: HiddenState,
}

impl MtpLink {
    pub(super) fn attach(&mut self, target: &Context, n_slots: usize) -> Result<()> {
        if target.id != self.target_id {
            let rule = "must be the one that the MTP drafter was made for";
            return Err(Error::invalid("target", "another context", rule));
        }
        self.newest = vec![None; n_slots];
        Ok(())
    }
}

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
        let ctx = target.mtp_context(model, speculation.draft_layout(target.layout()), params)?;
        Ok(Self { mtp: Some(MtpLink { target_id: target.id, newest: Vec::new() }), ..Self::new(ctx) })
    }
}

impl ModelDrafter {
    /// The target's hidden state for the token before `position` in a slot. Only the newest token's state is kept.
    pub(super) fn state_before(&self, slot: usize, position: usize) -> Option<HiddenState> {
        let newest = self.mtp.as_ref()?.newest[slot].as_ref()?;
        (newest.position + 1 == position).then(|| newest.state.clone())
    }

    fn set_newest(&mut self, slot: usize, newest: Option<TargetState>) {
        self.mtp.as_mut().expect("the drafter runs an MTP layer").newest[slot] = newest;
    }

    /// Starts `slot` as a copy of the slot that has read most of `prompt`. The target reuses its caches in the same
    /// way, and so gives no hidden states with which the layer could read those tokens again.
    pub(super) fn begin_from_any_slot(&mut self, slot: usize, prompt: &[Token]) -> Result<()> {
        let offer = |other| {
            let n_shared = self.ctx.history(self.seq(other)).map_or(0, |read| common_prefix(read, prompt));
            (other, n_shared, self.state_before(other, n_shared))
        };
        let (best, n_shared, state) = (0..self.slots.len())
            .map(offer)
            .max_by_key(|(other, n_shared, state)| (*n_shared, state.is_some(), *other == slot))
            .expect("there is a slot");
        self.ctx.fork(self.seq(best), self.seq(slot))?;
        self.set_newest(slot, state.map(|state| TargetState { position: n_shared - 1, state }));
        // Even the prompt's last token stays, as its state would be missing if it were read again.
        self.ctx.restart(self.seq(slot), n_shared).map(drop)
    }

    /// Reads the tokens of the target's last batch that were not rejected, and clears the idle slots that the target
    /// has cleared.
    pub(super) fn read_along(&mut self, target: &Context) -> Result<()> {
        for slot in (0..self.slots.len()).filter(|&slot| self.slots[slot].is_none()) {
            let seq = self.seq(slot);
            if target.history(seq)?.is_empty() && !self.ctx.history(seq)?.is_empty() {
                self.ctx.clear(seq)?;
            }
        }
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
        let (limits, mut newest) = (self.ctx.limits(), Vec::new());
        self.batch.clear();
        for slot in 0..self.slots.len() {
            let (seq, history) = (self.seq(slot), target.history(self.seq(slot))?);
            let rows = states.along(seq..self.seq(slot + 1), history);
            let (Some(_), Some(&(first, _)), Some(&last)) = (&self.slots[slot], rows.first(), rows.last())
            else {
                continue;
            };
            // The layer cannot read an image, and its cache is not shifted with the target's.
            if history.len() > limits.n_ctx || !target.is_plain(seq) {
                continue;
            }
            // After the batch's first token, the layer's cache holds the last draft. That was read with the layer's own
            // states, so it is read again with the target's.
            for i in self.rewind(slot, &history[..=first])?..history.len() {
                let row = i.checked_sub(first + 1).and_then(|index| rows.get(index)).map(|&(_, state)| state);
                // Zeros stand in for a state that is missing: before the first token, and where a prompt diverges from
                // a longer text in the cache.
                let kept = self.state_before(slot, i);
                self.add(slot, history, i, false, row.or(kept.as_deref()).unwrap_or_default());
                self.batch.states.resize(self.batch.len() * states.width(), 0.0);
                if self.batch.len() == limits.n_batch {
                    self.decode(slot)?;
                }
            }
            newest.push((slot, last));
        }
        if let Some(&(slot, _)) = newest.first().filter(|_| !self.batch.is_empty()) {
            self.decode(slot)?;
        }
        for (slot, (position, state)) in newest {
            self.set_newest(slot, Some(TargetState { position, state: state.into() }));
        }
        Ok(())
    }
}
