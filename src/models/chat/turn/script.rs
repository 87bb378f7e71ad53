//! The state machine of one turn. The turn's grammar and its reader are both made from it, and so always agree.
//!
//! A turn passes through *stages*, such as reasoning and text. It leaves a stage by an *exit*, which is a marker that
//! leads to another stage, to tool calls, or to the end of the turn. In free text, the first part of a marker is its
//! *trigger*: once the model has written the trigger, the grammar forces the rest of the marker.

use crate::constraint::schema::{Unit, leading_text};
use crate::models::chat::format::{Atom, Block, BodyPart, CallFormat, Marker, Pattern, TurnFormat, is_tag};
use crate::models::chat::prompt::TurnStart;
use crate::models::chat::{Conversation, ToolChoice};
use crate::{Error, Result};

/// A stretch of a turn between two markers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum StageId {
    /// Nothing has been written. The model may open its reasoning, or go straight to the answer.
    Start,
    Reasoning,
    /// Reasoning is over. Text or calls may begin.
    Answer,
    /// The text of the answer, after any marker that opens it.
    Text,
    /// Text that announces calls, in a format that has separate markers for it.
    Preamble,
    /// The text has been closed, so only calls or the end of the turn may follow.
    AfterText,
}

impl StageId {
    pub(super) const ALL: [Self; 6] =
        [Self::Start, Self::Reasoning, Self::Answer, Self::Text, Self::Preamble, Self::AfterText];
}

#[derive(Debug, Clone, Default)]
pub(super) struct TurnStage {
    pub content: Content,
    pub exits: Vec<Exit>,
    /// Whether the turn may end after the content.
    pub may_end: bool,
    /// The whitespace that the template writes at the start of the stage. It is not part of the content.
    pub pad: String,
}

impl TurnStage {
    /// Also bans the beginnings of each banned tag that is plain text and not a single token.
    ///
    /// A model that is stopped only at the last character of `<tool_call>` writes a lookalike instead. So the text may
    /// neither start with `<` nor contain `<tool`, unless an allowed marker starts in the same way.
    fn with_early_bans(mut self) -> Self {
        let mut early = Vec::new();
        for exit in self.exits.iter().filter(|exit| exit.to == Target::Banned) {
            let trigger = exit.trigger();
            let (tag, []) = leading_text(&trigger) else { continue };
            let word = tag.find(char::is_alphanumeric).filter(|_| is_tag(&tag));
            let Some(end) = word.and_then(|at| Some(at + tag[at..].find(|c: char| !c.is_alphanumeric())?))
            else {
                continue;
            };
            for (trigger_len, may_follow_text) in [(1, false), (end, true)] {
                let is_needed = |other: &Exit| {
                    other.to != Target::Banned && other.marker.starts_with(&exit.marker[..trigger_len])
                };
                if !self.exits.iter().any(is_needed) {
                    early.push(Exit { trigger_len, may_follow_text, ..exit.clone() });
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
    /// Only whitespace.
    #[default]
    Nothing,
    /// Any text.
    Free,
    /// Text that matches the conversation's `answer` grammar.
    Answer,
}

/// A marker that ends a stage, and where it leads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Exit {
    pub marker: Pattern,
    /// How many atoms at the start of the marker commit the model to it, in free text.
    pub trigger_len: usize,
    /// Whether the marker may come after content. Otherwise only whitespace may come before it in the stage.
    pub may_follow_text: bool,
    /// The whitespace that the template writes before the marker.
    pub blanks: String,
    pub to: Target,
}

/// Where an exit leads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Stage(StageId),
    /// The body of the first call.
    Call,
    /// The rest of the first call's body, when the marker includes the tool's name.
    CallOf {
        /// The tool's index among those that may be called.
        tool: usize,
        /// Where the tool's name starts in the marker.
        at: usize,
    },
    /// The marker must not be written.
    Banned,
    End,
}

/// How many parts of a call's body the marker of a [`Target::CallOf`] includes: the name, and the fixed text after it.
pub(super) const NAMED_PARTS: usize = 2;

impl Exit {
    /// The units that commit the model to this exit. They stop before a wildcard or after a token, so they are text
    /// with at most one token at the end.
    pub(super) fn trigger(&self) -> Vec<Unit> {
        let mut trigger: Vec<_> =
            self.marker.iter().take(self.trigger_len).map_while(|atom| atom.unit()).collect();
        trigger.truncate(
            trigger.iter().position(|unit| matches!(unit, Unit::Token(_))).map_or(trigger.len(), |at| at + 1),
        );
        trigger
    }
}

/// The stages of one turn, and the stage in which the prompt leaves the model.
pub(super) struct Script {
    stages: [TurnStage; StageId::ALL.len()],
    pub first: StageId,
}

impl Script {
    pub(super) fn new(
        format: &TurnFormat,
        calls: Option<&CallFormat>,
        conversation: &Conversation,
        start: &TurnStart,
    ) -> Self {
        let content = match conversation.answer {
            _ if conversation.must_call() => Content::Nothing,
            Some(_) => Content::Answer,
            None => Content::Free,
        };
        let call_exits = calls.map_or(Vec::new(), |calls| call_exits(calls, conversation));
        let builder = StageBuilder { format, content, call_exits };
        let mut stages = StageId::ALL.map(|id| builder.stage(id).with_early_bans());
        let (first, pad) = match start {
            TurnStart::Turn => (StageId::Start, ""),
            TurnStart::Reasoning { pad } => (StageId::Reasoning, pad.as_str()),
            TurnStart::Answer { pad } => (StageId::Answer, pad.as_str()),
            TurnStart::Text => (StageId::Text, ""),
        };
        stages[first as usize].pad = pad.to_owned();
        Self { stages, first }
    }

    /// Makes sure that the start of an answer under a grammar cannot be mistaken for a marker. `starts` says whether
    /// such an answer can start with a given text.
    pub(super) fn keep_apart_from_answer(&mut self, mut starts: impl FnMut(&str) -> bool) -> Result<()> {
        for stage in self.stages.iter_mut().filter(|stage| stage.content == Content::Answer) {
            stage.exits.retain(|exit| exit.to != Target::Banned);
            for exit in stage.exits.clone() {
                let trigger = exit.trigger();
                let (text, token) = leading_text(&trigger);
                if matches!(exit.to, Target::CallOf { .. })
                    || !text.is_empty() && starts(&text) && token.is_empty()
                {
                    let rule = format!(
                        "it could be taken for the {text:?} that starts this model's calls or reasoning"
                    );
                    let advice = "; for calls, set tool_choice to required or none";
                    return Err(Error::invalid("answer", "a grammar or response format", rule + advice));
                }
                // Whitespace in this stage counts as the answer's, so the reader does not skip it before a marker. If
                // no answer can start with it, we add a copy of the exit whose marker includes it.
                if exit.blanks.get(..1).is_some_and(|blank| !starts(blank)) {
                    let marker = Atom::bytes(&exit.blanks).chain(exit.marker.iter().copied()).collect();
                    stage.exits.push(Exit { marker, ..exit });
                }
            }
        }
        Ok(())
    }

    /// The index of a tool whose name makes its calls start like the marker of text or reasoning, if there is one.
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

    pub(super) fn stage(&self, id: StageId) -> &TurnStage {
        &self.stages[id as usize]
    }
}

/// An exit for each way to open calls.
fn call_exits(calls: &CallFormat, conversation: &Conversation) -> Vec<Exit> {
    let is_banned = conversation.tool_choice == ToolChoice::None;
    let names: Vec<_> = match is_banned {
        true => conversation.tools.iter().map(|tool| tool.name()).collect(),
        false => conversation.callable().map(|tool| tool.name()).collect(),
    };
    let mut exits = Vec::<Exit>::new();
    for opening in &calls.openings {
        let mut add = |marker: Pattern, trigger_len, to| {
            let (may_follow_text, blanks) = (opening.may_follow_text, opening.blanks.clone());
            let to = if is_banned { Target::Banned } else { to };
            exits.push(Exit { marker, trigger_len, may_follow_text, blanks, to });
        };
        match &calls.body[..] {
            // An opening without a tag could be ordinary JSON in an answer, so the marker includes the tool's name.
            [BodyPart::Name, BodyPart::Between(joints), ..] if opening.tag_len == 0 => {
                for (i, name) in names.iter().enumerate() {
                    for joint in joints {
                        let mut marker = opening.pattern.clone();
                        marker.extend(Atom::bytes(name).chain(joint.iter().copied()));
                        let trigger_len = marker.len();
                        add(marker, trigger_len, Target::CallOf { tool: i, at: opening.pattern.len() });
                    }
                }
            }
            _ if opening.tag_len == 0 => add(opening.pattern.clone(), opening.pattern.len(), Target::Call),
            _ => add(opening.pattern.clone(), opening.tag_len, Target::Call),
        }
    }
    exits
}

/// Builds each stage from a template's format.
struct StageBuilder<'a> {
    format: &'a TurnFormat,
    /// What the text of the answer may be.
    content: Content,
    call_exits: Vec<Exit>,
}

impl StageBuilder<'_> {
    /// An exit through `marker`. `None` if the marker is empty, because the template has none.
    fn exit(&self, marker: &Marker, may_follow_text: bool, to: Target) -> Option<Exit> {
        let trigger_len = self.format.trigger_len(marker);
        let marker = self.format.markers.units(&marker.text).into_iter().map(Atom::from).collect();
        (trigger_len > 0).then_some(Exit { marker, trigger_len, may_follow_text, blanks: String::new(), to })
    }

    fn stage(&self, id: StageId) -> TurnStage {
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
                // Some models call a tool right away even though the header has opened their reasoning.
                let calls = self.call_exits.iter().filter(|exit| exit.to != Target::Banned);
                let mut exits: Vec<_> =
                    calls.map(|exit| Exit { may_follow_text: false, ..exit.clone() }).collect();
                exits.extend(self.exit(&reasoning.close, true, Target::Stage(StageId::Answer)));
                TurnStage {
                    content: Content::Free,
                    exits,
                    may_end: self.content == Content::Free,
                    pad: reasoning.open.pad,
                }
            }
            StageId::Answer => TurnStage { pad: reasoning.close.pad, ..self.answer() },
            StageId::Text => self.text(&blocks.text, StageId::AfterText),
            StageId::Preamble => self.text(&blocks.preamble.clone().unwrap_or_default(), StageId::Answer),
            StageId::AfterText => {
                let may_end = self.content != Content::Nothing;
                let end = self.exit(&blocks.end, false, Target::End).filter(|_| may_end);
                let exits = self.call_exits.iter().cloned().chain(end);
                TurnStage {
                    exits: exits.collect(),
                    may_end,
                    pad: blocks.text.close.pad.clone(),
                    ..TurnStage::default()
                }
            }
        }
    }

    /// The stage in which text or calls may begin. If no marker opens the text, this stage holds the text itself.
    fn answer(&self) -> TurnStage {
        let blocks = &self.format.blocks;
        let mut stage = match self.exit(&blocks.text.open, false, Target::Stage(StageId::Text)) {
            _ if self.content == Content::Nothing => TurnStage::default(),
            Some(open) => TurnStage { exits: vec![open], ..TurnStage::default() },
            None => TurnStage { pad: String::new(), ..self.text(&blocks.text, StageId::AfterText) },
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

    /// The stage for the text inside `block`, whose closing marker leads to `next`.
    fn text(&self, block: &Block, next: StageId) -> TurnStage {
        let mut exits = Vec::new();
        // An answer under a grammar has no exits, since text that looks like a marker is part of the answer.
        if self.content != Content::Answer {
            match self.exit(&block.close, true, Target::Stage(next)) {
                Some(close) => exits.push(close),
                None => exits.extend(self.call_exits.iter().filter(|exit| exit.may_follow_text).cloned()),
            }
        }
        if self.content == Content::Free {
            exits.extend(self.exit(&self.format.blocks.end, true, Target::End));
        }
        TurnStage {
            content: self.content,
            exits,
            may_end: self.content != Content::Nothing,
            pad: block.open.pad.clone(),
        }
    }
}
