//! Bad input names the value and the rule, and changes nothing.

use ggml_sampler::samplers::{Dry, Penalties};
use ggml_sampler::*;

use crate::scripted;

#[test]
fn bad_values_name_their_field() {
    let new = Chain::new;
    let cases = [
        (new().temperature(-1.0), "temperature (-1)"),
        (new().temperature(f32::INFINITY), "temperature (inf)"),
        (new().top_p(1.5), "top_p (1.5)"),
        (new().min_p(f32::NAN), "min_p (NaN)"),
        (new().typical(-0.5), "typical_p (-0.5)"),
        (new().xtc(2.0, 0.1), "xtc_probability (2)"),
        (new().top_k(65).max_top_k(64), "top_k (65)"),
        (new().top_k(0).max_top_k(64), "top_k (0)"),
        (new().max_top_k(64), "max_top_k (64)"),
        (new().logit_bias([(10, 1.0)]), "logit_bias (10)"),
        (new().logit_bias([(1, f32::NAN)]), "logit_bias (1: NaN)"),
        (new().allowed_tokens([]), "allowed_token_ids"),
        (new().banned_sequences(vec![vec![]]), "bad_words"),
        (new().penalties(Penalties { repetition: 0.0, ..Penalties::default() }), "repetition_penalty (0)"),
        (new().dry(Dry { base: 0.5, ..Dry::default() }), "dry_base (0.5)"),
        (new().top_k(2).bitmask(), "bitmask after top_k"),
        (new().temperature(0.0).logit_bias([]), "logit_bias after temperature"),
        (new().greedy(), "a sampler after greedy"),
        (new().readback(Readback::default().top(Ranking::Raw, 2000)), "logprobs (2000)"),
    ];
    for (chain, expected) in cases {
        let error = chain.dist(0).check(10).unwrap_err();
        assert!(matches!(error, Error::Invalid { .. }) && error.to_string().contains(expected), "{error}");
    }
    assert!(new().top_k(2).check(10).unwrap_err().to_string().contains("no draw"));
}

#[test]
fn another_layout_is_an_error_until_it_is_set() {
    let narrow = Chain::new().logit_bias([(0, 1.0)]).top_k(4).max_top_k(4).top_p(0.9).dist(0);
    let mut ctx = scripted(&narrow, 100, ContextParams::default());
    let outside = [
        Chain::new().top_k(5).dist(0),
        Chain::new().top_p(0.5).dist(0),
        Chain::new().top_p(0.5).top_k(2).dist(0),
        Chain::new().logit_bias([(0, 1.0), (1, 1.0)]).top_k(2).dist(0),
        Chain::new().top_k(2).min_keep(2).dist(0),
        Chain::new().top_k(2).dist(0).readback(Readback::default().distribution()),
    ];
    for chain in &outside {
        assert!(
            matches!(decode_sample(&mut ctx, Batch::new().push(0, 1), chain), Err(Error::Layout(_))),
            "{chain:?}"
        );
        assert!(matches!(ctx.set_chain(0, Some(chain.clone())), Err(Error::Layout(_))));
    }
    ctx.set_layout(Layout::covering(&outside)).unwrap();
    for chain in &outside {
        decode_sample(&mut ctx, Batch::new().push(0, 1), chain).unwrap().token(0).unwrap();
    }
    assert_eq!((ctx.history(0).unwrap().len(), ctx.stats().replans), (outside.len(), 0));
}

#[test]
fn bad_batches_change_nothing() {
    let chain = Chain::new().bitmask().greedy();
    let mut ctx = scripted(&chain, 40, ContextParams::default().n_ctx(8).n_batch(6).n_seq_max(2));
    decode_sample(&mut ctx, Batch::new().prompt(0, &[1, 2, 3, 4]), &chain).unwrap();
    let batch = |build: fn(&mut Batch) -> &mut Batch| build(&mut Batch::new()).clone();
    let cases = [
        (Batch::new(), "0 tokens"),
        (batch(|b| b.prompt(1, &[1; 7])), "n_batch (6)"),
        (batch(|b| b.push(0, 1).push(0, 1).push(1, 1)), "3 outputs"),
        (batch(|b| b.push(1, 1).push(0, 40)), "token (40)"),
        (batch(|b| b.push(0, 1).push(2, 1)), "sequence (2)"),
        (batch(|b| b.prompt(0, &[1; 5])), "n_ctx (8)"),
        (batch(|b| b.push(0, 1).prompt(1, &[])), "at least one token"),
        (batch(|b| b.draft(&[0, 1], 1)), "histories must be equal"),
        (batch(|b| b.draft(&[0, 0], 1)), "twice"),
        (batch(|b| b.draft(&[], 1)), "needs one"),
        (batch(|b| b.push(0, 1).mask(&[1])), "mask (1 words)"),
        (batch(|b| b.prefill(0, &[1]).mask(&[1, 1])), "needs an output row"),
    ];
    for (batch, expected) in cases {
        let error = decode_sample(&mut ctx, &batch, &chain).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!([0, 1].map(|seq| ctx.history(seq).unwrap()), [&[1, 2, 3, 4][..], &[]]);
    }
    assert_eq!(ctx.stats().forward_passes, 1);
}

#[test]
fn bad_sizes_are_refused() {
    let (new, chain) = (ContextParams::default, Chain::new().greedy());
    let cases = [
        (0, new(), "n_vocab"),
        (usize::MAX, new(), "n_vocab"),
        (4, new().n_ctx(0), "n_ctx"),
        (4, new().n_seq_max(0), "n_seq_max"),
        (4, new().n_sampling_outputs_max(513), "n_sampling_outputs_max"),
        (4, new().threads(0), "threads"),
        (4, new().n_ubatch(8), "n_ubatch"),
    ];
    for (n_vocab, params, expected) in cases {
        let error = Context::with_forward(Logits::new(&Device::cpu(), n_vocab), &chain, params).unwrap_err();
        assert!(matches!(&error, Error::Invalid { name, .. } if name == expected), "{error}");
    }
}
