//! llama.cpp's multi-token-prediction (MTP) layers: which models can run one, and the hidden states that it reads.

use std::slice;

use ggml_sys as sys;

use super::Model;
use crate::engine::HiddenStates;
use crate::{Error, Result, StepToken};

/// The architectures for whose MTP layers llama.cpp has a graph. For any other it would build the main graph on the
/// wrong cache.
pub(super) const ARCHITECTURES: [&str; 15] = [
    "bailingmoe3",
    "cohere2moe",
    "deepseek2",
    "deepseek32",
    "deepseek4",
    "glm-dsa",
    "glm4moe",
    "hy_v3",
    "mimo2",
    "nemotron_h_moe",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "qwen4exp",
    "step35",
];

/// Which of a model's layers a context runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Layers {
    /// All layers except the MTP layers.
    #[default]
    Main,
    /// The first MTP layer. Each token comes with the hidden state of the one before it.
    Mtp,
}

impl Layers {
    /// Refuses a model that lacks these layers.
    pub(super) fn check(self, model: &Model) -> Result<()> {
        // SAFETY: the model is valid.
        let n_mtp_layers = unsafe { sys::llama_model_n_layer_nextn(model.raw()) };
        let architecture = model.metadata("general.architecture").unwrap_or_default();
        let reason = match self {
            Self::Main if !model.contents().is_mtp_only => return Ok(()),
            Self::Main => {
                "it holds only the multi-token-prediction layers of another model, and can only draft as such"
                    .into()
            }
            Self::Mtp if n_mtp_layers == 0 => "it has no multi-token-prediction layer".into(),
            Self::Mtp if !ARCHITECTURES.contains(&architecture) => {
                format!("the multi-token-prediction layers of a {architecture} model cannot be run")
            }
            Self::Mtp if model.loads_mtp() => return Ok(()),
            Self::Mtp => {
                return Err(Error::invalid("load_mtp", false, "the model must be loaded with it to draft"));
            }
        };
        Err(Error::Model { path: model.path().into(), reason })
    }
}

/// Makes a context of `model` keep the hidden states of its later passes, and returns an empty list to read them into.
///
/// # Safety
/// The context is valid, and runs `layers`.
pub(super) unsafe fn keep_states(
    context: *mut sys::llama_context,
    model: &Model,
    layers: Layers,
) -> HiddenStates {
    // SAFETY: as the caller promises.
    unsafe {
        sys::ggml_sys_set_embeddings_nextn(context, true, layers == Layers::Mtp);
        HiddenStates::new(state_width(model))
    }
}

/// The number of values in a hidden state.
pub(super) fn state_width(model: &Model) -> usize {
    // SAFETY: the model is valid.
    unsafe { sys::llama_model_n_embd_out(model.raw()) as usize }
}

/// Adds the states of a pass to `states`.
///
/// Some MTP graphs give a state for each token, and others one for each output. So the states of an MTP pass are read
/// only if every token is an output.
///
/// # Safety
/// The context is the one that `states` was made for, and has just decoded `tokens`.
pub(super) unsafe fn read_states<'a>(
    context: *mut sys::llama_context,
    layers: Layers,
    tokens: impl Iterator<Item = StepToken<'a>> + Clone,
    states: &mut HiddenStates,
) -> Result<()> {
    if layers == Layers::Mtp && tokens.clone().any(|token| token.output.is_none()) {
        return Ok(());
    }
    // SAFETY: as the caller promises. llama.cpp waits for the pass, and puts the rows in the batch's order.
    let values = unsafe {
        let values = sys::catch(|| sys::ggml_sys_get_embeddings_nextn(context)).map_err(super::thrown)?;
        if values.is_null() {
            return Err(Error::Backend("llama.cpp has kept no hidden states".into()));
        }
        slice::from_raw_parts(values, tokens.clone().count() * states.width())
    };
    states.extend(tokens, values);
    Ok(())
}
