//! What a turn allows, and the parts that its output is read as.

use ggml_sampler::Error;
use ggml_sampler::chat::{Conversation, Message, Tool, ToolChoice};
use ggml_sampler::constraint::Grammar;
use ggml_sampler::generate::{FinishReason, TurnDelta};
use serde_json::{Value, json};

use crate::support::{Bench, Parts, Tags, asking, tools};
use crate::templates;

fn parts(reasoning: &str, text: &str, calls: &[(&str, Value)]) -> Option<Parts> {
    let calls = calls.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect();
    Some(Parts { reasoning: reasoning.into(), text: text.into(), calls })
}

/// What `output` is read as, which must not depend on what the tags are in the vocabulary.
#[track_caller]
fn read(source: &str, conversation: &Conversation, output: &str) -> Option<Parts> {
    let [text, control, user_defined] = Tags::ALL.map(|tags| {
        let bench = Bench::new(source, tags);
        bench.read(&bench.turn(conversation), output)
    });
    assert_eq!((&text, &text), (&control, &user_defined), "{output:?}");
    text
}

fn choosing(tool_choice: ToolChoice) -> Conversation {
    let mut conversation = asking(tools());
    conversation.tool_choice = tool_choice;
    conversation
}

const CALL: &str = "<tool_call>\n{\"name\": \"search_all\", \"arguments\": {}}\n</tool_call>";

#[test]
fn reasoning_text_and_calls_are_kept_apart() {
    let read = |output: &str| read(&templates::json(), &asking(tools()), output);
    let call = ("search_all", json!({}));
    assert_eq!(read("  a < b\n"), parts("", "  a < b\n", &[]));
    assert_eq!(read("<think>\nHm.\n</think>\n\n  Yes."), parts("Hm.", "  Yes.", &[]));
    assert_eq!(
        read(&format!("<think>\nHm.\n</think>\n\nWait.\n{CALL}\n{CALL}\n{CALL}")),
        parts("Hm.", "Wait.", &vec![call; 3])
    );
    assert_eq!(read(&format!("{CALL} More.")), None);
    assert_eq!(read(&CALL.replace("search_all", "delete")), None);
}

#[test]
fn tool_choice_and_parallel_calls_decide_what_may_be_written() {
    let order = CALL.replace("search_all", "order").replace("{}", r#"{"unit": "kg", "code": "AB-123"}"#);
    let outputs =
        ["Hi.".to_owned(), format!("Hi.\n{CALL}"), CALL.to_owned(), format!("{CALL}\n{CALL}"), order];
    let mut single = choosing(ToolChoice::Required);
    single.parallel_tool_calls = false;
    for (conversation, expected) in [
        (choosing(ToolChoice::Auto), [true, true, true, true, true]),
        (choosing(ToolChoice::Required), [false, false, true, true, true]),
        (choosing(ToolChoice::None), [true, false, false, false, false]),
        (choosing(ToolChoice::Named("search_all".into())), [false, false, true, false, false]),
        (single, [false, false, true, false, true]),
    ] {
        let allowed =
            outputs.each_ref().map(|output| read(&templates::json(), &conversation, output).is_some());
        assert_eq!(allowed, expected, "{:?}", conversation.tool_choice);
    }
}

#[test]
fn a_banned_tag_that_is_text_cannot_even_be_begun() {
    let bench = Bench::new(&templates::plain(), Tags::Text);
    let turn = bench.turn(&choosing(ToolChoice::None));
    let allowed = ["\n<", "Use <tool", "Use <table>"].map(|output| bench.read(&turn, output).is_some());
    assert_eq!(allowed, [false, false, true]);
}

#[test]
fn the_schema_holds_between_tags() {
    let call = |name: &str, arguments: &[(&str, &str)]| {
        let arguments: String = arguments
            .iter()
            .map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n"))
            .collect();
        read(
            &templates::tagged(),
            &asking(tools()),
            &format!("<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>"),
        )
    };
    let order = |unit, code, note| call("order", &[("unit", unit), ("code", code), ("note", note)]);
    let ordered = json!({"unit": "7", "code": "AB-123", "note": "a\"\n"});
    assert_eq!(order("7", "AB-123", "a\"\n"), parts("", "", &[("order", ordered)]));
    for (unit, code, note) in
        [("lb", "AB-123", "ab"), ("kg", "AB-12", "ab"), ("kg", "AB-123", "a"), ("kg", "AB-123", "abcdef")]
    {
        assert_eq!(order(unit, code, note), None, "{unit} {code} {note}");
    }
    let limited = |limit| call("search", &[("query", "x"), ("limit", limit)]).is_some();
    assert_eq!(["0", "1", "50", "51", "1.5", "x"].map(limited), [false, true, true, false, false, false]);
    // A required argument is missing, one comes twice, and one is not listed.
    for arguments in
        [&[("limit", "1")][..], &[("query", "x"), ("query", "y")], &[("query", "x"), ("page", "1")]]
    {
        assert_eq!(call("search", arguments), None, "{arguments:?}");
    }
}

#[test]
fn a_bounded_number_has_no_exponent_and_a_long_string_compiles() {
    let properties = json!({
        "a[0]": {"type": "number", "minimum": 0, "maximum": 1},
        "b": {"type": ["string", "null"], "minLength": 1, "maxLength": 65535},
    });
    let conversation = asking(vec![Tool::new("f", "", json!({"properties": properties}))]);
    let allows = |(name, text)| {
        let output = format!(
            "<tool_call>\n<function=f>\n<parameter={name}>\n{text}\n</parameter>\n</function>\n</tool_call>"
        );
        read(&templates::tagged(), &conversation, &output).is_some()
    };
    let quoted = |text| {
        read(
            &templates::quoted_by_tokens(),
            &conversation,
            &format!(r#"<|call>call:f{{b:<|"|>{text}<|"|>}}<call|>"#),
        )
    };
    assert_eq!(["x", ""].map(|text| quoted(text).is_some()), [true, false]);
    assert_eq!([("a[0]", "0.85"), ("b", "x"), ("b", "None")].map(allows), [true; 3]);
    assert_eq!(
        [("a[0]", "8.5e-1"), ("b", ""), ("b", "\n</parameter>x"), ("b", "x\n</parameter>x")].map(allows),
        [false; 4]
    );
}

#[test]
fn the_schema_tells_a_string_from_a_value_that_looks_alike() {
    let parameters = json!({"properties": {"a": {"type": ["string", "null"]}}});
    let conversation = asking(vec![Tool::new("f", "", parameters)]);
    for (text, value) in
        [("None", json!(null)), ("null", json!(null)), ("Nonesuch", json!("Nonesuch")), ("12", json!("12"))]
    {
        let output = format!(
            "<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_eq!(
            read(&templates::tagged(), &conversation, &output),
            parts("", "", &[("f", json!({"a": value}))])
        );
    }
}

#[test]
fn without_a_marker_only_a_tools_name_makes_a_call() {
    let read = |output| read(&templates::unmarked(), &asking(tools()), output);
    for text in [r#"{"name": "Ada", "age": 36}"#, r#"As in {"name": "search_all", "parameters": {}}"#] {
        assert_eq!(read(text), parts("", text, &[]));
    }
    let call = parts("", "", &[("search_all", json!({}))]);
    assert_eq!(read(r#"{"type": "function", "name": "search_all", "parameters": {}}"#), call);
    assert_eq!(read(r#"{"name": "search", "parameters": {}}"#), None);
}

#[test]
fn channels_are_read_in_the_order_that_the_model_writes_them() {
    let bench = Bench::new(&templates::channels(), Tags::Control);
    let turn = bench.turn(&asking(tools()));
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
    let call = "<|channel|>commentary to=functions.search_all <|constrain|>json<|message|>{}";
    assert_eq!(
        bench.read(&turn, &format!("{thought}{preamble}{call}")),
        parts("Hm.", "Wait.", &[("search_all", json!({}))])
    );
    assert_eq!(
        bench.read(&turn, &format!("{thought}<|channel|>final<|message|>Yes.")),
        parts("Hm.", "Yes.", &[])
    );
}

#[test]
fn an_answers_grammar_applies_after_the_reasoning_and_beside_calls() {
    let mut conversation = asking(tools());
    conversation.answer = Some(Grammar::json_schema(&json!({"type": "string"})).unwrap());
    let read = |output: &str| read(&templates::json(), &conversation, output);
    assert_eq!(read("<think>\nHm.\n</think>\n\n\"Yes\""), parts("Hm.", "\"Yes\"", &[]));
    assert_eq!(read(CALL), parts("", "", &[("search_all", json!({}))]));
    assert_eq!(read("Yes"), None);

    let bench = Bench::new(&templates::json(), Tags::UserDefined);
    assert_eq!(bench.read(&bench.turn(&conversation), "\"<tool_call>\""), parts("", "\"<tool_call>\"", &[]));
}

#[test]
fn an_answer_that_could_pass_for_a_marker_is_refused_unless_that_is_a_token() {
    let mut conversation = asking(tools());
    conversation.answer = Some(Grammar::regex("(?s:.+)").unwrap());
    let bench = Bench::new(&templates::json(), Tags::Text);
    assert!(
        bench
            .template
            .turn(&conversation, &bench.grammars)
            .unwrap_err()
            .to_string()
            .contains("could be taken for")
    );

    let bench = Bench::new(&templates::json(), Tags::UserDefined);
    let (turn, invalid) = (bench.turn(&conversation), CALL.replace("search_all", "search"));
    assert_eq!(bench.read(&turn, &invalid), None);
    assert_eq!(bench.read(&turn, &format!("\n{invalid}")), parts("", &format!("\n{invalid}"), &[]));
}

#[test]
fn a_name_is_told_from_the_text_around_it() {
    let named = |names: [&str; 2]| asking(names.map(|name| Tool::new(name, "", json!({}))).into());
    let output = "<|many|><|one|>functions.w:0<|args|>{}<|/one|><|/many|>";
    assert_eq!(
        read(&templates::named_ids(), &named(["w:0", "w"]), output),
        parts("", "", &[("w", json!({}))])
    );

    let with_id = templates::always_thinking().replace("<tool_call>", "<call id='{{ c.id }}'>");
    let output = r#"</think><call id='7a'>{"name": "w", "arguments": {}}</tool_call>"#;
    assert_eq!(read(&with_id, &named(["v", "w"]), output), parts("", "", &[("w", json!({}))]));

    let bench = Bench::new(&templates::by_recipient(), Tags::Text);
    assert_eq!(bench.read(&bench.turn(&named(["w", "allot"])), "allot\nText"), None);
    let error = bench.template.turn(&named(["w", "all"]), &bench.grammars).unwrap_err();
    assert!(error.to_string().contains("tool (all)"), "{error}");
}

#[test]
fn a_required_call_is_required_after_a_continued_text_too() {
    let mut conversation = choosing(ToolChoice::Required);
    conversation.continue_final_message = true;
    conversation.messages.push(Message::assistant("Sure."));
    assert_eq!(read(&templates::indented(), &conversation, "<|/text|>"), None);
    assert!(read(&templates::json(), &conversation, &format!("\n{CALL}")).is_some());
}

#[test]
fn the_prompt_tells_where_the_turn_starts() {
    let mut conversation = asking(tools());
    assert_eq!(
        read(&templates::always_thinking(), &conversation, "Hm.</think>Yes."),
        parts("Hm.", "Yes.", &[])
    );

    let mut thoughtless = conversation.clone();
    thoughtless.variables.insert("thinking".into(), false.into());
    assert_eq!(
        read(&templates::sections(), &thoughtless, "Yes.<|close|>answer<|sep|>"),
        parts("", "Yes.", &[])
    );

    conversation.continue_final_message = true;
    conversation.messages.push(Message::assistant("It is "));
    assert_eq!(read(&templates::always_thinking(), &conversation, " so."), parts("", " so.", &[]));
    let prompt = |conversation: &Conversation| {
        Bench::new(&templates::json(), Tags::Text).template.prompt_text(conversation).unwrap()
    };
    assert!(prompt(&conversation).ends_with("assistant\nIt is "));

    conversation.messages[1] = Message::assistant("");
    conversation.messages[1].reasoning_content = Some("First,".into());
    assert!(prompt(&conversation).ends_with("assistant\n<think>\nFirst,"));
    assert_eq!(read(&templates::json(), &conversation, " hm.\n</think>\n\nYes."), parts(" hm.", "Yes.", &[]));
}

#[test]
fn a_budget_closes_the_reasoning_between_characters() {
    let mut conversation = asking(tools());
    conversation.reasoning_budget = Some(2);
    for tags in Tags::ALL {
        let bench = Bench::new(&templates::always_thinking(), tags);
        let turn = bench.turn(&conversation);
        let follow = |output| bench.follow(&turn, &bench.tokens(output)).0;
        assert_eq!(follow("1é</think>2345"), parts("1é", "2345", &[]), "{tags:?}");
        assert_eq!(follow("123</think>4"), None, "{tags:?}");
    }
}

#[test]
fn half_a_marker_is_never_given_out() {
    let bench = Bench::new(&templates::json(), Tags::Text);
    let turn = bench.turn(&asking(tools()));
    let call = CALL.replace("search_all", "search").replace("{}", r#"{"query": "é"}"#);
    let tokens = bench.bytewise(&bench.tokens(&format!("<think>\nHm.\n</think>\n\nWait.\n{call}")));
    for cut in 0..=tokens.len() {
        let mut reader = turn.reader().unwrap();
        let mut deltas: Vec<TurnDelta> = tokens[..cut].iter().map(|&token| reader.push(token)).collect();
        deltas.push(reader.finish(FinishReason::Length));
        let calls: Vec<_> = deltas.iter().flat_map(|delta| delta.tool_calls.clone()).collect();
        let arguments: String = calls.iter().map(|call| call.arguments.as_str()).collect();
        let Parts { reasoning, text, .. } = Parts::join(deltas);

        assert!("Hm.\n".starts_with(&reasoning) && "Wait.\n".starts_with(&text), "{reasoning:?} {text:?}");
        assert!(r#"{"query": "é"}"#.starts_with(&arguments), "{arguments:?}");
        for (i, call) in calls.iter().enumerate() {
            assert_eq!((call.name.as_deref(), call.id.is_some()), ((i == 0).then_some("search"), i == 0));
        }
    }
}

#[test]
fn what_cannot_be_kept_is_a_typed_error() {
    let turn = |source: &str, conversation: &Conversation| {
        let bench = Bench::new(source, Tags::Text);
        bench.template.turn(conversation, &bench.grammars)
    };
    let lists_only = "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}";
    for source in [&templates::lossy(), lists_only] {
        assert!(matches!(turn(source, &asking(tools())), Err(Error::ToolFormat { .. })), "{source}");
        assert!(turn(source, &asking(Vec::new())).is_ok());
    }

    let mut unique = asking(vec![Tool::new(
        "f",
        "",
        json!({"properties": {"a": {"type": "array", "uniqueItems": true}}}),
    )]);
    assert!(matches!(turn(&templates::json(), &unique), Err(Error::ToolSchema { tool, .. }) if tool == "f"));
    unique.lenient_schemas = true;
    assert_eq!(turn(&templates::json(), &unique).unwrap().relaxations()[0].1.keyword, "uniqueItems");

    let with = |parameters| asking(vec![Tool::new("f", "", parameters)]);
    let mut with_answer = asking(tools());
    with_answer.answer = Some(Grammar::regex("a").unwrap());
    for (source, conversation, words) in [
        (templates::json(), with(json!({"type": "string"})), "must allow an object"),
        (templates::tagged(), with(json!({"properties": {"a>b": {}}})), "the name \"a>b\""),
        (
            templates::tagged(),
            with(json!({"properties": {"a": {"const": "\n</parameter>"}}})),
            "no way to write the string",
        ),
        (templates::json(), with(json!({"city": {"type": "string"}})), "under `properties`"),
        (templates::json(), asking([tools(), tools()].concat()), "two tools"),
        (templates::json(), asking(vec![Tool::new("a\"b", "", json!({}))]), "letters, digits"),
        (templates::json(), choosing(ToolChoice::Named("delete".into())), "no such tool"),
        (templates::unmarked(), with_answer, "could be taken for"),
        (
            templates::tagged(),
            with(json!({"properties": {"a": {"pattern": "^x\n</parameter>$"}}})),
            "any such string",
        ),
        (templates::tagged(), with(json!({"propertyNames": {"format": "uri"}})), "any such name"),
        (
            templates::tagged(),
            with(
                json!({"anyOf": [{"properties": {"a": {"const": "12"}}}, {"properties": {"a": {"type": "integer"}}}]}),
            ),
            "the string \"12\"",
        ),
    ] {
        let error = turn(&source, &conversation).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
