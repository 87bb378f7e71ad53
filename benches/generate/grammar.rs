//! What a JSON Schema costs, and what jump-forward wins back.

use ggml_sampler::Chain;
use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::Request;
use serde_json::{Map, json};
use testkit::{Quant, Size};

use crate::Result;
use crate::peer::Peer;
use crate::race::{Ours, Score, race};
use crate::workload::*;

pub const PROMPT: Prompt = (
    "Describe this employee in JSON: Maria Keller, 41, is a full-time structural engineer in the bridges \
     department in Zurich, Switzerland. She has worked there for 12 years. Her email is maria@example.com.",
    "",
);

const FIELDS: [(&str, &str); 10] = [
    ("first_name", "string"),
    ("last_name", "string"),
    ("age", "integer"),
    ("job_title", "string"),
    ("department", "string"),
    ("city", "string"),
    ("country", "string"),
    ("years_of_service", "integer"),
    ("email_address", "string"),
    ("is_full_time", "boolean"),
];

pub fn schema() -> serde_json::Value {
    let properties: Map<_, _> =
        FIELDS.iter().map(|&(name, kind)| (name.into(), json!({"type": kind}))).collect();
    let required = FIELDS.map(|(name, _)| name);
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

/// The same language, for llama.cpp.
pub fn gbnf() -> String {
    let members = FIELDS.map(|(name, kind)| format!(r#""\"{name}\": " {kind}"#)).join(r#" ", " "#);
    let values = r#"
string ::= "\"" ([^"\\\x00-\x1f\x7f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
integer ::= "-"? ("0" | [1-9] [0-9]*)
boolean ::= "true" | "false"
"#;
    format!(r#"root ::= "{{" {members} "}}"{values}"#)
}

pub fn run() -> Result {
    // About as long as the objects are.
    const UNCONSTRAINED_TOKENS: usize = 96;
    const MAX_TOKENS: usize = 200;

    let model = load(Size::M360, Quant::Q8_0)?;
    let prompt = [tokenize(&model, PROMPT)?];
    let (grammars, grammar) = (GrammarCache::new(model.vocabulary(), 1)?, Grammar::json_schema(&schema())?);
    let free = |seed| usual(endless(&model), 0.8, seed);
    let masked = |seed| usual(Chain::new().bitmask(), 0.8, seed);
    let mut generators = [plain(&model, &free(0))?, plain(&model, &masked(0))?, plain(&model, &masked(0))?];

    let mut scores = [Score::default(); 5];
    for seed in 0..3 {
        let constrained = |jump| -> Result<_> {
            let request =
                Request::new(&prompt[0][..], masked(seed)).max_tokens(MAX_TOKENS).jump_forward(jump);
            Ok([request.constraint(grammars.checkout(&grammar)?)])
        };
        let unconstrained = Request::new(&prompt[0][..], free(seed)).max_tokens(UNCONSTRAINED_TOKENS);
        let [a, b, c] = &mut generators;
        race(
            &mut [
                &mut Ours::new(a, [unconstrained])?,
                &mut Ours::new(b, constrained(false)?)?,
                &mut Ours::new(c, constrained(true)?)?,
                &mut Peer::new(&model, &prompt, Sampling::Default, UNCONSTRAINED_TOKENS, seed as u32, None)?,
                &mut Peer::new(&model, &prompt, Sampling::Default, MAX_TOKENS, seed as u32, Some(&gbnf()))?,
            ],
            &mut scores,
        )?;
    }

    let names =
        ["unconstrained", "schema", "schema, jump-forward", "llama.cpp, unconstrained", "llama.cpp, grammar"];
    println!("| Decoding | Tokens | Tokens/s | Of our unconstrained |\n|---|---|---|---|");
    for (name, score) in names.iter().zip(scores) {
        let share = 100.0 * score.rate() / scores[0].rate();
        println!("| {name} | {} | {:.1} | {share:.1}% |", score.rest.tokens, score.rate());
    }
    Ok(())
}
