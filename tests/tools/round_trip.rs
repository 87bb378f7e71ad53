//! Calls that a template renders are allowed by its constraint, and are read back as they were.

use ggml_sampler::Error;
use ggml_sampler::chat::{Conversation, Message, ToolChoice};
use serde_json::{Value, json};

use crate::support::{Bench, Parts, Tags, asking, calling, parsed, tools};
use crate::templates;

fn cases() -> Vec<Vec<(String, Value)>> {
    let call = |name: &str, arguments| (name.to_owned(), arguments);
    let everything = json!({
        "limit": 12, "query": "plain", "exact": true, "weight": -0.25, "tags": ["a b", ""],
        "filter": {"near": {"x": [1, false, "y"]}, "empty": {}, "New York": []},
    });
    let order = call("order", json!({"code": "AB-123", "unit": "7", "note": "é😀"}));
    vec![
        vec![call("search", everything)],
        vec![call("search", json!({"query": " \"a\" 'b' \\n\n\t<c> & {[(,)]} é😀 \n"}))],
        vec![call("search", json!({"query": "12"}))],
        vec![call("search_all", json!({}))],
        vec![order.clone()],
        vec![call("search", json!({"query": ""})), order.clone()],
        vec![call("search_all", json!({})), order],
    ]
}

/// Checks the turn that the template renders for `answer`. It may leave out the reasoning.
fn check(bench: &Bench, conversation: &Conversation, answer: Message) -> Result<(), String> {
    let (text, calls) = (answer.content.clone(), parsed(&answer.tool_calls));
    let reasoning = answer.reasoning_content.clone().unwrap_or_default();
    let turn = bench.template.turn(conversation, &bench.grammars).map_err(|error| error.to_string())?;
    let prompt = bench.template.prompt_text(conversation).unwrap();
    let mut answered = conversation.clone();
    answered.messages.push(answer);
    let whole = match bench.template.clone().add_generation_prompt(false).prompt_text(&answered) {
        Err(Error::ChatTemplate { reason })
            if calls.len() > 1 && reason.contains("one call in a message") =>
        {
            return Ok(());
        }
        whole => whole.map_err(|error| error.to_string())?,
    };

    if !whole.contains(&reasoning) {
        return Ok(());
    }
    let expected = Parts { reasoning, text, calls };

    // The turn starts where the texts part, or at a tag near there if the header is not the same in a history.
    let [prompt, whole] = [&prompt, &whole].map(|text| text.rsplit("Help me.").next().unwrap());
    let parted = prompt.char_indices().zip(whole.chars()).find(|((_, a), b)| a != b).map(|((at, _), _)| at);
    let starts = match parted {
        None => vec![prompt.len()],
        Some(at) => {
            let before = whole[..at].rfind('<').filter(|&open| !whole[open..at].contains('>')).unwrap_or(at);
            let after = whole[before..].find('>').map(|close| before + close + 1);
            [before].into_iter().chain(after).collect()
        }
    };
    let mut failure = String::new();
    for start in starts {
        // What follows the end of the turn is not the model's to write.
        let tokens = bench.bytewise(&bench.tokens(&whole[start..]));
        let n_allowed = bench.follow(&turn, &tokens).1;
        let may_end = |&len: &usize| bench.follow(&turn, &tokens[..len]).0.is_some();
        let taken =
            tokens[..(n_allowed.saturating_sub(8)..=n_allowed).rfind(may_end).unwrap_or(n_allowed)].iter();
        let output: Vec<u8> =
            taken.flat_map(|&token| bench.model.vocabulary().bytes(token).unwrap()).copied().collect();
        match bench.read(&turn, &String::from_utf8_lossy(&output)) {
            Some(parts) if Parts { text: parts.text.trim().to_owned(), ..parts.clone() } == expected => {
                return Ok(());
            }
            parts => failure += &format!("{} bytes of {:?} gave {parts:?}; ", output.len(), &whole[start..]),
        }
    }
    Err(failure)
}

fn round_trip(source: &str) -> Result<(), String> {
    for tags in Tags::ALL {
        let bench = Bench::try_new(source, tags).map_err(|error| error.to_string())?;
        for tool_choice in [ToolChoice::Auto, ToolChoice::Required] {
            let mut conversation = asking(tools());
            conversation.tool_choice = tool_choice;
            for calls in cases() {
                let context = |failure| format!("{tags:?}, {:?}: {failure}", conversation.tool_choice);
                check(&bench, &conversation, calling(&calls)).map_err(context)?;
            }
        }
        let mut conversation = asking(tools());
        conversation.variables.insert("enable_thinking".into(), true.into());
        for mut answer in [Message::assistant("It is so."), calling(&cases()[0])] {
            answer.reasoning_content = Some("Let me see.".into());
            check(&bench, &conversation, answer)
                .map_err(|failure| format!("{tags:?}, with reasoning: {failure}"))?;
        }
    }
    Ok(())
}

#[test]
fn each_family_of_formats_is_read_back() {
    for (name, source) in templates::all() {
        assert_eq!(round_trip(&source), Ok(()), "{name}");
    }
}

/// `TEMPLATES=folder cargo test --test tools -- --ignored --nocapture`
#[test]
#[ignore = "it needs a folder of real templates"]
fn nine_in_ten_real_templates_are_read_back() {
    let folder = std::env::var("TEMPLATES").expect("TEMPLATES names a folder of .jinja files");
    let mut paths: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    paths.sort();
    let (mut n_with_tools, mut n_read) = (0, 0);
    for path in paths {
        let source = std::fs::read_to_string(&path).unwrap();
        let (has_tools, outcome) =
            (source.contains("tools") || source.contains("tool_calls"), round_trip(&source));
        println!(
            "{} {:.700}",
            path.file_name().unwrap().display(),
            format!("{outcome:?}{}", if has_tools { "" } else { " (no tools)" })
        );
        n_with_tools += usize::from(has_tools);
        n_read += usize::from(has_tools && outcome.is_ok());
    }
    println!("{n_read} of {n_with_tools} templates with tools");
    assert!(n_with_tools > 0 && 10 * n_read >= 9 * n_with_tools);
}
