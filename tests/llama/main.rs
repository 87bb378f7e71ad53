//! The llama.cpp engine, on tiny models of each kind of memory.

mod contexts;
mod lfm2;
mod log;
mod models;
mod reproducible;
mod rows;
mod scores;
mod screen;
mod shortlist;
mod tokenizers;

use std::path::Path;

use ggml_sampler::{Device, Error, Model, ModelParams, Result, gguf};

fn on_cpu() -> ModelParams {
    ModelParams::default().devices([Device::cpu()])
}

fn load(path: &Path) -> Model {
    Model::load_with(path, on_cpu()).unwrap()
}

/// The file of a tiny dense model whose header `edit` has changed.
fn edited(edit: impl FnOnce(&mut gguf::Header)) -> tempfile::TempPath {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    testkit::Tiny::new(testkit::Arch::Dense).write_edited(&path, edit);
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
