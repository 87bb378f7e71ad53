//! Numbers the parts of a schema, and finds their JSON pointers and the targets of their references.
//!
//! A *part* is a JSON value inside the schema that restricts the output: a subschema, or the value of `const` or
//! `enum`.

use std::collections::HashMap;
use std::ptr;

use referencing::{Draft, Registry, Resolver, Retrieve, Uri};
use serde_json::Value;

use crate::constraint::GrammarError;

/// The URI that the root schema is registered under.
const BASE: &str = "json-schema:///";

/// Names a part of a [`Document`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PartId(usize);

/// The part that an error about `parts` as a whole points to.
pub(super) fn first_or_root(parts: &[PartId]) -> PartId {
    parts.first().copied().unwrap_or(Document::ROOT)
}

/// How the JSON value of a part is to be read.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Meaning {
    /// The value is a schema.
    Schema,
    /// The value is the only one that is allowed, as in `const`.
    Constant,
    /// The value is the list of an `enum`, and stands for its scalars. Its arrays and objects are parts of their own.
    Scalars,
}

#[derive(Clone)]
pub(super) struct Part<'a> {
    pub value: &'a Value,
    pub meaning: Meaning,
    pub draft: Draft,
    /// Resolves this part's references. It starts as the resolver of the enclosing part.
    resolver: Resolver<'a>,
    /// Whether `resolver` has taken this part's own `$id` into account yet.
    has_own_scope: bool,
}

impl Part<'_> {
    /// Whether the part is a schema that has `keyword`.
    pub(super) fn has_keyword(&self, keyword: &str) -> bool {
        self.meaning == Meaning::Schema && self.value.get(keyword).is_some()
    }

    /// Whether the part has keywords beside a `$ref`, under a draft that says to ignore them.
    pub(super) fn has_ignorable_ref_siblings(&self) -> bool {
        matches!(self.draft, Draft::Draft4 | Draft::Draft6 | Draft::Draft7)
            && self.meaning == Meaning::Schema
            && self.value.as_object().is_some_and(|schema| schema.len() > 1 && schema.contains_key("$ref"))
    }
}

/// Why a reference leads nowhere.
pub(super) enum Missing {
    InThisDocument,
    InAnother,
}

/// Where a value lies within its parent.
enum JsonKey<'a> {
    Name(&'a str),
    Index(usize),
}

/// A schema and its parts. Parts are numbered as they are first needed, so one that nothing uses is never read.
pub(super) struct Document<'a> {
    parts: Vec<Part<'a>>,
    /// Values are keyed by their address, since equal values at two places are different parts.
    ids: HashMap<(*const Value, Meaning), PartId>,
    /// The array or object that holds each value of the schema, except the root.
    parents: HashMap<*const Value, (&'a Value, JsonKey<'a>)>,
}

/// Answers every request for another document with the schema `true`. So nothing is fetched, and a reference to another
/// document fails only if it is used.
struct Offline;

impl Retrieve for Offline {
    fn retrieve(&self, _: &Uri<String>) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Value::Bool(true))
    }
}

impl Document<'_> {
    pub(super) const ROOT: PartId = PartId(0);

    /// Calls `with` on the document of `schema`. The document cannot be returned, since it borrows from a local
    /// registry.
    pub(super) fn open<T>(
        schema: &Value,
        with: impl FnOnce(Document<'_>) -> Result<T, GrammarError>,
    ) -> Result<T, GrammarError> {
        let unreadable = |error: referencing::Error| GrammarError::Schema {
            pointer: String::new(),
            message: error.to_string(),
        };
        let draft = Draft::Draft202012.detect(schema).unwrap_or(Draft::Draft202012);
        let options = Registry::options().draft(draft).retriever(Offline);
        let registry = options.build([(BASE, draft.create_resource(schema.clone()))]).map_err(unreadable)?;
        let root =
            registry.try_resolver(BASE).and_then(|resolver| resolver.lookup("#")).map_err(unreadable)?;
        let (value, resolver, _) = root.into_inner();

        let mut document = Document { parts: Vec::new(), ids: HashMap::new(), parents: HashMap::new() };
        document.record_parents(value);
        document.add(Part { value, meaning: Meaning::Schema, draft, resolver, has_own_scope: false });
        with(document)
    }
}

impl<'a> Document<'a> {
    fn record_parents(&mut self, parent: &'a Value) {
        let items =
            parent.as_array().into_iter().flatten().enumerate().map(|(i, item)| (JsonKey::Index(i), item));
        let members =
            parent.as_object().into_iter().flatten().map(|(name, member)| (JsonKey::Name(name), member));
        for (key, child) in items.chain(members) {
            self.parents.insert(ptr::from_ref(child), (parent, key));
            self.record_parents(child);
        }
    }

    fn add(&mut self, part: Part<'a>) -> PartId {
        *self.ids.entry((ptr::from_ref(part.value), part.meaning)).or_insert_with(|| {
            self.parts.push(part);
            PartId(self.parts.len() - 1)
        })
    }

    pub(super) fn part(&self, id: PartId) -> &Part<'a> {
        &self.parts[id.0]
    }

    /// The parts that have been needed so far.
    pub(super) fn parts(&self) -> &[Part<'a>] {
        &self.parts
    }

    /// The resolver for the references in the part `id`.
    fn resolver(&mut self, id: PartId) -> Resolver<'a> {
        let part = &mut self.parts[id.0];
        if !std::mem::replace(&mut part.has_own_scope, true)
            && part.meaning == Meaning::Schema
            && let Ok(inner) = part.resolver.in_subresource(part.draft.create_resource_ref(part.value))
        {
            part.resolver = inner;
        }
        part.resolver.clone()
    }

    /// The part for `value`, which lies in the part `parent`.
    pub(super) fn child(&mut self, parent: PartId, value: &'a Value, meaning: Meaning) -> PartId {
        let (draft, resolver) = (self.part(parent).draft, self.resolver(parent));
        self.add(Part {
            value,
            meaning,
            draft: draft.detect(value).unwrap_or(draft),
            resolver,
            has_own_scope: false,
        })
    }

    /// The part that `reference` names in the part `from`.
    pub(super) fn resolve(&mut self, from: PartId, reference: &str) -> Result<PartId, Missing> {
        let missing = if reference.starts_with('#') { Missing::InThisDocument } else { Missing::InAnother };
        let Ok(found) = self.resolver(from).lookup(reference) else { return Err(missing) };
        let (value, resolver, draft) = found.into_inner();
        if ptr::eq(value, self.part(Self::ROOT).value) {
            return Ok(Self::ROOT);
        }
        if !self.parents.contains_key(&ptr::from_ref(value)) {
            return Err(missing);
        }
        Ok(self.add(Part { value, meaning: Meaning::Schema, draft, resolver, has_own_scope: true }))
    }

    /// The JSON pointer of a part, for messages.
    pub(super) fn pointer(&self, id: PartId) -> String {
        let (mut value, mut keys) = (self.part(id).value, Vec::new());
        while let Some((parent, key)) = self.parents.get(&ptr::from_ref(value)) {
            keys.push(match key {
                JsonKey::Name(name) => format!("/{}", name.replace('~', "~0").replace('/', "~1")),
                JsonKey::Index(index) => format!("/{index}"),
            });
            value = parent;
        }
        keys.into_iter().rev().collect()
    }
}
