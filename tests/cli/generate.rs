//! `generate`, on a tiny random model.

use std::io::Read;
use std::sync::LazyLock;

use serde_json::{Value, json};
use testkit::predictor::{Family, Layer, Predictor};
use testkit::{Arch, Quant, Size, Tiny, smollm2};

use crate::{Run, command, run};

pub static MODEL: LazyLock<String> = LazyLock::new(|| Tiny::new(Arch::Dense).path().display().to_string());

/// The arguments, with `flags` split at spaces.
fn args<'a>(flags: &'a str, more: &[&'a str]) -> Vec<&'a str> {
    let base = ["generate", "-m", &MODEL, "-t", "1", "-p", "Hello", "-s", "7"];
    base.into_iter().chain(flags.split_whitespace()).chain(more.iter().copied()).collect()
}

pub fn generate(flags: &str, more: &[&str]) -> Run {
    run(&args(flags, more), "")
}

pub fn sample(flags: &str, more: &[&str]) -> Value {
    generate(&format!("--json {flags}"), more).ok().lines().remove(0)
}

fn tokens(flags: &str, more: &[&str]) -> Value {
    sample(&format!("-n 24 --ignore-eos {flags}"), more)["tokens"].take()
}

pub fn file(directory: &tempfile::TempDir, name: &str, text: &str) -> String {
    let path = directory.path().join(name);
    std::fs::write(&path, text).unwrap();
    path.display().to_string()
}

#[test]
fn a_reproducible_run_keeps_its_log_probabilities_in_any_batch() {
    let logprobs = |flags| {
        sample(&format!("-n 24 --ignore-eos --logprobs 2 --reproducible {flags}"), &[])["logprobs"].take()
    };
    assert_eq!(logprobs(""), logprobs("-b 5 --draft-ngram --draft 4 --draft-branches 2"));
    generate("--reproducible -fa off", &[]).fails_with("cannot be combined with `reproducible`");
}

#[test]
fn a_model_drafts_with_its_own_layer() {
    let predictor = Predictor(Family::Qwen, Layer::Right);
    let [model, sidecar] = [predictor.write(), predictor.write_sidecar()];
    let sample = |flags: &str| {
        let base = format!("generate --raw -p Hello -s 7 -t 1 -n 28 --ignore-eos --json {flags} -m");
        run(&base.split_whitespace().chain(model.to_str()).collect::<Vec<_>>(), "").ok().lines().remove(0)
    };
    for flags in ["--draft-p-min 0".into(), format!("--model-draft {}", sidecar.display())] {
        let drafted = sample(&format!("--draft-mtp --draft-fixed {flags}"));
        assert_eq!(
            (&drafted["tokens"], &drafted["stats"]["forward_passes"]),
            (&sample("")["tokens"], &json!(4))
        );
    }
    generate("--draft-mtp", &[]).fails_with("it has no multi-token-prediction layer");
}

#[test]
fn a_screen_changes_no_token() {
    let model = Tiny::new(Arch::Dense).n_vocab(20_000).path().display().to_string();
    let generate = |flags: &str| {
        let base = [
            "generate",
            "-m",
            &model,
            "-p",
            "Hello",
            "-s",
            "7",
            "--ignore-eos",
            "--json",
            "--top-k",
            "5",
            "-t",
            "1",
        ];
        run(&base.into_iter().chain(flags.split(' ')).collect::<Vec<_>>(), "")
    };
    let [auto, on, off, short] = ["-n 100", "-n 100 --screen on", "-n 100 --screen off", "-n 50"]
        .map(|flags| generate(flags).ok().lines().remove(0));
    assert!(auto["tokens"] == off["tokens"] && on["tokens"] == off["tokens"]);
    let [auto, on, off, short] =
        [auto, on, off, short].map(|line| line["stats"]["head_rows"].as_u64().unwrap() / 20_000);
    assert!(on < 15 && (32..45).contains(&auto) && (off, short) == (100, 50), "{on}, {auto}, {off}, {short}");
    generate("--screen on --form device").fails_with("cannot be screened: another form was forced");
    let whole = generate("-n 4 --screen on --logprobs 1").ok();
    assert!(whole.err.starts_with("warning: --screen on served no output"), "{}", whole.err);
}

#[test]
fn prints_text_or_json() {
    let json = generate("-n 8 --ignore-eos --json", &[]).ok();
    let line = &json.lines()[0];
    assert_eq!(json.err, "", "llama.cpp's log is quiet");
    assert_eq!((&line["finish_reason"], line["tokens"].as_array().unwrap().len()), (&json!("length"), 8));
    assert_eq!(line["stats"]["forward_passes"], 8);
    for positive in ["seconds", "sampling_nodes", "bytes_read"] {
        assert!(line["stats"][positive].as_f64().unwrap() > 0.0, "{line}");
    }
    assert_eq!(["drafted", "accepted", "forced"].map(|zero| &line["stats"][zero]), [0; 3]);

    let text = generate("-n 8 --ignore-eos -v", &[]).ok();
    assert_eq!(text.out, format!("{}\n", line["text"].as_str().unwrap()));
    assert!(text.err.contains("llama_model_loader") && text.err.ends_with("seed 7]\n"), "{}", text.err);
}

#[test]
fn has_llama_cpps_defaults_and_flags() {
    let default = tokens("", &[]);
    assert_eq!(
        tokens("--top-k 40 --top-p 0.95 --min-p 0.05 --temp 0.8 -ngl -1 -t -1 -c 0 -ub 512", &[]),
        default
    );
    assert_eq!(tokens("--max-top-k 64 --portable", &[]), default);
    assert_ne!(tokens("--top-k -1 --min-p 0 --top-p 1", &[]), default);
    assert_ne!(tokens("--raw", &[]), default);
    assert_eq!(tokens("-sys", &[r"a\nb"]), tokens("--no-escape -sys", &["a\nb"]));
    assert_ne!(tokens("--presence-penalty -9 --repeat-last-n -1", &[]), default);
    assert_ne!(tokens("--mirostat 2 --mirostat-lr 0.2 -ctk q8_0 -fa off", &[]), default);
    assert_eq!(tokens("-l 99+100", &[]), json!(vec![99; 24]));
}

#[test]
fn every_form_gives_the_kernels_text() {
    let model = smollm2(Size::M135, Quant::Q8_0).display().to_string();
    let schema = r#"{"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"], "additionalProperties": false}"#;
    let base =
        ["generate", "-m", &model, "-t", "1", "-p", "Invent a sailor.", "-s", "7", "-n", "40", "--json"];
    let draft = ["--model-draft", &model, "--draft-fixed", "--draft", "3"];
    for job in [&[][..], &["--json-schema", schema], &draft] {
        let [kernel, device, shortlist] = ["auto", "device", "shortlist"]
            .map(|form| run(&[&base[..], job, &["--form", form]].concat(), "").ok().lines().remove(0));
        assert_eq!([&device["text"], &shortlist["text"]], [&kernel["text"]; 2], "{job:?}");
        let stat = |line: &Value, name: &str| line["stats"][name].as_u64().unwrap();
        assert!(stat(&kernel, "sampling_nodes") == 1 && stat(&device, "sampling_nodes") > 100);
        assert!(stat(&shortlist, "bytes_read") > 1000 * stat(&kernel, "bytes_read"));
        assert_eq!(stat(&shortlist, "whole_rows"), 0);
    }
    generate("--form device --portable", &[]).fails_with("cannot be used with");
    generate("--form gpu", &[]).fails_with("auto, device, shortlist");
}

#[test]
fn flags_override_a_parameter_file() {
    let directory = tempfile::tempdir().unwrap();
    let params =
        file(&directory, "p.json", "\u{feff}{\"seed\": 1, \"temperature\": 2,\r\n\"max_tokens\": 3}");
    assert_eq!(tokens("--params", &[&params]), tokens("--temp 2 --top-k 0 --top-p 1 --min-p 0", &[]));
    assert_eq!(sample("--ignore-eos --params", &[&params])["tokens"].as_array().unwrap().len(), 3);
}

#[test]
fn reads_the_prompt_from_a_file_or_standard_input() {
    let directory = tempfile::tempdir().unwrap();
    let prompt = file(&directory, "prompt", "\u{feff}Hello\r\n");
    let base = ["generate", "-m", &MODEL, "-t", "1", "-s", "7", "-n", "24", "--ignore-eos", "--json"];
    for run in [run(&base, "Hello\n"), run(&[&base[..], &["-f", &prompt]].concat(), "")] {
        assert_eq!(run.ok().lines()[0]["tokens"], tokens("", &[]));
    }
    run(&base, "").fails_with("no prompt");
}

#[test]
fn a_drawn_seed_repeats_the_run_and_samples_differ() {
    let lines = generate("-s -1 -n 24 --ignore-eos -np 3 --json --logprobs 2", &[]).ok().lines();
    assert!(lines.len() == 3 && lines[0]["tokens"] != lines[1]["tokens"]);
    assert_eq!(lines[2]["logprobs"][23]["top"].as_array().unwrap().len(), 2);
    let again = generate(&format!("-s {} -n 24 --ignore-eos -np 3", lines[0]["seed"]), &[]).ok();
    let section =
        |(i, line): (usize, &Value)| format!("--- {} ---\n{}\n", i + 1, line["text"].as_str().unwrap());
    assert_eq!(again.out, lines.iter().enumerate().map(section).collect::<String>());
}

#[test]
fn a_lenient_schema_names_what_it_leaves_out() {
    let schema =
        r#"{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": true}"#;
    generate("-j", &[schema]).fails_with(
        "`uniqueItems` at # cannot be enforced; lenient mode leaves it out (--json-schema-lenient",
    );
    let run = generate("--json-schema-lenient -j", &[schema]).ok();
    assert_eq!(run.out, "[1, 1]\n");
    assert!(
        run.err
            .starts_with("warning: --json-schema: the schema keyword `uniqueItems` at # is not enforced\n"),
        "{}",
        run.err
    );
    generate("--json-schema-lenient --regex a", &[]).fails_with("cannot be used with");
    generate("--mask-budget 1 --regex a", &[]).fails_with("budget");
}

#[test]
fn constrains_the_output() {
    let directory = tempfile::tempdir().unwrap();
    let gbnf = file(&directory, "g.gbnf", "root ::= \"id: \" [0-9]{3}");
    let lark = file(&directory, "g.lark", "start: \"id: \" /[0-9]{3}/");
    for source in [
        ["--regex", r"id: [0-9]{3}"],
        ["--grammar-file", &gbnf],
        ["--grammar-file", &lark],
        ["--choice", "id: 123"],
    ] {
        let line = sample("", &source);
        let digits = line["text"].as_str().unwrap().strip_prefix("id: ").unwrap();
        assert!(
            digits.len() == 3 && digits.parse::<u32>().is_ok() && line["finish_reason"] == "stop",
            "{line}"
        );
    }

    let schema = r#"{"type": "object", "properties": {"finished": {"type": "boolean"}}, "required": ["finished"], "additionalProperties": false}"#;
    for (flags, jumps) in [("-jf", true), ("--no-jump-forward --json-schema-file", false)] {
        let line = sample(flags, &[&file(&directory, "schema.json", schema)]);
        assert!(
            serde_json::from_str::<Value>(line["text"].as_str().unwrap()).unwrap()["finished"].is_boolean()
        );
        assert_eq!(line["stats"]["forced"] != 0, jumps);
    }

    // Token 36 is `!`, which the model would repeat for ever.
    let text = |flags| sample(&format!("-n 6 -l 36+100 {flags}"), &[])["text"].take();
    assert_eq!(text("--grammar-trigger !! --regex 7"), "!!7!!7");
    assert_eq!(text("--reasoning-start= --reasoning-end . --reasoning-budget 2 --regex 7"), "!!.7");
    assert_eq!(text("--reasoning-start= --reasoning-end !! --reasoning-budget -1 --regex 7"), "!!7");
    assert_eq!(text("-r !!!"), "");
}

#[test]
fn speculation_gives_the_same_tokens() {
    let flags = "--allowed-token-ids 100,101,102 --draft-fixed --draft 4";
    let plain = tokens("--allowed-token-ids 100,101,102", &[]);
    for drafter in [&["--draft-ngram"][..], &["-md", &MODEL], &["-md", &MODEL, "--draft-branches", "2"]] {
        let line = sample(&format!("-n 24 --ignore-eos {flags}"), drafter);
        assert!(line["tokens"] == plain && line["stats"]["accepted"] != 0, "{drafter:?}: {line}");
    }
}

#[test]
fn json_holds_no_control_characters() {
    let run = generate("--json --choice", &["\x1b[2J\u{9b}\x7f"]).ok();
    assert!(run.out.starts_with(r#"{"text":"\u001b[2J\u009b\u007f""#), "{}", run.out);
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let mut child = command(&args("--ignore-eos -np 256", &[])).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("error"));
}

#[test]
fn mistakes_are_named() {
    for (flags, message) in [
        ("--top-p 2", "top_p (2)"),
        ("--temp nan", "temperature (NaN)"),
        ("--mirostat 1 --top-k 5", "top_k"),
        ("--max-top-k 8", "max_top_k"),
        ("-l 5000+1", "logit_bias"),
        ("-n -3", "--n-predict"),
        ("-np 0", "n (0)"),
        ("-c 4", "prompt"),
        ("--logprobs 1", "--json"),
        ("--draft 4", "--model-draft"),
        ("--draft-ngram --draft-p-min 0.5", "--draft-p-min"),
        ("--draft-ngram --n-sampling-outputs-max 1", "n_sampling_outputs_max"),
        ("--regex a --choice b", "cannot be used with"),
        ("--regex (", "--regex"),
        ("--grammar root::=x", "line 1, column 8"),
        (r#"-j {"not":{}}"#, "`not`"),
        ("--params missing.json", "missing.json"),
        ("-m missing.gguf", "missing.gguf"),
        ("-m Cargo.toml", "Cargo.toml"),
        ("--device TPU9", "TPU9"),
        ("-sm tensor", "split_mode"),
    ] {
        generate(flags, &[]).fails_with(message);
    }
}

#[test]
fn a_prompt_in_utf16_is_named_with_or_without_its_mark() {
    for text in ["\u{feff}Hello", "Hello", "Привет", "आकाश नीला", "สวัสดี", "天空为什么是蓝色的"]
    {
        for encode in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<u8> = text.encode_utf16().flat_map(encode).collect();
            run(&["generate", "-m", &MODEL, "-n", "1", "-f", "-"], bytes).fails_with("UTF-16");
        }
    }
    for text in ["a\0b", "\t\t\na"] {
        run(&["generate", "-m", &MODEL, "-n", "1", "-f", "-"], text).ok();
    }
}

#[test]
fn an_error_points_to_the_flag_that_mends_it() {
    run(&["-m", &MODEL, "-p", "Hello"], "").fails_with("ggml-sampler generate");
    generate("-c 64 -p", &[&"word ".repeat(400)]).fails_with("--ctx-size");
    generate("-ub 0", &[]).fails_with("--ubatch-size");
    generate("--parallel 0", &[]).fails_with("set by --parallel");
}
