//! Tool calls: learning a template's format, keeping to it, and reading it back.

#[path = "../common/mod.rs"]
mod common;
#[path = "../constraints/schemas/random.rs"]
mod random;

mod bodies;
mod generation;
mod promise;
mod prompts;
mod round_trip;
mod support;
mod templates;
mod turns;
