//! Whether required calls validate at a high temperature, and what a turn's constraint costs.

use ggml_sampler::Chain;
use ggml_sampler::chat::{ChatTemplate, Conversation, Message, Tool, ToolChoice};
use ggml_sampler::constraint::GrammarCache;
use ggml_sampler::generate::{FinishReason, Request};
use serde_json::json;
use testkit::{Quant, Size};

use crate::Result;
use crate::race::{Ours, Score, race};
use crate::tool_calls::QUESTIONS;
use crate::workload::*;

const N_CALLS: usize = 100;
const MAX_TOKENS: usize = 256;
/// About as long as a call is.
const FREE_TOKENS: usize = 56;

fn tools() -> Vec<Tool> {
    let tool = |name, description, properties, required: &[&str]| {
        Tool::new(
            name,
            description,
            json!({"type": "object", "properties": properties, "required": required}),
        )
    };
    let (text, count) = (json!({"type": "string"}), json!({"type": "integer", "minimum": 1, "maximum": 14}));
    let forecast = json!({"city": text, "days": count, "unit": {"enum": ["celsius", "fahrenheit"]}});
    let trains = json!({"origin": text, "destination": text, "date": {"type": "string", "format": "date"}});
    let guests = json!({"type": "array", "items": text, "maxItems": 4});
    let hotel = json!({"city": text, "nights": count, "guests": guests, "breakfast": {"type": "boolean"}});
    vec![
        tool("get_forecast", "The weather in a city.", forecast, &["city", "days"]),
        tool("search_trains", "Trains between two cities.", trains, &["origin", "destination"]),
        tool("book_hotel", "Reserves a room.", hotel, &["city", "nights"]),
    ]
}

pub fn run() -> Result {
    let model = load(Size::M135, Quant::Q8_0)?;
    let (template, grammars) = (ChatTemplate::of(&model)?, GrammarCache::new(model.vocabulary(), 2)?);
    let turn = |seed: u64, tool_choice| {
        let mut conversation = Conversation::new([Message::user(QUESTIONS[seed as usize % QUESTIONS.len()])]);
        (conversation.tools, conversation.tool_choice, conversation.parallel_tool_calls) =
            (tools(), tool_choice, false);
        template.turn(&conversation, &grammars)
    };
    let hot = |first: Chain, seed| first.temperature(1.2).dist(seed);

    let mut generator = plain(&model, &hot(Chain::new(), 0).constrained())?;
    let (mut n_finished, mut n_valid, mut seed) = (0, 0, 0);
    while n_finished < N_CALLS {
        let request =
            turn(seed, ToolChoice::Required)?.request(hot(Chain::new(), seed)).max_tokens(MAX_TOKENS);
        let answer = generator.complete(request)?.remove(0);
        seed += 1;
        if answer.finish.reason != FinishReason::Length {
            let call = answer.tool_calls.first().ok_or("a turn ended without a call")?;
            let schema = tools()
                .iter()
                .find(|tool| tool.name() == call.name)
                .and_then(|tool| tool.parameters().cloned());
            let arguments = serde_json::from_str(&call.arguments).ok();
            n_finished += 1;
            n_valid += usize::from(
                schema.zip(arguments).is_some_and(|(schema, value)| jsonschema::is_valid(&schema, &value)),
            );
        }
    }
    println!(
        "{n_valid} of {n_finished} finished calls validate, from {seed} turns of up to {MAX_TOKENS} tokens.\n"
    );

    let layouts =
        [hot(endless(&model), 0), hot(Chain::new(), 0).constrained(), hot(endless(&model), 0).constrained()];
    let [a, b, c, d] = &mut [
        plain(&model, &layouts[0])?,
        plain(&model, &layouts[1])?,
        generator,
        plain(&model, &layouts[2])?,
    ];
    let mut scores = [Score::default(); 4];
    for seed in 0..40 {
        let (required, auto) = (turn(seed, ToolChoice::Required)?, turn(seed, ToolChoice::Auto)?);
        let call =
            |jump| [required.request(hot(Chain::new(), seed)).max_tokens(FREE_TOKENS).jump_forward(jump)];
        let text = hot(endless(&model), seed);
        race(
            &mut [
                &mut Ours::new(a, [Request::new(auto.prompt(), text.clone()).max_tokens(FREE_TOKENS)])?,
                &mut Ours::new(b, call(false))?,
                &mut Ours::new(c, call(true))?,
                &mut Ours::new(d, [auto.request(text).max_tokens(FREE_TOKENS)])?,
            ],
            &mut scores,
        )?;
    }
    println!("| Decoding | Tokens | Tokens/s | Of unconstrained |\n|---|--:|--:|--:|");
    for (name, score) in ["unconstrained", "required", "required, jump-forward", "auto"].iter().zip(scores) {
        let share = 100.0 * score.rate() / scores[0].rate();
        println!("| {name} | {} | {:.1} | {share:.1}% |", score.rest.tokens, score.rate());
    }
    Ok(())
}
