//! The screened head beside the real one, and beside llama.cpp's own loop.

use std::path::Path;
use std::time::Instant;

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, ModelDrafter, Request, Speculation};
use ggml_sampler::{Chain, Context, Model, Screen};
use serde::Serialize;
use testkit::{Quant, Size};

use crate::peer::Peer;
use crate::race::{Ours, Score, race};
use crate::workload::*;
use crate::{Result, grammar};

const SCREENS: [Screen; 2] = [Screen::On, Screen::Off];

#[derive(Serialize)]
struct Figures {
    model: &'static str,
    vocab: usize,
    chain: &'static str,
    sequences: usize,
    ours_tps: f64,
    unscreened_tps: f64,
    llama_tps: f64,
}

/// A model, under the name that the figures give it.
struct Subject(&'static str, Model);

pub fn run() -> Result {
    let small = Subject("SmolLM2-135M", load(Size::M135, Quant::Q8_0)?);
    let wide = Subject("SmolLM2-135M, widened", widened(262_144)?);
    let medium = Subject("SmolLM2-135M, widened", widened(151_936)?);
    let large = Subject("SmolLM2-360M", load(Size::M360, Quant::Q8_0)?);
    let subjects = [&small, &medium, &wide, &large];

    println!("| Model | Tokens | Set-up, ms | Copy, MB |\n|---|--:|--:|--:|");
    for Subject(name, model) in subjects {
        let make = |screen| -> Result<_> {
            let start = Instant::now();
            let ctx = Context::new(model, &Chain::new().greedy(), params().n_ctx(256).screen(screen))?;
            Ok((start.elapsed().as_secs_f64(), ctx.screening().map_or(0, |screening| screening.n_bytes)))
        };
        // A model's first context also pays for memory that the later ones reuse.
        let [_, (without, _), (with, n_bytes)] = [make(Screen::Off)?, make(Screen::Off)?, make(Screen::On)?];
        let (ms, megabytes) = (1e3 * (with - without), n_bytes as f64 / 1e6);
        println!("| {name} | {} | {ms:.0} | {megabytes:.1} |", model.vocabulary().n_tokens());
    }

    println!(
        "\n| Model | Tokens | Chain | Sequences | Tokens/s | Over unscreened | Over llama.cpp | Rows computed |"
    );
    println!("|---|--:|---|--:|--:|--:|--:|--:|");
    let mut table = Vec::new();
    for subject in subjects {
        for sampling in Sampling::ALL {
            table.push(plain(subject, sampling, 1)?);
        }
    }
    for n_seq in [2, 8, 16, 32] {
        for sampling in Sampling::ALL {
            table.push(plain(&small, sampling, n_seq)?);
        }
        table.push(plain(&wide, Sampling::Default, n_seq)?);
    }
    table.extend([schema(&small)?, schema(&large)?, drafted(&large, &small.1)?]);

    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/bench/screen.json");
    std::fs::create_dir_all(file.parent().ok_or("the file has no directory")?)?;
    std::fs::write(&file, serde_json::to_string_pretty(&table)? + "\n")?;
    println!("\nWrote {}", file.display());
    Ok(())
}

fn plain(subject: &Subject, sampling: Sampling, n_seq: usize) -> Result<Figures> {
    let (model, n_tokens) = (&subject.1, (N_CTX / n_seq - 10).min(if n_seq == 1 { 64 } else { 32 }));
    let chain = |seed| sampling.after(endless(model), seed);
    let [mut screened, mut unscreened] = generators(|screen| {
        Ok(Generator::new(Context::new(model, &chain(0), params().n_seq_max(n_seq).screen(screen))?))
    })?;
    let mut scores = [Score::default(); 3];
    for round in 0..if n_seq == 1 { 3 } else { 1 } {
        // No two prompts start alike, so that our caches share nothing that llama.cpp's do not.
        let prompts = (1..=n_seq).map(|i| model.tokenize(&format!("{i}. {}", OPENINGS[(round + i) % 3])));
        let prompts = prompts.collect::<std::result::Result<Vec<_>, _>>()?;
        let requests = || {
            let request = |(seed, prompt)| Request::new(prompt, chain(seed)).max_tokens(n_tokens);
            (round as u64..).zip(prompts.iter().cloned()).map(request)
        };
        let mut peer = Peer::new(model, &prompts, sampling, n_tokens, round as u32, None)?;
        race(
            &mut [
                &mut Ours::new(&mut screened, requests())?,
                &mut Ours::new(&mut unscreened, requests())?,
                &mut peer,
            ],
            &mut scores,
        )?;
    }
    Ok(report(subject, sampling.name(), n_seq, scores, [&screened, &unscreened]))
}

/// The default chain under a JSON Schema. No token is forced, so that each is drawn, as llama.cpp's are.
fn schema(subject: &Subject) -> Result<Figures> {
    const MAX_TOKENS: usize = 128;
    let (model, chain) = (&subject.1, |seed| usual(Chain::new().bitmask(), 0.8, seed));
    let prompt = [tokenize(model, grammar::PROMPT)?];
    let (grammars, schema) =
        (GrammarCache::new(model.vocabulary(), 1)?, Grammar::json_schema(&grammar::schema())?);
    let [mut screened, mut unscreened] =
        generators(|screen| Ok(Generator::new(Context::new(model, &chain(0), params().screen(screen))?)))?;
    let mut scores = [Score::default(); 3];
    for seed in 0..2 {
        let request = || -> Result<_> {
            let request =
                Request::new(&prompt[0][..], chain(seed)).max_tokens(MAX_TOKENS).jump_forward(false);
            Ok([request.constraint(grammars.checkout(&schema)?)])
        };
        let mut peer =
            Peer::new(model, &prompt, Sampling::Default, MAX_TOKENS, seed as u32, Some(&grammar::gbnf()))?;
        race(
            &mut [
                &mut Ours::new(&mut screened, request()?)?,
                &mut Ours::new(&mut unscreened, request()?)?,
                &mut peer,
            ],
            &mut scores,
        )?;
    }
    Ok(report(subject, "default, schema", 1, scores, [&screened, &unscreened]))
}

/// Drafts of 3 tokens, with both heads screened or neither. llama.cpp's loop has no drafter.
fn drafted(subject: &Subject, draft: &Model) -> Result<Figures> {
    const N_TOKENS: usize = 160;
    let (model, speculation) = (&subject.1, Speculation::default().max_tokens(3).fixed(true));
    let (chain, prompt) = (usual(endless(model), 0.8, 1), [tokenize(model, CODE)?]);
    let [mut screened, mut unscreened] = generators(|screen| {
        let params = params().screen(screen);
        let target = Context::new(model, &chain, speculation.target_params(params.clone(), 1))?;
        let draft =
            Context::new(draft, speculation.draft_layout(&chain), speculation.draft_params(params, 1))?;
        Ok(Generator::speculative(target, ModelDrafter::new(draft), speculation)?)
    })?;
    let request = || [Request::new(&prompt[0][..], chain.clone()).max_tokens(N_TOKENS)];
    let (mut peer, mut scores) =
        (Peer::new(model, &prompt, Sampling::Default, N_TOKENS, 1, None)?, [Score::default(); 3]);
    race(
        &mut [
            &mut Ours::new(&mut screened, request())?,
            &mut Ours::new(&mut unscreened, request())?,
            &mut peer,
        ],
        &mut scores,
    )?;
    Ok(report(subject, "default, drafted by 135M", 1, scores, [&screened, &unscreened]))
}

fn generators(make: impl Fn(Screen) -> Result<Generator>) -> Result<[Generator; 2]> {
    Ok([make(SCREENS[0])?, make(SCREENS[1])?])
}

fn report(
    subject: &Subject,
    chain: &'static str,
    sequences: usize,
    scores: [Score; 3],
    ours: [&Generator; 2],
) -> Figures {
    let (model, vocab) = (subject.0, subject.1.vocabulary().n_tokens());
    let [ours_tps, unscreened_tps, llama_tps] = scores.map(|score| score.rate());
    let [computed, all] = ours.map(|generator| generator.context().stats().head_rows as f64);
    println!(
        "| {model} | {vocab} | {chain} | {sequences} | {ours_tps:.1} | {:.3} | {:.3} | {:.2}% |",
        ours_tps / unscreened_tps,
        ours_tps / llama_tps,
        100.0 * computed / all
    );
    Figures { model, vocab, chain, sequences, ours_tps, unscreened_tps, llama_tps }
}
