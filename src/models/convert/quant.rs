//! The types that weights are converted to, and their quantisers.
//!
//! These give the blocks that `ggml_quantize_chunk` gives in a default x86 build. That function is not called, because
//! its Q4_0 depends on the build: where the C compiler fuses a multiply and an add, as GCC does for AArch64, 115 bytes
//! differed for 2²⁰ random BF16 weights. A model's name must give the same file everywhere.

use std::fmt;
use std::str::FromStr;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::models::gguf::{Header, TensorType};
use crate::{Error, Result};

/// How a converted model stores its matrices.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quant {
    /// 16 bits a weight.
    F16,
    /// 8.5 bits a weight.
    #[default]
    Q8_0,
    /// 4.5 bits a weight, with the embeddings and the output matrix at 8.5.
    Q4_0,
}

impl Quant {
    /// Records the type in the GGUF's metadata. The numbers are those of llama.cpp's `llama_ftype`.
    pub(super) fn describe(self, header: &mut Header) {
        let file_type: u32 = match self {
            Self::F16 => 1,
            Self::Q4_0 => 2,
            Self::Q8_0 => 7,
        };
        header.set("general.file_type", file_type);
        header.set("general.quantization_version", 2u32);
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl FromStr for Quant {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        [Self::F16, Self::Q8_0, Self::Q4_0]
            .into_iter()
            .find(|quant| quant.to_string().eq_ignore_ascii_case(name))
            .ok_or_else(|| Error::invalid("quantisation", name, "a conversion gives F16, Q8_0 or Q4_0"))
    }
}

/// Appends `values`, a whole number of blocks, as `kind`.
pub(super) fn encode(values: &[f32], kind: TensorType, out: &mut Vec<u8>) {
    let blocks = values.as_chunks::<32>().0;
    match kind {
        TensorType::F32 => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        TensorType::F16 => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(values);
            out.extend(halves.iter().flat_map(|half| half.to_le_bytes()));
        }
        TensorType::Q8_0 => blocks.iter().for_each(|block| q8_0(block, out)),
        TensorType::Q4_0 => blocks.iter().for_each(|block| q4_0(block, out)),
    }
}

/// Appends a Q8_0 block: a scale, and then each weight as a signed multiple of it.
fn q8_0(block: &[f32; 32], out: &mut Vec<u8>) {
    let inverse = write_scale(extreme(block).abs() / 127.0, out);
    out.extend(block.map(|value| (value * inverse).round() as i8 as u8));
}

/// Appends a Q4_0 block: a scale of which the extreme weight is -8 times, and then each weight's multiple plus 8. The
/// block's first half goes in the low nibbles, and its second half in the high ones.
fn q4_0(block: &[f32; 32], out: &mut Vec<u8>) {
    let inverse = write_scale(extreme(block) / -8.0, out);
    let nibbles = block.map(|value| ((value * inverse + 8.5) as u8).min(15));
    out.extend((0..16).map(|i| nibbles[i] | nibbles[i + 16] << 4));
}

/// The first weight of the largest magnitude.
fn extreme(block: &[f32; 32]) -> f32 {
    block.iter().fold(0.0, |best: f32, &value| if value.abs() > best.abs() { value } else { best })
}

/// Appends a block's scale, and returns its inverse.
fn write_scale(scale: f32, out: &mut Vec<u8>) -> f32 {
    out.extend(f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { scale.recip() }
}
