//! Parsing and checking one line of the input of `sample`.

use std::fmt;
use std::marker::PhantomData;

use ggml_sampler::{Chain, Role, SamplingParams, Token};
use serde::Deserialize;
use serde::de::{self, Deserializer, Unexpected};

use crate::{Error, Result};

const MAX_DRAWS: usize = 10_000_000;

/// A line's fields, as they are written in JSON.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct InputLine {
    logits: Vec<Logit>,
    params: Option<Object<SamplingParams>>,
    prompt: Option<Vec<Token>>,
    generated: Option<Vec<Token>>,
    allowed: Option<Vec<Token>>,
    draws: Option<usize>,
}

/// Reads `T` from a JSON object only. A derived `Deserialize` would also accept a list of the fields' values.
struct Object<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ObjectVisitor(PhantomData)).map(Self)
    }
}

struct ObjectVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for ObjectVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::deserialize(de::value::MapAccessDeserializer::new(map))
    }
}

/// A logit in JSON: a number, or a string for one of the values that JSON has no number for.
struct Logit(f32);

impl<'de> Deserialize<'de> for Logit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LogitVisitor).map(Self)
    }
}

struct LogitVisitor;

impl de::Visitor<'_> for LogitVisitor {
    type Value = f32;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a number within the range of F32, "-inf", "inf" or "nan""#)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<f32, E> {
        Some(value as f32)
            .filter(|logit| logit.is_finite())
            .ok_or_else(|| E::invalid_value(Unexpected::Float(value), &self))
    }

    fn visit_i64<E>(self, value: i64) -> Result<f32, E> {
        Ok(value as f32)
    }

    fn visit_u64<E>(self, value: u64) -> Result<f32, E> {
        Ok(value as f32)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<f32, E> {
        let is_word = !text.contains(|c: char| c.is_ascii_digit());
        text.parse().ok().filter(|_| is_word).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }
}

/// What a line asks for, after it has been checked.
pub struct DrawRequest {
    pub logits: Vec<f32>,
    pub chain: Chain,
    /// The prompt and the generated tokens. It is never empty.
    pub history: Vec<(Token, Role)>,
    /// The line's `allowed` tokens, as a bitmask.
    pub mask: Option<Vec<u32>>,
    pub draws: usize,
    /// Whether the line gave no seed, so that the chain has a random one, which the answer reports.
    pub seed_was_drawn: bool,
    pub wants_logprobs: bool,
}

fn invalid(name: &str, value: impl fmt::Display, rule: impl fmt::Display) -> Error {
    ggml_sampler::Error::invalid(name, value, rule).into()
}

impl DrawRequest {
    pub fn parse(text: &str) -> Result<Self> {
        let mut json = serde_json::Deserializer::from_str(text);
        let malformed =
            |error: &dyn fmt::Display| Error::Input(error.to_string().replace(" line 1 column", " column"));
        let Object::<InputLine>(line) = serde_path_to_error::deserialize(&mut json).map_err(|error| {
            // Python's `json` module writes `Infinity` and `NaN` without quotes, which is not JSON.
            let is_bare = error.inner().is_syntax() && (text.contains("Infinity") || text.contains("NaN"));
            let hint = if is_bare { r#"; write "-inf", "inf" and "nan", in quotes"# } else { "" };
            malformed(&format_args!("{error}{hint}"))
        })?;
        json.end().map_err(|error| malformed(&error))?;

        let (n_vocab, draws) = (line.logits.len(), line.draws.unwrap_or(1));
        if n_vocab == 0 {
            return Err(invalid("logits", "[]", "must have at least one"));
        }
        if !(1..=MAX_DRAWS).contains(&draws) {
            return Err(invalid("draws", draws, format_args!("must be from 1 to {MAX_DRAWS}")));
        }
        let mut params = line.params.map(|params| params.0).unwrap_or_default();
        for (name, tokens) in [
            ("prompt", line.prompt.clone()),
            ("generated", line.generated.clone()),
            ("allowed", line.allowed.clone()),
            ("bad_words_ids", params.bad_words_ids.as_ref().map(|words| words.concat())),
            ("stop_token_ids", params.stop_token_ids.clone()),
        ] {
            if let Some(token) = tokens.into_iter().flatten().find(|&token| token as usize >= n_vocab) {
                return Err(invalid(name, token, format_args!("a token id must be below {n_vocab}")));
            }
        }
        refuse_generation(&params)?;
        params.chain(None)?.check(n_vocab)?;

        let prompt = line.prompt.into_iter().flatten().map(|token| (token, Role::Prompt));
        let generated = line.generated.into_iter().flatten().map(|token| (token, Role::Output));
        let mut history: Vec<_> = prompt.chain(generated).collect();
        if history.is_empty() {
            history.push((0, Role::Prompt));
            forget_history(&mut params);
        }
        let chain = params.chain(None)?;
        Ok(Self {
            logits: line.logits.into_iter().map(|logit| logit.0).collect(),
            chain: if line.allowed.is_some() { chain.constrained() } else { chain },
            history,
            mask: line.allowed.map(|allowed| mask(&allowed, n_vocab)),
            draws,
            seed_was_drawn: params.seed.is_none(),
            wants_logprobs: params.logprobs.is_some(),
        })
    }
}

/// Refuses the parameters that only make sense when a whole text is generated.
fn refuse_generation(params: &SamplingParams) -> Result<()> {
    if let Some(n) = params.max_tokens {
        return Err(invalid("max_tokens", n, "has no effect on a single draw"));
    }
    if let Some(n) = params.n.filter(|&n| n != 1) {
        return Err(invalid("n", n, "has no effect on a single draw; use `draws`"));
    }
    match params.stop_token_ids.as_ref().filter(|ids| !ids.is_empty() && params.min_tokens.is_none()) {
        Some(ids) => {
            Err(invalid("stop_token_ids", format_args!("{ids:?}"), "has no effect here without min_tokens"))
        }
        None => Ok(()),
    }
}

/// Turns off the samplers that read the history. Every draw must follow a token, so an empty history is given a
/// placeholder token, and the samplers must not react to it.
fn forget_history(params: &mut SamplingParams) {
    params.repetition_penalty = Some(1.0);
    (params.presence_penalty, params.frequency_penalty, params.dry_multiplier) = (None, None, Some(0.0));
    params.bad_words_ids.iter_mut().for_each(|words| words.retain(|word| word.len() == 1));
}

/// Packs token ids into the bitmask that [`Batch::mask`](ggml_sampler::Batch::mask) takes.
fn mask(allowed: &[Token], n_vocab: usize) -> Vec<u32> {
    let mut mask = vec![0; n_vocab.div_ceil(32)];
    allowed.iter().for_each(|&token| mask[token as usize / 32] |= 1 << (token % 32));
    mask
}
