//! Real models, which are downloaded into the Hugging Face cache and converted on first use.
//!
//! A test that cannot get its model fails, so that it never passes without having run.

use std::path::PathBuf;

use ggml_sampler::convert::Quant;
use ggml_sampler::hub::{Hub, ModelSource};

/// The sizes of SmolLM2-Instruct.
#[derive(Debug, Clone, Copy)]
pub enum Size {
    M135,
    M360,
    B1_7,
}

/// The GGUF of SmolLM2-Instruct.
pub fn smollm2(size: Size, quant: Quant) -> PathBuf {
    let size = match size {
        Size::M135 => "135M",
        Size::M360 => "360M",
        Size::B1_7 => "1.7B",
    };
    let name = format!("HuggingFaceTB/SmolLM2-{size}-Instruct:{quant}");
    let path = name.parse::<ModelSource>().and_then(|source| source.resolve(|_| ()));
    path.unwrap_or_else(|error| panic!("{name} is needed: {error}"))
}

/// Fetches SmolVLM with its projector, and returns its name. `suffix` may name a quantisation, as in `:F16`.
pub fn smolvlm(suffix: &str) -> String {
    let name = format!("HuggingFaceTB/SmolVLM-256M-Instruct{suffix}");
    let files = Hub::from_env().and_then(|hub| hub.resolve_with_projector(&name.parse()?, |_| ()));
    files.unwrap_or_else(|error| panic!("{name} is needed: {error}"));
    name
}
