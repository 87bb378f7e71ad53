//! A chat in the terminal. Each turn decodes only its new tokens.
//!
//! `cargo run --release --example chat [MODEL]`

use std::io::{Write, stdin, stdout};

use ggml_sampler::chat::Message;
use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Model};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let model = Model::load(name.parse::<ModelSource>()?.resolve(|_| ())?)?;
    let chain = Chain::new().top_k(40).min_p(0.05).temperature(0.7).dist(42);
    let mut generator = Generator::new(Context::new(&model, &chain, ContextParams::default())?);

    let mut messages = Vec::new();
    eprint!("> ");
    for line in stdin().lines() {
        messages.push(Message::user(line?));
        // The whole conversation is the prompt. The generator finds the part that it has cached.
        let request = Request::new(model.chat(&messages)?, chain.clone()).max_tokens(512);
        let mut answer = String::new();
        for event in generator.generate(request)? {
            let event = event?;
            // A model can write escape codes, which must not reach the terminal.
            print!("{}", event.text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', ""));
            stdout().flush()?;
            answer += &event.text;
            if let Some(stats) = event.finish.map(|finish| finish.stats) {
                eprint!(
                    "\n[{} of {} prompt tokens were cached]\n> ",
                    stats.cached_tokens, stats.prompt_tokens
                );
            }
        }
        messages.push(Message::assistant(answer));
    }
    Ok(())
}
