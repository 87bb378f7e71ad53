//! Planning a GGUF's tensors from those of a checkpoint, and encoding them. `plan` lists a Llama's tensors, with their
//! names and types in the GGUF.

use std::collections::HashSet;

use super::checkpoint::{Checkpoint, StoredTensor};
use super::{Config, Quant, corrupt, quant, unsupported, vision};
use crate::Result;
use crate::models::gguf::{Header, TensorType};

/// About how many weights are in memory at once.
const CHUNK_LEN: usize = 1 << 18;

/// A tensor that the GGUF will hold, and the checkpoint's tensor that it is made from.
pub(super) struct PlannedTensor<'a> {
    source_name: String,
    source: &'a StoredTensor,
    name: String,
    kind: TensorType,
    /// The number of rows in one attention head, if RoPE rotates the tensor's output. The rows of each head are then
    /// reordered for ggml.
    rotary_head: Option<usize>,
}

/// Lists the language model's tensors. Fails unless the checkpoint holds exactly these, in the shapes that `config`
/// implies.
pub(super) fn plan<'a>(
    config: &Config,
    checkpoint: &'a Checkpoint,
    quant: Quant,
) -> Result<Vec<PlannedTensor<'a>>> {
    // The embeddings and the output matrix stay at 8 bits when the layers have 4.
    let (layer_type, embedding_type) = match quant {
        Quant::F16 => (TensorType::F16, TensorType::F16),
        Quant::Q8_0 => (TensorType::Q8_0, TensorType::Q8_0),
        Quant::Q4_0 => (TensorType::Q4_0, TensorType::Q8_0),
    };
    let (n_embd, n_ff) = (config.hidden_size.get() as usize, config.intermediate_size.get() as usize);
    let (n_vocab, head) = (config.vocab_size.get() as usize, config.head_dim() as usize);
    let (n_q, n_kv) = (head * config.num_attention_heads.get() as usize, head * config.n_head_kv() as usize);

    let root = if config.has_vision { "model.text_model" } else { "model" };
    let mut plan = Plan::new(checkpoint);
    plan.add(
        format!("{root}.embed_tokens.weight"),
        "token_embd.weight".into(),
        &[n_vocab, n_embd],
        embedding_type,
        None,
    )?;
    for layer in 0..config.num_hidden_layers.get() {
        let source = |part: &str, role: &str| format!("{root}.layers.{layer}.{part}.{role}");
        let name = |part: &str, role: &str| format!("blk.{layer}.{part}.{role}");
        for (from, to) in [("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm")] {
            plan.add(source(from, "weight"), name(to, "weight"), &[n_embd], TensorType::F32, None)?;
        }
        for (from, to, n_out, n_in, rotary_head) in [
            ("self_attn.q_proj", "attn_q", n_q, n_embd, Some(head)),
            ("self_attn.k_proj", "attn_k", n_kv, n_embd, Some(head)),
            ("self_attn.v_proj", "attn_v", n_kv, n_embd, None),
            ("self_attn.o_proj", "attn_output", n_embd, n_q, None),
            ("mlp.gate_proj", "ffn_gate", n_ff, n_embd, None),
            ("mlp.up_proj", "ffn_up", n_ff, n_embd, None),
            ("mlp.down_proj", "ffn_down", n_embd, n_ff, None),
        ] {
            plan.add(source(from, "weight"), name(to, "weight"), &[n_out, n_in], layer_type, rotary_head)?;
            if checkpoint.tensors.contains_key(&source(from, "bias")) {
                plan.add(source(from, "bias"), name(to, "bias"), &[n_out], TensorType::F32, rotary_head)?;
            }
        }
    }
    plan.add(format!("{root}.norm.weight"), "output_norm.weight".into(), &[n_embd], TensorType::F32, None)?;
    if !config.tie_word_embeddings {
        plan.add("lm_head.weight".into(), "output.weight".into(), &[n_vocab, n_embd], embedding_type, None)?;
    }

    // Some tensors can be left out: a tied output matrix repeats the embeddings, and old checkpoints store RoPE's
    // frequencies, which llama.cpp computes.
    let is_derived = |name: &str| name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq");
    let belongs_to_projector =
        |name: &str| config.has_vision && vision::PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    plan.finish(|name| is_derived(name) || belongs_to_projector(name))
}

/// Collects a GGUF's tensors, and checks each against the checkpoint.
pub(super) struct Plan<'a> {
    checkpoint: &'a Checkpoint,
    weights: Vec<PlannedTensor<'a>>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, weights: Vec::new() }
    }

    /// Adds the checkpoint's tensor `source_name` under `name`. `shape` is the shape that it must have, outermost
    /// first. It is stored as F16 if its rows are not whole blocks of `kind`.
    pub(super) fn add(
        &mut self,
        source_name: String,
        name: String,
        shape: &[usize],
        mut kind: TensorType,
        rotary_head: Option<usize>,
    ) -> Result<()> {
        let Some(source) = self.checkpoint.tensors.get(&source_name) else {
            return Err(corrupt(&self.checkpoint.dir, format!("the tensor {source_name} is missing")));
        };
        if source.shape != shape {
            let reason =
                format!("{source_name} has shape {:?}, and config.json implies {shape:?}", source.shape);
            return Err(corrupt(&source.file, reason));
        }
        if !shape[shape.len() - 1].is_multiple_of(kind.block().0) {
            tracing::warn!("{source_name} is stored as F16: {kind:?} needs rows of a multiple of 32 weights");
            kind = TensorType::F16;
        }
        self.weights.push(PlannedTensor { source_name, source, name, kind, rotary_head });
        Ok(())
    }

    /// Returns the tensors. Fails if the checkpoint has one that was not added, unless `is_spare` is true of its name.
    pub(super) fn finish(self, is_spare: impl Fn(&str) -> bool) -> Result<Vec<PlannedTensor<'a>>> {
        let used: HashSet<_> = self.weights.iter().map(|weight| &weight.source_name).collect();
        match self.checkpoint.tensors.keys().find(|name| !used.contains(name) && !is_spare(name)) {
            Some(name) => Err(unsupported(format!("the tensor {name}"))),
            None => Ok(self.weights),
        }
    }
}

impl PlannedTensor<'_> {
    /// The number of weights.
    pub fn len(&self) -> u64 {
        self.source.shape.iter().map(|&n| n as u64).product()
    }

    pub fn declare(&self, header: &mut Header) {
        let shape: Vec<_> = self.source.shape.iter().rev().copied().collect();
        header.tensor(&self.name, &shape, self.kind);
    }

    /// Reads and encodes the tensor a chunk at a time. `write` gets each chunk's bytes, and the number of weights in
    /// it.
    pub fn encode(&self, mut write: impl FnMut(&[u8], usize) -> Result<()>) -> Result<()> {
        let row_len = self.source.shape.get(1).copied().unwrap_or(1);
        let chunk_rows = self.rotary_head.unwrap_or(CHUNK_LEN.div_ceil(row_len));
        let limit = if self.kind == TensorType::F32 { f32::MAX } else { half::f16::MAX.to_f32() };
        let mut encoded = Vec::new();
        self.source.read(chunk_rows * row_len, |values| {
            if let Some(value) = values.iter().find(|value| value.is_nan() || value.abs() > limit) {
                let reason =
                    format!("{} holds {value}, and weights must lie within ±{limit}", self.source_name);
                return Err(corrupt(&self.source.file, reason));
            }
            encoded.clear();
            if self.rotary_head.is_some() {
                // The chunk is one head. RoPE in transformers pairs each row of the head's first half with one of its
                // second half, while ggml pairs neighbouring rows. So the halves are interleaved.
                let (first, second) = values.split_at(values.len() / 2);
                for (a, b) in first.chunks(row_len).zip(second.chunks(row_len)) {
                    quant::encode(a, self.kind, &mut encoded);
                    quant::encode(b, self.kind, &mut encoded);
                }
            } else {
                quant::encode(values, self.kind, &mut encoded);
            }
            write(&encoded, values.len())
        })
    }
}
