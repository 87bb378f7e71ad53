//! Upper bounds on logits, from the low-bit copy.

use std::f32::consts::LOG2_E;

use super::dot::{COLUMNS, Dot, Piece, ROWS};
use super::sketch::{CHUNK, MIDDLE, Sketch};
use super::{MAX_OUTPUTS, SIGMAS};
use crate::Token;
use crate::graph::Transform;
use crate::lower::cpu::block::{Block, for_vectors};
use crate::lower::cpu::simd::{Isa, Lanes, vectorize};
use crate::program::noise::BLOCK;

/// Hidden states of a length between this and its reciprocal keep all the arithmetic within F32's range.
const MAX_LENGTH: f64 = 1e12;
/// Up to this many times the root mean square, a query's largest value leaves bytes fine enough for the others.
const MAX_CREST: f32 = 8.0;
/// More than the error of our `tanh` and of ggml's together.
const TANH_ERROR: f32 = 2e-6;

/// Some hidden states, rotated like the copy and rounded to bytes.
pub(in crate::lower::cpu) struct Queries<'a> {
    sketch: &'a Sketch,
    transform: Transform,
    pieces: Vec<Piece>,
    terms: Vec<Terms>,
}

/// What turns one query's sums of products into logits.
#[derive(Clone, Copy)]
struct Terms {
    /// The value of a byte of 1.
    step: f32,
    /// The sum that a row of zeros would give.
    zero: f32,
    /// The product with the mean row.
    shift: f32,
    length: f32,
}

impl<'a> Queries<'a> {
    /// `states` are up to [`MAX_OUTPUTS`] hidden states, as the layer rounds them. `None` if one of them is zero,
    /// not finite, or otherwise beyond what the bounds allow for.
    pub(super) fn new(sketch: &'a Sketch, transform: Transform, states: &[f32]) -> Option<Self> {
        let states = states.chunks_exact(sketch.mean.len());
        let [mut columns, mut spare] = [(); 2].map(|()| vec![[0.0; ROWS]; sketch.width]);
        for (index, state) in states.clone().enumerate() {
            columns.iter_mut().zip(state).for_each(|(column, &value)| column[index] = value);
        }
        let (rotated, spare) = (&mut columns, &mut spare);
        vectorize!(Isa::widest(), |s| sketch.rotation.apply(s, rotated, spare));

        let (n_states, mut terms) = (states.len(), Vec::new());
        let mut pieces = vec![[0; COLUMNS]; n_states * sketch.width / COLUMNS];
        for (index, state) in states.enumerate() {
            let length = product(state, state).sqrt();
            let largest = columns.iter().fold(0.0, |largest, column| column[index].abs().max(largest));
            if !(MAX_LENGTH.recip()..MAX_LENGTH).contains(&length)
                || largest > MAX_CREST * length as f32 / (sketch.width as f32).sqrt()
            {
                return None;
            }
            let (step, mut sum) = (largest / 127.0, 0.0);
            for (at, column) in columns.iter().enumerate() {
                let byte = (column[index] / step).round();
                pieces[at / COLUMNS * n_states + index][at % COLUMNS] = byte as i8;
                sum += byte;
            }
            let shift = product(state, &sketch.mean) as f32;
            terms.push(Terms { step, zero: MIDDLE * sum, shift, length: length as f32 });
        }
        Some(Self { sketch, transform, pieces, terms })
    }

    /// Calls `take` with each block of one chunk: its index, and each query's bounds on its logits. Those beyond
    /// the last token mean nothing.
    pub(in crate::lower::cpu) fn scan(&self, chunk: usize, mut take: impl FnMut(usize, &[Block])) {
        let Self { sketch, transform, pieces, terms } = self;
        let (isa, dot, n_tiles) = (Isa::widest(), Dot::fastest(), sketch.width / COLUMNS);
        let (tiles, scales) = (&sketch.chunks[chunk].tiles, &sketch.chunks[chunk].scales);
        let (mut sums, mut blocks) = ([[0; ROWS]; MAX_OUTPUTS], vec![[0.0; BLOCK]; terms.len()]);
        let panels = tiles.chunks(BLOCK / ROWS * n_tiles).zip(scales.chunks(BLOCK / ROWS));
        for (b, (tiles, scales)) in (chunk * CHUNK / BLOCK..).zip(panels) {
            let (sums, out) = (&mut sums[..terms.len()], &mut blocks[..]);
            vectorize!(isa, |s| {
                for (panel, (tiles, scales)) in tiles.chunks_exact(n_tiles).zip(scales).enumerate() {
                    dot.run(tiles, pieces, sums);
                    let mut margins = [0.0; ROWS];
                    for row in 0..ROWS {
                        margins[row] = SIGMAS * sketch.deviation(scales[row]);
                    }
                    for ((sums, terms), block) in sums.iter().zip(terms).zip(&mut *out) {
                        let mut bounds = [0.0; ROWS];
                        for row in 0..ROWS {
                            let centred = (sums[row] as f32 - terms.zero) * terms.step * scales[row].step();
                            bounds[row] =
                                (centred + terms.shift + margins[row] * terms.length) * transform.scale;
                        }
                        block.as_chunks_mut().0[panel] = bounds;
                    }
                }
                if let Some(cap) = transform.cap {
                    for block in out {
                        soft_cap(s, block, cap);
                    }
                }
            });
            take(b, &blocks);
        }
    }

    /// The length of one hidden state.
    pub(in crate::lower::cpu) fn length(&self, index: usize) -> f32 {
        self.terms[index].length
    }
}

impl Sketch {
    /// How far a token's logit is above its estimate, in deviations, for a hidden state of this length. `None`
    /// where a soft cap is too flat to tell.
    pub(super) fn error(
        &self,
        transform: Transform,
        length: f32,
        id: Token,
        bound: f32,
        logit: f32,
    ) -> Option<f32> {
        let (bound, logit) = match transform.cap {
            None => (bound, logit),
            Some(cap) if bound.abs().max(logit.abs()) > 0.999 * cap => return None,
            Some(cap) => ((bound / cap - TANH_ERROR).atanh(), (logit / cap).atanh()),
        };
        Some(SIGMAS - (bound - logit) / (transform.scale * length * self.deviation(self.scale(id as usize))))
    }
}

fn product(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Replaces each `x` by a little more than `cap * tanh(x)`.
#[inline(always)]
fn soft_cap<S: Lanes>(s: S, block: &mut Block, cap: f32) {
    for_vectors!(s, at in BLOCK, {
        let exponent = s.load(block, at) * s.splat(2.0 * LOG2_E);
        let growth = s.exp2(exponent.keep(exponent.lt(100.0), 100.0).max(s.splat(-100.0)));
        let tanh = s.splat(1.0 + TANH_ERROR) - s.splat(2.0) / (growth + s.splat(1.0));
        (tanh * s.splat(cap)).store(block, at);
    });
}
