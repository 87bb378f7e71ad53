//! Generation on a CPU that computes only the logits that can win, and draws the same tokens.
//!
//! `cargo run --release --example screen`

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Device, Model, ModelParams, Result, Screen};

fn main() -> Result<()> {
    let source: ModelSource = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
    let model = Model::load_with(source.resolve(|_| ())?, ModelParams::default().devices([Device::cpu()]))?;
    let chain = Chain::new().top_k(40).temperature(0.8).dist(42);

    for screen in [Screen::Off, Screen::On] {
        let mut generator =
            Generator::new(Context::new(&model, &chain, ContextParams::default().screen(screen))?);
        let request = Request::new(model.tokenize("The lighthouse keeper")?, chain.clone()).max_tokens(24);
        let text = generator.complete(request)?.remove(0).text;
        println!("{screen:?}: {text:?}, from {} logits", generator.context().stats().head_rows);
    }
    Ok(())
}
