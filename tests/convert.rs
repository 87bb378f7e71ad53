//! Conversion from safetensors. Expected tokens and logits are from transformers 5.27.1, in F32.

use std::fs;
use std::path::PathBuf;

use ggml_sampler::convert::{ConvertError, Quant, convert, convert_projector};
use ggml_sampler::{Error, Result};
use serde_json::json;
use tempfile::TempDir;
use testkit::peer::Peer;
use testkit::safetensors::Checkpoint;

struct Folder(TempDir);

impl Folder {
    fn new(checkpoint: &Checkpoint) -> Self {
        let dir = TempDir::new().unwrap();
        checkpoint.write(dir.path());
        Self(dir)
    }

    fn convert(&self, quant: Quant) -> Result<PathBuf> {
        let output = self.0.path().join("model.gguf");
        convert(self.0.path(), &output, quant, |_, _| ()).map(|()| output)
    }

    /// The error of a conversion that must fail and leave no file.
    fn failure(&self) -> Error {
        let count = || fs::read_dir(self.0.path()).unwrap().count();
        let before = count();
        let error = self.convert(Quant::Q8_0).unwrap_err();
        assert_eq!(count(), before, "{error}");
        error
    }
}

fn converted(checkpoint: &Checkpoint, quant: Quant) -> Vec<u8> {
    fs::read(Folder::new(checkpoint).convert(quant).unwrap()).unwrap()
}

fn failure(change: Change) -> Error {
    let mut checkpoint = Checkpoint::new();
    change(&mut checkpoint);
    Folder::new(&checkpoint).failure()
}

type Change = fn(&mut Checkpoint);

#[test]
fn smollm2_agrees_with_transformers() {
    let best = [(7042, 15.965), (260, 15.397), (3807, 14.235), (1217, 12.679), (2250, 12.518)];
    for (quant, tolerance) in [(Quant::F16, 0.05), (Quant::Q8_0, 0.5)] {
        let path = testkit::smollm2(testkit::Size::M135, quant);
        let peer = Peer::load(&path);
        let expected = [
            788, 216, 33, 41, 38, 41, 28, 216, 15486, 46494, 216, 12123, 366, 23, 15107, 116, 218, 3683, 982,
            1116, 197, 3272, 1470, 23274, 115, 40993, 179, 120, 248, 1715, 2,
        ];
        assert_eq!(
            peer.tokenize("In 1969,  naïve  coders' 🦀 didn't\n\n\tprint(\"日本語\")<|im_end|>"),
            expected
        );

        let prompt = peer.tokenize("The capital of France is");
        assert_eq!(prompt, [504, 3575, 282, 4649, 314]);
        let logits = peer.logits(&prompt);
        for (token, logit) in best {
            assert!((logits[token] - logit).abs() < tolerance, "{quant}, {token}: {}", logits[token]);
        }
    }
}

#[test]
fn every_rope_scaling_agrees_with_transformers() {
    let llama3 = json!({"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                        "original_max_position_embeddings": 64});
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64});
    let prompt: Vec<u32> = (0..100).map(|i| (i * 37 + 5) % 272).collect();
    for (scaling, expected) in [
        (json!(null), [0.268, 0.438, -0.464, -0.955, -2.078, 0.075]),
        (json!({"type": "linear", "factor": 4.0}), [-0.594, 0.937, -0.387, -0.295, -1.421, 0.674]),
        (yarn, [0.619, -0.007, 0.951, -1.514, -1.425, -0.033]),
        (llama3, [0.042, 0.784, 1.123, 0.445, -1.175, -1.808]),
    ] {
        let mut checkpoint = Checkpoint::new();
        checkpoint.config["rope_scaling"] = scaling.clone();
        let folder = Folder::new(&checkpoint);
        let logits = &Peer::load(&folder.convert(Quant::F16).unwrap()).logits(&prompt)[..6];
        assert!(logits.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.02), "{scaling}: {logits:?}");
    }
}

#[test]
fn a_sentencepiece_tokenizer_agrees_with_transformers() {
    let folder = Folder::new(&Checkpoint::new());
    let peer = Peer::load(&folder.convert(Quant::Q8_0).unwrap());
    // `bc` has a higher id than `ab`, but is merged first.
    assert_eq!(peer.tokenize("abc ab"), [1, 265, 264, 259, 263]);
    assert_eq!(peer.tokenize("a é\n"), [1, 265, 259, 198, 172, 13]);
    assert_eq!(peer.tokenize("cab<tool>a</s>b"), [1, 259, 262, 263, 266, 265, 2, 259, 261]);
    assert_eq!(peer.0.meta_val_str("tokenizer.chat_template").unwrap(), "{{ messages[0].content }}");
}

#[test]
fn shards_and_the_newer_config_give_the_same_file() {
    let mut other = Checkpoint { n_shards: 3, ..Checkpoint::new() };
    let theta = other.config["rope_theta"].take();
    other.config["rope_parameters"] = json!({"rope_type": "default", "rope_theta": theta});
    assert!(converted(&other, Quant::Q8_0) == converted(&Checkpoint::new(), Quant::Q8_0));
}

#[test]
fn byte_order_marks_change_nothing() {
    let checkpoint = Checkpoint { n_shards: 2, ..Checkpoint::new() };
    let folder = Folder::new(&checkpoint);
    for (name, bytes) in checkpoint.files().iter().filter(|(name, _)| !name.ends_with(".safetensors")) {
        fs::write(folder.0.path().join(name), ["\u{feff}".as_bytes(), bytes].concat()).unwrap();
    }
    assert!(fs::read(folder.convert(Quant::Q8_0).unwrap()).unwrap() == converted(&checkpoint, Quant::Q8_0));

    fs::write(folder.0.path().join("config.json"), b"\xff\xfe{\0}\0").unwrap();
    assert!(folder.failure().to_string().contains("must be UTF-8"));
}

#[test]
fn quantised_weights_are_ggml_s_own() {
    #[allow(unsafe_code)]
    fn quantize(kind: ggml_sys::ggml_type, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0u8; size_of_val(values)];
        let (source, len) = (values.as_ptr(), values.len() as i64);
        // SAFETY: `values` is one row of whole blocks, and no type is wider than F32.
        let written = unsafe {
            ggml_sys::ggml_quantize_chunk(
                kind,
                source,
                bytes.as_mut_ptr().cast(),
                0,
                1,
                len,
                std::ptr::null(),
            )
        };
        bytes.truncate(written);
        bytes
    }

    let mut checkpoint = Checkpoint::new();
    let values = &mut checkpoint.tensors.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1;
    values[..32].fill(0.0);
    let values = values.clone();
    for (quant, kind) in [
        (Quant::F16, ggml_sys::GGML_TYPE_F16),
        (Quant::Q8_0, ggml_sys::GGML_TYPE_Q8_0),
        (Quant::Q4_0, ggml_sys::GGML_TYPE_Q4_0),
    ] {
        let expected = quantize(kind, &values);
        assert!(
            converted(&checkpoint, quant).windows(expected.len()).any(|bytes| bytes == expected),
            "{quant}"
        );
    }
}

#[test]
fn what_cannot_be_converted_says_how_to_get_a_gguf() {
    let cases: [(Change, &str); 7] = [
        (|c| c.config["architectures"][0] = json!("Qwen3ForCausalLM"), "Qwen3ForCausalLM"),
        (|c| c.config["sliding_window"] = json!(4096), "sliding_window = 4096"),
        (|c| c.config["quantization_config"] = json!({}), "already quantised"),
        (|c| c.config["rope_scaling"] = json!({"type": "dynamic"}), "dynamic RoPE"),
        (|c| c.tokenizer["model"]["type"] = json!("Unigram"), "Unigram"),
        (|c| c.tokenizer["normalizer"] = json!({"type": "Lowercase"}), "Lowercase"),
        (|c| _ = c.tensors.insert("q_norm.weight".into(), (vec![1], vec![1.0])), "q_norm.weight"),
    ];
    for (change, words) in cases {
        let error = failure(change);
        assert!(matches!(error, Error::Convert(ConvertError::Unsupported { .. })), "{error}");
        assert!(
            error.to_string().contains(words) && error.to_string().contains("convert_hf_to_gguf"),
            "{error}"
        );
    }
}

#[test]
fn files_that_disagree_are_corrupt() {
    let cases: [(Change, &str); 10] = [
        (|c| c.config["rms_norm_eps"] = json!(-1), "rms_norm_eps is -1"),
        (|c| c.config["num_attention_heads"] = json!(0), "num_attention_heads"),
        (|c| c.config["num_key_value_heads"] = json!(3), "3 key-value heads"),
        (|c| c.config["rope_theta"] = json!(-1), "rope_theta is -1"),
        (|c| c.config["intermediate_size"] = json!(128), "has shape [96, 64]"),
        (|c| c.config["eos_token_id"] = json!(9999), "eos_token"),
        (|c| _ = c.tensors.remove("lm_head.weight"), "lm_head.weight is missing"),
        (|c| c.tensors.get_mut("lm_head.weight").unwrap().1[77] = f32::NAN, "holds NaN"),
        (|c| c.tokenizer["model"]["vocab"]["zz"] = json!(272), "id 272"),
        (|c| c.tokenizer["added_tokens"][3]["content"] = json!("ab"), "repeated"),
    ];
    for (change, words) in cases {
        let error = failure(change);
        assert!(matches!(error, Error::Convert(ConvertError::Corrupt { .. })), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_truncated_or_overwritten_file_is_named() {
    let checkpoint = Checkpoint { n_shards: 2, ..Checkpoint::new() };
    let folder = Folder::new(&checkpoint);
    for (name, whole) in checkpoint.files().into_iter().filter(|(name, _)| !name.ends_with(".jinja")) {
        let file = folder.0.path().join(&name);
        let mut damaged =
            [0, 5, 20, whole.len() / 2, whole.len() - 1].map(|len| whole[..len].to_vec()).to_vec();
        damaged.extend([0, 8].map(|start| [&whole[..start], &[0xff; 8], &whole[start + 8..]].concat()));
        for bytes in damaged {
            fs::write(&file, bytes).unwrap();
            let error = folder.failure();
            assert!(
                matches!(&error, Error::Convert(ConvertError::Corrupt { path, .. }) if *path == file),
                "{error}"
            );
        }
        fs::write(&file, whole).unwrap();
    }
    folder.convert(Quant::Q8_0).unwrap();
}

#[test]
fn a_projector_is_converted_apart_from_its_language_model() {
    let projector = |checkpoint: &Checkpoint| {
        let folder = Folder::new(checkpoint);
        let output = folder.0.path().join("mmproj.gguf");
        let result = convert_projector(folder.0.path(), &output, |_, _| ());
        assert_eq!(output.exists(), result.is_ok());
        result.map_err(|error| error.to_string())
    };
    let seeing = || Checkpoint::new().with_vision();
    assert_eq!(converted(&seeing(), Quant::Q8_0), converted(&Checkpoint::new(), Quant::Q8_0));
    assert_eq!(projector(&seeing()), Ok(()));
    assert!(projector(&Checkpoint::new()).unwrap_err().contains("no projector"));
    for (key, value, reason) in [
        ("hidden_act", json!("relu"), "hidden_act"),
        ("image_size", json!(32), "tiles of 16 pixels"),
        ("patch_size", json!(0), "patch_size"),
        ("num_hidden_layers", json!(2), "layers.1.layer_norm1.weight is missing"),
    ] {
        let mut checkpoint = seeing();
        checkpoint.config["vision_config"][key] = value;
        let error = projector(&checkpoint).unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
}
