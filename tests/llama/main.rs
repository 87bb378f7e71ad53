//! The llama.cpp engine, on tiny models of each kind of memory.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/derived.rs"]
mod derived;
#[path = "../common/stock.rs"]
mod stock;
#[path = "../common/workload.rs"]
mod workload;

mod contexts;
mod lfm2;
mod models;
mod reproducible;
mod rows;
mod scores;
mod screen;
#[cfg(all(feature = "hub", feature = "chat"))]
mod shortlist;
mod tokenizers;

use std::path::Path;
use std::sync::Once;

use ggml_sampler::{Device, Error, Model, ModelParams, Result, gguf, graph};

fn on_cpu() -> ModelParams {
    static QUIET: Once = Once::new();
    QUIET.call_once(graph::log_to_tracing);
    ModelParams::default().devices([Device::cpu()])
}

fn load(path: &Path) -> Model {
    Model::load_with(path, on_cpu()).unwrap()
}

/// The file of a tiny dense model whose header `edit` has changed.
fn edited(edit: impl FnOnce(&mut gguf::Header)) -> tempfile::TempPath {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    common::Tiny::new(common::Arch::Dense).write_edited(&path, edit);
    path
}

#[track_caller]
fn assert_invalid<T>(result: Result<T>, expected: &str) {
    match result {
        Err(Error::Invalid { name, .. }) if name.contains(expected) => {}
        Err(error) => panic!("expected an invalid {expected}, got: {error}"),
        Ok(_) => panic!("expected an invalid {expected}, got no error"),
    }
}
