//! Requests with different parameters come and go in three slots, and share one graph.
//!
//! `cargo run --release --example serve_slots [MODEL]`

use std::collections::HashMap;

use ggml_sampler::chat::Message;
use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{Chain, Context, ContextParams, Layout, Model};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let model = Model::load(name.parse::<ModelSource>()?.resolve(|_| ())?)?;

    let exact = Chain::new().temperature(0.0).dist(0);
    let varied = Chain::new().top_k(40).top_p(0.95).temperature(0.9).dist(1);
    let fresh = Chain::new()
        .penalties(Penalties { frequency: 0.5, ..Penalties::default() })
        .min_p(0.1)
        .temperature(0.7)
        .dist(2);
    let layout = Layout::covering([&exact.clone().constrained(), &varied, &fresh]);
    let mut generator = Generator::new(Context::new(&model, layout, ContextParams::default().n_seq_max(3))?);

    let ask = |question: &str, chain: &Chain| {
        model
            .chat(&[Message::user(question)])
            .map(|prompt| Request::new(prompt, chain.clone()).max_tokens(40))
    };
    let yes_or_no = GrammarCache::new(model.vocabulary(), 8)?.checkout(&Grammar::choice(["Yes", "No"])?)?;
    let endless = generator.submit(ask("Tell me a long story.", &varied)?.max_tokens(1000))?;
    let mut arrivals = vec![
        ask("What is the capital of France?", &exact)?,
        ask("Suggest a name for a sailing boat.", &varied)?.n(2).stop(["\n"]),
        ask("Is the sea salty?", &exact)?.constraint(yes_or_no),
        ask("List some fruits.", &fresh)?,
    ]
    .into_iter();

    let mut texts = HashMap::<_, String>::new();
    for step in 0.. {
        if let Some(request) = (step % 4 == 0).then(|| arrivals.next()).flatten() {
            println!("{step:3}  request {} arrives", generator.submit(request)?);
        }
        if step == 20 && generator.cancel(endless) {
            println!(
                "{step:3}  request {endless} hangs up after {:?}",
                texts.remove(&(endless, 0)).unwrap_or_default()
            );
        }
        for report in generator.step() {
            match report {
                Ok(event) => {
                    let (request, index) = (event.request, event.index);
                    let text = texts.entry((request, index)).or_default();
                    *text += &event.text;
                    if let Some(finish) = event.finish {
                        let (reason, cached) = (finish.reason, finish.stats.cached_tokens);
                        println!(
                            "{step:3}  request {request}.{index} ends ({reason:?}, {cached} cached): {text:?}"
                        );
                    }
                }
                Err(failure) => println!("{step:3}  {failure}"),
            }
        }
        if generator.is_idle() && arrivals.len() == 0 {
            break;
        }
    }
    Ok(())
}
