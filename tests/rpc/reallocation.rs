//! ggml's own check that a graph never outgrows its reserved plan.
//!
//! Under `GGML_SCHED_DEBUG_REALLOC=2` the scheduler aborts instead of planning again, so each test runs
//! in a process of its own. The check is blind on the CPU alone. The device is a remote one, or the
//! local one that `GGML_SAMPLER_TEST_DEVICE` names.

use std::process::{Command, Output};
use std::{env, thread};

use ggml_sampler::generate::{Finish, Generator, Request};
use ggml_sampler::{Context, Device, Error, Form, Screen, Token, Unscreened};
use testkit::server::Server;
use testkit::stock::{self, Sampler, Stock};
use testkit::workload::{self, Workload};
use testkit::{Arch, Tiny};

use crate::load;

const DEVICE: &str = "GGML_SAMPLER_TEST_DEVICE";
/// Set in a test's own process.
const CHILD: &str = "GGML_SAMPLER_TEST_CHILD";

/// Runs the current test again in a process of its own. There, it runs `body` and returns `None`.
fn in_child(body: impl FnOnce(Vec<Device>)) -> Option<Output> {
    if env::var_os(CHILD).is_some() {
        match env::var(DEVICE) {
            Ok(name) => {
                let device = Device::by_name(&name).unwrap();
                assert!(!device.is_cpu(), "the check is blind on the CPU");
                body(vec![device]);
            }
            Err(_) => {
                let server = Server::start();
                body(server.devices());
            }
        }
        return None;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    Some(
        command
            .envs([(CHILD, "1"), ("GGML_NO_BACKTRACE", "1"), ("GGML_SCHED_DEBUG_REALLOC", "2")])
            .output()
            .unwrap(),
    )
}

fn assert_passed(output: &Output) {
    let passed = output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(passed, "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
}

pub fn never_reallocates(body: impl FnOnce(Vec<Device>)) {
    in_child(body).inspect(assert_passed);
}

#[test]
fn the_check_fires_on_llama_cpps_own_samplers() {
    let output = in_child(|devices| {
        let model = load(&Tiny::new(Arch::Dense).path(), devices);
        let mut params = stock::params(256, 1, 1);
        (params.n_outputs_max, params.n_outputs_max_per_seq) = (4, 4);
        // The same batches pass without a sampler.
        for with_sampler in [false, true] {
            let mut stock = Stock::new(&model, params);
            if with_sampler {
                eprintln!("with a sampler");
                stock.set_sampler(0, Sampler::usual(0.8, 0));
            }
            (1..=4).for_each(|n_outputs| stock.decode(0, &[5, 6, 7, 8], n_outputs));
        }
    });
    let Some(output) = output else { return };
    let log = String::from_utf8_lossy(&output.stderr);
    let fired = log
        .split_once("with a sampler")
        .is_some_and(|(_, rest)| rest.contains("unexpected graph reallocation"));
    assert!(fired && !output.status.success(), "{log}");
}

fn mixed_batches(ctx: Context, n: usize) {
    let mut work = Workload::new(ctx, 2);
    let n_rows: usize = (0..n).map(|_| work.step().len()).sum();
    let counts = work.counts;
    assert!(n_rows > n && counts.without_outputs > 0 && counts.long_prompts > 0, "{counts:?}");
    assert_eq!(counts.trees > 0, work.ctx.limits().can_branch);
}

fn mixed_batches_on(arch: Arch) {
    never_reallocates(|devices| {
        let model = load(&Tiny::new(arch).path(), devices);
        mixed_batches(Context::new(&model, &workload::chain(0), workload::params()).unwrap(), 200);
    });
}

#[test]
fn dense() {
    mixed_batches_on(Arch::Dense);
}

/// Wide enough for both levels of a sieve, and for some tokens beyond them.
const WIDE: usize = 17_000;

#[test]
fn a_wide_vocabulary_in_each_form() {
    never_reallocates(|devices| {
        let model = load(&Tiny::new(Arch::Dense).n_vocab(WIDE).path(), devices);
        for form in [Form::Device, Form::Shortlist] {
            let ctx = Context::new(&model, &workload::chain(0), workload::params().form(form)).unwrap();
            assert_eq!(ctx.form(), form);
            mixed_batches(ctx, 60);
        }
    });
}

#[test]
fn auto_keeps_the_chain_on_a_remote_device() {
    never_reallocates(|devices| {
        let expected = if devices[0].is_remote() { Form::Device } else { Form::Shortlist };
        let (model, chain) =
            (load(&Tiny::new(Arch::Dense).path(), devices), ggml_sampler::Chain::new().top_p(0.9).dist(0));
        assert_eq!(Context::new(&model, &chain, workload::params()).unwrap().form(), expected);
    });
}

#[test]
fn a_model_with_a_device_is_not_screened() {
    never_reallocates(|devices| {
        let (model, chain) =
            (load(&Tiny::new(Arch::Dense).path(), devices), ggml_sampler::Chain::new().greedy());
        let new =
            |screen| Context::new(&model, &chain, ggml_sampler::ContextParams::default().screen(screen));
        assert!(matches!(new(Screen::On), Err(Error::Unscreened(Unscreened::Device))));
        assert_eq!(new(Screen::Auto).unwrap().screening(), Err(Unscreened::Device));
    });
}

#[test]
fn sampling_follows_an_output_layer_that_is_on_the_cpu() {
    never_reallocates(|devices| {
        // With a remote device there is never a kernel, whose address the scheduler could send away.
        let expected = if devices[0].is_remote() { Form::Device } else { Form::Kernel };
        let params = ggml_sampler::ModelParams::default().devices(devices);
        let model = crate::load_with(
            &Tiny::new(Arch::Dense).path(),
            params.override_tensor("^(output|token_embd).weight", Device::cpu()),
        );
        let mut ctx = Context::new(&model, &ggml_sampler::Chain::new().greedy(), workload::params()).unwrap();
        assert_eq!(ctx.form(), expected);
        ctx.set_layout(&workload::chain(0)).unwrap();
        assert_eq!(ctx.form(), expected);
        mixed_batches(ctx, 60);
    });
}

#[test]
fn sliding_window() {
    mixed_batches_on(Arch::SlidingWindow);
}

#[test]
fn mixture_of_experts() {
    mixed_batches_on(Arch::MixtureOfExperts);
}

#[test]
fn recurrent() {
    mixed_batches_on(Arch::Mamba);
}

#[test]
fn hybrid() {
    mixed_batches_on(Arch::Hybrid);
}

#[test]
fn a_new_layout_reserves_once() {
    never_reallocates(|devices| {
        let model = load(&Tiny::new(Arch::Dense).path(), devices);
        let mut ctx = Context::new(&model, &ggml_sampler::Chain::new().greedy(), workload::params()).unwrap();
        ctx.set_layout(&workload::chain(0)).unwrap();
        mixed_batches(ctx, 50);
    });
}

#[test]
fn sampling_adds_no_split() {
    // The child prints llama.cpp's log on standard error, where each context reports its splits.
    let output = in_child(|devices| {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let params = ggml_sampler::ModelParams::default().devices(devices);
        let model = ggml_sampler::Model::load_with(Tiny::new(Arch::Dense).path(), params).unwrap();
        Stock::new(&model, stock::params(2048, 4, 1));
        Context::new(&model, &workload::chain(0), workload::params()).unwrap();
    });
    let Some(output) = output.inspect(assert_passed) else { return };
    let log = String::from_utf8_lossy(&output.stderr);
    let splits: Vec<_> =
        log.lines().filter_map(|line| Some(line.split_once("splits = ")?.1.split_once(',')?.0)).collect();
    assert!(splits.len() == 2 && splits[0] == splits[1], "{splits:?}");
}

/// Submits `n` requests a few at a time, and returns how each sample finished.
fn serve(generator: &mut Generator, n: usize, mut request: impl FnMut(usize) -> Request) -> Vec<Finish> {
    let (mut waiting, mut finishes) = (0..n, Vec::new());
    while !(waiting.is_empty() && generator.is_idle()) {
        if generator.n_queued() == 0 {
            waiting.by_ref().take(2).for_each(|index| _ = generator.submit(request(index)).unwrap());
        }
        finishes.extend(generator.step().into_iter().filter_map(|event| event.unwrap().finish));
    }
    finishes
}

fn prompt(index: usize) -> Vec<Token> {
    (0..1 + index * 13 % 50).map(|position| (3 + (index % 5 + 1) * position) as Token).collect()
}

#[test]
fn a_thousand_requests_with_different_parameters() {
    never_reallocates(|devices| {
        let model = load(&Tiny::new(Arch::Dense).path(), devices);
        let params = workload::params().n_seq_max(8).n_sampling_outputs_max(8);
        let mut generator = Generator::new(Context::new(&model, &workload::chain(0), params).unwrap());
        let finishes = serve(&mut generator, 1000, |index| {
            let chain =
                if index % 7 == 0 { crate::usual(index as u64) } else { workload::chain(index as u64) };
            Request::new(prompt(index), chain).max_tokens(1 + index % 5).n(if index % 10 == 0 {
                2
            } else {
                1
            })
        });
        assert_eq!(finishes.len(), 1100);
    });
}

#[test]
fn speculation_with_trees_penalties_and_a_grammar() {
    speculate(Form::Device, 1024, 12);
}

#[test]
fn the_same_on_a_wide_vocabulary() {
    speculate(Form::Device, WIDE, 4);
}

#[test]
fn the_same_with_a_shortlist() {
    speculate(Form::Shortlist, WIDE, 4);
}

fn speculate(form: Form, n_vocab: usize, n_requests: usize) {
    use ggml_sampler::constraint::{Grammar, GrammarCache};
    use ggml_sampler::generate::{ModelDrafter, Speculation};

    never_reallocates(|devices| {
        let target = load(&Tiny::new(Arch::Dense).n_vocab(n_vocab).path(), devices.clone());
        // The same embeddings and first layer make a draft that is sometimes right.
        let draft = load(&Tiny::new(Arch::Dense).n_vocab(n_vocab).size(64, 1).path(), devices);
        let speculation = Speculation::default().max_tokens(6).branches(3).fixed(true);
        let chain = |seed| workload::chain(seed).constrained();
        let params = workload::params().n_ctx(1024).form(form);
        let target_ctx =
            Context::new(&target, &chain(0), speculation.target_params(params.clone(), 2)).unwrap();
        let draft_ctx =
            Context::new(&draft, speculation.draft_layout(&chain(0)), speculation.draft_params(params, 2));
        let drafter = ModelDrafter::new(draft_ctx.unwrap());
        let mut generator = Generator::speculative(target_ctx, drafter, speculation).unwrap();

        let grammars = GrammarCache::new(target.vocabulary(), 1).unwrap();
        let grammar = Grammar::regex(r"(\[[a-m ]{4,20}\], )+").unwrap();
        let mut n_trees = 0;
        for index in 0..n_requests {
            let request = Request::new(prompt(index), chain(index as u64)).max_tokens(30);
            generator.submit(request.constraint(grammars.checkout(&grammar).unwrap())).unwrap();
        }
        let (mut drafted, mut accepted) = (0, 0);
        while !generator.is_idle() {
            for event in generator.step().into_iter().map(Result::unwrap) {
                n_trees += usize::from(event.draft.iter().filter(|node| node.parent.is_none()).count() > 1);
                if let Some(Finish { stats, .. }) = event.finish {
                    (drafted, accepted) = (drafted + stats.drafted, accepted + stats.accepted);
                }
            }
        }
        assert!(
            n_trees > 0 && 0 < accepted && accepted < drafted,
            "{n_trees} trees, {accepted} of {drafted}"
        );
    });
}
