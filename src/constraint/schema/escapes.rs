//! Regular expressions for every way to write a character inside a quoted string: as itself, or as an escape.

use std::collections::BTreeMap;
use std::fmt::Write;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

/// Sorted, inclusive ranges of code points or of UTF-16 code units.
type CodeRanges = Vec<(u32, u32)>;

/// A regular expression that matches nothing.
const NOTHING: &str = "[a&&b]";

/// The characters that JSON has a short escape for, each with a pattern for what follows the backslash.
const SHORT_ESCAPES: [(char, &str); 8] = [
    ('"', "\""),
    ('\\', r"\\"),
    ('/', r"\/"),
    ('\u{8}', "b"),
    ('\u{c}', "f"),
    ('\n', "n"),
    ('\r', "r"),
    ('\t', "t"),
];

/// Whether printable ASCII may be written as `\u0041`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Ascii {
    /// The escape is allowed.
    Escaped,
    /// The escape is not allowed. Where a model likes none of a few allowed characters, it would pick the backslash,
    /// and then go on in escapes.
    Plain,
}

/// The quotes around a string, which decide what escapes it has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Quote {
    /// A JSON string.
    Double,
    /// A string in single quotes. It has JSON's escapes and `\'`, and may hold a tab unescaped.
    Single,
    /// A string without quotes or escapes.
    None,
}

impl Quote {
    /// The usual way to write `text` between these quotes.
    pub(super) fn escape(self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        match (self, &json[1..json.len() - 1]) {
            (Self::Double, json) => json.to_owned(),
            (Self::Single, json) => json.replace(r#"\""#, "\"").replace('\'', r"\'"),
            (Self::None, _) => text.to_owned(),
        }
    }
}

/// A regular expression for one character of `class`, as itself or as an escape.
///
/// A surrogate pair is one character, and half of one is none.
pub(super) fn spellings(class: &ClassUnicode, ascii: Ascii, quote: Quote) -> String {
    // The characters of `class` that lie within `ranges`.
    let part = |ranges: &[(char, char)]| {
        let mut part = ClassUnicode::new(ranges.iter().map(|&(low, high)| ClassUnicodeRange::new(low, high)));
        part.intersect(class);
        part.iter().map(|range| (range.start().into(), range.end().into())).collect::<CodeRanges>()
    };
    let raw = |ranges: &[(char, char)]| {
        let ranges: String =
            part(ranges).iter().map(|(low, high)| format!(r"\x{{{low:x}}}-\x{{{high:x}}}")).collect();
        (!ranges.is_empty()).then(|| format!("[{ranges}]"))
    };
    let (raw, apostrophe) = match quote {
        Quote::Double => (raw(&[(' ', '!'), ('#', '['), (']', char::MAX)]), None),
        Quote::Single => (raw(&[('\t', '\t'), (' ', '&'), ('(', '['), (']', char::MAX)]), Some(&('\'', "'"))),
        Quote::None => return raw(&[('\0', char::MAX)]).unwrap_or_else(|| NOTHING.to_owned()),
    };
    let mut units = Vec::new();
    let low = match ascii {
        Ascii::Escaped => part(&[('\0', '\u{d7ff}')]),
        Ascii::Plain => part(&[('\0', '\x1f'), ('\x7f', '\u{d7ff}')]),
    };
    let basic = [low, part(&[('\u{e000}', '\u{ffff}')])].concat();
    units.extend(hex(&basic, 0, 4));
    for (lows, highs) in surrogate_pairs(&part(&[('\u{10000}', char::MAX)])) {
        units.extend(hex(&highs, 0, 4).zip(hex(&lows, 0, 4)).map(|(high, low)| format!(r"{high}\\u{low}")));
    }
    let short = SHORT_ESCAPES
        .iter()
        .chain(apostrophe)
        .filter(|&&(c, _)| !part(&[(c, c)]).is_empty())
        .map(|(_, letter)| letter.to_string());
    let escapes = any(short.chain(any(units).map(|units| format!("u{units}"))).collect());
    any(raw.into_iter().chain(escapes.map(|escapes| format!(r"\\{escapes}"))).collect())
        .unwrap_or_else(|| NOTHING.to_owned())
}

/// A group that matches any of `options`, or `None` if there are no options.
fn any(options: Vec<String>) -> Option<String> {
    (!options.is_empty()).then(|| format!("(?:{})", options.join("|")))
}

/// Converts characters beyond the basic plane to surrogate pairs. The result maps each set of low surrogates to the
/// high surrogates that may come before exactly that set.
fn surrogate_pairs(ranges: &CodeRanges) -> BTreeMap<CodeRanges, CodeRanges> {
    let mut lows = BTreeMap::<u32, CodeRanges>::new();
    for &(first, last) in ranges {
        // Each block of 1,024 characters shares a high surrogate. The first block is 0x40, and its surrogate 0xd800.
        for block in first >> 10..=last >> 10 {
            let low = |c: u32| 0xdc00 + c.clamp(block << 10, (block << 10) + 0x3ff) % 0x400;
            lows.entry(0xd7c0 + block).or_default().push((low(first), low(last)));
        }
    }
    let mut pairs = BTreeMap::<CodeRanges, CodeRanges>::new();
    for (high, lows) in lows {
        let highs = pairs.entry(lows).or_default();
        match highs.last_mut() {
            Some(last) if last.1 + 1 == high => last.1 = high,
            _ => highs.push((high, high)),
        }
    }
    pairs
}

/// A regular expression for the last `n_digits` hexadecimal digits of those `units` whose leading digits are the same
/// as in `first`. `None` if there are no such units.
fn hex(units: &[(u32, u32)], first: u32, n_digits: u32) -> Option<String> {
    let last = first + (1 << (4 * n_digits)) - 1;
    let range = units.get(units.partition_point(|range| range.1 < first)).filter(|range| range.0 <= last)?;
    if range.0 <= first && last <= range.1 {
        return Some("[0-9a-fA-F]".repeat(n_digits as usize));
    }
    // Digits that may be followed by the same pattern share one class.
    let mut digits = BTreeMap::<String, String>::new();
    for digit in 0..16 {
        if let Some(rest) = hex(units, first + (digit << (4 * (n_digits - 1))), n_digits - 1) {
            let _ = write!(digits.entry(rest).or_default(), "{digit:x}{digit:X}");
        }
    }
    any(digits.into_iter().map(|(rest, digits)| format!("[{digits}]{rest}")).collect())
}
