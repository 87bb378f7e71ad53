//! Mirostat keeps the average surprise near `tau` bits, by cutting at a level `mu` that it learns.

use std::f64::consts::LN_2;

use super::{Row, Sampler, State, Traits, require_not_negative};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::{MIROSTAT_TOKENS, Op, neutral};

/// The bound on the size of `mu`, which keeps it finite for any `tau` and `eta`.
const MU_LIMIT: f64 = 1e6;

/// The current level of the cut, in bits. It starts at twice the target.
fn mu(state: Option<State>, tau: f32) -> f64 {
    state.map_or(2.0 * f64::from(tau), |[mu, _]| mu).clamp(-MU_LIMIT, MU_LIMIT)
}

/// Moves `mu` against the difference between the drawn token's surprise and the target.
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
    /// The learning rate of `mu`.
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
        candidates.then(Op::Mirostat(inputs.per_row("mu", neutral::GAP).column))
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(mu(row.state(), self.tau) as f32);
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        // A least-squares fit gives the Zipf exponent, `slope`, from which the number of tokens to keep follows.
        let (mut products, mut squares) = (0.0, 0.0);
        for (pair, rank) in candidates.windows(2).zip(1..MIROSTAT_TOKENS) {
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
    /// The learning rate of `mu`.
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
        candidates.then(Op::MirostatV2(inputs.per_row("mu", neutral::GAP).column))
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
