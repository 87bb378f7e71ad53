//! A matcher's masks as it advances, rolls back and forks.

use ggml_sampler::constraint::{Constraint, ConstraintError, Grammar, MaskState};
use ggml_sampler::constraint::{GrammarCache, Whitespace};
use ggml_sampler::{TokenKind, Vocabulary};
use serde_json::json;

use crate::support::{END, Toy, allowed};

#[test]
fn no_stale_mask_after_a_rollback() {
    let toy = Toy::new(&["a", "b", "x", ";", "."]);
    let mut matcher = toy.matcher(Grammar::lark("start: \"a\" W \";\" | \"b\" W \".\"\nW: /[x-z]+/"));
    toy.take(&mut matcher, &["a", "x"]);
    assert_eq!(toy.allowed(&mut matcher), ["x", ";"]);
    matcher.rollback(2).unwrap();
    toy.take(&mut matcher, &["b", "x"]);
    assert_eq!(toy.allowed(&mut matcher), ["x", "."]);
}

#[test]
fn rolls_back_over_the_end_token() {
    let toy = Toy::new(&["a", "b"]);
    let mut matcher = toy.matcher(Grammar::regex("ab"));
    toy.take(&mut matcher, &["a", "b", END]);
    assert_eq!(matcher.fill_mask(&mut [0]), Ok(MaskState::Terminated));
    matcher.rollback(0).unwrap();
    assert_eq!(matcher.advance(0), Err(ConstraintError::Terminated));
    matcher.rollback(1).unwrap();
    assert_eq!(toy.allowed(&mut matcher), [END]);
    matcher.rollback(1).unwrap();
    assert_eq!(toy.allowed(&mut matcher), ["b"]);
}

#[test]
fn a_refused_call_changes_nothing() {
    let toy = Toy::new(&["a", "b", "bb"]);
    let mut matcher = toy.matcher(Grammar::regex("ab"));
    toy.take(&mut matcher, &["a"]);
    for token in [0, 2, 3, 4, u32::MAX] {
        assert_eq!(matcher.advance(token), Err(ConstraintError::Rejected(token)));
    }
    assert_eq!(matcher.rollback(2), Err(ConstraintError::Rollback { asked: 2, taken: 1 }));
    assert!(matcher.fill_mask(&mut []).is_err());
    assert_eq!(toy.allowed(&mut matcher), ["b"]);
}

#[test]
fn survives_a_dead_end() {
    let toy = Toy::new(&["a", "c"]);
    let mut matcher = toy.matcher(Grammar::regex("ab|c"));
    toy.take(&mut matcher, &["a"]);
    assert!(matcher.fill_mask(&mut [0]).unwrap_err().to_string().contains("no token"));
    matcher.rollback(1).unwrap();
    toy.take(&mut matcher, &["c", END]);
}

#[test]
fn rolls_back_what_llguidance_cannot() {
    let toy = Toy::new(&["a", ";"]);
    let mut matcher = toy.matcher(Grammar::lark("start: word \";\"\nword[max_tokens=2]: /a+/"));
    toy.take(&mut matcher, &["a", "a"]);
    assert_eq!(toy.allowed(&mut matcher), [";"]);
    matcher.rollback(1).unwrap();
    assert_eq!(toy.allowed(&mut matcher), ["a", ";"]);
}

#[test]
fn a_fork_is_independent() {
    let toy = Toy::new(&["a", "b", "c"]);
    let mut matcher = toy.matcher(Grammar::choice(["abb", "acc"]));
    toy.take(&mut matcher, &["a"]);
    let mut fork = matcher.fork();
    toy.take(&mut matcher, &["b"]);
    toy.take(&mut *fork, &["c"]);
    assert_eq!(toy.allowed(&mut matcher), ["b"]);
    drop(matcher);
    assert_eq!(toy.allowed(&mut *fork), ["c"]);
    fork.begin(&[]).unwrap();
    assert_eq!(toy.allowed(&mut *fork), ["a"]);
}

#[test]
fn allows_every_end_token_and_every_spelling() {
    use TokenKind::{Control, End, Text};
    let pieces = [("a", Text), ("</s>", End), ("a", Text), ("a", Control), ("<|eot|>", End), ("", Text)];
    let vocabulary = Vocabulary::from_pieces(pieces);
    let mut matcher =
        GrammarCache::new(&vocabulary, 0).unwrap().checkout(&Grammar::regex("a").unwrap()).unwrap();
    assert_eq!(allowed(&mut matcher, &vocabulary), [0, 2]);
    matcher.advance(2).unwrap();
    assert_eq!(allowed(&mut matcher, &vocabulary), [1, 4]);
}

#[test]
fn grammars_name_tokens() {
    let toy = Toy::new(&["a", "b", "<t>", "<u>"]);
    for grammar in [
        Grammar::gbnf("root ::= <t> !<u>* <[3]> <[0]> \"b\""),
        Grammar::lark("start: <t> <[^3]>* <u> <[0]> \"b\""),
    ] {
        let mut matcher = toy.matcher(grammar);
        assert_eq!(toy.allowed(&mut matcher), ["<t>"]);
        assert_eq!(matcher.forced_bytes().unwrap(), b"");
        toy.take(&mut matcher, &["<t>", "a", "<t>"]);
        assert_eq!(toy.allowed(&mut matcher), ["a", "b", "<t>", "<u>"]);
        toy.take(&mut matcher, &["<u>", "a"]);
        assert_eq!(toy.allowed(&mut matcher), ["b"]);
        matcher.rollback(1).unwrap();
        assert_eq!(toy.allowed(&mut matcher), ["a"]);
        matcher.rollback(4).unwrap();
        assert_eq!(toy.allowed(&mut matcher), ["<t>"]);
    }
}

#[test]
fn a_grammar_may_name_its_end_token() {
    let toy = Toy::new(&["a"]);
    let mut matcher = toy.matcher(Grammar::gbnf("root ::= \"a\" </s>"));
    toy.take(&mut matcher, &["a"]);
    assert_eq!(toy.allowed(&mut matcher), [END]);
    toy.take(&mut matcher, &[END]);
    assert_eq!(matcher.fill_mask(&mut [0]), Ok(MaskState::Terminated));
}

#[test]
fn forces_the_bytes_between_values() {
    let toy = Toy::bytes(&[]);
    let schema = json!({
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "name": {"type": "string"}},
        "required": ["ok", "name"],
        "additionalProperties": false,
    });
    let mut matcher = toy.matcher(Grammar::json_schema(&schema));
    assert_eq!(matcher.forced_bytes().unwrap(), br#"{"ok": "#);
    assert_eq!(toy.allowed(&mut matcher), ["{"]);
    br#"{"ok": t"#.iter().for_each(|&byte| matcher.advance(byte.into()).unwrap());
    assert_eq!(matcher.forced_bytes().unwrap(), br#"rue, "name": ""#);

    let mut compact = toy.matcher(Grammar::json_schema_with(&schema, Whitespace::Compact));
    assert_eq!(compact.forced_bytes().unwrap(), br#"{"ok":"#);
    let flexible = toy.matcher(Grammar::json_schema_with(&schema, Whitespace::Flexible));
    assert!(toy.accepts(&flexible, "{\n  \"ok\": true,\n\t\"name\":\"\"\n}"));
    assert!(!toy.accepts(&flexible, &format!("{{{}\"ok\": true, \"name\": \"\"}}", " ".repeat(41))));
}

#[test]
fn forcing_stops_where_the_text_may_end_and_is_bounded() {
    let toy = Toy::new(&["a", "b"]);
    assert_eq!(toy.matcher(Grammar::regex("aa(bb)?")).forced_bytes().unwrap(), b"aa");
    assert_eq!(toy.matcher(Grammar::regex("a{100000}")).forced_bytes().unwrap().len(), 1024);
}

#[test]
fn json_stays_within_what_parsers_and_calendars_have() {
    let toy = Toy::bytes(&["e100", "e999", "00"]);
    let mut any = toy.matcher(Grammar::json_schema(&json!(true)));
    assert!(toy.accepts(&any, r#"[1.5e-99, 1000, 1e+100, "\"1e999"]"#) && !toy.accepts(&any, "[1e+309]"));
    toy.take(&mut any, &["1"]);
    assert!(
        toy.allowed(&mut any).contains(&"e100".into()) && !toy.allowed(&mut any).contains(&"e999".into())
    );
    toy.take(&mut any, &["e", "4"]);
    assert_eq!(toy.allowed(&mut any).concat(), format!("0123456789{END}"));

    let moment = toy.matcher(Grammar::json_schema(&json!({"type": "string", "format": "date-time"})));
    for (text, exists) in [
        ("2024-02-29T23:59:59+01:00", true),
        ("2000-02-29T00:00:00Z", true),
        ("2023-12-31T00:00:00Z", true),
        ("2023-02-29T00:00:00Z", false),
        ("1900-02-29T00:00:00Z", false),
        ("2024-01-01T12:30:60Z", false),
    ] {
        assert_eq!(toy.accepts(&moment, &format!("\"{text}\"")), exists, "{text}");
    }
}
