//! Hands a conversation to a template in the shape that this template understands.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Map, Value, json};

use super::format::CallWriter;
use super::{Conversation, Message, Role, Tool, failure};
use crate::dumps::Dumps;
use crate::generate::ToolCall;
use crate::{Error, Result};

/// Applied to every string that is not the library's own.
pub(super) type Guard<'a> = &'a dyn Fn(&str) -> String;

/// Where a template departs from `transformers`' conventions. The default is a template that does not.
#[derive(Debug, Clone, Default)]
pub(super) struct Habits {
    pub knows_developer: bool,
    pub lacks_system: bool,
    /// What it calls a message's reasoning, if not `reasoning_content`.
    pub reasoning_field: Option<&'static str>,
    /// It refuses an assistant's message that has no such field.
    pub needs_reasoning: bool,
    /// It refuses a message that has calls, text and reasoning.
    pub lacks_text_beside_reasoning: bool,

    /// It does not show the tools, so we describe them, with this example of a call.
    pub example_call: Option<String>,
    /// It fails on a tool that has no description or no parameters.
    pub needs_complete_tools: bool,
    /// It reads the tools as text from `functions`, and the time from `datetime`.
    pub reads_functions: bool,

    /// It does not show calls, so we write them into the message's text.
    pub writer: Option<CallWriter>,
    /// It does not show results, so they go to the model as a user's message.
    pub lacks_results: bool,
    pub arguments: ArgumentsAs,
    pub beside_calls: TextBesideCalls,
    pub ids: Ids,
    /// It shows only one call of a message, or refuses more.
    pub has_single_calls: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ArgumentsAs {
    #[default]
    Object,
    Text,
}

/// What the content of a message must be, for its calls to be shown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum TextBesideCalls {
    #[default]
    Any,
    Empty,
    Null,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Ids {
    #[default]
    Any,
    /// Nine letters and digits.
    Short,
    /// `functions.NAME:INDEX`, which is all that the template shows of the name.
    Named,
}

impl Habits {
    /// The template's variables for `conversation`, as far as `messages` go.
    pub(super) fn variables(
        &self,
        conversation: &Conversation,
        messages: &[Message],
        guard: Guard<'_>,
    ) -> Result<Map<String, Value>> {
        let mut variables = Map::new();
        variables
            .extend(conversation.variables.iter().map(|(name, value)| (name.clone(), guarded(value, guard))));

        let complete = |tool: &Tool| if self.needs_complete_tools { tool.completed() } else { tool.clone() };
        let tools: Vec<_> =
            conversation.tools.iter().map(|tool| guarded(&json!(complete(tool)), guard)).collect();
        let mut messages = self.messages(messages, conversation.involves_tools(), guard)?;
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

    fn messages(&self, messages: &[Message], involves_tools: bool, guard: Guard<'_>) -> Result<Vec<Value>> {
        let (mut shown, mut ids) = (Vec::<Value>::new(), CallIds { style: self.ids, given: Vec::new() });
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
                ("tool_call_id", message.tool_call_id.as_deref().map(|id| ids.of_result(id))),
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
            if !message.tool_calls.is_empty() {
                self.add_calls(&mut value, i, message, &mut ids, guard)?;
            }
            shown.push(value);
        }
        Ok(shown)
    }

    fn add_calls(
        &self,
        value: &mut Value,
        index: usize,
        message: &Message,
        ids: &mut CallIds,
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
            json!({"id": guard(&ids.of_call(call)), "type": "function", "function": function})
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

    /// Adds `instructions` to the system message, or puts them before the user's first words.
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

/// Gives calls and their results the ids that a template needs.
struct CallIds {
    style: Ids,
    /// Each call's id in the conversation, and for the template.
    given: Vec<(String, String)>,
}

impl CallIds {
    fn of_call(&mut self, call: &ToolCall) -> String {
        if self.style != Ids::Named {
            return self.of_result(&call.id);
        }
        let id = format!("functions.{}:{}", call.name, self.given.len());
        self.given.push((call.id.clone(), id.clone()));
        id
    }

    fn of_result(&self, id: &str) -> String {
        let is_short = id.len() == SHORT_ID && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        match self.style {
            Ids::Short if !is_short => short_id(id),
            _ => self.given.iter().rfind(|given| given.0 == id).map_or(id, |given| &given.1).to_owned(),
        }
    }
}

pub(super) const SHORT_ID: usize = 9;

/// An id that every template accepts, and that differs for different `source`s.
pub(super) fn short_id(source: impl Hash) -> String {
    const DIGITS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let base = DIGITS.len() as u64;
    (0..SHORT_ID as u32)
        .map(|place| char::from(DIGITS[(hasher.finish() / base.pow(place) % base) as usize]))
        .collect()
}

fn text(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub(super) fn one_line(value: &Value) -> String {
    Dumps { ensure_ascii: false, ..Dumps::default() }.write(value).expect("a value is JSON")
}

fn describe(tools: &[Value], example: &str) -> String {
    let tools: Vec<_> = tools.iter().map(one_line).collect();
    format!(
        "You can call these tools:\n<tools>\n{}\n</tools>\n\nTo call a tool, write:\n{example}\n\n\
         Its result comes back in the next message. When you need no more tools, answer in plain text.",
        tools.join("\n")
    )
}

/// `value` with `guard` applied to every string and every name in it.
fn guarded(value: &Value, guard: Guard<'_>) -> Value {
    match value {
        Value::String(text) => guard(text).into(),
        Value::Array(items) => items.iter().map(|item| guarded(item, guard)).collect(),
        Value::Object(members) => {
            members.iter().map(|(name, value)| (guard(name), guarded(value, guard))).collect()
        }
        _ => value.clone(),
    }
}
