//! What a generator reports: events as a sample grows, and how and at what cost it ended.

use std::time::Duration;

use serde::Serialize;

use super::{DraftNode, RequestId, ToolCall, ToolCallDelta};
use crate::{Error, Sample, Token};

/// What one step added to one sample of a request.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Event {
    /// The request.
    pub request: RequestId,
    /// Which of the request's `n` samples.
    pub index: usize,
    /// New text. It lags behind `tokens` while a character is incomplete or a stop string may be
    /// under way, and is always empty for a model without a vocabulary.
    ///
    /// In a chat turn that is split into parts, it is the answer alone.
    pub text: String,
    /// New reasoning, in a chat turn that is split into parts.
    pub reasoning: String,
    /// New pieces of calls, in a chat turn with tools.
    pub tool_calls: Vec<ToolCallDelta>,
    /// New tokens, up to and including an end token or the token that completes a stop string.
    pub tokens: Vec<Token>,
    /// For each token, the draw that gave it, with whatever the chain reads back. A token that a
    /// constraint forced has none, unless the chain reads back log-probabilities.
    pub samples: Vec<Option<Sample>>,
    /// In the first event of a sample that was [healed](super::Request::heal), the prompt that the sample's tokens
    /// follow. Its first token starts with any bytes of the request's prompt that this one lacks. `None` if no token of
    /// the prompt could be taken back.
    pub healed_prompt: Option<Vec<Token>>,
    /// The draft that this step verified, parents first.
    pub draft: Vec<DraftNode>,
    /// Set in the sample's last event.
    pub finish: Option<Finish>,
}

impl Event {
    pub(super) fn new(request: RequestId, index: usize) -> Self {
        let (text, reasoning, tool_calls, tokens, samples, draft) = Default::default();
        Self {
            request,
            index,
            text,
            reasoning,
            tool_calls,
            tokens,
            samples,
            healed_prompt: None,
            draft,
            finish: None,
        }
    }
}

/// An error that ended one sample of a request. Everything else goes on.
#[derive(Debug, thiserror::Error)]
#[error("request {request}, sample {index}: {error}")]
#[non_exhaustive]
pub struct Failure {
    /// The request.
    pub request: RequestId,
    /// Which of the request's `n` samples.
    pub index: usize,
    /// What went wrong. After [`Error::CacheFull`] the request can be submitted again.
    pub error: Error,
}

/// A whole sample: its events, joined.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Completion {
    /// See [`Event::text`].
    pub text: String,
    /// See [`Event::reasoning`].
    pub reasoning: String,
    /// The calls that were completed.
    pub tool_calls: Vec<ToolCall>,
    /// See [`Event::tokens`].
    pub tokens: Vec<Token>,
    /// See [`Event::samples`].
    pub samples: Vec<Option<Sample>>,
    /// See [`Event::healed_prompt`].
    pub healed_prompt: Option<Vec<Token>>,
    /// How it ended.
    pub finish: Finish,
}

/// How a sample ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Finish {
    /// Why the sample ended.
    pub reason: FinishReason,
    /// The token or string that ended the sample. `None` if it ended for its length.
    pub stop: Option<Stop>,
    /// The seed of its noise.
    pub seed: u64,
    /// The stream of its noise.
    pub stream: u32,
    /// The work and the time that the sample took.
    pub stats: RequestStats,
}

/// Why a sample ended. Serializes as `stop`, `length`, `tool_calls` or `scored`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token, a stop token or a stop string.
    Stop,
    /// `max_tokens`, or the end of the context.
    Length,
    /// As [`Stop`](Self::Stop), after one or more calls that are all complete.
    ToolCalls,
    /// Every token of a [`Scoring`](super::Scoring) has its score.
    Scored,
}

/// What ended a sample. Serializes as the string, or as the token's id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Stop {
    /// A stop string.
    Text(String),
    /// An end token or a stop token.
    Token(Token),
}

/// The work and the time that one sample took.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct RequestStats {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Prompt tokens that were already in the cache, and were not decoded again.
    pub cached_tokens: usize,
    /// Tokens generated, forced ones included.
    pub output_tokens: usize,
    /// Tokens that a constraint forced, and that were not sampled.
    pub forced: usize,
    /// Draft tokens that the target model evaluated.
    pub drafted: usize,
    /// Draft tokens that became output.
    pub accepted: usize,
    /// Acceptance by depth in the draft, first token first.
    pub depths: Vec<DepthStats>,
    /// Passes of the target model that it took part in, those over its prompt included.
    pub forward_passes: usize,
    /// Nodes that sampling adds to the target's graph.
    pub sampling_nodes: usize,
    /// Bytes read from the device in the sample's passes, including those for other samples in the same batches.
    pub bytes_read: usize,
    /// The sample's output rows for which a shortlist or a [screen](crate::Screen) was not enough.
    pub whole_rows: usize,
    /// Rows of the target's output layer that were computed for its outputs, in all.
    pub head_rows: usize,
    /// How often it gave up its cache to older requests, and had to decode its tokens again.
    pub preemptions: usize,
    /// Tokens that a [context shift](super::Request::context_shift) has taken out of its cache.
    pub discarded: usize,
    /// From submission to its first token.
    pub first_token: Duration,
    /// From submission to its end.
    pub elapsed: Duration,
}

impl RequestStats {
    /// Output tokens for each pass of the target model.
    pub fn tokens_per_pass(&self) -> f64 {
        self.output_tokens as f64 / self.forward_passes.max(1) as f64
    }
}

/// Acceptance at one depth of the drafts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DepthStats {
    /// Drafts that reached this depth.
    pub drafts: usize,
    /// Drafts that were accepted as far as this depth.
    pub accepted: usize,
}
