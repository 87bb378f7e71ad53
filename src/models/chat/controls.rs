//! Finds the names of control tokens in a text, and disguises untrusted text so that it cannot spell one.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use crate::constraint::schema::{Literal, Unit};
use crate::{Error, Model, Result, Token, TokenKind, Vocabulary};

/// Unicode's two planes for private use.
pub(super) const PRIVATE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

/// A set of tokens that can be found by name in a text, such as `<|im_start|>`.
#[derive(Clone, Default)]
pub(super) struct Controls {
    tokens: HashMap<String, Token>,
    /// The lengths in bytes that the names have.
    lengths: BTreeSet<usize>,
    /// The characters that start or end a name.
    edges: BTreeSet<char>,
}

/// A run of text, or one token's name, from [`Controls::split`].
pub(super) enum Segment<'a> {
    Text(&'a str),
    Control(Token),
}

impl Controls {
    /// The model's control tokens, and every other token whose text `is_marker` accepts.
    pub fn new(model: &Model, is_marker: impl Fn(&str) -> bool) -> Self {
        let mut controls = Self::default();
        for (token, name, _) in model.vocabulary().iter() {
            let counts = |name: &&str| !name.is_empty() && (model.is_reserved(token) || is_marker(name));
            if let Some(name) = str::from_utf8(name).ok().filter(counts) {
                controls.tokens.insert(name.to_owned(), token);
                controls.lengths.insert(name.len());
                controls.edges.extend(name.chars().take(1).chain(name.chars().next_back()));
            }
        }
        controls
    }

    /// The names in `text`, and the runs of text between them.
    pub fn split<'a>(&self, mut text: &'a str) -> impl Iterator<Item = Segment<'a>> {
        std::iter::from_fn(move || {
            if let Some((token, len)) = self.longest_at(text) {
                text = &text[len..];
                return Some(Segment::Control(token));
            }
            let next = text.char_indices().find(|&(start, _)| self.longest_at(&text[start..]).is_some());
            let run;
            (run, text) = text.split_at(next.map_or(text.len(), |(start, _)| start));
            (!run.is_empty()).then_some(Segment::Text(run))
        })
    }

    pub fn tokens_in(&self, text: &str) -> impl Iterator<Item = Token> {
        self.split(text).filter_map(|piece| match piece {
            Segment::Control(token) => Some(token),
            Segment::Text(_) => None,
        })
    }

    /// `text` as output: a token for each name in it, and bytes for the rest.
    pub fn units(&self, text: &str) -> Literal {
        let units = self.split(text).map(|piece| match piece {
            Segment::Control(token) => vec![Unit::Token(token)],
            Segment::Text(text) => text.bytes().map(Unit::Byte).collect(),
        });
        units.flatten().collect()
    }

    /// Whether `token` is in the set. A control token counts even if its name is empty or not unique.
    pub fn contains(&self, token: Token, vocabulary: &Vocabulary) -> bool {
        let name = vocabulary.bytes(token).and_then(|name| str::from_utf8(name).ok());
        vocabulary.kind(token) != Some(TokenKind::Text)
            || name.and_then(|name| self.tokens.get(name)) == Some(&token)
    }

    /// The token with the longest name that `text` starts with, and that name's length.
    pub fn longest_at(&self, text: &str) -> Option<(Token, usize)> {
        text.chars().next().filter(|first| self.edges.contains(first))?;
        self.lengths.iter().rev().find_map(|&len| Some((*self.tokens.get(text.get(..len)?)?, len)))
    }

    /// A disguise whose stand-ins occur in none of `texts`, either literally or as escapes.
    pub fn disguise<'a>(&self, texts: impl Iterator<Item = &'a str> + Clone) -> Result<Disguise> {
        let used: HashSet<char> =
            texts.clone().flat_map(str::chars).filter(|c| PRIVATE.contains(c)).collect();
        let escaped: HashSet<_> = texts.flat_map(escapes_in).collect();
        let is_free = |c: &char| {
            !used.contains(c)
                && !self.edges.contains(c)
                && escapes(*c).iter().all(|escape| !escaped.contains(&**escape))
        };
        let mut free = PRIVATE.filter(is_free);
        let hidden: HashMap<char, char> = self.edges.iter().copied().zip(&mut free).collect();
        let Some(mark) = free.next() else {
            let value = format!("{} different private-use characters", used.len());
            return Err(Error::invalid("conversation", value, "it must leave a few of them unused"));
        };
        Ok(Disguise {
            shown: hidden.iter().map(|(&edge, &stand_in)| (stand_in, edge)).collect(),
            hidden,
            mark,
        })
    }
}

/// A reversible substitution that keeps a text from starting or ending a control token's name.
///
/// Each character that starts or ends some name is replaced by a stand-in, which is a private-use character.
pub(super) struct Disguise {
    /// The stand-in for each such character.
    hidden: HashMap<char, char>,
    /// The inverse of `hidden`.
    shown: HashMap<char, char>,
    /// One more unused character, for [`apply_with_mark`](Self::apply_with_mark).
    mark: char,
}

impl Disguise {
    pub fn apply(&self, text: &str) -> String {
        translate(text, &self.hidden)
    }

    /// As [`apply`](Self::apply), and inserts the mark after the first visible character. The text then cannot be the
    /// middle of a name either.
    pub fn apply_with_mark(&self, text: &str) -> String {
        let mut text = self.apply(text);
        if let Some((at, first)) = text.char_indices().find(|(_, c)| !c.is_whitespace()) {
            text.insert(at + first.len_utf8(), self.mark);
        }
        text
    }

    pub fn remove_marks(&self, text: &str) -> String {
        escapes(self.mark).iter().fold(text.replace(self.mark, ""), |text, escape| text.replace(escape, ""))
    }

    /// Undoes the disguise, also where the template has written a stand-in as an escape.
    pub fn remove(&self, text: &str) -> String {
        let text = translate(&self.remove_marks(text), &self.shown);
        if !text.contains("\\u") {
            return text;
        }
        let escapes =
            self.shown.iter().flat_map(|(&stand_in, edge)| escapes(stand_in).map(|escape| (escape, edge)));
        escapes.fold(text, |text, (escape, edge)| text.replace(&escape, &edge.to_string()))
    }
}

/// The two ways in which a template may escape a stand-in: as a surrogate pair in ASCII-only JSON, and as `\u{f0000}`
/// when it prints a list or an object.
fn escapes(stand_in: char) -> [String; 2] {
    let json = stand_in.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
    [json, stand_in.escape_unicode().to_string()]
}

/// The substrings of `text` that could be one of the [`escapes`] of a stand-in.
fn escapes_in(text: &str) -> impl Iterator<Item = &str> {
    const LENGTHS: [usize; 3] = [r"\u{f0000}".len(), r"\u{100000}".len(), r"\udb80\udc00".len()];
    text.match_indices("\\u").flat_map(|(at, _)| LENGTHS.map(|len| text.get(at..at + len))).flatten()
}

fn translate(text: &str, table: &HashMap<char, char>) -> String {
    text.chars().map(|c| table.get(&c).copied().unwrap_or(c)).collect()
}
