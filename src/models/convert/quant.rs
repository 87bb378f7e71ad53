//! The types that weights can be converted to, and the call into ggml's quantiser.

use std::fmt;
use std::str::FromStr;

use ggml_sys as sys;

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

/// Encodes `values` as `kind`, and appends them to `out`. That holds 16-bit words because ggml's blocks must be aligned
/// to two bytes.
///
/// # Panics
/// If `values` is not a whole number of blocks.
#[allow(unsafe_code)]
pub(super) fn encode(values: &[f32], kind: TensorType, out: &mut Vec<u16>) {
    let (block_len, block_bytes) = kind.block();
    assert!(values.len().is_multiple_of(block_len), "{} weights cannot be {kind:?}", values.len());
    let (start, n_blocks) = (out.len(), values.len() / block_len);
    out.resize(start + n_blocks * block_bytes / size_of::<u16>(), 0);
    // SAFETY: ggml reads `n_blocks` rows of one block each, which is all of `values`, and `out` has just grown by their
    // encoded size. F32 is copied bytewise, so two-byte alignment suits every `TensorType`. None of them needs an
    // importance matrix, so that pointer may be null.
    unsafe {
        sys::ggml_quantize_chunk(
            kind as sys::ggml_type,
            values.as_ptr(),
            out[start..].as_mut_ptr().cast(),
            0,
            n_blocks as i64,
            block_len as i64,
            std::ptr::null(),
        );
    }
}
