//! Reads a turn's calls, from after their opening.

use serde_json::Value;

use super::input::{Input, Waiting};
use super::tags::TagsReader;
use super::value::ValueReader;
use crate::Vocabulary;
use crate::constraint::schema::{ArgumentKinds, Literal, Unit};
use crate::generate::{ToolCall, ToolCallDelta, take_whole_characters};
use crate::models::chat::format::{BodyPart, Calls};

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
    /// The call at hand, and the part of its body that comes next.
    index: usize,
    part: usize,
    tool: Option<usize>,
    is_announced: bool,
    value: ValueReader,
    tags: TagsReader,
    /// Arguments that have not been reported.
    json: Vec<u8>,
}

/// Whether more of the calls may come.
#[derive(PartialEq, Eq)]
pub(super) enum Progress {
    More,
    Over,
}

impl CallsReader {
    /// A reader for a body whose first `n_parts` were taken, and named `tool`.
    pub(super) fn after(n_parts: usize, tool: usize) -> Self {
        Self { part: n_parts, tool: Some(tool), ..Self::default() }
    }

    pub(super) fn step(
        &mut self,
        input: &mut Input,
        calls: &Calls,
        tools: &[Callee],
        deltas: &mut Vec<ToolCallDelta>,
    ) -> Result<Progress, Waiting> {
        let any_of = |input: &mut Input, patterns: &[Vec<_>]| {
            Ok(input.take_any(patterns.iter().map(|pattern| (&pattern[..], ())))?.is_some())
        };
        let is_read = match calls.body.get(self.part) {
            None if any_of(input, &calls.separators)? => {
                *self = Self { index: self.index + 1, ..Self::default() };
                return Ok(Progress::More);
            }
            None => false,
            Some(BodyPart::Between(patterns)) => any_of(input, patterns)?,
            Some(BodyPart::Name) => {
                // One name may start another, and go on as the text after a name does.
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
                (None, _) => return Ok(Progress::More),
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
                        _ => return Ok(Progress::More),
                    }
                }
                (Some(_), None) => false,
            },
        };
        if !is_read {
            return Ok(Progress::Over);
        }
        self.part += 1;
        if self.part == calls.body.len() {
            deltas.extend(self.report(tools, true));
        }
        Ok(Progress::More)
    }

    /// What is new of the call at hand, once its name is known. The caller gives it an id.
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
    match (input.len_of(name, 0)?, part) {
        (Some(end), Some(BodyPart::Between(patterns))) => patterns
            .iter()
            .try_fold(false, |found, pattern| Ok(found || input.len_of(pattern, end)?.is_some())),
        (end, _) => Ok(end.is_some()),
    }
}

/// Whether `units`, which start with an opening, are read as the `expected` names and arguments.
pub(in crate::models::chat) fn read_calls(
    calls: &Calls,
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
        while reader.step(&mut input, calls, &tools, &mut deltas) == Ok(Progress::More) {}
    }
    let read = ToolCall::join(deltas);
    let read = read
        .iter()
        .map(|call| (call.name.as_str(), serde_json::from_str(&call.arguments).unwrap_or(Value::Null)));
    read.eq(expected.iter().cloned())
}
