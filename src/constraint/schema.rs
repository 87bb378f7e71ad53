//! Checks a JSON Schema for what cannot be enforced, and sets its whitespace.

use serde_json::{Map, Value, json};

use super::{Grammar, GrammarError};

/// The whitespace in generated JSON.
///
/// It is always bounded, since a model that may pad forever often does. Where it is fixed, whole
/// runs such as `", "name": "` are forced, and jump-forward skips them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Whitespace {
    /// One space after each comma and colon: `{"a": 1, "b": 2}`.
    #[default]
    Spaced,
    /// None: `{"a":1,"b":2}`.
    Compact,
    /// The model's choice, up to two line breaks and 40 spaces or tabs at a time.
    Flexible,
}

/// Keywords that depend on more than a context-free grammar can remember. `x-guidance` is here
/// because it can tell llguidance to skip keywords.
const UNENFORCEABLE: &[&str] = &[
    "not",
    "if",
    "then",
    "else",
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "x-guidance",
];

/// The schema as llguidance should see it.
pub(super) fn prepare(schema: &Value, whitespace: Whitespace) -> Result<Value, GrammarError> {
    if deeper_than(schema, Grammar::MAX_DEPTH) {
        return Err(GrammarError::TooDeep);
    }
    let mut root = match schema {
        Value::Object(root) => root.clone(),
        Value::Bool(true) => Map::new(),
        Value::Bool(false) => return Err(GrammarError::Compile("the schema `false` allows nothing".into())),
        _ => return Err(GrammarError::Compile("a schema must be an object or a boolean".into())),
    };
    check_keywords(&mut root, "")?;
    let options = match whitespace {
        Whitespace::Spaced => {
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "})
        }
        Whitespace::Compact => json!({"whitespace_flexible": false}),
        Whitespace::Flexible => json!({"whitespace_pattern": r"\n{1,2}[ \t]{0,40}|[ \t]{1,40}"}),
    };
    root.insert("x-guidance".into(), options);
    Ok(root.into())
}

fn deeper_than(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(|item| deeper_than(item, levels - 1)),
        Value::Object(map) => levels == 0 || map.values().any(|item| deeper_than(item, levels - 1)),
        _ => false,
    }
}

fn check_keywords(schema: &mut Map<String, Value>, pointer: &str) -> Result<(), GrammarError> {
    schema.retain(|keyword, value| !demands_nothing(keyword, value));
    for (keyword, value) in schema.iter_mut() {
        let here = format!("{pointer}/{keyword}");
        let children: Vec<(String, &mut Value)> = match (keyword.as_str(), value) {
            (keyword, _) if UNENFORCEABLE.contains(&keyword) => {
                return Err(GrammarError::Keyword { keyword: keyword.into(), pointer: pointer.into() });
            }
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(map)) => map
                .iter_mut()
                .map(|(name, child)| {
                    (format!("{here}/{}", name.replace('~', "~0").replace('/', "~1")), child)
                })
                .collect(),
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(list)) => {
                list.iter_mut().enumerate().map(|(i, child)| (format!("{here}/{i}"), child)).collect()
            }
            ("items" | "additionalItems" | "additionalProperties", child) => vec![(here, child)],
            _ => continue,
        };
        for (pointer, child) in children {
            if let Value::Object(child) = child {
                check_keywords(child, &pointer)?;
            }
        }
    }
    tighten_format(schema);
    Ok(())
}

/// llguidance lets every minute have a leap second, and every year a 29th of February.
fn tighten_format(schema: &mut Map<String, Value>) {
    const TIME: &str = ":[0-9]{2}:[0-5]";
    const DATE: &str = concat!(
        "^([0-9]{4}-(0[13-9]|1|02-([01]|2[0-8]))",
        "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)",
    );
    let patterns: &[_] = match schema.get("format").and_then(Value::as_str) {
        Some("time") => &[TIME],
        Some("date") => &[DATE],
        Some("date-time") => &[DATE, TIME],
        _ => return,
    };
    if let Value::Array(all) = schema.entry("allOf").or_insert(json!([])) {
        all.extend(patterns.iter().map(|pattern| json!({"pattern": pattern})));
    }
}

/// Keywords that schema generators often write, and that every value satisfies.
fn demands_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "deprecated" => true,
        "uniqueItems" => *value == json!(false),
        "propertyNames" => *value == json!({"type": "string"}),
        _ => false,
    }
}
