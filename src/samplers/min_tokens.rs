use super::{Row, Sampler, Traits, require_tokens};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::inputs::allows;
use crate::{Result, Token};

/// Bans the end tokens until the output is long enough, unless the row's mask allows nothing else.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MinTokens {
    n: usize,
    ends: Vec<Token>,
}

impl MinTokens {
    /// Bans `ends` for the first `n` output tokens, during which stop strings are ignored too. An `n` of `usize::MAX`
    /// bans `ends` for ever, but leaves stop strings in force.
    pub fn new(n: usize, ends: impl IntoIterator<Item = impl std::borrow::Borrow<Token>>) -> Self {
        let mut ends: Vec<_> = ends.into_iter().map(|end| *end.borrow()).collect();
        ends.sort_unstable();
        ends.dedup();
        Self { n, ends }
    }

    fn banned(&self, row: &Row<'_>) -> &[Token] {
        let only_ends = |mask: &[u32]| {
            let words = mask.iter().zip((0..row.n_vocab()).step_by(32));
            // The shift drops the bits of the last word that lie past the end of the vocabulary.
            let n_allowed: u32 = words
                .map(|(word, first)| (word << 32usize.saturating_sub(row.n_vocab() - first)).count_ones())
                .sum();
            n_allowed as usize == self.ends.iter().filter(|&&end| allows(mask, end)).count()
        };
        if row.output().len() >= self.n || row.mask().is_some_and(only_ends) { &[] } else { &self.ends }
    }
}

impl Sampler for MinTokens {
    fn name(&self) -> &'static str {
        "min_tokens"
    }

    fn traits(&self) -> Traits {
        Traits::MASKS | Traits::TOKEN_BLIND
    }

    fn check(&self, n_vocab: usize) -> Result<()> {
        require_tokens("end token", self.ends.last().copied(), n_vocab)
    }

    fn size(&self) -> usize {
        self.ends.len()
    }

    fn min_output(&self) -> usize {
        if self.n == usize::MAX { 0 } else { self.n }
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.edit(inputs.edits())
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.edits(|edits| self.banned(row).iter().for_each(|&end| edits.ban(end)));
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let banned = self.banned(row);
        candidates.retain(|_, candidate| !banned.contains(&candidate.token));
    }
}
