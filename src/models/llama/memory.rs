//! Rewinding, forking and saving sequences, on each kind of memory that llama.cpp has.
//!
//! A memory is a KV cache, which is either unified or separate for each sequence, a recurrent state, or both. Some of
//! its layers may have a sliding window. llama.cpp accepts several requests that such a memory cannot honour, and then
//! computes on a wrong state. The rules here allow only the requests whose result is exact.

use std::ops::Range;
use std::ptr::NonNull;

use ggml_sys as sys;

use super::cells::CellUsage;
use super::{Layers, Model};
use crate::graph::log::capture_errors;
use crate::{ContextParams, Error, Result, StepToken};

/// The flags for saving or restoring all of a sequence's state.
const WHOLE: sys::llama_state_seq_flags = 0;
/// The flags for saving or restoring only the sliding-window and recurrent layers.
const PARTIAL: sys::llama_state_seq_flags = sys::LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

/// Which earlier positions some layers attend to.
#[derive(Debug, Clone, Copy)]
enum Window {
    /// A token attends to this many of the latest positions.
    Sliding(usize),
    /// A token attends to the positions since the last multiple of this number.
    Chunked(usize),
}

/// The properties of a context's memory that decide how it can be rewound, forked and batched.
#[derive(Debug, Clone, Copy)]
pub(super) struct MemoryKind {
    /// Whether all sequences share one cache.
    pub unified: bool,
    /// Whether sliding-window layers have a full-size cache.
    pub swa_full: bool,
    /// How many earlier states a recurrent layer keeps for rewinding: llama.cpp's `n_rs_seq`.
    pub n_snapshots: usize,
    /// Whether any layer keeps a state that cannot be truncated as a cache can.
    pub recurrent: bool,
    window: Option<Window>,
}

impl MemoryKind {
    pub(super) fn new(model: &Model, layers: Layers, params: &ContextParams) -> Self {
        let raw = model.raw();
        // SAFETY: the model is valid.
        let (recurrent, n_swa) = unsafe {
            (
                sys::llama_model_is_recurrent(raw) || sys::llama_model_is_hybrid(raw),
                sys::llama_model_n_swa(raw),
            )
        };
        // The C interface does not tell us that DeepSeek 4's compressed cache has a state, or that Llama 4's attention
        // is chunked, so both are known by name.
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

    /// Whether a token of a batch can belong to several sequences, as in a tree of drafts.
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

    /// Whether one sequence's pass could silently evict cells of the window that another sequence would need after
    /// rewinding to a snapshot.
    pub(super) fn endangers_snapshots(&self) -> bool {
        self.n_snapshots > 0 && self.window.is_some() && self.unified
    }

    /// How many of the last batch's tokens a sequence can be sure to drop without losing the rest.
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

/// The sequences in a context's memory. In every method, `seq` must be below `n_seq_max`, and the caller must hold the
/// RPC lock.
pub(super) struct SequenceMemory {
    context: *mut sys::llama_context,
    raw: NonNull<sys::llama_memory_i>,
    kind: MemoryKind,
    /// For each sequence, how many snapshots of its recurrent state are still valid.
    n_snapshots: Vec<usize>,
    /// The cells in use, counted only for a unified cache. A sequence with a cache of its own reaches `n_ctx` before
    /// that cache is full.
    cells: Option<CellUsage>,
}

impl SequenceMemory {
    /// `None` if the model keeps no state, and so cannot continue a text.
    ///
    /// # Safety
    /// `context` must outlive the result.
    pub(super) unsafe fn new(
        context: *mut sys::llama_context,
        kind: MemoryKind,
        n_seq_max: usize,
    ) -> Option<Self> {
        // SAFETY: by the caller's promise.
        let (raw, n_cells) = unsafe { (sys::llama_get_memory(context), sys::llama_n_ctx(context)) };
        let cells = kind.unified.then(|| CellUsage::new(n_cells as usize, n_seq_max));
        Some(Self { context, raw: NonNull::new(raw)?, kind, n_snapshots: vec![0; n_seq_max], cells })
    }

    /// One more than the sequence's last position, or 0 if it is empty.
    pub(super) fn len(&self, seq: usize) -> usize {
        // SAFETY: the memory is valid. An empty sequence's last position is -1.
        (unsafe { sys::llama_memory_seq_pos_max(self.raw.as_ptr(), seq as i32) } + 1) as usize
    }

    /// Counts the cells that `tokens` have taken. Call this after every pass.
    pub(super) fn count_cells<'a>(&mut self, tokens: impl Iterator<Item = StepToken<'a>>) {
        if let Some(cells) = &mut self.cells {
            tokens.for_each(|token| cells.push(token.seqs, token.place.position));
        }
    }

    /// Checks that a split step of `n_tokens` fits, and drops the snapshots of earlier steps. Call this before its
    /// passes.
    pub(super) fn begin_step(&mut self, n_tokens: usize) -> Result<()> {
        if self.cells.as_ref().is_some_and(|cells| cells.n_free() < n_tokens) {
            return Err(Error::CacheFull);
        }
        self.n_snapshots.fill(0);
        Ok(())
    }

    /// Records the snapshots that a pass of a split step has taken.
    pub(super) fn record_pass(&mut self, tokens: &[StepToken<'_>]) {
        // A pass takes a snapshot after each of a sequence's last tokens. llama.cpp finds snapshots by position, and an
        // image's positions need not be consecutive, so only the tokens after the last image count.
        let seq = tokens[0].seqs[0];
        let own = tokens.iter().rev().filter(|token| token.seqs[0] == seq);
        let n_tokens = own.take_while(|token| token.span.is_none()).count();
        self.n_snapshots[seq] = self.kind.n_snapshots.min(n_tokens.saturating_sub(1));
    }

    /// Drops all snapshots. Call this after a pass has failed, since the states can no longer be trusted.
    pub(super) fn forget_snapshots(&mut self) {
        self.n_snapshots.fill(0);
    }

    /// Drops the tokens from `len` on, or all tokens if the rest could not be continued exactly. Returns the new
    /// length.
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
            // Between separate caches, `llama_memory_seq_cp` defers the copy until the next pass, so a save or a load
            // in between would miss it.
            return self.copy(from, to, WHOLE);
        }
        // SAFETY: the memory is valid.
        let copied = sys::catch(|| unsafe {
            sys::llama_memory_seq_cp(self.raw.as_ptr(), from as i32, to as i32, -1, -1)
        });
        copied.map_err(super::thrown).inspect_err(|_| _ = self.remove_from(to, 0))?;
        if let Some(cells) = &mut self.cells {
            cells.share(from, to);
        }
        // These layers get a copy of their own. Shared cells would fill a short cache, and rewinding a shared recurrent
        // state would rewind both sequences.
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
        if let Some(cells) = &mut self.cells {
            positions.iter().for_each(|&position| cells.push(&[seq], position));
        }
        Ok(())
    }

    /// Checks that tokens can be discarded when `n_following` tokens come after them. The error is the reason that they
    /// cannot. `movable_caches` is the result of [`movable_caches`](super::rope::movable_caches) for the graph.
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
            // llama.cpp keeps one cache for the layers with the window and one for those without, and aborts on
            // shifting a cache that has no layer.
            Some(_) if movable_caches? < 2 => {
                "llama.cpp needs layers both with and without the sliding window for that"
            }
            // Otherwise the window would reach back to tokens before the discarded ones, whose cells may have been
            // reused.
            Some(Window::Sliding(n)) if n_following < n => {
                "a whole sliding window of tokens must follow them"
            }
            _ => return movable_caches.map(drop),
        })
    }

    /// Removes a range of positions from a sequence, and lowers the later positions to close the gap. `is_shared` says
    /// whether other sequences may hold the same cells.
    ///
    /// llama.cpp rotates the moved keys only at the start of the next pass. Until then the sequence must not be saved
    /// or copied.
    pub(super) fn discard(&mut self, seq: usize, range: Range<usize>, is_shared: bool) -> Result<()> {
        let (memory, len) = (self.raw.as_ptr(), self.len(seq));
        let [id, start, end] = [seq, range.start, range.end].map(|n| n as i32);
        // SAFETY: the memory is valid, and keeps no recurrent state.
        let removed = sys::catch(|| unsafe { sys::llama_memory_seq_rm(memory, id, start, end) });
        if !removed.map_err(super::thrown)? {
            return Err(Error::Backend("llama.cpp has refused to remove the tokens".into()));
        }
        if is_shared {
            // Saving and restoring the sequence gives it cells of its own, so that the shift moves no other's.
            self.copy(seq, seq, WHOLE)?;
        }
        if let Some(cells) = &mut self.cells {
            if is_shared {
                cells.remove(seq, 0..usize::MAX);
                (0..len - range.len()).for_each(|position| cells.push(&[seq], position));
            } else {
                cells.remove(seq, range);
            }
        }
        // SAFETY: the memory can shift, and no other sequence has these cells.
        sys::catch(|| unsafe { sys::llama_memory_seq_add(memory, id, end, -1, start - end) })
            .map_err(super::thrown)
    }

    /// Saves the part of a sequence's memory that truncation cannot rewind: its recurrent and sliding-window layers.
    pub(super) fn save_state(&mut self, seq: usize) -> Result<Vec<u8>> {
        self.read(seq, PARTIAL)
    }

    /// Restores what [`save_state`](Self::save_state) returned at length `len`, and truncates the other layers, whose
    /// cells stay shared with other sequences.
    pub(super) fn rewind(&mut self, seq: usize, len: usize, state: &[u8]) -> Result<()> {
        self.write(seq, state, PARTIAL)?;
        if self.remove_from(seq, len) && self.len(seq) == len {
            return Ok(());
        }
        self.remove_from(seq, 0);
        Err(Error::Unsupported("this model's memory cannot go back to a saved state"))
    }

    /// Whether the cache still has every cell that a token at `position` attends to. Even a full-size cache reuses the
    /// cells that have left the window.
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

    /// Removes a sequence's tokens from `position` on, without the checks of [`truncate`](Self::truncate). Returns
    /// whether llama.cpp accepted that.
    pub(super) fn remove_from(&mut self, seq: usize, position: usize) -> bool {
        if let Some(cells) = &mut self.cells {
            cells.remove(seq, position..usize::MAX);
        }
        // SAFETY: the memory is valid.
        sys::catch(|| unsafe { sys::llama_memory_seq_rm(self.raw.as_ptr(), seq as i32, position as i32, -1) })
            == Ok(true)
    }

    /// Copies by saving and restoring, so the two sequences share no copied cell. An error leaves `to` empty.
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
