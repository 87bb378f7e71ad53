//! The draws follow their distribution, and a seed keeps its tokens.

use ggml_sampler::*;

/// Draws at `n` positions, 64 to a batch.
fn draws(chain: &Chain, logits: &[f32], n: usize) -> Vec<Token> {
    let params = ContextParams::default().n_ctx(n + 64).n_sampling_outputs_max(64).threads(1);
    let mut ctx = Context::with_forward(Logits::new(&Device::cpu(), logits.len()), chain, params).unwrap();
    ctx.load_logits(&logits.repeat(64)).unwrap();
    let mut batch = Batch::new();
    (0..64).fold(&mut batch, |batch, _| batch.push(0, 0));
    (0..n.div_ceil(64))
        .flat_map(|_| decode_sample(&mut ctx, &batch, chain).unwrap().tokens().unwrap())
        .take(n)
        .collect()
}

fn chi_square(cells: impl Iterator<Item = usize>, probs: &[f64]) -> f64 {
    let mut counts = vec![0.0; probs.len()];
    cells.for_each(|cell| counts[cell] += 1.0);
    let n: f64 = counts.iter().sum();
    counts.iter().zip(probs).map(|(count, prob)| (count - n * prob).powi(2) / (n * prob)).sum()
}

#[test]
fn draws_pass_a_chi_square_test() {
    let probs = [0.3, 0.25, 0.2, 0.1, 0.08, 0.05, 0.019, 0.001];
    // Neighbours, one lane of several blocks, and two rectangles, which share the most noise terms.
    for ids in [
        [0, 1, 2, 3, 4, 5, 6, 7],
        [0, 256, 512, 768, 1024, 1280, 1536, 1792],
        [0, 1, 256, 257, 514, 515, 770, 771],
    ] {
        let mut logits = vec![f32::NEG_INFINITY; 1800];
        ids.iter().zip(probs).for_each(|(&id, prob)| logits[id] = f64::ln(prob) as f32);
        let tokens = draws(&Chain::new().dist(1), &logits, 200_000);
        let cells = tokens.iter().map(|&token| ids.iter().position(|&id| id == token as usize).unwrap());
        // The 99.99th percentile for 7 degrees of freedom.
        assert!(chi_square(cells, &probs) < 29.9, "{ids:?}");
    }
}

#[test]
fn positions_seeds_and_streams_are_independent() {
    let of = |chain: Chain| draws(&chain, &[0.0; 4], 50_000);
    let base = of(Chain::new().dist(1));
    for other in [base[1..].to_vec(), of(Chain::new().dist(2)), of(Chain::new().dist(1).stream(1))] {
        // The 99.99th percentile for 15 degrees of freedom.
        assert!(
            chi_square(base.iter().zip(other).map(|(a, b)| (4 * a + b) as usize), &[1.0 / 16.0; 16]) < 44.3
        );
    }
}

#[test]
fn a_long_flat_tail_gets_its_share() {
    let mut logits = vec![(0.01f64 / 150_000.0).ln() as f32; 150_001];
    logits[0] = 0.99f32.ln();
    let n = 40_000.0f64;
    let in_tail =
        draws(&Chain::new().dist(5), &logits, n as usize).iter().filter(|&&token| token != 0).count();
    assert!((in_tail as f64 - 0.01 * n).abs() < 4.0 * (n * 0.01 * 0.99).sqrt(), "{in_tail}");
}

/// The map from seed to token is a promise. These must never change.
#[test]
fn a_seed_keeps_its_tokens() {
    let logits: Vec<_> = (0..50_000).map(|token| (token % 97) as f32 / 16.0).collect();
    let chains = [
        Chain::new().dist(42),
        Chain::new().dist(u64::MAX).stream(3),
        Chain::new().top_k(3).xtc(0.5, 0.1).dist(0),
    ];
    insta::assert_snapshot!(chains.map(|chain| format!("{:?}", draws(&chain, &logits, 12))).join("\n"));
}

#[test]
fn threads_that_share_rows_draw_what_one_thread_draws() {
    const N_VOCAB: usize = 3000;
    let chain = Chain::new().top_p(0.9).dist(3).readback(Readback::default().top(Ranking::Raw, 2));
    let [alone, shared @ ..] = [1, 2, 3, 5].map(|threads| {
        let script = |history: &[Token], logits: &mut [f32]| {
            let key = history.len() + 977 * history[0] as usize;
            (0..)
                .zip(logits)
                .for_each(|(id, logit)| *logit = ((id * 7919 + key * 131) % 2999) as f32 / 100.0);
        };
        let params = ContextParams::default().n_seq_max(7).threads(threads).poll(false);
        let mut ctx =
            Context::with_forward(Logits::scripted(&Device::cpu(), N_VOCAB, script), &chain, params).unwrap();
        let step = |step: usize| {
            let mut batch = Batch::new();
            (0..1 + step / 2 % 7).fold(&mut batch, |batch, seq| batch.push(seq, seq as Token));
            decode_sample(&mut ctx, &batch, &chain).unwrap()
        };
        (0..28).map(step).collect::<Vec<_>>()
    });
    assert!(alone.iter().flatten().all(|row| row.is_ok()) && shared.iter().all(|outputs| *outputs == alone));
}
