//! One sample of a request, from submission to its end.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use super::jump::Jumper;
use super::text::{Piece, TextStream};
use super::{
    Event, Failure, Finish, FinishReason, Request, RequestId, RequestStats, Splitter, Stop, TurnDelta,
};
use crate::constraint::Constraint;
use crate::{Chain, Context, Error, Result, Sample, Token, TokenKind, Vocabulary};

/// Orders jobs oldest first: by request, and then by sample.
pub(super) type Seniority = (RequestId, usize);

/// What the samples of a request have in common.
struct Shared {
    prompt: Vec<Token>,
    /// The most tokens of prompt and output together.
    max_len: usize,
    /// Stop strings count only after this many output tokens.
    min_output: usize,
    /// Sorted.
    stop_tokens: Vec<Token>,
    vocabulary: Option<Vocabulary>,
    jump_forward: bool,
    control_text: bool,
    submitted: Instant,
}

pub(super) struct Job {
    shared: Arc<Shared>,
    pub(super) chain: Chain,
    /// The context gets a fork of it whenever the job takes a slot.
    pub(super) constraint: Option<Box<dyn Constraint>>,
    /// Prompt and output, once the job has started. The context holds a proper prefix of them.
    tokens: Vec<Token>,
    text: TextStream,
    splitter: Option<Box<dyn Splitter>>,
    jumper: Option<Jumper>,
    reason: Option<FinishReason>,
    stop: Option<Stop>,
    /// Whether the last piece of a call completed it.
    has_whole_calls: bool,
    /// What has not been reported yet.
    pub(super) event: Event,
    pub(super) stats: RequestStats,
}

impl Job {
    /// One job for each sample of a checked request.
    pub(super) fn split(
        id: RequestId,
        request: Request,
        ctx: &Context,
    ) -> impl Iterator<Item = Self> + use<> {
        let Request {
            prompt, chain, max_tokens, stop_automaton, stop_tokens, n, constraint, splitter, ..
        } = request;
        let text = TextStream::new(stop_automaton);
        let shared = Arc::new(Shared {
            max_len: prompt.len().saturating_add(max_tokens).min(ctx.limits().n_ctx),
            min_output: chain.samplers().map(|sampler| sampler.min_output()).max().unwrap_or(0),
            prompt,
            stop_tokens,
            vocabulary: ctx.vocabulary().cloned(),
            jump_forward: request.jump_forward,
            control_text: request.control_text,
            submitted: Instant::now(),
        });
        (0..n).map(move |index| Self {
            shared: shared.clone(),
            chain: chain.clone().stream(chain.get_stream() + index as u32),
            constraint: constraint.as_ref().map(|constraint| constraint.fork()),
            tokens: Vec::new(),
            text: text.clone(),
            splitter: splitter
                .as_ref()
                .map(|splitter| splitter.fork((chain.get_seed(), chain.get_stream() + index as u32))),
            jumper: None,
            reason: None,
            stop: None,
            has_whole_calls: false,
            event: Event::new(id, index),
            stats: RequestStats { prompt_tokens: shared.prompt.len(), ..RequestStats::default() },
        })
    }

    pub(super) fn request(&self) -> RequestId {
        self.event.request
    }

    pub(super) fn seniority(&self) -> Seniority {
        (self.event.request, self.event.index)
    }

    pub(super) fn prompt(&self) -> &[Token] {
        &self.shared.prompt
    }

    pub(super) fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// The most tokens of prompt and output together.
    pub(super) fn max_len(&self) -> usize {
        self.shared.max_len
    }

    /// How many more tokens it may generate.
    pub(super) fn room(&self) -> usize {
        self.shared.max_len - self.tokens.len()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.reason.is_some()
    }

    /// Whether decoding its tokens again would bring back its whole state. A stateful sampler has
    /// also seen probabilities, which are gone.
    pub(super) fn can_resume(&self) -> bool {
        !self.chain.is_stateful() || self.stats.output_tokens == self.stats.forced
    }

    /// Takes the tokens that are forced from the outset. Does nothing for a job that is resuming.
    pub(super) fn start(&mut self, n_cached: usize, n_vocab: usize) -> Result<()> {
        if !self.tokens.is_empty() {
            return Ok(());
        }
        self.tokens.clone_from(&self.shared.prompt);
        self.stats.cached_tokens = n_cached;
        if self.room() == 0 {
            self.reason = Some(FinishReason::Length);
        } else if let (Some(constraint), Some(vocabulary), true) =
            (&self.constraint, &self.shared.vocabulary, self.shared.jump_forward)
        {
            self.jumper = Some(Jumper::new(constraint.as_ref(), self.prompt(), vocabulary.clone(), n_vocab)?);
        }
        self.jump()
    }

    /// Takes a sampled token, and the tokens that are forced after it.
    pub(super) fn take(&mut self, sample: Sample) -> Result<()> {
        let token = sample.token;
        self.push(token, Some(sample));
        if let (Some(jumper), None) = (&mut self.jumper, self.reason) {
            jumper.advance(token)?;
        }
        self.jump()
    }

    fn jump(&mut self) -> Result<()> {
        let room = self.room();
        let (Some(jumper), None) = (&mut self.jumper, self.reason) else { return Ok(()) };
        for token in jumper.jump(room)? {
            self.stats.forced += 1;
            self.push(token, None);
            if self.is_finished() {
                break;
            }
        }
        Ok(())
    }

    fn push(&mut self, token: Token, sample: Option<Sample>) {
        if self.stats.output_tokens == 0 {
            self.stats.first_token = self.shared.submitted.elapsed();
        }
        self.stats.output_tokens += 1;
        self.tokens.push(token);
        self.event.tokens.push(token);
        self.event.samples.push(sample);

        self.stop = self.add_output(token);
        if self.stop.is_some() {
            self.reason = Some(FinishReason::Stop);
        } else if self.room() == 0 {
            self.reason = Some(FinishReason::Length);
        }
    }

    /// Adds what `token` says to the event, and returns the stop that it is or completes.
    fn add_output(&mut self, token: Token) -> Option<Stop> {
        let shared = self.shared.clone();
        let piece = shared.vocabulary.as_ref().and_then(|v| v.kind(token).zip(v.bytes(token)));
        if shared.stop_tokens.binary_search(&token).is_ok() || matches!(piece, Some((TokenKind::End, _))) {
            return Some(Stop::Token(token));
        }
        let (kind, bytes) = piece?;
        match self.splitter.as_mut().map(|splitter| splitter.push(token)) {
            Some(parts) if kind == TokenKind::Text => self.add_parts(parts),
            Some(parts) => self.add_parts(parts).or_else(|| self.add_text(Piece::Hidden(bytes))),
            None if kind == TokenKind::Text || shared.control_text => self.add_text(Piece::Text(bytes)),
            None => self.add_text(Piece::Hidden(bytes)),
        }
    }

    fn add_parts(&mut self, TurnDelta { reasoning, text, tool_calls }: TurnDelta) -> Option<Stop> {
        self.event.reasoning += &reasoning;
        let stop = self.add_text(Piece::Text(text.as_bytes()));
        if let (Some(last), None) = (tool_calls.last(), &stop) {
            self.has_whole_calls = last.is_complete;
            // What was held back for a stop string comes before the calls.
            self.text.flush(&mut self.event.text);
            self.event.tool_calls.extend(tool_calls);
        }
        stop
    }

    fn add_text(&mut self, piece: Piece<'_>) -> Option<Stop> {
        let may_stop = self.stats.output_tokens > self.shared.min_output;
        self.text.push(piece, may_stop, &mut self.event.text).map(Stop::Text)
    }

    /// What has happened since the last report, if anything has.
    pub(super) fn report(&mut self) -> Option<Event> {
        if let Some(mut reason) = self.reason {
            if let (Some(splitter), false) = (&mut self.splitter, matches!(self.stop, Some(Stop::Text(_)))) {
                let held = splitter.finish(reason);
                if let Some(stop) = self.add_parts(held) {
                    (reason, self.stop) = (FinishReason::Stop, Some(stop));
                }
            }
            if reason == FinishReason::Stop && self.has_whole_calls {
                reason = FinishReason::ToolCalls;
            }
            self.text.flush(&mut self.event.text);
            let stats = RequestStats { elapsed: self.shared.submitted.elapsed(), ..self.stats.clone() };
            let (seed, stream) = (self.chain.get_seed(), self.chain.get_stream());
            self.event.finish = Some(Finish { reason, stop: self.stop.take(), seed, stream, stats });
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
