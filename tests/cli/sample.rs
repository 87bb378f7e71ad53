//! `sample`.

use serde_json::{Value, json};

use crate::run;

fn answers(flags: &[&str], lines: &[Value]) -> Vec<Value> {
    let input: String = lines.iter().map(|line| format!("{line}\n")).collect();
    let answers = run(&[&["sample", "-t", "1"], flags].concat(), input).ok().lines();
    assert_eq!(answers.len(), lines.len());
    answers
}

#[track_caller]
fn assert_probs(answer: &Value, expected: &[f64]) {
    let probs: Vec<f64> = serde_json::from_value(answer["probs"].clone()).unwrap();
    assert!(
        probs.len() == expected.len() && probs.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3),
        "{answer}"
    );
}

#[test]
fn a_dynamic_temperature_near_zero_drops_no_token_in_any_form() {
    let line = |gap, exponent| {
        let params = json!({"temperature": 0.3, "dynatemp_range": 0.5, "dynatemp_exponent": exponent, "adaptive_target": 0.3});
        json!({"logits": [gap, 0, 0], "params": params})
    };
    for form in ["auto", "device", "shortlist"] {
        let answers = answers(&["--form", form], &[line(110, 1), line(1000, 1), line(30, 50)]);
        answers.iter().for_each(|answer| assert_probs(answer, &[0.0, 0.5, 0.5]));
    }
}

#[test]
fn gives_tokens_and_their_distribution() {
    let lines = [
        json!({"logits": [2.0, 1.0, "-inf"], "params": {"top_p": 0.9, "seed": 1}, "prompt": [0], "generated": [1], "allowed": [0, 1], "draws": 3}),
        json!({"logits": [1, "nan", "inf"]}),
        json!({"logits": [9, 8, 0], "params": {"top_k": 2}, "allowed": [2]}),
        json!({"logits": [9, 8, 0], "params": {"top_k": 2}}),
        json!({"logits": [0, 0, 0], "params": {"order": "vllm", "presence_penalty": 99}, "prompt": [0], "generated": [1]}),
        json!({"logits": [0, 0, 0], "params": {"presence_penalty": 99}, "generated": [1]}),
        json!({"logits": [1, 1, 1], "params": {"repeat_penalty": 9, "presence_penalty": 9, "bad_words_ids": [[0, 1], [2]]}}),
    ];
    let expected = [
        [0.731, 0.269, 0.0],
        [0.0, 0.0, 1.0],
        [0.0, 0.0, 1.0],
        [0.731, 0.269, 0.0],
        [0.5, 0.0, 0.5],
        [0.5, 0.0, 0.5],
        [0.5, 0.5, 0.0],
    ];
    for flags in [&[][..], &["--portable"]] {
        let answers = answers(flags, &lines);
        answers.iter().zip(expected).for_each(|(answer, expected)| assert_probs(answer, &expected));
        assert_eq!(answers[0].as_object().unwrap().keys().collect::<Vec<_>>(), ["tokens", "probs"]);
        assert_eq!(answers[0]["tokens"].as_array().unwrap().len(), 3);
        assert_eq!(answers[1]["tokens"], json!([2]));
    }
}

#[test]
fn draws_count_up_from_the_seed() {
    for extra in
        [json!({"frequency_penalty": 0.1}), json!({"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 1})]
    {
        let line = |seed: u64, draws| {
            let mut params = extra.clone();
            params["seed"] = seed.into();
            json!({"logits": vec![0; 50], "params": params, "prompt": [1, 2], "generated": [3], "draws": draws})
        };
        let first = u64::MAX - 4;
        let singles = (0..300).map(|i| line(first.wrapping_add(i), 1));
        let answers = answers(&[], &singles.chain([line(first, 300)]).collect::<Vec<_>>());
        let singles: Value = answers[..300].iter().map(|answer| answer["tokens"][0].clone()).collect();
        assert_eq!(answers[300]["tokens"], singles);
    }
}

#[test]
fn a_drawn_seed_is_reported_and_repeats_the_run() {
    let mut line = json!({"logits": vec![0; 50], "draws": 20, "params": {"logprobs": 1}});
    let first = answers(&[], &[line.clone()]).remove(0);
    line["params"]["seed"] = first["seed"].clone();
    assert_eq!(answers(&[], &[line])[0]["tokens"], first["tokens"]);
    assert!((first["logprobs"][19]["logprob"].as_f64().unwrap() + 50f64.ln()).abs() < 1e-4, "{first}");
}

#[test]
fn a_bad_line_fails_alone() {
    let bad: [(&[u8], &str); 15] = [
        (b"nonsense", "expected"),
        (b"[[1]]", "an object"),
        (b"{}", "logits"),
        (br#"{"logits": [-Infinity]}"#, "in quotes"),
        (b"\xff", "UTF-8"),
        (br#"{"logits": []}"#, "logits"),
        (br#"{"logits": [1, "2"]}"#, "logits[1]"),
        (br#"{"logits": [1e39]}"#, "logits[0]"),
        (br#"{"logits": ["-inf", "nan"]}"#, "no token is left"),
        (br#"{"logits": [1], "allowed": []}"#, "no token is left"),
        (br#"{"logits": [1], "prompt": [1]}"#, "prompt"),
        (br#"{"logits": [1], "draws": 0}"#, "draws"),
        (br#"{"logits": [1], "params": {"top_q": 1}}"#, "top_q"),
        (br#"{"logits": [1], "params": {"logit_bias": {"1": 1}}}"#, "logit_bias"),
        (br#"{"logits": [1], "params": {"max_tokens": 1}}"#, "max_tokens"),
    ];
    let good = br#"{"logits": [0], "params": {"seed": 0}}"#;
    let lines: Vec<_> = bad.iter().flat_map(|&(line, _)| [line, good, b" "]).collect();
    let run = run(&["sample"], ["\u{feff}".as_bytes(), &lines.join(&b"\r\n"[..])].concat());
    assert_eq!((run.code, run.err.as_str()), (Some(1), "error: 15 of 30 lines failed\n"));
    for (pair, (_, expected)) in run.lines().chunks(2).zip(bad) {
        assert!(pair[0]["error"].as_str().unwrap().contains(expected), "{}", pair[0]);
        assert_eq!(pair[1], json!({"tokens": [0], "probs": [1.0]}));
    }
}
