//! Tool calls: learning a template's format, keeping to it, and reading it back.

mod bodies;
mod generation;
mod promise;
mod prompts;
mod round_trip;
mod support;
mod templates;
mod turns;
