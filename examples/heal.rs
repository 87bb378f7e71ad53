//! A prompt that ends inside a word, with and without token healing.
//!
//! `cargo run --release --example heal`

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Layout, Model, Result};

fn main() -> Result<()> {
    let source: ModelSource = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
    let model = Model::load(source.resolve(|_| ())?)?;
    let chain = Chain::new().greedy();
    let layout = Layout::from(&chain).healing();
    let mut generator = Generator::new(Context::new(&model, layout, ContextParams::default())?);

    let prompt = "The capital of the United Sta";
    for heal in [false, true] {
        let request = Request::new(model.tokenize(prompt)?, chain.clone()).heal(heal).max_tokens(8);
        println!("heal({heal}): {prompt}|{}", generator.complete(request)?[0].text.escape_debug());
    }
    Ok(())
}
