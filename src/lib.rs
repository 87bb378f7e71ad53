//! Samples LLM tokens inside the model's ggml compute graph.
//!
//! A [`Chain`] of samplers becomes one subgraph on the model's logits. A [`Context`] reserves that
//! graph once, and [`decode_sample`] runs a [`Batch`] through the model and the samplers together,
//! so that only token ids leave the device, or a [shortlist](Form::Shortlist) of each row.
//!
//! | To | See |
//! |---|---|
//! | Stream text, serve many requests, or speculate | [`generate`] |
//! | Get the probability of given text | [`generate::Scoring`], [`Batch::score`] |
//! | Build a chain from a request's JSON | [`SamplingParams`] |
//! | Chat, and let the model call tools | `chat` |
//! | Show the model images | `Projector`, [`Prompt`] |
//! | Apply LoRA adapters | [`Adapters`] |
//! | Keep a sequence on disk, or run past the context | [`Context::save`], [`Context::discard`], [`RopeParams`] |
//! | Keep output to a grammar | [`constraint`] |
//! | Compute only the logits that can win, on a CPU | [`Screen`] |
//! | Sample logits from elsewhere | [`Logits`] |
//! | Write a sampler | [`Sampler`], [`candidates`], [`check_sampler`] |
//! | Bring your own ggml model | [`Forward`], [`graph`], [`Head`] |

mod batch;
pub mod candidates;
mod chain;
mod check;
pub mod constraint;
mod context;
#[cfg(feature = "grammar")]
mod dumps;
mod engine;
mod error;
mod files;
pub mod generate;
pub mod graph;
mod head;
mod layout;
mod lower;
mod models;
mod params;
mod program;
mod prompt;
pub mod samplers;
mod vocabulary;

pub use batch::{Batch, Role};
pub use chain::{Chain, HostSample};
pub use check::check_sampler;
pub use context::{Checkpoint, Context, Queueing, Run, Stats, decode_sample, decode_sample_n};
pub use engine::{
    Adapters, CacheType, ContextParams, Forward, Limits, Logits, Pass, RopeParams, RopeScaling, Step,
    StepToken,
};
#[cfg(feature = "images")]
pub use error::ImageError;
pub use error::{Error, Irreproducible, LoadError, Result, RowError, Unscreened};
pub use graph::Device;
pub use head::{Head, Outputs, Sample, Subgraph, TokenLogprob};
pub use layout::Layout;
#[cfg(feature = "chat")]
pub use models::chat;
#[cfg(feature = "convert")]
pub use models::convert;
#[doc(hidden)]
pub use models::gguf;
#[cfg(feature = "hub")]
pub use models::hub;
#[cfg(feature = "llama")]
pub use models::llama::{Adapter, LoadMode, Model, ModelParams, SplitMode, TokenizeFlags};
#[cfg(feature = "images")]
pub use models::llama::{Projector, ProjectorParams};
pub use params::{Capacities, Order, SamplerName, SamplingParams};
pub use program::{Cost, Form, HeadParams, Ranking, Readback, Screen, Screening};
#[cfg(feature = "images")]
pub use prompt::Image;
pub use prompt::Prompt;
pub use samplers::{Row, Sampler};
pub use vocabulary::{Token, TokenKind, Tokenizer, Vocabulary};

/// The raw bindings, whose types the `as_raw` accessors return.
///
/// They follow ggml and llama.cpp, so this module is exempt from the crate's promise of compatibility: it changes
/// whenever the pinned version of those does.
pub use ggml_sys as sys;

/// Compiles the README's example.
#[cfg(all(doctest, feature = "llama"))]
#[doc = include_str!("../README.md")]
struct Readme;
