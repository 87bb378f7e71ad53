//! Whole decode steps, forward pass included, in every form and beside llama.cpp's two ways.
//!
//! `cargo bench --bench decode -- --device CUDA0`
//!
//! The generated model is small and its vocabulary is wide, so sampling is a larger share of its
//! step than of a real model's. The time saved per step carries over; the ratio does not.

use std::error::Error;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Form, Logits, Model, ModelParams, Token, decode_sample,
};
use testkit::stock;
use testkit::stock::{Sampler, Stock};
use testkit::{Arch, Tiny};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Decodes one token in each sequence, and replaces it by the next.
type Step = Box<dyn FnMut(&mut [Token]) -> Result<()>>;
/// A step of a context, which may first be given its logits.
type Sampling = Box<dyn FnMut(&mut [Token], Option<&[f32]>) -> Result<()>>;

const TEMPERATURE: f32 = 0.8;
const WARM_UP_STEPS: usize = 4;

/// A way to sample.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Way {
    /// No sampling, and no copy of the logits: the model alone.
    Model,
    /// The form that the library picks without `max_top_k`. On the CPU it is the kernel.
    Auto,
    Shortlist,
    /// The device form, with `max_top_k` 40.
    Device,
    /// The device form without `max_top_k`, which sorts the vocabulary.
    DeviceWide,
    /// llama.cpp copies the logits to the host, and the kernel samples them there.
    Copy,
    LlamaHost,
    LlamaGraph,
}

#[derive(Parser)]
struct Options {
    /// The device that holds the model.
    #[arg(long, default_value = "CPU")]
    device: String,
    /// A GGUF, in place of the generated model of width 256 and 4 layers.
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// The generated model's tokens. Above 65,536, llama.cpp leaves the output layer on the CPU if the
    /// device binds at most 128 MiB, as lavapipe does.
    #[arg(long, default_value_t = 151_936, conflicts_with = "model")]
    vocab: usize,
    /// The ways to time. By default, all.
    #[arg(long, value_delimiter = ',')]
    ways: Vec<Way>,
    /// The numbers of sequences.
    #[arg(long, value_delimiter = ',', default_value = "1,8,32")]
    sequences: Vec<usize>,
    /// Take the best token, in place of the default chain.
    #[arg(long)]
    greedy: bool,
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
    greedy: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = Device::by_name(&options.device)?;
    let threads = options.threads.unwrap_or(std::thread::available_parallelism()?.get());
    let generated = tempfile::NamedTempFile::new()?;
    let path = options.model.unwrap_or_else(|| {
        Tiny::new(Arch::Dense).n_vocab(options.vocab).size(256, 4).write(generated.path());
        generated.path().to_owned()
    });
    let model = Model::load_with(path, ModelParams::default().devices([device.clone()]))?;

    let n_steps = usize::from(options.steps);
    let ways = if options.ways.is_empty() { Way::value_variants() } else { &options.ways };
    let names: Vec<_> =
        ways.iter().filter_map(Way::to_possible_value).map(|way| way.get_name().to_owned()).collect();
    println!("{device:?}, {threads} threads, {} tokens", model.vocabulary().n_tokens());
    let chain = if options.greedy { "Greedy" } else { "Top-k 40, top-p 0.95, min-p 0.05, temperature 0.8" };
    println!("{chain}; median µs of {n_steps} steps\n");
    println!("| Sequences | {} |\n|--:|{}", names.join(" | "), "--:|".repeat(ways.len()));
    for &n_seqs in &options.sequences {
        let n_ctx = n_seqs * (WARM_UP_STEPS + n_steps);
        let setup = Setup { model: model.clone(), n_seqs, n_ctx, threads, greedy: options.greedy };
        let steps = ways.iter().map(|&way| setup.step(way)).collect::<Result<_>>()?;
        let times: Vec<_> =
            race(steps, n_seqs, options.steps)?.iter().map(|time| time.as_micros().to_string()).collect();
        println!("| {n_seqs} | {} |", times.join(" | "));
    }
    Ok(())
}

/// Each contender's median step. They take turns, so that a change in the machine's load hits all.
fn race(steps: Vec<Step>, n_seqs: usize, n_steps: u16) -> Result<Vec<Duration>> {
    let start = |step| (step, Vec::from_iter((100..).take(n_seqs)), Vec::new());
    let mut contenders: Vec<(Step, Vec<Token>, _)> = steps.into_iter().map(start).collect();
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
    let median = |(_, _, mut times): (_, _, Vec<_>)| *times.select_nth_unstable(usize::from(n_steps) / 2).1;
    Ok(contenders.into_iter().map(median).collect())
}

impl Setup {
    fn step(&self, way: Way) -> Result<Step> {
        let form = match way {
            Way::Model => return Ok(self.model_alone()),
            Way::Copy => return self.copy(),
            Way::LlamaHost => return Ok(self.llama_host()),
            Way::LlamaGraph => return Ok(self.llama_graph()),
            Way::Auto => Form::Auto,
            Way::Shortlist => Form::Shortlist,
            Way::Device | Way::DeviceWide => Form::Device,
        };
        // llama.cpp's graph is built for its k, and so is the narrow one here.
        let chain =
            if way == Way::Device && !self.greedy { self.chain().max_top_k(40) } else { self.chain() };
        let mut sample =
            self.sampling(Context::new(&self.model, &chain, self.params().form(form))?, chain)?;
        Ok(Box::new(move |tokens| sample(tokens, None)))
    }

    fn chain(&self) -> Chain {
        match self.greedy {
            true => Chain::new().greedy(),
            false => Chain::new().top_k(40).top_p(0.95).min_p(0.05).temperature(TEMPERATURE).dist(0),
        }
    }

    fn llama_chain(&self, seq: usize) -> Sampler {
        if self.greedy { Sampler::greedy() } else { Sampler::usual(TEMPERATURE, seq as u32) }
    }

    fn params(&self) -> ContextParams {
        ContextParams::default().n_ctx(self.n_ctx).n_seq_max(self.n_seqs).threads(self.threads).poll(false)
    }

    fn sampling(&self, mut ctx: Context, chain: Chain) -> Result<Sampling> {
        for seq in 0..self.n_seqs {
            ctx.set_chain(seq, Some(chain.clone().seed(seq as u64)))?;
        }
        let mut batch = Batch::new();
        Ok(Box::new(move |tokens, logits| {
            logits.into_iter().try_for_each(|logits| ctx.load_logits(logits))?;
            tokens.iter().enumerate().fold(batch.clear(), |batch, (seq, &token)| batch.push(seq, token));
            tokens.copy_from_slice(&decode_sample(&mut ctx, &batch, &chain)?.tokens()?);
            Ok(())
        }))
    }

    fn copy(&self) -> Result<Step> {
        let (logits, chain) = (Logits::new(&Device::cpu(), self.model.vocabulary().n_tokens()), self.chain());
        let mut sample = self.sampling(Context::with_forward(logits, &chain, self.params())?, chain)?;
        let mut stock = self.stock();
        Ok(Box::new(move |tokens| {
            stock.step(tokens);
            sample(tokens, Some(stock.all_logits()))
        }))
    }

    fn model_alone(&self) -> Step {
        let mut stock = self.stock();
        (0..self.n_seqs).for_each(|seq| stock.set_sampler(seq, Sampler::nothing()));
        Box::new(move |tokens| {
            stock.step(tokens);
            stock.wait();
            Ok(())
        })
    }

    fn llama_host(&self) -> Step {
        let mut stock = self.stock();
        let mut samplers: Vec<_> = (0..self.n_seqs).map(|seq| self.llama_chain(seq)).collect();
        Box::new(move |tokens| {
            stock.step(tokens);
            for (seq, token) in tokens.iter_mut().enumerate() {
                *token = stock.sample_at(seq as i32, &mut samplers[seq]);
            }
            Ok(())
        })
    }

    fn llama_graph(&self) -> Step {
        let mut stock = self.stock();
        for seq in 0..self.n_seqs {
            stock.set_sampler(seq, self.llama_chain(seq));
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
