//! A constraint that waits for a trigger in free text.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::{Constraint, ConstraintError, MaskState, mask, remaining};
use crate::{Error, Result, Token, Vocabulary};

/// What starts a [`Triggered`] constraint.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Trigger {
    /// This text, however it is split into tokens. A control token counts as its name.
    Text(String),
    /// This token.
    Token(Token),
}

impl From<&str> for Trigger {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

/// Leaves the output free until one of several triggers, and constrains what follows the trigger.
///
/// This is how a tool call is kept valid in an otherwise free answer. Where a token runs past the end
/// of a trigger, its remainder must already fit the constraint.
#[derive(Clone)]
pub struct Triggered {
    triggers: Arc<Triggers>,
    repeat: bool,
    /// The inner constraint at its start. It is only ever forked.
    template: Box<dyn Constraint>,
    /// A *run* is a fork of `template` that follows the text after one trigger. Finished runs are kept for rollback.
    runs: Vec<Box<dyn Constraint>>,
    /// The phase after each token.
    phases: Vec<TriggerPhase>,
    /// For each partial trigger met so far, the tokens that finish it and go on with text that the constraint refuses.
    banned: HashMap<Vec<u8>, Arc<[Token]>>,
}

#[derive(Debug, Clone)]
enum TriggerPhase {
    /// In free text. The bytes are the *partial trigger*: the longest end of the text that a trigger starts with.
    Waiting(Vec<u8>),
    /// Under the constraint, whose state is the last of `runs`.
    Active,
    /// After an end token.
    Ended,
}

/// The triggers, which all forks share.
struct Triggers {
    vocabulary: Vocabulary,
    texts: Vec<Vec<u8>>,
    tokens: Vec<Token>,
    /// The tokens that contain a trigger's last byte before their own end. Only these can run past a trigger.
    straddlers: Vec<Token>,
}

impl Triggers {
    /// If `token` finishes a trigger after the partial trigger `partial`, returns the token's bytes after that trigger.
    fn remainder(&self, partial: &[u8], token: Token) -> Option<&[u8]> {
        if self.tokens.contains(&token) {
            return Some(&[]);
        }
        let bytes = self.vocabulary.bytes(token)?;
        let text = [partial, bytes].concat();
        let finishes = |&len: &usize| self.texts.iter().any(|t| text[..partial.len() + len].ends_with(t));
        (1..=bytes.len()).find(finishes).map(|len| &bytes[len..])
    }

    /// The partial trigger after `token`, given the one before it.
    fn partial(&self, partial: &[u8], token: Token) -> Vec<u8> {
        let text = [partial, self.vocabulary.bytes(token).unwrap_or_default()].concat();
        let mut ends = (0..text.len()).map(|start| &text[start..]);
        ends.find(|end| self.texts.iter().any(|t| t.starts_with(end))).unwrap_or_default().to_vec()
    }
}

impl Triggered {
    /// Applies `constraint` from the first of `triggers` to the end of the output.
    ///
    /// # Errors
    /// If there is no trigger, or one is empty, an end token, or not in the vocabulary.
    pub fn new(
        vocabulary: &Vocabulary,
        triggers: impl IntoIterator<Item = impl Into<Trigger>>,
        constraint: impl Constraint + 'static,
    ) -> Result<Self> {
        let (mut texts, mut tokens) = (Vec::new(), Vec::new());
        for trigger in triggers {
            match trigger.into() {
                Trigger::Text(text) if text.is_empty() => {
                    return Err(Error::invalid("trigger", "\"\"", "it must not be empty"));
                }
                Trigger::Text(text) => texts.push(text.into_bytes()),
                Trigger::Token(token) => tokens.push(super::check_marker(vocabulary, "trigger", token)?),
            }
        }
        if texts.is_empty() && tokens.is_empty() {
            return Err(Error::invalid("triggers", "[]", "there must be at least one"));
        }
        let straddles = |bytes: &[u8]| {
            bytes.iter().rev().skip(1).any(|byte| texts.iter().any(|text| text.last() == Some(byte)))
        };
        let straddlers = vocabulary
            .iter()
            .filter(|&(token, bytes, _)| straddles(bytes) && !vocabulary.is_end(token))
            .map(|(token, ..)| token)
            .collect();
        Ok(Self {
            triggers: Arc::new(Triggers { vocabulary: vocabulary.clone(), texts, tokens, straddlers }),
            repeat: false,
            template: Box::new(constraint),
            runs: Vec::new(),
            phases: Vec::new(),
            banned: HashMap::new(),
        })
    }

    /// Returns to free text once the constraint allows nothing but an end token, and waits for the next trigger.
    #[must_use]
    pub fn repeating(mut self) -> Self {
        self.repeat = true;
        self
    }

    /// The partial trigger after `phases`, or `None` if they do not end in free text.
    fn waiting(phases: &[TriggerPhase]) -> Option<&[u8]> {
        match phases.last() {
            Some(TriggerPhase::Waiting(partial)) => Some(partial),
            None => Some(&[]),
            Some(TriggerPhase::Active | TriggerPhase::Ended) => None,
        }
    }

    /// Starts a run and feeds it `remainder`. Returns `None` if the constraint refuses those bytes.
    fn start_run(&self, remainder: &[u8]) -> Result<Option<Box<dyn Constraint>>, ConstraintError> {
        let Ok(tokens) = self.triggers.vocabulary.tokenize(remainder) else { return Ok(None) };
        let mut run = self.template.fork();
        match tokens.into_iter().try_for_each(|token| run.advance(token)) {
            Ok(()) => Ok(Some(run)),
            Err(ConstraintError::Rejected(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The tokens that may not follow the partial trigger `partial`.
    fn banned(&mut self, partial: Vec<u8>) -> Result<Arc<[Token]>, ConstraintError> {
        if let Some(banned) = self.banned.get(&partial) {
            return Ok(banned.clone());
        }
        let mut banned = Vec::new();
        for &token in &self.triggers.straddlers {
            if let Some(remainder) = self.triggers.remainder(&partial, token)
                && self.start_run(remainder)?.is_none()
            {
                banned.push(token);
            }
        }
        Ok(self.banned.entry(partial).or_insert(banned.into()).clone())
    }

    /// Whether `run` is over and another may follow: triggers repeat, and the run allows nothing but end tokens.
    fn returns_to_free_text(&self, run: &mut dyn Constraint) -> Result<bool, ConstraintError> {
        if !self.repeat {
            return Ok(false);
        }
        let vocabulary = &self.triggers.vocabulary;
        let mut allowed = vec![0; mask::words(vocabulary)];
        if run.fill_mask(&mut allowed)? != MaskState::Constrained {
            return Ok(false);
        }
        for &end in vocabulary.end_tokens() {
            mask::set(&mut allowed, end, false);
        }
        Ok(allowed.iter().all(|&word| word == 0))
    }

    fn advance_free(&mut self, partial: &[u8], token: Token) -> Result<TriggerPhase, ConstraintError> {
        if self.triggers.vocabulary.is_end(token) {
            return Ok(TriggerPhase::Ended);
        }
        let Some(remainder) = self.triggers.remainder(partial, token) else {
            return Ok(TriggerPhase::Waiting(self.triggers.partial(partial, token)));
        };
        let mut run = self.start_run(remainder)?.ok_or(ConstraintError::Rejected(token))?;
        if self.returns_to_free_text(&mut *run)? {
            return Ok(TriggerPhase::Waiting(Vec::new()));
        }
        self.runs.push(run);
        Ok(TriggerPhase::Active)
    }

    fn advance_run(&self, run: &mut dyn Constraint, token: Token) -> Result<TriggerPhase, ConstraintError> {
        run.advance(token)?;
        if self.triggers.vocabulary.is_end(token) {
            return Ok(TriggerPhase::Ended);
        }
        match self.returns_to_free_text(run) {
            Ok(free) => Ok(if free { TriggerPhase::Waiting(Vec::new()) } else { TriggerPhase::Active }),
            Err(error) => run.rollback(1).and(Err(error)),
        }
    }

    /// The run that constrains the next token, if there is one.
    fn active(&mut self) -> Option<&mut Box<dyn Constraint>> {
        self.runs.last_mut().filter(|_| matches!(self.phases.last(), Some(TriggerPhase::Active)))
    }
}

impl Constraint for Triggered {
    fn begin(&mut self, prompt: &[Token]) -> Result<(), ConstraintError> {
        self.template.begin(prompt)?;
        self.runs.clear();
        self.phases.clear();
        self.banned.clear();
        Ok(())
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        let Some(partial) = Self::waiting(&self.phases) else {
            return self.active().map_or(Ok(MaskState::Terminated), |run| run.fill_mask(mask));
        };
        let banned = self.banned(partial.to_vec())?;
        if banned.is_empty() {
            return Ok(MaskState::Unconstrained);
        }
        mask::check(mask, &self.triggers.vocabulary)?;
        mask::allow_all_but(mask, &self.triggers.vocabulary, &banned);
        Ok(MaskState::Constrained)
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        let phase = if let Some(partial) = Self::waiting(&self.phases).map(<[u8]>::to_vec) {
            self.advance_free(&partial, token)?
        } else if self.active().is_some()
            && let Some(mut run) = self.runs.pop()
        {
            let phase = self.advance_run(&mut *run, token);
            self.runs.push(run);
            phase?
        } else {
            return Err(ConstraintError::Terminated);
        };
        self.phases.push(phase);
        Ok(())
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        let kept = remaining(self.phases.len(), n_tokens)?;
        for last in (kept..self.phases.len()).rev() {
            // A token that a run took is rolled back in that run. A token that started a run removes it.
            let was_free = Self::waiting(&self.phases[..last]).is_some();
            if !was_free && let Some(run) = self.runs.last_mut() {
                run.rollback(1)?;
            } else if matches!(self.phases[last], TriggerPhase::Active) {
                self.runs.pop();
            }
            self.phases.pop();
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        self.active().map_or(Ok(Vec::new()), |run| run.forced_bytes())
    }
}

impl fmt::Debug for Triggered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Triggered").field("phase", &self.phases.last()).finish_non_exhaustive()
    }
}
