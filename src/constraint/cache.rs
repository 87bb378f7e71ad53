//! Compiles grammars, and keeps the most recently used.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::{fmt, panic, thread};

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use parking_lot::Mutex;

use super::gbnf::LexemeSize;
use super::matcher::{CompiledGrammar, Matcher};
use super::parser::{Parser, ParserFailure};
use super::walk::{Tries, WorkBudget};
use super::{ConstraintError, Grammar, GrammarError};
use crate::{Error, Result, Token, TokenKind, Vocabulary};

/// The default budget of a mask is this much work for each token of the vocabulary, and at least the minimum.
const DEFAULT_WORK_PER_TOKEN: u64 = 400;
const MIN_DEFAULT_WORK: u64 = 20_000_000;

/// The stack of the thread that compiles a grammar: a base, and more for each byte of the source.
const BASE_STACK_BYTES: usize = 8 << 20;
const STACK_BYTES_PER_SOURCE_BYTE: usize = 1024;

/// The most characters that are kept of each line of llguidance's error messages.
const MAX_LINE_CHARS: usize = 200;

/// Compiles grammars for one vocabulary, and keeps the most recently used.
///
/// It is `Send + Sync`, and holds no lock while it compiles, so a server compiles on the threads
/// that take requests and never stalls the one that decodes.
///
/// ```
/// use ggml_sampler::constraint::{Constraint, Grammar, GrammarCache};
/// use ggml_sampler::{TokenKind::*, Vocabulary};
///
/// let vocabulary = Vocabulary::from_pieces([("yes", Text), ("no", Text), ("?", Text), ("</s>", End)]);
/// let cache = GrammarCache::new(&vocabulary, 16)?;
/// let mut matcher = cache.checkout(&Grammar::choice(["yes", "no"])?)?;
///
/// let mut mask = [0];
/// matcher.fill_mask(&mut mask)?;
/// assert_eq!(mask, [0b0011]);
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
pub struct GrammarCache {
    vocabulary: Vocabulary,
    tries: Arc<Tries>,
    mask_budget: u64,
    capacity: usize,
    /// The least recently used comes first.
    entries: Mutex<Vec<(Grammar, Arc<CompiledGrammar>)>>,
}

impl GrammarCache {
    /// A cache of up to `capacity` grammars; 0 keeps none. This indexes the vocabulary, so do it once
    /// per model.
    ///
    /// # Errors
    /// If the vocabulary has no end token, since no output could then finish.
    pub fn new(vocabulary: &Vocabulary, capacity: usize) -> Result<Self> {
        let refuse = |rule: &dyn fmt::Display| {
            Error::invalid("vocabulary", format!("{} tokens", vocabulary.n_tokens()), rule)
        };
        if vocabulary.end_tokens().is_empty() {
            return Err(refuse(&"a grammar needs an end token to finish with"));
        }
        let index = || Ok(Tries::new(token_env(vocabulary), vocabulary));
        let tries = llguidance::panic_utils::catch_unwind(panic::AssertUnwindSafe(index))
            .map_err(|error| refuse(&error))?;
        Ok(Self {
            vocabulary: vocabulary.clone(),
            tries: Arc::new(tries),
            mask_budget: (DEFAULT_WORK_PER_TOKEN * vocabulary.n_tokens() as u64).max(MIN_DEFAULT_WORK),
            capacity,
            entries: Mutex::default(),
        })
    }

    /// Limits the work for one mask, and so the time for which one request can hold up a batch.
    ///
    /// A unit is a byte that the lexer tries, or about 10 ns. The default is 400 for each token of the
    /// vocabulary, and at least 20 million. A mask that needs more fails with [`ConstraintError::OverBudget`].
    #[must_use]
    pub fn mask_budget(self, work: NonZeroU64) -> Self {
        Self { mask_budget: work.get(), entries: Mutex::default(), ..self }
    }

    /// A constraint at the start of `grammar`, which is compiled unless it is cached.
    ///
    /// Dropping the matcher returns its lexer to the cache, so the next checkout reuses the automaton that was built so
    /// far. A lexer that has failed is discarded, so nothing a request does can harm the next.
    ///
    /// # Errors
    /// [`Error::Grammar`] if the grammar does not compile, or its first mask is over the budget.
    pub fn checkout(&self, grammar: &Grammar) -> Result<Matcher> {
        let cached = touch(&mut self.entries.lock(), grammar);
        let compiled = match cached {
            Some(compiled) => compiled,
            None => self.insert(grammar, CompiledGrammar::new(&self.vocabulary, self.compile(grammar)?)),
        };
        Ok(Matcher::new(compiled))
    }

    /// Whether `grammar` is cached, so that a checkout would not compile.
    pub fn contains(&self, grammar: &Grammar) -> bool {
        self.entries.lock().iter().any(|(cached, _)| cached == grammar)
    }

    #[cfg(feature = "chat")]
    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    fn insert(&self, grammar: &Grammar, compiled: CompiledGrammar) -> Arc<CompiledGrammar> {
        let mut entries = self.entries.lock();
        // Another thread may have compiled the same grammar meanwhile.
        touch(&mut entries, grammar).unwrap_or_else(|| {
            let compiled = Arc::new(compiled);
            entries.push((grammar.clone(), compiled.clone()));
            if entries.len() > self.capacity {
                entries.remove(0);
            }
            compiled
        })
    }

    /// Compiles `grammar` on a thread with a large enough stack, and checks that its first mask is within the budget.
    fn compile(&self, grammar: &Grammar) -> Result<Parser, GrammarError> {
        let failed = |error: &dyn fmt::Display| GrammarError::Compile(abridge(&error.to_string()));
        let budget = WorkBudget { work: self.mask_budget, may_be_ambiguous: grammar.may_be_ambiguous() };
        let compile = || {
            let create = |lexeme_size| {
                Ok(Parser::compile(grammar.lower(&self.vocabulary, lexeme_size)?, &self.tries, budget))
            };
            let parser = match create(LexemeSize::Largest)? {
                // llguidance's regex engine panics on some choices that match one string in two ways. Lexemes of one
                // character have no such choices.
                Err(error) if error.starts_with("panic") => create(LexemeSize::Characters)?,
                parser => parser,
            };
            let mut parser = parser.map_err(|error| failed(&error))?;
            match parser.guarded(Parser::mask) {
                Ok(_) => Ok(parser),
                Err(ParserFailure::OverBudget | ParserFailure::OutOfFuel) => {
                    Err(failed(&ConstraintError::OverBudget(self.mask_budget)))
                }
                Err(ParserFailure::Other(reason)) => Err(failed(&reason)),
            }
        };
        // llguidance recurses along rule references, so the stack it needs grows with the source.
        let stack =
            BASE_STACK_BYTES + STACK_BYTES_PER_SOURCE_BYTE * grammar.n_bytes().min(Grammar::MAX_BYTES);
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("grammar".into()).stack_size(stack);
            let compiler = builder.spawn_scoped(scope, compile).map_err(|error| failed(&error))?;
            compiler.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }
}

impl fmt::Debug for GrammarCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.entries.lock().len();
        f.debug_struct("GrammarCache").field("len", &len).field("capacity", &self.capacity).finish()
    }
}

/// Shortens an error message of llguidance, which may end in a backtrace and quotes a faulty line in full, however
/// long.
fn abridge(message: &str) -> String {
    let message = message.split("<backtrace>").next().unwrap_or(message);
    let lines = message.trim_end().lines().map(|line| match line.char_indices().nth(MAX_LINE_CHARS) {
        Some((end, _)) => format!("{}…", line[..end].trim_end()),
        None => line.to_owned(),
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// Finds a grammar, and marks it as the most recently used.
fn touch(entries: &mut [(Grammar, Arc<CompiledGrammar>)], grammar: &Grammar) -> Option<Arc<CompiledGrammar>> {
    let at = entries.iter().rposition(|(cached, _)| cached == grammar)?;
    entries[at..].rotate_left(1);
    entries.last().map(|(_, compiled)| compiled.clone())
}

/// Converts the vocabulary to llguidance's form.
///
/// llguidance is given an extra end token that no model has. The real end tokens are then ordinary control tokens that
/// a grammar can name, and the matcher decides when they are allowed. llguidance gets no canonical tokenizer, so a mask
/// allows every way to split forced text into tokens.
fn token_env(vocabulary: &Vocabulary) -> TokEnv {
    let control = |name: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], name].concat();
    let mut words: Vec<_> = vocabulary
        .iter()
        .map(|(_, bytes, kind)| if kind == TokenKind::Text { bytes.to_vec() } else { control(bytes) })
        .collect();
    let end = words.len() as Token;
    words.push(control(b"< end of grammar >"));
    Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)))
}
