//! What goes with a tiny model: random LoRA adapters, random projectors, and pictures.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use ggml_sampler::gguf::{Header, TensorType};
use ggml_sampler::{Adapter, Image, Model, Projector, ProjectorParams};
use tempfile::{NamedTempFile, TempPath};

use crate::{Arch, Output, Tiny, uniform};

/// The width of a tiny model.
pub const WIDTH: usize = 64;

/// A name, a shape and values.
pub type Tensor = (String, Vec<usize>, Vec<f32>);

/// The tensors of a GGUF file, in F32.
#[derive(Clone, Default)]
pub struct Tensors(pub Vec<Tensor>);

impl Tensors {
    /// Adds values from `-scale` to `scale`.
    fn random(&mut self, name: &str, shape: &[usize], scale: f32, state: &mut u64) {
        let values = (0..shape.iter().product()).map(|_| (2.0 * uniform(state) - 1.0) * scale).collect();
        self.0.push((name.to_owned(), shape.to_vec(), values));
    }

    fn write(&self, mut header: Header) -> TempPath {
        let path = NamedTempFile::with_suffix(".gguf").unwrap().into_temp_path();
        self.0.iter().for_each(|(name, shape, _)| header.tensor(name, shape, TensorType::F32));
        let mut writer = header.write(BufWriter::new(File::create(&path).unwrap())).unwrap();
        self.0.iter().for_each(|(.., values)| writer.append(bytemuck::cast_slice(values)).unwrap());
        writer.finish().unwrap();
        path
    }
}

/// A random adapter.
#[derive(Clone)]
pub struct Lora {
    pub rank: usize,
    pub tensors: Tensors,
    state: u64,
}

impl Lora {
    pub const ALPHA: f32 = 8.0;

    pub fn empty(seed: u64, rank: usize) -> Self {
        Self { rank, tensors: Tensors::default(), state: seed }
    }

    /// For some matrices of a tiny model's first layer.
    pub fn new(seed: u64, rank: usize) -> Self {
        Self::empty(seed, rank)
            .on("blk.0.attn_q.weight", [WIDTH, WIDTH])
            .on("blk.0.attn_v.weight", [WIDTH, WIDTH / 2])
            .on("blk.0.ffn_down.weight", [2 * WIDTH, WIDTH])
    }

    /// Also changes a matrix of this shape.
    pub fn on(mut self, name: &str, [n_in, n_out]: [usize; 2]) -> Self {
        let rank = self.rank;
        let shapes = if name == "token_embd.weight" {
            [[rank, n_out], [rank, n_in]]
        } else {
            [[n_in, rank], [rank, n_out]]
        };
        for (ending, shape) in ["a", "b"].into_iter().zip(shapes) {
            self.tensors.random(&format!("{name}.lora_{ending}"), &shape, 0.2, &mut self.state);
        }
        self
    }

    /// Adds its change to the weights called `name`, if it has one.
    pub fn merge(&self, name: &str, scale: f32, weights: &mut [f32]) {
        let factor =
            |ending| self.tensors.0.iter().find(|(other, ..)| *other == format!("{name}.lora_{ending}"));
        let (Some((_, a_shape, a)), Some((_, b_shape, b)), rank) = (factor("a"), factor("b"), self.rank)
        else {
            return;
        };
        let is_embedding = name == "token_embd.weight";
        let n_in = if is_embedding { b_shape[1] } else { a_shape[0] };
        for (index, weight) in weights.iter_mut().enumerate() {
            let (row, column) = (index / n_in, index % n_in);
            let term = |r| {
                if is_embedding {
                    a[row * rank + r] * b[column * rank + r]
                } else {
                    b[row * rank + r] * a[r * n_in + column]
                }
            };
            *weight += scale * Self::ALPHA / rank as f32 * (0..rank).map(term).sum::<f32>();
        }
    }

    /// Writes it for a Llama, after `edit` has changed the header.
    pub fn write_edited(&self, edit: impl FnOnce(&mut Header)) -> TempPath {
        let mut header = Header::default();
        header.set("general.architecture", "llama");
        header.set("general.type", "adapter");
        header.set("adapter.type", "lora");
        header.set("adapter.lora.alpha", Self::ALPHA);
        edit(&mut header);
        self.tensors.write(header)
    }

    pub fn write(&self) -> TempPath {
        self.write_edited(|_| ())
    }

    pub fn load(&self, model: &Model) -> Adapter {
        let architecture = model.metadata("general.architecture").unwrap();
        Adapter::load(model, self.write_edited(|header| header.set("general.architecture", architecture)))
            .unwrap()
    }
}

/// The ways in which models read an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sight {
    /// SmolVLM's: up to four tiles and an overview, of 4 embeddings each, with markers between them.
    Tiles,
    /// Qwen2-VL's: one grid of embeddings under M-RoPE, with one for every 16 by 16 pixels.
    Grid,
    /// Gemma 3's: 16 embeddings that all see each other, in a model with a sliding window.
    Whole,
}

impl Sight {
    pub const ALL: [Self; 3] = [Self::Tiles, Self::Grid, Self::Whole];

    /// A model that has the tokens which mark such images.
    pub fn tiny(self) -> Tiny {
        let tiny = match self {
            Self::Tiles => Tiny::new(Arch::Dense).output(Output::Separate),
            Self::Grid => Tiny::new(Arch::Dense).m_rope(),
            Self::Whole => Tiny::new(Arch::SlidingWindow),
        };
        tiny.controls(self.markers()).user_defined(&["\n\n"])
    }

    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Tiles => &[
                "<fake_token_around_image>",
                "<global-img>",
                "<row_1_col_1>",
                "<row_1_col_2>",
                "<row_2_col_1>",
                "<row_2_col_2>",
            ],
            Self::Grid => &["<|vision_start|>", "<|vision_end|>"],
            Self::Whole => &["<start_of_image>", "<end_of_image>"],
        }
    }

    /// The file of a random projector, for a model of width `n_out`.
    pub fn write(self, seed: u64, n_out: usize) -> TempPath {
        const SIDE: usize = 32;
        const PATCH: usize = 8;
        const INNER: usize = 32;
        let (mut header, mut tensors, mut state) = (Header::default(), Tensors::default(), seed);
        let mut add = |name: &str, shape: &[usize], scale| tensors.random(name, shape, scale, &mut state);
        add("v.patch_embd.weight", &[PATCH, PATCH, 3, INNER], 0.2);
        for (part, n_in, n_out) in [
            ("attn_q", 1, 1),
            ("attn_k", 1, 1),
            ("attn_v", 1, 1),
            ("attn_out", 1, 1),
            ("ffn_up", 1, 2),
            ("ffn_down", 2, 1),
        ] {
            add(&format!("v.blk.0.{part}.weight"), &[n_in * INNER, n_out * INNER], 0.2);
            add(&format!("v.blk.0.{part}.bias"), &[n_out * INNER], 0.1);
        }
        ["v.blk.0.ln1.weight", "v.blk.0.ln2.weight", "v.post_ln.weight"]
            .into_iter()
            .for_each(|name| add(name, &[INNER], 1.0));
        if self != Self::Grid {
            add("v.position_embd.weight", &[INNER, (SIDE / PATCH).pow(2)], 1.0);
        }
        let (kind, scale_factor) = match self {
            Self::Tiles => {
                add("mm.model.fc.weight", &[4 * INNER, n_out], 0.2);
                ("idefics3", 2)
            }
            Self::Grid => {
                add("v.patch_embd.weight.1", &[PATCH, PATCH, 3, INNER], 0.2);
                for (layer, n_out) in [(0, 4 * INNER), (2, n_out)] {
                    add(&format!("mm.{layer}.weight"), &[4 * INNER, n_out], 0.2);
                    add(&format!("mm.{layer}.bias"), &[n_out], 0.1);
                }
                ("qwen2vl_merger", 2)
            }
            Self::Whole => {
                add("mm.soft_emb_norm.weight", &[INNER], 1.0);
                add("mm.input_projection.weight", &[n_out, INNER], 1.0);
                ("gemma3", 1)
            }
        };
        header.set("general.architecture", "clip");
        header.set("clip.has_vision_encoder", true);
        header.set("clip.projector_type", kind);
        for (key, value) in [
            ("embedding_length", INNER),
            ("feed_forward_length", 2 * INNER),
            ("block_count", 1),
            ("attention.head_count", 1),
            ("image_size", SIDE),
            ("patch_size", PATCH),
            ("preproc_image_size", 2 * SIDE),
            ("projector.scale_factor", scale_factor),
            ("projection_dim", n_out),
        ] {
            header.set(&format!("clip.vision.{key}"), value as u32);
        }
        header.set("clip.vision.attention.layer_norm_epsilon", 1e-6f32);
        ["mean", "std"]
            .into_iter()
            .for_each(|key| header.set(&format!("clip.vision.image_{key}"), vec![0.5f32; 3]));
        tensors.write(header)
    }

    pub fn load(self, model: &Model) -> Projector {
        load_projector(model, &self.write(0, WIDTH))
    }
}

pub fn load_projector(model: &Model, path: &Path) -> Projector {
    Projector::load_with(model, path, ProjectorParams::default().threads(1)).unwrap()
}

/// The size of [`picture`].
pub const SIZE: [u32; 2] = [80, 48];

pub fn pixels(seed: u64) -> Vec<u8> {
    let mut state = seed;
    (0..3 * SIZE[0] * SIZE[1]).map(|_| (uniform(&mut state) * 256.0) as u8).collect()
}

/// Random pixels.
pub fn picture(seed: u64) -> Image {
    Image::from_rgb(SIZE[0], SIZE[1], &pixels(seed)).unwrap()
}
