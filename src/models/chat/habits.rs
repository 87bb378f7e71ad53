//! Adapts a conversation to the shape that a particular template expects.
//!
//! Templates differ in which roles and fields they read, and in what they refuse. These differences are a template's
//! *habits*. `format::probe` finds them by trial, and this module applies them.

use serde_json::{Map, Value, json};

use super::format::CallWriter;
use super::{Conversation, Message, Role, Tool, failure};
use crate::dumps::Dumps;
use crate::generate::ToolCall;
use crate::{Error, Result};

/// A function that is applied to every untrusted string before the template sees it, to record or disguise it.
pub(super) type Guard<'a> = &'a dyn Fn(&str) -> String;

/// The ways in which a template departs from the conventions of `transformers`. The default is a template that follows
/// them.
#[derive(Debug, Clone, Default)]
pub(super) struct Habits {
    /// The template supports the `developer` role. Otherwise such messages are given as `system`.
    pub knows_developer: bool,
    /// The template drops or refuses system messages.
    pub lacks_system: bool,
    /// The template drops or refuses any system message but the first.
    pub has_one_system: bool,
    /// The field from which the template reads a message's reasoning. `None` means `reasoning_content`.
    pub reasoning_field: Option<&'static str>,
    /// The template refuses an assistant's message that has no reasoning field.
    pub needs_reasoning: bool,
    /// The template refuses a message that has calls, text and reasoning all at once.
    pub lacks_text_beside_reasoning: bool,

    /// Set if the template does not show the tools. We then describe them in the system message, with this example of a
    /// call.
    pub example_call: Option<String>,
    /// The template fails on a tool that has no description or no parameters.
    pub needs_complete_tools: bool,
    /// The template fails on a parameter that has no description.
    pub needs_described_parameters: bool,
    /// The template reads the tools as JSON text from the variable `functions`, and the date from `datetime`.
    pub reads_functions: bool,

    /// Set if the template does not show calls. We then write them into the message's text, in this style.
    pub writer: Option<CallWriter>,
    /// The template does not show the results of tools, so they are given as a user's message.
    pub lacks_results: bool,
    pub arguments: ArgumentsAs,
    pub beside_calls: TextBesideCalls,
    pub ids: IdStyle,
    /// The template shows only the first call of a message, or refuses a message with several.
    pub has_single_calls: bool,
}

/// Whether a template wants a call's arguments as an object or as JSON text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ArgumentsAs {
    #[default]
    Object,
    Text,
}

/// What a message's content must be for the template to show the message's calls.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum TextBesideCalls {
    #[default]
    Any,
    Empty,
    Null,
}

/// The form that a template requires of a call's id.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum IdStyle {
    #[default]
    Any,
    /// Nine letters and digits.
    Short,
    /// `functions.NAME:INDEX`. Such a template shows the tool's name only through the id.
    Named,
}

impl Habits {
    /// The template variables that hold `messages` and the tools of `conversation`.
    pub(super) fn variables(
        &self,
        conversation: &Conversation,
        messages: &[Message],
        guard: Guard<'_>,
    ) -> Result<Map<String, Value>> {
        let mut variables = Map::new();
        let complete = |tool: &Tool| {
            let tool = if self.needs_complete_tools { tool.completed() } else { tool.clone() };
            if self.needs_described_parameters { tool.with_described_parameters() } else { tool }
        };
        let tools: Vec<_> =
            conversation.tools.iter().map(|tool| guarded(&json!(complete(tool)), guard)).collect();
        let mut messages = self.messages(&self.arranged(messages)?, conversation.involves_tools(), guard)?;
        if !tools.is_empty() {
            if let Some(example) = &self.example_call {
                self.instruct(&mut messages, describe(&tools, example));
            }
            if self.reads_functions {
                let now = jiff::ZonedDateTime::now().strftime("%b %d %Y").to_string();
                variables.extend([
                    ("functions".into(), one_line(&json!(tools)).into()),
                    ("datetime".into(), now.into()),
                ]);
            }
            variables.insert("tools".into(), tools.into());
        }
        variables.insert("messages".into(), messages.into());
        Ok(variables)
    }

    /// Joins the leading system messages if the template shows only one, and sorts results into the order of their
    /// calls. Most templates show no ids, so only that order tells the model which result belongs to which call.
    fn arranged(&self, messages: &[Message]) -> Result<Vec<Message>> {
        let mut arranged = Vec::<Message>::new();
        for (i, message) in messages.iter().enumerate() {
            match &mut arranged[..] {
                [first] if self.has_one_system && first.role.instructs() && message.role.instructs() => {
                    first.content += &format!("\n\n{}", message.content);
                }
                [_, ..] if self.has_one_system && message.role.instructs() => {
                    return Err(failure(format_args!(
                        "it would lose messages[{i}], since it shows instructions only at the start"
                    )));
                }
                _ => arranged.push(message.clone()),
            }
        }
        for turn in arranged.chunk_by_mut(|_, next| next.role == Role::Tool) {
            let (asked, results) = turn.split_first_mut().expect("a chunk is not empty");
            results.sort_by_cached_key(|result| {
                asked.tool_calls.iter().position(|call| Some(&call.id) == result.tool_call_id.as_ref())
            });
        }
        Ok(arranged)
    }

    /// The messages as JSON, with the roles and fields that the template reads.
    fn messages(&self, messages: &[Message], involves_tools: bool, guard: Guard<'_>) -> Result<Vec<Value>> {
        let (mut shown, mut ids) = (Vec::<Value>::new(), CallIds { style: self.ids, ..CallIds::default() });
        for (i, message) in messages.iter().enumerate() {
            let content = guard(&message.content);
            if message.role == Role::Tool && involves_tools && self.lacks_results {
                let result = format!("<tool_response>\n{content}\n</tool_response>");
                match shown.last_mut().filter(|_| messages[i - 1].role == Role::Tool) {
                    Some(earlier) => earlier["content"] = format!("{}\n{result}", text(earlier)).into(),
                    None => shown.push(json!({"role": Role::User, "content": result})),
                }
                continue;
            }
            let is_system = message.role == Role::Developer && !self.knows_developer;
            let mut value =
                json!({"role": if is_system { Role::System } else { message.role }, "content": content});
            let no_reasoning = (self.needs_reasoning && message.role == Role::Assistant).then(String::new);
            let optional = [
                ("name", message.name.clone()),
                (
                    self.reasoning_field.unwrap_or("reasoning_content"),
                    message.reasoning_content.clone().or(no_reasoning),
                ),
            ];
            for (field, text) in optional {
                if let Some(text) = text {
                    value[field] = guard(&text).into();
                }
            }
            if let Some(id) = ids.of_result(message, guard) {
                value["tool_call_id"] = id.into();
            }
            if !message.tool_calls.is_empty() {
                self.add_calls(&mut value, i, message, &mut ids, guard)?;
            }
            shown.push(value);
        }
        Ok(shown)
    }

    /// Adds the calls of `message` to `value`, which is its JSON. `index` is the message's position, for errors.
    fn add_calls<'m>(
        &self,
        value: &mut Value,
        index: usize,
        message: &'m Message,
        ids: &mut CallIds<'m>,
        guard: Guard<'_>,
    ) -> Result<()> {
        if self.has_single_calls && message.tool_calls.len() > 1 {
            let rule =
                "it shows one call in a message; give each call a message of its own, before its result";
            return Err(failure(format_args!(
                "messages[{index}] has {} calls, but {rule}",
                message.tool_calls.len()
            )));
        }
        let mut calls = Vec::new();
        for call in &message.tool_calls {
            let text = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
            let object = serde_json::from_str::<Map<_, _>>(text).map_err(|error| {
                let rule = format!("its arguments must be a JSON object: {error}");
                Error::invalid(format!("call in messages[{index}]"), &call.name, rule)
            })?;
            calls.push((call, guard(text), guarded(&object.into(), guard)));
        }
        if let Some(writer) = self.writer {
            let calls = calls.iter().map(|(call, text, object)| (guard(&call.name), text.as_str(), object));
            let parts = [text(value).to_owned(), writer.write(calls)];
            value["content"] =
                parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n").into();
            return Ok(());
        }
        let calls = calls.into_iter().map(|(call, text, object)| {
            let arguments = if self.arguments == ArgumentsAs::Text { text.into() } else { object };
            let function = json!({"name": guard(&call.name), "arguments": arguments});
            json!({"id": ids.of_call(call, guard), "type": "function", "function": function})
        });
        value["tool_calls"] = calls.collect();
        let has_reasoning = message.reasoning_content.as_ref().is_some_and(|reasoning| !reasoning.is_empty());
        match self.beside_calls {
            TextBesideCalls::Any if !(has_reasoning && self.lacks_text_beside_reasoning) => {}
            TextBesideCalls::Any | TextBesideCalls::Empty => value["content"] = "".into(),
            TextBesideCalls::Null => value["content"] = Value::Null,
        }
        Ok(())
    }

    /// Appends `instructions` to the system message, and creates that message if needed. If the template has no system
    /// role, both go at the start of the user's first message.
    fn instruct(&self, messages: &mut Vec<Value>, mut instructions: String) {
        let is_system = |message: &Value| message["role"] == "system" || message["role"] == "developer";
        let mut system = json!({"role": Role::System});
        if messages.first().is_some_and(is_system) {
            system = messages.remove(0);
            instructions = format!("{}\n\n{instructions}", text(&system));
        }
        match messages.first_mut().filter(|first| self.lacks_system && first["role"] == "user") {
            Some(first) => first["content"] = format!("{instructions}\n\n{}", text(first)).into(),
            None => {
                system["content"] = instructions.into();
                messages.insert(0, system);
            }
        }
    }
}

/// Gives calls and their results matching ids in the style that a template needs. Calls from ollama have no ids at all.
#[derive(Default)]
struct CallIds<'m> {
    style: IdStyle,
    n_calls: usize,
    /// The calls that have no result yet, each with its id for the template.
    open: Vec<(&'m ToolCall, String)>,
}

impl<'m> CallIds<'m> {
    fn of_call(&mut self, call: &'m ToolCall, guard: Guard<'_>) -> String {
        let id = match self.style {
            IdStyle::Named => format!("functions.{}:{}", guard(&call.name), self.n_calls),
            _ if call.id.is_empty() => short_id(&self.n_calls.to_string()),
            _ => self.fitted(&call.id, guard),
        };
        self.n_calls += 1;
        self.open.push((call, id.clone()));
        id
    }

    /// The id of the call that `result` answers. A result without an id answers the earliest open call, of the same
    /// tool if the result names one.
    fn of_result(&mut self, result: &Message, guard: Guard<'_>) -> Option<String> {
        let is_answered = |(call, _): &(&ToolCall, _)| match (&result.tool_call_id, &result.name) {
            (Some(id), _) => call.id == *id,
            (None, name) => result.role == Role::Tool && name.as_ref().is_none_or(|name| call.name == *name),
        };
        match self.open.iter().position(is_answered) {
            Some(at) => Some(self.open.remove(at).1),
            None => result.tool_call_id.as_ref().map(|id| self.fitted(id, guard)),
        }
    }

    /// `id`, or its hash if the template would refuse it.
    fn fitted(&self, id: &str, guard: Guard<'_>) -> String {
        match self.style {
            IdStyle::Short
                if id.len() == SHORT_ID_LEN && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) =>
            {
                id.to_owned()
            }
            IdStyle::Short => short_id(id),
            IdStyle::Any | IdStyle::Named => guard(id),
        }
    }
}

pub(super) const SHORT_ID_LEN: usize = 9;

/// Hashes `source` to an id that every template accepts. Ids end up in prompts and must be stable, so the hash is
/// FNV-1a and not std's, which may change between releases.
pub(super) fn short_id(source: &str) -> String {
    const DIGITS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;
    const FNV_PRIME: u64 = 0x100_0000_01b3;
    let hash = source.bytes().fold(FNV_OFFSET, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME));
    let base = DIGITS.len() as u64;
    (0..SHORT_ID_LEN as u32)
        .map(|place| char::from(DIGITS[(hash / base.pow(place) % base) as usize]))
        .collect()
}

fn text(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// `value` as JSON on one line, spaced as Python's `json.dumps` does it.
pub(super) fn one_line(value: &Value) -> String {
    Dumps { ensure_ascii: false, ..Dumps::default() }.write(value).expect("a value is JSON")
}

/// The instructions that present `tools` to the model, for a template that does not.
fn describe(tools: &[Value], example: &str) -> String {
    let tools: Vec<_> = tools.iter().map(one_line).collect();
    format!(
        "You can call these tools:\n<tools>\n{}\n</tools>\n\nTo call a tool, write:\n{example}\n\n\
         Its result comes back in the next message. When you need no more tools, answer in plain text.",
        tools.join("\n")
    )
}

/// `value` with `guard` applied to every string and every object key in it.
pub(super) fn guarded(value: &Value, guard: Guard<'_>) -> Value {
    match value {
        Value::String(text) => guard(text).into(),
        Value::Array(items) => items.iter().map(|item| guarded(item, guard)).collect(),
        Value::Object(members) => {
            members.iter().map(|(name, value)| (guard(name), guarded(value, guard))).collect()
        }
        _ => value.clone(),
    }
}
