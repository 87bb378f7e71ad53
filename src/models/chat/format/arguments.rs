//! Learns how a template writes a call's arguments.

use std::ops::Range;

use serde_json::{Value, json};

use super::probe::{KEYS, NAMES, Probe, VALUES, calling, one_argument};
use super::words::{after, before, between};
use crate::constraint::schema::{Frame, Notation, Quotes, Syntax, Tags};

/// Numbers that occur in no template, and so can be found in a rendering.
const NUMBERS: [u32; 2] = [70_911, 70_913];

/// The syntax of arguments, and the text that the template writes for [`one_argument`]. `None` if the syntax is not
/// understood.
pub(super) fn learn(probe: &Probe<'_>) -> Option<(Syntax, String)> {
    let output = probe.output(&calling(&[one_argument()])).ok()?;
    if let Some(object) = json_object(&output) {
        let written = output[object].to_owned();
        let notation = Notation { is_indented: written.contains('\n'), ..Notation::default() };
        return Some((Syntax { notation, tags: None }, written));
    }
    let mut notation = nested_notation(probe)?;
    let (tags, written) = tags(probe, &mut notation)?;
    Some((Syntax { notation, tags: Some(tags) }, written))
}

/// The range of `output` that holds [`one_argument`] as JSON, if any does.
fn json_object(output: &str) -> Option<Range<usize>> {
    let start = before(output, KEYS[0])?.rfind('{')?;
    let mut values = serde_json::Deserializer::from_str(&output[start..]).into_iter::<Value>();
    (values.next()?.ok()? == one_argument()).then(|| start..start + values.byte_offset())
}

/// The output that follows the tool's name, in a call with these arguments.
fn written(probe: &Probe<'_>, arguments: Value) -> Option<String> {
    Some(after(&probe.output(&calling(&[arguments])).ok()?, NAMES[0])?.to_owned())
}

/// The notation of an argument that is an array or an object.
fn nested_notation(probe: &Probe<'_>) -> Option<Notation> {
    let nested = written(probe, json!({KEYS[0]: {KEYS[1]: [VALUES[0], true]}}))?;
    let before_name = between(&nested, KEYS[0], KEYS[1])?.rsplit_once('{')?.1;
    let quotes = match between(&nested, KEYS[1], VALUES[0])?.rsplit_once('[')?.1.trim() {
        "" => return None,
        "\"" => Quotes::Json,
        "'" => Quotes::Python,
        quote => Quotes::Verbatim(probe.words.markers.units(quote)),
    };
    let words = [json!({KEYS[0]: true}), json!({KEYS[0]: null})].map(|arguments| written(probe, arguments));
    let is_python = |text: &String| text.contains("True") || text.contains("None");
    Some(Notation {
        quotes,
        has_bare_names: before_name.trim().is_empty(),
        has_python_words: words.iter().flatten().chain([&nested]).any(is_python),
        is_indented: before_name.contains('\n'),
    })
}

/// Learns a syntax that has fixed text around each argument, such as `<arg name="a">1</arg>` or `(a=1)`. Also returns
/// the text for [`one_argument`], and corrects the quotes of `notation` if need be.
fn tags(probe: &Probe<'_>, notation: &mut Notation) -> Option<(Tags, String)> {
    let words = probe.words;
    let strings = written(probe, json!({KEYS[0]: VALUES[0], KEYS[1]: VALUES[1]}))?;
    let numbers = written(probe, json!({KEYS[0]: NUMBERS[0], KEYS[1]: NUMBERS[1]}))?;
    // After the tool's name, two strings are written as: lead KEY string_open VALUE middle KEY string_open VALUE tail.
    let (lead, string_open) = (before(&strings, KEYS[0])?, between(&strings, KEYS[0], VALUES[0])?);
    let (middle, tail) = (between(&strings, VALUES[0], KEYS[1])?, after(&strings, VALUES[1])?);

    // The text that closes a string is what `middle` and `tail` both start with, up to the end of its first tag.
    let shared = &middle[..words.common_start(middle, tail)];
    let string_close = &shared[..words.first_tag(shared).map_or(shared.len(), |tag| tag.end)];
    let (more, tail) = (&middle[string_close.len()..], &tail[string_close.len()..]);
    let value_open = between(&numbers, KEYS[0], &NUMBERS[0].to_string())?;
    let value_close = between(&numbers, &NUMBERS[0].to_string(), KEYS[1])?.strip_suffix(more)?;

    // `first` and `last` may hold only text that is the same in every call. Rendering two calls shows which parts of
    // `lead` and `tail` are instead a call's number, or the separator before the next call.
    let (mut first, mut last) = (lead, &tail[..words.first_tag(tail).map_or(tail.len(), |tag| tag.end)]);
    if let Ok(two) = probe.output(&calling(&[one_argument(), one_argument()])) {
        let joint = after(between(&two, VALUES[0], NAMES[1])?, string_close)?;
        first = &lead[lead.len() - words.common_end(lead, between(&two, NAMES[1], KEYS[0])?)..];
        last = &tail[..words.common_start(tail, joint)];
    }
    last = probe.before_end_token(last);
    // A call without arguments gives `none`. The start that it shares with `first` belongs to the call's body.
    let empty = written(probe, json!({}))?;
    let none = empty.strip_prefix(&lead[..lead.len() - first.len()])?.strip_suffix(&tail[last.len()..])?;
    let shared = words.common_start(first, none.strip_suffix(last).unwrap_or(none));
    let (first, none) = (&first[shared..], &none[shared..]);

    let units = |text: &str| words.markers.units(text);
    let frame = |open, close| Frame { open: units(open), close: units(close) };
    // Some templates name a value's type in the text before it, so we try a value of each type.
    let top_level = |value| written(probe, json!({KEYS[0]: value, KEYS[1]: 0}));
    let samples = [
        (json!(0.5), "0.5"),
        (json!(true), "true"),
        (json!(null), "null"),
        (json!([]), "[]"),
        (json!({}), "{}"),
    ];
    let typed_opens = samples.into_iter().filter_map(|(value, text)| {
        let open = units(
            between(&top_level(value)?, KEYS[0], KEYS[1])?
                .strip_suffix(more)?
                .strip_suffix(value_close)?
                .strip_suffix(text)?,
        );
        (open != units(value_open)).then_some(open)
    });
    let typed_opens = typed_opens.collect();

    // A string between plain quotes is read with escapes. The template may forget them, but its model needs them.
    let has_quotes = matches!(string_close, "\"" | "'") && value_close.is_empty();
    if has_quotes {
        notation.quotes = Quotes::Python;
    }
    let (value, string) =
        (frame(value_open, value_close), (!has_quotes).then(|| frame(string_open, string_close)));
    // The reader must be able to find a string's end, even where the opening does not tell a string from a value.
    let is_clear = string.as_ref().is_none_or(|string| {
        !string.close.is_empty() && (string.open != value.open || string.close == value.close)
    });
    let tags = Tags {
        first: units(first),
        more: units(more),
        last: units(last),
        none: units(none),
        value,
        typed_opens,
        string,
    };
    let written = [first, KEYS[0], string_open, VALUES[0], string_close, last].concat();
    (is_clear && !last.is_empty() && !none.is_empty()).then_some((tags, written))
}
