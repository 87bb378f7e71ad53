//! The names of control tokens: finding them in a text, and keeping them out of one.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use crate::constraint::schema::{Literal, Unit};
use crate::{Error, Model, Result, Token, TokenKind, Vocabulary};

/// Unicode's two planes for private use.
pub(super) const PRIVATE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

#[derive(Clone, Default)]
pub(super) struct Controls {
    tokens: HashMap<String, Token>,
    lengths: BTreeSet<usize>,
    /// The characters that start or end a name.
    edges: BTreeSet<char>,
}

pub(super) enum Piece<'a> {
    Text(&'a str),
    Control(Token),
}

impl Controls {
    /// The model's control tokens, and the other tokens whose text `is_marker`.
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
    pub fn split<'a>(&self, mut text: &'a str) -> impl Iterator<Item = Piece<'a>> {
        std::iter::from_fn(move || {
            if let Some((token, len)) = self.longest_at(text) {
                text = &text[len..];
                return Some(Piece::Control(token));
            }
            let next = text.char_indices().find(|&(start, _)| self.longest_at(&text[start..]).is_some());
            let run;
            (run, text) = text.split_at(next.map_or(text.len(), |(start, _)| start));
            (!run.is_empty()).then_some(Piece::Text(run))
        })
    }

    pub fn tokens_in(&self, text: &str) -> impl Iterator<Item = Token> {
        self.split(text).filter_map(|piece| match piece {
            Piece::Control(token) => Some(token),
            Piece::Text(_) => None,
        })
    }

    pub fn units(&self, text: &str) -> Literal {
        let units = self.split(text).map(|piece| match piece {
            Piece::Control(token) => vec![Unit::Token(token)],
            Piece::Text(text) => text.bytes().map(Unit::Byte).collect(),
        });
        units.flatten().collect()
    }

    pub fn contains(&self, token: Token, vocabulary: &Vocabulary) -> bool {
        let name = vocabulary.bytes(token).and_then(|name| str::from_utf8(name).ok());
        vocabulary.kind(token) != Some(TokenKind::Text)
            || name.and_then(|name| self.tokens.get(name)) == Some(&token)
    }

    /// The token whose name starts `text`, and the name's length.
    pub fn longest_at(&self, text: &str) -> Option<(Token, usize)> {
        text.chars().next().filter(|first| self.edges.contains(first))?;
        self.lengths.iter().rev().find_map(|&len| Some((*self.tokens.get(text.get(..len)?)?, len)))
    }

    /// Stand-ins for the names' first and last characters, chosen from those that no text holds.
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

/// A reversible change after which no part of a text starts or ends a control token's name.
pub(super) struct Disguise {
    hidden: HashMap<char, char>,
    shown: HashMap<char, char>,
    mark: char,
}

impl Disguise {
    pub fn apply(&self, text: &str) -> String {
        translate(text, &self.hidden)
    }

    /// As [`apply`](Self::apply), with a mark after the first visible character. No name can then hold the text.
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

/// How a template writes a stand-in in ASCII-only JSON, and when it prints a list or an object.
fn escapes(stand_in: char) -> [String; 2] {
    let json = stand_in.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
    [json, stand_in.escape_unicode().to_string()]
}

/// The parts of `text` that could be such escapes.
fn escapes_in(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices("\\u").flat_map(|(at, _)| [9, 10, 12].map(|len| text.get(at..at + len))).flatten()
}

fn translate(text: &str, table: &HashMap<char, char>) -> String {
    text.chars().map(|c| table.get(&c).copied().unwrap_or(c)).collect()
}
