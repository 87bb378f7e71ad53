//! One prompt without a LoRA adapter, with it, and with it at half strength, in one context.
//!
//! `cargo run --release --example adapters -- MODEL.gguf ADAPTER.gguf`

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::{Adapter, Adapters, Chain, Context, ContextParams, Model};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |n| std::env::args().nth(n).ok_or("give the paths of a model and of an adapter for it");
    let model = Model::load(argument(1)?)?;
    let adapter = Adapter::load(&model, argument(2)?)?;
    let chain = Chain::new().greedy();
    let mut generator = Generator::new(Context::new(&model, &chain, ContextParams::default())?);

    for (name, adapters) in [
        ("without", Adapters::none()),
        ("with", Adapters::from(&adapter)),
        ("half", Adapters::none().with(&adapter, 0.5)),
    ] {
        let request = Request::new(model.tokenize("Once upon a time")?, chain.clone()).adapters(adapters);
        println!("{name}: {:?}", generator.complete(request.max_tokens(24))?[0].text);
    }
    Ok(())
}
