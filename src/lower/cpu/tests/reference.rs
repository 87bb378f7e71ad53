//! The reference for the kernel's tests: every step in plain `f64`, done by sorting.

use crate::program::noise::Key;

#[derive(Clone, Debug)]
pub enum TestOp {
    Edit(Vec<[f32; 4]>),
    Mask(Vec<u32>),
    Best(usize),
    Mass(f32, usize),
    Within(f32, usize),
    Temperature(f32),
    Typical(f32, usize),
    Sigma(f32),
    Xtc(f32, usize),
    Dynamic(f32, f32, f32),
    Mirostat(f32),
    MirostatV2(f32),
    Adaptive(f32),
}

#[derive(Clone)]
pub struct Reference {
    /// Ids and logits before the temperature, best first.
    pub alive: Vec<(u32, f64)>,
    pub temperature: f64,
    n_tokens: usize,
}

pub fn saturate(x: f64) -> f32 {
    (x as f32).clamp(f32::MIN, f32::MAX)
}

impl Reference {
    pub fn new(logits: &[f32]) -> Self {
        let alive = (0..).zip(logits).filter(|(_, x)| **x > f32::NEG_INFINITY);
        let alive = alive.map(|(id, x)| (id, f64::from(x.min(f32::MAX)))).collect();
        let mut reference = Self { alive, temperature: 1.0, n_tokens: logits.len() };
        reference.sort();
        reference
    }

    fn sort(&mut self) {
        self.alive.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap().then(a.0.cmp(&b.0)));
    }

    fn nats(&self) -> Vec<f64> {
        self.alive.iter().map(|(_, x)| (x - self.alive[0].1) / self.temperature).collect()
    }

    pub fn logprobs(&self) -> Vec<f64> {
        let nats = self.nats();
        let log_total = nats.iter().map(|z| z.exp()).sum::<f64>().ln();
        nats.iter().map(|z| z - log_total).collect()
    }

    /// Best first, under the noise if there is a key.
    pub fn ranking(&self, key: Option<Key>) -> Vec<u32> {
        let mut scores = self.alive.clone();
        if let Some(key) = key {
            scores.iter_mut().zip(self.nats()).for_each(|((id, score), z)| *score = z + key.gumbel(*id));
            scores.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        }
        scores.into_iter().map(|(id, _)| id).collect()
    }

    /// A positive `slack` moves a cut that is subject to rounding so as to keep more tokens.
    pub fn apply(&mut self, step: &TestOp, slack: f64) {
        if self.alive.is_empty() {
            return;
        }
        let (n, nats, logprobs) = (self.alive.len(), self.nats(), self.logprobs());
        let entropy: f64 = logprobs.iter().map(|l| -l * l.exp()).sum();
        let count = |values: &[f64], floor: f64| values.iter().filter(|&&v| v >= floor).count();
        match *step {
            TestOp::Edit(ref edits) if !edits.is_empty() => self.edit(edits),
            TestOp::Edit(_) => {}
            TestOp::Mask(ref words) => {
                self.alive.retain(|(id, _)| (words[*id as usize / 32] >> (id % 32)) & 1 == 1)
            }
            TestOp::Best(k) => self.alive.truncate(k),
            TestOp::Mass(p, min_keep) if p < 1.0 => {
                let k = prefix(logprobs.iter().copied(), |mass| mass >= f64::from(p) + slack);
                self.alive.truncate(k.max(min_keep));
            }
            TestOp::Within(gap, min_keep) => {
                self.alive.truncate(count(&nats, -f64::from(gap) * (1.0 + slack)).max(min_keep));
            }
            TestOp::Temperature(0.0) => self.alive.truncate(1),
            TestOp::Temperature(t) => self.temperature *= f64::from(t),
            TestOp::Typical(p, min_keep) if p < 1.0 => {
                let distance = |i: usize| (logprobs[i] + entropy).abs();
                let mut order: Vec<usize> = (0..n).collect();
                order.sort_by(|&a, &b| distance(a).total_cmp(&distance(b)));
                let k = prefix(order.iter().map(|&i| logprobs[i]), |mass| mass > f64::from(p) + slack);
                // The centre is rounded to an `f32`, which reorders tokens about as far from it.
                let reach = distance(order[k.max(min_keep).min(n) - 1]);
                let reach = reach + slack * (1.0 + reach + 0.1 * self.alive[0].1.abs() / self.temperature);
                self.alive = (0..n).filter(|&i| distance(i) <= reach).map(|i| self.alive[i]).collect();
            }
            TestOp::Mass(..) | TestOp::Typical(..) => {}
            TestOp::Sigma(sigmas) => {
                let mean = nats.iter().sum::<f64>() / n as f64;
                let deviation = (nats.iter().map(|z| (z - mean).powi(2)).sum::<f64>() / n as f64).sqrt();
                self.alive.truncate(count(&nats, -f64::from(sigmas) * deviation * (1.0 + slack)));
            }
            TestOp::Xtc(threshold, min_keep) => {
                let removed = count(&logprobs, f64::from(threshold).ln() + slack).saturating_sub(1);
                if n - removed >= min_keep {
                    self.alive.drain(..removed);
                }
            }
            TestOp::Dynamic(low, high, exponent) if n > 1 => {
                let share = (entropy / (n as f64).ln()).powf(exponent.into());
                self.temperature *= f64::from(low) + f64::from(high - low) * share;
            }
            TestOp::Dynamic(..) => {}
            TestOp::Mirostat(mu) => {
                let steps =
                    || (1..n.min(100)).map(|i| (((i + 1) as f64 / i as f64).ln(), nats[i - 1] - nats[i]));
                let s = steps().map(|(t, b)| t * b).sum::<f64>() / steps().map(|(t, _)| t * t).sum::<f64>();
                let k = ((s - 1.0) * f64::from(mu).exp2() / (1.0 - (self.n_tokens as f64).powf(1.0 - s)))
                    .powf(1.0 / s);
                if k.is_finite() {
                    self.alive.truncate(((k * (1.0 + slack)) as usize).max(1));
                }
            }
            TestOp::MirostatV2(mu) => {
                self.alive.truncate(count(&logprobs, -f64::from(mu) * 2f64.ln() - slack).max(1))
            }
            TestOp::Adaptive(target) => {
                for ((_, logit), logprob) in self.alive.iter_mut().zip(logprobs) {
                    let distance = (logprob.exp() - f64::from(target)).abs() / 0.3;
                    *logit = 5.0 - 10.0 * distance * distance / (1.0 + distance);
                }
                self.temperature = 1.0;
                self.sort();
            }
        }
    }

    fn edit(&mut self, edits: &[[f32; 4]]) {
        let mut logits = vec![f32::NAN; self.n_tokens];
        for &(id, logit) in &self.alive {
            logits[id as usize] = saturate(logit / self.temperature);
        }
        for &[id, shrink, add, ban] in edits {
            let x = &mut logits[id as usize];
            let shrunk = saturate(if *x > 0.0 { *x / shrink } else { *x * shrink }.into());
            *x = if ban != 0.0 { f32::NAN } else { saturate((shrunk + add).into()) };
        }
        *self = Self::new(&logits);
    }
}

/// The length of the shortest prefix whose mass is `enough`.
fn prefix(logprobs: impl ExactSizeIterator<Item = f64>, enough: impl Fn(f64) -> bool) -> usize {
    let (n, mut mass) = (logprobs.len(), 0.0);
    let mut masses = logprobs.map(|logprob| {
        mass += logprob.exp();
        mass
    });
    masses.position(enough).map_or(n, |i| i + 1)
}
