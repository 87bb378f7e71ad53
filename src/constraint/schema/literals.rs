//! Lark for the fixed text and the marker tokens around a value.

use super::lark::{Lark, Rule, Terminal};
use super::notation::Unit;
use crate::constraint::grammar::lark_literal;
use crate::{TokenKind, Vocabulary};

/// The text before the first token of `units`, and the rest.
pub(crate) fn leading_text(units: &[Unit]) -> (String, &[Unit]) {
    let bytes = units.iter().map_while(|unit| match unit {
        Unit::Byte(byte) => Some(*byte),
        Unit::Token(_) => None,
    });
    let bytes: Vec<_> = bytes.collect();
    (String::from_utf8_lossy(&bytes).into_owned(), &units[bytes.len()..])
}

/// `units` up to their first token, as a lexeme would see them. `None` if no lexeme can hold that token.
pub(crate) fn as_text(units: &[Unit], vocabulary: &Vocabulary) -> Option<String> {
    match leading_text(units) {
        (text, &[Unit::Token(token), ..]) => {
            let name = vocabulary.bytes(token).filter(|_| vocabulary.kind(token) == Some(TokenKind::Text))?;
            Some(text + &String::from_utf8_lossy(name))
        }
        (text, _) => Some(text),
    }
}

impl Lark {
    /// Exactly `units`.
    ///
    /// Each character is a lexeme of its own. The lexer takes the longest match and never backs up, so it would
    /// lose `a` followed by `bd` if `abc` were one lexeme.
    pub(crate) fn literal(&mut self, mut units: &[Unit]) -> Rule {
        let mut symbols = Vec::new();
        while !units.is_empty() {
            let text;
            (text, units) = leading_text(units);
            symbols.extend(text.chars().map(|c| self.rule(lark_literal(&c.to_string())).to_string()));
            if let Some(Unit::Token(token)) = units.split_off_first() {
                symbols.push(self.rule(format!("<[{token}]>")).to_string());
            }
        }
        self.rule(if symbols.is_empty() { lark_literal("") } else { symbols.join(" ") })
    }

    pub(crate) fn text(&mut self, text: &str) -> Terminal {
        self.terminal(lark_literal(text))
    }

    pub(crate) fn any_text(&mut self) -> Terminal {
        self.regex("(?s:.*)")
    }

    /// Any of `content` that does not hold `close`, and then `close`.
    pub(super) fn closed_by(&mut self, content: Terminal, close: &[Unit], vocabulary: &Vocabulary) -> Rule {
        let (text, rest) = leading_text(close);
        let (any, end) = (self.any_text(), self.text(&text));
        let lexeme = match as_text(close, vocabulary).map(|name| self.text(&name)) {
            _ if rest.is_empty() => format!("({content} {end}) & ~({any} {end} {})", self.regex("(?s:.+)")),
            // Where a token is allowed as itself, it is not taken as text. Without an exception, masks are cheaper.
            Some(name) if content != any || !text.is_empty() => {
                format!("({content} {end}) & ~({any} {name} {any})")
            }
            _ => format!("{content} {end}"),
        };
        let (lexeme, rest) = (self.terminal(lexeme), self.literal(rest));
        self.rule(format!("{lexeme} {rest}"))
    }
}
