//! A generator's drafter, and what has been measured about it.

use std::time::{Duration, Instant};

use super::acceptance::Acceptance;
use super::draft::Budget;
use super::pacer::{Pacer, Step};
use super::{Draft, Drafter, Speculation, Tree};
use crate::batch::Purpose;
use crate::generate::job::Job;
use crate::generate::pass::Entry;
use crate::generate::slots::Slots;
use crate::{Batch, Context, Error, Layout, Limits, Result, Token};

pub(in crate::generate) struct Speculator {
    drafter: Box<dyn Drafter>,
    speculation: Speculation,
    acceptance: Acceptance,
    pacer: Pacer,
    /// For each slot that the drafter has begun, how long its history was when the drafter last saw it.
    n_seen: Vec<Option<usize>>,
    /// How often the target had reserved again by its last pass.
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

    /// A job may begin again in its slot, until it has drawn a token there. One that scores is never drafted for.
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

    /// Gives a tree to each entry that samples. They share the rows and tokens that the batch has left.
    pub fn draft(&mut self, limits: Limits, slots: &Slots, entries: &mut [Entry]) -> Result<()> {
        let Speculation { max_tokens, branches, fixed } = self.speculation;
        let width: usize = entries.iter().map(|entry| entry.tokens.len()).sum();
        let n_rows = entries.iter().filter(|entry| entry.samples(slots.job(entry.slot))).count();
        // A pass that reads a prompt or a jump has no measured price to compare a wider one with.
        if n_rows == 0 || max_tokens == 0 || (!fixed && width > n_rows) {
            return Ok(());
        }
        let n_new = |entry: &Entry| entry.tokens.end.saturating_sub(self.n_seen[entry.slot].unwrap_or(0));
        let missed = entries.iter().map(n_new).filter(|&n| n > max_tokens + 1).sum();
        let step = Step { width, missed, trust: self.acceptance.chance(0.9) };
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
            // The last row's sample is output too, so it needs a place.
            let depth = (job.room() - 1).min(job.reach() - entry.tokens.end);
            let budget = Budget { nodes, depth, branches, n_vocab: limits.n_vocab, min_chances };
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

    /// Learns the cost of a width. A batch with tokens that draw nothing costs otherwise, and so does one that reserves.
    pub fn record_pass(&mut self, target: &Context, batch: &Batch, time: Duration) {
        let has_reserved =
            std::mem::replace(&mut self.n_reserves, target.stats().reserves) != self.n_reserves;
        if !has_reserved
            && batch.entries().iter().all(|entry| entry.output.is_some() && entry.purpose == Purpose::Draw)
        {
            self.pacer.record_pass(batch.len(), time.as_secs_f64());
        }
    }

    /// Scores the guesses after `node` against what the target sampled there. Guesses that were cut
    /// are scored too, so acceptance stays measured while nothing is verified.
    pub fn record_sample(&mut self, tree: &Tree, node: Option<usize>, token: Token) {
        for (index, child) in tree.children(node) {
            self.acceptance.record(child.probability, child.token == token);
            if child.token == token && index < tree.n_verified() {
                self.pacer.record_accepted();
            }
        }
    }
}
