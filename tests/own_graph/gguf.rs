//! Reading weights and metadata, from sound files and from damaged ones.

use std::fs;

use ggml_sampler::graph::Gguf;
use ggml_sampler::{Device, Error, Result, sys};

use crate::support::{distance, evaluate, random, tiny_path};

const WIDTH: usize = 256;

/// A file with a key of each kind, and the tensor `w` of `[WIDTH, 2]`.
fn file(kind: sys::ggml_type, data: &[u8]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let list = |kind: u32, items: &[u8]| [&kind.to_le_bytes()[..], &2u64.to_le_bytes(), items].concat();
    let keys = [
        ("count", sys::GGUF_TYPE_INT16, (-300i16).to_le_bytes().to_vec()),
        ("ratio", sys::GGUF_TYPE_FLOAT32, 0.5f32.to_le_bytes().to_vec()),
        ("flag", sys::GGUF_TYPE_BOOL, vec![1]),
        ("name", sys::GGUF_TYPE_STRING, text("owl")),
        ("bytes", sys::GGUF_TYPE_ARRAY, list(sys::GGUF_TYPE_UINT8, &[7, 200])),
        ("words", sys::GGUF_TYPE_ARRAY, list(sys::GGUF_TYPE_STRING, &[text("a"), text("bc")].concat())),
    ];
    let mut out = [&b"GGUF"[..], &3u32.to_le_bytes(), &1u64.to_le_bytes(), &6u64.to_le_bytes()].concat();
    for (key, kind, value) in keys {
        out.extend([text(key), kind.to_le_bytes().to_vec(), value].concat());
    }
    out.extend(text("w").into_iter().chain(2u32.to_le_bytes()));
    out.extend([WIDTH as u64, 2].into_iter().flat_map(u64::to_le_bytes));
    out.extend(kind.to_le_bytes().into_iter().chain(0u64.to_le_bytes()));
    out.resize(out.len().next_multiple_of(32), 0);
    out.extend(data);
    out
}

fn open(bytes: &[u8]) -> Result<Gguf> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Gguf::open(&file)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, why: &str) {
    match result {
        Err(Error::Model { reason, .. }) => assert!(reason.contains(why), "{reason}"),
        other => panic!("{other:?}"),
    }
}

#[test]
fn metadata_is_typed() {
    let file = open(&file(sys::GGML_TYPE_F32, &[])).unwrap();
    assert_eq!(file.require::<i64>("count").unwrap(), -300);
    assert_eq!(file.require::<f32>("ratio").unwrap(), 0.5);
    assert!(file.require::<bool>("flag").unwrap());
    assert_eq!(file.require::<String>("name").unwrap(), "owl");
    assert_eq!(file.require::<Vec<usize>>("bytes").unwrap(), [7, 200]);
    assert_eq!(file.require::<Vec<String>>("words").unwrap(), ["a", "bc"]);
    assert_eq!(file.get::<bool>("absent\0").unwrap(), None);

    assert_refused(file.require::<bool>("absent"), "no key absent");
    assert_refused(file.get::<u32>("count"), "count is not an integer from 0 to 4294967295");
    assert_refused(file.get::<f32>("name"), "name is not a float");
    assert_refused(file.get::<u8>("bytes"), "bytes is not an integer");
    assert_refused(file.get::<Vec<i8>>("bytes"), "bytes is not an array");
    assert_refused(file.weights(&Device::cpu(), "v"), "no tensor v");
}

#[test]
fn quantised_weights_hold_the_files_values() {
    // Blocks of an F16 scale, here 0.5, and 32 signed bytes.
    let block = |i: usize| [0x00, 0x38].into_iter().chain((0..32).map(move |j| (j - i as i8) as u8));
    let data: Vec<_> = (0..2 * WIDTH / 32).flat_map(block).collect();
    let weights = open(&file(sys::GGML_TYPE_Q8_0, &data)).unwrap().weights(&Device::cpu(), "w").unwrap();
    assert_eq!(weights.shape(), [WIDTH, 2]);
    let values =
        evaluate(&Device::cpu(), 2 * WIDTH, move |graph| graph.lookup(&weights, graph.arange(2).to_index(2)));
    let expected: Vec<_> = (0..2 * WIDTH).map(|i| 0.5 * ((i % 32) as f32 - (i / 32) as f32)).collect();
    assert_eq!(distance(&values.unwrap(), &expected), 0.0);
}

#[test]
fn every_type_is_refused_or_can_be_looked_up_and_multiplied() {
    let data: Vec<_> = random(16 * WIDTH, 1).iter().map(|x| (x.abs() * 255.0) as u8).collect();
    let mut n_usable = 0;
    for kind in 0..sys::GGML_TYPE_COUNT + 2 {
        match open(&file(kind, &data)).and_then(|file| file.weights(&Device::cpu(), "w")) {
            Ok(weights) => {
                evaluate(&Device::cpu(), 4, move |graph| {
                    graph.lookup(&weights, graph.arange(2).to_index(2)).linear(&weights)
                })
                .unwrap();
                n_usable += 1;
            }
            Err(error) => assert!(matches!(error, Error::Model { .. }), "{error}"),
        }
    }
    assert_eq!(n_usable, 27);
}

#[test]
fn a_damaged_file_is_an_error() {
    assert!(matches!(Gguf::open("no such file"), Err(Error::Io { .. })));
    assert!(Gguf::open(tiny_path().parent().unwrap()).is_err());

    let sound = file(sys::GGML_TYPE_F16, &[0; 4 * WIDTH]);
    let use_all = |bytes: &[u8]| {
        let file = open(bytes)?;
        for key in ["count", "ratio", "flag", "name", "bytes", "words"] {
            let _ = file.get::<Vec<String>>(key);
        }
        file.weights(&Device::cpu(), "w")
    };
    use_all(&sound).unwrap();
    let header = sound.len() - 4 * WIDTH;
    for len in (0..=header).chain([sound.len() - 1]) {
        assert!(matches!(use_all(&sound[..len]), Err(Error::Model { .. })), "cut to {len} bytes");
    }
    // Some changes leave a valid file.
    let mut n_refused = 0;
    for (at, byte) in (0..header).flat_map(|at| [0, 1, 9, 0x7f, 0xff].map(|byte| (at, byte))) {
        let mut bytes = sound.clone();
        bytes[at] = byte;
        n_refused += usize::from(use_all(&bytes).is_err());
    }
    assert!(n_refused > header, "{n_refused}");
}
