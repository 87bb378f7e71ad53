//! Chains, layouts and contexts, on logits that the tests supply.

mod custom;
mod draws;
mod errors;
mod graphs;
mod state_machine;

use ggml_sampler::{Context, ContextParams, Device, Layout, Logits, Token};
use testkit::compare;

/// Logits that depend on nothing but the history.
fn script(history: &[Token], logits: &mut [f32]) {
    let seed = history.iter().fold(7u64, |seed, &token| seed.wrapping_mul(31).wrapping_add(token.into()));
    let mut random = compare::Random(seed);
    logits.fill_with(|| 4.0 * random.uniform());
}

fn scripted(layout: impl Into<Layout>, n_vocab: usize, params: ContextParams) -> Context {
    Context::with_forward(Logits::scripted(&Device::cpu(), n_vocab, script), layout, params.threads(1))
        .unwrap()
}
