//! llguidance's parser, token by token, with a budget for each step.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::ParserError;
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};
use llguidance::{Logger, earley, panic_utils};

use super::optionals;
use super::walk::{Budget, Metered, Tries, WORK_PER_LEXER_FUEL, Walk};
use crate::Token;
use crate::error::panic_message;

/// Forced bytes found per call. A grammar may force text without end.
const MAX_FORCED: usize = 1024;
/// The lexer's fuel while a grammar is compiled: a second or two, on the caller's thread.
const COMPILE_FUEL: u64 = 20_000_000;

/// Why a step failed.
pub(super) enum Fault {
    OverBudget,
    /// The lexer has no fuel, of which earlier steps may have used the most.
    Dry,
    Other(String),
}

impl<E: std::fmt::Display> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Other(error.to_string())
    }
}

/// Clones share one lexer, whose automaton grows as they need it.
#[derive(Clone)]
pub(super) struct Parser {
    earley: earley::Parser,
    tries: Arc<Tries>,
    budget: Budget,
}

impl Parser {
    pub(super) fn compile(
        grammar: TopLevelGrammar,
        tries: &Arc<Tries>,
        budget: Budget,
    ) -> Result<Self, String> {
        let limits = ParserLimits {
            initial_lexer_fuel: COMPILE_FUEL,
            step_lexer_fuel: budget.work.div_ceil(WORK_PER_LEXER_FUEL),
            // The walk counts the parser's work itself.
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
                Tries::lexemes(),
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

    /// Runs `step`. After a failure, neither this parser nor its lexer is of any use.
    pub(super) fn guarded<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let attempt = AssertUnwindSafe(|| step(self).and_then(|value| self.check().map(|()| value)));
        match catch_unwind(attempt) {
            Ok(Err(Fault::Other(_))) if self.is_dry() => Err(Fault::Dry),
            Ok(outcome) => outcome,
            Err(panic) => Err(format!("llguidance panicked: {}", panic_message(&*panic)).into()),
        }
    }

    /// Fuel is for one mask. The other way for a lexer to fail is to fill up with states over many.
    fn is_dry(&self) -> bool {
        matches!(self.earley.get_error(), Some(ParserError::LexerError(why)) if !why.contains("states"))
    }

    fn check(&self) -> Result<(), Fault> {
        self.earley.get_error().map_or(Ok(()), |error| Err(error.message().into()))
    }

    /// The allowed tokens. End tokens are among them only where the grammar names them.
    pub(super) fn mask(&mut self) -> Result<SimpleVob, Fault> {
        self.check()?;
        let walk = Walk::new(&self.tries, self.budget);
        let allowed = self.earley.compute_bias(&walk, &[]);
        if walk.is_exhausted() || self.is_dry() { Err(Fault::OverBudget) } else { Ok(allowed) }
    }

    /// Gives the lexer the fuel for a mask, which llguidance does only when it starts one.
    pub(super) fn refuel(&mut self) {
        self.earley.invalidate_bias_cache();
        self.earley.compute_bias(&Walk::new(&self.tries, Budget { work: 0, ..self.budget }), &[]);
        self.earley.invalidate_bias_cache();
    }

    pub(super) fn is_accepting(&mut self) -> bool {
        self.earley.is_accepting()
    }

    /// Takes `token` if the grammar allows it, and says whether it did.
    pub(super) fn take(&mut self, token: Token) -> Result<bool, Fault> {
        let allowed = self.earley.validate_tokens(&[token]) == 1;
        if allowed {
            self.earley.apply_token(&self.trie().decode_raw(&[token]), token)?;
        }
        Ok(allowed)
    }

    /// Takes `tokens` back. False if it cannot, as under Lark's `stop=` and `max_tokens=`.
    pub(super) fn undo(&mut self, tokens: &[Token]) -> bool {
        let n_bytes = tokens.iter().map(|&token| self.trie().token_len(token)).sum();
        // The cached mask is keyed by depth and lexer state, which another branch may share.
        self.earley.invalidate_bias_cache();
        self.earley.rollback(n_bytes).is_ok()
    }

    /// Whether the grammar names the end token `end` here, as its last.
    pub(super) fn ends_with(&mut self, end: Token) -> Result<bool, Fault> {
        if self.earley.validate_tokens(&[end]) == 0 {
            return Ok(false);
        }
        self.looking_ahead(|ahead| Ok(ahead.take(end)? && ahead.is_accepting()))
    }

    /// The bytes that every continuation starts with, or as many as the budget finds.
    // llguidance's own search is unbounded, and leaves the bytes in the parser, where they change
    // how tokens named by id are taken and rolled back.
    pub(super) fn forced_bytes(&mut self) -> Result<Vec<u8>, Fault> {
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

    /// Runs `look`, and leaves the parser where it was. A copy would cost as much as the text is long.
    fn looking_ahead<T>(&mut self, look: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Result<T, Fault> {
        if !self.earley.grammar().lexer_spec().can_rollback() {
            return look(&mut self.clone());
        }
        let len = self.earley.get_bytes().len();
        let found = look(self)?;
        self.earley.rollback(self.earley.get_bytes().len() - len)?;
        Ok(found)
    }

    fn only_next_byte(&mut self, budget: &mut Budget) -> Option<u8> {
        if self.is_accepting() {
            return None;
        }
        let next = self.earley.with_recognizer(|parser| {
            let mut parser = Metered::new(parser, *budget);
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
