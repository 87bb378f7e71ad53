//! Samples LLM tokens inside the model's ggml compute graph.

pub mod constraint;
mod error;
mod vocabulary;

pub use error::{Error, Result};
pub use vocabulary::{Token, TokenKind, Tokenizer, Vocabulary};
