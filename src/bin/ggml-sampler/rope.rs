//! The flags that stretch a model's rotary positions.

use ggml_sampler::{RopeParams, RopeScaling};

use crate::arguments::{one_of, set};

#[derive(clap::Args)]
#[command(next_help_heading = "Longer contexts (each defaults to what the model's file says)")]
#[group(id = "stretching")]
pub struct Flags {
    /// How positions are stretched
    #[arg(long, value_name = "KIND", value_parser = one_of(SCALINGS))]
    rope_scaling: Option<RopeScaling>,
    /// Make the context N times as long
    #[arg(long, value_name = "N", conflicts_with = "rope_freq_scale", value_parser = positive)]
    rope_scale: Option<f32>,
    /// Make the context 1/N times as long
    #[arg(long, value_name = "N")]
    rope_freq_scale: Option<f32>,
    /// The base of RoPE's frequencies
    #[arg(long, value_name = "N")]
    rope_freq_base: Option<f32>,
    /// The context length that the model was trained for, before any stretching
    #[arg(long, value_name = "N")]
    yarn_orig_ctx: Option<usize>,
    /// How much YaRN spares the high frequencies from stretching, from 0 to 1
    #[arg(long, value_name = "N")]
    yarn_ext_factor: Option<f32>,
    /// The factor on rotated queries and keys. With YaRN it follows from the scale, and cannot be set
    #[arg(long, value_name = "N")]
    yarn_attn_factor: Option<f32>,
    /// YaRN does not stretch the frequencies that make more than N turns in the original context
    #[arg(long, value_name = "N")]
    yarn_beta_fast: Option<f32>,
    /// YaRN fully stretches the frequencies that make fewer than N turns in the original context
    #[arg(long, value_name = "N")]
    yarn_beta_slow: Option<f32>,
}

/// The longest context that the library accepts.
const MAX_CTX: f32 = (1 << 24) as f32;

const SCALINGS: &[(&str, RopeScaling)] =
    &[("none", RopeScaling::None), ("linear", RopeScaling::Linear), ("yarn", RopeScaling::Yarn)];

fn positive(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|&factor| factor > 0.0).ok_or("expected a number above 0")
}

impl Flags {
    /// The context length, after stretching, of a model that was trained for `n_trained` tokens. It is never less than
    /// that.
    pub fn stretch(&self, n_trained: usize) -> usize {
        let factor = self.rope_scale.or(self.rope_freq_scale.filter(|&scale| scale > 0.0).map(f32::recip));
        let n_original = self.yarn_orig_ctx.filter(|&n| n > 0).unwrap_or(n_trained);
        n_trained.max((n_original as f32 * factor.unwrap_or(0.0)).min(MAX_CTX) as usize)
    }

    /// The flags as the library's options. As in llama.cpp, a value of 0, or -1 for YaRN's factors, leaves what the
    /// model's file says.
    pub fn rope(&self) -> RopeParams {
        let unless = |value: Option<f32>, unset: f32| value.filter(|&value| value != unset);
        let rope = set(RopeParams::default(), self.rope_scaling, RopeParams::scaling);
        let rope = set(
            rope,
            unless(self.rope_freq_scale, 0.0).or(self.rope_scale.map(f32::recip)),
            RopeParams::freq_scale,
        );
        let rope = set(rope, unless(self.rope_freq_base, 0.0), RopeParams::freq_base);
        let rope = set(rope, self.yarn_orig_ctx.filter(|&n| n > 0), RopeParams::yarn_orig_ctx);
        let rope = set(rope, unless(self.yarn_ext_factor, -1.0), RopeParams::yarn_ext_factor);
        let rope = set(rope, unless(self.yarn_attn_factor, -1.0), RopeParams::yarn_attn_factor);
        let rope = set(rope, unless(self.yarn_beta_fast, -1.0), RopeParams::yarn_beta_fast);
        set(rope, unless(self.yarn_beta_slow, -1.0), RopeParams::yarn_beta_slow)
    }
}
