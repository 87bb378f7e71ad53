//! This decoder beside llama.cpp's, with the same file, threads and chain.

use std::path::Path;
use std::time::{Duration, Instant};

use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Model, ModelParams, Result, Token, decode_sample,
};

use crate::llama::Llama;

const PROMPT: Token = 128;
const ROUNDS: usize = 9;

/// Prints median times. The two take turns, so both meet the same machine.
pub fn compare(path: &Path, params: ContextParams, n_steps: usize) -> Result<()> {
    let chain = Chain::new().greedy();
    let theirs = Model::load_with(path, ModelParams::default().n_gpu_layers(0))?;
    let mut contexts = [
        Context::with_forward(Llama::load(path, &Device::cpu(), None)?, &chain, params.clone())?,
        Context::new(&theirs, &chain, params)?,
    ];
    let mut times = [const { [Vec::new(), Vec::new()] }; 2];
    for round in 0..=ROUNDS {
        for side in [round % 2, 1 - round % 2] {
            // The other side's threads spin for a while before they sleep.
            std::thread::sleep(Duration::from_millis(500));
            let (ctx, mut batch) = (&mut contexts[side], Batch::new());
            batch.prompt(0, &Vec::from_iter(100..100 + PROMPT));
            for step in 0..=n_steps.max(1) {
                let start = Instant::now();
                let token = decode_sample(ctx, &batch, &chain)?.token(0)?;
                // The first round warms up.
                times[step.min(1)][side].extend((round > 0).then(|| start.elapsed().as_secs_f64() * 1e3));
                batch.clear().push(0, token);
            }
            ctx.clear(0)?;
        }
    }

    println!("{:<20} {:>10} {:>10} {:>6}", "median, ms", "this", "llama.cpp", "ratio");
    for (name, times) in [format!("{PROMPT}-token prompt"), "one step".to_owned()].iter().zip(times) {
        let [ours, theirs] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        });
        println!("{name:<20} {ours:>10.2} {theirs:>10.2} {:>6.3}", ours / theirs);
    }
    Ok(())
}
