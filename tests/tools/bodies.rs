//! Whole request bodies.

use ggml_sampler::chat::{Message, RequestBody, Role, ToolChoice};
use ggml_sampler::constraint::Grammar;
use ggml_sampler::{Model, SamplerName};
use serde_json::{Value, json};
use testkit::{Arch, Tiny};

fn read(mut body: Value) -> ggml_sampler::Result<RequestBody> {
    body.as_object_mut().unwrap().entry("messages").or_insert(json!([{"role": "user", "content": "Hi"}]));
    RequestBody::from_json(&body.to_string())
}

/// `scripts/check-openai-client.py` wrote the file.
#[test]
fn what_openais_python_client_sends_is_read() {
    let lines: Vec<_> = include_str!("openai.jsonl").lines().collect();
    let [first, second] = [0, 1].map(|i| RequestBody::from_json(lines[i]).unwrap());
    let sent: Value = serde_json::from_str(lines[1]).unwrap();

    let (conversation, params) = (&first.conversation, &first.params);
    assert_eq!((params.max_tokens, params.seed, params.temperature), (Some(200), Some(1), Some(0.7)));
    assert_eq!((&conversation.tool_choice, conversation.parallel_tool_calls), (&ToolChoice::Required, false));
    assert_eq!(
        conversation.messages,
        [Message::new(Role::Developer, "Be brief."), Message::user("Two days of weather for Oslo, please.")]
    );
    assert_eq!(json!(conversation.tools).to_string(), sent["tools"].to_string());
    assert!(first.unused.keys().eq(["model", "stream"]));

    let [_, _, asked, result] = &second.conversation.messages[..] else { panic!() };
    assert_eq!((&*asked.content, &*asked.tool_calls[0].name), ("", "Forecast"));
    assert_eq!(*result, Message::tool_result(&asked.tool_calls[0], "Clear, 3 degrees."));
    assert_eq!(
        second.conversation.answer,
        Grammar::json_schema(&sent["response_format"]["json_schema"]["schema"]).ok()
    );
    assert!(second.unused.keys().eq([
        "messages[2].tool_calls[0].function.parsed_arguments",
        "model",
        "stream"
    ]));
    assert_eq!(serde_json::from_value::<Message>(json!(asked)).unwrap(), *asked);
}

#[test]
fn each_programs_field_for_the_answers_format_is_read() {
    let (schema, object) = (json!({"type": "integer"}), json!({"type": "object"}));
    for (body, grammar) in [
        (json!({"response_format": {"type": "json_object"}}), Grammar::json_schema(&object)),
        (
            json!({"response_format": {"type": "json_object", "schema": schema}}),
            Grammar::json_schema(&schema),
        ),
        (
            json!({"json_schema": schema, "grammar": "", "response_format": {"type": "text"}}),
            Grammar::json_schema(&schema),
        ),
        (json!({"format": "json"}), Grammar::json_schema(&object)),
        (json!({"guided_json": schema.to_string()}), Grammar::json_schema(&schema)),
        (json!({"grammar": "root ::= \"a\""}), Grammar::gbnf("root ::= \"a\"")),
        (json!({"structured_outputs": {"regex": "a+"}}), Grammar::regex("a+")),
        (json!({"guided_choice": ["a", "b"]}), Grammar::choice(["a", "b"])),
    ] {
        let body = read(body).unwrap();
        assert_eq!((body.conversation.answer, body.unused.len()), (Some(grammar.unwrap()), 0));
    }
}

#[test]
fn llama_cpps_web_page_and_ollama_are_read() {
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]);
    let page = json!({
        "messages": messages, "stream": true, "reasoning_format": "auto", "thinking_budget_tokens": 64,
        "chat_template_kwargs": {"enable_thinking": true}, "max_tokens": -1, "typ_p": 1, "dry_multiplier": 0,
        "dry_penalty_last_n": -1, "samplers": ["penalties", "dry", "top_k", "typ_p", "temperature"], "timings_per_token": true,
    });
    let RequestBody { conversation, params, unused, .. } = read(page).unwrap();
    params.check().unwrap();
    assert!(conversation.continue_final_message && conversation.separate_reasoning);
    assert_eq!(
        (conversation.reasoning_budget, &conversation.variables["enable_thinking"]),
        (Some(64), &json!(true))
    );
    assert!(unused.keys().eq(["stream", "timings_per_token"]));
    assert!(
        !read(json!({"messages": messages, "add_generation_prompt": true}))
            .unwrap()
            .conversation
            .continue_final_message
    );

    let call = json!({"role": "assistant", "thinking": "Hm.", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]});
    let ollama = read(json!({"messages": [call], "think": false})).unwrap().conversation;
    let message = &ollama.messages[0];
    assert_eq!(
        (&*message.tool_calls[0].arguments, message.reasoning_content.as_deref()),
        (r#"{"a":1}"#, Some("Hm."))
    );
    assert_eq!((ollama.continue_final_message, &ollama.variables["enable_thinking"]), (false, &json!(false)));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let user = |content| json!({"messages": [{"role": "user", "content": content}]});
    for (body, words) in [
        (
            user(json!([{"type": "image_url", "image_url": {"url": "a.png"}}])),
            "messages[0].content[0].image_url.url",
        ),
        (user(json!([{"type": "input_audio"}])), "messages[0].content[0].type"),
        (user(json!(null)), "messages[0].content"),
        (json!({"messages": [{"role": "user", "content": "", "images": ["a"]}]}), "messages[0].images"),
        (json!({"messages": [{"role": "robot", "content": ""}]}), "messages[0].role"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (json!({"tools": [{"type": "function", "function": {}}]}), "tools[0].function.name"),
        (json!({"tool_choice": "any"}), "tool_choice"),
        (json!({"tool_choice": "required"}), "no such tool"),
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}),
            "json_schema.schema",
        ),
        (json!({"format": "json", "guided_regex": "a"}), "several fields"),
        (json!({"chat_template_kwargs": {"bos_token": "<|im_end|>"}}), "bos_token"),
        (json!({"continue_final_message": true}), "must be the assistant's"),
        (json!({"add_generation_prompt": false}), "add_generation_prompt"),
    ] {
        let error = read(body).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert!(serde_json::from_value::<Message>(json!({"role": "user", "content": "", "text": "Hi"})).is_err());
}

#[test]
fn a_message_keeps_its_binary_form() {
    assert_eq!(postcard::to_allocvec(&Message::user("Hi")).unwrap(), b"\x01\x02Hi");
    let whole = RequestBody::from_json(include_str!("openai.jsonl").lines().nth(1).unwrap())
        .unwrap()
        .conversation
        .messages;
    assert_eq!(postcard::from_bytes::<Vec<Message>>(&postcard::to_allocvec(&whole).unwrap()).unwrap(), whole);
}

#[test]
fn a_models_recommended_values_are_there_on_request() {
    let file = tempfile::NamedTempFile::new().unwrap();
    Tiny::new(Arch::Dense).write_edited(file.path(), |header| {
        header.set("general.sampling.sequence", "top_k;xtc;temperature");
        header.set("general.sampling.temp", 0.6f32);
        header.set("general.sampling.top_k", 20u32);
        header.set("general.sampling.xtc_threshold", 0.2f32);
    });
    let params = Model::load(file.path()).unwrap().recommended_sampling().unwrap();
    params.check().unwrap();
    assert_eq!((params.temperature, params.top_k), (Some(0.6), Some(20)));
    assert_eq!(params.samplers.unwrap(), [SamplerName::TopK, SamplerName::Xtc, SamplerName::Temperature]);
    assert_eq!(
        Model::load(Tiny::new(Arch::Dense).path()).unwrap().recommended_sampling().unwrap(),
        Default::default()
    );
}
