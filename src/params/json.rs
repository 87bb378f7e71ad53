//! Reading sampling parameters from our own JSON, and serde's helpers for the fields that have a special form.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, Unexpected, Visitor};
use serde_json::{Number, Value};

use super::SamplingParams;
use crate::{Error, Result};

/// The bias that bans a token. JSON has no number for it.
pub(super) const BAN: &str = "-inf";

impl SamplingParams {
    /// Reads a JSON object, which may start with a byte-order mark. `null` is the same as absent.
    ///
    /// # Errors
    /// [`Error::Params`], which names the field, if a field is unknown, repeated or of the wrong type.
    /// [`Error::Invalid`] if a value is out of range.
    pub fn from_json(text: &str) -> Result<Self> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        // A derived `Deserialize` would also accept a list of the fields' values.
        if text.trim_start().starts_with('[') {
            return Err(Error::Params { field: None, reason: "expected an object, found a list".into() });
        }
        let mut json = serde_json::Deserializer::from_str(text);
        let params: Self = serde_path_to_error::deserialize(&mut json).map_err(|error| {
            let field = error.path().to_string();
            let field = Some(field).filter(|field| !matches!(field.as_str(), "." | "?"));
            Error::Params { field, reason: explain(error.inner()) }
        })?;
        json.end().map_err(|error| Error::Params { field: None, reason: error.to_string() })?;
        params.check_ranges()?;
        Ok(params)
    }
}

/// The message of `error`, with a hint if it may help. At a comment, a code fence or Python's `NaN`, serde_json says
/// only "expected value".
pub(super) fn explain(error: &serde_json::Error) -> String {
    let hint = if error.to_string().starts_with("expected value") {
        "; JSON has no comments, NaN or Infinity"
    } else {
        ""
    };
    format!("{error}{hint}")
}

/// Reads an integer. It may be written as `40.0`, as languages with a single type of number do.
pub(super) fn whole<'de, D: Deserializer<'de>, T: TryFrom<i128>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    // From 2^53 on, a double may stand for another integer than the one that was written.
    let exact = || value.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < 2f64.powi(53)).map(|x| x as i128);
    match value.as_number().and_then(Number::as_i128).or_else(exact) {
        Some(n) => n.try_into().map(Some).map_err(|_| de::Error::custom(format_args!("{n} is out of range"))),
        None if value.is_null() => Ok(None),
        None => Err(de::Error::custom(format_args!("{value} is not a whole number"))),
    }
}

/// Reads a seed. -1 asks for a random one, and so is the same as absent.
pub(super) fn seed<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let seed = whole::<_, i128>(deserializer)?.filter(|&seed| seed != -1);
    seed.map(u64::try_from)
        .transpose()
        .map_err(|_| de::Error::custom("must be 0 or more, or -1 for a random one"))
}

/// Reads a list of strings, or a single string as a list of one.
pub(super) fn strings<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(one) => Ok(Some(vec![one])),
        list => Option::deserialize(list).map_err(de::Error::custom),
    }
}

/// `logit_bias` in JSON: an object from token id to a number, or to [`BAN`].
pub(super) mod logit_bias {
    use std::collections::BTreeMap;

    use serde::{Serialize, Serializer};

    use super::*;
    use crate::Token;

    type Biases = Option<BTreeMap<Token, f32>>;

    struct Bias(f32);

    impl Serialize for Bias {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            if self.0 == f32::NEG_INFINITY { BAN.serialize(serializer) } else { self.0.serialize(serializer) }
        }
    }

    pub(in crate::params) fn serialize<S: Serializer>(
        biases: &Biases,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_map(biases.iter().flatten().map(|(id, &bias)| (id.to_string(), Bias(bias))))
    }

    pub(in crate::params) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Biases, D::Error> {
        deserializer.deserialize_any(BiasesVisitor)
    }

    /// Refuses a token with two biases, where a plain map would silently keep the last.
    struct BiasesVisitor;

    impl<'de> Visitor<'de> for BiasesVisitor {
        type Value = Biases;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object from token id to bias")
        }

        fn visit_unit<E>(self) -> Result<Biases, E> {
            Ok(None)
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Biases, A::Error> {
            let mut biases = BTreeMap::new();
            while let Some((key, value)) = map.next_entry::<String, Value>()? {
                let id = key
                    .parse()
                    .map_err(|_| de::Error::invalid_value(Unexpected::Str(&key), &"a token id"))?;
                let bias =
                    value.as_f64().map(|bias| bias as f32).or((value == BAN).then_some(f32::NEG_INFINITY));
                let wrong = || {
                    de::Error::invalid_value(Unexpected::Other(&value.to_string()), &"a number or \"-inf\"")
                };
                if biases.insert(id, bias.ok_or_else(wrong)?).is_some() {
                    return Err(de::Error::custom(format_args!("token {id} has two biases")));
                }
            }
            Ok(Some(biases))
        }
    }
}
