//! Where speculation and plain decoding part ways on a real model, and why. Nothing here is timed.

use ggml_sampler::generate::{Request, Speculation};
use ggml_sampler::{
    Batch, Chain, Context, Device, Logits, Model, Ranking, Readback, Sample, Token, decode_sample,
};
use testkit::{Quant, Size};

use crate::Result;
use crate::workload::*;

const N_TOKENS: usize = 64;
const N_DRAFT: usize = 4;
/// Raw log-probabilities read back for each row: all that top-k 40 can keep.
const N_TOP: usize = 48;

/// The most that two rows differ on a token that both rank among their best.
fn difference(a: &Sample, b: &Sample) -> f32 {
    let in_b = |token| b.top(Ranking::Raw).iter().find(|entry| entry.token == token);
    let gaps = a.top(Ranking::Raw).iter().filter_map(|x| Some((x.logprob - in_b(x.token)?.logprob).abs()));
    gaps.fold(0.0, f32::max)
}

/// What `chain` draws after `history` from the logits that `row` recorded, with no model and no draft.
fn redraw(chain: &Chain, n_vocab: usize, history: &[Token], row: &Sample) -> Result<Sample> {
    let mut logits = vec![f32::NEG_INFINITY; n_vocab];
    row.top(Ranking::Raw).iter().for_each(|entry| logits[entry.token as usize] = entry.logprob);
    let chain = chain.clone().readback(Readback::default().distribution());
    let mut ctx = Context::with_forward(Logits::new(&Device::cpu(), n_vocab), &chain, params())?;
    ctx.load_logits(&logits)?;
    Ok(decode_sample(&mut ctx, Batch::new().prompt(0, history), &chain)?[0].clone()?)
}

/// The control: how far batch width alone moves `rows`, with the same tokens and no speculation.
fn rounding(model: &Model, chain: &Chain, prompt: &[Token], rows: &[Sample]) -> Result<f32> {
    let mut ctx = Context::new(model, chain, params().n_sampling_outputs_max(N_DRAFT + 1))?;
    decode_sample(&mut ctx, Batch::new().prefill(0, prompt), chain)?;
    let mut wide = Vec::new();
    for chunk in rows.chunks(N_DRAFT + 1) {
        let mut batch = Batch::new();
        for row in chunk {
            batch.push(0, row.token);
        }
        wide.extend(decode_sample(&mut ctx, &batch, chain)?.iter().flatten().cloned());
    }
    Ok(rows[1..].iter().zip(&wide).map(|(a, b)| difference(a, b)).fold(0.0, f32::max))
}

#[derive(Default)]
struct Tally {
    runs: usize,
    equal: usize,
    near_ties: usize,
    crossed: usize,
    rows: usize,
    difference: f32,
    control: f32,
}

pub fn run() -> Result {
    let (target, draft) = (load(Size::M135, Quant::Q8_0)?, load(Size::M135, Quant::Q4_0)?);
    let n_vocab = target.vocabulary().n_tokens();
    let readback = Readback::default().top(Ranking::Raw, N_TOP);
    // Seed 0 is greedy.
    let chain = |seed| usual(endless(&target), if seed == 0 { 0.0 } else { 0.8 }, seed).readback(readback);
    let speculation = Speculation::default().max_tokens(N_DRAFT).fixed(true);
    let mut plain = plain(&target, &chain(1))?;
    let mut drafted = speculative(&target, &chain(1), drafter(&draft, &chain(1), speculation)?, speculation)?;

    let short = MIXED.iter().map(|&prompt| tokenize(&target, prompt)).collect::<Result<Vec<_>>>()?;
    let preamble = tokenize(&target, EDIT)?.into_iter().cycle().take(512);
    let long: Vec<_> = preamble.chain(tokenize(&target, PROSE)?).collect();

    println!(
        "| Positions | Runs | Equal | Near tie | Crossed cut-off | Rows compared | Largest difference | Width alone |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (name, prompts, n_seeds) in [("beyond 512", vec![long], 15), ("below 128", short, 7)] {
        let mut tally = Tally::default();
        for (prompt, seed) in prompts.iter().flat_map(|prompt| (0..n_seeds).map(move |seed| (prompt, seed))) {
            let request = || Request::new(&prompt[..], chain(seed)).max_tokens(N_TOKENS);
            let expected: Vec<_> =
                plain.complete(request())?.remove(0).samples.into_iter().flatten().collect();
            if seed < 2 {
                tally.control = tally.control.max(rounding(&target, &chain(seed), prompt, &expected)?);
            }
            tally.runs += 1;

            let mut history = prompt.clone();
            'run: for event in drafted.generate(request())? {
                for row in event?.samples.into_iter().flatten() {
                    let plain_row = &expected[history.len() - prompt.len()];
                    tally.rows += 1;
                    tally.difference = tally.difference.max(difference(plain_row, &row));
                    if row.token != plain_row.token {
                        let a = redraw(&chain(seed), n_vocab, &history, plain_row)?;
                        let b = redraw(&chain(seed), n_vocab, &history, &row)?;
                        if (a.token, b.token) != (plain_row.token, row.token) {
                            return Err(format!(
                                "seed {seed}: the logits do not explain position {}",
                                history.len()
                            )
                            .into());
                        }
                        let keeps = |row: &Sample, token: Token| {
                            row.distribution().is_some_and(|p| p[token as usize] > 0.0)
                        };
                        let is_tie = seed == 0 || (keeps(&a, b.token) && keeps(&b, a.token));
                        *(if is_tie { &mut tally.near_ties } else { &mut tally.crossed }) += 1;
                        break 'run;
                    }
                    history.push(row.token);
                }
            }
            tally.equal += usize::from(history.len() == prompt.len() + N_TOKENS);
        }
        let Tally { runs, equal, near_ties, crossed, rows, difference, control } = tally;
        println!(
            "| {name} | {runs} | {equal} | {near_ties} | {crossed} | {rows} | {difference:.2} | {control:.2} |"
        );
    }
    Ok(())
}
