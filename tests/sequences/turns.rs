//! Requests with different adapters in one generator.

use std::num::NonZeroUsize;

use ggml_sampler::generate::{Generator, Request, RequestId, Scoring};
use ggml_sampler::{Adapters, Context, ContextParams, Layout, Model};
use testkit::companions::Lora;
use testkit::{Arch, Tiny};

use crate::{alone, endless, load, params, serve, text};

/// A model, and two adapters and none.
fn setup() -> (Model, [Adapters; 3]) {
    let model = load(&Tiny::new(Arch::Dense).path());
    let [first, second] = [1, 2].map(|seed| Adapters::from(&Lora::new(seed, 4).load(&model)));
    (model, [first, second, Adapters::none()])
}

fn generator(model: &Model, params: ContextParams, patience: usize) -> Generator {
    let ctx = Context::new(model, Layout::from(&endless(0)).scoring(0), params).unwrap();
    Generator::new(ctx).adapter_patience(NonZeroUsize::new(patience).unwrap())
}

/// Requests that take the sets in turn, after a common prefix.
fn alternating(sets: &[Adapters], n: u64) -> Vec<Request> {
    let request = |(index, set): (u64, &Adapters)| {
        let prompt = [text(0, 40), text(index / 3, 5)].concat();
        Request::new(prompt, endless(7)).max_tokens(20 + 10 * (index / 3 % 4) as usize).adapters(set.clone())
    };
    (0..n).zip(sets.iter().cycle()).map(request).collect()
}

#[test]
fn requests_that_alternate_get_the_tokens_that_each_gets_alone() {
    let (model, sets) = setup();
    let requests = alternating(&sets, 24);
    let expected: Vec<_> =
        requests.iter().flat_map(|request| alone(&model, &endless(0), params(), request)).collect();
    assert!(expected[0] != expected[1] && expected[1] != expected[2] && expected[0] != expected[2]);

    // With little patience they pause each other, and in a small cache they are preempted too.
    for (patience, n_slots, n_ctx) in [(256, 4, 512), (256, 1, 512), (3, 6, 512), (1, 12, 256), (10, 12, 256)]
    {
        let mut generator = generator(&model, params().n_seq_max(n_slots).n_ctx(n_ctx), patience);
        let (tokens, stats): (Vec<_>, Vec<_>) = serve(&mut generator, requests.clone()).into_iter().unzip();
        assert_eq!(tokens, expected, "patience {patience}, {n_slots} slots");
        assert!(stats[..3].iter().all(|stats| stats.cached_tokens == 0));
        assert_eq!(stats.iter().any(|stats| stats.preemptions > 0), n_ctx == 256, "patience {patience}");
    }
}

#[test]
fn requests_that_agree_share_their_batches_and_their_prefix() {
    let (model, sets) = setup();
    let mut generator = generator(&model, params().n_seq_max(4), 256);
    let served = serve(&mut generator, alternating(&sets, 24));
    let (stats, n_tokens) =
        (generator.context().stats(), served.iter().map(|(tokens, _)| tokens.len()).sum::<usize>());
    assert_eq!(stats.reserves, 2);
    assert!(
        stats.forward_passes < n_tokens / 3 + 10,
        "{} passes for {n_tokens} tokens",
        stats.forward_passes
    );
    assert!(served[3..].iter().all(|(_, stats)| stats.cached_tokens >= 40));
}

/// The steps until `request` has given a token, while `busy` is submitted whenever the queue is short.
fn wait_for(generator: &mut Generator, request: RequestId, busy: Option<&Request>) -> usize {
    let has_come = |_: &usize| {
        busy.into_iter()
            .filter(|_| generator.n_queued() < 5)
            .cloned()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|more| _ = generator.submit(more).unwrap());
        generator.step().into_iter().any(|event| event.unwrap().request == request)
    };
    (1..200).find(has_come).expect("the request starves")
}

#[test]
fn no_request_starves() {
    let (model, [first, second, none]) = setup();
    let request =
        |set: &Adapters, n| Request::new(text(0, 5), endless(1)).max_tokens(n).adapters(set.clone());

    // Behind an endless stream of short requests, which overtake it for a while.
    let mut streaming = generator(&model, params().n_seq_max(2), 20);
    streaming.submit(request(&first, 6)).unwrap();
    let lone = streaming.submit(request(&second, 6)).unwrap();
    assert!((20..=30).contains(&wait_for(&mut streaming, lone, Some(&request(&first, 6)))));

    // Beside long ones, which take turns and pause for it.
    let mut sharing = generator(&model, params().n_seq_max(3), 20);
    let long = [&none, &second].map(|set| sharing.submit(request(set, 200)).unwrap());
    let lone = sharing.submit(request(&first, 6)).unwrap();
    assert!((20..=65).contains(&wait_for(&mut sharing, lone, None)));
    assert!(long.into_iter().all(|request| wait_for(&mut sharing, request, None) <= 30));
}

#[test]
fn a_paused_request_does_not_hold_up_whoever_takes_its_leaders_slot() {
    let (model, [first, second, _]) = setup();
    let mut generator = generator(&model, params().n_seq_max(3).n_batch(8), 2);
    let request =
        |set: &Adapters, len| Request::new(text(0, len), endless(1)).max_tokens(30).adapters(set.clone());
    let leader = generator.submit(request(&first, 300)).unwrap();
    generator.submit(request(&first, 300)).unwrap();
    let other = generator.submit(request(&second, 2)).unwrap();
    wait_for(&mut generator, other, None);
    generator.cancel(leader);
    let served = serve(&mut generator, [request(&second, 5)]);
    assert_eq!(
        [&served[0].0, &served[2].0],
        [request(&first, 300), request(&second, 5)]
            .map(|request| alone(&model, &endless(0), params(), &request).remove(0))
            .each_ref()
    );
}

#[test]
fn the_contexts_adapters_serve_requests_that_name_none() {
    let (model, [first, _, none]) = setup();
    let mut ctx = Context::new(&model, Layout::from(&endless(0)).scoring(0), params()).unwrap();
    ctx.set_adapters(first.clone()).unwrap();
    let (mut generator, scoring) = (Generator::new(ctx), Scoring::text(text(3, 10)));
    let scorings = [scoring.clone(), scoring.clone().adapters(first.clone()), scoring.adapters(none)];
    let [unnamed, named, without] = scorings.map(|scoring| generator.score(scoring).unwrap()[0].logprob());
    assert!(unnamed == named && named != without);
    assert_eq!(*generator.into_context().adapters(), first);
}
