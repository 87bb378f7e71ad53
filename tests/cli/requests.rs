//! `generate` with request bodies, templates, and lines from model cards.

use serde_json::{Value, json};

use crate::generate::{MODEL, file, generate, sample};
use crate::{Run, run};

fn request(body: &Value, flags: &str) -> Run {
    let base = ["generate", "-m", &MODEL, "-t", "1", "--request", "-"];
    run(&base.into_iter().chain(flags.split_whitespace()).collect::<Vec<_>>(), format!("\u{feff}{body}"))
}

fn body() -> Value {
    let parameters = json!({"type": "object", "properties": {"on": {"const": true}}, "required": ["on"]});
    json!({
        "model": "any",
        "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}],
        "tools": [{"type": "function", "function": {"name": "light", "parameters": parameters}}],
        "tool_choice": {"type": "function", "function": {"name": "light"}},
        "max_completion_tokens": 200,
        "seed": 3,
    })
}

#[test]
fn a_request_gives_its_calls_in_openais_form() {
    let answered = request(&body(), "--json").ok();
    let line = &answered.lines()[0];
    let [call] = &line["tool_calls"].as_array().unwrap()[..] else { panic!("{line}") };
    assert_eq!((&call["type"], &call["function"]["name"]), (&json!("function"), &json!("light")));
    assert_eq!(call["function"]["arguments"].as_str().unwrap().replace(' ', ""), r#"{"on":true}"#);
    assert_eq!(
        (&line["finish_reason"], &line["text"], &line["reasoning"]),
        (&json!("tool_calls"), &json!(""), &Value::Null)
    );
    assert_eq!(
        (&line["stop"], &line["seed"]),
        (line["tokens"].as_array().unwrap().last().unwrap(), &json!(3))
    );
    assert_eq!(line["stats"]["cached_tokens"], 0);
    assert!(answered.err.contains("not used: model"), "{}", answered.err);
    assert_eq!(request(&body(), "").ok().lines(), std::slice::from_ref(call));
}

#[test]
fn flags_override_a_request() {
    let line = &request(&body(), "--json -n 2 -s 9").ok().lines()[0];
    assert_eq!(
        (&line["finish_reason"], &line["seed"], &line["stop"]),
        (&json!("length"), &json!(9), &Value::Null)
    );
    assert_eq!(line["tool_calls"], json!([]));

    let mut body = json!({"messages": body()["messages"], "guided_choice": ["a"]});
    let prompt = |flags| request(&body, &format!("--print-prompt {flags}")).ok().out;
    let expected = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(prompt(""), expected);
    assert_eq!(prompt("-p P -sys T"), expected.replace('U', "P").replace('S', "T"));
    assert_eq!([request(&body, "").ok().out, request(&body, "--choice b").ok().out], ["a\n", "b\n"]);

    (body["messages"], body["prompt"]) = (Value::Null, "P".into());
    assert_eq!(request(&body, "--print-prompt").ok().out, "P");
    assert_eq!(request(&body, "").ok().out, "a\n");
}

#[test]
fn a_template_comes_from_a_file_and_its_reasoning_is_split_off_on_request() {
    let directory = tempfile::tempdir().unwrap();
    let source =
        "\u{feff}{{ note }}{{ messages[0].content }}{% if add_generation_prompt %}<think>\n{% endif %}";
    let path = file(&directory, "t.jinja", source);
    let flags = ["--chat-template-file", &path, "--chat-template-kwargs", r#"{"note": "N"}"#];
    assert_eq!(generate("--print-prompt", &flags).ok().out, "NHello<think>\n");

    let line = sample("--reasoning-format deepseek --reasoning-budget 4 --choice yes", &flags);
    assert!(line["text"] == "yes" && line["reasoning"].is_string(), "{line}");
    let config =
        file(&directory, "tokenizer_config.json", r#"{"chat_template": "({{ messages[0].content }})"}"#);
    assert_eq!(generate("--print-prompt --chat-template-file", &[&config]).ok().out, "(Hello)");
    generate("--chat-template-file", &[&file(&directory, "name", "chatml")])
        .fails_with("neither a Jinja template");
    let broken = file(&directory, "broken.jinja", "{% for %}");
    generate("--chat-template-file", &[&broken]).fails_with("broken.jinja: chat template");
}

#[test]
fn the_stop_is_named() {
    let line = sample("--regex abcd -r bc -r x", &[]);
    assert_eq!((&line["text"], &line["stop"]), (&json!("a"), &json!("bc")));
}

#[test]
fn lines_from_model_cards_work_or_say_what_to_change() {
    let tokens = |flags: &str| sample(&format!("-n 24 --ignore-eos {flags}"), &[])["tokens"].take();
    assert_eq!(
        tokens("--jinja -e --no-warmup -cnv -st -fa 1 --repeat_penalty 1.5"),
        tokens("-fa on --repeat-penalty 1.5")
    );
    assert_eq!(tokens("--samplers top_k;top_p;min_p;temperature"), tokens(""));
    assert_eq!(tokens("--samplers temperature --temp 2"), tokens("--top-k 0 --top-p 1 --min-p 0 --temp 2"));
    for (flags, words) in [
        ("--samplers top_k --repeat-penalty 1.1", "unless samplers lists penalties"),
        ("--samplers top_a", "the samplers are"),
        ("-i", "--request"),
        ("--chat-template chatml", "--chat-template-file"),
        ("--spec-type draft-mtp", "--draft-mtp"),
    ] {
        generate(flags, &[]).fails_with(words);
    }
}

#[test]
fn a_models_own_sampling_is_used_only_on_request() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let tiny = testkit::Tiny::new(testkit::Arch::Dense);
    tiny.write_edited(file.path(), |header| header.set("general.sampling.temp", 0.0f32));
    let tokens = |flags: &str| {
        sample(&format!("-n 24 --ignore-eos {flags} -m"), &[file.path().to_str().unwrap()])["tokens"].take()
    };
    assert_eq!(tokens("--model-sampling"), tokens("--temp 0"));
    assert_eq!(tokens("--model-sampling --temp 0.8"), tokens(""));
    assert_ne!(tokens("--model-sampling"), tokens(""));
}
