//! The cache of compiled grammars.

use ggml_sampler::constraint::{Constraint, Grammar, GrammarCache};
use ggml_sampler::{TokenKind, Vocabulary};
use serde_json::json;

use crate::support::Toy;

#[test]
fn evicts_the_least_recently_used() {
    let toy = Toy::new(&["a"]);
    let grammars: Vec<_> = (1..=5).map(|n| Grammar::regex(&"a".repeat(n)).unwrap()).collect();
    let matchers = [0, 1, 2, 3, 0, 4].map(|i| toy.cache.checkout(&grammars[i]).unwrap());
    let cached: Vec<_> = grammars.iter().map(|grammar| toy.cache.contains(grammar)).collect();
    assert_eq!(cached, [true, false, true, true, true]);
    assert!(toy.accepts(&matchers[1], "aa"), "an evicted grammar still serves its matcher");
}

#[test]
fn a_dropped_or_failed_matcher_does_not_harm_the_next() {
    let toy = Toy::new(&["a", "c"]);
    let broken = Grammar::regex("(").unwrap();
    assert!(toy.cache.checkout(&broken).is_err() && !toy.cache.contains(&broken));
    for fail in [false, true, false] {
        let mut matcher = toy.matcher(Grammar::regex("ab|c"));
        assert_eq!(toy.allowed(&mut matcher), ["a", "c"]);
        toy.take(&mut matcher, &["a"]);
        assert!(!fail || matcher.fill_mask(&mut [0]).is_err());
    }
}

#[test]
fn the_order_of_properties_is_part_of_the_key() {
    let toy = Toy::bytes(&[]);
    for (first, second) in [("a", "b"), ("b", "a")] {
        let schema = json!({"type": "object", "properties": {first: {}, second: {}}, "required": ["a", "b"]});
        let forced = toy.matcher(Grammar::json_schema(&schema)).forced_bytes().unwrap();
        assert_eq!(forced, format!("{{\"{first}\": ").as_bytes());
    }
}

#[test]
fn compiles_on_other_threads() {
    let toy = &Toy::new(&["a"]);
    let compile = |i: usize| move || toy.matcher(Grammar::regex(&"a".repeat(1 + i % 6)));
    let matchers: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..12).map(|i| scope.spawn(compile(i))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    for (i, matcher) in matchers.iter().enumerate() {
        assert!(toy.accepts(matcher, &"a".repeat(1 + i % 6)));
    }
}

#[test]
fn needs_an_end_token() {
    let error = GrammarCache::new(&Vocabulary::from_pieces([("a", TokenKind::Text)]), 1).unwrap_err();
    assert!(error.to_string().contains("end token"), "{error}");
}
