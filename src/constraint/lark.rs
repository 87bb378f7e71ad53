//! Prepares a user's Lark grammar for llguidance.
//!
//! Each `%json` schema is replaced by a reference to our own translation of it, and regular expressions are rewritten
//! by [`repeats`]. The text is only scanned, not parsed: llguidance checks its syntax.

use serde_json::{Deserializer, Value};

use super::grammar::{line_and_column, syntax_error};
use super::schema::{self, Relaxation, Spacing, Strictness};
use super::{GrammarError, repeats};

/// A Lark grammar with its `%json` schemas translated.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct LarkSource {
    /// The user's grammar. Its lines keep their numbers, so that llguidance's errors point to the right place.
    pub main: String,
    /// The Lark of each schema. `main` refers to them by [`name`](Self::name).
    pub schemas: Vec<String>,
    pub relaxations: Vec<Relaxation>,
}

impl LarkSource {
    /// The limit on the Lark of all schemas together. It is above the limit for a single schema.
    const MAX_SCHEMA_BYTES: usize = 32 << 20;

    /// The name of the grammar for the schema at `index`.
    pub(super) fn name(index: usize) -> String {
        format!("json-schema-{index}")
    }

    pub(super) fn read(source: &str, strictness: Strictness) -> Result<Self, GrammarError> {
        let (mut lark, mut rest, mut n_schema_bytes) = (Self::default(), source, 0);
        // The line breaks inside a schema are put back at the end of its last line, since a break would end the rule.
        let mut owed_lines = 0;
        while let Some(first) = rest.chars().next() {
            if let Some(json) = rest.strip_prefix("%json") {
                rest = lark.take_schema(json, strictness).map_err(|error| in_context(source, json, error))?;
                owed_lines += line_and_column(json, json.len() - rest.len()).0 - 1;
                n_schema_bytes += lark.schemas.last().map_or(0, String::len);
                if n_schema_bytes > Self::MAX_SCHEMA_BYTES {
                    return Err(GrammarError::Compile("its schemas together are too complex".into()));
                }
                continue;
            }
            let is_comment = first == '#' || rest.starts_with("//");
            // Comments, strings, patterns and token names are taken whole, since a `%json` inside them is only text.
            let len = match first {
                _ if is_comment => rest.find(['\n', '\r']),
                '"' | '/' => quoted_len(rest, first),
                '<' => rest[1..].find(|c: char| c == '>' || c == '<' || c.is_whitespace()).map(|end| end + 1),
                _ => Some(first.len_utf8()),
            };
            let piece;
            (piece, rest) = rest.split_at(len.unwrap_or(rest.len()));
            match piece.strip_prefix('/').and_then(|piece| piece.strip_suffix('/')) {
                // The flag `x` changes the syntax of a pattern, which `disambiguate` would then misread.
                Some(pattern) if !is_comment && !flags(rest).contains('x') => {
                    lark.main.extend(["/", &repeats::disambiguate(pattern), "/"]);
                }
                _ if piece == "\n" || piece == "\r" && !rest.starts_with('\n') => {
                    lark.main += &"\n".repeat(1 + std::mem::take(&mut owed_lines));
                }
                _ => lark.main += piece,
            }
        }
        Ok(lark)
    }

    /// Translates the schema that `text` starts with, appends a reference to it, and returns the text after it.
    fn take_schema<'a>(&mut self, text: &'a str, strictness: Strictness) -> Result<&'a str, GrammarError> {
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        // If there is no value at all, parsing an empty text gives the error for that.
        let mut value = values.next().unwrap_or_else(|| serde_json::from_str("")).map_err(syntax_error)?;
        let spacing = Spacing::take_from(&mut value);
        let translation = schema::translate(&value, &spacing, strictness)?;
        self.main += &format!("@{} ", Self::name(self.schemas.len()));
        self.schemas.push(translation.lark);
        self.relaxations.extend(translation.relaxations);
        Ok(&text[values.byte_offset()..])
    }
}

/// The length in bytes, with both quotes, of the string or pattern that `text` starts with. `None` if it is never
/// closed.
fn quoted_len(text: &str, quote: char) -> Option<usize> {
    let mut escaped = false;
    let closes = |c| {
        let closes = c == quote && !escaped;
        escaped = c == '\\' && !escaped;
        closes
    };
    text[1..].find(closes).map(|end| end + 2)
}

/// The flags that follow a pattern's closing slash.
fn flags(after_pattern: &str) -> &str {
    after_pattern.split(|c: char| !c.is_ascii_lowercase()).next().unwrap_or_default()
}

/// Makes the position of a syntax error count from the start of `source`, and not from its tail `json`.
fn in_context(source: &str, json: &str, error: GrammarError) -> GrammarError {
    let GrammarError::Syntax { line, column, message } = error else { return error };
    let (start_line, start_column) = line_and_column(source, source.len() - json.len());
    let column = if line == 1 { start_column + column - 1 } else { column };
    GrammarError::Syntax { line: start_line + line - 1, column, message }
}
