//! The format in which a model writes its turn, as learned from its chat template.
//!
//! A template does not describe that format, but it can render a turn. So `probe` gives it made-up messages full of
//! unique words, and the text that appears around those words is the format. `blocks` finds the markers around
//! reasoning and text, `calls` the markers around tool calls, and `arguments` the syntax of a call's arguments. `known`
//! adds what some models write although no template shows it.

mod arguments;
mod blocks;
mod calls;
mod known;
mod probe;
mod words;

pub(super) use self::known::CallWriter;
use self::probe::Probe;
pub(super) use self::words::is_tag;
use super::controls::Controls;
use super::habits::Habits;
use super::prompt::Renderer;
use crate::constraint::schema::{Syntax, Unit};
use crate::{Model, Vocabulary};

/// Why a template's calls are not understood.
type Unclear = String;

/// Everything that has been learned about one template.
pub(super) struct TurnFormat {
    pub habits: Habits,
    /// The control tokens, and the added tokens that the template uses as markers, such as `<tool_call>`.
    pub markers: Controls,
    /// The tokens that only the template may write in a conversation with tools: `markers`, less the added tokens that
    /// open and close reasoning.
    pub reserved: Controls,
    pub blocks: Blocks,
    pub calls: Result<CallFormat, Unclear>,
}

/// The markers around the parts of a turn that are free text.
#[derive(Debug, Default)]
pub(super) struct Blocks {
    pub reasoning: Option<Block>,
    /// Whether the usual header happens to end with the marker that closes reasoning. That ending then does not mean
    /// that reasoning is over.
    pub header_looks_closed: bool,
    /// How the header ends when thinking is off, if that ending opens the text but looks as if it opened reasoning.
    pub text_header: Option<String>,
    pub text: Block,
    /// The markers of text that comes before calls, if they differ from those of an answer.
    pub preamble: Option<Block>,
    /// The marker that ends a turn. It is usually an end token, but need not be.
    pub end: Marker,
}

/// The markers before and after a stretch of free text.
#[derive(Debug, Clone, Default)]
pub(super) struct Block {
    pub open: Marker,
    pub close: Marker,
}

/// Fixed text in a turn. It is empty if the template has none.
#[derive(Debug, Clone, Default)]
pub(super) struct Marker {
    pub text: String,
    /// The whitespace that the template writes after it.
    pub pad: String,
}

/// How a turn's calls are written: an opening, then a body for each call with separators between them, and a closing.
///
/// `openings`, `separators` and `closings` each list alternatives.
#[derive(Debug, Clone)]
pub(super) struct CallFormat {
    pub openings: Vec<Opening>,
    pub body: Vec<BodyPart>,
    /// Empty if a turn can hold only one call.
    pub separators: Vec<Pattern>,
    pub closings: Vec<Pattern>,
    pub syntax: Syntax,
}

/// One way to start a turn's calls.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Opening {
    pub pattern: Pattern,
    /// How many atoms at the start of the pattern form a tag, which commits the model to a call. If there is no tag,
    /// this is 0, and only a tool's name commits it.
    pub tag_len: usize,
    /// The whitespace that the template writes before the pattern.
    pub blanks: String,
    pub may_follow_text: bool,
}

/// One part of a single call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum BodyPart {
    Name,
    Arguments,
    /// Fixed text between two other parts, which may match any one of these patterns.
    Between(Vec<Pattern>),
}

/// Fixed output, with wildcards where the model writes a call's id or number.
pub(super) type Pattern = Vec<Atom>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Atom {
    Unit(Unit),
    /// A call's id: a run of letters, digits, `_` and `-`.
    Id,
    /// A call's number: a run of digits.
    Index,
}

impl From<Unit> for Atom {
    fn from(unit: Unit) -> Self {
        Self::Unit(unit)
    }
}

impl Atom {
    /// An atom for each byte of `text`.
    pub(super) fn bytes(text: &str) -> impl Iterator<Item = Self> {
        text.bytes().map(|byte| Self::Unit(Unit::Byte(byte)))
    }

    pub(super) fn is_end_token(self, vocabulary: &Vocabulary) -> bool {
        matches!(self, Self::Unit(Unit::Token(token)) if vocabulary.is_end(token))
    }

    pub(super) fn unit(self) -> Option<Unit> {
        match self {
            Self::Unit(unit) => Some(unit),
            Self::Id | Self::Index => None,
        }
    }
}

impl TurnFormat {
    pub(super) fn learn(model: &Model, renderer: Renderer<'_>) -> Self {
        let source = renderer.source;
        // In many vocabularies a tag such as `<tool_call>` is a token of its own, but not a control token.
        let is_marker = |name: &str| is_tag(name) && (source.contains(name) || known::writes(name));
        let markers = Controls::new(model, is_marker);

        let mut probe = Probe::new(renderer, &markers, model.vocabulary());
        let tools = probe.learn_habits();
        let mut blocks = blocks::learn(&mut probe);
        let calls = tools.and_then(|()| calls::learn(&mut probe, &mut blocks));

        // Templates look for reasoning in the text of earlier turns, so its markers must stay readable.
        let is_reasoning = |name: &str| {
            blocks.reasoning.as_ref().is_some_and(|block| name == block.open.text || name == block.close.text)
        };
        let reserved = Controls::new(model, |name| is_marker(name) && !is_reasoning(name));
        Self { habits: probe.habits, markers, reserved, blocks, calls }
    }

    /// How many units of `marker` commit the model to it: those up to the end of its first tag, or else all of them.
    pub(super) fn trigger_len(&self, marker: &Marker) -> usize {
        let words = words::Words { markers: &self.markers };
        let tag = words.first_tag(&marker.text).map_or(marker.text.len(), |tag| tag.end);
        self.markers.units(&marker.text[..tag]).len()
    }
}
