//! `sample`: the real graph on given logits.

mod line;

use std::io::BufRead;
use std::path::PathBuf;

use ggml_sampler::{Batch, Chain, Context, Device, Logits, Sample, Token, decode_sample};
use serde::Serialize;
use serde_json::json;

use self::line::Job;
use crate::output::{self, Logprobs};
use crate::{Error, Result, devices, input};

pub const HELP: &str = r#"Example:
  in:  {"logits": [2.0, 1.0, "-inf"], "params": {"top_p": 0.9, "seed": 1}, "prompt": [0], "generated": [1], "allowed": [0, 1], "draws": 3}
  out: {"tokens": [0, 0, 1], "probs": [0.731, 0.269, 0.0]}

Only `logits` is required. `draws` repeats the draw with seeds `seed`, `seed + 1`, …"#;

/// Contexts kept for later lines.
const MAX_CONTEXTS: usize = 8;
/// The most rows in a batch, and the most values that their logits or histories take.
const MAX_ROWS: usize = 128;
const MAX_VALUES: usize = 1 << 21;
/// Below this many logits in a batch, threads would mostly wait for each other.
const MIN_THREADED: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The lines to read; - is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    #[command(flatten)]
    devices: devices::Flags,
}

#[derive(Serialize, Default)]
struct Answer {
    tokens: Vec<Token>,
    probs: Vec<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logprobs: Vec<Logprobs>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut contexts = Contexts { device: args.devices.one()?, flags: &args.devices, kept: Vec::new() };
    let (mut n_lines, mut n_failed) = (0, 0);
    for line in input::open(&args.file)?.split(b'\n') {
        let line = line.map_err(input::at(&args.file))?;
        let text = input::utf8(&line).map_err(Error::Input);
        if text.as_ref().is_ok_and(|text| text.trim().is_empty()) {
            continue;
        }
        n_lines += 1;
        match text.and_then(Job::parse).and_then(|job| contexts.answer(&job)) {
            Ok(answer) => output::json(&answer)?,
            Err(error) => {
                n_failed += 1;
                output::json(&json!({"error": error.to_string()}))?;
            }
        }
    }
    if n_failed > 0 { Err(Error::Input(format!("{n_failed} of {n_lines} lines failed"))) } else { Ok(()) }
}

struct Contexts<'a> {
    device: Device,
    flags: &'a devices::Flags,
    /// The least recently used comes first.
    kept: Vec<Context>,
}

impl Contexts<'_> {
    fn answer(&mut self, job: &Job) -> Result<Answer> {
        // The distribution is read back for the first draw alone.
        let first = job.chain.clone().readback(job.chain.get_readback().distribution());
        let n_rows = job.draws.min(MAX_VALUES / job.logits.len().max(job.history.len())).clamp(1, MAX_ROWS);
        let ctx = self.context(job, &first, n_rows)?;
        let seed = job.chain.get_seed();
        let mut answer = Answer { seed: job.seed_was_drawn.then_some(seed), ..Answer::default() };

        prefill(ctx, job, n_rows)?;
        let mut n_loaded = 0;
        for start in (0..job.draws).step_by(n_rows) {
            let draws = start..job.draws.min(start + n_rows);
            if std::mem::replace(&mut n_loaded, draws.len()) != draws.len() {
                ctx.load_logits(&job.logits.repeat(draws.len()))?;
            }
            let chains = draws
                .map(|i| if i == 0 { &first } else { &job.chain }.clone().seed(seed.wrapping_add(i as u64)));
            for sample in draw(ctx, job, chains)? {
                answer.tokens.push(sample.token);
                answer.logprobs.extend(job.wants_logprobs.then(|| Logprobs::of(&sample)));
                if answer.probs.is_empty() {
                    answer.probs.extend(sample.distribution().unwrap_or_default());
                }
            }
        }
        Ok(answer)
    }

    fn context(&mut self, job: &Job, chain: &Chain, n_rows: usize) -> Result<&mut Context> {
        let n_vocab = job.logits.len();
        let fits = |ctx: &Context| {
            let limits = ctx.limits();
            let has_room = limits.n_seq_max >= n_rows && limits.n_ctx > job.history.len();
            limits.n_vocab == n_vocab && has_room && ctx.layout().covers(chain).is_ok()
        };
        let ctx = match self.kept.iter().rposition(fits) {
            Some(index) => self.kept.remove(index),
            None => {
                let n_ctx = (job.history.len() + 1).next_power_of_two().max(256);
                let params = self.flags.context().n_ctx(n_ctx).n_batch(n_ctx).n_seq_max(n_rows);
                let is_small = n_vocab * n_rows < MIN_THREADED && !self.flags.has_threads();
                let params = if is_small { params.threads(1) } else { params };
                Context::with_forward(Logits::new(&self.device, n_vocab), chain, params)?
            }
        };
        if self.kept.len() == MAX_CONTEXTS {
            self.kept.remove(0);
        }
        Ok(self.kept.push_mut(ctx))
    }
}

/// Gives `n_rows` sequences all of the history but its last token.
fn prefill(ctx: &mut Context, job: &Job, n_rows: usize) -> ggml_sampler::Result<()> {
    ctx.clear(0)?;
    let mut batch = Batch::new();
    for &(token, role) in &job.history[..job.history.len() - 1] {
        batch.add(token, &[0], role, false);
    }
    if !batch.is_empty() {
        decode_sample(ctx, &batch, &job.chain)?;
    }
    (1..n_rows).try_for_each(|seq| ctx.fork(0, seq))
}

/// One draw after the history's last token for each chain.
fn draw(
    ctx: &mut Context,
    job: &Job,
    chains: impl Iterator<Item = Chain>,
) -> ggml_sampler::Result<Vec<Sample>> {
    let (last, mut batch) = (job.history.len() - 1, Batch::new());
    let (token, role) = job.history[last];
    for (seq, chain) in chains.enumerate() {
        ctx.truncate(seq, last)?;
        ctx.set_chain(seq, Some(chain))?;
        batch.add(token, &[seq], role, true);
        if let Some(mask) = &job.mask {
            batch.mask(mask);
        }
    }
    decode_sample(ctx, &batch, &job.chain)?.iter().map(|row| Ok(row.clone()?)).collect()
}
