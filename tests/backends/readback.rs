//! Log-probabilities and distributions.

use ggml_sampler::*;

use crate::{contexts, sample};

fn assert_top(top: &[TokenLogprob], expected: &[(Token, f32)]) {
    assert_eq!(top.len(), expected.len(), "{top:?}");
    for (found, &(token, prob)) in top.iter().zip(expected) {
        assert!(found.token == token && (found.logprob - prob.ln()).abs() < 1e-5, "{top:?}");
    }
}

#[test]
fn raw_values_come_from_before_any_edit() {
    let mut logits = vec![f32::NEG_INFINITY; 100];
    logits[40..44].copy_from_slice(&[0.1, 0.2, 0.3, 0.4].map(f32::ln));
    let readback = Readback::default().top(Ranking::Raw, 3).top(Ranking::Final, 30).top(Ranking::Drawn, 2);
    let wide = Chain::new().logit_bias([(43, f32::NEG_INFINITY)]).top_k(2).dist(1).readback(readback);
    for chain in [wide.clone(), wide.max_top_k(2)] {
        for outputs in sample(&chain, &[&logits]) {
            let sample = outputs[0].as_ref().unwrap();
            assert_top(sample.top(Ranking::Raw), &[(43, 0.4), (42, 0.3), (41, 0.2)]);
            assert_top(sample.top(Ranking::Final), &[(42, 0.6), (41, 0.4)]);
            let (raw, drawn) = (logits[sample.token as usize], sample.top(Ranking::Drawn));
            assert!((sample.logprob(Ranking::Raw).unwrap() - raw).abs() < 1e-5);
            assert!((sample.logprob(Ranking::Final).unwrap() - (raw - 0.5f32.ln())).abs() < 1e-5);
            assert_eq!([drawn[0].token, drawn[1].token], [sample.token, 83 - sample.token]);
            assert_eq!(sample.distribution(), None);
        }
    }
}

#[test]
fn bytes_read_follow_what_was_asked() {
    let plain = Chain::new().top_k(5).dist(1);
    let top = plain.clone().readback(Readback::default().top(Ranking::Final, 5));
    let whole = plain.clone().readback(Readback::default().distribution());
    for mut ctx in contexts(Layout::covering([&top, &whole]), 5000, ContextParams::default()) {
        let logits: Vec<_> = (0..5000).map(|token| token as f32).collect();
        ctx.load_logits(&logits).unwrap();
        for (chain, values) in [(&plain, 1), (&top, 12), (&whole, 5001), (&plain, 1)] {
            let before = ctx.stats().bytes_read;
            decode_sample(&mut ctx, Batch::new().push(0, 0), chain).unwrap();
            // A shortlist is 64 groups with their places, 8 tokens beyond the last group, and 384 chosen ones.
            let values = if ctx.form() == Form::Shortlist { 64 * 17 + 8 + 384 } else { values };
            assert_eq!(ctx.stats().bytes_read - before, 4 * values);
        }
    }
}
