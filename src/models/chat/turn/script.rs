//! The stages that one turn can go through. Its grammar and its reader both follow them, and so agree.

use crate::constraint::schema::{Unit, leading_text};
use crate::models::chat::format::{Atom, Block, BodyPart, Calls, Format, Marker, Pattern, is_tag};
use crate::models::chat::prompt::Start;
use crate::models::chat::{Conversation, ToolChoice};
use crate::{Error, Result};

/// A stretch of a turn between two markers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum StageId {
    /// Reasoning may open, or the answer begin.
    Start,
    Reasoning,
    /// Text or calls may begin.
    Answer,
    Text,
    Preamble,
    AfterText,
}

impl StageId {
    pub(super) const ALL: [Self; 6] =
        [Self::Start, Self::Reasoning, Self::Answer, Self::Text, Self::Preamble, Self::AfterText];
}

#[derive(Debug, Clone, Default)]
pub(super) struct Stage {
    pub content: Content,
    pub exits: Vec<Exit>,
    /// Whether the turn may end after the content.
    pub may_end: bool,
    /// The whitespace that the template starts it with, which is no part of the content.
    pub pad: String,
}

impl Stage {
    /// Where a banned tag is text and not one token, a model that is stopped only at its last character writes
    /// something like it. So the text may not start as the tag does, nor hold its first word.
    fn with_early_bans(mut self) -> Self {
        let mut early = Vec::new();
        for exit in self.exits.iter().filter(|exit| exit.to == Target::Banned) {
            let sign = exit.sign();
            let (tag, []) = leading_text(&sign) else { continue };
            let word = tag.find(char::is_alphanumeric).filter(|_| is_tag(&tag));
            let Some(end) = word.and_then(|at| Some(at + tag[at..].find(|c: char| !c.is_alphanumeric())?))
            else {
                continue;
            };
            for (sign_len, may_follow_text) in [(1, false), (end, true)] {
                let is_needed = |other: &Exit| {
                    other.to != Target::Banned && other.marker.starts_with(&exit.marker[..sign_len])
                };
                if !self.exits.iter().any(is_needed) {
                    early.push(Exit { sign_len, may_follow_text, ..exit.clone() });
                }
            }
        }
        self.exits.append(&mut early);
        self
    }
}

/// What a stage holds besides its exits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Content {
    #[default]
    Nothing,
    Free,
    /// The text of the conversation's own grammar.
    Answer,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Exit {
    pub marker: Pattern,
    /// How much of the marker commits the model to it, in free text.
    pub sign_len: usize,
    /// Whether it may come after content, and not only in its place.
    pub may_follow_text: bool,
    /// The whitespace that the template writes before it.
    pub blanks: String,
    pub to: Target,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Stage(StageId),
    /// A call's body.
    Call,
    /// The rest of a body whose name was part of the marker.
    CallOf {
        /// Its index.
        tool: usize,
        /// Where its name starts in the marker.
        at: usize,
    },
    /// The marker must not be written.
    Banned,
    End,
}

/// The parts of a call's body that [`Target::CallOf`] has behind it: the name, and what follows that.
pub(super) const NAMED_PARTS: usize = 2;

impl Exit {
    /// What commits the model: text, of which the last unit may be a token.
    pub(super) fn sign(&self) -> Vec<Unit> {
        let mut sign: Vec<_> = self.marker.iter().take(self.sign_len).map_while(|atom| atom.unit()).collect();
        sign.truncate(
            sign.iter().position(|unit| matches!(unit, Unit::Token(_))).map_or(sign.len(), |at| at + 1),
        );
        sign
    }
}

pub(super) struct Script {
    stages: [Stage; StageId::ALL.len()],
    pub first: StageId,
}

impl Script {
    pub(super) fn new(
        format: &Format,
        calls: Option<&Calls>,
        conversation: &Conversation,
        start: &Start,
    ) -> Self {
        let content = match conversation.answer {
            _ if conversation.must_call() => Content::Nothing,
            Some(_) => Content::Answer,
            None => Content::Free,
        };
        let call_exits = calls.map_or(Vec::new(), |calls| call_exits(calls, conversation));
        let author = Author { format, content, call_exits };
        let mut stages = StageId::ALL.map(|id| author.stage(id).with_early_bans());
        let (first, pad) = match start {
            Start::Turn => (StageId::Start, ""),
            Start::Reasoning { pad } => (StageId::Reasoning, pad.as_str()),
            Start::Answer { pad } => (StageId::Answer, pad.as_str()),
            Start::Text => (StageId::Text, ""),
        };
        stages[first as usize].pad = pad.to_owned();
        Self { stages, first }
    }

    /// Makes sure that no answer under a grammar is read as a marker. `starts` says whether one can start with a text.
    pub(super) fn keep_apart_from_answer(&mut self, mut starts: impl FnMut(&str) -> bool) -> Result<()> {
        for stage in self.stages.iter_mut().filter(|stage| stage.content == Content::Answer) {
            stage.exits.retain(|exit| exit.to != Target::Banned);
            for exit in stage.exits.clone() {
                let sign = exit.sign();
                let (text, token) = leading_text(&sign);
                if matches!(exit.to, Target::CallOf { .. })
                    || !text.is_empty() && starts(&text) && token.is_empty()
                {
                    let rule = format!(
                        "it could be taken for the {text:?} that starts this model's calls or reasoning"
                    );
                    let advice = "; for calls, set tool_choice to required or none";
                    return Err(Error::invalid("answer", "a grammar or response format", rule + advice));
                }
                // Here whitespace is not skipped, but is part of a marker.
                if exit.blanks.get(..1).is_some_and(|blank| !starts(blank)) {
                    let blanks = exit.blanks.bytes().map(|byte| Atom::Unit(Unit::Byte(byte)));
                    stage
                        .exits
                        .push(Exit { marker: blanks.chain(exit.marker.iter().copied()).collect(), ..exit });
                }
            }
        }
        Ok(())
    }

    /// A tool whose calls would start as something else does, by its index.
    pub(super) fn misleading_tool(&self) -> Option<usize> {
        self.stages.iter().find_map(|stage| {
            let others = || stage.exits.iter().filter(|other| matches!(other.to, Target::Stage(_)));
            stage.exits.iter().find_map(|exit| match exit.to {
                Target::CallOf { tool, at }
                    if others().any(|other| {
                        other.marker.len() > at && exit.marker.iter().zip(&other.marker).all(|(a, b)| a == b)
                    }) =>
                {
                    Some(tool)
                }
                _ => None,
            })
        })
    }

    pub(super) fn stage(&self, id: StageId) -> &Stage {
        &self.stages[id as usize]
    }
}

/// An exit for each way to open calls.
fn call_exits(calls: &Calls, conversation: &Conversation) -> Vec<Exit> {
    let is_banned = conversation.tool_choice == ToolChoice::None;
    let names: Vec<_> = match is_banned {
        true => conversation.tools.iter().map(|tool| tool.name()).collect(),
        false => conversation.callable().map(|tool| tool.name()).collect(),
    };
    let mut exits = Vec::<Exit>::new();
    for opening in &calls.openings {
        let mut add = |marker: Pattern, sign_len, to| {
            let (may_follow_text, blanks) = (opening.may_follow_text, opening.blanks.clone());
            let to = if is_banned { Target::Banned } else { to };
            exits.push(Exit { marker, sign_len, may_follow_text, blanks, to });
        };
        match &calls.body[..] {
            // Without a tag, JSON in an answer would be taken for a call.
            [BodyPart::Name, BodyPart::Between(joints), ..] if opening.tag_len == 0 => {
                for (i, name) in names.iter().enumerate() {
                    for joint in joints {
                        let name = name.bytes().map(|byte| Atom::Unit(Unit::Byte(byte)));
                        let marker: Pattern =
                            opening.pattern.iter().copied().chain(name).chain(joint.clone()).collect();
                        add(
                            marker.clone(),
                            marker.len(),
                            Target::CallOf { tool: i, at: opening.pattern.len() },
                        );
                    }
                }
            }
            _ if opening.tag_len == 0 => add(opening.pattern.clone(), opening.pattern.len(), Target::Call),
            _ => add(opening.pattern.clone(), opening.tag_len, Target::Call),
        }
    }
    exits
}

struct Author<'a> {
    format: &'a Format,
    /// What the answer's text is.
    content: Content,
    call_exits: Vec<Exit>,
}

impl Author<'_> {
    /// An exit by `marker`, if the template has one.
    fn exit(&self, marker: &Marker, may_follow_text: bool, to: Target) -> Option<Exit> {
        let (units, sign_len) = self.format.spell(marker);
        let marker = units.into_iter().map(Atom::from).collect();
        (sign_len > 0).then_some(Exit { marker, sign_len, may_follow_text, blanks: String::new(), to })
    }

    fn stage(&self, id: StageId) -> Stage {
        let blocks = &self.format.blocks;
        let reasoning = blocks.reasoning.clone().unwrap_or_default();
        match id {
            StageId::Start => {
                let mut stage = self.answer();
                let open = self.exit(&reasoning.open, false, Target::Stage(StageId::Reasoning));
                stage.exits.extend(open.map(|open| Exit { blanks: "\n".into(), ..open }));
                stage
            }
            StageId::Reasoning => {
                // A header that opens reasoning does not keep every model from calling at once.
                let calls = self.call_exits.iter().filter(|exit| exit.to != Target::Banned);
                let mut exits: Vec<_> =
                    calls.map(|exit| Exit { may_follow_text: false, ..exit.clone() }).collect();
                exits.extend(self.exit(&reasoning.close, true, Target::Stage(StageId::Answer)));
                Stage {
                    content: Content::Free,
                    exits,
                    may_end: self.content == Content::Free,
                    pad: reasoning.open.pad,
                }
            }
            StageId::Answer => Stage { pad: reasoning.close.pad, ..self.answer() },
            StageId::Text => self.text(&blocks.text, StageId::AfterText),
            StageId::Preamble => self.text(&blocks.preamble.clone().unwrap_or_default(), StageId::Answer),
            StageId::AfterText => {
                let may_end = self.content != Content::Nothing;
                let end = self.exit(&blocks.end, false, Target::End).filter(|_| may_end);
                let exits = self.call_exits.iter().cloned().chain(end);
                Stage {
                    exits: exits.collect(),
                    may_end,
                    pad: blocks.text.close.pad.clone(),
                    ..Stage::default()
                }
            }
        }
    }

    fn answer(&self) -> Stage {
        let blocks = &self.format.blocks;
        let mut stage = match self.exit(&blocks.text.open, false, Target::Stage(StageId::Text)) {
            _ if self.content == Content::Nothing => Stage::default(),
            Some(open) => Stage { exits: vec![open], ..Stage::default() },
            None => Stage { pad: String::new(), ..self.text(&blocks.text, StageId::AfterText) },
        };
        if let (Some(preamble), Content::Free) = (&blocks.preamble, self.content) {
            stage.exits.extend(self.exit(&preamble.open, false, Target::Stage(StageId::Preamble)));
        }
        stage.exits.retain(|exit| !self.call_exits.contains(exit));
        let is_free = stage.content == Content::Free;
        let calls = self
            .call_exits
            .iter()
            .map(|exit| Exit { may_follow_text: exit.may_follow_text && is_free, ..exit.clone() });
        stage.exits.extend(calls);
        stage
    }

    fn text(&self, block: &Block, next: StageId) -> Stage {
        let mut exits = Vec::new();
        // Inside an answer under a grammar, a marker's text is the answer's own.
        if self.content != Content::Answer {
            match self.exit(&block.close, true, Target::Stage(next)) {
                Some(close) => exits.push(close),
                None => exits.extend(self.call_exits.iter().filter(|exit| exit.may_follow_text).cloned()),
            }
        }
        if self.content == Content::Free {
            exits.extend(self.exit(&self.format.blocks.end, true, Target::End));
        }
        Stage {
            content: self.content,
            exits,
            may_end: self.content != Content::Nothing,
            pad: block.open.pad.clone(),
        }
    }
}
