//! Tool calls, and the output of a chat turn in its parts.

use serde::{Serialize, Serializer};

use super::FinishReason;
use crate::Token;

/// A call of a tool. It serializes in OpenAI's form.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id by which the message with the tool's result refers to this call.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

impl ToolCall {
    /// A call, for a conversation's history.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    /// The calls that `deltas` complete. One that was cut off is left out.
    pub fn join(deltas: impl IntoIterator<Item = ToolCallDelta>) -> Vec<Self> {
        let (mut calls, mut call) = (Vec::new(), Self::default());
        for delta in deltas {
            call.id.extend(delta.id);
            call.name.extend(delta.name);
            call.arguments += &delta.arguments;
            if delta.is_complete {
                calls.push(std::mem::take(&mut call));
            }
        }
        calls
    }
}

impl Serialize for ToolCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let function = serde_json::json!({"name": self.name, "arguments": self.arguments});
        serde_json::json!({"id": self.id, "type": "function", "function": function}).serialize(serializer)
    }
}

/// A piece of a [`ToolCall`]. A call is complete before the next one starts.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCallDelta {
    /// The index of the call within the turn, from 0.
    pub index: usize,
    /// The whole id, in the call's first piece.
    pub id: Option<String>,
    /// The whole name, in the call's first piece.
    pub name: Option<String>,
    /// More of the arguments' JSON.
    pub arguments: String,
    /// Whether this is the last piece, so that the arguments are whole and valid.
    pub is_complete: bool,
}

/// What some tokens add to a chat turn, without the markers between its parts.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TurnDelta {
    /// More of the reasoning.
    pub reasoning: String,
    /// More of the answer.
    pub text: String,
    /// More of the calls.
    pub tool_calls: Vec<ToolCallDelta>,
}

/// Splits one sample's tokens into the parts of a turn.
pub(crate) trait Splitter: Send {
    /// Reads the next token, and returns what it adds to the turn.
    fn push(&mut self, token: Token) -> TurnDelta;

    /// Ends the turn, and returns what was held back.
    fn finish(&mut self, reason: FinishReason) -> TurnDelta;

    /// A new splitter at the start of the same turn. `salt` is the sample's seed and stream, which go into the ids of
    /// its calls.
    fn fork(&self, salt: (u64, u32)) -> Box<dyn Splitter>;
}

/// A clone starts afresh. That loses nothing, since only a request's splitter is cloned, and it has read no tokens.
impl Clone for Box<dyn Splitter> {
    fn clone(&self) -> Self {
        self.fork(Default::default())
    }
}
