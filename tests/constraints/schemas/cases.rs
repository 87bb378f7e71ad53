//! Texts that a schema's grammar must take, and texts that it must not.

use ggml_sampler::constraint::{Constraint, Grammar};
use serde_json::{Value, json};
use testkit::random_schemas::Random;

use super::promise::walk;
use crate::support::Toy;

#[track_caller]
fn check(schema: Value, good: &[&str], bad: &[&str]) {
    let toy = Toy::bytes(&[]);
    let matcher = toy.matcher(Grammar::json_schema(&schema));
    good.iter().for_each(|text| assert!(toy.accepts(&matcher, text), "{text} is refused under {schema}"));
    bad.iter().for_each(|text| assert!(!toy.accepts(&matcher, text), "{text} is taken under {schema}"));
}

/// As [`check`], for strings as `serde_json` writes them.
#[track_caller]
fn check_strings(keyword: &str, value: &str, good: &[&str], bad: &[&str]) {
    let [good, bad] =
        [good, bad].map(|texts| texts.iter().map(|text| json!(text).to_string()).collect::<Vec<_>>());
    let [good, bad] = [&good, &bad].map(|texts| texts.iter().map(String::as_str).collect::<Vec<_>>());
    check(json!({"type": "string", keyword: value}), &good, &bad);
}

fn forced_after(schema: Value, text: &str) -> String {
    let mut matcher = Toy::bytes(&[]).matcher(Grammar::json_schema(&schema));
    text.bytes().for_each(|byte| matcher.advance(byte.into()).unwrap());
    String::from_utf8(matcher.forced_bytes().unwrap()).unwrap()
}

#[test]
fn property_names_hold_for_listed_and_other_names() {
    let keyed = json!({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "properties": {"c": true}});
    check(keyed, &["{}", r#"{"b": 1, "a": 2}"#], &[r#"{"c": 1}"#, r#"{"d": 1}"#]);
    let either = json!({"propertyNames": {"anyOf": [{"maxLength": 1}, {"pattern": "^x"}]}});
    check(either, &[r#"{"a": 1, "xyz": 2}"#], &[r#"{"ab": 1}"#]);
    check(json!({"propertyNames": {"$ref": "#"}, "maxLength": 1}), &[r#"{"a": 1}"#], &[r#"{"ab": 1}"#]);
}

#[test]
fn a_discriminator_tells_options_apart_whose_tags_have_defaults() {
    let option = |tag| json!({"type": "object", "properties": {"kind": {"const": tag, "default": tag}}});
    let union = json!({"oneOf": [option("cat"), option("dog")], "discriminator": {"propertyName": "kind"}});
    check(union.clone(), &[r#"{"kind": "dog"}"#], &["{}"]);
    // To a validator, `{}` may match the union too.
    let outer = json!({"oneOf": [{"type": "object", "additionalProperties": false}, union]});
    assert!(Grammar::json_schema(&outer).is_err());
}

#[test]
fn a_pattern_holds_for_the_decoded_string() {
    let path = json!({"type": "string", "pattern": r"^C:[^\\]+$", "maxLength": 12});
    check(
        path,
        &[r#""C:\temp""#, r#""C:\u0043\/\"""#],
        &[r#""C:\temp\temp\\\\""#, r#""C:\\""#, r#""C:\u005c""#],
    );
    check(json!({"type": "string", "pattern": r"^\\n$"}), &[r#""\\n""#], &[r#""\n""#]);
    check(json!({"type": "string", "pattern": r"^[\\a][m-n]$"}), &[r#""\u005C\u006e""#], &[r#""\n""#]);
}

#[test]
fn every_escape_is_one_character() {
    let good = [r#""Jos\u00e9""#, r#""Jos\u00E9""#, r#""a\/b\n""#, r#""\ud83d\ude00abc""#, "\"😀é\u{7f}a\""];
    let bad = [r#""\ud83dabc""#, r#""\ude00abc""#, r#""\ud83d\ude00ab""#, r#""abc\x""#, "\"abc\n\""];
    check(json!({"type": "string", "minLength": 4, "maxLength": 4}), &good, &bad);
    check(json!({"type": "string", "pattern": r"^[\s\S]{4}$"}), &good, &bad);
    check(json!({"type": "string"}), &good, &[bad[0], bad[1], bad[3], bad[4]]);
}

#[test]
fn fixed_text_has_two_spellings_and_stays_forced() {
    let schema = json!({"properties": {"é/": {"const": "José 😀"}}, "required": ["é/"], "type": "object"});
    let good = [r#"{"é/": "José 😀"}"#, r#"{"\u00e9/": "Jos\u00e9 \ud83d\ude00"}"#];
    // The last would overwrite the property with a value that its schema does not allow.
    check(schema.clone(), &good, &[r#"{"é\/": "José 😀"}"#, r#"{"é/": "José 😀", "\u00E9\/": 1}"#]);
    assert_eq!(forced_after(schema, r#"{"é"#), r#"/": "Jos"#);
}

#[test]
fn fixed_ascii_in_a_pattern_or_a_format_stays_forced() {
    assert_eq!(forced_after(json!({"type": "string", "pattern": r"^ORD-\d{4}$"}), ""), "\"ORD-");
    assert_eq!(forced_after(json!({"type": "string", "format": "date"}), "\"2020"), "-");
    check(json!({"type": "string", "pattern": "^é/$"}), &[r#""é/""#, r#""\u00E9\/""#], &[r#""é\u002f""#]);
    let named = json!({"patternProperties": {"^a$": {"type": "integer"}}});
    check(named, &[r#"{"a": 1}"#, r#"{"\u0062": null}"#], &[r#"{"\u0061": null}"#]);
}

#[test]
fn nothing_is_offered_that_cannot_be_finished() {
    let score = json!({
        "type": "object",
        "properties": {"score": {"type": "integer"}},
        "required": ["score"],
        "additionalProperties": false,
        "patternProperties": {"^score$": {"type": "integer"}},
    });
    assert_eq!(forced_after(score, r#"{"score": 0"#), "}");
    let endless =
        json!({"type": "object", "properties": {"a": {"$ref": "#/$defs/endless"}}, "required": ["a"]});
    for never in [
        json!({"$ref": "#/$defs/endless"}),
        json!({"type": "string", "pattern": "^a{3}$", "maxLength": 2}),
        json!({"type": "integer", "minimum": 8, "maximum": 13, "multipleOf": 7}),
        json!({"type": "array", "items": false, "minItems": 1}),
        json!({"not": {}}),
    ] {
        let schema = json!({"type": "object", "properties": {"a": never}, "additionalProperties": false, "$defs": {"endless": endless}});
        assert_eq!(forced_after(schema, ""), "{}");
    }
}

#[test]
fn numbers_are_exact() {
    let number = |keyword: &str, value: Value| json!({"type": "number", keyword: value});
    check(
        number("multipleOf", json!(0.07)),
        &["0.07", "0.7", "-0.21", "7", "7.00", "0"],
        &["0.08", "1", "0.071"],
    );
    check(number("multipleOf", json!(0.25)), &["0.5", "0.50", "1", "2.0", "0.75"], &["0.2", "0.55", "1."]);
    check(number("multipleOf", json!(1e-12)), &["1e-12", "1.5e-07", "0.000000000003"], &["1.5e-12"]);
    check(number("maximum", json!(f64::MAX)), &["1.7976931348623157e308", "1e+100", "-5e-324"], &["1.8e308"]);
    check(
        number("exclusiveMaximum", json!(1)),
        &["0.9999999999999999", "9e-1"],
        &["0.99999999999999999", "1.0"],
    );
    check(number("exclusiveMinimum", json!(0)), &["5e-324", "0.001", "1e-07"], &["0.0", "1e-324", "-1"]);
    check(
        json!({"type": "integer", "multipleOf": 1_048_576, "maximum": 1 << 24, "minimum": 1}),
        &["3145728"],
        &["3145729"],
    );
    check(
        json!({"type": "integer", "maximum": u64::MAX}),
        &["18446744073709551615"],
        &["18446744073709551616"],
    );
    check(
        json!({"enum": [9_007_199_254_740_993u64, 2.0, 1e-7]}),
        &["9007199254740993", "2", "2.0", "1e-7", "1e-07"],
        &["9007199254740992"],
    );
    check(json!({"type": "array", "minItems": 1.0, "maxItems": 1e30}), &["[1]"], &["[]"]);
    check(json!({"type": "integer"}), &[&"9".repeat(308)], &[&"9".repeat(309), "1.0", "01"]);
}

#[test]
fn patterns_are_read_as_ecma_262() {
    for (pattern, good, bad) in [
        (r"^[\w-.]+$", "a-.", "a,"),
        (r"^[+-\d]$", "-", ","),
        (r"^[a-c-e]$", "-", "d"),
        (r"^[[a&&b]+$", "[&", "c"),
        (r"^\[[^]]*\]$", "[a]", "[]]"),
        (r"^[^]\Z", "\n", "ab"),
        (r"^[^]{2}$", "\n\r", "a"),
        (r"^{a}\<\cJ\0[\b]$", "{a}<\n\0\u{8}", "a"),
        (r"^\ud83d\ude00\u00e9$", "😀é", "é"),
        (r"^\d\w\s$", "1_\u{feff}", "٣a "),
        (r"^a.b$", "a b", "a\rb"),
        (r"(?is)^a.[[:digit:]]\p{Greek}$", "A\n1α", "a\n1a"),
        (r"(^a|b)c$|^$", "xbc", "xac"),
        (r"^(?P<stop>a)(^b)?$", "a", "ab"),
    ] {
        check_strings("pattern", pattern, &[good], &[bad]);
    }
}

#[test]
fn an_optional_repetition_stays_optional() {
    let zip = json!({"pattern": r"^\d{5}(\d{4})?$", "enum": ["12345", "123456", "123456789"]});
    check(zip, &[r#""12345""#, r#""123456789""#], &[r#""123456""#]);
    let ids = json!({"required": ["id"], "patternProperties": {r"^id(\d+)?$": {"type": "integer"}}});
    check(ids, &[r#"{"id": 1}"#], &[r#"{"id": "x"}"#, r#"{"id": 1, "id": 2}"#]);
}

#[test]
fn formats_take_what_their_standards_define() {
    let label = "a".repeat(63);
    check_strings(
        "format",
        "email",
        &["a.b+c@d-e.org", "a@[1.2.3.4]"],
        &["a..b@c", "a@-b", &format!("aa{label}@b")],
    );
    check_strings(
        "format",
        "hostname",
        &["a", "a-b.c1", &label],
        &["a_b", "a-", &format!("a{label}"), &[&*label; 4].join(".")],
    );
    check_strings(
        "format",
        "ipv6",
        &["::", "1::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8", "1:2:3:4:5:6::8"],
        &["1::2::3", "1:2"],
    );
    check_strings(
        "format",
        "uri",
        &["https://u:p@[::1]:80/a%20b?c=d#e", "urn:a:b", "file:///a"],
        &["/a", "a:b c", "a:%2"],
    );
    check_strings("format", "duration", &["P1Y2M3DT4H5M6S", "PT5M", "P2W"], &["P", "PT", "P1H", "P1W2D"]);

    let (toy, mut random) = (Toy::bytes(&[]), Random(0));
    for format in
        ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
    {
        let schema = json!({"type": "string", "format": format});
        let validator = jsonschema::options().should_validate_formats(true).build(&schema).unwrap();
        let matcher = toy.matcher(Grammar::json_schema(&schema));
        let outputs: Vec<_> = (0..200).filter_map(|_| walk(&toy, &matcher, &mut random)).collect();
        assert!(outputs.len() > 150, "{format}");
        for output in outputs {
            assert!(validator.is_valid(&serde_json::from_str(&output).unwrap()), "{output} is no {format}");
        }
    }
}

#[test]
fn references_go_by_pointer_anchor_and_id() {
    let schema = json!({
        "$id": "https://example.com/root",
        "type": "array",
        "prefixItems": [{"$ref": "#/$defs/a~1b%20c"}, {"$ref": "#two"}, {"$ref": "inner"}, {"$ref": "root"}],
        "$defs": {
            "a/b c": {"const": 1},
            "b": {"$anchor": "two", "const": 2},
            "c": {"$id": "inner", "$ref": "#/$defs/b", "$defs": {"b": {"const": 3}}},
            "unused": {"uniqueItems": true, "$ref": "https://example.com/elsewhere#/a", "type": 7},
        },
    });
    check(schema, &["[1, 2, 3, [1]]"], &["[2]", "[1, 1]", "[1, 2, 2]", "[1, 2, 3, [2]]"]);

    let list = |name: &str, demand: Value| json!({"properties": {"v": demand, "next": {"$ref": format!("#/$defs/{name}")}}});
    let both = json!({
        "allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}],
        "$defs": {"a": list("a", json!({"minimum": 2})), "b": list("b", json!({"maximum": 2}))},
    });
    check(both, &[r#"{"v": 2, "next": {"v": 2}}"#], &[r#"{"next": {"v": 1}}"#, r#"{"next": {"v": 3}}"#]);
}

#[test]
fn a_schema_in_lark_is_a_schema_like_any_other() {
    let toy = Toy::bytes(&[]);
    let lark = "// %json {\nstart: \"%json \" %json {\n\"type\": \"array\",\n\"items\": {\"pattern\": \"^[^\\\\\\\\]$\"}} /;%json/";
    let matcher = toy.matcher(Grammar::lark(lark));
    assert!(toy.accepts(&matcher, "%json [ \"\\u00e9\",1e99 ];%json"));
    for bad in [r#"["\\"]"#, "[1e999]", &format!("[{}]", " ".repeat(41))] {
        assert!(!toy.accepts(&matcher, &format!("%json {bad};%json")), "{bad}");
    }
    let compact = r#"start: %json {"x-guidance": {"whitespace_flexible": false, "item_separator": ", "}}"#;
    let matcher = toy.matcher(Grammar::lark(compact));
    assert!(toy.accepts(&matcher, r#"{"a":1, "b":2}"#) && !toy.accepts(&matcher, "[ ]"));
}
