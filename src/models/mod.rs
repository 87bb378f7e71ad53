//! Everything about real models. The samplers, and a host with a graph of its own, need none of it.
//!
//! | Module | Job |
//! |---|---|
//! | `hub` | Finds a model by name, and downloads it |
//! | `convert` | Turns safetensors into a GGUF, which `gguf` writes |
//! | `llama` | Loads a GGUF and runs it, through llama.cpp |
//! | `chat` | Talks to it in the format that it was trained on |

#[cfg(feature = "chat")]
pub mod chat;
#[cfg(feature = "convert")]
pub mod convert;
// Not part of the stable API: it is public for the crate's own tests and benchmarks.
#[doc(hidden)]
pub mod gguf;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "llama")]
pub(crate) mod llama;
