//! Reads a turn's tool calls, starting after the marker that opens them.

use serde_json::Value;

use super::input::{Input, Waiting};
use super::tags::TagsReader;
use super::value::ValueReader;
use crate::Vocabulary;
use crate::constraint::schema::{ArgumentKinds, Literal, Unit};
use crate::generate::{ToolCall, ToolCallDelta, take_whole_characters};
use crate::models::chat::format::{BodyPart, CallFormat};

/// A tool that may be called.
pub(in crate::models::chat::turn) struct Callee {
    name: String,
    spelling: Literal,
    kinds: ArgumentKinds,
}

impl Callee {
    pub(in crate::models::chat::turn) fn new(name: &str, kinds: ArgumentKinds) -> Self {
        Self { name: name.to_owned(), spelling: name.bytes().map(Unit::Byte).collect(), kinds }
    }
}

#[derive(Clone, Default)]
pub(super) struct CallsReader {
    /// The index of the current call in the turn.
    index: usize,
    /// The index of the part of the call's body that comes next.
    part: usize,
    /// The index of the tool that is called, once its name has been read.
    tool: Option<usize>,
    /// Whether the tool's name has been reported.
    is_announced: bool,
    value: ValueReader,
    tags: TagsReader,
    /// The JSON of the arguments that has not been reported yet.
    json: Vec<u8>,
}

/// Whether more of the calls may come.
#[derive(PartialEq, Eq)]
pub(super) enum CallsProgress {
    More,
    Over,
}

impl CallsReader {
    /// A reader that starts after the first `n_parts` of a call's body, which have named `tool`.
    pub(super) fn after(n_parts: usize, tool: usize) -> Self {
        Self { part: n_parts, tool: Some(tool), ..Self::default() }
    }

    /// Reads a little more, and adds a delta to `deltas` if that completes a call.
    pub(super) fn step(
        &mut self,
        input: &mut Input,
        calls: &CallFormat,
        tools: &[Callee],
        deltas: &mut Vec<ToolCallDelta>,
    ) -> Result<CallsProgress, Waiting> {
        let any_of = |input: &mut Input, patterns: &[Vec<_>]| {
            Ok(input.take_any(patterns.iter().map(|pattern| (&pattern[..], ())))?.is_some())
        };
        let is_read = match calls.body.get(self.part) {
            None if any_of(input, &calls.separators)? => {
                *self = Self { index: self.index + 1, ..Self::default() };
                return Ok(CallsProgress::More);
            }
            None => false,
            Some(BodyPart::Between(patterns)) => any_of(input, patterns)?,
            Some(BodyPart::Name) => {
                // One tool's name may be a prefix of another's, and the longer name may go on like the text that
                // follows a name. So a name counts only if that text follows it.
                let mut fitting = Vec::new();
                for (i, tool) in tools.iter().enumerate() {
                    if is_followed_by(input, &tool.spelling, calls.body.get(self.part + 1))? {
                        fitting.push((&tool.spelling[..], i));
                    }
                }
                let tool = input.take_any(fitting)?;
                self.tool = self.tool.or(tool);
                tool.is_some()
            }
            Some(BodyPart::Arguments) => match (&calls.syntax.tags, self.tool) {
                (None, _) if self.value.step(input, &calls.syntax.notation, &mut self.json)? => true,
                (None, _) => return Ok(CallsProgress::More),
                (Some(tags), Some(tool)) => {
                    self.tags.step(
                        input,
                        (tags, &calls.syntax.notation),
                        &tools[tool].kinds,
                        &mut self.json,
                    )?;
                    match self.tags {
                        TagsReader::Done => true,
                        TagsReader::Lost => false,
                        _ => return Ok(CallsProgress::More),
                    }
                }
                (Some(_), None) => false,
            },
        };
        if !is_read {
            return Ok(CallsProgress::Over);
        }
        self.part += 1;
        if self.part == calls.body.len() {
            deltas.extend(self.report(tools, true));
        }
        Ok(CallsProgress::More)
    }

    /// The part of the current call that has not been reported, once its name is known. The caller adds the id.
    pub(super) fn report(&mut self, tools: &[Callee], is_complete: bool) -> Option<ToolCallDelta> {
        let tool = &tools[self.tool?];
        let name = (!std::mem::replace(&mut self.is_announced, true)).then(|| tool.name.clone());
        let arguments = take_whole_characters(&mut self.json);
        let is_news = name.is_some() || !arguments.is_empty() || is_complete;
        is_news.then_some(ToolCallDelta { index: self.index, id: None, name, arguments, is_complete })
    }
}

/// Whether `name` comes next, and then `part` if that is fixed text.
fn is_followed_by(input: &Input, name: &[Unit], part: Option<&BodyPart>) -> Result<bool, Waiting> {
    match (input.marker_end(name, 0)?, part) {
        (Some(end), Some(BodyPart::Between(patterns))) => patterns
            .iter()
            .try_fold(false, |found, pattern| Ok(found || input.marker_end(pattern, end)?.is_some())),
        (end, _) => Ok(end.is_some()),
    }
}

/// Whether `units`, which start with an opening, are read back as the `expected` names and arguments. This tests a
/// format that has just been learned.
pub(in crate::models::chat) fn read_calls(
    calls: &CallFormat,
    expected: &[(&str, Value)],
    units: Literal,
    vocabulary: &Vocabulary,
) -> bool {
    let tools: Vec<_> =
        expected.iter().map(|(name, _)| Callee::new(name, ArgumentKinds::default())).collect();
    let (mut input, mut reader, mut deltas) = (Input::new(vocabulary), CallsReader::default(), Vec::new());
    input.extend(units);
    input.is_whole = true;
    if input.take_any(calls.openings.iter().map(|opening| (&opening.pattern[..], ()))) == Ok(Some(())) {
        while reader.step(&mut input, calls, &tools, &mut deltas) == Ok(CallsProgress::More) {}
    }
    let read = ToolCall::join(deltas);
    let read = read
        .iter()
        .map(|call| (call.name.as_str(), serde_json::from_str(&call.arguments).unwrap_or(Value::Null)));
    read.eq(expected.iter().cloned())
}
