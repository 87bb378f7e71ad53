//! [`Grammar`], which holds the source of a grammar in any of the supported notations, and its errors.

use std::sync::Arc;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use super::gbnf;
use super::lark::LarkSource;
use super::schema::{self, Relaxation, Strictness, Translation, Whitespace};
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
    #[error(
        "the schema keyword `{keyword}` at #{pointer} cannot be enforced{}; lenient mode leaves it out \
         (--json-schema-lenient, Grammar::json_schema_lenient)",
        schema::cause(keyword)
    )]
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
    /// A schema is malformed, allows no value, or is too complex.
    #[error("the schema at #{pointer}: {message}")]
    #[non_exhaustive]
    Schema {
        /// The JSON pointer of the part at fault.
        pointer: String,
        /// What is wrong there.
        message: String,
    },
    /// The value is not a schema, but the object that an API wraps one in. Read as a schema, it would allow any JSON.
    #[error("this is OpenAI's wrapper for a schema, or one like it; give the schema itself, at #{pointer}")]
    #[non_exhaustive]
    Wrapper {
        /// The JSON pointer of the schema inside.
        pointer: String,
    },
}

/// A language that the output must belong to. Cheap to clone.
///
/// It is independent of any model, and a [`GrammarCache`](super::GrammarCache) compiles it for one.
/// The source of a grammar may start with a byte-order mark, and its lines may end in CRLF or CR.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Grammar(Source);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Source {
    Schema(Arc<Translation>),
    Lark(Arc<LarkSource>),
    Gbnf(Arc<str>),
    /// The grammar of a chat turn. Its Lark may refer to the grammar `answer` by the name [`Grammar::ANSWER`].
    #[cfg_attr(not(feature = "chat"), expect(dead_code))]
    Turn {
        lark: Arc<str>,
        answer: Option<Box<Grammar>>,
    },
}

impl Grammar {
    /// The longest source, in bytes.
    pub const MAX_BYTES: usize = 1 << 20;
    /// The deepest nesting of a schema's JSON, and of GBNF's groups and repetitions.
    pub const MAX_DEPTH: usize = 100;

    /// The name by which a turn's Lark refers to the grammar of the answer.
    pub(crate) const ANSWER: &str = "answer";

    /// JSON that is valid under `schema`, on one line, as in `{"a": 1, "b": [2, 3]}`.
    ///
    /// A complete text always validates, and an incomplete one can always be completed. Properties come
    /// in the schema's order.
    ///
    /// # Errors
    /// If the schema is malformed or over a limit, allows no value, or has a keyword that cannot be enforced.
    pub fn json_schema(schema: &Value) -> Result<Self> {
        Self::json_schema_with(schema, Whitespace::default())
    }

    /// As [`json_schema`](Self::json_schema), with other whitespace.
    ///
    /// # Errors
    /// As [`json_schema`](Self::json_schema).
    pub fn json_schema_with(schema: &Value, whitespace: Whitespace) -> Result<Self> {
        Self::of_schema(schema, whitespace, Strictness::Strict)
    }

    /// As [`json_schema_with`](Self::json_schema_with), from the schema's text.
    ///
    /// # Errors
    /// As [`json_schema`](Self::json_schema), and if `text` is not JSON.
    pub fn json_schema_text(text: &str, whitespace: Whitespace) -> Result<Self> {
        Self::json_schema_with(&parse_json(text)?, whitespace)
    }

    /// As [`json_schema_with`](Self::json_schema_with), but what cannot be enforced is left out, and listed in
    /// [`relaxations`](Self::relaxations). The output may then break those keywords, and no others.
    ///
    /// ```
    /// use ggml_sampler::constraint::{Grammar, Whitespace};
    ///
    /// let schema = serde_json::json!({"properties": {"tags": {"type": "array", "uniqueItems": true}}});
    /// let grammar = Grammar::json_schema_lenient(&schema, Whitespace::Spaced)?;
    /// let [relaxed] = grammar.relaxations() else { panic!() };
    /// assert_eq!((&*relaxed.keyword, &*relaxed.pointer), ("uniqueItems", "/properties/tags"));
    /// # Ok::<(), ggml_sampler::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the schema is malformed or over a limit, or allows no value.
    pub fn json_schema_lenient(schema: &Value, whitespace: Whitespace) -> Result<Self> {
        Self::of_schema(schema, whitespace, Strictness::Lenient)
    }

    /// As [`json_schema_lenient`](Self::json_schema_lenient), from the schema's text.
    ///
    /// # Errors
    /// As [`json_schema_lenient`](Self::json_schema_lenient), and if `text` is not JSON.
    pub fn json_schema_text_lenient(text: &str, whitespace: Whitespace) -> Result<Self> {
        Self::json_schema_lenient(&parse_json(text)?, whitespace)
    }

    fn of_schema(schema: &Value, whitespace: Whitespace, strictness: Strictness) -> Result<Self> {
        Ok(Self(Source::Schema(Arc::new(schema::translate(schema, &whitespace.into(), strictness)?))))
    }

    /// The keywords that a lenient constructor left out. Empty for any other grammar.
    pub fn relaxations(&self) -> &[Relaxation] {
        match &self.0 {
            Source::Schema(schema) => &schema.relaxations,
            Source::Lark(lark) => &lark.relaxations,
            Source::Gbnf(_) | Source::Turn { .. } => &[],
        }
    }

    /// Text that matches `pattern` as a whole, in the syntax of the `regex` crate.
    ///
    /// # Errors
    /// If the pattern is too long. Its syntax is checked when it is compiled.
    pub fn regex(pattern: &str) -> Result<Self> {
        // Lark writes a pattern between slashes and on one line, so slashes and line breaks must be escaped.
        let mut literal = String::new();
        let mut escaped = false;
        for c in checked_source(pattern)?.chars() {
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
        Self::of_lark(&format!("start: {body}"), Strictness::Strict)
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
    /// A `%json` schema in it is treated as by [`json_schema_with`](Self::json_schema_with), with
    /// [`Whitespace::Flexible`].
    ///
    /// # Errors
    /// If the text is too long, or a schema in it is refused. Its syntax is checked when it is compiled.
    pub fn lark(text: &str) -> Result<Self> {
        Self::of_lark(checked_source(text)?, Strictness::Strict)
    }

    /// As [`lark`](Self::lark), with its schemas treated as by [`json_schema_lenient`](Self::json_schema_lenient).
    ///
    /// # Errors
    /// As [`lark`](Self::lark).
    pub fn lark_lenient(text: &str) -> Result<Self> {
        Self::of_lark(checked_source(text)?, Strictness::Lenient)
    }

    fn of_lark(text: &str, strictness: Strictness) -> Result<Self> {
        Ok(Self(Source::Lark(Arc::new(LarkSource::read(text, strictness)?))))
    }

    /// A grammar in llama.cpp's GBNF, from its rule `root`.
    ///
    /// # Errors
    /// If the text is over a limit or has a mistake. Token names are looked up when it is compiled.
    pub fn gbnf(text: &str) -> Result<Self> {
        let text = checked_source(text)?;
        gbnf::parse(text)?;
        Ok(Self(Source::Gbnf(text.into())))
    }

    #[cfg(feature = "chat")]
    pub(crate) fn turn(lark: String, answer: Option<Self>) -> Self {
        Self(Source::Turn { lark: lark.into(), answer: answer.map(Box::new) })
    }

    /// Whether one text may be parsed in many ways. That is assumed of any rules that a user wrote.
    pub(super) fn may_be_ambiguous(&self) -> bool {
        match &self.0 {
            Source::Schema(_) => false,
            Source::Lark(_) | Source::Gbnf(_) => true,
            Source::Turn { answer, .. } => answer.as_deref().is_some_and(Self::may_be_ambiguous),
        }
    }

    /// The size of the source, with its schemas translated.
    pub(super) fn n_bytes(&self) -> usize {
        match &self.0 {
            Source::Schema(schema) => schema.lark.len(),
            Source::Lark(lark) => lark.schemas.iter().chain([&lark.main]).map(String::len).sum(),
            Source::Gbnf(text) => text.len(),
            Source::Turn { lark, answer } => lark.len() + answer.as_deref().map_or(0, Self::n_bytes),
        }
    }

    /// Converts the grammar to llguidance's input, which is one or more grammars in Lark.
    pub(super) fn lower(
        &self,
        vocabulary: &Vocabulary,
        lexeme_size: gbnf::LexemeSize,
    ) -> Result<TopLevelGrammar, GrammarError> {
        Ok(match &self.0 {
            Source::Schema(schema) => TopLevelGrammar::from_lark(schema.lark.clone()),
            Source::Lark(lark) => {
                let mut grammar = TopLevelGrammar::from_lark(lark.main.clone());
                grammar.grammars.extend(lark.schemas.iter().enumerate().map(|(i, schema)| {
                    GrammarWithLexer {
                        name: Some(LarkSource::name(i)),
                        ..GrammarWithLexer::from_lark(schema.clone())
                    }
                }));
                grammar
            }
            Source::Gbnf(text) => TopLevelGrammar::from_lark(gbnf::to_lark(text, vocabulary, lexeme_size)?),
            Source::Turn { lark, answer } => {
                let mut grammar = TopLevelGrammar::from_lark(lark.to_string());
                if let Some(answer) = answer {
                    grammar.grammars.extend(answer.lower(vocabulary, lexeme_size)?.grammars);
                    grammar.grammars[1].name = Some(Self::ANSWER.to_owned());
                }
                grammar
            }
        })
    }
}

/// Checks the length of `text`, and strips its byte-order mark.
fn checked_source(text: &str) -> Result<&str, GrammarError> {
    if text.len() > Grammar::MAX_BYTES {
        return Err(GrammarError::TooLong(text.len()));
    }
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

fn parse_json(text: &str) -> Result<Value, GrammarError> {
    serde_json::from_str(checked_source(text)?).map_err(syntax_error)
}

/// Converts an error of `serde_json`, and moves the position out of its message into fields.
pub(super) fn syntax_error(error: serde_json::Error) -> GrammarError {
    let (line, column) = (error.line(), error.column());
    let message = error.to_string().replace(&format!(" at line {line} column {column}"), "");
    GrammarError::Syntax { line, column: column.max(1), message }
}

/// The line and the column of the byte at `offset`, both from 1.
pub(super) fn line_and_column(source: &str, offset: usize) -> (usize, usize) {
    let before = source[..offset].replace("\r\n", "\n");
    let lines = || before.rsplit(['\n', '\r']);
    (lines().count(), lines().next().map_or(0, |line| line.chars().count()) + 1)
}

/// Quotes `text` as a Lark string. That is a JSON string, except that DEL must be escaped too.
pub(super) fn lark_literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
