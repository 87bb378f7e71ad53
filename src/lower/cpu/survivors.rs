//! The surviving tokens of one row, and the steps that ops take on them.

use std::hint::select_unpredictable;

use super::block::{Block, DEAD};
use super::deferred::{Deferred, Nucleus, Patch};
use super::ranking::Ranked;
use super::row::{KernelRow, RowStore};
use super::select::{Goal, Order, Pool, Prefix};
use super::simd::{Isa, vectorize};
use super::softmax::{LogNormalizer, Softmax, round_up};
use super::source::Known;
use super::unseen::Unseen;
use crate::program::inputs::PackedEdit;
use crate::program::noise::Key;

/// A product of temperatures saturates at these bounds. Far beyond them, a scaled difference of logits would
/// overflow even in `f64`.
const TEMPERATURES: [f64; 2] = [1e-200, 1e200];

/// One thread's scratch memory. It holds two rows of logits, and a third once adaptive-p has run.
pub(crate) struct Workspace {
    isa: Isa,
    store: RowStore,
    patches: Vec<Patch>,
    buffers: Buffers,
}

#[derive(Default)]
pub(super) struct Buffers {
    pool: Pool,
    pub ranked: Vec<Ranked>,
    /// The logits by id, as they were before adaptive-p's transform.
    before_adaptive: Vec<f32>,
}

impl Workspace {
    pub(crate) fn new(n_tokens: usize) -> Self {
        Self::with_isa(Isa::widest(), n_tokens)
    }

    pub(super) fn with_isa(isa: Isa, n_tokens: usize) -> Self {
        let mut workspace =
            Self { isa, store: RowStore::default(), patches: Vec::new(), buffers: Buffers::default() };
        workspace.store.reserve(n_tokens);
        workspace.buffers.pool.reserve(n_tokens);
        workspace
    }

    /// Starts work on a row, with all of its known tokens alive.
    pub(super) fn row<'a>(&'a mut self, known: Known<'a>) -> Survivors<'a> {
        let (row, n_tokens, unseen) = match known {
            Known::Whole { logits, maxima } => {
                (KernelRow::new(self.isa, &mut self.store, logits, maxima), logits.len(), None)
            }
            Known::Listed { n_tokens, ids, logits, unseen } => {
                (KernelRow::listed(self.isa, &mut self.store, ids, logits), n_tokens, unseen)
            }
        };
        self.buffers.pool.reserve(n_tokens);
        Survivors {
            row,
            unseen,
            is_proven: true,
            is_partial: unseen.is_some(),
            buffers: &mut self.buffers,
            n_tokens,
            temperature: 1.0,
            total: None,
            deferred: Deferred::new(&mut self.patches),
            before_adaptive: None,
        }
    }
}

/// The tokens of a row that are still alive.
///
/// NaN and -inf are dead, +inf counts as `f32::MAX`, and ties go to the lowest id. Every method
/// accepts an empty row. If some tokens are unseen, results count only while [`is_proven`](Self::is_proven).
pub(crate) struct Survivors<'a> {
    pub(super) row: KernelRow<'a>,
    pub(super) unseen: Option<Unseen>,
    pub(super) is_proven: bool,
    /// Whether the row started with unseen tokens.
    pub(super) is_partial: bool,
    pub(super) buffers: &'a mut Buffers,
    pub(super) n_tokens: usize,
    /// The pending temperature, which the row's logits are yet to be divided by.
    pub(super) temperature: f64,
    /// The cached sum of the weights. Any step that changes them clears it.
    total: Option<f64>,
    pub(super) deferred: Deferred<'a>,
    before_adaptive: Option<LogNormalizer>,
}

impl<'a> Survivors<'a> {
    /// Applies every deferred step, and returns the row.
    pub(super) fn row(&mut self) -> &KernelRow<'a> {
        if self.unseen.is_some() && self.deferred.has_cuts() {
            self.resolve_cuts();
        }
        self.apply_top_k();
        let floor = std::mem::replace(&mut self.deferred.floor, DEAD);
        if let Some(Nucleus { temperature, total, p, min_keep }) = self.deferred.nucleus.take()
            && let Some(softmax) = Softmax::new(&self.row, temperature)
        {
            let mass = p * total.unwrap_or_else(|| softmax.total(&self.row));
            self.require_firm_nucleus(softmax, mass);
            self.keep_prefix(softmax, Order::BestFirst, Goal::Mass(mass), min_keep);
        }
        self.row.floor = self.row.floor.max(floor);
        &self.row
    }

    /// Applies the deferred steps that come before top-p.
    fn apply_top_k(&mut self) {
        self.deferred.patch(&mut self.row, DEAD);
        if let Some(k) = self.deferred.top_k.take()
            && let Some(softmax) = Softmax::new(&self.row, self.temperature)
            && let Some(prefix) =
                self.buffers.pool.prefix(&self.row, softmax, Order::BestFirst, Goal::Count(k))
        {
            prefix.keep(&mut self.row);
        }
    }

    pub(super) fn row_mut(&mut self) -> &mut KernelRow<'a> {
        self.row();
        self.total = None;
        &mut self.row
    }

    pub(super) fn softmax(&mut self) -> Option<Softmax> {
        let temperature = self.temperature;
        let softmax = Softmax::new(self.row(), temperature);
        self.require_above(softmax.map(|softmax| softmax.best));
        softmax
    }

    /// The row's softmax and the sum of its weights, or `None` if no token is alive.
    pub(super) fn normalized(&mut self) -> Option<(Softmax, f64)> {
        let softmax = self.softmax()?;
        let total = self.total.unwrap_or_else(|| self.total_with_unseen(softmax, softmax.total(&self.row)));
        Some((softmax, *self.total.insert(total)))
    }

    pub(super) fn best_prefix(&mut self, n: usize) -> Option<Prefix> {
        let softmax = self.softmax()?;
        self.buffers.pool.prefix(&self.row, softmax, Order::BestFirst, Goal::Count(n))
    }

    /// The shortest prefix of `order` that reaches `goal` and holds `min_keep` tokens. `None` stands for the whole row.
    pub(super) fn prefix_of(
        &mut self,
        softmax: Softmax,
        order: Order,
        goal: Goal,
        min_keep: usize,
    ) -> Option<Prefix> {
        match self.buffers.pool.prefix(&self.row, softmax, order, goal)? {
            prefix if prefix.len < min_keep => self.prefix_of(softmax, order, Goal::Count(min_keep), 0),
            prefix => Some(prefix),
        }
    }

    pub(super) fn keep_prefix(&mut self, softmax: Softmax, order: Order, goal: Goal, min_keep: usize) {
        if let Some(prefix) = self.prefix_of(softmax, order, goal, min_keep) {
            prefix.keep(self.row_mut());
        }
    }

    /// Keeps the logits that are at least `floor`, and always the best one. If fewer than `min_keep` would be left, it
    /// keeps the best `min_keep` instead.
    pub(super) fn keep_above(&mut self, floor: f64, best: f32, min_keep: usize) {
        let floor = round_up(floor).min(best);
        if min_keep > 1 && self.row().count_until(floor, min_keep) < min_keep {
            self.require_above(Some(floor));
            self.keep_best(min_keep);
        } else {
            (self.deferred.floor, self.total) = (self.deferred.floor.max(floor), None);
        }
    }

    /// Applies edits `[id, shrink, add, ban]`, at most one for each id, to live tokens. A positive logit is divided by
    /// `shrink` and a negative one multiplied by it, and then `add` is added. The result is finite unless `ban` is
    /// non-zero.
    pub(crate) fn edit(&mut self, edits: &[PackedEdit]) {
        if !edits.is_empty() && (self.row().floor > f32::MIN || self.temperature != 1.0) {
            let scale = self.scaler();
            self.row_mut().map(scale);
            if let Some(unseen) = &mut self.unseen {
                unseen.divide(self.temperature, scaled(unseen.ceiling, self.temperature));
            }
            self.temperature = 1.0;
        }
        if let (Some(unseen), Some(ids)) = (&mut self.unseen, self.row.list()) {
            let edits = edits.iter().filter(|&&[id, ..]| ids.binary_search(&(id as u32)).is_err());
            let may_raise = edits.clone().filter(|edit| may_raise(edit));
            let highest = may_raise.fold(DEAD, |highest, edit| highest.max(edited(unseen.ceiling, edit)));
            unseen.edit(edits.count(), highest);
        }
        for edit @ &[id, ..] in edits {
            let Some((position, logit)) = self.row.get(id as u32) else { continue };
            self.deferred.edit(position, logit, edited(logit, edit));
        }
        self.total = None;
    }

    /// A function that applies the pending temperature and floor to a block.
    fn scaler(&mut self) -> impl Fn(&mut Block) + use<> {
        let (isa, floor, temperature) = (self.row.isa, self.row().floor, self.temperature);
        move |block| {
            vectorize!(isa, |_| {
                for logit in &mut *block {
                    let scaled = scaled(*logit, temperature);
                    *logit = if *logit >= floor { scaled } else { DEAD };
                }
            })
        }
    }

    /// Kills the tokens whose bit is clear. The bounds on unseen tokens need no change: a source has either
    /// applied the mask to them, or given their mass no lower bound.
    pub(crate) fn mask(&mut self, allowed: &[u32]) {
        self.row_mut().mask(allowed);
    }

    /// Top-k.
    pub(crate) fn keep_best(&mut self, k: usize) {
        if k == 1 {
            // The best token survives every deferred cut.
            (self.deferred.nucleus, self.deferred.floor) = (None, DEAD);
        } else if self.deferred.has_cuts() {
            self.row();
        }
        if self.unseen.is_some() || k < self.row.list().map_or(self.n_tokens, <[u32]>::len) {
            (self.deferred.top_k, self.total) = (Some(k), None);
        }
    }

    /// Top-p: the shortest best-first prefix whose mass reaches `p`.
    pub(crate) fn keep_mass(&mut self, p: f32, min_keep: usize) {
        if p < 1.0 {
            if self.deferred.nucleus.is_some() || self.deferred.floor > DEAD {
                self.row();
            }
            let (temperature, total) = (self.temperature, self.total.take());
            self.deferred.nucleus = Some(Nucleus { temperature, total, p: f64::from(p).max(0.0), min_keep });
        }
    }

    /// Min-p: the tokens at most `gap` nats below the best.
    pub(crate) fn keep_within(&mut self, gap: f32, min_keep: usize) {
        if let Some(best) = self.deferred.best(&mut self.row) {
            self.require_above(Some(best));
            self.keep_above(f64::from(best) - f64::from(gap) * self.temperature, best, min_keep);
        }
    }

    /// Divides the logits by `t`. Zero keeps only the best token.
    pub(crate) fn temperature(&mut self, t: f32) {
        if t > 0.0 {
            self.temperature = compose_temperatures(self.temperature, t);
            self.total = None;
        } else {
            self.keep_best(1);
        }
    }

    /// Adaptive-p's transform, which favours the tokens whose probability is near `target`.
    pub(crate) fn adaptive(&mut self, target: f32) {
        self.require_all();
        let Some((softmax, total)) = self.normalized() else { return };
        self.before_adaptive = Some(self.log_normalizer());
        self.buffers.before_adaptive.resize(self.n_tokens, DEAD);
        self.row.export(&mut self.buffers.before_adaptive, DEAD, |_| {});
        let (isa, floor) = (self.row.isa, self.row.floor);
        self.row_mut().map(|block| softmax.adapt(isa, block, floor, total, target.clamp(0.0, 1.0)));
        self.temperature = 1.0;
    }

    /// A live token's log-probability before [`Survivors::adaptive`] ran, or its current one if that has not run.
    pub(crate) fn logprob_before_adaptive(&mut self, id: u32) -> f32 {
        match (self.before_adaptive, self.row().get(id)) {
            (Some(normalizer), Some(_)) => normalizer.logprob(self.buffers.before_adaptive[id as usize]),
            _ => self.logprob(id),
        }
    }

    /// The winner under the noise of `key`, or the best token without one.
    pub(crate) fn draw(&mut self, key: Option<Key>) -> Option<u32> {
        if let Some(edge) = self.edge() {
            return self.draw_within(edge, key);
        }
        let softmax = Softmax::above(self.row.floor, self.deferred.best(&mut self.row)?, self.temperature);
        let best = self.row.first(softmax.best)?;
        let Some(key) = key.filter(|_| self.deferred.top_k != Some(1)) else { return Some(best) };
        let floor = self.deferred.floor;
        self.deferred.patch(&mut self.row, floor);
        if self.deferred.top_k.is_some_and(|k| self.row.count_until(floor, k) > k) {
            self.apply_top_k();
        }
        let winner = self.winner(best, floor, softmax, key);
        // The winner so far ignores a deferred top-p. If it may be outside the nucleus, cut and draw again.
        if winner.id != best && !self.deferred.nucleus_holds(&self.row, softmax.best, winner.logit) {
            self.row();
            return self.draw(Some(key));
        }
        Some(winner.id)
    }

    pub(crate) fn log_normalizer(&mut self) -> LogNormalizer {
        LogNormalizer(self.normalized().map(|(softmax, total)| (softmax, total.ln())))
    }

    /// A token's log-probability, which is -inf if it is dead.
    pub(crate) fn logprob(&mut self, id: u32) -> f32 {
        self.row().get(id).map_or(DEAD, |(_, logit)| self.log_normalizer().logprob(logit))
    }

    /// Writes the whole row's probabilities.
    pub(crate) fn probabilities(&mut self, out: &mut [f32]) {
        self.require_all();
        let Some((softmax, total)) = self.normalized() else { return out.fill(0.0) };
        self.row.export(out, 0.0, |block| softmax.weigh(self.row.isa, block, total.recip() as f32));
    }

    /// Writes the whole row's scaled logits: finite, or -inf for a dead token.
    pub(crate) fn logits(&mut self, out: &mut [f32]) {
        let scale = self.scaler();
        self.row.export(out, DEAD, scale);
    }
}

/// The temperature that has the effect of `first` and then `second`.
pub(super) fn compose_temperatures(first: f64, second: f32) -> f64 {
    let [lowest, highest] = TEMPERATURES;
    (first * f64::from(second)).clamp(lowest, highest)
}

/// Whether an edit could make some logit larger.
pub(super) fn may_raise(&[_, shrink, add, ban]: &PackedEdit) -> bool {
    ban == 0.0 && (shrink < 1.0 || add > 0.0)
}

/// A logit after an edit. This is monotonic in the logit, so it also maps an upper bound to an upper bound.
#[inline(always)]
fn edited(logit: f32, &[_, shrink, add, ban]: &PackedEdit) -> f32 {
    // A logit's sign is as good as random, so a branch on it would often be mispredicted.
    let shrunk = select_unpredictable(logit > 0.0, logit / shrink, logit * shrink);
    let shrunk = select_unpredictable(logit == 0.0, logit, shrunk);
    if ban != 0.0 { DEAD } else { saturate(saturate(shrunk) + add) }
}

#[inline(always)]
fn scaled(logit: f32, temperature: f64) -> f32 {
    saturate((f64::from(logit) / temperature) as f32)
}

#[inline(always)]
pub(super) fn saturate(logit: f32) -> f32 {
    logit.clamp(f32::MIN, f32::MAX)
}
