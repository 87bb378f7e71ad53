//! A tiny Llama as Hugging Face publishes one.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::uniform;

pub const N_VOCAB: usize = 272;

pub struct Checkpoint {
    pub config: Value,
    pub tokenizer: Value,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub n_shards: usize,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self::new()
    }
}

impl Checkpoint {
    /// Two layers with grouped-query attention, biases and an output matrix of its own, and a
    /// SentencePiece-style tokenizer that leaves the last ids as padding.
    pub fn new() -> Self {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": N_VOCAB,
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
            "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-5, "rope_theta": 500.0,
            "attention_bias": true, "tie_word_embeddings": false, "bos_token_id": 1, "eos_token_id": 2,
        });

        let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
        let words = ["▁", "a", "b", "c", "ab", "bc", "▁a"].map(String::from);
        let texts = ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(bytes).chain(words);
        let added = |id: u32, content: &str, special: bool| {
            json!({"id": id, "content": content, "special": special, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        };
        let single =
            json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let tokenizer = json!({
            "added_tokens": [added(0, "<unk>", true), added(1, "<s>", true), added(2, "</s>", true), added(266, "<tool>", false)],
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ]},
            "post_processor": {"type": "TemplateProcessing", "single": single, "pair": single,
                               "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
            "model": {
                "type": "BPE", "byte_fallback": true, "unk_token": "<unk>",
                "vocab": texts.zip(0..).collect::<BTreeMap<_, u32>>(), "merges": ["b c", "a b", "▁ a"],
            },
        });

        let mut shapes = vec![
            ("model.embed_tokens.weight".to_owned(), vec![N_VOCAB, 64]),
            ("model.norm.weight".to_owned(), vec![64]),
            ("lm_head.weight".to_owned(), vec![N_VOCAB, 64]),
        ];
        for layer in 0..2 {
            let mut add = |name: &str, shape: &[usize]| {
                shapes.push((format!("model.layers.{layer}.{name}"), shape.to_vec()))
            };
            add("input_layernorm.weight", &[64]);
            add("post_attention_layernorm.weight", &[64]);
            for (part, n_out) in [("q", 64), ("k", 32), ("v", 32), ("o", 64)] {
                add(&format!("self_attn.{part}_proj.weight"), &[n_out, 64]);
                add(&format!("self_attn.{part}_proj.bias"), &[n_out]);
            }
            add("mlp.gate_proj.weight", &[96, 64]);
            add("mlp.up_proj.weight", &[96, 64]);
            add("mlp.down_proj.weight", &[64, 96]);
        }
        let mut state = 1;
        let tensors = shapes.into_iter().map(|(name, shape)| {
            let mean = if name.contains("norm") { 1.0 } else { 0.0 };
            let values =
                (0..shape.iter().product()).map(|_| mean + (uniform(&mut state) - 0.5) * 0.6).collect();
            (name, (shape, values))
        });
        Self { config, tokenizer, tensors: tensors.collect(), n_shards: 1 }
    }

    /// The same language model within SmolVLM, with an encoder of one layer for tiles of 16 pixels.
    pub fn with_vision(mut self) -> Self {
        let vision = json!({
            "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2,
            "image_size": 16, "patch_size": 4,
        });
        self.config = json!({"model_type": "idefics3", "scale_factor": 2, "text_config": self.config, "vision_config": vision});
        self.tensors = self
            .tensors
            .into_iter()
            .map(|(name, tensor)| (name.replace("model.", "model.text_model."), tensor))
            .collect();
        let mut add = |name: String, shape: &[usize]| {
            self.tensors.insert(name, (shape.to_vec(), vec![0.1; shape.iter().product()]))
        };
        let attention = ["q", "k", "v", "out"]
            .map(|part| (format!("encoder.layers.0.self_attn.{part}_proj"), &[32, 32][..]));
        let others = [
            ("embeddings.patch_embedding", &[32, 3, 4, 4][..]),
            ("encoder.layers.0.layer_norm1", &[32]),
            ("encoder.layers.0.layer_norm2", &[32]),
            ("encoder.layers.0.mlp.fc1", &[48, 32]),
            ("encoder.layers.0.mlp.fc2", &[32, 48]),
            ("post_layernorm", &[32]),
        ];
        for (name, shape) in attention.into_iter().chain(others.map(|(name, shape)| (name.to_owned(), shape)))
        {
            add(format!("model.vision_model.{name}.weight"), shape);
            add(format!("model.vision_model.{name}.bias"), &shape[..1]);
        }
        add("model.vision_model.embeddings.position_embedding.weight".into(), &[16, 32]);
        add("model.connector.modality_projection.proj.weight".into(), &[64, 128]);
        self
    }

    /// The repository's files, by name.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::from([
            ("config.json".to_owned(), self.config.to_string().into_bytes()),
            ("tokenizer.json".to_owned(), self.tokenizer.to_string().into_bytes()),
            ("chat_template.jinja".to_owned(), b"{{ messages[0].content }}".to_vec()),
        ]);
        if self.config.get("vision_config").is_some() {
            let [size, tile] = [32, 16].map(|side| json!({"longest_edge": side}));
            let settings = json!({"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5], "size": size, "max_image_size": tile});
            files.insert("preprocessor_config.json".into(), settings.to_string().into_bytes());
            files.insert("generation_config.json".into(), br#"{"eos_token_id": 2}"#.into());
        }
        let mut weight_map = BTreeMap::new();
        for shard in 0..self.n_shards {
            let file = match self.n_shards {
                1 => "model.safetensors".to_owned(),
                count => format!("model-{:05}-of-{count:05}.safetensors", shard + 1),
            };
            let views =
                self.tensors.iter().skip(shard).step_by(self.n_shards).map(|(name, (shape, values))| {
                    weight_map.insert(name, file.clone());
                    (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
                });
            let bytes = safetensors::serialize(views, None).unwrap();
            files.insert(file, bytes);
        }
        if self.n_shards > 1 {
            let index = json!({"weight_map": weight_map}).to_string();
            files.insert("model.safetensors.index.json".to_owned(), index.into_bytes());
        }
        files
    }

    pub fn write(&self, dir: &Path) {
        std::fs::create_dir_all(dir).unwrap();
        self.files().iter().for_each(|(name, bytes)| std::fs::write(dir.join(name), bytes).unwrap());
    }
}
