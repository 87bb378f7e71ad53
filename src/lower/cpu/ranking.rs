//! A row's best tokens in order, by their logits or under the noise.

use super::block::{DEAD, at_least};
use super::race::race;
use super::softmax::Softmax;
use super::survivors::Survivors;
use crate::program::noise::{BLOCK, Key};

#[derive(Clone, Copy)]
pub(super) struct Ranked {
    pub score: f64,
    pub id: u32,
    pub logit: f32,
}

impl Ranked {
    fn best_first(a: &Self, b: &Self) -> std::cmp::Ordering {
        // Adding zero makes -0 tie with +0.
        (b.score + 0.0).total_cmp(&(a.score + 0.0)).then(a.id.cmp(&b.id))
    }
}

impl Survivors<'_> {
    /// The token with the best score under the noise, among the token `best` and those whose logit is at least `floor`.
    pub(super) fn winner(&self, best: u32, floor: f32, softmax: Softmax, key: Key) -> Ranked {
        let mut winner = Ranked { score: key.gumbel(best), id: best, logit: softmax.best };
        race(&self.row, floor, softmax, key, winner.score, &mut |id, logit, score| {
            winner = std::cmp::min_by(winner, Ranked { score, id, logit }, Ranked::best_first);
            winner.score
        });
        winner
    }

    /// Fills `ranked` with the best `n` tokens, in order, scored by their logits.
    pub(super) fn rank(&mut self, n: usize) {
        let mut prefix = self.best_prefix(n);
        let (row, ranked) = (&self.row, &mut self.buffers.ranked);
        ranked.clear();
        row.each_block(prefix.map_or(DEAD, |prefix| prefix.floor()), |b, block| {
            let taken = match &mut prefix {
                Some(prefix) => prefix.take(row.isa, block, row.floor),
                None => at_least(row.isa, block, row.floor),
            };
            ranked.extend(taken.map(|j| Ranked {
                score: block[j].into(),
                id: row.id(b * BLOCK + j),
                logit: block[j],
            }));
        });
        ranked.sort_unstable_by(Ranked::best_first);
    }

    /// Replaces the `n` tokens in `ranked` by the best `n` under the noise, in order.
    fn rerank(&mut self, softmax: Softmax, key: Key) {
        let ranked = &mut self.buffers.ranked;
        let n = ranked.len();
        let scores = ranked.drain(..).map(|token| softmax.nats(token.logit) + key.gumbel(token.id));
        let mut score_to_beat = scores.fold(f64::INFINITY, f64::min);
        race(&self.row, DEAD, softmax, key, score_to_beat, &mut |id, logit, score| {
            ranked.push(Ranked { score, id, logit });
            if ranked.len() == 2 * n {
                score_to_beat = ranked.select_nth_unstable_by(n - 1, Ranked::best_first).1.score;
                ranked.truncate(n);
            }
            score_to_beat
        });
        ranked.sort_unstable_by(Ranked::best_first);
    }

    /// The best `n` tokens, under the noise of `key` if there is one. `n` is at least 1.
    pub(super) fn leaders(&mut self, n: usize, key: Option<Key>) -> &[Ranked] {
        self.rank(n);
        if let Some((softmax, key)) = self.softmax().zip(key) {
            self.rerank(softmax, key);
        }
        self.buffers.ranked.truncate(n);
        &self.buffers.ranked
    }

    /// Lists the best tokens, under the noise of `key` if there is one, and pads with id -1.
    pub(crate) fn top(&mut self, key: Option<Key>, ids: &mut [f32], logprobs: &mut [f32]) {
        ids.fill(-1.0);
        logprobs.fill(DEAD);
        let Some(softmax) = self.softmax().filter(|_| !ids.is_empty()) else { return };
        let n = ids.len();
        ids.iter_mut().zip(self.leaders(n, key)).for_each(|(slot, token)| *slot = token.id as f32);
        let last = self.buffers.ranked.get(n - 1).copied();
        match key {
            Some(_) => {
                self.require(|unseen| last.is_some_and(|last| last.score > unseen.best_score(softmax)))
            }
            None => self.require_above(last.map(|last| last.logit)),
        }
        let normalizer = self.log_normalizer();
        for (token, logprob) in self.buffers.ranked.iter().zip(logprobs) {
            *logprob = normalizer.logprob(token.logit);
        }
    }
}
