//! Sampling fields as other programs write them.

use ggml_sampler::{Chain, Order, SamplerName, SamplingParams};
use serde_json::{Value, json};

use crate::{params, probs};

/// Checks that `body` means what `ours` does, and that exactly `unused` come back.
#[track_caller]
fn check(body: Value, ours: Value, unused: &[&str]) {
    let (read, rest) = SamplingParams::from_body(&body.to_string()).unwrap();
    read.check().unwrap();
    let mut expected = params(&ours);
    expected.samplers.clone_from(&read.samplers);
    let mut names: Vec<_> = rest.keys().collect();
    names.sort();
    assert_eq!(read, expected);
    assert_eq!(names, unused);
}

#[test]
fn each_name_for_a_length_is_read() {
    for name in ["max_tokens", "max_completion_tokens", "n_predict", "num_predict", "max_new_tokens"] {
        check(json!({name: 9}), json!({"max_tokens": 9}), &[]);
        check(json!({name: -1}), json!({}), &[]);
    }
    check(json!({"max_tokens": 9, "n_predict": 9, "num_predict": null}), json!({"max_tokens": 9}), &[]);
    check(json!({"max_tokens": 9, "n_predict": 9.0, "num_predict": -1}), json!({"max_tokens": 9}), &[]);
}

#[test]
fn biases_log_probabilities_and_seeds_are_read_in_each_form() {
    let biases = json!({"logit_bias": {"1": "-inf", "2": 0.5}});
    check(json!({"logit_bias": {"1": false, "2": 0.5}}), biases.clone(), &[]);
    check(json!({"logit_bias": [[1, false], [2, 0.5]]}), biases, &[]);
    for (body, logprobs) in [
        (json!({"logprobs": true, "top_logprobs": 3}), json!(3)),
        (json!({"logprobs": true}), json!(0)),
        (json!({"logprobs": false, "top_logprobs": 0}), json!(null)),
        (json!({"logprobs": 0}), json!(0)),
        (json!({"n_probs": 2}), json!(2)),
        (json!({"n_probs": 0}), json!(null)),
    ] {
        check(body, json!({"logprobs": logprobs}), &[]);
    }
    check(json!({"seed": u32::MAX}), json!({}), &[]);
    check(json!({"seed": u32::MAX - 1}), json!({"seed": u32::MAX - 1}), &[]);
}

#[test]
fn a_generation_config_and_ollamas_options_are_read() {
    let config = json!({"do_sample": true, "temperature": 0.6, "eos_token_id": 2, "pad_token_id": 0, "suppress_tokens": [1]});
    let ours = json!({"order": "transformers", "temperature": 0.6, "stop_token_ids": [2], "logit_bias": {"1": "-inf"}});
    check(config, ours, &["pad_token_id"]);
    let greedy = json!({"order": "transformers", "temperature": 0});
    check(
        json!({"do_sample": false, "temperature": 0.6, "samplers": ["top_k"]}),
        greedy,
        &["samplers", "temperature"],
    );

    let body = json!({"model": "any", "options": {"num_predict": 5, "repeat_penalty": 1.1, "num_ctx": 8192}});
    check(body, json!({"max_tokens": 5, "repetition_penalty": 1.1}), &["model", "options.num_ctx"]);
}

#[test]
fn what_the_body_itself_switches_off_comes_back() {
    let page = json!({"mirostat": 2, "top_k": 40, "top_p": f64::from(0.95f32), "min_p": 0.05, "typ_p": 1, "samplers": ["top_k"]});
    check(page, json!({"mirostat": 2, "typical_p": 1}), &["min_p", "samplers", "top_k", "top_p"]);
    check(json!({"samplers": ["top_k"], "top_k": 2, "top_p": 0.5}), json!({"top_k": 2}), &["top_p"]);
    check(json!({"n_probs": 0, "post_sampling_probs": true}), json!({}), &["post_sampling_probs"]);

    let (chosen, _) = SamplingParams::from_body(r#"{"mirostat": 2, "top_k": 7}"#).unwrap();
    assert!(chosen.check().unwrap_err().to_string().contains("top_k (7)"));
}

#[test]
fn samplers_run_in_the_order_of_their_list() {
    let logits = [2.0, 1.0, 0.0, -1.0];
    let of = |samplers: Value| {
        let body = json!({"samplers": samplers, "temperature": 4, "top_p": 0.7, "presence_penalty": 3});
        probs(
            SamplingParams::from_body(&body.to_string()).unwrap().0.chain(None).unwrap(),
            &logits,
            &[0],
            &[],
        )
    };
    let expected = |chain: Chain| probs(chain.dist(0), &logits, &[0], &[]);
    assert_eq!(of(json!(["top_p", "temperature"])), expected(Chain::new().top_p(0.7).temperature(4.0)));
    assert_eq!(of(json!("Temp; top-p")), expected(Chain::new().temperature(4.0).top_p(0.7)));
    assert_ne!(of(json!("tp")), of(json!("pt")));
    assert_ne!(of(json!("ept")), of(json!("pet")));

    let mut usual = params(&json!({"temperature": 0.7, "top_k": 2, "presence_penalty": 1}));
    usual.samplers = SamplerName::parse_list("edskypmxt").ok();
    Order::LlamaCpp.layout(&Default::default()).covers(&usual.chain(None).unwrap()).unwrap();
    usual.samplers = Some(vec![SamplerName::TopK, SamplerName::Temperature]);
    assert!(usual.check().unwrap_err().to_string().contains("unless samplers lists penalties"));
}

#[test]
fn defaults_leave_out_what_the_request_switches_off() {
    let body = |json: Value| SamplingParams::from_body(&json.to_string()).unwrap().0;
    let defaults = json!({"samplers": "kt", "top_k": 20, "temperature": 0.6});
    for (request, expected) in [
        (json!({}), defaults.clone()),
        (json!({"samplers": "k"}), json!({"samplers": "k", "top_k": 20})),
        (json!({"top_p": 0.5}), json!({"top_p": 0.5, "top_k": 20, "temperature": 0.6})),
    ] {
        assert_eq!(body(request).with_defaults(body(defaults.clone())), body(expected));
    }
    let mirostat = body(json!({"mirostat": 2})).with_defaults(body(defaults));
    assert_eq!((mirostat.top_k, mirostat.temperature, mirostat.check().is_ok()), (None, Some(0.6), true));
}

#[test]
fn a_mistake_names_its_field() {
    for (body, words) in [
        (r#"{"max_tokens": 5, "n_predict": 6}"#, "n_predict: `max_tokens` already"),
        (r#"{"seed": 5, "seed": 6}"#, "seed"),
        (r#"{"options": {"num_predict": "many"}}"#, "options.num_predict"),
        (r#"{"n_predict": -3}"#, "n_predict"),
        (r#"{"logit_bias": [["Hello", 1]]}"#, "a token id"),
        (r#"{"logit_bias": [[1, 1], [1, 2]]}"#, "two biases"),
        (r#"{"logit_bias": {"1": true}}"#, "logit_bias"),
        (r#"{"logprobs": false, "top_logprobs": 2}"#, "top_logprobs"),
        (r#"{"samplers": ["top_a"]}"#, "samplers (top_a)"),
        (r#"{"top_p": 2}"#, "top_p"),
        ("[]", "an object"),
    ] {
        let error = SamplingParams::from_body(body).unwrap_err().to_string();
        assert!(error.contains(words), "{body}: {error}");
    }
    for body in [r#"{"samplers": ["top_k"]}"#, r#"{"n_predict": 1}"#, r#"{"logit_bias": {"1": false}}"#] {
        assert!(SamplingParams::from_json(body).is_err(), "{body}");
    }
}
