//! A faulty model gets an error or a panic. An abort would end this program.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ggml_sampler::graph::{Buffer, Tensor, Weights};
use ggml_sampler::{Batch, Chain, Context, Device, Error, Pass, Result, Token, decode_sample};
use testkit::server::Server;

use crate::support::Sketch;

fn sketch(build: impl for<'g> Fn(&Pass<'g>, Tensor<'g>) + Send + 'static) -> Sketch {
    Sketch::new(&Device::cpu(), build)
}

#[track_caller]
fn assert_refused(model: Sketch, reason: &str) {
    match model.start() {
        Err(Error::Graph(text)) => assert!(text.contains(reason), "{text}"),
        other => panic!("{other:?}"),
    }
}

fn step(ctx: &mut Context, prompt: &[Token]) -> Result<Token> {
    decode_sample(ctx, Batch::new().prompt(0, prompt), &Chain::new().greedy())?.token(0)
}

#[test]
fn more_nodes_than_declared() {
    // The zeros are one node. The inputs and the samplers do not count, in whatever order they come.
    let model = |before: usize, after: usize| {
        let mut model = sketch(move |pass, zeros| {
            let _ = (pass.tokens(), pass.positions());
            pass.sample((0..before).fold(zeros, |x, _| x + 1.0));
            let _ = (pass.outputs(), (0..after).fold(zeros, |x, _| x + 1.0));
        });
        (model.n_nodes, model.can_queue) = (10, true);
        model
    };
    for (before, after) in [(9, 0), (4, 5), (0, 9)] {
        step(&mut model(before, after).start().unwrap(), &[0]).unwrap();
        assert_refused(model(before + 1, after), "more nodes than were declared");
        assert_refused(model(before, after + 100_000), "more nodes than were declared");
    }
}

#[test]
fn a_node_count_out_of_range() {
    for n_nodes in [0, (1 << 15) + 1, usize::MAX] {
        let mut model = sketch(|pass, zeros| _ = pass.sample(zeros));
        model.n_nodes = n_nodes;
        assert!(matches!(model.start(), Err(Error::Invalid { .. })));
    }
}

#[test]
fn the_longest_chain_of_nodes_fits_a_small_stack() {
    let mut model = sketch(|pass, zeros| _ = pass.sample((1..1 << 15).fold(zeros, |x, _| x + 1.0)));
    model.n_nodes = 1 << 15;
    let thread = std::thread::Builder::new().stack_size(1 << 20);
    thread.spawn(|| step(&mut model.start().unwrap(), &[0]).unwrap()).unwrap().join().unwrap();
}

#[test]
fn logits_of_the_wrong_shape() {
    assert_refused(sketch(|pass, zeros| _ = pass.sample(zeros.pad(5))), "the logits are [5, 2, 1, 1]");
    assert_refused(sketch(|pass, zeros| _ = pass.sample(zeros.slice(0..3))), "the logits are [3, 2, 1, 1]");
    assert_refused(sketch(|pass, zeros| _ = pass.sample(zeros.reshape([4, 1, 2]))), "the logits are");
    assert_refused(sketch(|pass, _| _ = pass.sample(pass.graph().arange(4))), "for 2 outputs");
}

#[test]
fn a_broken_contract() {
    assert_refused(sketch(|_, _| ()), "never calls Pass::sample");
    assert_refused(sketch(|pass, zeros| _ = [pass.sample(zeros), pass.sample(zeros)]), "twice");
    assert_refused(sketch(|_, _| panic!("the model's own")), "the model's own");

    let mut model = sketch(|pass, zeros| _ = pass.sample(zeros));
    model.can_queue = true;
    assert_refused(model, "must use Pass::tokens");
}

#[test]
fn memory_of_another_context_or_device() {
    let shared = Arc::new(Buffer::new(&Device::cpu(), "shared", [4, 2]).unwrap());
    let model = || {
        let shared = shared.clone();
        sketch(move |pass, _| _ = pass.sample(pass.graph().load(&shared, [4, pass.n_outputs()])))
    };
    let first = model().start().unwrap();
    assert_refused(model(), "belongs to another context");
    drop(first);
    model().start().unwrap();

    let server = Server::start();
    let remote = Weights::new(&server.devices()[0], "remote", 4, &[0.0; 16]).unwrap();
    assert_refused(sketch(move |pass, zeros| _ = pass.sample(zeros.linear(&remote))), "in a graph for CPU");
}

#[test]
fn a_fault_in_one_step_leaves_the_context_usable() {
    let mut model = sketch(|pass, zeros| match pass.n_tokens() {
        2 => panic!("in build"),
        3 => _ = pass.sample(zeros.pad(5)),
        4 => _ = pass.sample((0..100).fold(zeros, |x, _| x + 1.0)),
        _ => _ = pass.sample(zeros + pass.graph().arange(4)),
    });
    model.on_write = |step| match step.n_tokens() {
        5 => panic!("in write"),
        6 => Err(Error::Unsupported("in write")),
        _ => Ok(0),
    };
    let mut ctx = model.start().unwrap();
    for len in 2..=6 {
        let result = catch_unwind(AssertUnwindSafe(|| step(&mut ctx, &vec![1; len])));
        assert!(matches!((len, result), (2..=4, Ok(Err(Error::Graph(_)))) | (5, Err(_)) | (6, Ok(Err(_)))));
        assert_eq!(step(&mut ctx, &[0]).unwrap(), 3);
        assert_eq!(ctx.history(0).unwrap(), vec![0; len - 1]);
    }
    assert_eq!(ctx.stats().replans, 0);
}
