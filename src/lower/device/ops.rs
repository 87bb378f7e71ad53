//! Each op in stock ggml ops.

use std::f32::consts::LN_2;

use super::DeviceNodes;
use super::rows::{Rows, count_for_mass, first, is_alive};
use crate::graph::Tensor;
use crate::program::inputs::column;
use crate::program::{ADAPTIVE_SHARPNESS, ADAPTIVE_WIDTH, MIROSTAT_TOKENS, Op, neutral};

impl<'g> DeviceNodes<'g> {
    pub(crate) fn lower(&mut self, op: Op) {
        let header = self.header;
        let input = |column, name| header.column(column).named(name);
        let min_keep = || input(column::MIN_KEEP, "min_keep");
        match op {
            Op::Edit { .. } => self.rows.edit(self.lists(op)),
            Op::Mask(_) => self.rows.mask(self.lists(op)),
            Op::KeepBest { k, capacity } => self.rows.keep_best(input(k, "k"), capacity),
            Op::KeepMass(p) => self.rows.keep_mass(input(p, "p"), min_keep()),
            Op::KeepWithin(gap) => {
                self.rows.keep_within(input(gap, "gap"), self.program.min_keep.then(min_keep))
            }
            Op::Temperature(t) => self.rows.divide(input(t, "t")),
            Op::Typical(p) => typical(&mut self.rows, input(p, "p"), min_keep()),
            Op::TopNSigma(n) => top_n_sigma(&mut self.rows, input(n, "n")),
            Op::Xtc(threshold) => xtc(&mut self.rows, input(threshold, "threshold"), min_keep()),
            Op::DynamicTemperature { low, high, exponent } => {
                dynamic_temperature(
                    &mut self.rows,
                    input(low, "low"),
                    input(high, "high"),
                    input(exponent, "exponent"),
                );
            }
            Op::Mirostat(mu) => mirostat(&mut self.rows, input(mu, "mu"), self.program.n_tokens),
            Op::MirostatV2(mu) => mirostat_v2(&mut self.rows, input(mu, "mu")),
            Op::Adaptive(aim) => {
                self.observed = Some(self.rows.logprobs());
                adaptive(&mut self.rows, input(aim, "aim"));
            }
            Op::Noise(_) => self.noise = Some(self.lists(op)),
            Op::Tensors => {}
        }
    }
}

fn typical<'g>(row: &mut Rows<'g>, p: Tensor<'g>, min_keep: Tensor<'g>) {
    let logprobs = row.logprobs();
    let probs = logprobs.exp();
    let minus_entropy = (probs * logprobs).sum();
    let (order, closeness) = row.order_by(-(logprobs - minus_entropy).abs());
    let count = count_for_mass(order.apply(probs), p, true).max(min_keep);
    row.keep(first(closeness, order.apply(closeness), count));
}

fn top_n_sigma<'g>(row: &mut Rows<'g>, n: Tensor<'g>) {
    let (gaps, alive) = (row.gaps(), row.alive());
    let count = alive.sum().clamp(1.0, f32::MAX);
    let deviations = (gaps - (gaps * alive).sum() / count) * alive;
    let sigma = ((deviations * deviations).sum() / count).sqrt();
    row.keep_within(
        (sigma * n).clamp(0.0, neutral::GAP) + n.step().affine(-neutral::GAP, neutral::GAP),
        None,
    );
}

fn xtc<'g>(row: &mut Rows<'g>, threshold: Tensor<'g>, min_keep: Tensor<'g>) {
    let alive = row.alive();
    let n_dropped = ((row.logprobs().exp().ge(threshold) * alive).sum() - 1.0).relu();
    let dropped = row.best_tokens(n_dropped * (alive.sum() - n_dropped).ge(min_keep));
    row.keep(1.0 - dropped);
}

fn dynamic_temperature<'g>(row: &mut Rows<'g>, low: Tensor<'g>, high: Tensor<'g>, exponent: Tensor<'g>) {
    let logprobs = row.logprobs();
    let entropy = -(logprobs.exp() * logprobs).sum();
    let flatness = (entropy / row.alive().sum().clamp(2.0, f32::MAX).ln()).clamp(f32::MIN_POSITIVE, 1.0);
    row.divide(low + (high - low) * (flatness.ln() * exponent).exp());
}

fn mirostat<'g>(row: &mut Rows<'g>, mu: Tensor<'g>, n_tokens: usize) {
    let n = MIROSTAT_TOKENS.min(row.shape()[0]);
    if n < 2 {
        return;
    }
    let top = row.ranked().slice(0..n);
    let (gaps, paired) = (row.gaps_of(top), is_alive(top.slice(1..n)));
    let ranks = top.graph().arange(n - 1);
    let steps = paired * ((ranks + 2.0) / (ranks + 1.0)).ln();
    let slope = ((gaps.slice(0..n - 1) - gaps.slice(1..n)) * steps).sum()
        / (steps * steps).sum().clamp(1e-6, f32::MAX);
    // e / (1 - N^-e) is smooth, but is 0 / 0 at e = 0, so keep e a little away from there.
    let excess = slope - 1.0;
    let excess = excess.abs().clamp(1e-4, f32::MAX) * excess.step().affine(2.0, -1.0);
    let ratio = excess / (1.0 - (excess * -(n_tokens as f32).ln()).exp());
    let log_k = (ratio.ln() + mu * LN_2) / slope.clamp(1e-6, 1e6);
    row.limit(log_k.clamp(0.0, 20.0).exp().floor());
}

fn mirostat_v2<'g>(row: &mut Rows<'g>, mu: Tensor<'g>) {
    let gap = mu * LN_2 - row.gaps().exp().sum().ln();
    row.keep_within(gap, None);
    // Where even the best is too surprising, a temperature of 0 leaves it alone among its ties.
    row.divide(1.0 - (-gap).step());
}

fn adaptive<'g>(row: &mut Rows<'g>, aim: Tensor<'g>) {
    let gaps = row.gaps();
    let weights = gaps.exp();
    let distance = (weights / weights.sum() - aim).abs() / ADAPTIVE_WIDTH;
    let reshaped =
        distance * distance / distance.affine(-ADAPTIVE_SHARPNESS.recip(), -ADAPTIVE_SHARPNESS.recip());
    let off = (-aim).step();
    row.replace(reshaped * (1.0 - off) + gaps * off);
}
