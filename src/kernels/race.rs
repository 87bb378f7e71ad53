//! The Gumbel-max draw, which computes the noise of a handful of tokens only.
//!
//! A token scores `nats - ln(-ln(1 - u))`, which is less than `nats - ln(u)`. So it can reach a
//! score only if `u < weight * exp(-score)`. With the block's largest weight for its own, that is
//! a test on integers which passes over most blocks without reading their logits.

use std::sync::LazyLock;

use pulp::Simd;

use super::block::{Bitmap, Block, bitmap, for_vectors, padded};
use super::row::Row;
use super::simd::{Isa, Lanes, vectorize};
use super::softmax::{Softmax, UNDERFLOW};
use crate::noise::{self, BLOCK, Key, MODULUS};

/// No token's noise is larger.
const NOISE_MAX: f64 = 33.0;
/// The bits of a 23-bit term that the block test drops, to fit it in 16.
const DROPPED_BITS: u32 = 7;
/// The most that the dropped bits of three terms can carry.
const CARRY: u16 = 2;

#[repr(align(64))]
struct Coarse([u16; BLOCK]);

impl Coarse {
    fn new(terms: &[u32; BLOCK]) -> Self {
        Self(terms.map(|term| (term >> DROPPED_BITS) as u16))
    }
}

static COARSE_TABLE: LazyLock<Vec<Coarse>> =
    LazyLock::new(|| noise::table().as_chunks().0.iter().map(Coarse::new).collect());

/// Calls `enter` with the id, logit and score of each token that reaches `score_to_beat`, by rising
/// id. It returns the score to beat from then on.
pub(super) fn race(row: &Row, softmax: Softmax, key: Key, score_to_beat: f64, enter: Enter) {
    let mut race = Race { row, softmax, key, enter, score_to_beat, limit: limit(score_to_beat) };
    match row.list() {
        Some(ids) => row.each_block(row.floor, |b, block| {
            let mut highs = [0.0; BLOCK];
            for (high, &id) in highs.iter_mut().zip(&ids[b * BLOCK..]) {
                *high = key.high_bits(id) as f32;
            }
            race.run_block(b, block, &highs);
        }),
        None => race.run_wide(),
    }
}

type Enter<'a> = &'a mut dyn FnMut(u32, f32, f64) -> f64;

/// A token can reach `score` only if its uniform's high bits are at most its weight times this.
fn limit(score: f64) -> f32 {
    // The margin covers the weights' rounding. A score this low is open to tokens without weight.
    if score < NOISE_MAX - UNDERFLOW {
        f32::INFINITY
    } else {
        (1.001 * f64::from(MODULUS) * (-score).exp()) as f32
    }
}

struct Race<'a, 'e> {
    row: &'a Row<'a>,
    softmax: Softmax,
    key: Key,
    enter: Enter<'e>,
    score_to_beat: f64,
    limit: f32,
}

impl Race<'_, '_> {
    fn run_wide(&mut self) {
        let (row, key) = (self.row, self.key);
        let (table, coarse_table) = (noise::table().as_chunks::<BLOCK>().0, COARSE_TABLE.as_slice());
        vectorize!(row.isa, |s| {
            let mut lanes = [0; BLOCK];
            for (j, shift) in lanes.iter_mut().enumerate() {
                *shift = key.lane(j).0;
            }
            let coarse_lanes = Coarse::new(&lanes);
            let (mut weights, mut weighed) = ([0.0; BLOCK], 0..0);
            for (b, block) in row.blocks(s, row.floor) {
                if !weighed.contains(&b) {
                    weighed = b..row.maxima().len().min(b + BLOCK);
                    weights = padded(&row.maxima()[weighed.clone()]);
                    self.softmax.weigh(row.isa, &mut weights, 1.0 / (1 << DROPPED_BITS) as f32);
                }
                let (shift, table_row) = key.block(b);
                // `min` also takes care of 0 * inf.
                let bound = (weights[b - weighed.start] * self.limit).min(f32::from(u16::MAX)) as u16;
                let coarse_shift = ((shift >> DROPPED_BITS) as u16).wrapping_add(CARRY);
                let coarse_row = &coarse_table[table_row as usize];
                if any_at_most(s, coarse_row, &coarse_lanes, coarse_shift, bound.saturating_add(CARRY)) {
                    let mut highs = [0.0; BLOCK];
                    for j in 0..BLOCK {
                        highs[j] = ((table[table_row as usize][j] + lanes[j] + shift) % MODULUS) as f32;
                    }
                    self.run_block(b, block, &highs);
                }
            }
        })
    }

    /// `highs` holds the high bits of each token's uniform.
    fn run_block(&mut self, b: usize, block: &Block, highs: &Block) {
        let (softmax, floor, limit_now) = (self.softmax, self.row.floor, self.limit);
        let mut weights = *block;
        softmax.weigh(self.row.isa, &mut weights, 1.0);
        let contenders = vectorize!(self.row.isa, |s| {
            bitmap!(s, block, |logits, at| {
                let slack = s.load(&weights, at) * s.splat(limit_now) - s.load(highs, at);
                s.and_m32s(logits.ge(floor), s.not_m32s(slack.lt(0.0)))
            })
        });
        for j in contenders {
            if highs[j] > weights[j] * self.limit {
                continue;
            }
            let id = self.row.id(b * BLOCK + j);
            let score = softmax.nats(block[j]) + self.key.gumbel(id);
            if score >= self.score_to_beat {
                self.score_to_beat = (self.enter)(id, block[j], score);
                self.limit = limit(self.score_to_beat);
            }
        }
    }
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
