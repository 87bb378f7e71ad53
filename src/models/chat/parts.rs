//! Images in messages, and templates that want a message's content as a list of parts.
//!
//! While a prompt is rendered, each image is represented by a *stand-in*: a private-use character at the image's place
//! in the message's text. A template that supports images also gets a part of the type `image` before each stand-in, as
//! it would from `transformers`. Whatever the template writes for that part is removed afterwards, because the
//! projector adds the model's image markers itself.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::{Value, json};

use super::controls::PRIVATE;
use super::habits::{Habits, guarded};
use super::{Conversation, failure};
use crate::{Error, Prompt, Result, Token};

/// How an image is shown in a prompt's text if the template writes nothing for images. llama.cpp uses the same marker.
const DEFAULT_IMAGE_MARKER: &str = "<__media__>";

/// How a template takes the content of messages.
#[derive(Debug, Clone)]
pub(super) struct PartHabits {
    /// Whether the template shows content that is a list of parts, but drops or refuses a plain string.
    needs_lists: bool,
    /// The text that the template writes in place of an image part, if any.
    image: Option<String>,
}

impl PartHabits {
    /// The habits of most templates, which take strings and do not support images.
    pub(super) const USUAL: Self = Self { needs_lists: false, image: None };

    /// Finds a template's habits by trial. `render` gives the prompt for one user message with the given content.
    pub(super) fn learn(render: impl Fn(Value) -> Result<String>) -> Self {
        let [before, after] = ["Zqbefore", "Zqafter"];
        let shows = |content| render(content).is_ok_and(|prompt| prompt.contains(before));
        let with_image =
            render(json!([text_part(before), {"type": "image"}, text_part(after)])).unwrap_or_default();
        let between = with_image.split_once(before).and_then(|(_, rest)| rest.split_once(after));
        // A template that does not support parts may print the list itself, `type` fields and all.
        let image = between
            .map(|(between, _)| between.trim())
            .filter(|text| !text.is_empty() && !text.contains("type"));
        Self {
            needs_lists: !shows(json!(before)) && shows(json!([text_part(before)])),
            image: image.map(str::to_owned),
        }
    }

    /// Turns a message's content into a list of parts if the template needs lists, or if the message has an image that
    /// the template can show.
    pub(super) fn divide(&self, messages: &mut Value, stand_ins: &StandIns) {
        let is_image = |c| self.image.is_some() && stand_ins.index_of(c).is_some();
        let contents =
            messages.as_array_mut().into_iter().flatten().filter_map(|message| message.get_mut("content"));
        for content in contents {
            let Some(text) = content.as_str().filter(|text| self.needs_lists || text.contains(is_image))
            else {
                continue;
            };
            let (mut parts, mut start) = (Vec::new(), 0);
            for (at, _) in text.match_indices(is_image) {
                parts.extend((at > 0).then(|| text_part(&text[start..at])));
                parts.push(json!({"type": "image"}));
                start = at;
            }
            parts.push(text_part(&text[start..]));
            *content = parts.into();
        }
    }

    /// Removes the text that the template wrote for each image, and keeps the stand-in that follows it.
    pub(super) fn merge(&self, prompt: &str, stand_ins: &StandIns) -> String {
        let mut merged = String::new();
        for (text, image) in stand_ins.split(prompt) {
            let written = self.image.as_ref().filter(|_| image.is_some());
            let before = written.and_then(|written| text.trim_end().strip_suffix(written));
            merged += before.unwrap_or(text);
            merged.extend(image.map(|index| stand_ins.0[index]));
            merged.extend(before.map(|_| &text[text.trim_end().len()..]));
        }
        merged
    }

    /// The prompt for display, with an image marker in place of each stand-in.
    pub(super) fn show(&self, prompt: &str, stand_ins: &StandIns) -> String {
        prompt.replace(
            |c| stand_ins.index_of(c).is_some(),
            self.image.as_deref().unwrap_or(DEFAULT_IMAGE_MARKER),
        )
    }
}

pub(super) fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// The stand-in for each image of a conversation. They are in ascending order, which allows a binary search.
pub(super) struct StandIns(Vec<char>);

impl StandIns {
    pub(super) const NONE: &Self = &Self(Vec::new());

    fn index_of(&self, character: char) -> Option<usize> {
        self.0.binary_search(&character).ok()
    }

    /// Splits `text` at its stand-ins. Each piece comes with the index of the image that follows it, if one does.
    fn split<'t>(&self, text: &'t str) -> impl Iterator<Item = (&'t str, Option<usize>)> {
        text.split_inclusive(|c| self.index_of(c).is_some()).map(|piece| {
            let mut before = piece.chars();
            before
                .next_back()
                .and_then(|last| self.index_of(last))
                .map_or((piece, None), |index| (before.as_str(), Some(index)))
        })
    }
}

/// A conversation with a stand-in for each image inserted into the text of its messages.
pub(super) struct Flattened<'a> {
    pub conversation: Cow<'a, Conversation>,
    pub stand_ins: StandIns,
}

impl<'a> Flattened<'a> {
    pub(super) fn new(original: &'a Conversation) -> Result<Self> {
        let (mut conversation, mut stand_ins) = (Cow::Borrowed(original), Vec::new());
        let used = if original.has_images() { private_characters(original)? } else { HashSet::new() };
        let mut free = PRIVATE.filter(|c| !used.contains(c));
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
        Ok(Self { conversation, stand_ins: StandIns(stand_ins) })
    }

    /// Refuses a rendering that lacks an image, or has one twice.
    pub(super) fn check_shown(&self, prompt: &str) -> Result<()> {
        let mut counts = vec![0; self.stand_ins.0.len()];
        prompt.chars().filter_map(|c| self.stand_ins.index_of(c)).for_each(|index| counts[index] += 1);
        match counts.iter().position(|&count| count != 1) {
            Some(index) => Err(failure(format_args!("it does not show image {} exactly once", index + 1))),
            None => Ok(()),
        }
    }

    /// Tokenizes the text between stand-ins with `tokenize`, and puts the matching entry of `images` at each stand-in.
    pub(super) fn tokenize(
        &self,
        text: &str,
        images: &[Prompt],
        tokenize: impl Fn(&str) -> Result<Vec<Token>>,
    ) -> Result<Prompt> {
        self.stand_ins.split(text).try_fold(Prompt::default(), |prompt, (text, image)| {
            Ok(prompt
                .then(tokenize(text)?)
                .then(image.map(|index| images[index].clone()).unwrap_or_default()))
        })
    }
}

/// The private-use characters that occur in any string of `conversation`. They cannot serve as stand-ins.
fn private_characters(conversation: &Conversation) -> Result<HashSet<char>> {
    let used = RefCell::new(HashSet::new());
    let note = |text: &str| {
        used.borrow_mut().extend(text.chars().filter(|c| PRIVATE.contains(c)));
        String::new()
    };
    conversation.check()?;
    Habits::default().variables(conversation, &conversation.messages, &note)?;
    guarded(&conversation.variables.clone().into(), &note);
    Ok(used.into_inner())
}
