//! Sequence breakers: the token sequences that a repeat cannot reach across, for [`Dry`](super::Dry).
//!
//! A breaker is stored as its first token and its *tail*, which is the tokens after the first. A breaker that is given
//! as text can start inside many different tokens, so those tokens share their lists of tails.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::TextLimit;
use crate::{Result, Token, Vocabulary};

/// A sorted list of tails, each of which completes a breaker after some first token. An empty tail means that the token
/// is a breaker by itself.
type Tails = Arc<[Arc<[Token]>]>;

/// Token sequences that end a repeat. A breaker of one token is never penalised itself.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Breakers {
    /// The lists of tails for each token that can start a breaker.
    tails: Arc<HashMap<Token, Vec<Tails>>>,
    /// The largest token id in any breaker, to check against the size of the vocabulary.
    pub(super) largest: Option<Token>,
}

impl Breakers {
    pub(crate) const LIMIT: TextLimit = TextLimit { n_strings: 1024, n_bytes: 16 << 10 };

    /// Breakers from sequences of tokens. Empty sequences are ignored.
    pub fn from_tokens(sequences: impl IntoIterator<Item = Vec<Token>>) -> Self {
        let (mut tails, mut largest) = (HashMap::<_, Vec<_>>::new(), None);
        for sequence in sequences {
            if let Some((&first, tail)) = sequence.split_first() {
                tails.entry(first).or_default().push(tail.into());
            }
            largest = largest.max(sequence.into_iter().max());
        }
        let tails = tails.into_iter().map(|(first, tails)| (first, vec![sorted(tails)]));
        Self { tails: Arc::new(tails.collect()), largest }
    }

    /// Breakers from strings. A string matches any token that contains it, and any token that ends with its start and
    /// is followed by the tokens of the rest. This reads the whole vocabulary, so keep the result.
    ///
    /// # Errors
    /// If a string is empty or cannot be tokenized, or if there are over 1,024 strings or over 16 KiB of text.
    pub fn from_text(
        vocabulary: &Vocabulary,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        let texts: Vec<_> = texts.into_iter().take(Self::LIMIT.n_strings + 1).collect();
        Self::LIMIT.check("dry_sequence_breakers", &texts)?;
        let mut finder = BreakerFinder::new(vocabulary, texts.iter().map(|text| text.as_ref().as_bytes()));
        let (mut tails, mut last) = (HashMap::new(), None);
        for (token, bytes, _) in vocabulary.iter() {
            let found = finder.tails_after(bytes)?;
            if !found.is_empty() {
                tails.insert(token, found);
                last = Some(token);
            }
        }
        let largest = finder.spelt.values().flat_map(|tail| tail.iter().copied()).chain(last).max();
        Ok(Self { tails: Arc::new(tails), largest })
    }

    /// The number of tokens in `window` after the breaker that starts last, or all of them if there is no breaker.
    pub(super) fn tokens_after(&self, window: &[Token]) -> usize {
        if self.tails.is_empty() {
            return window.len();
        }
        let after = |start: usize| {
            let rest = &window[start + 1..];
            let longest =
                self.tails.get(&window[start])?.iter().filter_map(|tails| longest_start(tails, rest));
            Some(rest.len() - longest.max()?)
        };
        (0..window.len()).rev().find_map(after).unwrap_or(window.len())
    }

    /// Whether `token` is a whole breaker by itself.
    pub(super) fn is_breaker(&self, token: Token) -> bool {
        self.tails.get(&token).is_some_and(|lists| lists.iter().any(|tails| tails[0].is_empty()))
    }
}

fn sorted(mut tails: Vec<Arc<[Token]>>) -> Tails {
    tails.sort_unstable();
    tails.into()
}

/// The length of the longest of `tails` that `text` starts with.
fn longest_start(tails: &[Arc<[Token]>], mut text: &[Token]) -> Option<usize> {
    loop {
        // `nearest` is the last tail that sorts at or before the text. No later tail can be a prefix of the text, and
        // an earlier one can only be a prefix of the part that `nearest` shares with the text.
        let nearest = tails[..tails.partition_point(|tail| **tail <= *text)].last()?;
        let n_shared = nearest.iter().zip(text).take_while(|(a, b)| a == b).count();
        if n_shared == nearest.len() {
            return Some(n_shared);
        }
        text = &text[..n_shared];
    }
}

type Texts<'a> = Vec<&'a [u8]>;

/// Finds the breakers that each token of a vocabulary contains or begins.
struct BreakerFinder<'a> {
    vocabulary: &'a Vocabulary,
    /// Whether some breaker starts with each byte.
    first_bytes: [bool; 256],
    /// For each prefix of a breaker, the breakers that have that prefix, shortest first.
    starts: HashMap<&'a [u8], Texts<'a>>,
    /// The results of [`list`](Self::list), by its arguments.
    lists: HashMap<(&'a [u8], Texts<'a>), Option<Tails>>,
    /// The tokens of each rest of a breaker that has been tokenized.
    spelt: HashMap<&'a [u8], Arc<[Token]>>,
    /// The list of just the empty tail, for a token that contains a whole breaker.
    whole: Tails,
}

impl<'a> BreakerFinder<'a> {
    fn new(vocabulary: &'a Vocabulary, texts: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut texts: Vec<_> = texts.collect();
        texts.sort_unstable_by_key(|text| text.len());
        let (mut first_bytes, mut starts) = ([false; 256], HashMap::<_, Vec<_>>::new());
        let longest_token = vocabulary.max_token_len();
        for text in texts {
            first_bytes[usize::from(text[0])] = true;
            (1..=text.len().min(longest_token))
                .for_each(|len| starts.entry(&text[..len]).or_default().push(text));
        }
        let (lists, spelt) = (HashMap::new(), HashMap::new());
        Self { vocabulary, first_bytes, starts, lists, spelt, whole: [Arc::default()].into() }
    }

    /// The lists of tails that complete a breaker after a token with these bytes.
    fn tails_after(&mut self, token: &'a [u8]) -> Result<Vec<Tails>> {
        // `held` collects the breakers that lie wholly in the token, and `begun` the token's suffixes that start one.
        let (mut held, mut begun) = (Vec::new(), Vec::new());
        for at in (0..token.len()).filter(|&at| self.first_bytes[usize::from(token[at])]) {
            for end in at + 1..=token.len() {
                let Some(texts) = self.starts.get(&token[at..end]) else { break };
                held.extend(Some(texts[0]).filter(|text| text.len() == end - at));
                begun.extend((end == token.len()).then_some(&token[at..]));
            }
        }
        let mut found = Vec::from_iter((!held.is_empty()).then(|| self.whole.clone()));
        for start in begun {
            // A breaker that the token already contains is not also matched across the token's end.
            let except = held.iter().copied().filter(|text| text.starts_with(start)).collect();
            found.extend(self.list(start, except)?);
        }
        Ok(found)
    }

    /// The tails that complete the breakers that begin with `start`, apart from those in `except`. `None` if none is
    /// left.
    fn list(&mut self, start: &'a [u8], except: Vec<&'a [u8]>) -> Result<Option<Tails>> {
        let key = (start, except);
        if let Some(list) = self.lists.get(&key) {
            return Ok(list.clone());
        }
        let mut tails = Vec::new();
        for rest in
            self.starts[start].iter().filter(|text| !key.1.contains(text)).map(|text| &text[start.len()..])
        {
            if !self.spelt.contains_key(rest) {
                self.spelt.insert(rest, self.vocabulary.tokenize(rest)?.into());
            }
            tails.push(self.spelt[rest].clone());
        }
        Ok(self.lists.entry(key).or_insert((!tails.is_empty()).then(|| sorted(tails))).clone())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::TokenKind;

    proptest! {
        #[test]
        fn text_gives_the_sequences_that_spell_it(
            pieces in vec("[abc]{2,4}", 0..12),
            texts in vec("[abc]{1,5}", 0..5),
            window in vec(0..15u32, 0..12),
        ) {
            let pieces = ["a", "b", "c"].into_iter().chain(pieces.iter().map(String::as_str));
            let vocabulary = Vocabulary::from_pieces(pieces.map(|piece| (piece, TokenKind::Text)));
            let mut sequences = Vec::new();
            let pairs = vocabulary.iter().flat_map(|token| texts.iter().map(move |text| (token, text)));
            for ((token, bytes, _), text) in pairs {
                let piece = str::from_utf8(bytes).unwrap();
                if piece.contains(text) {
                    sequences.push(vec![token]);
                    continue;
                }
                for split in (1..text.len()).filter(|&split| piece.ends_with(&text[..split])) {
                    sequences.push([vec![token], vocabulary.tokenize(&text[split..]).unwrap()].concat());
                }
            }
            let after = (0..window.len()).rev().find_map(|start| {
                let found = sequences.iter().filter(|sequence| window[start..].starts_with(sequence));
                found.map(|sequence| window.len() - start - sequence.len()).min()
            });
            let from_text = Breakers::from_text(&vocabulary, &texts).unwrap();
            for breakers in [from_text, Breakers::from_tokens(sequences.clone())] {
                prop_assert_eq!(breakers.tokens_after(&window), after.unwrap_or(window.len()));
                prop_assert_eq!(breakers.largest, sequences.iter().flatten().copied().max());
                prop_assert!(
                    (0..15).all(|token| breakers.is_breaker(token) == sequences.contains(&vec![token]))
                );
            }
        }
    }
}
