//! The reproducible mode: a token's logits depend on its own sequence alone.

use ggml_sampler::generate::{Generator, ModelDrafter, NgramDrafter, Request, Speculation};
use ggml_sampler::{
    Batch, CacheType, Chain, Context, ContextParams, Device, Error, Form, Irreproducible, Logits, Model,
    Ranking, Readback, Screen, Token, decode_sample, sys,
};
use tempfile::NamedTempFile;
use testkit::derived;
use testkit::{Arch, Output, Tiny, uniform};

use crate::{assert_invalid, load, on_cpu};

fn params() -> ContextParams {
    ContextParams::default().n_ctx(1024).threads(1).reproducible(true)
}

fn text(seed: u64, len: usize) -> Vec<Token> {
    let mut state = seed;
    (0..len).map(|_| 3 + (uniform(&mut state) * 1000.0) as Token).collect()
}

/// Every token's probability, which shows every logit.
fn telling() -> Chain {
    Chain::new().dist(0).readback(Readback::default().distribution())
}

fn distributions(ctx: &mut Context, batch: &Batch) -> Vec<Vec<f32>> {
    let outputs = decode_sample(ctx, batch, &telling()).unwrap();
    outputs.iter().map(|row| row.as_ref().unwrap().distribution().unwrap().to_vec()).collect()
}

/// The distribution after each token, decoded one by one in a context of their own.
fn alone(model: &Model, params: ContextParams, tokens: &[Token]) -> Vec<Vec<f32>> {
    let mut ctx = Context::new(model, &telling(), params).unwrap();
    tokens.iter().flat_map(|&token| distributions(&mut ctx, Batch::new().push(0, token))).collect()
}

/// The same in batches of many widths, between two sequences that keep leaving holes in the cache.
fn crowded(model: &Model, params: ContextParams, mut tokens: &[Token]) -> Vec<Vec<f32>> {
    let mut ctx = Context::new(model, &telling(), params.n_seq_max(3).n_sampling_outputs_max(70)).unwrap();
    let mut rows = Vec::new();
    for (step, width) in [2, 1, 3, 4, 70, 5, 7, 8, 16, 33].into_iter().cycle().enumerate() {
        let Some(chunk) = tokens.split_off(..width.min(tokens.len())).filter(|chunk| !chunk.is_empty())
        else {
            break;
        };
        let mut batch = Batch::new();
        batch.prefill(0, &text(step as u64, step % 3 * 7));
        chunk.iter().for_each(|&token| _ = batch.push(1, token));
        batch.prefill(2, &text(step as u64, step % 2));
        rows.extend(distributions(&mut ctx, &batch));
        if step % 4 == 3 {
            ctx.clear(0).unwrap();
        }
    }
    rows
}

fn quantized(tiny: &Tiny, kind: sys::llama_ftype) -> Model {
    let (_quiet, path) = (on_cpu(), NamedTempFile::new().unwrap().into_temp_path());
    derived::quantize_all(&tiny.path(), &path, kind);
    load(&path)
}

#[test]
fn logits_are_equal_in_any_batch_and_are_not_without_the_mode() {
    let (model, tokens) = (load(&Tiny::new(Arch::Dense).path()), text(0, 600));
    let (usual, rows) = (params().reproducible(false), alone(&model, params(), &tokens));
    assert!(rows == crowded(&model, params(), &tokens));
    let usual_rows = alone(&model, usual.clone(), &tokens);
    assert!(usual_rows != crowded(&model, usual, &tokens));
    assert!(rows.concat().iter().zip(usual_rows.concat()).all(|(a, b)| (a.ln() - b.ln()).abs() < 0.05));
}

#[test]
fn that_holds_in_each_form() {
    let (model, tokens) = (load(&Tiny::new(Arch::Dense).n_vocab(17_000).path()), text(0, 150));
    let readback = Readback::default().top(Ranking::Raw, 3).top(Ranking::Final, 3);
    let chains = [
        Chain::new().top_p(0.9).dist(1),
        Chain::new().top_k(40).max_top_k(64).typical(0.9).temperature(0.8).dist(1),
    ];
    for (form, chain) in [Form::Device, Form::Shortlist]
        .into_iter()
        .flat_map(|form| chains.clone().map(|chain| (form, chain.readback(readback))))
    {
        let samples = |width: usize| {
            let params = params().form(form).n_sampling_outputs_max(width).threads(1 + width / 33);
            let mut ctx = Context::new(&model, &chain, params).unwrap();
            let decode = |chunk: &[Token]| {
                let mut batch = Batch::new();
                chunk.iter().for_each(|&token| _ = batch.push(0, token));
                decode_sample(&mut ctx, &batch, &chain).unwrap().to_vec()
            };
            tokens.chunks(width).flat_map(decode).collect::<Vec<_>>()
        };
        let one_by_one = samples(1);
        assert!([2, 7, 33].into_iter().all(|width| samples(width) == one_by_one), "{form}, {chain:?}");
    }
}

#[test]
fn that_holds_for_each_type_of_weights_with_experts_and_a_window() {
    use sys::*;
    let kinds = [
        LLAMA_FTYPE_MOSTLY_F16,
        LLAMA_FTYPE_MOSTLY_BF16,
        LLAMA_FTYPE_MOSTLY_Q8_0,
        LLAMA_FTYPE_MOSTLY_Q5_1,
        LLAMA_FTYPE_MOSTLY_Q4_0,
        LLAMA_FTYPE_MOSTLY_IQ4_NL,
        LLAMA_FTYPE_MOSTLY_Q2_K,
        LLAMA_FTYPE_MOSTLY_Q3_K_M,
        LLAMA_FTYPE_MOSTLY_Q4_K_M,
        LLAMA_FTYPE_MOSTLY_Q6_K,
    ];
    let tokens = text(1, 150);
    for arch in [Arch::Dense, Arch::SlidingWindow, Arch::MixtureOfExperts] {
        for kind in kinds {
            let model = quantized(&Tiny::new(arch).size(256, 2), kind);
            assert!(
                alone(&model, params(), &tokens) == crowded(&model, params(), &tokens),
                "{arch:?}, type {kind}"
            );
        }
    }
}

/// llama.cpp picks no groups in the last layer of a pass without outputs.
#[test]
fn that_holds_for_experts_in_groups_and_a_prompt_in_several_passes() {
    let (path, tokens) = (NamedTempFile::new().unwrap().into_temp_path(), text(5, 40));
    Tiny::new(Arch::MixtureOfExperts).write_edited(&path, |header| {
        header.set("llama.expert_group_count", 2u32);
        header.set("llama.expert_group_used_count", 1u32);
    });
    let model = load(&path);
    let mut ctx = Context::new(&model, &telling(), params().n_ubatch(16)).unwrap();
    assert!(
        distributions(&mut ctx, Batch::new().prompt(0, &tokens)) == alone(&model, params(), &tokens)[39..]
    );
}

#[test]
fn a_context_that_would_get_other_rope_factors_is_refused() {
    let (model, tokens) = (load(&Tiny::new(Arch::Dense).long_rope(512).path()), text(6, 8));
    let (short, usual) = (params().n_ctx(512), params().reproducible(false));
    assert!(alone(&model, usual.clone().n_ctx(512), &tokens) != alone(&model, usual, &tokens));
    assert!(alone(&model, params().n_ctx(513), &tokens) == alone(&model, params(), &tokens));
    for params in [short, params().kv_unified(false).n_seq_max(2)] {
        assert_invalid(Context::new(&model, &telling(), params), "n_ctx");
    }
}

#[test]
fn that_holds_for_each_kind_of_cache() {
    let tokens = text(2, 150);
    for tiny in [Tiny::new(Arch::Dense).output(Output::Biased), Tiny::new(Arch::SlidingWindow)] {
        let model = load(&tiny.path());
        for kind in [CacheType::F32, CacheType::F16, CacheType::BF16, CacheType::Q8_0, CacheType::Q4_0] {
            let params = params().cache_type_k(kind).cache_type_v(kind);
            let rows = alone(&model, params.clone(), &tokens);
            for other in
                [params.clone().kv_unified(false), params.clone().swa_full(false), params.n_ubatch(9)]
            {
                assert!(rows == crowded(&model, other.clone(), &tokens), "{tiny:?}, {other:?}");
            }
        }
    }
}

#[test]
fn that_holds_on_any_number_of_threads() {
    let tokens = text(3, 20);
    for kind in [sys::LLAMA_FTYPE_MOSTLY_F16, sys::LLAMA_FTYPE_MOSTLY_Q4_K_M] {
        let model = quantized(&Tiny::new(Arch::MixtureOfExperts).n_vocab(1_027).size(256, 1), kind);
        let (rows, params) = (alone(&model, params(), &tokens), params().threads(3).poll(false));
        assert!(
            rows == crowded(&model, params.clone(), &tokens)
                && rows[..2] == alone(&model, params, &tokens[..2])
        );
    }
}

#[test]
fn requests_keep_their_log_probabilities_under_trees_screens_and_preemption() {
    let tiny = Tiny::new(Arch::Dense).n_vocab(20_000).size(256, 1);
    let model = quantized(&tiny, sys::LLAMA_FTYPE_MOSTLY_Q6_K);
    let chain = |seed| Chain::new().top_k(3).dist(seed).readback(Readback::default().top(Ranking::Final, 3));
    let serve = |mut generator: Generator| {
        let prompt = |i| [text(9, 20), text(i, 10)].concat();
        let request = |i| Request::new(prompt(i), chain(i)).max_tokens(80);
        let ids: Vec<_> = (0..6).map(|i| generator.submit(request(i)).unwrap()).collect();
        let (mut tops, mut n_preempted) = (vec![Vec::new(); ids.len()], 0);
        while !generator.is_idle() {
            for event in generator.step().into_iter().map(Result::unwrap) {
                let top =
                    event.samples.iter().flatten().map(|row| (row.token, row.top(Ranking::Final).to_vec()));
                tops[ids.iter().position(|&id| id == event.request).unwrap()].extend(top);
                n_preempted += event.finish.map_or(0, |finish| finish.stats.preemptions);
            }
        }
        (tops, n_preempted, generator.context().stats().head_rows)
    };
    let (expected, _, all_rows) = serve(Generator::new(Context::new(&model, &chain(0), params()).unwrap()));

    let (tight, tree) =
        (params().n_ctx(256).screen(Screen::On), Speculation::default().max_tokens(3).branches(2));
    let context = |layout, params| Context::new(&model, layout, params).unwrap();
    let target = || context((&chain(0)).into(), tree.target_params(tight.clone(), 4));
    let draft = context(tree.draft_layout(&chain(0)), tree.draft_params(params().reproducible(false), 4));
    let (tops, n_preempted, head_rows) = serve(Generator::new(target()));
    assert!(tops == expected && n_preempted > 0 && head_rows < all_rows / 2, "{n_preempted}, {head_rows}");
    assert!(
        serve(Generator::speculative(target(), ModelDrafter::new(draft), tree.fixed(true)).unwrap()).0
            == expected
    );
    let ngrams = NgramDrafter::default().min_match(1);
    assert!(serve(Generator::speculative(target(), ngrams, tree).unwrap()).0 == expected);
}

#[test]
fn a_new_layout_keeps_the_mode() {
    let (model, tokens) = (load(&Tiny::new(Arch::Dense).path()), text(4, 40));
    let mut ctx = Context::new(&model, &Chain::new().greedy(), params()).unwrap();
    ctx.set_layout(&telling()).unwrap();
    assert!(
        distributions(&mut ctx, Batch::new().prompt(0, &tokens)) == alone(&model, params(), &tokens)[39..]
    );
}

#[test]
fn what_cannot_be_reproducible_is_refused() {
    let context = |arch, params| Context::new(&load(&Tiny::new(arch).path()), &telling(), params);
    for arch in [Arch::Mamba, Arch::Hybrid] {
        assert!(matches!(context(arch, params()), Err(Error::Irreproducible(Irreproducible::Recurrent))));
    }
    assert_invalid(context(Arch::Dense, params().flash_attention(false)), "flash_attention");
    assert_invalid(
        Context::with_forward(Logits::new(&Device::cpu(), 4), &telling(), params()),
        "reproducible",
    );
}
