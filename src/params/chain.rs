//! Building a chain from sampling parameters, and a layout that covers the chains of all of them.

use super::check::*;
use super::{Order, SamplerName, SamplingParams};
use crate::samplers::{Breakers, Dry, Penalties, Traits};
use crate::{Chain, Error, Layout, Ranking, Readback, Result, Token, Vocabulary};

impl Order {
    fn samplers(self) -> [SamplerName; 9] {
        use SamplerName::*;
        match self {
            Self::LlamaCpp => [Penalties, Dry, TopNSigma, TopK, Typical, TopP, MinP, Xtc, Temperature],
            Self::Vllm => [Penalties, Dry, TopNSigma, Temperature, MinP, TopK, Typical, TopP, Xtc],
            Self::Transformers => [Penalties, Dry, TopNSigma, Temperature, TopK, TopP, MinP, Typical, Xtc],
        }
    }

    /// A layout for a server. It covers the chain of any [`SamplingParams`] in this order that fit `capacities`, with
    /// or without a constraint. It also covers such chains that end with [`Chain::greedy`].
    ///
    /// ```
    /// use ggml_sampler::{Capacities, Chain, Order, SamplingParams};
    ///
    /// let layout = Order::Vllm.layout(&Capacities::default());
    /// let params = SamplingParams::from_json(r#"{"order": "vllm", "top_p": 0.9, "logprobs": 5}"#)?;
    /// layout.covers(&params.chain(None)?.constrained())?;
    /// layout.covers(&Chain::new().greedy())?;
    /// # Ok::<(), ggml_sampler::Error>(())
    /// ```
    pub fn layout(self, capacities: &Capacities) -> Layout {
        let Capacities { logit_biases, bad_words, end_tokens, logprobs, pdfs, max_top_k } = *capacities;
        let mut readback = if pdfs { Readback::default().distribution() } else { Readback::default() };
        if let Some(n) = logprobs {
            readback = readback.top(Ranking::Raw, n).top(Ranking::Final, n);
        }
        // Only the samplers' types and capacities matter to a layout, so their values here are arbitrary.
        let masks = Chain::new().bitmask().allowed_tokens([0]).logit_bias([]).reserve(logit_biases);
        let masks = masks.banned_sequences(Vec::new()).reserve(bad_words);
        // `ignore_eos` and `min_tokens` each add a `MinTokens`, so there is room for two.
        let masks = masks.min_tokens(0, [0]).reserve(end_tokens).min_tokens(0, [0]).reserve(end_tokens);

        let all = self.samplers().into_iter().fold(masks, |chain, name| match (name, max_top_k) {
            (SamplerName::Penalties, _) => chain.penalties(Penalties::default()).reserve(usize::MAX),
            (SamplerName::Dry, _) => chain.dry(Dry::default()),
            (SamplerName::TopNSigma, _) => chain.top_n_sigma(0.0),
            (SamplerName::Temperature, _) => {
                chain.temperature(1.0).dynamic_temperature(1.0, 0.0, DYNATEMP_EXPONENT)
            }
            (SamplerName::TopK, Some(max)) => chain.top_k(max).max_top_k(max),
            (SamplerName::TopK, None) => chain.top_k(0),
            (SamplerName::Typical, _) => chain.typical(1.0),
            (SamplerName::TopP, _) => chain.top_p(1.0),
            (SamplerName::MinP, _) => chain.min_p(0.0),
            (SamplerName::Xtc, _) => chain.xtc(0.0, XTC_THRESHOLD),
            (SamplerName::AdaptiveP, _) => chain,
        });
        let all = all.min_keep(2).readback(readback);
        let mut chains = vec![all.clone().greedy(), all.clone().adaptive_p(0.0, ADAPTIVE_DECAY, 0)];
        // A request for mirostat has no top-k, so a narrow layout could not serve it.
        if max_top_k.is_none() {
            chains.push(all.clone().mirostat(MIROSTAT_TAU, MIROSTAT_ETA, 0));
            chains.push(all.mirostat_v2(MIROSTAT_TAU, MIROSTAT_ETA, 0));
        }
        // Greedy acts as a temperature of 0. A GPU gets it almost free beside the other temperatures, and would need 32
        // more launches for it after the stateful samplers, where draws usually go.
        let mut layout = Layout::covering(chains);
        layout.stages.sort_by_key(|stage| stage.has(Traits::STATEFUL) || stage.has(Traits::RANDOM));
        layout
    }
}

/// What one request may ask for in a layout from [`Order::layout`]. Penalties may see any history.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacities {
    /// The most entries in `logit_bias`. Default: 1,024.
    pub logit_biases: usize,
    /// The most banned token sequences. Each of `bad_words` counts twice, and each of `bad_words_ids` once. Default:
    /// 1,024.
    pub bad_words: usize,
    /// The most tokens that `min_tokens` or `ignore_eos` may ban: the vocabulary's end tokens and `stop_token_ids`
    /// together. Default: 64.
    pub end_tokens: usize,
    /// The largest `logprobs`, if any are allowed. Default: 20.
    pub logprobs: Option<usize>,
    /// Whether `return_pdfs` is allowed. Default: no.
    pub pdfs: bool,
    /// Makes the layout narrow, so that every request needs a `top_k` up to this. Default: none.
    pub max_top_k: Option<usize>,
}

impl Default for Capacities {
    fn default() -> Self {
        Self {
            logit_biases: 1024,
            bad_words: 1024,
            end_tokens: 64,
            logprobs: Some(20),
            pdfs: false,
            max_top_k: None,
        }
    }
}

/// The number of tokens that a `last_n` parameter stands for. -1 is the whole history.
fn window(last_n: Option<i64>) -> usize {
    last_n.unwrap_or(LAST_N).try_into().unwrap_or(usize::MAX)
}

impl SamplingParams {
    /// Builds a chain of the samplers that are not neutral, followed by a draw.
    ///
    /// [`Chain::get_seed`] tells the seed, which is drawn at random if it is absent. `max_tokens`,
    /// `stop` and `n` are no part of a chain; see [`Request::from_params`](crate::generate::Request::from_params).
    ///
    /// # Errors
    /// As [`check`](Self::check), and if a token id is not in the vocabulary, or a field needs a
    /// vocabulary and there is none. The error names the field.
    pub fn chain(&self, vocabulary: Option<&Vocabulary>) -> Result<Chain> {
        self.check()?;
        match vocabulary {
            Some(vocabulary) => self.check_ids(vocabulary.n_tokens())?,
            None => self.check_without_vocabulary()?,
        }
        let usual = self.order.unwrap_or_default().samplers();
        let mut samplers = self.samplers.as_deref().unwrap_or(&usual).iter();
        let chain = samplers.try_fold(self.add_masks(vocabulary)?, |chain, &name| {
            self.add_sampler(chain, name, vocabulary)
        })?;
        let chain = chain.min_keep(self.min_keep.unwrap_or(0)).readback(self.readback());

        let seed = self.seed.map_or_else(random_seed, Ok)?;
        let (tau, eta) =
            (self.mirostat_tau.unwrap_or(MIROSTAT_TAU), self.mirostat_eta.unwrap_or(MIROSTAT_ETA));
        Ok(match (self.mirostat, self.adaptive_target.filter(|&target| target >= 0.0)) {
            (Some(1), _) => chain.mirostat(tau, eta, seed),
            (Some(2), _) => chain.mirostat_v2(tau, eta, seed),
            (_, Some(target)) => {
                chain.adaptive_p(target, self.adaptive_decay.unwrap_or(ADAPTIVE_DECAY), seed)
            }
            _ => chain.dist(seed),
        })
    }

    /// Starts a chain with the samplers that ban or bias given tokens, which must come before all others.
    fn add_masks(&self, vocabulary: Option<&Vocabulary>) -> Result<Chain> {
        let mut chain = Chain::new();
        if let Some(tokens) = &self.allowed_token_ids {
            chain = chain.allowed_tokens(tokens.iter().copied());
        }
        if let Some(biases) = self.logit_bias.as_ref().filter(|biases| !biases.is_empty()) {
            chain = chain.logit_bias(biases.clone());
        }

        let mut banned = self.bad_words_ids.clone().unwrap_or_default();
        for (word, vocabulary) in self.bad_words.iter().flatten().filter_map(|word| Some((word, vocabulary?)))
        {
            let bare = word.trim_start_matches(' ');
            let bare = if bare.is_empty() { word } else { bare };
            let unspellable = |_| Error::invalid("bad_words", format_args!("{word:?}"), "no tokens spell it");
            banned.push(vocabulary.tokenize(bare).map_err(unspellable)?);
            // The word is also banned after a space. If the vocabulary cannot spell that, there is nothing to ban.
            banned.extend(vocabulary.tokenize(format!(" {bare}")));
        }
        if !banned.is_empty() {
            chain = chain.banned_sequences(banned);
        }

        let ends = vocabulary.map_or(&[][..], Vocabulary::end_tokens);
        let ban = |chain: Chain, name, value: &dyn std::fmt::Display, n, tokens: Vec<Token>| {
            if tokens.is_empty() {
                return Err(Error::invalid(name, value, "there is no end token to ban"));
            }
            Ok(chain.min_tokens(n, tokens))
        };
        if self.ignore_eos == Some(true) {
            chain = ban(chain, "ignore_eos", &true, usize::MAX, ends.to_vec())?;
        }
        if let Some(n) = self.min_tokens.filter(|&n| n > 0) {
            let tokens = [ends, self.stop_token_ids.as_deref().unwrap_or_default()].concat();
            chain = ban(chain, "min_tokens", &n, n, tokens)?;
        }
        Ok(chain)
    }

    /// Adds the sampler `name` to `chain`, unless its parameters are neutral.
    fn add_sampler(&self, chain: Chain, name: SamplerName, vocabulary: Option<&Vocabulary>) -> Result<Chain> {
        let unless = |value: Option<f32>, neutral| value.filter(|&value| value != neutral);
        Ok(match name {
            SamplerName::Penalties => add(chain, self.penalties(), Chain::penalties),
            SamplerName::Dry => add(chain, self.dry(vocabulary)?, Chain::dry),
            SamplerName::TopNSigma => add(chain, self.top_n_sigma.filter(|&n| n > 0.0), Chain::top_n_sigma),
            SamplerName::Temperature => match unless(self.dynatemp_range, 0.0) {
                Some(range) => {
                    let exponent = self.dynatemp_exponent.unwrap_or(DYNATEMP_EXPONENT);
                    chain.dynamic_temperature(self.temperature.unwrap_or(1.0), range, exponent)
                }
                None => add(chain, unless(self.temperature, 1.0), Chain::temperature),
            },
            SamplerName::TopK => {
                let k = self.top_k.filter(|&k| k > 0).map(|k| k.try_into().unwrap_or(usize::MAX));
                add(add(chain, k, Chain::top_k), self.max_top_k, Chain::max_top_k)
            }
            SamplerName::Typical => add(chain, unless(self.typical_p, 1.0), Chain::typical),
            SamplerName::TopP => add(chain, unless(self.top_p, 1.0), Chain::top_p),
            SamplerName::MinP => add(chain, unless(self.min_p, 0.0), Chain::min_p),
            SamplerName::Xtc => add(chain, unless(self.xtc_probability, 0.0), |chain, probability| {
                chain.xtc(probability, self.xtc_threshold.unwrap_or(XTC_THRESHOLD))
            }),
            SamplerName::AdaptiveP => chain,
        })
    }

    fn penalties(&self) -> Option<Penalties> {
        let windowed = self.order.unwrap_or_default() == Order::LlamaCpp;
        let penalties = Penalties {
            repetition: self.repetition_penalty.unwrap_or(1.0),
            presence: self.presence_penalty.unwrap_or(0.0),
            frequency: self.frequency_penalty.unwrap_or(0.0),
            last_n: if windowed { window(self.repeat_last_n) } else { usize::MAX },
            count_prompt: windowed,
        };
        let is_neutral = (penalties.repetition, penalties.presence, penalties.frequency) == (1.0, 0.0, 0.0);
        (!is_neutral && penalties.last_n > 0).then_some(penalties)
    }

    fn dry(&self, vocabulary: Option<&Vocabulary>) -> Result<Option<Dry>> {
        let last_n = window(self.dry_penalty_last_n);
        let Some(multiplier) = self.dry_multiplier.filter(|&multiplier| multiplier > 0.0 && last_n > 0)
        else {
            return Ok(None);
        };
        let breakers = vocabulary.zip(self.dry_sequence_breakers.as_ref());
        Ok(Some(Dry {
            multiplier,
            base: self.dry_base.unwrap_or(DRY_BASE),
            allowed_length: self.dry_allowed_length.unwrap_or(DRY_ALLOWED_LENGTH),
            last_n,
            breakers: breakers.map_or(Ok(Breakers::default()), |(v, texts)| Breakers::from_text(v, texts))?,
        }))
    }

    fn readback(&self) -> Readback {
        let ranking = if self.post_sampling_probs == Some(true) { Ranking::Final } else { Ranking::Raw };
        let readback = self.logprobs.map_or(Readback::default(), |n| Readback::default().top(ranking, n));
        if self.return_pdfs == Some(true) { readback.distribution() } else { readback }
    }
}

/// Adds `sampler` to `chain` if there is a value for it.
fn add<T>(chain: Chain, value: Option<T>, sampler: impl FnOnce(Chain, T) -> Chain) -> Chain {
    match value {
        Some(value) => sampler(chain, value),
        None => chain,
    }
}

/// Draws a seed of 53 bits. A program that reads JSON numbers as doubles keeps such a seed exactly, and can repeat the
/// run.
fn random_seed() -> Result<u64> {
    let failed =
        |error| Error::invalid("seed", "absent", format_args!("the system gave no random one: {error}"));
    Ok(getrandom::u64().map_err(failed)? >> 11)
}
