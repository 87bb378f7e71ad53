//! The target's constraint, for a draft model with fewer tokens.

use crate::Token;
use crate::constraint::{Constraint, ConstraintError, MaskState};

/// Fills a mask of the target's width, and passes on its beginning.
pub(super) struct Narrowed {
    constraint: Box<dyn Constraint>,
    wide: Vec<u32>,
}

impl Narrowed {
    pub(super) fn new(constraint: Box<dyn Constraint>, n_vocab: usize) -> Self {
        Self { constraint, wide: vec![0; n_vocab.div_ceil(32)] }
    }
}

impl Constraint for Narrowed {
    fn begin(&mut self, prompt: &[Token]) -> Result<(), ConstraintError> {
        self.constraint.begin(prompt)
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        let state = self.constraint.fill_mask(&mut self.wide)?;
        mask.copy_from_slice(&self.wide[..mask.len()]);
        Ok(state)
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        self.constraint.advance(token)
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        self.constraint.rollback(n_tokens)
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self { constraint: self.constraint.fork(), wide: self.wide.clone() })
    }
}
