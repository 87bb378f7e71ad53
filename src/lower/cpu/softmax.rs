//! Softmax weights of logits, and the sums over a row that samplers need.

use std::f64::consts::{LN_2, LOG2_E};

use super::block::{Block, DEAD, for_vectors};
use super::row::KernelRow;
use super::simd::{Isa, Lanes, Vector, vectorize};
use crate::program::noise::BLOCK;
use crate::program::{ADAPTIVE_SHARPNESS, ADAPTIVE_WIDTH};

/// A token more than this many nats below the best gets no weight, which would be too small for a normal `f32`.
const UNDERFLOW: f64 = 86.0;

/// The lowest `f32` that is at least `bound`, and at least `f32::MIN`.
pub(super) fn round_up(bound: f64) -> f32 {
    let nearest = (bound as f32).max(f32::MIN);
    if f64::from(nearest) < bound { nearest.next_up() } else { nearest }
}

/// Maps a live logit to `exp((logit - best) / temperature)`, and a dead one to 0.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    pub(super) best: f32,
    pub(super) temperature: f64,
    /// The lowest logit that has weight.
    floor: f32,
    /// Turns half of a difference of logits into a base-2 exponent.
    factor: f32,
}

impl Softmax {
    /// `None` if nothing is alive.
    pub(super) fn new(row: &KernelRow, temperature: f64) -> Option<Self> {
        Some(Self::above(row.floor, row.best()?, temperature))
    }

    /// Logits below `floor` count as dead.
    pub(super) fn above(floor: f32, best: f32, temperature: f64) -> Self {
        let floor = round_up(f64::from(best) - UNDERFLOW * temperature).max(floor);
        let factor = ((2.0 * LOG2_E / temperature) as f32).min(f32::MAX);
        Self { best, temperature, floor, factor }
    }

    /// A logit less the best, divided by the temperature. This is the natural logarithm of its weight.
    #[inline(always)]
    pub(super) fn nats(self, logit: f32) -> f64 {
        (f64::from(logit) - f64::from(self.best)) / self.temperature
    }

    /// The inverse of [`Softmax::nats`].
    pub(super) fn logit(self, nats: f64) -> f64 {
        f64::from(self.best) + nats * self.temperature
    }

    /// The base-2 logarithm of the weight. Halving first keeps the difference finite.
    #[inline(always)]
    pub(super) fn exponent<S: Lanes>(self, s: S, logits: Vector<S>) -> Vector<S> {
        logits.mul_add(s.splat(0.5), s.splat(-0.5 * self.best)) * s.splat(self.factor)
    }

    #[inline(always)]
    pub(super) fn weight<S: Lanes>(self, s: S, logits: Vector<S>) -> Vector<S> {
        s.exp2(self.exponent(s, logits)).keep(logits.ge(self.floor), 0.0)
    }

    /// The sum of the weights, at least 1.
    pub(super) fn total(self, row: &KernelRow) -> f64 {
        vectorize!(row.isa, |s| {
            let mut total = 0.0;
            for (_, block) in row.blocks(s, self.floor) {
                // No lane adds more than 16 weights in `f32`, so narrow vectors are as accurate as wide.
                for run in block.chunks_exact(16 * s.lanes()) {
                    let mut sum = s.splat(0.0);
                    for_vectors!(s, at in 16 * s.lanes(), {
                        sum = sum + self.weight(s, s.load(run, at));
                    });
                    total += f64::from(sum.sum());
                }
            }
            total
        })
    }

    /// The sum of the weights of the logits that are at least `floor`, and a lower bound on the sum for all others. It
    /// reads only the blocks that reach `floor`, and counts just the maximum of each other block.
    pub(super) fn total_through(self, row: &KernelRow, floor: f32) -> (f64, f64) {
        vectorize!(row.isa, |s| {
            let (mut through, mut behind) = (0.0, 0.0);
            for (_, block) in row.blocks(s, floor) {
                let (mut above, mut below) = (s.splat(0.0), s.splat(0.0));
                for_vectors!(s, at in BLOCK, {
                    let logits = s.load(block, at);
                    let weight = self.weight(s, logits);
                    above = above + weight.keep(logits.ge(floor), 0.0);
                    below = below + weight.keep(logits.lt(floor), 0.0);
                });
                through += f64::from(above.sum());
                behind += f64::from(below.sum());
            }
            let mut others = s.splat(0.0);
            for_vectors!(s, at in row.maxima().len(), {
                let maxima = row.maxima_at(s, at);
                others = others + self.weight(s, maxima).keep(maxima.lt(floor), 0.0);
            });
            (through, behind + f64::from(others.sum()))
        })
    }

    /// The sum of the weights, and the expected [`Softmax::nats`].
    pub(super) fn total_and_mean(self, row: &KernelRow) -> (f64, f64) {
        vectorize!(row.isa, |s| {
            let (mut total, mut moment) = (0.0, 0.0);
            for (_, block) in row.blocks(s, self.floor) {
                let (mut weights, mut products) = (s.splat(0.0), s.splat(0.0));
                for_vectors!(s, at in BLOCK, {
                    let logits = s.load(block, at);
                    let weight = self.weight(s, logits);
                    weights = weights + weight;
                    let exponent = self.exponent(s, logits).keep(logits.ge(self.floor), 0.0);
                    products = exponent.mul_add(weight, products);
                });
                total += f64::from(weights.sum());
                moment += f64::from(products.sum());
            }
            (total, moment * LN_2 / total)
        })
    }

    /// Replaces logits by their weights times `scale`.
    pub(super) fn weigh(self, isa: Isa, block: &mut Block, scale: f32) {
        vectorize!(isa, |s| {
            for_vectors!(s, at in BLOCK, {
                (self.weight(s, s.load(block, at)) * s.splat(scale)).store(block, at);
            });
        })
    }

    /// Adaptive-p's transform: replaces each logit of at least `floor` by one that peaks where the
    /// token's probability is `target`, and kills the rest.
    pub(super) fn adapt(self, isa: Isa, block: &mut Block, floor: f32, total: f64, target: f32) {
        const PEAK: f32 = 5.0;
        let (scale, shift) = ((1.0 / total) as f32 / ADAPTIVE_WIDTH, -target / ADAPTIVE_WIDTH);
        vectorize!(isa, |s| {
            for_vectors!(s, at in BLOCK, {
                let logits = s.load(block, at);
                let distance = self.weight(s, logits).mul_add(s.splat(scale), s.splat(shift)).abs();
                let drop = distance * distance / (s.splat(1.0) + distance);
                let adapted = drop.mul_add(s.splat(-ADAPTIVE_SHARPNESS), s.splat(PEAK));
                adapted.keep(logits.ge(floor), DEAD).store(block, at);
            });
        })
    }
}

/// The standard deviation of the live logits. It sums in `f64`, where no square overflows.
pub(super) fn deviation(row: &KernelRow, best: f32) -> f64 {
    const CHAINS: usize = 16;
    let (floor, n) = (row.floor, row.count(DEAD) as f64);
    let (sums, squares) = vectorize!(row.isa, |s| {
        let (mut sums, mut squares) = ([0.0; CHAINS], [0.0; CHAINS]);
        for (_, block) in row.blocks(s, floor) {
            let mut live = [0.0; BLOCK];
            for_vectors!(s, at in BLOCK, {
                let logits = s.load(block, at);
                logits.keep(logits.ge(floor), best).store(&mut live, at);
            });
            for run in live.as_chunks::<CHAINS>().0 {
                for i in 0..CHAINS {
                    let gap = f64::from(run[i]) - f64::from(best);
                    sums[i] += gap;
                    squares[i] += gap * gap;
                }
            }
        }
        (sums, squares)
    });
    let mean = sums.iter().sum::<f64>() / n;
    (squares.iter().sum::<f64>() / n - mean * mean).max(0.0).sqrt()
}

/// Turns logits into log-probabilities, under a row's distribution as it was when this value was made. It holds the
/// softmax and the logarithm of its total, unless no token was alive.
#[derive(Clone, Copy)]
pub(crate) struct LogNormalizer(pub(super) Option<(Softmax, f64)>);

impl LogNormalizer {
    /// Takes a logit before any temperature. The result is finite unless the logit is NaN or
    /// -inf, or nothing was alive.
    pub(crate) fn logprob(self, logit: f32) -> f32 {
        match self.0 {
            Some((softmax, log_total)) if logit > DEAD => {
                ((softmax.nats(logit.min(f32::MAX)) - log_total) as f32).max(f32::MIN)
            }
            _ => DEAD,
        }
    }
}
