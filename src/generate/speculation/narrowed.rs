//! Adapts the target's constraint to a draft model with a smaller vocabulary.

use crate::Token;
use crate::constraint::{Constraint, ConstraintError, MaskState};

/// Has the constraint fill a mask of the target's width, and keeps only the words for the draft model's tokens.
pub(super) struct NarrowedConstraint {
    constraint: Box<dyn Constraint>,
    wide: Vec<u32>,
}

impl NarrowedConstraint {
    pub(super) fn new(constraint: Box<dyn Constraint>, n_vocab: usize) -> Self {
        Self { constraint, wide: vec![0; n_vocab.div_ceil(32)] }
    }
}

impl Constraint for NarrowedConstraint {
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
