//! Rewinding, forking and saving sequences, on each kind of memory that llama.cpp has.
//!
//! llama.cpp accepts several such requests that it cannot honour, and then computes on a wrong state.
//! The rules here keep to those that are exact.

use std::ops::Range;
use std::ptr::NonNull;

use ggml_sys as sys;

use super::cells::Cells;
use super::{Layers, Model};
use crate::graph::log::capture_errors;
use crate::{ContextParams, Error, Result, StepToken};

/// All of a sequence's state.
const WHOLE: sys::llama_state_seq_flags = 0;
/// Only its sliding-window and recurrent layers.
const PARTIAL: sys::llama_state_seq_flags = sys::LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

/// Which earlier positions some layers attend to.
#[derive(Debug, Clone, Copy)]
enum Window {
    /// The last so many.
    Sliding(usize),
    /// Those since the last multiple of this.
    Chunked(usize),
}

/// What a context's memory is like.
#[derive(Debug, Clone, Copy)]
pub(super) struct Kind {
    pub unified: bool,
    pub swa_full: bool,
    /// The earlier states that a recurrent layer keeps: `n_rs_seq`.
    pub n_snapshots: usize,
    pub recurrent: bool,
    window: Option<Window>,
}

impl Kind {
    pub(super) fn new(model: &Model, layers: Layers, params: &ContextParams) -> Self {
        let raw = model.raw();
        // SAFETY: the model is valid.
        let (recurrent, n_swa) = unsafe {
            (
                sys::llama_model_is_recurrent(raw) || sys::llama_model_is_hybrid(raw),
                sys::llama_model_n_swa(raw),
            )
        };
        // The C interface tells neither of these: a compressed cache with a state, and chunked attention.
        let architecture = model.metadata("general.architecture");
        let recurrent = (recurrent || architecture == Some("deepseek4")) && layers == Layers::Main;
        let window = if architecture == Some("llama4") { Window::Chunked } else { Window::Sliding };
        Self {
            unified: params.kv_unified.unwrap_or(true),
            swa_full: params.swa_full.unwrap_or(true),
            n_snapshots: params.n_rs_seq.filter(|_| recurrent).unwrap_or(0),
            recurrent,
            window: (n_swa > 0).then(|| window(n_swa as usize)),
        }
    }

    pub(super) fn can_branch(&self) -> bool {
        self.unified && !self.recurrent && !self.has_short_cache()
    }

    /// Whether steps must be split here rather than by llama.cpp.
    pub(super) fn needs_splitting(&self) -> bool {
        self.window.is_some() || self.n_snapshots > 0
    }

    /// Whether one micro-batch can hold different numbers of tokens for different sequences.
    pub(super) fn mixes_lengths(&self) -> bool {
        self.unified && !self.recurrent
    }

    /// Whether one sequence's pass could evict the window that another's snapshots need, unseen.
    pub(super) fn endangers_snapshots(&self) -> bool {
        self.n_snapshots > 0 && self.window.is_some() && self.unified
    }

    pub(super) fn max_rewind(&self, n_ubatch: usize) -> usize {
        match self.window {
            _ if self.recurrent => self.n_snapshots,
            // A pass overwrites only what had left the window before it began.
            Some(_) => n_ubatch - 1,
            None => usize::MAX,
        }
    }

    /// Whether some layers have room for little more than their window. llama.cpp never reuses a cell
    /// that sequences share, so sharing would fill such a cache for good.
    fn has_short_cache(&self) -> bool {
        self.window.is_some() && !self.swa_full
    }
}

/// A context's sequences. Every `seq` is below `n_seq_max`, and the caller holds the RPC lock.
pub(super) struct Memory {
    context: *mut sys::llama_context,
    raw: NonNull<sys::llama_memory_i>,
    kind: Kind,
    /// For each sequence, the snapshots of its recurrent state that are still good.
    n_snapshots: Vec<usize>,
    /// Kept for a unified cache. A cache for each sequence cannot fill up before `n_ctx`.
    cells: Option<Cells>,
}

impl Memory {
    /// `None` if the model keeps no state, and so cannot continue a text.
    ///
    /// # Safety
    /// `context` must outlive the result.
    pub(super) unsafe fn new(context: *mut sys::llama_context, kind: Kind, n_seq_max: usize) -> Option<Self> {
        // SAFETY: by the caller's promise.
        let (raw, n_cells) = unsafe { (sys::llama_get_memory(context), sys::llama_n_ctx(context)) };
        let cells = kind.unified.then(|| Cells::new(n_cells as usize, n_seq_max));
        Some(Self { context, raw: NonNull::new(raw)?, kind, n_snapshots: vec![0; n_seq_max], cells })
    }

    pub(super) fn len(&self, seq: usize) -> usize {
        // SAFETY: the memory is valid. An empty sequence's last position is -1.
        (unsafe { sys::llama_memory_seq_pos_max(self.raw.as_ptr(), seq as i32) } + 1) as usize
    }

    /// Call after any pass, with its tokens.
    pub(super) fn count<'a>(&mut self, tokens: impl Iterator<Item = StepToken<'a>>) {
        if let Some(cells) = &mut self.cells {
            tokens.for_each(|token| cells.push(token.seqs, token.place.position));
        }
    }

    /// Call before the passes of a split step.
    pub(super) fn begin_step(&mut self, n_tokens: usize) -> Result<()> {
        if self.cells.as_ref().is_some_and(|cells| cells.n_free() < n_tokens) {
            return Err(Error::CacheFull);
        }
        self.n_snapshots.fill(0);
        Ok(())
    }

    /// Call after each of those passes.
    pub(super) fn record_pass(&mut self, tokens: &[StepToken<'_>]) {
        // A pass takes a snapshot after each of a sequence's last tokens. llama.cpp finds them by position, and those
        // of an image need not be consecutive.
        let seq = tokens[0].seqs[0];
        let own = tokens.iter().rev().filter(|token| token.seqs[0] == seq);
        let n_tokens = own.take_while(|token| token.span.is_none()).count();
        self.n_snapshots[seq] = self.kind.n_snapshots.min(n_tokens.saturating_sub(1));
    }

    /// Call after a pass has failed, which leaves the states in doubt.
    pub(super) fn forget_snapshots(&mut self) {
        self.n_snapshots.fill(0);
    }

    /// Drops the tokens from `len` on, or all if what is left could not be continued.
    pub(super) fn truncate(&mut self, seq: usize, len: usize) -> usize {
        let old_len = self.len(seq);
        if len > 0 && len >= old_len {
            return old_len;
        }
        let possible = if self.kind.recurrent {
            old_len - len <= std::mem::take(&mut self.n_snapshots[seq])
        } else {
            self.has_window_before(seq, len)
        };
        if possible && self.remove_from(seq, len) {
            return len;
        }
        self.remove_from(seq, 0);
        0
    }

    /// Makes the empty sequence `to` a copy of `from`.
    pub(super) fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        if !self.kind.unified {
            // llama.cpp would put off this copy until the next pass, past any save or load in between.
            return self.copy(from, to, WHOLE);
        }
        // SAFETY: the memory is valid.
        let copied = sys::catch(|| unsafe {
            sys::llama_memory_seq_cp(self.raw.as_ptr(), from as i32, to as i32, -1, -1)
        });
        copied.map_err(super::thrown).inspect_err(|_| _ = self.remove_from(to, 0))?;
        self.cells.iter_mut().for_each(|cells| cells.share(from, to));
        // Rewinding a shared recurrent state would rewind both sequences.
        if self.kind.has_short_cache() || self.kind.n_snapshots > 0 {
            return self.copy(from, to, PARTIAL);
        }
        Ok(())
    }

    pub(super) fn save(&mut self, seq: usize) -> Result<Vec<u8>> {
        self.read(seq, WHOLE)
    }

    pub(super) fn load(&mut self, seq: usize, state: &[u8], positions: &[usize]) -> Result<()> {
        self.write(seq, state, WHOLE)?;
        if self.len(seq) != positions.last().map_or(0, |last| last + 1) {
            self.remove_from(seq, 0);
            return Err(Error::Backend("the saved memory is not that of its history".into()));
        }
        self.cells
            .iter_mut()
            .for_each(|cells| positions.iter().for_each(|&position| cells.push(&[seq], position)));
        Ok(())
    }

    /// Says why not, unless tokens can be discarded where so many follow them, given the graph's `movable_caches`.
    pub(super) fn check_discard(
        &self,
        n_following: usize,
        movable_caches: Result<usize, &'static str>,
    ) -> Result<(), &'static str> {
        // SAFETY: the memory is valid.
        let can_shift = unsafe { sys::llama_memory_can_shift(self.raw.as_ptr()) };
        Err(match self.kind.window {
            _ if self.kind.recurrent => "the model has a recurrent state",
            Some(Window::Chunked(_)) => "the model attends within fixed chunks",
            Some(_) if !self.kind.swa_full => "a sliding window needs swa_full",
            _ if !can_shift => "llama.cpp cannot move this model's positions, as is so for all with M-RoPE",
            // It keeps one cache for each kind, and aborts on moving one that has no layer.
            Some(_) if movable_caches? < 2 => {
                "llama.cpp needs layers both with and without the sliding window for that"
            }
            // The cells before them may have left the window, and be gone.
            Some(Window::Sliding(n)) if n_following < n => {
                "a whole sliding window of tokens must follow them"
            }
            _ => return movable_caches.map(drop),
        })
    }

    /// Takes positions out of a sequence, and moves the later ones up. llama.cpp rotates their keys only before the next
    /// pass, and until then the sequence must not be saved or copied.
    pub(super) fn discard(&mut self, seq: usize, range: Range<usize>, is_shared: bool) -> Result<()> {
        let (memory, len, [id, start, end]) =
            (self.raw.as_ptr(), self.len(seq), [seq, range.start, range.end].map(|n| n as i32));
        // SAFETY: the memory is valid, and keeps no recurrent state.
        if !sys::catch(|| unsafe { sys::llama_memory_seq_rm(memory, id, start, end) })
            .map_err(super::thrown)?
        {
            return Err(Error::Backend("llama.cpp has refused to remove the tokens".into()));
        }
        if is_shared {
            self.copy(seq, seq, WHOLE)?;
        }
        if let Some(cells) = &mut self.cells {
            cells.remove(seq, if is_shared { 0..usize::MAX } else { range.clone() });
            (0..len - range.len()).filter(|_| is_shared).for_each(|position| cells.push(&[seq], position));
        }
        // SAFETY: the memory can shift, and no other sequence has these cells.
        sys::catch(|| unsafe { sys::llama_memory_seq_add(memory, id, end, -1, start - end) })
            .map_err(super::thrown)
    }

    /// The part of a sequence that cannot be truncated.
    pub(super) fn save_state(&mut self, seq: usize) -> Result<Vec<u8>> {
        self.read(seq, PARTIAL)
    }

    /// Puts that part back as it was at `len`, and truncates the rest, whose cells stay shared with other sequences.
    pub(super) fn rewind(&mut self, seq: usize, len: usize, state: &[u8]) -> Result<()> {
        self.write(seq, state, PARTIAL)?;
        if self.remove_from(seq, len) && self.len(seq) == len {
            return Ok(());
        }
        self.remove_from(seq, 0);
        Err(Error::Unsupported("this model's memory cannot go back to a saved state"))
    }

    /// Whether the cache still has all that a token at `position` attends to. Even a full-size one
    /// reuses cells that have left the window.
    fn has_window_before(&self, seq: usize, position: usize) -> bool {
        let first_needed = match self.kind.window {
            Some(Window::Sliding(n)) => (position + 1).saturating_sub(n),
            Some(Window::Chunked(n)) => position / n * n,
            None => return true,
        };
        // SAFETY: the memory is valid.
        let first_held = unsafe { sys::llama_memory_seq_pos_min(self.raw.as_ptr(), seq as i32) } as usize;
        // With no cell left, llama.cpp would take the sequence for an empty one.
        first_held <= first_needed && first_held < position
    }

    pub(super) fn remove_from(&mut self, seq: usize, position: usize) -> bool {
        self.cells.iter_mut().for_each(|cells| cells.remove(seq, position..usize::MAX));
        // SAFETY: the memory is valid.
        sys::catch(|| unsafe { sys::llama_memory_seq_rm(self.raw.as_ptr(), seq as i32, position as i32, -1) })
            == Ok(true)
    }

    fn copy(&mut self, from: usize, to: usize, flags: sys::llama_state_seq_flags) -> Result<()> {
        let result = self.read(from, flags).and_then(|state| self.write(to, &state, flags));
        result.inspect_err(|_| _ = self.remove_from(to, 0))
    }

    fn read(&mut self, seq: usize, flags: sys::llama_state_seq_flags) -> Result<Vec<u8>> {
        let (context, seq) = (self.context, seq as i32);
        // SAFETY: the context is valid, and llama.cpp writes within `state`.
        let read = || unsafe {
            let mut state = vec![0; sys::llama_state_seq_get_size_ext(context, seq, flags)];
            let len = sys::llama_state_seq_get_data_ext(context, state.as_mut_ptr(), state.len(), seq, flags);
            (len > 0).then_some(state)
        };
        let (state, errors) = capture_errors(|| sys::catch(read));
        state.map_err(super::thrown)?.ok_or_else(|| Error::Backend(super::reason(&errors)))
    }

    fn write(&mut self, seq: usize, state: &[u8], flags: sys::llama_state_seq_flags) -> Result<()> {
        self.n_snapshots[seq] = 0;
        // SAFETY: the context is valid, and `state` came from it.
        let len = sys::catch(|| unsafe {
            sys::llama_state_seq_set_data_ext(self.context, state.as_ptr(), state.len(), seq as i32, flags)
        });
        if matches!(len, Ok(1..)) {
            return Ok(());
        }
        self.remove_from(seq, 0);
        // The state is well formed, so llama.cpp refuses it only for lack of room.
        Err(len.map_or_else(super::thrown, |_| Error::CacheFull))
    }
}
