//! What ends a repeat for [`Dry`](super::Dry).

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::TextLimit;
use crate::{Result, Token, Vocabulary};

/// What may follow a token to make a breaker, sorted. Thousands of tokens can share one such list.
type Tails = Arc<[Arc<[Token]>]>;

/// Token sequences that end a repeat. A breaker of one token is never penalised itself.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Breakers {
    tails: Arc<HashMap<Token, Vec<Tails>>>,
    pub(super) largest: Option<Token>,
}

impl Breakers {
    pub(crate) const LIMIT: TextLimit = TextLimit { n_strings: 1024, n_bytes: 16 << 10 };

    /// Breakers as tokens. Empty sequences are none.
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

    /// Breakers as text: every token that holds one, or that starts one and is followed by the rest.
    /// This reads the whole vocabulary, so keep the result.
    ///
    /// # Errors
    /// If a breaker is empty or cannot be tokenized, or there are over 1,024 or over 16 KiB of them.
    pub fn from_text(
        vocabulary: &Vocabulary,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        let texts: Vec<_> = texts.into_iter().take(Self::LIMIT.n_strings + 1).collect();
        Self::LIMIT.check("dry_sequence_breakers", &texts)?;
        let mut finder = Finder::new(vocabulary, texts.iter().map(|text| text.as_ref().as_bytes()));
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

    /// The number of tokens after the breaker that starts last.
    pub(super) fn tokens_after(&self, window: &[Token]) -> usize {
        let after = |start: usize| {
            let rest = &window[start + 1..];
            let longest =
                self.tails.get(&window[start])?.iter().filter_map(|tails| longest_start(tails, rest));
            Some(rest.len() - longest.max()?)
        };
        if self.tails.is_empty() { None } else { (0..window.len()).rev().find_map(after) }
            .unwrap_or(window.len())
    }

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
        // No tail after this one is a start of the text, and any before it is also a start of this one.
        let nearest = tails[..tails.partition_point(|tail| **tail <= *text)].last()?;
        let n_shared = nearest.iter().zip(text).take_while(|(a, b)| a == b).count();
        if n_shared == nearest.len() {
            return Some(n_shared);
        }
        text = &text[..n_shared];
    }
}

type Texts<'a> = Vec<&'a [u8]>;

/// Finds breakers in the bytes of tokens.
struct Finder<'a> {
    vocabulary: &'a Vocabulary,
    first_bytes: [bool; 256],
    /// For each start of a breaker, the breakers that have it, shortest first.
    starts: HashMap<&'a [u8], Texts<'a>>,
    /// The tails after a start, apart from those of some breakers.
    lists: HashMap<(&'a [u8], Texts<'a>), Option<Tails>>,
    spelt: HashMap<&'a [u8], Arc<[Token]>>,
    whole: Tails,
}

impl<'a> Finder<'a> {
    fn new(vocabulary: &'a Vocabulary, texts: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut texts: Vec<_> = texts.collect();
        texts.sort_unstable_by_key(|text| text.len());
        let (mut first_bytes, mut starts) = ([false; 256], HashMap::<_, Vec<_>>::new());
        let longest_token = vocabulary.iter().map(|token| token.1.len()).max().unwrap_or(0);
        for text in texts {
            first_bytes[usize::from(text[0])] = true;
            (1..=text.len().min(longest_token))
                .for_each(|len| starts.entry(&text[..len]).or_default().push(text));
        }
        let (lists, spelt) = Default::default();
        Self { vocabulary, first_bytes, starts, lists, spelt, whole: [Arc::default()].into() }
    }

    fn tails_after(&mut self, token: &'a [u8]) -> Result<Vec<Tails>> {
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
            // A breaker that the token holds whole is not looked for after it as well.
            let but = held.iter().copied().filter(|text| text.starts_with(start)).collect();
            found.extend(self.list(start, but)?);
        }
        Ok(found)
    }

    fn list(&mut self, start: &'a [u8], but: Vec<&'a [u8]>) -> Result<Option<Tails>> {
        let key = (start, but);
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
            for ((token, bytes, _), text) in vocabulary.iter().flat_map(|token| texts.iter().map(move |text| (token, text))) {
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
            for breakers in [Breakers::from_text(&vocabulary, &texts).unwrap(), Breakers::from_tokens(sequences.clone())] {
                prop_assert_eq!(breakers.tokens_after(&window), after.unwrap_or(window.len()));
                prop_assert_eq!(breakers.largest, sequences.iter().flatten().copied().max());
                prop_assert!((0..15).all(|token| breakers.is_breaker(token) == sequences.contains(&vec![token])));
            }
        }
    }
}
