//! What it costs to switch adapters, to discard tokens, and to save and load a sequence.

use std::time::Instant;

use ggml_sampler::{Adapter, Adapters, Batch, Chain, Context, decode_sample};
use testkit::companions::Lora;
use testkit::{Quant, Size};

use crate::Result;
use crate::workload::*;

const N_PROMPT: usize = 1000;
const N_ROUNDS: usize = 10;
const N_STEPS: usize = 8;

fn seconds<T>(work: impl FnOnce() -> ggml_sampler::Result<T>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

pub fn run() -> Result {
    let (model, chain) = (load(Size::M135, Quant::Q8_0)?, Chain::new().greedy());
    let prompt = model.tokenize(&corpus(Corpus::Prose)?.concat())?[..N_PROMPT].to_vec().into();
    let lora = (0..30).fold(Lora::empty(1, 16), |lora, layer| {
        lora.on(&format!("blk.{layer}.attn_q.weight"), [576, 576])
            .on(&format!("blk.{layer}.attn_v.weight"), [576, 192])
    });
    let (adapter, file) =
        (Adapter::load(&model, lora.write())?, tempfile::NamedTempFile::new()?.into_temp_path());
    let mut ctx = Context::new(&model, &chain, params().n_ctx(4096).n_seq_max(2))?;
    let step = |ctx: &mut Context, seq| decode_sample(ctx, Batch::new().push(seq, 500), &chain);
    let steps = |ctx: &mut Context, seq| seconds(|| (0..N_STEPS).try_for_each(|_| step(ctx, seq).map(drop)));

    let (mut switches, mut discards, mut saves, mut loads) = (0.0, 0.0, 0.0, 0.0);
    for _ in 0..N_ROUNDS {
        ctx.clear(0)?;
        ctx.clear(1)?;
        let reading = seconds(|| ctx.prefill(0, &prompt))?;
        saves += seconds(|| ctx.save(0, &[], &file))? / reading;
        loads += seconds(|| ctx.load(0, &file))? / reading;
        let one_step = steps(&mut ctx, 0)? / N_STEPS as f64;
        discards += seconds(|| ctx.discard(0, 0..N_PROMPT / 2))? / one_step;

        ctx.set_adapters(&adapter)?;
        let first = seconds(|| step(&mut ctx, 1))?;
        switches += first / (steps(&mut ctx, 1)? / N_STEPS as f64) - 1.0;
        ctx.set_adapters(Adapters::none())?;
    }
    let [switch, discard, save, load] = [switches, discards, saves, loads].map(|sum| sum / N_ROUNDS as f64);
    println!(
        "A switch of adapters costs {switch:.1} steps, and discarding half of {N_PROMPT} tokens {discard:.1}."
    );
    println!(
        "Saving them takes {:.1}% of the time to decode them, and loading {:.1}%.",
        100.0 * save,
        100.0 * load
    );
    Ok(())
}
