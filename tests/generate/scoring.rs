//! The probabilities of given tokens, and of forced ones.

use std::num::NonZeroUsize;

use ggml_sampler::generate::{
    FinishReason, Generator, ModelDrafter, Request, Scores, Scoring, Speculation, TokenScore,
};
use ggml_sampler::{Chain, ContextParams, Form, Layout, Ranking, Readback, Token};

use crate::scripted::*;

/// The log-probability and rank that the scripted model gives the last of `tokens`.
fn exact(tokens: &[Token]) -> (f32, usize) {
    let ((&token, history), mut logits) = (tokens.split_last().unwrap(), [0.0; N_VOCAB]);
    babble(0.0)(history, &mut logits);
    let own = logits[token as usize];
    (
        own - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln(),
        1 + logits.iter().filter(|&&logit| logit > own).count(),
    )
}

#[track_caller]
fn assert_exact<'a>(prompt: &[Token], given: &[Token], scores: impl IntoIterator<Item = &'a TokenScore>) {
    let mut tokens = prompt.to_vec();
    for score in scores {
        tokens.push(score.token);
        let (logprob, rank) = exact(&tokens);
        assert!(
            (score.logprob - logprob).abs() < 1e-5 && score.rank == rank,
            "{score:?} for {logprob}, {rank}"
        );
    }
    assert_eq!(tokens[prompt.len()..], *given);
}

/// Any tokens, end tokens too.
fn text(seed: u64, len: u64) -> Vec<Token> {
    (0..len).map(|i| (mix(seed, i) % N_VOCAB as u64) as Token).collect()
}

fn scorer(params: ContextParams) -> Generator {
    Generator::new(context(0.0, Layout::default().scoring(2), params))
}

#[test]
fn a_text_that_fills_the_context_is_scored_whatever_the_limits() {
    let (tokens, params) = (text(1, 100), || ContextParams::default().n_ctx(100));
    for (params, n_passes) in [
        (params(), 99),
        (params().n_sampling_outputs_max(16).form(Form::Device), 7),
        (params().n_sampling_outputs_max(16).n_batch(10).form(Form::Shortlist), 10),
        (params().n_sampling_outputs_max(128), 1),
    ] {
        let mut generator = scorer(params);
        // The second time, the text is in the cache, and must be decoded all the same.
        for _ in 0..2 {
            let [scores] = &generator.score(Scoring::text(&tokens[..])).unwrap()[..] else { panic!() };
            assert_exact(&tokens[..1], &tokens[1..], &scores.tokens);
            assert_eq!((scores.stats.forward_passes, scores.stats.output_tokens), (n_passes, 99));
            let mean = (2..=100).map(|len| exact(&tokens[..len]).0).sum::<f32>() / 99.0;
            assert!((scores.perplexity() - f64::from(-mean).exp()).abs() < 1e-3);
        }
    }
}

#[test]
fn choices_decode_their_prompt_once_and_share_a_pass() {
    let (prompt, choices) = (text(2, 40), [text(3, 1), text(4, 5), text(4, 3), text(5, 9)]);
    for (n_slots, n_passes) in [(4, 2), (2, 3), (1, 4)] {
        let mut generator = scorer(ContextParams::default().n_seq_max(n_slots).n_sampling_outputs_max(64));
        let all = generator.score(Scoring::choices(&prompt[..], choices.clone()).top(2)).unwrap();
        for (i, (Scores { tokens, stats, .. }, choice)) in all.iter().zip(&choices).enumerate() {
            assert_exact(&prompt, choice, tokens);
            assert_eq!(stats.cached_tokens, if i == 0 { 0 } else { 39 });
            assert_eq!(
                tokens[0]
                    .top
                    .iter()
                    .map(|best| exact(&[&prompt[..], &[best.token]].concat()).1)
                    .collect::<Vec<_>>(),
                [1, 2]
            );
        }
        assert_eq!(generator.context().stats().forward_passes, n_passes);
    }
}

#[test]
fn scoring_runs_beside_generation_and_holds_nobody_up() {
    let chain = Chain::new().min_tokens(usize::MAX, [END, END + 1]).top_k(8).max_top_k(8).dist(3);
    let request = || Request::new([1, 2], chain.clone()).max_tokens(30);
    let expected =
        complete(&mut Generator::new(context(0.0, &chain, ContextParams::default())), request()).tokens;
    let (layout, speculation) =
        (Layout::from(&chain).scoring(0), Speculation::default().max_tokens(3).fixed(true));
    let target = || context(0.0, &layout, speculation.target_params(ContextParams::default(), 2));
    let draft = context(1.0, &layout, speculation.draft_params(ContextParams::default(), 2));
    for generator in [
        Generator::new(target()),
        Generator::speculative(target(), ModelDrafter::new(draft), speculation).unwrap(),
    ] {
        let (mut generator, tokens) = (generator.prompt_chunk(NonZeroUsize::new(5).unwrap()), text(6, 300));
        let ids = [generator.submit_scoring(Scoring::text(&tokens[..])), generator.submit(request())]
            .map(Result::unwrap);
        assert!(generator.set_layout(&chain).unwrap_err().to_string().contains("scoring(0)"));
        let mut transcript = Transcript::default();
        (0..32).for_each(|_| transcript.step(&mut generator));
        assert_eq!(transcript.of(ids[1]).tokens, expected);
        assert!(transcript.of(ids[0]).finish.is_none());

        let transcript = transcript.drain(&mut generator);
        let scored = transcript.of(ids[0]);
        assert_exact(
            &tokens[..1],
            &tokens[1..],
            &Vec::from_iter(scored.samples.iter().flatten().filter_map(TokenScore::of)),
        );
        assert_eq!((&*scored.text, scored.finish.as_ref().unwrap().reason), ("", FinishReason::Scored));
    }
}

#[test]
fn what_cannot_be_scored_is_refused() {
    let mut generator = scorer(ContextParams::default().n_ctx(8));
    let none: [Vec<Token>; 0] = [];
    for (scoring, message) in [
        (Scoring::text([]), "only after another"),
        (Scoring::text([1]), "a text two"),
        (Scoring::text([1; 9]), "the context holds 8"),
        (Scoring::text([1, 16]), "must be below 16"),
        (Scoring::choices([16], [[1]]), "must be below 16"),
        (Scoring::choices([1], none), "number of choices"),
        (Scoring::choices([1], [vec![1], vec![]]), "a choice needs a token"),
        (Scoring::text([1, 1]).top(3), "`scoring(3)`"),
    ] {
        let error = generator.score(scoring).unwrap_err().to_string();
        assert!(error.contains(message) && generator.is_idle(), "{error}");
    }
}

const LIST: &str = r#"start: "{,," (("c" | "d") "{,,,}")+"#;

/// A chain that bans a token which [`LIST`] forces.
fn banning(readback: Readback, is_stateful: bool) -> Chain {
    let chain = Chain::new()
        .min_tokens(usize::MAX, [END, END + 1])
        .logit_bias([(9, f32::NEG_INFINITY)])
        .readback(readback);
    if is_stateful { chain.mirostat_v2(2.0, 0.5, 1) } else { chain.top_k(3).max_top_k(4).dist(1) }
}

#[test]
fn forced_tokens_have_log_probabilities_if_any_are_asked_for_and_stay_the_same() {
    let readback = Readback::default().top(Ranking::Raw, 2).top(Ranking::Final, 2);
    let (speculation, params) = (Speculation::default().max_tokens(4).fixed(true), ContextParams::default);
    for (is_stateful, drafts, params) in [
        (false, false, params()),
        (true, false, params().n_sampling_outputs_max(4).form(Form::Device)),
        (false, false, params().n_sampling_outputs_max(8).form(Form::Shortlist)),
        (false, true, speculation.target_params(params(), 1).form(Form::Device)),
    ] {
        let layout = banning(readback, is_stateful).constrained();
        let target = context(0.0, &layout, params);
        let mut generator = match drafts {
            true => {
                let draft = context(0.0, &layout, speculation.draft_params(ContextParams::default(), 1));
                Generator::speculative(target, ModelDrafter::new(draft), speculation).unwrap()
            }
            false => Generator::new(target),
        };
        // It ends at its length within a jump, at a drawn token, and at a stop string within a jump.
        for (max_tokens, stop) in [(25, "x"), (22, "x"), (99, ",,,")] {
            let [plain, asked] = [Readback::default(), readback].map(|readback| {
                let request =
                    Request::new([6], banning(readback, is_stateful)).max_tokens(max_tokens).stop([stop]);
                complete(&mut generator, request.constraint(lark(&vocabulary(), LIST)))
            });
            assert_eq!(
                (&asked.tokens, &asked.text, asked.finish.reason),
                (&plain.tokens, &plain.text, plain.finish.reason)
            );
            assert!(asked.finish.stats.forced == plain.finish.stats.forced && plain.finish.stats.forced > 5);
            for (i, sample) in asked.samples.iter().enumerate() {
                let (sample, history) = (sample.as_ref().unwrap(), [&[6], &asked.tokens[..=i]].concat());
                assert_eq!((sample.token, sample.top(Ranking::Raw).len()), (asked.tokens[i], 2));
                assert!((sample.logprob(Ranking::Raw).unwrap() - exact(&history).0).abs() < 1e-4);
                if plain.samples[i].is_none() {
                    assert_eq!(
                        (sample.logprob(Ranking::Final), sample.top(Ranking::Final).len()),
                        (Some(0.0), 1)
                    );
                }
            }
        }
    }
}
