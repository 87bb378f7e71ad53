//! Jump-forward.

use std::sync::{Arc, Mutex};

use ggml_sampler::generate::{Completion, FinishReason, Generator, Request};
use ggml_sampler::{Chain, ContextParams, Token};

use crate::scripted::*;

/// The completion, and the histories that the model gave logits for. It likes `bc` best.
fn run(
    grammar: &str,
    params: ContextParams,
    adjust: impl Fn(Request) -> Request,
) -> (Completion, Vec<Vec<Token>>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let script = move |history: &[Token], logits: &mut [f32]| {
        log.lock().unwrap().push(history.to_vec());
        logits.fill(0.0);
        logits[4] = 1.0;
    };
    let chain = Chain::new().greedy();
    let mut generator =
        Generator::new(context_with(vocabulary(), script, &chain.clone().constrained(), params));
    let done =
        complete(&mut generator, adjust(Request::new([6], chain).constraint(lark(&vocabulary(), grammar))));
    let seen = seen.lock().unwrap().clone();
    (done, seen)
}

#[test]
fn a_jump_does_not_split_a_token() {
    // "cb" is forced, but "b" could be the start of "bc".
    let (done, seen) = run(r#"start: "cbc" | "cbd""#, ContextParams::default(), |request| request);
    assert_eq!((done.tokens, done.finish.stats.forced), (vec![2, 4, END], 1));
    assert_eq!(seen, [vec![6, 2], vec![6, 2, 4]]);

    // Where the grammar rules "bc" out, nothing is held back.
    let (done, _) = run(r#"start: "cba" | "cbd""#, ContextParams::default(), |request| request);
    assert_eq!((done.tokens, done.finish.stats.forced), (vec![2, 1, 0, END], 2));
}

const LIST: &str = r#"start: ("c" | "d") "{,,,}" ("c" | "d")"#;

#[test]
fn the_model_sees_the_token_before_a_jump() {
    let (done, seen) = run(LIST, ContextParams::default(), |request| request);
    assert_eq!(seen, [vec![6], vec![6, 2, 7, 9, 9, 9, 8], vec![6, 2, 7, 9, 9, 9, 8, 2]]);
    assert_eq!((&*done.text, done.finish.stats.forward_passes, done.finish.stats.forced), ("c{,,,}c", 3, 5));
    let drawn: Vec<_> = done.samples.iter().map(Option::is_some).collect();
    assert_eq!(drawn, [true, false, false, false, false, false, true, true]);

    let (slow, _) = run(LIST, ContextParams::default(), |request| request.jump_forward(false));
    assert_eq!(
        (slow.tokens, slow.finish.stats.forward_passes, slow.finish.stats.forced),
        (done.tokens, 8, 0)
    );
}

#[test]
fn a_jump_respects_every_limit() {
    let (capped, _) = run(LIST, ContextParams::default(), |request| request.max_tokens(3));
    assert_eq!((&*capped.text, capped.finish.reason), ("c{,", FinishReason::Length));
    let (full, _) = run(LIST, ContextParams::default().n_ctx(5), |request| request);
    assert_eq!((&*full.text, full.finish.reason), ("c{,,", FinishReason::Length));
    let (stopped, _) = run(LIST, ContextParams::default(), |request| request.stop([",,"]));
    assert_eq!((&*stopped.text, stopped.tokens.len(), stopped.finish.reason), ("c{", 4, FinishReason::Stop));
    let (chunked, _) = run(LIST, ContextParams::default().n_batch(2), |request| request);
    assert_eq!(chunked.text, "c{,,,}c");
}
