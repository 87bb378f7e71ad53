//! Conversations and tools, turned into prompts by a model's Jinja template.
//!
//! ```no_run
//! use ggml_sampler::Model;
//! use ggml_sampler::chat::Message;
//!
//! let model = Model::load("model.gguf")?;
//! let prompt = model.chat(&[Message::system("Be brief."), Message::user("Why is the sea salty?")])?;
//! # Ok::<(), ggml_sampler::Error>(())
//! ```
//!
//! With tools, a [`Turn`] also constrains the output to the model's own format for tool calls, and splits it into
//! reasoning, text and calls:
//!
//! ```no_run
//! use ggml_sampler::chat::{ChatTemplate, Conversation, Message, Tool};
//! use ggml_sampler::constraint::GrammarCache;
//! use ggml_sampler::generate::Generator;
//! use ggml_sampler::{Chain, Context, ContextParams, Model};
//!
//! let model = Model::load("model.gguf")?;
//! let (template, grammars) = (ChatTemplate::of(&model)?, GrammarCache::new(model.vocabulary(), 16)?);
//! let chain = Chain::new().greedy().constrained();
//! let mut generator = Generator::new(Context::new(&model, &chain, ContextParams::default())?);
//!
//! let parameters = serde_json::json!({"properties": {"city": {"type": "string"}}, "required": ["city"]});
//! let mut conversation = Conversation::new([Message::user("Is it raining in Oslo?")]);
//! conversation.tools = vec![Tool::new("get_weather", "Today's weather in a city.", parameters)];
//!
//! let turn = template.turn(&conversation, &grammars)?;
//! for call in &generator.complete(turn.request(chain))?[0].tool_calls {
//!     println!("{}({})", call.name, call.arguments);
//! }
//! # Ok::<(), ggml_sampler::Error>(())
//! ```

mod body;
mod controls;
mod conversation;
mod format;
mod habits;
mod jinja;
mod list;
mod message;
mod parts;
mod prompt;
mod python;
mod tool;
mod turn;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use minijinja::value::Serde;
use minijinja::{Environment, Value};

pub use self::body::RequestBody;
use self::controls::Controls;
pub use self::conversation::Conversation;
use self::format::TurnFormat;
pub use self::message::{Message, Part, Role};
use self::parts::{Flattened, PartHabits, StandIns};
use self::prompt::Renderer;
pub use self::tool::{Tool, ToolChoice};
pub use self::turn::{Turn, TurnReader};
pub use crate::generate::ToolCall;
use crate::{Error, Model, Prompt, Result, Token};

/// A compiled chat template, for one model.
#[derive(Clone)]
pub struct ChatTemplate {
    model: Model,
    /// The template for every conversation that `for_tools` does not serve.
    main: CompiledTemplate,
    /// The separate template that some model files have for conversations with tools, or why it does not compile.
    for_tools: Option<Result<CompiledTemplate, String>>,
    variables: BTreeMap<String, Value>,
    /// The tokens that only the template may write, in a conversation without tools.
    controls: Controls,
    #[cfg(feature = "images")]
    projector: Option<crate::Projector>,
}

/// One Jinja template, and what has been learned about it by rendering test conversations.
#[derive(Clone)]
struct CompiledTemplate {
    environment: Environment<'static>,
    source: Arc<str>,
    /// How the template writes a turn. This and `parts` are learned on first use.
    format: OnceLock<Arc<TurnFormat>>,
    parts: OnceLock<PartHabits>,
}

impl CompiledTemplate {
    fn new(source: &str) -> Result<Self, String> {
        let environment = jinja::compile(source).map_err(|error| error.to_string())?;
        Ok(Self { environment, source: source.into(), format: OnceLock::new(), parts: OnceLock::new() })
    }
}

impl ChatTemplate {
    /// Compiles the template in the model's file, and the file's `tool_use` template if it has one.
    ///
    /// # Errors
    /// [`Error::ChatTemplate`] if the model has no template, or it does not compile.
    pub fn of(model: &Model) -> Result<Self> {
        let source =
            model.chat_template().ok_or_else(|| failure("the model has none; give it a plain prompt"))?;
        let for_tools = model.metadata("tokenizer.chat_template.tool_use").map(CompiledTemplate::new);
        Ok(Self { for_tools, ..Self::new(model, source)? })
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
            main: CompiledTemplate::new(source).map_err(failure)?,
            for_tools: None,
            variables: variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
            controls: Controls::new(model, |_| false),
            #[cfg(feature = "images")]
            projector: None,
        })
    }

    /// Sets the projector that encodes the images of a [`prompt`](Self::prompt) or a [`turn`](Self::turn).
    ///
    /// # Errors
    /// If the projector was loaded for another model.
    #[cfg(feature = "images")]
    pub fn projector(self, projector: &crate::Projector) -> Result<Self> {
        if projector.is_for(&self.model) {
            Ok(Self { projector: Some(projector.clone()), ..self })
        } else {
            Err(Error::invalid(
                "projector",
                "another model's",
                "it must be loaded for the template's `Model`",
            ))
        }
    }

    /// Whether the prompt ends by opening the assistant's turn. By default it does.
    pub fn add_generation_prompt(self, add: bool) -> Self {
        self.variable("add_generation_prompt", add)
    }

    /// Sets a variable that the template reads, such as `enable_thinking`.
    ///
    /// The value is trusted like the template itself: the name of a control token in it becomes that token. Put
    /// untrusted values in [`Conversation::variables`] instead.
    pub fn variable(mut self, name: &str, value: impl Into<serde_json::Value>) -> Self {
        self.variables.insert(name.to_owned(), Value::from(Serde(value.into())));
        // A variable may change how the template writes a turn, so the format must be learned again.
        for compiled in self.for_tools.iter_mut().flatten().chain([&mut self.main]) {
            compiled.format.take();
            compiled.parts.take();
        }
        self
    }

    /// The prompt as text, for display. Do not tokenize it: that would let a message forge control tokens.
    ///
    /// # Errors
    /// [`Error::ChatTemplate`] if the template refuses the conversation, fails, or takes too many steps.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.prompt_text(&Conversation::new(messages))
    }

    /// The prompt's tokens.
    ///
    /// Only the template can write control tokens. Unless a message tries to forge one, the result is the same as
    /// tokenizing the text from [`render`](Self::render). As in `transformers`, the prompt has a start token only if
    /// the template writes one.
    ///
    /// # Errors
    /// As [`render`](Self::render) and [`Model::tokenize`].
    pub fn tokenize(&self, messages: &[Message]) -> Result<Vec<Token>> {
        self.prompt_tokens(&Conversation::new(messages))
    }

    /// As [`render`](Self::render), for a whole conversation.
    ///
    /// # Errors
    /// As [`render`](Self::render). [`Error::ToolFormat`] if there are tools or calls, and the template's way of
    /// writing calls is not understood. [`Error::Invalid`] if the conversation contradicts itself.
    pub fn prompt_text(&self, conversation: &Conversation) -> Result<String> {
        let flat = Flattened::new(conversation)?;
        let text = self.text(&flat, &str::to_owned)?;
        flat.check_shown(&text)?;
        Ok(self.renderer(conversation)?.parts.show(&text, &flat.stand_ins))
    }

    /// As [`tokenize`](Self::tokenize), for a whole conversation.
    ///
    /// # Errors
    /// As [`prompt_text`](Self::prompt_text) and [`Model::tokenize`]. [`Error::Invalid`] if a message has an image,
    /// which needs [`prompt`](Self::prompt).
    pub fn prompt_tokens(&self, conversation: &Conversation) -> Result<Vec<Token>> {
        if conversation.has_images() {
            return Err(Error::invalid(
                "conversation",
                "an image",
                "tokens alone cannot hold it; use `ChatTemplate::prompt`",
            ));
        }
        Ok(self.prompt(conversation)?.tokens)
    }

    /// As [`prompt_tokens`](Self::prompt_tokens), for a conversation that may have images.
    ///
    /// # Errors
    /// As [`prompt_text`](Self::prompt_text) and [`Model::tokenize`]. Also if an image is damaged, or if there is an
    /// image and the template has no projector.
    pub fn prompt(&self, conversation: &Conversation) -> Result<Prompt> {
        Ok(self.prompt_and_text(conversation)?.0)
    }

    /// The tokens of each image, in order.
    #[cfg(feature = "images")]
    fn images(&self, conversation: &Conversation) -> Result<Vec<Prompt>> {
        let missing =
            || Error::invalid("conversation", "an image", "the template has been given no projector");
        let images = conversation.messages.iter().flat_map(|message| &message.images);
        images.map(|(_, image)| self.projector.as_ref().ok_or_else(missing)?.prompt(image)).collect()
    }

    #[cfg(not(feature = "images"))]
    fn images(&self, _: &Conversation) -> Result<Vec<Prompt>> {
        Ok(Vec::new())
    }

    /// The template that serves `conversation`.
    fn compiled(&self, conversation: &Conversation) -> Result<&CompiledTemplate> {
        match self.for_tools.as_ref().filter(|_| !conversation.tools.is_empty()) {
            Some(compiled) => compiled.as_ref().map_err(failure),
            None => Ok(&self.main),
        }
    }

    fn renderer(&self, conversation: &Conversation) -> Result<Renderer<'_>> {
        let CompiledTemplate { environment, source, parts, .. } = self.compiled(conversation)?;
        let with = |parts| Renderer {
            environment,
            source,
            variables: &self.variables,
            parts,
            stand_ins: StandIns::NONE,
        };
        let render_content = |content| {
            let messages = serde_json::json!([{"role": Role::User, "content": content}]);
            with(&PartHabits::USUAL).render([("messages".to_owned(), messages)].into_iter().collect(), None)
        };
        Ok(with(parts.get_or_init(|| PartHabits::learn(render_content))))
    }

    /// The format of a turn. A template whose calls are not understood is an error only if `conversation` has tools or
    /// calls.
    fn format(&self, conversation: &Conversation) -> Result<Arc<TurnFormat>> {
        let renderer = self.renderer(conversation)?;
        let learn = || Arc::new(TurnFormat::learn(&self.model, renderer));
        let format = self.compiled(conversation)?.format.get_or_init(learn);
        match &format.calls {
            Err(reason) if conversation.involves_tools() => Err(Error::ToolFormat { reason: reason.clone() }),
            _ => Ok(format.clone()),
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
