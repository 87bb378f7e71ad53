//! Reading a Llama's `config.json`, or the language model's part of a SmolVLM's, and turning it into GGUF metadata.

use std::f64::consts::TAU;
use std::num::NonZeroU32;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{corrupt, read_json, unsupported};
use crate::Result;
use crate::models::gguf::Header;

/// The size of llama.cpp's per-layer arrays. A model with this many layers or more is refused.
const MAX_LAYERS: u32 = 512;

/// The language model's configuration, under transformers' names.
#[derive(Deserialize)]
pub(super) struct Config {
    pub(super) vocab_size: NonZeroU32,
    pub(super) hidden_size: NonZeroU32,
    pub(super) intermediate_size: NonZeroU32,
    pub(super) num_hidden_layers: NonZeroU32,
    pub(super) num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: NonZeroU32,
    rms_norm_eps: f32,
    #[serde(default)]
    pub(super) tie_word_embeddings: bool,
    #[serde(default)]
    pub(super) bos_token_id: Value,
    #[serde(default)]
    pub(super) eos_token_id: Value,
    /// Whether the checkpoint has an encoder for images too.
    #[serde(skip)]
    pub(super) has_vision: bool,
    #[serde(skip)]
    rope: Rope,
}

#[derive(Default)]
struct Rope {
    theta: f64,
    scaling: Scaling,
}

#[derive(Default, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    #[default]
    Default,
    Linear {
        factor: f32,
    },
    Yarn {
        factor: f32,
        original_max_position_embeddings: Option<NonZeroU32>,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: NonZeroU32,
    },
}

impl Config {
    /// Reads the configuration in `dir`, and refuses any model but a plain Llama, alone or within SmolVLM.
    pub(super) fn read(dir: &Path) -> Result<Self> {
        let path = dir.join("config.json");
        let whole: Value = read_json(&path)?;
        let inner = language_model_within(&whole);
        let (has_vision, json) = (inner.is_some(), inner.unwrap_or(whole));
        check_architecture(&json)?;
        let mut config: Self =
            serde_path_to_error::deserialize(&json).map_err(|error| corrupt(&path, error))?;
        (config.rope, config.has_vision) = (Rope::parse(&json, &path)?, has_vision);

        let (n_head, n_head_kv, head_dim) =
            (config.num_attention_heads, config.n_head_kv(), config.head_dim());
        if !n_head.get().is_multiple_of(n_head_kv) {
            return Err(corrupt(&path, format!("{n_head} heads can't share {n_head_kv} key-value heads")));
        }
        if head_dim == 0 || head_dim % 2 == 1 {
            return Err(corrupt(
                &path,
                format!("the head size is {head_dim}, and must be positive and even"),
            ));
        }
        if !(0.0..f32::INFINITY).contains(&config.rms_norm_eps) {
            let reason =
                format!("rms_norm_eps is {}, and must be finite and not negative", config.rms_norm_eps);
            return Err(corrupt(&path, reason));
        }
        if config.num_hidden_layers.get() >= MAX_LAYERS {
            return Err(unsupported(format!("{} layers", config.num_hidden_layers)));
        }
        Ok(config)
    }

    pub(super) fn n_head_kv(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads).get()
    }

    pub(super) fn head_dim(&self) -> u32 {
        self.head_dim.map_or(self.hidden_size.get() / self.num_attention_heads, NonZeroU32::get)
    }

    /// Adds the architecture and its sizes to the GGUF's metadata.
    pub(super) fn describe(&self, header: &mut Header) {
        header.set("general.architecture", "llama");
        header.set("llama.vocab_size", self.vocab_size.get());
        header.set("llama.context_length", self.max_position_embeddings.get());
        header.set("llama.embedding_length", self.hidden_size.get());
        header.set("llama.block_count", self.num_hidden_layers.get());
        header.set("llama.feed_forward_length", self.intermediate_size.get());
        header.set("llama.attention.head_count", self.num_attention_heads.get());
        header.set("llama.attention.head_count_kv", self.n_head_kv());
        header.set("llama.attention.key_length", self.head_dim());
        header.set("llama.attention.value_length", self.head_dim());
        header.set("llama.attention.layer_norm_rms_epsilon", self.rms_norm_eps);
        header.set("llama.rope.dimension_count", self.head_dim());
        header.set("llama.rope.freq_base", self.rope.theta as f32);
        match self.rope.scaling {
            Scaling::Default | Scaling::Llama3 { .. } => {}
            Scaling::Linear { factor } => {
                header.set("llama.rope.scaling.type", "linear");
                header.set("llama.rope.scaling.factor", factor);
            }
            Scaling::Yarn { factor, original_max_position_embeddings: original } => {
                header.set("llama.rope.scaling.type", "yarn");
                header.set("llama.rope.scaling.factor", factor);
                let original = original.unwrap_or(self.max_position_embeddings);
                header.set("llama.rope.scaling.original_context_length", original.get());
            }
        }
    }

    /// With Llama 3's scaling, the divisor of each RoPE frequency. It is 1 for the pairs that make many turns within
    /// the original context, `factor` for those that make few, and a blend for those in between.
    pub(super) fn rope_factors(&self) -> Option<Vec<f32>> {
        let Scaling::Llama3 {
            factor,
            low_freq_factor: low,
            high_freq_factor: high,
            original_max_position_embeddings,
        } = self.rope.scaling
        else {
            return None;
        };
        let n_pairs = self.head_dim() / 2;
        let factors = (0..n_pairs).map(|pair| {
            let frequency = self.rope.theta.powf(-f64::from(pair) / f64::from(n_pairs));
            let turns = f64::from(original_max_position_embeddings.get()) * frequency / TAU;
            let unscaled = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).clamp(0.0, 1.0) };
            (unscaled + (1.0 - unscaled) / factor).recip() as f32
        });
        Some(factors.collect())
    }
}

/// The configuration of the language model, if `whole` is that of Idefics 3 or SmolVLM.
fn language_model_within(whole: &Value) -> Option<Value> {
    whole["model_type"].as_str().filter(|kind| ["idefics3", "smolvlm"].contains(kind))?;
    // transformers omits the default values from a nested configuration, so they are filled in here.
    let mut inner = json!({
        "model_type": "llama", "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
    });
    whole["text_config"].as_object()?.iter().for_each(|(key, value)| inner[key] = value.clone());
    // These keys would mislead: the inner model's class is not named as a Llama, and its special tokens are those of
    // another tokenizer.
    for key in ["architectures", "bos_token_id", "eos_token_id"] {
        inner[key] = Value::Null;
    }
    inner["tie_word_embeddings"] = (whole["tie_word_embeddings"] == true).into();
    inner["quantization_config"] = whole["quantization_config"].clone();
    Some(inner)
}

/// Refuses a model that is not a plain Llama or Mistral with unquantised weights.
fn check_architecture(config: &Value) -> Result<()> {
    let class = config["architectures"][0].as_str();
    match class.or(config["model_type"].as_str()) {
        Some("LlamaForCausalLM" | "MistralForCausalLM" | "llama" | "mistral") => {}
        Some(other) => {
            return Err(unsupported(format!(
                "the architecture {other} (only Llama's and SmolVLM's are known)"
            )));
        }
        None => return Err(unsupported("no architecture in its config.json")),
    }
    if !config["quantization_config"].is_null() {
        return Err(unsupported("weights that are already quantised"));
    }
    let usual = [
        ("hidden_act", json!("silu")),
        ("sliding_window", Value::Null),
        ("rope_interleaved", json!(false)),
        ("partial_rotary_factor", json!(1.0)),
    ];
    usual.iter().try_for_each(|(key, usual)| require(key, &config[key], usual))
}

/// Refuses an option that is set to anything but its usual value.
pub(super) fn require(key: &str, value: &Value, usual: &Value) -> Result<()> {
    let is_usual =
        value.is_null() || value == usual || (value.is_number() && value.as_f64() == usual.as_f64());
    if is_usual { Ok(()) } else { Err(unsupported(format!("{key} = {value}"))) }
}

impl Rope {
    /// Reads `rope_parameters`, which transformers 5 writes, or the `rope_theta` and `rope_scaling` of earlier
    /// versions.
    fn parse(config: &Value, path: &Path) -> Result<Self> {
        let given = ["rope_parameters", "rope_scaling"].iter().find_map(|key| config[key].as_object());
        let mut rope = Value::Object(given.cloned().unwrap_or_else(Map::new));
        let kind = ["rope_type", "type"].iter().find_map(|key| rope[key].as_str()).unwrap_or("default");
        if !["default", "linear", "yarn", "llama3"].contains(&kind) {
            return Err(unsupported(format!("{kind} RoPE scaling")));
        }
        rope["rope_type"] = json!(kind);
        let usual = [
            ("beta_fast", json!(32)),
            ("beta_slow", json!(1)),
            ("truncate", json!(true)),
            ("partial_rotary_factor", json!(1)),
            ("attention_factor", Value::Null),
            ("mscale", Value::Null),
        ];
        usual.iter().try_for_each(|(key, usual)| require(key, &rope[key], usual))?;

        let positive = |key: &str, value: &Value| match value.as_f64() {
            Some(number) if number > 0.0 => Ok(Some(number)),
            _ if value.is_null() => Ok(None),
            _ => Err(corrupt(path, format!("{key} is {value}, and must be a positive number"))),
        };
        positive("RoPE's factor", &rope["factor"])?;
        let theta = positive("rope_theta", rope.get("rope_theta").unwrap_or(&config["rope_theta"]))?;
        let scaling =
            Scaling::deserialize(&rope).map_err(|error| corrupt(path, format!("RoPE scaling: {error}")))?;
        Ok(Self { theta: theta.unwrap_or(10_000.0), scaling })
    }
}
