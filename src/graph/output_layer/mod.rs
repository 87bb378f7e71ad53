//! A model's output layer: one matrix product, optionally followed by LoRA adapters' terms, a scale and a soft cap.
//!
//! The screen computes only some of the logits, and needs three things for that. [`Site`] finds the layer in a graph,
//! [`Product`] runs the layer on chosen rows of its weights, and [`Bypass`] switches the graph's own layer off.

mod product;
mod site;

use std::ops::Range;
use std::slice;

use ggml_sys as sys;
pub(crate) use product::Product;
pub(crate) use site::{Bypass, Site};

use super::nodes::tensor_name;

/// For one hidden state, the term that each LoRA adapter adds to the product. A term has a value for every token.
pub(crate) type Terms<'a> = Vec<&'a [f32]>;

/// The nodes that turn hidden states into logits, with weights in the CPU's memory.
///
/// It holds copies of the nodes, so it outlives the graph that it was found in, but not the weights.
pub(crate) struct OutputLayer {
    weights: sys::ggml_tensor,
    /// The product, then each elementwise node after it. The nodes that add the adapters' [`Terms`] are left out.
    nodes: Vec<sys::ggml_tensor>,
    /// How many consecutive rows ggml has interleaved in memory. It is 1 unless it has repacked them.
    pub group: usize,
    precision: Precision,
    pub transform: Transform,
    /// Whether the graph gives each hidden state the logits that it would get alone.
    pub is_reproducible: bool,
}

// SAFETY: the only pointers that are followed are those to the weights, and nothing writes to the weights.
unsafe impl Send for OutputLayer {}
// SAFETY: as above.
unsafe impl Sync for OutputLayer {}

/// How a product `x` becomes a logit: `scale * x`, or with a cap, `cap * tanh(scale * x)`. The scale and the cap are
/// positive.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Transform {
    pub scale: f32,
    pub cap: Option<f32>,
}

/// What ggml rounds hidden states to before it multiplies them: its `vec_dot_type`.
#[derive(Clone, Copy)]
enum Precision {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q8K,
}

impl Precision {
    /// `None` for a type of weights that the screen does not support.
    fn for_weights(weights: sys::ggml_type) -> Option<Self> {
        use sys::*;
        Some(match weights {
            GGML_TYPE_F32 => Self::F32,
            GGML_TYPE_F16 => Self::F16,
            GGML_TYPE_BF16 => Self::Bf16,
            GGML_TYPE_Q8_0 | GGML_TYPE_Q5_0 | GGML_TYPE_Q4_0 | GGML_TYPE_IQ4_NL => Self::Q8_0,
            GGML_TYPE_Q2_K | GGML_TYPE_Q3_K | GGML_TYPE_Q4_K | GGML_TYPE_Q5_K | GGML_TYPE_Q6_K => Self::Q8K,
            GGML_TYPE_IQ4_XS => Self::Q8K,
            _ => return None,
        })
    }
}

impl OutputLayer {
    /// The number of values in a hidden state, and so in each row of weights.
    pub(crate) fn width(&self) -> usize {
        self.weights.ne[0] as usize
    }

    /// The number of rows of weights, which is one for each token.
    pub(crate) fn n_rows(&self) -> usize {
        self.weights.ne[1] as usize
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.weights.nb[1]
    }

    /// The weights' name in the model's file.
    pub(crate) fn name(&self) -> String {
        tensor_name(&self.weights).to_string_lossy().into_owned()
    }

    /// The weights' bytes, in the layout of the model's file. `None` if ggml has repacked them.
    pub(crate) fn plain_bytes(&self) -> Option<&[u8]> {
        (self.group == 1).then(|| self.bytes(0..self.n_rows()))
    }

    /// Decodes whole rows of weights to F32. `bytes` must have the layout of the model's file.
    pub(crate) fn decode(&self, bytes: &[u8], out: &mut [f32]) {
        assert!(
            bytes.len() * self.width() == out.len() * self.row_bytes()
                && out.len().is_multiple_of(self.width())
        );
        // SAFETY: the type is one of ggml's.
        let Some(to_float) = (unsafe { (*sys::ggml_get_type_traits(self.weights.type_)).to_float }) else {
            return bytemuck::cast_slice_mut(out).copy_from_slice(bytes);
        };
        assert!(bytes.as_ptr().cast::<u16>().is_aligned(), "a block starts with a 16-bit scale");
        // SAFETY: `bytes` has as many whole blocks as `out` has room for, and any bits are valid in them.
        unsafe { to_float(bytes.as_ptr().cast(), out.as_mut_ptr(), out.len() as i64) }
    }

    /// Rounds hidden states as ggml does before it multiplies them by these weights.
    pub(crate) fn round(&self, hidden: &mut [f32]) {
        // SAFETY: these convert one number.
        let round_to_f16 = |x| unsafe { sys::ggml_fp16_to_fp32(sys::ggml_fp32_to_fp16(x)) };
        // SAFETY: as above.
        let round_to_bf16 = |x| unsafe { sys::ggml_bf16_to_fp32(sys::ggml_fp32_to_bf16(x)) };
        match self.precision {
            Precision::F32 => {}
            Precision::F16 => hidden.iter_mut().for_each(|x| *x = round_to_f16(*x)),
            Precision::Bf16 => hidden.iter_mut().for_each(|x| *x = round_to_bf16(*x)),
            Precision::Q8_0 => hidden.chunks_mut(32).for_each(|block| round_to_int8(block, round_to_f16)),
            Precision::Q8K => hidden.chunks_mut(256).for_each(|block| round_to_int8(block, |step| step)),
        }
    }

    /// The bytes of some rows of weights. If the weights are repacked, the rows must be whole groups.
    fn bytes(&self, rows: Range<usize>) -> &[u8] {
        // SAFETY: the weights are contiguous, in host memory, and outlive `self`.
        let all =
            unsafe { slice::from_raw_parts(self.weights.data.cast(), self.n_rows() * self.row_bytes()) };
        &all[rows.start * self.row_bytes()..rows.end * self.row_bytes()]
    }
}

/// Rounds a block as ggml's 8-bit types do, to multiples of a step that is 1/127 of its largest magnitude. `round_step`
/// rounds that step to the precision in which the type stores it.
fn round_to_int8(block: &mut [f32], round_step: impl Fn(f32) -> f32) {
    let largest = block.iter().fold(0.0, |largest, x| x.abs().max(largest));
    if largest > 0.0 {
        let (factor, step) = (127.0 / largest, round_step(largest / 127.0));
        block.iter_mut().for_each(|x| *x = (*x * factor).round_ties_even() * step);
    }
}
