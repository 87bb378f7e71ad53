//! A model of your own: `llama.rs` is a whole Llama decoder, and `cells.rs` manages its KV cache.
//!
//!     cargo run --release --example own_model -- -p "The lighthouse keeper"
//!     cargo run --release --example own_model -- --time

mod cells;
mod llama;
mod timing;

use std::io::Write;

use clap::Parser;
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Model, decode_sample_n};
use llama::Llama;

/// Tokens that are drawn for each wait on the device.
const QUEUED: usize = 8;

#[derive(Parser)]
struct Args {
    /// A Llama GGUF, or a Hugging Face repository.
    #[arg(short, long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")]
    model: ModelSource,
    #[arg(short, long, default_value = "The lighthouse keeper")]
    prompt: String,
    /// The most tokens to generate.
    #[arg(short, default_value_t = 64)]
    n: usize,
    #[arg(short, long, default_value_t = 2)]
    threads: usize,
    #[arg(long, default_value = "CPU")]
    device: String,
    /// Time this decoder beside llama.cpp's, on the CPU.
    #[arg(long, conflicts_with_all = ["device", "prompt"])]
    time: bool,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Args::parse();
    let path = args.model.resolve(|_| ())?;
    let params = ContextParams::default().n_ctx(2048).n_batch(512).threads(args.threads);
    if args.time {
        return Ok(timing::compare(&path, params, args.n)?);
    }

    // llama.cpp only lends its tokenizer.
    let tokenizer = Model::load(&path)?;
    let (prompt, vocabulary) = (tokenizer.tokenize(&args.prompt)?, tokenizer.vocabulary());
    let model = Llama::load(&path, &Device::by_name(&args.device)?, Some(vocabulary.clone()))?;
    let chain = Chain::new().top_k(40).top_p(0.95).temperature(0.8).dist(42);
    let mut ctx = Context::with_forward(model, &chain, params)?;

    let mut out = std::io::stdout();
    write!(out, "{}", args.prompt)?;
    let (mut batch, mut left) = (Batch::new(), args.n);
    batch.prompt(0, &prompt);
    while left > 0 {
        let mut run = decode_sample_n(&mut ctx, &batch, &chain, left.min(QUEUED), vocabulary.end_tokens())?;
        for sample in run.samples.remove(0) {
            let token = sample?.token;
            if vocabulary.is_end(token) {
                return Ok(writeln!(out)?);
            }
            out.write_all(vocabulary.bytes(token).unwrap_or_default())?;
            // The last token of a run is the next run's input.
            batch.clear().push(0, token);
            left -= 1;
        }
        out.flush()?;
    }
    Ok(writeln!(out)?)
}
