//! Finds the places where a prompt can be cut for healing.
//!
//! A *cut* is a place where the token that holds the output's first byte may start, together with a way to spell the
//! prompt up to that place as tokens.

use crate::{Prompt, Token, TokenKind, Vocabulary};

/// The most cuts of one prompt. Each costs a forward pass.
const MAX_CUTS: usize = 8;
/// How many tokens are tried after a place, to see whether the tokenizer ever starts a token there, and how it then
/// spells the text before it. These *witnesses* are the tokens with the lowest ids. Under BPE they are the earliest
/// merges, so they are the most likely to form before a merge across the place can.
const N_WITNESSES: usize = 32;

/// The end of a prompt, split into tokens that the model is given and bytes that it must generate again.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Cut {
    /// The tokens from the end of [`Cuts::kept`] up to the cut.
    pub tokens: Vec<Token>,
    /// The bytes from the cut to the prompt's end, which the next token must start with and go beyond.
    pub rest: Vec<u8>,
}

/// The ways to spell a prompt whose last token may be unfinished.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Cuts {
    /// The tokens that come before every cut's own. There is at least one.
    pub kept: Vec<Token>,
    /// There are at least two cuts. The first leaves the prompt as it is.
    pub cuts: Vec<Cut>,
}

impl Cuts {
    /// Finds the cuts of `prompt`, or `None` if it can only stay as it is.
    ///
    /// The prompt's first token, the token after an image, and tokens that are not text are never cut off.
    pub(crate) fn new(vocabulary: &Vocabulary, prompt: &[Token]) -> Option<Self> {
        // In an infill prompt the output continues the prefix. So the prefix is what is cut, and its end moves behind
        // the suffix and the markers.
        let (text, markers) = prompt.split_at(vocabulary.end_of_prefix(prompt).unwrap_or(prompt.len()));
        let is_text = |&token: &Token| {
            vocabulary.kind(token) == Some(TokenKind::Text) && !vocabulary.marks_infill(token)
        };
        // One token stays at the start or after the last image, since an output row needs a text token to follow.
        let first = text.iter().rposition(|&token| Prompt::is_placeholder(token)).map_or(0, |last| last + 1);
        let n_text = text.get(first + 1..)?.iter().rev().take_while(|token| is_text(token)).count();
        let (before, tail) = text.split_at(text.len() - n_text.min(vocabulary.max_token_len() + 1));

        let mut cuts = find(vocabulary, tail);
        if cuts.len() < 2 {
            return None;
        }
        let is_kept = |&i: &usize| cuts.iter().all(|cut| cut.tokens.get(i) == Some(&tail[i]));
        let n_kept = (0..tail.len()).take_while(is_kept).count();
        for cut in &mut cuts {
            cut.tokens.drain(..n_kept);
        }
        Some(Self { kept: [before, &tail[..n_kept], markers].concat(), cuts })
    }
}

/// The cuts of `tail`, each with its tokens from the start of `tail`. The cuts between `tail`'s own tokens come first,
/// from last to first.
fn find(vocabulary: &Vocabulary, tail: &[Token]) -> Vec<Cut> {
    let (mut bytes, mut starts) = (Vec::new(), Vec::new());
    for &token in tail {
        starts.push(bytes.len());
        bytes.extend_from_slice(vocabulary.text_bytes(token));
    }
    starts.push(bytes.len());
    let can_start = |&at: &usize| !vocabulary.extending(&bytes[at..]).is_empty();
    let nearest = bytes.len().saturating_sub(vocabulary.max_token_len());
    let places: Vec<_> = (nearest..bytes.len()).filter(can_start).chain([bytes.len()]).collect();
    // Tokens are spelled anew from this one on, since a cut may also change the token before the one that it falls in.
    let first = starts.partition_point(|&start| start <= places[0]).min(tail.len()).saturating_sub(2);

    let cut = |at: usize, tokens| Cut { tokens, rest: bytes[at..].to_vec() };
    let own =
        places.iter().rev().filter_map(|&at| Some(cut(at, tail[..starts.binary_search(&at).ok()?].to_vec())));
    let others = places.iter().flat_map(|&at| {
        let spellings = respell(vocabulary, &bytes[starts[first]..at], &bytes[at..]);
        spellings.map(move |tokens| cut(at, [&tail[..first], &tokens].concat()))
    });
    let mut cuts = Vec::new();
    for cut in own.chain(others) {
        if cuts.len() == MAX_CUTS {
            break;
        } else if !cuts.contains(&cut) {
            cuts.push(cut);
        }
    }
    cuts
}

/// The ways in which the tokenizer spells `text` when a token that extends `rest` follows. A spelling counts only if
/// one of its tokens ends exactly at the end of `text`.
fn respell<'a>(
    vocabulary: &'a Vocabulary,
    text: &'a [u8],
    rest: &[u8],
) -> impl Iterator<Item = Vec<Token>> + use<'a> {
    let mut witnesses = vocabulary.extending(rest).to_vec();
    if witnesses.len() > N_WITNESSES {
        witnesses.select_nth_unstable(N_WITNESSES);
        witnesses.truncate(N_WITNESSES);
    }
    witnesses.sort_unstable();
    witnesses.into_iter().filter_map(move |witness| {
        let mut tokens = vocabulary.tokenize([text, vocabulary.text_bytes(witness)].concat()).ok()?;
        let mut len = 0;
        let last = tokens.iter().position(|&token| {
            len += vocabulary.text_bytes(token).len();
            len == text.len()
        })?;
        tokens.truncate(last + 1);
        Some(tokens)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TokenKind::{Control, Text};

    /// Takes a prompt with `|` between its tokens. Returns the kept tokens, and then each cut as `tokens/rest`.
    fn cuts(prompt: &str) -> Vec<String> {
        let pieces = ["<s>", "a", "b", "c", "d", "ab", "bcd", "abd", "cd", "dab"];
        let vocabulary =
            Vocabulary::from_pieces(pieces.map(|piece| (piece, if piece == "<s>" { Control } else { Text })));
        let id = |piece| pieces.iter().position(|&other| other == piece).unwrap() as Token;
        let show =
            |tokens: &[Token]| tokens.iter().map(|&id| pieces[id as usize]).collect::<Vec<_>>().join("|");
        let Some(Cuts { kept, cuts }) =
            Cuts::new(&vocabulary, &prompt.split('|').map(id).collect::<Vec<_>>())
        else {
            return Vec::new();
        };
        let cuts = cuts.iter().map(|cut| format!("{}/{}", show(&cut.tokens), cut.rest.escape_ascii()));
        [show(&kept)].into_iter().chain(cuts).collect()
    }

    #[test]
    fn a_cut_is_where_a_token_can_start_and_the_tokenizer_would_start_one() {
        // No text is spelt `a|bcd`, though `bcd` starts with the last byte.
        assert_eq!(cuts("<s>|c|ab"), ["<s>|c", "ab/", "/ab"]);
        assert_eq!(cuts("<s>|d|a"), ["<s>", "d|a/", "d/a", "/da"]);
        // A prompt that the tokenizer would spell otherwise keeps its own spelling too.
        assert_eq!(cuts("<s>|c|d"), ["<s>", "c|d/", "c/d", "cd/"]);
    }

    #[test]
    fn the_first_token_and_control_tokens_stay() {
        assert_eq!(cuts("d|a"), ["d", "a/", "/a"]);
        assert_eq!(cuts("d|<s>|a"), ["d|<s>", "a/", "/a"]);
        assert!(cuts("a").is_empty() && cuts("a|<s>").is_empty());
    }
}
