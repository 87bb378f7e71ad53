//! Decides how much to draft and to verify, so that speculation is hardly ever slower than plain decoding.
//!
//! The *width* of a pass is its number of tokens. A *plain pass* is the target's pass without any draft, and its time
//! is the unit of all costs and credit here. The pacer makes three decisions in each step:
//!
//! 1. Whether to draft at all. The drafter has an account, which is credited with the time that its accepted tokens
//!    save, and debited with its own time and that of the rows it adds. It is paused when the account runs out. A small
//!    allowance in every step eventually pays for another trial.
//! 2. How far to grow each tree. A node is drafted only if its chance of acceptance repays making and verifying it.
//! 3. How many nodes to verify. The finished trees are cut where the expected tokens most exceed the cost of the wider
//!    pass.

use super::Tree;
use super::costs::PassTimes;

/// The credit that a drafter starts with, at first and after each pause.
const TRIAL_CREDIT: f64 = 1.0;
/// The most credit that a drafter can save up, so that old gains do not excuse it for long once it starts to lose.
const MAX_CREDIT: f64 = 16.0;
/// How far a trusted drafter may go into debt before it is paused.
const OVERDRAFT: f64 = 1.0;
/// A drafter is trusted while at least this share of its confident guesses is accepted.
const TRUSTED_CHANCE: f32 = 0.75;
/// The most that a drafter is charged for a pass beyond its expected cost, since a stall is not the drafter's fault.
const MAX_OVERRUN: f64 = 2.0;
/// The credit that every step adds. This is the share of time that a useless drafter can waste on trials.
const ALLOWANCE: f64 = 0.015;
/// A draft row is verified only if its expected gain is at least this many times its cost. The margin is there because
/// we pick the rows with the best estimates, which are too hopeful.
const MIN_PRICE: f64 = 1.2;
/// To price a tree's next node, we take the lowest average cost of a row over up to this many more nodes in each tree.
const LOOK_AHEAD: usize = 8;
/// The weight of the newest step in the moving average of the drafter's time for a node.
const NODE_TIME_WEIGHT: f64 = 0.3;
/// The weight of the newest step in the moving average of the speed-up.
const SPEEDUP_WEIGHT: f64 = 0.1;

/// The measured costs of the target and the drafter, and the drafter's account.
#[derive(Debug)]
pub(super) struct Pacer {
    costs: PassTimes,
    /// A moving average of the expected speed-up over plain decoding. It is at least 1.
    speedup: f64,
    /// A moving average of the time that the drafter takes to make one node.
    node_seconds: f64,
    catch_up: CatchUp,
    /// The drafter's account: the time that its drafts have saved, less the time that they cost, plus the allowance.
    credit: f64,
    paused: bool,
    /// The pass of this step, if it verifies any draft token.
    draft_pass: Option<DraftPass>,
}

/// The drafter's last call in which it had missed tokens to read. It predicts the cost of ending a pause.
#[derive(Debug, Default)]
struct CatchUp {
    /// The time of the whole call, divided by the number of missed tokens.
    seconds_per_token: f64,
    /// The nodes that the call made, divided likewise. Their time is not part of the reading.
    nodes_per_token: f64,
}

/// What was expected of a pass that verifies drafts, kept to settle the account once the pass has run.
#[derive(Debug, Clone, Copy)]
struct DraftPass {
    /// The width that the pass would have without the drafts.
    width: usize,
    /// The time that the pass would take without the drafts.
    plain_seconds: f64,
    /// The time that the drafts' rows are expected to add, in plain passes.
    cost: f64,
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            costs: PassTimes::default(),
            speedup: 1.0,
            node_seconds: 0.0,
            catch_up: CatchUp::default(),
            credit: TRIAL_CREDIT,
            paused: false,
            draft_pass: None,
        }
    }
}

/// What is known about a step before anything is drafted for it.
#[derive(Debug, Clone, Copy)]
pub(super) struct UpcomingStep {
    /// The width of the step's pass without drafts: one token for each sample.
    pub(super) width: usize,
    /// Tokens that the drafter must read first: prompts, and the output of steps that it sat out.
    pub(super) n_missed: usize,
    /// The chance that a guess which the drafter is confident of is accepted.
    pub(super) confident_chance: f32,
}

impl Pacer {
    /// The tokens that drafts must gain for each sample to be worth the time of one plain pass.
    fn price(&self) -> f64 {
        self.speedup.max(MIN_PRICE)
    }

    /// Decides whether to draft in this step, and returns `None` if not.
    ///
    /// Otherwise element `n` of the result is the least chance of acceptance at which a tree of `n` nodes should grow
    /// by another. It has `max_nodes` elements.
    pub(super) fn begin_step(&mut self, step: UpcomingStep, max_nodes: usize) -> Option<Vec<f32>> {
        let UpcomingStep { width, n_missed, confident_chance } = step;
        (self.credit, self.draft_pass) = (self.credit.min(MAX_CREDIT) + ALLOWANCE, None);
        let min_credit = if confident_chance >= TRUSTED_CHANCE { -OVERDRAFT } else { 0.0 };
        if !self.paused && self.credit < min_credit {
            self.paused = true;
            tracing::debug!("drafting does not pay, and is paused");
        }
        // Nothing is verified until a plain pass has been timed. Meanwhile the drafter guesses only the first token,
        // which is enough to measure its acceptance.
        let Some(plain_seconds) = self.costs.measured(width) else {
            return (!self.paused).then(|| vec![f32::INFINITY; max_nodes]);
        };
        if self.paused {
            // The pause ends once the credit pays for a trial, and for reading the tokens that were missed.
            let CatchUp { seconds_per_token, nodes_per_token } = self.catch_up;
            let token_seconds = (seconds_per_token - nodes_per_token * self.node_seconds).max(0.0);
            if self.credit < TRIAL_CREDIT + n_missed as f64 * token_seconds / plain_seconds {
                return None;
            }
            (self.credit, self.paused) = (TRIAL_CREDIT, false);
        }
        let min_chance = |n_nodes: usize| {
            // Matrix kernels work in tiles of several rows, so a few more rows may cost less each than the next alone.
            let from = width * (1 + n_nodes);
            let per_row = |extra| {
                Some((self.costs.estimate(from + extra)? - self.costs.estimate(from)?) / extra as f64)
            };
            let extras = 1..=width * LOOK_AHEAD.min(max_nodes - n_nodes);
            let row_seconds = extras.filter_map(per_row).fold(plain_seconds, f64::min).max(0.0);
            ((row_seconds + self.node_seconds) / plain_seconds * self.price() * width as f64) as f32
        };
        Some((0..max_nodes).map(min_chance).collect())
    }

    /// Cuts `trees` to the nodes that are worth a wider pass, and charges the drafter the `seconds` that it took to
    /// make them.
    pub(super) fn cut(&mut self, step: UpcomingStep, trees: &mut [&mut Tree], mut seconds: f64) {
        let UpcomingStep { width, n_missed, .. } = step;
        let n_nodes: usize = trees.iter().map(|tree| tree.len()).sum();
        if n_missed > 0 {
            // Reading missed tokens is a one-off cost that says nothing about later drafts, so only the nodes' usual
            // time is charged.
            self.catch_up = CatchUp {
                seconds_per_token: seconds / n_missed as f64,
                nodes_per_token: n_nodes as f64 / n_missed as f64,
            };
            seconds = seconds.min(self.node_seconds * n_nodes as f64);
        } else {
            self.node_seconds += NODE_TIME_WEIGHT * (seconds / n_nodes.max(1) as f64 - self.node_seconds);
        }
        trees.iter_mut().for_each(|tree| tree.cut(0));
        let Some(plain_seconds) = self.costs.measured(width) else { return };

        // Add one node at a time, from the tree whose next node is likeliest, and keep the cut with the best gain for
        // its cost. The gain is in expected tokens for each sample.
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
            let cost = (seconds / plain_seconds - 1.0).max(0.0);
            if gain - price * cost > best_gain - price * best_cost {
                (best_gain, best_cost) = (gain, cost);
                trees.iter_mut().zip(&lens).for_each(|(tree, &len)| tree.cut(len));
            }
        }

        let cost = best_cost + seconds / plain_seconds;
        let speedup = (1.0 + best_gain) / (1.0 + cost);
        self.speedup = (self.speedup + SPEEDUP_WEIGHT * (speedup - self.speedup)).max(1.0);
        self.credit -= seconds / plain_seconds;
        let is_wider = trees.iter().any(|tree| tree.n_verified() > 0);
        self.draft_pass = is_wider.then_some(DraftPass { width, plain_seconds, cost: best_cost });
    }

    /// Records the time of a target pass, and charges the drafter for the time that its rows added.
    pub(super) fn record_pass(&mut self, width: usize, seconds: f64) {
        if let Some(DraftPass { plain_seconds, cost, .. }) = self.draft_pass {
            self.credit -= (seconds / plain_seconds - 1.0).clamp(0.0, cost + MAX_OVERRUN);
        }
        self.costs.record(width, seconds);
    }

    /// Credits the drafter for an accepted token, which saves one sample's share of a plain pass.
    pub(super) fn record_accepted(&mut self) {
        self.credit += self.draft_pass.map_or(0.0, |pass| 1.0 / pass.width as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::super::acceptance::Acceptance;
    use super::*;

    /// The time of a pass by its width on two CPU cores, relative to a pass of one token.
    const CPU: fn(usize) -> f64 = |width| 0.65 + 0.35 * width as f64;
    /// As measured for Q8_0 weights with AVX2, where only whole tiles of four tokens pay.
    const TILED: fn(usize) -> f64 = |width| [1.0, 2.0, 3.5, 2.4, 3.7, 3.0, 4.2, 3.6, 5.0][width - 1];
    /// On a GPU, further tokens are nearly free.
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
        let (mut position, mut n_missed, mut time) = (0, 20, 0.0);
        while position < n_tokens {
            let mut tree = Tree::default();
            let step = UpcomingStep { width: 1, n_missed, confident_chance: acceptance.confident_chance() };
            if let Some(min_chances) = pacer.begin_step(step, 8) {
                let mut node = None;
                while node.is_none()
                    || (tree.len() < 8
                        && tree.chance(node) * acceptance.chance(0.9) >= min_chances[tree.len()])
                {
                    node = Some(tree.push(node, 0, 0.9, acceptance.chance(0.9)));
                }
                let seconds = node_time * (tree.len() as f64 + n_missed as f64 / 10.0);
                pacer.cut(step, &mut [&mut tree], seconds);
                (time, n_missed) = (time + seconds, 0);
            } else {
                n_missed += 1;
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
