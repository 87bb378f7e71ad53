//! Runs every sampler and usual chain on the CPU, and in both forms on each other device, and compares the
//! tokens.
//!
//!     cargo run --release --features cuda --example cpu_vs_gpu -- -m model.gguf

mod compare;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use compare::{FORMS, Rows, Tally, chains, compare};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Model, ModelParams, Result, Token, decode_sample,
};

#[derive(Parser)]
struct Args {
    /// Also compare whole generations of this GGUF.
    #[arg(short)]
    model: Option<PathBuf>,
    /// Add the devices of an RPC server, as HOST:PORT.
    #[arg(long)]
    rpc: Option<String>,
    /// Batches for each chain and shape.
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    steps: u16,
    /// The vocabulary sizes.
    #[arg(long, value_delimiter = ',', default_value = "49152,151936,262144")]
    vocab: Vec<usize>,
    /// In place of rows like a model's, ones that are tied, flat, not finite or nearly empty.
    #[arg(long)]
    hard: bool,
    /// The numbers of rows.
    #[arg(long, value_delimiter = ',', default_value = "1,8,32")]
    rows: Vec<usize>,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    args.rpc.as_deref().map(Device::rpc).transpose()?;
    let mut devices: Vec<_> = Device::all().into_iter().filter(|device| !device.is_cpu()).collect();
    if devices.is_empty() {
        println!("No second device was found. Comparing the kernel with the other forms on the CPU instead.");
        devices.push(Device::cpu());
    }

    let mut unexplained = 0;
    for device in &devices {
        println!("\n{} ({})", device.name(), device.description());
        print!("chain                kind        vocab rows form      ");
        println!("        equal whole rows   kernel µs     form µs");
        let mut total = Tally::default();
        let kinds = if args.hard { &Rows::ALL[1..] } else { &Rows::ALL[..1] };
        for ((name, chain), &kind) in
            chains().iter().flat_map(|chain| kinds.iter().map(move |kind| (chain, kind)))
        {
            for (&vocab, &rows) in
                args.vocab.iter().flat_map(|vocab| args.rows.iter().map(move |rows| (vocab, rows)))
            {
                let tallies =
                    compare(device, chain, ContextParams::default(), kind, [vocab, rows, args.steps.into()])?;
                for (form, tally) in FORMS.into_iter().zip(tallies) {
                    let ([cpu, other], whole) = (tally.step.map(|step| step.as_micros()), tally.whole_rows);
                    let (kind, equal) =
                        (format!("{kind:?}"), format!("{}/{}", tally.draws - tally.differences, tally.draws));
                    let flag = if tally.unexplained > 0 { "  NOT ROUNDING" } else { "" };
                    print!("{name:<20} {kind:<9} {vocab:>7} {rows:>4} {form:<9} ");
                    println!("{equal:>13} {whole:>10} {cpu:>11} {other:>11}{flag}");
                    total += tally;
                }
            }
        }
        let Tally { draws, differences, .. } = total;
        println!("{differences} of {draws} draws differ; rounding does not explain {}.", total.unexplained);
        unexplained += total.unexplained;

        if let Some(path) = &args.model {
            // The devices' logits differ by rounding too, so a generation may part ways in the end.
            for (seed, (cpu, other)) in
                generations(path, &Device::cpu())?.iter().zip(generations(path, device)?).enumerate()
            {
                let equal = cpu.iter().zip(&other).take_while(|(a, b)| a == b).count();
                println!("generation with seed {seed}: the first {equal} of {} tokens are equal", cpu.len());
            }
        }
    }
    Ok(if unexplained == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn generations(path: &Path, device: &Device) -> Result<Vec<Vec<Token>>> {
    let model = Model::load_with(path, ModelParams::default().devices([device.clone()]))?;
    let chain = Chain::new().top_k(40).top_p(0.95).temperature(0.8).dist(0);
    let mut ctx = Context::new(&model, &chain, ContextParams::default().n_ctx(256))?;
    let generate = |seed| {
        let (chain, mut tokens, mut batch) = (chain.clone().seed(seed), Vec::new(), Batch::new());
        ctx.clear(0)?;
        batch.prompt(0, &model.tokenize("The lighthouse keeper")?);
        for _ in 0..48 {
            tokens.push(decode_sample(&mut ctx, &batch, &chain)?.token(0)?);
            batch.clear().push(0, tokens[tokens.len() - 1]);
        }
        Ok(tokens)
    };
    (0..4).map(generate).collect()
}
