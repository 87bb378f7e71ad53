//! Splits a turn's tokens into reasoning, text and calls, as they arrive.

mod calls;
mod input;
mod tags;
mod value;

use std::fmt;
use std::sync::Arc;

pub(super) use self::calls::Callee;
pub(in crate::models::chat) use self::calls::read_calls;
use self::calls::{CallsProgress, CallsReader};
use self::input::{Input, Waiting};
use super::script::{Content, NAMED_PARTS, Script, StageId, Target};
use crate::constraint::schema::Unit;
use crate::generate::{FinishReason, Splitter, ToolCallDelta, TurnDelta, take_whole_characters};
use crate::models::chat::format::TurnFormat;
use crate::models::chat::habits::short_id;
use crate::{Token, Vocabulary};

/// What all the readers of a turn share.
pub(super) struct TurnPlan {
    pub format: Arc<TurnFormat>,
    pub script: Script,
    pub tools: Vec<Callee>,
    pub vocabulary: Vocabulary,
    /// A hash of the prompt, so that the calls of different turns get different ids.
    pub prompt_id: String,
}

/// Splits the tokens of one sample into reasoning, text and calls. From [`Turn::reader`](super::Turn::reader).
///
/// It holds back whatever may be the start of a marker, and the whitespace before that. The result does not depend on
/// how the text is split into tokens.
#[derive(Clone)]
pub struct TurnReader {
    plan: Arc<TurnPlan>,
    /// Hashed into the ids of calls, so that different samples of one turn get different ids.
    salt: (u64, u32),
    input: Input,
    position: ReaderPosition,
    /// Whitespace that is dropped if a marker follows it.
    blanks: Vec<u8>,
    // The reasoning, text and calls that have been read, but not yet returned.
    reasoning: Vec<u8>,
    text: Vec<u8>,
    calls: Vec<ToolCallDelta>,
}

/// The part of the turn that a reader is in.
#[derive(Clone)]
enum ReaderPosition {
    Stage {
        id: StageId,
        /// How many bytes of the stage's leading whitespace have been skipped. `None` once the reader is past it.
        padded: Option<usize>,
        has_content: bool,
    },
    Calls(CallsReader),
    End,
}

impl ReaderPosition {
    fn stage(id: StageId) -> Self {
        Self::Stage { id, padded: Some(0), has_content: false }
    }
}

impl TurnReader {
    pub(super) fn new(plan: Arc<TurnPlan>, salt: (u64, u32)) -> Self {
        Self {
            input: Input::new(&plan.vocabulary),
            position: ReaderPosition::stage(plan.script.first),
            plan,
            salt,
            blanks: Vec::new(),
            reasoning: Vec::new(),
            text: Vec::new(),
            calls: Vec::new(),
        }
    }

    /// Makes the calls' ids differ from those of readers with other seeds.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { salt: (seed, 0), ..self }
    }

    /// Reads the next token, which the turn's constraint must have allowed.
    pub fn push(&mut self, token: Token) -> TurnDelta {
        let vocabulary = &self.plan.vocabulary;
        if self.plan.format.markers.contains(token, vocabulary) {
            self.input.extend((!vocabulary.is_end(token)).then_some(Unit::Token(token)));
        } else {
            self.input.extend(vocabulary.text_bytes(token).iter().copied().map(Unit::Byte));
        }
        self.read()
    }

    /// Ends the turn, and returns what was held back. After [`FinishReason::Length`], anything that may be an
    /// unfinished marker is dropped.
    pub fn finish(&mut self, reason: FinishReason) -> TurnDelta {
        let mut delta = TurnDelta::default();
        if reason != FinishReason::Length {
            self.input.is_whole = true;
            delta = self.read();
        } else if self.input.get(0).is_ok() {
            self.blanks.clear();
        }
        if let ReaderPosition::Stage { id, .. } = self.position {
            self.release_blanks(id);
        }
        self.position = ReaderPosition::End;
        delta.reasoning += &String::from_utf8_lossy(&std::mem::take(&mut self.reasoning));
        delta.text += &String::from_utf8_lossy(&std::mem::take(&mut self.text));
        delta
    }

    /// Whether the turn is in its reasoning. `None` once reasoning is over, or can no longer begin.
    pub(super) fn is_reasoning(&self) -> Option<bool> {
        match self.position {
            ReaderPosition::Stage { id: StageId::Reasoning, .. } => Some(true),
            ReaderPosition::Stage { id: StageId::Start, has_content: false, .. } => Some(false),
            _ => None,
        }
    }

    /// Reads as far as the input allows, and returns what is new.
    fn read(&mut self) -> TurnDelta {
        let plan = self.plan.clone();
        while self.step(&plan).is_ok() {}
        if let ReaderPosition::Calls(reader) = &mut self.position {
            self.calls.extend(reader.report(&plan.tools, false));
        }
        for call in self.calls.iter_mut().filter(|call| call.name.is_some()) {
            call.id = Some(short_id(&format!("{} {:?} {}", call.index, self.salt, plan.prompt_id)));
        }
        TurnDelta {
            reasoning: take_whole_characters(&mut self.reasoning),
            text: take_whole_characters(&mut self.text),
            tool_calls: std::mem::take(&mut self.calls),
        }
    }

    fn step(&mut self, plan: &TurnPlan) -> Result<(), Waiting> {
        match (&mut self.position, &plan.format.calls) {
            (ReaderPosition::Stage { id, padded: padded @ Some(_), .. }, _) => {
                let (next, pad) = (self.input.get(0)?, plan.script.stage(*id).pad.as_bytes());
                *padded = padded.filter(|&len| pad.get(len).is_some_and(|&byte| next == Unit::Byte(byte)));
                if let Some(len) = padded {
                    *len += 1;
                    self.input.skip(1);
                }
            }
            (&mut ReaderPosition::Stage { id, has_content, .. }, _) => {
                self.in_stage(plan, id, has_content)?
            }
            (ReaderPosition::Calls(reader), Ok(calls)) => {
                if reader.step(&mut self.input, calls, &plan.tools, &mut self.calls)? == CallsProgress::Over {
                    self.position = ReaderPosition::End;
                }
            }
            (ReaderPosition::Calls(_) | ReaderPosition::End, _) => {
                self.input.clear();
                return Err(Waiting);
            }
        }
        Ok(())
    }

    /// Takes one of the stage's exits if its marker comes next, or else one byte of content.
    fn in_stage(&mut self, plan: &TurnPlan, id: StageId, has_content: bool) -> Result<(), Waiting> {
        let exits = plan.script.stage(id).exits.iter();
        let exits = exits.filter(|exit| exit.to != Target::Banned && (exit.may_follow_text || !has_content));
        if let Some(target) = self.input.take_any(exits.map(|exit| (&exit.marker[..], exit.to)))? {
            self.blanks.clear();
            self.position = match target {
                Target::Stage(id) => ReaderPosition::stage(id),
                Target::Call => ReaderPosition::Calls(CallsReader::default()),
                Target::CallOf { tool, .. } => ReaderPosition::Calls(CallsReader::after(NAMED_PARTS, tool)),
                Target::Banned | Target::End => ReaderPosition::End,
            };
        } else if let Some(byte) = self.input.take_byte()? {
            self.blanks.push(byte);
            if plan.script.stage(id).content == Content::Answer
                || !matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
            {
                self.release_blanks(id);
                self.position = ReaderPosition::Stage { id, padded: None, has_content: true };
            }
        }
        Ok(())
    }

    /// Moves the bytes that were held back to the reasoning or the text.
    fn release_blanks(&mut self, id: StageId) {
        let part = if id == StageId::Reasoning { &mut self.reasoning } else { &mut self.text };
        part.append(&mut self.blanks);
    }
}

impl Splitter for TurnReader {
    fn push(&mut self, token: Token) -> TurnDelta {
        self.push(token)
    }

    fn finish(&mut self, reason: FinishReason) -> TurnDelta {
        self.finish(reason)
    }

    fn fork(&self, salt: (u64, u32)) -> Box<dyn Splitter> {
        Box::new(Self::new(self.plan.clone(), salt))
    }
}

impl fmt::Debug for TurnReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TurnReader").finish_non_exhaustive()
    }
}
