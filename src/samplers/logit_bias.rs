use std::collections::BTreeMap;

use super::{Row, Sampler, Traits, require_tokens};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::{Error, Result, Token};

/// Adds to the logits of given tokens. -inf bans a token.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct LogitBias(BTreeMap<Token, f32>);

impl LogitBias {
    /// A sampler with these biases. If a token is listed twice, its biases add up.
    pub fn new(biases: impl IntoIterator<Item = (Token, f32)>) -> Self {
        let mut sums = BTreeMap::new();
        biases.into_iter().for_each(|(token, bias)| *sums.entry(token).or_default() += bias);
        Self(sums)
    }
}

impl Sampler for LogitBias {
    fn name(&self) -> &'static str {
        "logit_bias"
    }

    fn traits(&self) -> Traits {
        Traits::MASKS | Traits::TOKEN_BLIND
    }

    fn check(&self, n_vocab: usize) -> Result<()> {
        require_tokens("logit_bias", self.0.keys().next_back().copied(), n_vocab)?;
        match self.0.iter().find(|&(_, &bias)| bias.is_nan() || bias == f32::INFINITY) {
            Some((token, bias)) => {
                Err(Error::invalid("logit_bias", format_args!("{token}: {bias}"), "must be finite or -inf"))
            }
            None => Ok(()),
        }
    }

    fn size(&self) -> usize {
        self.0.len()
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.edit(inputs.edits())
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.edits(|edits| self.0.iter().for_each(|(&token, &bias)| edits.entry(token).add = bias));
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        candidates.map_logits(|candidate| {
            candidate.logit + self.0.get(&candidate.token).map_or(0.0, |&bias| bias.into())
        });
    }
}
