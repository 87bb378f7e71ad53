//! The Gumbel-max draw, done so that only a handful of tokens need their noise computed.
//!
//! A token scores `nats - ln(-ln(1 - u))`, which is less than `nats - ln(u)`. So it can reach a given score only if
//! `u < weight * exp(-score)`. With the block's largest weight in place of the token's own, that becomes a test on the
//! top 16 bits of `u`, which skips most blocks without reading their logits.

use std::f64::consts::LOG2_E;
use std::sync::LazyLock;

use pulp::Simd;

use super::block::{Bitmap, Block, DEAD, at_least, bitmap, for_vectors};
use super::row::KernelRow;
use super::simd::{Isa, Lanes, vectorize};
use super::softmax::Softmax;
use crate::program::noise::{self, BLOCK, Key};

/// The bits of a 23-bit term that do not fit in 16.
const DROPPED_BITS: u32 = 7;
/// The most that the dropped bits of three terms can carry.
const CARRY: u16 = 2;
/// The number of blocks whose shifts and bounds are computed together.
const GROUP: usize = 64;
/// Up to this many tokens, computing the noise of each is cheaper than testing their blocks.
const FEW: usize = 64;

/// The top 16 bits of one term of the uniform, for each token of a block.
#[repr(align(64))]
struct Coarse([u16; BLOCK]);

impl Coarse {
    #[inline(always)]
    fn of_lanes(key: Key) -> Self {
        let mut lanes = Self([0; BLOCK]);
        for j in 0..BLOCK {
            lanes.0[j] = coarse(key.lane(j).0);
        }
        lanes
    }
}

#[inline(always)]
fn coarse(term: u32) -> u16 {
    (term >> DROPPED_BITS) as u16
}

static COARSE_TABLE: LazyLock<Vec<Coarse>> =
    LazyLock::new(|| noise::table().as_chunks().0.iter().map(|row| Coarse(row.map(coarse))).collect());

/// Calls `enter` with the id, logit and score of each live token whose logit is at least `floor` and whose score
/// reaches `score_to_beat`, by rising id. `enter` returns the score to beat from then on.
pub(super) fn race(
    row: &KernelRow,
    floor: f32,
    softmax: Softmax,
    key: Key,
    score_to_beat: f64,
    enter: Enter,
) {
    let mut race = Race { row, floor: floor.max(row.floor), softmax, key, enter, score_to_beat };
    if row.list().is_some() || row.count_until(floor, FEW) <= FEW { race.run_each() } else { race.run_wide() }
}

type Enter<'a> = &'a mut dyn FnMut(u32, f32, f64) -> f64;

/// A lower bound on `log2(u)`, for a uniform whose high 23 bits are at least `high`. A float's bits, read as an
/// integer, are a piecewise linear approximation of its logarithm from below.
#[inline(always)]
fn log2_uniform(high: u32) -> f32 {
    let least = high as i32 as f32 + 1.0 / (1 << 24) as f32;
    least.to_bits() as i32 as f32 / (1 << 23) as f32 - (127.0 + 23.0)
}

struct Race<'a, 'e> {
    row: &'a KernelRow<'a>,
    floor: f32,
    softmax: Softmax,
    key: Key,
    enter: Enter<'e>,
    score_to_beat: f64,
}

impl Race<'_, '_> {
    /// A token cannot win if `log2(weight) - log2(u)` is below this value, which has a margin for `f32` rounding.
    #[inline(always)]
    fn bar(&self) -> f32 {
        (self.score_to_beat * LOG2_E - 1e-3 - 1e-5 * self.score_to_beat.abs()) as f32
    }

    /// Enters a token if it reaches the score to beat.
    #[inline]
    fn try_token(&mut self, id: u32, logit: f32) {
        let (nats, high) = (self.softmax.nats(logit), self.key.high_bits(id));
        if (nats * LOG2_E) as f32 >= self.bar() + log2_uniform(high) {
            let score = nats + self.key.gumbel(id);
            if score >= self.score_to_beat {
                self.score_to_beat = (self.enter)(id, logit, score);
            }
        }
    }

    /// Tries every live token, which suits a short row.
    fn run_each(&mut self) {
        let (row, floor) = (self.row, self.floor);
        row.each_block(floor, |b, block| {
            for j in at_least(row.isa, block, floor) {
                self.try_token(row.id(b * BLOCK + j), block[j]);
            }
        });
    }

    /// Tests whole blocks by their coarse sums, and tries only the tokens that pass.
    fn run_wide(&mut self) {
        let Self { row, floor, key, softmax, .. } = *self;
        let table = COARSE_TABLE.as_slice();
        vectorize!(row.isa, |s| {
            let lanes = Coarse::of_lanes(key);
            for (group, maxima) in row.maxima().chunks(GROUP).enumerate() {
                let (mut live, bounds) = bounds(s, softmax, maxima, floor, self.bar());
                if live == 0 {
                    continue;
                }
                let (mut shifts, mut rows) = ([0; GROUP], [0; GROUP]);
                for i in 0..GROUP {
                    let (shift, row) = key.block(group * GROUP + i);
                    (shifts[i], rows[i]) = (coarse(shift).wrapping_add(CARRY), row as usize);
                }
                // Testing all blocks first, in a loop of its own, keeps the rare hits from stalling the test.
                let mut hits = 0u64;
                while let Some(i) = pop(&mut live) {
                    let bound = bounds[i].to_bits() as u16;
                    hits |= u64::from(any_at_most(s, &table[rows[i]], &lanes, shifts[i], bound)) << i;
                }
                while let Some(i) = pop(&mut hits) {
                    let mut needed: Block = [0.0; BLOCK];
                    let (terms, bar, b) = (&table[rows[i]].0, self.bar(), group * GROUP + i);
                    for j in 0..BLOCK {
                        let sum = terms[j].wrapping_add(lanes.0[j]).wrapping_add(shifts[i]);
                        needed[j] = bar + log2_uniform(u32::from(sum.saturating_sub(CARRY)) << DROPPED_BITS);
                    }
                    let block = row.block(b);
                    let contenders = bitmap!(s, block, |logits, at| {
                        let lead = softmax.exponent(s, logits) - s.load(&needed, at);
                        s.and_m32s(logits.ge(floor), s.not_m32s(lead.lt(0.0)))
                    });
                    for j in contenders {
                        self.try_token((b * BLOCK + j) as u32, block[j]);
                    }
                }
            }
        })
    }
}

/// Appends to `ids` up to `room` tokens with the most noise, among those below `n_tokens`. Returns an upper bound on
/// the noise of all others, or `None` if `room` is too small to give a useful bound.
pub(super) fn luckiest(isa: Isa, key: Key, n_tokens: usize, room: usize, ids: &mut Vec<u32>) -> Option<f64> {
    let (table, start) = (COARSE_TABLE.as_slice(), ids.len());
    // A token is taken if its coarse sum, one of 2¹⁶, is below `n_sums`. This first try fills 7/8 of the room on
    // average, so it nearly always fits.
    let mut n_sums = ((room << 16) / n_tokens * 7 / 8).min(u16::MAX.into()) as u16;
    while n_sums > CARRY {
        let found = &mut *ids;
        vectorize!(isa, |s| {
            let lanes = Coarse::of_lanes(key);
            for b in 0..n_tokens.div_ceil(BLOCK) {
                let (shift, row) = key.block(b);
                let (terms, shift) = (&table[row as usize], coarse(shift).wrapping_add(CARRY));
                if !any_at_most(s, terms, &lanes, shift, n_sums - 1) {
                    continue;
                }
                let mut sums: Block = [0.0; BLOCK];
                for (j, sum) in sums.iter_mut().enumerate() {
                    *sum = terms.0[j].wrapping_add(lanes.0[j]).wrapping_add(shift).into();
                }
                for j in bitmap!(s, &sums, |sums, at| sums.lt(n_sums.into())) {
                    found.extend(Some((b * BLOCK + j) as u32).filter(|&id| (id as usize) < n_tokens));
                }
            }
        });
        if ids.len() - start <= room {
            return Some(noise::gumbel(u32::from(n_sums - CARRY) << DROPPED_BITS, 0));
        }
        ids.truncate(start);
        n_sums -= n_sums.div_ceil(4);
    }
    None
}

/// Removes the lowest set bit, and returns its index.
#[inline(always)]
fn pop(bits: &mut u64) -> Option<usize> {
    let index = (*bits != 0).then_some(bits.trailing_zeros() as usize % 64);
    *bits &= bits.wrapping_sub(1);
    index
}

/// Returns a bit for each live block of a group, and for each block the largest coarse sum with which one of its tokens
/// could clear `bar`. That sum is in the low 16 bits of a float.
#[inline(always)]
fn bounds<S: Lanes>(s: S, softmax: Softmax, maxima: &[f32], floor: f32, bar: f32) -> (u64, [f32; GROUP]) {
    let (mut live, mut bounds) = (0, [DEAD; GROUP]);
    bounds[..maxima.len()].copy_from_slice(maxima);
    for_vectors!(s, at in GROUP, {
        let maxima = s.load(&bounds, at);
        live |= u64::from(s.bits(maxima.ge(floor))) << at;
        let bits = softmax.exponent(s, maxima) + s.splat(16.0 - bar);
        let bound = s.exp2(bits.keep(bits.lt(16.0), 16.0).max(s.splat(-2.0))) + s.splat(CARRY.into());
        (bound.keep(bound.lt(65_535.0), 65_535.0) + s.splat((1 << 23) as f32)).store(&mut bounds, at);
    });
    (live, bounds)
}

/// Whether any `a[j] + b[j] + shift`, modulo 2¹⁶, is at most `bound`.
#[inline(always)]
fn any_at_most<S: Lanes>(s: S, a: &Coarse, b: &Coarse, shift: u16, bound: u16) -> bool {
    let (a, b) = (S::as_simd_u16s(&a.0).0, S::as_simd_u16s(&b.0).0);
    let mut least = s.splat_u16s(u16::MAX);
    for i in 0..a.len() {
        least = s.min_u16s(least, s.add_u16s(s.add_u16s(a[i], b[i]), s.splat_u16s(shift)));
    }
    let lanes: &[u16] = bytemuck::cast_slice(std::slice::from_ref(&least));
    let mut any = false;
    for &lane in lanes {
        any |= lane <= bound;
    }
    any
}
