//! Grammars, triggers and reasoning: their masks, and what is generated under them.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/peer.rs"]
mod peer;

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
