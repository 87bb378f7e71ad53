//! Reading sampling parameters from other programs' requests, whose names and conventions differ from ours.

use serde_json::{Map, Value, json};

use super::fields::{Field, Fields};
use super::json::BAN;
use super::{SamplerName, SamplingParams};
use crate::{Result, Token};

/// Other programs' names for `max_tokens`.
const LENGTH_ALIASES: &[&str] = &["max_completion_tokens", "n_predict", "num_predict", "max_new_tokens"];

/// Our fields that other programs have other names for, each with those names.
const ALIASES: [(&str, &[&str]); 8] = [
    ("max_tokens", LENGTH_ALIASES),
    ("min_tokens", &["min_new_tokens"]),
    ("n", &["n_cmpl", "num_return_sequences"]),
    ("repetition_penalty", &["repeat_penalty"]),
    ("typical_p", &["typ_p"]),
    ("stop", &["stop_strings"]),
    ("stop_token_ids", &["eos_token_id"]),
    ("dynatemp_exponent", &["dynatemp_exp"]),
];

/// Values that llama.cpp's web page and ollama send with every request. Under mirostat they have no effect, and are
/// reported as unused instead of being refused.
const CLIENT_DEFAULTS: [(&str, f32); 5] =
    [("top_k", 40.0), ("top_p", 0.95), ("top_p", 0.9), ("min_p", 0.05), ("repetition_penalty", 1.1)];

/// The seed with which llama.cpp's clients ask for a random one.
const RANDOM_SEED: u32 = u32::MAX;

impl SamplingParams {
    /// Reads the sampling fields of a request to OpenAI, llama.cpp's server, vLLM or ollama, of ollama's options, or
    /// of a `generation_config.json`.
    ///
    /// It also returns the fields that it did not use: those that are not about sampling, and those that the request
    /// itself switches off, such as `top_k` beside `"do_sample": false`. A field inside `options` is returned under its
    /// path, such as `options.num_ctx`.
    ///
    /// ```
    /// use ggml_sampler::SamplingParams;
    ///
    /// let body = r#"{"model": "any", "n_predict": -1, "logit_bias": [[7, false]], "n_probs": 3}"#;
    /// let (params, unused) = SamplingParams::from_body(body)?;
    /// assert_eq!((params.max_tokens, params.logprobs), (None, Some(3)));
    /// assert_eq!(params.logit_bias.unwrap()[&7], f32::NEG_INFINITY);
    /// assert!(unused.keys().eq(["model"]));
    /// # Ok::<(), ggml_sampler::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Params`](crate::Error::Params), which names the field, if a field has the wrong type, or two names for
    /// it have different values. [`Error::Invalid`](crate::Error::Invalid) if a value is out of range.
    pub fn from_body(text: &str) -> Result<(Self, Map<String, Value>)> {
        let (mut body, mut unused) = (Fields::parse(text)?, Map::new());
        let params = Self::take_from(&mut body, &mut unused)?;
        body.leave(&mut unused);
        Ok((params, unused))
    }

    /// Takes the sampling fields out of `body`, and adds those that have no effect to `unused`. The other fields of the
    /// top level stay in `body`.
    pub(crate) fn take_from(body: &mut Fields, unused: &mut Map<String, Value>) -> Result<Self> {
        body.flatten("options")?;
        // A length of -1 means no limit, and ollama's -2 means until the context is full. Both are the same as no
        // length.
        let is_length = |name: &str| name == "max_tokens" || LENGTH_ALIASES.contains(&name);
        body.discard(|field| {
            is_length(&field.name) && [Some(-1.0), Some(-2.0)].contains(&field.value.as_f64())
        });
        let mut samplers = body.remove(&["samplers"])?;
        let mut translator = Translator { ours: Vec::new(), unused };
        for &name in Self::FIELDS {
            let aliases = ALIASES.iter().find(|alias| alias.0 == name).map_or(&[][..], |alias| alias.1);
            let field = body.remove(&[&[name], aliases].concat())?;
            translator.ours.extend(field.map(|field| Field { name: name.to_owned(), ..field }));
        }
        translator.translate_values()?;
        translator.logprobs(body)?;
        translator.transformers(body, &mut samplers)?;
        body.leave_flattened(translator.unused);
        let samplers = translator.samplers(samplers)?;
        let params = Self { samplers, ..translator.finish()? };
        params.check_ranges()?;
        Ok(params)
    }
}

/// Translates a request's sampling fields into our names and our forms of their values.
struct Translator<'a> {
    /// The fields so far, under our names. Each keeps the path that it had in the request, for errors.
    ours: Vec<Field>,
    unused: &'a mut Map<String, Value>,
}

impl Translator<'_> {
    fn get(&self, name: &str) -> Option<&Field> {
        self.ours.iter().find(|field| field.name == name)
    }

    fn take(&mut self, name: &str) -> Option<Field> {
        self.ours.extract_if(.., |field| field.name == name).next()
    }

    fn set(&mut self, name: &str, path: &str, value: impl Into<Value>) {
        self.ours.push(Field { name: name.to_owned(), path: path.to_owned(), value: value.into() });
    }

    /// Moves the fields that have no effect to `unused`.
    fn mark_unused(&mut self, has_no_effect: impl Fn(&Field) -> bool) {
        self.unused.extend(
            self.ours.extract_if(.., |field| has_no_effect(field)).map(|field| (field.path, field.value)),
        );
    }

    /// Rewrites the values that other programs write differently: a random seed, a single stop token, and biases.
    fn translate_values(&mut self) -> Result<()> {
        for field in &mut self.ours {
            field.value = match (field.name.as_str(), &field.value) {
                ("seed", value) if value.as_f64() == Some(RANDOM_SEED.into()) => Value::Null,
                ("stop_token_ids", id @ Value::Number(_)) => json!([id]),
                ("logit_bias", _) => biases(field)?,
                _ => continue,
            };
        }
        Ok(())
    }

    /// Sets `logprobs` to a count. OpenAI's chat requests have a boolean `logprobs` and the count in `top_logprobs`,
    /// llama.cpp has `n_probs`, and others have the count in `logprobs` itself.
    fn logprobs(&mut self, body: &mut Fields) -> Result<()> {
        let count = body.remove(&["top_logprobs", "n_probs"])?;
        let is_zero = |field: &Field| field.value.as_f64() == Some(0.0);
        let wanted = match (self.take("logprobs"), count) {
            (Some(switch), count) if switch.value == true => {
                count.or(Some(Field { value: 0.into(), ..switch }))
            }
            (Some(switch), Some(count)) if !is_zero(&count) && switch.value != count.value => {
                return Err(count.error(format_args!("`logprobs` is {}", switch.value)));
            }
            (Some(switch), _) => Some(switch).filter(|switch| switch.value != false),
            (None, count) => count.filter(|count| !is_zero(count)),
        };
        match wanted {
            Some(field) => self.set("logprobs", &field.path, field.value),
            None => self.mark_unused(|field| field.name == "post_sampling_probs" && field.value == true),
        }
        Ok(())
    }

    /// Reads `do_sample` and `suppress_tokens`, which only transformers has. A body that comes from transformers gets
    /// that library's order of samplers, unless it names another.
    fn transformers(&mut self, body: &mut Fields, samplers: &mut Option<Field>) -> Result<()> {
        let do_sample = body.take::<bool>("do_sample")?;
        if (do_sample.is_some() || body.peek("transformers_version").is_some()) && self.get("order").is_none()
        {
            self.set("order", "do_sample", "transformers");
        }
        if do_sample == Some(false) {
            self.mark_unused(|field| {
                ["temperature", "top_k", "top_p", "min_p", "typical_p"].contains(&&*field.name)
            });
            self.unused.extend(samplers.take().map(|list| (list.path, list.value)));
            self.set("temperature", "do_sample", 0);
        }
        if let Some(tokens) = body.take::<Vec<Token>>("suppress_tokens")? {
            let mut biases = self.take("logit_bias").map_or(json!({}), |field| field.value);
            tokens.iter().for_each(|token| biases[token.to_string()] = BAN.into());
            self.set("logit_bias", "logit_bias", biases);
        }
        Ok(())
    }

    /// Reads llama.cpp's list of samplers, and marks the fields of the samplers that it leaves out as unused. Under
    /// mirostat, the list itself is unused.
    fn samplers(&mut self, list: Option<Field>) -> Result<Option<Vec<SamplerName>>> {
        if self.get("mirostat").is_some_and(|field| field.value.as_f64() != Some(0.0)) {
            self.mark_unused(|field| {
                field.value.as_f64().is_some_and(|x| CLIENT_DEFAULTS.contains(&(&field.name, x as f32)))
            });
            self.unused.extend(list.map(|list| (list.path, list.value)));
            return Ok(None);
        }
        let Some(list) = list else { return Ok(None) };
        let samplers = match list.value.as_str() {
            Some(text) => SamplerName::parse_list(text)?,
            None => list.parse::<Vec<String>>()?.iter().map(|name| name.parse()).collect::<Result<_>>()?,
        };
        for left_out in SamplerName::ALL.into_iter().filter(|name| !samplers.contains(name)) {
            self.mark_unused(|field| left_out.fields().contains(&field.name.as_str()));
        }
        Ok(Some(samplers))
    }

    /// Parses the fields one at a time, so that an error names the path that its field had in the request.
    fn finish(self) -> Result<SamplingParams> {
        self.ours.into_iter().try_fold(SamplingParams::default(), |params, field| {
            let one = Field { value: json!({&field.name: field.value}), ..field };
            Ok(params.or(one.parse()?))
        })
    }
}

/// Rewrites logit biases as our object from token id to bias. The request may have an object or a list of pairs, and
/// `false` as a bias bans the token.
fn biases(field: &Field) -> Result<Value> {
    let pairs = match &field.value {
        Value::Object(biases) => biases.iter().map(|(id, bias)| (id.clone(), bias.clone())).collect(),
        _ => {
            let pairs = field.parse::<Vec<(Value, Value)>>()?.into_iter();
            pairs.map(|(id, bias)| (id.to_string(), bias)).collect::<Vec<_>>()
        }
    };
    let mut biases = Map::new();
    for (id, bias) in pairs {
        if biases.insert(id.clone(), if bias == false { BAN.into() } else { bias }).is_some() {
            return Err(field.error(format_args!("token {id} has two biases")));
        }
    }
    Ok(biases.into())
}
