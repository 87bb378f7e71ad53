//! What a context keeps for a sequence besides its tokens. All of it follows from the history, so
//! rewinding the history is enough. Lengths and positions here count tokens of its [text](super::transcript).

use std::borrow::Cow;

use super::transcript::Transcript;
use crate::constraint::{Constraint, ConstraintError};
use crate::engine::AdapterNames;
use crate::samplers::State;
use crate::{Chain, Token};

#[derive(Clone, Default)]
pub(super) struct Sequence {
    /// The text up to here is prompt.
    pub prompt_len: usize,
    pub chain: Option<Chain>,
    pub constraint: Option<Follower>,
    /// What a stateful sampler learned from each of its draws, by position.
    pub draws: Vec<Draw>,
    pub transcript: Transcript,
    /// Those under which its history was decoded, unless that is empty.
    pub adapters: AdapterNames,
}

#[derive(Clone)]
pub(super) struct Draw {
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
        if let Some(follower) = &mut self.constraint {
            follower.agreed = follower.agreed.min(len);
        }
    }

    /// The state after the last draw that `history` kept.
    pub(super) fn state(&self, history: &[Token], sampler: &str) -> Option<State> {
        let draws = self.draws.iter().rev().take_while(|draw| draw.position >= self.prompt_len);
        let mut kept = draws.filter(|draw| history.get(draw.position) == Some(&draw.token));
        kept.next().filter(|draw| draw.sampler == sampler).map(|draw| draw.state)
    }

    pub(super) fn record(&mut self, position: usize, token: Token, sampler: &'static str, state: State) {
        self.draws.truncate(self.draws.partition_point(|draw| draw.position < position));
        self.draws.push(Draw { position, token, sampler: sampler.into(), state });
    }
}

/// A constraint that catches up with a history when it is needed.
#[derive(Clone)]
pub(super) struct Follower {
    pub constraint: Box<dyn Constraint>,
    /// The length of the prompt that it began after.
    began: Option<usize>,
    /// How much of a history it has seen, and how much of that the sequence still has.
    seen: usize,
    agreed: usize,
}

impl Follower {
    pub(super) fn new(constraint: Box<dyn Constraint>) -> Self {
        Self { constraint, began: None, seen: 0, agreed: 0 }
    }

    /// Brings the constraint to the end of `history`.
    pub(super) fn follow(
        &mut self,
        history: &[Token],
        prompt_len: usize,
    ) -> Result<&mut dyn Constraint, ConstraintError> {
        self.agreed = self.agreed.min(history.len());
        if self.began != Some(prompt_len) || self.agreed < prompt_len {
            self.began = None;
            self.constraint.begin(&history[..prompt_len])?;
            (self.began, self.seen, self.agreed) = (Some(prompt_len), prompt_len, prompt_len);
        }
        if self.seen > self.agreed {
            self.constraint.rollback(self.seen - self.agreed)?;
            self.seen = self.agreed;
        }
        for &token in &history[self.seen..] {
            self.constraint.advance(token)?;
            self.seen += 1;
            self.agreed = self.seen;
        }
        Ok(&mut *self.constraint)
    }
}
