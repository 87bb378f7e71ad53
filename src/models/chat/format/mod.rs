//! How a model writes its turn, as learned from its template.
//!
//! A template has no description of that, but it can render a turn. So `probe` gives it made-up messages, and
//! the text around their unique words is the format: `blocks` finds the markers of reasoning and text, `calls`
//! those of calls, and `arguments` their syntax. `known` adds what some models write and no template shows.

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
use crate::Model;
use crate::constraint::schema::{Literal, Syntax, Unit};

/// Why a template's calls are not understood.
type Unclear = String;

pub(super) struct Format {
    pub habits: Habits,
    /// The tokens that stand for the template's markers.
    pub markers: Controls,
    /// Those that nothing in a conversation with tools may become.
    pub reserved: Controls,
    pub blocks: Blocks,
    pub calls: Result<Calls, Unclear>,
}

/// The parts of a turn that are free text.
#[derive(Debug, Default)]
pub(super) struct Blocks {
    pub reasoning: Option<Block>,
    /// Whether the header ends as reasoning does although none was written, so that this ending tells nothing.
    pub header_looks_closed: bool,
    /// The end of a header that opens the text, where that could be taken for one that opens reasoning.
    pub text_header: Option<String>,
    pub text: Block,
    /// Text that calls will follow, if it has markers of its own.
    pub preamble: Option<Block>,
    /// What ends a turn. It is usually an end token, but need not be.
    pub end: Marker,
}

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

/// A turn's calls are an opening, then bodies with separators between them, and a closing.
#[derive(Debug, Clone)]
pub(super) struct Calls {
    pub openings: Vec<Opening>,
    pub body: Vec<BodyPart>,
    /// None if a turn holds only one call.
    pub separators: Vec<Pattern>,
    pub closings: Vec<Pattern>,
    pub syntax: Syntax,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Opening {
    pub pattern: Pattern,
    /// How much of it is a tag, which commits the model to a call. Without one, only a tool's name does.
    pub tag_len: usize,
    /// The whitespace that the template writes before it.
    pub blanks: String,
    pub may_follow_text: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum BodyPart {
    Name,
    Arguments,
    /// Any one of these.
    Between(Vec<Pattern>),
}

/// Fixed output, but for the places where the model numbers its calls.
pub(super) type Pattern = Vec<Atom>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Atom {
    Unit(Unit),
    /// Letters, digits, `_` and `-`.
    Id,
    /// Digits.
    Index,
}

impl From<Unit> for Atom {
    fn from(unit: Unit) -> Self {
        Self::Unit(unit)
    }
}

impl Atom {
    pub(super) fn unit(self) -> Option<Unit> {
        match self {
            Self::Unit(unit) => Some(unit),
            Self::Id | Self::Index => None,
        }
    }
}

impl Format {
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

    /// A marker's units, and how many of them make it certain.
    pub(super) fn spell(&self, marker: &Marker) -> (Literal, usize) {
        let words = words::Words(&self.markers);
        let tag = words.first_tag(&marker.text).map_or(marker.text.len(), |tag| tag.end);
        (self.markers.units(&marker.text), self.markers.units(&marker.text[..tag]).len())
    }
}
