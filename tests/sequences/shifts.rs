//! Running past the end of the context: discarding tokens, and stretching positions.

use std::collections::HashSet;

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, NgramDrafter, Request, Speculation};
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{
    Batch, CacheType, Chain, Context, ContextParams, Error, Model, Prompt, RopeParams, RopeScaling, Token,
    decode_sample,
};
use tempfile::NamedTempFile;
use testkit::companions::{Sight, picture};
use testkit::{Arch, Tiny};

use crate::{
    after, after_prompt, alone, assert_fails, distance, endless, load, params, serve, telling, text,
};

/// In a model of one layer, a token's key and value depend on that token and its position alone. So a sequence that has
/// had tokens discarded is like one that never had them.
fn shallow(tiny: Tiny) -> Model {
    load(&tiny.size(64, 1).path())
}

fn context(model: &Model, params: ContextParams) -> Context {
    Context::new(model, &telling(), params).unwrap()
}

#[test]
fn later_tokens_move_up_and_other_sequences_stay() {
    let stretched = RopeParams::default().freq_scale(0.5).freq_base(500.0);
    // A sliding window needs a layer of each kind, so each is silenced in turn.
    let windowed = |silent| {
        let file = NamedTempFile::new().unwrap();
        testkit::derived::edit(&Tiny::new(Arch::SlidingWindow).path(), file.path(), silent, |weights| {
            weights.fill(0.0)
        });
        load(file.path())
    };
    let models = [Arch::Dense, Arch::MixtureOfExperts].map(|arch| shallow(Tiny::new(arch))).into_iter();
    for model in models.chain([c"blk.0.attn_v.weight", c"blk.1.attn_v.weight"].map(windowed)) {
        let tokens = text(1, 60);
        for params in [
            params(),
            params().reproducible(false).flash_attention(false),
            params().kv_unified(false),
            params().rope(stretched),
        ] {
            let mut ctx = context(&model, params.clone().n_seq_max(3));
            let fresh = |tokens: &[Token]| {
                after_prompt(&mut context(&model, params.clone()), [tokens, &[7]].concat())
            };
            decode_sample(&mut ctx, Batch::new().prefill(0, &tokens), &telling()).unwrap();
            ctx.fork(0, 1).unwrap();
            ctx.discard(0, 5..25).unwrap();
            ctx.discard(0, 2..10).unwrap();
            let kept = [&tokens[..2], &tokens[30..]].concat();
            assert_eq!(ctx.history(0).unwrap(), kept);
            // A copy that is made at once has the moved keys too.
            let checkpoint = ctx.checkpoint(0).unwrap();
            ctx.restore(2, &checkpoint).unwrap();
            for (seq, tokens) in [(0, &kept), (1, &tokens), (2, &kept)] {
                assert!(
                    distance(&after(&mut ctx, seq, 7), &fresh(tokens)) < 0.03,
                    "{model:?}, {params:?}, {seq}"
                );
            }
        }
    }
}

#[test]
fn an_image_is_discarded_whole_or_moves_whole() {
    let model = shallow(Sight::Tiles.tiny());
    let image = Sight::Tiles.load(&model).prompt(&picture(1)).unwrap();
    let (n_image, inside) = (image.tokens().len(), 5 + 3);
    let prompt = Prompt::from(text(1, 5)).then(image.clone()).then(text(2, 5)).then(image.clone()).then([7]);
    let mut ctx = context(&model, params());
    ctx.prefill(0, &prompt).unwrap();
    assert_fails(ctx.discard(0, 2..inside), "all of an image's span");
    ctx.discard(0, 2..5 + n_image).unwrap();
    let shorter = Prompt::from(text(1, 2)).then(text(2, 5)).then(image).then([7]);
    assert!(
        distance(&after(&mut ctx, 0, 7), &after_prompt(&mut context(&model, params()), shorter.clone()))
            < 0.03
    );
    // The later tokens have seen what is gone, so they are no cache for the shorter prompt.
    assert_eq!(ctx.begin(0, shorter.tokens()).unwrap(), 2);
}

#[test]
fn noise_does_not_repeat_and_samplers_keep_the_whole_text() {
    // All tokens are about as likely here, so a token is its noise.
    let (model, chain) = (shallow(Tiny::new(Arch::Dense)), Chain::new().temperature(1e6).dist(1));
    let run = |n_ctx| {
        alone(
            &model,
            &chain,
            params().n_ctx(n_ctx),
            &Request::new(text(1, 4), chain.clone()).context_shift(2).max_tokens(100),
        )
    };
    assert_eq!(run(16), run(512));

    // Its window is as long as the context, which is no longer all of the text.
    let penalties = Penalties { presence: 100.0, last_n: usize::MAX, ..Penalties::default() };
    let chain = Chain::new().min_tokens(90, [0, 2]).logit_bias([(2, 500.0)]).penalties(penalties).greedy();
    let tokens =
        alone(&model, &chain, params().n_ctx(16), &Request::new(text(1, 4), chain.clone()).context_shift(2))
            .remove(0);
    assert_eq!(tokens.len(), 91);
    assert!(tokens.windows(17).all(|window| window.iter().collect::<HashSet<_>>().len() == 17));
}

#[test]
fn a_request_runs_on_under_its_grammar_whatever_else_runs() {
    for arch in [Arch::Dense, Arch::SlidingWindow] {
        let (model, chain) = (load(&Tiny::new(arch).path()), Chain::new().constrained().top_k(3).dist(5));
        let grammar = Grammar::regex(r"\[([0-9]{3} forced text, ){30}\]").unwrap();
        let matcher = GrammarCache::new(model.vocabulary(), 1).unwrap().checkout(&grammar).unwrap();
        let request = Request::new(text(1, 10), chain.clone()).constraint(matcher).context_shift(4).n(3);
        let params = params().n_ctx(48);
        let expected = alone(&model, &chain, params.clone(), &request);
        let bytes: Vec<_> =
            expected[0].iter().flat_map(|&token| model.vocabulary().bytes(token).unwrap()).copied().collect();
        assert!(
            bytes.ends_with(b"]<|im_end|>") || bytes.ends_with(b"]<|endoftext|>"),
            "{}",
            bytes.escape_ascii()
        );

        let speculation = Speculation::default().max_tokens(5).branches(2).fixed(true);
        let target = Context::new(&model, &chain, speculation.target_params(params.clone(), 3)).unwrap();
        let plain = |n_batch| {
            Generator::new(
                Context::new(&model, &chain, params.clone().n_seq_max(3).n_batch(n_batch)).unwrap(),
            )
        };
        for mut generator in [
            plain(48),
            plain(7),
            Generator::speculative(target, NgramDrafter::default().min_match(1), speculation).unwrap(),
        ] {
            let (tokens, stats): (Vec<_>, Vec<_>) =
                serve(&mut generator, [request.clone()]).into_iter().unzip();
            assert_eq!(tokens, expected, "{arch:?}");
            assert!(stats.iter().all(|stats| stats.discarded > 200));
        }
    }
}

#[test]
fn a_sample_that_was_preempted_at_the_end_of_the_context_resumes() {
    let (model, chain) = (load(&Tiny::new(Arch::Dense).path()), endless(1));
    let request = Request::new(text(1, 70), chain.clone()).context_shift(10).max_tokens(60).n(2);
    let mut generator =
        Generator::new(Context::new(&model, &chain, params().n_ctx(100).n_seq_max(2)).unwrap());
    let (tokens, stats): (Vec<_>, Vec<_>) = serve(&mut generator, [request.clone()]).into_iter().unzip();
    assert_eq!((tokens, stats[1].preemptions), (alone(&model, &chain, params().n_ctx(100), &request), 1));
}

#[test]
fn truncating_to_a_gap_takes_back_what_was_discarded_there() {
    let (model, chain) = (load(&Tiny::new(Arch::Dense).path()), endless(1));
    let mut ctx = Context::new(&model, &chain, params()).unwrap();
    let run = |ctx: &mut Context| {
        ggml_sampler::decode_sample_n(ctx, Batch::new().push(0, 7), &chain, 20, &[]).unwrap()
    };
    ctx.prefill(0, &text(1, 6).into()).unwrap();
    let first = run(&mut ctx);
    ctx.discard(0, 5..15).unwrap();
    ctx.truncate(0, 5).unwrap();
    assert_eq!(run(&mut ctx), first);
}

#[test]
fn a_memory_that_cannot_move_its_keys_says_why_and_keeps_them() {
    let (dense, plain) = (Tiny::new(Arch::Dense), params().reproducible(false));
    let yarn = RopeParams::default().scaling(RopeScaling::Yarn).freq_scale(0.25);
    for (tiny, params, reason) in [
        (Tiny::new(Arch::Mamba), plain.clone(), "recurrent"),
        (Tiny::new(Arch::Hybrid), plain.clone(), "recurrent"),
        (dense.clone().m_rope(), params(), "M-RoPE"),
        (Tiny::new(Arch::SlidingWindow), params().swa_full(false), "swa_full"),
        (Tiny::new(Arch::SlidingWindow), params(), "a whole sliding window"),
        (Tiny::new(Arch::SlidingWindow).size(64, 1), params(), "both with and without"),
        (dense.clone(), params().cache_type_k(CacheType::Q8_0), "F16 or F32"),
        (dense.clone(), params().cache_type_k(CacheType::BF16), "F16 or F32"),
        (dense.clone(), params().rope(yarn), "YaRN"),
    ] {
        let mut ctx = context(&load(&tiny.path()), params.n_ctx(30));
        ctx.prefill(0, &text(1, 21).into()).unwrap();
        assert!(
            matches!(ctx.discard(0, 2..10), Err(Error::Unmovable(text)) if text.contains(reason)),
            "{reason}"
        );
        assert_eq!(ctx.history(0).unwrap().len(), 20);
        assert_fails(Generator::new(ctx).submit(Request::new([5], telling()).context_shift(0)), reason);
    }

    let mut ctx = context(&load(&dense.path()), params().n_ctx(256).n_seq_max(2));
    ctx.prefill(0, &text(1, 201).into()).unwrap();
    ctx.fork(0, 1).unwrap();
    assert_fails(ctx.discard(0, 190..201), "within the sequence's 200 tokens");
    assert!(matches!(ctx.discard(0, 2..10), Err(Error::CacheFull)) && ctx.history(0).unwrap().len() == 200);
    assert_fails(
        Generator::new(ctx).submit(Request::new([5], telling()).context_shift(255)),
        "must leave two tokens",
    );
}

#[test]
fn rope_settings_act_as_they_do_in_a_models_file() {
    let row = |model: &Model, rope| after_prompt(&mut context(model, params().rope(rope)), text(1, 200));
    let (model, unset, file) =
        (load(&Tiny::new(Arch::Dense).path()), RopeParams::default(), NamedTempFile::new().unwrap());
    Tiny::new(Arch::Dense).write_edited(file.path(), |header| {
        header.set("llama.rope.freq_base", 300f32);
        header.set("llama.rope.scaling.type", "yarn");
        header.set("llama.rope.scaling.factor", 4f32);
        header.set("llama.rope.scaling.original_context_length", 256u32);
    });
    let (stretched, linear) = (load(file.path()), unset.freq_base(300.0).freq_scale(0.25));
    let yarn = linear.scaling(RopeScaling::Yarn).yarn_orig_ctx(256);
    assert!(row(&model, yarn) == row(&stretched, unset));
    assert!(row(&model, linear) == row(&stretched, unset.scaling(RopeScaling::Linear)));
    assert!(row(&model, unset) == row(&stretched, unset.scaling(RopeScaling::None).freq_base(10_000.0)));
    let each = [
        unset,
        linear,
        linear.yarn_attn_factor(1.2),
        yarn,
        yarn.yarn_ext_factor(0.5),
        yarn.yarn_beta_fast(4.0),
        yarn.yarn_beta_slow(8.0),
    ];
    let rows: HashSet<_> = each.iter().map(|&rope| row(&model, rope)[5].to_bits()).collect();
    assert_eq!(rows.len(), each.len());

    for (rope, reason) in [
        (unset.scaling(RopeScaling::Yarn), "without a scale"),
        (linear.scaling(RopeScaling::None), "where the scaling is none"),
        (linear.yarn_beta_fast(4.0), "unless the scaling is yarn"),
        (linear.yarn_orig_ctx(256), "unless the scaling is yarn"),
        (yarn.yarn_attn_factor(1.2), "derives it"),
        (unset.freq_scale(0.0), "must be from 0.0001"),
        (unset.freq_base(f32::NAN), "finite and above 1"),
    ] {
        assert_fails(Context::new(&model, &telling(), params().rope(rope)), reason);
    }
    let recurrent = load(&Tiny::new(Arch::Mamba).path());
    assert_fails(
        Context::new(&recurrent, &endless(0), ContextParams::default().rope(linear)),
        "no rotary positions",
    );
}
