//! Every graph form against the double-precision host form.

use ggml_sampler::samplers::{Dry, Penalties};
use ggml_sampler::*;
use testkit::compare::{Random, chains, rounding_explains};

use crate::{contexts, device};

fn random_chain(random: &mut Random, n_vocab: usize, narrow: bool) -> Chain {
    let mut chain = Chain::new().min_keep([1, 1, 3][random.below(3)]);
    if random.below(2) == 0 {
        let biases = [0.5, -2.0, f32::NEG_INFINITY].map(|bias| (random.below(n_vocab.min(8)) as Token, bias));
        chain = chain.logit_bias(biases);
    }
    if narrow {
        chain = chain.top_k(1 + random.below(60)).max_top_k(64);
    }
    for _ in 0..1 + random.below(4) {
        let u = random.uniform();
        chain = match random.below(11) {
            0 => chain.top_k(1 + random.below(n_vocab.min(2000))),
            1 => chain.top_p(0.3 + 0.69 * u),
            2 => chain.min_p(0.3 * u),
            3 => chain.temperature(0.3 + 1.5 * u),
            4 => chain.typical(0.2 + 0.79 * u),
            5 => chain.top_n_sigma(0.5 + 3.0 * u),
            6 => chain.xtc(0.8, 0.3 * u),
            7 => chain.dynamic_temperature(1.0, 0.8 * u, 0.5 + u),
            8 => chain.penalties(Penalties {
                repetition: 0.8 + u,
                presence: u,
                frequency: 0.3 - u,
                last_n: 9,
                count_prompt: u < 0.5,
            }),
            9 => chain.dry(Dry { multiplier: u, allowed_length: 1, ..Dry::default() }),
            _ => chain.temperature(if u < 0.3 { 0.0 } else { 1.0 }),
        };
    }
    let seed = random.below(1000) as u64;
    match random.below(8) {
        0 => chain.mirostat(3.0, 0.1, seed),
        1 => chain.mirostat_v2(3.0, 0.1, seed),
        2 => chain.adaptive_p(0.4, 0.8, seed),
        3 => chain.greedy(),
        _ => chain.dist(seed),
    }
}

/// The total variation between a graph's distribution and the host's.
fn distance(sample: &Sample, host: &HostSample) -> f64 {
    let mut gaps: Vec<_> = sample.distribution().unwrap().iter().map(|&prob| f64::from(prob)).collect();
    host.candidates
        .iter()
        .zip(host.candidates.probs())
        .for_each(|(candidate, prob)| gaps[candidate.token as usize] -= prob);
    gaps.iter().map(|gap| gap.abs()).sum::<f64>() / 2.0
}

#[test]
fn random_chains_agree_with_the_host() {
    let (mut random, n_cases) = (Random(11), if device().is_cpu() { 400 } else { 80 });
    let mut n_off = 0;
    for case in 0..n_cases {
        let n_vocab = if case % 40 == 39 {
            262_144 >> (case / 40 % 4)
        } else {
            [1, 2, 5, 33, 257, 1000, 5000][case % 7]
        };
        let chain =
            random_chain(&mut random, n_vocab, case % 3 == 0).readback(Readback::default().distribution());
        let history: Vec<_> = (0..16).map(|_| random.below(n_vocab.min(4)) as Token).collect();
        let mut logits = random.logits(n_vocab);
        for ban in [f32::NAN, f32::NEG_INFINITY].repeat(case % 2 * 3) {
            logits[random.below(n_vocab)] = ban;
        }
        let row = Row::new(&history).with_prompt_len(10);
        let host = chain.sample_on_host(row, &logits).unwrap();
        for (form, mut ctx) in contexts(&chain, n_vocab, ContextParams::default()).into_iter().enumerate() {
            ctx.load_logits(&logits).unwrap();
            let mut batch = Batch::new();
            batch.prefill(0, &history[..10]).extend(0, &history[10..15]).push(0, history[15]);
            let outputs = decode_sample(&mut ctx, &batch, &chain).unwrap();
            let tokens = [host.token, outputs.token(0).ok()];
            let case = format!("case {case}, form {form}, {n_vocab} logits, {chain:?}");
            assert!(
                tokens[0] == tokens[1] || rounding_explains(&chain, row, &logits, tokens).unwrap(),
                "{tokens:?} in {case}"
            );
            let Ok(sample) = &outputs[0] else { continue };
            // One token on a cut-off may fall either way.
            let (distance, boundary) =
                (distance(sample, &host), host.candidates.probs().last().copied().unwrap());
            assert!(distance < 1e-4 + boundary.min(0.01), "off by {distance} in {case}");
            n_off += usize::from(distance > 1e-4);
            if let Some((state, expected)) =
                sample.state().zip(host.state).filter(|_| tokens[0] == tokens[1] && distance < 1e-4)
            {
                assert!((state[0] - expected[0]).abs() < 1e-3, "{state:?}, not {expected:?}, in {case}");
            }
        }
    }
    assert!(n_off <= n_cases / 100, "{n_off} rows lie on a cut-off");
}

#[test]
fn one_layout_serves_every_chain_at_once() {
    let chains: Vec<_> = chains().into_iter().map(|(_, chain)| chain.seed(3)).collect();
    let logits: Vec<_> = (0..chains.len()).map(|row| Random(row as u64).logits(700)).collect();
    for mut ctx in contexts(Layout::covering(&chains), 700, ContextParams::default().n_seq_max(chains.len()))
    {
        ctx.load_logits(&logits.concat()).unwrap();
        let (mut batch, mut states) = (Batch::new(), vec![None; chains.len()]);
        for (seq, chain) in chains.iter().enumerate() {
            ctx.set_chain(seq, Some(chain.clone())).unwrap();
            batch.push(seq, 1);
        }
        for _ in 0..12 {
            let tokens = decode_sample(&mut ctx, &batch, &chains[0]).unwrap().tokens().unwrap();
            batch.clear();
            for (seq, chain) in chains.iter().enumerate() {
                let host = chain
                    .sample_on_host(Row::new(ctx.history(seq).unwrap()).with_state(states[seq]), &logits[seq])
                    .unwrap();
                assert_eq!(host.token, Some(tokens[seq]), "{chain:?}");
                states[seq] = host.state;
                batch.push(seq, tokens[seq]);
            }
        }
    }
}

#[test]
fn sixteen_outputs_equal_sixteen_steps() {
    let (mut random, params) = (Random(2), ContextParams::default().n_sampling_outputs_max(16));
    let logits: Vec<_> = (0..16).flat_map(|_| random.logits(64)).collect();
    for (name, chain) in chains() {
        for mut ctx in contexts(&chain, 64, params.clone()) {
            let mut tokens = vec![2];
            for row in logits.chunks(64) {
                ctx.load_logits(row).unwrap();
                tokens.push(
                    decode_sample(&mut ctx, Batch::new().push(0, tokens[tokens.len() - 1]), &chain)
                        .unwrap()
                        .token(0)
                        .unwrap(),
                );
            }
            ctx.clear(0).unwrap();
            ctx.load_logits(&logits).unwrap();
            let mut batch = Batch::new();
            tokens[..16].iter().fold(&mut batch, |batch, &token| batch.push(0, token));
            match decode_sample(&mut ctx, &batch, &chain) {
                Err(Error::SeveralOutputs { .. }) if chain.is_stateful() => {
                    assert!(ctx.history(0).unwrap().is_empty())
                }
                Ok(outputs) if !chain.is_stateful() => {
                    assert_eq!(outputs.tokens().unwrap(), tokens[1..], "{name}")
                }
                other => panic!("{name}: {other:?}"),
            }
        }
    }
}

#[test]
fn a_long_history_is_penalised_in_full() {
    let penalties = Penalties { repetition: 1.3, frequency: 0.7, last_n: usize::MAX, ..Penalties::default() };
    let chain = Chain::new().penalties(penalties).dist(1).readback(Readback::default().distribution());
    let (logits, history): (_, Vec<_>) = (Random(4).logits(9000), (0..8000).map(|i| i % 6000).collect());
    let host = chain.sample_on_host(Row::new(&history), &logits).unwrap();
    for mut ctx in contexts(&chain, 9000, ContextParams::default().n_ctx(8192).n_batch(8192)) {
        ctx.load_logits(&logits).unwrap();
        decode_sample(&mut ctx, Batch::new().prompt(0, &history[..2]), &chain).unwrap();
        assert!(ctx.stats().bytes_written < 4096, "a short history uploads little");
        let outputs = decode_sample(&mut ctx, Batch::new().prompt(0, &history[2..]), &chain).unwrap();
        assert!(distance(outputs[0].as_ref().unwrap(), &host) < 1e-5);
    }
}

#[test]
fn the_helper_accepts_the_crates_own_samplers() {
    check_sampler(Chain::new().temperature(0.7).min_p(0.02).typical(0.9), &device()).unwrap();
}
