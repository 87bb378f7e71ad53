//! The `sample` subcommand, which runs the sampling graph on logits from its input, without a model.
//!
//! A line may ask for many draws. They run in batches, where each row is a sequence of its own with the same logits and
//! history, and another seed.

mod line;

use std::io::BufRead;
use std::path::PathBuf;

use ggml_sampler::{Batch, Chain, Context, Device, Logits, Sample, Token, decode_sample};
use serde::Serialize;
use serde_json::json;

use self::line::DrawRequest;
use crate::output::{self, Logprobs};
use crate::{Error, Result, devices, input};

pub const HELP: &str = r#"Example:
  in:  {"logits": [2.0, 1.0, "-inf"], "params": {"top_p": 0.9, "seed": 1}, "prompt": [0], "generated": [1], "allowed": [0, 1], "draws": 3}
  out: {"tokens": [1, 0, 1], "probs": [0.731, 0.269, 0.0]}

Only `logits` is required. `draws` repeats the draw with seeds `seed`, `seed + 1`, …"#;

/// The most contexts that are kept for later lines to reuse.
const MAX_CONTEXTS: usize = 8;
/// The most rows in a batch.
const MAX_ROWS: usize = 128;
/// The most logits in a batch, and also the most tokens in the histories of its rows.
const MAX_VALUES: usize = 1 << 21;
/// Below this many logits in a batch, threads would mostly wait for each other.
const MIN_THREADED_LOGITS: usize = 1 << 20;
/// A context holds at least this many tokens, so that lines with short histories can share it.
const MIN_CTX: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// The file of JSON lines to read; - is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    #[command(flatten)]
    devices: devices::Flags,
}

/// One line of output.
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
    let mut contexts =
        ContextCache { device: args.devices.without_model()?, flags: &args.devices, kept: Vec::new() };
    let (mut n_lines, mut n_failed) = (0, 0);
    for line in input::open(&args.file)?.split(b'\n') {
        let line = line.map_err(input::at(&args.file))?;
        let text = input::utf8(&line).map_err(Error::Input);
        if text.as_ref().is_ok_and(|text| text.trim().is_empty()) {
            continue;
        }
        n_lines += 1;
        match text.and_then(DrawRequest::parse).and_then(|request| contexts.answer(&request)) {
            Ok(answer) => output::json(&answer)?,
            Err(error) => {
                n_failed += 1;
                output::json(&json!({"error": error.to_string()}))?;
            }
        }
    }
    if n_failed > 0 { Err(Error::Input(format!("{n_failed} of {n_lines} lines failed"))) } else { Ok(()) }
}

/// The contexts of recent lines, kept so that a similar line need not build its graph again.
struct ContextCache<'a> {
    device: Device,
    flags: &'a devices::Flags,
    /// The contexts, with the least recently used first.
    kept: Vec<Context>,
}

impl ContextCache<'_> {
    fn answer(&mut self, request: &DrawRequest) -> Result<Answer> {
        // The distribution is read back for the first draw alone.
        let first = request.chain.clone().readback(request.chain.get_readback().distribution());
        let values_per_row = request.logits.len().max(request.history.len());
        let n_rows = request.draws.min(MAX_VALUES / values_per_row).clamp(1, MAX_ROWS);
        let ctx = self.context(request, &first, n_rows)?;
        let seed = request.chain.get_seed();
        let mut answer = Answer { seed: request.seed_was_drawn.then_some(seed), ..Answer::default() };

        prefill(ctx, request, n_rows)?;
        let mut n_loaded = 0;
        for start in (0..request.draws).step_by(n_rows) {
            let draws = start..request.draws.min(start + n_rows);
            if n_loaded != draws.len() {
                n_loaded = draws.len();
                ctx.load_logits(&request.logits.repeat(n_loaded))?;
            }
            let chains = draws.map(|i| {
                let chain = if i == 0 { &first } else { &request.chain };
                chain.clone().seed(seed.wrapping_add(i as u64))
            });
            for sample in draw(ctx, request, chains)? {
                answer.tokens.push(sample.token);
                answer.logprobs.extend(request.wants_logprobs.then(|| Logprobs::of(&sample)));
                if answer.probs.is_empty() {
                    answer.probs.extend(sample.distribution().unwrap_or_default());
                }
            }
        }
        Ok(answer)
    }

    /// A context that can run `chain` on `n_rows` rows of the request. It is made if none of the kept ones fits.
    fn context(&mut self, request: &DrawRequest, chain: &Chain, n_rows: usize) -> Result<&mut Context> {
        let n_vocab = request.logits.len();
        let fits = |ctx: &Context| {
            let limits = ctx.limits();
            let has_room = limits.n_seq_max >= n_rows && limits.n_ctx > request.history.len();
            limits.n_vocab == n_vocab && has_room && ctx.layout().covers(chain).is_ok()
        };
        let ctx = match self.kept.iter().rposition(fits) {
            Some(index) => self.kept.remove(index),
            None => {
                let n_ctx = (request.history.len() + 1).next_power_of_two().max(MIN_CTX);
                let params = self.flags.context().n_ctx(n_ctx).n_batch(n_ctx).n_seq_max(n_rows);
                let is_small = n_vocab * n_rows < MIN_THREADED_LOGITS && self.flags.threads().is_none();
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

/// Fills `n_rows` sequences with the history, except for its last token.
fn prefill(ctx: &mut Context, request: &DrawRequest, n_rows: usize) -> ggml_sampler::Result<()> {
    ctx.clear(0)?;
    let mut batch = Batch::new();
    for &(token, role) in &request.history[..request.history.len() - 1] {
        batch.add(token, &[0], role, false);
    }
    if !batch.is_empty() {
        decode_sample(ctx, &batch, &request.chain)?;
    }
    (1..n_rows).try_for_each(|seq| ctx.fork(0, seq))
}

/// Draws one token with each chain. Each chain has a sequence of its own, which decodes the history's last token.
fn draw(
    ctx: &mut Context,
    request: &DrawRequest,
    chains: impl Iterator<Item = Chain>,
) -> ggml_sampler::Result<Vec<Sample>> {
    let (last, mut batch) = (request.history.len() - 1, Batch::new());
    let (token, role) = request.history[last];
    for (seq, chain) in chains.enumerate() {
        ctx.truncate(seq, last)?;
        ctx.set_chain(seq, Some(chain))?;
        batch.add(token, &[seq], role, true);
        if let Some(mask) = &request.mask {
            batch.mask(mask);
        }
    }
    decode_sample(ctx, &batch, &request.chain)?.iter().map(|row| Ok(row.clone()?)).collect()
}
