//! Runs each [`Op`] on a row's survivors. The ops that are made of the steps in `survivors` are written here.

use std::f64::consts::LN_2;

use super::block::DEAD;
use super::select::{Goal, Order};
use super::softmax::{deviation, round_up};
use super::survivors::{Survivors, saturate};
use crate::program::inputs::RowInputs;
use crate::program::noise::Key;
use crate::program::{self, MIROSTAT_TOKENS, Op};

/// Applies the ops that are not neutral in this row. Returns the key of its noise, if it has any.
pub(super) fn apply(ops: &[Op], inputs: RowInputs<'_>, row: &mut Survivors<'_>) -> Option<Key> {
    let (min_keep, mut key) = (inputs.min_keep(), None);
    for op in program::active(ops, inputs) {
        match op {
            Op::Edit { edits, .. } => row.edit(inputs.edits(edits)),
            Op::Mask(mask) => row.mask(inputs.mask(mask)),
            Op::KeepBest { k, .. } => row.keep_best((inputs[k] as usize).max(1)),
            Op::KeepMass(p) => row.keep_mass(inputs[p], min_keep),
            Op::KeepWithin(gap) => row.keep_within(inputs[gap].max(0.0), min_keep),
            Op::Temperature(t) => row.temperature(inputs[t]),
            Op::Typical(p) => row.typical(inputs[p], min_keep),
            Op::TopNSigma(n) => row.top_n_sigma(inputs[n]),
            Op::Xtc(threshold) => row.xtc(inputs[threshold], min_keep),
            Op::DynamicTemperature { low, high, exponent } => match op.temperature(inputs) {
                Some(t) => row.temperature(t),
                None => row.dynamic_temperature(inputs[low], inputs[high], inputs[exponent]),
            },
            Op::Mirostat(mu) => row.mirostat(inputs[mu]),
            Op::MirostatV2(mu) => row.mirostat_v2(inputs[mu]),
            Op::Adaptive(aim) => row.adaptive(inputs[aim]),
            Op::Noise(noise) => key = inputs.key(noise),
            Op::Tensors => unreachable!("a kernel's ops end where a sampler takes tensors"),
        }
    }
    key
}

impl Survivors<'_> {
    /// Keeps the tokens whose surprise is nearest the entropy, until their mass exceeds `p`.
    pub(crate) fn typical(&mut self, p: f32, min_keep: usize) {
        if p < 1.0
            && let Some(softmax) = self.softmax()
        {
            self.require_all();
            // Surprise minus entropy is the expected logit minus the token's own.
            let (total, mean) = softmax.total_and_mean(&self.row);
            let order = Order::NearestTo(saturate(softmax.logit(mean) as f32));
            self.keep_prefix(softmax, order, Goal::Mass((f64::from(p) * total).next_up()), min_keep);
        }
    }

    /// Keeps the logits within `n` standard deviations of the best. It is off unless `n` is positive.
    pub(crate) fn top_n_sigma(&mut self, n: f32) {
        if n > 0.0
            && let Some(best) = self.row().best()
        {
            self.require_all();
            self.keep_above(f64::from(best) - f64::from(n) * deviation(&self.row, best), best, 0);
        }
    }

    /// Of the tokens whose probability reaches `threshold`, kills all but the last, unless fewer
    /// than `min_keep` would be left.
    pub(crate) fn xtc(&mut self, threshold: f32, min_keep: usize) {
        if threshold > 0.5 {
            return;
        }
        let Some((softmax, total)) = self.normalized() else { return };
        let nats = (f64::from(threshold) * total).ln();
        let floor = round_up(softmax.logit(nats));
        self.require_clear_of(softmax, nats);
        // The threshold must be over twice the ceiling's weight, so that no unseen token can reach it even with the
        // error of the total.
        self.require(|unseen| nats > softmax.nats(unseen.ceiling) + LN_2 && min_keep <= 1);
        if nats <= 0.0
            && let n_top @ 2.. = self.row.count(floor)
            && (min_keep <= 1 || self.row.count(DEAD) - (n_top - 1) >= min_keep)
            && let Some(prefix) = self.best_prefix(n_top - 1)
        {
            prefix.remove(self.row_mut());
        }
    }

    /// Applies a temperature from `low` to `high`, by the entropy's share of its maximum.
    pub(crate) fn dynamic_temperature(&mut self, low: f32, high: f32, exponent: f32) {
        self.require_all();
        if let n @ 2.. = self.row().count(DEAD)
            && let Some(softmax) = self.softmax()
        {
            let (total, mean) = softmax.total_and_mean(&self.row);
            let share = ((total.ln() - mean) / (n as f64).ln()).clamp(0.0, 1.0);
            let (low, high) = (f64::from(low), f64::from(high));
            self.temperature((low + (high - low) * share.powf(exponent.into())) as f32);
        }
    }

    /// Mirostat's cut: the top-k whose surprise is `mu` bits under a Zipf law fitted to the row.
    pub(crate) fn mirostat(&mut self, mu: f32) {
        self.rank(MIROSTAT_TOKENS);
        self.require_above(self.buffers.ranked.get(MIROSTAT_TOKENS - 1).map(|last| last.logit));
        let (mut products, mut squares) = (0.0, 0.0);
        for (i, pair) in self.buffers.ranked.windows(2).enumerate() {
            let step = ((i + 2) as f64 / (i + 1) as f64).ln();
            products += step * (pair[0].score - pair[1].score) / self.temperature;
            squares += step * step;
        }
        let exponent = products / squares;
        let excess = exponent - 1.0;
        let base = excess * f64::from(mu).exp2() / (1.0 - (self.n_tokens as f64).powf(-excess));
        let k = base.powf(exponent.recip());
        if k.is_finite() {
            self.keep_best((k as usize).max(1));
        }
    }

    /// Mirostat 2's cut: the tokens whose surprise is at most `mu` bits, or else the best.
    pub(crate) fn mirostat_v2(&mut self, mu: f32) {
        let Some((softmax, total)) = self.normalized() else { return };
        let nats = total.ln() - f64::from(mu) * LN_2;
        self.require_clear_of(softmax, nats);
        if nats > 0.0 {
            self.keep_best(1);
        } else {
            self.keep_above(softmax.logit(nats), softmax.best, 0);
        }
    }
}
