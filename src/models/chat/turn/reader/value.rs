//! Converts one value from the model's notation to JSON, as the value arrives.

use super::input::{Input, Waiting};
use crate::constraint::schema::{Kinds, NAME_ENDS, Notation, Quotes, Unit};

/// Reads one value. The grammar has already checked its syntax, so this does not.
#[derive(Clone, Default)]
pub(super) struct ValueReader {
    /// The brackets that are open.
    brackets: Vec<u8>,
    /// Whether an object's key comes next.
    expects_name: bool,
    /// The kind of string that the reader is inside, if any.
    string: Option<InString>,
}

#[derive(Clone, Copy)]
enum InString {
    /// A string with escapes, which ends at this quote.
    Quoted(u8),
    /// A string without escapes, which ends at the notation's own delimiter.
    Verbatim,
}

impl ValueReader {
    /// Reads a little more into `json`, and returns whether the value is complete.
    pub(super) fn step(
        &mut self,
        input: &mut Input,
        notation: &Notation,
        json: &mut Vec<u8>,
    ) -> Result<bool, Waiting> {
        let quote = match &notation.quotes {
            Quotes::Verbatim(quote) => Some(&quote[..]),
            Quotes::Json | Quotes::Python => None,
        };
        match (self.string, quote) {
            (Some(InString::Quoted(quote)), _) => self.string = quoted(input, quote, json)?,
            (Some(InString::Verbatim), Some(quote)) => {
                self.string = (!verbatim(input, quote, json)?).then_some(InString::Verbatim);
            }
            (_, Some(quote)) if input.take(quote)? => {
                json.push(b'"');
                self.string = Some(InString::Verbatim);
            }
            _ => return self.between_strings(input, notation, json),
        }
        Ok(self.string.is_none() && self.brackets.is_empty())
    }

    /// Reads punctuation, whitespace, a bare key, a number or a word. Returns whether the value is complete.
    fn between_strings(
        &mut self,
        input: &mut Input,
        notation: &Notation,
        json: &mut Vec<u8>,
    ) -> Result<bool, Waiting> {
        let byte = input.peek()?;
        match byte {
            b'{' | b'[' => self.brackets.push(byte),
            b'}' | b']' => drop(self.brackets.pop()),
            b'"' | b'\'' => self.string = Some(InString::Quoted(byte)),
            b',' | b':' => {}
            _ if byte.is_ascii_whitespace() => {
                json.push(byte);
                input.skip(1);
                return Ok(false);
            }
            _ if self.expects_name => {
                json.extend(serde_json::Value::from(bare_name(input)?).to_string().bytes());
                self.expects_name = false;
                return Ok(false);
            }
            _ => {
                let len = input.run_end(0, is_in_word)?.max(1);
                json.extend(json_word(&input.text(len), notation).bytes());
                input.skip(len);
                return Ok(self.brackets.is_empty());
            }
        }
        self.expects_name = matches!(byte, b'{' | b',') && self.brackets.last() == Some(&b'{');
        json.push(if byte == b'\'' { b'"' } else { byte });
        input.skip(1);
        Ok(self.string.is_none() && self.brackets.is_empty())
    }
}

/// Whether `byte` can be part of a number, or of a word such as `true`.
fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.')
}

/// JSON's spelling of `word`, such as `true` for `True`.
fn json_word<'a>(word: &'a str, notation: &Notation) -> &'a str {
    let kind = word_kind(word, notation);
    Notation::default().words().find(|json| json.1 == kind).map_or(word, |json| json.0)
}

/// The kind of value that `word` is. The set is empty if it is neither a number nor a word of the notation.
pub(super) fn word_kind(word: &str, notation: &Notation) -> Kinds {
    let known = notation.words().find(|known| known.0 == word).map(|known| known.1);
    known.or(word.parse::<serde_json::Number>().ok().map(|_| Kinds::NUMBER)).unwrap_or(Kinds::empty())
}

/// Takes a name that has no quotes.
pub(super) fn bare_name(input: &mut Input) -> Result<String, Waiting> {
    let len = input.run_end(0, |byte| !byte.is_ascii_control() && !NAME_ENDS.as_bytes().contains(&byte))?;
    let name = input.text(len);
    input.skip(len);
    Ok(name)
}

/// Reads one byte or escape of a string in quotes. Returns `None` after the closing quote.
fn quoted(input: &mut Input, quote: u8, json: &mut Vec<u8>) -> Result<Option<InString>, Waiting> {
    let byte = input.peek()?;
    if byte == b'\\' {
        match input.get(1)? {
            Unit::Byte(b'\'') => json.push(b'\''),
            Unit::Byte(letter) => json.extend([byte, letter]),
            Unit::Token(_) => {}
        }
        input.skip(1);
    } else if byte == quote {
        json.push(b'"');
    } else {
        push_escaped(byte, json);
    }
    input.skip(1);
    Ok((byte != quote).then_some(InString::Quoted(quote)))
}

/// Reads one byte of a string that has no escapes, or its `close`. Returns whether the string has ended.
pub(super) fn verbatim(input: &mut Input, close: &[Unit], json: &mut Vec<u8>) -> Result<bool, Waiting> {
    let is_closed = input.take(close)?;
    if is_closed {
        json.push(b'"');
    } else if let Some(byte) = input.take_byte()? {
        push_escaped(byte, json);
    }
    Ok(is_closed)
}

fn push_escaped(byte: u8, json: &mut Vec<u8>) {
    if byte < b' ' || matches!(byte, b'"' | b'\\') {
        let quoted = serde_json::Value::from(char::from(byte).to_string()).to_string();
        json.extend(&quoted.as_bytes()[1..quoted.len() - 1]);
    } else {
        json.push(byte);
    }
}
