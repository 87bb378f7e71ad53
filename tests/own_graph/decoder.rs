//! The example's decoder, against llama.cpp and under everything that a context offers.

use std::path::Path;

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, ModelDrafter, Request, Speculation};
use ggml_sampler::graph::DumpFormat;
use ggml_sampler::{
    Batch, Chain, Context, Device, Error, Model, Readback, Role, Sample, Token, decode_sample,
};
use testkit::llama::Llama;
use testkit::peer::Peer;
use testkit::{Quant, Size, smollm2};

use crate::support::{distance, params, single_steps, tiny, tiny_path};

/// So flat that no probability underflows, and the logits can be recovered.
const HEAT: f32 = 16.0;

fn revealing() -> Chain {
    Chain::new().temperature(HEAT).readback(Readback::default().distribution()).dist(0)
}

fn centred(logits: impl Iterator<Item = f32>) -> Vec<f32> {
    let logits: Vec<_> = logits.collect();
    let mean = logits.iter().map(|&logit| f64::from(logit)).sum::<f64>() / logits.len() as f64;
    logits.iter().map(|logit| logit - mean as f32).collect()
}

fn logits(sample: &Sample) -> Vec<f32> {
    centred(sample.distribution().unwrap().iter().map(|p| p.ln() * HEAT))
}

fn last_logits(ctx: &mut Context, batch: &Batch) -> Vec<f32> {
    logits(decode_sample(ctx, batch, &revealing()).unwrap().last().unwrap().as_ref().unwrap())
}

/// The largest difference from llama.cpp's logits after `tokens`.
fn distance_from_peer(path: &Path, peer: &Peer, tokens: &[Token]) -> f32 {
    let model = Llama::load(path, &Device::cpu(), None).unwrap();
    let mut ctx = Context::with_forward(model, &revealing(), params().n_batch(512)).unwrap();
    let ours = last_logits(&mut ctx, Batch::new().prompt(0, tokens));
    distance(&ours, &centred(peer.logits(tokens).into_iter()))
}

#[test]
fn tiny_logits_agree_with_llama_cpp() {
    let peer = Peer::load(&tiny_path());
    for len in [1, 7, 300] {
        let distance = distance_from_peer(&tiny_path(), &peer, &Vec::from_iter(5..5 + len));
        assert!(distance < 0.01, "{len} tokens: {distance}");
    }
}

#[test]
fn smollm2_has_llama_cpps_logits_and_greedy_text() {
    let path = smollm2(Size::M135, Quant::Q8_0);
    let (theirs, chain) = (Model::load(&path).unwrap(), Chain::new().greedy());
    let prompt = theirs.tokenize("The lighthouse keeper climbed the stairs, and at the top he").unwrap();
    let distance = distance_from_peer(&path, &Peer::load(&path), &prompt);
    println!("the logits differ by {distance}");
    assert!(distance < 0.01, "{distance}");

    let ours = Llama::load(&path, &Device::cpu(), None).unwrap();
    let contexts = [Context::with_forward(ours, &chain, params()), Context::new(&theirs, &chain, params())];
    let [ours, expected] = contexts.map(|ctx| {
        let tokens = single_steps(&mut ctx.unwrap(), Batch::new().prompt(0, &prompt), &chain, 48, &[]);
        theirs.vocabulary().text(&tokens[0])
    });
    assert_eq!(ours, expected);
    assert!(ours.split_whitespace().count() > 20, "{ours}");
}

#[test]
fn forks_trees_and_reused_cells_give_the_logits_of_a_lone_sequence() {
    let mut alone = tiny(&Device::cpu(), &revealing(), params());
    let mut ctx = tiny(&Device::cpu(), &revealing(), params().n_seq_max(3).n_sampling_outputs_max(4));
    let mut check = |sample: &Sample, history: &[Token]| {
        alone.clear(0).unwrap();
        let distance = distance(&logits(sample), &last_logits(&mut alone, Batch::new().prompt(0, history)));
        assert!(distance < 0.05, "{history:?}: {distance}");
    };

    // Sequence 2 leaves a hole before the others' cells.
    decode_sample(&mut ctx, Batch::new().prefill(2, &[9, 8, 7]).prefill(0, &[10, 11]), &revealing()).unwrap();
    ctx.truncate(2, 1).unwrap();
    ctx.fork(0, 1).unwrap();
    let mut tree = Batch::new();
    tree.add(12, &[0, 1], Role::Output, true).draft(&[0], 13).draft(&[1], 14).push(2, 20);
    let outputs = decode_sample(&mut ctx, &tree, &revealing()).unwrap();
    let histories: [&[Token]; 4] = [&[10, 11, 12], &[10, 11, 12, 13], &[10, 11, 12, 14], &[9, 20]];
    outputs.iter().zip(histories).for_each(|(sample, history)| check(sample.as_ref().unwrap(), history));

    // Cells that were shared outlive the sequence that wrote them.
    ctx.clear(0).unwrap();
    let outputs =
        decode_sample(&mut ctx, Batch::new().prefill(0, &[1; 9]).push(1, 15), &revealing()).unwrap();
    check(outputs[0].as_ref().unwrap(), &[10, 11, 12, 14, 15]);
}

#[test]
fn a_full_cache_changes_nothing_and_can_be_retried() {
    let chain = Chain::new().greedy();
    let mut ctx = tiny(&Device::cpu(), &chain, params().n_ctx(8).n_seq_max(2));
    decode_sample(&mut ctx, Batch::new().prompt(0, &[5; 6]), &chain).unwrap();
    let mut batch = Batch::new();
    batch.prompt(1, &[6; 3]);
    assert!(matches!(decode_sample(&mut ctx, &batch, &chain), Err(Error::CacheFull)));
    assert!(ctx.history(1).unwrap().is_empty());
    ctx.truncate(0, 5).unwrap();
    decode_sample(&mut ctx, &batch, &chain).unwrap();
}

#[test]
fn one_graph_holds_the_model_and_the_samplers() {
    let chain = Chain::new().top_k(40).top_p(0.95).temperature(0.8).dist(42);
    let mut ctx = tiny(&Device::cpu(), &chain, params().n_seq_max(4));
    insta::assert_snapshot!(ctx.dump(DumpFormat::Text).unwrap());
}

fn with_vocabulary() -> Llama {
    let vocabulary = Model::load(tiny_path()).unwrap().vocabulary().clone();
    Llama::load(&tiny_path(), &Device::cpu(), Some(vocabulary)).unwrap()
}

#[test]
fn a_grammar_constrains_it() {
    let chain = Chain::new().dist(1);
    let ctx = Context::with_forward(with_vocabulary(), &chain.clone().constrained(), params()).unwrap();
    let grammars = GrammarCache::new(ctx.vocabulary().unwrap(), 1).unwrap();
    let matcher = grammars.checkout(&Grammar::regex("id=[0-9]{6};").unwrap()).unwrap();
    let request = Request::new([300, 301], chain).constraint(matcher).max_tokens(32);
    let text = Generator::new(ctx).complete(request).unwrap().remove(0).text;
    let digits = text.strip_prefix("id=").and_then(|text| text.strip_suffix(';'));
    assert!(digits.is_some_and(|digits| digits.len() == 6 && digits.parse::<u32>().is_ok()), "{text}");
}

#[test]
fn speculation_leaves_its_tokens_as_they_are() {
    let chain = Chain::new().temperature(0.7).dist(3);
    let request = || Request::new([300, 301, 302], chain.clone()).max_tokens(40);
    let plain = Generator::new(tiny(&Device::cpu(), &chain, params())).complete(request()).unwrap().remove(0);
    for branches in [1, 3] {
        let speculation = Speculation::default().max_tokens(5).branches(branches).fixed(true);
        let target = tiny(&Device::cpu(), &chain, speculation.target_params(params(), 1));
        let draft =
            tiny(&Device::cpu(), speculation.draft_layout(&chain), speculation.draft_params(params(), 1));
        let mut generator = Generator::speculative(target, ModelDrafter::new(draft), speculation).unwrap();
        let completion = generator.complete(request()).unwrap().remove(0);
        assert_eq!(completion.tokens, plain.tokens);
        assert!(completion.finish.stats.accepted >= 15, "{:?}", completion.finish.stats);
        assert_eq!(generator.context().stats().replans, 0);
    }
}
