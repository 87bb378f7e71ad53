//! A seed that gives the same text alone and in a batch with other samples.
//!
//! `cargo run --release --example reproducible`

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Device, Model, ModelParams, Result};

fn main() -> Result<()> {
    let source: ModelSource = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
    let model = Model::load_with(source.resolve(|_| ())?, ModelParams::default().devices([Device::cpu()]))?;
    let chain = Chain::new().top_p(0.95).dist(42);

    for n_samples in [1, 4] {
        let params = ContextParams::default().reproducible(true).n_seq_max(n_samples);
        let mut generator = Generator::new(Context::new(&model, &chain, params)?);
        let request = Request::new(model.tokenize("The lighthouse keeper")?, chain.clone());
        let samples = generator.complete(request.n(n_samples).max_tokens(24))?;
        println!("the first of {n_samples}: {:?}", samples[0].text);
    }
    Ok(())
}
