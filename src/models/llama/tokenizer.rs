//! llama.cpp's tokenizer, guarded against stack overflows and aborts, and the [`Vocabulary`] that is built from it.

use std::ffi::CStr;
use std::sync::Arc;
use std::{panic, thread};

use ggml_sys as sys;
use smallvec::{SmallVec, smallvec};

use super::model::OwnedModel;
use crate::vocabulary::InfillMarkers;
use crate::{Error, Result, Token, TokenKind, Tokenizer, Vocabulary};

bitflags::bitflags! {
    /// Options for [`Model::tokenize_with`](super::Model::tokenize_with), named as in llama.cpp.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct TokenizeFlags: u32 {
        /// Add the start and end tokens that the model asks for.
        const ADD_SPECIAL = 1;
        /// Turn names such as `<|im_start|>` into control tokens. Not for text from a user.
        const PARSE_SPECIAL = 2;
    }
}

/// The longest stretch of a text that a pre-tokenizer's regular expression may have to match at once.
const MAX_STRETCH: usize = 1 << 20;
/// The stack to allow for each byte of a stretch. libstdc++ matches regular expressions by recursion, and takes up to
/// about a third of this for each character.
const STACK_PER_BYTE: usize = 2048;
/// How much of the calling thread's stack the tokenizer may use.
const SPARE_STACK: usize = 256 << 10;

/// A model's `llama_vocab`.
#[derive(Clone)]
pub(super) struct Vocab {
    weights: Arc<OwnedModel>,
    /// The whitespace characters at which the pre-tokenizer starts a new word.
    word_breaks: &'static [char],
}

impl Vocab {
    pub(super) fn new(weights: Arc<OwnedModel>, pre_tokenizer: Option<&str>) -> Self {
        // Of the pre-tokenizers that llama.cpp runs as regular expressions, only EXAONE MoE's lets a word contain
        // spaces.
        Self {
            weights,
            word_breaks: if pre_tokenizer == Some("exaone-moe") { &['\n'] } else { &[' ', '\n'] },
        }
    }

    /// Tokenizes as llama.cpp does. A text that could overflow this thread's stack is tokenized on a new thread with a
    /// larger one.
    pub(super) fn tokenize(&self, text: &str, flags: TokenizeFlags) -> Result<Vec<Token>> {
        // SAFETY: the vocabulary is valid.
        let uses_regex = unsafe { sys::llama_vocab_type(self.raw()) } == sys::LLAMA_VOCAB_TYPE_BPE;
        let stretch = if uses_regex { longest_stretch(text, self.word_breaks) } else { 0 };
        if stretch > MAX_STRETCH {
            let rule =
                format!("has {stretch} bytes without a break between words, and the limit is {MAX_STRETCH}");
            return Err(refusal(text, &rule));
        }
        if stretch * STACK_PER_BYTE <= SPARE_STACK {
            return self.tokenize_here(text, flags);
        }
        thread::scope(|scope| {
            let builder = thread::Builder::new()
                .name("tokenizer".into())
                .stack_size(SPARE_STACK + stretch * STACK_PER_BYTE);
            let tokenizer = builder.spawn_scoped(scope, || self.tokenize_here(text, flags));
            let tokenizer = tokenizer
                .map_err(|error| refusal(text, &format!("there is no stack to split it on: {error}")))?;
            tokenizer.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    /// Calls `llama_tokenize` on this thread.
    fn tokenize_here(&self, text: &str, flags: TokenizeFlags) -> Result<Vec<Token>> {
        let fail = |rule: &str| refusal(text, rule);
        let len = i32::try_from(text.len()).map_err(|_| fail("must be shorter than 2 GiB"))?;
        let add = flags.contains(TokenizeFlags::ADD_SPECIAL);
        let parse = flags.contains(TokenizeFlags::PARSE_SPECIAL);
        if add && self.lacks_added_token() {
            return Err(fail("the model asks for a start or end token, but names none"));
        }
        let mut tokens: Vec<Token> = vec![0; text.len() / 2 + 8];
        loop {
            let (buffer, capacity) = (tokens.as_mut_ptr().cast(), tokens.len() as i32);
            // SAFETY: `text` holds `len` bytes, and `buffer` has room for `capacity` tokens.
            let count = sys::catch(|| unsafe {
                sys::llama_tokenize(self.raw(), text.as_ptr().cast(), len, buffer, capacity, add, parse)
            });
            // llama.cpp throws on a byte that has no token.
            let count = count.map_err(|error| fail(&format!("the vocabulary cannot spell it ({error})")))?;
            let needed = count.checked_abs().ok_or_else(|| fail("must have fewer than 2^31 tokens"))?;
            tokens.resize(needed as usize, 0);
            if count >= 0 {
                return Ok(tokens);
            }
        }
    }

    pub(super) fn vocabulary(&self) -> Vocabulary {
        let tokens: Vec<_> = (0..self.len()).map(|token| self.describe(token)).collect();
        let mut byte_tokens = vec![None; 256];
        for (token, (bytes, kind)) in (0..).zip(&tokens) {
            if let (&[byte], TokenKind::Text) = (bytes.as_slice(), kind) {
                byte_tokens[usize::from(byte)].get_or_insert(token);
            }
        }
        let spelling = |text| {
            let tokens = self.tokenize(text, TokenizeFlags::empty()).unwrap_or_default();
            tokens.into_iter().flat_map(|token| self.piece(token)).collect::<Vec<u8>>()
        };
        let guard =
            ["\u{2}", "\n"].into_iter().find(|guard| spelling(guard) == format!(" {guard}").as_bytes());
        let tokenizer = ContinuationTokenizer { vocab: self.clone(), guard, byte_tokens };
        Vocabulary::with_infill(tokens, tokenizer, self.infill_markers())
    }

    fn infill_markers(&self) -> Option<InfillMarkers> {
        let markers = [sys::llama_vocab_fim_pre, sys::llama_vocab_fim_suf, sys::llama_vocab_fim_mid];
        // SAFETY: the vocabulary is valid.
        let [prefix, suffix, middle] = markers.map(|marker| self.token(unsafe { marker(self.raw()) }));
        Some(InfillMarkers { prefix: prefix?, suffix: suffix?, middle: middle? })
    }

    pub(super) fn suppressed(&self) -> Vec<Token> {
        let mut len = 0;
        // SAFETY: the vocabulary is valid, and owns the `len` ids.
        let ids = unsafe {
            let ids = sys::llama_vocab_get_suppress_tokens(self.raw(), &mut len);
            if len > 0 { std::slice::from_raw_parts(ids, len as usize) } else { &[] }
        };
        ids.iter().filter_map(|&id| self.token(id)).collect()
    }

    pub(super) fn bos(&self) -> Option<Token> {
        // SAFETY: the vocabulary is valid.
        self.token(unsafe { sys::llama_vocab_bos(self.raw()) })
    }

    pub(super) fn eos(&self) -> Option<Token> {
        // SAFETY: the vocabulary is valid.
        self.token(unsafe { sys::llama_vocab_eos(self.raw()) })
    }

    fn raw(&self) -> *const sys::llama_vocab {
        // SAFETY: the model is valid.
        unsafe { sys::llama_model_get_vocab(self.weights.raw()) }
    }

    fn len(&self) -> Token {
        // SAFETY: the vocabulary is valid.
        unsafe { sys::llama_vocab_n_tokens(self.raw()) as Token }
    }

    /// `None` for an id outside the vocabulary, such as the one that llama.cpp uses for a missing token.
    fn token(&self, id: sys::llama_token) -> Option<Token> {
        Token::try_from(id).ok().filter(|&token| token < self.len())
    }

    /// Whether `token` is the start token, and the model asks for one.
    pub(super) fn adds(&self, token: Token) -> bool {
        // SAFETY: the vocabulary is valid.
        self.bos() == Some(token) && unsafe { sys::llama_vocab_get_add_bos(self.raw()) }
    }

    /// Whether llama.cpp would abort on adding the special tokens.
    fn lacks_added_token(&self) -> bool {
        // SAFETY: the vocabulary is valid.
        let (bos, eos) =
            unsafe { (sys::llama_vocab_get_add_bos(self.raw()), sys::llama_vocab_get_add_eos(self.raw())) };
        (bos && self.bos().is_none()) || (eos && self.eos().is_none())
    }

    /// The id of `token`, for the calls that throw on one that is out of range.
    fn id(&self, token: Token) -> sys::llama_token {
        assert!(token < self.len(), "token {token} is not in the vocabulary");
        token as sys::llama_token
    }

    /// A token's bytes and kind. The bytes of an end or control token are its name.
    fn describe(&self, token: Token) -> (Vec<u8>, TokenKind) {
        let piece = self.piece(token);
        // SAFETY: the id is in range, and the vocabulary owns the text.
        unsafe {
            let name =
                || CStr::from_ptr(sys::llama_vocab_get_text(self.raw(), self.id(token))).to_bytes().to_vec();
            if sys::llama_vocab_is_eog(self.raw(), self.id(token)) {
                (name(), TokenKind::End)
            } else if piece.is_empty() {
                (name(), TokenKind::Control)
            } else {
                (piece.to_vec(), TokenKind::Text)
            }
        }
    }

    /// What `token` adds to a text: nothing, unless it is a text token.
    fn piece(&self, token: Token) -> SmallVec<[u8; 32]> {
        let id = self.id(token);
        let mut bytes = smallvec![0; 32];
        // SAFETY: the id is in range, and llama.cpp writes within the length.
        unsafe {
            if sys::llama_vocab_is_eog(self.raw(), id) {
                return SmallVec::new();
            }
            loop {
                let (buffer, capacity) = (bytes.as_mut_slice().as_mut_ptr(), bytes.len() as i32);
                let len = sys::llama_token_to_piece(self.raw(), id, buffer as *mut _, capacity, 0, false);
                bytes.resize(len.unsigned_abs() as usize, 0u8);
                if len >= 0 {
                    return bytes;
                }
            }
        }
    }

    /// Whether `token` is a chat marker such as `<|start|>` that llama.cpp treats as user-defined, and so matches in
    /// any text, even without [`TokenizeFlags::PARSE_SPECIAL`].
    pub(super) fn is_marker(&self, token: Token) -> bool {
        self.is_user_defined(token) && matches!(*self.piece(token), [b'<', b'|', .., b'|', b'>'])
    }

    fn is_user_defined(&self, token: Token) -> bool {
        // SAFETY: the id is in range.
        let attributes = unsafe { sys::llama_vocab_get_attr(self.raw(), self.id(token)) };
        attributes & sys::LLAMA_TOKEN_ATTR_USER_DEFINED != 0
    }
}

fn refusal(text: &str, rule: &str) -> Error {
    Error::invalid("text", format!("{} bytes", text.len()), rule)
}

/// The length in bytes of the longest stretch of `text` without a break. A break is one of `word_breaks` followed by a
/// letter or a digit.
fn longest_stretch(text: &str, word_breaks: &[char]) -> usize {
    let starts_word = |&(at, _): &(usize, &str)| text[at + 1..].starts_with(char::is_alphanumeric);
    let breaks = text.match_indices(word_breaks).filter(starts_word).map(|(at, _)| at).chain([text.len()]);
    breaks.scan(0, |start, at| Some(at - std::mem::replace(start, at))).max().unwrap_or(0)
}

/// Tokenizes the middle of a text, so that the tokens' bytes are exactly the text.
///
/// llama.cpp adds spaces, replaces broken UTF-8 and drops bytes that it has no token for. So its tokens are kept only
/// as far as they spell the text, and tokenizing restarts from there. A byte that llama.cpp cannot spell gets its own
/// byte token.
struct ContinuationTokenizer {
    vocab: Vocab,
    /// Set if the tokenizer adds a leading space. This character is then put before the text, so that the space comes
    /// before the guard and both can be dropped. It is one that does not merge with the text after it.
    guard: Option<&'static str>,
    /// For each byte, the text token that is just that byte.
    byte_tokens: Vec<Option<Token>>,
}

impl ContinuationTokenizer {
    /// After a restart, at most this many bytes are tokenized at a time. Otherwise many restarts would take quadratic
    /// time.
    const WINDOW: usize = 4096;

    /// Appends the tokens that exactly spell a prefix of `text`, and returns that prefix's length, which may be 0.
    fn spell_start(&self, text: &str, tokens: &mut Vec<Token>) -> usize {
        let guard = self.guard.unwrap_or("");
        let Ok(found) = self.vocab.tokenize(&format!("{guard}{text}"), TokenizeFlags::empty()) else {
            return 0;
        };
        let mut found = found.into_iter();
        let mut to_skip = self.guard.map_or(0, |guard| 1 + guard.len());
        while to_skip > 0 {
            match found.next().and_then(|token| to_skip.checked_sub(self.vocab.piece(token).len())) {
                Some(rest) => to_skip = rest,
                None => return 0,
            }
        }
        let mut len = 0;
        for token in found {
            let piece = self.vocab.piece(token);
            if piece.is_empty() || self.vocab.is_marker(token) || !text.as_bytes()[len..].starts_with(&piece)
            {
                break;
            }
            tokens.push(token);
            len += piece.len();
            // llama.cpp adds another space after a user-defined token, so tokenizing must restart there.
            if self.guard.is_some() && self.vocab.is_user_defined(token) {
                break;
            }
        }
        len
    }

    fn byte_token(&self, byte: u8) -> Result<Token> {
        self.byte_tokens[usize::from(byte)].ok_or_else(|| {
            Error::invalid("text", format!("byte {byte:#04x}"), "the vocabulary has no token for it")
        })
    }
}

impl Tokenizer for ContinuationTokenizer {
    fn tokenize(&self, mut text: &[u8]) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        let mut window = text.len();
        while let Some(chunk) = text[..window.min(text.len())].utf8_chunks().next() {
            let mut len = self.spell_start(chunk.valid(), &mut tokens);
            if len == 0 {
                tokens.push(self.byte_token(text[0])?);
                len = 1;
            }
            text = &text[len..];
            // A window ends before a space where it can. Tokens start at spaces, so such a cut changes no token.
            let last_space =
                text.get(..Self::WINDOW).and_then(|start| start.iter().rposition(|&byte| byte == b' '));
            window = last_space.filter(|&index| index > 0).unwrap_or(Self::WINDOW);
        }
        Ok(tokens)
    }
}
