//! One forward pass: from jobs and their drafts to a batch, and from its rows back to tokens.

use std::ops::Range;
use std::time::Instant;

use smallvec::SmallVec;

use super::DepthStats;
use super::job::Job;
use super::slots::{self, Slots};
use super::speculation::{Speculator, Tree};
use crate::{Batch, Context, Outputs, Result, Role, RowError, Sample, decode_sample};

/// One job's part of a batch.
pub(super) struct JobBatch {
    pub(super) slot: usize,
    /// The range of the job's tokens that this batch decodes.
    pub(super) tokens: Range<usize>,
    /// The draft that follows those tokens. It is empty without speculation.
    pub(super) tree: Tree,
    /// The index of the job's first output row in the batch.
    first_row: usize,
}

impl JobBatch {
    pub(super) fn new(slot: usize, tokens: Range<usize>) -> Self {
        Self { slot, tokens, tree: Tree::default(), first_row: 0 }
    }

    /// The number of output rows for the job's tokens, not counting those for its draft.
    pub(super) fn n_rows(&self, job: &Job) -> usize {
        self.tokens.end.saturating_sub(job.rows().start)
    }

    /// Whether the last of those rows draws a new token.
    pub(super) fn samples(&self, job: &Job) -> bool {
        self.tokens.end == job.tokens().len() && !job.is_weighing()
    }
}

/// The parts of a generator that one pass of the target model works on.
pub(super) struct TargetPass<'a> {
    pub(super) ctx: &'a mut Context,
    pub(super) slots: &'a mut Slots,
    pub(super) batch: &'a mut Batch,
    pub(super) speculator: Option<&'a mut Speculator>,
}

impl TargetPass<'_> {
    /// Drafts, decodes, and gives each job its rows. Returns each slot with its own outcome. If the whole pass fails,
    /// no job has changed.
    pub(super) fn run(mut self, mut entries: Vec<JobBatch>) -> Result<Vec<(usize, Result<()>)>> {
        if let Some(speculator) = &mut self.speculator {
            speculator.draft(self.ctx.limits(), self.slots, &mut entries)?;
        }
        let bytes_read = self.ctx.stats().bytes_read;
        let outcomes = self.decode(&mut entries).map(|outputs| {
            let (stats, n_vocab) = (self.ctx.stats(), self.ctx.limits().n_vocab);
            let outcome = |entry: &mut JobBatch| {
                let job = self.slots.job_mut(entry.slot);
                job.stats.forward_passes += 1;
                job.stats.sampling_nodes = stats.sampling_nodes;
                job.stats.bytes_read += stats.bytes_read - bytes_read;
                let n_rows = entry.n_rows(job) + entry.tree.n_verified();
                let (rows, reports) =
                    (entry.first_row..entry.first_row + n_rows, &self.ctx.engine.head().reports);
                job.stats.whole_rows += reports.whole_rows.iter().filter(|row| rows.contains(row)).count();
                job.stats.head_rows += reports.n_head_rows(rows, n_vocab);
                (entry.slot, self.take(entry, &outputs))
            };
            entries.iter_mut().map(outcome).collect()
        });
        for entry in &entries {
            let seq = self.slots.seq(entry.slot);
            slots::clear(self.ctx, seq + 1..seq + entry.tree.n_branches());
        }
        outcomes
    }

    fn decode(&mut self, entries: &mut [JobBatch]) -> Result<Outputs> {
        let start = Instant::now();
        self.batch.clear();
        entries.iter_mut().try_for_each(|entry| self.add(entry))?;
        let _span = tracing::debug_span!("target", tokens = self.batch.len(), rows = self.batch.n_outputs())
            .entered();
        // Every sequence that draws has a chain of its own, so any will do as the default.
        let outputs = decode_sample(self.ctx, self.batch, &self.slots.job(entries[0].slot).chain)?;
        if let Some(speculator) = &mut self.speculator {
            speculator.record_pass(self.ctx, self.batch, start.elapsed());
        }
        Ok(outputs)
    }

    /// Adds a job's tokens and its draft to the batch. A token belongs to the sequence of every branch that runs
    /// through it.
    fn add(&mut self, entry: &mut JobBatch) -> Result<()> {
        let (job, seq) = (self.slots.job(entry.slot), self.slots.seq(entry.slot));
        let all: SmallVec<[_; 8]> = (seq..seq + entry.tree.n_branches()).collect();
        for &branch in &all[1..] {
            self.ctx.fork(seq, branch)?;
        }
        entry.first_row = self.batch.n_outputs();
        let rows = job.rows();
        if entry.tokens.start < job.prompt().len() {
            self.batch.spans.extend_from_slice(job.spans());
        }
        for i in entry.tokens.clone() {
            let role = if i < job.prompt().len() { Role::Prompt } else { Role::Output };
            let has_row = rows.contains(&i);
            self.batch.add(job.tokens()[i], &all, role, has_row);
            if has_row {
                self.batch.purpose(job.purpose(i));
            }
        }
        for (token, branches) in entry.tree.tokens_with_branches() {
            let seqs: SmallVec<[_; 8]> = branches.map(|branch| seq + branch).collect();
            self.batch.draft(&seqs, token);
        }
        Ok(())
    }

    /// Gives a job its output rows: first those of tokens that it already knew, and then those that draw.
    fn take(&mut self, entry: &mut JobBatch, outputs: &Outputs) -> Result<()> {
        let job = self.slots.job_mut(entry.slot);
        let samples = entry.samples(job);
        let draw = entry.first_row + entry.n_rows(job) - usize::from(samples);
        for row in &outputs[entry.first_row..draw] {
            if !job.is_finished() {
                job.take(row.clone())?;
            }
        }
        if samples { self.verify(entry, &outputs[draw..]) } else { Ok(()) }
    }

    /// Gives a job its samples for as long as the draft predicted them, and drops the rest of the draft from the cache.
    /// `outputs` starts with the row before the draft, which is followed by a row for each node.
    fn verify(&mut self, entry: &mut JobBatch, outputs: &[Result<Sample, RowError>]) -> Result<()> {
        let seq = self.slots.seq(entry.slot);
        let (job, tree) = (self.slots.job_mut(entry.slot), &mut entry.tree);
        let mut node = None;
        'path: while !job.is_finished() {
            let sample = outputs[node.map_or(0, |node| node + 1)].clone()?;
            if let Some(speculator) = &mut self.speculator {
                speculator.record_sample(tree, node, sample.token);
            }
            let n_known = job.tokens().len();
            job.take(Ok(sample))?;
            // Forced tokens that need rows get them in the next pass.
            if job.n_waiting() > 0 {
                break;
            }
            // Follow the tree through the sample and through any tokens forced after it, so that the output is the same
            // as without a draft.
            for &token in &job.tokens()[n_known..] {
                let Some(child) = tree.accept(node, token) else { break 'path };
                node = Some(child);
            }
        }
        if tree.n_verified() == 0 {
            return Ok(());
        }

        let n_accepted = tree.depth(node);
        job.stats.drafted += tree.n_verified();
        job.stats.accepted += n_accepted;
        job.stats.depths.resize(job.stats.depths.len().max(tree.height()), DepthStats::default());
        for (depth, stats) in job.stats.depths[..tree.height()].iter_mut().enumerate() {
            stats.drafts += 1;
            stats.accepted += usize::from(depth < n_accepted);
        }
        job.event.draft = tree.verified().collect();

        if tree.branch(node) > 0 {
            self.ctx.fork(seq + tree.branch(node), seq)?;
        }
        // As in plain decoding, the cache ends before the newest token.
        let n_decoded = (entry.tokens.end + n_accepted).min(job.tokens().len() - 1);
        self.ctx.truncate(seq, n_decoded - job.stats.discarded)?;
        Ok(())
    }
}
