//! Faults that users have hit in other samplers, with answers worked out on paper.

use ggml_sampler::samplers::Penalties;
use ggml_sampler::*;
use testkit::compare::Random;

use crate::{contexts, forms, sample};

const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

/// The tokens that each row can draw, which all forms must agree on.
fn kept(chain: Chain, rows: &[&[f32]]) -> Vec<Vec<usize>> {
    let [kernel, on_device, shortlisted] =
        sample(&chain.dist(0).readback(Readback::default().distribution()), rows).map(|outputs| {
            let alive =
                |probs: &[f32]| (0..probs.len()).filter(|&token| probs[token] > 0.0).collect::<Vec<_>>();
            outputs.iter().map(|row| alive(row.as_ref().unwrap().distribution().unwrap())).collect::<Vec<_>>()
        });
    assert_eq!([&on_device, &shortlisted], [&kernel; 2]);
    kernel
}

fn assert_tokens(chain: &Chain, rows: &[&[f32]], expected: &[Option<Token>]) {
    for outputs in sample(chain, rows) {
        assert_eq!(
            (0..rows.len()).map(|row| outputs.token(row).ok()).collect::<Vec<_>>(),
            expected,
            "{chain:?}"
        );
    }
    for (logits, &expected) in rows.iter().zip(expected) {
        assert_eq!(chain.sample_on_host(Row::new(&[0]), logits).unwrap().token, expected);
    }
}

#[test]
fn top_k_is_exact_at_widths_where_backends_change_their_method() {
    for (width, n_rows) in
        [1024, 1025, 50_257, 262_144].into_iter().flat_map(|width| [(width, 1), (width, 4)])
    {
        // All negative, where Vulkan's TOP_K once picked the minimum.
        let rows: Vec<Vec<_>> =
            (0..n_rows).map(|row| Random(row).logits(width).iter().map(|x| x - 40.0).collect()).collect();
        let best = |logits: &Vec<f32>, k| {
            let mut best: Vec<_> =
                candidates::HostCandidates::new(logits)[..k].iter().map(|c| c.token as usize).collect();
            best.sort_unstable();
            best
        };
        let slices: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        let expected: Vec<_> = rows.iter().map(|logits| best(logits, 10)).collect();
        assert_eq!(kept(Chain::new().top_k(10), &slices), expected);
        assert_eq!(kept(Chain::new().top_k(10).max_top_k(10), &slices), expected);
        assert_eq!(kept(Chain::new().top_k(1).max_top_k(1), &slices[..1]), [best(&rows[0], 1)]);
    }
}

#[test]
fn a_row_with_nothing_left_fails_alone() {
    for chain in [Chain::new().greedy(), Chain::new().top_k(2).typical(0.5).top_p(0.5).mirostat(5.0, 0.1, 1)]
    {
        assert_tokens(
            &chain,
            &[&[-INF, -INF, -INF], &[0.0, 19.0, 0.0], &[NAN, NAN, NAN]],
            &[None, Some(1), None],
        );
    }
}

#[test]
fn nan_is_banned_and_infinity_is_best() {
    assert_tokens(
        &Chain::new().greedy(),
        &[&[1.0, NAN, 2.0], &[1.0, INF, 2.0], &[NAN, f32::MIN, -INF]],
        &[Some(2), Some(1), Some(1)],
    );
    for t in [0.0, 1e-30, 1.0, 1e6] {
        assert_tokens(&Chain::new().temperature(t).top_p(0.9).dist(3), &[&[1.0, INF, NAN]], &[Some(1)]);
    }
}

#[test]
fn no_temperature_revives_a_banned_token() {
    assert_eq!(kept(Chain::new().temperature(3e38), &[&[-INF, 1.0, NAN, 5.0]]), [[1, 3]]);
    assert_eq!(kept(Chain::new().temperature(1e-38), &[&[-INF, 1.0, NAN, 5.0]]), [[3]]);
}

#[test]
fn each_cut_renormalises() {
    let logits = [0.45, 0.3, 0.15, 0.1].map(f32::ln);
    assert_eq!(kept(Chain::new().top_k(2).top_p(0.55), &[&logits]), [[0]]);
    assert_eq!(kept(Chain::new().top_p(0.55).top_k(2), &[&logits]), [[0, 1]]);
}

#[test]
fn banned_tokens_take_no_part_in_the_entropy() {
    // The entropy of [.5, .3, .2] is 1.03, and the surprises are 0.69, 1.20 and 1.61.
    let logits = [0.5f32.ln(), 0.3f32.ln(), 0.2f32.ln(), -30.0];
    assert_eq!(kept(Chain::new().logit_bias([(3, -INF)]).typical(0.25), &[&logits]), [[1]]);
    assert_eq!(kept(Chain::new().top_n_sigma(1.0).typical(0.7), &[&logits]), [[0, 1]]);
}

#[test]
fn ties_go_to_the_lowest_id_at_any_batch_size() {
    let row: &[f32] = &[5.0, 5.0, 5.0, 1.0];
    for chain in [Chain::new().top_k(2), Chain::new().top_k(2).max_top_k(2), Chain::new().top_p(0.5)] {
        assert_eq!(kept(chain.clone(), &[row]), [[0, 1]]);
        assert_eq!(kept(chain, &[row; 8]), [[0, 1]; 8]);
    }
    let flat = vec![0.0; 20_000];
    assert_eq!(kept(Chain::new().top_k(3), &[&flat]), [[0, 1, 2]]);
    assert_eq!(kept(Chain::new().temperature(0.0), &[&flat]), [[0]]);
    assert_tokens(&Chain::new().temperature(0.0).dist(5), &[&flat], &[Some(0)]);
}

#[test]
fn padding_is_never_drawn() {
    let vocabulary =
        Vocabulary::from_pieces(["a", "b", "c", "d", "e", "f"].map(|piece| (piece, TokenKind::Text)));
    for (device, form) in forms() {
        let (model, chain) =
            (Logits::new(&device, 8).with_vocabulary(vocabulary.clone()), Chain::new().greedy());
        let mut ctx = Context::with_forward(model, &chain, ContextParams::default().form(form)).unwrap();
        ctx.load_logits(&[0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 9.0, 9.0]).unwrap();
        assert_eq!(
            decode_sample(&mut ctx, Batch::new().prompt(0, &[0]), &chain).unwrap().tokens().unwrap(),
            [1]
        );
    }
}

#[test]
fn a_seed_does_not_depend_on_its_neighbours() {
    let chain = Chain::new().dist(42);
    let on_host = |len| chain.sample_on_host(Row::new(&vec![0; len]), &[0.0; 4]).unwrap().token.unwrap();
    let expected: Vec<_> = (1..=64).map(on_host).collect();
    assert!((0..4).all(|token| expected.contains(&token)));
    for mut ctx in contexts(&chain, 4, ContextParams::default().n_seq_max(4)) {
        // Alone, in slot 3, beside another seed, and in a slot that was used before.
        for (seq, neighbour) in [(0, None), (3, None), (1, Some(2)), (2, Some(0))] {
            ctx.clear(seq).unwrap();
            neighbour.into_iter().for_each(|other| ctx.set_chain(other, Some(Chain::new().dist(7))).unwrap());
            ctx.load_logits(&vec![0.0; if neighbour.is_some() { 8 } else { 4 }]).unwrap();
            let draw = |_| {
                let mut batch = Batch::new();
                neighbour.into_iter().fold(&mut batch, |batch, other| batch.push(other, 1)).push(seq, 0);
                decode_sample(&mut ctx, &batch, &chain).unwrap().token(batch.n_outputs() - 1).unwrap()
            };
            assert_eq!((0..64).map(draw).collect::<Vec<_>>(), expected);
        }
    }
}

#[test]
fn draft_rows_see_their_own_path() {
    let chain = Chain::new().penalties(Penalties { frequency: 0.4, ..Penalties::default() }).greedy();
    for mut ctx in contexts(&chain, 3, ContextParams::default().n_seq_max(2).n_sampling_outputs_max(4)) {
        ctx.load_logits(&[3.0, 2.5, 0.0].repeat(3)).unwrap();
        let outputs =
            decode_sample(&mut ctx, Batch::new().prompt(0, &[2]).draft(&[0], 0).draft(&[0], 0), &chain);
        assert_eq!(outputs.unwrap().tokens().unwrap(), [0, 0, 1]);
        ctx.clear(0).unwrap();
        let mut tree = Batch::new();
        tree.add(2, &[0, 1], Role::Prompt, true).draft(&[0], 0).draft(&[1], 0);
        assert_eq!(decode_sample(&mut ctx, &tree, &chain).unwrap().tokens().unwrap(), [0, 0, 0]);
    }
}

#[test]
fn masks_are_exact_for_every_bit_and_leave_nothing_behind() {
    let chain = Chain::new().bitmask().dist(0).readback(Readback::default().distribution());
    for mut ctx in contexts(&chain, 1001, ContextParams::default().n_seq_max(2)) {
        let mut random = Random(5);
        let mut logits = vec![0.0; 2002];
        (logits[7], logits[1001 + 7]) = (NAN, NAN);
        ctx.load_logits(&logits).unwrap();
        for masked in [0, 1, 0] {
            let mut mask: Vec<_> =
                (0..32).map(|_| (random.below(1 << 16) << 16 | random.below(1 << 16)) as u32).collect();
            mask[1..5].copy_from_slice(&[0, u32::MAX, 1, 1 << 31]);
            let mut batch = Batch::new();
            for seq in 0..2 {
                batch.push(seq, 0);
                if seq == masked {
                    batch.mask(&mask);
                }
            }
            for (seq, row) in decode_sample(&mut ctx, &batch, &chain).unwrap().iter().enumerate() {
                for (token, &prob) in row.as_ref().unwrap().distribution().unwrap().iter().enumerate() {
                    assert_eq!(
                        prob > 0.0,
                        token != 7 && (seq != masked || mask[token / 32] >> (token % 32) & 1 == 1)
                    );
                }
            }
        }
    }
}

#[test]
fn a_mask_costs_about_a_bit_a_token_and_no_mask_costs_nothing() {
    let (masked, plain) = (Chain::new().bitmask().greedy(), Chain::new().greedy());
    for mut ctx in contexts(&masked, 65_536, ContextParams::default()) {
        let mut logits = vec![0.0; 65_536];
        logits[0] = INF;
        ctx.load_logits(&logits).unwrap();
        decode_sample(&mut ctx, Batch::new().push(0, 0), &masked).unwrap();
        let without = ctx.stats().bytes_written;
        let outputs = decode_sample(&mut ctx, Batch::new().push(0, 0).mask(&[4; 2048]), &masked).unwrap();
        assert_eq!(outputs.tokens().unwrap(), [2]);
        assert!(without < 1024 && ctx.stats().bytes_written - 2 * without <= 65_536 / 7);
        assert!(decode_sample(&mut ctx, Batch::new().push(0, 0).mask(&[4; 2048]), &plain).is_err());
    }
}

#[test]
fn the_graph_does_not_follow_the_request() {
    let full = |k, seed| Chain::new().bitmask().top_k(k).top_p(0.9).dist(seed);
    let params = ContextParams::default().n_seq_max(4).n_sampling_outputs_max(16);
    for mut ctx in contexts(&full(1, 0), 300, params) {
        let mut random = Random(9);
        for step in 0..100 {
            let mut batch = Batch::new();
            for seq in 0..1 + random.below(4) {
                batch.prefill(seq, &[1, 2]);
                for _ in 0..random.below(5) {
                    batch.push(seq, 3);
                    if random.below(2) == 0 {
                        batch.mask(&[0x55; 10]);
                    }
                }
            }
            ctx.load_logits(&random.logits(300).repeat(batch.n_outputs())).unwrap();
            let outputs = decode_sample(&mut ctx, &batch, &full(random.below(300), step)).unwrap();
            assert_eq!(outputs.tokens().unwrap().len(), batch.n_outputs());
        }
        assert_eq!(ctx.stats().replans, 0);
    }
}
