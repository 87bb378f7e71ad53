//! Token healing: an output whose first token starts with the last bytes of the prompt.

mod cuts;

use std::sync::{Arc, OnceLock};

pub(crate) use cuts::Cuts;

use super::{Constraint, ConstraintError, MaskState, mask, remaining};
use crate::{Token, Vocabulary};

/// The constraint after one cut of a prompt. Another constraint applies to the text that follows the prompt, and
/// reads the first token's share of that as the tokens that spell it.
#[derive(Clone)]
pub(crate) struct Healing {
    shared: Arc<Rest>,
    inner: Option<Box<dyn Constraint>>,
    n_taken: usize,
    /// The tokens that `inner` took for the first.
    n_inner_first: usize,
}

/// The end of a prompt that the first token must start with. All of a request's samples share it.
pub(crate) struct Rest {
    vocabulary: Vocabulary,
    /// The whole prompt, which is what the other constraint begins after.
    prompt: Arc<[Token]>,
    pub bytes: Vec<u8>,
    /// The first tokens that the other constraint allows.
    allowed: OnceLock<Vec<Token>>,
}

impl Rest {
    pub(crate) fn new(vocabulary: &Vocabulary, prompt: Arc<[Token]>, bytes: Vec<u8>) -> Self {
        Self { vocabulary: vocabulary.clone(), prompt, bytes, allowed: OnceLock::new() }
    }
}

impl Healing {
    /// All that share `rest` must have the same `inner`.
    pub(crate) fn new(rest: Arc<Rest>, inner: Option<Box<dyn Constraint>>) -> Self {
        Self { shared: rest, inner, n_taken: 0, n_inner_first: 0 }
    }

    /// The tokens that may come first. `scratch` is as long as a mask.
    fn first_tokens(&mut self, scratch: &mut [u32]) -> Result<&[Token], ConstraintError> {
        let Rest { vocabulary, bytes: rest, allowed, .. } = &*self.shared;
        let candidates = vocabulary.extending(rest);
        let Some(inner) = &mut self.inner else { return Ok(candidates) };
        if let Some(allowed) = allowed.get() {
            return Ok(allowed);
        }
        if inner.fill_mask(scratch)? != MaskState::Constrained {
            scratch.fill(u32::MAX);
        }
        // Most grammars start in few ways, so this rules out nearly every token at a glance.
        let mut can_start = [false; 256];
        for token in mask::allowed(scratch) {
            vocabulary
                .text_bytes(token)
                .first()
                .into_iter()
                .for_each(|&byte| can_start[usize::from(byte)] = true);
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
                Some(tokens) => take_all(inner, tokens)? && inner.rollback(tokens.len()).map(|()| true)?,
            };
            found.extend(is_allowed.then_some(token));
        }
        Ok(allowed.get_or_init(|| found))
    }

    fn advance_first(&mut self, token: Token) -> Result<(), ConstraintError> {
        let (Rest { vocabulary, bytes: rest, .. }, rejected) =
            (&*self.shared, ConstraintError::Rejected(token));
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

/// Whether `constraint` takes all of `tokens`. If not, it is as it was.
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
        self.inner.iter_mut().try_for_each(|inner| inner.begin(&self.shared.prompt))?;
        self.n_taken = 0;
        Ok(())
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        if self.n_taken > 0 {
            return self.inner.as_mut().map_or(Ok(MaskState::Unconstrained), |inner| inner.fill_mask(mask));
        }
        mask::check(mask, &self.shared.vocabulary)?;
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
