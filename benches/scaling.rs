//! How a step's time and a layout's memory grow at ten times the history, sequences and outputs:
//! `cargo bench --bench scaling`.

use std::time::Instant;

use ggml_sampler::samplers::{Dry, Penalties};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, HeadParams, Layout, Logits, Result, Token, decode_sample,
};

const N_VOCAB: usize = 151_936;
const N_STEPS: usize = 41;

/// A step's median time in microseconds, and the device memory in rows of logits for each output.
fn measure(chain: &Chain, n_history: usize, n_seqs: usize, n_each: usize) -> Result<(f64, f64)> {
    let (n_outputs, n_ctx) = (n_seqs * n_each, n_history + n_each);
    let params = ContextParams::default().n_ctx(n_ctx).n_batch(n_ctx).n_seq_max(n_seqs);
    let params = params.n_sampling_outputs_max(n_outputs).threads(1);
    let mut ctx = Context::with_forward(Logits::new(&Device::cpu(), N_VOCAB), chain, params)?;

    let scramble = |i: usize| (i as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    let history: Vec<_> = (0..n_history).map(|i| (scramble(i) % N_VOCAB as u64) as Token).collect();
    // Zipf's law, with the ranks spread over the vocabulary.
    let row: Vec<_> = (0..N_VOCAB).map(|id| -2.0 * (1.0 + scramble(id) as f32 / 110.0).ln()).collect();
    let (rows, mut batch) = (row.repeat(n_outputs), Batch::new());
    for seq in 0..n_seqs {
        decode_sample(&mut ctx, Batch::new().prefill(seq, &history), chain)?;
        history[..n_each].iter().for_each(|&token| _ = batch.push(seq, token));
    }
    ctx.load_logits(&rows)?;

    let mut times = Vec::new();
    for _ in 0..N_STEPS {
        let start = Instant::now();
        decode_sample(&mut ctx, &batch, chain)?;
        times.push(start.elapsed());
        (0..n_seqs).try_for_each(|seq| ctx.truncate(seq, n_history).map(drop))?;
    }
    times.sort();
    let cost = Layout::from(chain).cost(&Device::cpu(), &HeadParams::new(N_VOCAB, n_outputs).n_ctx(n_ctx))?;
    Ok((times[N_STEPS / 2].as_secs_f64() * 1e6, cost.device_bytes as f64 / size_of_val(&rows[..]) as f64))
}

fn main() -> Result<()> {
    let penalties = Penalties { repetition: 1.1, frequency: 0.1, last_n: usize::MAX, ..Penalties::default() };
    let chain = Chain::new().penalties(penalties).dry(Dry { multiplier: 0.8, ..Dry::default() });
    let chain = chain.top_k(40).top_p(0.95).min_p(0.05).temperature(0.8).dist(0);
    println!(
        "| History | Sequences | Outputs | µs | Rows of memory for each output |\n|--:|--:|--:|--:|--:|"
    );
    for (n_history, n_seqs, n_each) in [(4096, 4, 2), (40_960, 4, 2), (4096, 40, 2), (4096, 4, 20)] {
        let (time, memory) = measure(&chain, n_history, n_seqs, n_each)?;
        println!("| {n_history} | {n_seqs} | {} | {time:.0} | {memory:.2} |", n_seqs * n_each);
    }
    Ok(())
}
