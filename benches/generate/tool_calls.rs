//! N-gram drafts for requests that give similar tool calls, with and without the outputs of earlier ones.

use ggml_sampler::generate::{NgramDrafter, Request, Speculation};
use ggml_sampler::{Chain, TokenizeFlags};
use testkit::{Quant, Size};

use crate::Result;
use crate::race::{Ours, Runner, Score, race};
use crate::workload::*;

const MAX_TOKENS: usize = 96;
const N_SHARED: usize = 1 << 16;

/// The tools, and the form of a call that SmolLM2 was trained on.
const SYSTEM: &str = r#"You are a travel assistant. Answer by calling these tools:
<tools>[{"name": "get_forecast", "description": "The weather in a city", "parameters": {"city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"enum": ["celsius", "fahrenheit"]}}},
{"name": "search_trains", "description": "Trains between two cities", "parameters": {"origin": {"type": "string"}, "destination": {"type": "string"}, "passengers": {"type": "integer"}, "travel_class": {"enum": ["first", "second"]}}},
{"name": "book_hotel", "description": "Reserves a room", "parameters": {"city": {"type": "string"}, "nights": {"type": "integer"}, "guests": {"type": "integer"}, "breakfast": {"type": "boolean"}}}]</tools>

Write nothing but the call, in this form:
<tool_call>[{"name": "tool_name", "arguments": {"parameter": "value"}}]</tool_call>"#;

pub const QUESTIONS: [&str; 20] = [
    "What will the weather be in Oslo over the next 3 days, in celsius?",
    "Find a train from Paris to Lyon for 2 people, in second class.",
    "Book a hotel in Rome for 4 nights and 2 guests, with breakfast.",
    "Give me a 5 day forecast for Chicago in fahrenheit.",
    "I need a first class train from Berlin to Prague, just for me.",
    "Reserve a room in Lisbon for one guest and 2 nights, no breakfast.",
    "Will it rain in Dublin in the next 2 days? Use celsius.",
    "Three of us want to go from Madrid to Seville by train, second class.",
    "We are 4 guests and need a hotel in Vienna for 3 nights, with breakfast.",
    "How warm will Cairo be for the next 7 days, in celsius?",
    "Look for trains from Zurich to Milan, 2 passengers, first class.",
    "Get me a hotel in Tokyo for 6 nights, 1 guest, breakfast included.",
    "Forecast for Denver, 1 day, fahrenheit.",
    "Is there a second class train from London to York for 5 passengers?",
    "Book 2 nights in Athens for 3 guests, without breakfast.",
    "Tell me the weather in Helsinki for 4 days, in celsius.",
    "Search first class trains from Brussels to Amsterdam for 4 people.",
    "I want a room in Boston for 5 nights for 2 guests, and no breakfast.",
    "Check the 10 day forecast for Miami in fahrenheit.",
    "Find one second class ticket from Warsaw to Krakow.",
];

pub fn run() -> Result {
    let model = load(Size::B1_7, Quant::Q8_0)?;
    let chain = |seed| usual(Chain::new(), 0.8, seed);
    let mut ways = vec![("none".to_owned(), plain(&model, &chain(0))?)];
    for (length, is_fixed) in [("fixed", true), ("adaptive", false)] {
        for (source, n_shared) in [("own text", 0), ("shared outputs", N_SHARED)] {
            let drafter = NgramDrafter::default().share_outputs(n_shared);
            let generator = speculative(&model, &chain(0), drafter, Speculation::default().fixed(is_fixed))?;
            ways.push((format!("{source}, {length}"), generator));
        }
    }

    let (mut scores, mut passes) = (vec![Score::default(); ways.len()], vec![0; ways.len()]);
    for (seed, question) in (0..).zip(QUESTIONS) {
        let system = format!("<|im_start|>system\n{SYSTEM}<|im_end|>\n");
        let mut prompt = model.tokenize_with(&system, TokenizeFlags::PARSE_SPECIAL)?;
        prompt.extend(tokenize(&model, (question, ""))?);
        let request = || [Request::new(&prompt[..], chain(seed)).max_tokens(MAX_TOKENS)];
        let runners = ways.iter_mut().map(|(_, generator)| Ours::new(generator, request()));
        let mut runners = runners.collect::<Result<Vec<_>>>()?;
        race(&mut runners.iter_mut().map(|ours| ours as &mut dyn Runner).collect::<Vec<_>>(), &mut scores)?;
        for (passes, runner) in passes.iter_mut().zip(&runners) {
            *passes += runner.stats().forward_passes;
        }
    }

    println!("| N-grams | Tokens | Passes | Tokens per pass | Speed-up |\n|---|--:|--:|--:|--:|");
    for (((name, _), score), passes) in ways.iter().zip(&scores).zip(passes) {
        let tokens = score.first.tokens + score.rest.tokens;
        let (per_pass, speed_up) = (tokens as f64 / passes as f64, score.rate() / scores[0].rate());
        println!("| {name} | {tokens} | {passes} | {per_pass:.2} | {speed_up:.3} |");
    }
    Ok(())
}
