//! The source of a grammar.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use serde_json::Value;

use super::gbnf;
use super::schema::{self, Whitespace};
use crate::{Result, Vocabulary};

/// Why a [`Grammar`] was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GrammarError {
    /// A GBNF grammar or the text of a schema has a mistake at this place.
    #[error("line {line}, column {column}: {message}")]
    Syntax {
        /// The line, from 1.
        line: usize,
        /// The column in characters, from 1.
        column: usize,
        /// What is wrong there.
        message: String,
    },
    /// A schema uses a keyword that cannot be enforced token by token.
    #[error("the schema keyword `{keyword}` at #{pointer} cannot be enforced")]
    Keyword {
        /// The keyword.
        keyword: String,
        /// The JSON pointer of the schema that holds it.
        pointer: String,
    },
    /// The source is longer than [`Grammar::MAX_BYTES`].
    #[error("the grammar has {0} bytes, and the limit is {limit}", limit = Grammar::MAX_BYTES)]
    TooLong(usize),
    /// A schema nests deeper than [`Grammar::MAX_DEPTH`].
    #[error("the schema nests deeper than the limit of {limit} levels", limit = Grammar::MAX_DEPTH)]
    TooDeep,
    /// The grammar could not be compiled, for this reason.
    #[error("the grammar does not compile: {0}")]
    Compile(String),
}

/// A language that the output must belong to. Cheap to clone.
///
/// It is independent of any model, and a [`GrammarCache`](super::GrammarCache) compiles it for one.
/// Every text may start with a byte-order mark, and its lines may end in CRLF.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Grammar(Source);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Source {
    // Text, because equal `Value`s may order their properties differently, and that order is enforced.
    Schema(Arc<str>),
    Lark(Arc<str>),
    Gbnf(Arc<str>),
}

impl Grammar {
    /// The longest source, in bytes.
    pub const MAX_BYTES: usize = 1 << 20;
    /// The deepest nesting of a schema's JSON, and of GBNF's groups and repetitions.
    pub const MAX_DEPTH: usize = 100;

    /// JSON that is valid under `schema`, on one line, as in `{"a": 1, "b": [2, 3]}`.
    ///
    /// Properties come in the schema's order.
    ///
    /// # Errors
    /// If the schema is over a limit, or has a keyword that cannot be enforced.
    pub fn json_schema(schema: &Value) -> Result<Self> {
        Self::json_schema_with(schema, Whitespace::default())
    }

    /// As [`json_schema`](Self::json_schema), with other whitespace.
    ///
    /// # Errors
    /// As [`json_schema`](Self::json_schema).
    pub fn json_schema_with(schema: &Value, whitespace: Whitespace) -> Result<Self> {
        Ok(Self(Source::Schema(source(&schema::prepare(schema, whitespace)?.to_string())?)))
    }

    /// As [`json_schema_with`](Self::json_schema_with), from the schema's text.
    ///
    /// # Errors
    /// As [`json_schema`](Self::json_schema), and if `text` is not JSON.
    pub fn json_schema_text(text: &str, whitespace: Whitespace) -> Result<Self> {
        let schema = serde_json::from_str(&source(text)?).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            let message = error.to_string().replace(&format!(" at line {line} column {column}"), "");
            GrammarError::Syntax { line, column: column.max(1), message }
        })?;
        Self::json_schema_with(&schema, whitespace)
    }

    /// Text that matches `pattern` as a whole, in the syntax of the `regex` crate.
    ///
    /// # Errors
    /// If the pattern is too long. Its syntax is checked when it is compiled.
    pub fn regex(pattern: &str) -> Result<Self> {
        let mut literal = String::new();
        let mut escaped = false;
        for c in source(pattern)?.chars() {
            if !escaped && matches!(c, '/' | '\n' | '\r') {
                literal.push('\\');
            }
            literal.push(match c {
                '\n' => 'n',
                '\r' => 'r',
                _ => c,
            });
            escaped = !escaped && c == '\\';
        }
        if escaped {
            return Err(GrammarError::Compile("the pattern ends in a lone backslash".into()).into());
        }
        let body = if literal.is_empty() { "\"\"".to_owned() } else { format!("/{literal}/") };
        Ok(Self(Source::Lark(format!("start: {body}").into())))
    }

    /// Exactly one of `choices`.
    ///
    /// # Errors
    /// If there are none, or they are too long.
    pub fn choice<S: AsRef<str>>(choices: impl IntoIterator<Item = S>) -> Result<Self> {
        let literals: Vec<_> = choices.into_iter().map(|choice| lark_literal(choice.as_ref())).collect();
        if literals.is_empty() {
            return Err(crate::Error::invalid("choices", "[]", "there must be at least one"));
        }
        Self::lark(&format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")))
    }

    /// A grammar in llguidance's dialect of Lark, from its rule `start`.
    ///
    /// # Errors
    /// If the text is too long. Its syntax is checked when it is compiled.
    pub fn lark(text: &str) -> Result<Self> {
        Ok(Self(Source::Lark(source(text)?)))
    }

    /// A grammar in llama.cpp's GBNF, from its rule `root`.
    ///
    /// # Errors
    /// If the text is over a limit or has a mistake. Token names are looked up when it is compiled.
    pub fn gbnf(text: &str) -> Result<Self> {
        let text = source(text)?;
        gbnf::parse(&text)?;
        Ok(Self(Source::Gbnf(text)))
    }

    pub(super) fn is_json(&self) -> bool {
        matches!(self.0, Source::Schema(_))
    }

    pub(super) fn n_bytes(&self) -> usize {
        let (Source::Schema(text) | Source::Lark(text) | Source::Gbnf(text)) = &self.0;
        text.len()
    }

    pub(super) fn lower(
        &self,
        vocabulary: &Vocabulary,
        lexemes: gbnf::Lexemes,
    ) -> Result<TopLevelGrammar, GrammarError> {
        Ok(match &self.0 {
            Source::Schema(text) => TopLevelGrammar::from_json_schema(
                serde_json::from_str(text).map_err(|error| GrammarError::Compile(error.to_string()))?,
            ),
            Source::Lark(text) => TopLevelGrammar::from_lark(text.to_string()),
            Source::Gbnf(text) => TopLevelGrammar::from_lark(gbnf::to_lark(text, vocabulary, lexemes)?),
        })
    }
}

fn source(text: &str) -> Result<Arc<str>, GrammarError> {
    if text.len() > Grammar::MAX_BYTES {
        return Err(GrammarError::TooLong(text.len()));
    }
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).into())
}

/// Lark quotes strings as JSON does, but wants DEL escaped too.
pub(super) fn lark_literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
