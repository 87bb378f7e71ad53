//! Rows with unseen tokens: whatever the kernel calls proven is what the whole row gives.

use super::*;
use crate::lower::cpu::unseen::{Mass, Unseen};

/// The `n_best` best tokens and a few others, with the tightest bounds on the rest that are true.
fn listed(random: &mut Random, logits: &[f32], key: Key, n_best: usize) -> (Vec<u32>, Unseen) {
    let mut ids = Reference::new(logits).ranking(None);
    let mut rest = ids.split_off(n_best.min(ids.len()));
    let lucky = random.pick(&[2.0, 5.0, f64::INFINITY]);
    ids.extend(rest.extract_if(.., |id| key.gumbel(*id) > lucky));
    ids.sort_unstable();

    let logit = |id: &u32| logits[*id as usize].min(f32::MAX);
    let ceiling = rest.iter().map(logit).fold(f32::MIN, f32::max);
    let (reference, temperature) = (f64::from(ceiling), f64::from(random.pick(&[1.0f32, 1.0, 0.8])));
    let sum: f64 = rest.iter().map(|id| ((f64::from(logit(id)) - reference) / temperature).exp()).sum();
    let slack = random.pick(&[0.0, 0.0, 0.2]);
    let mass = Mass { reference, temperature, low: sum * (1.0 - slack), high: sum * (1.0 + slack) };
    let luck = rest.iter().map(|&id| key.gumbel(id)).fold(-9.0, f64::max);
    (
        ids,
        Unseen {
            count: rest.len(),
            ceiling,
            luck,
            mass: (random.below(4) > 0).then_some(mass),
            needs_top_k: false,
        },
    )
}

/// The token, its log-probability, and the best three tokens under the noise. Each is `None` unless it is proven.
fn results(mut survivors: Survivors, steps: &[TestOp], key: Key) -> [Option<Vec<f32>>; 3] {
    steps.iter().for_each(|step| apply(&mut survivors, step));
    let token = survivors.draw(Some(key));
    let drawn = survivors.is_proven().then(|| token.into_iter().map(|id| id as f32).collect());
    let logprob = token.map(|token| survivors.logprob(token));
    let logprob = survivors.is_proven().then(|| logprob.into_iter().collect());
    let mut ids = vec![0.0; 3];
    survivors.top(Some(key), &mut ids, &mut [0.0; 3]);
    [drawn, logprob, survivors.is_proven().then_some(ids)]
}

#[test]
fn what_is_proven_is_what_the_whole_row_gives() {
    let (mut workspace, mut n_proven) = (Workspace::new(1), [0; 3]);
    for seed in 0..30_000 {
        let (random, key) = (&mut Random::new(seed), Key(seed));
        let n = random.pick(&[12, 60, 300]);
        let logits = random.logits(n);
        let reference = Reference::new(&logits);
        let mut steps = vec![
            TestOp::Temperature(0.8),
            random.step_of(0, &reference, n),
            TestOp::Best(random.pick(&[1, 2, 7, 40])),
            TestOp::Mass(random.uniform().sqrt(), random.pick(&[1, 1, 9])),
            TestOp::Within(random.pick(&[0.7, 3.1, 12.3]), random.pick(&[1, 1, 1, 5])),
            TestOp::Temperature(random.pick(&[0.0, 0.8, 3.0])),
        ];
        steps.retain(|_| random.below(5) > 1);
        // Any kind of step but a mask, since a source applies masks to its bounds itself.
        let kind = random.pick(&[0, 3, 5, 7, 8, 9, 10, 11, 11, 12, 13, 13, 14]);
        if random.below(2) == 0 {
            steps.insert(random.below(steps.len() + 1), random.step_of(kind, &reference, n));
        }
        let n_best = random.pick(&[1, 5, 10, 45, 110]);
        let (ids, unseen) = listed(random, &logits, key, n_best);
        let values: Vec<_> = ids.iter().map(|&id| logits[id as usize]).collect();

        let maxima = maxima(Isa::widest(), &logits);
        let whole = results(workspace.row(Known::Whole { logits: &logits, maxima: &maxima }), &steps, key);
        let known = Known::Listed { n_tokens: n, ids: &ids, logits: &values, unseen: Some(unseen) };
        let partial = results(workspace.row(known), &steps, key);
        for ((whole, partial), n_proven) in whole.into_iter().zip(partial).zip(&mut n_proven) {
            let (whole, Some(partial)) = (whole.unwrap(), partial) else { continue };
            let is_close = whole.iter().zip(&partial).all(|(a, b)| (a - b).abs() <= 1e-4 * a.abs().max(1.0));
            assert!(is_close && whole.len() == partial.len(), "seed {seed}: {partial:?} for {whole:?}");
            *n_proven += usize::from(unseen.count > 0);
        }
    }
    assert!(n_proven.iter().all(|&n| n > 4000), "{n_proven:?}");
}

/// The unseen tokens may weigh up to 6·10⁻⁵, which leaves it open whether the second token reaches 0.1.
#[test]
fn a_threshold_within_the_error_of_the_total_proves_nothing() {
    let unseen = Some(Unseen { count: 50_000, ceiling: -20.5, luck: 0.0, mass: None, needs_top_k: false });
    for (second, is_proven) in [(0.100_002f32, false), (0.2, true)] {
        let logits = [(1.0 - second).ln(), second.ln()];
        for step in [TestOp::Xtc(0.1, 1), TestOp::MirostatV2(10f32.log2())] {
            let mut workspace = Workspace::new(1);
            let mut survivors =
                workspace.row(Known::Listed { n_tokens: 50_002, ids: &[0, 1], logits: &logits, unseen });
            apply(&mut survivors, &step);
            assert_eq!(survivors.is_proven(), is_proven, "{step:?} with {second}");
        }
    }
}
