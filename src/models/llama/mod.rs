//! Any GGUF model, through llama.cpp.
//!
//! `model` loads the weights, after `header` has checked the file. `context` is the engine that decodes with them, and
//! `hook` puts the samplers' subgraph into each graph that llama.cpp builds. `memory` keeps track of the cache.

#![allow(unsafe_code)]

mod adapter;
mod batch;
mod cells;
mod context;
mod header;
mod hook;
mod memory;
mod model;
mod mtp;
mod options;
mod params;
mod passes;
#[cfg(feature = "images")]
mod projector;
mod recommended;
mod reproducible;
mod rope;
mod screen;
mod tokenizer;

use std::ptr::NonNull;

pub use adapter::Adapter;
pub(crate) use context::LlamaEngine;
pub use model::Model;
pub(crate) use mtp::Layers;
pub use params::{LoadMode, ModelParams, SplitMode};
#[cfg(feature = "images")]
pub use projector::{Projector, ProjectorParams};
pub use tokenizer::TokenizeFlags;

use crate::graph::log::{capture_errors, reason};

/// The error for a C++ exception.
fn thrown(exception: ggml_sys::Exception) -> crate::Error {
    crate::Error::Backend(exception.0)
}

/// Runs `create`, which returns null if it fails. The error is llama.cpp's reason, be it logged, thrown or asserted.
///
/// # Safety
/// `create` changes nothing but what it creates.
unsafe fn create<T>(create: impl FnOnce() -> *mut T) -> Result<NonNull<T>, String> {
    // SAFETY: as the caller promises, and nothing is left of a failed attempt.
    let (raw, errors) = capture_errors(|| unsafe { ggml_sys::catch_assertions(create) });
    NonNull::new(raw.map_err(|exception| exception.0)?).ok_or_else(|| reason(&errors))
}
