//! Finds where a prefix of the tokens ends, by count or by mass, without sorting them.
//!
//! Block maxima narrow the search to a band of logits, and a vector quickselect finishes it.

use pulp::Simd;

use super::block::{Bitmap, Block, DEAD, bitmap, for_vectors, pack};
use super::row::{KernelRow, LIST_MAX};
use super::simd::{Isa, Lanes, MAX_LANES, Vector, vectorize};
use super::softmax::{Softmax, round_up};
use crate::program::noise::BLOCK;

/// A search widens band by band. These are the bands' ends, in nats from the start of the order. A last band takes the
/// rest of the row.
const BANDS: [f64; 8] = [2.5, 5.0, 7.5, 10.0, 12.5, 15.0, 20.0, 30.0];

/// A best-first prefix of up to this many tokens becomes a list. Raising the floor instead is free, so a list must be
/// short to pay for itself.
pub(super) const SHORT_LIST: usize = BLOCK / 2;

/// An order of tokens: by falling key, then by rising id.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// The key is the logit.
    BestFirst,
    /// The key is minus half the logit's distance from the given value. Halving keeps the distance from overflowing.
    NearestTo(f32),
}

impl Order {
    #[inline(always)]
    fn keys<S: Lanes>(self, s: S, logits: Vector<S>) -> Vector<S> {
        match self {
            Self::BestFirst => logits,
            Self::NearestTo(centre) => s.splat(0.0) - (logits * s.splat(0.5) - s.splat(0.5 * centre)).abs(),
        }
    }

    fn key(self, logit: f32) -> f32 {
        self.keys(pulp::Scalar, pulp::Scalar.splat(logit)).largest()
    }

    /// The key at `distance`, in logits, from the start of the order.
    fn key_at(self, best: f32, distance: f64) -> f32 {
        match self {
            Self::BestFirst => round_up(f64::from(best) - distance),
            Self::NearestTo(_) => round_up(-0.5 * distance),
        }
    }

    /// No logit below this has a key of `key` or more.
    fn floor(self, key: f32) -> f32 {
        match self {
            Self::BestFirst => key,
            Self::NearestTo(centre) => round_up(f64::from(centre) + 2.001 * f64::from(key) - 1e-37),
        }
    }
}

/// How long a prefix must be.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    Count(usize),
    Mass(f64),
}

/// A prefix of an order: the tokens whose key is above `key`, and the lowest ids among those whose key equals it.
#[derive(Clone, Copy)]
pub(super) struct Prefix {
    order: Order,
    key: f32,
    pub(super) len: usize,
    /// How many of the tokens that tie at `key` are included. `None` includes them all.
    ties: Option<usize>,
}

impl Prefix {
    /// A lower bound on the logits in the prefix.
    pub(super) fn floor(&self) -> f32 {
        self.order.floor(self.key)
    }

    /// In a best-first prefix, every token from this logit up is inside.
    pub(super) fn floor_without_ties(&self) -> f32 {
        if self.ties.is_some() { self.floor().next_up() } else { self.floor() }
    }

    /// The prefix's tokens in a block. Blocks must be passed in order, because each call uses up some of the ties.
    pub(super) fn take(&mut self, isa: Isa, block: &Block, floor: f32) -> Bitmap {
        let Self { order, key, .. } = *self;
        let reached = vectorize!(isa, |s| {
            bitmap!(s, block, |x, at| s.and_m32s(order.keys(s, x).ge(key), x.ge(floor)))
        });
        let Some(ties) = &mut self.ties else { return reached };
        let tied = reached & vectorize!(isa, |s| bitmap!(s, block, |x, at| order.keys(s, x).eq(key)));
        let taken = tied.len().min(*ties);
        *ties -= taken;
        if taken == tied.len() { reached } else { (reached & !tied) | Bitmap::from_offsets(tied.take(taken)) }
    }

    /// Kills the tokens outside the prefix.
    pub(super) fn keep(mut self, row: &mut KernelRow) {
        let (isa, floor) = (row.isa, row.floor);
        let is_floor = self.ties.is_none() && matches!(self.order, Order::BestFirst);
        let longest_list = if is_floor { SHORT_LIST } else { LIST_MAX };
        if self.len <= longest_list {
            return row.narrow(self.floor(), |_, block| self.take(isa, block, floor));
        }
        row.floor = floor.max(self.floor());
        if !is_floor {
            row.retain(DEAD, |_, block| self.take(isa, block, floor));
        }
    }

    /// Kills the tokens in the prefix.
    pub(super) fn remove(mut self, row: &mut KernelRow) {
        let (isa, floor) = (row.isa, row.floor);
        row.retain(self.floor(), |_, block| !self.take(isa, block, floor));
    }
}

/// A number of tokens, and the amount that they add towards a [`Goal`].
#[derive(Clone, Copy, Default)]
struct Tally {
    count: usize,
    amount: f64,
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { count: self.count + other.count, amount: self.amount + other.amount }
    }
}

/// The working set of the quickselect: the logits among which the prefix ends.
#[derive(Default)]
pub(super) struct Pool {
    /// `len` logits, then a vector of NaN.
    logits: Vec<f32>,
    len: usize,
}

impl Pool {
    pub(super) fn reserve(&mut self, n_tokens: usize) {
        if self.logits.len() < n_tokens + MAX_LANES {
            self.logits = vec![0.0; n_tokens + MAX_LANES];
        }
    }

    /// The shortest prefix that reaches `goal` and has at least one token. `None` stands for the whole row.
    pub(super) fn prefix(
        &mut self,
        row: &KernelRow,
        softmax: Softmax,
        order: Order,
        goal: Goal,
    ) -> Option<Prefix> {
        let (weights, amount) = match goal {
            Goal::Count(count) => (None, count.max(1) as f64),
            Goal::Mass(mass) => (Some(softmax), mass.max(f64::MIN_POSITIVE)),
        };
        let search = PrefixSearch { isa: row.isa, order, weights, amount };
        let n_blocks = row.maxima().len();
        if let (Order::BestFirst, Goal::Count(count)) = (order, goal)
            && count <= n_blocks
        {
            // At least `count` tokens reach the `count`-th largest block maximum, so no lower logit matters.
            self.logits[..n_blocks].copy_from_slice(row.maxima());
            self.truncate(n_blocks);
            let least = self.select(search, Tally::default())?.key;
            self.gather(row, order, least.max(f32::MIN), f32::INFINITY);
            return self.select(search, Tally::default());
        }
        let bands = if n_blocks * BLOCK <= LIST_MAX { &[] } else { BANDS.as_slice() };
        let (mut ahead, mut high) = (Tally::default(), f32::INFINITY);
        for nats in bands.iter().chain(&[f64::INFINITY]) {
            let low = order.key_at(softmax.best, nats * softmax.temperature);
            self.gather(row, order, low, high);
            let through = ahead + self.tally(search, DEAD).0;
            if through.amount >= amount {
                return self.select(search, ahead);
            }
            (ahead, high) = (through, low);
        }
        None
    }

    fn truncate(&mut self, len: usize) {
        self.len = len;
        self.logits[len..][..MAX_LANES].fill(f32::NAN);
    }

    /// Fills the pool with the live logits whose key is in `low..high`.
    fn gather(&mut self, row: &KernelRow, order: Order, low: f32, high: f32) {
        let (out, floor) = (self.logits.as_mut_slice(), order.floor(low).max(row.floor));
        let len = vectorize!(row.isa, |s| {
            let mut len = 0;
            for (_, block) in row.blocks(s, floor) {
                let inside = bitmap!(s, block, |logits, at| {
                    let keys = order.keys(s, logits);
                    s.and_m32s(s.and_m32s(keys.ge(low), keys.lt(high)), logits.ge(floor))
                });
                len = pack(s, block, inside, out, len);
            }
            len
        });
        self.truncate(len);
    }

    /// Tallies the logits whose key is above `pivot`, and those whose key equals it.
    fn tally(&self, search: PrefixSearch, pivot: f32) -> (Tally, Tally) {
        let PrefixSearch { isa, order, weights, .. } = search;
        vectorize!(isa, |s| {
            let (mut above, mut tied) = (Tally::default(), Tally::default());
            for start in (0..self.len).step_by(BLOCK) {
                let (mut mass_above, mut mass_tied) = (s.splat(0.0), s.splat(0.0));
                for_vectors!(s, at in BLOCK.min(self.len - start), {
                    let logits = s.load(&self.logits, start + at);
                    let keys = order.keys(s, logits);
                    above.count += s.bits(keys.gt(pivot)).count_ones() as usize;
                    tied.count += s.bits(keys.eq(pivot)).count_ones() as usize;
                    if let Some(softmax) = weights {
                        let weight = softmax.weight(s, logits);
                        mass_above = mass_above + weight.keep(keys.gt(pivot), 0.0);
                        mass_tied = mass_tied + weight.keep(keys.eq(pivot), 0.0);
                    }
                });
                if weights.is_some() {
                    above.amount += f64::from(mass_above.sum());
                    tied.amount += f64::from(mass_tied.sum());
                }
            }
            if weights.is_none() {
                (above.amount, tied.amount) = (above.count as f64, tied.count as f64);
            }
            (above, tied)
        })
    }

    /// Keeps only the logits whose key is above `pivot`, or only those whose key is below it.
    fn keep_side(&mut self, search: PrefixSearch, pivot: f32, side: Side) {
        let above = side == Side::Above;
        let (pool, n) = (self.logits.as_mut_slice(), self.len);
        let len = vectorize!(search.isa, |s| {
            let mut len = 0;
            for_vectors!(s, at in n, {
                let logits = s.load(pool, at);
                let keys = search.order.keys(s, logits);
                len = logits.store_packed(if above { keys.gt(pivot) } else { keys.lt(pivot) }, pool, len);
            });
            len
        });
        self.truncate(len);
    }

    /// Finds the prefix by quickselect. `ahead` tallies the tokens that precede the pool in the order. If the pool does
    /// not reach the goal, the prefix takes all of it.
    fn select(&mut self, search: PrefixSearch, mut ahead: Tally) -> Option<Prefix> {
        let (order, mut prefix, mut random) = (search.order, None, 1u64);
        while self.len > 0 {
            // The pivot is the median of three random samples, so sorted and periodic rows are not a worst case.
            let mut sample = || {
                random = random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
                order.key(self.logits[(((random >> 32) * self.len as u64) >> 32) as usize])
            };
            let (a, b, c) = (sample(), sample(), sample());
            let key = a.min(b).max(a.max(b).min(c));
            let (above, tied) = self.tally(search, key);
            let (before, through) = (ahead + above, ahead + above + tied);
            if before.amount >= search.amount {
                self.keep_side(search, key, Side::Above);
            } else if through.amount >= search.amount {
                let needed = (search.amount - before.amount) / (tied.amount / tied.count as f64);
                let ties = (needed.ceil() as usize).clamp(1, tied.count);
                let len = before.count + ties;
                return Some(Prefix { order, key, len, ties: (ties < tied.count).then_some(ties) });
            } else {
                (ahead, prefix) = (through, Some(Prefix { order, key, len: through.count, ties: None }));
                self.keep_side(search, key, Side::Below);
            }
        }
        prefix
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Above,
    Below,
}

/// The parameters of one search for a prefix.
#[derive(Clone, Copy)]
struct PrefixSearch {
    isa: Isa,
    order: Order,
    /// The weights that tokens add towards `amount`. Without them, each token counts as 1.
    weights: Option<Softmax>,
    amount: f64,
}
