//! Finds the allowed tokens by walking the vocabulary's trie, within a budget of work.
//!
//! The Earley parser adds a *row* of *items* for each lexeme. llguidance's own walk limits the number of items, but the
//! time for a row grows with the square or the cube of its items. So an ambiguous grammar can take seconds without
//! reaching that limit. This walk estimates the time instead.

use std::sync::atomic::{AtomicBool, Ordering};

use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{Recognizer, SimpleVob, TokEnv, TokTrie};

use crate::{Token, Vocabulary};

// One unit of work is one byte that the lexer tries. These rates convert other operations by the time that they take.
pub(super) const WORK_PER_LEXER_FUEL: u64 = 10;
const WORK_PER_ROW: u64 = 40;
const WORK_PER_ITEM: u64 = 2;
const ITEM_PAIRS_PER_WORK: u64 = 8;
const ITEM_TRIPLES_PER_WORK: u64 = 48;
/// A row of up to this many items is not charged for its triples.
const SMALL_ROW_ITEMS: u64 = 16;

/// For each [`TokenSlice`], the most characters that its tokens have. The largest slice comes first.
const SLICES: [Option<usize>; 3] = [None, Some(30), Some(10)];
/// The lexer's fuel for deciding whether it accepts every token of a slice.
const SLICE_FUEL: u64 = 1000;

/// A set of tokens that need no escape in JSON. Where the lexer accepts any such text, as it does inside a string, they
/// are all allowed at once and only the other tokens are walked.
struct TokenSlice {
    tokens: SimpleVob,
    /// The trie of the tokens that are not in the slice.
    others: TokTrie,
}

/// The trie of a whole vocabulary, and those of its slices.
pub(super) struct Tries {
    pub env: TokEnv,
    slices: Vec<TokenSlice>,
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
            TokenSlice { others: trie.filter(&tokens.negated()), tokens }
        };
        Self { slices: SLICES.map(slice).into(), env }
    }

    /// A regular expression for each slice. The lexer is compiled with these, and knows a slice by its index.
    pub(super) fn slice_patterns() -> Vec<String> {
        let most = |most: Option<usize>| most.map(|most| most.to_string()).unwrap_or_default();
        SLICES.map(|limit| format!(r#"[^"\\\x00-\x1F\x7F]{{1,{}}}"#, most(limit))).into()
    }
}

/// How much work a step may take.
#[derive(Clone, Copy)]
pub(super) struct WorkBudget {
    pub work: u64,
    /// Whether one stretch of text may be split into the same parts in several ways. JSON's cannot.
    pub may_be_ambiguous: bool,
}

/// The walk for one mask, which llguidance calls in place of its own.
pub(super) struct TrieWalk<'a> {
    tries: &'a Tries,
    budget: WorkBudget,
    exhausted: AtomicBool,
}

impl<'a> TrieWalk<'a> {
    pub(super) fn new(tries: &'a Tries, budget: WorkBudget) -> Self {
        Self { tries, budget, exhausted: AtomicBool::new(false) }
    }

    /// Whether the walk ran out of budget, so that the mask lacks tokens that should be allowed.
    pub(super) fn is_exhausted(&self) -> bool {
        self.exhausted.load(Ordering::Relaxed)
    }
}

impl BiasComputer for TrieWalk<'_> {
    fn compute_bias(&self, parser: &mut ParserRecognizer<'_>, start: &[u8]) -> SimpleVob {
        let state = parser.lexer_state();
        let is_accepted_whole = |&(i, _): &(usize, &TokenSlice)| {
            let lexer = parser.lexer_mut();
            lexer.subsume_possible(state) && lexer.check_subsume(state, i, SLICE_FUEL, None).unwrap_or(false)
        };
        let (mut allowed, trie) = match self.tries.slices.iter().enumerate().find(is_accepted_whole) {
            Some((_, slice)) => (slice.tokens.clone(), &slice.others),
            None => (self.trie().alloc_token_set(), self.trie()),
        };
        let mut metered = MeteredParser::new(parser, self.budget);
        trie.add_bias(&mut metered, &mut allowed, start);
        self.exhausted.store(metered.is_exhausted(), Ordering::Relaxed);
        allowed
    }

    fn trie(&self) -> &TokTrie {
        self.tries.env.tok_trie()
    }
}

/// A parser that refuses every byte once it has used up its budget of work.
pub(super) struct MeteredParser<'a, 'p> {
    parser: &'a mut ParserRecognizer<'p>,
    pub left: WorkBudget,
    /// How many items the parser had made in all, after the previous byte.
    n_items: usize,
}

impl<'a, 'p> MeteredParser<'a, 'p> {
    pub(super) fn new(parser: &'a mut ParserRecognizer<'p>, budget: WorkBudget) -> Self {
        Self { n_items: parser.stats_mut().all_items, parser, left: budget }
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.left.work == 0
    }

    /// The work that a new row of `n_items` took.
    fn work_for_row(&self, n_items: u64) -> u64 {
        let pairs = n_items.saturating_pow(2);
        let mut work = WORK_PER_ROW + n_items * WORK_PER_ITEM + pairs / ITEM_PAIRS_PER_WORK;
        if self.left.may_be_ambiguous && n_items > SMALL_ROW_ITEMS {
            // Items that wait for the same lexeme mostly differ in where they began, so items per lexeme estimates the
            // number of starting positions. Each position completes items of every other, and each completed item is
            // looked for in the whole row.
            let n_lexemes = self.parser.lexer().possible_lexemes(self.parser.lexer_state()).iter().count();
            work += pairs.saturating_mul(n_items / (n_lexemes as u64).max(1)) / ITEM_TRIPLES_PER_WORK;
        }
        work
    }
}

impl Recognizer for MeteredParser<'_, '_> {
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
