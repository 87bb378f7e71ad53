//! Turns arguments between tags into a JSON object as they arrive.

use super::input::{Input, Waiting};
use super::value::{self, ValueReader};
use crate::constraint::schema::{ArgumentKinds, Kinds, Notation, Tags, Unit};

/// Reads arguments that are written as [`Tags`] describes. Each variant is what the reader expects next.
#[derive(Clone, Default)]
pub(super) enum TagsReader {
    /// The text before the first argument, or the text that stands for no arguments.
    #[default]
    First,
    Name,
    /// The text between an argument's name and its value, which may have these kinds.
    Open(Kinds),
    /// A value of these kinds, in a format that opens strings and other values alike.
    Ambiguous(Kinds),
    String,
    Value(ValueReader),
    /// The text after a value that is not a string.
    Close,
    /// The text before another argument, or the text after the last.
    MoreOrLast,
    Done,
    /// Nothing more can be read, because the output does not follow the format.
    Lost,
}

impl TagsReader {
    pub(super) fn step(
        &mut self,
        input: &mut Input,
        (tags, notation): (&Tags, &Notation),
        kinds: &ArgumentKinds,
        json: &mut Vec<u8>,
    ) -> Result<(), Waiting> {
        let value = || Self::Value(ValueReader::default());
        let mut write = |text: &str, next| {
            json.extend(text.bytes());
            next
        };
        // Each option is a marker, the JSON to write for it, and the state that follows it.
        let mut choose = |input: &mut Input, options: &[(&[Unit], (&str, Self))]| {
            let chosen = input.take_any(options.iter().map(|(marker, meaning)| (*marker, meaning)))?;
            Ok(chosen.map_or(Self::Lost, |(text, next)| write(text, next.clone())))
        };
        *self = match self {
            Self::First => {
                choose(input, &[(&tags.first, ("{", Self::Name)), (&tags.none, ("{}", Self::Done))])?
            }
            Self::Name => {
                let name = value::bare_name(input)?;
                let kinds = kinds.of(&name);
                write(&format!("{}: ", serde_json::Value::from(name)), Self::Open(kinds))
            }
            &mut Self::Open(kinds) if tags.is_ambiguous() => {
                choose(input, &[(&tags.value.open, ("", Self::Ambiguous(kinds)))])?
            }
            Self::Open(_) => {
                let string = tags.string.iter().map(|string| (&string.open[..], ("\"", Self::String)));
                let values = tags.value_opens().map(|open| (&open[..], ("", value())));
                choose(input, &string.chain(values).collect::<Vec<_>>())?
            }
            &mut Self::Ambiguous(kinds) if is_string(input, kinds, tags, notation)? => {
                write("\"", Self::String)
            }
            Self::Ambiguous(_) => value(),
            Self::String => {
                match value::verbatim(input, &tags.string.as_ref().unwrap_or(&tags.value).close, json)? {
                    true => Self::MoreOrLast,
                    false => Self::String,
                }
            }
            Self::Value(reader) => match reader.step(input, notation, json)? {
                true => Self::Close,
                false => return Ok(()),
            },
            Self::Close => choose(input, &[(&tags.value.close, ("", Self::MoreOrLast))])?,
            Self::MoreOrLast => {
                choose(input, &[(&tags.more, (", ", Self::Name)), (&tags.last, ("}", Self::Done))])?
            }
            Self::Done | Self::Lost => return Err(Waiting),
        };
        Ok(())
    }
}

/// Whether the next value is a string, by the rule of [`ArgumentKinds`].
fn is_string(input: &mut Input, kinds: Kinds, tags: &Tags, notation: &Notation) -> Result<bool, Waiting> {
    if kinds == Kinds::STRING || !kinds.contains(Kinds::STRING) {
        return Ok(kinds == Kinds::STRING);
    }
    let lookalike = match input.get(0)? {
        Unit::Byte(b'[') => Kinds::ARRAY,
        Unit::Byte(b'{') => Kinds::OBJECT,
        _ => {
            // Only what may still be a number or a word is held back.
            let fits = |byte| {
                b"0123456789+-.eE".contains(&byte)
                    || notation.words().any(|word| word.0.as_bytes().contains(&byte))
            };
            let len = input.run_end(0, fits)?;
            let is_all = input.marker_end(&tags.value.close, len)?.is_some();
            if is_all { value::word_kind(&input.text(len), notation) } else { Kinds::empty() }
        }
    };
    Ok(!kinds.intersects(lookalike))
}
