//! GBNF means the same after translation, and no text breaks its parser.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use ggml_sampler::Error;
use ggml_sampler::constraint::{Constraint, Grammar, GrammarError, Matcher};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::support::{END, Toy, cases};

pub const JSON: &str = r#"
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws (member ("," ws member)*)? "}" ws
member ::= string ":" ws value
array  ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" ws
number ::= "-"? ("0" | [1-9] [0-9]{0,8}) ("." [0-9]+)? ([eE] [-+]? [0-9]{1,2})? ws
ws     ::= | " " | "\n" [ \t]{0,8}
"#;

pub const ARITHMETIC: &str = r#"
root   ::= (name ws "=" ws sum "\n")+
sum    ::= term (ws [-+*/] ws term)*
term   ::= name | [0-9]+ | "(" ws sum ws ")"   # blanks on both sides of a gap are ambiguous
name   ::= [a-z] [a-z0-9_]*
ws     ::= [ \t]*
"#;

pub const LIST: &str = r#"
root ::= item{2,5}
item ::= "- " [^\r\n\x0b]+ "s" "\n"
"#;

pub const NON_ASCII: &str = r#"
root ::= word ([、。 ] root)?
word ::= [ぁ-ゟ]+ | [α-ω]+ "ς" | "é" | "éè" | [\U0001F600-\U0001F64F]{1,2} | . "!"
"#;

/// `é` and `è` share their first byte, which is all that the lexer looks at.
const ALPHABET: [&str; 4] = ["a", "b", "é", "è"];
const MAX_LEN: usize = 4;

#[derive(Debug, Clone)]
enum Expr {
    Text(Vec<&'static str>),
    Class(Vec<&'static str>),
    Rule(usize),
    Sequence(Vec<Expr>),
    Choice(Vec<Expr>),
    Repeat(Box<Expr>, usize, Option<usize>),
}

/// The words of up to [`MAX_LEN`] characters.
type Language = BTreeSet<String>;

fn concat(left: &Language, right: &Language) -> Language {
    let words = left.iter().flat_map(|l| right.iter().map(move |r| format!("{l}{r}")));
    words.filter(|word| word.chars().count() <= MAX_LEN).collect()
}

impl Expr {
    fn gbnf(&self) -> String {
        let join =
            |items: &[Self], separator| items.iter().map(Self::gbnf).collect::<Vec<_>>().join(separator);
        match self {
            Self::Text(chars) => format!("\"{}\"", chars.concat()),
            Self::Class(chars) => format!("[{}]", chars.concat()),
            Self::Rule(rule) => format!("r{rule}"),
            Self::Sequence(items) => format!("({})", join(items, " ")),
            Self::Choice(options) => format!("({})", join(options, " | ")),
            Self::Repeat(item, min, None) => format!("{}{{{min},}}", item.gbnf()),
            Self::Repeat(item, min, Some(max)) => format!("{}{{{min},{max}}}", item.gbnf()),
        }
    }

    fn language(&self, rules: &[Language]) -> Language {
        let empty = || Language::from([String::new()]);
        match self {
            Self::Text(chars) => [chars.concat()].into(),
            Self::Class(chars) => chars.iter().map(|&c| c.to_owned()).collect(),
            Self::Rule(rule) => rules[*rule].clone(),
            Self::Sequence(items) => {
                items.iter().fold(empty(), |words, item| concat(&words, &item.language(rules)))
            }
            Self::Choice(options) => options.iter().flat_map(|option| option.language(rules)).collect(),
            Self::Repeat(item, min, max) => {
                let item = item.language(rules);
                let powers = std::iter::successors(Some(empty()), |words| Some(concat(words, &item)));
                powers.take(max.unwrap_or(MAX_LEN) + 1).skip(*min).flatten().collect()
            }
        }
    }
}

fn expr() -> impl Strategy<Value = Expr> {
    let chars = |len| prop::collection::vec(select(&ALPHABET[..]), len);
    let leaf = prop_oneof![
        3 => chars(0..3).prop_map(Expr::Text),
        2 => chars(1..4).prop_map(Expr::Class),
        2 => (0..3usize).prop_map(Expr::Rule),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 2..4).prop_map(Expr::Sequence),
            prop::collection::vec(inner.clone(), 2..4).prop_map(Expr::Choice),
            (inner, 0..3usize, prop::option::of(0..3usize)).prop_map(|(item, min, more)| Expr::Repeat(
                item.into(),
                min,
                more.map(|more| min + more)
            )),
        ]
    })
}

/// Walks every word that `matcher` lets through, rolling back from each.
fn collect(toy: &Toy, matcher: &mut Matcher, word: &str, words: &mut Language) {
    if matcher.advance(toy.id(END)).is_ok() {
        words.insert(word.to_owned());
        matcher.rollback(1).unwrap();
    }
    for c in ALPHABET.iter().filter(|_| word.chars().count() < MAX_LEN) {
        if matcher.advance(toy.id(c)).is_ok() {
            collect(toy, matcher, &format!("{word}{c}"), words);
            matcher.rollback(1).unwrap();
        }
    }
}

#[test]
fn a_repetition_leaves_what_follows_it() {
    let toy = Toy::bytes(&[]);
    let matcher = toy.matcher(Grammar::gbnf("root ::= [a-z]+ tail\ntail ::= \"s\" | \"(\" root \")\""));
    assert!(toy.accepts(&matcher, "cats") && toy.accepts(&matcher, "a(bs)") && !toy.accepts(&matcher, "cat"));
}

/// llama.cpp bans a first byte if any character that starts with it is excluded.
#[test]
fn a_negated_class_allows_the_start_of_a_character_that_it_does_not_exclude() {
    let toy = Toy::bytes(&[]);
    let matcher = toy.matcher(Grammar::gbnf(r"root ::= [^\x85]"));
    assert!(toy.accepts(&matcher, "\u{a9}") && !toy.accepts(&matcher, "\u{85}"));
}

#[test]
fn a_choice_may_spell_one_string_twice() {
    let toy = Toy::bytes(&[]);
    assert!(toy.accepts(&toy.matcher(Grammar::gbnf(r#"root ::= ("é" | [è]) | [èé]"#)), "è"));
}

static TOY: LazyLock<Toy> = LazyLock::new(|| Toy::bytes(&["é", "è", "<t>"]));

const FRAGMENTS: [&str; 30] = [
    "\"", "[", "]", "[^", "(", ")", "|", "*", "+", "?", "{", "}", "{2,}", "{0}", ",", "\\", "\\x", "\\uD800",
    "-", "::=", "\n", "\r", "#", "<t>", "!<[1]>", "<", ".", "é", "\0", " root ",
];

proptest! {
    #![proptest_config(cases(1000))]

    #[test]
    fn random_grammars_keep_their_language(rules in [expr(), expr(), expr()]) {
        let mut languages = vec![Language::new(); 3];
        loop {
            let next: Vec<_> = rules.iter().map(|rule| rule.language(&languages)).collect();
            if std::mem::replace(&mut languages, next) == languages {
                break;
            }
        }
        let [r0, r1, r2] = rules.each_ref().map(Expr::gbnf);
        let text = format!("root ::= r0\nr0 ::= {r0}\nr1 ::= {r1}\nr2 ::= {r2}");
        let mut words = Language::new();
        match TOY.cache.checkout(&Grammar::gbnf(&text).unwrap()) {
            Ok(mut matcher) => collect(&TOY, &mut matcher, "", &mut words),
            Err(error) => prop_assert!(languages[0].is_empty(), "{text}\n{error}"),
        }
        prop_assert_eq!(&words, &languages[0], "{}", text);
    }

    /// Whatever parses also compiles, and whatever does not is refused at a place in the text.
    #[test]
    fn mutated_grammars_compile_or_are_refused_in_place(
        original in select(&[JSON, ARITHMETIC, LIST, NON_ASCII][..]),
        edits in prop::collection::vec((any::<Index>(), 0..4usize, prop::option::of(select(&FRAGMENTS[..]))), 1..4),
    ) {
        let mut chars: Vec<_> = original.chars().collect();
        for (at, removed, inserted) in edits {
            let at = at.index(chars.len());
            chars.splice(at..chars.len().min(at + removed), inserted.unwrap_or_default().chars());
        }
        let text = String::from_iter(chars);
        match Grammar::gbnf(&text).and_then(|grammar| TOY.cache.checkout(&grammar)) {
            Ok(mut matcher) => prop_assert!(matcher.forced_bytes().is_ok(), "{text}"),
            Err(Error::Grammar(GrammarError::Syntax { line, column, .. })) => {
                let text = text.replace("\r\n", "\n");
                let line = text.split(['\n', '\r']).nth(line - 1);
                prop_assert!(line.is_some_and(|line| column <= line.chars().count() + 1), "{text}");
            }
            Err(error) => prop_assert!(false, "{text}\n{error}"),
        }
    }
}
