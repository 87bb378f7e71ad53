//! The same request with and without a draft model.
//!
//! `cargo run --release --example speculative [TARGET [DRAFT]]`

use ggml_sampler::chat::Message;
use ggml_sampler::generate::{Generator, ModelDrafter, Request, Speculation};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Model, Result};

fn load(argument: usize, default: &str) -> Result<Model> {
    let name = std::env::args().nth(argument).unwrap_or(default.into());
    Model::load(name.parse::<ModelSource>()?.resolve(|_| ())?)
}

fn main() -> Result<()> {
    let target = load(1, "HuggingFaceTB/SmolLM2-360M-Instruct")?;
    let draft = load(2, "HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let chain = Chain::new().top_k(40).temperature(0.8).dist(42);
    let params = ContextParams::default().n_ctx(1024);
    let prompt = target.chat(&[Message::user("Write a Python function that merges two sorted lists.")])?;
    let request = || Request::new(prompt.clone(), chain.clone()).max_tokens(96);

    let plain = Generator::new(Context::new(&target, &chain, params.clone())?).complete(request())?.remove(0);

    // Fixed, so that there are drafts to count even on a machine where they do not pay.
    let speculation = Speculation::default().max_tokens(3).fixed(true);
    let draft =
        Context::new(&draft, speculation.draft_layout(&chain), speculation.draft_params(params.clone(), 1))?;
    let target = Context::new(&target, &chain, speculation.target_params(params, 1))?;
    let drafted =
        Generator::speculative(target, ModelDrafter::new(draft), speculation)?.complete(request())?.remove(0);

    drafted.text.lines().for_each(|line| println!("{}", line.replace(char::is_control, " ")));
    let stats = &drafted.finish.stats;
    println!("\n{} of {} draft tokens accepted", stats.accepted, stats.drafted);
    for (depth, at) in (1..).zip(&stats.depths) {
        println!("  at depth {depth}: {} of {}", at.accepted, at.drafts);
    }
    println!("{:.2} tokens per target pass", stats.tokens_per_pass());
    println!("{:.2?}, against {:.2?} without drafts", stats.elapsed, plain.finish.stats.elapsed);
    match drafted.tokens.iter().zip(&plain.tokens).position(|(a, b)| a != b) {
        None => println!("The tokens are the same."),
        Some(i) => println!("The tokens differ from number {i} on: wider batches round differently."),
    }
    Ok(())
}
