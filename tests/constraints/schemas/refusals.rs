//! What a strict grammar refuses, and a lenient one leaves out.

use std::collections::{BTreeMap, BTreeSet};

use ggml_sampler::Error;
use ggml_sampler::constraint::{Grammar, GrammarError, Whitespace};
use serde_json::{Value, json};

use crate::support::Toy;

fn refusal(grammar: ggml_sampler::Result<Grammar>) -> GrammarError {
    match grammar {
        Err(Error::Grammar(error)) => error,
        other => panic!("{other:?}"),
    }
}

fn lenient(schema: &Value) -> ggml_sampler::Result<Grammar> {
    Grammar::json_schema_lenient(schema, Whitespace::Compact)
}

fn relaxed(grammar: &Grammar) -> Vec<String> {
    grammar.relaxations().iter().map(|relaxed| format!("{}/{}", relaxed.pointer, relaxed.keyword)).collect()
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_place_or_relaxed_and_listed() {
    let toy = Toy::bytes(&[]);
    for (keyword, schema, good, bad) in [
        ("oneOf", json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "1", "null"),
        (
            "oneOf",
            json!({"type": "string", "oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}),
            r#""::""#,
            r#""a""#,
        ),
        ("format", json!({"type": "string", "format": "path", "maxLength": 1}), r#""a""#, r#""ab""#),
        ("uniqueItems", json!({"items": {"const": 1}, "uniqueItems": true}), "[1,1]", "[2]"),
        ("not", json!({"type": "integer", "not": {"const": 1}}), "1", "1.5"),
        ("pattern", json!({"pattern": r"^(?!0)(?<![a-z])\d+\b$"}), r#""01""#, r#""a""#),
        ("pattern", json!({"pattern": r"^(a)\1$"}), r#""aa""#, r#""b""#),
        ("pattern", json!({"type": "string", "pattern": "("}), r#""a""#, "1"),
        (
            "patternProperties",
            json!({"type": "object", "patternProperties": {"^(?!a)": {}}, "additionalProperties": false}),
            r#"{"b":1}"#,
            "1",
        ),
        ("maxLength", json!({"maxLength": 5000, "pattern": r"^(?:\S+\s+){0,99}\S+$"}), r#""a b""#, r#"" ""#),
        ("minProperties", json!({"minProperties": 2}), r#"{"a":1,"b":2}"#, "{}"),
        ("multipleOf", json!({"type": "integer", "multipleOf": 1_000_003}), "1000003", "0.5"),
        ("$ref", json!({"type": "integer", "$ref": "https://example.com/a.json#/b"}), "1", "null"),
    ] {
        let schema = json!({"type": "array", "items": {"$ref": "#/$defs/a~1b"}, "$defs": {"a/b": schema}});
        let error = refusal(Grammar::json_schema(&schema));
        assert_eq!(error, GrammarError::Keyword { keyword: keyword.into(), pointer: "/$defs/a~1b".into() });
        assert!(error.to_string().contains("--json-schema-lenient"), "{error}");
        assert_eq!(refusal(Grammar::lark(&format!("start: %json {schema}"))), error);

        for grammar in [lenient(&schema), Grammar::lark_lenient(&format!("start: %json {schema}"))] {
            assert_eq!(relaxed(grammar.as_ref().unwrap()), [format!("/$defs/a~1b/{keyword}")]);
            let matcher = toy.matcher(grammar);
            assert!(
                toy.accepts(&matcher, &format!("[{good}]")) && !toy.accepts(&matcher, &format!("[{bad}]")),
                "{schema}"
            );
        }
    }
}

#[test]
fn what_demands_nothing_is_not_refused() {
    let tagged = |tag: &str| json!({"properties": {"kind": {"const": tag}}});
    for schema in [
        json!({"type": "integer", "$defs": {"unused": {"uniqueItems": true}}}),
        json!({"type": "integer", "format": "int32", "uniqueItems": true, "required": true}),
        json!({"oneOf": [{"$ref": "#/$defs/a"}, tagged("b")], "type": "object", "required": ["kind"], "$defs": {"a": tagged("a")}}),
        json!({"type": "number", "oneOf": [{"maximum": 1}, {"exclusiveMinimum": 1}]}),
        json!({"type": "string", "oneOf": [{"pattern": "^a"}, {"pattern": "^b"}, {"const": "c"}]}),
        json!({"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "type": "object", "maxProperties": 1}),
        json!({"type": "object", "properties": {"schema": {}}, "schema": {}}),
    ] {
        assert_eq!(relaxed(&lenient(&schema).unwrap()), [""; 0], "{schema}");
    }
}

#[test]
fn a_faulty_schema_is_refused_with_its_place_even_when_lenient() {
    let optional: BTreeMap<_, _> = (0..2501).map(|i| (format!("p{i}"), true)).collect();
    let choice =
        |i: usize| json!({"anyOf": [{"required": [format!("a{i}")]}, {"required": [format!("b{i}")]}]});
    for (schema, place, message) in [
        (json!({"type": "text"}), "", "`type` must be null, boolean"),
        (json!({"minItems": 1.5}), "", "`minItems` must be a whole number, and not negative, but is 1.5"),
        (json!({"multipleOf": -2}), "", "`multipleOf` must be above zero"),
        (json!({"items": 3}), "/items", "must be an object or a boolean"),
        (json!({"$ref": "#/$defs/missing"}), "", "`$ref` must name a part of the schema"),
        (json!({"anyOf": [{"$ref": "#/properties/a"}]}), "", "refers to itself"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "", "no value"),
        (json!({"type": "array", "minItems": 1, "items": {"enum": []}}), "/items", "no value"),
        (json!({"properties": optional}), "", "2501 optional properties in a row, and the limit is 2500"),
        (json!({"allOf": (0..40).map(choice).collect::<Value>()}), "/allOf", "too complex"),
    ] {
        let schema = json!({"type": "object", "properties": {"a": schema}, "required": ["a"]});
        let error = refusal(lenient(&schema)).to_string();
        assert!(
            error.starts_with(&format!("the schema at #/properties/a{place}")) && error.contains(message),
            "{error}"
        );
    }
    let broken = refusal(Grammar::lark("start: a\na: %json {\"type\":\n oops}"));
    assert_eq!(broken.to_string(), "line 3, column 2: expected value");
    let guided = refusal(Grammar::lark(r#"start: %json {"x-guidance": {"lenient": true}}"#));
    assert_eq!(guided, GrammarError::Keyword { keyword: "x-guidance".into(), pointer: String::new() });
}

#[test]
fn a_wrapper_is_not_read_as_a_schema() {
    let inner = json!({"type": "integer"});
    for (wrapper, place) in [
        (json!({"name": "x", "strict": true, "schema": inner}), "#/schema"),
        (
            json!({"type": "json_schema", "json_schema": {"name": "x", "schema": inner}}),
            "#/json_schema/schema",
        ),
        (
            json!({"type": "function", "function": {"name": "x", "parameters": inner}}),
            "#/function/parameters",
        ),
        (json!({"name": "x", "input_schema": inner}), "#/input_schema"),
    ] {
        let error = refusal(lenient(&wrapper)).to_string();
        assert!(error.contains("OpenAI's wrapper") && error.ends_with(place), "{error}");
    }
}

#[test]
fn options_that_only_the_siblings_of_a_reference_tell_apart_overlap_in_old_drafts() {
    let schema = |draft: &str, second: &str| {
        let options =
            [json!({"$ref": "#/definitions/a", "maximum": 1}), json!({"$ref": second, "minimum": 2})];
        json!({"$schema": draft, "definitions": {"a": {"enum": [1, 2]}, "b": {"const": 3}}, "oneOf": options})
    };
    let (old, new) =
        ("http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema");
    assert_eq!(relaxed(&lenient(&schema(old, "#/definitions/a")).unwrap()), ["/oneOf"]);
    Grammar::json_schema(&schema(old, "#/definitions/b")).unwrap();
    Grammar::json_schema(&schema(new, "#/definitions/a")).unwrap();
}

#[test]
fn parts_that_contradict_each_other_are_all_named() {
    let needs = json!({"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]});
    let error = refusal(lenient(&json!({"allOf": [needs, {"additionalProperties": false}]}))).to_string();
    assert!(
        error.ends_with("/a: no value satisfies its `type` and #/allOf/1/additionalProperties"),
        "{error}"
    );
}

#[test]
fn long_names_count_in_every_combination() {
    let choice = json!({"anyOf": [{"maxProperties": 5}, {"maxProperties": 6}]});
    let schema =
        json!({"type": "object", "properties": {"a".repeat(20_000): false}, "allOf": vec![choice; 12]});
    let error = refusal(lenient(&schema)).to_string();
    assert!(error.contains("too complex"), "{error}");
}

#[test]
fn what_schemars_writes_compiles() {
    #[derive(schemars::JsonSchema, serde::Serialize)]
    #[serde(tag = "kind")]
    enum Shape {
        Circle { radius: f32 },
        Group { members: Vec<Shape> },
    }
    #[derive(schemars::JsonSchema, serde::Serialize)]
    struct Drawing {
        path: std::path::PathBuf,
        tags: BTreeSet<char>,
        layers: BTreeMap<u8, Option<Shape>>,
        author: std::net::IpAddr,
        took: std::time::Duration,
        size: (std::num::NonZeroI32, [u64; 2]),
        saved: Result<(), String>,
    }
    let drawing = Drawing {
        path: "a/b".into(),
        tags: ['é'].into(),
        layers: [(1, None), (20, Some(Shape::Group { members: vec![Shape::Circle { radius: 1e-7 }] }))]
            .into(),
        author: [127, 0, 0, 1].into(),
        took: std::time::Duration::MAX,
        size: (std::num::NonZeroI32::MIN, [0, u64::MAX]),
        saved: Ok(()),
    };
    let grammar = lenient(&schemars::schema_for!(Drawing).to_value());
    let expected = [
        "/properties/tags/uniqueItems",
        "/properties/author/format",
        "/properties/size/prefixItems/0/not",
        "/$defs/Result_of_null_or_string/oneOf",
    ];
    assert_eq!(relaxed(grammar.as_ref().unwrap()), expected);
    let toy = Toy::bytes(&[]);
    assert!(toy.accepts(&toy.matcher(grammar), &serde_json::to_string(&drawing).unwrap()));
}
