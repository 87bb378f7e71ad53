//! Jump-forward: appends the tokens that a constraint leaves no choice about, without sampling them.

use crate::constraint::mask::allowed;
use crate::constraint::{Constraint, MaskState};
use crate::{Result, Token, Vocabulary};

/// Finds forced tokens with its own copy of a sample's constraint, which has seen exactly the sample's output.
///
/// The context's copy cannot be used. When a jump is due, it is either behind by the tokens that are not decoded yet,
/// or ahead at the end of a draft.
pub(super) struct Jumper {
    constraint: Box<dyn Constraint>,
    vocabulary: Vocabulary,
    mask: Vec<u32>,
}

impl Jumper {
    pub(super) fn new(
        constraint: &dyn Constraint,
        prompt: &[Token],
        vocabulary: Vocabulary,
        n_vocab: usize,
    ) -> Result<Self> {
        let mut constraint = constraint.fork();
        constraint.begin(prompt)?;
        Ok(Self { constraint, vocabulary, mask: vec![0; n_vocab.div_ceil(32)] })
    }

    pub(super) fn advance(&mut self, token: Token) -> Result<()> {
        Ok(self.constraint.advance(token)?)
    }

    /// Returns at most `limit` forced tokens, and advances past them.
    ///
    /// It stops where the constraint allows a token that runs past the forced bytes. Given `abc` or
    /// `abd` and a token `bc`, forcing `b` would make the model spell `abc` in a way it never saw.
    pub(super) fn jump(&mut self, limit: usize) -> Result<Vec<Token>> {
        let bytes = self.constraint.forced_bytes()?;
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        // Some tokenizers cannot spell part of a character. Sampling under the mask still can.
        let Ok(tokens) = self.vocabulary.tokenize(&bytes) else { return Ok(Vec::new()) };

        let mut rest = bytes.as_slice();
        let mut forced = Vec::new();
        for token in tokens.into_iter().take(limit) {
            let Some(after) = self.vocabulary.bytes(token).and_then(|piece| rest.strip_prefix(piece)) else {
                break;
            };
            if !self.is_forced(token, rest.len())? {
                break;
            }
            self.advance(token)?;
            forced.push(token);
            rest = after;
        }
        Ok(forced)
    }

    /// Whether `token` is allowed, and no allowed token is longer than the forced bytes that remain.
    fn is_forced(&mut self, token: Token, n_bytes: usize) -> Result<bool> {
        if self.constraint.fill_mask(&mut self.mask)? != MaskState::Constrained {
            return Ok(false);
        }
        let fits = |id| self.vocabulary.bytes(id).is_some_and(|piece| piece.len() <= n_bytes);
        Ok(allowed(&self.mask).any(|id| id == token) && allowed(&self.mask).all(fits))
    }
}
