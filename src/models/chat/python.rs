//! Filters and functions that templates expect from Python and `transformers`, and that MiniJinja lacks or implements
//! differently.

use jiff::civil::DateTime;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use crate::dumps::{self, Dumps};

pub(super) fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `str`. It differs from MiniJinja's in which floats get an exponent, and in how the exponent is written.
pub(super) fn str(value: &Value) -> String {
    if has_float(value) { repr(value) } else { value.to_string() }
}

fn float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer())
        .then(|| f64::try_from(value.clone()).ok())
        .flatten()
        .filter(|float| float.is_finite())
}

/// The keys and values of a mapping, or the items of a list.
fn entries(value: &Value) -> impl Iterator<Item = (Option<Value>, Value)> {
    let items =
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map).then(|| value.try_iter().ok()).flatten();
    items.into_iter().flatten().map(|item| match value.kind() {
        ValueKind::Map => (Some(item.clone()), value.get_item(&item).unwrap_or_default()),
        _ => (None, item),
    })
}

fn has_float(value: &Value) -> bool {
    float(value).is_some() || entries(value).any(|(_, inner)| has_float(&inner))
}

/// As MiniJinja's debug format, but with floats written as Python writes them.
fn repr(value: &Value) -> String {
    let entry = |(key, inner): (Option<Value>, _)| {
        key.map(|key| format!("{key:?}: ")).unwrap_or_default() + &repr(&inner)
    };
    let inside = || entries(value).map(entry).collect::<Vec<_>>().join(", ");
    match (float(value), value.kind()) {
        (Some(float), _) => dumps::float(float),
        (None, ValueKind::Map) => format!("{{{}}}", inside()),
        (None, ValueKind::Seq) if has_float(value) => format!("[{}]", inside()),
        _ => format!("{value:?}"),
    }
}

/// The `tojson` filter of `transformers`, which is `json.dumps` with `ensure_ascii` off by default. Jinja's own filter
/// would escape `<`, `>`, `&` and `'`.
pub(super) fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let ensure_ascii = option("ensure_ascii")?.or(ensure_ascii);
    let (indent, separators, sort_keys) = (option("indent")?, option("separators")?, option("sort_keys")?);
    options.assert_all_used()?;

    let indent = indent.map(indentation).transpose()?;
    let separators: Vec<_> = match separators {
        Some(pair) => pair.try_iter()?.map(|separator| separator.to_string()).collect(),
        None => vec![if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let [item_separator, key_separator] = &separators[..] else {
        return Err(invalid("separators must be a pair"));
    };

    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if sort_keys.is_some_and(|sort| sort.is_true()) {
        json.sort_all_objects();
    }
    let ensure_ascii = ensure_ascii.is_some_and(|ensure| ensure.is_true());
    Dumps { ensure_ascii, indent: indent.as_deref(), item_separator, key_separator }
        .write(&json)
        .map_err(invalid)
}

/// Jinja's `indent` filter. MiniJinja's version drops a trailing line break.
pub(super) fn indent(
    text: String,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = indentation(options.get::<Option<Value>>("width")?.or(width).unwrap_or(4.into()))?;
    let flag = |name, by_place| Ok::<_, Error>(options.get::<Option<bool>>(name)?.or(by_place) == Some(true));
    let (first, blank) = (flag("first", first)?, flag("blank", blank)?);
    options.assert_all_used()?;
    let text = text + "\n";
    let lines = text.lines().enumerate().map(|(i, line)| {
        let is_indented = if i == 0 { first } else { blank || !line.is_empty() };
        if is_indented { format!("{indent}{line}") } else { line.to_owned() }
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

/// The text for an indent that is given either as a string or as a number of spaces.
fn indentation(indent: Value) -> Result<String, Error> {
    match indent.as_str() {
        Some(text) => Ok(text.to_owned()),
        None => Ok(" ".repeat(u8::try_from(indent)?.into())),
    }
}

/// Python's `strftime` for a time without a zone, in the C locale.
pub(super) fn strftime(format: &str, time: DateTime) -> Result<String, Error> {
    // Python's `%f` always has six digits, and its `%z` and `%Z` are empty for a time without a zone.
    let parts = format.split("%%").map(|part| part.replace("%f", "%6f").replace("%z", "").replace("%Z", ""));
    let format = parts.collect::<Vec<_>>().join("%%");
    let config = Config::new().custom(PosixCustom::new());
    BrokenDownTime::from(time).to_string_with_config(&config, format).map_err(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_are_as_python_writes_them() {
        let time = "2024-02-09T13:04:05.00006".parse().unwrap();
        for (format, expected) in [
            ("%A, %B %d, %Y %H:%M:%S", "Friday, February 09, 2024 13:04:05"),
            ("%a %-d %b %y, day %j", "Fri 9 Feb 24, day 040"),
            ("%F %I:%M %p%z%Z %f %%f", "2024-02-09 01:04 PM 000060 %f"),
            ("%x %X|%c", "02/09/24 13:04:05|Fri Feb  9 13:04:05 2024"),
        ] {
            assert_eq!(strftime(format, time).unwrap(), expected);
        }
    }
}
