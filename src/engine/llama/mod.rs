//! Any GGUF model, through llama.cpp.

#![allow(unsafe_code)]

mod header;
mod model;
mod params;
mod tokenizer;

pub use model::Model;
pub use params::{LoadMode, ModelParams, SplitMode};
pub use tokenizer::TokenizeFlags;

/// Why llama.cpp failed, from the errors that it logged.
fn reason(errors: &[String]) -> String {
    // Each line starts with a function's name, and the later ones only repeat that it failed.
    let Some(line) = errors.first() else { return "llama.cpp failed; its log has the reason".into() };
    line.split_once(": ")
        .filter(|(name, _)| !name.contains(' '))
        .map_or(line.as_str(), |(_, text)| text)
        .into()
}
