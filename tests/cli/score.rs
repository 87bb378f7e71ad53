//! `score`, and the flags of `generate` that depend on scores, on a tiny random model.

use serde_json::{Value, json};
use testkit::{Arch, Tiny};

use crate::generate::{MODEL, file, generate, sample};
use crate::{Run, run};

fn score(args: &[&str]) -> Run {
    run(&[&["score", "-m", &MODEL, "-t", "1"], args].concat(), "")
}

fn lines(args: &[&str]) -> Vec<Value> {
    score(&[&["--json", "--reproducible"], args].concat()).ok().lines()
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

#[test]
fn a_text_has_a_score_for_every_token_but_the_first() {
    let directory = tempfile::tempdir().unwrap();
    let [line] = &lines(&["-f", &file(&directory, "text", "1, 2, 3 <|im_end|>")])[..] else { panic!() };
    let (tokens, logprobs) = (numbers(&line["tokens"]), numbers(&line["logprobs"]));
    assert!(line["logprobs"][0].is_null() && logprobs.len() + 1 == tokens.len() && !tokens.contains(&2.0));
    let mean = logprobs.iter().sum::<f64>() / logprobs.len() as f64;
    assert!((line["perplexity"].as_f64().unwrap().ln() + mean).abs() < 1e-5);

    let saved = file(&directory, "saved", "\u{feff}1, 2, 3 <|im_end|>\r\n");
    assert_eq!(&lines(&["-f", &saved, "-b", "3"])[0], line);
    assert_eq!(lines(&["--raw", "-p", "1<|im_end|>"])[0]["tokens"][1], 2);
    assert!(score(&["-f", &saved]).ok().out.starts_with("perplexity "));
}

#[test]
fn choices_are_scored_in_order_as_what_follows_the_prompt() {
    let found = lines(&["--raw", "-p", "1,", "--choice", "2,3", "--choice", "-4", "--choice", r"\n"]);
    assert_eq!(Vec::from_iter(found.iter().map(|line| &line["text"])), ["2,3", "-4", "\n"]);
    let whole = lines(&["-p", "1,2,3"]).remove(0);
    for field in ["tokens", "logprobs"] {
        assert!(
            numbers(&whole[field]).ends_with(&numbers(&found[0][field]))
                && numbers(&found[0][field]).len() == 3
        );
    }
    assert!(
        (numbers(&found[0]["logprobs"]).iter().sum::<f64>() - found[0]["logprob"].as_f64().unwrap()).abs()
            < 1e-4
    );

    let many = Vec::from_iter(
        ["--raw", "-p", "1,", "-c", "16", "--no-kv-unified"].into_iter().chain(["--choice", "2,3"].repeat(9)),
    );
    assert_eq!(lines(&many), vec![found[0].clone(); 9]);

    let framed = r"<|im_start|>user\n1,<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(lines(&["-p", "1,", "--choice", "2"]), lines(&["--raw", "-p", framed, "--choice", "2"]));
    let table = score(&["--raw", "-p", "1 ", "--choice", "a"]).ok();
    assert!(
        table.out.ends_with("100.0%       1  \"a\"\n") && table.err.contains("would join to \"a\""),
        "{}",
        table.out
    );
}

#[test]
fn what_cannot_be_scored_says_why() {
    score(&[]).fails_with("there is no prompt");
    score(&["-p", "1"]).fails_with("needs two tokens");
    score(&["-p", "1", "--choice", ""]).fails_with("an empty text");
    score(&["--raw", "-p", "", "--choice", "1"]).fails_with("no start token");
    score(&["-p", "12", "-sys", "Be brief."]).fails_with("no template or system message");
    score(&["-p", "12", "--screen", "on"]).fails_with("needs every logit");
    score(&["-p", "12345", "-c", "4"]).fails_with("raise -c");
}

#[test]
fn a_forced_token_has_the_log_probability_that_scoring_gives_it() {
    let line = sample("--raw --reproducible --logprobs 1 --regex", &["1,2,3[45]"]);
    assert!(line["stats"]["forced"] == 5 && line["stats"]["forward_passes"] == 2, "{line}");
    let found = Vec::from_iter(
        line["logprobs"].as_array().unwrap().iter().map(|entry| entry["logprob"].as_f64().unwrap()),
    );
    let scored = lines(&["--raw", "-p", "Hello", "--choice", line["text"].as_str().unwrap()]);
    assert_eq!(found[..6], numbers(&scored[0]["logprobs"]));
}

#[test]
fn a_healed_text_goes_on_from_the_prompts_last_byte() {
    let line = sample("--raw --heal --regex", &["[a-z]{6}", "-p", "1 "]);
    let (text, prompt) = (line["text"].as_str().unwrap(), &line["healed_prompt"]);
    assert!(text.len() == 6 && [json!([3 + b'1']), json!([3 + b'1', 3 + b' '])].contains(prompt), "{line}");
    assert!(generate("--raw --heal -n 1 -p 1", &[]).ok().err.contains("a single token"));
    // The cursor may be at the start of a line.
    assert_eq!(run(&["generate", "-m", &MODEL, "--raw", "--heal", "--print-prompt"], "a\n").ok().out, "a\n");

    // A turn whose reasoning is split off reads only what follows the prompt too.
    let body = r#"{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "1 "}]}"#;
    for seed in ["1", "2", "3", "4"] {
        let [plain, split] = ["none", "deepseek"].map(|format| {
            let args = [
                "generate",
                "-m",
                &MODEL,
                "--request",
                "-",
                "--heal",
                "-n",
                "1",
                "-s",
                seed,
                "--reasoning-format",
                format,
            ];
            run(&args, body).ok().out
        });
        assert_eq!(plain, split);
    }

    let markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"];
    let coder = Tiny::new(Arch::Dense).controls(&markers).path().display().to_string();
    let printed = generate("--print-prompt --suffix", &[r"!\n", "-m", &coder]).ok().out;
    assert_eq!(printed, "<|fim_prefix|>Hello<|fim_suffix|>!\n<|fim_middle|>");
    assert_eq!(sample("--heal --choice 12 --suffix !", &["-m", &coder])["text"], "12");
    let at_the_start = run(&["generate", "-m", &coder, "-f", "-", "--suffix", "!", "--print-prompt"], "");
    assert_eq!(at_the_start.ok().out, "<|fim_prefix|><|fim_suffix|>!<|fim_middle|>");
    generate("--suffix !", &[]).fails_with("no markers for filling in the middle");
    generate("--suffix ! -sys Hi", &[]).fails_with("cannot be used with");
}
