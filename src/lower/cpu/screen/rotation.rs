//! A fixed rotation that is as good as a random one, at a few operations for each value.

use super::dot::ROWS;
use crate::lower::cpu::block::for_vectors;
use crate::lower::cpu::simd::Lanes;
use crate::program::noise::Key;

/// One coordinate of 16 vectors. With the vectors side by side, no shuffle is ever needed.
pub(super) type Column = [f32; ROWS];

/// The size of each Hadamard transform.
const RADIX: usize = 16;
const SEED: u64 = u64::from_be_bytes(*b"rotation");

/// Rounds that each permute the coordinates, flip their signs, and mix each 16 by a Hadamard transform.
pub(super) struct Rotation {
    width: usize,
    /// For each round and coordinate, where its value comes from, and the factor that it gets.
    taps: Vec<(u32, f32)>,
}

impl Rotation {
    /// `width` is a multiple of 16.
    pub(super) fn new(width: usize) -> Self {
        // A round spreads a lone value over 16 times as many coordinates. Two more rounds than cover them all
        // leave the fourth moment within 1% of a normal one.
        let n_rounds = (width - 1).ilog(RADIX) + 3;
        let mut taps = Vec::new();
        for round in 0..n_rounds {
            let word = |from: u32| Key::new(SEED, round, from as usize, 0).0;
            let mut order: Vec<_> = (0..width as u32).collect();
            order.sort_by_cached_key(|&from| word(from));
            taps.extend(order.into_iter().map(|from| (from, if word(from) & 1 == 0 { 0.25 } else { -0.25 })));
        }
        Self { width, taps }
    }

    /// Rotates 16 vectors. `spare` has their size.
    #[inline(always)]
    pub(super) fn apply<S: Lanes>(&self, s: S, columns: &mut Vec<Column>, spare: &mut Vec<Column>) {
        for round in self.taps.chunks_exact(self.width) {
            for (taps, out) in round.as_chunks::<RADIX>().0.iter().zip(spare.as_chunks_mut::<RADIX>().0) {
                for_vectors!(s, at in ROWS, {
                    let mut values = [s.splat(0.0); RADIX];
                    for (value, &(from, factor)) in values.iter_mut().zip(taps) {
                        *value = s.load(&columns[from as usize], at) * s.splat(factor);
                    }
                    for _ in 0..RADIX.ilog2() {
                        let before = values;
                        for pair in 0..RADIX / 2 {
                            values[pair] = before[2 * pair] + before[2 * pair + 1];
                            values[pair + RADIX / 2] = before[2 * pair] - before[2 * pair + 1];
                        }
                    }
                    for index in 0..RADIX {
                        values[index].store(&mut out[index], at);
                    }
                });
            }
            std::mem::swap(columns, spare);
        }
    }
}
