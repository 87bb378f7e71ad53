//! Tool calls: learning a template's format, keeping to it, and reading it back.

#[path = "../common/mod.rs"]
mod common;

mod round_trip;
mod support;
mod templates;
