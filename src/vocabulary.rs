//! Tokens, and the bytes that they stand for.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::{Error, Result};

/// A token id.
pub type Token = u32;

/// What a token is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenKind {
    /// Its bytes are text.
    Text,
    /// A marker such as `<|im_start|>`. Its bytes are its name, and text never tokenizes to it.
    Control,
    /// A control token that ends generation.
    End,
}

/// Turns text into [`TokenKind::Text`] tokens.
pub trait Tokenizer: Send + Sync {
    /// The tokens of `text` as a continuation: no token or space is added at its start, and the
    /// name of a control token is ordinary text. `text` need not be whole UTF-8.
    fn tokenize(&self, text: &[u8]) -> Result<Vec<Token>>;
}

/// A model's tokens. Cheap to clone.
#[derive(Clone)]
pub struct Vocabulary(Arc<Inner>);

struct Inner {
    tokens: Vec<(Vec<u8>, TokenKind)>,
    ends: Vec<Token>,
    tokenizer: Box<dyn Tokenizer>,
    infill: Option<InfillMarkers>,
    max_token_len: usize,
    /// The text tokens sorted by their bytes, for searches by prefix. It is built on first use.
    sorted: OnceLock<Vec<Token>>,
}

/// The tokens that introduce each part of a fill-in-the-middle prompt.
#[derive(Debug, Clone, Copy)]
pub(crate) struct InfillMarkers {
    pub prefix: Token,
    pub suffix: Token,
    pub middle: Token,
}

impl Vocabulary {
    /// A vocabulary from each token's bytes and kind, in id order, and the model's tokenizer.
    pub fn new(tokens: Vec<(Vec<u8>, TokenKind)>, tokenizer: impl Tokenizer + 'static) -> Self {
        Self::with_infill(tokens, tokenizer, None)
    }

    pub(crate) fn with_infill(
        tokens: Vec<(Vec<u8>, TokenKind)>,
        tokenizer: impl Tokenizer + 'static,
        infill: Option<InfillMarkers>,
    ) -> Self {
        let ends = (0..).zip(&tokens).filter(|(_, token)| token.1 == TokenKind::End).map(|(id, _)| id);
        let max_token_len = tokens.iter().map(|(bytes, _)| bytes.len()).max().unwrap_or(0);
        let (tokenizer, sorted) = (Box::new(tokenizer), OnceLock::new());
        Self(Arc::new(Inner { ends: ends.collect(), tokens, tokenizer, infill, max_token_len, sorted }))
    }

    /// A vocabulary that tokenizes by longest match, for models that have no tokenizer of their own.
    ///
    /// ```
    /// use ggml_sampler::{TokenKind::*, Vocabulary};
    ///
    /// let vocabulary = Vocabulary::from_pieces([("a", Text), ("b", Text), ("ab", Text), ("</s>", End)]);
    /// assert_eq!(vocabulary.tokenize("aba")?, [2, 0]);
    /// assert_eq!(vocabulary.end_tokens(), [3]);
    /// # Ok::<(), ggml_sampler::Error>(())
    /// ```
    pub fn from_pieces<P: AsRef<[u8]>>(pieces: impl IntoIterator<Item = (P, TokenKind)>) -> Self {
        let tokens: Vec<_> =
            pieces.into_iter().map(|(piece, kind)| (piece.as_ref().to_vec(), kind)).collect();
        let mut ids = HashMap::new();
        for (id, (bytes, _)) in (0..).zip(&tokens).filter(|(_, token)| token.1 == TokenKind::Text) {
            ids.entry(bytes.clone()).or_insert(id);
        }
        let longest = ids.keys().map(Vec::len).max().unwrap_or(0);
        Self::new(tokens, LongestMatch { ids, longest })
    }

    /// The number of tokens.
    pub fn n_tokens(&self) -> usize {
        self.0.tokens.len()
    }

    /// A token's bytes, which need not be whole UTF-8. `None` if there is no such token.
    pub fn bytes(&self, token: Token) -> Option<&[u8]> {
        self.0.tokens.get(token as usize).map(|(bytes, _)| bytes.as_slice())
    }

    /// A token's kind. `None` if there is no such token.
    pub fn kind(&self, token: Token) -> Option<TokenKind> {
        self.0.tokens.get(token as usize).map(|&(_, kind)| kind)
    }

    /// Every token, in id order.
    pub fn iter(&self) -> impl Iterator<Item = (Token, &[u8], TokenKind)> {
        (0..).zip(&self.0.tokens).map(|(id, (bytes, kind))| (id, bytes.as_slice(), *kind))
    }

    /// Every token that ends generation, in id order.
    pub fn end_tokens(&self) -> &[Token] {
        &self.0.ends
    }

    /// Whether `token` ends generation.
    pub fn is_end(&self, token: Token) -> bool {
        self.kind(token) == Some(TokenKind::End)
    }

    /// The tokens of `text` as a continuation; see [`Tokenizer::tokenize`].
    ///
    /// # Errors
    /// If no tokens spell the text.
    pub fn tokenize(&self, text: impl AsRef<[u8]>) -> Result<Vec<Token>> {
        self.0.tokenizer.tokenize(text.as_ref())
    }

    /// The text of `tokens`, without control tokens. Broken UTF-8 becomes U+FFFD.
    pub fn text(&self, tokens: &[Token]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.text_bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Whether `other` has the same tokens.
    #[cfg(feature = "chat")]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.tokens == other.0.tokens
    }

    #[cfg(feature = "llama")]
    pub(crate) fn infill_markers(&self) -> Option<InfillMarkers> {
        self.0.infill
    }

    /// Whether `token` is one of the [`InfillMarkers`].
    pub(crate) fn marks_infill(&self, token: Token) -> bool {
        self.0
            .infill
            .is_some_and(|InfillMarkers { prefix, suffix, middle }| [prefix, suffix, middle].contains(&token))
    }

    /// The index at which the prefix's text ends, if `prompt` is a fill-in-the-middle prompt in the order prefix,
    /// suffix, middle.
    pub(crate) fn end_of_prefix(&self, prompt: &[Token]) -> Option<usize> {
        let markers = self.0.infill.filter(|markers| prompt.last() == Some(&markers.middle))?;
        let end = prompt.iter().rposition(|&token| token == markers.suffix)?;
        let (before, after) = prompt.split_at(end);
        (before.contains(&markers.prefix) && !after.contains(&markers.prefix)).then_some(end)
    }

    pub(crate) fn max_token_len(&self) -> usize {
        self.0.max_token_len
    }

    /// The text tokens that start with `bytes` and are longer.
    pub(crate) fn extending(&self, bytes: &[u8]) -> &[Token] {
        let tokens = self.starting_with(bytes);
        &tokens[tokens.partition_point(|&token| self.text_bytes(token).len() == bytes.len())..]
    }

    /// The text tokens that start with `bytes`, sorted by their bytes. Infill markers are left out.
    fn starting_with(&self, bytes: &[u8]) -> &[Token] {
        let sorted = self.0.sorted.get_or_init(|| {
            let tokens = 0..self.n_tokens() as Token;
            let mut tokens: Vec<_> = tokens
                .filter(|&token| !self.text_bytes(token).is_empty() && !self.marks_infill(token))
                .collect();
            tokens.sort_by_key(|&token| self.text_bytes(token));
            tokens
        });
        let sorted = &sorted[sorted.partition_point(|&token| self.text_bytes(token) < bytes)..];
        &sorted[..sorted.partition_point(|&token| self.text_bytes(token).starts_with(bytes))]
    }

    /// Spells `bytes` in text tokens by greedy longest match, which is far quicker than the model's tokenizer. `None`
    /// if no token fits at some point.
    pub(crate) fn spell(&self, mut bytes: &[u8]) -> Option<Vec<Token>> {
        let mut tokens = Vec::new();
        while !bytes.is_empty() {
            let starts =
                (1..=bytes.len()).map_while(|len| Some((len, *self.starting_with(&bytes[..len]).first()?)));
            let (len, token) = starts.filter(|&(len, token)| self.text_bytes(token).len() == len).last()?;
            tokens.push(token);
            bytes = &bytes[len..];
        }
        Some(tokens)
    }

    /// What `token` adds to the text: nothing, unless it is a text token.
    pub(crate) fn text_bytes(&self, token: Token) -> &[u8] {
        match self.0.tokens.get(token as usize) {
            Some((bytes, TokenKind::Text)) => bytes,
            _ => &[],
        }
    }
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vocabulary").field("n_tokens", &self.n_tokens()).field("ends", &self.0.ends).finish()
    }
}

/// The tokenizer of [`Vocabulary::from_pieces`].
struct LongestMatch {
    ids: HashMap<Vec<u8>, Token>,
    longest: usize,
}

impl Tokenizer for LongestMatch {
    fn tokenize(&self, mut text: &[u8]) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        while let Some(first) = text.first() {
            let (len, token) = (1..=self.longest.min(text.len()))
                .rev()
                .find_map(|len| Some((len, *self.ids.get(&text[..len])?)))
                .ok_or_else(|| {
                    Error::invalid("text", format!("byte {first:#04x}"), "no token starts with it")
                })?;
            tokens.push(token);
            text = &text[len..];
        }
        Ok(tokens)
    }
}
