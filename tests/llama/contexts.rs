//! What a host can ask of a context, and what it must be refused without harm.

use std::thread;

use ggml_sampler::candidates::{Candidates, HostCandidates, Inputs, Values};
use ggml_sampler::{
    Batch, CacheType, Chain, Context, ContextParams, Device, Error, Logits, Model, Role, Token,
    decode_sample, sys,
};
use testkit::{Arch, Tiny, uniform};

use crate::{assert_invalid, lfm2, load};

fn tiny(arch: Arch) -> Model {
    load(&Tiny::new(arch).path())
}

fn chain() -> Chain {
    Chain::new().top_k(40).temperature(1.0).dist(42)
}

fn small() -> ContextParams {
    ContextParams::default().n_ctx(256).n_seq_max(2).threads(1)
}

fn tokens(n: usize) -> Vec<Token> {
    (0..n as Token).map(|index| 3 + index * 7 % 250).collect()
}

/// The `n` tokens that follow `prompt` in `seq`. The last is not decoded.
fn continuation(ctx: &mut Context, chain: &Chain, seq: usize, prompt: &[Token], n: usize) -> Vec<Token> {
    let mut batch = Batch::new();
    batch.prompt(seq, prompt);
    let next = |_| {
        let token = decode_sample(ctx, &batch, chain).unwrap().token(0).unwrap();
        batch.clear().push(seq, token);
        token
    };
    (0..n).map(next).collect()
}

fn fresh_continuation(model: &Model, chain: &Chain, prompt: &[Token], n: usize) -> Vec<Token> {
    continuation(&mut Context::new(model, chain, small()).unwrap(), chain, 0, prompt, n)
}

#[test]
fn bad_options_are_named() {
    let (dense, lfm2) = (tiny(Arch::Dense), load(&lfm2::write(|_| ())));
    let new = |model: &Model, params| Context::new(model, &chain(), params);
    assert_invalid(new(&dense, small().n_ctx(0)), "n_ctx");
    assert_invalid(new(&dense, small().n_ctx(usize::MAX)), "n_ctx");
    assert_invalid(new(&dense, small().n_ctx(1).kv_unified(false)), "n_ctx");
    assert_invalid(new(&dense, small().n_batch(0)), "n_batch");
    assert_invalid(new(&dense, small().n_seq_max(257)), "n_seq_max");
    assert_invalid(new(&dense, small().n_ubatch(1)), "n_ubatch");
    assert_invalid(new(&dense, small().n_batch(8).n_ubatch(9)), "n_ubatch");
    assert_invalid(new(&dense, small().threads(0)), "threads");
    assert_invalid(new(&lfm2, small().n_rs_seq(4).n_ubatch(5)), "n_ubatch");
    assert_invalid(new(&lfm2, small().n_rs_seq(usize::MAX)), "n_rs_seq");
    assert_invalid(new(&tiny(Arch::Mamba), small().n_rs_seq(2)), "n_rs_seq");
    assert_invalid(new(&lfm2, small().cache_type_k(CacheType::Q8_0).flash_attention(false)), "cache_type_k");
    for (model, params, reason) in [
        (&lfm2, small().cache_type_k(CacheType::Q8_0), "does not divide"),
        (&dense, small().cache_type_v(CacheType::Q4_0).flash_attention(false), "requires flash_attn"),
    ] {
        let error = new(model, params).err().unwrap();
        assert!(matches!(&error, Error::Backend(text) if text.contains(reason)), "{error}");
    }
}

#[test]
fn any_options_give_an_error_or_a_context_that_fills_its_limits() {
    use CacheType::*;

    let mut models = Arch::ALL.map(tiny).to_vec();
    models.push(load(&lfm2::write(|_| ())));
    let mut random = 0;
    let mut n_created = 0;
    for model in models.iter().cycle().take(240) {
        let mut pick = |values: &[usize]| values[(uniform(&mut random) * values.len() as f32) as usize];
        let types = [F16, F32, BF16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, IQ4_NL];
        let mut params = ContextParams::default()
            .threads(1)
            .n_ctx(pick(&[1, 7, 256, 300]))
            .n_batch(pick(&[1, 3, 64, 256, 5000]))
            .n_seq_max(pick(&[1, 1, 2, 3, 7, 40]))
            .n_sampling_outputs_max(pick(&[1, 2, 9, 300]))
            .cache_type_k(types[pick(&[0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8])])
            .cache_type_v(types[pick(&[0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8])])
            .n_rs_seq(pick(&[0, 0, 0, 1, 5]))
            .swa_full(pick(&[0, 1]) == 1)
            .kv_unified(pick(&[0, 1]) == 1);
        if let n @ 1.. = pick(&[0, 0, 0, 0, 1, 3, 50]) {
            params = params.n_ubatch(n);
        }
        if let on @ ..2 = pick(&[0, 1, 2, 2]) {
            params = params.flash_attention(on == 1);
        }
        let Ok(mut ctx) = Context::new(model, &chain(), params.clone()) else { continue };
        n_created += 1;

        let limits = ctx.limits();
        let mut batch = Batch::new();
        let prompt = tokens(limits.n_batch.min(limits.n_ctx));
        for (index, &token) in prompt.iter().enumerate() {
            let sample = prompt.len() - index <= limits.n_sampling_outputs_max;
            batch.add(token, &[index % limits.n_seq_max], Role::Output, sample);
        }
        let outputs =
            decode_sample(&mut ctx, &batch, &chain()).unwrap_or_else(|error| panic!("{error}: {params:?}"));
        assert!(outputs.iter().all(Result::is_ok), "{params:?}");
    }
    assert!(n_created > 80, "{n_created}");
}

#[test]
fn the_most_sequences_can_all_sample_at_once() {
    let model = tiny(Arch::Dense);
    let mut ctx = Context::new(&model, &chain(), small().n_ctx(512).n_seq_max(256)).unwrap();
    let mut batch = Batch::new();
    (0..256).rev().for_each(|seq| _ = batch.prompt(seq, &[5 + seq as Token % 2]));
    let outputs = decode_sample(&mut ctx, &batch, &chain()).unwrap();
    let expected = [5, 6].map(|token| fresh_continuation(&model, &chain(), &[token], 1)[0]);
    assert_ne!(expected[0], expected[1]);
    assert!(
        outputs.iter().flatten().map(|sample| sample.token).eq((0..256).rev().map(|seq| expected[seq % 2]))
    );
}

#[test]
fn a_bad_batch_changes_nothing() {
    for arch in Arch::ALL {
        let model = tiny(arch);
        let mut ctx = Context::new(&model, &chain(), small().n_batch(200)).unwrap();
        decode_sample(&mut ctx, Batch::new().prefill(0, &tokens(100)), &chain()).unwrap();
        let mut refuse = |batch: &Batch| {
            let error = decode_sample(&mut ctx, batch, &chain()).expect_err("the batch was accepted");
            assert!(ctx.history(0).unwrap() == tokens(100) && ctx.history(1).unwrap().is_empty(), "{error}");
            error
        };
        for batch in [
            Batch::new().prompt(1, &tokens(201)),
            Batch::new().push(0, 5).push(1, 1024),
            Batch::new().push(0, 5).push(2, 5),
            Batch::new().push(0, 5).push(0, 5).push(0, 5),
            Batch::new().draft(&[], 5),
        ] {
            assert!(matches!(refuse(batch), Error::Invalid { .. }), "{arch:?}: {batch:?}");
        }
        refuse(Batch::new().prompt(0, &tokens(157)));
        refuse(Batch::new().draft(&[0, 1], 5));
        refuse(Batch::new().draft(&[0, 0], 5));
        // A recurrent state does not fill up.
        if arch != Arch::Mamba {
            assert!(matches!(refuse(Batch::new().push(0, 5).prompt(1, &tokens(160))), Error::CacheFull));
        }

        let mut untouched = Context::new(&model, &chain(), small()).unwrap();
        decode_sample(&mut untouched, Batch::new().prefill(0, &tokens(100)), &chain()).unwrap();
        assert_eq!(
            continuation(&mut ctx, &chain(), 0, &[9], 20),
            continuation(&mut untouched, &chain(), 0, &[9], 20)
        );
    }
}

#[test]
fn a_full_cache_can_be_retried_and_counts_shared_cells_once() {
    for model in [tiny(Arch::Dense), tiny(Arch::SlidingWindow), load(&lfm2::write(|_| ()))] {
        let mut ctx = Context::new(&model, &chain(), small().n_seq_max(3).n_ubatch(32).n_rs_seq(2)).unwrap();
        decode_sample(&mut ctx, Batch::new().prefill(0, &tokens(150)), &chain()).unwrap();
        ctx.fork(0, 1).unwrap();
        decode_sample(&mut ctx, Batch::new().prefill(1, &tokens(7)), &chain()).unwrap();
        let checkpoint = ctx.checkpoint(0).unwrap();
        assert!(matches!(ctx.restore(2, &checkpoint), Err(Error::CacheFull)));

        let mut batch = Batch::new();
        batch.push(0, 9).prompt(2, &tokens(105));
        assert!(matches!(decode_sample(&mut ctx, &batch, &chain()), Err(Error::CacheFull)));
        ctx.clear(1).unwrap();
        // All 256 cells are now taken.
        decode_sample(&mut ctx, &batch, &chain()).unwrap().tokens().unwrap();
        assert!(matches!(decode_sample(&mut ctx, Batch::new().push(2, 9), &chain()), Err(Error::CacheFull)));
    }
}

#[test]
fn a_memory_that_cannot_branch_says_so_and_refuses_trees() {
    for (arch, params, max_rewind) in [
        (Arch::Dense, small().kv_unified(false), usize::MAX),
        (Arch::SlidingWindow, small().swa_full(false), 255),
        (Arch::Mamba, small(), 0),
        (Arch::Hybrid, small(), 0),
    ] {
        let mut ctx = Context::new(&tiny(arch), &chain(), params).unwrap();
        assert_eq!((ctx.limits().can_branch, ctx.limits().max_rewind), (false, max_rewind), "{arch:?}");
        let result = decode_sample(&mut ctx, Batch::new().draft(&[0, 1], 5), &chain());
        assert!(matches!(result, Err(Error::Unsupported(_))), "{arch:?}");
    }
}

#[test]
fn a_rewind_past_a_short_window_keeps_nothing() {
    let params = small().n_ctx(1024).n_ubatch(32).swa_full(false);
    let mut ctx = Context::new(&tiny(Arch::SlidingWindow), &chain(), params).unwrap();
    decode_sample(&mut ctx, Batch::new().prefill(0, &tokens(600)), &chain()).unwrap();
    // The short cache has 256 cells, which hold positions 344 and up.
    let oldest = 600 - 256 + Tiny::WINDOW - 1;
    assert_eq!(ctx.truncate(0, oldest).unwrap(), oldest);
    assert_eq!(ctx.truncate(0, oldest - 1).unwrap(), 0);
    assert!(ctx.history(0).unwrap().is_empty());
}

#[test]
fn forks_do_not_clog_a_short_window() {
    let params = small().n_ctx(1024).n_ubatch(32).swa_full(false);
    let mut ctx = Context::new(&tiny(Arch::SlidingWindow), &chain(), params).unwrap();
    decode_sample(&mut ctx, Batch::new().prefill(0, &tokens(300)), &chain()).unwrap();
    ctx.fork(0, 1).unwrap();
    assert_eq!(continuation(&mut ctx, &chain(), 0, &[9], 30), continuation(&mut ctx, &chain(), 1, &[9], 30));
}

/// The tokens that llama.cpp holds for sequence 0, by its own account.
#[allow(unsafe_code)]
fn n_cached(ctx: &mut Context) -> usize {
    // SAFETY: the context is alive, and is only read.
    (unsafe { sys::llama_memory_seq_pos_max(sys::llama_get_memory(ctx.as_raw().unwrap()), 0) } + 1) as usize
}

#[test]
fn a_second_turn_decodes_only_its_new_tokens() {
    for arch in Arch::ALL {
        let model = tiny(arch);
        let precise =
            small().cache_type_k(CacheType::F32).cache_type_v(CacheType::F32).flash_attention(false);
        let mut ctx = Context::new(&model, &chain(), precise.clone()).unwrap();
        let first = model.tokenize("user: hello there\nassistant:").unwrap();
        let reply = continuation(&mut ctx, &chain(), 0, &first, 20);
        let second = [&first[..], &reply, &model.tokenize("\nuser: and then?\nassistant:").unwrap()].concat();

        let kept = ctx.begin(0, &second).unwrap();
        assert_eq!((kept, n_cached(&mut ctx)), (first.len() + 19, first.len() + 19), "{arch:?}");
        let mut cold = Context::new(&model, &chain(), precise).unwrap();
        let expected = continuation(&mut cold, &chain(), 0, &second, 20);
        assert_eq!(continuation(&mut ctx, &chain(), 0, &second[kept..], 20), expected, "{arch:?}");
    }
}

#[test]
#[allow(unsafe_code)]
fn another_engine_has_no_raw_context() {
    let mut ctx = Context::with_forward(Logits::new(&Device::cpu(), 64), &chain(), small()).unwrap();
    // SAFETY: no pointer is used.
    assert!(unsafe { ctx.as_raw() }.is_none());
}

#[test]
fn a_new_layout_keeps_the_cache() {
    let model = tiny(Arch::Dense);
    let greedy = Chain::new().greedy();
    let mut ctx = Context::new(&model, &greedy, small()).unwrap();
    decode_sample(&mut ctx, Batch::new().prefill(0, &tokens(40)), &greedy).unwrap();
    assert!(decode_sample(&mut ctx, Batch::new().push(0, 9), &chain()).is_err());
    ctx.set_layout(&Chain::new().min_p(0.1).dist(0)).unwrap();
    ctx.set_layout(&chain()).unwrap();

    let mut expected = Context::new(&model, &chain(), small()).unwrap();
    decode_sample(&mut expected, Batch::new().prefill(0, &tokens(40)), &chain()).unwrap();
    assert_eq!(
        continuation(&mut ctx, &chain(), 0, &[9], 20),
        continuation(&mut expected, &chain(), 0, &[9], 20)
    );
}

#[test]
fn suppressed_tokens_are_never_drawn() {
    let greedy = Chain::new().greedy();
    let usual = fresh_continuation(&tiny(Arch::Dense), &greedy, &[9], 10);
    let model = load(&Tiny::new(Arch::Dense).suppress(&usual).path());
    assert!(fresh_continuation(&model, &greedy, &[9], 10).iter().all(|token| !usual.contains(token)));
}

#[test]
fn a_session_moves_to_a_thread_and_outlives_its_first_model_handle() {
    struct Session {
        model: Model,
        ctx: Context,
        chain: Chain,
    }
    let model = tiny(Arch::Dense);
    let expected = fresh_continuation(&model, &chain(), &model.tokenize("a tale").unwrap(), 20);
    let ctx = Context::new(&model, &chain(), small().threads(2)).unwrap();
    let session = Session { model: model.clone(), ctx, chain: chain() };
    drop(model);
    let thread = thread::spawn(move || {
        let Session { model, mut ctx, chain } = session;
        let prompt = model.tokenize("a tale").unwrap();
        drop(model);
        continuation(&mut ctx, &chain, 0, &prompt, 20)
    });
    assert_eq!(thread.join().unwrap(), expected);
}

#[test]
fn threads_share_a_model() {
    let model = tiny(Arch::MixtureOfExperts);
    let run = |seed| fresh_continuation(&model, &chain().seed(seed), &model.tokenize("a tale").unwrap(), 100);
    let together = thread::scope(|scope| {
        [0, 1, 2, 3].map(|seed| scope.spawn(move || run(seed))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, [0, 1, 2, 3].map(run));
    assert_ne!(together[0], together[1]);
}

#[test]
fn llama_cpp_2_runs_in_the_same_program() {
    use llama_cpp_2::{
        llama_backend::LlamaBackend, llama_batch::LlamaBatch, model::LlamaModel, token::LlamaToken,
    };

    let path = Tiny::new(Arch::Dense).path();
    let ours = fresh_continuation(&load(&path), &Chain::new().greedy(), &[9], 1);

    let backend = LlamaBackend::init().unwrap();
    let model = LlamaModel::load_from_file(&backend, path, &Default::default()).unwrap();
    let mut ctx = model.new_context(&backend, Default::default()).unwrap();
    ctx.decode(&mut LlamaBatch::get_one(&[LlamaToken(9)]).unwrap()).unwrap();
    assert_eq!(ours, [ctx.token_data_array().sample_token_greedy().0 as Token]);
}

/// Panics after its first node, in graphs of two rows.
#[derive(Debug, Clone)]
struct Fickle;

impl ggml_sampler::Sampler for Fickle {
    fn name(&self) -> &'static str {
        "fickle"
    }

    fn build<'g>(&self, _: &mut Inputs<'g>, mut candidates: Candidates<'g>) -> Candidates<'g> {
        let probs = candidates.probs();
        assert_ne!(probs.n_rows(), 2, "two rows are too many");
        candidates.keep(probs.ge(probs * 0.0))
    }

    fn write(&self, _: &ggml_sampler::Row<'_>, _: &mut Values<'_>) {}

    fn apply(&self, _: &ggml_sampler::Row<'_>, _: &mut HostCandidates) {}
}

#[test]
fn a_subgraph_that_fails_to_attach_gives_its_cause_each_time() {
    let (model, chain) = (load(&Tiny::new(Arch::Dense).path()), Chain::new().then(Fickle).greedy());
    let params = ContextParams::default().n_seq_max(4).n_sampling_outputs_max(8).threads(1);
    let mut ctx = Context::new(&model, &chain, params).unwrap();
    let first = decode_sample(&mut ctx, Batch::new().prompt(0, &[5]), &chain).unwrap().token(0).unwrap();
    // The second time, llama.cpp reuses the graph.
    for _ in 0..2 {
        let error =
            decode_sample(&mut ctx, Batch::new().prompt(1, &[5]).prompt(2, &[6]), &chain).unwrap_err();
        assert!(error.to_string().contains("two rows are too many"), "{error}");
    }
    assert_eq!(
        decode_sample(&mut ctx, Batch::new().prompt(1, &[5]), &chain).unwrap().token(0).unwrap(),
        first
    );
}
