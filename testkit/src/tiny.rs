//! Tiny GGUF models with random weights, of each kind of memory that llama.cpp has.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use ggml_sampler::gguf::{Header, TensorType, TokenType};

/// The tiny models' chat template.
pub const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const HEAD_SIZE: usize = 32;
const N_EXPERT: usize = 4;
const SSM_CONV: usize = 4;
const SSM_STATE: usize = 16;
const SSM_RANK: usize = 8;

/// A model's architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Arch {
    /// Llama.
    Dense,
    /// Gemma 2: every other layer sees [`Tiny::WINDOW`] tokens, and the logits are soft-capped.
    SlidingWindow,
    /// Mixtral: two of four experts.
    MixtureOfExperts,
    /// Mamba: recurrent, so it can't rewind.
    Mamba,
    /// Jamba: Mamba and attention layers in turn.
    Hybrid,
}

impl Arch {
    pub const ALL: [Self; 5] =
        [Self::Dense, Self::SlidingWindow, Self::MixtureOfExperts, Self::Mamba, Self::Hybrid];
}

/// A model's output layer. The last two are for [`Arch::Dense`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Output {
    /// It shares the embeddings.
    Tied,
    Separate,
    /// Granite's, whose logits are divided by this.
    Divided(i8),
    /// Qwen 2's, with a bias.
    Biased,
}

/// A model's tokenizer. Both spell any bytes, and fill up with words: ` a`, ` b`, … `aa`, `ab`, …
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Vocab {
    /// `<|endoftext|>` and `<|im_end|>` (ids 0 and 2) end generation, `<|im_start|>` is 1, and byte
    /// `b` is `3 + b`. No token starts a text.
    ByteLevel,
    /// `<unk>`, `<s>` and `</s>`, the bytes from id 3, then `<|im_start|>` and `<|im_end|>` (259 and
    /// 260). A text starts with `<s>` and a space.
    SentencePiece,
}

/// A random model whose logits have a standard deviation of about 3.
///
/// `Tiny::new(Arch::Dense).n_vocab(151_936).path()` writes it once, and returns the file.
#[derive(Debug, Clone, Hash)]
pub struct Tiny {
    arch: Arch,
    output: Output,
    vocab: Vocab,
    n_vocab: usize,
    n_embd: usize,
    n_layer: usize,
    seed: u64,
    chat_template: Option<String>,
    suppressed: Vec<i32>,
    controls: Vec<String>,
    user_defined: Vec<String>,
    short_rope_limit: Option<u32>,
    has_m_rope: bool,
}

impl Tiny {
    /// The window of [`Arch::SlidingWindow`].
    pub const WINDOW: usize = 16;
    /// The context length that the models declare.
    pub const N_CTX_TRAIN: usize = 4096;

    /// Two layers of width 64, and 1,024 byte-level tokens.
    pub fn new(arch: Arch) -> Self {
        Self {
            arch,
            output: Output::Tied,
            vocab: Vocab::ByteLevel,
            n_vocab: 1024,
            n_embd: 64,
            n_layer: 2,
            seed: 0,
            chat_template: Some(CHATML.to_owned()),
            suppressed: Vec::new(),
            controls: Vec::new(),
            user_defined: Vec::new(),
            short_rope_limit: None,
            has_m_rope: false,
        }
    }

    pub fn output(self, output: Output) -> Self {
        Self { output, ..self }
    }

    pub fn vocab(self, vocab: Vocab) -> Self {
        Self { vocab, ..self }
    }

    /// At least 260 for [`Vocab::ByteLevel`], and 356 for [`Vocab::SentencePiece`].
    pub fn n_vocab(self, n_vocab: usize) -> Self {
        Self { n_vocab, ..self }
    }

    /// `n_embd` is a multiple of 64.
    pub fn size(self, n_embd: usize, n_layer: usize) -> Self {
        Self { n_embd, n_layer, ..self }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub fn chat_template(self, template: Option<&str>) -> Self {
        Self { chat_template: template.map(str::to_owned), ..self }
    }

    /// Tokens that the file marks as never to be generated.
    pub fn suppress(self, tokens: &[u32]) -> Self {
        Self { suppressed: tokens.iter().map(|&token| token as i32).collect(), ..self }
    }

    /// More control tokens, before the words.
    pub fn controls(self, names: &[impl ToString]) -> Self {
        Self { controls: names.iter().map(ToString::to_string).collect(), ..self }
    }

    /// More tokens that are text, and that the tokenizer finds wherever they stand.
    pub fn user_defined(mut self, texts: &[impl ToString]) -> Self {
        self.user_defined.extend(texts.iter().map(ToString::to_string));
        self
    }

    /// LongRoPE, whose factors change for a context of over `limit` tokens. For a Llama.
    pub fn long_rope(self, limit: u32) -> Self {
        Self { short_rope_limit: Some(limit), ..self }
    }

    /// Qwen2-VL's positions, which have a row and a column too. For [`Arch::Dense`].
    pub fn m_rope(self) -> Self {
        Self { has_m_rope: true, ..self }
    }

    /// The model's file, which is kept beside the running program, for later runs.
    pub fn path(&self) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        (self, include_str!("tiny.rs"), include_str!("../../src/models/gguf.rs")).hash(&mut hasher);
        let dir = std::env::current_exe().unwrap().with_file_name("tiny-models");
        let path = dir.join(format!("tiny-{:?}-{:016x}.gguf", self.arch, hasher.finish()));
        if !path.exists() {
            fs::create_dir_all(&dir).unwrap();
            let partial = tempfile::NamedTempFile::new_in(&dir).unwrap().into_temp_path();
            self.write(&partial);
            partial.persist(&path).unwrap();
        }
        path
    }

    /// Writes the model to `path`.
    pub fn write(&self, path: &Path) {
        self.write_edited(path, |_| ());
    }

    /// The same, after `edit` has changed the header.
    pub fn write_edited(&self, path: &Path, edit: impl FnOnce(&mut Header)) {
        let mut header = Header::default();
        self.describe(&mut header);
        self.describe_tokenizer(&mut header);
        edit(&mut header);
        let tensors = self.tensors();
        tensors.0.iter().for_each(|(name, shape, _)| header.tensor(name, shape, TensorType::F32));

        let mut writer = header.write(BufWriter::new(File::create(path).unwrap())).unwrap();
        let mut state = self.seed;
        for (_, shape, fill) in &tensors.0 {
            for _ in 0..shape[1..].iter().product::<usize>() {
                let row: Vec<f32> = (0..shape[0]).map(|_| fill.value(uniform(&mut state))).collect();
                writer.append(bytemuck::cast_slice(&row)).unwrap();
            }
        }
        writer.finish().unwrap();
    }

    fn attends(&self, layer: usize) -> bool {
        match self.arch {
            Arch::Mamba => false,
            Arch::Hybrid => layer % 2 == 1,
            _ => true,
        }
    }

    fn describe(&self, header: &mut Header) {
        let name = match self.arch {
            Arch::Dense if self.has_m_rope => "qwen2vl",
            Arch::Dense if matches!(self.output, Output::Divided(_)) => "granite",
            Arch::Dense if self.output == Output::Biased => "qwen2",
            Arch::Dense | Arch::MixtureOfExperts => "llama",
            Arch::SlidingWindow => "gemma2",
            Arch::Mamba => "mamba",
            Arch::Hybrid => "jamba",
        };
        let n_head = if self.arch == Arch::Mamba { 0 } else { self.n_embd / HEAD_SIZE };
        let mut sizes = vec![
            ("context_length", Self::N_CTX_TRAIN),
            ("embedding_length", self.n_embd),
            ("block_count", self.n_layer),
            ("feed_forward_length", if self.arch == Arch::Mamba { 0 } else { 2 * self.n_embd }),
            ("attention.head_count", n_head),
        ];
        match self.arch {
            Arch::Dense => {}
            Arch::SlidingWindow => sizes.push(("attention.sliding_window", Self::WINDOW)),
            Arch::MixtureOfExperts => sizes.extend([("expert_count", N_EXPERT), ("expert_used_count", 2)]),
            Arch::Mamba | Arch::Hybrid => sizes.extend([
                ("ssm.conv_kernel", SSM_CONV),
                ("ssm.inner_size", 2 * self.n_embd),
                ("ssm.state_size", SSM_STATE),
                ("ssm.time_step_rank", SSM_RANK),
            ]),
        }
        header.set("general.architecture", name);
        if let Output::Divided(divisor) = self.output {
            header.set("granite.logit_scale", f32::from(divisor));
        }
        if let Some(limit) = self.short_rope_limit {
            header.set("llama.rope.scaling.type", "longrope");
            header.set("llama.rope.scaling.original_context_length", limit);
        }
        if self.has_m_rope {
            header.set("qwen2vl.rope.dimension_sections", vec![4, 6, 6, 0]);
        }
        header.set("general.name", "tiny");
        sizes.into_iter().for_each(|(key, size)| header.set(&format!("{name}.{key}"), size as u32));
        let n_head_kv =
            (0..self.n_layer).map(|layer| if self.attends(layer) { n_head as u32 / 2 } else { 0 });
        header.set(&format!("{name}.attention.head_count_kv"), n_head_kv.collect::<Vec<_>>());
        header.set(&format!("{name}.attention.layer_norm_rms_epsilon"), 1e-5f32);
    }

    fn describe_tokenizer(&self, header: &mut Header) {
        let control = |name: &str| (name.to_owned(), TokenType::Control);
        let mut tokens = Vec::new();
        let space = match self.vocab {
            Vocab::ByteLevel => {
                tokens.extend(["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(control));
                // Bytes that don't print stand for themselves as the characters from U+0100.
                let mut stand_ins = '\u{100}'..;
                tokens.extend((0..=255u8).map(|byte| match byte {
                    b'!'..=b'~' | 0xa1..=0xac | 0xae.. => (char::from(byte).into(), TokenType::Normal),
                    _ => (stand_ins.next().unwrap().into(), TokenType::Normal),
                }));
                'Ġ'
            }
            Vocab::SentencePiece => {
                tokens.extend([("<unk>".to_owned(), TokenType::Unknown), control("<s>"), control("</s>")]);
                tokens.extend((0..=255u8).map(|byte| (format!("<0x{byte:02X}>"), TokenType::Byte)));
                tokens.extend(["<|im_start|>", "<|im_end|>"].map(control));
                tokens.extend(('!'..='~').chain(['▁']).map(|c| (c.into(), TokenType::Normal)));
                '▁'
            }
        };
        tokens.extend(self.controls.iter().map(String::as_str).map(control));
        tokens.extend(self.user_defined.iter().map(|text| (text.clone(), TokenType::UserDefined)));
        assert!(tokens.len() <= self.n_vocab, "{:?} needs {} tokens", self.vocab, tokens.len());

        let mut merges = Vec::new();
        let mut stems: VecDeque<String> = [space].into_iter().chain('a'..='z').map(String::from).collect();
        while tokens.len() < self.n_vocab {
            let stem = stems.pop_front().unwrap();
            for letter in ('a'..='z').take(self.n_vocab - tokens.len()) {
                merges.push(format!("{stem} {letter}"));
                tokens.push((format!("{stem}{letter}"), TokenType::Normal));
                stems.push_back(format!("{stem}{letter}"));
            }
        }

        if self.vocab == Vocab::ByteLevel {
            header.set("tokenizer.ggml.model", "gpt2");
            header.set("tokenizer.ggml.pre", "smollm");
            header.set("tokenizer.ggml.merges", merges);
        } else {
            header.set("tokenizer.ggml.model", "llama");
            header.set("tokenizer.ggml.scores", (0..self.n_vocab).map(|id| -(id as f32)).collect::<Vec<_>>());
        }
        let (texts, types): (Vec<_>, Vec<_>) = tokens.into_iter().unzip();
        header.set("tokenizer.ggml.tokens", texts);
        header.set("tokenizer.ggml.token_type", types);
        header.set("tokenizer.ggml.bos_token_id", 1u32);
        header.set("tokenizer.ggml.eos_token_id", 2u32);
        if !self.suppressed.is_empty() {
            header.set("tokenizer.ggml.suppress_tokens", self.suppressed.clone());
        }
        if let Some(template) = &self.chat_template {
            header.set("tokenizer.chat_template", template.as_str());
        }
    }

    fn tensors(&self) -> Tensors {
        let (n_embd, n_ff, n_inner) = (self.n_embd, 2 * self.n_embd, 2 * self.n_embd);
        let mut all = Tensors(Vec::new());
        let deviation = 3.0 / (n_embd as f32).sqrt();
        all.add("token_embd.weight", &[n_embd, self.n_vocab], Fill::Deviation(deviation));
        // Where the output shares the embeddings, random signs keep a token from always predicting itself.
        all.add("output_norm.weight", &[n_embd], Fill::Deviation(1.0));
        if self.short_rope_limit.is_some() {
            all.add("rope_factors_short.weight", &[HEAD_SIZE / 2], Fill::Constant(1.0));
            all.add("rope_factors_long.weight", &[HEAD_SIZE / 2], Fill::Constant(4.0));
        }
        match self.output {
            Output::Separate => all.add("output.weight", &[n_embd, self.n_vocab], Fill::Deviation(deviation)),
            Output::Biased => all.add("output.bias", &[self.n_vocab], Fill::Deviation(1.0)),
            Output::Tied | Output::Divided(_) => {}
        }

        for layer in 0..self.n_layer {
            let name = |part: &str| format!("blk.{layer}.{part}");
            let mut norms = vec![("attn_norm", n_embd)];
            let mut matrices = Vec::new();
            if self.attends(layer) {
                matrices.extend(["attn_q", "attn_output"].map(|part| (part, vec![n_embd, n_embd])));
                matrices.extend(["attn_k", "attn_v"].map(|part| (part, vec![n_embd, n_embd / 2])));
            } else {
                matrices.extend([
                    ("ssm_in", vec![n_embd, 2 * n_inner]),
                    ("ssm_conv1d", vec![SSM_CONV, n_inner]),
                    ("ssm_x", vec![n_inner, SSM_RANK + 2 * SSM_STATE]),
                    ("ssm_dt", vec![SSM_RANK, n_inner]),
                    ("ssm_out", vec![n_inner, n_embd]),
                ]);
                all.add(&name("ssm_conv1d.bias"), &[n_inner], Fill::Deviation(0.1));
                all.add(&name("ssm_dt.bias"), &[n_inner], Fill::Constant(-1.0));
                all.add(&name("ssm_a"), &[SSM_STATE, n_inner], Fill::Constant(-0.5));
                all.add(&name("ssm_d"), &[n_inner], Fill::Constant(1.0));
                if self.arch == Arch::Hybrid {
                    norms.extend([
                        ("ssm_dt_norm", SSM_RANK),
                        ("ssm_b_norm", SSM_STATE),
                        ("ssm_c_norm", SSM_STATE),
                    ]);
                }
            }
            match self.arch {
                Arch::Mamba => {}
                Arch::MixtureOfExperts => matrices.extend([
                    ("ffn_gate_inp", vec![n_embd, N_EXPERT]),
                    ("ffn_gate_exps", vec![n_embd, n_ff, N_EXPERT]),
                    ("ffn_up_exps", vec![n_embd, n_ff, N_EXPERT]),
                    ("ffn_down_exps", vec![n_ff, n_embd, N_EXPERT]),
                ]),
                _ => matrices.extend([
                    ("ffn_gate", vec![n_embd, n_ff]),
                    ("ffn_up", vec![n_embd, n_ff]),
                    ("ffn_down", vec![n_ff, n_embd]),
                ]),
            }
            if self.arch != Arch::Mamba {
                norms.push(("ffn_norm", n_embd));
            }
            if self.arch == Arch::SlidingWindow {
                norms.extend([("post_attention_norm", n_embd), ("post_ffw_norm", n_embd)]);
            }
            for (part, len) in norms {
                all.add(&(name(part) + ".weight"), &[len], Fill::Constant(1.0));
            }
            for (part, shape) in matrices {
                all.add(&(name(part) + ".weight"), &shape, Fill::Deviation(1.0 / (shape[0] as f32).sqrt()));
            }
        }
        all
    }
}

struct Tensors(Vec<(String, Vec<usize>, Fill)>);

impl Tensors {
    fn add(&mut self, name: &str, shape: &[usize], fill: Fill) {
        self.0.push((name.to_owned(), shape.to_vec(), fill));
    }
}

enum Fill {
    Constant(f32),
    /// Uniform about zero, with this standard deviation.
    Deviation(f32),
}

impl Fill {
    fn value(&self, uniform: f32) -> f32 {
        match *self {
            Self::Constant(value) => value,
            Self::Deviation(deviation) => (uniform - 0.5) * 12f32.sqrt() * deviation,
        }
    }
}

/// The next number in `[0, 1)` from a 64-bit linear congruential generator.
pub fn uniform(state: &mut u64) -> f32 {
    *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    (*state >> 40) as f32 / (1 << 24) as f32
}
