//! Images in messages, and templates that want a message's content as a list of parts.
//!
//! Up to the template, an image is a *stand-in*: a private-use character at its place in the message's text. The
//! template gets a part of the type `image` before each, as transformers gives it. What it writes for that part is then
//! taken out again, since the projector adds the model's markers itself.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::controls::PRIVATE;
use super::{Conversation, failure};
use crate::{Error, Prompt, Result, Token};

/// How an image is shown in a prompt's text if the template has no word for it. It is llama.cpp's.
const MARKER: &str = "<__media__>";

/// How a template takes the content of messages.
#[derive(Debug, Clone)]
pub(super) struct PartHabits {
    /// It shows a list of parts, but loses or refuses a string.
    needs_lists: bool,
    /// What it writes for an image, if it does so where the image stands.
    image: Option<String>,
}

impl PartHabits {
    /// It takes strings, and knows no images.
    pub(super) const USUAL: Self = Self { needs_lists: false, image: None };

    /// `render` gives the prompt for one message of the user's with some content.
    pub(super) fn learn(render: impl Fn(Value) -> Result<String>) -> Self {
        let [before, after] = ["Zqbefore", "Zqafter"];
        let shows = |content| render(content).is_ok_and(|prompt| prompt.contains(before));
        let with_image =
            render(json!([text_part(before), {"type": "image"}, text_part(after)])).unwrap_or_default();
        let between = with_image.split_once(before).and_then(|(_, rest)| rest.split_once(after));
        // A template that knows no parts may print the list itself.
        let image = between
            .map(|(between, _)| between.trim())
            .filter(|text| !text.is_empty() && !text.contains("type"));
        Self {
            needs_lists: !shows(json!(before)) && shows(json!([text_part(before)])),
            image: image.map(str::to_owned),
        }
    }

    /// Turns the content of messages into lists, where the template needs that or there is an image for it to see.
    pub(super) fn divide(&self, messages: &mut Value, stand_ins: &[char]) {
        let stand_ins = if self.image.is_some() { stand_ins } else { &[] };
        let contents =
            messages.as_array_mut().into_iter().flatten().filter_map(|message| message.get_mut("content"));
        for content in contents {
            let Some(text) = content.as_str().filter(|text| self.needs_lists || text.contains(stand_ins))
            else {
                continue;
            };
            let (mut parts, mut start) = (Vec::new(), 0);
            for (at, _) in text.match_indices(stand_ins) {
                parts.extend((at > 0).then(|| text_part(&text[start..at])));
                parts.push(json!({"type": "image"}));
                start = at;
            }
            parts.push(text_part(&text[start..]));
            *content = parts.into();
        }
    }

    /// Puts each stand-in in the place of what the template has written for its image.
    pub(super) fn merge(&self, mut prompt: String, stand_ins: &[char]) -> String {
        for (&stand_in, written) in stand_ins.iter().zip(self.image.iter().cycle()) {
            let Some(at) = prompt.find(stand_in) else { continue };
            if let Some(start) = prompt[..at].trim_end().strip_suffix(written).map(str::len) {
                prompt.remove(at);
                prompt.replace_range(start..start + written.len(), stand_in.encode_utf8(&mut [0; 4]));
            }
        }
        prompt
    }

    /// A prompt to read, with a word for each image.
    pub(super) fn show(&self, prompt: &str, stand_ins: &[char]) -> String {
        prompt.replace(stand_ins, self.image.as_deref().unwrap_or(MARKER))
    }
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// A conversation whose images are stand-ins in its text.
pub(super) struct Flattened<'a> {
    pub conversation: Cow<'a, Conversation>,
    /// One for each image, in order.
    pub stand_ins: Vec<char>,
}

impl<'a> Flattened<'a> {
    pub(super) fn new(original: &'a Conversation) -> Result<Self> {
        let (mut conversation, mut stand_ins) = (Cow::Borrowed(original), Vec::new());
        let mut free =
            PRIVATE.rev().filter(|&c| !original.messages.iter().any(|message| message.content.contains(c)));
        for (i, message) in original.messages.iter().enumerate() {
            let (mut content, mut start) = (String::new(), 0);
            for offset in message.image_offsets() {
                let invalid = |rule| {
                    Error::invalid(
                        format_args!("image in messages[{i}]"),
                        format_args!("at byte {offset}"),
                        rule,
                    )
                };
                content += message
                    .content
                    .get(start..offset)
                    .ok_or_else(|| invalid("images must be in order, and between characters"))?;
                let stand_in = free
                    .next()
                    .ok_or_else(|| invalid("there are too many images or private-use characters"))?;
                content.push(stand_in);
                stand_ins.push(stand_in);
                start = offset;
            }
            if !content.is_empty() {
                conversation.to_mut().messages[i].content = content + &message.content[start..];
            }
        }
        Ok(Self { conversation, stand_ins })
    }

    /// Refuses a rendering that lacks an image, or has one twice.
    pub(super) fn check_shown(&self, prompt: &str) -> Result<()> {
        match self.stand_ins.iter().position(|&stand_in| prompt.matches(stand_in).count() != 1) {
            Some(index) => Err(failure(format_args!("it does not show image {} exactly once", index + 1))),
            None => Ok(()),
        }
    }

    /// The tokens of `text`, with one of `images` for each stand-in.
    pub(super) fn tokenize(
        &self,
        text: &str,
        images: &[Prompt],
        tokenize: impl Fn(&str) -> Result<Vec<Token>>,
    ) -> Result<Prompt> {
        let (mut prompt, mut start) = (Prompt::default(), 0);
        for (at, found) in text.match_indices(&self.stand_ins[..]) {
            let index = self
                .stand_ins
                .iter()
                .position(|&stand_in| found.starts_with(stand_in))
                .expect("it has matched");
            prompt = prompt.then(tokenize(&text[start..at])?).then(images[index].clone());
            start = at + found.len();
        }
        Ok(prompt.then(tokenize(&text[start..])?))
    }
}
