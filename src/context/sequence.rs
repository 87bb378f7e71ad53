//! What a context keeps for a sequence besides its tokens: its chain, its constraint and its sampler state.
//!
//! All of it is tied to positions, so it rewinds when the history is truncated. Lengths and positions here count tokens
//! of the sequence's [text](super::transcript).

use std::borrow::Cow;

use super::transcript::Transcript;
use crate::constraint::{Constraint, ConstraintError};
use crate::engine::AdapterNames;
use crate::samplers::State;
use crate::{Chain, Token};

#[derive(Clone, Default)]
pub(super) struct Sequence {
    /// How many tokens at the start of the text are prompt.
    pub prompt_len: usize,
    pub chain: Option<Chain>,
    pub constraint: Option<TrackedConstraint>,
    /// What a stateful sampler learned from each of its draws, by position.
    pub draws: Vec<StatefulDraw>,
    pub transcript: Transcript,
    /// The adapters that the history was decoded under. They mean nothing while the history is empty.
    pub adapters: AdapterNames,
}

/// A token that a stateful sampler drew, and the sampler's state after it.
#[derive(Clone)]
pub(super) struct StatefulDraw {
    pub position: usize,
    pub token: Token,
    pub sampler: Cow<'static, str>,
    pub state: State,
}

impl Sequence {
    /// Forgets what depends on the history's tokens from `n_kept` on.
    pub(super) fn truncate(&mut self, n_kept: usize) {
        let len = self.transcript.text_len(n_kept);
        self.transcript.truncate(n_kept);
        self.prompt_len = self.prompt_len.min(len);
        self.draws.truncate(self.draws.partition_point(|draw| draw.position <= len));
        if let Some(tracked) = &mut self.constraint {
            tracked.n_valid = tracked.n_valid.min(len);
        }
    }

    /// The state of `sampler` after the last draw since the prompt whose token is in `history`. `None` if there is no
    /// such draw, or another sampler made it.
    pub(super) fn state(&self, history: &[Token], sampler: &str) -> Option<State> {
        let draws = self.draws.iter().rev().take_while(|draw| draw.position >= self.prompt_len);
        let mut kept = draws.filter(|draw| history.get(draw.position) == Some(&draw.token));
        kept.next().filter(|draw| draw.sampler == sampler).map(|draw| draw.state)
    }

    /// Records a draw at `position`, in place of any at or after it.
    pub(super) fn record(&mut self, position: usize, token: Token, sampler: &'static str, state: State) {
        self.draws.truncate(self.draws.partition_point(|draw| draw.position < position));
        self.draws.push(StatefulDraw { position, token, sampler: sampler.into(), state });
    }
}

/// A constraint, with how far it has read. It is rolled back or advanced to match the sequence only when it is needed.
#[derive(Clone)]
pub(super) struct TrackedConstraint {
    pub constraint: Box<dyn Constraint>,
    /// The length of the prompt that the constraint has begun after. `None` if it has yet to begin.
    begun_at: Option<usize>,
    /// How many tokens the constraint has seen, including the prompt.
    n_seen: usize,
    /// How many of the tokens that it has seen are still in the sequence. The rest must be rolled back.
    n_valid: usize,
}

impl TrackedConstraint {
    pub(super) fn new(constraint: Box<dyn Constraint>) -> Self {
        Self { constraint, begun_at: None, n_seen: 0, n_valid: 0 }
    }

    /// Brings the constraint to the end of `history`.
    pub(super) fn follow(
        &mut self,
        history: &[Token],
        prompt_len: usize,
    ) -> Result<&mut dyn Constraint, ConstraintError> {
        self.n_valid = self.n_valid.min(history.len());
        if self.begun_at != Some(prompt_len) || self.n_valid < prompt_len {
            self.begun_at = None;
            self.constraint.begin(&history[..prompt_len])?;
            (self.begun_at, self.n_seen, self.n_valid) = (Some(prompt_len), prompt_len, prompt_len);
        }
        if self.n_seen > self.n_valid {
            self.constraint.rollback(self.n_seen - self.n_valid)?;
            self.n_seen = self.n_valid;
        }
        for &token in &history[self.n_seen..] {
            self.constraint.advance(token)?;
            self.n_seen += 1;
            self.n_valid = self.n_seen;
        }
        Ok(&mut *self.constraint)
    }
}
