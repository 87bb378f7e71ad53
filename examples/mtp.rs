//! Speculation with a model's own multi-token-prediction layer, so that no draft model is needed.
//!
//! `cargo run --release --example mtp -- MODEL.gguf`

use ggml_sampler::generate::{Generator, ModelDrafter, Request, Speculation};
use ggml_sampler::{Chain, Context, ContextParams, Model, ModelParams};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).ok_or("give the path of a GGUF that has a prediction layer")?;
    let model = Model::load_with(path, ModelParams::default().load_mtp(true))?;
    let (chain, speculation) = (Chain::new().greedy(), Speculation::default().max_tokens(3));

    // A model with a recurrent state must be able to take back a whole draft.
    let params = ContextParams::default().n_rs_seq(speculation.get_max_tokens());
    let mut target = Context::new(&model, &chain, speculation.target_params(params.clone(), 1))?;
    let drafter = ModelDrafter::mtp(&model, &mut target, speculation, params)?;
    let mut generator = Generator::speculative(target, drafter, speculation)?;

    let request = Request::new(model.tokenize("def merge(a, b):")?, chain).max_tokens(64);
    let answer = generator.complete(request)?.remove(0);
    println!("{:?}\n[{:.2} tokens a pass]", answer.text, answer.finish.stats.tokens_per_pass());
    Ok(())
}
