//! llguidance's parser as a [`Constraint`].

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::toktrie::{Recognizer, TokTrie};
use parking_lot::Mutex;

use super::exponents::{Overlong, Place};
use super::{Constraint, ConstraintError, MaskState, mask, remaining};
use crate::{Token, Vocabulary};

/// Warm parsers kept per grammar.
const MAX_IDLE: usize = 8;
/// Forced bytes found per call. A grammar may force text without end.
const MAX_FORCED: usize = 1024;

/// A compiled grammar.
///
/// A parser builds its lexer's automaton lazily, and shares it with its clones. So each checkout gets
/// a lexer of its own, which no other request can lock or exhaust, and hands it on when it is done.
pub(super) struct Compiled {
    vocabulary: Vocabulary,
    /// Set if the grammar is a JSON Schema.
    overlong: Option<Arc<Overlong>>,
    pristine: Mutex<TokenParser>,
    idle: Mutex<Vec<TokenParser>>,
}

impl Compiled {
    pub(super) fn new(vocabulary: &Vocabulary, parser: TokenParser, overlong: Option<Arc<Overlong>>) -> Self {
        Self {
            vocabulary: vocabulary.clone(),
            overlong,
            pristine: Mutex::new(parser),
            idle: Mutex::default(),
        }
    }

    fn cold_parser(&self) -> TokenParser {
        self.pristine.lock().deep_clone()
    }
}

/// One lexer, on loan to a matcher and its forks.
struct Lease {
    compiled: Arc<Compiled>,
    start: Mutex<TokenParser>,
    failed: AtomicBool,
}

impl Lease {
    fn new(compiled: Arc<Compiled>, start: TokenParser) -> Arc<Self> {
        Arc::new(Self { compiled, start: Mutex::new(start), failed: AtomicBool::new(false) })
    }

    fn start(&self) -> TokenParser {
        self.start.lock().clone()
    }
}

impl Drop for Lease {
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
    lease: Arc<Lease>,
    /// The parser after `tokens`, or `None` if it must be rebuilt from them.
    parser: Option<TokenParser>,
    /// What was taken, without the end token, and the place in JSON after each.
    tokens: Vec<(Token, Place)>,
    ended: bool,
}

impl Matcher {
    pub(super) fn new(compiled: Arc<Compiled>) -> Self {
        let warm = compiled.idle.lock().pop();
        let start = warm.unwrap_or_else(|| compiled.cold_parser());
        Self { lease: Lease::new(compiled, start), parser: None, tokens: Vec::new(), ended: false }
    }

    fn vocabulary(&self) -> Vocabulary {
        self.lease.compiled.vocabulary.clone()
    }

    fn place(&self) -> Place {
        self.tokens.last().map(|&(_, place)| place).unwrap_or_default()
    }

    /// Runs `step`. A failure ruins llguidance's parser and lexer, so both are replaced, and `step` gets
    /// one more try: the lexer may only have been filled up by earlier requests.
    fn run<T>(
        &mut self,
        mut step: impl FnMut(&mut TokenParser) -> Result<T, String>,
    ) -> Result<T, ConstraintError> {
        self.attempt(&mut step).or_else(|_| self.attempt(&mut step)).map_err(ConstraintError::Engine)
    }

    fn attempt<T>(&mut self, step: impl FnOnce(&mut TokenParser) -> Result<T, String>) -> Result<T, String> {
        let attempt = AssertUnwindSafe(|| {
            let mut parser = self.parser.take().map_or_else(|| self.replay(), Ok)?;
            let value = step(&mut parser)?;
            if let Some(error) = parser.parser.get_error() {
                return Err(error.message());
            }
            self.parser = Some(parser);
            Ok(value)
        });
        let result = catch_unwind(attempt).unwrap_or_else(|_| Err("llguidance panicked".into()));
        if result.is_err() {
            self.lease.failed.store(true, Ordering::Relaxed);
            self.lease = Lease::new(self.lease.compiled.clone(), self.lease.compiled.cold_parser());
        }
        result
    }

    fn replay(&self) -> Result<TokenParser, String> {
        let mut parser = self.lease.start();
        for &(token, _) in &self.tokens {
            parser.consume_token(token).map_err(reason)?;
        }
        Ok(parser)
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
            let allowed = parser.compute_mask().map_err(|error| match parser.stop_reason() {
                StopReason::NoExtensionBias => "no token of the vocabulary can continue the text".into(),
                _ => reason(error),
            })?;
            let words = mask::words(&vocabulary);
            mask[..words].copy_from_slice(&allowed.as_slice()[..words]);
            mask::truncate(mask, vocabulary.n_tokens());
            for &end in vocabulary.end_tokens() {
                let ends = parser.is_accepting() || allowed.is_allowed(end) && completes(parser, end)?;
                mask::set(mask, end, ends);
            }
            Ok(())
        })?;
        if let Some(overlong) = &self.lease.compiled.overlong {
            overlong.at(self.place(), &vocabulary).iter().for_each(|&token| mask::set(mask, token, false));
        }
        Ok(MaskState::Constrained)
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        if self.ended {
            return Err(ConstraintError::Terminated);
        }
        let vocabulary = self.vocabulary();
        let is_end = vocabulary.is_end(token);
        let place = match self.lease.compiled.overlong {
            Some(_) => {
                self.place().after(vocabulary.text_bytes(token)).ok_or(ConstraintError::Rejected(token))?
            }
            None => Place::default(),
        };
        let taken = vocabulary.kind(token).is_some()
            && self.run(|parser| {
                if is_end {
                    Ok(parser.is_accepting() || completes(parser, token)?)
                } else {
                    take(parser, token)
                }
            })?;
        match (taken, is_end) {
            (false, _) => return Err(ConstraintError::Rejected(token)),
            (true, true) => self.ended = true,
            (true, false) => self.tokens.push((token, place)),
        }
        Ok(())
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        let kept = remaining(self.tokens.len() + usize::from(self.ended), n_tokens)?;
        self.ended &= n_tokens == 0;
        let undone = self.tokens.len().saturating_sub(kept);
        self.tokens.truncate(kept);
        if undone > 0 {
            // Lark's `stop=` and `max_tokens=` cannot roll back, and are replayed.
            self.parser = self.parser.take().and_then(|mut parser| {
                parser.rollback(undone).ok()?;
                // The cached mask is keyed by depth and lexer state, which another branch may share.
                parser.invalidate_bias_cache();
                Some(parser)
            });
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    // llguidance's own search is unbounded, and leaves the bytes in the parser, where they change
    // how tokens named by id are taken and rolled back.
    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        if self.ended {
            return Ok(Vec::new());
        }
        self.run(|parser| {
            let mut forced = Vec::new();
            let mut ahead = None;
            while forced.len() < MAX_FORCED
                && let Some(byte) = only_next_byte(ahead.as_mut().unwrap_or(parser))
            {
                let ahead = ahead.get_or_insert_with(|| parser.clone());
                let no_token = ahead.token_env.eos_token();
                ahead.parser.apply_token(&[byte], no_token).map_err(reason)?;
                forced.push(byte);
            }
            Ok(forced)
        })
    }
}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Matcher").field("n_tokens", &self.tokens.len()).field("ended", &self.ended).finish()
    }
}

fn reason(error: impl fmt::Display) -> String {
    error.to_string()
}

/// Takes `token` if the grammar allows it, and says whether it did.
fn take(parser: &mut TokenParser, token: Token) -> Result<bool, String> {
    let allowed = parser.validate_token(token).map_err(reason)?;
    if allowed {
        parser.consume_token(token).map_err(reason)?;
    }
    Ok(allowed)
}

/// Whether the grammar names the end token `end` here, as its last.
fn completes(parser: &TokenParser, end: Token) -> Result<bool, String> {
    let mut ahead = parser.clone();
    Ok(take(&mut ahead, end)? && ahead.is_accepting())
}

fn only_next_byte(parser: &mut TokenParser) -> Option<u8> {
    if parser.parser.is_accepting() {
        return None;
    }
    let next = parser.parser.with_recognizer(|recognizer| {
        recognizer.trie_started("forced");
        let mut allowed = (0..=u8::MAX).filter(|&byte| recognizer.byte_allowed(byte));
        let next = (allowed.next(), allowed.next());
        recognizer.trie_finished();
        next
    });
    match next {
        (Some(byte), None) if byte != TokTrie::SPECIAL_TOKEN_MARKER => Some(byte),
        _ => None,
    }
}
