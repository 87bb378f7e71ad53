//! Rows that score a given token.

use ggml_sampler::*;

use crate::contexts;

/// A token's log-probability and rank, in double precision.
fn exact(logits: &[f32], token: Token) -> (f64, usize) {
    let live = |logit: f32| if logit.is_nan() { f64::NEG_INFINITY } else { logit.into() };
    let (own, all) = (live(logits[token as usize]), || logits.iter().map(|&logit| live(logit)));
    let best = all().fold(f64::MIN, f64::max);
    let total: f64 = all().map(|logit| (logit - best).exp()).sum();
    (own - best - total.ln(), 1 + all().filter(|&logit| logit > own).count())
}

#[track_caller]
fn assert_scored(sample: &Sample, logits: &[f32], token: Token) {
    let ((logprob, rank), found) = (exact(logits, token), f64::from(sample.logprob(Ranking::Raw).unwrap()));
    assert_eq!((sample.token, sample.rank()), (token, Some(rank)));
    assert!(found == logprob || (found - logprob).abs() < 2e-5, "{found} for {logprob}");
}

/// Logits from -20 to 20 with many ties.
fn row(width: usize, seed: usize) -> Vec<f32> {
    (0..width).map(|i| ((i + 1) * (seed + 7) * 2_654_435_761 % 4001) as f32 / 100.0 - 20.0).collect()
}

fn params(n_rows: usize) -> ContextParams {
    ContextParams::default().n_seq_max(n_rows)
}

#[test]
fn every_form_gives_the_exact_score_for_a_few_bytes() {
    for width in [3, 1000, 2500, 50_257] {
        let tokens = [0, width / 2, width - 1, 1].map(|token| token as Token);
        let mut rows: Vec<_> = (0..4).map(|seed| row(width, seed)).collect();
        (rows[1][0], rows[2][0], rows[3][1]) = (f32::NAN, f32::NEG_INFINITY, f32::NEG_INFINITY);
        for mut ctx in contexts(Layout::default().scoring(0), width, params(4)) {
            let mut batch = Batch::new();
            tokens.iter().fold(&mut batch, |batch, &token| batch.push(0, 0).score(token));
            ctx.load_logits(&rows.concat()).unwrap();
            let outputs = decode_sample(&mut ctx, &batch, &Chain::new()).unwrap();
            for ((sample, logits), token) in outputs.iter().zip(&rows).zip(tokens) {
                assert_scored(sample.as_ref().unwrap(), logits, token);
            }
            assert!(ctx.stats().bytes_read <= 12 * 4, "{:?}", ctx.stats());
        }
    }
}

#[test]
fn scores_and_draws_share_a_batch_and_leave_each_other_alone() {
    let readback = Readback::default().top(Ranking::Raw, 2);
    let edited = Chain::new().logit_bias([(7, f32::NEG_INFINITY)]);
    for chain in [
        edited.clone().top_k(5).max_top_k(8).dist(1),
        edited.clone().top_p(0.9).temperature(3.0).dist(1).readback(readback),
        edited.mirostat_v2(5.0, 0.1, 1),
    ] {
        let rows: Vec<_> = (0..4).map(|seed| row(5000, seed)).collect();
        let (mut drawing, mut mixed) = (Batch::new(), Batch::new());
        drawing.prompt(0, &[1]).prompt(1, &[1]).prompt(2, &[1]).prompt(3, &[1]);
        mixed.prompt(0, &[1]).score(7).prompt(1, &[1]).prompt(2, &[1]).score_with_top(9, 3).prompt(3, &[1]);
        let (plain, scoring) =
            (contexts(&chain, 5000, params(4)), contexts(Layout::from(&chain).scoring(3), 5000, params(4)));
        for (mut plain, mut scoring) in plain.into_iter().zip(scoring) {
            [&mut plain, &mut scoring].into_iter().for_each(|ctx| ctx.load_logits(&rows.concat()).unwrap());
            let expected = decode_sample(&mut plain, &drawing, &chain).unwrap();
            let outputs = decode_sample(&mut scoring, &mixed, &chain).unwrap();
            let [first, second, third, fourth] = [0, 1, 2, 3].map(|row| outputs[row].as_ref().unwrap());
            assert_eq!([second.token, fourth.token], [1, 3].map(|row| expected.token(row).unwrap()));
            assert_eq!((second.rank(), first.top(Ranking::Raw)), (None, &[][..]));
            assert_scored(first, &rows[0], 7);
            assert_scored(third, &rows[2], 9);
            let top = third.top(Ranking::Raw);
            assert_eq!((top.len(), exact(&rows[2], top[0].token).1), (3, 1));
            assert!(
                top.iter()
                    .all(|entry| (f64::from(entry.logprob) - exact(&rows[2], entry.token).0).abs() < 1e-4)
            );
        }
    }
}

#[test]
fn a_row_without_a_live_logit_has_no_score() {
    for mut ctx in contexts(Layout::default().scoring(0), 3000, params(2)) {
        ctx.load_logits(&[vec![f32::NAN; 3000], vec![0.0; 3000]].concat()).unwrap();
        let outputs =
            decode_sample(&mut ctx, Batch::new().push(0, 0).score(1).push(1, 0).score(1), &Chain::new())
                .unwrap();
        assert_eq!(outputs[0], Err(RowError::NoCandidates));
        assert_scored(outputs[1].as_ref().unwrap(), &[0.0; 3000], 1);
    }
}

#[test]
fn a_score_that_cannot_be_had_is_an_error_and_changes_nothing() {
    let chain = Chain::new().greedy().constrained();
    let [mut plain, ..] = contexts(&chain, 8, params(1));
    let [mut scoring, ..] = contexts(Layout::from(&chain).scoring(1), 8, params(1));
    let refusal = |ctx: &mut Context, batch: &Batch| {
        ctx.load_logits(&[0.0; 8]).unwrap();
        let error = decode_sample(ctx, batch, &chain).unwrap_err().to_string();
        assert!(ctx.history(0).unwrap().is_empty());
        error
    };
    assert!(refusal(&mut plain, Batch::new().push(0, 0).score(1)).contains("`scoring(0)`"));
    assert!(refusal(&mut scoring, Batch::new().push(0, 0).score_with_top(1, 2)).contains("`scoring(2)`"));
    assert!(refusal(&mut scoring, Batch::new().push(0, 0).score(8)).contains("must be below 8"));
    assert!(refusal(&mut scoring, Batch::new().prefill(0, &[0]).score(1)).contains("needs an output row"));
    assert!(refusal(&mut scoring, Batch::new().push(0, 0).score(1).score(2)).contains("neither one yet"));
    assert!(refusal(&mut scoring, Batch::new().push(0, 0).score(1).mask(&[1])).contains("row that draws"));
    assert!(decode_sample_n(&mut scoring, Batch::new().push(0, 0).score(1), &chain, 2, &[]).is_err());
}
