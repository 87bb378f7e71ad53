//! Scoring: the model's probabilities for tokens that the caller supplies.

use std::fmt;

use super::{Completion, Request, RequestStats};
use crate::samplers::require_tokens;
use crate::{Adapters, Chain, Context, Error, Prompt, Ranking, Result, Sample, Token, TokenLogprob};

/// Tokens whose probabilities are wanted. A [`Generator`](super::Generator) serves it beside other requests, in a
/// layout that has [`scoring`](crate::Layout::scoring).
///
/// Each token takes an output row, so a pass scores at most
/// [`n_sampling_outputs_max`](crate::ContextParams::n_sampling_outputs_max) of them. Raise that to 256 or so.
///
/// ```
/// use ggml_sampler::generate::{Generator, Scoring};
/// use ggml_sampler::{Context, ContextParams, Device, Layout, Logits};
///
/// // A model whose next token is 0 three times in four.
/// let model = Logits::scripted(&Device::cpu(), 2, |_: &[u32], logits: &mut [f32]| logits[0] = 3f32.ln());
/// let params = ContextParams::default().n_seq_max(2).n_sampling_outputs_max(128);
/// let mut generator = Generator::new(Context::with_forward(model, Layout::default().scoring(0), params)?);
///
/// let scores = generator.score(Scoring::choices([1, 1], [vec![0, 0], vec![1]]))?;
/// assert!((scores[0].logprob().exp() - 0.5625).abs() < 1e-6);
/// assert_eq!(scores[1].tokens[0].rank, 2);
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Scoring {
    prompt: Prompt,
    adapters: Option<Adapters>,
    scored: ScoredChoices,
}

/// What a request scores after its prompt.
#[derive(Clone)]
pub(super) struct ScoredChoices {
    pub(super) choices: Vec<Vec<Token>>,
    /// How many of the model's best tokens are read back at each position.
    pub(super) n_top: usize,
}

impl ScoredChoices {
    /// Refuses what `ctx` could never score after `prompt`.
    pub(super) fn check(&self, prompt: &[Token], ctx: &Context) -> Result<()> {
        let limits = ctx.limits();
        if prompt.is_empty() {
            return Err(Error::invalid("prompt", "0 tokens", "a token can be scored only after another"));
        }
        crate::error::within("number of choices", self.choices.len(), Request::MAX_SAMPLES)?;
        for choice in &self.choices {
            if choice.is_empty() {
                return Err(Error::invalid(
                    "tokens to score",
                    "none",
                    "a choice needs a token, and a text two",
                ));
            }
            if prompt.len() + choice.len() > limits.n_ctx {
                let value = format!("{} with the prompt", prompt.len() + choice.len());
                return Err(Error::invalid(
                    "tokens to score",
                    value,
                    format!("the context holds {}", limits.n_ctx),
                ));
            }
            require_tokens("token to score", choice.iter().copied(), limits.n_vocab)?;
        }
        ctx.layout().covers_scoring(self.n_top)
    }
}

impl Scoring {
    /// Scores every token but the first, which has nothing before it.
    pub fn text(tokens: impl Into<Vec<Token>>) -> Self {
        let mut prompt = tokens.into();
        let rest = prompt.split_off(prompt.len().min(1));
        Self::choices(prompt, [rest])
    }

    /// Scores each of `choices` as what follows `prompt`, which is decoded once. They are the request's samples, and
    /// share a pass if the context has a sequence for each.
    pub fn choices(
        prompt: impl Into<Prompt>,
        choices: impl IntoIterator<Item = impl Into<Vec<Token>>>,
    ) -> Self {
        let choices = choices.into_iter().map(Into::into).collect();
        Self { prompt: prompt.into(), adapters: None, scored: ScoredChoices { choices, n_top: 0 } }
    }

    /// Also gives the model's best `n` tokens at each place. Default: 0.
    pub fn top(mut self, n: usize) -> Self {
        self.scored.n_top = n;
        self
    }

    /// As [`Request::adapters`].
    pub fn adapters(self, adapters: impl Into<Adapters>) -> Self {
        Self { adapters: Some(adapters.into()), ..self }
    }

    pub(super) fn into_request(self) -> Request {
        let mut request = Request::new(self.prompt, Chain::new()).n(self.scored.choices.len());
        (request.scored, request.adapters) = (Some(self.scored), self.adapters);
        request
    }
}

impl fmt::Debug for Scoring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scoring")
            .field("prompt_tokens", &self.prompt.tokens.len())
            .field("choices", &self.scored.choices.len())
            .field("top", &self.scored.n_top)
            .finish()
    }
}

/// The model's score for one given token, before any sampler.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TokenScore {
    /// The token.
    pub token: Token,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// One more than the number of tokens with a larger logit.
    pub rank: usize,
    /// The best tokens at its place, as many as [`Scoring::top`] asked for.
    pub top: Vec<TokenLogprob>,
}

impl TokenScore {
    /// The score in one of an event's [`samples`](super::Event::samples). `None` if its token was not a given one.
    pub fn of(sample: &Sample) -> Option<Self> {
        let (logprob, rank) = sample.logprob(Ranking::Raw).zip(sample.rank())?;
        Some(Self { token: sample.token, logprob, rank, top: sample.top(Ranking::Raw).to_vec() })
    }
}

/// The scores of a text, or of one choice.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// One for each token that was scored.
    pub tokens: Vec<TokenScore>,
    /// The work that scoring took. The scored tokens count as output.
    pub stats: RequestStats,
}

impl Scores {
    /// The log-probability of all the tokens together.
    pub fn logprob(&self) -> f64 {
        self.tokens.iter().map(|score| f64::from(score.logprob)).sum()
    }

    /// The reciprocal of the geometric mean of the tokens' probabilities.
    pub fn perplexity(&self) -> f64 {
        (-self.logprob() / self.tokens.len() as f64).exp()
    }

    pub(super) fn of(Completion { samples, finish, .. }: Completion) -> Self {
        Self { tokens: samples.iter().flatten().filter_map(TokenScore::of).collect(), stats: finish.stats }
    }
}
