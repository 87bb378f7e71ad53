//! What a mask may cost.

use std::num::NonZeroU64;

use ggml_sampler::constraint::{Constraint, ConstraintError, Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::{Chain, Context, ContextParams, Device, Error, Logits, RowError, Token, Vocabulary};
use serde_json::{Value, json};
use testkit::{Arch, Tiny};

use crate::support::{Toy, allowed};

const AMBIGUOUS: &str = "start: e\ne: e e | \"a\"";

fn cache(vocabulary: &Vocabulary, budget: u64) -> GrammarCache {
    GrammarCache::new(vocabulary, 1).unwrap().mask_budget(NonZeroU64::new(budget).unwrap())
}

#[test]
fn a_mask_over_its_budget_fails_and_changes_nothing() {
    let toy = Toy::new(&["a", "aa"]);
    let mut matcher = cache(&toy.vocabulary, 20_000).checkout(&Grammar::lark(AMBIGUOUS).unwrap()).unwrap();
    let error = (0..200).find_map(|_| matcher.fill_mask(&mut [0]).and_then(|_| matcher.advance(0)).err());
    assert_eq!(error, Some(ConstraintError::OverBudget(20_000)));
    matcher.rollback(1).unwrap();
    assert_eq!(allowed(&mut matcher, &toy.vocabulary), [0, 1, 2]);

    let error = cache(&toy.vocabulary, 1).checkout(&Grammar::lark(AMBIGUOUS).unwrap()).unwrap_err();
    assert!(matches!(error, Error::Grammar(_)) && error.to_string().contains("budget"), "{error}");
}

#[test]
fn a_request_over_its_budget_fails_alone_and_costs_no_second_pass() {
    let (toy, chain) = (Toy::new(&["a"]), Chain::new().bitmask().greedy());
    let model =
        Logits::scripted(&Device::cpu(), 2, |_: &[Token], row: &mut [f32]| row.copy_from_slice(&[1.0, 0.0]));
    let params = ContextParams::default().n_seq_max(2).threads(1);
    let mut generator = Generator::new(
        Context::with_forward(model.with_vocabulary(toy.vocabulary.clone()), &chain, params).unwrap(),
    );
    let matcher = cache(&toy.vocabulary, 20_000).checkout(&Grammar::lark(AMBIGUOUS).unwrap()).unwrap();
    generator.submit(Request::new([0], chain.clone()).constraint(matcher)).unwrap();

    let plain = generator.complete(Request::new([0], chain).max_tokens(200)).unwrap().remove(0);
    assert_eq!((plain.tokens.len(), generator.context().stats().forward_passes), (200, 200));
    let error = generator.step().pop().unwrap().unwrap_err().error;
    assert!(matches!(error, Error::Row(RowError::Constraint(ConstraintError::OverBudget(_)))), "{error}");
}

#[test]
fn a_run_of_optional_parts_that_no_budget_could_stop_is_refused() {
    let toy = Toy::bytes(&[]);
    let (cache, run) = (cache(&toy.vocabulary, 20_000_000), |n| "(a|bc)?".repeat(n));
    cache.checkout(&Grammar::regex(&format!("0{}", run(1000))).unwrap()).unwrap();
    for grammar in [
        Grammar::regex(&format!("0{}", run(2000))),
        Grammar::regex(&format!("0(1{0}|2{0}x|3{0}y)", run(1000))),
        Grammar::lark(&format!("start: T\nT: \"0\" {}", "\"a\"? ".repeat(2000))),
    ] {
        let error = cache.checkout(&grammar.unwrap()).unwrap_err().to_string();
        assert!(error.contains("optional parts in a row"), "{error}");
    }
    let schema = |n| Grammar::json_schema(&json!({"pattern": format!("^0{}$", run(n))}));
    cache.checkout(&schema(500).unwrap()).unwrap();
    let error = schema(600).unwrap_err();
    assert!(error.to_string().contains("`pattern` at #"), "{error}");
}

#[test]
fn a_token_that_takes_more_than_the_budget_to_read_is_over_it() {
    let toy = Toy::bytes(&[]);
    let grammar = Grammar::regex(&format!("0123{}", "(a|bc)?".repeat(1000))).unwrap();
    let mut matcher = cache(&toy.vocabulary, 100_000).checkout(&grammar).unwrap();
    let error = "0123aa".bytes().find_map(|byte| matcher.advance(byte.into()).err());
    assert_eq!(error, Some(ConstraintError::OverBudget(100_000)));
}

#[test]
fn large_and_ambiguous_grammars_that_users_write_need_a_fraction_of_the_default() {
    let model = ggml_sampler::Model::load(Tiny::new(Arch::Dense).n_vocab(8192).path()).unwrap();
    let (vocabulary, words) = (model.vocabulary(), ["some", "words", "go", "here"].repeat(30).join(" "));
    let optional: Value = (0..1000).map(|i| (format!("p{i}"), json!({"type": "integer"}))).collect();
    let names: Vec<_> = (0..50_000).map(|i| format!("name {}", i * 7919 % 100_003)).collect();
    let email = json!({"type": "string", "format": "email", "maxLength": 254, "pattern": r"@example\.com$"});
    let nested = |root| Grammar::gbnf(&format!("root ::= {root}\nitem ::= [^()]+ | \"(\" root \")\""));
    let cache = cache(vocabulary, 5_000_000);
    for (grammar, text) in [
        (
            Grammar::json_schema(&json!({"properties": optional})),
            r#"{"p0": 1, "p500": 2, "p999": 3, "q": 4}"#.into(),
        ),
        (Grammar::json_schema(&json!({"enum": names})), r#""name 7919""#.into()),
        (Grammar::choice(&names), "name 7919".into()),
        (Grammar::json_schema(&email), r#""first.last@example.com""#.into()),
        (Grammar::regex(r"(\w+\s?){1,500}\."), format!("{words}.")),
        (Grammar::gbnf(r#"root ::= ([a-z]+ " "?){1,500} ".""#), format!("{words}.")),
        (nested("item+"), format!("{words} (a (b) c) d")),
        (nested("item root | item"), format!("{words} (a (b) c) d")),
    ] {
        let mut matcher = cache.checkout(&grammar.unwrap()).unwrap();
        for token in vocabulary.tokenize(&text).unwrap().into_iter().chain([vocabulary.end_tokens()[0]]) {
            assert!(allowed(&mut matcher, vocabulary).contains(&token), "{text}");
            matcher.advance(token).unwrap();
        }
    }
}
