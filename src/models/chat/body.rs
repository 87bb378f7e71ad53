//! Whole request bodies, as clients send them.

use serde_json::{Map, Value, json};

use super::{Conversation, Message, Tool, ToolChoice};
use crate::constraint::{Grammar, Whitespace};
use crate::params::Fields;
use crate::{Error, Result, SamplingParams};

/// The body of a request to OpenAI's chat completions, llama.cpp's server, vLLM or ollama.
///
/// ```
/// use ggml_sampler::chat::RequestBody;
///
/// let body = RequestBody::from_json(
///     r#"{"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 9}"#,
/// )?;
/// assert_eq!(body.conversation.messages[0].content, "Hi");
/// assert_eq!(body.params.max_tokens, Some(9));
/// assert_eq!(body.unused["model"], "any");
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RequestBody {
    /// The messages, the tools, and the format of the answer. It has no messages if the body has none.
    pub conversation: Conversation,
    /// The sampling fields, as [`SamplingParams::from_body`] reads them.
    pub params: SamplingParams,
    /// Every other field, such as `model`, `stream` or a plain `prompt`, for the host to use or refuse. A nested field
    /// is named by its path, as in `messages[0].cache_control`.
    pub unused: Map<String, Value>,
}

impl RequestBody {
    /// Reads a JSON object, which may start with a byte-order mark. A field that is `null` counts as absent.
    ///
    /// # Errors
    /// [`Error::Params`], which names the field, if a field is malformed or asks for something unsupported, such as
    /// audio or an image to download. [`Error::Invalid`] if a value is out of range, and [`Error::Grammar`] if the
    /// answer's schema or grammar is refused.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::read(text, false)
    }

    /// As [`from_json`](Self::from_json), but ignores the parts of the answer's and the tools' schemas that cannot be
    /// enforced. They are listed in [`Grammar::relaxations`] and [`Turn::relaxations`](super::Turn::relaxations).
    ///
    /// # Errors
    /// As [`from_json`](Self::from_json).
    pub fn from_json_lenient(text: &str) -> Result<Self> {
        Self::read(text, true)
    }

    fn read(text: &str, is_lenient: bool) -> Result<Self> {
        let mut reader = BodyReader { body: Fields::parse(text)?, unused: Map::new(), is_lenient };
        let params = SamplingParams::take_from(&mut reader.body, &mut reader.unused)?;
        let conversation = reader.conversation()?;
        reader.body.leave(&mut reader.unused);
        Ok(Self { conversation, params, unused: reader.unused })
    }
}

/// Takes a conversation's fields out of `body`, and collects in `unused` the nested fields that it does not know.
struct BodyReader {
    body: Fields,
    unused: Map<String, Value>,
    is_lenient: bool,
}

impl BodyReader {
    fn conversation(&mut self) -> Result<Conversation> {
        let messages =
            self.body.list("messages")?.into_iter().map(|message| Message::read(message, &mut self.unused));
        let mut conversation = Conversation::new(messages.collect::<Result<Vec<_>>>()?);
        let tools = self.body.list("tools")?.into_iter().map(|tool| Tool::read(tool, &mut self.unused));
        conversation.tools = tools.collect::<Result<_>>()?;
        self.tool_choice(&mut conversation)?;
        conversation.parallel_tool_calls = self.body.take("parallel_tool_calls")?.unwrap_or(true);
        conversation.lenient_schemas = self.is_lenient;
        conversation.answer = self.answer()?;
        conversation.variables = self.body.take("chat_template_kwargs")?.unwrap_or_default();
        self.reasoning(&mut conversation)?;

        // As in llama.cpp, a last message from the assistant is continued unless the body says otherwise.
        let opens_turn = self.body.take::<bool>("add_generation_prompt")?;
        let continues = opens_turn != Some(true) && conversation.can_continue();
        conversation.continue_final_message = self.body.take("continue_final_message")?.unwrap_or(continues);
        if opens_turn == Some(conversation.continue_final_message) {
            let rule = "the prompt must either open the assistant's turn, \
                        or go on from the assistant's last message";
            return Err(self.body.error("add_generation_prompt", rule));
        }
        conversation.check().map(|()| conversation)
    }

    fn tool_choice(&mut self, conversation: &mut Conversation) -> Result<()> {
        conversation.tool_choice = if self.body.peek("tool_choice").is_some_and(Value::is_object) {
            let mut choice = self.body.object("tool_choice")?.unwrap_or_default();
            let mut function = choice.function()?;
            let name = function.require("name")?;
            [choice, function].into_iter().for_each(|fields| fields.leave_unless_empty(&mut self.unused));
            ToolChoice::Named(name)
        } else {
            match self.body.take::<String>("tool_choice")?.as_deref() {
                None | Some("auto") => ToolChoice::Auto,
                Some("required") => ToolChoice::Required,
                Some("none") => ToolChoice::None,
                Some(name) if conversation.tools.iter().any(|tool| tool.name() == name) => {
                    ToolChoice::Named(name.into())
                }
                Some(other) => {
                    let reason = format!("`{other}` is neither auto, required, none nor a tool");
                    return Err(self.body.error("tool_choice", reason));
                }
            }
        };
        Ok(())
    }

    fn reasoning(&mut self, conversation: &mut Conversation) -> Result<()> {
        conversation.separate_reasoning = match self.body.take::<String>("reasoning_format")?.as_deref() {
            None | Some("none") => false,
            Some("auto" | "deepseek") => true,
            Some(other) => {
                return Err(self
                    .body
                    .error("reasoning_format", format!("`{other}` is not none, auto or deepseek")));
            }
        };
        let names = ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"];
        let given = names.into_iter().find(|name| self.body.peek(name).is_some()).unwrap_or_default();
        conversation.reasoning_budget = match self.body.take_any::<i64>(&names)? {
            Some(..-1) => return Err(self.body.error(given, "must be 0 or more, or -1 for no limit")),
            budget => budget.and_then(|budget| budget.try_into().ok()),
        };

        // ollama's `think` is either a boolean or a level of effort.
        let (mut thinks, mut effort) = (None, self.body.take::<String>("reasoning_effort")?);
        match self.body.take("think")? {
            Some(Value::Bool(think)) => thinks = Some(think),
            Some(Value::String(level)) if effort.is_none() => (thinks, effort) = (Some(true), Some(level)),
            Some(other) => {
                return Err(self.body.error("think", format!("{other} is not a switch, or the only effort")));
            }
            None => {}
        }
        conversation.separate_reasoning |= thinks == Some(true);
        // An effort of "none" switches thinking off, and is not passed on to the template.
        if effort.as_deref() == Some("none") {
            if thinks == Some(true) {
                return Err(self.body.error("reasoning_effort", "`think` is on"));
            }
            (thinks, effort) = (Some(false), None);
        }
        for (name, value) in
            [("enable_thinking", thinks.map(Value::from)), ("reasoning_effort", effort.map(Value::from))]
        {
            if let Some(value) = value
                && *conversation.variables.entry(name).or_insert(value.clone()) != value
            {
                return Err(self
                    .body
                    .error("chat_template_kwargs", format!("its `{name}` contradicts the body's")));
            }
        }
        Ok(())
    }

    /// The grammar for the answer. Each server has its own fields for this, and a body may use only one of them.
    fn answer(&mut self) -> Result<Option<Grammar>> {
        let mut vllm = self.body.object("structured_outputs")?.unwrap_or_default();
        let any_object = || json!({"type": "object"});
        let schemas = [
            self.response_format()?,
            self.body.take_any(&["json_schema", "guided_json"])?,
            vllm.take("json")?,
            vllm.take::<bool>("json_object")?.filter(|&on| on).map(|_| any_object()),
            self.body
                .take::<Value>("format")?
                .filter(|format| format != "")
                .map(|f| if f == "json" { any_object() } else { f }),
        ];
        let mut grammars: Vec<_> = schemas.iter().flatten().map(|schema| self.schema(schema)).collect();
        for (fields, prefix) in [(&mut self.body, "guided_"), (&mut vllm, "")] {
            grammars.extend(
                fields.take::<String>(&format!("{prefix}regex"))?.map(|pattern| Grammar::regex(&pattern)),
            );
            grammars.extend(fields.take::<Vec<String>>(&format!("{prefix}choice"))?.map(Grammar::choice));
            let text =
                fields.take_any::<String>(&["grammar", "guided_grammar"])?.filter(|text| !text.is_empty());
            grammars.extend(text.map(|text| match text.contains("::=") {
                true => Grammar::gbnf(&text),
                false if self.is_lenient => Grammar::lark_lenient(&text),
                false => Grammar::lark(&text),
            }));
        }
        vllm.leave_unless_empty(&mut self.unused);
        if grammars.len() > 1 {
            return Err(Error::Params {
                field: Some("body".into()),
                reason: "several fields give a format for the answer".into(),
            });
        }
        if !grammars.is_empty() && self.body.peek("grammar_lazy").is_some_and(|lazy| lazy == true) {
            return Err(self
                .body
                .error("grammar_lazy", "triggers are not read from a body; give tools instead"));
        }
        grammars.pop().transpose()
    }

    /// The schema in OpenAI's `response_format`, unless that asks for plain text.
    fn response_format(&mut self) -> Result<Option<Value>> {
        let Some(mut format) = self.body.object("response_format")? else { return Ok(None) };
        let schema = match format.require::<String>("type")?.as_str() {
            "text" => None,
            "json_object" => Some(format.take("schema")?.unwrap_or(json!({"type": "object"}))),
            "json_schema" => Some(match format.object("json_schema")? {
                Some(mut wrapper) => {
                    // The name is only a label, and the output is always strict.
                    wrapper.take::<String>("name")?;
                    wrapper.take::<bool>("strict")?;
                    let schema = wrapper.require("schema")?;
                    wrapper.leave_unless_empty(&mut self.unused);
                    schema
                }
                None => format.require("schema")?,
            }),
            other => {
                return Err(
                    format.error("type", format!("`{other}` is not text, json_object or json_schema"))
                );
            }
        };
        format.leave_unless_empty(&mut self.unused);
        Ok(schema)
    }

    /// The grammar for a JSON Schema. The schema may be a string of JSON, as vLLM allows.
    fn schema(&self, schema: &Value) -> Result<Grammar> {
        let text = schema.as_str().map_or_else(|| schema.to_string(), str::to_owned);
        let read =
            if self.is_lenient { Grammar::json_schema_text_lenient } else { Grammar::json_schema_text };
        read(&text, Whitespace::default())
    }
}
