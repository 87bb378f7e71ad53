//! The generator beside llama.cpp's own loop.

use ggml_sampler::Context;
use ggml_sampler::generate::{Generator, Request};
use testkit::{Quant, Size};

use crate::Result;
use crate::peer::Peer;
use crate::race::{Ours, Score, race};
use crate::workload::*;

pub fn run() -> Result {
    let model = load(Size::M135, Quant::Q8_0)?;
    let chain = |seed| usual(endless(&model), 0.8, seed);
    println!("| Sequences | Ours, tokens/s | llama.cpp, tokens/s | Ratio |\n|---|---|---|---|");
    for (n_seq, n_tokens, n_rounds) in [(1, 128, 3), (8, 64, 2)] {
        // No two prompts start alike, so that our caches share nothing that llama.cpp's do not.
        let prompts = (1..=n_seq).map(|i| model.tokenize(&format!("{i}. The lighthouse keeper had")));
        let prompts = prompts.collect::<std::result::Result<Vec<_>, _>>()?;
        let mut scores = [Score::default(); 2];
        for round in 0..n_rounds {
            let mut generator = Generator::new(Context::new(&model, &chain(0), params().n_seq_max(n_seq))?);
            let requests =
                prompts.iter().map(|prompt| Request::new(&prompt[..], chain(round)).max_tokens(n_tokens));
            let mut peer = Peer::new(&model, &prompts, Sampling::Default, n_tokens, round as u32, None)?;
            race(&mut [&mut Ours::new(&mut generator, requests)?, &mut peer], &mut scores)?;
        }
        let [ours, theirs] = scores.map(|score| score.rate());
        println!("| {n_seq} | {ours:.1} | {theirs:.1} | {:.3} |", ours / theirs);
    }
    Ok(())
}
