//! Queues several decoding steps and waits once for them all. Each drawn token stays on the device as the next step's
//! input.

use super::{Context, decode_sample};
use crate::batch::{Entry, Purpose};
use crate::engine::MAX_QUEUED;
use crate::samplers::{Sampler, Traits};
use crate::{Batch, Chain, Error, Outputs, Result, RowError, Sample, Token};

/// How [`decode_sample_n`] ran its steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queueing {
    /// The steps were queued, and the host read once for every 64 of them, or more often if the cache
    /// was nearly full.
    Queued,
    /// One at a time, because the model cannot queue or cannot rewind, or the form is the shortlist.
    EngineCannot,
    /// One at a time, because a constraint, a sampler or a read-back needs the host between steps.
    NeedsHost,
}

/// The result of [`decode_sample_n`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Run {
    /// For each output of the batch, its samples in order. They stop early after an end token or a
    /// failed row. All but the last are in the sequence's history.
    pub samples: Vec<Vec<Result<Sample, RowError>>>,
    /// How the steps ran.
    pub queueing: Queueing,
}

/// Decodes a batch and draws up to `n` tokens after each of its outputs, with the tokens that `n`
/// calls of [`decode_sample`] would give. A sequence stops at any of `ends`, and what was queued
/// beyond that is discarded and rewound.
///
/// # Errors
/// If `n` is 0, an output is not the last token of exactly one sequence, or `n` tokens would not
/// fit; and as [`decode_sample`]. The sequences are then rewound to where they were.
pub fn decode_sample_n(
    ctx: &mut Context,
    batch: &Batch,
    chain: &Chain,
    n: usize,
    ends: &[Token],
) -> Result<Run> {
    let _span = tracing::debug_span!("decode_sample_n", n).entered();
    let seqs = ctx.check_run(batch, n)?;
    let before: Vec<_> = ctx
        .histories
        .iter()
        .zip(&ctx.sequences)
        .map(|(history, sequence)| (history.len(), sequence.prompt_len))
        .collect();
    let mut run = Run { samples: vec![Vec::new(); seqs.len()], queueing: ctx.queueing(&seqs, chain) };
    let Err(error) = ctx.fill(&mut run, &seqs, batch, chain, n, ends) else { return Ok(run) };
    let mut shortened = Vec::new();
    for (seq, (len, prompt_len)) in before.into_iter().enumerate() {
        let kept = ctx.take_back(seq, len)?;
        let sequence = &mut ctx.sequences[seq];
        sequence.prompt_len = prompt_len.min(sequence.transcript.text_len(kept));
        shortened.extend((kept < len).then_some(seq));
    }
    Err(if shortened.is_empty() { error } else { Error::Interrupted { shortened, source: Box::new(error) } })
}

/// The token to decode next, or `None` if the last sample is an end token or has failed.
fn next_token(samples: &[Result<Sample, RowError>], ends: &[Token]) -> Option<Token> {
    Some(samples.last()?.as_ref().ok()?.token).filter(|token| !ends.contains(token))
}

impl Context {
    /// Checks that `n` tokens can be drawn after each of the batch's outputs, and returns the sequence of each output.
    fn check_run(&self, batch: &Batch, n: usize) -> Result<Vec<usize>> {
        crate::error::within("n", n, self.limits.n_ctx)?;
        let mut seqs = Vec::new();
        for (i, entry) in batch.entries().iter().enumerate().filter(|(_, entry)| entry.output.is_some()) {
            let count =
                |entries: &[Entry], seq| entries.iter().filter(|entry| entry.seqs.contains(&seq)).count();
            if entry.purpose != Purpose::Draw {
                return Err(Error::invalid(
                    "output",
                    seqs.len(),
                    "must draw a token to go on from, not score one",
                ));
            }
            let seq = match entry.seqs[..] {
                [seq] if count(&batch.entries()[i..], seq) == 1 => seq,
                _ => {
                    return Err(Error::invalid(
                        "output",
                        seqs.len(),
                        "must be the last token of exactly one sequence",
                    ));
                }
            };
            if self.history(seq)?.len() + count(batch.entries(), seq) + n - 1 > self.limits.n_ctx {
                return Err(Error::invalid(
                    "n",
                    n,
                    format_args!("sequence {seq} would be longer than n_ctx ({})", self.limits.n_ctx),
                ));
            }
            seqs.push(seq);
        }
        Ok(seqs)
    }

    fn queueing(&self, seqs: &[usize], chain: &Chain) -> Queueing {
        let needs_host = |&seq: &usize| {
            let sequence = &self.sequences[seq];
            let chain = sequence.chain.as_ref().unwrap_or(chain);
            sequence.constraint.is_some()
                || !chain.traits().contains(Traits::TOKEN_BLIND)
                || chain.is_stateful()
                || chain.get_readback().get_distribution()
        };
        if !self.engine.can_queue() || self.limits.max_rewind < usize::MAX {
            Queueing::EngineCannot
        } else if seqs.iter().any(needs_host) {
            Queueing::NeedsHost
        } else {
            Queueing::Queued
        }
    }

    /// Queues `n_steps` steps and reads once. The first decodes `batch`, and each later one feeds the drawn tokens back
    /// to `seqs`. The histories are left with token 0 in place of each token that was fed back.
    fn queue(
        &mut self,
        batch: &Batch,
        seqs: impl Iterator<Item = usize>,
        chain: &Chain,
        n_steps: usize,
    ) -> Result<Outputs> {
        let mut placeholders = Batch::new();
        seqs.fold(&mut placeholders, |batch, seq| batch.push(seq, 0));
        self.transaction(|ctx| {
            for step in 0..n_steps {
                let batch = if step == 0 { batch } else { &placeholders };
                ctx.engine.head().next_step();
                ctx.stage(batch, chain)?;
                ctx.run(batch, |engine, staged| engine.enqueue(staged, step > 0))?;
            }
            ctx.read()
        })
    }

    /// Adds `n` samples to each of the run's rows, or fewer to one that ends.
    fn fill(
        &mut self,
        run: &mut Run,
        seqs: &[usize],
        batch: &Batch,
        chain: &Chain,
        n: usize,
        ends: &[Token],
    ) -> Result<()> {
        let (mut live, mut batch, mut left): (Vec<_>, _, _) = ((0..seqs.len()).collect(), batch.clone(), n);
        let mut depth = if run.queueing == Queueing::Queued && !live.is_empty() { MAX_QUEUED } else { 1 };
        loop {
            let n_steps = left.min(depth);
            let outputs = match n_steps {
                1 => decode_sample(self, &batch, chain),
                _ => self.queue(&batch, live.iter().map(|&row| seqs[row]), chain, n_steps),
            };
            let outputs = match outputs {
                // Queue fewer steps. The sequences may reach an end token before they need that much room.
                Err(Error::CacheFull) if n_steps > 1 => {
                    depth = n_steps / 2;
                    continue;
                }
                outputs => outputs?,
            };

            // Write the drawn tokens over their stand-ins in the histories, and drop what was queued after an end.
            for (column, &row) in live.iter().enumerate() {
                let (seq, samples) = (seqs[row], &mut run.samples[row]);
                let mut len = self.histories[seq].len() - (n_steps - 1);
                for (step, sample) in outputs.iter().skip(column).step_by(live.len()).enumerate() {
                    if step > 0 {
                        let Some(token) = next_token(samples, ends) else { break };
                        self.histories[seq][len] = token;
                        len += 1;
                    }
                    samples.push(sample.clone());
                    samples.last_mut().into_iter().flatten().for_each(|sample| sample.seq = seq);
                }
                self.truncate(seq, len)?;
            }

            left -= n_steps;
            batch.clear();
            live.retain(|&row| {
                next_token(&run.samples[row], ends).map(|token| batch.push(seqs[row], token)).is_some()
            });
            if left == 0 || live.is_empty() {
                return Ok(());
            }
        }
    }
}
