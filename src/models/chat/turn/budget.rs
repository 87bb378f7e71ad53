//! Closes a turn's reasoning when it has used up its budget.

use super::TurnReader;
use crate::Token;
use crate::constraint::{Constraint, ConstraintError, MaskState, Matcher, mask};

/// A turn's grammar matcher, which forces the marker that closes reasoning after `budget` tokens of reasoning.
#[derive(Clone)]
pub(super) struct Budgeted {
    matcher: Matcher,
    budget: usize,
    /// The tokens of that marker.
    close: Vec<Token>,
    /// The state at the start and after each token, kept for rollback. None are added once reasoning is over.
    states: Vec<BudgetState>,
    /// How many tokens the matcher has accepted.
    n_tokens: usize,
}

#[derive(Clone)]
struct BudgetState {
    reader: TurnReader,
    /// How many tokens of reasoning have been written.
    n_reasoning: usize,
    /// How many tokens of the closing marker have been forced.
    n_forced: usize,
}

impl Budgeted {
    pub(super) fn new(matcher: Matcher, reader: TurnReader, close: Vec<Token>, budget: usize) -> Self {
        let start = BudgetState { reader, n_reasoning: 0, n_forced: 0 };
        Self { matcher, budget, close, states: vec![start], n_tokens: 0 }
    }

    /// The next token of the closing marker, if the budget is spent and the grammar allows that token here.
    fn forced(&mut self) -> Result<Option<Token>, ConstraintError> {
        let is_over = |state: &&BudgetState| {
            state.reader.is_reasoning() == Some(true) && state.n_reasoning >= self.budget
        };
        let state = self.states.get(self.n_tokens).filter(is_over);
        let Some(&token) = state.and_then(|state| self.close.get(state.n_forced)) else { return Ok(None) };
        match self.matcher.advance(token) {
            Ok(()) => self.matcher.rollback(1).map(|()| Some(token)),
            // The model is in the middle of a character or a marker, and must finish that first.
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
            state.n_reasoning += usize::from(state.reader.is_reasoning() == Some(true));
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
