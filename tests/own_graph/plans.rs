//! Memory is planned once, whatever the batches are.

use std::process::Command;

use ggml_sampler::{Batch, Chain, Device, Form, Layout, Role, Token, decode_sample};
use testkit::server::Server;
use testkit::uniform;

use crate::support::{Sketch, named_device, params, tiny};

/// Makes ggml's scheduler abort on any re-plan of its own, which the context would not count.
const STRICT: &str = "GGML_SCHED_DEBUG_REALLOC";

/// Runs the calling test again in a process that has `STRICT` set, and `body` only there.
fn strictly(body: impl FnOnce()) {
    if std::env::var_os(STRICT).is_some() {
        return body();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--exact", std::thread::current().name().unwrap()]).env(STRICT, "2").output();
    let output = output.unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// The tokens of 200 batches that vary in sequences, length, outputs, trees, masks and values.
fn mixed_batches(device: &Device, form: Form) -> Vec<Token> {
    let chains = [
        Chain::new().top_k(40).top_p(0.9).temperature(0.8).dist(1),
        Chain::new().top_k(3).dist(2),
        Chain::new().min_p(0.1).temperature(0.0).dist(3),
    ]
    .map(Chain::constrained);
    let params = params().n_ctx(1024).n_seq_max(4).n_sampling_outputs_max(16).form(form);
    let mut ctx = tiny(device, Layout::covering(&chains), params);
    let (mut state, mut tokens, mut longest) = (7, Vec::new(), 0);
    let mut below = |n: usize| (uniform(&mut state) * n as f32) as usize;
    let mut widths = [false; 17];
    for _ in 0..200 {
        let mut batch = Batch::new();
        if below(5) == 0 {
            ctx.fork(0, 1).unwrap();
            batch.add(below(1024) as Token, &[0, 1], Role::Output, true);
        }
        for seq in 0..=below(4) {
            ctx.set_chain(seq, chains.get(below(4)).cloned()).unwrap();
            let new: Vec<_> = (0..=below(14)).map(|_| below(1024) as Token).collect();
            match below(4) {
                0 => batch.prefill(seq, &new),
                1 => batch.prompt(seq, &new),
                2 => batch.push(seq, new[0]).mask(&[0x5555_5555; 32]),
                _ => new.iter().take(3).fold(&mut batch, |batch, &token| batch.draft(&[seq], token)),
            };
        }
        tokens.extend(decode_sample(&mut ctx, &batch, &chains[0]).unwrap().tokens().unwrap());
        widths[batch.n_outputs()] = true;
        longest = longest.max((1..4).map(|seq| ctx.history(seq).unwrap().len()).sum());
        for seq in 0..4 {
            if ctx.history(seq).unwrap().len() > 180 {
                ctx.truncate(seq, below(100)).unwrap();
            }
        }
    }
    assert!(widths[..8] == [true; 8] && longest > 256, "the batches were too much alike");
    assert_eq!((ctx.stats().forward_passes, ctx.stats().replans), (200, 0));
    tokens
}

/// Backends round differently, which moves a token now and then.
fn assert_mostly_as_on_the_cpu(tokens: &[Token]) {
    let expected = mixed_batches(&Device::cpu(), Form::Auto);
    let n_equal = tokens.iter().zip(&expected).filter(|(a, b)| a == b).count();
    assert!(n_equal * 100 >= expected.len() * 95, "{n_equal} of {}", expected.len());
}

#[test]
fn no_replan_on_the_named_device_or_the_cpu() {
    strictly(|| {
        for form in [Form::Device, Form::Shortlist] {
            assert_mostly_as_on_the_cpu(&mixed_batches(&named_device(), form));
        }
    });
}

#[test]
fn no_replan_over_rpc() {
    strictly(|| {
        let server = Server::start();
        assert_mostly_as_on_the_cpu(&mixed_batches(&server.devices()[0], Form::Auto));
    });
}

#[test]
fn a_graph_with_other_nodes_runs_and_is_counted() {
    let model = Sketch::new(&Device::cpu(), |pass, zeros| {
        let rising = zeros + pass.graph().arange(Sketch::N_VOCAB);
        pass.sample(if pass.n_tokens() == 1 { -rising } else { rising });
    });
    let (mut ctx, chain) = (model.start().unwrap(), Chain::new().greedy());
    for (prompt, token, replans) in [(&[0, 0][..], 3, 0), (&[0], 0, 1), (&[0], 0, 1), (&[0, 0], 3, 2)] {
        let outputs = decode_sample(&mut ctx, Batch::new().prompt(0, prompt), &chain).unwrap();
        assert_eq!((outputs.token(0).unwrap(), ctx.stats().replans), (token, replans));
    }
}

#[test]
fn an_operand_that_only_a_smaller_step_repeats_is_not_overwritten() {
    let sums = std::sync::Arc::new(ggml_sampler::graph::Buffer::new(&Device::cpu(), "sums", [2, 8]).unwrap());
    let target = sums.clone();
    let model = Sketch::new(&Device::cpu(), move |pass, zeros| {
        let x = pass.tokens().to_tensor().repeat([2, pass.n_tokens()]);
        pass.graph().store(&target, (x + x.select_rows(pass.outputs())) * x);
        pass.sample(zeros);
    });
    let (chain, params) = (Chain::new().greedy(), params().n_batch(3).n_sampling_outputs_max(3).threads(1));
    let mut ctx = ggml_sampler::Context::with_forward(model, &chain, params).unwrap();
    decode_sample(&mut ctx, Batch::new().prompt(0, &[1, 2, 3]), &chain).unwrap();
    let mut values = [0.0; 6];
    sums.read(0, &mut values).unwrap();
    assert_eq!(values, [4.0, 4.0, 10.0, 10.0, 18.0, 18.0]);
}

#[test]
fn a_new_layout_keeps_the_cache_and_is_no_replan() {
    let (greedy, other) = (Chain::new().greedy(), Chain::new().top_k(1).dist(0));
    let mut tokens = Vec::new();
    for chain in [&greedy, &other] {
        let mut ctx = tiny(&Device::cpu(), &greedy, params());
        decode_sample(&mut ctx, Batch::new().prompt(0, &[5, 6, 7]), &greedy).unwrap();
        ctx.set_layout(chain).unwrap();
        tokens.push(decode_sample(&mut ctx, Batch::new().push(0, 8), chain).unwrap().token(0).unwrap());
        assert_eq!(ctx.stats().replans, 0);
    }
    assert_eq!(tokens[0], tokens[1]);
}
