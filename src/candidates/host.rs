//! One row of candidates on the host, in double precision. Each sampler is defined by what it does to such a row.

use crate::Token;

/// Logits saturate at ± this value, so that their differences stay finite.
const MAX_LOGIT: f64 = 1e300;

/// A token that can still be drawn.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// Its id.
    pub token: Token,
    /// Its logit, which is finite.
    pub logit: f64,
}

/// The tokens that one row can still draw, best first. Ties go to the lowest id.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HostCandidates(Vec<Candidate>);

impl HostCandidates {
    /// Makes candidates from a row of logits. NaN and -inf ban a token, and +inf counts as the largest F32.
    pub fn new(logits: &[f32]) -> Self {
        let all = (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit: logit.into() });
        let mut row = Self(all.collect());
        row.map_logits(
            |candidate| if candidate.logit == f64::INFINITY { f32::MAX.into() } else { candidate.logit },
        );
        row
    }

    /// The probability of each candidate, in order.
    pub fn probs(&self) -> Vec<f64> {
        self.logprobs().into_iter().map(f64::exp).collect()
    }

    /// The log-probability of each candidate, in order.
    pub fn logprobs(&self) -> Vec<f64> {
        let Some(best) = self.first().map(|best| best.logit) else { return Vec::new() };
        let log_total = self.iter().map(|candidate| (candidate.logit - best).exp()).sum::<f64>().ln();
        self.iter().map(|candidate| candidate.logit - best - log_total).collect()
    }

    /// The entropy, in nats.
    pub fn entropy(&self) -> f64 {
        self.logprobs().into_iter().map(|logprob| -logprob.exp() * logprob).sum()
    }

    /// Keeps the best `n`.
    pub fn truncate(&mut self, n: usize) {
        self.0.truncate(n);
    }

    /// Keeps the candidates for which `keep` is true. It is given each one's rank, from 0.
    pub fn retain(&mut self, mut keep: impl FnMut(usize, Candidate) -> bool) {
        let mut ranks = 0..;
        self.0.retain(|&candidate| ranks.next().is_some_and(|rank| keep(rank, candidate)));
    }

    /// Gives each candidate, in order, a new logit. NaN and -inf ban it.
    pub fn map_logits(&mut self, mut logit: impl FnMut(Candidate) -> f64) {
        self.0.retain_mut(|candidate| {
            let new = logit(*candidate);
            // Adding 0 turns -0 into 0, which ties with it.
            candidate.logit = new.clamp(-MAX_LOGIT, MAX_LOGIT) + 0.0;
            new > f64::NEG_INFINITY
        });
        self.0.sort_by(|a, b| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token)));
    }
}

impl std::ops::Deref for HostCandidates {
    type Target = [Candidate];

    fn deref(&self) -> &[Candidate] {
        &self.0
    }
}
