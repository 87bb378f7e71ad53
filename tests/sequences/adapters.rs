//! LoRA adapters in one context.

use std::ffi::CString;

use ggml_sampler::{
    Adapter, Adapters, Batch, Chain, Context, ContextParams, Device, Error, Logits, Model, Screen, Token,
    decode_sample,
};
use tempfile::NamedTempFile;
use testkit::companions::{Lora, Tensor, WIDTH};
use testkit::derived;
use testkit::{Arch, Output, Tiny};

use crate::{after_prompt, assert_fails, distance, load, params, telling, text};

const N_VOCAB: usize = 20_000;

fn tiny() -> Tiny {
    Tiny::new(Arch::Dense).output(Output::Separate).n_vocab(N_VOCAB)
}

fn with_head(lora: Lora) -> Lora {
    lora.on("output.weight", [WIDTH, N_VOCAB])
}

/// A model whose own weights have had the adapters' changes.
fn merged(loras: &[(&Lora, f32)]) -> Model {
    let file = NamedTempFile::new().unwrap();
    tiny().write(file.path());
    for (lora, scale) in loras {
        for name in lora.tensors.0.iter().filter_map(|(name, ..)| name.strip_suffix(".lora_a")) {
            derived::edit(file.path(), file.path(), &CString::new(name).unwrap(), |weights| {
                lora.merge(name, *scale, weights)
            });
        }
    }
    load(file.path())
}

fn set(model: &Model, loras: &[(&Lora, f32)]) -> Adapters {
    loras.iter().fold(Adapters::none(), |set, (lora, scale)| set.with(&lora.load(model), *scale))
}

fn row(model: &Model, adapters: Adapters, params: ContextParams) -> Vec<f32> {
    let mut ctx = Context::new(model, &telling(), params).unwrap();
    ctx.set_adapters(adapters).unwrap();
    after_prompt(&mut ctx, text(1, 30))
}

#[test]
fn adapters_give_the_logits_of_the_same_weights_merged() {
    let model = load(&tiny().path());
    let (inner, outer) =
        (Lora::new(1, 4), with_head(Lora::new(2, 7)).on("token_embd.weight", [WIDTH, N_VOCAB]));
    for loras in [&[(&inner, 1.0)][..], &[(&outer, 0.5)], &[(&inner, -0.7), (&outer, 1.0)]] {
        for params in [params(), params().reproducible(false).screen(Screen::Auto)] {
            let expected = row(&merged(loras), Adapters::none(), params.clone());
            assert!(distance(&row(&model, set(&model, loras), params.clone()), &expected) < 0.02);
            assert!(distance(&row(&model, Adapters::none(), params), &expected) > 1.0);
        }
    }
}

/// Sixty tokens, and the rows of the output layer that they took.
fn draws(ctx: &mut Context, chain: &Chain) -> (Vec<Token>, usize) {
    let (mut tokens, before) = (vec![500], ctx.stats().head_rows);
    ctx.clear(0).unwrap();
    for _ in 0..60 {
        tokens.extend(
            decode_sample(ctx, Batch::new().push(0, tokens[tokens.len() - 1]), chain).unwrap().token(0),
        );
    }
    (tokens, ctx.stats().head_rows - before)
}

#[test]
fn a_screen_draws_the_merged_models_tokens_whatever_the_adapters_change() {
    let (model, chain) = (load(&tiny().path()), Chain::new().top_k(40).temperature(0.8).dist(3));
    let (inner, outer, other) = (Lora::new(1, 4), with_head(Lora::new(2, 7)), with_head(Lora::new(3, 2)));
    let mut screened = Context::new(&model, &chain, params().screen(Screen::On)).unwrap();
    for loras in
        [&[(&inner, 1.0)][..], &[(&outer, 3.0)], &[], &[(&outer, 1.0), (&inner, 1.0), (&other, -2.0)]]
    {
        screened.set_adapters(set(&model, loras)).unwrap();
        let (tokens, n_rows) = draws(&mut screened, &chain);
        assert_eq!(tokens, draws(&mut Context::new(&merged(loras), &chain, params()).unwrap(), &chain).0);
        assert!(n_rows < 60 * N_VOCAB / 2 && screened.screening().is_ok(), "{n_rows} rows");
    }
}

#[test]
fn reproducible_logits_do_not_depend_on_where_adapters_lie_in_memory() {
    let model = load(&tiny().path());
    let loras =
        [2, 3, 5, 4, 8].map(|rank| Lora::new(rank as u64, rank).on("token_embd.weight", [WIDTH, N_VOCAB]));
    let loras: Vec<_> = loras.iter().map(|lora| (lora, 0.3)).collect();
    // All sets stay loaded, so each has other addresses.
    let sets: Vec<_> = (0..12).map(|_| set(&model, &loras)).collect();
    let first = row(&model, sets[0].clone(), params());
    assert!(distance(&first, &row(&merged(&loras), Adapters::none(), params())) < 0.02);
    for (index, set) in sets.into_iter().enumerate() {
        assert!(
            row(&model, set, params().n_batch(1 + 3 * index).threads(1 + index % 2)) == first,
            "set {index}"
        );
    }
}

#[test]
fn a_sequence_goes_on_only_under_the_adapters_that_made_it() {
    let (model, prompt) = (load(&tiny().path()), text(1, 30));
    let (adapter, same) = (Lora::new(1, 4).load(&model), Lora::new(1, 4).load(&model));
    let mut ctx = Context::new(&model, &telling(), params()).unwrap();
    ctx.set_adapters(&adapter).unwrap();
    let adapted = after_prompt(&mut ctx, prompt.clone());

    ctx.set_adapters(Adapters::none().with(&adapter, 0.5)).unwrap();
    assert_fails(decode_sample(&mut ctx, Batch::new().push(0, 7), &telling()), "it was decoded under");
    ctx.set_adapters(Adapters::none().with(&same, 0.25).with(&same, 0.75)).unwrap();
    assert_eq!(ctx.begin(0, &prompt).unwrap(), 29);
    assert_eq!(after_prompt(&mut ctx, prompt.clone()), adapted);

    ctx.set_adapters(Adapters::none().with(&adapter, 0.0)).unwrap();
    ctx.set_adapters(Adapters::none()).unwrap();
    assert_eq!((ctx.begin(0, &prompt).unwrap(), ctx.stats().reserves), (0, 4));
    assert_eq!(after_prompt(&mut ctx, prompt), row(&model, Adapters::none(), params()));
}

#[test]
fn adapters_come_and_go_while_other_threads_decode() {
    let model = load(&Tiny::new(Arch::Dense).path());
    let rows =
        || Vec::from_iter((0..20).map(|_| row(&model, set(&model, &[(&Lora::new(1, 4), 1.0)]), params())));
    let (theirs, ours) = std::thread::scope(|scope| {
        let other = scope.spawn(rows);
        let ours = rows();
        (other.join().unwrap(), ours)
    });
    assert!(theirs.iter().chain(&ours).all(|row| *row == ours[0]));
}

#[test]
fn a_file_that_does_not_suit_the_model_is_refused_with_the_reason() {
    let (model, lora) = (load(&Tiny::new(Arch::Dense).path()), || Lora::new(1, 4));
    let edited = |edit: fn(&mut Vec<Tensor>)| {
        let mut lora = lora();
        edit(&mut lora.tensors.0);
        lora.write()
    };
    let cut = |len: fn(usize) -> usize| {
        let path = lora().write();
        let bytes = std::fs::read(&path).unwrap();
        std::fs::write(&path, &bytes[..len(bytes.len())]).unwrap();
        path
    };
    for (path, reason) in [
        (
            lora().write_edited(|header| header.set("general.architecture", "qwen2")),
            "for the architecture qwen2",
        ),
        (lora().on("blk.2.attn_q.weight", [WIDTH, WIDTH]).write(), "this one has no blk.2.attn_q.weight"),
        (lora().on("blk.1.attn_k.weight", [WIDTH, WIDTH]).write(), "do not fit blk.1.attn_k.weight"),
        (lora().on("token_embd.weight", [WIDTH, 1024]).write(), "output layer too"),
        (
            lora().write_edited(|header| header.set("adapter.alora.invocation_tokens", vec![5u32])),
            "activated LoRA",
        ),
        (lora().write_edited(|header| header.set("adapter.lora.alpha", f32::NAN)), "alpha"),
        (lora().write_edited(|header| header.set("adapter.lora.alpha", 8u32)), "GGML_ASSERT"),
        (edited(|tensors| tensors[0].1 = vec![WIDTH, 2, 2]), "do not fit"),
        (
            edited(|tensors| tensors[0].0 = "output_norm.weight".into()),
            "replaces output_norm.weight outright",
        ),
        (edited(|tensors| drop(tensors.pop())), "only one of the two factors"),
        (edited(Vec::clear), "no weights"),
        (cut(|len| len - 100), "cut short"),
        (cut(|_| 0), "not a whole GGUF file"),
    ] {
        let result = Adapter::load(&model, &path);
        assert!(matches!(result, Err(Error::Adapter { .. })), "{reason}: {result:?}");
        assert_fails(result, reason);
    }
    let convolution = Lora::empty(1, 2).on("blk.0.ssm_conv1d.weight", [4, 2 * WIDTH]);
    let file = convolution.write_edited(|header| header.set("general.architecture", "mamba"));
    assert_fails(
        Adapter::load(&load(&Tiny::new(Arch::Mamba).path()), file),
        "would leave out blk.0.ssm_conv1d",
    );
    assert_fails(Adapter::load(&model, model.path()), "not a LoRA adapter");
    assert!(matches!(Adapter::load(&model, "missing.gguf"), Err(Error::Io { .. })));
}

#[test]
fn a_set_that_does_not_suit_the_context_changes_nothing() {
    let [model, twin] = [(); 2].map(|()| load(&Tiny::new(Arch::Dense).path()));
    let (adapter, mut ctx) =
        (Lora::new(1, 4).load(&model), Context::new(&model, &telling(), params()).unwrap());
    let many = (0..9).fold(Adapters::none(), |set, seed| set.with(&Lora::new(seed, 1).load(&model), 1.0));
    assert_fails(ctx.set_adapters(&Lora::new(1, 4).load(&twin)), "another `Model`");
    assert_fails(ctx.set_adapters(Adapters::none().with(&adapter, f32::NAN)), "must be finite");
    assert_fails(ctx.set_adapters(many), "at most 8");
    assert!(ctx.adapters().is_empty() && ctx.stats().reserves == 0);

    let mut own =
        Context::with_forward(Logits::new(&Device::cpu(), 4), &telling(), ContextParams::default()).unwrap();
    assert_fails(own.set_adapters(&adapter), "only a llama.cpp context");
}
