//! A context on a llama.cpp model.

use std::any::Any;

use ggml_sys as sys;

use super::Context;
use crate::engine::llama::LlamaEngine;
use crate::{ContextParams, Layout, Model, Result};

impl Context {
    /// A context on `model`, for the chains that `layout` covers. It reserves its memory now.
    ///
    /// Sampling runs on the device that holds the model's output layer.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if an option is out of range or does not suit the
    /// model, or the device cannot run the layout. [`Error::Backend`](crate::Error::Backend),
    /// with llama.cpp's reason, if that refuses the options or runs out of memory.
    /// [`Error::Unscreened`](crate::Error::Unscreened) if [`Screen::On`](crate::Screen::On) cannot be had.
    pub fn new(model: &Model, layout: impl Into<Layout>, params: ContextParams) -> Result<Self> {
        let layout = layout.into();
        Ok(Self::from_engine(Box::new(LlamaEngine::new(model, &layout, params)?), layout))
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
