//! Any GGUF model, through llama.cpp.

#![allow(unsafe_code)]

mod batch;
mod cells;
mod context;
mod header;
mod hook;
mod memory;
mod model;
mod options;
mod params;
mod passes;
mod tokenizer;

pub(crate) use context::LlamaEngine;
pub use model::Model;
pub use params::{LoadMode, ModelParams, SplitMode};
pub use tokenizer::TokenizeFlags;

fn thrown(exception: ggml_sys::Exception) -> crate::Error {
    crate::Error::Backend(exception.0)
}

/// Why llama.cpp failed, from the errors that it logged.
fn reason(errors: &[String]) -> String {
    // Each line starts with a function's name, and the later ones only repeat that it failed.
    let Some(line) = errors.first() else { return "llama.cpp failed; its log has the reason".into() };
    line.split_once(": ")
        .filter(|(name, _)| !name.contains(' '))
        .map_or(line.as_str(), |(_, text)| text)
        .into()
}
