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

/// A hidden state's length must lie between this value and its reciprocal, so that all arithmetic stays in F32's range.
const MAX_LENGTH: f64 = 1e12;
/// The largest ratio of a query's largest value to its root mean square. Beyond it, rounding to bytes would be too
/// coarse for the other values.
const MAX_CREST: f32 = 8.0;
/// An upper bound on the errors of our `tanh` and of ggml's together.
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
    /// The value that a query byte of 1 stands for.
    step: f32,
    /// The sum that a row of zero weights would give. It is not 0, because codes are offset by [`MIDDLE`].
    zero: f32,
    /// The hidden state's product with the mean row.
    shift: f32,
    /// The hidden state's Euclidean length.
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

    /// Writes each query's bounds on the logits of one [chunk](Sketch::chunk_tokens). Values beyond the last token are
    /// unspecified. `added` is empty, or has for each query what adapters add to its products.
    pub(in crate::lower::cpu) fn scan(&self, chunk: usize, added: &[Terms<'_>], out: &mut [&mut [f32]]) {
        let Self { sketch, transform, pieces, scalings } = self;
        let (dot, Chunk { tiles, scales }) = (Dot::fastest(), &sketch.chunks[chunk]);
        vectorize!(sketch.isa, |s| {
            // Reading all the scales first costs one wait for memory, instead of one for each panel.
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
                        let step = s.load(&steps, first + at);
                        let estimate = s.load(&centred, at).mul_add(step, s.splat(scaling.shift));
                        let bound = s.load(&margins, first + at).mul_add(s.splat(scaling.length), estimate);
                        bound.store(out, first + at);
                    });
                    // Floating-point addition is monotonic, so the sums are still upper bounds.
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
    /// How far a token's logit is above its estimate, in standard deviations, for a hidden state of this length.
    /// Returns `None` where a soft cap is too flat to invert.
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

/// Applies the layer's scale and soft cap to a bound on a product, and rounds up so that it bounds the logit.
#[inline(always)]
fn transformed<S: Lanes>(s: S, product: Vector<S>, Transform { scale, cap }: Transform) -> Vector<S> {
    let Some(cap) = cap else { return product * s.splat(scale) };
    let exponent = product * s.splat(2.0 * LOG2_E * scale);
    let growth = s.exp2(exponent.keep(exponent.lt(100.0), 100.0).max(s.splat(-100.0)));
    (s.splat(1.0 + TANH_ERROR) - s.splat(2.0) / (growth + s.splat(1.0))) * s.splat(cap)
}
