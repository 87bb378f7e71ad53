//! What the reproducible mode costs, and that it holds on a real model.

use std::hash::{DefaultHasher, Hash, Hasher};

use ggml_sampler::generate::{Generator, ModelDrafter, NgramDrafter, Request, Speculation};
use ggml_sampler::{Context, ContextParams, Model, Readback, Screen, Token};
use testkit::{Quant, Size};

use crate::Result;
use crate::race::{Ours, Score, race};
use crate::workload::*;

const N_PROMPT: usize = 900;
const N_TOKENS: usize = 128;
const N_NEIGHBOURS: usize = 7;

fn roomy() -> ContextParams {
    params().n_ctx(2 * N_CTX)
}

/// The first `len` tokens of a text that no other seed starts alike.
fn prompt(model: &Model, seed: usize, len: usize) -> Result<Vec<Token>> {
    let mut tokens = model.tokenize(&format!("{seed}. "))?;
    for part in MIXED.iter().chain([&EDIT]).cycle().skip(seed).take(24) {
        tokens.extend(tokenize(model, *part)?);
    }
    Ok(tokens[..len].to_vec())
}

pub fn speed() -> Result {
    println!(
        "| Model | Sequences | Prompt | Usual tokens/s | Decoding | Reading the prompt |\n|---|--:|--:|--:|--:|--:|"
    );
    for quant in [Quant::Q8_0, Quant::Q4_0, Quant::F16] {
        let model = load(Size::M135, quant)?;
        for (n_seq, n_prompt) in [(1, 32), (1, N_PROMPT), (8, 32)] {
            let (chain, mut scores) = (usual(endless(&model), 0.8, 1), [Score::default(); 2]);
            let generator = |on| {
                Context::new(&model, &chain, roomy().n_seq_max(n_seq).reproducible(on)).map(Generator::new)
            };
            let [mut usual, mut reproducible] = [generator(false)?, generator(true)?];
            for round in 0..2 {
                let prompts = (0..n_seq)
                    .map(|i| prompt(&model, 8 * round + i, n_prompt))
                    .collect::<Result<Vec<_>>>()?;
                let requests =
                    || prompts.iter().map(|prompt| Request::new(&prompt[..], chain.clone()).max_tokens(48));
                race(
                    &mut [
                        &mut Ours::new(&mut usual, requests())?,
                        &mut Ours::new(&mut reproducible, requests())?,
                    ],
                    &mut scores,
                )?;
            }
            let [usual, ours] = scores;
            let (rate, reading) = (usual.rate(), usual.first.seconds / ours.first.seconds);
            println!(
                "| 135M {quant} | {n_seq} | {n_prompt} | {rate:.0} | {:.2} | {reading:.2} |",
                ours.rate() / rate
            );
        }
    }
    Ok(())
}

/// The ways of serving a request that are compared with serving it alone.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Way {
    Alone,
    WarmCache,
    OneThread,
    AmongOthers,
    DraftModel,
    Ngrams,
    /// Only tokens are compared, since a screen does not compute every logit.
    Screened,
}

pub fn equality() -> Result {
    use Way::*;
    let draft = load(Size::M135, Quant::Q4_0)?;
    println!("| Model | Way | Runs | Equal |\n|---|---|--:|--:|");
    let mut are_all_equal = true;
    for (quant, n_runs) in [(Quant::Q8_0, 10), (Quant::F16, 2), (Quant::Q4_0, 2)] {
        let model = load(Size::M135, quant)?;
        let expected =
            (0..n_runs).map(|seed| serve(&model, &draft, Alone, seed)).collect::<Result<Vec<_>>>()?;
        for way in [WarmCache, OneThread, AmongOthers, DraftModel, Ngrams, Screened] {
            let mut n_equal = 0;
            for (seed, (tokens, hashes)) in expected.iter().enumerate() {
                let found = serve(&model, &draft, way, seed)?;
                n_equal += usize::from(found.0 == *tokens && (way == Screened || found.1 == *hashes));
            }
            println!("| 135M {quant} | {way:?} | {n_runs} | {n_equal} |");
            are_all_equal &= n_equal == n_runs;
        }
    }
    if are_all_equal { Ok(()) } else { Err("a reproducible generation did not repeat".into()) }
}

/// A request's tokens, and for each a hash of the bits of all probabilities.
fn serve(model: &Model, draft: &Model, way: Way, seed: usize) -> Result<(Vec<Token>, Vec<u64>)> {
    let quiet = endless(model).temperature(0.8).dist(seed as u64);
    let chain = if way == Way::Screened { quiet } else { quiet.readback(Readback::default().distribution()) };
    let (params, tree) = (roomy().reproducible(true), Speculation::default().max_tokens(3).branches(2));
    let context = |params| Context::new(model, &chain, params);
    let mut generator = match way {
        Way::Alone | Way::WarmCache => Generator::new(context(params)?),
        Way::OneThread => Generator::new(context(params.threads(1))?),
        Way::AmongOthers => Generator::new(context(params.n_seq_max(1 + N_NEIGHBOURS))?),
        Way::Screened => Generator::new(context(params.screen(Screen::On))?),
        Way::DraftModel => {
            let drafter = ModelDrafter::new(Context::new(
                draft,
                tree.draft_layout(&chain),
                tree.draft_params(roomy(), 1),
            )?);
            Generator::speculative(context(tree.target_params(params, 1))?, drafter, tree.fixed(true))?
        }
        Way::Ngrams => {
            Generator::speculative(context(tree.target_params(params, 1))?, NgramDrafter::default(), tree)?
        }
    };
    let request = |prompt: Vec<Token>, n_tokens| Request::new(prompt, chain.clone()).max_tokens(n_tokens);
    if way == Way::WarmCache {
        generator.complete(request(prompt(model, seed, 601 + seed)?, 5))?;
    }

    let (mut tokens, mut hashes, mut id) = (Vec::new(), Vec::new(), None);
    let (mut n_started, mut n_running) = (0, 0);
    for step in 0.. {
        if way == Way::AmongOthers && n_running < N_NEIGHBOURS {
            generator.submit(request(
                prompt(model, 100 + n_started, 4 + n_started % 9)?,
                10 + n_started % 5 * 9,
            ))?;
            (n_started, n_running) = (n_started + 1, n_running + 1);
        }
        if step == N_NEIGHBOURS {
            id = Some(generator.submit(request(prompt(model, seed, N_PROMPT)?, N_TOKENS))?);
        }
        for event in generator.step() {
            let event = event?;
            if Some(event.request) != id {
                n_running -= usize::from(event.finish.is_some());
                continue;
            }
            tokens.extend(event.tokens);
            hashes
                .extend(event.samples.iter().flatten().filter_map(|sample| sample.distribution()).map(hash));
        }
        if tokens.len() == N_TOKENS {
            break;
        }
    }
    Ok((tokens, hashes))
}

fn hash(values: &[f32]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytemuck::cast_slice::<_, u32>(values).hash(&mut hasher);
    hasher.finish()
}
