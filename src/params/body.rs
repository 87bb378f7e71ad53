//! Sampling parameters as other programs write them.

use serde_json::{Map, Value, json};

use super::fields::{Field, Fields};
use super::json::BAN;
use super::{SamplerName, SamplingParams};
use crate::{Result, Token};

/// Other programs' names for our fields.
const ALIASES: [(&str, &[&str]); 8] = [
    ("max_tokens", &["max_completion_tokens", "n_predict", "num_predict", "max_new_tokens"]),
    ("min_tokens", &["min_new_tokens"]),
    ("n", &["n_cmpl", "num_return_sequences"]),
    ("repetition_penalty", &["repeat_penalty"]),
    ("typical_p", &["typ_p"]),
    ("stop", &["stop_strings"]),
    ("stop_token_ids", &["eos_token_id"]),
    ("dynatemp_exponent", &["dynatemp_exp"]),
];

/// The cuts that llama.cpp's web page and ollama send with every request, mirostat or not.
const DEFAULT_CUTS: [(&str, f32); 5] =
    [("top_k", 40.0), ("top_p", 0.95), ("top_p", 0.9), ("min_p", 0.05), ("repetition_penalty", 1.1)];

/// llama.cpp's seed for a random one.
const RANDOM_SEED: u32 = u32::MAX;

impl SamplingParams {
    /// Reads the sampling fields of a request to OpenAI, llama.cpp's server, vLLM or ollama, of ollama's options, or
    /// of a `generation_config.json`.
    ///
    /// It also returns the fields that it did not use: those that are not about sampling, and those that the
    /// request itself switches off, such as `top_k` beside `"do_sample": false`. One inside `options` is named as in
    /// `options.num_ctx`.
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
    /// [`Error::Params`](crate::Error::Params), which names the field, if one has the wrong type, or two names for it disagree.
    /// [`Error::Invalid`](crate::Error::Invalid) if one is out of range.
    pub fn from_body(text: &str) -> Result<(Self, Map<String, Value>)> {
        let (mut body, mut unused) = (Fields::parse(text)?, Map::new());
        let params = Self::take_from(&mut body, &mut unused)?;
        body.leave(&mut unused);
        Ok((params, unused))
    }

    pub(crate) fn take_from(body: &mut Fields, unused: &mut Map<String, Value>) -> Result<Self> {
        body.flatten("options")?;
        // ollama's -2 is up to the end of the context.
        let is_length = |name: &str| name == ALIASES[0].0 || ALIASES[0].1.contains(&name);
        body.discard(|field| {
            is_length(&field.name) && [Some(-1.0), Some(-2.0)].contains(&field.value.as_f64())
        });
        let mut samplers = body.remove(&["samplers"])?;
        let mut reader = Reader { ours: Vec::new(), unused };
        for &name in Self::FIELDS {
            let aliases = ALIASES.iter().find(|alias| alias.0 == name).map_or(&[][..], |alias| alias.1);
            let field = body.remove(&[&[name], aliases].concat())?;
            reader.ours.extend(field.map(|field| Field { name: name.to_owned(), ..field }));
        }
        reader.translate_values()?;
        reader.logprobs(body)?;
        reader.transformers(body, &mut samplers)?;
        body.leave_flattened(reader.unused);
        let samplers = reader.samplers(samplers)?;
        let params = Self { samplers, ..reader.finish()? };
        params.check_ranges()?;
        Ok(params)
    }
}

/// Gathers fields under our names and in our forms, each with the path that it had.
struct Reader<'a> {
    ours: Vec<Field>,
    unused: &'a mut Map<String, Value>,
}

impl Reader<'_> {
    fn get(&self, name: &str) -> Option<&Field> {
        self.ours.iter().find(|field| field.name == name)
    }

    fn take(&mut self, name: &str) -> Option<Field> {
        self.ours.extract_if(.., |field| field.name == name).next()
    }

    fn set(&mut self, name: &str, path: &str, value: impl Into<Value>) {
        self.ours.push(Field { name: name.to_owned(), path: path.to_owned(), value: value.into() });
    }

    /// Hands the fields back that have no effect.
    fn give_back(&mut self, is_idle: impl Fn(&Field) -> bool) {
        self.unused
            .extend(self.ours.extract_if(.., |field| is_idle(field)).map(|field| (field.path, field.value)));
    }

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
            None => self.give_back(|field| field.name == "post_sampling_probs" && field.value == true),
        }
        Ok(())
    }

    /// The fields that only `transformers` has.
    fn transformers(&mut self, body: &mut Fields, samplers: &mut Option<Field>) -> Result<()> {
        let do_sample = body.take::<bool>("do_sample")?;
        if (do_sample.is_some() || body.peek("transformers_version").is_some()) && self.get("order").is_none()
        {
            self.set("order", "do_sample", "transformers");
        }
        if do_sample == Some(false) {
            self.give_back(|field| {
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

    /// llama.cpp's list, which switches off what it leaves out. Mirostat takes its place.
    fn samplers(&mut self, list: Option<Field>) -> Result<Option<Vec<SamplerName>>> {
        if self.get("mirostat").is_some_and(|field| field.value.as_f64() != Some(0.0)) {
            self.give_back(|field| {
                field.value.as_f64().is_some_and(|x| DEFAULT_CUTS.contains(&(&field.name, x as f32)))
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
            self.give_back(|field| left_out.fields().contains(&field.name.as_str()));
        }
        Ok(Some(samplers))
    }

    fn finish(self) -> Result<SamplingParams> {
        self.ours.into_iter().try_fold(SamplingParams::default(), |params, field| {
            let one = Field { value: json!({&field.name: field.value}), ..field };
            Ok(params.or(one.parse()?))
        })
    }
}

/// Biases in our form, from an object or from pairs, in which `false` bans a token.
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
