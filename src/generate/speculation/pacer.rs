//! How much to draft and to verify, so that speculation does not lose.
//!
//! Time is counted in plain passes: what this step would take without drafts.

use super::Tree;
use super::costs::Costs;

/// What a drafter may lose on trial before it is paused, and the most that it can save up.
const TRIAL_CREDIT: f64 = 1.0;
const MAX_CREDIT: f64 = 16.0;
/// What a drafter may lose beyond that while its confident guesses are accepted at this rate.
const OVERDRAFT: f64 = 1.0;
const TRUSTED: f32 = 0.75;
/// The most that a drafter is charged for a pass, beyond what was expected.
const MAX_OVERRUN: f64 = 2.0;
/// The share of time that may go to a drafter that does not pay.
const TRIAL_SHARE: f64 = 0.015;
/// The least that a row must promise for its cost. Rows are picked for their estimates, so those run high.
const MIN_PRICE: f64 = 1.2;
/// How many more nodes of each tree are considered, in pricing the next.
const LOOK_AHEAD: usize = 8;

#[derive(Debug)]
pub(super) struct Pacer {
    costs: Costs,
    /// Recent tokens per unit of time, against plain decoding.
    speedup: f64,
    /// The drafter's recent time for each node.
    node_seconds: f64,
    /// Its last call that had tokens to catch up on: seconds and nodes, for each of those tokens.
    catch_up: (f64, f64),
    /// Time that drafts have saved, less the time spent on making them, plus the trial share.
    credit: f64,
    paused: bool,
    bet: Option<Bet>,
}

/// A pass that verifies drafts.
#[derive(Debug, Clone, Copy)]
struct Bet {
    /// Its tokens without them, and the seconds that those would take.
    width: usize,
    plain: f64,
    /// What the drafts are expected to add.
    cost: f64,
}

impl Default for Pacer {
    fn default() -> Self {
        let costs = Costs::default();
        Self {
            costs,
            speedup: 1.0,
            node_seconds: 0.0,
            catch_up: (0.0, 0.0),
            credit: TRIAL_CREDIT,
            paused: false,
            bet: None,
        }
    }
}

/// A step before its drafts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Step {
    /// Its tokens, one for each sample.
    pub(super) width: usize,
    /// Tokens that the drafter must read first: prompts, and the output of steps that it sat out.
    pub(super) missed: usize,
    /// The chance that a guess which the drafter is confident of is accepted.
    pub(super) trust: f32,
}

impl Pacer {
    /// The tokens that one unit of time must bring.
    fn price(&self) -> f64 {
        self.speedup.max(MIN_PRICE)
    }

    /// Whether to draft; and for a tree of each size below `max_nodes`, the least chance of acceptance at
    /// which one more node repays its making.
    pub(super) fn begin_step(&mut self, step: Step, max_nodes: usize) -> Option<Vec<f32>> {
        let Step { width, missed, trust } = step;
        (self.credit, self.bet) = (self.credit.min(MAX_CREDIT) + TRIAL_SHARE, None);
        if !self.paused && self.credit < if trust >= TRUSTED { -OVERDRAFT } else { 0.0 } {
            self.paused = true;
            tracing::debug!("drafting does not pay, and is paused");
        }
        // Until a plain pass has been timed nothing is verified, and first tokens are enough to score.
        let Some(plain) = self.costs.measured(width) else {
            return (!self.paused).then(|| vec![f32::INFINITY; max_nodes]);
        };
        if self.paused {
            let token_seconds = (self.catch_up.0 - self.catch_up.1 * self.node_seconds).max(0.0);
            if self.credit < TRIAL_CREDIT + missed as f64 * token_seconds / plain {
                return None;
            }
            (self.credit, self.paused) = (TRIAL_CREDIT, false);
        }
        let min_chance = |n_nodes: usize| {
            // The cheapest way to go on may be to fill the tile, whose next row alone would not pay.
            let from = width * (1 + n_nodes);
            let per_row = |extra| {
                Some((self.costs.estimate(from + extra)? - self.costs.estimate(from)?) / extra as f64)
            };
            let extras = 1..=width * LOOK_AHEAD.min(max_nodes - n_nodes);
            let row_seconds = extras.filter_map(per_row).fold(plain, f64::min).max(0.0);
            ((row_seconds + self.node_seconds) / plain * self.price() * width as f64) as f32
        };
        Some((0..max_nodes).map(min_chance).collect())
    }

    /// Cuts `trees`, which took `seconds` to make, to the nodes that are worth the wider pass.
    pub(super) fn cut(
        &mut self,
        Step { width, missed, .. }: Step,
        trees: &mut [&mut Tree],
        mut seconds: f64,
    ) {
        let n_nodes: usize = trees.iter().map(|tree| tree.len()).sum();
        if missed > 0 {
            // Catching up is paid once, and says nothing about whether going on will pay.
            self.catch_up = (seconds / missed as f64, n_nodes as f64 / missed as f64);
            seconds = seconds.min(self.node_seconds * n_nodes as f64);
        } else {
            self.node_seconds += 0.3 * (seconds / n_nodes.max(1) as f64 - self.node_seconds);
        }
        trees.iter_mut().for_each(|tree| tree.cut(0));
        let Some(plain) = self.costs.measured(width) else { return };

        // Merge the trees, likeliest node first, and find the best place to stop.
        let (mut lens, price) = (vec![0; trees.len()], self.price());
        let (mut gain, mut best_gain, mut best_cost) = (0.0, 0.0, 0.0);
        for extra in 1..=n_nodes {
            let next = (0..trees.len())
                .filter(|&i| lens[i] < trees[i].len())
                .map(|i| (i, trees[i].chance(Some(lens[i]))));
            let Some((i, chance)) = next.max_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            lens[i] += 1;
            gain += f64::from(chance) / width as f64;
            let Some(seconds) = self.costs.estimate(width + extra) else { continue };
            let cost = (seconds / plain - 1.0).max(0.0);
            if gain - price * cost > best_gain - price * best_cost {
                (best_gain, best_cost) = (gain, cost);
                trees.iter_mut().zip(&lens).for_each(|(tree, &len)| tree.cut(len));
            }
        }

        let cost = best_cost + seconds / plain;
        self.speedup = (self.speedup + 0.1 * ((1.0 + best_gain) / (1.0 + cost) - self.speedup)).max(1.0);
        self.credit -= seconds / plain;
        let is_wider = trees.iter().any(|tree| tree.n_verified() > 0);
        self.bet = is_wider.then_some(Bet { width, plain, cost: best_cost });
    }

    /// Learns the cost of a width, and charges the drafter for what its rows added.
    pub(super) fn record_pass(&mut self, width: usize, seconds: f64) {
        if let Some(Bet { plain, cost, .. }) = self.bet {
            // A pass that stalled is not the drafter's fault.
            self.credit -= (seconds / plain - 1.0).clamp(0.0, cost + MAX_OVERRUN);
        }
        self.costs.record(width, seconds);
    }

    /// Pays the drafter for a token that was accepted.
    pub(super) fn record_accepted(&mut self) {
        self.credit += self.bet.map_or(0.0, |bet| 1.0 / bet.width as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::super::acceptance::Acceptance;
    use super::*;

    /// A pass on two CPU cores, and on a GPU, in passes of one token.
    const CPU: fn(usize) -> f64 = |width| 0.65 + 0.35 * width as f64;
    /// As measured for Q8_0 weights with AVX2, where only whole tiles of four tokens pay.
    const TILED: fn(usize) -> f64 = |width| [1.0, 2.0, 3.5, 2.4, 3.7, 3.0, 4.2, 3.6, 5.0][width - 1];
    const GPU: fn(usize) -> f64 = |width| 0.98 + 0.02 * width as f64;

    /// The speed-up over `n_tokens`, on a simulated clock with 10% of jitter. The drafter always
    /// claims 0.9, takes `node_time` for a node, and a tenth of that to read a token that it missed.
    fn simulate(
        n_tokens: usize,
        pass: fn(usize) -> f64,
        node_time: f64,
        accepted: impl Fn(usize) -> f64,
    ) -> f64 {
        let (mut pacer, mut acceptance) = (Pacer::default(), Acceptance::default());
        let mut state = 1u64;
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 40) as f64 / f64::from(1 << 24)
        };
        let (mut position, mut missed, mut time) = (0, 20, 0.0);
        while position < n_tokens {
            let mut tree = Tree::default();
            let step = Step { width: 1, missed, trust: acceptance.chance(0.9) };
            if let Some(min_chances) = pacer.begin_step(step, 8) {
                let mut node = None;
                while node.is_none()
                    || (tree.len() < 8
                        && tree.chance(node) * acceptance.chance(0.9) >= min_chances[tree.len()])
                {
                    node = Some(tree.push(node, 0, 0.9, acceptance.chance(0.9)));
                }
                let seconds = node_time * (tree.len() as f64 + missed as f64 / 10.0);
                pacer.cut(step, &mut [&mut tree], seconds);
                (time, missed) = (time + seconds, 0);
            } else {
                missed += 1;
            }
            let seconds = pass(1 + tree.n_verified()) * (0.95 + 0.1 * random());
            pacer.record_pass(1 + tree.n_verified(), seconds);
            time += seconds;
            position += 1;
            for node in 0..tree.len() {
                let hit = random() < accepted(position);
                acceptance.record(0.9, hit);
                if !hit || node == tree.n_verified() {
                    break;
                }
                position += 1;
                pacer.record_accepted();
            }
        }
        position as f64 / time
    }

    #[test]
    fn no_drafter_loses_more_than_three_percent() {
        for n_tokens in [128, 512, 4096] {
            for (node_time, accepted) in
                [(0.0, 0.0), (0.1, 0.0), (0.1, 0.2), (0.0, 0.35), (0.1, 0.45), (0.3, 0.0)]
            {
                let speedup = [CPU, TILED].map(|pass| simulate(n_tokens, pass, node_time, |_| accepted));
                let speedup = speedup[0].min(speedup[1]);
                assert!(speedup > 0.97, "{speedup} over {n_tokens} tokens at {node_time}, {accepted}");
            }
        }
    }

    #[test]
    fn a_good_drafter_comes_close_to_the_best_fixed_length() {
        for (pass, node_time, accepted) in [
            (CPU, 0.1, 0.8f64),
            (CPU, 0.0, 0.95),
            (GPU, 0.1, 0.7),
            (GPU, 0.0, 0.5),
            (TILED, 0.1, 0.92),
            (TILED, 0.0, 0.99),
        ] {
            let fixed = |n: i32| {
                (0..=n).map(|i| accepted.powi(i)).sum::<f64>()
                    / (pass(1 + n as usize) + node_time * f64::from(n))
            };
            let best = (0..=8).map(fixed).fold(0.0, f64::max);
            let speedup = simulate(4096, pass, node_time, |_| accepted);
            assert!(speedup > 0.93 * best, "{speedup} against {best} at {node_time}, {accepted}");
        }
    }

    #[test]
    fn a_paused_drafter_returns_when_the_text_changes() {
        let speedup = simulate(4096, CPU, 0.1, |position| if position < 100 { 0.0 } else { 0.95 });
        assert!(speedup > 1.3, "{speedup}");
    }
}
