//! The flags that give a prompt.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use ggml_sampler::chat::{ChatTemplate, Conversation, Message, Part, Role};
use ggml_sampler::{Image, Model, Prompt, TokenizeFlags};
use serde_json::{Map, Value};

use crate::model::Loaded;
use crate::{Error, Result, input};

/// Where an image goes in a prompt, as in llama.cpp.
const IMAGE_MARKER: &str = "<__media__>";

#[derive(clap::Args)]
#[group(id = "asking")]
#[command(group = clap::ArgGroup::new("chat").multiple(true).conflicts_with("raw"))]
pub struct Flags {
    /// The prompt [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt, from a file, without its last line break
    #[arg(short, long, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// An image for the prompt; may be repeated. Images come before the text, unless the text has a <__media__> marker
    /// for each
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// A system message to put before the prompt
    #[arg(long, visible_alias = "sys", value_name = "TEXT", allow_hyphen_values = true, group = "chat")]
    system_prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, visible_alias = "no-cnv", alias = "no-conversation")]
    pub raw: bool,
    /// A Jinja template, in place of the model's
    #[arg(long, value_name = "FILE", group = "chat")]
    chat_template_file: Option<PathBuf>,
    /// Variables for the template, as in {"enable_thinking": false}
    #[arg(long, value_name = "JSON", value_parser = object, group = "chat")]
    chat_template_kwargs: Option<Map<String, Value>>,
}

/// Parses a JSON object.
fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

/// A conversation, ready for a chat template.
pub struct Chat {
    pub conversation: Conversation,
    /// The path and the Jinja source of `--chat-template-file`, which replaces the model's template.
    template: Option<(PathBuf, String)>,
}

impl Flags {
    /// The texts in which escapes are expanded.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        self.prompt.iter_mut().chain(&mut self.system_prompt)
    }

    /// Whether a flag gives the prompt, as opposed to standard input or a request.
    pub fn is_given(&self) -> bool {
        self.prompt.is_some() || self.file.is_some()
    }

    /// Whether any flag is given that only a chat template can use.
    pub fn is_for_template(&self) -> bool {
        self.system_prompt.is_some()
            || self.chat_template_file.is_some()
            || self.chat_template_kwargs.is_some()
    }

    pub fn has_images(&self) -> bool {
        !self.image.is_empty()
    }

    fn images(&self) -> Result<Vec<Image>> {
        Ok(self
            .image
            .iter()
            .flat_map(|list| input::paths(list))
            .map(Image::open)
            .collect::<Result<_, _>>()?)
    }

    /// Puts the images at their markers in `text`, or before it if it has no markers.
    pub fn with_images(&self, text: String) -> Result<Vec<Part>> {
        let images = self.images()?.into_iter().map(Part::from);
        match (text.matches(IMAGE_MARKER).count(), images.len()) {
            (0, _) | (_, 0) => Ok(images.chain([text.into()]).collect()),
            (n_markers, n_images) if n_markers == n_images => {
                let pairs = text.split(IMAGE_MARKER).zip(images.map(Some).chain([None]));
                Ok(pairs.flat_map(|(text, image)| [Some(text.into()), image]).flatten().collect())
            }
            (n_markers, n_images) => Err(Error::Input(format!(
                "the prompt has {n_markers} of {IMAGE_MARKER}, for {n_images} of --image"
            ))),
        }
    }

    /// Applies the flags to `conversation`, which is empty or comes from a request.
    ///
    /// A prompt replaces all messages after the leading system messages, and `--system-prompt` replaces those. Without
    /// a prompt, images go at the start of the user's last message.
    pub fn chat(&self, mut conversation: Conversation) -> Result<Chat> {
        let n_system = conversation.messages.iter().take_while(|message| message.role.instructs()).count();
        if self.is_given() || conversation.messages.is_empty() {
            conversation
                .messages
                .splice(n_system.., [Message::from_parts(Role::User, self.with_images(self.text()?)?)]);
            conversation.continue_final_message = false;
        } else if self.has_images() {
            let question = conversation.messages.iter_mut().rfind(|message| message.role == Role::User);
            let question = question
                .ok_or_else(|| Error::Input("--image: the request has no message of the user's".into()))?;
            question.images.splice(..0, self.images()?.into_iter().map(|image| (0, image)));
        }
        if let Some(system) = &self.system_prompt {
            conversation.messages.splice(..n_system, [Message::system(system)]);
        }
        conversation.variables.extend(self.chat_template_kwargs.clone().unwrap_or_default());
        let read = |path: &PathBuf| Ok::<_, Error>((path.clone(), template_source(path)?));
        Ok(Chat { conversation, template: self.chat_template_file.as_ref().map(read).transpose()? })
    }

    /// The prompt's text. As in llama.cpp, the line break that ends a file or standard input is dropped.
    pub fn text(&self) -> Result<String> {
        let text = self.exact_text(false)?;
        let line = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).filter(|_| self.prompt.is_none());
        Ok(line.map(str::to_owned).unwrap_or(text))
    }

    /// The prompt's text, with any final line break.
    ///
    /// Empty input is most likely a mistake, and is refused. The exception is an empty `--file` when the prompt
    /// `has_suffix`, since there may be no text before the part to fill in.
    pub fn exact_text(&self, has_suffix: bool) -> Result<String> {
        let file = match (&self.prompt, &self.file) {
            (Some(prompt), _) => return Ok(prompt.clone()),
            (None, Some(path)) => input::read(path)?,
            (None, None) if io::stdin().is_terminal() => String::new(),
            (None, None) => input::read("-".as_ref())?,
        };
        if file.is_empty() && !(has_suffix && self.file.is_some()) {
            return Err(Error::Input(
                "there is no prompt: give one with -p, with -f, or on standard input".into(),
            ));
        }
        Ok(file)
    }
}

/// Reads a chat template from a Jinja file, or from the `chat_template` of a `tokenizer_config.json`.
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

/// Tokenizes a raw prompt. The name of a control token in its text becomes that token.
pub fn raw_prompt(parts: &[Part], Loaded { model, projector, .. }: &Loaded) -> Result<Prompt> {
    let tokenize = |text: &str, flags| model.tokenize_with(text, flags | TokenizeFlags::PARSE_SPECIAL);
    let (start, rest) = match parts {
        [Part::Text(text), rest @ ..] => (text.as_str(), rest),
        _ => ("", parts),
    };
    rest.iter().try_fold(Prompt::from(tokenize(start, TokenizeFlags::ADD_SPECIAL)?), |prompt, part| {
        Ok(match (part, projector) {
            (Part::Text(text), _) => prompt.then(tokenize(text, TokenizeFlags::empty())?),
            (Part::Image(image), Some(projector)) => prompt.then(projector.prompt(image)?),
            _ => unreachable!("the other parts are images, for which a projector was loaded"),
        })
    })
}

/// A raw prompt as text for `--print-prompt`, with a marker in place of each image.
pub fn raw_text(parts: &[Part]) -> String {
    parts.iter().map(|part| if let Part::Text(text) = part { text } else { IMAGE_MARKER }).collect()
}

impl Chat {
    /// The template to render the conversation with. It encodes images with the projector, if one was loaded.
    pub fn template(&self, loaded: &Loaded) -> Result<ChatTemplate> {
        let template = self.compile(&loaded.model)?;
        Ok(loaded.projector.iter().try_fold(template, ChatTemplate::projector)?)
    }

    fn compile(&self, model: &Model) -> Result<ChatTemplate> {
        match &self.template {
            Some((path, source)) => ChatTemplate::new(model, source).map_err(input::at(path)),
            None if model.chat_template().is_none() => Err(Error::Input(
                "the model has no chat template; use --raw to continue the prompt, or --chat-template-file"
                    .into(),
            )),
            None => Ok(ChatTemplate::of(model)?),
        }
    }
}
