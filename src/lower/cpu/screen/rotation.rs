//! A fixed orthogonal transform that stands in for a random rotation, and costs only a few operations for each value.

use super::dot::ROWS;
use crate::lower::cpu::block::for_vectors;
use crate::lower::cpu::simd::Lanes;
use crate::program::noise::Key;

/// One coordinate of 16 vectors. With the vectors side by side, no shuffle is ever needed.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Column(pub [f32; ROWS]);

/// The size of each Hadamard transform.
const RADIX: usize = 16;
const SEED: u64 = u64::from_be_bytes(*b"rotation");

/// A rotation in several rounds. Each round flips signs at random, shuffles the coordinates into groups of 16, and
/// mixes each group by a Hadamard transform.
pub(super) struct Rotation {
    /// The groups of all rounds, in order. Each has its coordinates, with the factor that each is first multiplied by:
    /// a random sign, times the 1/4 that normalises the transform.
    groups: Vec<[(u32, f32); RADIX]>,
}

impl Rotation {
    /// `width` is a multiple of 16.
    pub(super) fn new(width: usize) -> Self {
        // A round spreads a lone value 16 times as wide. With 64 paths to each coordinate, the values' fourth moment
        // is within 1% of what a truly random rotation gives.
        let n_rounds = (64 * width - 1).ilog(RADIX) + 1;
        let mut taps = Vec::new();
        for round in 0..n_rounds {
            let word = |at: u32| Key::new(SEED, round, at as usize, 0).0;
            let mut order: Vec<_> = (0..width as u32).collect();
            order.sort_by_cached_key(|&at| word(at));
            taps.extend(order.into_iter().map(|at| (at, if word(at) & 1 == 0 { 0.25 } else { -0.25 })));
        }
        Self { groups: taps.as_chunks().0.to_vec() }
    }

    /// Rotates 16 vectors.
    #[inline(always)]
    pub(super) fn apply<S: Lanes>(&self, s: S, columns: &mut [Column]) {
        for group in &self.groups {
            for_vectors!(s, at in ROWS, {
                let mut values = [s.splat(0.0); RADIX];
                for (value, &(index, factor)) in values.iter_mut().zip(group) {
                    *value = s.load(&columns[index as usize].0, at) * s.splat(factor);
                }
                for _ in 0..RADIX.ilog2() {
                    let before = values;
                    for pair in 0..RADIX / 2 {
                        values[pair] = before[2 * pair] + before[2 * pair + 1];
                        values[pair + RADIX / 2] = before[2 * pair] - before[2 * pair + 1];
                    }
                }
                for (value, &(index, _)) in values.iter().zip(group) {
                    value.store(&mut columns[index as usize].0, at);
                }
            });
        }
    }
}
