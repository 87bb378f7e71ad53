//! The flags that say what the model is asked.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use ggml_sampler::Model;
use ggml_sampler::chat::{ChatTemplate, Conversation, Message, RequestBody};
use serde_json::{Map, Value};

use crate::arguments::one_of;
use crate::{Error, Result, input, output};

#[derive(clap::Args)]
#[group(id = "asking")]
#[command(group = clap::ArgGroup::new("chat").multiple(true).conflicts_with("raw"))]
pub struct Flags {
    /// The prompt [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// The prompt, from a file
    #[arg(short, long, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// A system message before it
    #[arg(long, visible_alias = "sys", value_name = "TEXT", allow_hyphen_values = true, group = "chat")]
    pub system_prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, visible_alias = "no-cnv", alias = "no-conversation")]
    raw: bool,
    /// A chat-completions body, with messages, tools, a response format and sampling fields. Flags override it
    #[arg(long, value_name = "FILE", group = "constrained")]
    request: Option<PathBuf>,
    /// A Jinja template, in place of the model's
    #[arg(long, value_name = "FILE", group = "chat")]
    chat_template_file: Option<PathBuf>,
    /// Variables for the template, as in {"enable_thinking": false}
    #[arg(long, value_name = "JSON", value_parser = object, group = "chat")]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Whether reasoning is kept out of the text, as it always is with tools or a response format [default: none]
    #[arg(long, value_name = "FORMAT", group = "chat")]
    #[arg(value_parser = one_of(&[("none", false), ("auto", true), ("deepseek", true)]))]
    reasoning_format: Option<bool>,
    /// Print the prompt as the template renders it, and stop
    #[arg(long)]
    pub print_prompt: bool,
    /// Flags of llama.cpp for what the command always does
    #[arg(long, short = 'e', hide_short_help = true)]
    #[arg(visible_aliases = ["escape", "no-display-prompt", "no-context-shift", "no-warmup"])]
    jinja: bool,
    /// As in llama.cpp, but the command always answers one turn
    #[arg(long, visible_alias = "cnv", hide_short_help = true, group = "chat")]
    conversation: bool,
    /// As in llama.cpp. The command always answers one turn
    #[arg(long, visible_alias = "st", hide_short_help = true)]
    single_turn: bool,
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

/// What the model is asked.
pub enum Question {
    Raw(String),
    Chat { conversation: Box<Conversation>, template: Option<(PathBuf, String)> },
}

impl Flags {
    pub fn body(&self, is_lenient: bool) -> Result<Option<RequestBody>> {
        let Some(path) = &self.request else { return Ok(None) };
        let read = if is_lenient { RequestBody::from_json_lenient } else { RequestBody::from_json };
        read(&input::read(path)?).map(Some).map_err(input::at(path))
    }

    /// Whether the output goes through the template's format, and not only the prompt.
    pub fn needs_turn(&self) -> bool {
        self.request.is_some() || self.reasoning_format == Some(true)
    }

    /// The flags over the body.
    pub fn question(&self, body: Option<RequestBody>) -> Result<Question> {
        if self.conversation && !self.single_turn {
            output::warn(
                "-cnv: the command answers one turn, as with -st; give earlier turns with --request",
            );
        }
        let (mut conversation, mut unused) =
            body.map_or((Conversation::new([]), Map::new()), |body| (body.conversation, body.unused));
        // The body of a plain completion has a prompt in place of messages.
        let raw = unused
            .get("prompt")
            .and_then(Value::as_str)
            .filter(|_| conversation.messages.is_empty())
            .map(str::to_owned);
        unused.retain(|name, _| raw.is_none() || name != "prompt");
        if !unused.is_empty() {
            let names: Vec<_> = unused.keys().map(String::as_str).collect();
            output::warn(&format!("these fields of the request are not used: {}", names.join(", ")));
        }

        let has_prompt = self.prompt.is_some() || self.file.is_some();
        if self.raw || raw.is_some() {
            let mut no_chat = Conversation::new([]);
            (no_chat.answer, no_chat.lenient_schemas) =
                (conversation.answer.clone(), conversation.lenient_schemas);
            let for_template = self.system_prompt.is_some()
                || self.chat_template_file.is_some()
                || self.chat_template_kwargs.is_some();
            if for_template || self.reasoning_format.is_some() || conversation != no_chat {
                return Err(Error::Input(
                    "a raw prompt has no messages, tools, template or settings for reasoning".into(),
                ));
            }
            return raw.filter(|_| !has_prompt).map_or_else(|| self.text(), Ok).map(Question::Raw);
        }

        let n_system = conversation.messages.iter().take_while(|message| message.role.instructs()).count();
        if has_prompt || conversation.messages.is_empty() {
            conversation.messages.splice(n_system.., [Message::user(self.text()?)]);
            conversation.continue_final_message = false;
        }
        if let Some(system) = &self.system_prompt {
            conversation.messages.splice(..n_system, [Message::system(system)]);
        }
        conversation.variables.extend(self.chat_template_kwargs.clone().unwrap_or_default());
        conversation.separate_reasoning = self.reasoning_format.unwrap_or(conversation.separate_reasoning);
        let read = |path: &PathBuf| Ok::<_, Error>((path.clone(), template_source(path)?));
        Ok(Question::Chat {
            conversation: conversation.into(),
            template: self.chat_template_file.as_ref().map(read).transpose()?,
        })
    }

    fn text(&self) -> Result<String> {
        let file = match (&self.prompt, &self.file) {
            (Some(prompt), _) => return Ok(prompt.clone()),
            (None, Some(path)) => input::read(path)?,
            (None, None) if io::stdin().is_terminal() => String::new(),
            (None, None) => input::read("-".as_ref())?,
        };
        if file.is_empty() {
            return Err(Error::Input(
                "there is no prompt: give one with -p, with -f, or on standard input".into(),
            ));
        }
        // As in llama.cpp, the line break that ends a file is not part of the prompt.
        Ok(file.strip_suffix("\r\n").or(file.strip_suffix('\n')).unwrap_or(&file).to_owned())
    }
}

/// The Jinja in a file, which may also be a `tokenizer_config.json`.
fn template_source(path: &Path) -> Result<String> {
    let text = input::read(path)?;
    let source = match object(&text) {
        Ok(config) => config.get("chat_template").and_then(Value::as_str).map(str::to_owned),
        Err(_) => Some(text).filter(|text| text.contains("{{") || text.contains("{%")),
    };
    source.ok_or_else(|| {
        input::at(path)("it is neither a Jinja template, nor JSON with one as its `chat_template`")
    })
}

/// The template from a file's path and text, or else the model's.
pub fn template(model: &Model, file: Option<&(PathBuf, String)>) -> Result<ChatTemplate> {
    match file {
        Some((path, source)) => ChatTemplate::new(model, source).map_err(input::at(path)),
        None if model.chat_template().is_none() => Err(Error::Input(
            "the model has no chat template; use --raw to continue the prompt, or --chat-template-file"
                .into(),
        )),
        None => Ok(ChatTemplate::of(model)?),
    }
}
