//! Converting the image encoder of Idefics 3 and SmolVLM into a projector for llama.cpp's mtmd.

use std::num::NonZeroU32;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::checkpoint::Checkpoint;
use super::config::require;
use super::weights::{Plan, PlannedTensor};
use super::{corrupt, read_json, unsupported};
use crate::Result;
use crate::models::gguf::{Header, TensorType};

/// The prefixes of the projector's tensors in a checkpoint: the encoder's, and then the connector's.
pub(super) const PREFIXES: [&str; 2] = ["model.vision_model.", "model.connector."];

/// The part of `config.json` that is about images. The defaults are transformers'.
#[derive(Deserialize)]
#[serde(default)]
struct Encoder {
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    image_size: NonZeroU32,
    patch_size: NonZeroU32,
    layer_norm_eps: f32,
}

impl Default for Encoder {
    fn default() -> Self {
        let [hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, image_size, patch_size] =
            [1152, 3072, 12, 16, 224, 32].map(|n| NonZeroU32::new(n).expect("none is 0"));
        Self {
            hidden_size,
            intermediate_size,
            num_hidden_layers,
            num_attention_heads,
            image_size,
            patch_size,
            layer_norm_eps: 1e-6,
        }
    }
}

/// The parts of `preprocessor_config.json` that go into the GGUF.
#[derive(Deserialize)]
struct Preprocessor {
    image_mean: [f32; 3],
    image_std: [f32; 3],
    /// The size to which the whole image is scaled.
    size: Edge,
    /// The size of each tile that the image is split into.
    max_image_size: Edge,
}

#[derive(Deserialize)]
struct Edge {
    longest_edge: NonZeroU32,
}

/// Everything in the model's configuration that describes its projector.
pub(super) struct Vision {
    encoder: Encoder,
    preprocessor: Preprocessor,
    /// Each square of patches, this many on a side, becomes one embedding.
    scale_factor: u32,
    /// The language model's width.
    n_out: u32,
}

impl Vision {
    /// Reads the configuration in `dir`, for a language model of width `n_out`.
    pub(super) fn read(dir: &Path, n_out: u32) -> Result<Self> {
        let [path, other_path] = ["config.json", "preprocessor_config.json"].map(|name| dir.join(name));
        let (config, settings): (Value, Value) = (read_json(&path)?, read_json(&other_path)?);
        let encoder: Encoder = serde_path_to_error::deserialize(&config["vision_config"])
            .map_err(|error| corrupt(&path, error))?;
        let preprocessor: Preprocessor =
            serde_path_to_error::deserialize(&settings).map_err(|error| corrupt(&other_path, error))?;
        let scale_factor = Option::<NonZeroU32>::deserialize(&config["scale_factor"])
            .map_err(|error| corrupt(&path, error))?;
        let scale_factor = scale_factor.map_or(2, NonZeroU32::get);

        require("hidden_act", &config["vision_config"]["hidden_act"], &json!("gelu_pytorch_tanh"))?;
        // mtmd always takes these steps, and resizes with Lanczos's filter.
        for key in ["do_resize", "do_image_splitting", "do_rescale", "do_normalize"] {
            require(key, &settings[key], &json!(true))?;
        }
        require("resample", &settings["resample"], &json!(1))?;
        require("rescale_factor", &settings["rescale_factor"], &json!(1.0 / 255.0))?;
        let (side, patch, tile) =
            (encoder.image_size.get(), encoder.patch_size.get(), preprocessor.max_image_size.longest_edge);
        if tile.get() != side {
            return Err(unsupported(format!("tiles of {tile} pixels for an encoder of {side}")));
        }
        if !side.is_multiple_of(patch.saturating_mul(scale_factor))
            || !encoder.hidden_size.get().is_multiple_of(encoder.num_attention_heads.get())
        {
            return Err(corrupt(
                &path,
                "the encoder's patches must tile its image, and its heads must divide its width",
            ));
        }
        Ok(Self { encoder, preprocessor, scale_factor, n_out })
    }

    pub(super) fn describe(&self, header: &mut Header) {
        let Self { encoder, preprocessor, .. } = self;
        header.set("general.architecture", "clip");
        header.set("general.type", "mmproj");
        header.set("clip.has_vision_encoder", true);
        header.set("clip.projector_type", "idefics3");
        header.set("clip.use_gelu", true);
        for (key, value) in [
            ("embedding_length", encoder.hidden_size.get()),
            ("feed_forward_length", encoder.intermediate_size.get()),
            ("block_count", encoder.num_hidden_layers.get()),
            ("attention.head_count", encoder.num_attention_heads.get()),
            ("image_size", encoder.image_size.get()),
            ("patch_size", encoder.patch_size.get()),
            ("preproc_image_size", preprocessor.size.longest_edge.get()),
            ("projector.scale_factor", self.scale_factor),
            ("projection_dim", self.n_out),
        ] {
            header.set(&format!("clip.vision.{key}"), value);
        }
        header.set("clip.vision.attention.layer_norm_epsilon", encoder.layer_norm_eps);
        header.set("clip.vision.image_mean", preprocessor.image_mean.to_vec());
        header.set("clip.vision.image_std", preprocessor.image_std.to_vec());
    }

    /// Lists the projector's tensors. Fails unless the checkpoint holds exactly these under [`PREFIXES`], in the shapes
    /// that the configuration implies.
    pub(super) fn plan<'a>(&self, checkpoint: &'a Checkpoint) -> Result<Vec<PlannedTensor<'a>>> {
        use TensorType::{F16, F32};
        let Encoder { hidden_size, intermediate_size, image_size, patch_size, num_hidden_layers, .. } =
            self.encoder;
        let [width, n_ff, side, patch] =
            [hidden_size, intermediate_size, image_size, patch_size].map(|n| n.get() as usize);
        let [encoder, connector] = PREFIXES;

        let mut plan = Plan::new(checkpoint);
        let mut add_biased = |from: &str, to: &str, shape: &[usize], kind| {
            plan.add(format!("{encoder}{from}.weight"), format!("v.{to}.weight"), shape, kind, None)?;
            plan.add(format!("{encoder}{from}.bias"), format!("v.{to}.bias"), &shape[..1], F32, None)
        };
        add_biased("embeddings.patch_embedding", "patch_embd", &[width, 3, patch, patch], F32)?;
        for layer in 0..num_hidden_layers.get() {
            for (from, to, shape, kind) in [
                ("layer_norm1", "ln1", &[width][..], F32),
                ("self_attn.q_proj", "attn_q", &[width, width], F16),
                ("self_attn.k_proj", "attn_k", &[width, width], F16),
                ("self_attn.v_proj", "attn_v", &[width, width], F16),
                ("self_attn.out_proj", "attn_out", &[width, width], F16),
                ("layer_norm2", "ln2", &[width], F32),
                ("mlp.fc1", "ffn_up", &[n_ff, width], F16),
                ("mlp.fc2", "ffn_down", &[width, n_ff], F16),
            ] {
                add_biased(
                    &format!("encoder.layers.{layer}.{from}"),
                    &format!("blk.{layer}.{to}"),
                    shape,
                    kind,
                )?;
            }
        }
        add_biased("post_layernorm", "post_ln", &[width], F32)?;
        let positions = format!("{encoder}embeddings.position_embedding.weight");
        plan.add(positions, "v.position_embd.weight".into(), &[(side / patch).pow(2), width], F32, None)?;
        let shape = [self.n_out as usize, width.saturating_mul((self.scale_factor as usize).pow(2))];
        plan.add(
            format!("{connector}modality_projection.proj.weight"),
            "mm.model.fc.weight".into(),
            &shape,
            F16,
            None,
        )?;
        plan.finish(|name| !PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
    }
}
