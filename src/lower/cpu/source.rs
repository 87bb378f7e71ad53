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
#[derive(Clone, Copy)]
pub(super) struct Scanned<'a> {
    pub logits: &'a [f32],
    pub maxima: &'a [f32],
}

/// The source that has every logit from the start.
pub(super) struct Plain<'a> {
    pub input: Scanned<'a>,
    pub raw: Scanned<'a>,
}

impl Source for Plain<'_> {
    type Error = Infallible;

    fn input(&self) -> Known<'_> {
        Known::Whole { logits: self.input.logits, maxima: self.input.maxima }
    }

    fn raw(&self) -> Known<'_> {
        Known::Whole { logits: self.raw.logits, maxima: self.raw.maxima }
    }

    fn raw_logit(&self, token: Token) -> f32 {
        self.raw.logits[token as usize]
    }

    fn reveal(&mut self) -> Result<(), Infallible> {
        unreachable!("a whole row leaves nothing to prove")
    }
}
