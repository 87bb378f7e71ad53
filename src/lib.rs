//! Samples LLM tokens inside the model's ggml compute graph.

#[cfg(feature = "chat")]
pub mod chat;
pub mod constraint;
#[cfg(feature = "convert")]
pub mod convert;
mod error;
// Not part of the stable API: it is public for the crate's own tests and benchmarks.
#[doc(hidden)]
pub mod gguf;
pub mod graph;
#[cfg(feature = "hub")]
pub mod hub;
mod kernels;
#[cfg(feature = "llama")]
#[allow(dead_code)]
#[path = "engine/llama/mod.rs"]
mod llama;
mod noise;
mod vocabulary;

pub use error::{Error, Result};
pub use graph::Device;
#[cfg(feature = "llama")]
pub use llama::{LoadMode, Model, ModelParams, SplitMode, TokenizeFlags};
pub use vocabulary::{Token, TokenKind, Tokenizer, Vocabulary};

/// The raw bindings, whose types the `as_raw` accessors return.
pub use ggml_sys as sys;
