//! Finds the allowed tokens by walking the vocabulary's trie, within a budget of work.
//!
//! llguidance's own walk counts the parser's items, but the time for a row of them grows with the
//! square of their number, or its cube. An ambiguous grammar can so take seconds without reaching its limit.

use std::sync::atomic::{AtomicBool, Ordering};

use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{Recognizer, SimpleVob, TokEnv, TokTrie};

use crate::{Token, Vocabulary};

/// Work is counted in bytes that the lexer tries, and other steps as what they take in time.
pub(super) const WORK_PER_LEXER_FUEL: u64 = 10;
const WORK_PER_ROW: u64 = 40;
const WORK_PER_ITEM: u64 = 2;
const ITEM_PAIRS_PER_WORK: u64 = 8;
const ITEM_TRIPLES_PER_WORK: u64 = 48;

/// The most characters in the tokens of each [`Slice`], widest first.
const SLICES: [Option<usize>; 3] = [None, Some(30), Some(10)];
/// The lexer's fuel for deciding whether it takes a whole slice.
const SLICE_FUEL: u64 = 1000;

/// Tokens that need no escape in JSON. Inside a string, all are allowed at once without a walk.
struct Slice {
    tokens: SimpleVob,
    others: TokTrie,
}

/// A vocabulary, ready to be walked.
pub(super) struct Tries {
    pub env: TokEnv,
    slices: Vec<Slice>,
}

impl Tries {
    pub(super) fn new(env: TokEnv, vocabulary: &Vocabulary) -> Self {
        let trie = env.tok_trie();
        let is_plain = |c| !matches!(c, '"' | '\\' | '\0'..='\x1f' | '\x7f');
        let plain_length = |token| {
            let text = str::from_utf8(trie.token(token)).ok().filter(|text| text.chars().all(is_plain))?;
            Some(text.chars().count())
        };
        let slice = |most: Option<usize>| {
            let mut tokens = trie.alloc_token_set();
            let fits =
                |&token: &Token| plain_length(token).is_some_and(|n| (1..=most.unwrap_or(n)).contains(&n));
            (0..vocabulary.n_tokens() as Token).filter(fits).for_each(|token| tokens.allow_token(token));
            Slice { others: trie.filter(&tokens.negated()), tokens }
        };
        Self { slices: SLICES.map(slice).into(), env }
    }

    /// The slices as the lexer must know them.
    pub(super) fn lexemes() -> Vec<String> {
        let most = |most: Option<usize>| most.map(|most| most.to_string()).unwrap_or_default();
        SLICES.map(|limit| format!(r#"[^"\\\x00-\x1F\x7F]{{1,{}}}"#, most(limit))).into()
    }
}

/// How much work a step may take.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub work: u64,
    /// Whether one stretch of text may be split into the same parts in several ways. JSON's cannot.
    pub may_be_ambiguous: bool,
}

/// One mask's walk.
pub(super) struct Walk<'a> {
    tries: &'a Tries,
    budget: Budget,
    exhausted: AtomicBool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(tries: &'a Tries, budget: Budget) -> Self {
        Self { tries, budget, exhausted: AtomicBool::new(false) }
    }

    /// Whether it stopped early, so that its tokens are too few.
    pub(super) fn is_exhausted(&self) -> bool {
        self.exhausted.load(Ordering::Relaxed)
    }
}

impl BiasComputer for Walk<'_> {
    fn compute_bias(&self, parser: &mut ParserRecognizer<'_>, start: &[u8]) -> SimpleVob {
        let state = parser.lexer_state();
        let takes = |&(i, _): &(usize, &Slice)| {
            let lexer = parser.lexer_mut();
            lexer.subsume_possible(state) && lexer.check_subsume(state, i, SLICE_FUEL, None).unwrap_or(false)
        };
        let (mut allowed, trie) = match self.tries.slices.iter().enumerate().find(takes) {
            Some((_, slice)) => (slice.tokens.clone(), &slice.others),
            None => (self.trie().alloc_token_set(), self.trie()),
        };
        let mut metered = Metered::new(parser, self.budget);
        trie.add_bias(&mut metered, &mut allowed, start);
        self.exhausted.store(metered.is_exhausted(), Ordering::Relaxed);
        allowed
    }

    fn trie(&self) -> &TokTrie {
        self.tries.env.tok_trie()
    }
}

/// A parser that takes no more bytes once it has done its budget of work.
pub(super) struct Metered<'a, 'p> {
    parser: &'a mut ParserRecognizer<'p>,
    pub left: Budget,
    n_items: usize,
}

impl<'a, 'p> Metered<'a, 'p> {
    pub(super) fn new(parser: &'a mut ParserRecognizer<'p>, budget: Budget) -> Self {
        Self { n_items: parser.stats_mut().all_items, parser, left: budget }
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.left.work == 0
    }

    /// The work that a new row of `n_items` took.
    fn work_for_row(&self, n_items: u64) -> u64 {
        let pairs = n_items.saturating_pow(2);
        let mut work = WORK_PER_ROW + n_items * WORK_PER_ITEM + pairs / ITEM_PAIRS_PER_WORK;
        if self.left.may_be_ambiguous && n_items > 16 {
            // Items that wait for the same lexeme mostly differ in where they began. Each such place
            // completes items of every other, and each of those is looked for in the whole row.
            let n_lexemes = self.parser.lexer().possible_lexemes(self.parser.lexer_state()).iter().count();
            work += pairs.saturating_mul(n_items / (n_lexemes as u64).max(1)) / ITEM_TRIPLES_PER_WORK;
        }
        work
    }
}

impl Recognizer for Metered<'_, '_> {
    #[inline(always)]
    fn try_push_byte(&mut self, byte: u8) -> bool {
        if self.is_exhausted() {
            return false;
        }
        let taken = self.parser.try_push_byte(byte);
        let n_items = self.parser.stats_mut().all_items;
        let work = match (n_items - self.n_items) as u64 {
            0 => 1,
            n_new => self.work_for_row(n_new),
        };
        (self.n_items, self.left.work) = (n_items, self.left.work.saturating_sub(work));
        taken
    }

    #[inline(always)]
    fn pop_bytes(&mut self, n: usize) {
        self.parser.pop_bytes(n);
    }

    fn collapse(&mut self) {}

    fn trie_started(&mut self, label: &str) {
        self.parser.trie_started(label);
    }

    fn trie_finished(&mut self) {
        self.parser.trie_finished();
    }
}
