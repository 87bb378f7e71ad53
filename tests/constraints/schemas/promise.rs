//! Random schemas against an independent validator, in both directions.

use ggml_sampler::constraint::{Constraint, Grammar, GrammarError, Matcher, Whitespace};
use ggml_sampler::{Error, Token};
use jsonschema::Validator;
use serde_json::Value;
use testkit::random_schemas::Random;

use super::python;
use crate::support::{END, Toy, allowed, cases};

/// Tokens that straddle JSON's lexemes and escapes.
const PIECES: [&str; 12] =
    ["\\u", "\\ud83d", "\\ude00", "\\u00", "\\\"", "\\\\", "\":", "\",", "\"}", "1e", "0,", "é"];

/// Takes allowed tokens at random, and closes what is open once the text is long. `None` if it runs on.
pub fn walk(toy: &Toy, matcher: &Matcher, random: &mut Random) -> Option<String> {
    let (mut matcher, mut tokens, end) = (matcher.clone(), Vec::new(), toy.id(END));
    let favoured = toy.ids(&[END, "\"", "}", "]", ",", "\\", "@", ":", ".", "a", "b", "1", "0", "-"]);
    let patience = random.below(60);
    while tokens.len() < 700 {
        let allowed = allowed(&mut matcher, &toy.vocabulary);
        let among = |wanted: &[Token]| {
            wanted.iter().copied().filter(|token| allowed.contains(token)).collect::<Vec<_>>()
        };
        let (closers, favourites) = (among(&favoured[..4]), among(&favoured));
        let token = match closers.first() {
            Some(&closer) if tokens.len() > patience && random.below(8) > 0 => closer,
            _ if !favourites.is_empty() && random.below(2) == 0 => random.pick(&favourites),
            _ => random.pick(&allowed),
        };
        if token == end {
            let bytes = tokens.iter().flat_map(|&token| toy.vocabulary.bytes(token).unwrap()).copied();
            return Some(String::from_utf8(bytes.collect()).unwrap());
        }
        matcher.advance(token).unwrap();
        tokens.push(token);
    }
    None
}

/// `value` with the properties of its objects in every order.
fn orders(value: &Value) -> Vec<Value> {
    match value {
        Value::Array(items) if !items.is_empty() => {
            let (firsts, rests) = (orders(&items[0]), orders(&items[1..].into()));
            let join = |first: &Value, rest: &Value| {
                [first].into_iter().chain(rest.as_array().unwrap()).cloned().collect()
            };
            firsts.iter().flat_map(|first| rests.iter().map(move |rest| join(first, rest))).collect()
        }
        Value::Object(members) if !members.is_empty() => {
            let mut all = Vec::new();
            for name in members.keys() {
                let mut rest = members.clone();
                let lasts = orders(&rest.shift_remove(name).unwrap());
                for mut start in orders(&rest.into()) {
                    all.extend(lasts.iter().map(|last| {
                        start[name] = last.clone();
                        start.clone()
                    }));
                }
            }
            all
        }
        _ => vec![value.clone()],
    }
}

/// Whether `value` holds a number that the manual says may be out of reach under `schema`.
fn is_excepted(schema: &str, value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| is_excepted(schema, item)),
        Value::Object(members) => members.values().any(|member| is_excepted(schema, member)),
        Value::Number(number) => {
            let float = number.as_f64().unwrap();
            number.is_f64() && float.fract() == 0.0 && schema.contains("integer")
                || float.abs() > 1e9 && schema.contains("multipleOf")
        }
        _ => false,
    }
}

#[derive(Debug, Default)]
struct Tally {
    compiled: usize,
    walks: usize,
    finished: usize,
    valid_values: usize,
}

fn check(toy: &Toy, seed: u64, tally: &mut Tally) {
    let mut random = Random(seed);
    let schema = random.document();
    let text = schema.to_string();
    let validator: Validator =
        jsonschema::options().should_validate_formats(true).build(&schema).expect(&text);
    let values: Vec<_> =
        (0..300).map(|_| random.value(2)).filter(|value| !is_excepted(&text, value)).collect();
    let valid = values.iter().filter(|value| validator.is_valid(value)).take(30);
    let grammar = |whitespace| Grammar::json_schema_with(&schema, whitespace);
    match grammar(Whitespace::Spaced) {
        Ok(_) => tally.compiled += 1,
        Err(Error::Grammar(GrammarError::Keyword { keyword, .. })) => {
            return assert!(
                ["oneOf", "minProperties", "multipleOf"].contains(&&*keyword),
                "{keyword} in {text}"
            );
        }
        Err(error) => {
            assert!(error.to_string().contains("no value"), "{error} in {text}");
            return assert_eq!(valid.collect::<Vec<_>>(), [&Value::Null; 0], "{text}");
        }
    }

    let [spaced, compact, flexible] = [Whitespace::Spaced, Whitespace::Compact, Whitespace::Flexible]
        .map(|whitespace| toy.matcher(grammar(whitespace)));
    for matcher in [&spaced, &compact, &flexible].repeat(4) {
        tally.walks += 1;
        let Some(output) = walk(toy, matcher, &mut random) else { continue };
        tally.finished += 1;
        let value = serde_json::from_str(&output).unwrap_or_else(|error| panic!("{error}: {output}"));
        assert!(validator.is_valid(&value), "seed {seed}: {output} under {text}");
    }
    for value in valid {
        tally.valid_values += 1;
        let is_accepted =
            |value: &Value| toy.accepts(&compact, &value.to_string()) && toy.accepts(&spaced, &python(value));
        assert!(orders(value).iter().any(is_accepted), "seed {seed}: {value} is refused under {text}");
    }
}

#[test]
fn outputs_validate_nothing_is_a_dead_end_and_valid_values_are_accepted() {
    let (toy, n_schemas, mut tally) = (Toy::bytes(&PIECES), cases(600).cases as usize, Tally::default());
    (0..n_schemas).for_each(|seed| check(&toy, seed as u64, &mut tally));
    println!("{tally:?}");
    assert!(tally.compiled > n_schemas / 2, "{tally:?}");
    assert!(tally.finished > tally.walks * 9 / 10, "{tally:?}");
    assert!(tally.valid_values > n_schemas * 8, "{tally:?}");
}
