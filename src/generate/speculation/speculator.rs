//! Connects a generator to its drafter: sets each draft's budget, calls the drafter, and measures the results.

use std::time::{Duration, Instant};

use super::acceptance::Acceptance;
use super::draft::DraftBudget;
use super::pacer::{Pacer, UpcomingStep};
use super::{Draft, Drafter, Speculation, Tree};
use crate::batch::Purpose;
use crate::generate::job::Job;
use crate::generate::pass::JobBatch;
use crate::generate::slots::Slots;
use crate::{Batch, Context, Error, Layout, Limits, Result, Token};

pub(in crate::generate) struct Speculator {
    drafter: Box<dyn Drafter>,
    speculation: Speculation,
    acceptance: Acceptance,
    pacer: Pacer,
    /// For each slot, the length of its history when the drafter last saw it. `None` if the drafter has no sample
    /// there.
    n_seen: Vec<Option<usize>>,
    /// The target's count of reserves after its last pass. A pass that reserves is slow, so its time is not recorded.
    n_reserves: usize,
}

impl Speculator {
    pub fn new(target: &Context, mut drafter: Box<dyn Drafter>, speculation: Speculation) -> Result<Self> {
        let limits = target.limits();
        speculation.check("target", limits, 1)?;
        for (name, n) in
            [("n_sampling_outputs_max", limits.n_sampling_outputs_max), ("n_batch", limits.n_batch)]
        {
            if n <= speculation.max_tokens {
                return Err(Error::invalid(
                    name,
                    n,
                    format!("must exceed the draft length, {}", speculation.max_tokens),
                ));
            }
        }
        let n_slots = limits.n_seq_max / speculation.branches;
        drafter.attach(target, &speculation, n_slots)?;
        let (acceptance, pacer) = Default::default();
        Ok(Self {
            drafter,
            speculation,
            acceptance,
            pacer,
            n_seen: vec![None; n_slots],
            n_reserves: target.stats().reserves,
        })
    }

    pub fn set_layout(&mut self, layout: &Layout) -> Result<()> {
        self.drafter.set_layout(layout)
    }

    /// Tells the drafter that `job` starts in `slot`. A job may start there several times before it draws its first
    /// token. Nothing is drafted for a job that scores.
    pub fn begin(&mut self, slot: usize, job: &Job) -> Result<()> {
        if job.is_scoring() {
            return Ok(());
        }
        if self.n_seen[slot].replace(0).is_some() {
            self.drafter.end(slot);
        }
        self.drafter.begin(slot, &job.text(job.prompt()), &job.chain, job.constraint.as_deref())
    }

    pub fn follow(&mut self, target: &Context) {
        self.drafter.follow(target);
    }

    /// Tells the drafter that `job` leaves `slot`, and lets it learn from a finished output.
    pub fn end(&mut self, slot: usize, job: &Job) {
        if self.n_seen[slot].take().is_none() {
            return;
        }
        if job.is_finished() {
            let (prompt, output) = job.tokens().split_at(job.prompt().len());
            self.drafter.learn(&job.text(prompt), output);
        }
        self.drafter.end(slot);
    }

    /// Drafts a tree for each entry that draws a token. The trees share the rows and tokens that the batch has left.
    pub fn draft(&mut self, limits: Limits, slots: &Slots, entries: &mut [JobBatch]) -> Result<()> {
        let Speculation { max_tokens, branches, fixed } = self.speculation;
        let width: usize = entries.iter().map(|entry| entry.tokens.len()).sum();
        let n_rows = entries.iter().filter(|entry| entry.samples(slots.job(entry.slot))).count();
        // The pacer has no measured times for a pass that reads a prompt or forced tokens, so it could not price
        // drafts.
        if n_rows == 0 || max_tokens == 0 || (!fixed && width > n_rows) {
            return Ok(());
        }
        let n_new = |entry: &JobBatch| entry.tokens.end.saturating_sub(self.n_seen[entry.slot].unwrap_or(0));
        // A drafter that took part in the last step is behind by at most one draft and one sample.
        let n_missed = entries.iter().map(n_new).filter(|&n| n > max_tokens + 1).sum();
        let step = UpcomingStep { width, n_missed, confident_chance: self.acceptance.confident_chance() };
        let n_taken: usize = entries.iter().map(|entry| entry.n_rows(slots.job(entry.slot))).sum();
        let spare = (limits.n_sampling_outputs_max - n_taken).min(limits.n_batch - width);
        let max_nodes = max_tokens.min(spare.div_ceil(n_rows));
        let min_chances =
            if fixed { Some(vec![0.0; max_nodes]) } else { self.pacer.begin_step(step, max_nodes) };
        let Some(min_chances) = min_chances.as_deref() else { return Ok(()) };

        let sampling: Vec<_> =
            entries.iter_mut().filter(|entry| entry.samples(slots.job(entry.slot))).collect();
        let texts: Vec<_> =
            sampling.iter().map(|entry| slots.job(entry.slot)).map(|job| job.text(job.tokens())).collect();
        let mut drafts = Vec::with_capacity(n_rows);
        for (i, (entry, history)) in sampling.into_iter().zip(&texts).enumerate() {
            let (slot, job) = (entry.slot, slots.job(entry.slot));
            let nodes = max_tokens.min(spare / n_rows + usize::from(i < spare % n_rows));
            // The token that is sampled after the deepest node is output too, so leave room for it.
            let depth = (job.room() - 1).min(job.reach() - entry.tokens.end);
            let budget = DraftBudget { nodes, depth, branches, n_vocab: limits.n_vocab, min_chances };
            if budget.nodes > 0 && budget.depth > 0 {
                self.n_seen[slot] = Some(job.tokens().len());
                drafts.push(Draft {
                    slot,
                    history,
                    budget,
                    acceptance: &self.acceptance,
                    tree: &mut entry.tree,
                });
            }
        }
        if drafts.is_empty() {
            return Ok(());
        }

        let start = Instant::now();
        tracing::debug_span!("draft", sequences = drafts.len())
            .in_scope(|| self.drafter.draft(&mut drafts))?;
        if !fixed {
            let mut trees: Vec<_> = drafts.into_iter().map(|draft| draft.tree).collect();
            self.pacer.cut(step, &mut trees, start.elapsed().as_secs_f64());
        }
        Ok(())
    }

    /// Gives the pacer the time of a pass, unless that is untypical of its width: the pass reserved the graph again, or
    /// had tokens that draw nothing.
    pub fn record_pass(&mut self, target: &Context, batch: &Batch, time: Duration) {
        let n_reserves = target.stats().reserves;
        let has_reserved = n_reserves != self.n_reserves;
        self.n_reserves = n_reserves;
        let all_draw =
            batch.entries().iter().all(|entry| entry.output.is_some() && entry.purpose == Purpose::Draw);
        if all_draw && !has_reserved {
            self.pacer.record_pass(batch.len(), time.as_secs_f64());
        }
    }

    /// Compares the children of `node` with the `token` that the target sampled there. Guesses that were cut count too,
    /// so acceptance is still measured while nothing is verified.
    pub fn record_sample(&mut self, tree: &Tree, node: Option<usize>, token: Token) {
        for (index, child) in tree.children(node) {
            self.acceptance.record(child.probability, child.token == token);
            if child.token == token && index < tree.n_verified() {
                self.pacer.record_accepted();
            }
        }
    }
}
