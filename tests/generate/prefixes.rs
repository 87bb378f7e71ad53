//! Requests that wait with a common prefix.

use ggml_sampler::generate::{Generator, ModelDrafter, Request, RequestId, Scoring, Speculation};
use ggml_sampler::{Chain, Context, ContextParams, Layout, Token};
use testkit::{Arch, Tiny};

use crate::memories::{alone, chain, context, load, params, prompt};
use crate::scripted::{self, Transcript};

/// The first `n_common` tokens of a common text, and then five of its own.
fn request(i: u64, n_common: u64) -> Request {
    Request::new([prompt(99, n_common), prompt(i, 5)].concat(), chain(i)).max_tokens(4)
}

fn n_cached(transcript: &Transcript, ids: &[RequestId]) -> Vec<usize> {
    ids.iter().map(|&id| transcript.of(id).finish.as_ref().unwrap().stats.cached_tokens).collect()
}

#[test]
fn a_cold_prefix_is_decoded_once_in_every_kind_of_memory() {
    for arch in Arch::ALL {
        for params in [
            params().n_batch(32),
            params().n_ctx(1280).kv_unified(false),
            params().n_ctx(1024).swa_full(false),
        ] {
            let mut generator = Generator::new(context(arch, &chain(0), params.n_seq_max(5)));
            // The last two share more with each other than with the first, and too little with any.
            let requests =
                [request(0, 100), request(1, 100), request(2, 140), request(3, 140), request(4, 15)];
            let ids = requests.clone().map(|request| generator.submit(request).unwrap());
            let transcript = Transcript::default().drain(&mut generator);
            assert_eq!(n_cached(&transcript, &ids), [0, 100, 100, 140, 0], "{arch:?}");
            for (id, request) in ids.into_iter().zip(requests) {
                assert_eq!(transcript.of(id).tokens, alone(arch, request), "{arch:?}");
            }
        }
    }
}

#[test]
fn each_takes_its_own_share_of_a_longer_prompt() {
    for arch in [Arch::Dense, Arch::Hybrid] {
        let mut generator = Generator::new(context(arch, &chain(0), params().n_seq_max(3)));
        let ids = [request(0, 100), request(1, 70), request(2, 30)]
            .map(|request| generator.submit(request).unwrap());
        assert_eq!(n_cached(&Transcript::default().drain(&mut generator), &ids), [0, 70, 30]);
        // A recurrent state is copied at each place where a prompt parts from it.
        assert_eq!(generator.context().stats().forward_passes, if arch == Arch::Dense { 5 } else { 6 });
    }
}

#[test]
fn the_next_in_line_reads_on_when_the_reader_is_cancelled() {
    let mut generator = Generator::new(context(Arch::Hybrid, &chain(0), params().n_seq_max(3).n_batch(40)));
    let ids = [0, 1, 2].map(|i| generator.submit(request(i, 100)).unwrap());
    generator.step();
    generator.cancel(ids[0]);
    let transcript = Transcript::default().drain(&mut generator);
    assert_eq!(n_cached(&transcript, &ids[1..]), [40, 100]);
    assert_eq!(transcript.of(ids[2]).tokens, alone(Arch::Hybrid, request(2, 100)));
}

#[test]
fn those_who_wait_survive_a_full_cache() {
    let mut generator = Generator::new(context(Arch::Dense, &chain(0), params().n_seq_max(4).n_batch(64)));
    let requests = [
        Request::new(prompt(7, 120), chain(7)).max_tokens(60),
        request(0, 180),
        request(1, 180),
        request(2, 180),
    ];
    let ids = requests.clone().map(|request| generator.submit(request).unwrap());
    let transcript = Transcript::default().drain(&mut generator);
    assert!(transcript.of(ids[1]).finish.as_ref().unwrap().stats.preemptions > 0);
    for (id, request) in ids.into_iter().zip(requests) {
        assert_eq!(transcript.of(id).tokens, alone(Arch::Dense, request));
    }
}

#[test]
fn a_request_behind_those_who_wait_is_not_held_up() {
    let chain = Chain::new().greedy();
    let ctx: Context = scripted::context(0.0, &chain, ContextParams::default().n_seq_max(3));
    let mut generator = Generator::new(ctx);
    let prompts: [Vec<Token>; 3] = [vec![1; 100], vec![1; 101], vec![2; 10]];
    let ids = prompts.map(|prompt| generator.submit(Request::new(prompt, chain.clone())).unwrap());
    let speakers: Vec<_> = generator.step().into_iter().map(|event| event.unwrap().request).collect();
    assert_eq!(speakers, [ids[2]]);
}

#[test]
fn choices_share_their_prompt_even_if_they_take_turns_in_a_memory_that_cannot_rewind() {
    for arch in Arch::ALL {
        let model = load(Tiny::new(arch));
        let score = |n_slots, n_rows| {
            let params = params().n_seq_max(n_slots).n_sampling_outputs_max(n_rows);
            let mut generator =
                Generator::new(Context::new(&model, Layout::default().scoring(0), params).unwrap());
            generator.score(Scoring::choices(prompt(0, 40), (1..6).map(|i| prompt(i, i)))).unwrap()
        };
        let expected = score(5, 8);
        for (n_slots, n_rows) in [(1, 8), (2, 8), (5, 2)] {
            for (i, (found, expected)) in score(n_slots, n_rows).iter().zip(&expected).enumerate() {
                assert_eq!(found.stats.cached_tokens, if i == 0 { 0 } else { 39 }, "{arch:?}");
                assert!((found.logprob() - expected.logprob()).abs() < 1e-3, "{arch:?}");
            }
        }
    }
}

#[test]
fn a_draft_model_shares_the_prefix_too() {
    // Its cache holds the prefix only once, and it is always right.
    let speculation = Speculation::default().max_tokens(3).fixed(true);
    let target = context(Arch::Dense, &chain(0), speculation.target_params(params(), 4));
    let draft = context(Arch::Dense, &chain(0), speculation.draft_params(params(), 4));
    let mut generator = Generator::speculative(target, ModelDrafter::new(draft), speculation).unwrap();
    let request = |i| request(i, 180).max_tokens(8);
    let ids = [0, 1, 2, 3].map(|i| generator.submit(request(i)).unwrap());
    let transcript = Transcript::default().drain(&mut generator);
    for (i, id) in (0..).zip(ids) {
        let stats = &transcript.of(id).finish.as_ref().unwrap().stats;
        assert_eq!((&transcript.of(id).tokens, stats.accepted), (&alone(Arch::Dense, request(i)), 6));
    }
}
