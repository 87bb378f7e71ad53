//! Prepares a grammar in Lark for llguidance.

use serde_json::{Deserializer, Value};

use super::grammar::{place, syntax_error};
use super::schema::{self, Relaxation, Spacing, Strictness};
use super::{GrammarError, repeats};

/// A grammar with its `%json` schemas translated. Lines keep their numbers.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Lark {
    pub main: String,
    /// Grammars that `main` names by [`name`](Self::name).
    pub schemas: Vec<String>,
    pub relaxations: Vec<Relaxation>,
}

impl Lark {
    /// More than any one schema's grammar, so that many of them cannot add up without bound.
    const MAX_SCHEMA_BYTES: usize = 32 << 20;

    pub(super) fn name(index: usize) -> String {
        format!("json-schema-{index}")
    }

    pub(super) fn read(source: &str, strictness: Strictness) -> Result<Self, GrammarError> {
        let (mut lark, mut rest, mut n_schema_bytes) = (Self::default(), source, 0);
        // A rule cannot go on after a line break, so those inside a schema wait for the end of its line.
        let mut owed_lines = 0;
        while let Some(first) = rest.chars().next() {
            if let Some(json) = rest.strip_prefix("%json") {
                rest = lark.schema(json, strictness).map_err(|error| in_context(source, json, error))?;
                owed_lines += place(json, json.len() - rest.len()).0 - 1;
                n_schema_bytes += lark.schemas.last().map_or(0, String::len);
                if n_schema_bytes > Self::MAX_SCHEMA_BYTES {
                    return Err(GrammarError::Compile("its schemas together are too complex".into()));
                }
                continue;
            }
            let is_comment = first == '#' || rest.starts_with("//");
            let len = match first {
                _ if is_comment => rest.find(['\n', '\r']),
                '"' | '/' => closed(rest, first),
                '<' => rest[1..].find(|c: char| c == '>' || c == '<' || c.is_whitespace()).map(|end| end + 1),
                _ => Some(first.len_utf8()),
            };
            let piece;
            (piece, rest) = rest.split_at(len.unwrap_or(rest.len()));
            match piece.strip_prefix('/').and_then(|piece| piece.strip_suffix('/')) {
                // Under the flag `x`, the pattern would need another parser.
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

    /// Takes the schema that `text` starts with, and returns the rest.
    fn schema<'a>(&mut self, text: &'a str, strictness: Strictness) -> Result<&'a str, GrammarError> {
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        let mut value = values.next().unwrap_or_else(|| serde_json::from_str("")).map_err(syntax_error)?;
        let spacing = Spacing::take_from(&mut value);
        let translation = schema::translate(&value, &spacing, strictness)?;
        self.main += &format!("@{} ", Self::name(self.schemas.len()));
        self.schemas.push(translation.lark);
        self.relaxations.extend(translation.relaxations);
        Ok(&text[values.byte_offset()..])
    }
}

/// The length of the string or the regular expression that `text` starts with.
fn closed(text: &str, quote: char) -> Option<usize> {
    let mut escaped = false;
    let closes = |c| {
        let closes = c == quote && !escaped;
        escaped = c == '\\' && !escaped;
        closes
    };
    text[1..].find(closes).map(|end| end + 2)
}

fn flags(after_pattern: &str) -> &str {
    after_pattern.split(|c: char| !c.is_ascii_lowercase()).next().unwrap_or_default()
}

/// Counts the place of a mistake in a schema's JSON from the start of the grammar.
fn in_context(source: &str, json: &str, error: GrammarError) -> GrammarError {
    let GrammarError::Syntax { line, column, message } = error else { return error };
    let (start_line, start_column) = place(source, source.len() - json.len());
    let column = if line == 1 { start_column + column - 1 } else { column };
    GrammarError::Syntax { line: start_line + line - 1, column, message }
}
