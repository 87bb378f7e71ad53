//! Mirostat keeps the average surprise near `tau` bits, by cutting at a level `mu` that it learns.

use std::f64::consts::LN_2;

use super::{Row, Sampler, State, Traits, require_not_negative};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::kernels::program::{Step, UNLIMITED};

/// The tokens from which [`Mirostat`] estimates the distribution's slope.
const FIT: usize = 100;

fn mu(state: Option<State>, tau: f32) -> f64 {
    state.map_or(2.0 * f64::from(tau), |[mu, _]| mu).clamp(-1e6, 1e6)
}

fn learn(state: Option<State>, tau: f32, eta: f32, logprob: f64) -> State {
    [mu(state, tau) - f64::from(eta) * (-logprob / LN_2 - f64::from(tau)), 0.0]
}

fn check(tau: f32, eta: f32) -> Result<()> {
    require_not_negative("mirostat_tau", tau)?;
    require_not_negative("mirostat_eta", eta)
}

/// Mirostat 1: fits a Zipf law to the best 100 tokens, and keeps as many as give a surprise of `mu`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mirostat {
    /// The surprise to aim for, in bits.
    pub tau: f32,
    /// How fast `mu` follows.
    pub eta: f32,
}

impl Sampler for Mirostat {
    fn name(&self) -> &'static str {
        "mirostat"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::STATEFUL
    }

    fn check(&self, _: usize) -> Result<()> {
        check(self.tau, self.eta)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        let (mu, log_n) = (inputs.per_row("mu", UNLIMITED), (inputs.n_vocab() as f32).ln());
        candidates.fuse(Step::Mirostat(mu.column), |row| {
            let n = FIT.min(row.shape()[0]);
            if n < 2 {
                return;
            }
            let top = row.ranked().slice(0..n);
            let (gaps, paired) = (row.gaps_of(top), crate::candidates::portable::is_alive(top.slice(1..n)));
            let ranks = top.graph().arange(n - 1);
            let steps = paired * ((ranks + 2.0) / (ranks + 1.0)).ln();
            let slope = ((gaps.slice(0..n - 1) - gaps.slice(1..n)) * steps).sum()
                / (steps * steps).sum().clamp(1e-6, f32::MAX);
            // e / (1 - N^-e) is smooth, but is 0 / 0 at e = 0, so keep e a little away from there.
            let excess = slope - 1.0;
            let excess = excess.abs().clamp(1e-4, f32::MAX) * excess.step().affine(2.0, -1.0);
            let ratio = excess / (1.0 - (excess * -log_n).exp());
            let log_k = (ratio.ln() + *mu * LN_2 as f32) / slope.clamp(1e-6, 1e6);
            row.limit(log_k.clamp(0.0, 20.0).exp().floor());
        })
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(mu(row.state(), self.tau) as f32);
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let (mut products, mut squares) = (0.0, 0.0);
        for (pair, rank) in candidates.windows(2).zip(1..FIT) {
            let step = ((rank + 1) as f64 / rank as f64).ln();
            products += step * (pair[0].logit - pair[1].logit);
            squares += step * step;
        }
        let (slope, n) = (products / squares, row.n_vocab() as f64);
        let ratio = if slope == 1.0 { n.ln().recip() } else { (slope - 1.0) / (1.0 - n.powf(1.0 - slope)) };
        let k = ((ratio.ln() + mu(row.state(), self.tau) * LN_2) / slope).exp();
        candidates.truncate(if k.is_finite() { (k as usize).max(1) } else { usize::MAX });
    }

    fn next_state(&self, state: Option<State>, logprob: f64) -> State {
        learn(state, self.tau, self.eta, logprob)
    }
}

/// Mirostat 2: keeps the tokens whose surprise is at most `mu`, and always the best.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MirostatV2 {
    /// The surprise to aim for, in bits.
    pub tau: f32,
    /// How fast `mu` follows.
    pub eta: f32,
}

impl Sampler for MirostatV2 {
    fn name(&self) -> &'static str {
        "mirostat_v2"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::STATEFUL
    }

    fn check(&self, _: usize) -> Result<()> {
        check(self.tau, self.eta)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        let mu = inputs.per_row("mu", UNLIMITED);
        candidates.fuse(Step::MirostatV2(mu.column), |row| {
            let gap = *mu * LN_2 as f32 - row.gaps().exp().sum().ln();
            row.keep_within(gap, None);
            // Where even the best is too surprising, a temperature of 0 leaves it alone among its ties.
            row.divide(1.0 - (-gap).step());
        })
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(mu(row.state(), self.tau) as f32);
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let (logprobs, mu) = (candidates.logprobs(), mu(row.state(), self.tau));
        candidates.retain(|rank, _| rank == 0 || -logprobs[rank] / LN_2 <= mu);
    }

    fn next_state(&self, state: Option<State>, logprob: f64) -> State {
        learn(state, self.tau, self.eta, logprob)
    }
}
