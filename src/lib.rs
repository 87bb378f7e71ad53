//! Samples LLM tokens inside the model's ggml compute graph.

mod batch;
pub mod candidates;
mod chain;
#[cfg(feature = "chat")]
pub mod chat;
mod check;
pub mod constraint;
mod context;
#[cfg(feature = "convert")]
pub mod convert;
mod engine;
mod error;
pub mod generate;
// Not part of the stable API: it is public for the crate's own tests and benchmarks.
#[doc(hidden)]
pub mod gguf;
pub mod graph;
mod head;
#[cfg(feature = "hub")]
pub mod hub;
mod kernels;
mod layout;
mod noise;
mod params;
mod readback;
pub mod samplers;
mod vocabulary;

pub use batch::{Batch, Role};
pub use chain::{Chain, HostSample};
pub use check::check_sampler;
pub use context::{
    CacheType, Checkpoint, Context, ContextParams, Limits, Queueing, Run, Stats, decode_sample,
    decode_sample_n,
};
#[cfg(feature = "llama")]
pub use engine::llama::{LoadMode, Model, ModelParams, SplitMode, TokenizeFlags};
pub use engine::{Forward, Logits, Pass, Step, StepToken};
pub use error::{Error, Result};
pub use graph::Device;
pub use head::{Cost, Form, Head, HeadParams, Outputs, RowError, Sample, Subgraph, TokenLogprob};
pub use layout::Layout;
pub use params::{Capacities, Order, SamplingParams};
pub use readback::{Ranking, Readback};
pub use samplers::{Row, Sampler};
pub use vocabulary::{Token, TokenKind, Tokenizer, Vocabulary};

/// The raw bindings, whose types the `as_raw` accessors return.
pub use ggml_sys as sys;
