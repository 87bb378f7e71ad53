//! Safe ggml: devices, buffers and graphs.
//!
//! A [`Tensor`] is `Copy` and takes operators, so graph code reads like its formula. The layer
//! offers only what every backend computes rightly, and no argument can make ggml abort.

#![allow(unsafe_code)]

mod access;
mod attention;
mod bits;
mod builder;
mod device;
#[cfg(feature = "llama")]
mod executor;
mod gguf;
mod index;
mod inspect;
mod layers;
pub(crate) mod log;
mod memory;
#[cfg(feature = "llama")]
pub(crate) mod nodes;
#[cfg(feature = "llama")]
mod output_layer;
mod raw;
mod rows;
pub(crate) mod rpc;
mod runner;
mod stream;
mod tensor;
mod threads;
mod view;

pub use attention::{AttentionMask, KvCache};
pub(crate) use bits::Bits;
pub use builder::Graph;
pub use device::{Device, Memory};
#[cfg(feature = "llama")]
pub(crate) use executor::Executor;
pub use gguf::{Gguf, GgufValue};
#[cfg(feature = "llama")]
pub(crate) use gguf::{Shape, TensorEntry};
pub use index::{Index, MAX_GATHER};
pub use inspect::DumpFormat;
pub use layers::{Rope, RopePairs};
pub use log::log_to_tracing;
pub use memory::{Buffer, Weights};
#[cfg(feature = "llama")]
pub(crate) use output_layer::{Bypass, OutputLayer, Product, Site, Terms, Transform};
pub(crate) use raw::{Argument, CustomOp, Foreign, try_build};
pub use rows::Permutation;
pub use rpc::serve;
pub(crate) use runner::Runner;
pub use tensor::Tensor;
pub(crate) use threads::Threads;
pub(crate) use view::View;

/// Calls into ggml, and turns a C++ exception into an error.
fn backend_call<T>(call: impl FnOnce() -> T) -> crate::Result<T> {
    ggml_sys::catch(call).map_err(|exception| crate::Error::Backend(exception.0))
}
