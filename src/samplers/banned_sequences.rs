use super::{Row, Sampler, Traits, require_tokens};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::{Error, Result, Token};

/// Bans each token that would complete one of these sequences. A sequence may start in the prompt.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BannedSequences(pub Vec<Vec<Token>>);

impl BannedSequences {
    fn banned(&self, history: &[Token]) -> impl Iterator<Item = Token> {
        let splits = self.0.iter().filter_map(|sequence| sequence.split_last());
        splits.filter(|(_, start)| history.ends_with(start)).map(|(&last, _)| last)
    }
}

impl Sampler for BannedSequences {
    fn name(&self) -> &'static str {
        "banned_sequences"
    }

    fn traits(&self) -> Traits {
        Traits::MASKS
    }

    fn check(&self, n_vocab: usize) -> Result<()> {
        if self.0.iter().any(Vec::is_empty) {
            return Err(Error::invalid("bad_words", "[]", "a banned sequence needs at least one token"));
        }
        require_tokens("bad_words", self.0.iter().flatten().copied(), n_vocab)
    }

    fn size(&self) -> usize {
        self.0.len()
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.edit(inputs.edits())
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.edits(|edits| self.banned(row.history()).for_each(|token| edits.ban(token)));
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let banned: Vec<_> = self.banned(row.history()).collect();
        candidates.retain(|_, candidate| !banned.contains(&candidate.token));
    }
}
