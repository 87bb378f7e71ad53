//! Whole decode steps, forward pass included, beside llama.cpp's host and backend sampling.
//!
//! `cargo bench --bench decode -- --device CUDA0`
//!
//! The generated model is small and its vocabulary is wide, so sampling is a larger share of its
//! step than of a real model's. The time saved per step carries over; the ratio does not.

#[path = "../tests/common/stock.rs"]
mod stock;
#[allow(dead_code)]
#[path = "../tests/common/tiny.rs"]
mod tiny;

use std::error::Error;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Model, ModelParams, Token, decode_sample};
use stock::{Sampler, Stock};
use tiny::{Arch, Tiny};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Decodes one token in each sequence, and replaces it by the next.
type Step = Box<dyn FnMut(&mut [Token]) -> Result<()>>;

const TEMPERATURE: f32 = 0.8;
const WARM_UP_STEPS: usize = 4;

#[derive(Parser)]
struct Options {
    /// The device that holds the model.
    #[arg(long, default_value = "CPU")]
    device: String,
    /// A GGUF, in place of the generated model of 151,936 tokens, width 256 and 4 layers.
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// Timed steps.
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    steps: u16,
    /// CPU threads. By default, one for each processor.
    #[arg(short, long)]
    threads: Option<usize>,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Setup {
    model: Model,
    n_seqs: usize,
    n_ctx: usize,
    threads: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ggml_sampler::graph::log_to_tracing();
    let device = Device::by_name(&options.device)?;
    let threads = options.threads.unwrap_or(std::thread::available_parallelism()?.get());
    let generated = tempfile::NamedTempFile::new()?;
    let path = options.model.unwrap_or_else(|| {
        Tiny::new(Arch::Dense).n_vocab(151_936).size(256, 4).write(generated.path());
        generated.path().to_owned()
    });
    let model = Model::load_with(path, ModelParams::default().devices([device.clone()]))?;

    let n_steps = usize::from(options.steps);
    println!("{device}, {threads} threads, {} tokens", model.vocabulary().n_tokens());
    println!("Top-k 40, top-p 0.95, min-p 0.05, temperature {TEMPERATURE}; median µs of {n_steps} steps\n");
    println!(
        "| Sequences | ggml-sampler | llama.cpp, host | llama.cpp, backend | Saved against the faster |"
    );
    println!("|--:|--:|--:|--:|--:|");
    for n_seqs in [1, 8, 32] {
        let setup =
            Setup { model: model.clone(), n_seqs, n_ctx: n_seqs * (WARM_UP_STEPS + n_steps), threads };
        let steps = [setup.ours()?, setup.llama_host(), setup.llama_backend()];
        let [ours, host, backend] = race(steps, n_seqs, options.steps)?.map(|time| time.as_secs_f64() * 1e6);
        println!("| {n_seqs} | {ours:.0} | {host:.0} | {backend:.0} | {:.0} |", host.min(backend) - ours);
    }
    Ok(())
}

/// Each contender's median step. They take turns, so that a change in the machine's load hits all.
fn race<const N: usize>(steps: [Step; N], n_seqs: usize, n_steps: u16) -> Result<[Duration; N]> {
    let mut contenders = steps.map(|step| (step, Vec::from_iter((100..).take(n_seqs)), Vec::new()));
    for (step, tokens, _) in &mut contenders {
        (0..WARM_UP_STEPS).try_for_each(|_| step(tokens))?;
    }
    for _ in 0..n_steps {
        for (step, tokens, times) in &mut contenders {
            let start = Instant::now();
            step(tokens)?;
            times.push(start.elapsed());
        }
    }
    Ok(contenders.map(|(_, _, mut times)| {
        times.sort();
        times[times.len() / 2]
    }))
}

impl Setup {
    fn ours(&self) -> Result<Step> {
        // llama.cpp's graph is built for its k, so ours is too. The CPU's kernel is the same either way.
        let chain =
            Chain::new().top_k(40).max_top_k(40).top_p(0.95).min_p(0.05).temperature(TEMPERATURE).dist(0);
        let params = ContextParams::default()
            .n_ctx(self.n_ctx)
            .n_seq_max(self.n_seqs)
            .n_sampling_outputs_max(self.n_seqs)
            .threads(self.threads)
            .poll(false);
        let mut ctx = Context::new(&self.model, &chain, params)?;
        for seq in 0..self.n_seqs {
            ctx.set_chain(seq, Some(chain.clone().seed(seq as u64)))?;
        }
        let mut batch = Batch::new();
        Ok(Box::new(move |tokens| {
            batch.clear();
            for (seq, &token) in tokens.iter().enumerate() {
                batch.push(seq, token);
            }
            for (token, output) in tokens.iter_mut().zip(decode_sample(&mut ctx, &batch, &chain)?.iter()) {
                *token = output.as_ref().map_err(ToString::to_string)?.token;
            }
            Ok(())
        }))
    }

    fn llama_host(&self) -> Step {
        let mut stock = self.stock();
        let mut samplers: Vec<_> =
            (0..self.n_seqs).map(|seq| Sampler::usual(TEMPERATURE, seq as u32)).collect();
        Box::new(move |tokens| {
            stock.step(tokens);
            for (seq, token) in tokens.iter_mut().enumerate() {
                *token = stock.sample_at(seq as i32, &mut samplers[seq]);
            }
            Ok(())
        })
    }

    fn llama_backend(&self) -> Step {
        let mut stock = self.stock();
        for seq in 0..self.n_seqs {
            stock.set_sampler(seq, Sampler::usual(TEMPERATURE, seq as u32));
        }
        Box::new(move |tokens| {
            stock.step(tokens);
            for (seq, token) in tokens.iter_mut().enumerate() {
                *token = stock.sampled_at(seq as i32);
            }
            Ok(())
        })
    }

    fn stock(&self) -> Stock {
        Stock::new(&self.model, stock::params(self.n_ctx as u32, self.n_seqs as u32, self.threads as i32))
    }
}
