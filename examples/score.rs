//! The perplexity of a text, and the probabilities of some choices after a prompt.
//!
//! `cargo run --release --example score`

use ggml_sampler::generate::{Generator, Scoring};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Context, ContextParams, Layout, Model, Result};

fn main() -> Result<()> {
    let source: ModelSource = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
    let model = Model::load(source.resolve(|_| ())?)?;
    // Each scored token takes an output row, so a pass should have many.
    let params = ContextParams::default().n_seq_max(4).n_sampling_outputs_max(256);
    let mut generator = Generator::new(Context::new(&model, Layout::default().scoring(0), params)?);

    let text = model.tokenize("The quick brown fox jumps over the lazy dog.")?;
    println!("perplexity: {:.1}", generator.score(Scoring::text(text))?[0].perplexity());

    let cities = [" Paris", " Lyon", " Berlin"];
    let choices = cities.iter().map(|city| model.vocabulary().tokenize(city)).collect::<Result<Vec<_>>>()?;
    let scoring = Scoring::choices(model.tokenize("The capital of France is")?, choices);
    for (city, scores) in cities.iter().zip(generator.score(scoring)?) {
        println!("{city}: {:.4}", scores.logprob().exp());
    }
    Ok(())
}
