//! Grammars, triggers and reasoning: their masks, and what is generated under them.

mod cache;
mod gbnf;
mod masks;
mod sources;
mod support;
mod wrappers;
