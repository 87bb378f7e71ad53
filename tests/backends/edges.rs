//! Rows that are hard for a sieve: ties across the edge of its list, NaN and infinities, and few tokens left.

use ggml_sampler::samplers::Penalties;
use ggml_sampler::*;
use testkit::compare::{Random, Rows, Tally, compare};

use crate::{contexts, device, sample};

fn usual(chain: Chain) -> Chain {
    chain.top_k(40).top_p(0.95).min_p(0.05).temperature(0.8)
}

/// Chains that no form sorts a vocabulary for. The bias lifts tokens from outside any list to the top.
fn narrow_chains(n_vocab: usize) -> [Chain; 5] {
    let lifted = [n_vocab / 3, n_vocab - 1].map(|token| (token as Token, 19.0));
    let allowed = (0..n_vocab as Token).step_by(n_vocab.div_ceil(25));
    [
        Chain::new().greedy(),
        usual(Chain::new()).max_top_k(64).dist(0),
        Chain::new().top_k(64).max_top_k(64).temperature(4.0).dist(0),
        usual(Chain::new().logit_bias(lifted)).max_top_k(40).dist(0),
        Chain::new().allowed_tokens(allowed).top_k(40).max_top_k(40).dist(0),
    ]
}

fn wide_chains() -> [Chain; 3] {
    [Chain::new().temperature(0.8).dist(0), Chain::new().top_p(0.9).dist(0), usual(Chain::new()).dist(0)]
}

/// No difference is excused here: a tie that falls the wrong way would pass for rounding.
fn assert_equal_draws(n_vocab: usize, [n_narrow, n_wide]: [usize; 2]) {
    let chains = narrow_chains(n_vocab).map(|chain| (chain, n_narrow));
    let mut total = Tally::default();
    for (chain, n_steps) in chains.into_iter().chain(wide_chains().map(|chain| (chain, n_wide))) {
        for rows in Rows::ALL.into_iter().filter(|_| n_steps > 0) {
            let params = ContextParams::default().threads(1);
            for tally in compare(&device(), &chain, params, rows, [n_vocab, 2, n_steps]).unwrap() {
                assert_eq!(tally.differences, 0, "{rows:?} rows of {n_vocab}, {chain:?}: {tally:?}");
                total += tally;
            }
        }
    }
    println!("{}, {n_vocab} logits: {} draws in each form are equal", device().name(), total.draws / 2);
}

#[test]
fn hard_rows_agree_at_small_widths() {
    let n_steps = if device().is_cpu() { 32 } else { 4 };
    for n_vocab in [2, 1025, 2001, 16_400] {
        assert_equal_draws(n_vocab, [n_steps, n_steps / 4]);
    }
}

#[test]
fn hard_rows_agree_at_real_widths() {
    for n_vocab in [50_257, 151_936] {
        assert_equal_draws(n_vocab, if device().is_cpu() { [6, 1] } else { [2, 0] });
    }
}

#[test]
fn hard_rows_agree_at_the_largest_width() {
    assert_equal_draws(1 << 20, if device().is_cpu() { [4, 0] } else { [1, 0] });
}

/// More tokens tie than any list holds, and the groups that they lie in tie with those of better tokens.
#[test]
fn a_tie_across_the_edge_goes_to_the_lowest_ids() {
    let n_vocab = 70_000;
    let mut logits: Vec<_> = (0..n_vocab).map(|id| if id % 301 == 7 { 1.0 } else { -1.0 }).collect();
    let better: Vec<_> = (0..20).map(|i| n_vocab - 1 - 1000 * i).collect();
    better.iter().for_each(|&id| logits[id] = 2.0);
    for k in [21, 40, 64, 100, 240] {
        let mut expected: Vec<_> = (0..k - 20).map(|i| 7 + 301 * i).chain(better.iter().copied()).collect();
        expected.sort_unstable();
        let readback = Readback::default().distribution().top(Ranking::Raw, 30);
        for outputs in sample(&Chain::new().top_k(k).max_top_k(k).dist(0).readback(readback), &[&logits]) {
            let sample = outputs[0].as_ref().unwrap();
            let alive: Vec<_> = (0..n_vocab).filter(|&id| sample.distribution().unwrap()[id] > 0.0).collect();
            assert_eq!(alive, expected, "top-k {k}");
            assert_eq!(sample.top(Ranking::Raw)[29].token, 7 + 301 * 9);
        }
    }
}

/// One layout with every sampler, and a mix of requests with masks and log-probabilities.
#[test]
fn a_server_layout_gives_each_request_the_kernels_results() {
    const REQUESTS: [&str; 12] = [
        r#""top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8"#,
        r#""temperature": 0, "logprobs": 20"#,
        r#""temperature": 1.1, "logprobs": 5"#,
        r#""temperature": 0.7, "logprobs": 5, "post_sampling_probs": true"#,
        r#""top_p": 0.9, "temperature": 0.7, "logprobs": 2, "post_sampling_probs": true"#,
        r#""min_p": 0.1, "min_keep": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5"#,
        r#""top_k": 50, "presence_penalty": -1.5, "logit_bias": {"17000": 21, "3": -4}, "logprobs": 0"#,
        r#""top_p": 0.8, "repetition_penalty": 0.8, "dry_multiplier": 0.8"#,
        r#""top_k": 30, "typical_p": 0.8, "xtc_probability": 0.5, "dynatemp_range": 0.4"#,
        r#""xtc_probability": 1, "xtc_threshold": 0.05"#,
        r#""mirostat": 2, "mirostat_tau": 2"#,
        r#""top_n_sigma": 1.5, "adaptive_target": 0.4"#,
    ];
    let (n_vocab, n_rows, n_steps) = (17_001, REQUESTS.len(), if device().is_cpu() { 12 } else { 2 });
    for (order, name) in [(Order::LlamaCpp, "llama.cpp"), (Order::Vllm, "vllm")] {
        let chain =
            |fields| SamplingParams::from_json(&format!(r#"{{"order": "{name}", "seed": 5, {fields}}}"#));
        let chains = REQUESTS.map(|fields| chain(fields).unwrap().chain(None).unwrap().constrained());
        let params = ContextParams::default().n_seq_max(n_rows).n_ctx(64);
        let mut sides = contexts(order.layout(&Capacities::default()), n_vocab, params);
        let (mut random, mut tokens) = (Random(3), vec![1; n_rows]);
        for step in 0..n_steps {
            let logits: Vec<_> = (0..n_rows).flat_map(|_| random.logits(n_vocab)).collect();
            let mut batch = Batch::new();
            for (seq, &token) in tokens.iter().enumerate() {
                batch.push(seq, token);
                if (step + seq) % 2 == 0 {
                    batch.mask(&vec![
                        [0x0001_0002, !0x10, 0x7777_7777][random.below(3)];
                        n_vocab.div_ceil(32)
                    ]);
                }
            }
            let [kernel, others @ ..] = sides.each_mut().map(|ctx| {
                (0..n_rows).for_each(|seq| ctx.set_chain(seq, Some(chains[seq].clone())).unwrap());
                ctx.load_logits(&logits).unwrap();
                decode_sample(ctx, &batch, &chains[0]).unwrap()
            });
            for (row, (other, kernel)) in
                others.iter().flat_map(|other| other.iter().zip(&kernel).enumerate())
            {
                assert_same(other.as_ref().unwrap(), kernel.as_ref().unwrap(), REQUESTS[row]);
            }
            tokens = kernel.tokens().unwrap();
        }
        // Only the last request needs every logit, and the few before it may.
        let whole_rows = sides[2].stats().whole_rows;
        assert!((n_steps..=3 * n_steps).contains(&whole_rows), "{whole_rows} whole rows in {n_steps} steps");
    }
}

fn assert_same(sample: &Sample, expected: &Sample, case: &str) {
    assert_eq!(sample.token, expected.token, "{case}");
    for ranking in [Ranking::Raw, Ranking::Final, Ranking::Drawn] {
        let [found, expected] = [sample, expected].map(|sample| {
            let top = sample.top(ranking).iter().map(|top| (top.token, top.logprob));
            top.chain(sample.logprob(ranking).map(|logprob| (sample.token, logprob))).collect::<Vec<_>>()
        });
        let is_close = found.iter().zip(&expected).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-4);
        assert!(is_close && found.len() == expected.len(), "{case}: {found:?} for {expected:?}");
    }
}

/// The rows that a shortlist reads whole, in a batch of eight with logits like a model's.
fn whole_rows(chain: &Chain, mask: Option<&[u32]>) -> usize {
    let n_vocab = 50_257;
    let [kernel, _, shortlist] =
        contexts(chain, n_vocab, ContextParams::default().n_seq_max(8)).map(|mut ctx| {
            if ctx.form() == Form::Device {
                return (Outputs::default(), ctx.stats());
            }
            let (mut batch, mut random) = (Batch::new(), Random(8));
            for seq in 0..8 {
                batch.prompt(seq, &Vec::from_iter(0..40 + seq as Token));
                mask.into_iter().fold(&mut batch, Batch::mask);
            }
            ctx.load_logits(&(0..8).flat_map(|_| random.logits(n_vocab)).collect::<Vec<_>>()).unwrap();
            (decode_sample(&mut ctx, &batch, chain).unwrap(), ctx.stats())
        });
    for (sample, expected) in shortlist.0.iter().zip(&kernel.0) {
        assert_same(sample.as_ref().unwrap(), expected.as_ref().unwrap(), &format!("{chain:?}"));
    }
    let Stats { whole_rows, bytes_read, .. } = shortlist.1;
    assert!(bytes_read - whole_rows * 4 * n_vocab <= 8 * 8000);
    whole_rows
}

#[test]
fn a_shortlist_proves_what_it_can_and_reads_the_rest() {
    let penalties = Penalties { repetition: 1.5, presence: 1.0, ..Penalties::default() };
    let drafts = Readback::default().top(Ranking::Drawn, 3).top(Ranking::Raw, 3);
    let new = Chain::new;
    for chain in [
        usual(new()).dist(1),
        usual(new().penalties(penalties)).dist(1),
        usual(new().logit_bias([(40_000, 25.0), (50_256, 25.0)])).dist(1),
        usual(new()).dist(1).readback(drafts),
        new().temperature(0.8).dist(1).readback(Readback::default().top(Ranking::Final, 10)),
        new().penalties(penalties).top_p(0.8).dist(1),
    ] {
        assert_eq!(whole_rows(&chain, None), 0, "{chain:?}");
    }
    let mut three = vec![0; 1571];
    (three[0], three[700], three[1570]) = (4, 1, 1);
    for mask in [three, vec![!2; 1571]] {
        assert_eq!(whole_rows(&usual(new().bitmask()).dist(1).readback(drafts), Some(&mask)), 0);
    }
    for chain in [
        new().typical(0.9).dist(1),
        new().adaptive_p(0.3, 0.9, 1),
        new().top_k(3000).top_p(0.999).temperature(9.0).dist(1),
    ] {
        assert!(whole_rows(&chain, None) >= 6, "{chain:?}");
    }
}
