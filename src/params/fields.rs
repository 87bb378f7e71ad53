//! Reading a JSON object field by field, so that the fields that nobody read can be reported.

// The methods for nested objects and lists are used only by `chat`.
#![cfg_attr(not(feature = "chat"), allow(dead_code))]

use std::fmt::{self, Display};

use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::json::explain;
use crate::{Error, Result};

/// The fields of a JSON object that have not been taken yet. A field whose value is `null` counts as absent.
#[derive(Clone, Default)]
pub(crate) struct Fields {
    /// The object's path in the body, as in `messages[2].`. Errors put it before a field's name.
    prefix: String,
    fields: Vec<Field>,
}

/// One field of a JSON object.
#[derive(Clone)]
pub(super) struct Field {
    pub name: String,
    /// The field's full path as the request wrote it, which is what errors name.
    pub path: String,
    pub value: Value,
}

impl Field {
    pub(super) fn error(&self, reason: impl Display) -> Error {
        Error::Params { field: Some(self.path.clone()), reason: reason.to_string() }
    }

    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.value).map_err(|error| self.error(error))
    }

    fn into_fields(self) -> Result<Fields> {
        match self.value {
            Value::Object(map) => Ok(Fields::new(format!("{}.", self.path), map)),
            ref other => Err(self.error(format_args!("expected an object, found {:.80}", other.to_string()))),
        }
    }
}

impl Fields {
    pub(crate) fn new(prefix: String, fields: impl IntoIterator<Item = (String, Value)>) -> Self {
        let field = |(name, value)| Field { path: format!("{prefix}{name}"), name, value };
        Self { fields: fields.into_iter().map(field).collect(), prefix }
    }

    /// Reads a JSON object, which may start with a byte-order mark.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text.strip_prefix('\u{feff}').unwrap_or(text))
            .map_err(|error| Error::Params { field: Some("body".into()), reason: explain(&error) })
    }

    /// Deserializes an object with `read`, which must leave no field unused.
    pub(crate) fn read_whole<'de, D: Deserializer<'de>, T>(
        deserializer: D,
        read: impl FnOnce(Self, &mut Map<String, Value>) -> Result<T>,
    ) -> Result<T, D::Error> {
        let mut unused = Map::new();
        let value = read(Self::deserialize(deserializer)?, &mut unused).map_err(de::Error::custom)?;
        unused
            .keys()
            .next()
            .map_or(Ok(value), |name| Err(de::Error::custom(format_args!("unknown field `{name}`"))))
    }

    /// An error about this object's field `name`.
    pub(crate) fn error(&self, name: &str, reason: impl Display) -> Error {
        Error::Params { field: Some(format!("{}{name}", self.prefix)), reason: reason.to_string() }
    }

    /// A field's value, without taking the field.
    pub(crate) fn peek(&self, name: &str) -> Option<&Value> {
        self.fields
            .iter()
            .find(|field| field.name == name && !field.value.is_null())
            .map(|field| &field.value)
    }

    /// Takes the field that has any of `names`, which are aliases. If several are present, their values must be equal.
    pub(super) fn remove(&mut self, names: &[&str]) -> Result<Option<Field>> {
        let found: Vec<_> =
            self.fields.extract_if(.., |field| names.contains(&field.name.as_str())).collect();
        let mut found = found.into_iter().filter(|field| !field.value.is_null());
        let Some(first) = found.next() else { return Ok(None) };
        // 40 equals 40.0. Two integers are compared exactly, since different large ones may round to the same double.
        let is_equal = |a: &Value, b: &Value| a == b || a.is_f64() != b.is_f64() && a.as_f64() == b.as_f64();
        match found.find(|other| !is_equal(&other.value, &first.value)) {
            Some(other) => {
                Err(other.error(format_args!("`{}` already gives another value for it", first.path)))
            }
            None => Ok(Some(first)),
        }
    }

    /// Takes and parses the field that has any of `names`.
    pub(crate) fn take_any<T: DeserializeOwned>(&mut self, names: &[&str]) -> Result<Option<T>> {
        self.remove(names)?.map(|field| field.parse()).transpose()
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.take_any(&[name])
    }

    pub(crate) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "it is missing"))
    }

    /// Takes a field whose value is an object.
    pub(crate) fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.remove(&[name])?.map(Field::into_fields).transpose()
    }

    /// Takes a field whose value is a list of objects. An absent field gives an empty list.
    pub(crate) fn list(&mut self, name: &str) -> Result<Vec<Self>> {
        let items = self.take::<Vec<Value>>(name)?.unwrap_or_default().into_iter().enumerate();
        let item =
            |(i, value)| Field { name: String::new(), path: format!("{}{name}[{i}]", self.prefix), value };
        items.map(item).map(Field::into_fields).collect()
    }

    /// Takes the inner object from OpenAI's `{"type": "function", "function": {…}}`.
    pub(crate) fn function(&mut self) -> Result<Self> {
        match self.take::<String>("type")?.filter(|kind| kind != "function") {
            Some(kind) => {
                Err(self.error("type", format_args!("only `function` is supported, and this is `{kind}`")))
            }
            None => self.object("function")?.ok_or_else(|| {
                self.error(
                    "function",
                    r#"it is missing, as in {"type": "function", "function": {"name": …}}"#,
                )
            }),
        }
    }

    /// Treats the fields of the object `name` as this one's own.
    pub(super) fn flatten(&mut self, name: &str) -> Result<()> {
        let inner = self.object(name)?.unwrap_or_default();
        self.fields.extend(inner.fields);
        Ok(())
    }

    /// Moves the fields that came from [`flatten`](Self::flatten) and were not taken to `unused`.
    pub(super) fn leave_flattened(&mut self, unused: &mut Map<String, Value>) {
        let inner =
            self.fields.extract_if(.., |field| field.path.len() > self.prefix.len() + field.name.len());
        unused.extend(inner.map(|field| (field.path, field.value)));
    }

    /// Drops the fields for which `is_void` holds, so that they are neither read nor reported as unused.
    pub(super) fn discard(&mut self, is_void: impl Fn(&Field) -> bool) {
        self.fields.retain(|field| !is_void(field));
    }

    pub(crate) fn into_map(self) -> Map<String, Value> {
        self.fields.into_iter().map(|field| (field.name, field.value)).collect()
    }

    /// Adds the remaining fields to `unused`, each under its path.
    pub(crate) fn leave(self, unused: &mut Map<String, Value>) {
        unused.extend(self.fields.into_iter().map(|field| (field.path, field.value)));
    }

    /// As [`leave`](Self::leave), but drops nulls and empty lists. A client that sends a response's message back
    /// includes such fields.
    pub(crate) fn leave_unless_empty(mut self, unused: &mut Map<String, Value>) {
        self.discard(|field| field.value.is_null() || field.value.as_array().is_some_and(Vec::is_empty));
        self.leave(unused);
    }
}

/// Unlike a map, this keeps both of two fields with the same name, so that a conflict between them is an error.
impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        Ok(Self::new(self.prefix, entries.collect::<Result<Vec<_>, _>>()?))
    }
}
