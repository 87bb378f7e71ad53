//! Samples LLM tokens inside the model's ggml compute graph.

pub mod constraint;
mod error;
pub mod graph;
mod noise;
mod vocabulary;

pub use error::{Error, Result};
pub use graph::Device;
pub use vocabulary::{Token, TokenKind, Tokenizer, Vocabulary};
