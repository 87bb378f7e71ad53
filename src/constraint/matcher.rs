//! llguidance's parser as a [`Constraint`].

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::parser::{Parser, ParserFailure};
use super::{Constraint, ConstraintError, MaskState, mask, remaining};
use crate::{Token, Vocabulary};

/// The most idle parsers that are kept for one grammar.
const MAX_IDLE: usize = 8;

/// A compiled grammar, with a pool of parsers for it.
///
/// A parser builds its lexer's automaton lazily, and shares it with its clones. So each checkout gets a lexer of its
/// own, which no other request can lock or exhaust, and returns it to the pool when it is done.
pub(super) struct CompiledGrammar {
    vocabulary: Vocabulary,
    /// The parser as it was compiled. It is only ever copied.
    pristine: Mutex<Parser>,
    /// Parsers at the start of the grammar, whose lexers earlier checkouts have warmed up.
    idle: Mutex<Vec<Parser>>,
}

impl CompiledGrammar {
    pub(super) fn new(vocabulary: &Vocabulary, parser: Parser) -> Self {
        Self { vocabulary: vocabulary.clone(), pristine: Mutex::new(parser), idle: Mutex::default() }
    }

    fn cold_parser(&self) -> Parser {
        self.pristine.lock().deep_clone()
    }
}

/// One lexer, on loan to a matcher and its forks. It returns to the pool when the last of them is dropped, unless it
/// has failed.
struct LexerLease {
    compiled: Arc<CompiledGrammar>,
    /// A parser at the start of the grammar. Its clones share the lexer.
    start: Mutex<Parser>,
    failed: AtomicBool,
}

impl LexerLease {
    fn new(compiled: Arc<CompiledGrammar>, start: Parser) -> Arc<Self> {
        Arc::new(Self { compiled, start: Mutex::new(start), failed: AtomicBool::new(false) })
    }

    fn start(&self) -> Parser {
        self.start.lock().clone()
    }
}

impl Drop for LexerLease {
    fn drop(&mut self) {
        let mut idle = self.compiled.idle.lock();
        if !self.failed.load(Ordering::Relaxed) && idle.len() < MAX_IDLE {
            idle.push(self.start());
        }
    }
}

/// One sequence's place in a grammar, from [`GrammarCache::checkout`](super::GrammarCache::checkout).
///
/// The end tokens are allowed wherever the text so far is complete.
#[derive(Clone)]
pub struct Matcher {
    lease: Arc<LexerLease>,
    /// The parser after `tokens`, or `None` if it must be rebuilt from them.
    parser: Option<Parser>,
    /// The tokens taken so far, without the end token.
    tokens: Vec<Token>,
    ended: bool,
}

impl Matcher {
    pub(super) fn new(compiled: Arc<CompiledGrammar>) -> Self {
        let warm = compiled.idle.lock().pop();
        let start = warm.unwrap_or_else(|| compiled.cold_parser());
        Self { lease: LexerLease::new(compiled, start), parser: None, tokens: Vec::new(), ended: false }
    }

    fn vocabulary(&self) -> Vocabulary {
        self.lease.compiled.vocabulary.clone()
    }

    /// Runs `step` on the parser, and tries once more with a new lexer if it fails.
    ///
    /// The retry is there because earlier steps may have used up the first lexer. A step that is over the budget by
    /// itself is not retried.
    fn run<T>(
        &mut self,
        mut step: impl FnMut(&mut Parser) -> Result<T, ParserFailure>,
    ) -> Result<T, ConstraintError> {
        let outcome = match self.attempt(&mut step) {
            Err(ParserFailure::OutOfFuel | ParserFailure::Other(_)) => self.attempt(|parser| {
                parser.refuel();
                step(parser)
            }),
            outcome => outcome,
        };
        outcome.map_err(|fault| match fault {
            ParserFailure::OverBudget | ParserFailure::OutOfFuel => {
                ConstraintError::OverBudget(self.lease.start.lock().budget())
            }
            ParserFailure::Other(reason) => ConstraintError::Engine(reason),
        })
    }

    /// Runs `step` once, after rebuilding the parser from `tokens` if need be. A failure ruins the parser and its
    /// lexer, so both are then replaced.
    fn attempt<T>(
        &mut self,
        step: impl FnOnce(&mut Parser) -> Result<T, ParserFailure>,
    ) -> Result<T, ParserFailure> {
        let (mut parser, to_replay) = match self.parser.take() {
            Some(parser) => (parser, &[][..]),
            None => (self.lease.start(), &self.tokens[..]),
        };
        let outcome = parser.guarded(|parser| {
            for &token in to_replay {
                parser.refuel();
                parser.take(token)?.then_some(()).ok_or("it refuses a token that it took before")?;
            }
            step(parser)
        });
        if outcome.is_ok() {
            self.parser = Some(parser);
        } else {
            self.lease.failed.store(true, Ordering::Relaxed);
            self.lease = LexerLease::new(self.lease.compiled.clone(), self.lease.compiled.cold_parser());
        }
        outcome
    }
}

impl Constraint for Matcher {
    fn begin(&mut self, _prompt: &[Token]) -> Result<(), ConstraintError> {
        (self.parser, self.ended) = (None, false);
        self.tokens.clear();
        Ok(())
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        if self.ended {
            return Ok(MaskState::Terminated);
        }
        let vocabulary = self.vocabulary();
        mask::check(mask, &vocabulary)?;
        self.run(|parser| {
            let (allowed, words) = (parser.mask()?, mask::words(&vocabulary));
            mask[..words].copy_from_slice(&allowed.as_slice()[..words]);
            mask::truncate(mask, vocabulary.n_tokens());
            let is_complete = parser.is_accepting();
            for &end in vocabulary.end_tokens() {
                mask::set(mask, end, is_complete || allowed.is_allowed(end) && parser.ends_with(end)?);
            }
            Ok(())
        })?;
        if mask.iter().all(|&word| word == 0) {
            return Err(ConstraintError::Engine("no token of the vocabulary can continue the text".into()));
        }
        Ok(MaskState::Constrained)
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        if self.ended {
            return Err(ConstraintError::Terminated);
        }
        let vocabulary = self.vocabulary();
        let is_end = vocabulary.is_end(token);
        let taken = vocabulary.kind(token).is_some()
            && self.run(|parser| {
                if is_end {
                    Ok(parser.is_accepting() || parser.ends_with(token)?)
                } else {
                    parser.take(token)
                }
            })?;
        match (taken, is_end) {
            (false, _) => return Err(ConstraintError::Rejected(token)),
            (true, true) => self.ended = true,
            (true, false) => self.tokens.push(token),
        }
        Ok(())
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        let kept = remaining(self.tokens.len() + usize::from(self.ended), n_tokens)?;
        self.ended &= n_tokens == 0;
        if kept < self.tokens.len() {
            // A parser that cannot undo the tokens is dropped, and the next step rebuilds it.
            self.parser.take_if(|parser| !parser.undo(&self.tokens[kept..]));
            self.tokens.truncate(kept);
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        if self.ended { Ok(Vec::new()) } else { self.run(Parser::forced_bytes) }
    }
}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Matcher").field("n_tokens", &self.tokens.len()).field("ended", &self.ended).finish()
    }
}
