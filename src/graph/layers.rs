//! The layers of a transformer, apart from attention.

use std::ptr;

use ggml_sys as sys;

use super::tensor::dims;
use super::{Index, Tensor, Weights};

/// Which two values of a head a [`Rope`] rotates as a pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopePairs {
    /// `2i` and `2i + 1`, as in a Llama GGUF.
    Adjacent,
    /// `i` and `i + n_dims / 2`, as in GPT-NeoX, Qwen and Gemma.
    Halves,
}

/// A rotary position embedding. Pair `i` is rotated by the angle `position * base^(-2i / n_dims)`.
#[derive(Debug, Clone)]
#[must_use]
pub struct Rope {
    pairs: RopePairs,
    n_dims: usize,
    base: f32,
    scale: f32,
    divisors: Option<Weights>,
}

impl Rope {
    /// Rotates the first `n_dims` values of each head, and leaves the rest unchanged.
    pub fn new(pairs: RopePairs, n_dims: usize, base: f32) -> Self {
        Self { pairs, n_dims, base, scale: 1.0, divisors: None }
    }

    /// Multiplies every angle by `scale`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Divides each pair's angle by a value of its own, such as Llama 3's `rope_freqs.weight`.
    pub fn divisors(self, divisors: Option<Weights>) -> Self {
        Self { divisors, ..self }
    }
}

impl<'g> Tensor<'g> {
    /// Each row times a matrix of `[width, n]`, which gives a row of `n`.
    ///
    /// # Panics
    /// If the widths differ, or the weights are on another device.
    pub fn linear(self, weights: &Weights) -> Self {
        let ([width, n], mut shape) = (weights.shape(), self.shape());
        assert!(shape[0] == width, "linear: {shape:?} and {:?}", weights.shape());
        shape[0] = n;
        dims(shape);
        let weights = self.graph.leaf(&weights.0);
        // SAFETY: the widths agree, and `Weights` holds only types that have a dot product with F32.
        self.graph.tensor(|context| unsafe { sys::ggml_mul_mat(context, weights, self.raw) })
    }

    /// Each row divided by `sqrt(mean(x²) + epsilon)`.
    ///
    /// # Panics
    /// Unless `epsilon` is above 0.
    pub fn rms_norm(self, epsilon: f32) -> Self {
        assert!(epsilon > 0.0, "rms_norm: the epsilon {epsilon} is not above 0");
        // SAFETY: the tensor is contiguous F32, and epsilon is not negative.
        self.graph.tensor(|context| unsafe { sys::ggml_rms_norm(context, self.raw, epsilon) })
    }

    /// Each row less its mean, divided by `sqrt(variance + epsilon)`.
    ///
    /// # Panics
    /// Unless `epsilon` is above 0.
    pub fn layer_norm(self, epsilon: f32) -> Self {
        assert!(epsilon > 0.0, "layer_norm: the epsilon {epsilon} is not above 0");
        // SAFETY: as in `rms_norm`.
        self.graph.tensor(|context| unsafe { sys::ggml_norm(context, self.raw, epsilon) })
    }

    /// `x * sigmoid(x)`.
    pub fn silu(self) -> Self {
        self.unary(sys::ggml_silu)
    }

    /// GELU, in its tanh form. The CPU computes it to F16's precision.
    pub fn gelu(self) -> Self {
        self.unary(sys::ggml_gelu)
    }

    /// `self.silu() * up`, in one node.
    ///
    /// # Panics
    /// If the shapes differ.
    pub fn swiglu(self, up: Self) -> Self {
        assert!(self.shape() == up.shape(), "swiglu: {:?} and {:?}", self.shape(), up.shape());
        let up = self.graph.own(up);
        // SAFETY: both are contiguous F32, of one shape.
        self.graph.tensor(|context| unsafe { sys::ggml_swiglu_split(context, self.raw, up) })
    }

    /// Rotates a tensor of `[head_size, n_heads, n_tokens]` by each token's position.
    ///
    /// # Panics
    /// Unless all of these hold:
    /// - There is one position for each token.
    /// - `n_dims` and the head size are even, and `n_dims` is from 2 to the head size.
    /// - The base and the scale are finite and above 0.
    /// - Any divisors are F32, with one for each pair.
    pub fn rope(self, positions: Index<'g>, rope: &Rope) -> Self {
        let (shape, &Rope { pairs, n_dims, base, scale, .. }) = (self.shape(), rope);
        assert!(shape[2..] == [positions.len(), 1], "rope: {shape:?} by {positions:?}");
        assert!(
            (2..=shape[0].min(1 << 24)).contains(&n_dims)
                && n_dims.is_multiple_of(2)
                && shape[0].is_multiple_of(2),
            "rope: {n_dims} is not an even number of values in an even head of {}",
            shape[0]
        );
        assert!(
            [base, scale].iter().all(|&value| value > 0.0 && value.is_finite()),
            "rope: the base {base} and the scale {scale} must be finite and above 0"
        );
        let divisors = rope.divisors.as_ref().map_or(ptr::null_mut(), |divisors| {
            let found = divisors.shape();
            assert!(found == [n_dims / 2, 1], "rope: {found:?} divisors for {} pairs", n_dims / 2);
            // The CPU reads a divisor for every pair of the head, even for those that it does not rotate.
            self.graph.constant(divisors).pad(shape[0] / 2).raw
        });
        let mode = match pairs {
            RopePairs::Adjacent => sys::GGML_ROPE_TYPE_NORMAL,
            RopePairs::Halves => sys::GGML_ROPE_TYPE_NEOX,
        };
        let (positions, n_dims, mode) = (positions.flat(self.graph), n_dims as i32, mode as i32);
        // SAFETY: the shapes and counts were checked. The last four values turn YaRN off.
        self.graph.tensor(|context| unsafe {
            sys::ggml_rope_ext(
                context, self.raw, positions, divisors, n_dims, mode, 0, base, scale, 0.0, 1.0, 0.0, 0.0,
            )
        })
    }
}
