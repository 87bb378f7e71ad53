//! One sample of a request, from submission to its end.

use std::borrow::Cow;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::healing::Healer;
use super::jump::Jumper;
use super::output::{Output, Rules};
use super::scoring::Given;
use super::{Event, Failure, Finish, FinishReason, Request, RequestId, RequestStats, Stop};
use crate::batch::Purpose;
use crate::constraint::Constraint;
use crate::prompt::{Span, end_of_batch, text_of};
use crate::{Adapters, Chain, Context, Error, Layout, Result, RowError, Sample, Token, Vocabulary};

/// Orders jobs oldest first: by request, and then by sample.
pub(super) type Seniority = (RequestId, usize);

/// What the samples of a request have in common.
struct Shared {
    max_tokens: usize,
    n_ctx: usize,
    n_vocab: usize,
    /// What the prompt's placeholders stand for.
    spans: Vec<Arc<Span>>,
    /// With a context shift, the tokens that it keeps.
    n_keep: Option<usize>,
    /// What jumps are tokenized with, unless there are none.
    jump_vocabulary: Option<Vocabulary>,
    given: Option<Given>,
    submitted: Instant,
}

pub(super) struct Job {
    shared: Arc<Shared>,
    /// It has no samplers in a job that scores.
    pub(super) chain: Chain,
    /// The context gets a fork of it whenever the job takes a slot.
    pub(super) constraint: Option<Box<dyn Constraint>>,
    pub(super) adapters: Adapters,
    /// When other adapters last took the context from it.
    pub(super) paused_at: u64,
    prompt: Arc<[Token]>,
    /// Prompt and output, once the job has started. The context has decoded a proper prefix of them.
    tokens: Vec<Token>,
    /// How many of the last tokens were not drawn, and wait for their log-probabilities before they are reported.
    n_waiting: usize,
    healer: Option<Healer>,
    jumper: Option<Jumper>,
    output: Output,
    ending: Option<(FinishReason, Option<Stop>)>,
    /// What has not been reported yet.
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
        let rules = Arc::new(Rules::new(&request, ctx.vocabulary()));
        let shared = Arc::new(Shared {
            max_tokens: request.max_tokens,
            n_ctx: limits.n_ctx,
            n_vocab: limits.n_vocab,
            spans: mem::take(&mut request.prompt.spans),
            n_keep: request.n_keep,
            jump_vocabulary: ctx.vocabulary().filter(|_| request.jump_forward).cloned(),
            given: request.given.take(),
            submitted: Instant::now(),
        });
        (0..request.n).map(move |index| {
            let chain = request.chain.clone().stream(request.chain.get_stream() + index as u32);
            let mut job = Self {
                shared: shared.clone(),
                output: Output::new(rules.clone(), &request, &chain),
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

    /// The start of the prompt whose tokens have no rows, and so may come from a cache.
    pub(super) fn reusable(&self) -> &[Token] {
        &self.prompt[..self.weighing().map_or(self.prompt.len() - 1, Healer::first_row)]
    }

    pub(super) fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub(super) fn spans(&self) -> &[Arc<Span>] {
        &self.shared.spans
    }

    /// Some of its tokens, as samplers and drafters see them.
    pub(super) fn text<'a>(&self, tokens: &'a [Token]) -> Cow<'a, [Token]> {
        if self.spans().is_empty() { tokens.into() } else { text_of(tokens).into() }
    }

    /// Where its part of a batch must end, if it has a share of `wanted`, and there is room up to `limit`.
    pub(super) fn end_of_batch(&self, wanted: Range<usize>, limit: usize) -> usize {
        end_of_batch(&self.tokens, self.spans(), wanted, limit)
    }

    pub(super) fn n_keep(&self) -> Option<usize> {
        self.shared.n_keep
    }

    /// How many of its tokens can be decoded before the context is full.
    pub(super) fn reach(&self) -> usize {
        self.shared.n_ctx + self.stats.discarded
    }

    /// The most tokens that it has in the cache at once.
    pub(super) fn max_cached(&self) -> usize {
        self.max_len().min(self.shared.n_ctx)
    }

    /// The most tokens of prompt and output together.
    fn max_len(&self) -> usize {
        let n_output = self.choice().map_or(self.shared.max_tokens, <[_]>::len);
        self.prompt
            .len()
            .saturating_add(n_output)
            .min(self.n_keep().map_or(self.shared.n_ctx, |_| usize::MAX))
    }

    /// How many more tokens it may generate.
    pub(super) fn room(&self) -> usize {
        self.max_len() - self.tokens.len()
    }

    pub(super) fn n_waiting(&self) -> usize {
        self.n_waiting
    }

    pub(super) fn is_finished(&self) -> bool {
        self.ending.is_some()
    }

    /// How many choices its request scores.
    pub(super) fn n_choices(&self) -> usize {
        self.shared.given.as_ref().map_or(0, |given| given.choices.len())
    }

    pub(super) fn is_scoring(&self) -> bool {
        self.shared.given.is_some()
    }

    /// Whether it has yet to choose how the end of its prompt is spelt.
    pub(super) fn is_weighing(&self) -> bool {
        self.weighing().is_some()
    }

    /// Whether it has started on its present prompt, which healing changes.
    pub(super) fn has_started(&self) -> bool {
        !self.tokens.is_empty()
    }

    /// Whether decoding its tokens again would bring back its whole state. A stateful sampler has
    /// also seen probabilities, which are gone, and a cache that was shifted has seen tokens that no longer fit.
    pub(super) fn can_resume(&self) -> bool {
        self.stats.discarded == 0
            && (!self.chain.is_stateful() || self.stats.output_tokens == self.stats.forced)
    }

    pub(super) fn check_layout(&self, layout: &Layout) -> Result<()> {
        match &self.shared.given {
            Some(given) => layout.covers_scoring(given.n_top),
            None if self.is_weighing() => layout.covers_healing().and(layout.covers(&self.chain)),
            None => layout.covers(&self.chain),
        }
    }

    /// The tokens that need a row. Its decoding ends with them.
    pub(super) fn rows(&self) -> Range<usize> {
        let len = self.tokens.len();
        let first = self.weighing().map_or(len - 1 - self.n_waiting, Healer::next_row);
        first..len - usize::from(self.room() == 0)
    }

    /// What the row of token `i` is for.
    pub(super) fn purpose(&self, i: usize) -> Purpose {
        match (self.weighing(), self.tokens.get(i + 1), &self.shared.given) {
            (Some(healer), ..) => healer.purpose(i),
            (None, Some(&token), Some(given)) => Purpose::Score { token, n_top: given.n_top },
            (None, Some(&token), None) => Purpose::Force { token, readback: self.chain.get_readback() },
            (None, None, _) => Purpose::Draw,
        }
    }

    /// Takes the tokens that are given or forced from the outset, unless the job is resuming.
    pub(super) fn start(&mut self) -> Result<()> {
        self.healer.iter_mut().for_each(Healer::restart);
        if self.has_started() {
            return Ok(());
        }
        self.tokens = [self.prompt(), self.choice().unwrap_or_default()].concat();
        self.n_waiting = self.tokens.len() - self.prompt.len();
        if self.room() == 0 && self.n_waiting == 0 {
            self.ending = Some((FinishReason::Length, None));
        } else if let (Some(constraint), Some(vocabulary), false) =
            (&self.constraint, &self.shared.jump_vocabulary, self.is_weighing())
        {
            let n_vocab = self.shared.n_vocab;
            self.jumper = Some(Jumper::new(constraint.as_ref(), self.prompt(), vocabulary.clone(), n_vocab)?);
        }
        self.jump()
    }

    /// Takes the first of its [`rows`](Self::rows), and any tokens that are forced after a drawn one.
    pub(super) fn take(&mut self, row: Result<Sample, RowError>) -> Result<()> {
        if let Some(healer) = self.healer.as_mut().filter(|healer| healer.is_weighing()) {
            if healer.take(row, &self.chain, self.shared.n_vocab)? {
                self.respell();
            }
        } else if self.n_waiting > 0 {
            // A grammar may force a token that the model rules out.
            let sample = if self.is_scoring() { Some(row?) } else { row.ok() };
            self.release(sample);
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

    fn choice(&self) -> Option<&[Token]> {
        self.shared.given.as_ref().map(|given| &given.choices[self.event.index][..])
    }

    fn weighing(&self) -> Option<&Healer> {
        self.healer.as_ref().filter(|healer| healer.is_weighing())
    }

    /// Goes on with the healer's next spelling of the prompt.
    fn respell(&mut self) {
        let Some(healer) = &self.healer else { return };
        self.prompt = healer.prompt().clone();
        self.constraint = healer.constraint();
        self.tokens.clear();
    }

    fn jump(&mut self) -> Result<()> {
        let room = self.room();
        let (Some(jumper), None) = (&mut self.jumper, &self.ending) else { return Ok(()) };
        let forced = jumper.jump(room)?;
        self.n_waiting = forced.len();
        self.tokens.extend(forced);
        while self.n_waiting > 0 && !self.chain.get_readback().has_tops() {
            self.release(None);
        }
        Ok(())
    }

    /// Reports the first token that is waiting.
    fn release(&mut self, sample: Option<Sample>) {
        let token = self.tokens[self.tokens.len() - self.n_waiting];
        self.n_waiting -= 1;
        self.stats.forced += usize::from(!self.is_scoring());
        self.report_token(token, sample);
    }

    fn report_token(&mut self, token: Token, sample: Option<Sample>) {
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
            self.ending = Some((FinishReason::Stop, stop));
        } else if self.room() == 0 && self.n_waiting == 0 {
            self.ending =
                Some((if self.is_scoring() { FinishReason::Scored } else { FinishReason::Length }, None));
        }
    }

    /// What has happened since the last report, if anything has.
    pub(super) fn report(&mut self) -> Option<Event> {
        if let Some(ending) = self.ending.clone() {
            let (reason, stop) = self.output.finish(ending, &mut self.event);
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
