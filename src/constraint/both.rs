//! The intersection of two constraints.

use std::fmt;

use super::{Constraint, ConstraintError, MaskState};
use crate::Token;

/// Allows a token only if two constraints do. Nest it for more.
///
/// Neither constraint knows of the other. So the output can reach a point where each allows some tokens but no token
/// is allowed by both, and its row then fails with [`RowError::NoCandidates`](crate::RowError::NoCandidates).
///
/// ```
/// use ggml_sampler::constraint::{Both, Constraint, Reasoning};
/// use ggml_sampler::{TokenKind::*, Vocabulary};
///
/// let vocabulary = Vocabulary::from_pieces([("hm", Text), ("</think>", Control)]);
/// let budget = |n_tokens| Reasoning::new(&vocabulary, &[], &[1]).map(|reasoning| reasoning.budget(n_tokens));
/// let mut both = Both::new(budget(9)?, budget(1)?);
/// both.advance(0)?;
///
/// let mut mask = [0];
/// both.fill_mask(&mut mask)?;
/// assert_eq!(mask, [0b10]);
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
#[derive(Clone)]
pub struct Both {
    first: Box<dyn Constraint>,
    second: Box<dyn Constraint>,
    /// Scratch space for the mask of `second`.
    second_mask: Vec<u32>,
}

impl Both {
    /// A constraint that allows the tokens that `first` and `second` both allow.
    pub fn new(first: impl Constraint + 'static, second: impl Constraint + 'static) -> Self {
        Self { first: Box::new(first), second: Box::new(second), second_mask: Vec::new() }
    }
}

impl Constraint for Both {
    fn begin(&mut self, prompt: &[Token]) -> Result<(), ConstraintError> {
        // Working on a copy leaves both constraints unchanged if either fails.
        let mut second = self.second.fork();
        second.begin(prompt)?;
        self.first.begin(prompt)?;
        self.second = second;
        Ok(())
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        self.second_mask.resize(mask.len(), 0);
        Ok(match (self.first.fill_mask(mask)?, self.second.fill_mask(&mut self.second_mask)?) {
            (MaskState::Terminated, _) | (_, MaskState::Terminated) => MaskState::Terminated,
            (state, MaskState::Unconstrained) => state,
            (MaskState::Unconstrained, MaskState::Constrained) => {
                mask.copy_from_slice(&self.second_mask);
                MaskState::Constrained
            }
            (MaskState::Constrained, MaskState::Constrained) => {
                mask.iter_mut().zip(&self.second_mask).for_each(|(word, second)| *word &= second);
                MaskState::Constrained
            }
        })
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        self.first.advance(token)?;
        self.second.advance(token).or_else(|error| self.first.rollback(1).and(Err(error)))
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        self.first.rollback(n_tokens)?;
        self.second.rollback(n_tokens)
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        let (first, second) = (self.first.forced_bytes()?, self.second.forced_bytes()?);
        Ok(if second.len() > first.len() { second } else { first })
    }
}

impl fmt::Debug for Both {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Both").finish_non_exhaustive()
    }
}
