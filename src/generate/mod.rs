//! From prompts to text: requests, streaming, stops, jump-forward, healing, speculation and scoring.
//!
//! A [`Generator`] owns a [`Context`](crate::Context) and serves many [`Request`]s at once, one
//! forward pass per [`step`](Generator::step). For a single request, [`Generator::generate`] is an
//! iterator:
//!
//! ```
//! use ggml_sampler::generate::{Generator, Request};
//! use ggml_sampler::graph::Device;
//! use ggml_sampler::{Chain, Context, ContextParams, Logits, TokenKind::*, Vocabulary};
//!
//! // A model that counts. `Context::new(&model, ..)` takes a real one.
//! let pieces = [("0", Text), (" 1", Text), (" 2", Text), ("</s>", End)];
//! let model = Logits::scripted(&Device::cpu(), 4, |history: &[u32], logits: &mut [f32]| {
//!     logits.fill(0.0);
//!     logits[history.len()] = 1.0;
//! });
//! let model = model.with_vocabulary(Vocabulary::from_pieces(pieces));
//! let chain = Chain::new().greedy();
//! let mut generator = Generator::new(Context::with_forward(model, &chain, ContextParams::default())?);
//!
//! let mut text = String::new();
//! for event in generator.generate(Request::new([0], chain))? {
//!     text += &event?.text;
//! }
//! assert_eq!(text, " 1 2");
//! # Ok::<(), ggml_sampler::Error>(())
//! ```

// Inside, each sample of a request is a `Job`. It waits in the `Queue` until it gets one of the `Slots`, which are the
// context's sequences. In each step, `plan` shares out a batch among the running jobs, a `TargetPass` decodes it and
// hands each job its rows, and the job turns its new tokens into an `Event`.
mod calls;
mod event;
mod generation;
mod generator;
mod healing;
mod job;
mod jump;
mod output;
mod pass;
mod plan;
mod queue;
mod request;
mod scoring;
mod slots;
mod speculation;
mod stops;
mod text;
mod turns;

pub(crate) use calls::Splitter;
pub use calls::{ToolCall, ToolCallDelta, TurnDelta};
pub use event::{Completion, DepthStats, Event, Failure, Finish, FinishReason, RequestStats, Stop};
pub use generation::Generation;
pub use generator::Generator;
pub use request::{Request, RequestId};
pub use scoring::{Scores, Scoring, TokenScore};
pub use speculation::{Draft, DraftNode, Drafter, ModelDrafter, NgramDrafter, Speculation};
#[cfg(feature = "chat")]
pub(crate) use text::take_whole_characters;
