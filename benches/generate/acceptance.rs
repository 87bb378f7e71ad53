//! How often a draft model's token is accepted, and what a tree adds. Nothing here is timed.

use ggml_sampler::generate::{Request, Speculation};
use ggml_sampler::{Batch, Chain, Context, Model, Readback, Sample, Token, decode_sample};
use testkit::{Quant, Size};

use crate::Result;
use crate::workload::*;

const N_TOKENS: usize = 96;

/// A row for each token of `output`, drawn where that token was.
fn replay(model: &Model, chain: &Chain, prompt: &[Token], output: &[Token]) -> Result<Vec<Sample>> {
    let chain = chain.clone().readback(Readback::default().distribution());
    let mut ctx = Context::new(model, &chain, params().n_sampling_outputs_max(N_TOKENS))?;
    let mut batch = Batch::new();
    batch.prompt(0, prompt);
    for &token in &output[..output.len() - 1] {
        batch.push(0, token);
    }
    decode_sample(&mut ctx, &batch, &chain)?.iter().map(|row| Ok(row.clone()?)).collect()
}

pub fn run() -> Result {
    let (target, draft) = (load(Size::B1_7, Quant::Q8_0)?, load(Size::M135, Quant::Q8_0)?);
    let chain = |seed| endless(&target).top_k(40).temperature(0.8).dist(seed);
    let mut texts = Vec::new();

    println!("| Draft of 8 nodes | Tokens | Target passes | Tokens per pass |\n|---|---|---|---|");
    for (name, branches) in [("chain", 1), ("tree of up to 4 branches", 4)] {
        let speculation = Speculation::default().max_tokens(8).branches(branches).fixed(true);
        let mut generator =
            speculative(&target, &chain(0), drafter(&draft, &chain(0), speculation)?, speculation)?;
        let (mut tokens, mut passes) = (0, 0);
        for (seed, prompt) in (0..).zip(MIXED) {
            let prompt = tokenize(&target, prompt)?;
            let done =
                generator.complete(Request::new(&prompt[..], chain(seed)).max_tokens(N_TOKENS))?.remove(0);
            (tokens, passes) = (tokens + done.tokens.len(), passes + done.finish.stats.forward_passes);
            texts.extend((branches == 1).then_some((seed, prompt, done.tokens)));
        }
        println!("| {name} | {tokens} | {passes} | {:.2} |", tokens as f64 / passes as f64);
    }

    // Both models draw at every position of the target's text, under the same noise.
    let (mut n, mut agreed, mut optimum) = (0.0, 0.0, 0.0);
    for (seed, prompt, output) in texts {
        let rows = replay(&target, &chain(seed), &prompt, &output)?;
        for (target, draft) in rows.iter().zip(replay(&draft, &chain(seed), &prompt, &output)?) {
            let (p, q) =
                target.distribution().zip(draft.distribution()).ok_or("no distribution came back")?;
            optimum += p.iter().zip(q).map(|(p, q)| f64::from(p.min(*q))).sum::<f64>();
            agreed += f64::from(target.token == draft.token);
            n += 1.0;
        }
    }
    let (agreed, optimum) = (agreed / n, optimum / n);
    let error = (agreed * (1.0 - agreed) / n).sqrt();
    println!(
        "\nFirst-token acceptance at {n} positions: {agreed:.3} ± {error:.3}. The optimum there: {optimum:.3}."
    );
    Ok(())
}
