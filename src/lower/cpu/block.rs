//! Blocks of consecutive logits, the unit in which a row is skipped, copied and filtered.

use std::ops::{BitAnd, BitOr, Not};

use super::simd::{Isa, Lanes, vectorize};
use crate::program::noise::BLOCK;

pub(super) type Block = [f32; BLOCK];

/// The logit of a token that can no longer be drawn. NaN counts as dead too.
pub(super) const DEAD: f32 = f32::NEG_INFINITY;

/// Loops over the offsets of the vectors in `$len` values.
macro_rules! for_vectors {
    ($simd:expr, $at:ident in $len:expr, $body:block) => {
        for vector in 0..usize::div_ceil($len, $simd.lanes()) {
            let $at = vector * $simd.lanes();
            $body
        }
    };
}
pub(super) use for_vectors;

/// The [`Bitmap`] of the logits `$x` of a block for which the mask `$test` is set.
macro_rules! bitmap {
    ($simd:expr, $block:expr, |$x:ident, $at:ident| $test:expr) => {{
        let mut words = [0u64; 4];
        for (word, bits) in words.iter_mut().enumerate() {
            for_vectors!($simd, offset in 64, {
                let $at = word * 64 + offset;
                let $x = $simd.load($block, $at);
                *bits |= u64::from($simd.bits($test)) << offset;
            });
        }
        Bitmap(words)
    }};
}
pub(super) use bitmap;

/// A set of a block's tokens. It iterates over their offsets, lowest first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Bitmap(pub(super) [u64; BLOCK / 64]);

impl Bitmap {
    pub(super) const NONE: Self = Self([0; 4]);
    pub(super) const ALL: Self = Self([u64::MAX; 4]);

    /// Block `b` of a token bitmask. Words beyond its end are zero.
    pub(super) fn of_mask(mask: &[u32], b: usize) -> Self {
        let word = |i: usize| u64::from(mask.get(b * BLOCK / 32 + i).copied().unwrap_or(0));
        let pair = |i: usize| word(i) | (word(i + 1) << 32);
        Self([pair(0), pair(2), pair(4), pair(6)])
    }

    pub(super) fn from_offsets(offsets: impl Iterator<Item = usize>) -> Self {
        let mut words = [0; 4];
        offsets.for_each(|j| words[j / 64] |= 1 << (j % 64));
        Self(words)
    }

    /// The lanes of the vector at offset `at`.
    #[inline(always)]
    fn mask<S: Lanes>(self, s: S, at: usize) -> S::m32s {
        s.mask((self.0[at / 64] >> (at % 64)) as u32)
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        let [a, b, c, d] = self.0;
        (a.count_ones() + b.count_ones() + c.count_ones() + d.count_ones()) as usize
    }
}

impl Iterator for Bitmap {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        // Without a branch or an index, the words stay in registers.
        let [a, b, c, d] = self.0;
        let (low, high) = (u128::from(a) | (u128::from(b) << 64), u128::from(c) | (u128::from(d) << 64));
        let offset = low.trailing_zeros() + if low == 0 { high.trailing_zeros() } else { 0 };
        let (low, high) = (low & low.wrapping_sub(1), high & high.wrapping_sub(u128::from(low == 0)));
        self.0 = [low as u64, (low >> 64) as u64, high as u64, (high >> 64) as u64];
        (a | b | c | d != 0).then_some(offset as usize % BLOCK)
    }
}

impl BitAnd for Bitmap {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] & other.0[i]))
    }
}

impl BitOr for Bitmap {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] | other.0[i]))
    }
}

impl Not for Bitmap {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}

/// Pads a short run of logits to a whole block, with dead values.
pub(super) fn padded(logits: &[f32]) -> Block {
    let mut block = [DEAD; BLOCK];
    block[..logits.len()].copy_from_slice(logits);
    block
}

/// The largest logit that is not NaN.
#[inline(always)]
pub(super) fn maximum<S: Lanes>(s: S, block: &Block) -> f32 {
    // Four independent accumulators hide the latency of `max`.
    let [mut a, mut b, mut c, mut d] = [s.splat(DEAD); 4];
    for_vectors!(s, at in BLOCK / 4, {
        a = s.load(block, 4 * at).max(a);
        b = s.load(block, 4 * at + s.lanes()).max(b);
        c = s.load(block, 4 * at + 2 * s.lanes()).max(c);
        d = s.load(block, 4 * at + 3 * s.lanes()).max(d);
    });
    a.max(b).max(c.max(d)).largest()
}

/// Writes the [`maximum`] of each block of `logits`.
pub(super) fn scan(isa: Isa, logits: &[f32], maxima: &mut [f32]) {
    let (blocks, rest) = logits.as_chunks::<BLOCK>();
    vectorize!(isa, |s| {
        for (block, out) in blocks.iter().zip(&mut *maxima) {
            *out = maximum(s, block);
        }
        if !rest.is_empty()
            && let Some(out) = maxima.get_mut(blocks.len())
        {
            *out = maximum(s, &padded(rest));
        }
    })
}

/// Writes the `chosen` logits from `out[at]` on, and returns the index after them. It may overwrite up to one vector
/// beyond that index.
#[inline(always)]
pub(super) fn pack<S: Lanes>(s: S, block: &Block, chosen: Bitmap, out: &mut [f32], mut at: usize) -> usize {
    if chosen.len() < BLOCK / s.lanes() {
        for j in chosen {
            out[at] = block[j];
            at += 1;
        }
    } else {
        for_vectors!(s, from in BLOCK, {
            at = s.load(block, from).store_packed(chosen.mask(s, from), out, at);
        });
    }
    at
}

/// The tokens whose logit is at least `floor`.
pub(super) fn at_least(isa: Isa, block: &Block, floor: f32) -> Bitmap {
    vectorize!(isa, |s| bitmap!(s, block, |x, at| x.ge(floor)))
}

/// Copies the tokens in `kept` from `source` to `out`, or leaves them in place if there is no source. Kills the other
/// tokens, and returns the new maximum.
pub(super) fn filter(isa: Isa, source: Option<&Block>, kept: Bitmap, out: &mut Block) -> f32 {
    vectorize!(isa, |s| {
        for_vectors!(s, at in BLOCK, {
            s.load(source.unwrap_or(out), at).keep(kept.mask(s, at), DEAD).store(out, at);
        });
        maximum(s, out)
    })
}
