//! The generator's own time at ten times the load, on a model that costs next to nothing.

use std::time::{Duration, Instant};

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::{Chain, Context, ContextParams, Device, Logits, Result, Token, TokenKind, Vocabulary};

const N_ROUNDS: usize = 9;

struct Bench {
    generator: Generator,
    grammars: GrammarCache,
}

type Load = fn(&mut Bench, usize) -> Result<()>;

/// Each record has a sampled token, and eight that are forced.
fn jumps(bench: &mut Bench, n_tokens: usize) -> Result<()> {
    let matcher = bench
        .grammars
        .checkout(&Grammar::lark("start: record+ \".\"\nrecord: /[01]/ \"2\" \"3456\" \"789\"")?)?;
    let done = bench.generator.complete(request().constraint(matcher).max_tokens(n_tokens))?.remove(0);
    assert!(done.tokens.len() == n_tokens && done.finish.stats.forced > n_tokens * 8 / 10);
    Ok(())
}

fn queue(bench: &mut Bench, n_requests: usize) -> Result<()> {
    let ids = (0..n_requests).map(|_| bench.generator.submit(request())).collect::<Result<Vec<_>>>()?;
    assert!(ids.into_iter().all(|id| bench.generator.cancel(id)));
    Ok(())
}

fn stops(bench: &mut Bench, n_stops: usize) -> Result<()> {
    let strings = (0..n_stops).map(|i| format!("{:08}.", i * 7919 % 100_003));
    let done = bench.generator.complete(request().stop(strings).max_tokens(1000))?.remove(0);
    assert_eq!(done.tokens.len(), 1000);
    Ok(())
}

fn request() -> Request {
    Request::new([0], Chain::new().bitmask().greedy())
}

pub fn run() -> Result<()> {
    let pieces = "0123456789.".chars().map(|c| (c.to_string(), TokenKind::Text));
    let vocabulary = Vocabulary::from_pieces(pieces.chain([("</s>".into(), TokenKind::End)]));
    let model = Logits::scripted(&Device::cpu(), vocabulary.n_tokens(), |_: &[Token], logits: &mut [f32]| {
        logits.fill(0.0)
    });
    let params = ContextParams::default().n_ctx(20_000).threads(1);
    let ctx = Context::with_forward(
        model.with_vocabulary(vocabulary.clone()),
        &Chain::new().bitmask().greedy(),
        params,
    )?;
    let mut bench = Bench { generator: Generator::new(ctx), grammars: GrammarCache::new(&vocabulary, 1)? };

    println!("\nTen times the load\n");
    println!("| Load | Size | ms | ms at ten times | Ratio |\n|---|--:|--:|--:|--:|");
    let loads: [(_, Load, _); 3] = [
        ("Output tokens under jump-forward", jumps, 1800),
        ("Requests queued and cancelled", queue, 6000),
        ("Stop strings, over 1,000 tokens", stops, 6500),
    ];
    for (name, load, size) in loads {
        let mut times: [Vec<Duration>; 2] = Default::default();
        for _ in 0..N_ROUNDS {
            for (times, size) in times.iter_mut().zip([size, 10 * size]) {
                let start = Instant::now();
                load(&mut bench, size)?;
                times.push(start.elapsed());
            }
        }
        let [small, large] = times.map(|times| 1e3 * super::median(times));
        println!("| {name} | {size} | {small:.1} | {large:.1} | {:.1} |", large / small);
    }
    Ok(())
}
