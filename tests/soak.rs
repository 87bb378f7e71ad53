//! Memory stays flat over ten thousand requests and a million sampled rows.
//!
//! Resident memory counts ggml's and llama.cpp's heaps too, which a Rust allocator would not see. It
//! belongs to the whole process, so this program holds one test.

#![cfg(target_os = "linux")]

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, NgramDrafter, Request, Speculation};
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{Chain, Context, ContextParams, Model, Ranking, Readback, Token};
use testkit::{Arch, Tiny};

const N_REQUESTS: usize = 10_000;
const N_SLOTS: usize = 3;

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

fn chain(i: usize) -> Chain {
    let chain = Chain::new().bitmask().min_tokens(usize::MAX, [0, 2]);
    let chain = chain
        .penalties(Penalties { frequency: 0.01 * (i % 5) as f32, ..Penalties::default() })
        .top_k(2 + i % 7);
    chain.temperature(0.8).dist(i as u64).readback(Readback::default().top(Ranking::Raw, 2))
}

#[test]
fn memory_stays_flat() {
    let model = Model::load(Tiny::new(Arch::Dense).n_vocab(288).size(64, 1).path()).unwrap();
    let speculation = Speculation::default().max_tokens(8).branches(2).fixed(true);
    let params = speculation.target_params(ContextParams::default().n_ctx(256).threads(1), N_SLOTS);
    let ctx = Context::new(&model, &chain(6), params).unwrap();
    let mut generator =
        Generator::speculative(ctx, NgramDrafter::default().min_match(1), speculation).unwrap();
    // More grammars than the cache holds.
    let grammars = GrammarCache::new(model.vocabulary(), 4).unwrap();

    let (mut n_rows, mut warm) = (0, 0);
    for i in 0..N_REQUESTS {
        let prompt: Vec<_> = (0..4 + i % 12).map(|j| (3 + (i / 3 + 7 * j) % 280) as Token).collect();
        let mut request =
            Request::new(prompt, chain(i)).max_tokens(44 + i % 20).n(1 + usize::from(i % 9 == 0));
        if i % 4 == 0 {
            let grammar = Grammar::regex(&format!("([a-d]{{1,{}}}: yes, )+", 2 + i / 100 % 9)).unwrap();
            request = request.constraint(grammars.checkout(&grammar).unwrap());
        }
        let id = generator.submit(request.stop([format!("stop {i}")])).unwrap();
        while generator.n_queued() > 0 {
            n_rows += generator.step().into_iter().map(|event| 1 + event.unwrap().draft.len()).sum::<usize>();
        }
        if i % 50 == 0 {
            generator.cancel(id);
        }
        if i == N_REQUESTS / 5 {
            warm = resident_kib();
        }
    }

    let end = resident_kib();
    println!("{n_rows} rows; {warm} KiB after a fifth of the requests, {end} KiB after all");
    assert!(n_rows >= 1_000_000, "{n_rows} rows");
    // A leak of one allocation for each row would be 25 MiB, and of 130 bytes for each request 1 MiB.
    assert!(end <= warm + 1024, "{warm} KiB grew to {end} KiB");
}
