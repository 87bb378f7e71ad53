//! Which job runs in which sequence, and what the idle sequences still hold.

use std::cmp::Reverse;

use super::job::Job;
use crate::{Context, Result, Token};

#[derive(Default)]
struct Slot {
    job: Option<Job>,
    /// When its last job left; 0 if its cache is empty.
    released: u64,
}

/// A context's sequences, in groups of one for each branch of a draft. The first of a group holds the
/// history, and the others are empty between passes.
pub(super) struct Slots {
    slots: Vec<Slot>,
    branches: usize,
    clock: u64,
}

impl Slots {
    pub(super) fn new(ctx: &Context, branches: usize) -> Self {
        let used = |slot| ctx.history(slot * branches).is_ok_and(|history| !history.is_empty());
        let slots =
            (0..ctx.limits().n_seq_max / branches).map(|i| Slot { job: None, released: used(i).into() });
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

    /// How many tokens of a slot the context has decoded.
    pub(super) fn n_decoded(&self, ctx: &Context, slot: usize) -> usize {
        ctx.history(self.seq(slot)).map_or(0, <[_]>::len)
    }

    /// Gives `job` an idle slot, of which there must be one. Returns it, and the slot whose cache is
    /// the best start: the same one, or one to copy from.
    pub(super) fn assign(&mut self, ctx: &Context, job: Job) -> (usize, usize) {
        let is_idle = |slot: usize| self.slots[slot].job.is_none();
        let is_sibling =
            |slot: usize| self.slots[slot].job.as_ref().is_some_and(|j| j.request() == job.request());
        let shared = |slot: usize| common_prefix(ctx.history(self.seq(slot)).unwrap_or(&[]), job.prompt());
        // Where sequences can branch, a copy shares cells and costs nothing.
        let copies_are_free = ctx.limits().can_branch;

        let oldest = self.idle().min_by_key(|&slot| self.slots[slot].released).expect("a slot is idle");
        let (n_shared, _, _, source) = (0..self.len())
            .filter(|&slot| copies_are_free || is_idle(slot) || is_sibling(slot))
            .map(|slot| (shared(slot), is_idle(slot), Reverse(self.n_decoded(ctx, slot)), slot))
            .max()
            .expect("a slot is idle");
        // Sharing only a system prompt is no reason to overwrite somebody's conversation.
        let continues = 2 * n_shared >= self.n_decoded(ctx, source);
        let (slot, source) = match n_shared {
            0 => (oldest, oldest),
            _ if is_idle(source) && continues => (source, source),
            _ => (oldest, source),
        };
        self.slots[slot].job = Some(job);
        (slot, source)
    }

    /// Readies the context for a job that was just assigned.
    pub(super) fn begin(&mut self, ctx: &mut Context, slot: usize, source: usize) -> Result<()> {
        let seq = self.seq(slot);
        if source != slot {
            ctx.fork(self.seq(source), seq)?;
        }
        let job = self.job_mut(slot);
        let n_cached = ctx.begin(seq, job.prompt())?;
        ctx.set_chain(seq, Some(job.chain.clone()))?;
        ctx.set_constraint(seq, job.constraint.as_ref().map(|constraint| constraint.fork()))?;
        job.start(n_cached, ctx.limits().n_vocab)
    }

    /// Takes a slot's job away, and leaves its cache for a later prompt.
    pub(super) fn release(&mut self, ctx: &mut Context, slot: usize) -> Job {
        // An idle sequence must not pin a grammar, or a chain that the next layout does not cover.
        let seq = self.seq(slot);
        if ctx.set_constraint(seq, None).is_err() || ctx.set_chain(seq, None).is_err() {
            self.clear(ctx, slot);
        }
        self.clock += 1;
        self.slots[slot].released = self.clock;
        self.slots[slot].job.take().expect("the slot is running")
    }

    /// Empties the idle cache that was used longest ago. False if there is none.
    pub(super) fn evict(&mut self, ctx: &mut Context) -> bool {
        let cached = self.idle().filter(|&slot| self.slots[slot].released > 0);
        let oldest = cached.min_by_key(|&slot| self.slots[slot].released);
        oldest.inspect(|&slot| self.clear(ctx, slot)).is_some()
    }

    pub(super) fn clear(&mut self, ctx: &mut Context, slot: usize) {
        self.slots[slot].released = 0;
        clear(ctx, self.seq(slot)..self.seq(slot + 1));
    }

    fn idle(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(|&slot| self.slots[slot].job.is_none())
    }
}

/// Clears sequences that are known to exist.
pub(super) fn clear(ctx: &mut Context, seqs: impl IntoIterator<Item = usize>) {
    for seq in seqs {
        if let Err(error) = ctx.clear(seq) {
            tracing::error!(seq, %error, "a sequence could not be cleared");
        }
    }
}

pub(super) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
