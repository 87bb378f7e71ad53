//! The parts of a schema: their numbers, their JSON pointers, and the references between them.

use std::collections::HashMap;
use std::ptr;

use referencing::{Draft, Registry, Resolver, Retrieve, Uri};
use serde_json::Value;

use crate::constraint::GrammarError;

const BASE: &str = "json-schema:///";

/// Names a part of a [`Document`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PartId(usize);

/// How a value of the document is meant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Meaning {
    Schema,
    /// As the one value that is allowed.
    Constant,
    /// As a list, of which any value but an array or an object is allowed.
    Scalars,
}

#[derive(Clone)]
pub(super) struct Part<'a> {
    pub value: &'a Value,
    pub meaning: Meaning,
    pub draft: Draft,
    /// Resolves references from within the part that holds this one.
    resolver: Resolver<'a>,
    /// Whether `resolver` has taken this part's own `$id` into account too.
    entered: bool,
}

impl Part<'_> {
    /// Whether it has a `$ref` and more, under a draft that ignores the rest.
    pub(super) fn has_doubtful_siblings(&self) -> bool {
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

enum Key<'a> {
    Name(&'a str),
    Index(usize),
}

/// Parts are numbered as they are first needed, so one that nothing uses is never read.
pub(super) struct Document<'a> {
    parts: Vec<Part<'a>>,
    ids: HashMap<(*const Value, Meaning), PartId>,
    parents: HashMap<*const Value, (&'a Value, Key<'a>)>,
}

/// Stands in for other documents. None is fetched, and a reference to one fails only if it is used.
struct Offline;

impl Retrieve for Offline {
    fn retrieve(&self, _: &Uri<String>) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Value::Bool(true))
    }
}

impl Document<'_> {
    pub(super) const ROOT: PartId = PartId(0);

    /// Calls `with` on the document of `schema`.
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
        document.adopt(value);
        document.add(Part { value, meaning: Meaning::Schema, draft, resolver, entered: false });
        with(document)
    }
}

impl<'a> Document<'a> {
    fn adopt(&mut self, parent: &'a Value) {
        let items =
            parent.as_array().into_iter().flatten().enumerate().map(|(i, item)| (Key::Index(i), item));
        let members =
            parent.as_object().into_iter().flatten().map(|(name, member)| (Key::Name(name), member));
        for (key, child) in items.chain(members) {
            self.parents.insert(ptr::from_ref(child), (parent, key));
            self.adopt(child);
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

    fn resolver(&mut self, id: PartId) -> Resolver<'a> {
        let part = &mut self.parts[id.0];
        if !std::mem::replace(&mut part.entered, true)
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
            entered: false,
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
        Ok(self.add(Part { value, meaning: Meaning::Schema, draft, resolver, entered: true }))
    }

    pub(super) fn pointer(&self, id: PartId) -> String {
        let (mut value, mut keys) = (self.part(id).value, Vec::new());
        while let Some((parent, key)) = self.parents.get(&ptr::from_ref(value)) {
            keys.push(match key {
                Key::Name(name) => format!("/{}", name.replace('~', "~0").replace('/', "~1")),
                Key::Index(index) => format!("/{index}"),
            });
            value = parent;
        }
        keys.into_iter().rev().collect()
    }
}
