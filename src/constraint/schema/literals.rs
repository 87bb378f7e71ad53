//! Lark for the fixed text and the marker tokens around a value.

use super::lark::{Lark, Rule, Terminal};
use super::notation::Unit;
use crate::constraint::grammar::lark_literal;
use crate::{TokenKind, Vocabulary};

/// Splits `units` into the text before their first token, and the rest.
pub(crate) fn leading_text(units: &[Unit]) -> (String, &[Unit]) {
    let bytes = units.iter().map_while(|unit| match unit {
        Unit::Byte(byte) => Some(*byte),
        Unit::Token(_) => None,
    });
    let bytes: Vec<_> = bytes.collect();
    (String::from_utf8_lossy(&bytes).into_owned(), &units[bytes.len()..])
}

/// The text of `units` up to and including their first token, as a lexeme would read it. `None` if that token is not a
/// text token, so that no lexeme can match it.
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
    /// A rule that matches exactly `units`.
    ///
    /// Each character is a lexeme of its own. The lexer takes the longest match and never backtracks, so if `abc` were
    /// one lexeme, it would fail on `a` followed by `bd`.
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

    /// A rule for a text of `content` that does not contain `close`, followed by `close`.
    ///
    /// The lexeme ends at the first `close` that follows valid content. So `close` only has to be ruled out after the
    /// texts in `unfinished`, which start valid content but are not valid yet. That is far cheaper than ruling it out
    /// everywhere.
    pub(super) fn closed_by(
        &mut self,
        content: Terminal,
        unfinished: Option<Terminal>,
        close: &[Unit],
        vocabulary: &Vocabulary,
    ) -> Rule {
        let (text, rest) = leading_text(close);
        let mut lexeme = format!("{content} {}", self.text(&text));
        if let Some((unfinished, close)) = unfinished.zip(as_text(close, vocabulary)) {
            // `~""` matches any bytes, not just valid characters. So the lexer sees at once that a state is dead,
            // without a search through the content.
            let more = self.terminal(r#"~"""#.to_owned());
            let after = if rest.is_empty() { more } else { self.terminal(format!("{more}?")) };
            lexeme = format!("({lexeme}) & ~({unfinished} {} {after})", self.text(&close));
        }
        let (lexeme, rule) = (self.terminal(lexeme), self.declare());
        if rest.is_empty() {
            self.define(format_args!("{rule}[lazy]"), &lexeme.to_string());
        } else {
            let rest = self.literal(rest);
            self.define(rule, &format!("{lexeme} {rest}"));
        }
        rule
    }
}
