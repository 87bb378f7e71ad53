//! Samples LLM tokens inside the model's ggml compute graph.

pub mod constraint;
mod error;
mod noise;
mod vocabulary;

pub use error::{Error, Result};
pub use vocabulary::{Token, TokenKind, Tokenizer, Vocabulary};
