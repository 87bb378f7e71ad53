//! Queued steps beside single ones, on an RPC device behind a relay that adds 10 ms each way.

use std::path::Path;
use std::time::{Duration, Instant};

use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Result, decode_sample_n};
use testkit::llama;
use testkit::relay::{Link, Relay};
use testkit::server;
use testkit::{Arch, Quant, Size, Tiny};

const STEPS: usize = 16;
const ROUNDS: usize = 9;
const DELAY: Duration = Duration::from_millis(10);

fn main() -> Result<()> {
    server::serve_if_child();
    let server = server::Server::start_with(2, 1);
    let relay = Relay::start(server.address);
    let device = Device::rpc(&relay.endpoint())?.remove(0);

    println!("{STEPS} steps, {DELAY:?} each way, median of {ROUNDS}");
    println!("{:<20} {:>10} {:>10} {:>9}", "model", "single ms", "queued ms", "speed-up");
    compare("two tiny layers", &Tiny::new(Arch::Dense).path(), &device, &relay)?;
    compare("SmolLM2-135M Q8_0", &testkit::smollm2(Size::M135, Quant::Q8_0), &device, &relay)
}

fn compare(name: &str, path: &Path, device: &Device, relay: &Relay) -> Result<()> {
    let chain = Chain::new().top_k(40).max_top_k(40).temperature(0.8).dist(42);
    let params = ContextParams::default().n_ctx(256).n_batch(16).threads(1);
    let mut ctx = Context::with_forward(llama::Llama::load(path, device, None)?, &chain, params)?;
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..=ROUNDS {
        let mut tokens = [Vec::new(), Vec::new()];
        for side in [round % 2, 1 - round % 2] {
            ctx.clear(0)?;
            let (start, tokens) = (Instant::now(), &mut tokens[side]);
            while tokens.len() < STEPS {
                let last = tokens.last().copied().unwrap_or(100);
                let mut run =
                    decode_sample_n(&mut ctx, Batch::new().push(0, last), &chain, [1, STEPS][side], &[])?;
                for sample in run.samples.remove(0) {
                    tokens.push(sample?.token);
                }
            }
            // The first round warms up.
            times[side].extend((round > 0).then(|| start.elapsed().as_secs_f64() * 1e3));
        }
        assert_eq!(tokens[0], tokens[1]);
        relay.set_link(Link { delay: DELAY, ..Link::default() });
    }
    relay.set_link(Link::default());

    let [single, queued] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    println!("{name:<20} {single:>10.1} {queued:>10.1} {:>9.2}", single / queued);
    Ok(())
}
