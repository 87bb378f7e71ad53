use std::sync::OnceLock;

use super::{Row, Sampler, Traits, require_tokens};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::{Error, Result, Token};

/// Keeps only the listed tokens.
#[derive(Debug, Clone)]
pub struct AllowedTokens {
    /// Sorted, for a binary search.
    tokens: Vec<Token>,
    /// The tokens as a bitmask, cached for the first vocabulary that the sampler is used with.
    mask: OnceLock<Vec<u32>>,
}

impl AllowedTokens {
    /// Allows these tokens and no others.
    pub fn new(tokens: impl IntoIterator<Item = Token>) -> Self {
        let mut tokens: Vec<_> = tokens.into_iter().collect();
        tokens.sort_unstable();
        Self { tokens, mask: OnceLock::new() }
    }

    fn mask(&self, n_vocab: usize) -> Vec<u32> {
        let mut mask = vec![0; n_vocab.div_ceil(32)];
        self.tokens.iter().for_each(|&token| mask[token as usize / 32] |= 1 << (token % 32));
        mask
    }
}

impl Sampler for AllowedTokens {
    fn name(&self) -> &'static str {
        "allowed_tokens"
    }

    fn traits(&self) -> Traits {
        Traits::MASKS | Traits::TOKEN_BLIND
    }

    fn check(&self, n_vocab: usize) -> Result<()> {
        match self.tokens.last() {
            Some(&last) => require_tokens("allowed_token_ids", [last], n_vocab),
            None => Err(Error::invalid("allowed_token_ids", "[]", "must allow at least one token")),
        }
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.mask(inputs.mask())
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        match self.mask.get_or_init(|| self.mask(row.n_vocab())) {
            mask if mask.len() * 32 >= row.n_vocab() => values.mask(Some(mask)),
            _ => values.mask(Some(&self.mask(row.n_vocab()))),
        }
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        candidates.retain(|_, candidate| self.tokens.binary_search(&candidate.token).is_ok());
    }
}
