//! Translates a JSON Schema into Lark.
//!
//! llguidance has a translation of its own, but it matches patterns against escaped text, allows few escapes, and can
//! lead to a comma that nothing may follow. Ours keeps two promises: a complete text validates, and every prefix can be
//! completed.
//!
//! The translation has five stages:
//!
//! 1. `document` numbers the subschemas, which are called *parts*, and resolves `$ref`.
//! 2. `keywords` reads what each part demands of a value.
//! 3. `expand` multiplies out `allOf`, `anyOf`, `oneOf` and `$ref` into `shapes`.
//! 4. `overlap` checks that the options of each `oneOf` exclude each other.
//! 5. `write` makes the grammar, for JSON or for a tool's arguments in the model's own `notation`.
//!
//! A keyword that cannot be enforced goes to the `report`, which refuses the schema or lists the keyword.

// Only `chat` writes the grammars of arguments.
#![cfg_attr(not(feature = "chat"), allow(dead_code, unused_imports))]

mod count;
mod decimal;
mod document;
mod ecma;
mod escapes;
mod expand;
mod formats;
mod keywords;
mod lark;
mod literals;
mod notation;
mod numbers;
mod numerals;
mod overlap;
mod pattern;
mod report;
mod search;
mod shapes;
mod strings;
mod write;

use serde::Deserialize;
use serde_json::Value;

use self::document::{Document, Part};
pub(crate) use self::keywords::Kinds;
use self::keywords::RefSiblings;
pub(crate) use self::lark::{Lark, Rule, Terminal};
pub(crate) use self::literals::{as_text, leading_text};
pub(crate) use self::notation::{
    ArgumentKinds, Frame, Literal, NAME_ENDS, Notation, Quotes, Syntax, Tags, Unit,
};
pub use self::report::Relaxation;
use self::report::Report;
pub(crate) use self::report::Strictness;
pub(super) use self::report::cause;
use self::shapes::Shapes;
pub(crate) use self::write::Dialect;
use super::{Grammar, GrammarError};

/// The whitespace in generated JSON.
///
/// It is always bounded, since a model that may pad forever often does. Where it is fixed, whole
/// runs such as `", "name": "` are forced, and jump-forward skips them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Whitespace {
    /// One space after each comma and colon: `{"a": 1, "b": 2}`.
    #[default]
    Spaced,
    /// None: `{"a":1,"b":2}`.
    Compact,
    /// The model's choice, up to two line breaks and 40 spaces or tabs at a time.
    Flexible,
}

/// The separators and whitespace of generated JSON, as regular expressions.
pub(super) struct Spacing {
    item_separator: String,
    key_separator: String,
    /// Whitespace that may come once between any two lexemes.
    skipped: Option<String>,
}

impl From<Whitespace> for Spacing {
    fn from(whitespace: Whitespace) -> Self {
        let space = if whitespace == Whitespace::Spaced { " " } else { "" };
        Self {
            item_separator: format!(",{space}"),
            key_separator: format!(":{space}"),
            skipped: (whitespace == Whitespace::Flexible)
                .then(|| r"\n{1,2}[ \t]{0,40}|[ \t]{1,40}".to_owned()),
        }
    }
}

impl Spacing {
    /// Reads the spacing of a `%json` schema from llguidance's `x-guidance` options, and removes them from the schema.
    ///
    /// If `x-guidance` has any other option, it stays in the schema, where it is later reported as unenforceable.
    pub(super) fn take_from(schema: &mut Value) -> Self {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Options {
            item_separator: Option<String>,
            key_separator: Option<String>,
            whitespace_flexible: Option<bool>,
            whitespace_pattern: Option<String>,
        }
        let flexible = Self::from(Whitespace::Flexible);
        let Some(Ok(options)) = schema.get("x-guidance").map(Options::deserialize) else { return flexible };
        schema.as_object_mut().map(|schema| schema.shift_remove("x-guidance"));
        Self {
            item_separator: options.item_separator.unwrap_or(flexible.item_separator),
            key_separator: options.key_separator.unwrap_or(flexible.key_separator),
            skipped: options
                .whitespace_pattern
                .or(flexible.skipped.filter(|_| options.whitespace_flexible != Some(false))),
        }
    }
}

/// The error for a demand on numbers or strings that would make the grammar too large, or its masks too slow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct TooCostly;

/// A schema's grammar in Lark, with the keywords that it does not enforce.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Translation {
    pub lark: String,
    pub relaxations: Vec<Relaxation>,
}

/// Translates `schema` into a whole grammar for JSON.
pub(super) fn translate(
    schema: &Value,
    spacing: &Spacing,
    strictness: Strictness,
) -> Result<Translation, GrammarError> {
    let (lark, relaxations) = with_shapes(schema, strictness, |document, shapes, report| {
        write::json(document, shapes, report, spacing)
    })?;
    Ok(Translation { lark, relaxations })
}

/// A tool's arguments, as a rule of a larger grammar.
pub(crate) struct Arguments {
    pub rule: Rule,
    pub kinds: ArgumentKinds,
    pub relaxations: Vec<Relaxation>,
}

/// Translates the schema of a tool's parameters into a rule, which is added to `lark`.
pub(crate) fn translate_arguments(
    schema: &Value,
    dialect: Dialect<'_>,
    strictness: Strictness,
    lark: &mut Lark,
) -> Result<Arguments, GrammarError> {
    let ((rule, kinds), relaxations) = with_shapes(schema, strictness, |document, shapes, report| {
        write::arguments(document, shapes, report, lark, dialect)
    })?;
    Ok(Arguments { rule, kinds, relaxations })
}

/// Checks and expands a schema, and calls `write` on its shapes. Returns the result with all relaxed keywords.
fn with_shapes<T>(
    schema: &Value,
    strictness: Strictness,
    write: impl FnOnce(&Document<'_>, &Shapes<'_>, &mut Report) -> Result<T, GrammarError>,
) -> Result<(T, Vec<Relaxation>), GrammarError> {
    if deeper_than(schema, Grammar::MAX_DEPTH) {
        return Err(GrammarError::TooDeep);
    }
    let n_bytes = schema.to_string().len();
    if n_bytes > Grammar::MAX_BYTES {
        return Err(GrammarError::TooLong(n_bytes));
    }
    if let Some(pointer) = wrapped_schema(schema) {
        return Err(GrammarError::Wrapper { pointer: pointer.to_owned() });
    }
    Document::open(schema, |mut document| {
        let mut report = Report::new(strictness);
        let shapes = expand::expand(&mut document, &mut report, RefSiblings::Enforced)?;
        overlap::check(&document, &shapes, &mut report)?;
        let has_one_of = shapes.slots.iter().any(|slot| !slot.one_ofs.is_empty());
        if has_one_of && document.parts().iter().any(Part::has_ignorable_ref_siblings) {
            // Older drafts ignore the keywords beside a `$ref`, so the options of a `oneOf` must differ without them
            // too.
            let wider =
                expand::expand(&mut document, &mut Report::new(Strictness::Lenient), RefSiblings::Ignored)?;
            overlap::check(&document, &wider, &mut report)?;
        }
        Ok((write(&document, &shapes, &mut report)?, report.relaxations))
    })
}

fn deeper_than(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(|item| deeper_than(item, levels - 1)),
        Value::Object(map) => levels == 0 || map.values().any(|item| deeper_than(item, levels - 1)),
        _ => false,
    }
}

/// If `root` is an API's wrapper around a schema, returns the JSON pointer of the schema inside. A wrapper that was
/// read as a schema would allow any value.
fn wrapped_schema(root: &Value) -> Option<&'static str> {
    const PLACES: [&str; 8] = [
        "/schema",
        "/json_schema/schema",
        "/response_format/json_schema/schema",
        "/format/schema",
        "/parameters",
        "/function/parameters",
        "/input_schema",
        "/inputSchema",
    ];
    const DEMANDS: [&str; 8] = ["properties", "items", "$ref", "allOf", "anyOf", "oneOf", "enum", "const"];
    let has_type = root
        .get("type")
        .is_some_and(|name| ["json_schema", "json_object", "function"].iter().all(|api| name != api));
    let is_schema = has_type || DEMANDS.iter().any(|keyword| root.get(keyword).is_some());
    PLACES.into_iter().find(|place| !is_schema && root.pointer(place).is_some_and(Value::is_object))
}
