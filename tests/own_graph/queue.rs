//! Queued steps give the tokens of single steps.

use std::time::Duration;

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Error, Form, Logits, Model, Queueing, Ranking, Readback,
    Run, Token, decode_sample, decode_sample_n,
};
use testkit::relay::{Link, Relay};
use testkit::server::Server;

use crate::support::{Sketch, named_device, params, single_steps, tiny, tiny_path};

fn usual() -> Chain {
    Chain::new().top_k(40).top_p(0.95).temperature(1.5).dist(42)
}

fn tokens(run: &Run) -> Vec<Vec<Token>> {
    run.samples.iter().map(|row| row.iter().map(|sample| sample.as_ref().unwrap().token).collect()).collect()
}

fn three_prompts() -> Batch {
    let mut batch = Batch::new();
    batch.prompt(2, &[5, 6, 7]).prefill(3, &[4, 4]).prompt(0, &[300]).prompt(1, &[400, 401]);
    batch
}

/// Checks a run, and the state that it leaves, against single steps on a second context.
fn check(
    new: impl Fn() -> Context,
    batch: &Batch,
    chain: &Chain,
    n: usize,
    ends: &[Token],
    queueing: Queueing,
) -> Vec<Vec<Token>> {
    let (mut ctx, mut single) = (new(), new());
    let run = decode_sample_n(&mut ctx, batch, chain, n, ends).unwrap();
    assert_eq!(run.queueing, queueing);
    assert_eq!(tokens(&run), single_steps(&mut single, batch, chain, n, ends));
    for seq in 0..ctx.limits().n_seq_max {
        assert_eq!(ctx.history(seq).unwrap(), single.history(seq).unwrap());
    }
    for row in &run.samples {
        let last = row.last().unwrap().as_ref().unwrap();
        let [ours, theirs] = [&mut ctx, &mut single].map(|ctx| {
            decode_sample(ctx, Batch::new().push(last.seq, last.token), chain).unwrap().tokens().unwrap()
        });
        assert_eq!(ours, theirs);
    }
    assert_eq!(ctx.stats().replans, 0);
    tokens(&run)
}

fn several_sequences(device: &Device) {
    let new = || {
        let mut ctx = tiny(device, &usual(), params().n_seq_max(4));
        ctx.set_chain(1, Some(Chain::new().top_k(5).dist(7))).unwrap();
        ctx
    };
    // More than two queues' worth, during which attention's extent grows.
    let whole = check(new, &three_prompts(), &usual(), 140, &[], Queueing::Queued);
    assert!(whole.iter().all(|row| row.len() == 140));

    let ends = [whole[0][0], whole[1][70]];
    let cut = check(new, &three_prompts(), &usual(), 100, &ends, Queueing::Queued);
    assert!(cut[0].len() == 1 && cut[1].len() <= 71 && ends.contains(cut[1].last().unwrap()), "{cut:?}");
}

#[test]
fn several_sequences_on_the_named_device_or_the_cpu() {
    several_sequences(&named_device());
}

#[test]
fn several_sequences_over_rpc() {
    let server = Server::start();
    several_sequences(&server.devices()[0]);
}

#[test]
fn an_end_token_at_any_step() {
    let (new, mut batch) = (|| tiny(&Device::cpu(), &usual(), params()), Batch::new());
    batch.prompt(0, &[5, 6]);
    let whole = check(new, &batch, &usual(), 66, &[], Queueing::Queued).remove(0);
    for step in [0, 1, 62, 63, 64, 65] {
        let first = whole.iter().position(|&token| token == whole[step]).unwrap();
        assert_eq!(check(new, &batch, &usual(), 66, &[whole[step]], Queueing::Queued), [&whole[..=first]]);
    }
}

#[test]
fn log_probabilities_come_back_for_every_step() {
    let chain = usual().readback(Readback::default().top(Ranking::Raw, 3));
    let [mut ctx, mut single] = [(); 2].map(|()| tiny(&Device::cpu(), &chain, params()));
    let run = decode_sample_n(&mut ctx, Batch::new().push(0, 5), &chain, 10, &[]).unwrap();
    assert_eq!(run.queueing, Queueing::Queued);
    run.samples[0].iter().fold(5, |token, sample| {
        assert_eq!(*sample, decode_sample(&mut single, Batch::new().push(0, token), &chain).unwrap()[0]);
        assert_eq!(sample.as_ref().unwrap().top(Ranking::Raw).len(), 3);
        sample.as_ref().unwrap().token
    });
}

#[test]
fn what_needs_the_host_takes_single_steps() {
    for chain in [
        Chain::new().penalties(Penalties { presence: 5.0, ..Penalties::default() }).dist(1),
        Chain::new().mirostat_v2(3.0, 0.1, 1),
        usual().readback(Readback::default().distribution()),
    ] {
        let new = || tiny(&Device::cpu(), &chain, params().n_seq_max(4));
        check(new, &three_prompts(), &chain, 12, &[], Queueing::NeedsHost);
    }

    let (model, chain) = (Model::load(tiny_path()).unwrap(), usual().constrained());
    let grammars = GrammarCache::new(model.vocabulary(), 1).unwrap();
    let new = || {
        let mut ctx = tiny(&Device::cpu(), &chain, params());
        let digits = grammars.checkout(&Grammar::regex("[0-9]{40}").unwrap()).unwrap();
        ctx.set_constraint(0, Some(Box::new(digits))).unwrap();
        ctx
    };
    let tokens = check(new, Batch::new().prompt(0, &[5]), &chain, 12, &[], Queueing::NeedsHost);
    assert!(model.vocabulary().text(&tokens[0]).parse::<u64>().is_ok());
}

#[test]
fn an_engine_that_cannot_queue_takes_single_steps() {
    let model = Model::load(tiny_path()).unwrap();
    let new = || Context::new(&model, &usual(), params().n_seq_max(4)).unwrap();
    check(new, &three_prompts(), &usual(), 12, &[], Queueing::EngineCannot);

    let script = |history: &[Token], logits: &mut [f32]| logits[*history.last().unwrap() as usize + 1] = 99.0;
    let new =
        || Context::with_forward(Logits::scripted(&Device::cpu(), 64, script), &usual(), params()).unwrap();
    assert_eq!(check(new, Batch::new().push(0, 0), &usual(), 9, &[3], Queueing::EngineCannot), [[1, 2, 3]]);
}

#[test]
fn a_cache_is_full_only_if_single_steps_would_fill_it() {
    let new = |params: ContextParams| {
        let mut ctx = tiny(&Device::cpu(), &usual(), params.n_seq_max(2));
        decode_sample(&mut ctx, Batch::new().prefill(1, &[9; 50]).prefill(0, &[5]), &usual()).unwrap();
        ctx
    };
    let mut batch = Batch::new();
    batch.push(0, 6);
    let end = single_steps(&mut new(params()), &batch, &usual(), 10, &[])[0][9];
    // Thirteen cells are free.
    check(|| new(params().n_ctx(64)), &batch, &usual(), 40, &[end], Queueing::Queued);

    let mut ctx = new(params().n_ctx(64));
    assert!(matches!(decode_sample_n(&mut ctx, &batch, &usual(), 14, &[]), Err(Error::CacheFull)));
    assert_eq!(ctx.history(0).unwrap(), [5]);
    assert_eq!(tokens(&decode_sample_n(&mut ctx, &batch, &usual(), 13, &[]).unwrap())[0][9], end);
}

#[test]
fn a_failed_row_ends_its_sequence_alone() {
    let chain = usual().constrained();
    let mut ctx = tiny(&Device::cpu(), &chain, params().n_seq_max(2));
    let run =
        decode_sample_n(&mut ctx, Batch::new().push(0, 5).mask(&[0; 32]).push(1, 6), &chain, 8, &[]).unwrap();
    assert!(matches!(run.samples[0][..], [Err(_)]) && run.samples[1].iter().flatten().count() == 8);
    assert_eq!((run.queueing, ctx.history(0).unwrap()), (Queueing::Queued, &[5][..]));
}

#[test]
fn tokens_are_fed_back_even_if_the_model_asks_for_them_after_sampling() {
    let seen =
        std::sync::Arc::new(ggml_sampler::graph::Buffer::new(&Device::cpu(), "seen", [64, 1]).unwrap());
    let target = seen.clone();
    let mut model = Sketch::new(&Device::cpu(), move |pass, zeros| {
        pass.sample(zeros + pass.graph().arange(Sketch::N_VOCAB));
        pass.graph().store(&target, pass.tokens().to_tensor());
    });
    model.can_queue = true;
    let (mut ctx, mut token) = (model.start().unwrap(), [0.0]);
    for (n, expected) in [(1, 1.0), (2, 3.0)] {
        decode_sample_n(&mut ctx, Batch::new().push(0, 1), &Chain::new().greedy(), n, &[]).unwrap();
        seen.read(0, &mut token).unwrap();
        assert_eq!(token, [expected]);
    }
}

#[test]
fn a_bad_call_changes_nothing() {
    let mut ctx = tiny(&Device::cpu(), &usual(), params().n_ctx(32).n_seq_max(2));
    for (batch, n) in [
        (Batch::new().push(0, 5), 0),
        (Batch::new().push(0, 5), usize::MAX),
        (Batch::new().prompt(0, &[5, 6]), 32),
        (Batch::new().push(0, 5).push(0, 6), 2),
        (Batch::new().draft(&[0, 1], 5), 2),
        (Batch::new().push(2, 5), 2),
        (Batch::new().push(0, 1024), 2),
        (&mut Batch::new(), 2),
    ] {
        let result = decode_sample_n(&mut ctx, batch, &usual(), n, &[]);
        assert!(matches!(result, Err(Error::Invalid { .. })), "{result:?}");
        assert!(ctx.history(0).unwrap().is_empty());
    }
    decode_sample_n(&mut ctx, Batch::new().prompt(0, &[5, 6]), &usual(), 31, &[]).unwrap();
}

#[test]
fn sixteen_queued_steps_wait_for_one_reply() {
    /// Each reply starts with its length, as a `u64`.
    const HEADER: u64 = 8;
    let server = Server::start();
    let relay = Relay::start(server.address);
    let mut ctx = tiny(&Device::rpc(&relay.endpoint()).unwrap()[0], &usual(), params());
    let mut batch = Batch::new();
    batch.push(0, 5);
    // ggml asks the server about each new shape of some operators, once.
    decode_sample(&mut ctx, &batch, &usual()).unwrap();
    relay.set_link(Link { delay: Duration::from_millis(10), ..Link::default() });

    let mut count_replies = |steps: &dyn Fn(&mut Context) -> Vec<Vec<Token>>| {
        ctx.clear(0).unwrap();
        relay.take_traffic();
        let tokens = steps(&mut ctx);
        let headers = relay.take_traffic().to_client - 16 * size_of::<f32>() as u64;
        assert_eq!(headers % HEADER, 0);
        (headers / HEADER, tokens)
    };
    let single = count_replies(&|ctx| single_steps(ctx, &batch, &usual(), 16, &[]));
    let queued = count_replies(&|ctx| tokens(&decode_sample_n(ctx, &batch, &usual(), 16, &[]).unwrap()));
    assert_eq!((single.0, queued.0), (16, 1));
    assert_eq!(single.1, queued.1);
}

#[test]
fn a_shortlist_takes_single_steps() {
    let new = || tiny(&Device::cpu(), &usual(), params().n_seq_max(4).form(Form::Shortlist));
    check(new, &three_prompts(), &usual(), 8, &[], Queueing::EngineCannot);
}
