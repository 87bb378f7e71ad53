//! Safe ggml: devices, buffers and graphs.

#![allow(unsafe_code)]
#![allow(dead_code)]

mod device;
pub(crate) mod log;
pub(crate) mod rpc;
mod threads;

pub use device::{Device, Memory};
pub use log::log_to_tracing;
pub use rpc::serve;
#[allow(unused_imports)]
pub(crate) use threads::Threads;
