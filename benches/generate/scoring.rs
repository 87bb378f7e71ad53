//! Scoring against llama.cpp with a log-softmax on the host, its memory, and what further choices cost.

use std::time::Instant;

use ggml_sampler::generate::{Generator, Scoring, TokenScore};
use ggml_sampler::{Context, ContextParams, Layout, Model, Token};
use testkit::stock::{self, Stock};
use testkit::{Quant, Size};

use crate::Result;
use crate::race::{Runner, Score, race};
use crate::workload::*;

/// The tokens that a pass scores, on both sides. The command's default is 256, and llama.cpp's 512.
const WIDTHS: [usize; 3] = [128, 256, 512];
const N_ROUNDS: usize = 3;

fn scorer(model: &Model, params: ContextParams, n_rows: usize) -> Result<Generator> {
    let params = params.n_sampling_outputs_max(n_rows);
    Ok(Generator::new(Context::new(model, Layout::default().scoring(0), params)?))
}

/// Scores one text after another, and makes its context in its first step.
struct Contender<'a> {
    model: &'a Model,
    text: &'a [Token],
    width: usize,
    side: Side,
    logprobs: Vec<f32>,
}

enum Side {
    Ours(Option<Box<Generator>>),
    Peer(Option<Stock>),
}

impl<'a> Contender<'a> {
    fn both(model: &'a Model, text: &'a [Token], width: usize) -> [Self; 2] {
        [Side::Ours(None), Side::Peer(None)].map(|side| Self {
            model,
            text,
            width,
            side,
            logprobs: Vec::new(),
        })
    }
}

impl Runner for Contender<'_> {
    fn step(&mut self) -> Result<Option<usize>> {
        let Self { model, text, width, side, logprobs } = self;
        let (start, end) = (logprobs.len(), (logprobs.len() + *width).min(text.len() - 1));
        match side {
            _ if start == end => return Ok(None),
            Side::Ours(slot) => {
                let generator = match slot {
                    Some(generator) => generator,
                    None => slot.insert(scorer(model, params().n_ctx(text.len()), *width)?.into()),
                };
                if start == 0 {
                    generator.submit_scoring(Scoring::text(*text))?;
                }
                for event in generator.step() {
                    let scores =
                        event?.samples.into_iter().flatten().filter_map(|sample| TokenScore::of(&sample));
                    logprobs.extend(scores.map(|score| score.logprob));
                }
            }
            Side::Peer(slot) => {
                let stock = slot.get_or_insert_with(|| {
                    let (mut raw, n) = (stock::params(text.len() as u32, 1, threads() as i32), *width as u32);
                    (raw.n_batch, raw.n_ubatch, raw.n_outputs_max, raw.n_outputs_max_per_seq) = (n, n, n, n);
                    Stock::new(model, raw)
                });
                if start == 0 {
                    stock.clear(0);
                }
                stock.decode(0, &text[start..end], end - start);
                logprobs.extend(log_softmax(stock.rows(end - start), &text[start + 1..=end]));
            }
        }
        Ok(Some(logprobs.len() - start))
    }
}

/// Each token's log-probability in its row. As in llama.cpp's own tool, the threads share the rows.
fn log_softmax(rows: &[f32], tokens: &[Token]) -> Vec<f32> {
    let (n_vocab, share) = (rows.len() / tokens.len(), tokens.len().div_ceil(threads()));
    let logprob = |(logits, &token): (&[f32], &Token)| {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        logits[token as usize] - best - total.ln() as f32
    };
    std::thread::scope(|scope| {
        let work = |(rows, tokens): (&[f32], &[Token])| {
            Vec::from_iter(rows.chunks(n_vocab).zip(tokens).map(logprob))
        };
        let shares = rows.chunks(share * n_vocab).zip(tokens.chunks(share));
        let workers: Vec<_> = shares.map(|share| scope.spawn(move || work(share))).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("no thread panics")).collect()
    })
}

pub fn run() -> Result {
    let model = load(Size::M135, Quant::F16)?;
    let text = model.tokenize(&corpus(Corpus::Prose)?.concat())?;
    scorer(&model, params(), 128)?.score(Scoring::text(&text[..200]))?;

    let mut scores = [[Score::default(); 2 * WIDTHS.len()]; 2];
    for _ in 0..N_ROUNDS {
        let mut pairs = WIDTHS.map(|width| Contender::both(&model, &text[..2000], width));
        for scores in &mut scores {
            race(
                &mut Vec::from_iter(pairs.iter_mut().flatten().map(|side| side as &mut dyn Runner)),
                scores,
            )?;
            for [ours, peer] in &mut pairs {
                let errors = ours.logprobs.drain(..).zip(peer.logprobs.drain(..)).map(|(a, b)| (a - b).abs());
                assert!(errors.fold(0.0, f32::max) < 1e-4);
            }
        }
    }
    println!("| Context | Tokens a pass | Ours, s | llama.cpp, s | Times as fast | Than its fastest |");
    println!("|---|--:|--:|--:|--:|--:|");
    for (name, scores) in ["New", "Used"].into_iter().zip(scores) {
        let seconds = scores.map(|score| (score.first.seconds + score.rest.seconds) / N_ROUNDS as f64);
        let fastest = seconds.into_iter().skip(1).step_by(2).fold(f64::MAX, f64::min);
        for (width, [ours, peer]) in WIDTHS.into_iter().zip(seconds.as_chunks().0) {
            println!(
                "| {name} | {width} | {ours:.2} | {peer:.2} | {:.3} | {:.3} |",
                peer / ours,
                fastest / ours
            );
        }
    }

    let choices = [" Paris, of course", " the city of London", " Berlin or Bonn", " none of those"];
    let choices =
        choices.iter().map(|text| model.vocabulary().tokenize(text)).collect::<Result<Vec<_>, _>>()?;
    let mut seconds = [0.0; 2];
    for _ in 0..5 {
        for (seconds, n) in seconds.iter_mut().zip([1, 4]) {
            let (mut generator, start) = (scorer(&model, params().n_seq_max(n), 128)?, Instant::now());
            generator.score(Scoring::choices(&text[..500], choices[..n].to_vec()))?;
            *seconds += start.elapsed().as_secs_f64();
        }
    }
    println!("\nFour choices after 500 tokens take {:.3} times as long as one.", seconds[1] / seconds[0]);
    Ok(())
}

/// A size from Linux's account of this process, in MB.
fn memory(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    Ok(value.ok_or("the status lacks a size")?.parse::<f64>()? * 1024e-6)
}

pub fn footprint() -> Result {
    /// 30 layers, each with keys and values of 192 halves.
    const CACHE_MB_PER_TOKEN: f64 = 30.0 * 2.0 * 192.0 * 2e-6;
    /// Tells a process of its own what to measure, since the allocator keeps memory that has been freed.
    const CASE: &str = "SCORING_MEMORY_CASE";
    let cases = || [128, 512].into_iter().flat_map(|width| [800_usize, 2000, 8000].map(|n| (width, n)));
    let Ok(case) = std::env::var(CASE) else {
        println!(
            "| Tokens a pass | Tokens | Cache, MB | Ours beyond it | llama.cpp beyond it |\n|--:|--:|--:|--:|--:|"
        );
        for (i, (width, n)) in cases().enumerate() {
            let cache = n.next_multiple_of(256) as f64 * CACHE_MB_PER_TOKEN;
            let [ours, peer] = [2 * i, 2 * i + 1].map(|case| -> Result<f64> {
                let mut child = std::process::Command::new(std::env::current_exe()?);
                let output =
                    child.args(["--bench", "scoring-memory"]).env(CASE, case.to_string()).output()?;
                Ok(str::from_utf8(&output.stdout)?.lines().last().unwrap_or_default().parse::<f64>()? - cache)
            });
            println!("| {width} | {n} | {cache:.0} | {:.0} | {:.0} |", ours?, peer?);
        }
        return Ok(());
    };
    let case: usize = case.parse()?;
    let (width, n) = cases().nth(case / 2).ok_or("there is no such case")?;
    let model = load(Size::M135, Quant::F16)?;
    let text = model.tokenize(&corpus(Corpus::Prose)?.concat())?;
    // The weights are resident after a pass.
    scorer(&model, params().n_ctx(2), 1)?.score(Scoring::text(&text[..2]))?;
    std::fs::write("/proc/self/clear_refs", "5")?;
    let before = memory("VmRSS:")?;
    race(&mut [&mut Contender::both(&model, &text[..n], width)[case % 2]], &mut [Score::default()])?;
    println!("{}", memory("VmHWM:")? - before);
    Ok(())
}
