//! Images in batches and requests, for each way in which a model reads them.

use std::num::NonZeroUsize;

use ggml_sampler::generate::{Generator, ModelDrafter, NgramDrafter, Request, Scoring, Speculation};
use ggml_sampler::samplers::{Dry, Penalties};
use ggml_sampler::{
    Batch, CacheType, Chain, Context, Device, Error, Layout, Model, ModelParams, Projector, ProjectorParams,
    Prompt, Row, decode_sample,
};
use testkit::companions::{Lora, SIZE, Sight, WIDTH, load_projector, picture, pixels};
use testkit::predictor::{Family, Layer, Predictor};
use testkit::stock::{self, Stock};
use testkit::{Arch, Tiny};

use crate::{
    after, after_prompt, alone, assert_fails, distance, endless, load, params, serve, telling, text,
};

fn setup(sight: Sight) -> (Model, Projector) {
    let model = load(&sight.tiny().path());
    let projector = sight.load(&model);
    (model, projector)
}

/// Text, a picture, and a question.
fn about(projector: &Projector, seed: u64, question: u64) -> Prompt {
    Prompt::from(text(0, 5)).then(projector.prompt(&picture(seed)).unwrap()).then(text(question, 6))
}

fn context(model: &Model) -> Context {
    Context::new(model, &telling(), params().n_seq_max(3)).unwrap()
}

fn first_placeholder(prompt: &Prompt) -> usize {
    prompt.tokens().iter().position(|&token| Prompt::is_placeholder(token)).unwrap()
}

#[test]
fn logits_are_those_of_llama_cpps_own_helper() {
    for sight in Sight::ALL {
        let (model, file) = (load(&sight.tiny().path()), sight.write(0, WIDTH));
        let (projector, mut stock) =
            (load_projector(&model, &file), Stock::new(&model, stock::params(512, 1, 1)));
        let mut prompt = Prompt::default();
        for seed in [1, 2, 2] {
            stock.decode(0, &text(seed, 7), 0);
            stock.decode_image(0, &file, SIZE, &pixels(seed));
            prompt = prompt.then(text(seed, 7)).then(projector.prompt(&picture(seed)).unwrap());
        }
        stock.decode(0, &text(9, 4), 1);
        for params in [params(), params().reproducible(false), params().kv_unified(false).n_seq_max(2)] {
            let row = after_prompt(
                &mut Context::new(&model, &telling(), params).unwrap(),
                prompt.clone().then(text(9, 4)),
            );
            assert!(distance(&row, stock.logits()) < 0.03, "{sight:?}: {}", distance(&row, stock.logits()));
        }
    }
}

#[test]
fn reproducible_logits_do_not_depend_on_the_batch_or_the_threads() {
    for sight in Sight::ALL {
        let (model, projector) = setup(sight);
        let expected = after_prompt(&mut context(&model), about(&projector, 1, 1));
        assert!(distance(&expected, &after_prompt(&mut context(&model), about(&projector, 2, 1))) > 0.1);
        for n_batch in if sight == Sight::Whole { [16, 17, 20] } else { [1, 3, 10] } {
            let projector =
                Projector::load_with(&model, sight.write(0, WIDTH), ProjectorParams::default().threads(2))
                    .unwrap();
            let mut ctx = Context::new(&model, &telling(), params().n_batch(n_batch).threads(2)).unwrap();
            assert!(after_prompt(&mut ctx, about(&projector, 1, 1)) == expected, "{sight:?}, {n_batch}");
        }

        // Two images and a plain text in one batch.
        let (mut ctx, mut batch) = (context(&model), Batch::new());
        let [ours, theirs] = [1, 2].map(|seed| about(&projector, seed, 1));
        batch
            .images(&ours)
            .images(&theirs)
            .prompt(0, &text(5, 9))
            .prompt(2, theirs.tokens())
            .prompt(1, ours.tokens());
        let outputs = decode_sample(&mut ctx, &batch, &telling()).unwrap();
        assert!(
            outputs[2].as_ref().unwrap().distribution().unwrap().iter().map(|p| p.ln()).eq(expected),
            "{sight:?}"
        );
    }
}

#[test]
fn forks_truncations_and_checkpoints_go_on_as_a_fresh_sequence_would() {
    for sight in Sight::ALL {
        let (model, projector) = setup(sight);
        let (prompt, mut ctx) = (about(&projector, 1, 1), context(&model));
        let (expected, start) = (after_prompt(&mut ctx, prompt.clone()), first_placeholder(&prompt));
        let checkpoint = ctx.checkpoint(0).unwrap();
        for len in 1..prompt.tokens().len() {
            if len % 2 == 0 { ctx.fork(0, 1) } else { ctx.restore(1, &checkpoint) }.unwrap();
            let kept = ctx.truncate(1, len).unwrap();
            let is_inside = Prompt::is_placeholder(prompt.tokens()[len]) && len > start;
            match sight {
                Sight::Tiles => assert_eq!(kept, len),
                Sight::Grid => assert_eq!(kept, if is_inside { start } else { len }),
                // What has left a sliding window may be gone.
                Sight::Whole => assert!([0, if is_inside { start } else { len }].contains(&kept)),
            }
            assert_eq!(ctx.prefill(1, &prompt).unwrap(), kept);
            assert!(after(&mut ctx, 1, *prompt.tokens().last().unwrap()) == expected, "{sight:?}, {len}");
        }
    }
}

#[test]
fn a_prefix_is_reused_only_for_the_same_image_and_nothing_is_encoded_twice() {
    for sight in Sight::ALL {
        let model = load(&sight.tiny().path());
        let file = sight.write(0, WIDTH);
        let projector =
            Projector::load_with(&model, &file, ProjectorParams::default().threads(1).remember(0)).unwrap();
        let mut generator = Generator::new(Context::new(&model, &endless(0), params()).unwrap());
        let mut ask = |prompt: Prompt| {
            let (n_image, request) =
                (prompt.tokens().len() - 6, Request::new(prompt, endless(1)).max_tokens(3));
            serve(&mut generator, [request])[0].1.cached_tokens >= n_image
        };
        assert!(!ask(about(&projector, 1, 1)));
        let n_spans = projector.n_encoded();
        assert!(ask(about(&projector, 1, 2)) && projector.n_encoded() == n_spans, "{sight:?}");
        assert!(!ask(about(&projector, 2, 2)) && projector.n_encoded() == 2 * n_spans);
        assert!(!ask(about(&load_projector(&model, &sight.write(1, WIDTH)), 2, 2)));

        // After other text the cache cannot help, but the projector remembers.
        let remembering = load_projector(&model, &file);
        for seed in [1, 2] {
            assert!(!ask(Prompt::from(text(seed, 3)).then(about(&remembering, 3, 1))));
        }
        assert_eq!(remembering.n_encoded(), n_spans);
    }
}

#[test]
fn samplers_and_noise_pass_over_an_image() {
    let (model, projector) = setup(Sight::Grid);
    let penalties = Penalties { presence: 3.0, frequency: 2.0, last_n: 12, ..Penalties::default() };
    let chain = Chain::new()
        .penalties(penalties)
        .dry(Dry { multiplier: 5.0, allowed_length: 1, ..Dry::default() })
        .dist(4);
    let mut prompt = about(&projector, 1, 0);
    let (mut ctx, mut oracle) = (Context::new(&model, &chain, params()).unwrap(), context(&model));
    let completion = Generator::new(Context::new(&model, &chain, params()).unwrap())
        .complete(Request::new(prompt.clone(), chain.clone()).max_tokens(12));
    let mut drawn = Vec::new();
    for _ in 0..12 {
        let text: Vec<_> =
            prompt.tokens().iter().copied().filter(|&token| !Prompt::is_placeholder(token)).collect();
        let expected = chain
            .sample_on_host(Row::new(&text), &after_prompt(&mut oracle, prompt.clone()))
            .unwrap()
            .token
            .unwrap();
        ctx.prefill(0, &prompt).unwrap();
        drawn.push(
            decode_sample(&mut ctx, Batch::new().push(0, text[text.len() - 1]), &chain)
                .unwrap()
                .token(0)
                .unwrap(),
        );
        assert_eq!(drawn.last(), Some(&expected));
        prompt = prompt.then([expected]);
    }
    assert_eq!(completion.unwrap()[0].tokens, drawn);
}

#[test]
fn requests_with_images_get_the_same_tokens_together_as_alone() {
    for sight in Sight::ALL {
        let ((model, projector), chain) = (setup(sight), endless(3));
        let prompts = [
            about(&projector, 1, 1),
            text(4, 9).into(),
            about(&projector, 1, 2),
            about(&projector, 2, 2).then(about(&projector, 1, 3)),
        ];
        let requests = prompts.map(|prompt| Request::new(prompt, chain.clone()).max_tokens(25).n(2));
        let expected: Vec<_> =
            requests.iter().flat_map(|request| alone(&model, &chain, params(), request)).collect();

        let speculation = Speculation::default().max_tokens(3).branches(2).fixed(true);
        let target =
            || Context::new(&model, &chain, speculation.target_params(params().n_batch(32), 3)).unwrap();
        let draft = Context::new(&model, &chain, speculation.draft_params(params(), 3)).unwrap();
        let plain = |params| Generator::new(Context::new(&model, &chain, params).unwrap());
        for generator in [
            plain(params().n_seq_max(3).n_batch(18)),
            plain(params().n_seq_max(8).n_ctx(256)),
            plain(params().n_seq_max(3).kv_unified(false)),
            Generator::speculative(
                target(),
                NgramDrafter::default().min_match(1).share_outputs(500),
                speculation,
            )
            .unwrap(),
            Generator::speculative(target(), ModelDrafter::new(draft), speculation).unwrap(),
        ] {
            let served = serve(&mut generator.prompt_chunk(NonZeroUsize::new(3).unwrap()), requests.clone());
            assert_eq!(Vec::from_iter(served.into_iter().map(|(tokens, _)| tokens)), expected, "{sight:?}");
        }
    }
}

#[test]
fn a_recurrent_model_with_m_rope_drafts_around_requests_with_images() {
    let file = Predictor(Family::Qwen, Layer::Random).write();
    let model =
        Model::load_with(&file, ModelParams::default().devices([Device::cpu()]).load_mtp(true)).unwrap();
    let (projector, chain) = (Sight::Grid.load(&model), endless(2));
    let about =
        |seed| Prompt::from([5, 6]).then(projector.prompt(&picture(seed)).unwrap()).then([7, 8, 9, 7]);
    let requests = [about(1), [5, 6, 7].into(), about(2), about(1).then([8])]
        .map(|prompt| Request::new(prompt, chain.clone()).max_tokens(20));
    let params = params()
        .reproducible(false)
        .n_rs_seq(3)
        .n_batch(12)
        .n_ctx(256)
        .cache_type_k(CacheType::F32)
        .cache_type_v(CacheType::F32);
    let expected: Vec<_> =
        requests.iter().flat_map(|request| alone(&model, &chain, params.clone(), request)).collect();

    let speculation = Speculation::default().max_tokens(3).fixed(true);
    let [mut target, other] =
        [(); 2].map(|()| Context::new(&model, &chain, speculation.target_params(params.clone(), 2)).unwrap());
    let layer = ModelDrafter::mtp(&model, &mut target, speculation, params).unwrap();
    for generator in [
        Generator::speculative(target, layer, speculation),
        Generator::speculative(other, NgramDrafter::default().min_match(1), speculation),
    ] {
        let (tokens, stats): (Vec<_>, Vec<_>) =
            serve(&mut generator.unwrap(), requests.clone()).into_iter().unzip();
        assert!(tokens == expected && stats.iter().any(|stats| stats.drafted > 0));
    }
}

#[test]
fn a_recurrent_model_scores_and_heals_after_an_image() {
    let model = load(&Tiny::new(Arch::Hybrid).controls(Sight::Whole.markers()).path());
    let (projector, params) = (Sight::Whole.load(&model), params().reproducible(false));
    let layout = Layout::from(&endless(0)).scoring(0).healing();
    let mut generator =
        Generator::new(Context::new(&model, layout, params.clone().n_sampling_outputs_max(4)).unwrap());
    let prompt = about(&projector, 1, 1);
    let row = after_prompt(&mut Context::new(&model, &telling(), params).unwrap(), prompt.clone());
    for (token, scores) in
        [400, 500].into_iter().zip(generator.score(Scoring::choices(prompt.clone(), [[400], [500]])).unwrap())
    {
        assert!((scores.logprob() as f32 - row[token]).abs() < 0.02);
    }
    let healed = generator.complete(
        Request::new(prompt.then(model.tokenize(" a").unwrap()), endless(0)).max_tokens(2).heal(true),
    );
    assert!(
        healed.unwrap()[0].healed_prompt.as_ref().unwrap().iter().any(|&token| Prompt::is_placeholder(token))
    );
}

#[test]
fn a_batch_that_breaks_an_images_rules_changes_nothing() {
    let (model, projector) = setup(Sight::Whole);
    let (prompt, mut ctx) = (about(&projector, 1, 1), context(&model));
    let (tokens, start) = (prompt.tokens(), first_placeholder(&prompt));
    let mut refused = |batch: &mut Batch, reason| {
        assert_fails(decode_sample(&mut ctx, batch, &telling()), reason);
        assert!(ctx.history(0).unwrap().is_empty());
    };
    let with = |prompt: &Prompt| Batch::new().images(prompt).clone();
    refused(Batch::new().prompt(0, tokens), "Batch::images");
    refused(with(&prompt).prefill(0, &tokens[..start + 3]), "together in one batch");
    refused(with(&prompt).prompt(0, &tokens[..start + 16]), "a token of text must follow");
    refused(with(&prompt).extend(0, tokens), "part of a prompt");
    let (_twin, foreign) = setup(Sight::Whole);
    refused(with(&about(&foreign, 1, 1)).prompt(0, tokens), "another `Model`");
    assert_eq!(projector.n_encoded(), 0);

    let mut narrow = Context::new(&model, &telling(), params().n_ubatch(8)).unwrap();
    assert_fails(narrow.prefill(0, &prompt), "16 tokens in one pass");
    assert_fails(
        Generator::new(narrow).submit(Request::new(prompt.clone(), telling())),
        "16 tokens in one pass",
    );
    assert_fails(
        Generator::new(context(&model)).submit(Request::new(tokens, telling())),
        "give the `Prompt`",
    );

    let (model, projector) = setup(Sight::Tiles);
    let prompt = about(&projector, 1, 1);
    let half = &prompt.tokens()[..first_placeholder(&prompt) + 1];
    assert_fails(
        decode_sample(&mut context(&model), with(&prompt).prefill(0, half).push(0, 7), &telling()),
        "3 more tokens to come",
    );
}

#[test]
fn a_cache_with_room_for_only_some_of_an_images_passes_stays_as_it_was() {
    for arch in [Arch::Dense, Arch::Hybrid] {
        let model = load(&Tiny::new(arch).controls(Sight::Whole.markers()).path());
        let prompt = about(&Sight::Whole.load(&model), 1, 1);
        let context = || {
            Context::new(&model, &telling(), params().reproducible(false).n_ctx(256).n_seq_max(2)).unwrap()
        };
        let mut ctx = context();
        ctx.prefill(1, &text(1, 240).into()).unwrap();
        assert!(matches!(ctx.prefill(0, &prompt), Err(Error::CacheFull)));
        ctx.clear(1).unwrap();
        assert!(after_prompt(&mut ctx, prompt.clone()) == after_prompt(&mut context(), prompt));
    }
}

#[test]
fn a_projector_for_another_model_is_refused() {
    let (model, plain) = (load(&Sight::Tiles.tiny().path()), load(&Tiny::new(Arch::Dense).path()));
    let cut = Sight::Tiles.write(0, WIDTH);
    std::fs::write(&cut, &std::fs::read(&cut).unwrap()[..20_000]).unwrap();
    for (model, path, reason) in [
        (&model, &*Sight::Tiles.write(0, 2 * WIDTH), "mismatch between text model"),
        (&plain, &Sight::Tiles.write(0, WIDTH), "lacks the tokens that mark an image"),
        (&plain, &Sight::Whole.write(0, WIDTH), "lacks the tokens that mark an image"),
        (
            &load(&Tiny::new(Arch::Dense).controls(Sight::Grid.markers()).path()),
            &Sight::Grid.write(0, WIDTH),
            "no M-RoPE",
        ),
        (&model, &Lora::new(1, 4).write(), "no encoder for images"),
        (&model, model.path(), "no encoder for images"),
        (&model, &cut, "cut short"),
    ] {
        let result = Projector::load(model, path);
        assert!(matches!(result, Err(Error::Projector { .. })), "{reason}: {result:?}");
        assert_fails(result, reason);
    }
}

#[test]
fn a_limit_on_an_images_tokens_holds_or_is_refused() {
    let limited = |sight: Sight, n| {
        let model = load(&sight.tiny().path());
        Projector::load_with(&model, sight.write(0, WIDTH), ProjectorParams::default().image_max_tokens(n))
    };
    let n_tokens = |n| limited(Sight::Grid, n).unwrap().prompt(&picture(1)).unwrap().tokens().len() - 2;
    assert!(n_tokens(9) <= 9 && n_tokens(100) == 15);
    assert_fails(limited(Sight::Whole, 5), "image_max_tokens");
}
