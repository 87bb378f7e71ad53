//! Where the kernel gets a row's logits.
//!
//! A draw depends on a few dozen logits, so a source need not have them all. It gives exact values for
//! some tokens and bounds for the rest, and is asked for more until those prove the result.

use std::convert::Infallible;

use super::unseen::Unseen;
use crate::Token;

/// What a source has of one row.
#[derive(Clone, Copy)]
pub(super) enum Known<'a> {
    /// Every logit, and the block maxima from [`scan`](super::scan).
    Whole { logits: &'a [f32], maxima: &'a [f32] },
    /// The logits of some tokens, by rising id. `unseen` bounds the other tokens; without it, they are all dead.
    Listed { n_tokens: usize, ids: &'a [Token], logits: &'a [f32], unseen: Option<Unseen> },
}

/// A provider of one row's logits, which can be asked for more of them.
pub(super) trait Source {
    type Error;

    /// The logits that the ops start from.
    fn input(&self) -> Known<'_>;

    /// The model's own logits. They are asked for only in a row that wants their ranking.
    fn raw(&self) -> Known<'_>;

    /// The model's logit for a token that is alive in [`input`](Self::input).
    fn raw_logit(&self, token: Token) -> f32;

    /// Makes more logits known, because the bounds did not prove the result. Repeated calls end with every token known,
    /// or with an error.
    fn reveal(&mut self) -> Result<(), Self::Error>;
}

/// A whole row in memory: its logits and the maxima of its blocks.
pub(super) type Scanned<'a> = (&'a [f32], &'a [f32]);

/// The source that has every logit from the start.
pub(super) struct Plain<'a> {
    pub input: Scanned<'a>,
    pub raw: Scanned<'a>,
}

impl Source for Plain<'_> {
    type Error = Infallible;

    fn input(&self) -> Known<'_> {
        Known::Whole { logits: self.input.0, maxima: self.input.1 }
    }

    fn raw(&self) -> Known<'_> {
        Known::Whole { logits: self.raw.0, maxima: self.raw.1 }
    }

    fn raw_logit(&self, token: Token) -> f32 {
        self.raw.0[token as usize]
    }

    fn reveal(&mut self) -> Result<(), Infallible> {
        unreachable!("a whole row leaves nothing to prove")
    }
}
