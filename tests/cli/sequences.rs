//! The flags for adapters, for a prompt's cache, and for long runs.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;
use testkit::companions::Lora;
use testkit::{Arch, Tiny};

use crate::generate::{MODEL, file, generate, sample};
use crate::run;

fn logprobs(flags: &str) -> Value {
    sample(&format!("-n 8 --ignore-eos --logprobs 1 --reproducible {flags}"), &[])["logprobs"].take()
}

#[test]
fn adapters_apply_at_their_scales() {
    let files = [1, 2].map(|seed| Lora::new(seed, 4).write());
    let [a, b] = files.each_ref().map(|file| file.display());
    assert_eq!(logprobs(&format!("--lora-scaled {a}:0")), logprobs(""));
    assert_eq!(
        logprobs(&format!("--lora {a} --lora {b}")),
        logprobs(&format!("--lora-scaled {b}:1,{a}:1 --draft-ngram"))
    );
    let each =
        ["".into(), format!("--lora {a}"), format!("--lora-scaled {a}:0.5"), format!("--lora {a},{b}")]
            .map(|flags| logprobs(&flags));
    assert!(each.windows(2).all(|pair| pair[0] != pair[1]));

    let score =
        |more: &[&str]| run(&[&["score", "-m", &MODEL, "-p", "Some text"], more].concat(), "").ok().out;
    assert_ne!(score(&["--lora", &a.to_string()]), score(&[]));
    generate(&format!("--lora-scaled {a}"), &[]).fails_with("expected FILE:SCALE");
    generate(&format!("--lora-scaled {a}:nan"), &[]).fails_with("must be finite");
}

#[test]
fn a_prompt_cache_saves_the_prompt_and_changes_no_token() {
    for arch in [Arch::Dense, Arch::SlidingWindow, Arch::Hybrid] {
        let (directory, model) = (TempDir::new().unwrap(), Tiny::new(arch).path());
        let (path, story) =
            (directory.path().join("cache"), "Once upon a time there was a long prompt. ".repeat(3));
        let ask = |prompt: &str, flags: &str| {
            let flags = format!("-n 8 --ignore-eos --raw -m {} {flags}", model.display());
            let mut line = sample(&flags, &["-p", prompt]);
            (
                line["tokens"].take(),
                line["stats"]["cached_tokens"].as_u64().unwrap(),
                line["stats"]["prompt_tokens"].as_u64().unwrap(),
            )
        };
        let cache = format!("--prompt-cache {}", path.display());
        let (expected, _, n_prompt) = ask(&story, "");
        assert_eq!(ask(&story, &cache), (expected.clone(), 0, n_prompt));
        assert_eq!(ask(&story, &cache), (expected, n_prompt - 1, n_prompt), "{arch:?}");

        let (longer, saved) = (story.clone() + "And then more.", fs::read(&path).unwrap());
        let (expected, _, n_longer) = ask(&longer, "");
        assert_eq!(
            ask(&longer, &format!("{cache} --prompt-cache-ro")),
            (expected.clone(), n_prompt - 1, n_longer)
        );
        assert_eq!(fs::read(&path).unwrap(), saved);
        ask(&longer, &cache);
        assert_eq!(ask(&longer, &cache), (expected, n_longer - 1, n_longer));

        let len = path.metadata().unwrap().len();
        ask(&longer, &format!("{cache} --prompt-cache-all"));
        assert!(path.metadata().unwrap().len() > len);
    }
}

#[test]
fn a_prompt_cache_that_does_not_suit_is_an_error_and_stays_as_it_is() {
    let (directory, adapter) = (TempDir::new().unwrap(), Lora::new(1, 4).write());
    let ours = file(&directory, "ours", "");
    generate("-n 1 --prompt-cache", &[&ours]).ok();
    generate("-n 1 -c 99 -fa on --rope-scale 1 --prompt-cache", &[&ours]).ok();
    for (path, flags, reason) in [
        (&ours, format!("-m {}", Tiny::new(Arch::Dense).seed(1).path().display()), "(model: saved with"),
        (&ours, format!("--lora {}", adapter.display()), "(adapters: saved with"),
        (&ours, "-ctk q8_0".into(), "cache_type_k"),
        (&ours, "--prompt-cache-all --parallel 2".into(), "keeps one output"),
        (&file(&directory, "theirs", "nsgg\t\0\0\0"), String::new(), "llama.cpp's session file"),
        (&file(&directory, "notes", "My only copy"), String::new(), "not a saved sequence"),
    ] {
        let before = fs::read(path).unwrap();
        generate(&flags, &["--prompt-cache", path]).fails_with(reason);
        assert_eq!(fs::read(path).unwrap(), before);
    }
}

#[test]
fn a_shift_goes_on_past_the_context() {
    let n_tokens = |flags| {
        sample(&format!("-c 64 -n 200 --ignore-eos {flags}"), &[])["tokens"].as_array().unwrap().len()
    };
    assert!(n_tokens("--context-shift --no-context-shift") < 64);
    assert_eq!([n_tokens("--context-shift"), n_tokens("--context-shift --keep -1 --draft-ngram")], [200; 2]);
    generate("-c 64 --context-shift --keep 64", &[]).fails_with("tokens to keep");
    generate("--context-shift -ctk q8_0", &[]).fails_with("F16 or F32");
}

#[test]
fn rope_flags_are_llama_cpps() {
    assert_eq!(
        logprobs("--rope-freq-base 0 --rope-freq-scale 0 --yarn-orig-ctx 0 --yarn-ext-factor -1"),
        logprobs("")
    );
    assert_eq!(logprobs("--rope-scale 4"), logprobs("--rope-scaling linear --rope-freq-scale 0.25"));
    assert_ne!(
        logprobs("--rope-scale 4"),
        logprobs("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 1024")
    );
    assert_ne!(logprobs("--rope-scale 4"), logprobs(""));
    generate("--yarn-beta-fast 16", &[]).fails_with("has no effect");
}
