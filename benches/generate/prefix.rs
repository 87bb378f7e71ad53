//! Cold requests with a common prefix, until each has its first token.

use std::time::Instant;

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::{Chain, Context};
use testkit::{Quant, Size};

use crate::Result;
use crate::workload::*;

const N_COMMON: usize = 1000;
const N_OWN: usize = 20;

pub fn run() -> Result {
    let (model, chain) = (load(Size::M135, Quant::Q8_0)?, Chain::new().greedy());
    let text = model.tokenize(&corpus(Corpus::Prose)?.concat())?;
    let (common, rest) = text.split_at(N_COMMON);
    let (mut seconds, mut n_decoded) = ([0.0; 2], [0; 2]);
    for _ in 0..5 {
        for (i, n_requests) in [1, 8].into_iter().enumerate() {
            let mut generator =
                Generator::new(Context::new(&model, &chain, params().n_ctx(4096).n_seq_max(8))?);
            let start = Instant::now();
            for own in rest.chunks(N_OWN).take(n_requests) {
                generator.submit(Request::new([common, own].concat(), chain.clone()).max_tokens(1))?;
            }
            n_decoded[i] = 0;
            while !generator.is_idle() {
                for event in generator.step() {
                    let stats = event?.finish.map(|finish| finish.stats).unwrap_or_default();
                    n_decoded[i] += stats.prompt_tokens - stats.cached_tokens;
                }
            }
            seconds[i] += start.elapsed().as_secs_f64() / 5.0;
        }
    }
    println!("One request decodes {} tokens in {:.2} s.", n_decoded[0], seconds[0]);
    println!(
        "Eight decode {} in {:.2} s, {:.3} times as long.",
        n_decoded[1],
        seconds[1],
        seconds[1] / seconds[0]
    );
    Ok(())
}
