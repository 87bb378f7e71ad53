//! Renders a conversation as a prompt, and tokenizes it so that only the template can write control tokens.
//!
//! Checking each message for the names of control tokens is not enough, because templates trim, join and edit messages,
//! and can so assemble a name that no message contains. The conversation is therefore rendered again with its strings
//! disguised, and only the names in that rendering become control tokens.

use std::cell::RefCell;
use std::collections::BTreeMap;

use minijinja::value::Serde;
use minijinja::{Environment, Value};

use super::controls::{Controls, Disguise, Segment};
use super::format::{Blocks, Marker, TurnFormat};
use super::habits::{Guard, Habits, guarded};
use super::parts::{Flattened, PartHabits, StandIns};
use super::{ChatTemplate, Conversation, failure, jinja};
use crate::{Error, Prompt, Result, Token, TokenKind, TokenizeFlags};

/// A made-up word that is appended to a message to be continued. The prompt is cut where it appears.
const CONTINUE_HERE: &str = "Zqgoonfromhere";

/// The keys and values that templates look for in a tool's definition. Marking them would change what is rendered.
const SCHEMA_WORDS: &str = "type function name description parameters properties required items prefixItems \
    enum const default nullable format anyOf oneOf allOf additionalProperties $ref $defs string number \
    integer boolean array object null";

/// A compiled template, with the variables that were set on its [`ChatTemplate`].
#[derive(Clone, Copy)]
pub(super) struct Renderer<'a> {
    pub environment: &'a Environment<'static>,
    pub source: &'a str,
    pub variables: &'a BTreeMap<String, Value>,
    pub parts: &'a PartHabits,
    pub stand_ins: &'a StandIns,
}

impl Renderer<'_> {
    /// Renders the template with `more` variables. `opens_turn`, if given, overrides `add_generation_prompt`.
    pub(super) fn render(
        self,
        mut more: serde_json::Map<String, serde_json::Value>,
        opens_turn: Option<bool>,
    ) -> Result<String> {
        more.get_mut("messages").into_iter().for_each(|messages| self.parts.divide(messages, self.stand_ins));
        let mut variables = self.variables.clone();
        variables.extend(more.into_iter().map(|(name, value)| (name, Value::from(Serde(value)))));
        variables.extend(opens_turn.map(|opens| ("add_generation_prompt".to_owned(), opens.into())));
        let prompt = jinja::render(self.environment, Value::from(variables)).map_err(failure)?;
        Ok(self.parts.merge(&prompt, self.stand_ins))
    }
}

/// Where in its turn the model is when the prompt ends. The *header* is the end of the prompt that opens the turn.
///
/// Each `pad` is the whitespace that the template would write next, and that the prompt does not have yet.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum TurnStart {
    /// At the very start, so the model may reason or answer.
    Turn,
    /// Inside reasoning that the header or the continued message has opened.
    Reasoning { pad: String },
    /// After reasoning that the header has closed, as when thinking is switched off.
    Answer { pad: String },
    /// Inside text that the header or the continued message has begun.
    Text,
}

impl TurnStart {
    pub(super) fn of(conversation: &Conversation, prompt: &str, blocks: &Blocks) -> Self {
        match conversation.continued() {
            Some(last) if !last.content.is_empty() => Self::Text,
            Some(last) if last.reasoning_content.as_ref().is_some_and(|text| !text.is_empty()) => {
                Self::Reasoning { pad: String::new() }
            }
            _ => Self::after_header(prompt, blocks),
        }
    }

    fn after_header(prompt: &str, blocks: &Blocks) -> Self {
        let (header, blanks) = prompt.split_at(prompt.trim_end().len());
        let pad_after = |marker: &Marker| {
            header
                .ends_with(&marker.text)
                .then(|| marker.pad.strip_prefix(blanks).unwrap_or_default().to_owned())
        };
        if blocks.text_header.as_ref().is_some_and(|ending| prompt.ends_with(ending)) {
            return Self::Text;
        }
        let Some(block) = &blocks.reasoning else { return Self::Turn };
        let reasoning = pad_after(&block.open).map(|pad| Self::Reasoning { pad });
        let answer =
            pad_after(&block.close).filter(|_| !blocks.header_looks_closed).map(|pad| Self::Answer { pad });
        reasoning.or(answer).unwrap_or(Self::Turn)
    }
}

impl ChatTemplate {
    /// The prompt's text, with `guard` applied to every string that comes from the conversation.
    pub(super) fn text(&self, flat: &Flattened<'_>, guard: Guard<'_>) -> Result<String> {
        self.text_with(flat, guard, guard)
    }

    /// As [`text`](Self::text), with a separate guard for the conversation's variables.
    fn text_with(
        &self,
        Flattened { conversation, stand_ins }: &Flattened<'_>,
        guard: Guard<'_>,
        for_variables: Guard<'_>,
    ) -> Result<String> {
        conversation.check()?;
        let renderer = Renderer { stand_ins, ..self.renderer(conversation)? };
        let format = (!conversation.is_plain()).then(|| self.format(conversation)).transpose()?;
        let usual = Habits::default();
        let habits = format.as_ref().map_or(&usual, |format| &format.habits);
        let render = |messages, opens_turn| {
            let own = conversation
                .variables
                .iter()
                .map(|(name, value)| (name.clone(), guarded(value, for_variables)));
            renderer.render(own.chain(habits.variables(conversation, messages, guard)?).collect(), opens_turn)
        };

        let (Some(last), [earlier @ .., _]) = (conversation.continued(), &conversation.messages[..]) else {
            return render(&conversation.messages, None);
        };
        if !last.content.is_empty() {
            // The appended word also keeps the template from trimming whitespace off the end of the text.
            let mut messages = conversation.messages.clone();
            messages[earlier.len()].content += CONTINUE_HERE;
            let mut text = render(&messages, Some(false))?;
            let end = text.rfind(CONTINUE_HERE).or_else(|| text.rfind(&guard(CONTINUE_HERE)));
            text.truncate(end.ok_or_else(|| failure("it does not show the last message"))?);
            return Ok(text);
        }
        let header = render(earlier, Some(true))?;
        match (last.reasoning_content.as_deref().filter(|text| !text.is_empty()), format) {
            (Some(reasoning), Some(format)) => Ok(open_reasoning(header, &format)? + &guard(reasoning)),
            _ => Ok(header),
        }
    }

    /// The prompt as tokens, and as text without any disguise.
    pub(super) fn prompt_and_text(&self, conversation: &Conversation) -> Result<(Prompt, String)> {
        let flat = &Flattened::new(conversation)?;
        let format = conversation.involves_tools().then(|| self.format(conversation)).transpose()?;
        let controls = format.as_ref().map_or(&self.controls, |format| &format.reserved);

        // The first rendering is unchanged, and records the conversation's strings. In the second they are disguised,
        // so every name in it was written by the template.
        let given = RefCell::new(Vec::new());
        let note = |text: &str| {
            given.borrow_mut().push(text.to_owned());
            text.to_owned()
        };
        let (plain, given) = (self.text(flat, &note)?, given.into_inner());
        let disguise = controls.disguise(given.iter().chain([&plain]).map(String::as_str))?;
        let guarded = match self.with_broken_names(flat, controls, &disguise)? {
            Some(marked) => marked,
            None => self.text(flat, &|text| disguise.apply(text))?,
        };

        [&plain, &guarded].into_iter().try_for_each(|text| flat.check_shown(text))?;
        let images = self.images(conversation)?;

        // Usually nothing is forged, and the plain text can be tokenized whole.
        let holds_name = given.iter().any(|text| controls.tokens_in(text).next().is_some());
        if !holds_name && controls.tokens_in(&plain).eq(controls.tokens_in(&guarded)) {
            let tokenize = |text: &str| self.model.tokenize_with(text, TokenizeFlags::PARSE_SPECIAL);
            return Ok((flat.tokenize(&plain, &images, tokenize)?, plain));
        }
        let tokenize = |guarded: &str| {
            let mut tokens = Vec::new();
            for piece in controls.split(guarded) {
                match piece {
                    Segment::Control(token) => tokens.push(token),
                    Segment::Text(text) => tokens.extend(self.text_tokens(&disguise.remove(text), controls)?),
                }
            }
            Ok(tokens)
        };
        Ok((flat.tokenize(&guarded, &images, tokenize)?, plain))
    }

    /// A template may wrap an untrusted string in the ends of a control token's name, as in `<{{ key }}>`. If that
    /// forms a name here, this returns a rendering in which a mark inside each string breaks the name.
    fn with_broken_names(
        &self,
        flat: &Flattened<'_>,
        controls: &Controls,
        disguise: &Disguise,
    ) -> Result<Option<String>> {
        let is_known = |text: &str| SCHEMA_WORDS.split(' ').any(|word| word == text);
        let mark =
            |text: &str| if is_known(text) { disguise.apply(text) } else { disguise.apply_with_mark(text) };
        // Marks can make a template fail, since it may check a variable's value or how a message starts. So we try
        // again with unmarked variables, and a conversation without tools may go without marks altogether.
        let with_unmarked_variables = |_| self.text_with(flat, &mark, &|text| disguise.apply(text));
        let marked = match self.text(flat, &mark).or_else(with_unmarked_variables) {
            Err(_) if !flat.conversation.involves_tools() => return Ok(None),
            marked => marked?,
        };
        let n_names = |text: &str| controls.tokens_in(text).count();
        Ok((n_names(&marked) != n_names(&disguise.remove_marks(&marked))).then_some(marked))
    }

    /// Tokenizes the text between two control tokens, without producing any token in `controls`.
    fn text_tokens(&self, text: &str, controls: &Controls) -> Result<Vec<Token>> {
        let vocabulary = self.model.vocabulary();
        let mut tokens = self.model.tokenize_with(text, TokenizeFlags::empty())?;
        // In some vocabularies, ordinary merges lead to an end token such as `</s>`.
        if tokens.iter().any(|&token| vocabulary.kind(token) != Some(TokenKind::Text)) {
            tokens = vocabulary.tokenize(text)?;
        }
        // The tokenizer always matches an added token that is not a control token, such as `<tool_call>`. To get its
        // name as ordinary text, we tokenize the first byte apart from the rest.
        let mut spelt = Vec::with_capacity(tokens.len());
        for token in tokens {
            match vocabulary.bytes(token).filter(|_| controls.contains(token, vocabulary)) {
                Some(name) => spelt
                    .extend([vocabulary.tokenize(&name[..1])?, vocabulary.tokenize(&name[1..])?].concat()),
                None => spelt.push(token),
            }
        }
        Ok(spelt)
    }
}

/// Extends `header` so that it ends just inside the reasoning.
fn open_reasoning(header: String, format: &TurnFormat) -> Result<String> {
    match (TurnStart::after_header(&header, &format.blocks), &format.blocks.reasoning) {
        (TurnStart::Reasoning { pad }, _) => Ok(header + &pad),
        (TurnStart::Turn, Some(block)) => Ok(header + &block.open.text + &block.open.pad),
        _ => {
            let rule = "the template has no reasoning, or has it switched off";
            Err(Error::invalid("last message", "reasoning to go on from", rule))
        }
    }
}
