//! The parts of [`Context`] that only a llama.cpp model has.

use std::any::Any;

use ggml_sys as sys;

use super::Context;
use crate::models::llama::{Layers, LlamaEngine};
use crate::{ContextParams, Error, Layout, Model, Result};

impl Context {
    /// A context on `model`, for the chains that `layout` covers. It reserves its memory now.
    ///
    /// Sampling runs on the device that holds the model's output layer.
    ///
    /// # Errors
    /// - [`Error::Invalid`] if an option is out of range or does not suit the model, or the device cannot run the
    ///   layout.
    /// - [`Error::Backend`], with llama.cpp's reason, if llama.cpp refuses the options or runs out of memory.
    /// - [`Error::Unscreened`] if [`Screen::On`](crate::Screen::On) is set and the context cannot screen.
    /// - [`Error::Irreproducible`] if [`reproducible`](ContextParams::reproducible) is set and the logits cannot be
    ///   made so.
    pub fn new(model: &Model, layout: impl Into<Layout>, params: ContextParams) -> Result<Self> {
        let layout = layout.into();
        Ok(Self::from_engine(Box::new(LlamaEngine::new(model, Layers::Main, &layout, params)?), layout))
    }

    /// Creates a context on the multi-token-prediction layer of `model`, with `self` as its target. From then on,
    /// `self` keeps the hidden states that the layer reads.
    pub(crate) fn mtp_context(
        &mut self,
        model: &Model,
        layout: Layout,
        params: ContextParams,
    ) -> Result<Self> {
        let target = (&mut *self.engine as &mut dyn Any).downcast_mut::<LlamaEngine>();
        let target =
            target.ok_or(Error::Unsupported("only a llama.cpp context can be an MTP layer's target"))?;
        target.check_feeds(model)?;
        let mut engine = LlamaEngine::new(model, Layers::Mtp, &layout, params)?;
        engine.keep_states(&layout)?;
        target.keep_states(&self.layout)?;
        Ok(Self::from_engine(Box::new(engine), layout))
    }

    /// llama.cpp's context, for calls that this crate does not wrap. `None` on another engine.
    ///
    /// # Safety
    /// The pointer is valid while `self` is. Do not free it, decode with it, change its samplers or
    /// edit its memory. On a remote device, use it only while no other thread uses a remote device.
    #[allow(unsafe_code)]
    pub unsafe fn as_raw(&mut self) -> Option<*mut sys::llama_context> {
        (&*self.engine as &dyn Any).downcast_ref::<LlamaEngine>().map(LlamaEngine::raw)
    }
}
