//! The kernel, which runs a program on the CPU with SIMD code.
//!
//! [`scan`] reads a row once and keeps the maximum of each block. Those maxima let every later step skip the blocks
//! that cannot matter, so most chains never read the whole row again.
//!
//! [`kernel`] runs a row's ops on its [`Survivors`]. The logits come from a [`source`], which may know only some of
//! them; [`proof`] then checks that the others cannot change the result. [`node`] wraps it all as a ggml op.

mod block;
mod deferred;
mod kernel;
mod node;
mod ops;
mod proof;
mod race;
mod ranking;
mod request;
mod row;
#[cfg(feature = "llama")]
pub(crate) mod screen;
mod select;
mod shortlist;
pub(crate) mod simd;
mod softmax;
mod source;
mod survivors;
#[cfg(test)]
mod tests;
mod unseen;

pub(crate) use kernel::Report;
pub(crate) use node::KernelForm;
#[cfg(feature = "llama")]
pub(crate) use node::Screener;
pub(crate) use request::plan;
pub(crate) use shortlist::{Finisher, Reply};
use survivors::{Survivors, Workspace};

use crate::program::noise::BLOCK;

/// Writes the largest logit of each [`BLOCK`], ignoring NaN, or -inf if there is none. The last block may be short.
fn scan(logits: &[f32], maxima: &mut [f32]) {
    block::scan(simd::Isa::widest(), logits, maxima);
}
