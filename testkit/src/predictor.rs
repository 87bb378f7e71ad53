//! Tiny GGUF models that have a multi-token-prediction (MTP) layer, some of which is right by construction.

use std::io::BufWriter;

use ggml_sampler::gguf::{Header, TensorType, TokenType};
use tempfile::{NamedTempFile, TempPath};

use crate::uniform;

const N_EMBD: usize = 64;
const HEAD_SIZE: usize = 32;
/// Three control tokens, the bytes, and `aa`, into which a prompt can heal.
const N_VOCAB: usize = 260;
/// The layers before the MTP layer.
const N_LAYER: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Family {
    /// GLM-4.5: attention and experts.
    Glm,
    /// Qwen3.5: a recurrent layer, and then one with attention.
    Qwen,
}

/// What the MTP layer is like. Unless it is random, the main layers add nothing to a token's embedding.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Layer {
    Random,
    /// It passes on the token's embedding, and so has the target's logits.
    Right,
    /// The same, but its attention adds something, so that its drafts depend on all that it has read.
    Blurred,
    /// The target counts through tokens 3 to 66, over and over. The layer is blind to its token, and counts on from
    /// the hidden state that it is given.
    Counting,
}

#[derive(Debug, Clone, Copy)]
pub struct Predictor(pub Family, pub Layer);

impl Predictor {
    pub fn write(self) -> TempPath {
        self.write_layers(0)
    }

    /// A file with just the MTP layer, the embeddings and the head.
    pub fn write_sidecar(self) -> TempPath {
        self.write_layers(N_LAYER)
    }

    fn write_layers(self, first: usize) -> TempPath {
        let mut tensors = vec![
            ("token_embd.weight".to_owned(), vec![N_EMBD, N_VOCAB]),
            ("output_norm.weight".to_owned(), vec![N_EMBD]),
            ("output.weight".to_owned(), vec![N_EMBD, N_VOCAB]),
        ];
        for layer in first..=N_LAYER {
            let parts = self.parts(layer).into_iter();
            tensors.extend(parts.map(|(part, shape)| (format!("blk.{layer}.{part}"), shape)));
        }
        let mut header = self.header();
        tensors.iter().for_each(|(name, shape)| header.tensor(name, shape, TensorType::F32));
        let (file, path) = NamedTempFile::new().unwrap().into_parts();
        let mut writer = header.write(BufWriter::new(file)).unwrap();
        for (name, shape) in &tensors {
            let mut state = name.bytes().fold(0, |hash: u64, byte| hash.wrapping_mul(131) ^ u64::from(byte));
            for row in 0..shape[1..].iter().product() {
                let mut random = || (uniform(&mut state) - 0.5) * (12.0 / shape[0] as f32).sqrt();
                let values: Vec<_> =
                    (0..shape[0]).map(|column| self.weight(name, row, column, random())).collect();
                writer.append(bytemuck::cast_slice(&values)).unwrap();
            }
        }
        writer.finish().unwrap();
        path
    }

    fn weight(self, name: &str, row: usize, column: usize, random: f32) -> f32 {
        let is_added = ["attn_output", "ssm_out", "ffn_down"].iter().any(|part| name.contains(part));
        let one_if = |condition| f32::from(u8::from(condition));
        let number = row.checked_sub(3).filter(|&number| number < N_EMBD);
        match (self.1, name) {
            _ if name.ends_with("norm.weight") => 1.0,
            _ if name.ends_with("ssm_a") => -0.5,
            (Layer::Counting, "token_embd.weight") => one_if(number == Some(column)),
            (Layer::Counting, "output.weight") => one_if(number == Some((column + 1) % N_EMBD)),
            (_, "output.weight") => 3.0 * random,
            (Layer::Random, _) => random,
            // Its input is the token's embedding, and then the hidden state.
            (Layer::Counting, "blk.2.nextn.eh_proj.weight") => {
                one_if(column == N_EMBD + (row + N_EMBD - 1) % N_EMBD)
            }
            (Layer::Blurred, "blk.2.nextn.eh_proj.weight") => one_if(column == row) + 0.2 * random,
            (_, "blk.2.nextn.eh_proj.weight") => one_if(column == row),
            (Layer::Blurred, "blk.2.attn_output.weight") => random,
            _ if is_added => 0.0,
            _ => random,
        }
    }

    fn header(self) -> Header {
        let (architecture, own_sizes): (_, &[_]) = match self.0 {
            Family::Glm => (
                "glm4moe",
                &[
                    ("expert_count", 4),
                    ("expert_used_count", 2),
                    ("expert_shared_count", 1),
                    ("expert_feed_forward_length", N_EMBD),
                ],
            ),
            Family::Qwen => (
                "qwen35",
                &[
                    ("full_attention_interval", 2),
                    ("ssm.conv_kernel", 4),
                    ("ssm.inner_size", N_EMBD),
                    ("ssm.state_size", HEAD_SIZE),
                    ("ssm.time_step_rank", 2),
                    ("ssm.group_count", 2),
                ],
            ),
        };
        let sizes = [
            ("context_length", 4096),
            ("embedding_length", N_EMBD),
            ("feed_forward_length", N_EMBD),
            ("block_count", N_LAYER + 1),
            ("nextn_predict_layers", 1),
            ("attention.head_count", 2),
            ("attention.head_count_kv", 2),
        ];
        let (mut header, key) = (Header::default(), |name: &str| format!("{architecture}.{name}"));
        header.set("general.architecture", architecture);
        sizes.iter().chain(own_sizes).for_each(|&(name, size)| header.set(&key(name), size as u32));
        header.set(&key("attention.layer_norm_rms_epsilon"), 1e-9f32);
        if self.0 == Family::Qwen {
            header.set(&key("rope.dimension_sections"), vec![6, 5, 5, 0]);
        }
        let controls =
            // The first two also mark an image.
["<|vision_start|>", "<|vision_end|>", "</s>"].map(|text| (text, TokenType::Control));
        let bytes = (0..=255u8).map(|byte| (format!("<0x{byte:02X}>"), TokenType::Byte));
        let (texts, types): (Vec<_>, Vec<_>) = controls
            .map(|(text, kind)| (text.to_owned(), kind))
            .into_iter()
            .chain(bytes)
            .chain([("aa".to_owned(), TokenType::Normal)])
            .unzip();
        header.set("tokenizer.ggml.model", "llama");
        header.set("tokenizer.ggml.tokens", texts);
        header.set("tokenizer.ggml.token_type", types);
        header
    }

    /// The names and shapes of a layer's tensors.
    fn parts(self, layer: usize) -> Vec<(String, Vec<usize>)> {
        let mut parts = Vec::new();
        let mut add = |names: &[&str], shape: &[usize]| {
            let whole = |name: &str| {
                if name.ends_with("bias") || name == "ssm_a" { name.into() } else { format!("{name}.weight") }
            };
            parts.extend(names.iter().map(|name| (whole(name), shape.to_vec())));
        };
        let square = [N_EMBD, N_EMBD];
        add(&["attn_norm", "post_attention_norm"], &[N_EMBD]);
        match (self.0, layer) {
            (Family::Glm, _) => {
                add(&["attn_q", "attn_k", "attn_v", "attn_output"], &square);
                add(&["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"], &square);
                add(&["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"], &[N_EMBD, N_EMBD, 4]);
                add(&["ffn_gate_inp"], &[N_EMBD, 4]);
                add(&["exp_probs_b.bias"], &[4]);
            }
            (Family::Qwen, 0) => {
                add(&["attn_gate", "ssm_out", "ffn_gate", "ffn_up", "ffn_down"], &square);
                add(&["attn_qkv"], &[N_EMBD, 3 * N_EMBD]);
                add(&["ssm_conv1d"], &[4, 3 * N_EMBD]);
                add(&["ssm_alpha", "ssm_beta"], &[N_EMBD, 2]);
                add(&["ssm_dt.bias", "ssm_a"], &[2]);
                add(&["ssm_norm"], &[HEAD_SIZE]);
            }
            (Family::Qwen, _) => {
                add(&["attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], &square);
                add(&["attn_q"], &[N_EMBD, 2 * N_EMBD]);
                add(&["attn_q_norm", "attn_k_norm"], &[HEAD_SIZE]);
            }
        }
        if layer == N_LAYER {
            add(&["nextn.enorm", "nextn.hnorm"], &[N_EMBD]);
            add(&["nextn.eh_proj"], &[2 * N_EMBD, N_EMBD]);
        }
        parts
    }
}
