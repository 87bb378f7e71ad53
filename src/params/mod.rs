//! Sampling parameters as one flat set of fields, for users who know llama.cpp, vLLM or transformers.
//!
//! `json` reads our own strict JSON, and `body` the requests of other programs. `check` holds the rules for the values,
//! and `chain` turns the values into samplers.

mod body;
mod chain;
mod check;
mod fields;
mod json;
mod names;

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

pub use self::chain::Capacities;
#[cfg(feature = "llama")]
pub(crate) use self::fields::Fields;
pub use self::names::SamplerName;
use crate::{Error, Result, Token};

/// The most samples that one request may ask for with `n`.
pub(crate) const MAX_SAMPLES: usize = 4096;

/// The order in which the samplers run, after any masks and logit bias. It also decides which tokens the penalties see.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Order {
    /// Penalties, DRY, top-n-sigma, top-k, typical, top-p, min-p, XTC, temperature.
    ///
    /// The penalties see the last `repeat_last_n` tokens, prompt included.
    #[default]
    #[serde(rename = "llama.cpp")]
    LlamaCpp,
    /// Penalties, DRY, top-n-sigma, temperature, min-p, top-k, typical, top-p, XTC.
    ///
    /// The repetition penalty sees the prompt and the output. The presence and frequency penalties see only the output.
    #[serde(rename = "vllm")]
    Vllm,
    /// Penalties, DRY, top-n-sigma, temperature, top-k, top-p, min-p, typical, XTC.
    ///
    /// The penalties see the same tokens as under [`Vllm`](Self::Vllm).
    #[serde(rename = "transformers")]
    Transformers,
}

impl FromStr for Order {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::deserialize(name.into_deserializer()).map_err(|_: serde::de::value::Error| {
            Error::invalid("order", name, "must be llama.cpp, vllm or transformers")
        })
    }
}

/// Defines [`SamplingParams`] with each field wrapped in an `Option`, and the methods that must visit every field.
macro_rules! sampling_params {
    ($(#[$outer:meta])* pub struct SamplingParams { $($(#[$meta:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$outer])*
        pub struct SamplingParams {
            $($(#[$meta])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
        }

        impl SamplingParams {
            const FIELDS: &[&str] = &[$(stringify!($field)),*];

            /// Makes the field with this name absent.
            fn clear(&mut self, field: &str) {
                $(if field == stringify!($field) {
                    self.$field = None;
                })*
            }

            /// Fills each absent field from `defaults`.
            #[must_use]
            pub fn or(self, defaults: Self) -> Self {
                Self { $($field: self.$field.or(defaults.$field),)* }
            }
        }
    };
}

sampling_params! {
    /// What a request says about sampling. An absent field is neutral.
    ///
    /// [`chain`](Self::chain) checks the values and builds the samplers, and
    /// [`Request::from_params`](crate::generate::Request::from_params) adds the limits of a generation.
    ///
    /// ```
    /// use ggml_sampler::SamplingParams;
    ///
    /// let mut params = SamplingParams::from_json(r#"{"order": "vllm", "temperature": 0.7, "top_p": 0.9}"#)?;
    /// params.seed = Some(42);
    /// assert_eq!(params.chain(None)?.get_seed(), 42);
    ///
    /// params.top_p = Some(1.5);
    /// assert_eq!(params.chain(None).unwrap_err().to_string(), "invalid top_p (1.5): must be from 0 to 1");
    /// # Ok::<(), ggml_sampler::Error>(())
    /// ```
    #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
    #[serde(default, deny_unknown_fields, expecting = "an object of sampling parameters")]
    #[non_exhaustive]
    pub struct SamplingParams {
        /// The order of the samplers. Default: llama.cpp's.
        order: Order,
        /// The samplers to run, in order. The list replaces that of `order`, which still decides which tokens the
        /// penalties see.
        ///
        /// [`from_body`](Self::from_body) reads it, and [`from_json`](Self::from_json) does not.
        #[serde(skip_deserializing)]
        samplers: Vec<SamplerName>,
        /// The seed of the noise. If it is absent, or -1 in JSON, one is drawn at random.
        #[serde(deserialize_with = "json::seed")]
        seed: u64,
        /// Divides the logits. 0 is greedy.
        temperature: f32,
        /// Keeps this many tokens. 0 and -1 are off.
        #[serde(deserialize_with = "json::whole")]
        top_k: i64,
        /// Keeps the best tokens until their probabilities add up to this.
        top_p: f32,
        /// Keeps the tokens that are at least this likely, relative to the best.
        min_p: f32,
        /// The fewest tokens that top-p, min-p, typical and XTC leave.
        #[serde(deserialize_with = "json::whole")]
        min_keep: usize,
        /// Keeps the tokens closest to the entropy until their probabilities add up to this.
        typical_p: f32,
        /// Keeps the logits within this many standard deviations of the best. 0 and -1 are off.
        top_n_sigma: f32,
        /// How often XTC removes all but the least likely of the tokens above its threshold.
        xtc_probability: f32,
        /// XTC's threshold. Default: 0.1.
        xtc_threshold: f32,
        /// Lets the temperature rise or fall by up to this much with the entropy.
        dynatemp_range: f32,
        /// The exponent on the entropy for `dynatemp_range`. Default: 1.
        dynatemp_exponent: f32,
        /// Divides the positive logit of a token seen before, and multiplies a negative one.
        #[serde(alias = "repeat_penalty")]
        repetition_penalty: f32,
        /// How many of the last tokens the penalties see in llama.cpp's order. Default: 64. -1 is all.
        #[serde(deserialize_with = "json::whole")]
        repeat_last_n: i64,
        /// Subtracted from the logit of each token that was seen before.
        presence_penalty: f32,
        /// Subtracted from a token's logit for each time that it was seen.
        frequency_penalty: f32,
        /// DRY's penalty for extending a repeated sequence. 0 is off.
        dry_multiplier: f32,
        /// The factor by which DRY's penalty grows with each further repeated token. Default: 1.75.
        dry_base: f32,
        /// The length of repetition from which DRY's penalty applies. Default: 2.
        #[serde(deserialize_with = "json::whole")]
        dry_allowed_length: usize,
        /// How many of the last tokens DRY sees. Default: 64. -1 is all.
        #[serde(deserialize_with = "json::whole")]
        dry_penalty_last_n: i64,
        /// Strings that end a repetition for DRY. Needs a vocabulary.
        dry_sequence_breakers: Vec<String>,
        /// Mirostat's version, 1 or 2. 0 is off. Apart from masks and biases, only the temperature may come before it.
        #[serde(deserialize_with = "json::whole")]
        mirostat: u8,
        /// Mirostat's target surprise, in bits. Default: 5.
        mirostat_tau: f32,
        /// Mirostat's learning rate. Default: 0.1.
        mirostat_eta: f32,
        /// Draws with adaptive-p, which favours tokens near this probability. -1 is off.
        adaptive_target: f32,
        /// The decay of adaptive-p's running average. Default: 0.9.
        adaptive_decay: f32,
        /// Added to these tokens' logits. Minus infinity, which is `"-inf"` in JSON, bans a token.
        #[serde(with = "json::logit_bias")]
        logit_bias: BTreeMap<Token, f32>,
        /// Allows only these tokens.
        allowed_token_ids: Vec<Token>,
        /// Words that are never completed, with or without a space before them. Needs a vocabulary.
        bad_words: Vec<String>,
        /// Token sequences that are never completed.
        bad_words_ids: Vec<Vec<Token>>,
        /// The widest `top_k` that the layout has room for, which lets it narrow early.
        #[serde(deserialize_with = "json::whole")]
        max_top_k: usize,
        /// Reads back each draw's whole distribution.
        return_pdfs: bool,
        /// Reads back the drawn token's log-probability, and those of this many best tokens.
        #[serde(deserialize_with = "json::whole")]
        logprobs: usize,
        /// Takes `logprobs` after the samplers, instead of from the model's own logits.
        post_sampling_probs: bool,
        /// Bans end and stop tokens until the output is this long.
        #[serde(deserialize_with = "json::whole")]
        min_tokens: usize,
        /// Bans end tokens for the whole output. Needs a vocabulary.
        ignore_eos: bool,
        /// Ends the output at this length.
        #[serde(deserialize_with = "json::whole")]
        max_tokens: usize,
        /// Strings that end the output. In JSON, a single string need not be in a list.
        #[serde(deserialize_with = "json::strings")]
        stop: Vec<String>,
        /// Tokens that end the output, besides the vocabulary's end tokens.
        stop_token_ids: Vec<Token>,
        /// The number of samples.
        #[serde(deserialize_with = "json::whole")]
        n: usize,
    }
}
