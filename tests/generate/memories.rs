//! llama.cpp's memories: caches that fill up, slide, or cannot rewind.

use std::num::NonZeroUsize;

use ggml_sampler::generate::{Generator, ModelDrafter, NgramDrafter, Request, RequestId, Speculation};
use ggml_sampler::{CacheType, Chain, Context, ContextParams, Error, Model, Token};
use testkit::{Arch, Tiny};

use crate::scripted::{Transcript, complete, mix};

/// An F32 cache keeps rounding far below the gaps between these models' logits.
pub fn params() -> ContextParams {
    let params = ContextParams::default().threads(1).n_ctx(256).flash_attention(false);
    params.cache_type_k(CacheType::F32).cache_type_v(CacheType::F32)
}

pub fn context(arch: Arch, chain: &Chain, params: ContextParams) -> Context {
    Context::new(&load(Tiny::new(arch)), chain, params).unwrap()
}

pub fn load(tiny: Tiny) -> Model {
    Model::load(tiny.path()).unwrap()
}

pub fn chain(seed: u64) -> Chain {
    Chain::new().min_tokens(usize::MAX, [0, 2]).temperature(0.8).dist(seed)
}

pub fn prompt(i: u64, len: u64) -> Vec<Token> {
    (0..len).map(|j| 3 + (mix(i, j) % 1000) as Token).collect()
}

pub fn alone(arch: Arch, request: Request) -> Vec<Token> {
    complete(&mut Generator::new(context(arch, &chain(0), params())), request).tokens
}

#[test]
fn samples_and_second_turns_reuse_every_kind_of_memory() {
    for arch in Arch::ALL {
        let mut generator = Generator::new(context(arch, &chain(0), params().n_seq_max(3)));
        let request = |stream| Request::new(prompt(0, 40), chain(1).stream(stream)).max_tokens(12);
        let samples = generator.complete(request(0).n(3)).unwrap();
        for (stream, sample) in (0..).zip(&samples) {
            assert_eq!(sample.tokens, alone(arch, request(stream)), "{arch:?}");
            assert_eq!(sample.finish.stats.cached_tokens, if stream == 0 { 0 } else { 39 }, "{arch:?}");
        }

        let turn =
            || Request::new([prompt(0, 40), samples[1].tokens.clone(), prompt(1, 5)].concat(), chain(2));
        let second = complete(&mut generator, turn().max_tokens(12));
        assert_eq!(second.finish.stats.cached_tokens, 51, "{arch:?}");
        assert_eq!(second.tokens, alone(arch, turn().max_tokens(12)), "{arch:?}");
        // A recurrent state cannot go back to the first prompt, and reads it again.
        assert_eq!(complete(&mut generator, request(0)).tokens, samples[0].tokens, "{arch:?}");
    }
}

#[test]
fn a_full_cache_delays_requests_and_changes_nothing() {
    // Six requests of 130 tokens in four slots, in a cache of 256.
    let request = |i| Request::new(prompt(i, 30), chain(i)).max_tokens(100);
    let speculation = Speculation::default().max_tokens(4).branches(2).fixed(true);
    let wide = context(Arch::Dense, &chain(0), speculation.target_params(params(), 4));
    let draft = context(Arch::Dense, &chain(0), speculation.draft_params(params(), 4));
    for mut generator in [
        Generator::new(context(Arch::Dense, &chain(0), params().n_seq_max(4))),
        Generator::speculative(wide, ModelDrafter::new(draft), speculation).unwrap(),
    ] {
        let ids: Vec<_> = (0..6).map(|i| generator.submit(request(i)).unwrap()).collect();
        let transcript = Transcript::default().drain(&mut generator);
        for (i, &id) in (0..).zip(&ids) {
            assert_eq!(transcript.of(id).tokens, alone(Arch::Dense, request(i)));
        }
        let preemptions = |id| transcript.of(id).finish.as_ref().unwrap().stats.preemptions;
        assert!(preemptions(ids[0]) == 0 && preemptions(ids[3]) > 0);
    }
}

/// A generator in which one sample streams, and a second has overflowed the cache and been preempted.
fn congested() -> (Generator, [RequestId; 2]) {
    let ctx = context(Arch::Dense, &chain(0), params().n_seq_max(4));
    let mut generator = Generator::new(ctx).prompt_chunk(NonZeroUsize::new(16).unwrap());
    let stream = generator.submit(Request::new(prompt(0, 10), chain(0)).max_tokens(120)).unwrap();
    generator.step();
    let long = generator.submit(Request::new(prompt(1, 200), chain(1)).max_tokens(50)).unwrap();
    generator.step();
    while generator.n_queued() == 0 {
        generator.step();
    }
    (generator, [stream, long])
}

fn speakers(generator: &mut Generator) -> Vec<RequestId> {
    generator.step().into_iter().map(|event| event.unwrap().request).collect()
}

#[test]
fn cancelling_what_overflowed_lets_the_next_request_start() {
    let (mut generator, [stream, long]) = congested();
    assert!(generator.cancel(long));
    let next = generator.submit(Request::new(prompt(2, 5), chain(2))).unwrap();
    assert_eq!(speakers(&mut generator), [stream, next]);
}

#[test]
fn a_request_that_fits_passes_one_that_was_preempted() {
    let (mut generator, [stream, long]) = congested();
    let short = |i| Request::new(prompt(i, 5), chain(i)).max_tokens(2);
    for i in 2..5 {
        let id = generator.submit(short(i)).unwrap();
        assert_eq!([speakers(&mut generator), speakers(&mut generator)], [[stream, id]; 2]);
    }
    // One that has no end in sight waits its turn.
    let endless = generator.submit(Request::new(prompt(5, 5), chain(5))).unwrap();
    assert_eq!(speakers(&mut generator), [stream]);
    generator.cancel(endless);
    let transcript = Transcript::default().drain(&mut generator);
    assert_eq!(transcript.of(long).finish.as_ref().unwrap().stats.preemptions, 1);
}

#[test]
fn a_sample_resumes_in_chunks() {
    let (mut generator, [stream, _]) = congested();
    let other = generator.submit(Request::new(prompt(2, 1), chain(2)).max_tokens(30)).unwrap();
    generator.step();
    generator.cancel(stream);
    let n_decoded = |generator: &Generator| {
        (0..4).map(|seq| generator.context().history(seq).unwrap().len()).max().unwrap()
    };
    let mut longest = n_decoded(&generator);
    for _ in 0..13 {
        assert_eq!(speakers(&mut generator), [other]);
        assert!(n_decoded(&generator) <= std::mem::replace(&mut longest, n_decoded(&generator)) + 16);
    }
    assert!(longest > 200, "it has read {longest} tokens, and so none of its own");
}

#[test]
fn a_stateful_request_that_loses_its_cache_can_be_retried() {
    let chain = Chain::new().min_tokens(usize::MAX, [0, 2]).mirostat_v2(5.0, 0.1, 0);
    let mut generator = Generator::new(context(Arch::Dense, &chain, params().n_seq_max(2)));
    let request = |i| Request::new(prompt(i, 100), chain.clone()).max_tokens(60);
    let ids = [0, 1].map(|i| generator.submit(request(i)).unwrap());
    let mut failures = Vec::new();
    while !generator.is_idle() {
        failures.extend(generator.step().into_iter().filter_map(Result::err));
    }
    assert!(matches!(&failures[..], [f] if f.request == ids[1] && matches!(f.error, Error::CacheFull)));
    assert_eq!(complete(&mut generator, request(1)).tokens.len(), 60);
}

#[test]
fn trees_run_on_every_attention_cache() {
    let speculation = Speculation::default().max_tokens(8).branches(4).fixed(true);
    let request = || Request::new(prompt(0, 20), chain(4)).max_tokens(80);
    for arch in [Arch::Dense, Arch::SlidingWindow, Arch::MixtureOfExperts] {
        let target = context(arch, &chain(0), speculation.target_params(params(), 1));
        // Other weights: only the shared noise makes it right at times, and often not at first.
        let model = Model::load(Tiny::new(arch).seed(1).path()).unwrap();
        let hot = Chain::new().min_tokens(usize::MAX, [0, 2]).temperature(3.0).dist(4);
        let draft =
            Context::new(&model, speculation.draft_layout(&hot), speculation.draft_params(params(), 1));
        let mut generator =
            Generator::speculative(target, ModelDrafter::new(draft.unwrap()), speculation).unwrap();
        assert_eq!(complete(&mut generator, request()).tokens, alone(arch, request()), "{arch:?}");

        let request = || Request::new(prompt(0, 20), hot.clone()).max_tokens(80);
        let events: Vec<_> = generator.generate(request()).unwrap().map(Result::unwrap).collect();
        let tokens: Vec<_> = events.iter().flat_map(|event| event.tokens.clone()).collect();
        assert_eq!(tokens, alone(arch, request()), "{arch:?}");
        let side_branch = |event: &&ggml_sampler::generate::Event| {
            event.draft.iter().skip(1).any(|node| node.accepted && node.parent.is_none())
        };
        assert!(events.iter().filter(side_branch).count() > 2, "{arch:?}");
    }
}

#[test]
fn a_memory_that_cannot_rewind_or_branch_is_refused() {
    let refusal = |arch, speculation: Speculation, params| {
        let ctx = context(arch, &chain(0), speculation.target_params(params, 1));
        Generator::speculative(ctx, NgramDrafter::default(), speculation).unwrap_err().to_string()
    };
    let tree = Speculation::default().branches(2);
    for arch in [Arch::Mamba, Arch::Hybrid] {
        assert!(refusal(arch, Speculation::default(), params()).contains("can rewind 0 tokens"));
        assert!(refusal(arch, tree, params()).contains("cannot branch"));
    }
    assert!(refusal(Arch::Dense, tree, params().kv_unified(false)).contains("cannot branch"));

    let speculation = Speculation::default().max_tokens(0);
    let target = context(Arch::Dense, &chain(0), speculation.target_params(params(), 1));
    let draft = context(Arch::Hybrid, &chain(0), speculation.draft_params(params(), 1));
    let error = Generator::speculative(target, ModelDrafter::new(draft), speculation).unwrap_err();
    assert!(error.to_string().contains("draft model (recurrent)"), "{error}");
}
