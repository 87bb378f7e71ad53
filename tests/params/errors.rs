//! Every mistake is an error that names its field.

use ggml_sampler::{Error, SamplingParams};

use crate::vocabulary;

/// Each case is the inside of an object, whose first field is at fault.
#[track_caller]
fn assert_refused(cases: &[&str], has_vocabulary: bool) {
    for case in cases {
        let vocabulary = has_vocabulary.then(vocabulary);
        let chain = SamplingParams::from_json(&format!("{{{case}}}"))
            .and_then(|params| params.chain(vocabulary.as_ref()));
        let field = match chain.expect_err(case) {
            Error::Invalid { name, .. } | Error::Params { field: Some(name), .. } => name,
            error => panic!("{case}: {error}"),
        };
        assert!(field.starts_with(case.split('"').nth(1).unwrap()), "{case}: {field}");
    }
}

#[test]
fn unknown_and_wrongly_typed() {
    let cases = [
        r#""temprature": 1"#,
        r#""temperature": "0.8""#,
        r#""top_k": 1.5"#,
        r#""top_p": [1]"#,
        r#""ignore_eos": 1"#,
        r#""order": "openai""#,
        r#""seed": "1""#,
        r#""stop": [1]"#,
        r#""logit_bias": [[1, 2]]"#,
        r#""logit_bias": {"a": 1}"#,
        r#""logit_bias": {"1": 1, "01": 2}"#,
        r#""allowed_token_ids": [-1]"#,
    ];
    assert_refused(&cases, true);
}

#[test]
fn out_of_range_and_not_finite() {
    let cases = [
        r#""temperature": -0.1"#,
        r#""temperature": 1e39"#,
        r#""temperature": 1e999"#,
        r#""temperature": NaN"#,
        r#""presence_penalty": -1e39"#,
        r#""top_k": -2"#,
        r#""top_k": 5, "max_top_k": 4"#,
        r#""top_p": 1.01"#,
        r#""min_p": -0.5"#,
        r#""top_n_sigma": -2"#,
        r#""repetition_penalty": 0"#,
        r#""repeat_last_n": -2"#,
        r#""dry_base": 0.5, "dry_multiplier": 1"#,
        r#""mirostat": 3"#,
        r#""adaptive_target": 2"#,
        r#""seed": -2"#,
        r#""n": 0"#,
        r#""logprobs": 1025"#,
        r#""min_tokens": 3, "max_tokens": 2"#,
        r#""logit_bias": {"1": "inf"}"#,
        r#""logit_bias": {"1": 1e39}"#,
        r#""logit_bias": {"5": 1}"#,
        r#""allowed_token_ids": []"#,
        r#""allowed_token_ids": [5]"#,
        r#""stop_token_ids": [5]"#,
        r#""bad_words_ids": [[]]"#,
        r#""bad_words": ["z"]"#,
        r#""stop": """#,
    ];
    assert_refused(&cases, true);

    let mut params = SamplingParams::default();
    params.min_p = Some(f32::NAN);
    assert_eq!(params.chain(None).unwrap_err().to_string(), "invalid min_p (NaN): must be from 0 to 1");
}

#[test]
fn without_effect() {
    let cases = [
        r#""top_k": 40, "mirostat": 2"#,
        r#""repetition_penalty": 1.1, "mirostat": 1"#,
        r#""adaptive_target": 0.5, "mirostat": 1"#,
        r#""mirostat_tau": 3"#,
        r#""xtc_threshold": 0.2"#,
        r#""dynatemp_exponent": 2"#,
        r#""dry_allowed_length": 3"#,
        r#""adaptive_decay": 0.5"#,
        r#""min_keep": 2, "top_k": 1"#,
        r#""repeat_last_n": 8"#,
        r#""repeat_last_n": 64, "order": "vllm", "repetition_penalty": 2"#,
        r#""post_sampling_probs": true"#,
    ];
    assert_refused(&cases, true);
}

#[test]
fn without_a_vocabulary() {
    let cases = [
        r#""bad_words": ["a"]"#,
        r#""dry_sequence_breakers": [":"], "dry_multiplier": 1"#,
        r#""stop": ["a"]"#,
        r#""ignore_eos": true"#,
        r#""min_tokens": 1"#,
    ];
    assert_refused(&cases, false);
}

#[test]
fn repeated_fields_and_other_json() {
    for (text, expected) in [
        (r#"{"top_k": 1, "top_k": 2}"#, "duplicate field `top_k`"),
        (r#"{"repetition_penalty": null, "repeat_penalty": 2}"#, "duplicate field `repetition_penalty`"),
        ("{} {}", "trailing characters"),
        ("[]", "an object"),
        (r#"["vllm", 1]"#, "an object"),
        ("", "EOF"),
    ] {
        let error = SamplingParams::from_json(text).expect_err(text).to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn lists_of_strings_have_limits() {
    for (field, n_strings, n_bytes) in [
        ("stop", 1 << 16, 1 << 20),
        ("bad_words", 1 << 16, 1 << 20),
        ("dry_sequence_breakers", 1024, 16 << 10),
    ] {
        let check = |strings: Vec<String>| {
            let json = serde_json::json!({"dry_multiplier": 1, field: strings});
            ggml_sampler::SamplingParams::from_json(&json.to_string()).and_then(|params| params.check())
        };
        check(vec!["a".repeat(n_bytes / n_strings); n_strings]).unwrap();
        for strings in [vec!["a".to_owned(); n_strings + 1], vec!["a".repeat(n_bytes + 1)]] {
            let error = check(strings).unwrap_err().to_string();
            assert!(error.contains(field) && error.contains(&format!("the limit is {n_strings}")), "{error}");
        }
    }
}
