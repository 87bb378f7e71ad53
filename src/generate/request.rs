//! A request for text, and the checks that it must pass before it is queued.

use std::fmt;
use std::sync::Arc;

use super::Splitter;
use super::scoring::ScoredChoices;
use super::stops::Stops;
use crate::constraint::Constraint;
use crate::error::TextLimit;
use crate::prompt::{SpanShape, find_span};
use crate::{Adapters, Chain, Context, Error, Limits, Prompt, Result, SamplingParams, Token, Vocabulary};

/// Names a request within its [`Generator`](super::Generator). Later requests have greater ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A prompt, how to sample after it, and when to stop.
///
/// Whatever changes the distribution belongs to the [`Chain`]: `min_tokens`, banning end tokens, and
/// which log-probabilities come back.
#[derive(Clone)]
#[must_use]
pub struct Request {
    pub(super) prompt: Prompt,
    /// `None` to use the generator's own adapters.
    pub(super) adapters: Option<Adapters>,
    /// How many tokens at the start a context shift keeps. `None` if the context is never shifted.
    pub(super) n_keep: Option<usize>,
    pub(super) chain: Chain,
    pub(super) max_tokens: usize,
    stops: Vec<String>,
    /// The automaton for `stops`. It is not built if they exceed the limit, since the request is then refused.
    pub(super) stop_automaton: Arc<Stops>,
    /// Sorted, for a binary search.
    pub(super) stop_tokens: Vec<Token>,
    pub(super) n: usize,
    pub(super) constraint: Option<Box<dyn Constraint>>,
    pub(super) jump_forward: bool,
    pub(super) control_text: bool,
    pub(super) heal: bool,
    pub(super) splitter: Option<Box<dyn Splitter>>,
    /// `Some` if the samples score these tokens instead of drawing any.
    pub(super) scored: Option<ScoredChoices>,
}

impl Request {
    /// The most samples that one request may ask for.
    pub const MAX_SAMPLES: usize = crate::params::MAX_SAMPLES;

    /// One sample, which runs to an end token or to the end of the context.
    pub fn new(prompt: impl Into<Prompt>, chain: Chain) -> Self {
        Self {
            prompt: prompt.into(),
            adapters: None,
            n_keep: None,
            chain,
            max_tokens: usize::MAX,
            stops: Vec::new(),
            stop_automaton: Arc::new(Stops::new(&[])),
            stop_tokens: Vec::new(),
            n: 1,
            constraint: None,
            jump_forward: true,
            control_text: false,
            heal: false,
            splitter: None,
            scored: None,
        }
    }

    /// A request with the chain, `max_tokens`, stops and `n` of `params`.
    ///
    /// # Errors
    /// As [`SamplingParams::chain`].
    pub fn from_params(
        prompt: impl Into<Prompt>,
        params: &SamplingParams,
        vocabulary: Option<&Vocabulary>,
    ) -> Result<Self> {
        Ok(Self::new(prompt, params.chain(vocabulary)?)
            .max_tokens(params.max_tokens.unwrap_or(usize::MAX))
            .stop(params.stop.iter().flatten())
            .stop_tokens(params.stop_token_ids.iter().flatten().copied())
            .n(params.n.unwrap_or(1)))
    }

    /// The prompt.
    pub fn prompt(&self) -> &Prompt {
        &self.prompt
    }

    /// Runs under these adapters, in place of those that the generator's context came with. Requests share a batch only
    /// if they have the same adapters; see [`Generator::adapter_patience`](super::Generator::adapter_patience).
    pub fn adapters(mut self, adapters: impl Into<Adapters>) -> Self {
        self.adapters = Some(adapters.into());
        self
    }

    /// Lets a sample go on past the end of the context. Whenever it fills the context, the first `n_keep` tokens stay,
    /// and the older half of the others is [discarded](Context::discard).
    ///
    /// A sample that has been shifted cannot be preempted and resumed. If the cache overflows, other samples are
    /// preempted first. When none is left that can be, the youngest sample fails.
    pub fn context_shift(mut self, n_keep: usize) -> Self {
        self.n_keep = Some(n_keep);
        self
    }

    /// Ends each sample after this many tokens. Forced tokens and the end token count.
    pub fn max_tokens(mut self, n: usize) -> Self {
        self.max_tokens = n;
        self
    }

    /// Ends a sample where its text completes one of these strings, which is left out of the text.
    ///
    /// A string may hold the whole name of a control token, such as `<|im_start|>`. One that is completed
    /// within the chain's `min_tokens` does not count. There may be 65,536 strings, of 1 MiB in all.
    /// In a chat turn that is split into parts, only the answer's text is searched.
    pub fn stop(mut self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.stops = strings.into_iter().take(TextLimit::WORDS.n_strings + 1).map(Into::into).collect();
        // The automaton is built here, so that a server pays for it on the thread that receives the request, and not
        // between two steps.
        if TextLimit::WORDS.check("stop", &self.stops).is_ok() {
            self.stop_automaton = Arc::new(Stops::new(&self.stops));
        }
        self
    }

    /// Tokens that end a sample, besides the vocabulary's end tokens. They add no text.
    pub fn stop_tokens(mut self, tokens: impl IntoIterator<Item = Token>) -> Self {
        self.stop_tokens = tokens.into_iter().collect();
        self.stop_tokens.sort_unstable();
        self
    }

    /// Draws `n` samples, which share the prompt's cache. Sample `i` adds `i` to the chain's stream.
    pub fn n(mut self, n: usize) -> Self {
        self.n = n;
        self
    }

    /// Constrains every sample. The context's layout must cover [`Chain::constrained`].
    ///
    /// This replaces an earlier constraint. To require two, join them with [`Both`](crate::constraint::Both).
    pub fn constraint(mut self, constraint: impl Constraint + 'static) -> Self {
        self.constraint = Some(Box::new(constraint));
        self.chain = self.chain.constrained();
        self
    }

    /// Whether text that the constraint forces is appended without sampling. On by default.
    ///
    /// Forced tokens bypass the chain, bans included. If the chain reads back log-probabilities, each forced token
    /// takes an output row. It then has the model's log-probability as [`Raw`](crate::Ranking::Raw), and 0 as
    /// [`Final`](crate::Ranking::Final).
    pub fn jump_forward(mut self, on: bool) -> Self {
        self.jump_forward = on;
        self
    }

    /// Whether the prompt may end inside a token, as code at a cursor does. Off by default. The context's layout needs
    /// [`healing`](crate::Layout::healing).
    ///
    /// The prompt's last tokens may be taken back, and the output's first token then starts with the bytes that the
    /// prompt has lost. Text, stop strings and the constraint all begin after those bytes. The prompt's first token and
    /// its control tokens always stay. In a prompt from `Model::infill_prompt`, it is the prefix that is healed.
    pub fn heal(mut self, on: bool) -> Self {
        self.heal = on;
        self
    }

    /// Whether control tokens such as `<tool_call>` appear in the text by name, where stop strings
    /// can match any part of them. Off by default. End tokens never appear.
    pub fn control_text(mut self, on: bool) -> Self {
        self.control_text = on;
        self
    }

    /// Splits each sample's output into the parts of a chat turn.
    #[cfg(feature = "chat")]
    pub(crate) fn split_by(mut self, splitter: impl Splitter + 'static) -> Self {
        self.splitter = Some(Box::new(splitter));
        self
    }

    /// Refuses a request that `ctx` could never serve. One that heals gets a constrained chain, as healing uses masks.
    pub(super) fn checked(mut self, ctx: &Context) -> Result<Self> {
        if self.heal {
            ctx.vocabulary().ok_or(Error::invalid(
                "heal",
                true,
                "a model without a vocabulary has no text to heal",
            ))?;
            ctx.layout().covers_healing()?;
            self.chain = self.chain.constrained();
        }
        self.adapters.iter().try_for_each(|adapters| ctx.engine.check_adapters(adapters))?;
        check_prompt(&self.prompt, ctx)?;
        match &self.scored {
            Some(scored) => scored.check(self.prompt.tokens(), ctx)?,
            None => self.check(ctx)?,
        }
        Ok(self)
    }

    /// The checks for a request that generates.
    fn check(&self, ctx: &Context) -> Result<()> {
        let limits = ctx.limits();
        if !(1..limits.n_ctx).contains(&self.prompt.tokens.len()) {
            let rule = if self.prompt.tokens.is_empty() {
                "must hold a token".to_owned()
            } else {
                format!("it is too long, and must leave room for a token in a context of {}", limits.n_ctx)
            };
            return Err(Error::invalid("prompt", format!("{} tokens", self.prompt.tokens.len()), rule));
        }
        if let Some(token) = self.stop_tokens.last().filter(|&&token| token as usize >= limits.n_vocab) {
            return Err(Error::invalid("stop token", token, format!("must be below {}", limits.n_vocab)));
        }
        if let Some(n_keep) = self.n_keep {
            let n_others = limits.n_ctx.saturating_sub(n_keep);
            if n_others < 2 {
                let rule = format!("must leave two tokens of a context of {}", limits.n_ctx);
                return Err(Error::invalid("tokens to keep", n_keep, rule));
            }
            ctx.engine.check_discard(n_others / 2)?;
        }
        if !(1..=Self::MAX_SAMPLES).contains(&self.n) {
            return Err(Error::invalid("n", self.n, format!("must be from 1 to {}", Self::MAX_SAMPLES)));
        }
        if self.chain.get_stream().checked_add(self.n as u32 - 1).is_none() {
            let rule = format!("must leave a stream for each of {} samples", self.n);
            return Err(Error::invalid("stream", self.chain.get_stream(), rule));
        }
        TextLimit::WORDS.check("stop", &self.stops)?;
        if let (Some(stop), None) = (self.stops.first(), ctx.vocabulary()) {
            let rule = "a model without a vocabulary has no text; use stop tokens";
            return Err(Error::invalid("stop", format!("{stop:?}"), rule));
        }
        if self.control_text && self.splitter.is_some() {
            return Err(Error::invalid(
                "control_text",
                true,
                "a turn that is split into parts shows no markers",
            ));
        }
        self.chain.check(limits.n_vocab)?;
        ctx.layout().covers(&self.chain)
    }
}

/// Refuses a token that the model lacks, and an image that it cannot read or that is not followed by text.
fn check_prompt(Prompt { tokens, spans }: &Prompt, ctx: &Context) -> Result<()> {
    let Limits { n_vocab, n_batch, n_seq_max, .. } = ctx.limits();
    if let Some(&token) =
        tokens.iter().find(|&&token| token as usize >= n_vocab && find_span(spans, token).is_none())
    {
        let hint = if Prompt::is_placeholder(token) {
            "; for an image, give the `Prompt` and not its tokens"
        } else {
            ""
        };
        return Err(Error::invalid("prompt token", token, format_args!("must be below {n_vocab}{hint}")));
    }
    if tokens.last().is_some_and(|&last| Prompt::is_placeholder(last)) {
        return Err(Error::invalid("prompt", "an image at its end", "a token of text must follow"));
    }
    spans.iter().try_for_each(|span| ctx.engine.check_span(span))?;
    // A span that is not causal must fit in one batch, in which every other sequence may need a token too.
    for SpanShape { n_tokens, is_causal, .. } in spans.iter().map(|span| span.shape()) {
        if !is_causal && n_tokens + n_seq_max > n_batch + 1 {
            let rule =
                format_args!("must hold an image's {n_tokens} tokens, and one for each other sequence");
            return Err(Error::invalid("n_batch", n_batch, rule));
        }
    }
    Ok(())
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("prompt_tokens", &self.prompt.tokens.len())
            .field("max_tokens", &self.max_tokens)
            .field("stops", &self.stops)
            .field("n", &self.n)
            .field("constrained", &self.constraint.is_some())
            .field("heal", &self.heal)
            .finish_non_exhaustive()
    }
}
