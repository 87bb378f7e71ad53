//! Small vocabularies, and masks as lists of pieces.

use ggml_sampler::constraint::{Constraint, Grammar, GrammarCache, MaskState, Matcher};
use ggml_sampler::{Token, TokenKind, Vocabulary};

pub const END: &str = "</s>";

/// A vocabulary of `pieces` and then [`END`]. A piece such as `<x>` is a control token.
pub struct Toy {
    pub vocabulary: Vocabulary,
    pub cache: GrammarCache,
}

impl Toy {
    pub fn new(pieces: &[&str]) -> Self {
        Self::of(pieces.iter().map(|piece| piece.as_bytes().to_vec()))
    }

    /// Every byte as the token of that id, and then `pieces`.
    pub fn bytes(pieces: &[&str]) -> Self {
        Self::of((0..=255).map(|byte| vec![byte]).chain(pieces.iter().map(|piece| piece.as_bytes().to_vec())))
    }

    fn of(pieces: impl Iterator<Item = Vec<u8>>) -> Self {
        let pieces = pieces.map(|piece| match piece[..] {
            [b'<', .., b'>'] => (piece, TokenKind::Control),
            _ => (piece, TokenKind::Text),
        });
        let vocabulary = Vocabulary::from_pieces(pieces.chain([(END.into(), TokenKind::End)]));
        Self { cache: GrammarCache::new(&vocabulary, 4).unwrap(), vocabulary }
    }

    pub fn id(&self, piece: &str) -> Token {
        self.vocabulary.iter().find(|token| token.1 == piece.as_bytes()).expect(piece).0
    }

    pub fn ids(&self, pieces: &[&str]) -> Vec<Token> {
        pieces.iter().map(|piece| self.id(piece)).collect()
    }

    pub fn matcher(&self, grammar: ggml_sampler::Result<Grammar>) -> Matcher {
        self.cache.checkout(&grammar.unwrap()).unwrap()
    }

    pub fn take(&self, constraint: &mut dyn Constraint, pieces: &[&str]) {
        self.ids(pieces).into_iter().for_each(|token| constraint.advance(token).unwrap());
    }

    pub fn allowed(&self, constraint: &mut dyn Constraint) -> Vec<String> {
        let piece = |token| String::from_utf8_lossy(self.vocabulary.bytes(token).unwrap()).into_owned();
        allowed(constraint, &self.vocabulary).into_iter().map(piece).collect()
    }

    /// Whether `text` is in the language.
    pub fn accepts(&self, matcher: &Matcher, text: &str) -> bool {
        let mut matcher = matcher.clone();
        let mut tokens = self.vocabulary.tokenize(text).unwrap().into_iter().chain([self.id(END)]);
        tokens.all(|token| matcher.advance(token).is_ok())
    }
}

/// The tokens allowed next. The mask starts out dirty, and is longer than the vocabulary.
pub fn allowed(constraint: &mut dyn Constraint, vocabulary: &Vocabulary) -> Vec<Token> {
    let mut mask = vec![0xdead_beef_u32; vocabulary.n_tokens() / 32 + 3];
    match constraint.fill_mask(&mut mask).unwrap() {
        MaskState::Constrained => {
            (0..mask.len() as Token * 32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
        }
        MaskState::Unconstrained => (0..vocabulary.n_tokens() as Token).collect(),
        MaskState::Terminated => Vec::new(),
    }
}

/// Seeded, so that a failure repeats.
pub fn cases(cases: u32) -> proptest::test_runner::Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |n| n.parse().unwrap());
    let rng_seed = proptest::test_runner::RngSeed::Fixed(6);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
