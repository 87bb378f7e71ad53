//! `SamplingParams`: its JSON, its rules, and the chains that it builds.

mod bodies;
mod errors;
mod orders;

use ggml_sampler::TokenKind::{End, Text};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Logits, SamplingParams, Token, Vocabulary, decode_sample,
};
use serde_json::Value;

fn params(json: &Value) -> SamplingParams {
    SamplingParams::from_json(&json.to_string()).unwrap()
}

fn vocabulary() -> Vocabulary {
    Vocabulary::from_pieces([("a", Text), ("b", Text), (" a", Text), (":", Text), ("</s>", End)])
}

/// The distribution that the graph draws from.
fn probs(chain: Chain, logits: &[f32], prompt: &[Token], generated: &[Token]) -> Vec<f32> {
    let readback = chain.get_readback().distribution();
    let chain = chain.readback(readback);
    let model = Logits::new(&Device::cpu(), logits.len());
    let mut ctx = Context::with_forward(model, &chain, ContextParams::default().threads(1)).unwrap();
    ctx.load_logits(logits).unwrap();
    let mut batch = Batch::new();
    match generated.split_last() {
        Some((&last, rest)) => batch.prefill(0, prompt).extend(0, rest).push(0, last),
        None => batch.prompt(0, prompt),
    };
    decode_sample(&mut ctx, &batch, &chain).unwrap()[0].as_ref().unwrap().distribution().unwrap().to_vec()
}
