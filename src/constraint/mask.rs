//! Helpers for token masks, which hold one bit for each token in 32-bit words.

use super::ConstraintError;
pub(super) use crate::program::inputs::allows as has;
use crate::{Token, Vocabulary};

/// The number of words in a mask for `vocabulary`.
pub(super) fn words(vocabulary: &Vocabulary) -> usize {
    vocabulary.n_tokens().div_ceil(32)
}

/// Returns an error if `mask` is too short to have a bit for every token.
pub(super) fn check(mask: &[u32], vocabulary: &Vocabulary) -> Result<(), ConstraintError> {
    if mask.len() >= words(vocabulary) {
        return Ok(());
    }
    let (bits, n_tokens) = (mask.len() * 32, vocabulary.n_tokens());
    Err(ConstraintError::Engine(format!("a mask of {bits} bits cannot hold its {n_tokens} tokens")))
}

pub(crate) fn set(mask: &mut [u32], token: Token, allowed: bool) {
    let word = &mut mask[token as usize / 32];
    *word = *word & !(1 << (token % 32)) | u32::from(allowed) << (token % 32);
}

/// The tokens that a mask allows, in order.
pub(crate) fn allowed(mask: &[u32]) -> impl Iterator<Item = Token> {
    let words = (0..).step_by(32).zip(mask).filter(|&(_, &word)| word != 0);
    words
        .flat_map(|(first, word)| (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| first + bit))
}

/// Allows every token of `vocabulary` but `banned`.
pub(super) fn allow_all_but(mask: &mut [u32], vocabulary: &Vocabulary, banned: &[Token]) {
    mask.fill(u32::MAX);
    truncate(mask, vocabulary.n_tokens());
    for &token in banned {
        set(mask, token, false);
    }
}

/// Clears every bit from `n_tokens` on.
pub(super) fn truncate(mask: &mut [u32], n_tokens: usize) {
    if let Some((partial, rest)) = mask[n_tokens / 32..].split_first_mut() {
        *partial &= (1 << (n_tokens % 32)) - 1;
        rest.fill(0);
    }
}
