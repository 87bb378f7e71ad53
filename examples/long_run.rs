//! A run that is longer than its context. Whenever the context is full, some of its older tokens are discarded.
//!
//! `cargo run --release --example long_run`

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Model, Result};

fn main() -> Result<()> {
    let source: ModelSource = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
    let model = Model::load(source.resolve(|_| ())?)?;
    let chain = Chain::new().min_tokens(600, model.vocabulary().end_tokens()).top_k(40).dist(42);
    let mut generator = Generator::new(Context::new(&model, &chain, ContextParams::default().n_ctx(256))?);

    let prompt = model.tokenize("The lighthouse keeper")?;
    let n_kept = prompt.len();
    let story =
        generator.complete(Request::new(prompt, chain).context_shift(n_kept).max_tokens(600))?.remove(0);
    println!("{:?}\n[{} tokens, in a context of 256]", story.text, story.tokens.len());
    Ok(())
}
