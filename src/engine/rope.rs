//! Settings that stretch a model's rotary positions.

use std::fmt;

/// How rotary positions are stretched over a longer context: llama.cpp's `--rope-scaling`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all, even if the model's file says so.
    None,
    /// Every frequency by the same factor.
    Linear,
    /// Low frequencies by the factor, and high ones less or not at all (Peng and others, 2023).
    Yarn,
}

impl fmt::Display for RopeScaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Linear => "linear",
            Self::Yarn => "yarn",
        })
    }
}

/// llama.cpp's RoPE and YaRN settings, for [`ContextParams::rope`](crate::ContextParams::rope). Settings that are left
/// out come from the model's file. A setting that would have no effect is an error when the context is made.
///
/// ```
/// use ggml_sampler::{ContextParams, RopeParams, RopeScaling};
///
/// // Four times the 32,768 tokens that the model was trained for.
/// let rope = RopeParams::default().scaling(RopeScaling::Yarn).freq_scale(0.25).yarn_orig_ctx(32_768);
/// let params = ContextParams::default().n_ctx(131_072).rope(rope);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[must_use]
pub struct RopeParams {
    pub(crate) scaling: Option<RopeScaling>,
    pub(crate) freq_base: Option<f32>,
    pub(crate) freq_scale: Option<f32>,
    pub(crate) yarn_orig_ctx: Option<usize>,
    pub(crate) yarn_ext_factor: Option<f32>,
    pub(crate) yarn_attn_factor: Option<f32>,
    pub(crate) yarn_beta_fast: Option<f32>,
    pub(crate) yarn_beta_slow: Option<f32>,
}

impl RopeParams {
    /// How positions are stretched. Default: as the model's file says, or else linearly.
    pub fn scaling(self, scaling: RopeScaling) -> Self {
        Self { scaling: Some(scaling), ..self }
    }

    /// The base of the frequencies, which transformers calls `rope_theta`.
    pub fn freq_base(self, base: f32) -> Self {
        Self { freq_base: Some(base), ..self }
    }

    /// What frequencies are multiplied by: 0.25 makes the context four times as long.
    pub fn freq_scale(self, scale: f32) -> Self {
        Self { freq_scale: Some(scale), ..self }
    }

    /// The context that the model was trained for, before any stretching.
    pub fn yarn_orig_ctx(self, n: usize) -> Self {
        Self { yarn_orig_ctx: Some(n), ..self }
    }

    /// How far high frequencies are spared, from 0 (linear scaling) to 1 (YaRN).
    pub fn yarn_ext_factor(self, factor: f32) -> Self {
        Self { yarn_ext_factor: Some(factor), ..self }
    }

    /// What rotated queries and keys are multiplied by. Under YaRN llama.cpp works that out itself, so this needs
    /// another scaling, or a [`yarn_ext_factor`](Self::yarn_ext_factor) of 0.
    pub fn yarn_attn_factor(self, factor: f32) -> Self {
        Self { yarn_attn_factor: Some(factor), ..self }
    }

    /// Frequencies that turn more often than this in the original context are not stretched. Usually 32.
    pub fn yarn_beta_fast(self, turns: f32) -> Self {
        Self { yarn_beta_fast: Some(turns), ..self }
    }

    /// Frequencies that turn less often than this are stretched in full. Usually 1.
    pub fn yarn_beta_slow(self, turns: f32) -> Self {
        Self { yarn_beta_slow: Some(turns), ..self }
    }
}
