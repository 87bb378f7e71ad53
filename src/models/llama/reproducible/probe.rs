//! Finds the kinds of weights whose fast kernels for many tokens round just as the kernel for one token does.
//!
//! That depends on the CPU and on how ggml was built, so both kernels are run on made-up numbers and their bits
//! compared.

use std::collections::HashMap;
use std::ptr;

use ggml_sys as sys;

use super::product::SlabProduct;
use super::shape;
use crate::graph::Executor;
use crate::graph::nodes::matrix_like;
use crate::program::noise::Key;
use crate::{Device, Result};

/// The numbers of tokens that are tried. ggml's kernels work in tiles of up to 16 tokens, and have other code for the
/// remainder. These sizes reach all of it.
const BATCH_SIZES: [usize; 7] = [2, 3, 4, 5, 6, 7, MAX_BATCH_SIZE];
const MAX_BATCH_SIZE: usize = 23;
/// About how many rows of weights are tried, which likewise reaches both whole tiles and a remainder.
const N_ROWS: usize = 56;

/// All that ggml's choice of a kernel depends on, apart from the number of tokens.
#[derive(PartialEq, Eq, Hash)]
struct WeightKind {
    element: sys::ggml_type,
    is_repacked: bool,
    shape: [usize; 2],
}

/// Tries each kind of weights once, and remembers the answer.
pub(super) struct KernelProbe {
    executor: Executor,
    has_accelerator: bool,
    known: HashMap<WeightKind, bool>,
}

impl KernelProbe {
    pub(super) fn new() -> Result<Self> {
        let has_accelerator =
            Device::all().iter().any(|device| device.kind() == sys::GGML_BACKEND_DEVICE_TYPE_ACCEL);
        Ok(Self { executor: Executor::alone()?, has_accelerator, known: HashMap::new() })
    }

    /// Whether ggml has an accelerator backend, such as BLAS, beside the CPU's. llama.cpp uses one without being asked.
    pub(super) fn has_accelerator(&self) -> bool {
        self.has_accelerator
    }

    /// Whether a product with weights like these gives each token the same bits beside any number of others.
    ///
    /// # Safety
    /// The weights are a model's own, in the CPU's memory, and ggml has interleaved their rows in groups of `group`.
    pub(super) unsafe fn is_batch_invariant(
        &mut self,
        weights: &sys::ggml_tensor,
        group: usize,
    ) -> Result<bool> {
        let [width, n_rows, ..] = shape(weights);
        let n_rows = n_rows.min(N_ROWS.next_multiple_of(group) + n_rows % 8);
        let kind = WeightKind { element: weights.type_, is_repacked: group > 1, shape: [width, n_rows] };
        if let Some(&is_equal) = self.known.get(&kind) {
            return Ok(is_equal);
        }
        let bytes = made_up_weights(n_rows * weights.nb[1]);
        let mut weights = matrix_like(weights, bytes.as_ptr().cast(), [width, n_rows], weights.nb[1]);
        let (tokens, mut results) = (made_up_tokens(width), vec![0u32; n_rows * MAX_BATCH_SIZE]);
        let floats = sys::ggml_tensor {
            type_: sys::GGML_TYPE_F32,
            nb: [size_of::<f32>(); 4],
            buffer: ptr::null_mut(),
            extra: ptr::null_mut(),
            ..weights
        };
        let mut multiply = |n_tokens, one_by_one| -> Result<_> {
            let mut input =
                matrix_like(&floats, tokens.as_ptr().cast(), [width, n_tokens], width * size_of::<f32>());
            let mut node = matrix_like(
                &floats,
                results.as_mut_ptr().cast(),
                [n_rows, n_tokens],
                n_rows * size_of::<f32>(),
            );
            (node.op, node.src[0], node.src[1]) = (sys::GGML_OP_MUL_MAT, &raw mut weights, &raw mut input);
            // SAFETY: the shapes agree with each other and with the vectors, of which only `results` is written.
            unsafe {
                if one_by_one {
                    let product = SlabProduct { op: node.op, weights: node.src[0] };
                    product.multiply(&node, 0..n_rows, &mut self.executor)?;
                } else {
                    self.executor.run([&raw mut node].into_iter())?;
                }
            }
            Ok(results[..n_rows * n_tokens].to_vec())
        };
        let (alone, mut is_equal) = (multiply(MAX_BATCH_SIZE, true)?, true);
        for n_tokens in BATCH_SIZES {
            is_equal = is_equal && alone.starts_with(&multiply(n_tokens, false)?);
        }
        tracing::debug!(element = kind.element, kind.is_repacked, width, is_equal, "tried a wide product");
        self.known.insert(kind, is_equal);
        Ok(is_equal)
    }
}

/// Random bytes from 0x30 to 0x3f, stored as `u128` for its alignment. They are finite weights in any type and layout.
fn made_up_weights(n_bytes: usize) -> Vec<u128> {
    let each_byte = u128::MAX / 0xff;
    let random = |at| u128::from(Key::new(0, 0, at, 0).0) << 64 | u128::from(Key::new(0, 1, at, 0).0);
    (0..n_bytes.div_ceil(size_of::<u128>()))
        .map(|at| random(at) & (0x0f * each_byte) | (0x30 * each_byte))
        .collect()
}

/// Random rows of activations, one for each token.
///
/// Kernels may also differ in how they quantise activations to 8 bits. So in every odd row, the first value of each
/// block of 32 sets the step, and the others lie halfway between two levels: exactly in row 1, and as nearly as floats
/// allow in the rest.
fn made_up_tokens(width: usize) -> Vec<f32> {
    let uniform = |token, at| Key::new(1, token, at, 0).uniform() as f32;
    let value = |token: u32, at: usize| {
        let step = if token == 1 { 1.0 } else { uniform(token, width) + 0.5 };
        match (token % 2, at % 32) {
            (0, _) => uniform(token, at) - 0.5,
            (_, 0) => 127.0 * step,
            _ => ((uniform(token, at) * 254.0).floor() - 126.5) * step,
        }
    };
    (0..MAX_BATCH_SIZE as u32).flat_map(|token| (0..width).map(move |at| value(token, at))).collect()
}
