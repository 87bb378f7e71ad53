//! The ways in which models write a tool's arguments: as JSON, as something like it, or between tags.

use std::collections::HashMap;

use super::keywords::Kinds;
use crate::Token;

/// A byte of text, or a token that is matched by its id and not by its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Unit {
    Byte(u8),
    Token(Token),
}

/// A fixed piece of output. Each run of bytes in it is valid UTF-8.
pub(crate) type Literal = Vec<Unit>;

/// How an object of arguments is written.
#[derive(Debug, Clone)]
pub(crate) struct Syntax {
    pub notation: Notation,
    /// The tags around each argument. If there are none, the arguments are written as one object in `notation`.
    pub tags: Option<Tags>,
}

/// How a value is written. The default is JSON on one line.
#[derive(Debug, Clone, Default)]
pub(crate) struct Notation {
    pub quotes: Quotes,
    /// Whether the names in an object have no quotes.
    pub has_bare_names: bool,
    /// Whether `True`, `False` and `None` may stand for `true`, `false` and `null`.
    pub has_python_words: bool,
    /// Whether arrays and objects may span lines.
    pub is_indented: bool,
}

/// How a string is written inside a value.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) enum Quotes {
    #[default]
    Json,
    /// As in JSON, or the same in single quotes.
    Python,
    /// Without escapes, with this literal before and after the string.
    Verbatim(Literal),
}

/// Arguments as `first NAME open VALUE close more NAME open VALUE close last`.
///
/// That covers `<arg name="a">1</arg>` as well as `(a=1, b=2)`.
#[derive(Debug, Clone)]
pub(crate) struct Tags {
    /// The text before the first argument's name.
    pub first: Literal,
    /// The text before each later argument's name.
    pub more: Literal,
    /// The text after the last argument.
    pub last: Literal,
    /// The whole text of a call's arguments if there are none.
    pub none: Literal,
    /// The frame around a value.
    pub value: Frame,
    /// Alternatives to `value.open`, for formats in which that names the value's type.
    pub typed_opens: Vec<Literal>,
    /// The frame around a string that is written without quotes or escapes. If there is none, a string is written as
    /// other values are.
    pub string: Option<Frame>,
}

/// The text around a value: `open` stands between the name and the value, and `close` after the value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Frame {
    pub open: Literal,
    pub close: Literal,
}

impl Tags {
    /// Every text that may open a value's frame.
    pub(crate) fn value_opens(&self) -> impl Iterator<Item = &Literal> {
        [&self.value.open].into_iter().chain(&self.typed_opens)
    }

    /// Whether strings open as other values do, so that only the schema can tell if `12` is a number or a string.
    pub(crate) fn is_ambiguous(&self) -> bool {
        self.string.as_ref().is_some_and(|string| string.open == self.value.open)
    }
}

impl Notation {
    /// Each word for `null`, `true` and `false`, with its kind.
    pub(crate) fn words(&self) -> impl Iterator<Item = (&'static str, Kinds)> + use<> {
        let json = [("null", Kinds::NULL), ("true", Kinds::TRUE), ("false", Kinds::FALSE)];
        let python = [("None", Kinds::NULL), ("True", Kinds::TRUE), ("False", Kinds::FALSE)];
        json.into_iter().chain(self.has_python_words.then_some(python).into_iter().flatten())
    }
}

/// The characters that end a name that has no quotes, besides control characters.
pub(crate) const NAME_ENDS: &str = "\"'<>{},:=";

/// The kinds of value that each argument of a tool may have.
///
/// Where tags are [ambiguous](Tags::is_ambiguous), a text that looks like a value of one of these kinds is that
/// value, and any other is a string. The grammar allows no string that would be misread by this rule.
#[derive(Debug, Clone, Default)]
pub(crate) struct ArgumentKinds {
    pub(super) named: HashMap<String, Kinds>,
    /// The kinds of every argument that is not in `named`.
    pub(super) other: Kinds,
}

impl ArgumentKinds {
    pub(crate) fn of(&self, name: &str) -> Kinds {
        self.named.get(name).copied().unwrap_or(self.other)
    }
}
