//! Closes a turn's reasoning when it has used up its budget.

use super::TurnReader;
use crate::Token;
use crate::constraint::{Constraint, ConstraintError, MaskState, Matcher, mask};

/// A turn's matcher, with a limit on its reasoning.
#[derive(Clone)]
pub(super) struct Budgeted {
    matcher: Matcher,
    budget: usize,
    close: Vec<Token>,
    /// The state at the start and after each token, for as long as there may be reasoning.
    states: Vec<Spent>,
    n_tokens: usize,
}

#[derive(Clone)]
struct Spent {
    reader: TurnReader,
    n_tokens: usize,
    /// How much of the closing marker has been forced.
    n_forced: usize,
}

impl Budgeted {
    pub(super) fn new(matcher: Matcher, reader: TurnReader, close: Vec<Token>, budget: usize) -> Self {
        Self { matcher, budget, close, states: vec![Spent { reader, n_tokens: 0, n_forced: 0 }], n_tokens: 0 }
    }

    /// The one token that may come next, if there is one.
    fn forced(&mut self) -> Result<Option<Token>, ConstraintError> {
        let is_over =
            |state: &&Spent| state.reader.is_reasoning() == Some(true) && state.n_tokens >= self.budget;
        let state = self.states.get(self.n_tokens).filter(is_over);
        let Some(&token) = state.and_then(|state| self.close.get(state.n_forced)) else { return Ok(None) };
        match self.matcher.advance(token) {
            Ok(()) => self.matcher.rollback(1).map(|()| Some(token)),
            // The model first finishes the character or the marker that it is in.
            Err(ConstraintError::Rejected(_) | ConstraintError::Terminated) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Constraint for Budgeted {
    fn begin(&mut self, prompt: &[Token]) -> Result<(), ConstraintError> {
        self.matcher.begin(prompt)?;
        self.states.truncate(1);
        self.n_tokens = 0;
        Ok(())
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        let (forced, state) = (self.forced()?, self.matcher.fill_mask(mask)?);
        if let Some(token) = forced {
            mask.fill(0);
            mask::set(mask, token, true);
        }
        Ok(state)
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        let forced = self.forced()?;
        if forced.is_some_and(|forced| forced != token) {
            return Err(ConstraintError::Rejected(token));
        }
        self.matcher.advance(token)?;
        if let Some(mut state) = self.states.get(self.n_tokens).cloned() {
            state.n_tokens += usize::from(state.reader.is_reasoning() == Some(true));
            state.n_forced += usize::from(forced.is_some());
            state.reader.push(token);
            self.states.extend(state.reader.is_reasoning().map(|_| state));
        }
        self.n_tokens += 1;
        Ok(())
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        self.matcher.rollback(n_tokens)?;
        self.n_tokens -= n_tokens;
        self.states.truncate(self.n_tokens + 1);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        self.matcher.forced_bytes()
    }
}
