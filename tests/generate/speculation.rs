//! Speculation changes the number of passes, and nothing else.

use ggml_sampler::TokenKind::{End, Text};
use ggml_sampler::generate::{
    Completion, Draft, Drafter, FinishReason, Generator, ModelDrafter, NgramDrafter, Request, Speculation,
};
use ggml_sampler::samplers::{Dry, Penalties};
use ggml_sampler::{
    Chain, Context, ContextParams, Error, Layout, Ranking, Readback, Result, Token, Vocabulary,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::scripted::*;

fn fixed(n_tokens: usize, branches: usize) -> Speculation {
    Speculation::default().max_tokens(n_tokens).branches(branches).fixed(true)
}

fn target_params(speculation: Speculation) -> ContextParams {
    speculation.target_params(ContextParams::default(), 1)
}

fn draft_model(error: f32, chain: &Chain, speculation: Speculation, params: ContextParams) -> ModelDrafter {
    ModelDrafter::new(context(error, speculation.draft_layout(chain), speculation.draft_params(params, 1)))
}

fn speculate(chain: &Chain, drafter: impl Drafter + 'static, speculation: Speculation) -> Generator {
    Generator::speculative(context(0.0, chain, target_params(speculation)), drafter, speculation).unwrap()
}

fn endless(seed: u64) -> Chain {
    Chain::new().min_tokens(usize::MAX, [END, END + 1]).temperature(0.9).dist(seed)
}

const GRAMMARS: [&str; 3] = [
    r#"start: ("{" W ",dd,é" W "}")+
       W: /[abc]{1,3}/"#,
    r#"start: item+
       item: "{" item* "}" | "abc" | "abd  ""#,
    "start: /[ab ]{30}/",
];

fn any_chain(kind: usize, seed: u64) -> Chain {
    let penalties =
        Penalties { repetition: 1.2, frequency: 0.2, presence: 0.3, count_prompt: false, last_n: 64 };
    let chain = Chain::new().bitmask().min_tokens(12, [END, END + 1]);
    let chain = match kind {
        0 => chain.greedy(),
        1 => chain.penalties(penalties).top_k(6).top_p(0.9).min_p(0.02).temperature(0.8).dist(seed),
        2 => chain.dry(Dry { multiplier: 0.8, ..Dry::default() }).typical(0.9).xtc(0.5, 0.1).dist(seed),
        _ => chain
            .banned_sequences(vec![vec![3, 2]])
            .top_n_sigma(1.5)
            .dynamic_temperature(1.0, 0.5, 1.0)
            .dist(seed),
    };
    chain.readback(Readback::default().top(Ranking::Final, 2))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_draft_gives_the_plain_output(
        (kind, seed) in (0..4usize, any::<u64>()),
        (drafter, n_tokens, branches, is_fixed) in (0..4usize, 0..10usize, 1..5usize, prop::bool::weighted(0.8)),
        (n_slots, n_batch, spare_rows) in (1..4usize, 10..40usize, 0..20usize),
        requests in vec((vec(0..13 as Token, 1..20), 0..5usize, any::<bool>(), 1..40usize, 1..3usize), 1..5),
    ) {
        let chain = any_chain(kind, seed);
        let speculation = fixed(n_tokens, branches).fixed(is_fixed);
        let params = ContextParams::default().n_ctx(48).n_batch(n_batch);
        let drafter: Box<dyn Drafter> = match drafter {
            0 => Box::new(adversary(seed)),
            1 => Box::new(NgramDrafter::default().min_match(1).share_outputs(seed as usize % 2 * 128)),
            blur => {
                let params = speculation.draft_params(params.clone().n_ctx(if blur == 2 { 48 } else { 24 }), n_slots);
                Box::new(ModelDrafter::new(context(blur as f32, speculation.draft_layout(&chain), params)))
            }
        };
        let wide = speculation.target_params(params.clone(), n_slots).n_sampling_outputs_max(n_tokens + 1 + spare_rows);
        let speculative = Generator::speculative(context(0.0, &chain, wide), drafter, speculation).unwrap();

        let [plain, drafted] = [Generator::new(context(0.0, &chain, params)), speculative].map(|mut generator| {
            for (prompt, grammar, jump, max_tokens, n) in requests.clone() {
                let request = Request::new(prompt, chain.clone()).max_tokens(max_tokens).n(n).stop(["cab", "}}"]);
                generator.submit(match GRAMMARS.get(grammar) {
                    Some(grammar) => request.constraint(lark(&vocabulary(), grammar)).jump_forward(jump),
                    None => request,
                }).unwrap();
            }
            let samples = Transcript::default().drain(&mut generator).0.into_values();
            samples.map(|event| {
                let logprobs: Vec<_> = event.samples.iter().map(|s| s.as_ref().map(|s| s.logprob(Ranking::Final))).collect();
                (event.tokens, event.text, logprobs, event.finish.unwrap().reason)
            }).collect::<Vec<_>>()
        });
        prop_assert_eq!(plain, drafted);
    }
}

#[test]
fn a_perfect_drafter_shares_the_noise_penalties_and_grammar() {
    let chain = any_chain(1, 5).stream(3);
    let mut generator =
        speculate(&chain, draft_model(0.0, &chain, fixed(4, 1), ContextParams::default()), fixed(4, 1));
    let request = Request::new([0, 1, 0], chain).constraint(lark(&vocabulary(), "start: /[abcd ]{200}/"));
    for sample in generator.complete(request.max_tokens(40).n(2)).unwrap() {
        let stats = sample.finish.stats;
        assert_eq!((stats.drafted, stats.accepted), (32, 32));
        assert!(
            stats.depths.len() == 4
                && stats.depths.iter().all(|depth| (depth.drafts, depth.accepted) == (8, 8))
        );
    }
}

/// Tokens per pass of a blurred draft model.
fn tokens_per_pass(speculation: Speculation, adjust: impl Fn(ModelDrafter) -> ModelDrafter) -> f64 {
    let drafter = adjust(draft_model(6.0, &endless(1), speculation, ContextParams::default()));
    let mut generator = speculate(&endless(1), drafter, speculation);
    complete(&mut generator, Request::new([0], endless(1)).max_tokens(600)).finish.stats.tokens_per_pass()
}

#[test]
fn a_tree_beats_a_chain_of_as_many_nodes_and_thresholds_prune_it() {
    let chain = tokens_per_pass(fixed(8, 1), |drafter| drafter);
    assert!(tokens_per_pass(fixed(8, 4), |drafter| drafter) > 1.1 * chain);
    assert_eq!(tokens_per_pass(fixed(8, 4), |drafter| drafter.p_split(1.0)), chain);
    assert_eq!(tokens_per_pass(fixed(8, 4), |drafter| drafter.p_min(1.0)), 1.0);
}

#[test]
fn ngrams_copy_from_the_prompt() {
    // The model repeats its prompt. After "0 1" the prompt has both 2 and 7; the longer match wins.
    let prompt = [5, 0, 1, 2, 3, 4, 6, 0, 1, 7, 8, 9];
    let script = |history: &[Token], logits: &mut [f32]| {
        logits.fill(0.0);
        logits[history[history.len() - 12] as usize] = 1.0;
    };
    let chain = Chain::new().greedy();
    let ctx = context_with(vocabulary(), script, &chain, target_params(fixed(4, 1)));
    let mut generator = Generator::speculative(ctx, NgramDrafter::default(), fixed(4, 1)).unwrap();
    let done = complete(&mut generator, Request::new(prompt, chain).max_tokens(12));
    assert_eq!(
        (done.tokens, done.finish.stats.forward_passes, done.finish.stats.accepted),
        (prompt.to_vec(), 4, 8)
    );
}

#[test]
fn ngrams_copy_from_finished_outputs_if_asked() {
    const ANSWER: [Token; 12] = [3, 4, 5, 6, 7, 8, 9, 0, 1, 2, 12, END];
    let chain = Chain::new().greedy();
    let request = || Request::new([13], chain.clone());
    let generator = |n_shared| {
        let ctx = context_with(vocabulary(), recite(&ANSWER), &chain, target_params(fixed(4, 1)));
        let drafter: Box<dyn Drafter> = Box::new(NgramDrafter::default().share_outputs(n_shared));
        Generator::speculative(ctx, drafter, fixed(4, 1))
    };
    let passes = |n_shared| {
        let mut generator = generator(n_shared).unwrap();
        // A cancelled sample leaves nothing behind.
        let id = generator.submit(request()).unwrap();
        (0..8).for_each(|_| drop(generator.step()));
        assert!(generator.cancel(id));
        [(); 2].map(|()| {
            let done = complete(&mut generator, request());
            assert_eq!(done.tokens, ANSWER);
            done.finish.stats.forward_passes
        })
    };
    assert_eq!(passes(0), [12, 12]);
    // After one token, two match. Passes of 5, 5 and 1 follow.
    assert_eq!(passes(128), [12, 4]);
    assert!(matches!(generator(127), Err(Error::Invalid { name, .. }) if name == "share_outputs"));
}

fn on_constant_rows(row: &[f32], chain: &Chain, draft: &[&[Token]], n_tokens: usize) -> Completion {
    let speculation = fixed(6, 3);
    let ctx = constant(row, chain, target_params(speculation));
    let mut generator = Generator::speculative(ctx, paths(draft), speculation).unwrap();
    complete(&mut generator, Request::new([2], chain.clone()).max_tokens(n_tokens))
}

#[test]
fn each_draft_row_has_its_own_history() {
    let chain = Chain::new().penalties(Penalties { frequency: 0.4, ..Penalties::default() }).greedy();
    for draft in [&[&[0, 0, 0][..]][..], &[&[1, 0], &[0, 1], &[0, 0]]] {
        let done = on_constant_rows(&[3.0, 2.5, 0.0], &chain, draft, 3);
        assert_eq!((done.tokens, done.finish.stats.forward_passes), (vec![0, 0, 1], 1));
    }
}

#[test]
fn accepted_tokens_have_real_log_probabilities() {
    let chain = Chain::new().greedy().readback(Readback::default().top(Ranking::Raw, 0));
    let done = on_constant_rows(&[0.5f32, 0.3, 0.2].map(f32::ln), &chain, &[&[0, 0]], 3);
    assert_eq!((done.samples.len(), done.finish.stats.forward_passes), (3, 1));
    for sample in done.samples {
        assert!((sample.unwrap().logprob(Ranking::Raw).unwrap() + 0.693).abs() < 1e-3);
    }
}

#[test]
fn each_seed_gives_the_same_tokens_on_every_path() {
    let probs = [0.5f32, 0.3, 0.2];
    let chain = |seed| Chain::new().temperature(1.0).dist(seed);
    let [plain, linear, tree] = [&[][..], &[&[0][..]], &[&[0], &[1], &[2]]].map(|draft| {
        let speculation = fixed(3, 3);
        let ctx = constant(&probs.map(f32::ln), &chain(0), target_params(speculation));
        let mut generator = match draft {
            [] => Generator::new(ctx),
            _ => Generator::speculative(ctx, paths(draft), speculation).unwrap(),
        };
        let run = |seed| complete(&mut generator, Request::new([0], chain(seed)).max_tokens(2)).tokens;
        (0..10_000).map(run).collect::<Vec<_>>()
    });
    assert!(plain == linear && plain == tree);
    for (token, p) in (0..).zip(probs) {
        let share = tree.iter().filter(|tokens| tokens[1] == token).count() as f32 / 1e4;
        assert!((share - p).abs() < 4.0 * (p * (1.0 - p) / 1e4).sqrt(), "{share} for {p}");
    }
}

#[test]
fn a_stop_inside_an_accepted_run_ends_the_cache_there() {
    let chain = Chain::new().greedy();
    for (cap, tokens, reason) in [
        (9, &[4, END][..], FinishReason::Stop),
        (3, &[4, END], FinishReason::Stop),
        (1, &[4], FinishReason::Length),
    ] {
        let ctx = context_with(vocabulary(), recite(&[4, END, 5]), &chain, target_params(fixed(3, 1)));
        let mut generator = Generator::speculative(ctx, paths(&[&[4, END, 5]]), fixed(3, 1)).unwrap();
        let done = complete(&mut generator, Request::new([0], chain.clone()).max_tokens(cap));
        assert_eq!(
            (&*done.tokens, done.finish.reason, done.finish.stats.forward_passes),
            (tokens, reason, 1)
        );
        assert_eq!(generator.context().history(0).unwrap(), &[0, 4][..tokens.len()]);
    }
}

#[test]
fn vocabularies_are_compared_by_their_bytes() {
    let chain = Chain::new().greedy();
    let model = |pieces: &[&str], chain: &Chain, params| -> Context {
        let kinds = pieces.iter().map(|&piece| (piece, if piece == "$" { End } else { Text }));
        context_with(Vocabulary::from_pieces(kinds), recite(&[1, 2, 3, 4]), chain, params)
    };
    let attach = |pieces: &[&str]| {
        let target = model(&["a", "b", "c", "d", "$", "", "", ""], &chain, target_params(fixed(3, 1)));
        let drafter = ModelDrafter::new(model(pieces, &chain, ContextParams::default()));
        Generator::speculative(target, drafter, fixed(3, 1))
    };
    let mut generator = attach(&["a", "b", "c", "d", "$", ""]).unwrap();
    let done = complete(&mut generator, Request::new([0], chain.clone()));
    assert_eq!((&*done.text, done.finish.stats.accepted), ("bcd", 3));
    // A token that only the target has leaves the drafter silent.
    let done = complete(&mut generator, Request::new([7], chain.clone()));
    assert_eq!((&*done.text, done.finish.stats.drafted), ("bcd", 0));

    let error = attach(&["a", "b", "x", "d", "$", ""]).unwrap_err().to_string();
    assert!(error.contains(r#"token 2 is "x""#) && error.contains(r#""c""#), "{error}");
}

#[test]
fn a_narrower_draft_model_takes_grammars_and_sits_out_what_it_cannot_name() {
    let vocabulary = |n| {
        let pieces = [("a", Text), ("b", Text), ("c", Text), ("d", Text), ("$", End)];
        Vocabulary::from_pieces(pieces.into_iter().chain([("z", Text); 95]).take(n))
    };
    let (speculation, script) = (fixed(3, 1), || recite(&[1, 2, 3, 4]));
    let chain = |token| Chain::new().bitmask().logit_bias([(token, -1.0)]).greedy();
    let target = context_with(vocabulary(100), script(), &chain(0), target_params(speculation));
    let draft =
        context_with(vocabulary(6), script(), speculation.draft_layout(&chain(0)), Default::default());
    let mut generator = Generator::speculative(target, ModelDrafter::new(draft), speculation).unwrap();
    for (token, accepted) in [(0, 3), (99, 0), (5, 3)] {
        let request = Request::new([0], chain(token)).constraint(lark(&vocabulary(100), "start: /[a-z]+/"));
        let done = complete(&mut generator, request);
        assert_eq!((&*done.text, done.finish.stats.accepted), ("bcd", accepted));
    }
}

#[test]
fn a_draft_model_follows_the_targets_layout() {
    let (speculation, greedy) = (fixed(3, 1), Chain::new().greedy());
    let drafter = ModelDrafter::new(context(0.0, &greedy, speculation.draft_params(Default::default(), 1)));
    let mut generator = speculate(&endless(0), drafter, speculation);
    for chain in [endless(0), any_chain(1, 0)] {
        let stats = complete(&mut generator, Request::new([0], chain).max_tokens(9)).finish.stats;
        assert!(stats.accepted > 0 && stats.accepted == stats.drafted, "{stats:?}");
        generator.set_layout(&any_chain(1, 0)).unwrap();
    }
}

#[test]
fn drafts_shrink_to_nothing_where_the_draft_context_ends() {
    let (chain, speculation) = (endless(3), fixed(4, 1));
    let params = ContextParams::default().n_ctx(16);
    let drafter = draft_model(0.0, &chain, speculation, ContextParams::default().n_ctx(8));
    let ctx = context(0.0, &chain, speculation.target_params(params.clone(), 1));
    let mut generator = Generator::speculative(ctx, drafter, speculation).unwrap();
    let events: Vec<_> =
        generator.generate(Request::new([0], chain.clone())).unwrap().map(Result::unwrap).collect();

    let plain = complete(&mut Generator::new(context(0.0, &chain, params)), Request::new([0], chain));
    assert_eq!(events.iter().flat_map(|event| event.tokens.clone()).collect::<Vec<_>>(), plain.tokens);
    assert_eq!(events.iter().map(|event| event.draft.len()).collect::<Vec<_>>(), [4, 3, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn a_drafter_error_ends_only_the_request_that_causes_it() {
    struct Picky;
    impl Drafter for Picky {
        fn draft(&mut self, drafts: &mut [Draft<'_>]) -> Result<()> {
            let refused = drafts.iter().any(|draft| draft.history()[0] == 13);
            if refused { Err(Error::invalid("history", 13, "unlucky")) } else { Ok(()) }
        }
    }
    let ctx = context(0.0, &endless(0), fixed(2, 1).target_params(ContextParams::default(), 2));
    let mut generator = Generator::speculative(ctx, Picky, fixed(2, 1)).unwrap();
    let ids = [13, 0].map(|token| generator.submit(Request::new([token], endless(0))).unwrap());
    let reports = generator.step();
    assert!(matches!(&reports[..], [Err(failure), Ok(event)] if [failure.request, event.request] == ids));
}

#[test]
fn what_cannot_speculate_is_refused() {
    let refusal = |speculation: Speculation, params| match Generator::speculative(
        context(0.0, &sampled(0), params),
        NgramDrafter::default(),
        speculation,
    ) {
        Err(Error::Invalid { name, .. }) => name,
        other => panic!("{other:?}"),
    };
    assert_eq!(refusal(fixed(4, 1), ContextParams::default()), "n_sampling_outputs_max");
    assert_eq!(refusal(fixed(4, 1), target_params(fixed(4, 1)).n_batch(4)), "n_batch");
    assert_eq!(refusal(fixed(4, 2), target_params(fixed(4, 1))), "n_seq_max");
    assert_eq!(refusal(fixed(4, 0), target_params(fixed(4, 1))), "draft branches");

    let mirostat = Chain::new().mirostat_v2(5.0, 0.1, 0);
    let ctx = context(0.0, Layout::from(&mirostat), target_params(fixed(4, 1)));
    let mut generator = Generator::speculative(ctx, NgramDrafter::default(), fixed(4, 1)).unwrap();
    assert!(generator.submit(Request::new([0], mirostat)).unwrap_err().to_string().contains("mirostat"));
}
