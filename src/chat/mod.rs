//! Conversations, turned into prompts by a model's Jinja template.
//!
//! ```no_run
//! use ggml_sampler::Model;
//! use ggml_sampler::chat::Message;
//!
//! let model = Model::load("model.gguf")?;
//! let prompt = model.chat(&[Message::system("Be brief."), Message::user("Why is the sea salty?")])?;
//! # Ok::<(), ggml_sampler::Error>(())
//! ```

mod controls;
mod jinja;
mod python;

use std::collections::BTreeMap;
use std::fmt;

use minijinja::value::Serde;
use minijinja::{Environment, Value};
use serde::{Deserialize, Serialize};

use self::controls::{Controls, Piece};
use crate::{Error, Model, Result, Token, TokenKind, TokenizeFlags};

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
}

/// One turn of a conversation. In JSON, `{"role": "user", "content": "…"}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its text, which may come from anyone: none of it becomes a control token.
    pub content: String,
}

impl Message {
    /// A message of any role.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into() }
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
}

/// A compiled chat template, for one model.
#[derive(Clone)]
pub struct ChatTemplate {
    model: Model,
    environment: Environment<'static>,
    variables: BTreeMap<String, Value>,
    controls: Controls,
}

impl ChatTemplate {
    /// The template in the model's file.
    ///
    /// # Errors
    /// [`Error::ChatTemplate`] if the model has none, or it does not compile.
    pub fn of(model: &Model) -> Result<Self> {
        let source =
            model.chat_template().ok_or_else(|| failure("the model has none; give it a plain prompt"))?;
        Self::new(model, source)
    }

    /// A template from its Jinja source, in the dialect of `transformers`.
    ///
    /// # Errors
    /// [`Error::ChatTemplate`] if it does not compile.
    pub fn new(model: &Model, source: &str) -> Result<Self> {
        let vocabulary = model.vocabulary();
        let name = |token: Option<Token>| {
            let bytes = token.and_then(|token| vocabulary.bytes(token)).unwrap_or_default();
            Value::from(String::from_utf8_lossy(bytes).into_owned())
        };
        let variables = [
            ("bos_token", name(model.bos_token())),
            ("eos_token", name(model.eos_token())),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(true)),
        ];
        Ok(Self {
            model: model.clone(),
            environment: jinja::compile(source).map_err(failure)?,
            variables: variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
            controls: Controls::new(model),
        })
    }

    /// Whether the prompt ends by opening the assistant's turn. By default it does.
    pub fn add_generation_prompt(self, add: bool) -> Self {
        self.variable("add_generation_prompt", add)
    }

    /// Sets a variable that the template reads, such as `enable_thinking` or `tools`.
    ///
    /// The value is trusted as the template is: the name of a control token in it becomes that token.
    pub fn variable(mut self, name: &str, value: impl Into<serde_json::Value>) -> Self {
        self.variables.insert(name.to_owned(), Value::from(Serde(value.into())));
        self
    }

    /// The prompt as text, to read. Tokenizing it would let a message forge control tokens.
    ///
    /// # Errors
    /// [`Error::ChatTemplate`] if the template refuses the conversation, fails, or runs without end.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let mut variables = self.variables.clone();
        variables.insert("messages".to_owned(), Value::from(Serde(messages)));
        jinja::render(&self.environment, Value::from(variables)).map_err(failure)
    }

    /// The prompt's tokens.
    ///
    /// Only the template writes control tokens. Unless a message tries to, the result is that of
    /// tokenizing [`render`](Self::render)'s text whole. As in `transformers`, the prompt has a start
    /// token only if the template writes one.
    ///
    /// # Errors
    /// As [`render`](Self::render) and [`Model::tokenize`].
    pub fn tokenize(&self, messages: &[Message]) -> Result<Vec<Token>> {
        // Templates trim, join and edit messages, which can assemble a name that no message holds.
        // So a second rendering, of messages that can't spell any name, shows which are the template's.
        let plain = self.render(messages)?;
        let contents = || messages.iter().map(|message| message.content.as_str());
        let disguise = self.controls.disguise(contents().chain([plain.as_str()]))?;
        let hide = |message: &Message| Message::new(message.role, disguise.apply(&message.content));
        let guarded = self.render(&messages.iter().map(hide).collect::<Vec<_>>())?;

        let holds_name = contents().any(|content| self.controls.tokens_in(content).next().is_some());
        if !holds_name && self.controls.tokens_in(&plain).eq(self.controls.tokens_in(&guarded)) {
            return self.model.tokenize_with(&plain, TokenizeFlags::PARSE_SPECIAL);
        }
        let mut tokens = Vec::new();
        for piece in self.controls.split(&guarded) {
            match piece {
                Piece::Control(token) => tokens.push(token),
                Piece::Text(text) => tokens.extend(self.text_tokens(&disguise.remove(text))?),
            }
        }
        Ok(tokens)
    }

    /// The tokens of the text between two control tokens.
    fn text_tokens(&self, text: &str) -> Result<Vec<Token>> {
        let vocabulary = self.model.vocabulary();
        let tokens = self.model.tokenize_with(text, TokenizeFlags::empty())?;
        // In some vocabularies, ordinary merges lead to an end token such as `</s>`.
        if tokens.iter().all(|&token| vocabulary.kind(token) == Some(TokenKind::Text)) {
            Ok(tokens)
        } else {
            vocabulary.tokenize(text)
        }
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").field("variables", &self.variables).finish_non_exhaustive()
    }
}

impl Model {
    /// The prompt for the assistant's next turn, by the model's own template.
    ///
    /// This compiles the template each time; a server keeps a [`ChatTemplate`].
    ///
    /// # Errors
    /// As [`ChatTemplate::of`] and [`ChatTemplate::tokenize`].
    pub fn chat(&self, messages: &[Message]) -> Result<Vec<Token>> {
        ChatTemplate::of(self)?.tokenize(messages)
    }
}

fn failure(reason: impl fmt::Display) -> Error {
    Error::ChatTemplate { reason: reason.to_string() }
}
