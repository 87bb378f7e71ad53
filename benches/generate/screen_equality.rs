//! Over 100,000 tokens on real models, the screened head draws what the real one does.

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{Chain, Context, Screen, Token};
use testkit::{Quant, Size};

use crate::workload::*;
use crate::{Result, grammar};

const N_TOKENS: usize = 112;
const JSON: Prompt =
    ("List ten cities as a JSON array of objects, with country and population.", "```json\n");

/// A model, how many sequences run at once, and the fewest tokens to compare.
const CASES: [(Size, Quant, usize, usize); 6] = [
    (Size::M135, Quant::Q8_0, 1, 3_000),
    (Size::M135, Quant::Q8_0, 8, 30_000),
    (Size::M135, Quant::Q4_0, 4, 10_000),
    (Size::M135, Quant::Q4_0, 8, 50_000),
    (Size::M135, Quant::F16, 8, 4_000),
    (Size::M360, Quant::Q8_0, 8, 4_000),
];

pub fn run() -> Result {
    println!("| Model | Sequences | Tokens | Unequal | Took the real head | Largest error, σ |");
    println!("|---|--:|--:|--:|--:|--:|");
    let mut n_unequal_in_all = 0;
    for (size, quant, n_seq, n_wanted) in CASES {
        let model = load(size, quant)?;
        let (grammars, schema) =
            (GrammarCache::new(model.vocabulary(), 1)?, Grammar::json_schema(&grammar::schema())?);
        let generator = |screen| -> Result<_> {
            let params = params().n_ctx(2 * N_CTX).n_seq_max(n_seq).screen(screen);
            Ok(Generator::new(Context::new(&model, &chain(3, 0).constrained(), params)?))
        };
        let mut generators = [generator(Screen::On)?, generator(Screen::Off)?];
        let (mut n_tokens, mut n_unequal, mut seed) = (0, 0, 0);
        while n_tokens < n_wanted {
            let mut texts = [Vec::new(), Vec::new()];
            for (generator, texts) in generators.iter_mut().zip(&mut texts) {
                for seed in seed..seed + n_seq {
                    let prompts = [PROSE, CODE, JSON, MIXED[2], MIXED[3], MIXED[4], grammar::PROMPT];
                    let (prompt, chain) = (prompts[seed % prompts.len()], chain(seed % 4, seed as u64));
                    let request = Request::new(tokenize(&model, prompt)?, chain).max_tokens(N_TOKENS);
                    let is_constrained = prompt == grammar::PROMPT;
                    let request = if is_constrained {
                        request.constraint(grammars.checkout(&schema)?)
                    } else {
                        request
                    };
                    generator.submit(request.jump_forward(false))?;
                }
                *texts = finish(generator)?;
            }
            let [screened, real] = texts;
            n_tokens += real.len();
            n_unequal += real.iter().zip(&screened).filter(|(a, b)| a != b).count()
                + real.len().abs_diff(screened.len());
            seed += n_seq;
        }
        let ctx = generators[0].context();
        let (n_whole, error) = (ctx.stats().whole_rows, ctx.screening()?.largest_error);
        println!("| {size:?} {quant} | {n_seq} | {n_tokens} | {n_unequal} | {n_whole} | {error:.2} |");
        n_unequal_in_all += n_unequal;
    }
    if n_unequal_in_all == 0 { Ok(()) } else { Err("a screened token differs from the real head's".into()) }
}

/// One of four random chains, of which the last covers them all.
fn chain(kind: usize, seed: u64) -> Chain {
    match kind {
        0 => usual(Chain::new(), 0.8, seed),
        1 => Chain::new().temperature(0.8).dist(seed),
        2 => Chain::new().min_p(0.05).temperature(1.2).dist(seed),
        _ => usual(Chain::new().penalties(Penalties { repetition: 1.1, ..Penalties::default() }), 0.8, seed),
    }
}

/// All tokens, in the order in which they come.
fn finish(generator: &mut Generator) -> Result<Vec<Token>> {
    let mut tokens = Vec::new();
    while !generator.is_idle() {
        for event in generator.step() {
            tokens.extend(event?.tokens);
        }
    }
    Ok(tokens)
}
