//! Serving, on SmolLM2-135M: `cargo bench --bench serving [-- --peers | --load] [--quick] [MODEL.gguf]`.
//!
//! `--peers` compares with stock llama.cpp. Each way takes its turn in every round, and medians are reported.
//!
//! - The time to a request's first token, when every request brings its own parameters.
//! - Tokens per second from an RPC server, over a link that a relay limits to 100 Mbit/s.
//!
//! `--load` shows what one request can do to the others, and how the generator's own work grows.
//!
//! Without either, both run. No threadpool polls.

mod growth;
mod neighbours;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Model, ModelParams, Result, Token, decode_sample,
};
use testkit::relay::{Link, Relay};
use testkit::server;
use testkit::server::Server;
use testkit::stock;
use testkit::stock::{Sampler, Stock};

const N_CTX: usize = 4096;
const PROMPT: &str = "Write a long story about a lighthouse keeper.";

fn main() -> Result<()> {
    server::serve_if_child();
    let has = |flag| std::env::args().any(|argument| argument == flag);
    let path = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).map(PathBuf::from);
    let path = path.unwrap_or_else(|| testkit::smollm2(testkit::Size::M135, testkit::Quant::Q8_0));
    let threads = std::thread::available_parallelism().map_or(1, |n| n.get().min(8));
    println!("{}, {threads} threads", path.file_name().unwrap_or_default().display());
    let local = Model::load(&path)?;
    if has("--load") || !has("--peers") {
        neighbours::run(&local, threads)?;
        growth::run()?;
    }
    if has("--peers") || !has("--load") {
        peers(&path, &local, threads, has("--quick"))?;
    }
    Ok(())
}

fn peers(path: &Path, local: &Model, threads: usize, quick: bool) -> Result<()> {
    println!("\nFirst token of a request with new parameters, in ms\n");
    println!("| Device | Slots | ggml-sampler | llama_set_sampler | llama.cpp on the host |");
    println!("|---|---|---|---|---|");
    let n_requests = if quick { 3 } else { 41 };
    let name = local.devices().last().map_or("CPU", Device::name);
    for n_slots in [1, 8] {
        first_token(name, local, n_slots, threads, n_requests)?;
    }
    let server = Server::start_with(threads, 1);
    let remote = Model::load_with(path, ModelParams::default().devices(server.devices()))?;
    for n_slots in [1, 8] {
        first_token("RPC, loopback", &remote, n_slots, 1, n_requests)?;
    }
    drop(remote);

    println!("\nOne sequence on an RPC server\n");
    println!("| Link | Sampling | Tokens/s | Bytes back per token | Bytes out per token |");
    println!("|---|---|---|---|---|");
    slow_link(path, &server, if quick { (1, 8) } else { (5, 48) })
}

fn chain(temperature: f32, seed: u32) -> Chain {
    Chain::new().top_k(40).top_p(0.95).min_p(0.05).temperature(temperature).max_top_k(64).dist(seed.into())
}

/// The three ways to sample, on one model.
struct Ways {
    ours: Context,
    in_graph: Stock,
    on_host: Stock,
    host_sampler: Sampler,
    chain: Chain,
    batch: Batch,
}

#[derive(Clone, Copy)]
enum Way {
    Ours,
    InGraph,
    OnHost,
}

impl Way {
    const ALL: [Self; 3] = [Self::Ours, Self::InGraph, Self::OnHost];

    fn name(self) -> &'static str {
        ["ggml-sampler", "llama.cpp in its graph", "llama.cpp on the host"][self as usize]
    }
}

impl Ways {
    fn new(model: &Model, n_slots: usize, threads: usize) -> Result<Self> {
        let params = ContextParams::default().n_ctx(N_CTX).n_seq_max(n_slots).threads(threads).poll(false);
        let stock = || Stock::new(model, stock::params(N_CTX as u32, n_slots as u32, threads as i32));
        let ours = Context::new(model, &chain(0.8, 0), params)?;
        Ok(Self {
            ours,
            in_graph: stock(),
            on_host: stock(),
            host_sampler: Sampler::greedy(),
            chain: chain(0.8, 0),
            batch: Batch::new(),
        })
    }

    /// Starts a request with parameters of its own in an emptied slot, and returns its first token.
    fn start(&mut self, way: Way, slot: usize, prompt: &[Token], seed: u32) -> Result<Token> {
        let temperature = 0.7 + 0.01 * (seed % 20) as f32;
        match way {
            Way::Ours => {
                self.ours.clear(slot)?;
                self.chain = chain(temperature, seed);
            }
            Way::InGraph => {
                self.in_graph.clear(slot);
                self.in_graph.set_sampler(slot, Sampler::usual(temperature, seed));
            }
            Way::OnHost => {
                self.on_host.clear(slot);
                self.host_sampler = Sampler::usual(temperature, seed);
            }
        }
        self.next(way, slot, prompt)
    }

    fn next(&mut self, way: Way, slot: usize, tokens: &[Token]) -> Result<Token> {
        Ok(match way {
            Way::Ours => decode_sample(&mut self.ours, self.batch.clear().prompt(slot, tokens), &self.chain)?
                .token(0)?,
            Way::InGraph => {
                self.in_graph.decode(slot, tokens, 1);
                self.in_graph.sampled()
            }
            Way::OnHost => {
                self.on_host.decode(slot, tokens, 1);
                self.on_host.sample(&mut self.host_sampler)
            }
        })
    }
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

fn first_token(device: &str, model: &Model, n_slots: usize, threads: usize, n_requests: usize) -> Result<()> {
    let mut ways = Ways::new(model, n_slots, threads)?;
    let prompt = model.tokenize(PROMPT)?;
    let mut times = Way::ALL.map(|_| Vec::new());
    // The first request in each slot is a warm-up.
    for request in 0..n_slots + n_requests {
        for way in Way::ALL {
            let start = Instant::now();
            ways.start(way, request % n_slots, &prompt, request as u32)?;
            times[way as usize].extend((request >= n_slots).then(|| start.elapsed()));
        }
    }
    let [ours, in_graph, on_host] = times.map(|times| 1e3 * median(times));
    println!("| {device} | {n_slots} | {ours:.1} | {in_graph:.1} | {on_host:.1} |");
    Ok(())
}

fn slow_link(path: &Path, server: &Server, (n_rounds, n_tokens): (u32, u32)) -> Result<()> {
    let relay = Relay::start(server.address);
    let model = Model::load_with(path, ModelParams::default().devices(Device::rpc(&relay.endpoint())?))?;
    let mut ways = Ways::new(&model, 1, 1)?;
    let prompt = model.tokenize(PROMPT)?;

    for (name, bits_per_second) in [("unlimited", None), ("100 Mbit/s", Some(100e6))] {
        relay.set_link(Link { bits_per_second, ..Link::default() });
        let mut times = Way::ALL.map(|_| Vec::new());
        let mut traffic = Way::ALL.map(|_| relay.take_traffic());
        for round in 0..n_rounds {
            for way in Way::ALL {
                // The second token sends the graph that the rest reuse.
                let first = ways.start(way, 0, &prompt, round)?;
                let mut token = ways.next(way, 0, &[first])?;
                relay.take_traffic();
                let start = Instant::now();
                for _ in 0..n_tokens {
                    token = ways.next(way, 0, &[token])?;
                }
                times[way as usize].push(start.elapsed() / n_tokens);
                traffic[way as usize] = relay.take_traffic();
            }
        }
        for ((way, times), traffic) in Way::ALL.into_iter().zip(times).zip(traffic) {
            let [back, out] = [traffic.to_client, traffic.to_server].map(|bytes| bytes / u64::from(n_tokens));
            println!("| {name} | {} | {:.1} | {back} | {out} |", way.name(), 1.0 / median(times));
        }
    }
    Ok(())
}
