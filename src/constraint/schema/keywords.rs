//! Reads the keywords of one part of a schema.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use referencing::Draft;
use serde_json::{Map, Value};

use super::count::Count;
use super::decimal::{Decimal, Divisor};
use super::document::{Document, Meaning, Missing, PartId};
use super::formats::Format;
use super::numbers::{Bound, Numbers};
use super::pattern::Pattern;
use super::strings::Strings;

/// The schema that allows no value.
pub(super) static NOTHING: Value = Value::Bool(false);

bitflags::bitflags! {
    /// A set of kinds of JSON value. The default is all of them.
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

/// What one part demands of a value, apart from the subschemas that it combines. `numbers`, `strings`, `items` and
/// `members` each apply only to values of their own kind.
#[derive(Default, PartialEq)]
pub(super) struct Demands<'a> {
    pub kinds: Kinds,
    pub numbers: Numbers,
    pub strings: Strings,
    pub items: ItemDemands,
    pub members: MemberDemands<'a>,
    pub skipped: Vec<SkippedKeyword<'a>>,
}

/// What a part demands of an array.
#[derive(Default, PartialEq)]
pub(super) struct ItemDemands {
    /// The schemas of the leading items, one for each.
    pub first: Vec<PartId>,
    /// The schema of every item after those.
    pub rest: Option<PartId>,
    pub count: Count,
}

/// What a part demands of an object.
#[derive(Default, PartialEq)]
pub(super) struct MemberDemands<'a> {
    /// The names in `properties`, in the schema's order.
    pub order: Vec<&'a str>,
    pub named: HashMap<&'a str, PartId>,
    /// The entries of `patternProperties`.
    pub patterned: Vec<(Rc<Pattern>, PartId)>,
    /// The schema of `additionalProperties`.
    pub other: Option<PartId>,
    pub required: Vec<&'a str>,
    /// The property that tells the options of a `oneOf` apart. It is generated, whether or not it is required.
    pub tag: Option<&'a str>,
    /// The schema of `propertyNames`, which every name must satisfy.
    pub names: Option<PartId>,
    pub count: Count,
}

impl MemberDemands<'_> {
    /// The parts that a property's value must satisfy. `name` is the property's name if that is known, and `matches`
    /// says whether the name matches a pattern.
    pub(super) fn parts(&self, name: Option<&str>, matches: impl Fn(&Rc<Pattern>) -> bool) -> Vec<PartId> {
        let patterned = self.patterned.iter().filter(|(pattern, _)| matches(pattern)).map(|(_, part)| part);
        let parts: Vec<_> =
            name.and_then(|name| self.named.get(name)).into_iter().chain(patterned).copied().collect();
        if parts.is_empty() { Vec::from_iter(self.other) } else { parts }
    }
}

/// A keyword that could not be applied. It is reported only if a value of one of its `kinds` can occur.
#[derive(PartialEq)]
pub(super) struct SkippedKeyword<'a> {
    pub keyword: &'a str,
    pub kinds: Kinds,
    pub problem: Problem,
}

/// Why a keyword was skipped.
#[derive(PartialEq)]
pub(super) enum Problem {
    /// The keyword is valid, but a grammar cannot enforce it.
    Unenforceable,
    /// The keyword's value breaks this rule.
    Malformed(&'static str),
}

/// One of the conditions that a value must all meet to satisfy a part.
pub(super) enum Clause {
    /// The part's own [`Demands`].
    Own,
    /// Another part, from `allOf`, `$ref` or `const`.
    Also(PartId),
    AnyOf(Vec<PartId>),
    OneOf(Vec<PartId>),
}

/// Everything that was read from one part.
#[derive(Default)]
pub(super) struct Keywords<'a> {
    pub demands: Demands<'a>,
    /// The clauses are in the order of the schema's text, which decides the order in which properties are generated.
    pub clauses: Vec<Clause>,
}

/// Parsed patterns by their text, since large schemas repeat a few patterns many times.
#[derive(Default)]
pub(super) struct PatternCache {
    known: HashMap<String, Option<Rc<Pattern>>>,
    n_bytes: usize,
}

impl PatternCache {
    /// The limit on the size of all patterns together. Reading that much takes seconds.
    const MAX_BYTES: usize = 1 << 24;

    /// The pattern for `text`. `None` if it cannot be read, or if earlier patterns have used up the limit.
    pub(super) fn get(&mut self, text: &str) -> Option<Rc<Pattern>> {
        let read = || {
            (self.n_bytes < Self::MAX_BYTES).then(|| Pattern::search(text, &mut self.n_bytes))?.map(Rc::new)
        };
        self.known.entry(text.to_owned()).or_insert_with(read).clone()
    }
}

/// What happens to the keywords beside a `$ref` up to draft 7. Those drafts say to ignore them, but many validators
/// enforce them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RefSiblings {
    Enforced,
    Ignored,
}

/// Reads the part `id`. Its subschemas become parts of `document`, but are not read yet.
pub(super) fn read<'a>(
    document: &mut Document<'a>,
    patterns: &mut PatternCache,
    id: PartId,
    siblings: RefSiblings,
) -> Keywords<'a> {
    let (value, meaning) = (document.part(id).value, document.part(id).meaning);
    let mut reader =
        KeywordReader { document, patterns, id, demands: Demands::default(), clauses: Vec::new() };
    let mut own_at = 0;
    match (meaning, value) {
        (Meaning::Schema, Value::Object(schema)) => own_at = reader.schema(schema, siblings),
        (Meaning::Schema, Value::Bool(true)) => {}
        (Meaning::Schema, Value::Bool(false)) => reader.demands.kinds = Kinds::empty(),
        (Meaning::Schema, _) => {
            let problem = Problem::Malformed("a schema must be an object or a boolean");
            reader.demands.skipped.push(SkippedKeyword { keyword: "", kinds: Kinds::all(), problem });
        }
        (Meaning::Scalars, Value::Array(values)) => reader.scalars(values),
        (Meaning::Constant, Value::Array(items)) => reader.constant_array(items),
        (Meaning::Constant, Value::Object(members)) => reader.constant_object(members),
        (Meaning::Constant | Meaning::Scalars, _) => reader.scalars(std::slice::from_ref(value)),
    }
    let KeywordReader { demands, mut clauses, .. } = reader;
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

/// Collects the demands and clauses of the part `id`.
struct KeywordReader<'r, 'a> {
    document: &'r mut Document<'a>,
    patterns: &'r mut PatternCache,
    id: PartId,
    demands: Demands<'a>,
    clauses: Vec<Clause>,
}

impl<'a> KeywordReader<'_, 'a> {
    /// Reads every keyword of `schema`. Returns the index among the clauses at which [`Clause::Own`] belongs.
    fn schema(&mut self, schema: &'a Map<String, Value>, siblings: RefSiblings) -> usize {
        let mut own_at = None;
        let only_ref =
            siblings == RefSiblings::Ignored && self.document.part(self.id).has_ignorable_ref_siblings();
        for (keyword, value) in schema.iter().filter(|(keyword, _)| !only_ref || *keyword == "$ref") {
            if matches!(keyword.as_str(), "properties" | "additionalProperties" | "items") {
                own_at.get_or_insert(self.clauses.len());
            }
            let kinds = concerns(keyword);
            let outcome = match kinds {
                Kinds::NUMBER => self.number_keyword(keyword, value, schema),
                Kinds::STRING => self.string_keyword(keyword, value, schema),
                Kinds::ARRAY => self.array_keyword(keyword, value, schema),
                Kinds::OBJECT => self.object_keyword(keyword, value),
                _ => self.general_keyword(keyword, value),
            };
            if let Err(problem) = outcome {
                self.demands.skipped.push(SkippedKeyword { keyword, kinds, problem });
            }
        }
        // OpenAPI's discriminator tells the options of a `oneOf` apart. It is noted so that it is always generated,
        // since pydantic leaves it out of `required` when it has a default.
        let tag = schema.get("discriminator").and_then(|tag| tag.get("propertyName")?.as_str());
        self.demands.members.tag = tag.filter(|_| schema.contains_key("oneOf") && !only_ref);
        if self.demands.skipped.iter().any(|skipped| skipped.keyword == "patternProperties") {
            // Without the patterns, there is no telling which properties `additionalProperties` applies to.
            self.demands.members.other = None;
        }
        own_at.unwrap_or(0)
    }

    fn general_keyword(&mut self, keyword: &str, value: &'a Value) -> Result<(), Problem> {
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
            "$ref" => match self.document.resolve(self.id, text(value)?) {
                Ok(target) => Clause::Also(target),
                Err(Missing::InThisDocument) => {
                    return Err(Problem::Malformed("must name a part of the schema"));
                }
                Err(Missing::InAnother) => return Err(Problem::Unenforceable),
            },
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

    fn number_keyword(
        &mut self,
        keyword: &str,
        value: &Value,
        schema: &Map<String, Value>,
    ) -> Result<(), Problem> {
        let numbers = &mut self.demands.numbers;
        let is_minimum = matches!(keyword, "minimum" | "exclusiveMinimum");
        let bound = match (keyword, value) {
            ("multipleOf", Value::Number(size)) => {
                let is_negative = size.as_f64().is_some_and(|size| size < 0.0);
                let divisor = Divisor::new(&size.into())
                    .filter(|_| !is_negative)
                    .ok_or(Problem::Malformed("must be above zero"))?;
                numbers.divisors.push(divisor);
                return Ok(());
            }
            ("minimum" | "maximum", Value::Number(number)) => Bound::Inclusive(number),
            (_, Value::Number(number)) => Bound::Exclusive(number),
            // In draft 4 these are flags, which make `minimum` or `maximum` exclusive.
            ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(exclusive)) => {
                match schema.get(if is_minimum { "minimum" } else { "maximum" }) {
                    Some(Value::Number(number)) if *exclusive => Bound::Exclusive(number),
                    _ => return Ok(()),
                }
            }
            _ => return Err(Problem::Malformed("must be a number")),
        };
        if is_minimum {
            numbers.at_least(bound)
        } else {
            numbers.at_most(bound)
        };
        Ok(())
    }

    fn string_keyword(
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
            // llguidance uses this format for any string.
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
            _ => apply_count(&mut strings.length, keyword, value),
        }
    }

    fn array_keyword(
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
            "minItems" | "maxItems" => apply_count(&mut self.demands.items.count, keyword, value)?,
            "prefixItems" | "additionalItems" => {}
            "uniqueItems" if value == false => {}
            "unevaluatedItems" if allows_anything(value) => {}
            _ => return Err(Problem::Unenforceable),
        }
        Ok(())
    }

    fn object_keyword(&mut self, keyword: &str, value: &'a Value) -> Result<(), Problem> {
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
            "minProperties" | "maxProperties" => {
                apply_count(&mut self.demands.members.count, keyword, value)?
            }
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

    /// Allows exactly the scalars among `values`.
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
        self.demands.items = ItemDemands { first, rest: None, count: Count::exactly(items.len()) };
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
fn apply_count(count: &mut Count, keyword: &str, value: &Value) -> Result<(), Problem> {
    let whole = value.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0);
    let n = whole.ok_or(Problem::Malformed("must be a whole number, and not negative"))? as usize;
    match (keyword.starts_with("min"), n <= Count::LIMIT) {
        (true, true) => count.min = n,
        (true, false) => return Err(Problem::Unenforceable),
        (false, fits) => count.max = fits.then_some(n),
    }
    Ok(())
}
