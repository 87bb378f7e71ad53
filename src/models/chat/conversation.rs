//! Messages, and what is asked of the assistant's next turn.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::{Message, Role, Tool, ToolChoice};
use crate::constraint::Grammar;
use crate::{Error, Result};

/// The template variables and functions that the library sets, and that a conversation may therefore not override.
const RESERVED: [&str; 10] = [
    "messages",
    "tools",
    "add_generation_prompt",
    "bos_token",
    "eos_token",
    "namespace",
    "raise_exception",
    "strftime_now",
    "range",
    "dict",
];

/// Messages, and what is asked of the assistant's next [turn](super::ChatTemplate::turn).
///
/// It is safe to fill from untrusted input: nothing in it becomes a control token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// What was said so far.
    pub messages: Vec<Message>,
    /// The tools that the model may call.
    pub tools: Vec<Tool>,
    /// Whether the model must call a tool, and which.
    pub tool_choice: ToolChoice,
    /// Whether one turn may hold several calls, if the template supports that. On by default.
    pub parallel_tool_calls: bool,
    /// Whether to ignore the parts of the tools' schemas that cannot be enforced, instead of refusing them. They are
    /// then listed in [`Turn::relaxations`](super::Turn::relaxations).
    pub lenient_schemas: bool,
    /// A grammar that the answer must match. The model may still reason first, or call tools instead of answering.
    pub answer: Option<Grammar>,
    /// Whether to report reasoning separately from the text. This is implied by `tools` and by `answer`.
    pub separate_reasoning: bool,
    /// Closes the reasoning after this many tokens.
    pub reasoning_budget: Option<usize>,
    /// Whether to continue the last message, which must be the assistant's, instead of starting a new one.
    pub continue_final_message: bool,
    /// More variables for the template, such as `enable_thinking`. They override the template's own.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// A conversation with these messages and no tools.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self {
            messages: messages.into(),
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            lenient_schemas: false,
            answer: None,
            separate_reasoning: false,
            reasoning_budget: None,
            continue_final_message: false,
            variables: Map::new(),
        }
    }

    /// Whether any message has an image.
    pub fn has_images(&self) -> bool {
        self.messages.iter().any(|message| !message.image_offsets().is_empty())
    }

    /// Whether the conversation offers tools, or has calls in its history.
    pub(super) fn involves_tools(&self) -> bool {
        !self.tools.is_empty() || self.messages.iter().any(|message| !message.tool_calls.is_empty())
    }

    /// Whether any template can take the conversation as it is, so that the template's habits need not be learned.
    pub(super) fn is_plain(&self) -> bool {
        let is_plain =
            |message: &Message| message.role != Role::Developer && message.reasoning_content.is_none();
        !self.involves_tools() && self.messages.iter().all(is_plain)
    }

    /// The tools that this turn may call.
    pub(super) fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| match &self.tool_choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name() == name,
        })
    }

    pub(super) fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether the last message is one that the model could continue.
    pub(super) fn can_continue(&self) -> bool {
        self.messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty())
    }

    /// The message that the model is asked to continue, if any.
    pub(super) fn continued(&self) -> Option<&Message> {
        self.messages.last().filter(|_| self.continue_final_message)
    }

    /// Refuses bad tool names, reserved variables, and fields that contradict each other.
    pub(super) fn check(&self) -> Result<()> {
        let mut names = HashSet::new();
        for name in self.tools.iter().map(Tool::name) {
            let is_fit = |c: char| c.is_alphanumeric() || "_-./:".contains(c);
            if !(1..=128).contains(&name.len()) || !name.chars().all(is_fit) {
                let rule = "a name is 1 to 128 bytes of letters, digits and _ - . / :";
                return Err(Error::invalid("tool", format!("{name:?}"), rule));
            }
            if !names.insert(name) {
                return Err(Error::invalid("tool", format!("{name:?}"), "two tools have this name"));
            }
        }
        if self.must_call() && self.callable().next().is_none() {
            let choice = if let ToolChoice::Named(name) = &self.tool_choice { name } else { "required" };
            let tools: Vec<_> = self.tools.iter().map(Tool::name).collect();
            return Err(Error::invalid(
                "tool_choice",
                choice,
                format!("there is no such tool among {tools:?}"),
            ));
        }
        if let Some(name) = RESERVED.into_iter().find(|&name| self.variables.contains_key(name)) {
            return Err(Error::invalid("template variable", name, "the library sets it"));
        }
        for (i, message) in self.messages.iter().enumerate() {
            if message.role != Role::Assistant && !message.tool_calls.is_empty() {
                return Err(Error::invalid(
                    format!("messages[{i}]"),
                    "tool_calls",
                    "only the assistant calls tools",
                ));
            }
        }

        if self.continue_final_message && !self.can_continue() {
            let rule = "the last message must be the assistant's, and have no calls";
            return Err(Error::invalid("continue_final_message", true, rule));
        }
        Ok(())
    }
}
