//! A story that each run takes further, from a file that holds its cache.
//!
//! `cargo run --release --example saved_sequence -- story.seq`

use std::path::PathBuf;

use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Batch, Chain, Context, ContextParams, Model, decode_sample};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = PathBuf::from(std::env::args().nth(1).ok_or("give the path of a file to keep the story in")?);
    let source: ModelSource = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
    let model = Model::load(source.resolve(|_| ())?)?;
    let chain = Chain::new().top_k(40).temperature(0.8).dist(42);
    let mut ctx = Context::new(&model, &chain, ContextParams::default())?;

    // The token that was drawn last is not yet in the cache, so it is saved beside it.
    let mut batch = Batch::new();
    if file.exists() {
        batch.push(0, *ctx.load(0, &file)?.first().ok_or("the file holds no token to go on from")?);
    } else {
        batch.prompt(0, &model.tokenize("The lighthouse keeper")?);
    }
    let mut tokens = Vec::new();
    for _ in 0..16 {
        let token = decode_sample(&mut ctx, &batch, &chain)?.token(0)?;
        tokens.push(token);
        batch.clear().push(0, token);
    }
    ctx.save(0, &tokens[tokens.len() - 1..], &file)?;
    println!("{:?}", model.vocabulary().text(&tokens));
    Ok(())
}
