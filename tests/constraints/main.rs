//! Grammars, triggers and reasoning: their masks, and what is generated under them.

mod budget;
mod cache;
mod gbnf;
mod generation;
mod llama_cpp;
mod masks;
mod schemas;
mod sources;
mod support;
mod wrappers;
