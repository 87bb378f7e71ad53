//! What comes back from the device besides the token.

use std::ops::Range;

use crate::{Error, Result};

/// An order of a row's tokens, and the distribution that their log-probabilities come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ranking {
    /// By the model's logits, before any sampler.
    Raw,
    /// By the distribution after the chain, which the token is drawn from.
    Final,
    /// As the row's noise would draw them one after another, with [`Final`](Self::Final)
    /// log-probabilities. These are a draft's best children.
    Drawn,
}

impl Ranking {
    pub(crate) const ALL: [Self; 3] = [Self::Raw, Self::Final, Self::Drawn];
}

/// What to read back for a row. The default is the token alone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct Readback {
    /// For each [`Ranking`] that is asked for, the number of its best tokens to list.
    tops: [Option<usize>; Ranking::ALL.len()],
    distribution: bool,
    /// Whether to report a given token's log-probability and rank. Only rows that score a token set this, and they have
    /// no chain.
    pub(crate) score: bool,
}

/// The number of values in a score: the log-probability, then the rank, which is 0 if no token is alive.
pub(crate) const SCORE_WIDTH: usize = 2;

impl Readback {
    /// The most tokens that [`top`](Self::top) can ask for.
    pub const MAX_TOP: usize = 1024;

    /// Also asks for the drawn token's log-probability, and for the best `n` tokens with theirs. `n` may be 0.
    pub fn top(mut self, ranking: Ranking, n: usize) -> Self {
        self.tops[ranking as usize] = Some(n);
        self
    }

    /// Also asks for the whole distribution that the token is drawn from.
    pub fn distribution(self) -> Self {
        Self { distribution: true, ..self }
    }

    /// The number of best tokens that are asked for in a ranking, or `None` if the ranking is not asked for.
    pub fn get_top(&self, ranking: Ranking) -> Option<usize> {
        self.tops[ranking as usize]
    }

    /// Whether the distribution is asked for.
    pub fn get_distribution(&self) -> bool {
        self.distribution
    }

    /// Everything that either asks for.
    pub fn union(self, other: Self) -> Self {
        let tops = std::array::from_fn(|i| self.tops[i].max(other.tops[i]));
        Self { tops, distribution: self.distribution || other.distribution, score: self.score || other.score }
    }

    /// What a row that scores a token asks for, with the best `n_top` tokens.
    pub(crate) fn scoring(n_top: usize) -> Self {
        let score = Self { score: true, ..Self::default() };
        if n_top == 0 { score } else { score.top(Ranking::Raw, n_top) }
    }

    /// Asks for the drawn token's log-probability before and after the chain. If the chain is only a mask, the
    /// difference gives the total probability of the tokens that it allows.
    pub(crate) fn weighing() -> Self {
        Self::default().top(Ranking::Raw, 0).top(Ranking::Final, 0)
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.tops.into_iter().flatten().find(|&n| n > Self::MAX_TOP) {
            Some(n) => Err(Error::invalid("logprobs", n, format_args!("must be at most {}", Self::MAX_TOP))),
            None => Ok(()),
        }
    }

    pub(crate) fn has_tops(&self) -> bool {
        self.tops.iter().any(Option::is_some)
    }

    /// Limits each ranking to the size of the vocabulary.
    pub(crate) fn clipped(self, n_vocab: usize) -> Self {
        Self { tops: self.tops.map(|top| top.map(|n| n.min(n_vocab))), ..self }
    }

    /// Each ranking that is asked for, with its `n` and its columns in the table of log-probabilities. Those hold the
    /// drawn token's log-probability, then `n` ids (-1 where there is no token), then their log-probabilities.
    pub(crate) fn sections(&self) -> impl Iterator<Item = (Ranking, usize, Range<usize>)> + use<> {
        let (tops, mut end) = (self.tops, 0);
        Ranking::ALL.into_iter().filter_map(move |ranking| {
            let (n, start) = (tops[ranking as usize]?, end);
            end += 1 + 2 * n;
            Some((ranking, n, start..end))
        })
    }

    pub(crate) fn table_width(&self) -> usize {
        self.sections().last().map_or(0, |(.., columns)| columns.end)
    }
}
