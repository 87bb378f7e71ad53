//! Times the sampling step beside llama.cpp's host samplers, its in-graph samplers, and one read
//! of the logits. `docs/benchmarks.md` gives the method.
//!
//! `cargo bench --bench versus -- top_p/151936` runs the cases whose `chain/vocab/rows` holds that
//! text, and writes no file.

mod cases;
mod floor;
mod ours;
mod peer;
mod rows;

use std::error::Error;
use std::path::Path;
use std::time::{Duration, Instant};

use ggml_sampler::Model;
use ggml_sampler::hub::ModelSource;
use serde::Serialize;

use cases::{Case, Step};
use rows::{N_ROWS, Recording};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PROMPT: &str =
    "<|im_start|>user\nWrite a long story about a lighthouse keeper.<|im_end|>\n<|im_start|>assistant\n";

/// A contender gets this many turns, or the lower number once it has used up its time.
const TURNS: std::ops::RangeInclusive<usize> = 3..=7;
const TIME_PER_CASE: Duration = Duration::from_millis(700);
/// A turn goes through the recorded rows until it has lasted this long, or taken this many steps.
const TURN_TIME: Duration = Duration::from_millis(25);
const TURN_STEPS: usize = 512;

/// One way to get from a batch of logits to tokens.
trait Contender {
    /// Stands in for the forward pass, and is not timed.
    fn load(&mut self, logits: &[f32]);
    fn step(&mut self) -> &[u32];
}

#[derive(Serialize)]
struct Figures {
    chain: String,
    vocab: usize,
    rows: usize,
    ours_us: f64,
    llama_host_us: f64,
    /// Null where llama.cpp has no in-graph form of the chain.
    llama_graph_us: Option<f64>,
    floor_us: f64,
}

struct Bench {
    model: Model,
    recording: Recording,
    threads: usize,
}

impl Bench {
    fn measure(&self, case: &Case, logits: &[f32]) -> Figures {
        let (model, history, threads) = (&self.model, self.recording.tokens.as_slice(), self.threads);
        // A contender lives for one turn, because an idle threadpool spins and would slow the next.
        let contenders: [&dyn Fn() -> Option<f64>; 4] = [
            &|| Some(turn(ours::Ours::new(case, history, threads), case, logits)),
            &|| Some(turn(peer::Host::new(model, case, history), case, logits)),
            &|| Some(turn(peer::InGraph::new(model, case, history, threads)?, case, logits)),
            &|| Some(turn(floor::Resident::new(case.rows * case.vocab), case, logits)),
        ];
        let mut records = [(); 4].map(|()| (Vec::new(), Duration::ZERO));
        for round in 0..*TURNS.end() {
            for (contender, (means, spent)) in contenders.iter().zip(&mut records) {
                if round < *TURNS.start() || *spent < TIME_PER_CASE {
                    let start = Instant::now();
                    means.extend(contender());
                    *spent += start.elapsed();
                }
            }
        }
        let [ours, host, llama_graph_us, floor] = records.map(|(means, _)| median(means));
        let [ours_us, llama_host_us, floor_us] = [ours, host, floor].map(|us| us.expect("it had a turn"));
        let Case { vocab, rows, .. } = *case;
        Figures { chain: case.name.clone(), vocab, rows, ours_us, llama_host_us, llama_graph_us, floor_us }
    }

    fn table(&self, cases: &[Case]) -> Vec<Figures> {
        println!(
            "\n{:<20} {:>7} {:>4} {:>9} {:>11} {:>11} {:>8} {:>8} {:>7}",
            "chain", "vocab", "rows", "ours", "llama host", "llama graph", "floor", "speed-up", "floors"
        );
        let mut table = Vec::new();
        for group in cases.chunk_by(|a, b| (a.vocab, a.shape) == (b.vocab, b.shape)) {
            let logits = self.recording.widened(group[0].vocab, group[0].shape);
            table.extend(group.iter().map(|case| self.measure(case, &logits)).inspect(print));
        }
        table
    }
}

/// The mean time of a step, in microseconds. A mean counts the rare slow rows, where a median would not.
fn turn(mut contender: impl Contender, case: &Case, logits: &[f32]) -> f64 {
    let batches = logits.chunks(case.rows * case.vocab);
    let mut run = |batch: &[f32]| {
        contender.load(batch);
        let start = Instant::now();
        let tokens = contender.step();
        let time = start.elapsed();
        for (&token, row) in tokens.iter().zip(batch.chunks(case.vocab)) {
            assert!(row[token as usize].is_finite(), "{}: a masked token was drawn", case.name);
        }
        (time, tokens.first().copied())
    };
    let (_, first) = run(&logits[..case.rows * case.vocab]);
    if let ([Step::Greedy], Some(token)) = (case.steps.as_slice(), first) {
        assert!(
            logits[..case.vocab].iter().all(|&logit| logit <= logits[token as usize]),
            "not the best token"
        );
    }
    let (start, mut total, mut steps) = (Instant::now(), Duration::ZERO, 0);
    while steps == 0 || (start.elapsed() < TURN_TIME && steps < TURN_STEPS) {
        total += batches.clone().map(|batch| run(batch).0).sum();
        steps += N_ROWS / case.rows;
    }
    total.as_secs_f64() * 1e6 / steps as f64
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let (low, high) = (values.get(values.len().checked_sub(1)? / 2)?, values[values.len() / 2]);
    Some(((low + high) * 50.0).round() / 100.0)
}

fn print(figures: &Figures) {
    let Figures { ref chain, vocab, rows, ours_us, llama_host_us, llama_graph_us, floor_us } = *figures;
    let graph = llama_graph_us.map_or("-".into(), |us| format!("{us:.0}"));
    let speed_up = llama_graph_us.unwrap_or(f64::INFINITY).min(llama_host_us) / ours_us;
    let floors = ours_us / floor_us;
    println!(
        "{chain:<20} {vocab:>7} {rows:>4} {ours_us:>9.1} {llama_host_us:>11.0} {graph:>11} {floor_us:>8.1} \
         {speed_up:>7.1}x {floors:>7.2}"
    );
}

fn main() -> Result<(), Box<dyn Error>> {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let mut tables = [("versus.json", cases::usual()), ("versus-more.json", cases::more())];
    if let Some(filter) = &filter {
        for (_, cases) in &mut tables {
            cases.retain(|case| format!("{}/{}/{}", case.name, case.vocab, case.rows).contains(filter));
        }
        if tables.iter().all(|(_, cases)| cases.is_empty()) {
            return Err(format!("no case's chain/vocab/rows contains {filter:?}").into());
        }
    }
    let threads = std::thread::available_parallelism()?.get().min(8);
    let model = Model::load(MODEL.parse::<ModelSource>()?.resolve(|_| {})?)?;
    let recording = peer::record(&model, &model.tokenize(PROMPT)?);
    let bench = Bench { model, recording, threads };
    println!("Microseconds per step, on {threads} threads. The speed-up is over llama.cpp's faster way.");

    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/bench");
    for (file, cases) in tables.iter().filter(|(_, cases)| !cases.is_empty()) {
        let table = bench.table(cases);
        if filter.is_none() {
            std::fs::create_dir_all(&directory)?;
            std::fs::write(directory.join(file), serde_json::to_string_pretty(&table)? + "\n")?;
            println!("Wrote {}", directory.join(file).display());
        }
    }
    Ok(())
}
