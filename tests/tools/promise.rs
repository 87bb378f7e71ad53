//! Whatever a turn's constraint allows is read as calls that validate, and it never leads into a dead end.

use ggml_sampler::chat::{Tool, ToolChoice, Turn};
use ggml_sampler::generate::FinishReason;
use ggml_sampler::{Error, Token};
use serde_json::{Value, json};
use testkit::random_schemas::Random;

use crate::support::{Bench, Parts, Tags, asking, tools};
use crate::templates;

/// Takes allowed tokens at random, goes back at times, and closes what is open once the turn is long.
/// `None` if it runs on.
fn walk(bench: &Bench, turn: &Turn, sample: &[Token], random: &mut Random) -> Option<(Parts, String)> {
    let vocabulary = bench.model.vocabulary();
    let (mut constraint, mut tokens) = (turn.constraint().unwrap(), Vec::new());
    let patience = random.below(80);
    let shown = |tokens: &[Token]| {
        String::from_utf8_lossy(
            &tokens.iter().flat_map(|&token| vocabulary.bytes(token).unwrap()).copied().collect::<Vec<_>>(),
        )
        .into_owned()
    };
    while tokens.len() < 600 {
        let allowed = bench.allowed(&mut constraint);
        if allowed.iter().any(|&token| vocabulary.is_end(token))
            && (tokens.len() > patience || allowed.iter().all(|&token| vocabulary.is_end(token)))
        {
            let mut reader = turn.reader().unwrap();
            let mut deltas: Vec<_> = tokens.iter().map(|&token| reader.push(token)).collect();
            deltas.push(reader.finish(FinishReason::Stop));
            let mut calls = deltas.iter().flat_map(|delta| &delta.tool_calls);
            assert!(calls.next_back().is_none_or(|last| last.is_complete), "{}", shown(&tokens));
            return Some((Parts::join(deltas), shown(&tokens)));
        }
        // Free text would never spell a marker by chance, so stretches of a real turn are tried too.
        let start = random.below(sample.len());
        let stretch = match random.below(if tokens.len() > patience { 12 } else { 3 }) {
            0 => vec![random.pick(&allowed)],
            _ => sample[start..].iter().copied().take(1 + random.below(40)).collect(),
        };
        let before = tokens.len();
        for token in stretch.into_iter().take_while(|&token| !vocabulary.is_end(token)) {
            let is_allowed = bench.allowed(&mut constraint).contains(&token);
            assert_eq!(constraint.advance(token).is_ok(), is_allowed, "{:?} and {token}", shown(&tokens));
            if !is_allowed {
                break;
            }
            tokens.push(token);
        }
        if random.below(10) == 0 {
            constraint.rollback(tokens.len() - before).unwrap();
            tokens.truncate(before);
            assert_eq!(bench.allowed(&mut constraint), allowed, "{:?}", shown(&tokens));
        }
    }
    None
}

/// The tokens of a turn with reasoning, text and calls, and of words that could be misread.
fn sample(bench: &Bench) -> Vec<Token> {
    let mut conversation = asking(tools());
    let arguments =
        json!({"query": "null", "tags": ["[1]", "None"], "limit": 12, "filter": {"a": {"b": true}}});
    let mut message = crate::support::calling(&[("search".to_owned(), arguments)]);
    (message.content, message.reasoning_content) = ("Text.".into(), Some("Hm.".into()));
    conversation.messages.push(message);
    let text = bench.template.prompt_text(&conversation).unwrap();
    bench.tokens(&format!("{} True False null 1e5 -0", text.split("Help me.").nth(1).unwrap()))
}

/// Walks under `tools`, and returns how many calls were checked.
fn check(bench: &Bench, tools: Vec<Tool>, choice: ToolChoice, n_walks: usize, random: &mut Random) -> usize {
    let mut conversation = asking(tools);
    (conversation.tool_choice, conversation.parallel_tool_calls) = (choice.clone(), random.below(2) == 0);
    let turn = match bench.template.turn(&conversation, &bench.grammars) {
        Err(Error::ToolSchema { .. }) => return 0,
        turn => turn.unwrap(),
    };
    let (sample, mut n_calls) = (sample(bench), 0);
    for (parts, output) in (0..n_walks).filter_map(|_| walk(bench, &turn, &sample, random)) {
        for (name, arguments) in &parts.calls {
            let schema =
                conversation.tools.iter().find(|tool| tool.name() == name).unwrap().parameters().unwrap();
            assert!(jsonschema::is_valid(schema, arguments), "{arguments} from {output:?} under {schema}");
        }
        let allowed = match choice {
            ToolChoice::None => 0..=0,
            ToolChoice::Auto => 0..=usize::MAX,
            _ => 1..=usize::MAX,
        };
        assert!(allowed.contains(&parts.calls.len()), "{choice:?}: {output:?}");
        assert!(conversation.parallel_tool_calls || parts.calls.len() < 2, "{output:?}");
        assert!(choice != ToolChoice::Required || parts.text.is_empty(), "{output:?}");
        n_calls += parts.calls.len();
    }
    n_calls
}

/// A tool whose arguments may be strings or other values, which tags do not tell apart.
fn ambiguous() -> Tool {
    let properties = json!({
        "a": {"type": ["string", "null"]},
        "b": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "integer", "minimum": 5}]},
        "c": {"enum": ["12", "true", 1.5, true, [1]]},
    });
    Tool::new(
        "search",
        "",
        json!({"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": true}),
    )
}

fn scale() -> usize {
    std::env::var("WALKS").map_or(1, |n| n.parse().unwrap())
}

#[test]
fn every_finished_call_validates_in_every_format() {
    let mut random = Random(1);
    for (name, source) in templates::all() {
        for tags in Tags::ALL {
            let bench = Bench::new(&source, tags);
            let n_calls = check(&bench, tools(), ToolChoice::Required, 4 * scale(), &mut random)
                + check(&bench, vec![ambiguous()], ToolChoice::Required, 4 * scale(), &mut random)
                + check(&bench, tools(), ToolChoice::Auto, 4 * scale(), &mut random)
                + check(&bench, tools(), ToolChoice::None, 4 * scale(), &mut random);
            assert!(n_calls > 0, "no call finished under {name}, with {tags:?} tags");
        }
    }
}

#[test]
fn random_schemas_hold_in_every_notation() {
    let mut random = Random(2);
    for source in
        [templates::json(), templates::tagged(), templates::quoted_by_tokens(), templates::pythonic()]
    {
        let benches = Tags::ALL.map(|tags| Bench::new(&source, tags));
        let mut n_calls = 0;
        for bench in benches.iter().cycle().take(30 * scale()) {
            let mut schema: Value = random.document();
            schema["$id"] = "urn:argument".into();
            let parameters = json!({"type": "object", "properties": {"a": schema}, "required": ["a"]});
            n_calls +=
                check(bench, vec![Tool::new("search", "", parameters)], ToolChoice::Required, 2, &mut random);
        }
        assert!(n_calls >= 15, "only {n_calls} calls finished");
    }
}
