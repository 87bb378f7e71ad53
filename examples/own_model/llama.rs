//! A Llama decoder on the safe graph layer.

use std::path::Path;

use ggml_sampler::graph::{Buffer, Gguf, KvCache, Rope, RopePairs, Tensor, Weights};
use ggml_sampler::{Device, Error, Forward, Limits, Pass, Result, Step, Vocabulary};

use super::cells::Cells;

pub struct Llama {
    device: Device,
    vocabulary: Option<Vocabulary>,
    embeddings: Weights,
    layers: Vec<Layer>,
    output_norm: Weights,
    output: Weights,
    head_size: usize,
    epsilon: f32,
    rope: Rope,
    /// Its sizes come from the context.
    memory: Option<Memory>,
}

struct Layer {
    attention_norm: Weights,
    query: Weights,
    key: Weights,
    value: Weights,
    attention_output: Weights,
    mlp_norm: Weights,
    gate: Weights,
    up: Weights,
    down: Weights,
}

struct Memory {
    caches: Vec<KvCache>,
    cells: Cells,
    /// A step's inputs, beyond the tokens and positions that the context writes.
    new_cells: Buffer,
    mask: Buffer,
}

impl Llama {
    /// Copies a GGUF's weights to a device. Only text and grammars need the vocabulary.
    pub fn load(path: &Path, device: &Device, vocabulary: Option<Vocabulary>) -> Result<Self> {
        let file = Gguf::open(path)?;
        let architecture: String = file.require("general.architecture")?;
        if architecture != "llama" {
            return Err(Error::invalid("architecture", architecture, "must be llama"));
        }
        let scaling = file.get::<String>("llama.rope.scaling.type")?;
        let factor = file.get::<f32>("llama.rope.scaling.factor")?.or(file.get("llama.rope.scale_linear")?);
        let is_scaled =
            scaling.map_or(factor.is_some_and(|factor| factor != 1.0), |scaling| scaling != "none");
        if is_scaled || file.has_tensor("blk.0.attn_q.bias") {
            return Err(Error::Unsupported("this decoder has no biases, and no linear or YaRN scaling"));
        }
        let weights = |name: &str| file.weights(device, &format!("{name}.weight"));
        let optional = |name| file.has_tensor(&format!("{name}.weight")).then(|| weights(name)).transpose();
        let layer = |i| {
            let weights = |name| weights(&format!("blk.{i}.{name}"));
            Ok(Layer {
                attention_norm: weights("attn_norm")?,
                query: weights("attn_q")?,
                key: weights("attn_k")?,
                value: weights("attn_v")?,
                attention_output: weights("attn_output")?,
                mlp_norm: weights("ffn_norm")?,
                gate: weights("ffn_gate")?,
                up: weights("ffn_up")?,
                down: weights("ffn_down")?,
            })
        };

        let embeddings = weights("token_embd")?;
        let n_heads = file.require::<usize>("llama.attention.head_count")?.max(1);
        let head_size = file.get("llama.attention.key_length")?.unwrap_or(embeddings.shape()[0] / n_heads);
        let n_turned = file.get("llama.rope.dimension_count")?.unwrap_or(head_size);
        let base = file.get("llama.rope.freq_base")?.unwrap_or(10_000.0);
        Ok(Self {
            layers: (0..file.require::<usize>("llama.block_count")?).map(layer).collect::<Result<_>>()?,
            output_norm: weights("output_norm")?,
            output: optional("output")?.unwrap_or_else(|| embeddings.clone()),
            epsilon: file.require("llama.attention.layer_norm_rms_epsilon")?,
            rope: Rope::new(RopePairs::Adjacent, n_turned, base).divisors(optional("rope_freqs")?),
            head_size: head_size.max(1),
            device: device.clone(),
            memory: None,
            embeddings,
            vocabulary,
        })
    }

    fn norm<'g>(&self, x: Tensor<'g>, weights: &Weights) -> Tensor<'g> {
        x.rms_norm(self.epsilon) * x.graph().constant(weights)
    }

    /// `[head_size, n_heads, n_tokens]`.
    fn heads<'g>(&self, x: Tensor<'g>, weights: &Weights) -> Tensor<'g> {
        x.linear(weights).reshape([self.head_size, weights.shape()[1] / self.head_size, x.n_rows()])
    }

    fn memory(&mut self) -> &mut Memory {
        self.memory.as_mut().expect("a context reserves its model first")
    }
}

impl Forward for Llama {
    fn device(&self) -> &Device {
        &self.device
    }

    fn n_logits(&self) -> usize {
        self.output.shape()[1]
    }

    fn vocabulary(&self) -> Option<&Vocabulary> {
        self.vocabulary.as_ref()
    }

    fn n_nodes(&self) -> usize {
        16 + 32 * self.layers.len()
    }

    fn reserve(&mut self, limits: &mut Limits) -> Result<()> {
        let cache = |(i, layer): (usize, &Layer)| {
            let shape = [self.head_size, layer.key.shape()[1] / self.head_size, limits.n_ctx];
            KvCache::new(&self.device, &format!("cache.{i}"), shape)
        };
        self.memory = Some(Memory {
            caches: self.layers.iter().enumerate().map(cache).collect::<Result<_>>()?,
            cells: Cells::new(limits.n_ctx, limits.n_seq_max),
            new_cells: Buffer::new(&self.device, "cells", [1, limits.n_batch])?,
            mask: Buffer::new(&self.device, "mask", [limits.n_ctx, limits.n_batch])?,
        });
        Ok(())
    }

    fn build<'g>(&'g self, pass: &Pass<'g>) {
        let (graph, n_tokens) = (pass.graph(), pass.n_tokens());
        let memory = self.memory.as_ref().expect("a context reserves its model first");
        let cells = graph.load(&memory.new_cells, [1, n_tokens]).to_index(pass.limits().n_ctx);
        let mask = graph.load(&memory.mask, [pass.extent(), n_tokens]).to_mask();
        let (positions, scale) = (pass.positions(), (self.head_size as f32).sqrt().recip());

        let mut x = graph.lookup(&self.embeddings, pass.tokens());
        for (i, (layer, cache)) in self.layers.iter().zip(&memory.caches).enumerate() {
            x = graph.scope(&format!("attention.{i}"), || {
                let h = self.norm(x, &layer.attention_norm);
                let queries = self.heads(h, &layer.query).rope(positions, &self.rope);
                let keys = self.heads(h, &layer.key).rope(positions, &self.rope);
                cache.store(cells, keys, self.heads(h, &layer.value));
                cache.attend(queries, mask, scale).linear(&layer.attention_output) + x
            });
            x = graph.scope(&format!("mlp.{i}"), || {
                let h = self.norm(x, &layer.mlp_norm);
                h.linear(&layer.gate).swiglu(h.linear(&layer.up)).linear(&layer.down) + x
            });
        }
        let x = self.norm(x.select_rows(pass.outputs()), &self.output_norm);
        pass.sample(x.linear(&self.output).named("logits"));
    }

    fn write(&mut self, step: &Step<'_>) -> Result<usize> {
        let memory = self.memory();
        let placement = memory.cells.place(step)?;
        memory.new_cells.write(0, &placement.cells)?;
        memory.mask.write(0, &placement.mask)?;
        Ok(placement.extent)
    }

    fn truncate(&mut self, seq: usize, len: usize) -> usize {
        self.memory().cells.truncate(seq, len);
        len
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        self.memory().cells.fork(from, to);
        Ok(())
    }

    // `write` looks at no token's id, so it can run before the token is drawn.
    fn can_queue(&self) -> bool {
        true
    }
}
