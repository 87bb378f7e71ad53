//! What a sequence may hold besides text, and how it outlasts its context: adapters, images, files and shifts.

mod adapters;
mod chats;
mod images;
mod pictures;
mod saved;
mod shifts;
mod turns;

use std::collections::BTreeMap;
use std::path::Path;

use ggml_sampler::generate::{Generator, Request, RequestStats};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Model, ModelParams, Prompt, Readback, Result, Token,
    decode_sample,
};

fn load(path: &Path) -> Model {
    Model::load_with(path, ModelParams::default().devices([Device::cpu()])).unwrap()
}

fn params() -> ContextParams {
    ContextParams::default().n_ctx(512).threads(1).reproducible(true)
}

fn text(seed: u64, len: usize) -> Vec<Token> {
    let mut state = seed;
    (0..len).map(|_| 300 + (testkit::uniform(&mut state) * 700.0) as Token).collect()
}

/// A chain that never ends its output.
fn endless(seed: u64) -> Chain {
    Chain::new().logit_bias([0, 2].map(|end| (end, f32::NEG_INFINITY))).top_k(40).dist(seed)
}

/// Every token's probability, which shows every logit.
fn telling() -> Chain {
    Chain::new().dist(0).readback(Readback::default().distribution())
}

/// The log-probabilities after one more token in a sequence.
fn after(ctx: &mut Context, seq: usize, token: Token) -> Vec<f32> {
    let outputs = decode_sample(ctx, Batch::new().push(seq, token), &telling()).unwrap();
    outputs[0].as_ref().unwrap().distribution().unwrap().iter().map(|p| p.ln()).collect()
}

/// The log-probabilities after a prompt, in sequence 0.
fn after_prompt(ctx: &mut Context, prompt: impl Into<Prompt>) -> Vec<f32> {
    let prompt = prompt.into();
    ctx.prefill(0, &prompt).unwrap();
    after(ctx, 0, *prompt.tokens().last().unwrap())
}

/// The largest difference between two rows, once each has had its mean taken off.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    let differences: Vec<_> = a.iter().zip(b).map(|(a, b)| a - b).collect();
    let mean = differences.iter().sum::<f32>() / a.len() as f32;
    assert!(mean.is_finite() && a.len() == b.len());
    differences.iter().map(|difference| (difference - mean).abs()).fold(0.0, f32::max)
}

/// Submits the requests together, and returns each sample's tokens and statistics in order.
fn serve(
    generator: &mut Generator,
    requests: impl IntoIterator<Item = Request>,
) -> Vec<(Vec<Token>, RequestStats)> {
    requests.into_iter().for_each(|request| _ = generator.submit(request).unwrap());
    let mut samples = BTreeMap::<_, (Vec<_>, _)>::new();
    while !generator.is_idle() {
        for event in generator.step().into_iter().map(Result::unwrap) {
            let sample = samples.entry((event.request, event.index)).or_default();
            sample.0.extend(event.tokens);
            sample.1 = event.finish.map(|finish| finish.stats).unwrap_or_default();
        }
    }
    samples.into_values().collect()
}

/// The tokens of each sample of a request that has a context to itself.
fn alone(model: &Model, chain: &Chain, params: ContextParams, request: &Request) -> Vec<Vec<Token>> {
    let mut generator = Generator::new(Context::new(model, chain, params).unwrap());
    serve(&mut generator, [request.clone()]).into_iter().map(|(tokens, _)| tokens).collect()
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, expected: &str) {
    let error = result.err().unwrap_or_else(|| panic!("expected an error with {expected:?}")).to_string();
    assert!(error.contains(expected), "expected {expected:?} in: {error}");
}
