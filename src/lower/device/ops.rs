//! Lowers each [`Op`] to stock ggml ops, and derives on the host the values that those nodes read.

use std::f32::consts::LN_2;

use super::draw::Observed;
use super::feed::Lists;
use super::masks::Masks;
use super::reduce::sum;
use super::rows::{DeviceRows, LEAST_GAP, MAX_TEMPERATURE, is_alive, mask_of_largest, room_in_mass};
use super::{DeviceNodes, gumbel};
use crate::graph::{Tensor, View};
use crate::program::inputs::{RowInputs, column};
use crate::program::{ADAPTIVE_SHARPNESS, ADAPTIVE_WIDTH, MIROSTAT_TOKENS, Op, neutral};

/// A share of the mass that no prefix reaches, whatever the rounding.
const MORE_THAN_ALL: f32 = 2.0;

/// The number of derived columns that an op adds to each header.
pub(super) fn n_derived(op: Op, n_tokens: usize) -> usize {
    match op {
        Op::Tensors | Op::Xtc(_) | Op::DynamicTemperature { .. } | Op::Mirostat(_) | Op::MirostatV2(_) => 0,
        Op::Mask(_) | Op::KeepBest { .. } | Op::KeepMass(_) | Op::KeepWithin(_) => 1,
        Op::Typical(_) | Op::TopNSigma(_) | Op::Adaptive(_) => 1,
        Op::Edit { .. } | Op::Temperature(_) => 2,
        Op::Noise(_) => gumbel::n_shifts(n_tokens),
    }
}

/// Fills the derived columns of an op, which start as zeros.
pub(super) fn write_derived<'a>(op: Op, row: RowInputs<'a>, out: &mut [f32], lists: &mut Lists<'a>) {
    let is_neutral = op.is_neutral(row);
    match op {
        Op::Edit { edits, .. } => {
            out.copy_from_slice(&lists.add_edits(row.edits(edits)).map(|block| block as f32))
        }
        Op::Mask(_) if is_neutral => out[0] = Masks::NONE,
        Op::Mask(mask) => out[0] = Masks::add(&mut lists.masks, row.mask(mask)),
        Op::KeepBest { k, .. } => out[0] = row[k].floor().max(1.0),
        Op::KeepMass(_) | Op::Typical(_) if is_neutral => out[0] = MORE_THAN_ALL,
        // The mass must be above 0, so that the best token stays.
        Op::KeepMass(p) => out[0] = row[p].max(1e-30),
        Op::Typical(p) => out[0] = row[p],
        Op::KeepWithin(gap) => out[0] = row[gap].next_up().max(LEAST_GAP),
        // The columns are the divisor, and whether more than the best token is left. A greedy row divides by 1.
        Op::Temperature(t) if row[t] <= 0.0 => out.copy_from_slice(&[1.0, 0.0]),
        Op::Temperature(t) => {
            out.copy_from_slice(&[row[t].clamp(MAX_TEMPERATURE.recip(), MAX_TEMPERATURE), 1.0])
        }
        // This column is added to the gap, so a huge value keeps every token.
        Op::TopNSigma(_) => out[0] = if is_neutral { neutral::GAP } else { 0.0 },
        // This column is 1 if the logits are transformed, and 0 if not.
        Op::Adaptive(_) => out[0] = f32::from(!is_neutral),
        Op::Noise(noise) => row.key(noise).into_iter().for_each(|key| gumbel::write_shifts(key, out)),
        Op::Tensors | Op::Xtc(_) | Op::DynamicTemperature { .. } | Op::Mirostat(_) | Op::MirostatV2(_) => {}
    }
}

impl<'g> DeviceNodes<'g> {
    /// Adds the nodes of the program's next op.
    pub(crate) fn lower(&mut self, op: Op) {
        // Whether a token survives a temperature or min-p does not depend on the tokens below it. So if a top-k follows
        // those ops, it can narrow the row before them.
        let cut = self.ops.iter().find(|op| !matches!(op, Op::Temperature(_) | Op::KeepWithin(_)));
        if let Some(width) = cut.and_then(|cut| cut.window()) {
            self.rows.narrow(width);
        }
        let (header, start, n_tokens) = (self.header, self.next_column, self.program.n_tokens);
        assert!(
            self.ops.split_off_first() == Some(&op),
            "a sampler takes other steps each time that it is built"
        );
        self.next_column += n_derived(op, n_tokens);

        // `input` is a value as the sampler wrote it, and `fed` is one that `write_derived` made of it.
        let input = |column: usize, name| header.view(column..column + 1).named(name);
        let fed = |index, name| input(start + index, name);
        let min_keep = input(column::MIN_KEEP, "min_keep");
        let (rows, some_min_keep) = (&mut self.rows, self.program.min_keep.then_some(min_keep));
        match op {
            Op::Edit { .. } => rows.edit(self.form.feed.edits(op, fed(0, "last"), fed(1, "span"), self.raw)),
            Op::Mask(_) => {
                let masks = self.form.feed.masks.as_ref().expect("a program with a mask has room for it");
                rows.widened(|logits, _| masks.apply(logits, fed(0, "mask")));
            }
            Op::KeepBest { .. } => rows.limit(fed(0, "k")),
            Op::KeepMass(_) => rows.keep_mass(fed(0, "p"), some_min_keep),
            Op::KeepWithin(_) => rows.keep_within(fed(0, "gap"), some_min_keep),
            Op::Temperature(_) => rows.divide(fed(0, "t"), fed(1, "several")),
            Op::Typical(_) => typical(rows, fed(0, "p"), min_keep),
            Op::TopNSigma(n) => top_n_sigma(rows, input(n, "n"), fed(0, "slack")),
            Op::Xtc(threshold) => xtc(rows, input(threshold, "threshold").copy(), min_keep.copy()),
            Op::DynamicTemperature { low, high, exponent } => {
                dynamic_temperature(
                    rows,
                    input(low, "low"),
                    input(high, "high"),
                    input(exponent, "exponent"),
                );
            }
            Op::Mirostat(mu) => mirostat(rows, input(mu, "mu").copy(), n_tokens),
            Op::MirostatV2(mu) => mirostat_v2(rows, input(mu, "mu").copy()),
            Op::Adaptive(aim) => {
                rows.order_by_id();
                self.observed = Some(Observed::new(rows));
                adaptive(rows, input(aim, "aim"), fed(0, "on").copy());
            }
            Op::Noise(_) => self.shifts = Some(header.view(start..self.next_column).named("shifts")),
            Op::Tensors => rows.order_by_id(),
        }
    }
}

/// Widens a gap slightly, so that [`DeviceRows::keep_within`] also keeps tokens that are exactly `gap` below the best.
fn inclusive(gap: Tensor<'_>) -> View<'_> {
    gap.relu().affine(1.0 + f32::EPSILON, LEAST_GAP).into()
}

fn typical<'g>(rows: &mut DeviceRows<'g>, p: View<'g>, min_keep: View<'g>) {
    rows.order_by_id();
    let logprobs = rows.logprobs();
    let probs = logprobs.exp();
    let (order, closeness) = rows.order_by(-(logprobs - sum(probs * logprobs)).abs());
    // The kept mass must exceed `p`, so a token stays even if the mass ahead of it is exactly `p`.
    let count = sum(1.0 - (-room_in_mass(order.apply(probs), p)).step());
    rows.keep(mask_of_largest(closeness, order.apply(closeness), (count - min_keep).relu() + min_keep));
}

fn top_n_sigma<'g>(rows: &mut DeviceRows<'g>, n: View<'g>, slack: View<'g>) {
    let (gaps, alive) = (rows.gaps(), rows.alive());
    let count = sum(alive).clamp(1.0, f32::MAX);
    let deviations = (gaps - sum(gaps * alive) / count) * alive;
    let sigma = (sum(deviations * deviations) / count).sqrt();
    rows.keep_within(inclusive((sigma * n).clamp(0.0, neutral::GAP) + slack), None);
}

fn xtc<'g>(rows: &mut DeviceRows<'g>, threshold: Tensor<'g>, min_keep: Tensor<'g>) {
    let alive = rows.alive();
    let n_dropped = (sum(rows.logprobs().exp().ge(threshold) * alive) - 1.0).relu();
    let dropped = rows.best_tokens(n_dropped * (sum(alive) - n_dropped).ge(min_keep));
    rows.keep(1.0 - dropped);
}

fn dynamic_temperature<'g>(rows: &mut DeviceRows<'g>, low: View<'g>, high: View<'g>, exponent: View<'g>) {
    let logprobs = rows.logprobs();
    let entropy = -sum(logprobs.exp() * logprobs);
    let flatness = (entropy / sum(rows.alive()).clamp(2.0, f32::MAX).ln()).clamp(f32::MIN_POSITIVE, 1.0);
    rows.divide_by_any((high - low) * (flatness.ln() * exponent).exp() + low);
}

fn mirostat<'g>(rows: &mut DeviceRows<'g>, mu: Tensor<'g>, n_tokens: usize) {
    let n = MIROSTAT_TOKENS.min(rows.shape()[0]);
    if n < 2 {
        return;
    }
    let top = rows.ranked().slice(0..n);
    let (gaps, paired) = (rows.gaps_of(top), is_alive(top.slice(1..n)));
    let ranks = top.graph().arange(n - 1);
    let steps = paired * ((ranks + 2.0) / (ranks + 1.0)).ln();
    let slope = ((gaps.slice(0..n - 1) - gaps.slice(1..n)) * steps).sum()
        / (steps * steps).sum().clamp(1e-6, f32::MAX);
    // With `e` for the excess, e / (1 - N^-e) is smooth but is 0 / 0 at e = 0, so keep e a little away from 0.
    let excess = slope - 1.0;
    let excess = excess.abs().clamp(1e-4, f32::MAX) * excess.step().affine(2.0, -1.0);
    let ratio = excess / (1.0 - (excess * -(n_tokens as f32).ln()).exp());
    let log_k = (ratio.ln() + mu * LN_2) / slope.clamp(1e-6, 1e6);
    rows.limit(log_k.clamp(0.0, 20.0).exp().floor().into());
}

fn mirostat_v2<'g>(rows: &mut DeviceRows<'g>, mu: Tensor<'g>) {
    let gap = mu * LN_2 - sum(rows.gaps().exp()).ln();
    rows.keep_within(inclusive(gap), None);
    // If even the best token is too surprising, a temperature of 0 keeps just that token and drops its ties.
    rows.divide_by_any(1.0 - (-gap).step());
}

fn adaptive<'g>(rows: &mut DeviceRows<'g>, aim: View<'g>, on: Tensor<'g>) {
    let gaps = rows.gaps();
    let weights = gaps.exp();
    let distance = (weights / sum(weights) - aim).abs() / ADAPTIVE_WIDTH;
    let reshaped =
        distance * distance / distance.affine(-ADAPTIVE_SHARPNESS.recip(), -ADAPTIVE_SHARPNESS.recip());
    rows.replace(reshaped * on + gaps * (1.0 - on));
}
