//! Assigns jobs to the context's sequences, and reuses cached prefixes among them.
//!
//! A slot keeps its cache when its job leaves, and a new job starts from the cache that shares most of its prompt. If
//! an older job, the *leader*, is still decoding a common prefix, the new job waits and then copies the leader's
//! sequence. A memory that cannot be truncated goes back to a common prefix by way of a [`Bookmark`].

use std::cmp::Reverse;
use std::ops::Range;

use super::job::Job;
use crate::context::Bookmark;
use crate::{Checkpoint, Context, Error, Result, Token};

/// A job waits for another request's prompt only if that saves at least this many tokens, since waiting can cost a
/// pass.
pub(super) const MIN_SAVED: usize = 16;

#[derive(Default)]
struct Slot {
    job: Option<Job>,
    /// The clock when the slot's last job left, or 0 if its cache is empty.
    released: u64,
    wait: Option<PrefixWait>,
    /// The place that the sequence returns to for the next spelling of a healed prompt, or the next choice to score.
    bookmark: Option<Bookmark>,
}

/// A job's wait for the older job in slot `leader` to decode the first `len` tokens, which their prompts have in
/// common.
#[derive(Clone, Copy)]
struct PrefixWait {
    leader: usize,
    len: usize,
}

/// A context's sequences, divided into slots. A slot has one sequence for each branch of a draft. Its first sequence
/// holds the history, and the others are empty between passes.
pub(super) struct Slots {
    slots: Vec<Slot>,
    branches: usize,
    /// Counts up whenever a slot is left with a cache, so that the least recently used can be found.
    clock: u64,
}

impl Slots {
    pub(super) fn new(ctx: &Context, branches: usize) -> Self {
        let used = |slot| ctx.history(slot * branches).is_ok_and(|history| !history.is_empty());
        let slots = (0..ctx.limits().n_seq_max / branches)
            .map(|i| Slot { released: used(i).into(), ..Slot::default() });
        Self { slots: slots.collect(), branches, clock: 1 }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    /// The sequence that holds a slot's history.
    pub(super) fn seq(&self, slot: usize) -> usize {
        slot * self.branches
    }

    pub(super) fn running(&self) -> impl Iterator<Item = (usize, &Job)> {
        self.slots.iter().enumerate().filter_map(|(i, slot)| Some((i, slot.job.as_ref()?)))
    }

    pub(super) fn job(&self, slot: usize) -> &Job {
        self.slots[slot].job.as_ref().expect("the slot is running")
    }

    pub(super) fn job_mut(&mut self, slot: usize) -> &mut Job {
        self.slots[slot].job.as_mut().expect("the slot is running")
    }

    /// How many tokens of a slot the context has decoded, counting those that a context shift has discarded.
    pub(super) fn n_decoded(&self, ctx: &Context, slot: usize) -> usize {
        let n_discarded = self.slots[slot].job.as_ref().map_or(0, |job| job.stats.discarded);
        ctx.history(self.seq(slot)).map_or(0, <[_]>::len) + n_discarded
    }

    /// The running slots that are `wanted`, oldest job first.
    pub(super) fn by_seniority(&self, wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut running: Vec<_> = self.running().map(|(slot, _)| slot).filter(|&slot| wanted(slot)).collect();
        running.sort_by_key(|&slot| self.job(slot).seniority());
        running
    }

    /// Whether a slot's job must begin again before its next pass: it waits for a prefix, or its prompt has changed.
    pub(super) fn is_stalled(&self, slot: usize) -> bool {
        self.slots[slot].wait.is_some() || !self.job(slot).has_started()
    }

    /// The tokens that a slot's job can decode now.
    ///
    /// A leader stops where its followers' prompts diverge from its own, so that they can copy it there. If the memory
    /// can rewind, it stops only at the last such place, and the followers truncate their copies. A job also stops
    /// where it needs a bookmark.
    pub(super) fn backlog(&self, ctx: &Context, slot: usize) -> Range<usize> {
        let (job, start) = (self.job(slot), self.n_decoded(ctx, slot));
        let end = job.rows().end.min(job.reach());
        if self.slots[slot].wait.is_some() {
            return start..start;
        } else if start >= job.reusable().len() {
            return start..end;
        }
        // Jobs under other adapters do not count: one that is paused may still be waiting for this slot's previous job.
        let agreeing = self.running().filter(|(_, other)| other.adapters == job.adapters);
        let lens = agreeing
            .filter_map(|(other, _)| self.slots[other].wait)
            .filter(|wait| wait.leader == slot)
            .map(|wait| wait.len);
        let parting = if ctx.limits().max_rewind == usize::MAX { lens.max() } else { lens.min() };
        let bookmark = self.needs_bookmark(ctx, slot).then(|| job.reusable().len());
        start..parting.into_iter().chain(bookmark).min().unwrap_or(end)
    }

    /// Gives `job` an idle slot, of which there must be one. Returns that slot, and the slot whose cache the job starts
    /// from: the same one, or another to copy.
    pub(super) fn assign(&mut self, ctx: &Context, job: Job) -> (usize, usize) {
        let is_idle = |slot: usize| self.slots[slot].job.is_none();
        let is_sibling =
            |slot: usize| self.slots[slot].job.as_ref().is_some_and(|j| j.request() == job.request());
        let shared = |slot: usize| common_prefix(ctx.cached(self.seq(slot)), job.prompt());
        // Where sequences can branch, a copy shares cells and costs nothing.
        let copies_are_free = ctx.limits().can_branch;

        let oldest = self.oldest_idle().expect("a slot is idle");
        let (n_shared, _, _, source) = (0..self.len())
            .filter(|&slot| copies_are_free || is_idle(slot) || is_sibling(slot))
            .map(|slot| (shared(slot), is_idle(slot), Reverse(self.n_decoded(ctx, slot)), slot))
            .max()
            .expect("a slot is idle");
        // An idle cache is taken over only if the prompt continues at least half of it. Sharing just a system prompt is
        // no reason to overwrite somebody's conversation.
        let continues = 2 * n_shared >= self.n_decoded(ctx, source);
        let (slot, source) = match n_shared {
            0 => (oldest, oldest),
            _ if is_idle(source) && continues => (source, source),
            _ => (oldest, source),
        };
        self.slots[slot].job = Some(job);
        (slot, source)
    }

    /// Prepares a slot's sequence for its job, starting from the cache of the slot `source`. This is needed when the
    /// job is assigned, when its prompt changes, and when its wait ends.
    pub(super) fn begin(&mut self, ctx: &mut Context, slot: usize, source: usize) -> Result<()> {
        let seq = self.seq(slot);
        if source != slot {
            ctx.fork(self.seq(source), seq)?;
        }
        let reusable = self.job(slot).reusable();
        let (n_shared, n_decoded, n_reusable) =
            (common_prefix(ctx.cached(seq), reusable), ctx.history(seq)?.len(), reusable.len());
        let bookmark =
            self.slots[slot].bookmark.take().filter(|bookmark| source == slot && bookmark.len <= n_shared);
        if let Some(bookmark) = bookmark.filter(|_| n_shared < n_decoded) {
            match ctx.return_to(seq, &bookmark) {
                Ok(()) => self.slots[slot].bookmark = (bookmark.len == n_reusable).then_some(bookmark),
                Err(error) => log_failed_reuse(slot, &error),
            }
        }
        let job = self.job_mut(slot);
        let n_cached = ctx.begin(seq, &job.prompt()[..=job.reusable().len()])?;
        if job.stats.forward_passes == 0 {
            job.stats.cached_tokens = n_cached;
        }
        if !job.is_scoring() {
            ctx.set_chain(seq, Some(job.chain.clone()))?;
            ctx.set_constraint(seq, job.constraint.clone())?;
        }
        job.start()?;
        self.slots[slot].wait = self.best_wait(ctx, slot);
        Ok(())
    }

    /// The wait that would save a slot's job the most decoding, if any is worthwhile.
    fn best_wait(&self, ctx: &Context, slot: usize) -> Option<PrefixWait> {
        let (job, n_cached) = (self.job(slot), self.n_decoded(ctx, slot));
        let older = self
            .running()
            .filter(|(_, other)| other.seniority() < job.seniority() && other.adapters == job.adapters);
        let reading = older.filter(|&(leader, other)| self.n_decoded(ctx, leader) < other.reusable().len());
        let offers = reading.filter_map(|(leader, other)| {
            let len = common_prefix(other.reusable(), job.reusable());
            let least = if other.request() == job.request() { 1 } else { MIN_SAVED };
            (len >= n_cached + least && len > self.n_decoded(ctx, leader))
                .then_some(PrefixWait { leader, len })
        });
        offers.max_by_key(|wait| (wait.len, Reverse(self.job(wait.leader).seniority())))
    }

    /// Returns whether a stalled slot can begin again. Once its leader has decoded the common prefix or has left, the
    /// slot gets a copy of the leader's sequence, if that is of use.
    pub(super) fn catch_up(&mut self, ctx: &mut Context, slot: usize) -> bool {
        let Some(PrefixWait { leader, len }) = self.slots[slot].wait else { return true };
        let agrees = |other: &Job| other.adapters == self.job(slot).adapters;
        if self.slots[leader].job.as_ref().is_some_and(agrees) && self.n_decoded(ctx, leader) < len {
            return false;
        }
        let offered = common_prefix(ctx.cached(self.seq(leader)), self.job(slot).reusable());
        let can_use = self.n_decoded(ctx, leader) - offered <= ctx.limits().max_rewind;
        if offered > self.n_decoded(ctx, slot) && can_use {
            self.slots[slot].bookmark = None;
            ctx.fork(self.seq(leader), self.seq(slot)).unwrap_or_else(|error| log_failed_reuse(slot, &error));
        }
        true
    }

    /// Sets a slot's bookmark, if it needs one and has decoded exactly the reusable part of its prompt.
    pub(super) fn set_bookmark(&mut self, ctx: &mut Context, slot: usize) {
        if self.needs_bookmark(ctx, slot) && self.n_decoded(ctx, slot) == self.job(slot).reusable().len() {
            self.slots[slot].bookmark =
                ctx.bookmark(self.seq(slot)).inspect_err(|error| log_failed_reuse(slot, error)).ok();
        }
    }

    /// Whether a slot still lacks a bookmark that it will return to, for another spelling or for a choice that has no
    /// slot of its own.
    fn needs_bookmark(&self, ctx: &Context, slot: usize) -> bool {
        let job = self.job(slot);
        let n_running = || self.running().filter(|(_, other)| other.request() == job.request()).count();
        ctx.needs_bookmarks()
            && (job.is_weighing() || job.n_choices() > n_running())
            && !job.reusable().is_empty()
            && self.slots[slot].bookmark.is_none()
    }

    /// Takes a slot's job away, and leaves its cache for a later prompt.
    pub(super) fn release(&mut self, ctx: &mut Context, slot: usize) -> Job {
        // An idle sequence must not keep a grammar alive, or hold a chain that would make a change of layout fail.
        let seq = self.seq(slot);
        if ctx.set_constraint(seq, None).is_err() || ctx.set_chain(seq, None).is_err() {
            self.clear(ctx, slot);
        }
        self.clock += 1;
        (self.slots[slot].released, self.slots[slot].wait) = (self.clock, None);
        self.slots[slot].job.take().expect("the slot is running")
    }

    /// Shifts the context of a slot whose job has filled it, if the request allows that.
    pub(super) fn shift(&mut self, ctx: &mut Context, slot: usize) -> Result<()> {
        let job = self.job(slot);
        if let Some(n_keep) = job.n_keep().filter(|_| self.n_decoded(ctx, slot) == job.reach()) {
            self.job_mut(slot).stats.discarded += ctx.discard_half(self.seq(slot), n_keep)?;
        }
        Ok(())
    }

    /// Restores `checkpoint` into the idle slot that was used longest ago. Other idle caches are evicted until it fits.
    pub(super) fn restore(&mut self, ctx: &mut Context, checkpoint: &Checkpoint) -> Result<()> {
        let slot = self.oldest_idle().ok_or(Error::CacheFull)?;
        self.clear(ctx, slot);
        while let Err(error) = ctx.restore(self.seq(slot), checkpoint) {
            if !matches!(error, Error::CacheFull) || !self.evict(ctx) {
                return Err(error);
            }
        }
        self.clock += 1;
        self.slots[slot].released = self.clock;
        Ok(())
    }

    /// Empties the idle cache that was used longest ago. Returns false if there is none.
    pub(super) fn evict(&mut self, ctx: &mut Context) -> bool {
        let cached = self.idle().filter(|&slot| self.slots[slot].released > 0);
        let oldest = cached.min_by_key(|&slot| self.slots[slot].released);
        oldest.inspect(|&slot| self.clear(ctx, slot)).is_some()
    }

    pub(super) fn clear(&mut self, ctx: &mut Context, slot: usize) {
        (self.slots[slot].released, self.slots[slot].bookmark) = (0, None);
        clear(ctx, self.seq(slot)..self.seq(slot + 1));
    }

    fn oldest_idle(&self) -> Option<usize> {
        self.idle().min_by_key(|&slot| self.slots[slot].released)
    }

    fn idle(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(|&slot| self.slots[slot].job.is_none())
    }
}

/// Logs a failed fork or bookmark. Those only save time, so the job goes on and decodes the tokens itself.
fn log_failed_reuse(slot: usize, error: &Error) {
    tracing::debug!(slot, %error, "a prompt is decoded again");
}

/// Clears sequences that are known to exist.
pub(super) fn clear(ctx: &mut Context, seqs: impl IntoIterator<Item = usize>) {
    for seq in seqs {
        if let Err(error) = ctx.clear(seq) {
            tracing::error!(seq, %error, "a sequence could not be cleared");
        }
    }
}

/// The length of the longest common prefix.
pub(super) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
