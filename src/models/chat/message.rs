//! A conversation's messages, in OpenAI's shape.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Map, Value, json};

#[cfg(feature = "images")]
use crate::Image;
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
    /// OpenAI's newer name for the system role. A template that does not know it gets [`System`](Self::System) instead.
    Developer,
}

impl Role {
    /// Whether this role carries the application's instructions, as `System` and `Developer` do.
    pub fn instructs(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

/// One turn of a conversation. It is safe to fill from untrusted input: nothing in it becomes a control token.
///
/// In JSON it has OpenAI's shape, as in `{"role": "user", "content": "…"}`. The content may also be null, or a list of
/// parts. Consecutive texts are joined by line breaks, and with the `images` feature an image may be a `data:` URL.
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
    /// Its images in order, each with the number of bytes of `content` that come before it.
    #[cfg(feature = "images")]
    pub images: Vec<(usize, Image)>,
}

/// A piece of a [`Message`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// Text, which may be untrusted.
    Text(String),
    /// An image. The template needs a [`projector`](super::ChatTemplate::projector) for it.
    #[cfg(feature = "images")]
    Image(Image),
}

impl From<&str> for Part {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

#[cfg(feature = "images")]
impl From<Image> for Part {
    fn from(image: Image) -> Self {
        Self::Image(image)
    }
}

impl Message {
    /// A message of any role.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            name: None,
            reasoning_content: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            #[cfg(feature = "images")]
            images: Vec::new(),
        }
    }

    /// A message of texts and images. Consecutive texts are joined by line breaks.
    pub fn from_parts(role: Role, parts: impl IntoIterator<Item = Part>) -> Self {
        let (mut message, mut separator) = (Self::new(role, ""), "");
        for part in parts {
            separator = match part {
                Part::Text(text) => {
                    message.content.extend([separator, &text]);
                    "\n"
                }
                #[cfg(feature = "images")]
                Part::Image(image) => {
                    message.images.push((message.content.len(), image));
                    ""
                }
            };
        }
        message
    }

    /// The byte offset in `content` of each image.
    pub(super) fn image_offsets(&self) -> Vec<usize> {
        #[cfg(feature = "images")]
        return self.images.iter().map(|&(offset, _)| offset).collect();
        #[cfg(not(feature = "images"))]
        Vec::new()
    }

    /// The content in JSON: a string, or a list of parts if there are images. `None` if the images' offsets are out of
    /// order, or not between characters.
    fn content_json(&self) -> Option<Value> {
        #[cfg(feature = "images")]
        if !self.images.is_empty() {
            let (mut parts, mut start) = (Vec::new(), 0);
            let images = self.images.iter().map(|(offset, image)| (*offset, Some(image)));
            for (offset, image) in images.chain([(self.content.len(), None)]) {
                let text = self.content.get(start..offset)?;
                start = offset;
                if !text.is_empty() {
                    parts.push(super::parts::text_part(text));
                }
                if let Some(image) = image {
                    parts.push(json!({"type": "image_url", "image_url": {"url": image.to_data_url()}}));
                }
            }
            return Some(parts.into());
        }
        Some(json!(self.content))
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
        // ollama lists a message's images in a field of their own. They come before the text.
        let images = fields.take::<Vec<String>>("images")?.unwrap_or_default();
        let mut parts =
            images.iter().map(|url| read_image(&fields, "images", url)).collect::<Result<Vec<_>>>()?;
        match fields.peek("content") {
            Some(Value::Array(_)) => {
                for part in fields.list("content")? {
                    parts.push(read_part(part, unused)?);
                }
            }
            _ if matches!(role, Role::Assistant | Role::Tool) => {
                parts.extend(fields.take("content")?.map(Part::Text))
            }
            _ => parts.push(Part::Text(fields.require("content")?)),
        }
        let calls = fields.list("tool_calls")?.into_iter().map(|call| read_call(call, unused));
        let message = Self {
            tool_calls: calls.collect::<Result<_>>()?,
            name: fields.take_any(&["name", "tool_name"])?,
            reasoning_content: fields.take_any(&["reasoning_content", "reasoning", "thinking"])?,
            tool_call_id: fields.take("tool_call_id")?,
            ..Self::from_parts(role, parts)
        };
        fields.leave_unless_empty(unused);
        Ok(message)
    }
}

fn read_part(mut part: Fields, unused: &mut Map<String, Value>) -> Result<Part> {
    let read = match part.require::<String>("type")?.as_str() {
        "text" | "input_text" | "output_text" => Part::Text(part.require("text")?),
        "refusal" => Part::Text(part.require("refusal")?),
        "image_url" | "input_image" if part.peek("image_url").is_some_and(Value::is_object) => {
            let mut image = part.object("image_url")?.unwrap_or_default();
            let url: String = image.require("url")?;
            let read = read_image(&image, "url", &url)?;
            image.leave_unless_empty(unused);
            read
        }
        "image_url" | "input_image" => {
            let url: String = part.require("image_url")?;
            read_image(&part, "image_url", &url)?
        }
        other => {
            return Err(part
                .error("type", format!("only `text` and `image_url` are supported, and this is `{other}`")));
        }
    };
    part.leave_unless_empty(unused);
    Ok(read)
}

#[cfg(feature = "images")]
fn read_image(fields: &Fields, name: &str, url: &str) -> Result<Part> {
    Image::from_data_url(url).map(Part::Image).map_err(|error| fields.error(name, error))
}

#[cfg(not(feature = "images"))]
fn read_image(fields: &Fields, name: &str, _url: &str) -> Result<Part> {
    Err(fields.error(name, "this build lacks the `images` feature"))
}

fn read_call(mut call: Fields, unused: &mut Map<String, Value>) -> Result<ToolCall> {
    let mut function = call.function()?;
    // OpenAI gives the arguments as JSON text, and ollama as an object.
    let arguments = function.take("arguments")?.map_or_else(String::new, |arguments| match arguments {
        Value::String(text) => text,
        object => object.to_string(),
    });
    let read =
        ToolCall { id: call.take("id")?.unwrap_or_default(), name: function.require("name")?, arguments };
    for mut fields in [call, function] {
        // A call that a client has assembled from a stream still has its `index`, which the list's order makes
        // redundant.
        fields.take::<usize>("index")?;
        fields.leave_unless_empty(unused);
    }
    Ok(read)
}

/// A message in a binary format. Such formats may identify fields only by position, so a message always has exactly
/// these two. One that needs more is stored as JSON, under [`PackedRole::Json`].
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
        let Self { role, content, name, reasoning_content, tool_calls, tool_call_id, .. } = self;
        let shown = self
            .content_json()
            .ok_or_else(|| ser::Error::custom("images must be in order, and between characters"))?;
        let mut fields = Map::from_iter([("role".to_owned(), json!(role)), ("content".to_owned(), shown)]);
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
            Ok(role) if fields.len() == 2 && fields["content"].is_string() => {
                Packed { role, content: content.clone() }
            }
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
