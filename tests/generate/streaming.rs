//! One request: its text, and where it stops.

use ggml_sampler::generate::{FinishReason, Generator, Request};
use ggml_sampler::{Chain, ContextParams, Error, Token};

use crate::scripted::*;

fn reciter(tokens: &[Token], params: ContextParams) -> Generator {
    Generator::new(context_with(vocabulary(), recite(tokens), &Chain::new().greedy(), params))
}

fn greedy() -> Request {
    Request::new([0], Chain::new().greedy())
}

fn pieces(tokens: &[Token], request: Request) -> Vec<String> {
    reciter(tokens, ContextParams::default())
        .generate(request)
        .unwrap()
        .map(|event| event.unwrap().text)
        .collect()
}

#[test]
fn text_comes_in_whole_characters() {
    assert_eq!(pieces(&[0, 10, 11, 10, END], greedy()), ["a", "", "é", "", "\u{fffd}"]);
}

#[test]
fn a_stop_string_is_held_back_across_tokens() {
    // "a" "b" "d" "a" "bc": the first "ab" is a false start, and the second ends inside a token.
    assert_eq!(pieces(&[0, 1, 3, 0, 4, 3], greedy().stop(["abc", "zz"])), ["", "", "abd", "", ""]);
    assert_eq!(pieces(&[3, 0, 1], greedy().stop(["abc"]).max_tokens(3)), ["d", "", "ab"]);
}

#[test]
fn every_end_token_stops() {
    for end in [END, END + 1] {
        let done = complete(&mut reciter(&[0, end, 1], ContextParams::default()), greedy());
        assert_eq!((&*done.text, done.tokens, done.finish.reason), ("a", vec![0, end], FinishReason::Stop));
    }
}

#[test]
fn control_tokens_show_on_request() {
    assert_eq!(pieces(&[0, 13, 1, END], greedy()).concat(), "ab");
    assert_eq!(pieces(&[0, 13, 1, END], greedy().control_text(true)).concat(), "a<call>b");
}

#[test]
fn a_stop_string_may_name_a_control_token() {
    let done =
        |stop| complete(&mut reciter(&[0, 13, 1, 2, END], ContextParams::default()), greedy().stop([stop]));
    for (stop, text, n_tokens) in [("<call>", "a", 2), ("a<call>b", "", 3), ("ab", "", 3), ("call", "abc", 5)]
    {
        assert_eq!((&*done(stop).text, done(stop).tokens.len()), (text, n_tokens), "{stop}");
    }
}

#[test]
fn stop_strings_wait_for_min_tokens_but_not_for_a_ban_on_the_end() {
    for (n, text) in [(3, "a,a"), (4, "a,a,a"), (usize::MAX, "a")] {
        let chain = Chain::new().min_tokens(n, [END]).greedy();
        let ctx = context_with(vocabulary(), recite(&[0, 9, 0, 9, 0, 9]), &chain, ContextParams::default());
        assert_eq!(complete(&mut Generator::new(ctx), Request::new([0], chain).stop([","])).text, text);
    }
}

#[test]
fn length_is_the_cap_or_the_end_of_the_context() {
    let mut generator = reciter(&[1], ContextParams::default().n_ctx(8));
    for (cap, n_tokens) in [(0, 0), (1, 1), (7, 7), (100, 7)] {
        let done = complete(&mut generator, greedy().max_tokens(cap));
        assert_eq!((done.tokens.len(), done.finish.reason), (n_tokens, FinishReason::Length));
        assert_eq!(done.finish.stats.forward_passes, n_tokens);
    }
}

#[test]
fn a_model_without_a_vocabulary_gives_tokens() {
    let chain = Chain::new().greedy();
    let mut generator = Generator::new(constant(&[0.0, 1.0], &chain, ContextParams::default()));
    let done = complete(&mut generator, greedy().max_tokens(3));
    assert_eq!((&*done.text, done.tokens), ("", vec![1, 1, 1]));
    assert_eq!(complete(&mut generator, greedy().stop_tokens([1])).finish.reason, FinishReason::Stop);
    assert!(
        matches!(generator.submit(greedy().stop(["a"])), Err(Error::Invalid { name, .. }) if name == "stop")
    );
}

#[test]
fn a_bad_request_is_refused_by_name() {
    let mut generator = reciter(&[1], ContextParams::default().n_ctx(8));
    let chain = Chain::new().greedy();
    for (request, expected) in [
        (Request::new([], chain.clone()), "prompt"),
        (Request::new([0; 8], chain.clone()), "prompt"),
        (Request::new([16], chain.clone()), "prompt token"),
        (Request::new([0], chain.stream(u32::MAX)).n(2), "stream"),
        (greedy().stop_tokens([16]), "stop token"),
        (greedy().stop([""]), "stop"),
        (greedy().stop(std::iter::repeat("a")), "stop"),
        (greedy().stop(["a".repeat((1 << 20) + 1)]), "stop"),
        (greedy().n(0), "n"),
        (greedy().n(usize::MAX), "n"),
    ] {
        assert!(matches!(generator.submit(request), Err(Error::Invalid { name, .. }) if name == expected));
        assert!(generator.is_idle());
    }
}

#[test]
fn another_layout_is_an_error_until_it_is_set() {
    let mut generator = reciter(&[1], ContextParams::default());
    let request = || Request::new([0], sampled(1)).max_tokens(4);
    complete(&mut generator, greedy().max_tokens(2));
    assert!(generator.submit(request()).is_err());
    generator.set_layout(&sampled(0)).unwrap();
    let id = generator.submit(request()).unwrap();
    assert!(generator.set_layout(&Chain::new().greedy()).is_err());
    assert_eq!(Transcript::default().drain(&mut generator).of(id).tokens.len(), 4);
}

#[test]
fn dropping_the_iterator_cancels_only_its_request() {
    let mut generator = reciter(&[1], ContextParams::default().n_seq_max(2));
    let other = generator.submit(greedy().max_tokens(5)).unwrap();
    assert_eq!(generator.generate(greedy()).unwrap().take(3).count(), 3);
    let transcript = Transcript::default().drain(&mut generator);
    assert_eq!((transcript.0.len(), &*transcript.of(other).text), (1, "bbbbb"));
}

#[test]
fn a_generator_moves_to_another_thread() {
    let mut generator = reciter(&[0, END], ContextParams::default());
    let request = greedy();
    assert_eq!(std::thread::spawn(move || complete(&mut generator, request).text).join().unwrap(), "a");
}
