//! Token healing, which lets the output's first token start inside the prompt.
//!
//! A prompt may end in the middle of what would be one token. [`Cuts`] lists the places where that token could start.
//! The model is given the prompt up to a cut, and [`Healing`] makes the first token begin with the bytes that were cut
//! off.

mod cuts;

use std::sync::{Arc, OnceLock};

pub(crate) use cuts::Cuts;

use super::{Constraint, ConstraintError, MaskState, mask, remaining};
use crate::{Token, Vocabulary};

/// The constraint on the output after one cut of a prompt.
///
/// The first token must start with the bytes that were cut off, and add at least one more. The request's own constraint
/// applies only to the text after the whole prompt, so it is fed the added bytes, spelled as tokens.
#[derive(Clone)]
pub(crate) struct Healing {
    rest: Arc<Rest>,
    /// The request's own constraint.
    inner: Option<Box<dyn Constraint>>,
    n_taken: usize,
    /// How many tokens `inner` was fed in place of the first token.
    n_inner_first: usize,
}

/// The end of a prompt that was cut off, which the first token must start with. All of a request's samples share it.
pub(crate) struct Rest {
    vocabulary: Vocabulary,
    /// The whole prompt, after which the request's own constraint begins.
    prompt: Arc<[Token]>,
    pub bytes: Vec<u8>,
    /// The first tokens that the request's own constraint allows. They are costly to find, so that is done once.
    allowed: OnceLock<Vec<Token>>,
}

impl Rest {
    pub(crate) fn new(vocabulary: &Vocabulary, prompt: Arc<[Token]>, bytes: Vec<u8>) -> Self {
        Self { vocabulary: vocabulary.clone(), prompt, bytes, allowed: OnceLock::new() }
    }
}

impl Healing {
    /// Every `Healing` that shares `rest` must be given the same `inner`, since `rest` caches what that allows.
    pub(crate) fn new(rest: Arc<Rest>, inner: Option<Box<dyn Constraint>>) -> Self {
        Self { rest, inner, n_taken: 0, n_inner_first: 0 }
    }

    /// The tokens that may come first. `scratch` is as long as a mask.
    fn first_tokens(&mut self, scratch: &mut [u32]) -> Result<&[Token], ConstraintError> {
        let Rest { vocabulary, bytes: rest, allowed, .. } = &*self.rest;
        let candidates = vocabulary.extending(rest);
        let Some(inner) = &mut self.inner else { return Ok(candidates) };
        if let Some(allowed) = allowed.get() {
            return Ok(allowed);
        }
        if inner.fill_mask(scratch)? != MaskState::Constrained {
            scratch.fill(u32::MAX);
        }
        // Most grammars can start with few bytes, so a check of the first added byte rules out nearly every token.
        let mut can_start = [false; 256];
        for token in mask::allowed(scratch) {
            if let Some(&byte) = vocabulary.text_bytes(token).first() {
                can_start[usize::from(byte)] = true;
            }
        }
        let mut found = Vec::new();
        for &token in candidates {
            let added = &vocabulary.text_bytes(token)[rest.len()..];
            if !can_start[usize::from(added[0])] {
                continue;
            }
            let is_allowed = match vocabulary.spell(added).as_deref() {
                None | Some([]) => false,
                Some(&[first, ..]) if !mask::has(scratch, first) => false,
                Some([_]) => true,
                Some(tokens) => {
                    let is_taken = take_all(inner, tokens)?;
                    if is_taken {
                        inner.rollback(tokens.len())?;
                    }
                    is_taken
                }
            };
            found.extend(is_allowed.then_some(token));
        }
        Ok(allowed.get_or_init(|| found))
    }

    fn advance_first(&mut self, token: Token) -> Result<(), ConstraintError> {
        let Rest { vocabulary, bytes: rest, .. } = &*self.rest;
        let rejected = ConstraintError::Rejected(token);
        let Some(added @ [_, ..]) = vocabulary.text_bytes(token).strip_prefix(&rest[..]) else {
            return Err(rejected);
        };
        let Some(inner) = &mut self.inner else { return Ok(()) };
        match vocabulary.spell(added) {
            Some(tokens) if take_all(inner, &tokens)? => self.n_inner_first = tokens.len(),
            _ => return Err(rejected),
        }
        Ok(())
    }
}

/// Advances `constraint` over all of `tokens`. If it rejects one, this undoes the others and returns false.
fn take_all(constraint: &mut dyn Constraint, tokens: &[Token]) -> Result<bool, ConstraintError> {
    for (n_taken, &token) in tokens.iter().enumerate() {
        if let Err(error) = constraint.advance(token) {
            constraint.rollback(n_taken)?;
            return if matches!(error, ConstraintError::Rejected(_)) { Ok(false) } else { Err(error) };
        }
    }
    Ok(true)
}

impl Constraint for Healing {
    fn begin(&mut self, _: &[Token]) -> Result<(), ConstraintError> {
        self.inner.iter_mut().try_for_each(|inner| inner.begin(&self.rest.prompt))?;
        self.n_taken = 0;
        Ok(())
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        if self.n_taken > 0 {
            return self.inner.as_mut().map_or(Ok(MaskState::Unconstrained), |inner| inner.fill_mask(mask));
        }
        mask::check(mask, &self.rest.vocabulary)?;
        let tokens = self.first_tokens(mask)?;
        mask.fill(0);
        tokens.iter().for_each(|&token| mask::set(mask, token, true));
        Ok(MaskState::Constrained)
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        match self.n_taken {
            0 => self.advance_first(token)?,
            _ => self.inner.iter_mut().try_for_each(|inner| inner.advance(token))?,
        }
        self.n_taken += 1;
        Ok(())
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        let kept = remaining(self.n_taken, n_tokens)?;
        let n_inner = |n_taken: usize| n_taken.checked_sub(1).map_or(0, |n| n + self.n_inner_first);
        let undone = n_inner(self.n_taken) - n_inner(kept);
        self.inner.iter_mut().try_for_each(|inner| inner.rollback(undone))?;
        self.n_taken = kept;
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        self.inner.as_mut().filter(|_| self.n_taken > 0).map_or(Ok(Vec::new()), |inner| inner.forced_bytes())
    }
}
