//! Constraints that start at a trigger or after reasoning.

use ggml_sampler::constraint::{
    Both, Constraint, ConstraintError, Grammar, MaskState, Reasoning, Trigger, Triggered,
};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::{END, Toy, allowed, cases};

fn calls() -> (Toy, Triggered) {
    let toy = Toy::new(&["<call", ":", ":add", ":sub", ":a", "add", "a", "dd", "sub", "<tool>"]);
    let triggers = ["<call:".into(), Trigger::Token(toy.id("<tool>"))];
    let triggered = Triggered::new(&toy.vocabulary, triggers, toy.matcher(Grammar::regex("add"))).unwrap();
    (toy, triggered)
}

fn thinker(open: &[&str], close: &[&str]) -> (Toy, Reasoning) {
    let toy = Toy::new(&["x", "{", "}", "<think>", "</think>"]);
    let reasoning = Reasoning::new(&toy.vocabulary, &toy.ids(open), &toy.ids(close)).unwrap();
    (toy, reasoning)
}

#[test]
fn a_trigger_may_end_inside_a_token() {
    let (toy, mut call) = calls();
    assert_eq!(call.fill_mask(&mut [0]), Ok(MaskState::Unconstrained));
    toy.take(&mut call, &[":sub", "<call"]);
    assert_eq!(toy.allowed(&mut call), ["<call", ":", ":add", ":a", "add", "a", "dd", "sub", "<tool>", END]);
    assert_eq!(call.advance(toy.id(":sub")), Err(ConstraintError::Rejected(toy.id(":sub"))));
    toy.take(&mut call, &[":a"]);
    assert_eq!(call.forced_bytes().unwrap(), b"dd");
    toy.take(&mut call, &["dd"]);
    assert_eq!(toy.allowed(&mut call), [END]);
}

#[test]
fn a_trigger_can_start_again() {
    let (toy, call) = calls();
    let mut call = call.repeating();
    toy.take(&mut call, &["<call", ":add", "sub", "<tool>"]);
    assert_eq!(toy.allowed(&mut call), ["add", "a"]);
    toy.take(&mut call, &["add"]);
    assert_eq!(call.fill_mask(&mut [0]), Ok(MaskState::Unconstrained));
    toy.take(&mut call, &["<call", ":"]);
    assert_eq!(toy.allowed(&mut call), ["add", "a"]);
}

#[test]
fn both_constraints_hold_and_a_refusal_changes_neither() {
    let toy = Toy::new(&["a", "b", "c"]);
    let mut both =
        Both::new(toy.matcher(Grammar::regex("[ab]{2,3}")), toy.matcher(Grammar::regex("[bc]*a?")));
    assert_eq!(toy.allowed(&mut both), ["a", "b"]);
    toy.take(&mut both, &["b", "a"]);
    assert_eq!(both.advance(1), Err(ConstraintError::Rejected(1)));
    assert_eq!(toy.allowed(&mut both), [END]);
    both.rollback(1).unwrap();
    toy.take(&mut both, &["b"]);
    assert_eq!(toy.allowed(&mut both), ["a", "b", END]);
}

#[test]
fn refuses_markers_that_could_never_work() {
    let toy = Toy::new(&["a"]);
    for triggers in [vec![], vec!["".into()], vec![Trigger::Token(1)], vec![Trigger::Token(2)]] {
        assert!(Triggered::new(&toy.vocabulary, triggers, toy.matcher(Grammar::regex("a"))).is_err());
    }
    for close in [&[][..], &[1], &[2]] {
        assert!(Reasoning::new(&toy.vocabulary, &[], close).is_err());
    }
}

#[test]
fn the_prompts_last_turn_says_where_the_answer_starts() {
    let (toy, reasoning) = thinker(&["<think>"], &["</think>"]);
    let mut reasoning = reasoning.then(toy.matcher(Grammar::regex(r"\{\}")));
    for (prompt, expected) in [
        (&["x", "<think>"][..], &["x", "{", "}", "<think>", "</think>"][..]),
        (&["<think>", "</think>", "x"], &["{"]),
        (&["x"], &["{", "<think>"]),
        (&["<think>", "</think>", END, "x"], &["{", "<think>"]),
    ] {
        reasoning.begin(&toy.ids(prompt)).unwrap();
        assert_eq!(toy.allowed(&mut reasoning), expected, "{prompt:?}");
    }
}

#[test]
fn a_closing_marker_counts_however_it_is_split() {
    let toy = Toy::new(&["x", "[/", "x[/", "t", "]", "t]", "]x", "7"]);
    let reasoning = Reasoning::new(&toy.vocabulary, &[], &toy.ids(&["[/", "t", "]"])).unwrap();
    let mut reasoning = reasoning.then(toy.matcher(Grammar::regex("7")));
    toy.take(&mut reasoning, &["]x", "x[/", "t"]);
    assert_eq!(toy.allowed(&mut reasoning), ["x", "[/", "x[/", "t", "]", "t]", "7"]);
    assert_eq!(reasoning.advance(toy.id("]x")), Err(ConstraintError::Rejected(toy.id("]x"))));
    reasoning.rollback(1).unwrap();
    toy.take(&mut reasoning, &["t]"]);
    assert_eq!(toy.allowed(&mut reasoning), ["7"]);
}

#[test]
fn an_answer_may_be_added_after_the_reasoning_has_closed() {
    let (toy, mut reasoning) = thinker(&[], &["</think>"]);
    toy.take(&mut reasoning, &["x", "</think>"]);
    assert_eq!(toy.allowed(&mut reasoning.then(toy.matcher(Grammar::regex(r"\{\}")))), ["{"]);
}

#[test]
fn a_budget_finishes_a_marker_of_several_tokens() {
    let (toy, reasoning) = thinker(&[], &["}", "}", "</think>"]);
    let mut reasoning = reasoning.budget(4);
    toy.take(&mut reasoning, &["x", "}", "}", "}"]);
    assert_eq!(toy.allowed(&mut reasoning), ["</think>"]);
    toy.take(&mut reasoning, &["</think>"]);
    assert_eq!(reasoning.fill_mask(&mut [0]), Ok(MaskState::Unconstrained));
}

/// Moves forwards and back at random. At each step, the mask is that of a fresh copy that took the
/// same tokens, and holds exactly the tokens that `advance` takes.
fn walk(toy: &Toy, mut constraint: Box<dyn Constraint>, steps: &[(Index, u8)]) {
    let (fresh, mut taken) = (constraint.fork(), Vec::new());
    for (choice, roll) in steps {
        let mask = allowed(&mut *constraint, &toy.vocabulary);
        let mut replayed = fresh.fork();
        taken.iter().for_each(|&token| replayed.advance(token).unwrap());
        assert_eq!(mask, allowed(&mut *replayed, &toy.vocabulary), "{taken:?}");
        for (token, ..) in toy.vocabulary.iter() {
            assert_eq!(constraint.fork().advance(token).is_ok(), mask.contains(&token), "{taken:?} {token}");
        }
        if mask.is_empty() || *roll == 0 {
            let n_tokens = choice.index(taken.len() + 1);
            constraint.rollback(n_tokens).unwrap();
            taken.truncate(taken.len() - n_tokens);
        } else {
            let token = *choice.get(&mask);
            constraint.advance(token).unwrap();
            taken.push(token);
        }
    }
}

proptest! {
    #![proptest_config(cases(100))]

    #[test]
    fn state_follows_from_the_tokens_alone(steps in prop::collection::vec((any::<Index>(), 0..8u8), 40)) {
        let (toy, call) = calls();
        walk(&toy, call.fork(), &steps);
        let call = call.repeating();
        walk(&toy, call.fork(), &steps);
        let reasoning = || Reasoning::new(&toy.vocabulary, &toy.ids(&["sub", "a"]), &toy.ids(&["a", "dd"])).unwrap();
        walk(&toy, Box::new(reasoning().budget(1)), &steps);
        walk(&toy, Box::new(reasoning().budget(3).then(call)), &steps);
        walk(&toy, Box::new(reasoning().then(toy.matcher(Grammar::regex("(add|sub):")))), &steps);
    }
}
