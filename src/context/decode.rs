//! One step: check the batch, stage its rows, run the graph, read the tokens.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Instant;

use super::Context;
use crate::batch::{Entry, Purpose, Role};
use crate::constraint::{ConstraintError, MaskState, mask};
use crate::engine::{Place, Step};
use crate::prompt::{Span, find_span};
use crate::samplers::{Row, Traits, require_tokens};
use crate::{Batch, Chain, Error, Outputs, Prompt, Readback, Result, RowError};

/// Decodes a batch, and draws a token for each of its outputs inside the same graph.
///
/// `chain` gives the values of sequences that have no [chain of their own](Context::set_chain).
/// A drawn token is not part of its sequence until a later batch adds it.
///
/// # Errors
/// A batch that breaks a limit, a chain that is invalid or outside the layout, a token that a
/// constraint refuses, and [`Error::CacheFull`] all leave the context as it was. So does a failure
/// of the device, unless the model's memory cannot rewind: that is [`Error::Interrupted`].
/// A row with no token to draw, or whose mask goes over its budget, fails alone, in the [`Outputs`].
pub fn decode_sample(ctx: &mut Context, batch: &Batch, chain: &Chain) -> Result<Outputs> {
    let _span =
        tracing::debug_span!("decode_sample", tokens = batch.len(), outputs = batch.n_outputs()).entered();
    ctx.transaction(|ctx| {
        ctx.stage(batch, chain)?;
        ctx.run(batch, |engine, step| engine.decode(step))?;
        let mut outputs = ctx.read()?;
        ctx.finish(batch, chain, &mut outputs);
        Ok(outputs)
    })
}

/// Memory that every step reuses.
#[derive(Default)]
pub(super) struct DecodeScratch {
    /// Where each token of the batch lies in its sequences.
    places: Vec<Place>,
    /// The sequences that the transaction has changed.
    touched: Vec<TouchedSequence>,
    /// For each sequence, how many rows draw for it in this batch. `None` if the transaction has not touched it.
    n_outputs: Vec<Option<usize>>,
    /// For each touched sequence, the id of its group. Sequences of one group are known to have equal histories. The id
    /// is the sequence's own at first, and `n_seq_max + i` once it has taken token `i` of a batch.
    groups: Vec<usize>,
    /// Rows that fail alone: those after a draft token that their constraint refused, and those whose mask went over
    /// its budget.
    failed_rows: Vec<(usize, ConstraintError)>,
    mask: Vec<u32>,
    /// Whether the model's memory may have changed.
    ran: bool,
}

/// A sequence that a transaction has changed, with its lengths from before the change.
#[derive(Clone, Copy)]
struct TouchedSequence {
    seq: usize,
    len: usize,
    prompt_len: usize,
}

impl Context {
    /// Calls `steps`, and undoes its changes to the sequences if it fails, or if the host's code panics in it.
    pub(super) fn transaction<T>(&mut self, steps: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let DecodeScratch { touched, n_outputs, groups, ran, .. } = &mut self.scratch;
        n_outputs.resize(self.limits.n_seq_max, None);
        groups.resize(self.limits.n_seq_max, 0);
        touched.drain(..).for_each(|touched| n_outputs[touched.seq] = None);
        *ran = false;
        self.engine.head().clear();
        match catch_unwind(AssertUnwindSafe(|| steps(self))) {
            Ok(Ok(result)) => Ok(result),
            Ok(Err(error)) => Err(match self.undo() {
                shortened if shortened.is_empty() => error,
                shortened => Error::Interrupted { shortened, source: Box::new(error) },
            }),
            Err(panic) => {
                self.undo();
                resume_unwind(panic)
            }
        }
    }

    /// Takes the touched sequences back to their old lengths. Returns those that lost older tokens too, because the
    /// memory could not rewind exactly.
    fn undo(&mut self) -> Vec<usize> {
        let mut shortened = Vec::new();
        for TouchedSequence { seq, len, prompt_len } in self.scratch.touched.clone() {
            let kept = if self.scratch.ran { self.cut_memory(seq, len) } else { len };
            self.sequences[seq].prompt_len = prompt_len;
            self.forget(seq, kept);
            shortened.extend((kept < len).then_some(seq));
        }
        shortened
    }

    /// Appends the batch to the histories, and stages a row for each output.
    pub(super) fn stage(&mut self, batch: &Batch, chain: &Chain) -> Result<()> {
        let _span = tracing::trace_span!("inputs").entered();
        let (start, constraints) = (Instant::now(), self.stats.constraints);
        self.check_size(batch)?;
        self.scratch.places.clear();
        self.scratch.failed_rows.clear();
        self.scratch.touched.iter().for_each(|touched| self.scratch.n_outputs[touched.seq] = Some(0));
        for (i, entry) in batch.entries().iter().enumerate() {
            let span = self.span_of(batch, i)?;
            self.append(entry, span, self.limits.n_seq_max + i)?;
            if entry.output.is_some() || entry.role == Role::Output {
                self.stage_row(entry, batch.mask_of(entry), chain)?;
            }
            if entry.role == Role::Output {
                // The row is the first sequence's, but every sequence must be able to take the token.
                for &seq in &entry.seqs[1..] {
                    let sequence = &mut self.sequences[seq];
                    if let Some(tracked) = &mut sequence.constraint {
                        tracked
                            .follow(sequence.transcript.text(&self.histories[seq]), sequence.prompt_len)?;
                    }
                }
            }
        }
        self.stats.inputs += start.elapsed().saturating_sub(self.stats.constraints - constraints);
        Ok(())
    }

    /// Runs the staged batch through `run`, and counts the pass and its time.
    pub(super) fn run(
        &mut self,
        batch: &Batch,
        run: impl FnOnce(&mut dyn crate::engine::Engine, &Step<'_>) -> Result<()>,
    ) -> Result<()> {
        let _span = tracing::trace_span!("forward").entered();
        let (start, ran) = (Instant::now(), std::mem::replace(&mut self.scratch.ran, true));
        let result =
            run(&mut *self.engine, &Step { batch, places: &self.scratch.places, histories: &self.histories });
        // An engine that reports a full cache has changed nothing.
        if matches!(result, Err(Error::CacheFull)) {
            self.scratch.ran = ran;
        }
        self.stats.forward_passes += usize::from(result.is_ok());
        self.stats.forward += start.elapsed();
        result
    }

    /// Reads the outputs of all staged rows from the device.
    pub(super) fn read(&mut self) -> Result<Outputs> {
        let (start, head) = (Instant::now(), self.engine.head());
        let outputs = head.read();
        self.stats.bytes_written += std::mem::take(&mut head.bytes_written);
        self.stats.bytes_read += std::mem::take(&mut head.reports.bytes_read);
        self.stats.whole_rows += head.reports.whole_rows.len();
        let rows = 0..outputs.as_ref().map_or(0, |outputs| outputs.len());
        self.stats.head_rows += head.reports.n_head_rows(rows, self.limits.n_vocab);
        self.stats.forward += start.elapsed();
        outputs
    }

    /// Completes the outputs: marks the rows that their constraint failed, gives each sample its sequence, and records
    /// what stateful samplers learned.
    fn finish(&mut self, batch: &Batch, chain: &Chain, outputs: &mut Outputs) {
        for (row, error) in self.scratch.failed_rows.drain(..) {
            outputs.0[row] = Err(RowError::Constraint(error));
        }
        for (entry, place) in batch.entries().iter().zip(&self.scratch.places) {
            let Some(Ok(sample)) = entry.output.map(|row| &mut outputs.0[row]) else { continue };
            sample.seq = entry.seqs[0];
            let Some(state) = sample.state else { continue };
            let chain = self.sequences[sample.seq].chain.as_ref().unwrap_or(chain);
            let sampler = chain.stateful().map_or("", |sampler| sampler.name());
            for &seq in &entry.seqs {
                let sequence = &mut self.sequences[seq];
                sequence.record(sequence.transcript.text_len(place.index + 1), sample.token, sampler, state);
            }
        }
    }

    fn check_size(&self, batch: &Batch) -> Result<()> {
        let (n_batch, n_outputs_max) = (self.limits.n_batch, self.limits.n_sampling_outputs_max);
        if let Some(rule) = batch.misuse() {
            Err(Error::invalid("batch", "a call that built it", rule))
        } else if !(1..=n_batch).contains(&batch.len()) {
            Err(Error::invalid(
                "batch",
                format_args!("{} tokens", batch.len()),
                format_args!("must hold 1 to n_batch ({n_batch})"),
            ))
        } else if batch.n_outputs() > n_outputs_max {
            let rule = format_args!("n_sampling_outputs_max is {n_outputs_max}");
            Err(Error::invalid("batch", format_args!("{} outputs", batch.n_outputs()), rule))
        } else {
            Ok(())
        }
    }

    /// Checks token `i` of the batch, and returns its span if it is a placeholder.
    fn span_of<'b>(&self, batch: &'b Batch, i: usize) -> Result<Option<&'b Span>> {
        let entry = &batch.entries()[i];
        let invalid = |rule: &str| Err(Error::invalid("token", entry.token, rule));
        let Some(span) = find_span(&batch.spans, entry.token) else {
            if Prompt::is_placeholder(entry.token) {
                let n_vocab = self.limits.n_vocab;
                return invalid(&format!(
                    "a token id must be below {n_vocab}, or be of an image that `Batch::images` has added"
                ));
            }
            return require_tokens("token", [entry.token], self.limits.n_vocab).map(|()| None);
        };
        if entry.role != Role::Prompt || entry.output.is_some() {
            return invalid(
                "an image is part of a prompt, and a token of text must follow before anything is sampled",
            );
        }
        self.engine.check_span(span)?;
        let is_alike = |other: &Entry| other.token == entry.token && other.seqs == entry.seqs;
        let starts_run = i == 0 || !is_alike(&batch.entries()[i - 1]);
        let n_in_run = || batch.entries()[i..].iter().take_while(|other| is_alike(other)).count();
        if !span.shape().is_causal && starts_run && !n_in_run().is_multiple_of(span.shape().n_tokens) {
            return invalid(&format!(
                "this model needs an image's {} tokens together in one batch",
                span.shape().n_tokens
            ));
        }
        Ok(Some(span))
    }

    /// Adds a token to its sequences, which then form `group`.
    fn append(&mut self, entry: &Entry, span: Option<&Span>, group: usize) -> Result<()> {
        let invalid =
            |rule| Err(Error::invalid("sequences of a token", format_args!("{:?}", entry.seqs), rule));
        let Some(&first) = entry.seqs.first() else { return invalid("a token needs one") };
        if entry.seqs.len() > 1 && !self.limits.can_branch {
            return Err(Error::Unsupported("this model's memory cannot share a token between sequences"));
        }
        for (i, &seq) in entry.seqs.iter().enumerate() {
            if self.scratch.n_outputs[self.check_seq(seq)?].is_none() {
                let (len, prompt_len) = (self.histories[seq].len(), self.sequences[seq].prompt_len);
                self.scratch.touched.push(TouchedSequence { seq, len, prompt_len });
                (self.scratch.n_outputs[seq], self.scratch.groups[seq]) = (Some(0), seq);
                self.check_adapters_of(seq)?;
            }
            if entry.seqs[..i].contains(&seq) {
                return invalid("none may come twice");
            }
            // Sequences can share a token if they shared their last one in this batch, or if neither has a token in it
            // yet and their pasts are equal. Those that diverged in this batch cannot join again, since llama.cpp needs
            // each token's set of sequences to be nested in that of the token before.
            let past = |seq: usize| (&self.histories[seq], &self.sequences[seq].transcript.gaps);
            let groups = [first, seq].map(|seq| self.scratch.groups[seq]);
            if groups[0] != groups[1] && (groups != [first, seq] || past(seq) != past(first)) {
                return invalid("their histories must be equal, and they must not have parted in this batch");
            }
        }
        let n_ctx = self.limits.n_ctx;
        if self.histories[first].len() == n_ctx {
            return Err(Error::invalid(
                "sequence",
                first,
                format_args!("it would be longer than n_ctx ({n_ctx})"),
            ));
        }
        for &seq in &entry.seqs {
            let (history, sequence) = (&mut self.histories[seq], &mut self.sequences[seq]);
            let place = sequence.transcript.push(history, entry.token, span.map(|span| &span.placeholder))?;
            self.scratch.places.extend((seq == first).then_some(place));
            history.push(entry.token);
            self.scratch.groups[seq] = group;
            self.scratch.n_outputs[seq] = self.scratch.n_outputs[seq]
                .map(|n| n + usize::from(entry.output.is_some() && entry.purpose == Purpose::Draw));
            if entry.role == Role::Prompt {
                sequence.prompt_len = sequence.transcript.text(history).len();
            }
        }
        Ok(())
    }

    /// Checks that a sequence was decoded under the context's adapters. An empty sequence adopts them.
    fn check_adapters_of(&mut self, seq: usize) -> Result<()> {
        let (theirs, ours) = (&mut self.sequences[seq].adapters, &self.adapters.names);
        if self.histories[seq].is_empty() {
            theirs.clone_from(ours);
        } else if theirs != ours {
            let rule = format_args!("it was decoded under {theirs}, and the context now has {ours}");
            return Err(Error::invalid("sequence", seq, rule));
        }
        Ok(())
    }

    /// Advances the constraint over the token that was just appended, and stages the token's output row if it has one.
    fn stage_row(&mut self, entry: &Entry, given_mask: Option<&[u32]>, chain: &Chain) -> Result<()> {
        let Self { histories, sequences, scratch, stats, limits, engine, .. } = self;
        let sequence = &mut sequences[entry.seqs[0]];
        let history = sequence.transcript.text(&histories[entry.seqs[0]]);
        let n_words = limits.n_vocab.div_ceil(32);
        if let Some(mask) = given_mask.filter(|mask| mask.len() < n_words) {
            return Err(Error::invalid(
                "mask",
                format_args!("{} words", mask.len()),
                format_args!("needs {n_words}"),
            ));
        }

        let mut mask = given_mask;
        let masked_row = entry.output.filter(|_| matches!(entry.purpose, Purpose::Draw | Purpose::Weigh));
        let follows = masked_row.is_some() || entry.role == Role::Output;
        if let Some(tracked) = sequence.constraint.as_mut().filter(|_| follows) {
            let (_span, start) = (tracing::trace_span!("constraint").entered(), Instant::now());
            scratch.mask.resize(n_words, 0);
            let constrained = tracked.follow(history, sequence.prompt_len).and_then(|constraint| {
                match masked_row.map(|_| constraint.fill_mask(&mut scratch.mask)).transpose()? {
                    Some(MaskState::Terminated) => Err(ConstraintError::Terminated),
                    state => Ok(state == Some(MaskState::Constrained)),
                }
            });
            stats.constraints += start.elapsed();
            match (constrained, entry.output) {
                (Ok(true), _) => {
                    scratch
                        .mask
                        .iter_mut()
                        .zip(given_mask.unwrap_or_default())
                        .for_each(|(word, given)| *word &= given);
                    mask = Some(&scratch.mask);
                }
                (Ok(false), _) => {}
                (Err(error), Some(row)) if entry.role == Role::Draft => {
                    scratch.failed_rows.push((row, error))
                }
                (Err(error @ ConstraintError::OverBudget(_)), Some(row)) => {
                    scratch.failed_rows.push((row, error))
                }
                (Err(error), _) => return Err(error.into()),
            }
        }
        if entry.output.is_none() {
            return Ok(());
        }

        let chain = sequence.chain.as_ref().unwrap_or(chain);
        let mut row = Row::new(history).with_prompt_len(sequence.prompt_len).with_mask(mask);
        row.reach = limits.n_ctx;
        match entry.purpose {
            Purpose::Draw => {}
            Purpose::Score { token, n_top } => return engine.head().stage_score(token, n_top),
            Purpose::Weigh => {
                return engine
                    .head()
                    .stage(&chain.bare(Traits::MASKS | Traits::CONSTRAINS, Readback::weighing()), row);
            }
            Purpose::Force { token, readback } => {
                let mut only = vec![0; n_words];
                mask::set(&mut only, token, true);
                return engine
                    .head()
                    .stage(&chain.bare(Traits::CONSTRAINS, readback), row.with_mask(Some(&only)));
            }
        }
        if let Some(sampler) = chain.stateful().map(|sampler| sampler.name()) {
            if let Some(&seq) = entry.seqs.iter().find(|&&seq| scratch.n_outputs[seq] > Some(1)) {
                return Err(Error::SeveralOutputs { sampler, seq });
            }
            row = row.with_state(sequence.state(history, sampler));
        }
        engine.head().stage(chain, row)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ContextParams, Device, Logits, Row};

    #[test]
    fn a_panic_in_the_kernel_is_an_error_with_its_cause() {
        let (chain, mut batch) = (Chain::new().greedy(), Batch::new());
        let mut ctx =
            Context::with_forward(Logits::new(&Device::cpu(), 2), &chain, ContextParams::default()).unwrap();
        ctx.load_logits(&[0.0, 1.0]).unwrap();
        batch.push(0, 0);
        let past_the_tables = |ctx: &mut Context| {
            for _ in 0..10_000 {
                ctx.engine.head().stage(&chain, Row::new(&[]))?;
                ctx.engine.head().next_step();
            }
            ctx.stage(&batch, &chain)?;
            ctx.run(&batch, |engine, step| engine.decode(step))?;
            ctx.read()
        };
        let error = ctx.transaction(past_the_tables).unwrap_err().to_string();
        assert!(error.starts_with("the sampling kernel panicked: assertion failed"), "{error}");
        assert_eq!(decode_sample(&mut ctx, &batch, &chain).unwrap().token(0).unwrap(), 1);
    }
}
