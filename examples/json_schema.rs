//! Fills a Rust struct from free text. Whatever the model says, it deserializes.
//!
//!     cargo run --release --example json_schema [MODEL]

use std::error::Error;

use ggml_sampler::chat::Message;
use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{FinishReason, Generator, Request};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Model};
use schemars::{JsonSchema, schema_for};
use serde::Deserialize;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "the fields are only printed")]
struct Booking {
    #[schemars(length(max = 40))]
    guest_name: String,
    #[schemars(length(max = 40))]
    city: String,
    nights: u8,
    room: Room,
    wants_breakfast: bool,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Room {
    Single,
    Double,
    Suite,
}

const PROMPT: &str = "Write this hotel booking as JSON: \
    Ada Lovelace would like a double room in Turin for 3 nights, with breakfast.";

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-360M-Instruct".into());
    let model = Model::load(name.parse::<ModelSource>()?.resolve(|_| ())?)?;

    let grammars = GrammarCache::new(model.vocabulary(), 16)?;
    let matcher = grammars.checkout(&Grammar::json_schema(schema_for!(Booking).as_value())?)?;

    let chain = Chain::new().greedy().constrained();
    let mut generator = Generator::new(Context::new(&model, &chain, ContextParams::default())?);
    let request = Request::new(model.chat(&[Message::user(PROMPT)])?, chain).constraint(matcher);
    let answer = generator.complete(request.max_tokens(256))?.remove(0);
    if answer.finish.reason != FinishReason::Stop {
        return Err("the answer was cut off".into());
    }

    println!("{:#?}", serde_json::from_str::<Booking>(&answer.text)?);
    let stats = answer.finish.stats;
    println!(
        "{} tokens in {} passes: the schema forced {}",
        stats.output_tokens, stats.forward_passes, stats.forced
    );
    Ok(())
}
