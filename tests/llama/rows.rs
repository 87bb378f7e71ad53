//! Every row equals host sampling of the logits that a plain llama.cpp context gives for its history.

use ggml_sampler::{
    Batch, CacheType, Chain, Context, ContextParams, Form, Model, Ranking, decode_sample, samplers, sys,
};
use testkit::stock::{self, Sampler, Stock};
use testkit::workload::{self, Counts, Row, Workload};
use testkit::{Arch, Tiny};

use crate::{lfm2, load};

/// Without half-precision caches, logits hardly depend on how the tokens were batched.
fn precise() -> ContextParams {
    workload::params().cache_type_k(CacheType::F32).cache_type_v(CacheType::F32).flash_attention(false)
}

fn oracle(model: &Model) -> Stock {
    let params = sys::llama_context_params {
        type_k: sys::GGML_TYPE_F32,
        type_v: sys::GGML_TYPE_F32,
        flash_attn_type: sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
        ..stock::params(512, 1, 1)
    };
    Stock::new(model, params)
}

/// The oracle decodes each history from its start, so it shares no fork or rewind with the context.
fn check(model: &Model, params: ContextParams) -> Counts {
    let mut oracle = oracle(model);
    let mut work = Workload::new(Context::new(model, &workload::chain(0), params).unwrap(), 1);
    let (mut n_rows, mut n_different) = (0, 0);
    for step in 0..120 {
        for Row { history, chain, sample } in work.step() {
            oracle.clear(0);
            oracle.decode(0, &history, 1);
            let logits = oracle.logits();
            let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
            assert_eq!(sample.top(Ranking::Raw).len(), 4);
            for top in sample.top(Ranking::Raw) {
                let expected = logits[top.token as usize] - log_total;
                assert!((top.logprob - expected).abs() < 2e-3, "step {step}: {top:?}, expected {expected}");
            }
            n_rows += 1;
            let on_host = chain.sample_on_host(samplers::Row::new(&history), logits).unwrap();
            n_different += usize::from(Some(sample.token) != on_host.token);
        }
    }
    // The logits differ in their last bits, which can decide a near tie.
    assert!(n_rows > 300 && n_different <= 1, "{n_different} of {n_rows} rows differ");
    let counts = work.counts;
    assert!(counts.without_outputs * counts.long_prompts * counts.forks * counts.restores > 0, "{counts:?}");
    counts
}

fn tiny(arch: Arch) -> Model {
    load(&Tiny::new(arch).path())
}

#[test]
fn dense() {
    let counts = check(&tiny(Arch::Dense), precise());
    assert!(counts.trees > 10 && counts.rewinds > 10, "{counts:?}");
}

#[test]
fn dense_in_the_portable_form() {
    check(&tiny(Arch::Dense), precise().form(Form::Portable));
}

/// Micro-batches overwrite the logits before a row can be read whole.
#[test]
fn dense_with_a_shortlist() {
    check(&load(&Tiny::new(Arch::Dense).n_vocab(2500).path()), precise().form(Form::Shortlist));
}

#[test]
fn dense_with_a_cache_for_each_sequence() {
    assert_eq!(check(&tiny(Arch::Dense), precise().kv_unified(false)).trees, 0);
}

#[test]
fn mixture_of_experts() {
    assert!(check(&tiny(Arch::MixtureOfExperts), precise()).trees > 10);
}

#[test]
fn sliding_window() {
    let counts = check(&tiny(Arch::SlidingWindow), precise());
    assert!(counts.trees > 10 && counts.rewinds > 10, "{counts:?}");
}

#[test]
fn sliding_window_with_a_short_cache() {
    assert!(check(&tiny(Arch::SlidingWindow), precise().swa_full(false)).rewinds > 10);
}

#[test]
fn sliding_window_with_a_short_cache_for_each_sequence() {
    check(&tiny(Arch::SlidingWindow), precise().swa_full(false).kv_unified(false));
}

#[test]
fn recurrent() {
    assert_eq!(check(&tiny(Arch::Mamba), precise()).rewinds, 0);
}

#[test]
fn hybrid() {
    assert_eq!(check(&tiny(Arch::Hybrid), precise()).rewinds, 0);
}

#[test]
fn hybrid_with_snapshots() {
    assert!(check(&load(&lfm2::write(|_| ())), precise().n_rs_seq(3)).rewinds > 10);
}

#[test]
fn hybrid_with_snapshots_and_a_cache_for_each_sequence() {
    assert!(check(&load(&lfm2::write(|_| ())), precise().n_rs_seq(3).kv_unified(false)).rewinds > 10);
}

fn assert_greedy_equals_llama_cpp(model: &Model, prompt: &str, n_tokens: usize) -> String {
    let prompt = model.tokenize(prompt).unwrap();
    let chain = Chain::new().greedy();
    let mut ctx = Context::new(model, &chain, ContextParams::default().n_ctx(512).threads(1)).unwrap();
    let mut stock = Stock::new(model, stock::params(512, 1, 1));
    let mut greedy = Sampler::greedy();

    let mut batch = Batch::new();
    batch.prompt(0, &prompt);
    stock.decode(0, &prompt, 1);
    for index in 0..n_tokens {
        let token = decode_sample(&mut ctx, &batch, &chain).unwrap().token(0).unwrap();
        assert_eq!(token, stock.sample(&mut greedy), "token {index}");
        batch.clear().push(0, token);
        stock.decode(0, &[token], 1);
    }
    model.vocabulary().text(ctx.history(0).unwrap())
}

#[test]
fn greedy_equals_llama_cpp() {
    for arch in Arch::ALL {
        assert_greedy_equals_llama_cpp(&tiny(arch), "once upon a time", 300);
    }
}

#[test]
fn greedy_equals_llama_cpp_on_smollm2() {
    use testkit::{Quant, Size, smollm2};

    let path = smollm2(Size::M135, Quant::Q8_0);
    let text = assert_greedy_equals_llama_cpp(&load(&path), "The capital of France is", 48);
    assert!(text.contains("Paris"), "{text}");
}
