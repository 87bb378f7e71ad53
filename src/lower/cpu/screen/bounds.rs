//! Upper bounds on logits, from the low-bit copy.

use std::f32::consts::LOG2_E;

use super::dot::{COLUMNS, Dot, Piece, ROWS};
use super::rotation::Column;
use super::sketch::{CHUNK, Chunk, MIDDLE, Sketch};
use super::{MAX_OUTPUTS, SIGMAS};
use crate::Token;
use crate::graph::{Terms, Transform};
use crate::lower::cpu::block::for_vectors;
use crate::lower::cpu::simd::{Isa, Lanes, Vector, vectorize};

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
    scalings: Vec<Scaling>,
}

/// What turns one query's sums of products into logits.
#[derive(Clone, Copy)]
struct Scaling {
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
        let mut columns = vec![Column::default(); sketch.width];
        for (index, state) in states.clone().enumerate() {
            columns.iter_mut().zip(state).for_each(|(column, &value)| column.0[index] = value);
        }
        let rotated = &mut columns;
        vectorize!(sketch.isa, |s| sketch.rotation.apply(s, rotated));

        let (n_states, mut scalings) = (states.len(), Vec::new());
        let mut pieces = vec![[0; COLUMNS]; n_states * sketch.width / COLUMNS];
        for (index, state) in states.enumerate() {
            let length = product(state, state).sqrt();
            let largest = columns.iter().fold(0.0, |largest, column| column.0[index].abs().max(largest));
            if !(MAX_LENGTH.recip()..MAX_LENGTH).contains(&length)
                || largest > MAX_CREST * length as f32 / (sketch.width as f32).sqrt()
            {
                return None;
            }
            let (step, mut sum) = (largest / 127.0, 0.0);
            for (at, column) in columns.iter().enumerate() {
                let byte = (column.0[index] / step).round();
                pieces[at / COLUMNS * n_states + index][at % COLUMNS] = byte as i8;
                sum += byte;
            }
            let shift = product(state, &sketch.mean) as f32;
            scalings.push(Scaling { step, zero: MIDDLE * sum, shift, length: length as f32 });
        }
        Some(Self { sketch, transform, pieces, scalings })
    }

    /// Writes each query's bounds on the logits of one [chunk](Sketch::chunk_tokens). Those beyond the last token
    /// mean nothing. `added` is empty, or has for each query what adapters add to its products.
    pub(in crate::lower::cpu) fn scan(&self, chunk: usize, added: &[Terms<'_>], out: &mut [&mut [f32]]) {
        let Self { sketch, transform, pieces, scalings } = self;
        let (dot, Chunk { tiles, scales }) = (Dot::fastest(), &sketch.chunks[chunk]);
        vectorize!(sketch.isa, |s| {
            // Read at once, the scales cost one wait for memory, and not one for each panel.
            let [mut steps, mut margins] = [[0.0; CHUNK]; 2];
            for ((step, margin), &scale) in steps.iter_mut().zip(&mut margins).zip(scales.as_flattened()) {
                (*step, *margin) = (scale.step(), SIGMAS * sketch.deviation(scale));
            }
            let sums = &mut [[0; ROWS]; MAX_OUTPUTS][..scalings.len()];
            for (first, tiles) in (0..).step_by(ROWS).zip(tiles.chunks_exact(sketch.width / COLUMNS)) {
                dot.run(tiles, pieces, sums);
                for (query, ((sums, scaling), out)) in sums.iter().zip(scalings).zip(&mut *out).enumerate() {
                    let mut centred = [0.0; ROWS];
                    for row in 0..ROWS {
                        centred[row] = (sums[row] as f32 - scaling.zero) * scaling.step;
                    }
                    for_vectors!(s, at in ROWS, {
                        let estimate = s.load(&centred, at).mul_add(s.load(&steps, first + at), s.splat(scaling.shift));
                        let bound = s.load(&margins, first + at).mul_add(s.splat(scaling.length), estimate);
                        bound.store(out, first + at);
                    });
                    // A rounded sum never falls when a part of it rises, so these are still bounds.
                    for term in added.get(query).into_iter().flatten() {
                        let term = term.get(sketch.chunk_tokens(chunk).start + first..).unwrap_or_default();
                        out[first..][..ROWS].iter_mut().zip(term).for_each(|(bound, value)| *bound += value);
                    }
                    for_vectors!(s, at in ROWS, {
                        transformed(s, s.load(out, first + at), *transform).store(out, first + at);
                    });
                }
            }
        });
    }

    /// The length of one hidden state.
    pub(in crate::lower::cpu) fn length(&self, index: usize) -> f32 {
        self.scalings[index].length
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

/// At least the logit that the layer makes of a product.
#[inline(always)]
fn transformed<S: Lanes>(s: S, product: Vector<S>, Transform { scale, cap }: Transform) -> Vector<S> {
    let Some(cap) = cap else { return product * s.splat(scale) };
    let exponent = product * s.splat(2.0 * LOG2_E * scale);
    let growth = s.exp2(exponent.keep(exponent.lt(100.0), 100.0).max(s.splat(-100.0)));
    (s.splat(1.0 + TANH_ERROR) - s.splat(2.0) / (growth + s.splat(1.0))) * s.splat(cap)
}
