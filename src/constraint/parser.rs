//! Drives llguidance's Earley parser token by token, with a budget of work for each step.
//!
//! *Fuel* is llguidance's own measure of the work that its lexer may do.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::ParserError;
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};
use llguidance::{Logger, earley, panic_utils};

use super::optionals;
use super::walk::{MeteredParser, TrieWalk, Tries, WORK_PER_LEXER_FUEL, WorkBudget};
use crate::Token;
use crate::error::panic_message;

/// The most forced bytes that one call returns. A grammar may force text without end.
const MAX_FORCED: usize = 1024;
/// The lexer's fuel while a grammar is compiled. It lasts a second or two, for which only the caller waits.
const COMPILE_FUEL: u64 = 20_000_000;

/// Why a step failed.
pub(super) enum ParserFailure {
    /// The step alone needs more than the budget.
    OverBudget,
    /// The lexer ran out of fuel. Earlier steps may have used most of it, so a retry can succeed.
    OutOfFuel,
    Other(String),
}

impl<E: std::fmt::Display> From<E> for ParserFailure {
    fn from(error: E) -> Self {
        Self::Other(error.to_string())
    }
}

/// A position in a compiled grammar. Clones share one lexer, whose automaton grows as they need it.
#[derive(Clone)]
pub(super) struct Parser {
    earley: earley::Parser,
    tries: Arc<Tries>,
    budget: WorkBudget,
}

impl Parser {
    /// Returns a parser at the start of `grammar`, or llguidance's message. That starts with `panic` if it panicked.
    pub(super) fn compile(
        grammar: TopLevelGrammar,
        tries: &Arc<Tries>,
        budget: WorkBudget,
    ) -> Result<Self, String> {
        let limits = ParserLimits {
            initial_lexer_fuel: COMPILE_FUEL,
            step_lexer_fuel: budget.work.div_ceil(WORK_PER_LEXER_FUEL),
            // These two limits are switched off, since `TrieWalk` counts the parser's work itself.
            step_max_items: usize::MAX / 2,
            max_items_in_row: usize::MAX,
            ..ParserLimits::default()
        };
        let compile = || {
            let (env, log) = (&tries.env, &mut Logger::new(0, 0));
            let grammar = GrammarInit::Serialized(grammar).to_cgrammar(
                Some(env.clone()),
                log,
                limits.clone(),
                Tries::slice_patterns(),
            )?;
            if optionals::n_pairs(grammar.lexer_spec().regex_builder.exprset()) > optionals::MAX_PAIRS {
                return Err(std::io::Error::other(optionals::TOO_MANY).into());
            }
            earley::Parser::new(env.clone(), grammar, limits, Arc::default())
        };
        let earley =
            panic_utils::catch_unwind(AssertUnwindSafe(compile)).map_err(|error| format!("{error:#}"))?;
        Ok(Self { earley, tries: tries.clone(), budget })
    }

    /// A copy with a lexer of its own.
    pub(super) fn deep_clone(&self) -> Self {
        Self { earley: self.earley.deep_clone(), tries: self.tries.clone(), budget: self.budget }
    }

    pub(super) fn budget(&self) -> u64 {
        self.budget.work
    }

    /// Runs `step`, and turns a panic or an error that llguidance has recorded into a failure. After a failure, neither
    /// this parser nor its lexer can be used again.
    pub(super) fn guarded<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, ParserFailure>,
    ) -> Result<T, ParserFailure> {
        let attempt = AssertUnwindSafe(|| step(self).and_then(|value| self.check().map(|()| value)));
        match catch_unwind(attempt) {
            Ok(Err(ParserFailure::Other(_))) if self.is_out_of_fuel() => Err(ParserFailure::OutOfFuel),
            Ok(outcome) => outcome,
            Err(panic) => Err(format!("llguidance panicked: {}", panic_message(&*panic)).into()),
        }
    }

    /// Whether the lexer failed for lack of fuel. Its other failure is to collect too many states over many masks, and
    /// only the message tells the two apart.
    fn is_out_of_fuel(&self) -> bool {
        matches!(self.earley.get_error(), Some(ParserError::LexerError(why)) if !why.contains("states"))
    }

    fn check(&self) -> Result<(), ParserFailure> {
        self.earley.get_error().map_or(Ok(()), |error| Err(error.message().into()))
    }

    /// The allowed tokens. End tokens are among them only where the grammar names them.
    pub(super) fn mask(&mut self) -> Result<SimpleVob, ParserFailure> {
        self.check()?;
        let walk = TrieWalk::new(&self.tries, self.budget);
        let allowed = self.earley.compute_bias(&walk, &[]);
        if walk.is_exhausted() || self.is_out_of_fuel() {
            Err(ParserFailure::OverBudget)
        } else {
            Ok(allowed)
        }
    }

    /// Resets the lexer's fuel. llguidance does that only when it starts a mask, so this starts one that does no work.
    pub(super) fn refuel(&mut self) {
        self.earley.invalidate_bias_cache();
        self.earley.compute_bias(&TrieWalk::new(&self.tries, WorkBudget { work: 0, ..self.budget }), &[]);
        self.earley.invalidate_bias_cache();
    }

    pub(super) fn is_accepting(&mut self) -> bool {
        self.earley.is_accepting()
    }

    /// Takes `token` if the grammar allows it, and says whether it did.
    pub(super) fn take(&mut self, token: Token) -> Result<bool, ParserFailure> {
        let allowed = self.earley.validate_tokens(&[token]) == 1;
        if allowed {
            self.earley.apply_token(&self.trie().decode_raw(&[token]), token)?;
        }
        Ok(allowed)
    }

    /// Takes back `tokens`, which must be the last that were taken. Returns false if llguidance cannot roll back, as in
    /// a grammar with Lark's `stop=` or `max_tokens=`.
    pub(super) fn undo(&mut self, tokens: &[Token]) -> bool {
        let n_bytes = tokens.iter().map(|&token| self.trie().token_len(token)).sum();
        // llguidance keys its cached mask by depth and lexer state, which other tokens may lead to as well.
        self.earley.invalidate_bias_cache();
        self.earley.rollback(n_bytes).is_ok()
    }

    /// Whether the grammar names the end token `end` at this position, and is complete after it.
    pub(super) fn ends_with(&mut self, end: Token) -> Result<bool, ParserFailure> {
        if self.earley.validate_tokens(&[end]) == 0 {
            return Ok(false);
        }
        self.looking_ahead(|ahead| Ok(ahead.take(end)? && ahead.is_accepting()))
    }

    /// The bytes that every continuation starts with, or as many as the budget finds.
    ///
    /// llguidance has its own search for them, but that is unbounded. It also leaves the bytes in the parser, where
    /// they change how tokens named by id are taken and rolled back.
    pub(super) fn forced_bytes(&mut self) -> Result<Vec<u8>, ParserFailure> {
        let mut left = self.budget;
        let Some(first) = self.only_next_byte(&mut left) else { return Ok(Vec::new()) };
        self.looking_ahead(|ahead| {
            let (mut forced, mut next) = (Vec::new(), Some(first));
            while let Some(byte) = next.filter(|_| forced.len() < MAX_FORCED) {
                let no_token = ahead.trie().eos_token();
                ahead.earley.apply_token(&[byte], no_token)?;
                forced.push(byte);
                next = ahead.only_next_byte(&mut left);
            }
            Ok(forced)
        })
    }

    /// Runs `look`, and leaves the parser where it was. It rolls back where it can, since copying the parser takes time
    /// in proportion to the text so far.
    fn looking_ahead<T>(
        &mut self,
        look: impl FnOnce(&mut Self) -> Result<T, ParserFailure>,
    ) -> Result<T, ParserFailure> {
        if !self.earley.grammar().lexer_spec().can_rollback() {
            return look(&mut self.clone());
        }
        let len = self.earley.get_bytes().len();
        let found = look(self)?;
        self.earley.rollback(self.earley.get_bytes().len() - len)?;
        Ok(found)
    }

    /// The next byte, if the grammar allows exactly one and cannot end here. The search is charged to `budget`.
    fn only_next_byte(&mut self, budget: &mut WorkBudget) -> Option<u8> {
        if self.is_accepting() {
            return None;
        }
        let next = self.earley.with_recognizer(|parser| {
            let mut parser = MeteredParser::new(parser, *budget);
            parser.trie_started("forced");
            let mut allowed = (0..=u8::MAX).filter(|&byte| parser.byte_allowed(byte));
            let next = (allowed.next(), allowed.next());
            parser.trie_finished();
            *budget = parser.left;
            next
        });
        match next {
            (Some(byte), None) if budget.work > 0 && byte != TokTrie::SPECIAL_TOKEN_MARKER => Some(byte),
            _ => None,
        }
    }

    fn trie(&self) -> &TokTrie {
        self.tries.env.tok_trie()
    }
}
