//! Loading: options, metadata, and files that must be refused.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, panic};

use ggml_sampler::gguf::Header;
use ggml_sampler::{Device, Error, Model, ModelParams, SplitMode};
use testkit::{Arch, CHATML, Tiny};

use crate::{assert_invalid, edited, lfm2, load, on_cpu};

fn refusal(path: &Path, params: ModelParams) -> String {
    match Model::load_with(path, params) {
        Err(Error::Model { path: named, reason }) if named == path => reason,
        other => panic!("expected the file to be refused, got {other:?}"),
    }
}

#[test]
fn metadata_is_readable() {
    let model = load(&Tiny::new(Arch::Dense).suppress(&[7, 9]).path());
    assert_eq!(model.metadata("general.architecture"), Some("llama"));
    assert_eq!(model.metadata("llama.block_count"), Some("2"));
    assert_eq!(model.metadata("no.such.key"), None);
    assert!(model.metadata_keys().any(|key| key == "general.name"));
    assert_eq!(model.chat_template(), Some(CHATML));
    assert_eq!(model.n_ctx_train(), Tiny::N_CTX_TRAIN);
    assert_eq!(model.suppressed_tokens(), [7, 9]);
    assert_eq!((model.bos_token(), model.eos_token()), (Some(1), Some(2)));
    assert_eq!(model.devices(), []);
}

#[test]
fn a_missing_file_is_an_io_error() {
    let dir = tempfile::tempdir().unwrap();
    assert!(matches!(Model::load(dir.path().join("none.gguf")), Err(Error::Io { .. })));
    assert!(matches!(Model::load("a\0b"), Err(Error::Io { .. })));
    assert!(Model::load(dir.path()).is_err());
}

#[test]
fn a_truncated_or_foreign_file_is_refused_with_the_reason() {
    let whole = fs::read(Tiny::new(Arch::Dense).path()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, reason) in [
        (&b"<!DOCTYPE html><title>404</title>"[..], "magic"),
        (&whole[..0], "not a whole GGUF"),
        (&whole[..20], "not a whole GGUF"),
        (&whole[..5000], "not a whole GGUF"),
        (&whole[..whole.len() / 2], "bounds"),
        (&whole[..whole.len() - 100], "bounds"),
    ] {
        fs::write(file.path(), bytes).unwrap();
        let found = refusal(file.path(), on_cpu());
        assert!(found.contains(reason), "{} bytes: {found}", bytes.len());
    }
}

#[test]
fn a_bad_header_is_refused_with_the_reason() {
    type Edit = fn(&mut Header);
    let cases: [(Edit, &str); 10] = [
        (|header| header.set("general.architecture", "gpt9"), "gpt9"),
        (|header| header.set("lfm2.block_count", 0u32), "block_count is 0"),
        (|header| header.set("lfm2.block_count", 9999u32), "block_count is 9999"),
        (|header| header.set("lfm2.embedding_length", 32u32), "wrong shape"),
        (|header| header.set("lfm2.embedding_length", "wide"), "wrong type"),
        (|header| header.set("lfm2.expert_used_count", 1u32), "expert_used_count is 1"),
        (|header| header.set("lfm2.rope.scaling.type", "cubic"), "cubic"),
        (|header| header.set("lfm2.pooling_type", 1u32), "embedding model"),
        (|header| header.set("lfm2.attention.causal", false), "embedding model"),
        (|header| header.set("tokenizer.ggml.tokens", vec!["a"; lfm2::tokens().0.len()]), "\"a\" twice"),
    ];
    for (edit, reason) in cases {
        let found = refusal(&lfm2::write(edit), on_cpu());
        assert!(found.contains(reason), "{found:?} does not say {reason:?}");
    }
}

#[test]
fn what_llama_cpp_asserts_about_a_header_is_an_error() {
    type Edit = fn(&mut Header);
    let cases: [(Edit, &str); 6] = [
        (|header| header.set("llama.expert_count", 8u32), "n_expert_used"),
        (|header| header.set("llama.nextn_predict_layers", 3u32), "n_layer_nextn"),
        (|header| header.set("llama.expert_group_count", 1u32), "n_expert_groups"),
        (
            |header| header.set("llama.attention.head_count_kv", vec![1u32, 5]),
            "is 5, which 2 heads cannot share",
        ),
        (|header| header.set("llama.attention.layer_norm_rms_epsilon", -1f32), "epsilon is -1"),
        (|header| header.set("llama.attention.layer_norm_rms_epsilon", f32::NAN), "epsilon is NaN"),
    ];
    for (edit, reason) in cases {
        let found = refusal(&edited(edit), on_cpu());
        assert!(found.contains(reason), "{found:?} does not say {reason:?}");
    }
}

#[test]
fn a_model_with_an_encoder_is_refused() {
    let found = refusal(&lfm2::write(|header| header.set("general.architecture", "t5")), on_cpu());
    assert!(found.contains("encoder"), "{found}");
}

#[test]
fn check_tensors_finds_a_bad_weight() {
    let path = lfm2::write(|_| ());
    let mut bytes = fs::read(&path).unwrap();
    let end = bytes.len();
    bytes[end - 4..].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(&path, bytes).unwrap();
    load(&path);
    let found = refusal(&path, on_cpu().check_tensors(true));
    assert!(found.contains("nan") || found.contains("invalid data"), "{found}");
}

#[test]
fn bad_options_are_named() {
    let path = Tiny::new(Arch::Dense).path();
    let with = |params| Model::load_with(&path, params);
    assert_invalid(with(on_cpu().split_mode(SplitMode::Tensor)), "split_mode");
    assert_invalid(with(on_cpu().main_gpu(1)), "main_gpu");
    assert_invalid(with(on_cpu().tensor_split([1.0, 1.0])), "tensor_split");
    assert_invalid(with(on_cpu().override_tensor("a\0", Device::cpu())), "override_tensor");
    let found = refusal(&path, on_cpu().override_tensor("ffn_(", Device::cpu()));
    assert!(found.contains("expression") || found.contains("regex"), "{found}");
}

#[cfg(target_os = "linux")]
#[test]
fn the_file_is_mapped_only_if_asked() {
    use ggml_sampler::LoadMode;

    for (mode, mapped) in [(LoadMode::Mmap, true), (LoadMode::Read, false)] {
        let path = lfm2::write(|_| ());
        let _model = Model::load_with(&path, on_cpu().load_mode(mode)).unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(maps.contains(path.to_str().unwrap()), mapped, "{mode:?}");
    }
}

#[test]
fn progress_is_reported_and_can_cancel() {
    let path = Tiny::new(Arch::Dense).path();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let params = on_cpu().on_progress(move |fraction| {
        record.lock().unwrap().push(fraction);
        true
    });
    Model::load_with(&path, params).unwrap();
    let seen = seen.lock().unwrap();
    assert!(seen.len() > 2 && seen.is_sorted() && seen.last() == Some(&1.0), "{seen:?}");

    assert!(refusal(&path, on_cpu().on_progress(|fraction| fraction < 0.5)).contains("cancelled"));
    let panicking = || Model::load_with(&path, on_cpu().on_progress(|_| panic!("in the callback")));
    assert_eq!(panic::catch_unwind(panicking).unwrap_err().downcast_ref(), Some(&"in the callback"));
}
