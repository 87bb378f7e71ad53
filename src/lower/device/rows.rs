//! The candidates in stock ggml ops.
//!
//! They always stay in id order, and every value is finite, since fast-math breaks infinities. Cuts
//! work on one sorted copy and only lower a count; the count is applied when the logits are next
//! needed, and that is also where ties go to the lowest id.

use super::feed::{Lists, MASK_BITS};
use crate::graph::{Index, MAX_GATHER, Permutation, Tensor};
use crate::program::Op;

/// Logits saturate here, so that their squares can be summed.
const LIMIT: f32 = 1e15;
/// Added to the logit of a token that is gone.
const GONE: f32 = -1e30;
/// Temperatures saturate at this and its reciprocal, which keeps the gone apart from the living.
const MAX_TEMPERATURE: f32 = 1e20;
/// Extra candidates in a narrow window, so that a tie at its edge is rarely cut by `TOP_K`.
const WINDOW_SLACK: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Rows<'g> {
    /// `[width, rows]`, before the temperature.
    logits: Tensor<'g>,
    /// The ids of a narrow window. Otherwise the column is the id.
    ids: Option<Tensor<'g>>,
    n_tokens: usize,
    /// Whether anything else may read `logits`, so that an edit must copy them.
    shared: bool,
    best: Option<Tensor<'g>>,
    temperature: Option<Tensor<'g>>,
    /// 1 in rows where only the best is left. Not yet applied to `logits`.
    only_best: Option<Tensor<'g>>,
    /// The logits, largest first. Those from `count` on are gone.
    sorted: Option<Tensor<'g>>,
    count: Option<Tensor<'g>>,
    count_applied: bool,
}

/// 1 where a logit is not gone.
pub(crate) fn is_alive(logits: Tensor<'_>) -> Tensor<'_> {
    (logits - GONE / 10.0).step()
}

/// 0 where `keep` is 1, and `GONE` where it is 0.
fn unless(keep: Tensor<'_>) -> Tensor<'_> {
    keep.affine(-GONE, GONE)
}

/// 1 for the first `count` columns of `keys` in the order of `sorted`, which holds the same values.
pub(crate) fn first<'g>(keys: Tensor<'g>, sorted: Tensor<'g>, count: Tensor<'g>) -> Tensor<'g> {
    let last = sorted.gather((count - 1.0).clamp_to_index(sorted.width()));
    let side = (keys - last).sign();
    let (above, tied) = (side.relu(), 1.0 - side.abs());
    above + tied * tied.cumsum().lt(count - above.sum() + 0.5)
}

/// How many of the leading `weights` it takes to reach (or, with `exceed`, to pass) a share `p` of
/// their sum. A `p` of 1 takes all.
pub(crate) fn count_for_mass<'g>(weights: Tensor<'g>, p: Tensor<'g>, exceed: bool) -> Tensor<'g> {
    let goal = (p + (p - (1.0 - f32::EPSILON / 2.0)).step()) * weights.sum();
    // Count only the mass ahead of a token, so the one that crosses `p` stays.
    let ahead = weights.cumsum() - weights;
    if exceed { ahead.le(goal) } else { ahead.lt(goal) }.sum()
}

impl<'g> Rows<'g> {
    pub(crate) const LIMIT: f32 = LIMIT;

    /// The number of candidates that `op` leaves of `width`.
    pub(crate) fn width_after(op: Op, width: usize) -> usize {
        match op {
            Op::KeepBest { capacity, .. } if capacity <= MAX_GATHER - WINDOW_SLACK => {
                width.min(capacity + WINDOW_SLACK)
            }
            _ => width,
        }
    }

    /// Any logits: NaN and -inf are gone, and so is the padding beyond `n_tokens`.
    pub(crate) fn new(logits: Tensor<'g>, n_tokens: usize) -> Self {
        let logits = if logits.width() > n_tokens { logits.slice(0..n_tokens) } else { logits };
        // Halved first, so that the sum is positive for every finite value.
        let alive = logits.affine(0.5, f32::MAX).step();
        Self::of((logits.finite(LIMIT) + unless(alive)).named("finite"), None, n_tokens)
    }

    fn of(logits: Tensor<'g>, ids: Option<Tensor<'g>>, n_tokens: usize) -> Self {
        let (best, temperature, only_best, sorted, count) = (None, None, None, None, None);
        Self {
            logits,
            ids,
            n_tokens,
            shared: false,
            best,
            temperature,
            only_best,
            sorted,
            count,
            count_applied: true,
        }
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.logits.width(), self.logits.n_rows()]
    }

    pub(crate) fn window(&self) -> Option<Tensor<'g>> {
        self.ids
    }

    /// `0, 1, …` in every row.
    pub(crate) fn columns(&self) -> Tensor<'g> {
        self.logits.graph().arange(self.logits.width()).repeat(self.shape())
    }

    /// The logits before the temperature, with every cut applied.
    pub(super) fn settled(&mut self) -> Tensor<'g> {
        if let Some(only_best) = self.only_best.take() {
            let best = self.logits.argmax_finite().to_tensor();
            self.logits = self.logits + (self.columns() - best).abs().step() * (only_best * GONE);
        }
        if let (Some(sorted), Some(count), false) = (self.sorted, self.count, self.count_applied) {
            self.logits = (self.logits + unless(first(self.logits, sorted, count))).named("cut");
            self.count_applied = true;
        }
        self.shared = true;
        self.logits
    }

    /// The best logit before the temperature, as a column.
    pub(super) fn best(&mut self) -> Tensor<'g> {
        self.shared = true;
        *self.best.get_or_insert_with(|| match self.sorted {
            Some(sorted) => sorted.column(0),
            None => self.logits.row_max_finite(),
        })
    }

    pub(crate) fn alive(&mut self) -> Tensor<'g> {
        is_alive(self.settled())
    }

    /// Each logit less the best, after the temperature. The gone have a probability of exactly 0.
    pub(crate) fn gaps(&mut self) -> Tensor<'g> {
        let logits = self.settled();
        self.gaps_of(logits)
    }

    pub(crate) fn gaps_of(&mut self, logits: Tensor<'g>) -> Tensor<'g> {
        let gaps = logits - self.best();
        self.temperature.map_or(gaps, |t| gaps / t).clamp(-4.0 * LIMIT, 0.0)
    }

    pub(crate) fn logprobs(&mut self) -> Tensor<'g> {
        let gaps = self.gaps();
        (gaps - gaps.exp().sum().ln()).named("logprobs")
    }

    /// The logits after the temperature, saturated. Those of the gone mean nothing.
    pub(crate) fn scaled(&mut self) -> Tensor<'g> {
        let logits = self.settled();
        self.temperature.map_or(logits, |t| logits / t).clamp(-LIMIT, LIMIT)
    }

    /// Gives the living new logits, within `LIMIT`.
    pub(crate) fn replace(&mut self, logits: Tensor<'g>) {
        *self = Self::of(logits + unless(self.alive()), self.ids, self.n_tokens);
    }

    /// Drops the tokens where `keep` is 0. It is 1 elsewhere.
    pub(crate) fn keep(&mut self, keep: Tensor<'g>) {
        let logits = self.settled() + unless(keep);
        *self = Self { temperature: self.temperature, ..Self::of(logits, self.ids, self.n_tokens) };
    }

    pub(crate) fn divide(&mut self, t: Tensor<'g>) {
        let greedy = 1.0 - t.step();
        let saturate = |t: Tensor<'g>| t.clamp(MAX_TEMPERATURE.recip(), MAX_TEMPERATURE);
        // A greedy row has one token left, and keeps its scale.
        let t = saturate(t + greedy);
        self.temperature = Some(self.temperature.map_or(t, |earlier| saturate(earlier * t)));
        match self.sorted {
            Some(_) => {
                self.limit(greedy.affine(1.0 - self.logits.width() as f32, self.logits.width() as f32))
            }
            None => self.only_best = Some(self.only_best.map_or(greedy, |earlier| earlier.max(greedy))),
        }
    }

    /// The logits before the temperature, largest first, with those beyond the count gone.
    pub(crate) fn ranked(&mut self) -> Tensor<'g> {
        let sorted = self.sorted();
        self.count.map_or(sorted, |count| sorted + unless(self.columns().lt(count)))
    }

    /// Leaves at most the best `count` tokens of each row.
    pub(crate) fn limit(&mut self, count: Tensor<'g>) {
        self.sorted();
        let count = count.clamp(1.0, self.logits.width() as f32);
        self.count = Some(self.count.map_or(count, |earlier| earlier.min(count)).named("count"));
        self.count_applied = false;
    }

    /// 1 for the best `count` tokens of each row.
    pub(crate) fn best_tokens(&mut self, count: Tensor<'g>) -> Tensor<'g> {
        let sorted = self.sorted();
        first(self.settled(), sorted, count)
    }

    /// Each row's order by `keys`, which are within `LIMIT`, with the gone last; and those keys.
    pub(crate) fn order_by(&mut self, keys: Tensor<'g>) -> (Permutation<'g>, Tensor<'g>) {
        let keys = keys + unless(self.alive());
        (keys.order_finite(), keys)
    }

    /// The columns of the `k` largest of `scores`, in no order.
    pub(super) fn top(&self, scores: Tensor<'g>, k: usize) -> Index<'g> {
        if self.ids.is_some() { scores.top_k_by_sorting(k) } else { scores.top_k_finite(k) }
    }

    /// Keeps `k` tokens, and narrows to a window if `capacity` allows.
    pub(super) fn keep_best(&mut self, k: Tensor<'g>, capacity: usize) {
        self.narrow(capacity.saturating_add(WINDOW_SLACK));
        self.limit(k.floor());
    }

    pub(crate) fn keep_mass(&mut self, p: Tensor<'g>, min_keep: Tensor<'g>) {
        let ranked = self.ranked();
        let weights = self.gaps_of(ranked).exp();
        self.limit(count_for_mass(weights, p, false).max(min_keep));
    }

    /// Keeps tokens whose scaled logit is within `gap` of the best, and at least `min_keep`.
    pub(crate) fn keep_within(&mut self, gap: Tensor<'g>, min_keep: Option<Tensor<'g>>) {
        let floor = -gap.relu();
        if self.sorted.is_none() && min_keep.is_none() {
            let keep = self.gaps().ge(floor);
            let best = self.best;
            self.keep(keep);
            self.best = best;
        } else {
            let sorted = self.sorted();
            let count = self.gaps_of(sorted).ge(floor).sum();
            self.limit(min_keep.map_or(count, |min_keep| count.max(min_keep)));
        }
    }

    pub(super) fn edit(&mut self, list: Lists<'g>) {
        let (list, n_rows) = (list.fetch(), self.logits.n_rows());
        let n_edits = list.width() / 4;
        let edits = list.reshape([4, n_edits, n_rows]);
        let [ids, shrink, add, ban] = [0, 1, 2, 3].map(|i| edits.column(i).reshape([n_edits, n_rows]));
        let apply = |x: Tensor<'g>, shrink: Tensor<'g>, add: Tensor<'g>, ban: Tensor<'g>| {
            let edited = (x.relu() / shrink + x.clamp(-LIMIT, 0.0) * shrink).clamp(-LIMIT, LIMIT) + add;
            edited.clamp(-LIMIT, LIMIT) + unless(is_alive(x)) + ban * GONE
        };
        let ids = ids.clamp_to_index(self.n_tokens);
        self.widened(|wide| {
            if n_edits > MAX_GATHER {
                // Too many to gather: spread the edits over the vocabulary instead.
                let spread = |neutral, values| wide.logits.filled(neutral).scatter_in_place(ids, values);
                return apply(wide.logits, spread(1.0, shrink), spread(0.0, add), spread(0.0, ban));
            }
            let edited = apply(wide.logits.gather(ids), shrink, add, ban);
            if wide.shared {
                wide.logits.scatter(ids, edited)
            } else {
                wide.logits.scatter_in_place(ids, edited)
            }
        });
    }

    pub(super) fn mask(&mut self, list: Lists<'g>) {
        let (pieces, [_, n_rows], n_tokens) = (list.fetch(), self.shape(), self.n_tokens);
        let (graph, n_pieces) = (pieces.graph(), pieces.width());
        // Bit i of a piece is the first binary digit of the fraction of piece / 2^(i + 1). The powers
        // are rounded to whole numbers and then scaled, so that they are exact on every backend.
        let powers = (graph.arange(MASK_BITS).affine(-2f32.ln(), (MASK_BITS - 1) as f32 * 2f32.ln()).exp()
            + 0.5)
            .floor();
        let pieces = pieces.reshape([1, n_pieces * n_rows]).repeat([MASK_BITS, n_pieces * n_rows]);
        let fractions = (pieces * (powers / (1 << MASK_BITS) as f32)).fract();
        let banned = (fractions - (0.5 - 0.5f32.powi(MASK_BITS as i32 + 1))).step();
        let banned = banned.reshape([MASK_BITS * n_pieces, n_rows]).slice(0..n_tokens);
        self.widened(|wide| wide.logits + banned * GONE);
    }

    /// The logits over the whole vocabulary after the temperature, with -inf for the gone.
    /// Only the CPU can be trusted with that.
    pub(crate) fn with_infinities(mut self) -> Tensor<'g> {
        self.widened(|wide| wide.logits);
        self.logits + is_alive(self.logits).ln()
    }

    /// What a draw maximises: the gaps plus `noise`, or without noise just the logits.
    pub(super) fn scores(&mut self, noise: Option<Tensor<'g>>) -> Tensor<'g> {
        // The best token of a greedy row wins anyway, once it has no noise.
        let only_best = self.only_best.take();
        let scores = match noise {
            Some(noise) => self.gaps() + only_best.map_or(noise, |only_best| noise * (1.0 - only_best)),
            None => self.settled(),
        };
        self.only_best = only_best;
        scores
    }

    /// Replaces the logits by a function of them over the whole vocabulary, after the temperature.
    fn widened(&mut self, change: impl FnOnce(&Self) -> Tensor<'g>) {
        let [width, n_rows] = self.shape();
        if self.temperature.is_some() {
            let scaled = self.scaled();
            self.replace(scaled);
        } else if self.sorted.is_some() {
            self.settled();
        }
        if let Some(ids) = self.ids {
            let gone = ids.column(0).filled(GONE).repeat([self.n_tokens, n_rows]);
            *self = Self::of(
                gone.scatter_in_place(ids.clamp_to_index(self.n_tokens), self.logits),
                None,
                self.n_tokens,
            );
        }
        *self = Self::of(change(self), None, self.n_tokens);
        self.narrow(width);
    }

    fn narrow(&mut self, width: usize) {
        if width >= self.logits.width() || width > MAX_GATHER {
            return;
        }
        let logits = self.settled();
        let columns = self.top(logits, width).to_tensor();
        let columns = (-columns).order_finite().apply(columns).named("window");
        let index = columns.clamp_to_index(logits.width());
        let ids = self.ids.map_or(columns, |ids| ids.gather(index));
        *self = Self {
            temperature: self.temperature,
            ..Self::of(logits.gather(index), Some(ids), self.n_tokens)
        };
    }

    fn sorted(&mut self) -> Tensor<'g> {
        if let Some(sorted) = self.sorted {
            return sorted;
        }
        let only_best = self.only_best.take();
        let sorted = self.logits.order_finite().apply(self.logits).named("sorted");
        (self.sorted, self.shared) = (Some(sorted), true);
        if let Some(only_best) = only_best {
            self.limit(only_best.affine(1.0 - sorted.width() as f32, sorted.width() as f32));
        }
        sorted
    }
}
