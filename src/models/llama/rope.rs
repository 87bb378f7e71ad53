//! Rotary position embeddings (RoPE) in llama.cpp: their settings, and whether cached keys can be moved to other
//! positions.

use std::collections::HashSet;

use ggml_sys as sys;

use super::Model;
use crate::error::within;
use crate::graph::nodes::tensor_name;
use crate::{Error, Result, RopeParams, RopeScaling};

/// Writes the settings that the user has given into `raw`. Refuses a setting that is out of range, or that llama.cpp
/// would ignore.
pub(super) fn apply(rope: &RopeParams, model: &Model, raw: &mut sys::llama_context_params) -> Result<()> {
    // SAFETY: the model is valid.
    let kind = unsafe { sys::llama_model_rope_type(model.raw()) };
    let (file_scaling, file_scale) = scaling_in_file(model);
    if kind == sys::LLAMA_ROPE_TYPE_NONE && *rope != RopeParams::default() {
        return Err(Error::invalid("rope", "set", "this model has no rotary positions"));
    }
    let scaling = rope.scaling.unwrap_or(file_scaling);
    let is_stretched = scaling != RopeScaling::None && rope.freq_scale.unwrap_or(file_scale) != 1.0;
    let is_yarn = rope.yarn_ext_factor.map_or(scaling == RopeScaling::Yarn, |factor| factor != 0.0);
    // Each of these is the reason that some settings would be ignored, or `None` if they take effect.
    let needs_scale = (!is_stretched).then_some("has no effect without a scale other than 1");
    let needs_yarn = (!is_yarn)
        .then_some("has no effect unless the scaling is yarn, with a yarn_ext_factor above 0")
        .or(needs_scale);
    let if_scaling_off = (scaling == RopeScaling::None).then_some("has no effect where the scaling is none");
    let if_derived = is_yarn.then_some("has no effect under YaRN, where llama.cpp derives it from the scale");

    let positive = f32::MIN_POSITIVE..=f32::MAX;
    for (name, value, field, range, objection) in [
        ("rope_freq_base", rope.freq_base, &mut raw.rope_freq_base, 1f32.next_up()..=f32::MAX, None),
        ("rope_freq_scale", rope.freq_scale, &mut raw.rope_freq_scale, 1e-4..=1e4, if_scaling_off),
        ("yarn_ext_factor", rope.yarn_ext_factor, &mut raw.yarn_ext_factor, 0.0..=1.0, needs_scale),
        ("yarn_attn_factor", rope.yarn_attn_factor, &mut raw.yarn_attn_factor, 1e-2..=1e2, if_derived),
        ("yarn_beta_fast", rope.yarn_beta_fast, &mut raw.yarn_beta_fast, positive.clone(), needs_yarn),
        ("yarn_beta_slow", rope.yarn_beta_slow, &mut raw.yarn_beta_slow, positive, needs_yarn),
    ] {
        let Some(value) = value else { continue };
        if !range.contains(&value) {
            let rule = match range.into_inner() {
                (least, f32::MAX) => format!("must be finite and above {}", least.floor()),
                (least, most) => format!("must be from {least} to {most}"),
            };
            return Err(Error::invalid(name, value, rule));
        }
        if let Some(rule) = objection {
            return Err(Error::invalid(name, value, rule));
        }
        *field = value;
    }
    if let Some(n) = rope.yarn_orig_ctx {
        if let Some(rule) = needs_yarn {
            return Err(Error::invalid("yarn_orig_ctx", n, rule));
        }
        raw.yarn_orig_ctx = within("yarn_orig_ctx", n, crate::engine::MAX_TOKENS)? as u32;
    }
    raw.rope_scaling_type = match (rope.scaling, needs_scale) {
        (None, _) => sys::LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
        (Some(RopeScaling::None), _) => sys::LLAMA_ROPE_SCALING_TYPE_NONE,
        (Some(scaling), Some(rule)) => return Err(Error::invalid("rope_scaling", scaling, rule)),
        (Some(RopeScaling::Linear), None) => sys::LLAMA_ROPE_SCALING_TYPE_LINEAR,
        (Some(RopeScaling::Yarn), None) => sys::LLAMA_ROPE_SCALING_TYPE_YARN,
    };
    Ok(())
}

/// The kind of scaling and the frequency scale in the model's file.
fn scaling_in_file(model: &Model) -> (RopeScaling, f32) {
    let scaling = match model.hyperparameter("rope.scaling.type") {
        Some("none") => RopeScaling::None,
        Some("yarn") => RopeScaling::Yarn,
        _ => RopeScaling::Linear,
    };
    // SAFETY: the model is valid.
    (scaling, unsafe { sys::llama_model_rope_freq_scale_train(model.raw()) })
}

/// Each setting's name and value. The value is `None` if the setting is not given or only repeats the model's file.
pub(super) fn describe(
    rope: &RopeParams,
    model: &Model,
) -> impl Iterator<Item = (&'static str, Option<String>)> {
    let (file_scaling, file_scale) = scaling_in_file(model);
    let file_base = model.hyperparameter("rope.freq_base").and_then(|text| text.parse().ok());
    let changes =
        |&scaling: &RopeScaling| scaling != file_scaling && rope.freq_scale.unwrap_or(file_scale) != 1.0;
    let numbers = [
        ("rope_freq_base", rope.freq_base.filter(|&base| Some(base) != file_base)),
        ("rope_freq_scale", rope.freq_scale.filter(|&scale| scale != file_scale)),
        ("yarn_orig_ctx", rope.yarn_orig_ctx.map(|n| n as f32)),
        ("yarn_ext_factor", rope.yarn_ext_factor),
        ("yarn_attn_factor", rope.yarn_attn_factor),
        ("yarn_beta_fast", rope.yarn_beta_fast),
        ("yarn_beta_slow", rope.yarn_beta_slow),
    ];
    let numbers = numbers.into_iter().map(|(name, value)| (name, value.map(|value| value.to_string())));
    numbers.chain([("rope_scaling", rope.scaling.filter(changes).map(|scaling| scaling.to_string()))])
}

/// The number of caches that a graph stores keys in, or the reason that llama.cpp would corrupt those keys by moving
/// them to other positions.
///
/// llama.cpp moves a key by rotating it once more, with the model's own RoPE. That is correct only if the last
/// operation on every key was a pure rotation. So this follows each stored key back to its `ROPE` node.
///
/// # Safety
/// The nodes are live, and so are their sources.
pub(super) unsafe fn movable_caches(nodes: &[*mut sys::ggml_tensor]) -> Result<usize, &'static str> {
    const UNROTATED: &str = "some layer of this model does not store its keys by rotary positions";
    // The layers of one cache share one tensor of cell indices, so counting those tensors counts the caches.
    let mut cell_lists = HashSet::new();
    // SAFETY: as the caller promises. Each of these operations has the source that is read.
    unsafe {
        let is_cache = |cache: &sys::ggml_tensor| tensor_name(cache).to_bytes().starts_with(b"cache_k");
        let stores = nodes.iter().map(|&node| &*node).filter(|node| node.op == sys::GGML_OP_SET_ROWS);
        for store in stores.filter(|node| node.view_src.as_ref().is_some_and(is_cache)) {
            if ![sys::GGML_TYPE_F16, sys::GGML_TYPE_F32].contains(&store.type_) {
                return Err("llama.cpp moves keys soundly only in a K cache of F16 or F32");
            }
            let mut key = &*store.src[0];
            while key.op != sys::GGML_OP_ROPE {
                key = match key.op {
                    sys::GGML_OP_VIEW | sys::GGML_OP_RESHAPE | sys::GGML_OP_CONT => &*key.src[0],
                    // In latent attention, only the key's second part is rotated.
                    sys::GGML_OP_CONCAT => &*key.src[1],
                    _ => return Err(UNROTATED),
                };
            }
            let [freq_scale, ext_factor, attn_factor] =
                [6, 7, 8].map(|i| f32::from_bits(key.op_params[i] as u32));
            // Under YaRN, ggml multiplies the attention factor by this. A pure rotation needs a product of 1.
            let growth = if ext_factor == 0.0 { 1.0 } else { 1.0 - 0.1 * freq_scale.ln() };
            if (attn_factor * growth - 1.0).abs() > 1e-6 {
                return Err(
                    "under YaRN or an attention factor, llama.cpp scales every key again when it moves any",
                );
            }
            cell_lists.insert(store.src[1]);
        }
    }
    if cell_lists.is_empty() { Err(UNROTATED) } else { Ok(cell_lists.len()) }
}
