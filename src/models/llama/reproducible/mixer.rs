//! Attention for one token, whose result does not depend on the order of the cells.
//!
//! A cache that sequences share hands out whichever cells are free, so the order of a sequence's cells depends on the
//! other sequences. A sum of floats would round differently in each order. Here each term is rounded by itself to a
//! whole number of fixed-point steps, and those are added as integers. A step is at most 2⁻²¹ of the largest value in
//! its column, unless the weights add up to over 256.
//!
//! The rounding takes one multiply-add. Each column has an *anchor*, a float so much larger than its terms that
//! `term + anchor` always has the anchor's exponent. The bits of that sum, less the anchor's bits, are the term in
//! steps.

#![deny(unsafe_code)]

use std::f32::consts::LOG2_E;
use std::slice::ChunksExactMut;

use crate::lower::cpu::simd::{Isa, Lanes, MAX_LANES, vectorize};

/// How many cells are decoded to F32 at a time.
const TILE: usize = 32;
/// The inner loops keep this many sums in flight.
const UNROLL: usize = 4;
/// A term is under 2²² steps. Weights that add up to more than this widen the step, so that a sum fits in 31 bits.
const MAX_MASS: f32 = 256.0;
const SIGN_BIT: u32 = 1 << 31;
const EXPONENT_BITS: u32 = 0xff << 23;

/// One head's keys or values.
pub(super) trait Cache {
    fn width(&self) -> usize;

    /// Decodes each of `cells` to F32, into the start of the next of `rows`.
    fn decode(&self, cells: &[usize], rows: ChunksExactMut<'_, f32>);
}

/// What turns a product with a key into a score: `scale * x`, or with a cap above 0, `cap * tanh(scale * x / cap)`.
#[derive(Clone, Copy)]
pub(super) struct Scoring {
    pub(super) scale: f32,
    pub(super) cap: f32,
}

/// The query of one attention head, and the place for its result.
pub(super) struct Query<'a> {
    pub(super) values: &'a [f32],
    /// The head's ALiBi slope, which each cell's bias is multiplied by.
    pub(super) slope: f32,
    /// The score of the head's attention sink, which acts as one more cell whose value is zero. Minus infinity if there
    /// is no sink.
    pub(super) sink: f32,
    pub(super) out: &'a mut [f32],
}

/// The sum of one query's attention weights.
struct Mass {
    cells: f32,
    /// The same sum plus the weight of the query's sink. This is the softmax's denominator.
    with_sink: f32,
}

/// Computes attention, with scratch memory for one thread.
pub(super) struct Mixer {
    pub(super) isa: Isa,
    /// The cells that the token attends to.
    cells: Vec<usize>,
    /// The mask's value for each of those cells.
    biases: Vec<f32>,
    /// For each query, a row of scores that become weights.
    weights: Vec<f32>,
    /// The mass of each query.
    masses: Vec<Mass>,
    /// The decoded keys or values of up to [`TILE`] cells.
    tile: Vec<f32>,
    /// A padded row for each query. It holds the query while the keys are multiplied, and then the columns' anchors.
    rows: Vec<f32>,
    /// The bits of the largest magnitude in each column of values.
    largest: Vec<u32>,
    /// For each query and column, the wrapping sum of the bits of `term + anchor`.
    sums: Vec<u32>,
}

impl Mixer {
    pub(super) fn new() -> Self {
        let (cells, biases, weights, masses, tile, rows, largest, sums) = Default::default();
        Self { isa: Isa::widest(), cells, biases, weights, masses, tile, rows, largest, sums }
    }

    /// Sets the cells that the token sees, each with a bias for its score.
    pub(super) fn set_cells(&mut self, cells: impl Iterator<Item = (usize, f32)>) {
        self.cells.clear();
        self.biases.clear();
        for (cell, bias) in cells {
            self.cells.push(cell);
            self.biases.push(bias);
        }
    }

    /// Writes each query's weighted mean of the values. One query's result does not depend on the others.
    pub(super) fn mix(
        &mut self,
        scoring: Scoring,
        keys: &dyn Cache,
        values: &dyn Cache,
        queries: &mut [Query<'_>],
    ) {
        if self.cells.is_empty() {
            return queries.iter_mut().for_each(|query| query.out.fill(0.0));
        }
        vectorize!(self.isa, |s| {
            self.multiply_keys(s, keys, queries);
            self.weigh(s, scoring, queries);
            self.measure_values(s, values);
            self.sum_values(s, values, queries);
        });
    }

    /// The length of a row of `weights`.
    fn n_padded_cells(&self) -> usize {
        self.cells.len().next_multiple_of(TILE)
    }

    /// Fills `weights` with each query's products with the keys.
    #[inline(always)]
    fn multiply_keys<S: Lanes>(&mut self, s: S, keys: &dyn Cache, queries: &[Query<'_>]) {
        let (stride, n_padded_cells) = (keys.width().next_multiple_of(s.lanes()), self.n_padded_cells());
        let (tile, rows) =
            (zeros(&mut self.tile, TILE * stride), zeros(&mut self.rows, queries.len() * stride));
        for (row, query) in rows.chunks_exact_mut(stride).zip(queries) {
            row[..keys.width()].copy_from_slice(query.values);
        }
        self.weights.resize(queries.len() * n_padded_cells, 0.0);
        for (first, cells) in (0..).step_by(TILE).zip(self.cells.chunks(TILE)) {
            keys.decode(cells, tile.chunks_exact_mut(stride));
            for (query, weights) in
                rows.chunks_exact(stride).zip(self.weights.chunks_exact_mut(n_padded_cells))
            {
                let products = weights[first..][..cells.len().next_multiple_of(UNROLL)].as_chunks_mut().0;
                for (products, keys) in products.iter_mut().zip(tile.chunks_exact(UNROLL * stride)) {
                    *products = dot_products(s, query, keys);
                }
            }
        }
    }

    /// Turns the products into weights, of which the largest is 1, and finds their masses.
    #[inline(always)]
    fn weigh<S: Lanes>(&mut self, s: S, Scoring { scale, cap }: Scoring, queries: &[Query<'_>]) {
        let (n_cells, n_padded_cells) = (self.cells.len(), self.n_padded_cells());
        self.masses.clear();
        for (query, row) in queries.iter().zip(self.weights.chunks_exact_mut(n_padded_cells)) {
            let mut has_nan = false;
            for (score, bias) in row.iter_mut().zip(&self.biases) {
                let scaled = if cap == 0.0 { scale * *score } else { cap * (scale / cap * *score).tanh() };
                *score = scaled + query.slope * bias;
                has_nan |= score.is_nan();
            }
            row[n_cells..].fill(f32::NEG_INFINITY);
            let mut best = s.splat(f32::NEG_INFINITY);
            for scores in row.chunks_exact(s.lanes()) {
                best = s.load(scores, 0).max(best);
            }
            let best = best.largest();
            for scores in row.chunks_exact_mut(s.lanes()) {
                let exponent = (s.load(scores, 0) - s.splat(best)) * s.splat(LOG2_E);
                s.exp2(exponent.max(s.splat(-125.0))).store(scores, 0);
            }
            // The mass is summed in fixed point too. From 1 to 2, a float's bits count steps of `f32::EPSILON`.
            let mut n_steps = 0;
            for weight in &row[..n_cells] {
                n_steps += u64::from((1.0 + weight).to_bits().wrapping_sub(1f32.to_bits()));
            }
            let mass = if best.is_finite() && !has_nan { n_steps as f32 * f32::EPSILON } else { f32::NAN };
            self.masses.push(Mass { cells: mass, with_sink: mass + (query.sink - best).exp() });
        }
    }

    /// Fills `largest`. Compared as bits, NaN is the largest of all, and so reaches the result.
    #[inline(always)]
    fn measure_values<S: Lanes>(&mut self, s: S, values: &dyn Cache) {
        let stride = values.width().next_multiple_of(UNROLL * s.lanes());
        let tile = zeros(&mut self.tile, TILE * stride);
        self.largest.clear();
        // This lower limit keeps a step from being subnormal.
        self.largest.resize(stride, 1e-30f32.to_bits());
        for cells in self.cells.chunks(TILE) {
            values.decode(cells, tile.chunks_exact_mut(stride));
            let largest = S::as_mut_simd_u32s(&mut self.largest).0.as_chunks_mut::<UNROLL>().0;
            for (column, largest) in largest.iter_mut().enumerate() {
                let mut so_far = *largest;
                for row in tile.chunks_exact(stride).take(cells.len()) {
                    for (so_far, value) in so_far.iter_mut().zip(vectors::<S>(row)[column]) {
                        let magnitude = s.and_u32s(s.transmute_u32s_f32s(value), s.splat_u32s(!SIGN_BIT));
                        *so_far = s.max_u32s(*so_far, magnitude);
                    }
                }
                *largest = so_far;
            }
        }
    }

    /// Picks the anchors, adds up the weighted values in fixed point, and writes the normalised results.
    #[inline(always)]
    fn sum_values<S: Lanes>(&mut self, s: S, values: &dyn Cache, queries: &mut [Query<'_>]) {
        let (stride, n_cells, n_padded_cells) = (self.largest.len(), self.cells.len(), self.n_padded_cells());
        let (tile, anchors) =
            (zeros(&mut self.tile, TILE * stride), zeros(&mut self.rows, queries.len() * stride));
        for (anchors, mass) in anchors.chunks_exact_mut(stride).zip(&self.masses) {
            for (anchor, &largest) in anchors.iter_mut().zip(&self.largest) {
                // Let `p` be `bound` rounded down to a power of two. Every term is smaller than `2p` in magnitude, so
                // with an anchor of `6p` the sum lies between `4p` and `8p`, where all floats have one exponent.
                let bound = f32::from_bits(largest) * (mass.cells / MAX_MASS).max(1.0);
                *anchor = 6.0 * f32::from_bits(bound.to_bits() & EXPONENT_BITS);
            }
        }
        self.sums.clear();
        self.sums.resize(anchors.len(), 0);
        for (first, cells) in (0..).step_by(TILE).zip(self.cells.chunks(TILE)) {
            values.decode(cells, tile.chunks_exact_mut(stride));
            let rows = anchors.chunks_exact(stride).zip(self.sums.chunks_exact_mut(stride));
            for ((anchors, sums), weights) in rows.zip(self.weights.chunks_exact(n_padded_cells)) {
                add_terms(s, &weights[first..][..cells.len()], tile, anchors, sums);
            }
        }
        let rows = anchors.chunks_exact(stride).zip(self.sums.chunks_exact(stride));
        for (((anchors, sums), query), mass) in rows.zip(queries).zip(&self.masses) {
            for ((out, anchor), sum) in query.out.iter_mut().zip(anchors).zip(sums) {
                let n_steps = sum.wrapping_sub(anchor.to_bits().wrapping_mul(n_cells as u32)).cast_signed();
                let step = f32::from_bits(anchor.to_bits() & EXPONENT_BITS) * f32::EPSILON;
                *out = n_steps as f32 * step / mass.with_sink;
            }
        }
    }
}

/// A query's dot products with [`UNROLL`] keys of the same length, which must be a whole number of SIMD vectors.
#[inline(always)]
fn dot_products<S: Lanes>(s: S, query: &[f32], keys: &[f32]) -> [f32; UNROLL] {
    let (query, keys) = (S::as_simd_f32s(query).0, S::as_simd_f32s(keys).0);
    let keys: [_; UNROLL] = std::array::from_fn(|key| &keys[key * query.len()..][..query.len()]);
    let mut sums = [s.splat_f32s(0.0); UNROLL];
    for (at, &value) in query.iter().enumerate() {
        for (sum, key) in sums.iter_mut().zip(keys) {
            *sum = s.mul_add_e_f32s(value, key[at], *sum);
        }
    }
    let mut products = [0.0; UNROLL];
    for (product, sum) in products.iter_mut().zip(sums) {
        *product = s.reduce_sum_f32s(sum);
    }
    products
}

/// Adds the bits of `weight * value + anchor` to each column's sum, for each row of the tile. All those floats have the
/// anchor's exponent, so their bits count steps.
#[inline(always)]
fn add_terms<S: Lanes>(s: S, weights: &[f32], tile: &[f32], anchors: &[f32], sums: &mut [u32]) {
    let (stride, sums) = (anchors.len(), S::as_mut_simd_u32s(sums).0.as_chunks_mut::<UNROLL>().0);
    for (column, (sums, anchors)) in sums.iter_mut().zip(vectors::<S>(anchors)).enumerate() {
        let mut so_far = *sums;
        for (&weight, row) in weights.iter().zip(tile.chunks_exact(stride)) {
            for ((so_far, &anchor), value) in so_far.iter_mut().zip(anchors).zip(vectors::<S>(row)[column]) {
                let term = s.mul_add_e_f32s(s.splat_f32s(weight), value, anchor);
                *so_far = s.add_u32s(*so_far, s.transmute_u32s_f32s(term));
            }
        }
        *sums = so_far;
    }
}

#[inline(always)]
fn vectors<S: Lanes>(row: &[f32]) -> &[[S::f32s; UNROLL]] {
    S::as_simd_f32s(row).0.as_chunks().0
}

/// `len` zeros in `memory`, from an address at which no vector straddles two cache lines.
fn zeros(memory: &mut Vec<f32>, len: usize) -> &mut [f32] {
    memory.clear();
    memory.resize(len + MAX_LANES, 0.0);
    let start = memory.as_ptr().align_offset(MAX_LANES * size_of::<f32>()).min(MAX_LANES);
    &mut memory[start..start + len]
}
