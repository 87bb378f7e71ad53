//! The candidates of all rows, as tensors of stock ggml ops.
//!
//! Every value is finite, because fast-math breaks infinities: a token that is dropped gets [`GONE`] added to its
//! logit. After a bounded top-k, the tensors hold only a narrow *window* of the vocabulary.
//!
//! Work is put off where that saves nodes. Cuts by rank share one sorted copy of the logits, and only shorten a prefix
//! of it. The logits are *settled* when they are next needed: the prefix is then applied to them, with ties going to
//! the lowest id.

use super::reduce::{self, Maximum};
use super::sieve::{self, TAG};
use crate::graph::{Index, MAX_GATHER, Permutation, Tensor, View};
use crate::program::LIMIT;

/// Added to the logit of a token that is gone.
pub(super) const GONE: f32 = -1e30;
/// Temperatures saturate at this value and its reciprocal, so that dropped tokens stay far below the live ones.
pub(super) const MAX_TEMPERATURE: f32 = 1e20;
/// The smallest gap for [`DeviceRows::keep_within`]. A GPU would treat a denormal gap as 0.
pub(super) const LEAST_GAP: f32 = f32::MIN_POSITIVE;

/// The logits of all rows, with the temperature and the cuts that are yet to be applied to them.
#[derive(Clone, Copy)]
pub(crate) struct DeviceRows<'g> {
    /// `[width, rows]`, before the temperature.
    logits: Tensor<'g>,
    /// Which tokens the columns stand for. Without a window, a column's index is the token's id.
    window: Option<Window<'g>>,
    n_tokens: usize,
    /// Whether other nodes may read `logits`, in which case an edit must copy them first.
    shared: bool,
    /// The result of [`best`](Self::best), once it has been built.
    best: Option<View<'g>>,
    temperature: Option<View<'g>>,
    /// A pending greedy cut: 0 in rows that keep only their best token, and 1 in the others.
    several: Option<View<'g>>,
    prefix: Option<SortedPrefix<'g>>,
}

/// A subset of the vocabulary. Once the logits are settled, tokens with equal logits are in id order.
#[derive(Clone, Copy)]
struct Window<'g> {
    /// Each candidate's id, times [`TAG`].
    tags: Tensor<'g>,
    is_in_id_order: bool,
}

/// The best-first prefix that the cuts by rank have left.
#[derive(Clone, Copy)]
struct SortedPrefix<'g> {
    /// The logits, largest first. Just after a sieve, these are only the best of them.
    sorted: Tensor<'g>,
    /// `0, 1, …` along `sorted`.
    ranks: Tensor<'g>,
    /// The cached [`DeviceRows::gaps_of`] `sorted`. A new temperature clears it.
    gaps: Option<Tensor<'g>>,
    /// 1 for the ranks that are kept, and 0 for the others. `None` keeps all.
    kept: Option<Tensor<'g>>,
    /// Whether [`DeviceRows::logits`] already reflect `kept`.
    is_applied: bool,
}

impl<'g> SortedPrefix<'g> {
    fn new(sorted: Tensor<'g>, is_applied: bool) -> Self {
        let ranks = sorted.graph().arange(sorted.width());
        Self { sorted: sorted.named("sorted"), ranks, gaps: None, kept: None, is_applied }
    }

    /// 1 for the first `count` ranks.
    fn leading(self, count: View<'g>) -> Tensor<'g> {
        (count.repeat([self.sorted.width(), self.sorted.n_rows()]) - self.ranks).step()
    }
}

/// 1 where a logit is not gone.
pub(super) fn is_alive(logits: Tensor<'_>) -> Tensor<'_> {
    (logits - GONE / 10.0).step()
}

/// 0 where a logit is alive, and hugely negative where it is gone.
pub(super) fn if_gone(logits: Tensor<'_>) -> Tensor<'_> {
    (logits - GONE / 10.0).clamp(GONE, 0.0)
}

/// 0 where `keep` is 1, and `GONE` where it is 0.
fn unless(keep: Tensor<'_>) -> Tensor<'_> {
    keep.affine(-GONE, GONE)
}

/// 1 for the `count` largest `keys` of each row, with ties going to the lowest column. `sorted` holds the same values,
/// largest first.
pub(super) fn mask_of_largest<'g>(keys: Tensor<'g>, sorted: Tensor<'g>, count: Tensor<'g>) -> Tensor<'g> {
    let last = sorted.gather((count - 1.0).clamp_to_index(sorted.width()));
    let side = (keys - last).sign();
    let (above, tied) = (side.relu(), 1.0 - side.abs());
    above + tied * tied.cumsum().lt(count - reduce::sum(above) + 0.5)
}

/// For each of `weights`, how far the mass before it falls short of a share `p` of their sum. A token's own weight is
/// not counted, so the token that crosses `p` still has room.
pub(super) fn room_in_mass<'g>(weights: Tensor<'g>, p: View<'g>) -> Tensor<'g> {
    let (through, width) = (weights.cumsum(), weights.width());
    weights - through + through.view(width - 1..width) * p
}

impl<'g> DeviceRows<'g> {
    /// Starts from a model's logits, which may be any values. NaN and -inf are gone, and padding beyond `n_tokens` is
    /// cut off.
    pub(crate) fn new(logits: Tensor<'g>, n_tokens: usize) -> Self {
        let logits = logits.truncate(n_tokens);
        // Halving first makes the sum positive for every finite value.
        let alive = logits.affine(0.5, f32::MAX).step();
        Self::of((logits.finite(LIMIT) + unless(alive)).named("finite"), None, n_tokens)
    }

    fn of(logits: Tensor<'g>, window: Option<Window<'g>>, n_tokens: usize) -> Self {
        Self {
            logits,
            window,
            n_tokens,
            shared: false,
            best: None,
            temperature: None,
            several: None,
            prefix: None,
        }
    }

    /// The shape of the logits once they are settled.
    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.prefix.map_or(self.logits, |prefix| prefix.sorted).width(), self.logits.n_rows()]
    }

    /// The tags of a narrow window, in the order of the settled logits.
    pub(super) fn tags(&self) -> Option<Tensor<'g>> {
        self.window.map(|window| window.tags)
    }

    /// The id of each of the settled logits.
    pub(crate) fn ids(&self) -> Tensor<'g> {
        self.tags().map_or_else(|| self.columns(), |tags| tags / TAG)
    }

    /// `0, 1, …` in every row.
    fn columns(&self) -> Tensor<'g> {
        self.logits.graph().arange(self.logits.width()).repeat(self.shape())
    }

    /// The logits before the temperature, with every cut applied. This can reorder a window.
    pub(super) fn settled(&mut self) -> Tensor<'g> {
        match (self.prefix, self.several.take()) {
            (Some(prefix), several) if several.is_some() || !prefix.is_applied => self.apply(prefix, several),
            (None, Some(several)) => {
                let others = (self.columns() - reduce::maximum(self.logits).column).abs().step();
                self.logits = self.logits + others * unless(several.copy());
            }
            _ => {}
        }
        self.shared = true;
        self.logits
    }

    /// Applies a prefix, and any pending greedy cut, to the logits.
    fn apply(
        &mut self,
        prefix @ SortedPrefix { sorted, kept, .. }: SortedPrefix<'g>,
        several: Option<View<'g>>,
    ) {
        let width = sorted.width();
        let count = kept.map_or_else(|| sorted.column(0).filled(width as f32), reduce::sum);
        let count = several.map_or(count, |several| count * several).clamp(1.0, width as f32).named("count");
        let kept = prefix.leading(count.into());
        let logits = match &mut self.window {
            Some(window) => {
                // Sorting against the last logit that stays puts the survivors first, with ties in id order.
                let last = sorted.gather(View::from(count - 1.0).trusted_index(width));
                let columns = sieve::by_threshold(self.logits, window.tags, last, width);
                *window = Window { tags: window.tags.gather(columns).named("window"), is_in_id_order: false };
                self.logits.gather(columns) + unless(kept)
            }
            None => self.logits + unless(mask_of_largest(self.logits, sorted, count)),
        };
        self.logits = logits.named("cut");
        self.prefix = Some(SortedPrefix { kept: Some(kept), is_applied: true, ..prefix });
    }

    /// Settles a window and puts it in id order. That must precede any op that can make different logits tie.
    pub(super) fn order_by_id(&mut self) {
        if self.window.is_none() {
            return;
        }
        let logits = self.settled();
        if let Some(Window { tags, is_in_id_order: false }) = self.window {
            let order = (-tags).order_finite();
            self.logits = order.apply(logits);
            self.window = Some(Window { tags: order.apply(tags), is_in_id_order: true });
        }
    }

    /// The best logit before the temperature, as a column.
    pub(super) fn best(&mut self) -> View<'g> {
        self.shared = true;
        *self.best.get_or_insert_with(|| match self.prefix {
            Some(prefix) => prefix.sorted.view(0..1),
            None => reduce::maximum(self.logits).value.into(),
        })
    }

    pub(crate) fn alive(&mut self) -> Tensor<'g> {
        is_alive(self.settled())
    }

    /// Each logit less the best, divided by the temperature. For a token that is gone, its exponential is exactly 0.
    pub(super) fn gaps(&mut self) -> Tensor<'g> {
        let logits = self.settled();
        self.gaps_of(logits)
    }

    /// As [`gaps`](Self::gaps), for some of these logits or a reordering of them.
    pub(super) fn gaps_of(&mut self, logits: Tensor<'g>) -> Tensor<'g> {
        let gaps = logits - self.best();
        self.temperature.map_or(gaps, |t| gaps / t).clamp(-4.0 * LIMIT, 0.0)
    }

    pub(crate) fn logprobs(&mut self) -> Tensor<'g> {
        let gaps = self.gaps();
        (gaps - reduce::sum(gaps.exp()).ln()).named("logprobs")
    }

    /// The logits after the temperature, saturated. The values for tokens that are gone are unspecified.
    pub(crate) fn scaled(&mut self) -> Tensor<'g> {
        let logits = self.settled();
        self.temperature.map_or(logits, |t| logits / t).clamp(-LIMIT, LIMIT)
    }

    /// Gives the live tokens new logits, which may be any values.
    pub(crate) fn replace_by_any(&mut self, logits: Tensor<'g>) {
        self.replace(logits.finite(LIMIT));
    }

    /// Gives the live tokens new logits, which must be within `LIMIT`.
    pub(super) fn replace(&mut self, logits: Tensor<'g>) {
        *self = Self::of(logits + unless(self.alive()), self.window, self.n_tokens);
    }

    /// Drops the tokens where `keep` is 0. Every other value of `keep` must be 1.
    pub(crate) fn keep(&mut self, keep: Tensor<'g>) {
        let logits = self.settled() + unless(keep);
        *self = Self { temperature: self.temperature, ..Self::of(logits, self.window, self.n_tokens) };
    }

    /// Divides by a saturated temperature, and leaves only the best token where `several` is 0.
    pub(super) fn divide(&mut self, t: View<'g>, several: View<'g>) {
        let product =
            |earlier: View<'g>| (earlier * t).clamp(MAX_TEMPERATURE.recip(), MAX_TEMPERATURE).into();
        self.temperature = Some(self.temperature.map_or(t, product));
        self.several = Some(self.several.map_or(several, |earlier| (earlier * several).into()));
        if let Some(prefix) = &mut self.prefix {
            prefix.gaps = None;
        }
    }

    /// As [`divide`](Self::divide), by a temperature that the graph has worked out, and that may be 0.
    pub(super) fn divide_by_any(&mut self, t: Tensor<'g>) {
        let several = t.step();
        self.divide(
            (t + (1.0 - several)).clamp(MAX_TEMPERATURE.recip(), MAX_TEMPERATURE).into(),
            several.into(),
        );
    }

    /// The current prefix. The first call sorts the logits.
    fn prefix(&mut self) -> SortedPrefix<'g> {
        self.shared = true;
        *self
            .prefix
            .get_or_insert_with(|| SortedPrefix::new(self.logits.order_finite().apply(self.logits), true))
    }

    fn sorted_gaps(&mut self) -> Tensor<'g> {
        let prefix = self.prefix();
        let gaps = prefix.gaps.unwrap_or_else(|| self.gaps_of(prefix.sorted));
        self.prefix = Some(SortedPrefix { gaps: Some(gaps), ..prefix });
        gaps
    }

    /// The logits before the temperature, largest first, with those beyond the prefix gone.
    pub(super) fn ranked(&mut self) -> Tensor<'g> {
        let SortedPrefix { sorted, kept, .. } = self.prefix();
        kept.map_or(sorted, |kept| sorted + unless(kept))
    }

    /// Shortens the prefix to the ranks where `keep` is 1, or to `min_keep` of them if that is more.
    fn shorten(&mut self, keep: Tensor<'g>, min_keep: Option<View<'g>>) {
        let prefix = self.prefix();
        let keep = min_keep.map_or(keep, |min_keep| (keep + prefix.leading(min_keep)).step());
        let kept = prefix.kept.map_or(keep, |kept| kept * keep).named("kept");
        self.prefix = Some(SortedPrefix { kept: Some(kept), is_applied: false, ..prefix });
    }

    /// Leaves at most the best `count` tokens of each row, and at least one.
    pub(super) fn limit(&mut self, count: View<'g>) {
        let keep = self.prefix().leading(count);
        self.shorten(keep, None);
    }

    pub(super) fn keep_mass(&mut self, p: View<'g>, min_keep: Option<View<'g>>) {
        let weights = self.sorted_gaps().exp();
        let weights = self.prefix().kept.map_or(weights, |kept| weights * kept);
        self.shorten(room_in_mass(weights, p).step(), min_keep);
    }

    /// Keeps the tokens whose scaled logit is less than `gap` below the best, and at least `min_keep`.
    pub(super) fn keep_within(&mut self, gap: View<'g>, min_keep: Option<View<'g>>) {
        if self.prefix.is_none() && min_keep.is_none() {
            let keep = (self.gaps() + gap).step();
            let best = self.best;
            self.keep(keep);
            self.best = best;
        } else {
            let keep = (self.sorted_gaps() + gap).step();
            self.shorten(keep, min_keep);
        }
    }

    /// 1 for the best `count` of the settled logits.
    pub(super) fn best_tokens(&mut self, count: Tensor<'g>) -> Tensor<'g> {
        mask_of_largest(self.settled(), self.prefix().sorted, count)
    }

    /// The order of each row by falling `keys`, which are within `LIMIT`, with the tokens that are gone last. Also
    /// returns the keys that give this order.
    pub(super) fn order_by(&mut self, keys: Tensor<'g>) -> (Permutation<'g>, Tensor<'g>) {
        let keys = keys + unless(self.alive());
        (keys.order_finite(), keys)
    }

    /// The columns of the `n` best `scores`, in no order. The scores are in the order of the settled logits.
    pub(super) fn top(&self, scores: Tensor<'g>, n: usize) -> Index<'g> {
        if let Some(tags) = self.tags() {
            return sieve::best(scores, tags, n);
        }
        let (candidates, tags) = sieve::candidates(scores, n);
        (tags.gather(sieve::best(candidates, tags, n)) / TAG).clamp_to_index(self.n_tokens)
    }

    /// Returns the winner's column among the settled logits, and its id. `noise` builds the negated Gumbel noise, if
    /// the program has any.
    pub(super) fn draw(
        &mut self,
        noise: impl FnOnce(&Self) -> Option<Tensor<'g>>,
    ) -> (Index<'g>, Tensor<'g>) {
        // A greedy row needs no cut here: with its noise multiplied by 0, its best token wins anyway.
        let unsettled = if self.prefix.is_none() { self.several.take() } else { None };
        let logits = self.settled();
        let noise = noise(self);
        let scores = noise.map(|noise| self.gaps() - unsettled.map_or(noise, |several| noise * several));
        self.several = unsettled;
        let drawn = match (scores, self.tags()) {
            // Scores with noise tie only by rounding, so any backend's order will do.
            (Some(scores), Some(_)) if unsettled.is_none() => scores.ranks(0..1),
            _ => {
                let Maximum { value, column } = reduce::maximum(scores.unwrap_or(logits));
                self.best = self.best.or(Some(value.into()));
                let drawn = column.clamp_to_index(logits.width());
                if self.window.is_none() {
                    return (drawn, column);
                }
                drawn
            }
        };
        (drawn, self.ids_at(drawn))
    }

    /// The ids at some columns of the settled logits.
    pub(super) fn ids_at(&self, columns: Index<'g>) -> Tensor<'g> {
        self.tags().map_or_else(|| columns.to_tensor(), |tags| tags.gather(columns) / TAG)
    }

    /// Keeps the best `width` tokens in a window, if there are more.
    pub(super) fn narrow(&mut self, width: usize) {
        if width >= self.shape()[0] {
            return;
        }
        let logits = if self.prefix.is_some() { self.settled() } else { self.logits };
        let (logits, tags) =
            self.tags().map_or_else(|| sieve::candidates(logits, width), |tags| (logits, tags));
        *self = Self {
            temperature: self.temperature,
            several: self.several,
            prefix: Some(SortedPrefix::new(logits.gather(logits.ranks(0..width)), false)),
            ..Self::of(logits, Some(Window { tags, is_in_id_order: false }), self.n_tokens)
        };
    }

    /// Applies edits `[id, shrink, add, ban]`, given as `[4 · edits, rows]`.
    pub(super) fn edit(&mut self, list: Tensor<'g>) {
        let (n_edits, n_rows) = (list.width() / 4, self.logits.n_rows());
        let edits = list.reshape([4, n_edits, n_rows]);
        let [ids, shrink, add, ban] = [0, 1, 2, 3].map(|i| edits.column(i).reshape([n_edits, n_rows]));
        let apply = |x: Tensor<'g>, shrink: Tensor<'g>, add: Tensor<'g>, ban: Tensor<'g>| {
            let edited = (x.relu() / shrink + x.clamp(-LIMIT, 0.0) * shrink).clamp(-LIMIT, LIMIT) + add;
            edited.clamp(-LIMIT, LIMIT) + unless(is_alive(x)) + ban * GONE
        };
        let ids = ids.clamp_to_index(self.n_tokens);
        self.widened(|logits, shared| {
            if n_edits > MAX_GATHER {
                // Too many to gather: spread the edits over the vocabulary instead.
                let spread = |neutral, values| logits.filled(neutral).scatter_in_place(ids, values);
                return apply(logits, spread(1.0, shrink), spread(0.0, add), spread(0.0, ban));
            }
            let edited = apply(logits.gather(ids), shrink, add, ban);
            if shared { logits.scatter(ids, edited) } else { logits.scatter_in_place(ids, edited) }
        });
    }

    /// The logits over the whole vocabulary after the temperature, with -inf for tokens that are gone. This is for the
    /// kernel, since only the CPU handles infinities reliably.
    pub(crate) fn with_infinities(mut self) -> Tensor<'g> {
        self.widened(|logits, _| logits);
        self.logits + is_alive(self.logits).ln()
    }

    /// Spreads the logits over the whole vocabulary, applies the temperature, lets `change` replace them, and narrows
    /// them again. `change` is also told whether other nodes may read the logits that it gets.
    pub(super) fn widened(&mut self, change: impl FnOnce(Tensor<'g>, bool) -> Tensor<'g>) {
        let [width, n_rows] = self.shape();
        if self.temperature.is_some() {
            let scaled = self.scaled();
            self.replace(scaled);
        } else if self.prefix.is_some() {
            self.settled();
        }
        if let Some(tags) = self.tags() {
            let gone = tags.column(0).filled(GONE).repeat([self.n_tokens, n_rows]);
            let ids = self.ids().clamp_to_index(self.n_tokens);
            *self = Self::of(gone.scatter_in_place(ids, self.logits), None, self.n_tokens);
        }
        *self = Self::of(change(self.logits, self.shared), None, self.n_tokens);
        self.narrow(width);
    }
}
