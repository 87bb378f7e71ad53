//! What `generate` asks the model. It comes from the prompt's flags and from the body of `--request`, and the flags
//! win.

use std::path::PathBuf;

use ggml_sampler::chat::{Conversation, Part, RequestBody};
use serde_json::{Map, Value};

use crate::arguments::one_of;
use crate::prompt::{self, Chat};
use crate::{Error, Result, input, output};

#[derive(clap::Args)]
#[group(id = "question")]
pub struct Flags {
    #[command(flatten)]
    pub prompt: prompt::Flags,
    /// Fill in the middle between the prompt and this text, with the model's own markers and no chat template
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "chat")]
    pub suffix: Option<String>,
    /// Continue from the prompt's last byte, even if that is in the middle of a token. With this flag or --suffix, a
    /// raw prompt from a file keeps its last line break
    #[arg(long)]
    pub heal: bool,
    /// A chat-completions body, with messages, tools, a response format and sampling fields. Flags override it
    #[arg(long, value_name = "FILE", group = "constrained")]
    request: Option<PathBuf>,
    /// `auto` and `deepseek` keep the model's reasoning out of the text. With tools or a response format it is always
    /// kept out [default: none]
    #[arg(long, value_name = "FORMAT", group = "chat")]
    #[arg(value_parser = one_of(&[("none", false), ("auto", true), ("deepseek", true)]))]
    reasoning_format: Option<bool>,
    /// Print the prompt as the template renders it, and stop
    #[arg(long)]
    pub print_prompt: bool,
    /// Accepted for compatibility with llama.cpp. The command always behaves as these flags ask
    #[arg(long, short = 'e', hide_short_help = true)]
    #[arg(visible_aliases = ["jinja", "no-display-prompt", "no-warmup"])]
    escape: bool,
    /// Use the chat template, as in llama.cpp. The command still answers only one turn
    #[arg(long, visible_alias = "cnv", hide_short_help = true, group = "chat")]
    conversation: bool,
    /// Accepted for compatibility with llama.cpp. The command always answers one turn
    #[arg(long, visible_alias = "st", hide_short_help = true)]
    single_turn: bool,
}

/// What the model is asked.
pub enum Question {
    /// To continue text and images as they are, without a chat template.
    Raw(Vec<Part>),
    /// To fill in the text between a prefix and a suffix.
    Middle { prefix: String, suffix: String },
    /// To write the next turn of a conversation.
    Chat(Box<Chat>),
}

impl Flags {
    /// Reads the body that `--request` names, if there is one.
    pub fn body(&self, is_lenient: bool) -> Result<Option<RequestBody>> {
        let Some(path) = &self.request else { return Ok(None) };
        let read = if is_lenient { RequestBody::from_json_lenient } else { RequestBody::from_json };
        read(&input::read(path)?).map(Some).map_err(input::at(path))
    }

    /// Whether the template's format is needed to constrain and read the output too. Otherwise the template only
    /// renders the prompt.
    pub fn needs_turn(&self) -> bool {
        self.request.is_some() || self.reasoning_format == Some(true)
    }

    /// Combines the flags with the request's body, and warns of the body's fields that are not used.
    pub fn question(&self, body: Option<RequestBody>) -> Result<Question> {
        if self.conversation && !self.single_turn {
            output::warn(
                "-cnv: the command answers one turn, as with -st; give earlier turns with --request",
            );
        }
        let (mut conversation, mut unused) =
            body.map_or((Conversation::new([]), Map::new()), |body| (body.conversation, body.unused));
        // The body of a plain completion has a prompt in place of messages, and may have a suffix.
        let mut take = |name, is_used: bool| {
            let text = unused.get(name).and_then(Value::as_str).filter(|_| is_used).map(str::to_owned);
            text.inspect(|_| unused.retain(|other, _| other != name))
        };
        let raw = take("prompt", conversation.messages.is_empty());
        let suffix =
            self.suffix.clone().or(take("suffix", raw.is_some()).filter(|suffix| !suffix.is_empty()));
        unused.retain(|name, value| name != "suffix" || !value.is_null());
        if unused.get("images").and_then(Value::as_array).is_some_and(|images| !images.is_empty()) {
            return Err(Error::Input(
                "the request's `images` must be part of a message, in `messages`".into(),
            ));
        }
        if !unused.is_empty() {
            let names: Vec<_> = unused.keys().map(String::as_str).collect();
            output::warn(&format!("these fields of the request are not used: {}", names.join(", ")));
        }

        if !self.prompt.raw && raw.is_none() && suffix.is_none() {
            conversation.separate_reasoning =
                self.reasoning_format.unwrap_or(conversation.separate_reasoning);
            return Ok(Question::Chat(self.prompt.chat(conversation)?.into()));
        }
        // Without a template, the body may have a response format, but nothing else that belongs to a conversation.
        let mut no_chat = Conversation::new([]);
        (no_chat.answer, no_chat.lenient_schemas) =
            (conversation.answer.clone(), conversation.lenient_schemas);
        if self.prompt.is_for_template() || self.reasoning_format.is_some() || conversation != no_chat {
            let prompt = if suffix.is_some() { "a prompt with a suffix" } else { "a raw prompt" };
            return Err(Error::Input(format!(
                "{prompt} has no messages, tools, template or settings for reasoning"
            )));
        }
        let text = match raw.filter(|_| !self.prompt.is_given()) {
            Some(text) => text,
            None if self.heal || suffix.is_some() => self.prompt.exact_text(suffix.is_some())?,
            None => self.prompt.text()?,
        };
        Ok(match suffix {
            Some(_) if self.prompt.has_images() => {
                return Err(Error::Input("a prompt with a suffix has no images".into()));
            }
            Some(suffix) => Question::Middle { prefix: text, suffix },
            None => Question::Raw(self.prompt.with_images(text)?),
        })
    }
}
