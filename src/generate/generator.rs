//! The scheduler: a queue of requests, and the slots that serve them.

use std::num::NonZeroUsize;
use std::path::Path;
use std::{fmt, mem};

use super::job::Job;
use super::pass::TargetPass;
use super::plan::plan;
use super::queue::Queue;
use super::slots::{self, Slots, common_prefix};
use super::speculation::Speculator;
use super::turns::AdapterTurns;
use super::{
    Completion, Drafter, Event, Failure, Generation, Request, RequestId, Scores, Scoring, Speculation,
};
use crate::{Adapters, Batch, Context, Error, Layout, Result, Token};

const DEFAULT_PROMPT_CHUNK: usize = 128;

/// Serves many requests from one context, by continuous batching.
///
/// Requests start in the order of their submission, as slots fall idle, unless they differ in their adapters. Given
/// equal logits, a request's output does not depend on its slot, on its neighbours, or on speculation.
pub struct Generator {
    ctx: Context,
    slots: Slots,
    queue: Queue,
    turns: AdapterTurns,
    /// The adapters for requests that name none.
    adapters: Adapters,
    speculator: Option<Speculator>,
    prompt_chunk: usize,
    next_id: u64,
    batch: Batch,
    /// The events and failures that have not been handed to the caller yet.
    reports: Vec<Result<Event, Failure>>,
}

impl Generator {
    /// A generator with one slot for each of the context's sequences.
    pub fn new(ctx: Context) -> Self {
        Self::build(ctx, 1, None)
    }

    /// A generator that verifies `drafter`'s guesses, several tokens in a pass.
    ///
    /// Make the context with [`Speculation::target_params`].
    ///
    /// # Errors
    /// If the context has too few sequences or outputs for one draft, if its memory cannot rewind
    /// or branch as far as a draft needs, or if the drafter does not suit it.
    pub fn speculative(
        mut ctx: Context,
        drafter: impl Drafter + 'static,
        speculation: Speculation,
    ) -> Result<Self> {
        let speculator = Speculator::new(&ctx, Box::new(drafter), speculation)?;
        let branches = speculation.get_branches();
        let n_seq = ctx.limits().n_seq_max;
        let holds_history = |seq: usize| seq.is_multiple_of(branches) && seq + branches <= n_seq;
        slots::clear(&mut ctx, (0..n_seq).filter(|&seq| !holds_history(seq)));
        Ok(Self::build(ctx, branches, Some(speculator)))
    }

    fn build(ctx: Context, branches: usize, speculator: Option<Speculator>) -> Self {
        Self {
            slots: Slots::new(&ctx, branches),
            adapters: ctx.adapters().clone(),
            turns: AdapterTurns::default(),
            ctx,
            queue: Queue::default(),
            speculator,
            prompt_chunk: DEFAULT_PROMPT_CHUNK,
            next_id: 0,
            batch: Batch::new(),
            reports: Vec::new(),
        }
    }

    /// The most tokens of prompts, of forced text and of resumed samples in one step while other samples are
    /// generating. Fewer keep those samples' streams smoother. When no sample is generating, such tokens fill the whole
    /// batch. Default: 128.
    #[must_use]
    pub fn prompt_chunk(mut self, n_tokens: NonZeroUsize) -> Self {
        self.prompt_chunk = n_tokens.get();
        self
    }

    /// How many steps a request waits for its [adapters](Request::adapters). Default: 256.
    ///
    /// The generator stays with one set of adapters while there is work for it, since a change
    /// [reserves](crate::Stats::reserves) the graph again. For this many steps, later requests with the current
    /// adapters may overtake the first in the queue. Once a request has had a free slot for as many steps, the running
    /// requests pause for it. More patience makes fuller batches and fewer changes.
    #[must_use]
    pub fn adapter_patience(mut self, n_steps: NonZeroUsize) -> Self {
        self.turns.patience = n_steps.get() as u64;
        self
    }

    /// The target's context, for its limits, vocabulary and statistics.
    pub fn context(&self) -> &Context {
        &self.ctx
    }

    /// Cancels every request, and gives the context back with the adapters that it came with.
    pub fn into_context(mut self) -> Context {
        self.end_where(|_| true);
        self.ctx.switch_adapters(self.adapters);
        self.ctx
    }

    /// Changes the layout of the target and of any draft model, for requests that the present layout does not cover.
    ///
    /// # Errors
    /// If it does not cover a request that has not finished, or [`Context::set_layout`] fails.
    pub fn set_layout(&mut self, layout: impl Into<Layout>) -> Result<()> {
        let layout = layout.into();
        self.jobs().try_for_each(|job| job.check_layout(&layout))?;
        let Some(speculator) = &mut self.speculator else { return self.ctx.set_layout(layout) };
        speculator.set_layout(&layout)?;
        self.ctx.set_layout(layout).or_else(|error| speculator.set_layout(self.ctx.layout()).and(Err(error)))
    }

    /// Queues a request. [`step`](Self::step) does the work.
    ///
    /// # Errors
    /// If the prompt is empty or fills the context, a value is out of range, the layout does not
    /// cover the chain or its healing, the context cannot take its adapters, its images or its context shift,
    /// or the chain is stateful (mirostat, adaptive-p) and the generator speculates.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        let request = request.checked(&self.ctx)?;
        if self.speculator.is_some() && request.chain.is_stateful() {
            let rule = "mirostat and adaptive-p draw one token at a time, so they cannot verify a draft";
            return Err(Error::invalid("chain", "stateful", rule));
        }
        let id = RequestId(self.next_id);
        self.next_id += 1;
        let adapters = self.adapters_of(&request).clone();
        self.queue.extend(Job::split(id, request, &self.ctx, adapters));
        Ok(id)
    }

    /// Queues tokens to score. Each choice is a sample. Its events have no text: they hold the next `tokens` that were
    /// scored, and their [scores](super::TokenScore::of) in `samples`.
    ///
    /// # Errors
    /// If there is no token to score or none before it, a token is out of range, a choice and the prompt
    /// together exceed the context, or the layout lacks [`scoring`](Layout::scoring).
    pub fn submit_scoring(&mut self, scoring: Scoring) -> Result<RequestId> {
        self.submit(scoring.into_request())
    }

    /// Ends a request at once. It gives no more events, and its cache stays for later prompts. Returns false if it had
    /// already ended.
    pub fn cancel(&mut self, request: RequestId) -> bool {
        self.reports.retain(|report| request_of(report) != request);
        let was_queued = self.queue.cancel(request);
        let was_running = self.end_where(|job| job.request() == request);
        was_queued || was_running
    }

    /// Whether [`step`](Self::step) has nothing to do or to report.
    pub fn is_idle(&self) -> bool {
        self.reports.is_empty() && self.jobs().next().is_none()
    }

    /// The number of samples that are waiting for a slot.
    pub fn n_queued(&self) -> usize {
        self.queue.len()
    }

    /// Starts the requests that fit, runs one forward pass, and reports what it gave each sample.
    ///
    /// A step that only reads prompts reports nothing. Every sample that is not cancelled ends with
    /// exactly one [`Failure`], or one event whose [`finish`](Event::finish) is set.
    pub fn step(&mut self) -> Vec<Result<Event, Failure>> {
        self.advance();
        mem::take(&mut self.reports)
    }

    /// Submits a request, and iterates over its events.
    ///
    /// # Errors
    /// As for [`submit`](Self::submit).
    pub fn generate(&mut self, request: Request) -> Result<Generation<'_>> {
        let n_samples = request.n;
        let id = self.submit(request)?;
        Ok(Generation::new(self, id, n_samples))
    }

    /// Runs a request to its end, and returns its samples in order.
    ///
    /// # Errors
    /// As for [`submit`](Self::submit), and the first error of any sample.
    pub fn complete(&mut self, request: Request) -> Result<Vec<Completion>> {
        self.generate(request)?.complete()
    }

    /// Submits tokens to score, and iterates over their events.
    ///
    /// # Errors
    /// As for [`submit_scoring`](Self::submit_scoring).
    pub fn stream_scores(&mut self, scoring: Scoring) -> Result<Generation<'_>> {
        self.generate(scoring.into_request())
    }

    /// Scores a text, or each choice in order.
    ///
    /// # Errors
    /// As for [`submit_scoring`](Self::submit_scoring), and the first error of any choice.
    pub fn score(&mut self, scoring: Scoring) -> Result<Vec<Scores>> {
        Ok(self.complete(scoring.into_request())?.into_iter().map(Scores::of).collect())
    }

    /// [Saves](Context::save) the cache of a request that has run, given the tokens of its `output`. Returns how many
    /// tokens the file holds, which are never anything but the start of that prompt and that output.
    ///
    /// Only the request's prompt and adapters count. After healing, give a request for the
    /// [`healed_prompt`](Event::healed_prompt), which is what the cache holds.
    ///
    /// # Errors
    /// If no slot holds only a prefix of that prompt and output under the request's adapters, because a later request
    /// has taken the slot or the context was shifted; and as [`Context::save`].
    pub fn save(&mut self, request: &Request, output: &[Token], path: impl AsRef<Path>) -> Result<usize> {
        let (whole, adapters) = ([request.prompt.tokens(), output].concat(), self.adapters_of(request));
        let offer = |seq| {
            let len = self.ctx.history(seq).ok()?.len();
            let is_prefix = common_prefix(self.ctx.cached_under(seq, adapters), &whole) == len;
            (len > 0 && is_prefix && !self.ctx.has_gaps(seq)).then_some((len, seq))
        };
        let best = (0..self.slots.len()).filter_map(|slot| offer(self.slots.seq(slot))).max();
        let (len, seq) = best.ok_or_else(|| {
            Error::invalid("request", "not cached", "no slot holds just its prompt and output")
        })?;
        self.ctx.save(seq, &[], path).map(|()| len)
    }

    /// Loads a saved sequence into an idle slot, as a cache for later requests that have its adapters.
    ///
    /// # Errors
    /// [`Error::CacheFull`] if running requests leave no slot or no room, and as [`Context::load`].
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (checkpoint, _) = self.ctx.read_saved(path.as_ref())?;
        self.slots.restore(&mut self.ctx, &checkpoint)
    }

    fn adapters_of<'a>(&'a self, request: &'a Request) -> &'a Adapters {
        request.adapters.as_ref().unwrap_or(&self.adapters)
    }

    /// Runs a step and returns the reports of `request`. Those of other requests are kept for later.
    pub(super) fn step_for(&mut self, request: RequestId) -> impl Iterator<Item = Result<Event, Failure>> {
        let n_kept = self.reports.len();
        self.advance();
        self.reports.extract_if(n_kept.., move |report| request_of(report) == request)
    }

    /// Runs one step, and adds its results to `self.reports`.
    fn advance(&mut self) {
        let _span = tracing::debug_span!("step", queued = self.queue.len()).entered();
        let has_room = self.has_room();
        if let Some(adapters) = self.turns.step(self.ctx.adapters(), &mut self.slots, &self.queue, has_room) {
            tracing::debug!(?adapters, "switched");
            self.ctx.switch_adapters(adapters);
        }
        for slot in self.slots.by_seniority(|slot| self.slots.is_stalled(slot) && !self.is_paused(slot)) {
            if self.slots.catch_up(&mut self.ctx, slot) {
                self.begin(slot, slot);
            }
        }
        self.admit();
        let running = self.slots.by_seniority(|slot| !self.is_paused(slot));
        running.iter().for_each(|&slot| self.slots.set_bookmark(&mut self.ctx, slot));
        self.run(running);
    }

    /// Whether a slot's job waits for the turn of its adapters.
    fn is_paused(&self, slot: usize) -> bool {
        self.slots.job(slot).adapters != *self.ctx.adapters()
    }

    /// Whether another job can start.
    fn has_room(&self) -> bool {
        let limits = self.ctx.limits();
        self.slots.running().count() < self.slots.len().min(limits.n_sampling_outputs_max).min(limits.n_batch)
    }

    /// Starts queued jobs while there is room for them.
    fn admit(&mut self) {
        while self.has_room() {
            let next = self.turns.next_job(self.ctx.adapters(), &self.queue);
            let Some(job) = next.and_then(|next| self.queue.take(next)) else { break };
            let (slot, source) = self.slots.assign(&self.ctx, job);
            self.begin(slot, source);
        }
    }

    /// Starts a slot's job from the cache of the slot `source`.
    fn begin(&mut self, slot: usize, source: usize) {
        let begun = self.slots.begin(&mut self.ctx, slot, source).and_then(|()| match &mut self.speculator {
            Some(speculator) => speculator.begin(slot, self.slots.job(slot)),
            None => Ok(()),
        });
        let job = self.slots.job(slot);
        tracing::debug!(request = %job.request(), slot, cached = job.stats.cached_tokens, "started");
        if begun.is_err() || job.is_finished() {
            self.settle(slot, begun);
        }
    }

    /// Runs one pass for `slots`, making room first if the cache is full. After any other error, each job is run on its
    /// own, so that only the jobs which cause the error fail.
    fn run(&mut self, mut slots: Vec<usize>) {
        while !slots.is_empty() {
            let mut shifts = slots.iter().map(|&slot| (slot, self.slots.shift(&mut self.ctx, slot)));
            if let Some((slot, Err(error))) = shifts.find(|(_, shifted)| shifted.is_err()) {
                if matches!(error, Error::CacheFull) {
                    self.make_room(&mut slots, error);
                } else {
                    slots.retain(|&other| other != slot);
                    self.settle(slot, Err(error));
                }
                continue;
            }
            let entries = plan(&self.ctx, &self.slots, &slots, self.prompt_chunk);
            if entries.is_empty() {
                return;
            }
            let speculator = self.speculator.as_mut().filter(|_| !self.queue.is_congested());
            let pass =
                TargetPass { ctx: &mut self.ctx, slots: &mut self.slots, batch: &mut self.batch, speculator };
            match (pass.run(entries), slots.as_slice()) {
                (Ok(outcomes), _) => {
                    self.speculator.iter_mut().for_each(|speculator| speculator.follow(&self.ctx));
                    return outcomes.into_iter().for_each(|(slot, outcome)| self.settle(slot, outcome));
                }
                (Err(error @ Error::CacheFull), _) => self.make_room(&mut slots, error),
                (Err(error), &[slot]) => return self.settle(slot, Err(error)),
                (Err(_), _) => return slots.into_iter().for_each(|slot| self.run(vec![slot])),
            }
        }
    }

    /// Frees some of a full cache, in the cheapest way that is left:
    ///
    /// 1. Evict the cache of an idle slot.
    /// 2. Stop drafting.
    /// 3. Preempt the youngest job that can resume, among `slots` and the paused jobs.
    ///
    /// If no job can resume, or only one is running, the youngest fails with `error`. A job that is preempted or fails
    /// is removed from `slots`.
    fn make_room(&mut self, slots: &mut Vec<usize>, error: Error) {
        if self.slots.evict(&mut self.ctx) {
            return;
        }
        let was_drafting = self.speculator.is_some() && !self.queue.is_congested();
        self.queue.congest();
        if was_drafting {
            return;
        }
        let holders = self.slots.by_seniority(|slot| slots.contains(&slot) || self.is_paused(slot));
        let resumable = holders.iter().rposition(|&slot| self.slots.job(slot).can_resume());
        let slot = holders[resumable.unwrap_or(holders.len() - 1)];
        slots.retain(|&other| other != slot);
        if resumable.is_none() || self.slots.running().count() == 1 {
            return self.settle(slot, Err(error));
        }
        let n_tokens = self.slots.n_decoded(&self.ctx, slot);
        let mut job = self.release(slot);
        self.slots.clear(&mut self.ctx, slot);
        tracing::debug!(request = %job.request(), slot, "preempted");
        job.stats.preemptions += 1;
        self.queue.put_back(job, n_tokens);
    }

    /// Reports what a job has gained, and frees its slot if it has ended.
    fn settle(&mut self, slot: usize, outcome: Result<()>) {
        let job = self.slots.job_mut(slot);
        let finished = job.is_finished();
        self.reports.extend(job.report().map(Ok));
        if finished || outcome.is_err() {
            let job = self.end(slot);
            if let Err(error) = outcome {
                self.slots.clear(&mut self.ctx, slot);
                // A job that has finished is not reported as failed, even if an error followed its last token.
                tracing::debug!(request = %job.request(), slot, %error, "failed");
                self.reports.extend((!finished).then(|| Err(job.failure(error))));
            }
        }
    }

    /// Takes a job out of its slot, and tells the drafter.
    fn release(&mut self, slot: usize) -> Job {
        if let Some(speculator) = &mut self.speculator {
            speculator.end(slot, self.slots.job(slot));
        }
        self.slots.release(&mut self.ctx, slot)
    }

    /// Frees the slot of a job that will not resume.
    fn end(&mut self, slot: usize) -> Job {
        let job = self.release(slot);
        self.queue.job_ended(&job, self.slots.running().count());
        job
    }

    /// Ends the running jobs for which `cancelled` holds. Returns whether there were any.
    fn end_where(&mut self, cancelled: impl Fn(&Job) -> bool) -> bool {
        let slots: Vec<_> =
            self.slots.running().filter(|(_, job)| cancelled(job)).map(|(slot, _)| slot).collect();
        slots.iter().for_each(|&slot| drop(self.end(slot)));
        !slots.is_empty()
    }

    fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.slots.running().map(|(_, job)| job).chain(self.queue.iter())
    }
}

fn request_of(report: &Result<Event, Failure>) -> RequestId {
    report.as_ref().map_or_else(|failure| failure.request, |event| event.request)
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator")
            .field("slots", &self.slots.len())
            .field("running", &self.slots.running().count())
            .field("queued", &self.queue.len())
            .finish_non_exhaustive()
    }
}
