//! Drafts from a model's own multi-token-prediction layer.

use std::collections::BTreeMap;
use std::path::Path;

use ggml_sampler::generate::{Generator, ModelDrafter, Request, RequestStats, Speculation};
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{
    Chain, Context, ContextParams, Device, Layout, Model, ModelParams, Result, Screen, Token,
};
use testkit::derived;
use testkit::predictor::{Family, Layer, Predictor};
use testkit::{Arch, Tiny};

use crate::scripted::{Transcript, complete, lark, mix};

fn load(path: &Path, with_mtp: bool) -> Model {
    Model::load_with(path, ModelParams::default().devices([Device::cpu()]).load_mtp(with_mtp)).unwrap()
}

fn params() -> ContextParams {
    ContextParams::default().threads(1).n_ctx(512).n_rs_seq(4)
}

fn fixed(branches: usize) -> Speculation {
    Speculation::default().max_tokens(4).branches(branches).fixed(true)
}

fn chain(seed: u64) -> Chain {
    let penalties = Penalties { repetition: 1.2, ..Penalties::default() };
    Chain::new().bitmask().min_tokens(usize::MAX, [2]).penalties(penalties).temperature(0.8).dist(seed)
}

fn prompt(i: u64, len: u64) -> Vec<Token> {
    (0..len).map(|j| 3 + (mix(i, j) % 64) as Token).collect()
}

fn request(i: u64) -> Request {
    Request::new(prompt(i, 20 + 7 * i), chain(i)).max_tokens(61)
}

fn drafting(
    target: &Model,
    layer: &Model,
    speculation: Speculation,
    params: ContextParams,
    n_slots: usize,
) -> Result<Generator> {
    let mut ctx = Context::new(target, &chain(0), speculation.target_params(params.clone(), n_slots))?;
    let drafter = ModelDrafter::mtp(layer, &mut ctx, speculation, params)?;
    Generator::speculative(ctx, drafter, speculation)
}

fn serve(
    generator: &mut Generator,
    requests: impl Iterator<Item = Request>,
) -> (Vec<Vec<Token>>, Vec<RequestStats>) {
    requests.for_each(|request| _ = generator.submit(request).unwrap());
    let samples = Transcript::default().drain(generator).0.into_values();
    samples.map(|event| (event.tokens, event.finish.unwrap().stats)).unzip()
}

fn plain(model: &Model, params: ContextParams, requests: impl Iterator<Item = Request>) -> Vec<Vec<Token>> {
    serve(&mut Generator::new(Context::new(model, &chain(0), params).unwrap()), requests).0
}

#[test]
fn a_right_layer_shares_the_noise_penalties_and_grammar() {
    for family in [Family::Glm, Family::Qwen] {
        let model = load(&Predictor(family, Layer::Right).write(), true);
        let grammar = || lark(model.vocabulary(), "start: /[a-z ]{200}/");
        let requests =
            || (0..5).map(|i| if i == 2 { request(i).constraint(grammar()) } else { request(i).n(2) });
        let (tokens, stats) =
            serve(&mut drafting(&model, &model, fixed(1), params(), 3).unwrap(), requests());
        assert_eq!(tokens, plain(&model, params(), requests()), "{family:?}");
        assert!(
            stats.iter().all(|stats| (stats.drafted, stats.accepted) == (48, 48)),
            "{family:?}: {stats:?}"
        );
    }
}

#[test]
fn the_layer_gets_the_state_before_each_token() {
    for (family, branches) in [(Family::Glm, 1), (Family::Glm, 3), (Family::Qwen, 1)] {
        let model = load(&Predictor(family, Layer::Counting).write(), true);
        let mut generator = drafting(&model, &model, fixed(branches), params().n_ubatch(16), 3).unwrap();
        let greedy = |i| Request::new(prompt(i, 30), Chain::new().temperature(0.0).dist(0)).max_tokens(61);
        let (tokens, stats) = serve(&mut generator, (0..4).map(greedy));
        assert!(tokens.iter().all(|tokens| tokens.windows(2).all(|pair| (pair[0] - 2) % 64 == pair[1] - 3)));
        assert!(stats.iter().all(|stats| stats.accepted == 48), "{family:?}, {branches}: {stats:?}");
    }
}

#[test]
fn a_random_layer_changes_no_token() {
    let cases = [
        (Family::Glm, fixed(2), params().reproducible(true).screen(Screen::On).n_ctx(256)),
        (Family::Glm, Speculation::default(), params().reproducible(true).kv_unified(false)),
        (Family::Qwen, fixed(1), params()),
    ];
    for (family, speculation, params) in cases {
        let model = load(&Predictor(family, Layer::Random).write(), true);
        let mut generator = drafting(&model, &model, speculation, params.clone(), 4).unwrap();
        let (tokens, stats) = serve(&mut generator, (0..6).map(request));
        assert_eq!(tokens, plain(&model, params, (0..6).map(request)), "{family:?}");
        assert!(
            speculation == Speculation::default()
                || stats.iter().any(|stats| stats.drafted > 4 * stats.accepted)
        );
    }
}

/// A draft then shows whether each cell of the layer's cache was made from the target's true state.
#[test]
fn a_draft_is_the_same_however_its_history_was_read() {
    let model = load(&Predictor(Family::Glm, Layer::Blurred).write(), true);
    let chain = Chain::new().min_tokens(usize::MAX, [2]).temperature(0.8).dist(1);
    // For each length of the history, the draft that followed it.
    let drafts = |generator: &mut Generator, mut history: Vec<Token>, n_tokens| {
        let mut drafts = BTreeMap::new();
        for event in
            generator.generate(Request::new(&history[..], chain.clone()).max_tokens(n_tokens)).unwrap()
        {
            let event = event.unwrap();
            drafts.insert(history.len(), event.draft);
            history.extend(event.tokens);
        }
        (history, drafts)
    };
    let generator =
        |params: ContextParams| drafting(&model, &model, fixed(2), params.reproducible(true), 2).unwrap();
    let mut busy = generator(params().n_batch(12));
    busy.submit(request(1)).unwrap();
    let (history, first) = drafts(&mut busy, prompt(0, 30), 120);
    let accepted = || first.values().flatten().filter(|node| node.accepted);
    assert!((30..90).contains(&accepted().count()) && accepted().any(|node| node.parent.is_none()));
    for (&len, draft) in first.range(40..140).rev() {
        // The busy generator has the prompt in a cache, and the other reads it in one batch.
        for generator in [&mut generator(params()), &mut busy] {
            assert_eq!(
                &drafts(generator, history[..len - 1].to_vec(), 7).1[&len],
                draft,
                "after {len} tokens"
            );
        }
    }
}

#[test]
fn a_conversation_keeps_its_drafts_when_an_older_one_is_evicted() {
    let model = load(&Predictor(Family::Glm, Layer::Blurred).write(), true);
    let generator = || drafting(&model, &model, fixed(1), params().n_ctx(256).reproducible(true), 3).unwrap();
    let drafts = |generator: &mut Generator, prompt: Vec<Token>| -> Vec<_> {
        let request = Request::new(prompt, chain(0)).max_tokens(20).n(2);
        let events = generator.generate(request).unwrap().map(Result::unwrap);
        events.filter(|event| event.index == 1).map(|event| event.draft).collect()
    };
    let mut busy = generator();
    // The third has room only without the first.
    for (i, len) in [(0, 130), (1, 40), (2, 110)] {
        complete(&mut busy, Request::new(prompt(i, len), chain(0)).max_tokens(1));
    }
    assert_eq!(drafts(&mut busy, prompt(1, 50)), drafts(&mut generator(), prompt(1, 50)));
}

#[test]
fn the_layer_may_have_a_file_of_its_own() {
    let predictor = Predictor(Family::Qwen, Layer::Right);
    let (model, sidecar) = (load(&predictor.write(), false), load(&predictor.write_sidecar(), true));
    let stats =
        complete(&mut drafting(&model, &sidecar, fixed(1), params(), 1).unwrap(), request(0)).finish.stats;
    assert_eq!(stats.accepted, 48);

    let directory = tempfile::tempdir().unwrap();
    let sharded = |file: &Path, last| load(&derived::shard(file, directory.path(), last), true);
    assert!(
        Context::new(&sharded(&predictor.write(), c"blk.0.attn_norm.weight"), &chain(0), params()).is_ok()
    );
    for model in [sidecar, sharded(&predictor.write_sidecar(), c"output.weight")] {
        let error = Context::new(&model, &chain(0), params()).unwrap_err().to_string();
        assert!(error.contains("holds only the multi-token-prediction layers"), "{error}");
    }
}

#[test]
fn what_has_no_layer_to_run_is_refused() {
    let file = Predictor(Family::Glm, Layer::Right).write();
    let (without, with, dense) =
        (load(&file, false), load(&file, true), load(&Tiny::new(Arch::Dense).path(), true));
    for (target, layer, reason) in [
        (&without, &without, "load_mtp"),
        (&dense, &dense, "has no multi-token"),
        (&dense, &with, "the target is llama"),
    ] {
        let error = drafting(target, layer, fixed(1), params(), 1).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    let context = || Context::new(&with, &chain(0), fixed(1).target_params(params(), 1)).unwrap();
    let drafter = ModelDrafter::mtp(&with, &mut context(), fixed(1), params()).unwrap();
    let error = Generator::speculative(context(), drafter, fixed(1)).unwrap_err().to_string();
    assert!(error.contains("the one that the MTP drafter was made for"), "{error}");
}

#[test]
fn a_layer_drafts_for_healed_prompts_that_have_waited_for_a_common_prefix() {
    for family in [Family::Glm, Family::Qwen] {
        let model = load(&Predictor(family, Layer::Right).write(), true);
        let end = model.vocabulary().tokenize("a").unwrap();
        let request = |i| {
            Request::new([prompt(9, 40), prompt(i, 3), end.clone()].concat(), chain(i))
                .max_tokens(21)
                .heal(true)
        };
        let layout = Layout::from(&chain(0)).healing();
        let mut generator = drafting(&model, &model, fixed(1), params(), 3).unwrap();
        generator.set_layout(&layout).unwrap();
        let (tokens, stats) = serve(&mut generator, (0..3).map(request));
        for (i, (tokens, stats)) in (0..).zip(tokens.iter().zip(&stats)) {
            let alone =
                complete(&mut Generator::new(Context::new(&model, &layout, params()).unwrap()), request(i));
            assert!(alone.healed_prompt.is_some());
            assert_eq!(*tokens, alone.tokens, "{family:?}");
            assert!(stats.accepted >= 12 && (i == 0 || stats.cached_tokens >= 40), "{family:?}: {stats:?}");
        }
    }
}
