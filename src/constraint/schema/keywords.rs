//! Reads the keywords of one part of a schema.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use referencing::Draft;
use serde_json::{Map, Value};

use super::count::Count;
use super::decimal::{Decimal, Step};
use super::document::{Document, Meaning, Missing, PartId};
use super::formats::Format;
use super::numbers::{Bound, Numbers};
use super::pattern::Pattern;
use super::strings::Strings;

pub(super) static NOTHING: Value = Value::Bool(false);

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Kinds: u8 {
        const NULL = 1;
        const TRUE = 1 << 1;
        const FALSE = 1 << 2;
        const NUMBER = 1 << 3;
        const STRING = 1 << 4;
        const ARRAY = 1 << 5;
        const OBJECT = 1 << 6;
    }
}

impl Default for Kinds {
    fn default() -> Self {
        Self::all()
    }
}

/// What one part demands by itself. Each field but `kinds` concerns values of one kind only.
#[derive(Default, PartialEq)]
pub(super) struct Demands<'a> {
    pub kinds: Kinds,
    pub numbers: Numbers,
    pub strings: Strings,
    pub items: Items,
    pub members: Members<'a>,
    pub faults: Vec<Fault<'a>>,
}

#[derive(Default, PartialEq)]
pub(super) struct Items {
    pub first: Vec<PartId>,
    pub rest: Option<PartId>,
    pub count: Count,
}

#[derive(Default, PartialEq)]
pub(super) struct Members<'a> {
    pub order: Vec<&'a str>,
    pub named: HashMap<&'a str, PartId>,
    pub patterned: Vec<(Rc<Pattern>, PartId)>,
    pub other: Option<PartId>,
    pub required: Vec<&'a str>,
    /// The property that tells the options of a `oneOf` apart. It is generated, whether or not it is required.
    pub tag: Option<&'a str>,
    /// What every name must satisfy.
    pub names: Option<PartId>,
    pub count: Count,
}

impl Members<'_> {
    /// The parts that hold for a property, given its name if that is known, and the patterns that it matches.
    pub(super) fn parts(&self, name: Option<&str>, matches: impl Fn(&Rc<Pattern>) -> bool) -> Vec<PartId> {
        let patterned = self.patterned.iter().filter(|(pattern, _)| matches(pattern)).map(|(_, part)| part);
        let parts: Vec<_> =
            name.and_then(|name| self.named.get(name)).into_iter().chain(patterned).copied().collect();
        if parts.is_empty() { Vec::from_iter(self.other) } else { parts }
    }
}

/// A keyword that was left out. That matters only if a value of the kinds that it concerns can occur.
#[derive(PartialEq)]
pub(super) struct Fault<'a> {
    pub keyword: &'a str,
    pub kinds: Kinds,
    pub problem: Problem,
}

#[derive(PartialEq)]
pub(super) enum Problem {
    Unenforceable,
    /// It breaks this rule.
    Malformed(&'static str),
}

/// What a value must satisfy to satisfy a part.
pub(super) enum Clause {
    /// The part's own [`Demands`].
    Own,
    Also(PartId),
    AnyOf(Vec<PartId>),
    OneOf(Vec<PartId>),
}

#[derive(Default)]
pub(super) struct Keywords<'a> {
    pub demands: Demands<'a>,
    /// In the order of the text, which is the order of the properties.
    pub clauses: Vec<Clause>,
}

/// Patterns by their text, since large schemas repeat a few.
#[derive(Default)]
pub(super) struct Patterns {
    known: HashMap<String, Option<Rc<Pattern>>>,
    n_bytes: usize,
}

impl Patterns {
    /// Past this size of all together, which takes seconds to read, no more are.
    const MAX_BYTES: usize = 1 << 24;

    pub(super) fn get(&mut self, text: &str) -> Option<Rc<Pattern>> {
        let read = || {
            (self.n_bytes < Self::MAX_BYTES).then(|| Pattern::search(text, &mut self.n_bytes))?.map(Rc::new)
        };
        self.known.entry(text.to_owned()).or_insert_with(read).clone()
    }
}

/// What becomes of the keywords beside a `$ref` up to draft 7. It says to ignore them, and many validators do not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Siblings {
    Enforced,
    Ignored,
}

pub(super) fn read<'a>(
    document: &mut Document<'a>,
    patterns: &mut Patterns,
    id: PartId,
    siblings: Siblings,
) -> Keywords<'a> {
    let (value, meaning) = (document.part(id).value, document.part(id).meaning);
    let mut reader = Reader { document, patterns, id, demands: Demands::default(), clauses: Vec::new() };
    let mut own_at = 0;
    match (meaning, value) {
        (Meaning::Schema, Value::Object(schema)) => own_at = reader.schema(schema, siblings),
        (Meaning::Schema, Value::Bool(true)) => {}
        (Meaning::Schema, Value::Bool(false)) => reader.demands.kinds = Kinds::empty(),
        (Meaning::Schema, _) => {
            let problem = Problem::Malformed("a schema must be an object or a boolean");
            reader.demands.faults.push(Fault { keyword: "", kinds: Kinds::all(), problem });
        }
        (Meaning::Scalars, Value::Array(values)) => reader.scalars(values),
        (Meaning::Constant, Value::Array(items)) => reader.constant_array(items),
        (Meaning::Constant, Value::Object(members)) => reader.constant_object(members),
        (Meaning::Constant | Meaning::Scalars, _) => reader.scalars(std::slice::from_ref(value)),
    }
    let Reader { demands, mut clauses, .. } = reader;
    if demands != Demands::default() {
        clauses.insert(own_at, Clause::Own);
    }
    Keywords { demands, clauses }
}

/// The kinds of value that a keyword concerns.
fn concerns(keyword: &str) -> Kinds {
    match keyword {
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => Kinds::NUMBER,
        "minLength" | "maxLength" | "pattern" | "format" => Kinds::STRING,
        "items" | "prefixItems" | "additionalItems" | "minItems" | "maxItems" | "uniqueItems"
        | "contains" | "minContains" | "maxContains" | "unevaluatedItems" => Kinds::ARRAY,
        "properties"
        | "patternProperties"
        | "additionalProperties"
        | "required"
        | "minProperties"
        | "maxProperties"
        | "propertyNames"
        | "dependencies"
        | "dependentRequired"
        | "dependentSchemas"
        | "unevaluatedProperties" => Kinds::OBJECT,
        _ => Kinds::all(),
    }
}

struct Reader<'r, 'a> {
    document: &'r mut Document<'a>,
    patterns: &'r mut Patterns,
    id: PartId,
    demands: Demands<'a>,
    clauses: Vec<Clause>,
}

impl<'a> Reader<'_, 'a> {
    /// Returns how many clauses come before the schema's own properties.
    fn schema(&mut self, schema: &'a Map<String, Value>, siblings: Siblings) -> usize {
        let mut own_at = None;
        let only_ref = siblings == Siblings::Ignored && self.document.part(self.id).has_doubtful_siblings();
        for (keyword, value) in schema.iter().filter(|(keyword, _)| !only_ref || *keyword == "$ref") {
            if matches!(keyword.as_str(), "properties" | "additionalProperties" | "items") {
                own_at.get_or_insert(self.clauses.len());
            }
            let kinds = concerns(keyword);
            let outcome = match kinds {
                Kinds::NUMBER => self.of_numbers(keyword, value, schema),
                Kinds::STRING => self.of_strings(keyword, value, schema),
                Kinds::ARRAY => self.of_arrays(keyword, value, schema),
                Kinds::OBJECT => self.of_objects(keyword, value),
                _ => self.of_anything(keyword, value),
            };
            self.demands.faults.extend(outcome.err().map(|problem| Fault { keyword, kinds, problem }));
        }
        // OpenAPI's tag tells the options apart, but pydantic does not require one that has a default.
        let tag = schema.get("discriminator").and_then(|tag| tag.get("propertyName")?.as_str());
        self.demands.members.tag = tag.filter(|_| schema.contains_key("oneOf") && !only_ref);
        if self.demands.faults.iter().any(|fault| fault.keyword == "patternProperties") {
            // Which properties are additional is no longer known.
            self.demands.members.other = None;
        }
        own_at.unwrap_or(0)
    }

    fn of_anything(&mut self, keyword: &str, value: &'a Value) -> Result<(), Problem> {
        let clause = match keyword {
            "type" => return self.types(value),
            "const" => Clause::Also(self.document.child(self.id, value, Meaning::Constant)),
            "enum" => {
                let compound = list(value)?.iter().filter(|value| value.is_array() || value.is_object());
                let options = [(value, Meaning::Scalars)]
                    .into_iter()
                    .chain(compound.map(|value| (value, Meaning::Constant)));
                Clause::AnyOf(
                    options.map(|(value, meaning)| self.document.child(self.id, value, meaning)).collect(),
                )
            }
            "allOf" => {
                let all = self.schemas(value)?;
                self.clauses.extend(all.into_iter().map(Clause::Also));
                return Ok(());
            }
            "anyOf" => Clause::AnyOf(self.schemas(value)?),
            "oneOf" => Clause::OneOf(self.schemas(value)?),
            "$ref" => {
                Clause::Also(self.document.resolve(self.id, text(value)?).map_err(
                    |missing| match missing {
                        Missing::InThisDocument => Problem::Malformed("must name a part of the schema"),
                        Missing::InAnother => Problem::Unenforceable,
                    },
                )?)
            }
            "not" if allows_anything(value) => Clause::AnyOf(Vec::new()),
            // `x-guidance` holds llguidance's options, some of which switch keywords off.
            "not" | "if" | "then" | "else" | "$dynamicRef" | "$recursiveRef" | "x-guidance" => {
                return Err(Problem::Unenforceable);
            }
            _ => return Ok(()),
        };
        self.clauses.push(clause);
        Ok(())
    }

    fn types(&mut self, value: &Value) -> Result<(), Problem> {
        let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let kinds = names.iter().map(|name| match name.as_str() {
            Some("null") => Ok(Kinds::NULL),
            Some("boolean") => Ok(Kinds::TRUE | Kinds::FALSE),
            Some("number" | "integer") => Ok(Kinds::NUMBER),
            Some("string") => Ok(Kinds::STRING),
            Some("array") => Ok(Kinds::ARRAY),
            Some("object") => Ok(Kinds::OBJECT),
            _ => Err(Problem::Malformed("must be null, boolean, integer, number, string, array or object")),
        });
        self.demands.kinds = kinds.collect::<Result<_, _>>()?;
        self.demands.numbers.integer = names.iter().all(|name| name != "number");
        Ok(())
    }

    fn of_numbers(
        &mut self,
        keyword: &str,
        value: &Value,
        schema: &Map<String, Value>,
    ) -> Result<(), Problem> {
        let numbers = &mut self.demands.numbers;
        let is_least = matches!(keyword, "minimum" | "exclusiveMinimum");
        let bound = match (keyword, value) {
            ("multipleOf", Value::Number(size)) => {
                numbers.steps.push(Step::new(&size.into()).ok_or(Problem::Malformed("must not be zero"))?);
                return Ok(());
            }
            ("minimum" | "maximum", Value::Number(number)) => Bound::Inclusive(number),
            (_, Value::Number(number)) => Bound::Exclusive(number),
            // Draft 4's way.
            ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(exclusive)) => {
                match schema.get(if is_least { "minimum" } else { "maximum" }) {
                    Some(Value::Number(number)) if *exclusive => Bound::Exclusive(number),
                    _ => return Ok(()),
                }
            }
            _ => return Err(Problem::Malformed("must be a number")),
        };
        if is_least {
            numbers.at_least(bound)
        } else {
            numbers.at_most(bound)
        };
        Ok(())
    }

    fn of_strings(
        &mut self,
        keyword: &str,
        value: &Value,
        schema: &Map<String, Value>,
    ) -> Result<(), Problem> {
        let strings = &mut self.demands.strings;
        match keyword {
            "pattern" => {
                let pattern = self.patterns.get(text(value)?).ok_or(Problem::Unenforceable)?;
                strings.patterns.push(pattern.clone());
                pattern.is_exact.then_some(()).ok_or(Problem::Unenforceable)
            }
            // llguidance's name for any string.
            "format" if value == "unknown" => Ok(()),
            "format" => {
                let patterns = Format::named(text(value)?)
                    .ok_or(Problem::Unenforceable)?
                    .patterns(schema.contains_key("pattern"));
                strings.formats = patterns
                    .iter()
                    .map(|text| self.patterns.get(text).ok_or(Problem::Unenforceable))
                    .collect::<Result<_, _>>()?;
                Ok(())
            }
            _ => bound(&mut strings.length, keyword, value),
        }
    }

    fn of_arrays(
        &mut self,
        keyword: &str,
        value: &'a Value,
        schema: &Map<String, Value>,
    ) -> Result<(), Problem> {
        let items_are_listed = schema.get("items").is_some_and(Value::is_array);
        let has_prefix_items = self.document.part(self.id).draft >= Draft::Draft202012 && !items_are_listed;
        match keyword {
            "items" if items_are_listed => self.demands.items.first = self.schemas(value)?,
            "prefixItems" if has_prefix_items => self.demands.items.first = self.schemas(value)?,
            "items" => self.demands.items.rest = Some(self.child(value)),
            "additionalItems" if items_are_listed => self.demands.items.rest = Some(self.child(value)),
            "minItems" | "maxItems" => bound(&mut self.demands.items.count, keyword, value)?,
            "prefixItems" | "additionalItems" => {}
            "uniqueItems" if value == false => {}
            "unevaluatedItems" if allows_anything(value) => {}
            _ => return Err(Problem::Unenforceable),
        }
        Ok(())
    }

    fn of_objects(&mut self, keyword: &str, value: &'a Value) -> Result<(), Problem> {
        let map = || value.as_object().ok_or(Problem::Malformed("must be an object"));
        match keyword {
            "properties" => self.properties(map()?, Meaning::Schema),
            "patternProperties" => {
                let read = map()?.iter().map(|(text, schema)| {
                    Some((self.patterns.get(text).filter(|pattern| pattern.is_exact)?, self.child(schema)))
                });
                self.demands.members.patterned = read.collect::<Option<_>>().ok_or(Problem::Unenforceable)?;
            }
            "additionalProperties" => self.demands.members.other = Some(self.child(value)),
            "required" => {
                let names = value.as_array().and_then(|names| names.iter().map(Value::as_str).collect());
                self.demands.members.required =
                    names.ok_or(Problem::Malformed("must be an array of names"))?;
            }
            "minProperties" | "maxProperties" => bound(&mut self.demands.members.count, keyword, value)?,
            "propertyNames" if *value == serde_json::json!({"type": "string"}) => {}
            "propertyNames" | "unevaluatedProperties" if allows_anything(value) => {}
            "propertyNames" => self.demands.members.names = Some(self.child(value)),
            _ => return Err(Problem::Unenforceable),
        }
        Ok(())
    }

    fn properties(&mut self, properties: &'a Map<String, Value>, meaning: Meaning) {
        for (name, value) in properties {
            self.demands.members.order.push(name);
            self.demands.members.named.insert(name, self.document.child(self.id, value, meaning));
        }
    }

    fn scalars(&mut self, values: &[Value]) {
        let (mut kinds, mut numbers, mut strings) = (Kinds::empty(), BTreeMap::new(), BTreeSet::new());
        for value in values {
            kinds |= match value {
                Value::Null => Kinds::NULL,
                Value::Bool(true) => Kinds::TRUE,
                Value::Bool(false) => Kinds::FALSE,
                Value::Number(number) => {
                    numbers.insert(Decimal::from(number), number.clone());
                    Kinds::NUMBER
                }
                Value::String(text) => {
                    strings.insert(text.clone());
                    Kinds::STRING
                }
                Value::Array(_) | Value::Object(_) => Kinds::empty(),
            };
        }
        self.demands.kinds = kinds;
        (self.demands.numbers.listed, self.demands.strings.listed) =
            (Some(numbers.into()), Some(strings.into()));
    }

    fn constant_array(&mut self, items: &'a [Value]) {
        let first = items.iter().map(|item| self.document.child(self.id, item, Meaning::Constant)).collect();
        self.demands.kinds = Kinds::ARRAY;
        self.demands.items = Items { first, rest: None, count: Count::exactly(items.len()) };
    }

    fn constant_object(&mut self, members: &'a Map<String, Value>) {
        self.demands.kinds = Kinds::OBJECT;
        self.properties(members, Meaning::Constant);
        self.demands.members.required = self.demands.members.order.clone();
        self.demands.members.other = Some(self.child(&NOTHING));
    }

    fn child(&mut self, schema: &'a Value) -> PartId {
        self.document.child(self.id, schema, Meaning::Schema)
    }

    fn schemas(&mut self, value: &'a Value) -> Result<Vec<PartId>, Problem> {
        Ok(list(value)?.iter().map(|schema| self.child(schema)).collect())
    }
}

fn allows_anything(schema: &Value) -> bool {
    schema == true || schema.as_object().is_some_and(Map::is_empty)
}

fn list(value: &Value) -> Result<&Vec<Value>, Problem> {
    value.as_array().ok_or(Problem::Malformed("must be an array"))
}

fn text(value: &Value) -> Result<&str, Problem> {
    value.as_str().ok_or(Problem::Malformed("must be a string"))
}

/// Applies a keyword such as `minItems` or `maxLength`.
fn bound(count: &mut Count, keyword: &str, value: &Value) -> Result<(), Problem> {
    let whole = value.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0);
    let n = whole.ok_or(Problem::Malformed("must be a whole number, and not negative"))? as usize;
    match (keyword.starts_with("min"), n <= Count::LIMIT) {
        (true, true) => count.min = n,
        (true, false) => return Err(Problem::Unenforceable),
        (false, fits) => count.max = fits.then_some(n),
    }
    Ok(())
}
