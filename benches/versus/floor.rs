//! One read of the logits, on one thread: what any sampler must do at least.

use std::hint::black_box;

use pulp::{Arch, Simd, WithSimd};

use crate::Contender;

/// Logits that start on a cache line, as they do in a ggml buffer.
pub struct Resident {
    buffer: Vec<f32>,
    len: usize,
}

impl Resident {
    pub fn new(len: usize) -> Self {
        Self { buffer: vec![0.0; len + 16], len }
    }

    pub fn logits(&mut self) -> &mut [f32] {
        let start = self.buffer.as_ptr().align_offset(64);
        &mut self.buffer[start..][..self.len]
    }
}

impl Contender for Resident {
    fn load(&mut self, logits: &[f32]) {
        self.logits().copy_from_slice(logits);
    }

    fn step(&mut self) -> &[u32] {
        black_box(Arch::new().dispatch(Read(black_box(self.logits()))));
        &[]
    }
}

struct Read<'a>(&'a [f32]);

impl WithSimd for Read<'_> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f32 {
        let mut folded = [simd.splat_f32s(0.0); 4];
        for vectors in S::as_simd_f32s(self.0).0.as_chunks::<4>().0 {
            for i in 0..4 {
                folded[i] = simd.xor_f32s(folded[i], vectors[i]);
            }
        }
        let [a, b, c, d] = folded;
        simd.reduce_sum_f32s(simd.xor_f32s(simd.xor_f32s(a, b), simd.xor_f32s(c, d)))
    }
}
