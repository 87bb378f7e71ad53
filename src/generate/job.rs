//! One sample of a request, from submission to its end.

use std::borrow::Cow;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::healing::Healer;
use super::jump::Jumper;
use super::output::{Ending, OutputRules, SampleOutput};
use super::scoring::ScoredChoices;
use super::{Event, Failure, Finish, FinishReason, Request, RequestId, RequestStats};
use crate::batch::Purpose;
use crate::constraint::Constraint;
use crate::prompt::{Span, end_of_batch, text_of};
use crate::{Adapters, Chain, Context, Error, Layout, Result, RowError, Sample, Token, Vocabulary};

/// Orders jobs oldest first: by request, and then by sample.
pub(super) type Seniority = (RequestId, usize);

/// What the samples of a request have in common.
struct SharedRequest {
    max_tokens: usize,
    n_ctx: usize,
    n_vocab: usize,
    /// The image spans that the prompt's placeholders stand for.
    spans: Vec<Arc<Span>>,
    /// How many tokens at the start a context shift keeps. `None` if the context is never shifted.
    n_keep: Option<usize>,
    /// The vocabulary that tokenizes forced text. `None` if jump-forward is off, or the model has no vocabulary.
    jump_vocabulary: Option<Vocabulary>,
    scored: Option<ScoredChoices>,
    submitted: Instant,
}

/// One sample of a request: its tokens so far, and all that is needed to go on, in any slot.
pub(super) struct Job {
    shared: Arc<SharedRequest>,
    /// The request's chain, on this sample's stream. It has no samplers in a job that scores.
    pub(super) chain: Chain,
    /// The constraint before any output. The context gets a fork of it whenever the job takes a slot.
    pub(super) constraint: Option<Box<dyn Constraint>>,
    pub(super) adapters: Adapters,
    /// The step at which the job was last paused for the turn of other adapters.
    pub(super) paused_at: u64,
    prompt: Arc<[Token]>,
    /// Prompt and output, once the job has started. The context has decoded a proper prefix of them.
    tokens: Vec<Token>,
    /// How many of the last tokens were not drawn, and wait for their log-probabilities before they are reported.
    n_waiting: usize,
    healer: Option<Healer>,
    jumper: Option<Jumper>,
    output: SampleOutput,
    ending: Option<Ending>,
    /// The next event, which collects what has not been reported yet.
    pub(super) event: Event,
    pub(super) stats: RequestStats,
}

impl Job {
    /// One job for each sample of a checked request.
    pub(super) fn split(
        id: RequestId,
        mut request: Request,
        ctx: &Context,
        adapters: Adapters,
    ) -> impl Iterator<Item = Self> + use<> {
        let (limits, prompt) = (ctx.limits(), Arc::<[Token]>::from(mem::take(&mut request.prompt.tokens)));
        let heals = request.heal && request.max_tokens > 0;
        let healer = heals.then(|| Healer::new(ctx, &prompt, request.constraint.as_deref())).flatten();
        let rules = Arc::new(OutputRules::new(&request, ctx.vocabulary()));
        let shared = Arc::new(SharedRequest {
            max_tokens: request.max_tokens,
            n_ctx: limits.n_ctx,
            n_vocab: limits.n_vocab,
            spans: mem::take(&mut request.prompt.spans),
            n_keep: request.n_keep,
            jump_vocabulary: ctx.vocabulary().filter(|_| request.jump_forward).cloned(),
            scored: request.scored.take(),
            submitted: Instant::now(),
        });
        (0..request.n).map(move |index| {
            let chain = request.chain.clone().stream(request.chain.get_stream() + index as u32);
            let mut job = Self {
                shared: shared.clone(),
                output: SampleOutput::new(rules.clone(), &request, &chain),
                chain,
                constraint: request.constraint.clone(),
                adapters: adapters.clone(),
                paused_at: 0,
                prompt: prompt.clone(),
                tokens: Vec::new(),
                n_waiting: 0,
                healer: healer.clone(),
                jumper: None,
                ending: None,
                event: Event::new(id, index),
                stats: RequestStats { prompt_tokens: prompt.len(), ..RequestStats::default() },
            };
            job.respell();
            job
        })
    }

    pub(super) fn request(&self) -> RequestId {
        self.event.request
    }

    pub(super) fn seniority(&self) -> Seniority {
        (self.event.request, self.event.index)
    }

    pub(super) fn prompt(&self) -> &[Token] {
        &self.prompt
    }

    /// The prefix of the prompt that may come from a cache, because none of its tokens needs an output row.
    pub(super) fn reusable(&self) -> &[Token] {
        &self.prompt[..self.weighing().map_or(self.prompt.len() - 1, Healer::first_row)]
    }

    pub(super) fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub(super) fn spans(&self) -> &[Arc<Span>] {
        &self.shared.spans
    }

    /// `tokens` as samplers and drafters see them, without the placeholders of images.
    pub(super) fn text<'a>(&self, tokens: &'a [Token]) -> Cow<'a, [Token]> {
        if self.spans().is_empty() { tokens.into() } else { text_of(tokens).into() }
    }

    /// Where the job's part of a batch must end so as not to divide an image. See [`end_of_batch`].
    pub(super) fn end_of_batch(&self, wanted: Range<usize>, limit: usize) -> usize {
        end_of_batch(&self.tokens, self.spans(), wanted, limit)
    }

    pub(super) fn n_keep(&self) -> Option<usize> {
        self.shared.n_keep
    }

    /// How many of the job's tokens can be decoded before the context is full, counting those already discarded.
    pub(super) fn reach(&self) -> usize {
        self.shared.n_ctx + self.stats.discarded
    }

    /// The most tokens that the job will have in the cache at once.
    pub(super) fn max_cached(&self) -> usize {
        self.max_len().min(self.shared.n_ctx)
    }

    /// The most tokens of prompt and output together.
    fn max_len(&self) -> usize {
        let n_output = self.choice().map_or(self.shared.max_tokens, <[_]>::len);
        let len = self.prompt.len().saturating_add(n_output);
        if self.n_keep().is_some() { len } else { len.min(self.shared.n_ctx) }
    }

    /// How many more tokens the job may generate.
    pub(super) fn room(&self) -> usize {
        self.max_len() - self.tokens.len()
    }

    pub(super) fn n_waiting(&self) -> usize {
        self.n_waiting
    }

    pub(super) fn is_finished(&self) -> bool {
        self.ending.is_some()
    }

    /// How many choices the job's request scores, or 0 if it generates.
    pub(super) fn n_choices(&self) -> usize {
        self.shared.scored.as_ref().map_or(0, |scored| scored.choices.len())
    }

    pub(super) fn is_scoring(&self) -> bool {
        self.shared.scored.is_some()
    }

    /// Whether healing is still weighing the ways to spell the end of the prompt.
    pub(super) fn is_weighing(&self) -> bool {
        self.weighing().is_some()
    }

    /// Whether the job has started on its present prompt. Healing changes the prompt for each spelling.
    pub(super) fn has_started(&self) -> bool {
        !self.tokens.is_empty()
    }

    /// Whether the job can be preempted, because decoding its tokens again would restore its whole state. That is not
    /// so once a stateful sampler has drawn, as it learned from probabilities that are gone. Nor is it after a context
    /// shift, as the cache has then seen tokens that no longer fit.
    pub(super) fn can_resume(&self) -> bool {
        self.stats.discarded == 0
            && (!self.chain.is_stateful() || self.stats.output_tokens == self.stats.forced)
    }

    pub(super) fn check_layout(&self, layout: &Layout) -> Result<()> {
        match &self.shared.scored {
            Some(scored) => layout.covers_scoring(scored.n_top),
            None if self.is_weighing() => layout.covers_healing().and(layout.covers(&self.chain)),
            None => layout.covers(&self.chain),
        }
    }

    /// The range of the job's tokens that still need an output row. Nothing after it needs to be decoded.
    pub(super) fn rows(&self) -> Range<usize> {
        let len = self.tokens.len();
        let first = self.weighing().map_or(len - 1 - self.n_waiting, Healer::next_row);
        first..len - usize::from(self.room() == 0)
    }

    /// What the row of token `i` is for.
    pub(super) fn purpose(&self, i: usize) -> Purpose {
        match (self.weighing(), self.tokens.get(i + 1), &self.shared.scored) {
            (Some(healer), ..) => healer.purpose(i),
            (None, Some(&token), Some(scored)) => Purpose::Score { token, n_top: scored.n_top },
            (None, Some(&token), None) => Purpose::Force { token, readback: self.chain.get_readback() },
            (None, None, _) => Purpose::Draw,
        }
    }

    /// Adds the tokens that are known from the outset: a choice to score, or text that the constraint forces. A job
    /// that resumes has them already.
    pub(super) fn start(&mut self) -> Result<()> {
        self.healer.iter_mut().for_each(Healer::restart);
        if self.has_started() {
            return Ok(());
        }
        self.tokens = [self.prompt(), self.choice().unwrap_or_default()].concat();
        self.n_waiting = self.tokens.len() - self.prompt.len();
        if self.room() == 0 && self.n_waiting == 0 {
            self.ending = Some(Ending { reason: FinishReason::Length, stop: None });
        } else if !self.is_weighing()
            && let Some(constraint) = &self.constraint
            && let Some(vocabulary) = &self.shared.jump_vocabulary
        {
            let n_vocab = self.shared.n_vocab;
            self.jumper = Some(Jumper::new(constraint.as_ref(), self.prompt(), vocabulary.clone(), n_vocab)?);
        }
        self.jump()
    }

    /// Takes the result of the first of the job's [`rows`](Self::rows). If that drew a token, the tokens that the
    /// constraint forces after it are added too.
    pub(super) fn take(&mut self, row: Result<Sample, RowError>) -> Result<()> {
        if let Some(healer) = self.healer.as_mut().filter(|healer| healer.is_weighing()) {
            if healer.take(row, &self.chain, self.shared.n_vocab)? {
                self.respell();
            }
        } else if self.n_waiting > 0 {
            // The row of a forced token fails if the model rules that token out. The token is output all the same.
            let sample = if self.is_scoring() { Some(row?) } else { row.ok() };
            self.report_waiting(sample);
        } else {
            let sample = row?;
            let token = sample.token;
            self.tokens.push(token);
            self.report_token(token, Some(sample));
            if let (Some(jumper), None) = (&mut self.jumper, &self.ending) {
                jumper.advance(token)?;
            }
            self.jump()?;
        }
        Ok(())
    }

    /// The tokens that the job scores, if it scores.
    fn choice(&self) -> Option<&[Token]> {
        self.shared.scored.as_ref().map(|scored| &scored.choices[self.event.index][..])
    }

    /// The healer, while it has not chosen a spelling.
    fn weighing(&self) -> Option<&Healer> {
        self.healer.as_ref().filter(|healer| healer.is_weighing())
    }

    /// Replaces the prompt with the healer's present spelling of it. The job must then start again.
    fn respell(&mut self) {
        let Some(healer) = &self.healer else { return };
        self.prompt = healer.prompt().clone();
        self.constraint = healer.constraint();
        self.tokens.clear();
    }

    /// Adds the tokens that the constraint forces. They are reported at once, unless they need log-probabilities.
    fn jump(&mut self) -> Result<()> {
        let room = self.room();
        let (Some(jumper), None) = (&mut self.jumper, &self.ending) else { return Ok(()) };
        let forced = jumper.jump(room)?;
        self.n_waiting = forced.len();
        self.tokens.extend(forced);
        while self.n_waiting > 0 && !self.chain.get_readback().has_tops() {
            self.report_waiting(None);
        }
        Ok(())
    }

    /// Reports the first token that is waiting.
    fn report_waiting(&mut self, sample: Option<Sample>) {
        let token = self.tokens[self.tokens.len() - self.n_waiting];
        self.n_waiting -= 1;
        self.stats.forced += usize::from(!self.is_scoring());
        self.report_token(token, sample);
    }

    fn report_token(&mut self, token: Token, sample: Option<Sample>) {
        // After healing, the first token starts with this many bytes of the request's prompt.
        let mut n_known = 0;
        if self.stats.output_tokens == 0 {
            self.stats.first_token = self.shared.submitted.elapsed();
            n_known = self.healer.as_ref().map_or(0, Healer::n_known);
            self.event.healed_prompt = self.healer.as_ref().map(|_| self.prompt.to_vec());
        }
        self.stats.output_tokens += 1;
        self.event.tokens.push(token);
        self.event.samples.push(sample);

        let stop = (!self.is_scoring()).then(|| self.output.push(token, n_known, &mut self.event)).flatten();
        if stop.is_some() {
            self.tokens.truncate(self.tokens.len() - mem::take(&mut self.n_waiting));
            self.ending = Some(Ending { reason: FinishReason::Stop, stop });
        } else if self.room() == 0 && self.n_waiting == 0 {
            let reason = if self.is_scoring() { FinishReason::Scored } else { FinishReason::Length };
            self.ending = Some(Ending { reason, stop: None });
        }
    }

    /// The event for what has happened since the last report, if anything has.
    pub(super) fn report(&mut self) -> Option<Event> {
        if let Some(ending) = self.ending.clone() {
            let Ending { reason, stop } = self.output.finish(ending, &mut self.event);
            let stats = RequestStats { elapsed: self.shared.submitted.elapsed(), ..self.stats.clone() };
            let (seed, stream) = (self.chain.get_seed(), self.chain.get_stream());
            self.event.finish = Some(Finish { reason, stop, seed, stream, stats });
        } else if self.event.tokens.is_empty() {
            return None;
        }
        let next = Event::new(self.event.request, self.event.index);
        Some(mem::replace(&mut self.event, next))
    }

    pub(super) fn failure(&self, error: Error) -> Failure {
        Failure { request: self.event.request, index: self.event.index, error }
    }
}
