//! The places where the token that holds the first byte after a prompt may start.

use crate::{Prompt, Token, TokenKind, Vocabulary};

/// The most cuts of one prompt. Each costs a forward pass.
const MAX_CUTS: usize = 8;
/// How many tokens are tried after a place, to see if the tokenizer ever cuts there, and how it then spells the text.
/// They are those with the lowest ids: under BPE, the earliest merges are what holds a boundary open.
const N_WITNESSES: usize = 32;

/// A prompt in two parts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Cut {
    /// The tokens between those that all cuts keep and this one.
    pub tokens: Vec<Token>,
    /// The bytes from here to the prompt's end, which the next token must start with and go beyond.
    pub rest: Vec<u8>,
}

/// The ways to spell a prompt whose last token may be unfinished.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Cuts {
    /// The tokens that all of them start with. There is at least one.
    pub kept: Vec<Token>,
    /// At least two. The first is the prompt as it is.
    pub cuts: Vec<Cut>,
}

impl Cuts {
    /// `None` if the only cut is the prompt as it is. Its first token stays, and so do the one after an image and any that is not text.
    pub(crate) fn new(vocabulary: &Vocabulary, prompt: &[Token]) -> Option<Self> {
        // The middle goes on from the prefix, so the prefix's end moves behind the last marker.
        let (text, markers) = prompt.split_at(vocabulary.end_of_prefix(prompt).unwrap_or(prompt.len()));
        let is_text = |&token: &Token| {
            vocabulary.kind(token) == Some(TokenKind::Text) && !vocabulary.marks_infill(token)
        };
        // A row needs a token of text to follow.
        let first = text.iter().rposition(|&token| Prompt::is_placeholder(token)).map_or(0, |last| last + 1);
        let n_text = text.get(first + 1..)?.iter().rev().take_while(|token| is_text(token)).count();
        let (before, tail) = text.split_at(text.len() - n_text.min(vocabulary.max_token_len() + 1));

        let mut cuts = find(vocabulary, tail);
        if cuts.len() < 2 {
            return None;
        }
        let is_kept = |&i: &usize| cuts.iter().all(|cut| cut.tokens.get(i) == Some(&tail[i]));
        let n_kept = (0..tail.len()).take_while(is_kept).count();
        cuts.iter_mut().for_each(|cut| drop(cut.tokens.drain(..n_kept)));
        Some(Self { kept: [before, &tail[..n_kept], markers].concat(), cuts })
    }
}

/// The cuts of `tail`, with all of their tokens. Those at its own boundaries come first, from the last.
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
    // A cut may change the token before the one that it falls in.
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

/// The tokens of `text` in longer texts that go on with `rest`, wherever the tokenizer cuts between the two.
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

    /// The cuts of a prompt whose tokens are set apart by `|`, each as `tokens/rest`, after the tokens that all keep.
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
