//! Grammars as people write them: other line ends, mistakes, and sizes past the limits.

use ggml_sampler::Error;
use ggml_sampler::constraint::{Grammar, GrammarError, Whitespace};
use serde_json::{Value, json};

use crate::support::Toy;

fn refusal(toy: &Toy, grammar: ggml_sampler::Result<Grammar>) -> GrammarError {
    match grammar.and_then(|grammar| toy.cache.checkout(&grammar)) {
        Err(Error::Grammar(error)) => error,
        other => panic!("{other:?}"),
    }
}

#[test]
fn reads_other_editors_files() {
    let toy = Toy::bytes(&[]);
    let sources: [(fn(&str) -> _, _); 3] = [
        (Grammar::gbnf, "# list\nroot ::= (\n  \"[\" item # one\n) \"]\"\n\nitem ::= \"1\" |\n  \"2\"\n"),
        (Grammar::lark, "# list\nstart: \"[\" item \"]\" // one\n\nitem: \"1\"\n  | \"2\"\n"),
        (
            |text| Grammar::json_schema_text(text, Whitespace::Compact),
            "{\n  \"type\": \"array\",\n  \"items\": {\"enum\": [1, 2]}\n}\n",
        ),
    ];
    for (parse, text) in sources {
        let crlf = text.replace('\n', "\r\n");
        let (marked, cr, tabs) =
            (format!("\u{feff}{crlf}"), text.replace('\n', "\r"), text.replace(' ', "\t"));
        for variant in [text, &marked, &cr, &tabs, text.trim_end()] {
            let matcher = toy.matcher(parse(variant));
            assert!(toy.accepts(&matcher, "[2]") && !toy.accepts(&matcher, "[3]"), "{variant:?}");
        }
    }
}

#[test]
fn patterns_and_choices_are_quoted() {
    let toy = Toy::bytes(&[]);
    for (pattern, text) in [("a/b", "a/b"), (r"a\/b", "a/b"), (r"\\/", r"\/"), ("a\nb", "a\nb"), ("", "")] {
        assert!(toy.accepts(&toy.matcher(Grammar::regex(pattern)), text), "{pattern:?}");
    }
    let choices = ["", "a\"b", "\\", "é\n", "\u{7f}\0", "a|b"];
    let matcher = toy.matcher(Grammar::choice(choices));
    assert!(choices.iter().all(|choice| toy.accepts(&matcher, choice)) && !toy.accepts(&matcher, "a"));
    assert!(Grammar::choice([""; 0]).is_err() && Grammar::regex("a\\").is_err());
}

#[test]
fn gbnf_errors_give_line_and_column() {
    let toy = Toy::new(&["a"]);
    for (text, expected) in [
        ("root ::= a\r\na ::= \"é\" b", "line 2, column 11: there is no rule `b`"),
        ("\u{feff}root = \"a\"", "line 1, column 6: expected `::=`, found '='"),
        ("start ::= \"a\"", "line 1, column 1: there is no rule `root`"),
        ("root ::= \"a\"\nroot ::= \"b\"", "line 2, column 1: the rule `root` is defined twice"),
        ("root ::= \"a", "line 1, column 10: this `\"` is never closed"),
        ("root ::= (\"a\"\n", "line 1, column 10: this `(` is never closed"),
        ("root ::= \"\\q\"", "line 1, column 11: `\\q` is not an escape"),
        ("root ::= [z-a]", "line 1, column 11: this range runs backwards"),
        ("root ::= []", "line 1, column 10: no character is in this class"),
        ("root ::= \"\\x4\"", "line 1, column 11: expected a code point of 2 hexadecimal digits"),
        ("root ::= .{3,2}", "line 1, column 11: the first count is larger than the second"),
        ("root ::= .{100001}", "line 1, column 12: a count may be at most 100000"),
        ("root ::= *", "line 1, column 10: expected an item or the end of the rule, found '*'"),
        ("root ::= \"a\"\n  | \"b\"", "line 2, column 3: expected the name of a rule, found '|'"),
        ("root ::=\n !<nope>", "line 2, column 3: the vocabulary has no token <nope>"),
        ("root ::= <[2]>", "line 1, column 10: the vocabulary has no token <[2]>"),
    ] {
        assert_eq!(refusal(&toy, Grammar::gbnf(text)).to_string(), expected);
    }
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_named() {
    let toy = Toy::bytes(&[]);
    for (keyword, value) in [
        ("not", json!({"type": "null"})),
        ("uniqueItems", json!(true)),
        ("contains", json!({"const": 1})),
        ("if", json!({"minimum": 0})),
        ("dependencies", json!({"a": ["b"]})),
        ("dependentRequired", json!({"a": ["b"]})),
        ("x-guidance", json!({"lenient": true})),
    ] {
        let schema = json!({"properties": {"a/b": {"anyOf": [{"type": "null"}, {keyword: value}]}}});
        let expected =
            GrammarError::Keyword { keyword: keyword.into(), pointer: "/properties/a~1b/anyOf/1".into() };
        assert_eq!(refusal(&toy, Grammar::json_schema(&schema)), expected);
    }
    for (schema, name) in [
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (json!({"type": "string", "format": "iri"}), "format"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
    ] {
        let error = refusal(&toy, Grammar::json_schema(&schema)).to_string();
        assert!(error.contains(name), "{error}");
    }
    let harmless = json!({"properties": {"not": {"uniqueItems": false, "default": {"if": 1}}}});
    assert!(toy.accepts(&toy.matcher(Grammar::json_schema(&harmless)), r#"{"not": [1, 1]}"#));
}

#[test]
fn refuses_what_is_past_the_limits() {
    let toy = Toy::new(&["a"]);
    let long = "a".repeat(Grammar::MAX_BYTES + 1);
    for grammar in
        [Grammar::gbnf(&long), Grammar::lark(&long), Grammar::regex(&long), Grammar::choice([&long])]
    {
        assert!(matches!(refusal(&toy, grammar), GrammarError::TooLong(_)));
    }
    let nest = |levels| (1..levels).fold(json!({}), |items: Value, _| json!({"items": items}));
    toy.matcher(Grammar::json_schema(&nest(Grammar::MAX_DEPTH)));
    assert_eq!(refusal(&toy, Grammar::json_schema(&nest(Grammar::MAX_DEPTH + 1))), GrammarError::TooDeep);

    let group = |levels| format!("{}\"a\"{}", "(".repeat(levels), ")".repeat(levels));
    toy.matcher(Grammar::gbnf(&format!("root ::= {}", group(Grammar::MAX_DEPTH))));
    for grammar in [
        Grammar::gbnf(&format!("root ::= {}", group(100_000))),
        Grammar::gbnf(&format!("root ::= \"a\"{}", "?".repeat(100_000))),
        Grammar::lark(&format!("start: {}", group(100_000))),
        Grammar::regex(&group(10_000)),
        Grammar::json_schema_text(&"[".repeat(100_000), Whitespace::Spaced),
    ] {
        let error = refusal(&toy, grammar).to_string();
        assert!(["nest", "recursion limit"].iter().any(|word| error.contains(word)), "{error:.300}");
        assert!(error.len() < 1000, "a message of {} bytes", error.len());
    }
}

#[test]
fn long_chains_and_doubling_rules_compile() {
    let toy = Toy::new(&["a"]);
    let chain: String = (0..10_000).map(|i| format!("r{i} ::= r{}\n", i + 1)).collect();
    assert!(toy.accepts(&toy.matcher(Grammar::gbnf(&format!("root ::= r0\n{chain}r10000 ::= \"a\""))), "a"));
    let doubling: String = (0..60).map(|i| format!("r{i} ::= r{0} r{0}\n", i + 1)).collect();
    let mut matcher = toy.matcher(Grammar::gbnf(&format!("root ::= r0\n{doubling}r60 ::= \"a\"")));
    assert_eq!(toy.allowed(&mut matcher), ["a"]);
}
