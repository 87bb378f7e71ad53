//! Tests the kernel against a plain reference, in every instruction set that this CPU has.

mod partial;
mod reference;

use std::collections::BTreeSet;

use reference::{Reference, TestOp, saturate};

use super::simd::Isa;
use super::source::Known;
use super::{BLOCK, Survivors, Workspace, block};
use crate::program::noise::{Key, MODULUS};

const INF: f32 = f32::INFINITY;

/// A seeded generator of test cases.
struct Random {
    seed: u64,
    n_drawn: usize,
}

impl Random {
    fn new(seed: u64) -> Self {
        Self { seed, n_drawn: 0 }
    }

    fn uniform(&mut self) -> f32 {
        self.n_drawn += 1;
        Key::new(self.seed, 0, self.n_drawn, 0).uniform() as f32 * 0.999_999
    }

    fn below(&mut self, n: usize) -> usize {
        (self.uniform() * n as f32) as usize
    }

    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.below(values.len())]
    }

    /// Peaked, flat, tied or sorted, and sometimes with dead or infinite logits.
    fn logits(&mut self, n: usize) -> Vec<f32> {
        let (spread, offset) = (self.pick(&[0.0, 0.3, 1.0, 2.0, 2.0, 8.0]), self.pick(&[0.0, -20.0, 7.0]));
        let mut logits: Vec<f32> = (0..n).map(|_| offset - spread * (1.0 - self.uniform()).ln()).collect();
        match self.below(6) {
            0 => logits.iter_mut().for_each(|x| *x = x.round()),
            1 => logits.sort_by(f32::total_cmp),
            2 => logits.sort_by(|a, b| b.total_cmp(a)),
            _ => {}
        }
        let rate = self.pick(&[0.0, 0.0, 0.001, 0.5, 0.99]);
        let odd =
            self.pick(&[[-INF; 2], [-INF, f32::NAN], [f32::NAN; 2], [-1e30, f32::MIN], [INF, f32::NAN]]);
        for logit in &mut logits {
            if self.uniform() < rate {
                *logit = self.pick(&odd);
            }
        }
        logits
    }

    fn mask(&mut self, n: usize) -> Vec<u32> {
        let rate = self.pick(&[0.003, 0.2, 0.999]);
        (0..n.div_ceil(32))
            .map(|_| (0..32).map(|bit| u32::from(self.uniform() < rate) << bit).sum())
            .collect()
    }

    fn step(&mut self, reference: &Reference, n: usize) -> TestOp {
        let kind = self.below(15);
        self.step_of(kind, reference, n)
    }

    fn step_of(&mut self, kind: usize, reference: &Reference, n: usize) -> TestOp {
        let min_keep = self.pick(&[0, 1, 1, 1, 5, 1500]);
        let p = [self.uniform(), 0.0, 0.9, 0.95, 0.999, 1.0][self.below(6)];
        match kind {
            0 | 1 => {
                let mut ids: BTreeSet<u32> = reference.alive.iter().take(3).map(|token| token.0).collect();
                ids.extend((0..self.below(200)).map(|_| self.below(n) as u32));
                let edit = |id| {
                    [
                        id as f32,
                        self.pick(&[1.0, 1.3, 0.5]),
                        self.pick(&[0.0, -30.0, 2.5]),
                        self.pick(&[0., 0., 1.]),
                    ]
                };
                TestOp::Edit(ids.into_iter().rev().map(edit).collect())
            }
            2 => TestOp::Mask(self.mask(n)),
            3 | 4 => TestOp::Best(self.pick(&[1, 2, 7, 40, 256, 257, 1024, 1025, 5000, n.div_ceil(2), n])),
            5 | 6 => TestOp::Mass(p, min_keep),
            7 => TestOp::Within(self.pick(&[0.0, 0.7, 3.1, 12.3, INF]), min_keep),
            8 => TestOp::Temperature(self.pick(&[0.0, 0.01, 0.7, 0.8, 1.0, 2.0, 100.0])),
            9 => TestOp::Typical(p, min_keep),
            10 => TestOp::Sigma(self.pick(&[0.3, 1.1, 4.2])),
            11 => TestOp::Xtc(self.pick(&[0.0, 1e-5, 0.011, 0.11, 0.45]), min_keep),
            12 => TestOp::Dynamic(0.5, 1.5, self.pick(&[1.0, 2.0])),
            13 if min_keep == 1 => TestOp::Mirostat(self.pick(&[1.1, 6.1, 10.1])),
            13 => TestOp::MirostatV2(self.pick(&[0.1, 6.1, 10.1, 20.1])),
            _ => TestOp::Adaptive(self.pick(&[0.0, 0.1, 0.6])),
        }
    }
}

fn apply(survivors: &mut Survivors, step: &TestOp) {
    match *step {
        TestOp::Edit(ref edits) => survivors.edit(edits),
        TestOp::Mask(ref words) => survivors.mask(words),
        TestOp::Best(k) => survivors.keep_best(k),
        TestOp::Mass(p, min_keep) => survivors.keep_mass(p, min_keep),
        TestOp::Within(gap, min_keep) => survivors.keep_within(gap, min_keep),
        TestOp::Temperature(t) => survivors.temperature(t),
        TestOp::Typical(p, min_keep) => survivors.typical(p, min_keep),
        TestOp::Sigma(n) => survivors.top_n_sigma(n),
        TestOp::Xtc(threshold, min_keep) => survivors.xtc(threshold, min_keep),
        TestOp::Dynamic(low, high, exponent) => survivors.dynamic_temperature(low, high, exponent),
        TestOp::Mirostat(mu) => survivors.mirostat(mu),
        TestOp::MirostatV2(mu) => survivors.mirostat_v2(mu),
        TestOp::Adaptive(target) => survivors.adaptive(target),
    }
}

fn maxima(isa: Isa, logits: &[f32]) -> Vec<f32> {
    let mut maxima = vec![f32::NAN; logits.len().div_ceil(BLOCK)];
    block::scan(isa, logits, &mut maxima);
    maxima
}

fn on_every_isa(logits: &[f32], check: impl Fn(&mut Survivors)) {
    for isa in Isa::available() {
        check(
            &mut Workspace::with_isa(isa, logits.len())
                .row(Known::Whole { logits, maxima: &maxima(isa, logits) }),
        );
    }
}

fn logits_of(survivors: &mut Survivors, n: usize) -> Vec<f32> {
    let mut logits = vec![f32::NAN; n];
    survivors.logits(&mut logits);
    logits
}

fn alive(logits: &[f32]) -> Vec<u32> {
    (0..).zip(logits).filter(|(_, x)| **x != -INF).map(|(id, _)| id).collect()
}

/// Applies a step to the kernel and to the reference, and compares them. Where rounding lets them differ, the reference
/// then adopts the kernel's result.
fn check_step(survivors: &mut Survivors, reference: &mut Reference, step: &TestOp, n: usize, case: &str) {
    let before = reference.clone();
    let [fewest, most] = [-2e-6, 2e-6].map(|slack| {
        let mut moved = before.clone();
        moved.apply(step, slack);
        moved
    });
    apply(survivors, step);
    let logits = logits_of(survivors, n);
    let is_alive = |token: &(u32, f64)| logits[token.0 as usize] != -INF;
    // XTC is the exception: removing more tokens can cross `min_keep`, and then it removes none.
    let (fewest, most) = if fewest.alive.len() > most.alive.len() { (most, fewest) } else { (fewest, most) };
    assert!(fewest.alive.iter().all(is_alive), "{case}: a token is missing");
    *reference = most;
    reference.alive.retain(is_alive);
    assert_eq!(alive(&logits).len(), reference.alive.len(), "{case}: a token too many");
    for &(id, logit) in &reference.alive {
        let (got, expected) = (logits[id as usize], saturate(logit / reference.temperature));
        assert!((got - expected).abs() <= 2e-5 * expected.abs().max(1.0), "{case}: {got} for {expected}");
    }
    if let TestOp::Adaptive(_) = step {
        for (&(id, _), expected) in before.alive.iter().zip(before.logprobs()).take(5) {
            assert_close(survivors.logprob_before_adaptive(id), expected, case);
        }
        *reference = Reference::new(&logits);
    }
}

fn assert_close(logprob: f32, expected: f64, case: &str) {
    let expected = saturate(expected);
    assert!((logprob - expected).abs() <= 1e-5 * expected.abs().max(1.0), "{case}: {logprob} for {expected}");
}

fn check_outputs(
    survivors: &mut Survivors,
    reference: &Reference,
    random: &mut Random,
    n: usize,
    case: &str,
) {
    let mut logprobs = vec![f64::NEG_INFINITY; n];
    for (&(id, _), logprob) in reference.alive.iter().zip(reference.logprobs()) {
        logprobs[id as usize] = logprob;
    }
    for key in [None, Some(Key::new(random.seed, 1, random.n_drawn, 0))] {
        let ranking = reference.ranking(key);
        assert_eq!(survivors.draw(key), ranking.first().copied(), "{case}: draw with {key:?}");
        let n_top = random.pick(&[1, 5, 20]);
        let (mut ids, mut top) = (vec![0.0; n_top], vec![0.0; n_top]);
        survivors.top(key, &mut ids, &mut top);
        let expected: Vec<f32> = ranking.iter().map(|&id| id as f32).chain([-1.0; 20]).take(n_top).collect();
        assert_eq!(ids, expected, "{case}: top with {key:?}");
        for (&id, &logprob) in ranking.iter().zip(&top) {
            assert_close(logprob, logprobs[id as usize], case);
            assert_eq!(survivors.logprob(id), logprob, "{case}");
        }
    }
    let mut probabilities = vec![f32::NAN; n];
    survivors.probabilities(&mut probabilities);
    for (&got, logprob) in probabilities.iter().zip(logprobs) {
        assert!((f64::from(got) - logprob.exp()).abs() <= 5e-5 * logprob.exp() + 1e-30, "{case}: {got}");
    }
}

fn check_random_chains(seeds: std::ops::Range<u64>, widths: &[usize]) {
    for isa in Isa::available() {
        // One workspace serves rows of every width, so stale state would show.
        let mut workspace = Workspace::with_isa(isa, 1);
        for seed in seeds.clone() {
            let mut random = Random::new(seed);
            let n = random.pick(widths);
            let logits = random.logits(n);
            let maxima = maxima(isa, &logits);
            let mut survivors = workspace.row(Known::Whole { logits: &logits, maxima: &maxima });
            let mut reference = Reference::new(&logits);
            let mut case = format!("{:.6}, seed {seed}, {n} logits", format!("{isa:?}"));
            for _ in 0..random.below(5) {
                let step = random.step(&reference, n);
                case += &format!(", {:.40}", format!("{step:?}"));
                check_step(&mut survivors, &mut reference, &step, n, &case);
                if let TestOp::Dynamic(..) = step {
                    // The two temperatures agree only up to rounding, which later steps would amplify.
                    return_to_exact(&mut survivors, &mut reference, n);
                }
            }
            check_outputs(&mut survivors, &reference, &mut random, n, &case);
        }
    }
}

/// Makes the kernel apply its pending temperature, by an edit that changes nothing.
fn return_to_exact(survivors: &mut Survivors, reference: &mut Reference, n: usize) {
    survivors.edit(&[[0.0, 1.0, 0.0, 0.0]]);
    *reference = Reference::new(&logits_of(survivors, n));
}

#[test]
fn narrow_rows_follow_the_reference() {
    check_random_chains(0..3000, &[1, 2, 3, 17, 255, 256, 257, 1000, 1024, 1025, 3001]);
}

#[test]
fn wide_rows_follow_the_reference() {
    check_random_chains(10_000..10_150, &[12_000, 12_000, 50_257]);
    check_random_chains(20_000..20_008, &[151_936, 262_144]);
}

/// The tests against the reference read the row after each step, so they never leave a step deferred.
#[test]
fn a_deferred_step_gives_what_an_immediate_one_gives() {
    for seed in 0..4000 {
        let random = &mut Random::new(seed);
        let n = random.pick(&[3, 40, 1500, 5000]);
        let logits = random.logits(n);
        let reference = Reference::new(&logits);
        // Most of llama.cpp's order, and sometimes any other step somewhere in it.
        let mut steps = vec![
            random.step_of(0, &reference, n),
            TestOp::Best(random.pick(&[2, 7, 40, 300])),
            TestOp::Mass(random.uniform().sqrt(), random.pick(&[1, 1, 9])),
            TestOp::Within(random.pick(&[0.7, 1.5, 3.1, 12.3]), random.pick(&[1, 1, 1, 5])),
            TestOp::Temperature(random.pick(&[0.0, 0.8, 3.0, 3.0])),
        ];
        steps.retain(|_| random.below(5) > 0);
        if random.below(2) == 0 {
            steps.insert(random.below(steps.len() + 1), random.step(&reference, n));
        }
        for isa in Isa::available() {
            let [deferred, immediate] = [false, true].map(|read| {
                let mut workspace = Workspace::with_isa(isa, n);
                let maxima = maxima(isa, &logits);
                let mut survivors = workspace.row(Known::Whole { logits: &logits, maxima: &maxima });
                for step in &steps {
                    apply(&mut survivors, step);
                    read.then(|| logits_of(&mut survivors, n));
                }
                let tokens = [0, 1, 2].map(|i| survivors.draw(Some(Key::new(seed, i, 0, 0))));
                (tokens, logits_of(&mut survivors, n))
            });
            assert!(deferred == immediate, "seed {seed}");
        }
    }
}

#[test]
fn scan_finds_each_blocks_maximum() {
    for (seed, isa) in (0..200).flat_map(|seed| Isa::available().map(move |isa| (seed, isa))) {
        let logits = Random::new(seed).logits(seed as usize * 7);
        let expected: Vec<f32> =
            logits.chunks(BLOCK).map(|run| run.iter().fold(-INF, |a, &b| a.max(b))).collect();
        assert_eq!(maxima(isa, &logits), expected, "{isa:?}, seed {seed}");
    }
}

#[test]
fn extreme_values_never_panic_or_kill_the_last_token() {
    const EXTREMES: [f32; 12] =
        [0.0, -0.0, 1e-45, -1e-38, 0.5, -1.0, 3.0, 1e30, f32::MAX, f32::MIN, INF, -INF];
    for seed in 0..3000 {
        let random = &mut Random::new(seed);
        let (n, palette) = (random.pick(&[0, 1, 2, 40, 1500]), [(); 3].map(|()| random.pick(&EXTREMES)));
        let logits: Vec<f32> = (0..n).map(|_| random.pick(&palette)).collect();
        let steps = [(); 4].map(|()| {
            let ([a, b, c], k) = ([(); 3].map(|()| random.pick(&EXTREMES)), random.pick(&[0, 2, usize::MAX]));
            let steps = [
                TestOp::Edit(vec![[0.0, a, b, 0.0]]),
                TestOp::Best(k.max(1)),
                TestOp::Mass(a, k),
                TestOp::Within(a, k),
                TestOp::Temperature(a),
                TestOp::Typical(a, k),
                TestOp::Sigma(a),
                TestOp::Xtc(a, k),
                TestOp::Dynamic(a, b, c),
                TestOp::Mirostat(a),
                TestOp::MirostatV2(a),
                TestOp::Adaptive(a),
            ];
            steps[random.below(steps.len())].clone()
        });
        on_every_isa(&logits, |survivors| {
            steps.iter().for_each(|step| apply(survivors, step));
            let token = survivors.draw(Some(Key(seed)));
            assert_eq!(token.is_some(), !alive(&logits).is_empty(), "{palette:?} {steps:?}");
            let mut probabilities = vec![0.0; n];
            survivors.probabilities(&mut probabilities);
            survivors.top(Some(Key(seed)), &mut [0.0; 3], &mut [0.0; 3]);
            if let Some(token) = token {
                assert!(survivors.logprob(token).is_finite(), "{palette:?} {steps:?}");
                assert!((probabilities.iter().sum::<f32>() - 1.0).abs() < 1e-3, "{palette:?} {steps:?}");
            }
        });
    }
}

#[test]
fn cuts_that_land_on_a_boundary() {
    let cases: [(&[f32], TestOp, &[u32]); 7] = [
        (&[5.0, 5.0, 5.0, 1.0], TestOp::Best(2), &[0, 1]),
        (&[-0.0, 0.0, -0.0], TestOp::Best(2), &[0, 1]),
        (&[0.0; 4], TestOp::Mass(0.5, 1), &[0, 1]),
        (&[0.0; 4], TestOp::Typical(0.5, 1), &[0, 1, 2]),
        (&[0.0; 4], TestOp::Xtc(0.25, 1), &[3]),
        (&[0.0, 1.0, 2.0], TestOp::Within(1.0, 1), &[1, 2]),
        (&[1.0, INF, f32::NAN, f32::MAX], TestOp::Temperature(0.0), &[1]),
    ];
    for (logits, step, expected) in cases {
        on_every_isa(logits, |survivors| {
            apply(survivors, &step);
            assert_eq!(alive(&logits_of(survivors, logits.len())), expected, "{logits:?} {step:?}");
        });
    }
}

#[test]
fn raw_logprobs_outlive_edits() {
    let logits = [0.5f32.ln(), f32::NAN, 0.25f32.ln(), 0.25f32.ln()];
    on_every_isa(&logits, |survivors| {
        let raw = survivors.log_normalizer();
        survivors.edit(&[[0.0, 1.0, 0.0, 1.0]]);
        assert_close(raw.logprob(logits[2]), 0.25f64.ln(), "raw");
        assert_close(survivors.logprob(2), 0.5f64.ln(), "final");
        assert_eq!((raw.logprob(logits[1]), survivors.logprob(0)), (-INF, -INF));
    });
}

/// Uses keys under which the high bits of a token's uniform are at their lowest and at their highest.
#[test]
fn the_noises_end_points_leave_hopeless_tokens_out() {
    for (id, high) in [(1, 0), (1, MODULUS - 1), (2, 0), (2, MODULUS - 1)] {
        let key = (0..).map(Key).find(|key| key.high_bits(id) == high).unwrap();
        on_every_isa(&[0.0, -INF, -50.0], |survivors| assert_eq!(survivors.draw(Some(key)), Some(0)));
    }
}

/// The block test drops low bits of a sum that wraps, so the luckiest tokens are its edge case.
#[test]
fn a_lucky_token_wins_from_far_behind() {
    let lucky = (0..).map(Key).filter(|key| key.high_bits(700) < 300).take(40);
    for (key, margin) in lucky.flat_map(|key| [(key, 1e-3), (key, -1e-3)]) {
        let mut logits = vec![-INF; 2000];
        (logits[0], logits[700]) = (0.0, (key.gumbel(0) - key.gumbel(700) + margin) as f32);
        let winner = if margin > 0.0 { 700 } else { 0 };
        on_every_isa(&logits, |survivors| assert_eq!(survivors.draw(Some(key)), Some(winner)));
    }
}

#[test]
fn no_token_has_more_noise_than_the_luckiest_leave_room_for() {
    for (seed, isa) in (0..40).flat_map(|seed| Isa::available().map(move |isa| (seed, isa))) {
        let (key, n, room) = (Key(seed), [2000, 50_000][seed as usize % 2], [9, 300, 384][seed as usize % 3]);
        let mut ids = Vec::new();
        let luck = super::race::luckiest(isa, key, n, room, &mut ids).unwrap();
        assert!(ids.len() <= room);
        // A room of 9 often overflows, and is then tried with a higher bar.
        assert!(room == 9 || luck < (2.0 * n as f64 / room as f64).ln(), "{luck} for {}", ids.len());
        assert!((0..n as u32).all(|id| ids.binary_search(&id).is_ok() || key.gumbel(id) <= luck));
    }
}

#[test]
fn a_flat_tail_is_drawn_at_its_rate() {
    const DRAWS: f64 = 20_000.0;
    let mut logits = vec![(0.01f32 / 150_000.0).ln(); 150_001];
    logits[0] = 0.99f32.ln();
    let mut workspace = Workspace::new(logits.len());
    let maxima = maxima(Isa::widest(), &logits);
    let mut survivors = workspace.row(Known::Whole { logits: &logits, maxima: &maxima });
    let tail =
        (0..DRAWS as u64).filter(|&seed| survivors.draw(Some(Key::new(seed, 0, 0, 0))) != Some(0)).count();
    assert!((tail as f64 - 0.01 * DRAWS).abs() < 4.0 * (DRAWS * 0.01 * 0.99).sqrt(), "{tail}");
}
