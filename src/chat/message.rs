//! A conversation's messages, in OpenAI's shape.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Map, Value, json};

use crate::Result;
use crate::generate::{Completion, ToolCall};
use crate::params::Fields;

/// Who wrote a [`Message`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// The application's instructions.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// A tool that the model called.
    Tool,
    /// OpenAI's newer name for the application. A template that does not know it gets [`System`](Self::System).
    Developer,
}

impl Role {
    /// Whether it is the application's.
    pub fn instructs(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

/// One turn of a conversation. All of it may come from anyone: nothing in it becomes a control token.
///
/// In JSON it has OpenAI's shape, as in `{"role": "user", "content": "…"}`. The content may also be null, or a
/// list of text parts, which are joined by line breaks.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its text.
    pub content: String,
    /// The name of the participant or the tool, which few templates show.
    pub name: Option<String>,
    /// What the assistant thought before it answered. The template decides whether the model sees it again.
    pub reasoning_content: Option<String>,
    /// The assistant's calls.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A message of any role.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let (name, reasoning_content, tool_calls, tool_call_id) = Default::default();
        Self { role, content: content.into(), name, reasoning_content, tool_calls, tool_call_id }
    }

    /// A [`Role::System`] message.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A [`Role::User`] message.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// A [`Role::Assistant`] message.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// The result of `call`.
    pub fn tool_result(call: &ToolCall, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call.id.clone()), ..Self::new(Role::Tool, content) }
    }

    /// Reads a message, and adds the fields that it does not know to `unused`.
    pub(super) fn read(mut fields: Fields, unused: &mut Map<String, Value>) -> Result<Self> {
        let role = fields.require("role")?;
        let content = match fields.peek("content") {
            Some(Value::Array(_)) => {
                let parts = fields.list("content")?.into_iter().map(|part| read_part(part, unused));
                parts.collect::<Result<Vec<_>>>()?.join("\n")
            }
            _ if matches!(role, Role::Assistant | Role::Tool) => fields.take("content")?.unwrap_or_default(),
            _ => fields.require("content")?,
        };
        if fields.peek("images").is_some_and(|images| images.as_array().is_none_or(|list| !list.is_empty())) {
            return Err(fields.error("images", "only text is supported"));
        }
        let calls = fields.list("tool_calls")?.into_iter().map(|call| read_call(call, unused));
        let message = Self {
            tool_calls: calls.collect::<Result<_>>()?,
            name: fields.take_any(&["name", "tool_name"])?,
            reasoning_content: fields.take_any(&["reasoning_content", "reasoning", "thinking"])?,
            tool_call_id: fields.take("tool_call_id")?,
            ..Self::new(role, content)
        };
        fields.leave_unless_empty(unused);
        Ok(message)
    }
}

fn read_part(mut part: Fields, unused: &mut Map<String, Value>) -> Result<String> {
    let text = match part.require::<String>("type")?.as_str() {
        "text" | "input_text" | "output_text" => part.require("text")?,
        "refusal" => part.require("refusal")?,
        other => return Err(part.error("type", format!("only text is supported, and this is `{other}`"))),
    };
    part.leave_unless_empty(unused);
    Ok(text)
}

fn read_call(mut call: Fields, unused: &mut Map<String, Value>) -> Result<ToolCall> {
    let mut function = call.function()?;
    // ollama gives the object itself.
    let arguments = function.take("arguments")?.map_or_else(String::new, |arguments| match arguments {
        Value::String(text) => text,
        object => object.to_string(),
    });
    let read =
        ToolCall { id: call.take("id")?.unwrap_or_default(), name: function.require("name")?, arguments };
    for mut fields in [call, function] {
        // A stream's pieces carry the call's place, which the list now gives.
        fields.take::<usize>("index")?;
        fields.leave_unless_empty(unused);
    }
    Ok(read)
}

/// A message in a binary format. Such formats may know fields only by their place, so there are always these two.
#[derive(Serialize, Deserialize)]
#[serde(rename = "Message")]
struct Packed {
    role: PackedRole,
    content: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "Role", rename_all = "lowercase")]
enum PackedRole {
    System,
    User,
    Assistant,
    Tool,
    /// The content is the whole message in JSON.
    Json,
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { role, content, name, reasoning_content, tool_calls, tool_call_id } = self;
        let mut fields =
            Map::from_iter([("role".to_owned(), json!(role)), ("content".to_owned(), json!(content))]);
        let optional = [
            ("name", json!(name)),
            ("reasoning_content", json!(reasoning_content)),
            ("tool_calls", json!(Some(tool_calls).filter(|calls| !calls.is_empty()))),
            ("tool_call_id", json!(tool_call_id)),
        ];
        fields.extend(
            optional
                .into_iter()
                .filter(|(_, value)| !value.is_null())
                .map(|(name, value)| (name.to_owned(), value)),
        );
        if serializer.is_human_readable() {
            return fields.serialize(serializer);
        }
        let packed = match PackedRole::deserialize(json!(role)) {
            Ok(role) if fields.len() == 2 => Packed { role, content: content.clone() },
            _ => Packed { role: PackedRole::Json, content: Value::from(fields).to_string() },
        };
        packed.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Fields::read_whole(deserializer, Self::read);
        }
        let message = match Packed::deserialize(deserializer)? {
            Packed { role: PackedRole::Json, content } => serde_json::from_str(&content),
            packed => serde_json::from_value(json!(packed)),
        };
        message.map_err(de::Error::custom)
    }
}

/// The assistant's message, to add to the conversation.
impl From<&Completion> for Message {
    fn from(completion: &Completion) -> Self {
        Self {
            reasoning_content: Some(completion.reasoning.clone()).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: completion.tool_calls.clone(),
            ..Self::assistant(&completion.text)
        }
    }
}
