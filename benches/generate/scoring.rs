//! Scoring against llama.cpp with a log-softmax on the host, its memory, and what further choices cost.

use std::time::Instant;

use ggml_sampler::generate::{Generator, Scoring};
use ggml_sampler::{Context, ContextParams, Layout, Model, Token};

use crate::Result;
use crate::common::{Quant, Size};
use crate::stock::{self, Stock};
use crate::workload::*;

/// As in the command.
const N_ROWS: usize = 128;
/// The batches that llama.cpp is tried with. Its micro-batches hold up to 512 tokens.
const PEER_BATCHES: [usize; 3] = [128, 512, 2048];

fn scorer(model: &Model, params: ContextParams) -> Result<Generator> {
    Ok(Generator::new(Context::new(
        model,
        Layout::default().scoring(0),
        params.n_sampling_outputs_max(N_ROWS),
    )?))
}

fn ours(model: &Model, tokens: &[Token]) -> Result<Vec<f32>> {
    let scores = scorer(model, params().n_ctx(tokens.len()))?.score(Scoring::text(tokens))?.remove(0);
    Ok(scores.tokens.iter().map(|score| score.logprob).collect())
}

/// As llama.cpp's own tool does it: all logits come back, and the threads share their rows.
fn peer(model: &Model, tokens: &[Token], n_batch: usize) -> Vec<f32> {
    let mut raw = stock::params(tokens.len() as u32, 1, threads() as i32);
    raw.n_batch = n_batch as u32;
    (raw.n_ubatch, raw.n_outputs_max, raw.n_outputs_max_per_seq) =
        (raw.n_batch.min(512), raw.n_batch, raw.n_batch);
    let (mut stock, n_vocab, mut logprobs) =
        (Stock::new(model, raw), model.vocabulary().n_tokens(), Vec::new());
    let logprob = |(logits, &token): (&[f32], &Token)| {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        logits[token as usize] - best - total.ln() as f32
    };
    for (batch, next) in tokens[..tokens.len() - 1].chunks(n_batch).zip(tokens[1..].chunks(n_batch)) {
        stock.decode(0, batch, batch.len());
        let share = batch.len().div_ceil(threads());
        let shares = stock.rows(batch.len()).chunks(share * n_vocab).zip(next.chunks(share));
        std::thread::scope(|scope| {
            let work = |(rows, next): (&[f32], &[Token])| {
                Vec::from_iter(rows.chunks(n_vocab).zip(next).map(logprob))
            };
            let workers: Vec<_> = shares.map(|share| scope.spawn(move || work(share))).collect();
            logprobs.extend(workers.into_iter().flat_map(|worker| worker.join().expect("no thread panics")));
        });
    }
    logprobs
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let start = Instant::now();
    work().map(|result| (start.elapsed().as_secs_f64(), result))
}

/// A size from Linux's account of this process, in MB.
fn memory(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    Ok(value.ok_or("the status lacks a size")?.parse::<f64>()? * 1024e-6)
}

/// How far `work` raises the resident memory, in MB.
fn peak<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    std::fs::write("/proc/self/clear_refs", "5")?;
    let before = memory("VmRSS:")?;
    work()?;
    Ok(memory("VmHWM:")? - before)
}

pub fn run() -> Result {
    let model = load(Size::M135, Quant::F16)?;
    let text = model.tokenize(&corpus(Corpus::Prose)?.concat())?;
    ours(&model, &text[..200])?;

    let mut seconds = [0.0; 1 + PEER_BATCHES.len()];
    for _ in 0..3 {
        let (time, found) = timed(|| ours(&model, &text[..2000]))?;
        seconds[0] += time / 3.0;
        for (seconds, n_batch) in seconds[1..].iter_mut().zip(PEER_BATCHES) {
            let (time, expected) = timed(|| Ok(peer(&model, &text[..2000], n_batch)))?;
            *seconds += time / 3.0;
            // Other batches round the logits otherwise.
            let error = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(error < if n_batch == N_ROWS { 1e-4 } else { 0.2 }, "{error} in batches of {n_batch}");
        }
    }
    println!("2,000 tokens take us {:.2} s.", seconds[0]);
    for (time, n_batch) in seconds[1..].iter().zip(PEER_BATCHES) {
        println!("llama.cpp in batches of {n_batch}: {time:.2} s, {:.3} times ours.", time / seconds[0]);
    }

    let choices = [" Paris, of course", " the city of London", " Berlin or Bonn", " none of those"];
    let choices =
        choices.iter().map(|text| model.vocabulary().tokenize(text)).collect::<Result<Vec<_>, _>>()?;
    let mut seconds = [0.0; 2];
    for _ in 0..5 {
        for (seconds, n) in seconds.iter_mut().zip([1, 4]) {
            let mut generator = scorer(&model, params().n_seq_max(n))?;
            *seconds +=
                timed(|| Ok(generator.score(Scoring::choices(&text[..500], choices[..n].to_vec()))?))?.0;
        }
    }
    println!("Four choices after 500 tokens take {:.3} times as long as one.", seconds[1] / seconds[0]);
    Ok(())
}

pub fn footprint() -> Result {
    /// 30 layers, each with keys and values of 192 halves.
    const CACHE_MB_PER_TOKEN: f64 = 30.0 * 2.0 * 192.0 * 2e-6;
    let model = load(Size::M135, Quant::F16)?;
    let text = model.tokenize(&corpus(Corpus::Prose)?.concat())?;
    ours(&model, &text[..200])?;
    println!(
        "| Tokens | Cache, MB | Ours beyond it | llama.cpp beyond it, in batches of 512 |\n|--:|--:|--:|--:|"
    );
    for n in [800_usize, 2000, 8000] {
        let cache = n.next_multiple_of(256) as f64 * CACHE_MB_PER_TOKEN;
        let [ours, peer] = [peak(|| ours(&model, &text[..n]))?, peak(|| Ok(peer(&model, &text[..n], 512)))?];
        println!("| {n} | {cache:.0} | {:.0} | {:.0} |", ours - cache, peer - cache);
    }
    Ok(())
}
