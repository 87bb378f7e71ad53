//! The assistant's next turn: its prompt, its constraint, and the reader of its output.

mod budget;
mod grammar;
mod reader;
mod script;

use std::fmt;
use std::sync::Arc;

use self::budget::Budgeted;
pub use self::reader::TurnReader;
pub(super) use self::reader::read_calls;
use self::reader::{Callee, TurnPlan};
use self::script::{Content, Script, StageId};
use super::format::TurnFormat;
use super::habits::short_id;
use super::prompt::TurnStart;
use super::{ChatTemplate, Conversation};
use crate::constraint::schema::{Unit, leading_text};
use crate::constraint::{Constraint, GrammarCache, Relaxation};
use crate::generate::Request;
use crate::{Chain, Error, Prompt, Result, SamplingParams, Token, Vocabulary};

/// The assistant's next turn in a [`Conversation`], from [`ChatTemplate::turn`].
#[derive(Clone)]
pub struct Turn {
    prompt: Prompt,
    vocabulary: Vocabulary,
    constraint: Option<Box<dyn Constraint>>,
    reader: Option<TurnReader>,
    relaxations: Vec<(String, Relaxation)>,
}

impl ChatTemplate {
    /// Prepares the assistant's next turn. Its grammar is compiled on this thread, unless it is already in `grammars`.
    ///
    /// # Errors
    /// As [`prompt`](Self::prompt). [`Error::ToolSchema`] if a tool's schema is refused, [`Error::Grammar`] if the
    /// turn's grammar does not compile, and [`Error::Invalid`] if `grammars` is for another vocabulary or the
    /// conversation asks for something that this template rules out.
    pub fn turn(&self, conversation: &Conversation, grammars: &GrammarCache) -> Result<Turn> {
        let vocabulary = self.model.vocabulary();
        if !grammars.vocabulary().is(vocabulary) {
            return Err(Error::invalid(
                "grammar cache",
                "another vocabulary",
                "it must be made for this model",
            ));
        }
        let (prompt, text) = self.prompt_and_text(conversation)?;
        let mut turn = Turn {
            prompt,
            vocabulary: vocabulary.clone(),
            constraint: None,
            reader: None,
            relaxations: Vec::new(),
        };
        let is_constrained = !conversation.tools.is_empty()
            || conversation.answer.is_some()
            || conversation.reasoning_budget.is_some();
        if !is_constrained && !conversation.separate_reasoning {
            return Ok(turn);
        }

        let format = self.format(conversation)?;
        let calls = format.calls.as_ref().ok().filter(|_| !conversation.tools.is_empty());
        let start = TurnStart::of(conversation, &text, &format.blocks);
        let mut script = Script::new(&format, calls, conversation, &start);
        if let Some(answer) = conversation.answer.as_ref().filter(|_| !conversation.must_call()) {
            let answer = grammars.checkout(answer)?;
            script.keep_apart_from_answer(|text| {
                let mut answer = answer.clone();
                vocabulary
                    .tokenize(text)
                    .is_ok_and(|tokens| tokens.into_iter().all(|token| answer.advance(token).is_ok()))
            })?;
        }
        check(conversation, &script, &start)?;
        let (mut matcher, mut tools) = (None, Vec::new());
        if is_constrained {
            let written = grammar::write(&format, calls, &script, conversation, vocabulary)?;
            matcher = Some(grammars.checkout(&written.grammar)?);
            tools = conversation
                .callable()
                .zip(written.kinds)
                .map(|(tool, kinds)| Callee::new(tool.name(), kinds))
                .collect();
            turn.relaxations = written.relaxations;
        }

        let close = closing_tokens(&format, vocabulary)?;
        let plan =
            TurnPlan { format, script, tools, vocabulary: vocabulary.clone(), prompt_id: short_id(&text) };
        let reader = TurnReader::new(Arc::new(plan), Default::default());
        turn.constraint = matcher.map(|matcher| match conversation.reasoning_budget {
            Some(budget) => {
                Box::new(Budgeted::new(matcher, reader.clone(), close, budget)) as Box<dyn Constraint>
            }
            None => Box::new(matcher),
        });
        let is_split = !conversation.tools.is_empty()
            || conversation.answer.is_some()
            || conversation.separate_reasoning;
        turn.reader = is_split.then_some(reader);
        Ok(turn)
    }
}

/// Refuses a turn whose output could not be constrained, or could not be read back without ambiguity.
fn check(conversation: &Conversation, script: &Script, start: &TurnStart) -> Result<()> {
    if let Some(tool) = script.misleading_tool().and_then(|index| conversation.callable().nth(index)) {
        Err(Error::invalid("tool", tool.name(), "this model writes that name before its text or reasoning"))
    } else if conversation.continued().is_some_and(|last| !last.content.is_empty())
        && script.stage(StageId::Text).content == Content::Answer
    {
        let rule = "it covers a whole answer, so the last message cannot be continued";
        Err(Error::invalid("answer", "a grammar or response format", rule))
    } else if *start == TurnStart::Text
        && conversation.must_call()
        && script.stage(StageId::Text).exits.is_empty()
    {
        Err(Error::invalid("continue_final_message", true, "this model's calls cannot follow text"))
    } else {
        Ok(())
    }
}

/// The tokens that close the reasoning.
fn closing_tokens(format: &TurnFormat, vocabulary: &Vocabulary) -> Result<Vec<Token>> {
    let units =
        format.blocks.reasoning.as_ref().map_or(Vec::new(), |block| format.markers.units(&block.close.text));
    let mut tokens = Vec::new();
    for run in units.split_inclusive(|unit| matches!(unit, Unit::Token(_))) {
        let (text, rest) = leading_text(run);
        tokens.extend(vocabulary.tokenize(text)?);
        if let [Unit::Token(token)] = rest {
            tokens.push(*token);
        }
    }
    Ok(tokens)
}

impl Turn {
    /// A request for this turn. If the turn has a constraint, the context's layout must cover
    /// [`Chain::constrained`].
    ///
    /// A later [`Request::constraint`] replaces the turn's. To keep both, join yours to
    /// [`constraint`](Self::constraint) with [`Both`](crate::constraint::Both).
    pub fn request(&self, chain: Chain) -> Request {
        self.attach_to(Request::new(self.prompt.clone(), chain))
    }

    /// As [`request`](Self::request), with the chain and the limits of `params`.
    ///
    /// # Errors
    /// As [`SamplingParams::chain`].
    pub fn request_with(&self, params: &SamplingParams) -> Result<Request> {
        Ok(self.attach_to(Request::from_params(self.prompt.clone(), params, Some(&self.vocabulary))?))
    }

    /// Adds the turn's constraint and reader to `request`.
    fn attach_to(&self, request: Request) -> Request {
        let request = self.constraint().into_iter().fold(request, Request::constraint);
        self.reader().into_iter().fold(request, Request::split_by)
    }

    /// The prompt's tokens.
    pub fn prompt(&self) -> &[Token] {
        self.prompt.tokens()
    }

    /// The prompt's tokens together with its images, for [`Batch::images`](crate::Batch::images).
    pub fn prompt_with_images(&self) -> &Prompt {
        &self.prompt
    }

    /// The turn's constraint, for a host that calls [`decode_sample`](crate::decode_sample) itself.
    pub fn constraint(&self) -> Option<Box<dyn Constraint>> {
        self.constraint.clone()
    }

    /// A reader that splits one sample's output, for a host that calls [`decode_sample`](crate::decode_sample) itself.
    /// `None` if all of the output is text.
    ///
    /// Give each sample's reader its own [`seed`](TurnReader::seed).
    pub fn reader(&self) -> Option<TurnReader> {
        self.reader.clone()
    }

    /// The parts of schemas that [`Conversation::lenient_schemas`] ignored, each with its tool's name.
    pub fn relaxations(&self) -> &[(String, Relaxation)] {
        &self.relaxations
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn")
            .field("prompt_tokens", &self.prompt().len())
            .field("constrained", &self.constraint.is_some())
            .finish_non_exhaustive()
    }
}
