//! The results of a step: a sample or an error for each row.

use std::ops::Deref;

use smallvec::SmallVec;

use crate::samplers::State;
use crate::{Error, Ranking, Result, RowError, Token};

/// A token with its log-probability.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The token.
    pub token: Token,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// One row's token, and whatever its chain's [`Readback`](crate::Readback) asked for.
#[derive(Debug, Clone, PartialEq)]
pub struct Sample {
    /// The token that was drawn, or that the row [scored](crate::Batch::score).
    pub token: Token,
    /// The row's first sequence. For a [`Head`](crate::Head) on its own, the row's number.
    pub seq: usize,
    pub(crate) state: Option<State>,
    pub(super) details: Option<Box<Details>>,
}

/// Everything but the token, boxed so that a sample with only a token stays small.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Details {
    pub rankings: [Option<RankingLogprobs>; Ranking::ALL.len()],
    pub distribution: Option<Vec<f32>>,
    pub rank: Option<usize>,
}

/// What a row has read back of one [`Ranking`].
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct RankingLogprobs {
    /// The log-probability of the row's own token.
    pub own: f32,
    pub top: Vec<TokenLogprob>,
}

impl Sample {
    /// The token's log-probability, if the ranking was asked for. A scored token has that of [`Ranking::Raw`].
    pub fn logprob(&self, ranking: Ranking) -> Option<f32> {
        Some(self.details.as_ref()?.rankings[ranking as usize].as_ref()?.own)
    }

    /// For a scored token, one more than the number of tokens with a larger logit.
    pub fn rank(&self) -> Option<usize> {
        self.details.as_ref()?.rank
    }

    /// The ranking's best tokens, best first: as many as were asked for and can be drawn.
    pub fn top(&self, ranking: Ranking) -> &[TokenLogprob] {
        let section = self.details.as_ref().and_then(|details| details.rankings[ranking as usize].as_ref());
        section.map_or(&[], |section| &section.top)
    }

    /// The probability of every token, if that was asked for.
    pub fn distribution(&self) -> Option<&[f32]> {
        self.details.as_ref()?.distribution.as_deref()
    }

    /// The state for the next row, if the chain has one. A context keeps it by itself.
    pub fn state(&self) -> Option<State> {
        self.state
    }
}

/// One result for each output row, in batch order.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outputs(pub(crate) SmallVec<[Result<Sample, RowError>; 8]>);

impl Outputs {
    /// Every row's token.
    ///
    /// # Errors
    /// The error of the first row that has none.
    pub fn tokens(&self) -> Result<Vec<Token>> {
        (0..self.len()).map(|row| self.token(row)).collect()
    }

    /// One row's token.
    ///
    /// # Errors
    /// If there is no such row, or it has no token.
    pub fn token(&self, row: usize) -> Result<Token> {
        let missing = || Error::invalid("row", row, format_args!("the batch has {} outputs", self.len()));
        Ok(self.get(row).ok_or_else(missing)?.as_ref().map_err(RowError::clone)?.token)
    }
}

impl Deref for Outputs {
    type Target = [Result<Sample, RowError>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl IntoIterator for Outputs {
    type Item = Result<Sample, RowError>;
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_vec().into_iter()
    }
}

impl<'a> IntoIterator for &'a Outputs {
    type Item = &'a Result<Sample, RowError>;
    type IntoIter = std::slice::Iter<'a, Result<Sample, RowError>>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
