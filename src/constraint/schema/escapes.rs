//! Every way to write a character inside a string.

use std::collections::BTreeMap;
use std::fmt::Write;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

type Units = Vec<(u32, u32)>;

const NOTHING: &str = "[a&&b]";

const SHORT: [(char, &str); 8] = [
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
    Escaped,
    /// Where a model likes none of a few allowed characters, it takes the backslash, and then keeps to escapes.
    Plain,
}

/// What a string stands between.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Quote {
    Double,
    /// With JSON's escapes and `\'`, and a tab as it is.
    Single,
    /// There are no escapes either.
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
    let part = |ranges: &[(char, char)]| {
        let mut part = ClassUnicode::new(ranges.iter().map(|&(low, high)| ClassUnicodeRange::new(low, high)));
        part.intersect(class);
        part.iter().map(|range| (range.start().into(), range.end().into())).collect::<Units>()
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
    for (lows, highs) in pairs(&part(&[('\u{10000}', char::MAX)])) {
        units.extend(hex(&highs, 0, 4).zip(hex(&lows, 0, 4)).map(|(high, low)| format!(r"{high}\\u{low}")));
    }
    let short = SHORT
        .iter()
        .chain(apostrophe)
        .filter(|&&(c, _)| !part(&[(c, c)]).is_empty())
        .map(|(_, letter)| letter.to_string());
    let escapes = any(short.chain(any(units).map(|units| format!("u{units}"))).collect());
    any(raw.into_iter().chain(escapes.map(|escapes| format!(r"\\{escapes}"))).collect())
        .unwrap_or_else(|| NOTHING.to_owned())
}

fn any(options: Vec<String>) -> Option<String> {
    (!options.is_empty()).then(|| format!("(?:{})", options.join("|")))
}

/// Characters beyond the basic plane as surrogates: for each set of low ones, the high ones that take it.
fn pairs(ranges: &Units) -> BTreeMap<Units, Units> {
    let mut lows = BTreeMap::<u32, Units>::new();
    for &(first, last) in ranges {
        for block in first >> 10..=last >> 10 {
            let low = |c: u32| 0xdc00 + c.clamp(block << 10, (block << 10) + 0x3ff) % 0x400;
            lows.entry(0xd7c0 + block).or_default().push((low(first), low(last)));
        }
    }
    let mut pairs = BTreeMap::<Units, Units>::new();
    for (high, lows) in lows {
        let highs = pairs.entry(lows).or_default();
        match highs.last_mut() {
            Some(last) if last.1 + 1 == high => last.1 = high,
            _ => highs.push((high, high)),
        }
    }
    pairs
}

/// The last `n_digits` hexadecimal digits of those `units` that share the others with `first`.
fn hex(units: &[(u32, u32)], first: u32, n_digits: u32) -> Option<String> {
    let last = first + (1 << (4 * n_digits)) - 1;
    let range = units.get(units.partition_point(|range| range.1 < first)).filter(|range| range.0 <= last)?;
    if range.0 <= first && last <= range.1 {
        return Some("[0-9a-fA-F]".repeat(n_digits as usize));
    }
    let mut digits = BTreeMap::<String, String>::new();
    for digit in 0..16 {
        if let Some(rest) = hex(units, first + (digit << (4 * (n_digits - 1))), n_digits - 1) {
            let _ = write!(digits.entry(rest).or_default(), "{digit:x}{digit:X}");
        }
    }
    any(digits.into_iter().map(|(rest, digits)| format!("[{digits}]{rest}")).collect())
}
