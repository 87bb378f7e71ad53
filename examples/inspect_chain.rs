//! Shows which tokens survive each step of a chain, and how likely they are.
//!
//!     cargo run --release --example inspect_chain -- model.gguf "The capital of France is"

use ggml_sampler::candidates::HostCandidates;
use ggml_sampler::{Batch, Chain, Context, ContextParams, Model, Readback, Row, decode_sample};

const SHOWN: usize = 8;
const BAR: usize = 40;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let path = args.next().ok_or("usage: inspect_chain MODEL.gguf [PROMPT]")?;
    let model = Model::load(path)?;
    let prompt = model.tokenize(&args.next().unwrap_or_else(|| "The lighthouse keeper".to_owned()))?;

    let chain = Chain::new().top_n_sigma(3.0).top_k(40).top_p(0.8).min_p(0.2).temperature(0.7).dist(42);

    // Logits never leave the graph, but a chain with no samplers gives them up to a constant.
    let plain = Chain::new().dist(0).readback(Readback::default().distribution());
    let mut ctx = Context::new(&model, &plain, ContextParams::default())?;
    let sample = decode_sample(&mut ctx, Batch::new().prompt(0, &prompt), &plain)?[0].clone()?;
    let logits: Vec<_> = sample.distribution().into_iter().flatten().map(|prob| prob.ln()).collect();

    let show = |name: &str, candidates: &HostCandidates| {
        println!("\n{name}: {} left", candidates.len());
        for (candidate, prob) in candidates.iter().zip(candidates.probs()).take(SHOWN) {
            let text = format!(
                "{:?}",
                String::from_utf8_lossy(model.vocabulary().bytes(candidate.token).unwrap_or_default())
            );
            println!(
                "  {text:<16} {:>5.1}% {}",
                100.0 * prob,
                "█".repeat((prob * BAR as f64).ceil() as usize)
            );
        }
    };
    show("model", &HostCandidates::new(&logits));
    let row = Row::new(&prompt).with_prompt_len(prompt.len());
    chain.inspect_on_host(row, &logits, |sampler, candidates| show(sampler.name(), candidates))?;
    Ok(())
}
