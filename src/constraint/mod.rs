//! Limits on which tokens may come next.
//!
//! A [`Constraint`] runs on the host and fills one bitmask for each output row. The graph applies it.
//!
//! With the `grammar` feature, a `GrammarCache` compiles a `Grammar` (JSON Schema, a regular expression,
//! Lark, GBNF or a choice) into a constraint. [`Triggered`] and [`Reasoning`] say where in the output
//! any constraint applies, and [`Both`] requires two at once.

mod both;
#[cfg(feature = "grammar")]
mod cache;
#[cfg(feature = "grammar")]
mod gbnf;
#[cfg(feature = "grammar")]
mod grammar;
pub(crate) mod healing;
#[cfg(feature = "grammar")]
mod lark;
pub(crate) mod mask;
#[cfg(feature = "grammar")]
mod matcher;
#[cfg(feature = "grammar")]
mod optionals;
#[cfg(feature = "grammar")]
mod parser;
mod reasoning;
#[cfg(feature = "grammar")]
mod repeats;
#[cfg(feature = "grammar")]
pub(crate) mod schema;
mod triggered;
#[cfg(feature = "grammar")]
mod walk;

pub use self::{
    both::Both,
    reasoning::Reasoning,
    triggered::{Trigger, Triggered},
};
#[cfg(feature = "grammar")]
pub use self::{
    cache::GrammarCache,
    grammar::{Grammar, GrammarError},
    matcher::Matcher,
    schema::{Relaxation, Whitespace},
};
pub use crate::error::ConstraintError;
use crate::{Error, Token, Vocabulary};

/// What a [`Constraint`] says about the next token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MaskState {
    /// Only the tokens in the mask are allowed.
    Constrained,
    /// Every token is allowed. The mask's contents mean nothing.
    Unconstrained,
    /// An end token was taken, and nothing may follow. The mask's contents mean nothing.
    Terminated,
}

/// The state of one sequence under a grammar, or under any other rule about tokens.
///
/// A context drives it from the sequence's history: it advances over every output token, and rolls
/// back when the sequence is truncated. Hosts never call it themselves.
pub trait Constraint: Send {
    /// Starts over, before the first output token, after this prompt.
    ///
    /// The prompt is not part of the constrained text, but may tell where that text starts: it may
    /// have opened or closed a reasoning block. It may hold [placeholders](crate::Prompt), which are in no vocabulary.
    ///
    /// # Errors
    /// If the constraint cannot start after this prompt.
    fn begin(&mut self, prompt: &[Token]) -> Result<(), ConstraintError>;

    /// Overwrites `mask` with the tokens allowed next: bit `id % 32` of word `id / 32`, where 1 is
    /// allowed. The mask may be longer than the vocabulary, and the rest must be 0.
    ///
    /// # Errors
    /// [`ConstraintError::OverBudget`] if the mask takes too much work, and [`ConstraintError::Engine`] if `mask` is
    /// too short or the engine behind the constraint fails.
    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError>;

    /// Moves past `token`.
    ///
    /// # Errors
    /// [`ConstraintError::Rejected`] if the token is not allowed here, [`ConstraintError::Terminated`] after an end
    /// token, and otherwise as [`fill_mask`](Self::fill_mask).
    fn advance(&mut self, token: Token) -> Result<(), ConstraintError>;

    /// Undoes the last `n_tokens` calls of [`advance`](Self::advance).
    ///
    /// # Errors
    /// [`ConstraintError::Rollback`] if fewer than `n_tokens` were taken.
    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError>;

    /// An independent copy in the same state.
    fn fork(&self) -> Box<dyn Constraint>;

    /// The bytes that every allowed continuation starts with. The state does not change.
    ///
    /// # Errors
    /// If the search for them takes too much work, or the engine behind the constraint fails.
    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        Ok(Vec::new())
    }
}

impl<C: Constraint + ?Sized> Constraint for Box<C> {
    fn begin(&mut self, prompt: &[Token]) -> Result<(), ConstraintError> {
        (**self).begin(prompt)
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        (**self).fill_mask(mask)
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        (**self).advance(token)
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        (**self).rollback(n_tokens)
    }

    fn fork(&self) -> Box<dyn Constraint> {
        (**self).fork()
    }

    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        (**self).forced_bytes()
    }
}

impl Clone for Box<dyn Constraint> {
    fn clone(&self) -> Self {
        self.fork()
    }
}

/// How many of `taken` tokens remain after rolling back `asked`.
fn remaining(taken: usize, asked: usize) -> Result<usize, ConstraintError> {
    taken.checked_sub(asked).ok_or(ConstraintError::Rollback { asked, taken })
}

/// Checks that `token` can mark a place in the middle of the output: it must be in the vocabulary, and not be an end
/// token. `name` is the parameter's name in the error.
fn check_marker(vocabulary: &Vocabulary, name: &str, token: Token) -> Result<Token, Error> {
    if vocabulary.kind(token).is_none() {
        return Err(Error::invalid(
            name,
            token,
            format!("the vocabulary has {} tokens", vocabulary.n_tokens()),
        ));
    }
    if vocabulary.is_end(token) {
        return Err(Error::invalid(name, token, "nothing can follow an end token"));
    }
    Ok(token)
}
