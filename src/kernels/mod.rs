//! The CPU form of a chain, in SIMD.
//!
//! [`scan`] reads a row once and keeps the maximum of each block. Those maxima let every later
//! step pass over the blocks that cannot matter, so most chains never read the row again.

mod block;
mod deferred;
pub(crate) mod op;
pub(crate) mod program;
mod race;
mod row;
mod select;
mod simd;
mod softmax;
mod survivors;
#[cfg(test)]
mod tests;

pub(crate) use survivors::{Survivors, Workspace};

pub(crate) use crate::noise::BLOCK;

/// Writes the largest logit of each [`BLOCK`] that is not NaN, or -inf if there is none. The last
/// block may be short.
pub(crate) fn scan(logits: &[f32], maxima: &mut [f32]) {
    block::scan(simd::Isa::widest(), logits, maxima);
}
