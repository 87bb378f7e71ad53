//! Many requests in one context.

use std::num::NonZeroUsize;

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{Chain, ContextParams, Layout, Token};

use crate::scripted::*;

fn chain(i: u64) -> Chain {
    let penalties = Penalties {
        frequency: 0.1 * (i % 4) as f32,
        presence: 0.3,
        count_prompt: false,
        ..Default::default()
    };
    let chain = Chain::new().min_tokens(20, [END, END + 1]).penalties(penalties);
    chain.top_k(3 + i as usize % 9).temperature(0.5 + 0.1 * (i % 10) as f32).dist(i)
}

fn prompt(i: u64) -> Vec<Token> {
    (0..1 + mix(i, 0) % 40).map(|j| (mix(i, j) % 13) as Token).collect()
}

fn request(i: u64) -> Request {
    Request::new(prompt(i), chain(i)).max_tokens(30 + i as usize % 20)
}

fn server(params: ContextParams) -> Generator {
    let chains = (0..64).map(chain);
    Generator::new(context(0.0, Layout::covering(chains), params))
}

fn alone(request: Request) -> Vec<Token> {
    complete(&mut server(ContextParams::default()), request).tokens
}

#[test]
fn a_request_does_not_depend_on_its_neighbours() {
    // All at once; queueing for few slots; and with batches and outputs that are too small for all.
    let params = ContextParams::default;
    let expected: Vec<_> = (0..32).map(|i| alone(request(i))).collect();
    for params in [
        params().n_seq_max(32),
        params().n_seq_max(5),
        params().n_seq_max(8).n_sampling_outputs_max(3).n_batch(7),
    ] {
        let mut generator = server(params);
        let ids: Vec<_> = (0..32).map(|i| generator.submit(request(i)).unwrap()).collect();
        let transcript = Transcript::default().drain(&mut generator);
        for (i, id) in ids.into_iter().enumerate() {
            assert_eq!(transcript.of(id).tokens, expected[i]);
            assert_eq!(transcript.of(id).finish.as_ref().unwrap().seed, i as u64);
        }
    }
}

#[test]
fn a_warm_slot_gives_what_a_cold_one_does() {
    let mut generator = server(ContextParams::default());
    let first = complete(&mut generator, request(1));
    // The cached output is now prompt: it must count neither for min_tokens nor as output.
    let longer = [prompt(1), first.tokens[..10].to_vec()].concat();
    let warm = complete(&mut generator, Request::new(longer.clone(), chain(2)).max_tokens(40));
    assert_eq!(warm.finish.stats.cached_tokens, longer.len() - 1);
    assert_eq!(warm.tokens, alone(Request::new(longer, chain(2)).max_tokens(40)));
}

#[test]
fn cancelling_leaves_the_neighbours_alone() {
    let mut generator = server(ContextParams::default().n_seq_max(2));
    let ids: Vec<_> = (0..4).map(|i| generator.submit(request(i)).unwrap()).collect();
    let mut transcript = Transcript::default();
    (0..5).for_each(|_| transcript.step(&mut generator));
    assert!(generator.cancel(ids[0]) && generator.cancel(ids[3]) && !generator.cancel(ids[0]));

    let transcript = transcript.drain(&mut generator);
    assert_eq!(transcript.of(ids[0]).tokens.len(), 5);
    assert_eq!(transcript.of(ids[1]).tokens, alone(request(1)));
    assert_eq!(transcript.of(ids[2]).tokens, alone(request(2)));
    assert_eq!(transcript.0.len(), 3);
}

#[test]
fn a_second_turn_decodes_only_its_new_tokens() {
    let mut generator = server(ContextParams::default().n_seq_max(3).n_batch(3).n_sampling_outputs_max(1));
    let system = [3, 3, 3];
    let mut turns: Vec<Vec<Token>> =
        (1..3).map(|i| [&system[..], &[i as Token], &prompt(i)].concat()).collect();
    for turn in &mut turns {
        turn.extend(complete(&mut generator, Request::new(turn.clone(), chain(0)).max_tokens(25)).tokens);
    }
    // The second chat shared a system prompt with the first, and did not take its slot for that.
    for mut turn in turns {
        // The last token of the answer and five new ones: two batches of three.
        let n_cached = turn.len() - 1;
        turn.extend([6, 0, 1, 2, 6]);
        let stats = complete(&mut generator, Request::new(turn, chain(0)).max_tokens(1)).finish.stats;
        assert_eq!((stats.cached_tokens, stats.forward_passes), (n_cached, 2));
    }
}

#[test]
fn samples_share_a_prompt_and_differ_by_stream() {
    let prompt: Vec<_> = (0..50).map(|i| i % 13).collect();
    let request = |stream| Request::new(prompt.clone(), chain(7).stream(stream)).max_tokens(24);
    for n_slots in [2, 5] {
        let mut generator = server(ContextParams::default().n_seq_max(n_slots).n_batch(16));
        let samples = generator.complete(request(0).n(5)).unwrap();
        for (stream, sample) in (0..).zip(&samples) {
            assert_eq!((&sample.tokens, sample.finish.stream), (&alone(request(stream)), stream));
            assert_eq!(sample.finish.stats.cached_tokens, if stream == 0 { 0 } else { 49 });
        }
        assert_ne!(samples[0].tokens, samples[1].tokens);
    }
}

#[test]
fn a_long_prompt_does_not_stall_the_others() {
    let mut generator =
        server(ContextParams::default().n_seq_max(2)).prompt_chunk(NonZeroUsize::new(10).unwrap());
    let talker = generator.submit(request(3)).unwrap();
    generator.step();
    let reader = generator.submit(Request::new([12; 95], chain(0))).unwrap();
    for step in 1..=10 {
        let speakers: Vec<_> = generator.step().into_iter().map(|event| event.unwrap().request).collect();
        assert_eq!(speakers, if step < 10 { vec![talker] } else { vec![talker, reader] });
    }
}

#[test]
fn forced_text_is_read_in_chunks_too_and_short_jumps_go_first() {
    let chain = Chain::new().min_tokens(usize::MAX, [END, END + 1]).greedy().constrained();
    let ctx = context(0.0, &chain, ContextParams::default().n_seq_max(3));
    let mut generator = Generator::new(ctx).prompt_chunk(NonZeroUsize::new(10).unwrap());
    let mut submit = |source| {
        let request = Request::new([0], chain.clone()).constraint(lark(&vocabulary(), source));
        generator.submit(request).unwrap()
    };
    let ids = ["start: /[ac],{100}[ac]/", "start: /([ac],,){99}/", "start: /[ac]{99}/"].map(&mut submit);
    let n_decoded = |generator: &Generator| {
        (0..3).map(|seq| generator.context().history(seq).unwrap().len()).sum::<usize>()
    };
    generator.step();
    for _ in 0..12 {
        let before = n_decoded(&generator);
        let speakers: Vec<_> = generator.step().into_iter().map(|event| event.unwrap().request).collect();
        assert_eq!((n_decoded(&generator) - before, speakers), (11, vec![ids[2], ids[1]]));
    }
}

#[test]
fn a_bad_row_fails_alone() {
    let script = |history: &[Token], logits: &mut [f32]| {
        babble(0.0)(history, logits);
        if history[0] == 13 && history.len() == 3 {
            logits.fill(f32::NAN);
        }
    };
    let ctx = context_with(vocabulary(), script, &chain(5), ContextParams::default().n_seq_max(2));
    let mut generator = Generator::new(ctx);
    let bad = generator.submit(Request::new([13], chain(5))).unwrap();
    assert_eq!(complete(&mut generator, request(5)).tokens, alone(request(5)));
    let reports = generator.step();
    assert!(matches!(&reports[..], [Ok(_), Ok(_), Err(failure)] if failure.request == bad), "{reports:?}");
    assert!(generator.is_idle());
}
