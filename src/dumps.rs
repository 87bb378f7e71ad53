//! Writes JSON as Python's `json.dumps` does, since that is the form that models have learned and templates expect.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// The arguments of `json.dumps`. The default is Python's.
#[derive(Clone, Copy)]
pub(crate) struct Dumps<'a> {
    pub ensure_ascii: bool,
    pub indent: Option<&'a str>,
    pub item_separator: &'a str,
    pub key_separator: &'a str,
}

impl Default for Dumps<'_> {
    fn default() -> Self {
        Self { ensure_ascii: true, indent: None, item_separator: ", ", key_separator: ": " }
    }
}

impl Dumps<'_> {
    /// Returns `value` as JSON text, or the error of its `Serialize` implementation.
    pub(crate) fn write(self, value: &impl Serialize) -> serde_json::Result<String> {
        let mut json = Vec::new();
        let formatter = PythonFormatter { options: self, depth: 0, has_items: false };
        value.serialize(&mut Serializer::with_formatter(&mut json, formatter))?;
        Ok(String::from_utf8(json).expect("JSON is UTF-8"))
    }
}

/// Python's `repr` of a finite float.
pub(crate) fn float(value: f64) -> String {
    // `Debug` switches to an exponent at the same sizes as Python. Python also signs it and pads it to two digits.
    let text = format!("{value:?}");
    match text.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>())) {
        Some((mantissa, Ok(exponent))) => format!("{mantissa}e{exponent:+03}"),
        _ => text,
    }
}

/// Makes `serde_json` lay out its output as [`Dumps`] says.
struct PythonFormatter<'a> {
    options: Dumps<'a>,
    depth: usize,
    /// Whether the innermost open array or object has an item yet. An empty one is closed on the same line.
    has_items: bool,
}

impl PythonFormatter<'_> {
    fn new_line<W: Write + ?Sized>(&self, out: &mut W) -> io::Result<()> {
        self.options.indent.map_or(Ok(()), |indent| write!(out, "\n{}", indent.repeat(self.depth)))
    }

    fn open<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.has_items) = (self.depth + 1, false);
        out.write_all(bracket)
    }

    fn close<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        // The flag is left set for the enclosing array or object, of which the closed value is an item.
        if std::mem::replace(&mut self.has_items, true) {
            self.new_line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for PythonFormatter<'_> {
    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        out.write_all(float(value).as_bytes())
    }

    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if !self.options.ensure_ascii {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }

    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.has_items = true;
        if !first {
            out.write_all(self.options.item_separator.as_bytes())?;
        }
        self.new_line(out)
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.options.key_separator.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn writes_what_python_writes() {
        let value = json!({"é\u{7f}😀\n": [1e16, 1e15, 1e-4, 1.5e-5, 1e-100, -0.0, 2], "": [[], {}]});
        let line = r#"{"\u00e9\u007f\ud83d\ude00\n": [1e+16, 1000000000000000.0, 0.0001, 1.5e-05, 1e-100, -0.0, 2], "": [[], {}]}"#;
        assert_eq!(Dumps::default().write(&value).unwrap(), line);

        let pretty =
            Dumps { indent: Some(" "), item_separator: ",", ensure_ascii: false, ..Dumps::default() };
        assert_eq!(pretty.write(&json!({"é": [1, []]})).unwrap(), "{\n \"é\": [\n  1,\n  []\n ]\n}");
    }
}
