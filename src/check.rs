//! A test helper that compares what a sampler does in the graph with its reference code on the host.

use crate::program::noise::Key;
use crate::samplers::{Row, Sampler};
use crate::{
    Batch, Chain, Context, ContextParams, Device, Error, Form, Logits, Readback, Result, Token, decode_sample,
};

const N_ROWS: usize = 8;
const N_BATCHES: u64 = 8;
const N_VOCAB: usize = 1000;
const HISTORY_LEN: usize = 24;
const PROMPT_LEN: usize = HISTORY_LEN / 2;
/// The largest difference that is allowed between a probability in the graph and on the host.
const TOLERANCE: f64 = 1e-4;

/// Checks that `sampler` gives the same distribution in the graph as on the host.
///
/// It tests [`Form::Device`] and the form that [`Form::Auto`] picks, on 64 seeded rows of 1,000 logits. The rows are
/// peaked and flat, with and without banned tokens. It also checks that the sampler's neutral values change nothing.
///
/// ```
/// use ggml_sampler::{Device, check_sampler, samplers::MinP};
///
/// check_sampler(MinP(0.1), &Device::cpu())?;
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
///
/// # Errors
/// [`Error::Mismatch`] for the first probability that is more than 10⁻⁴ off, and any error from
/// building or running the sampler.
pub fn check_sampler(sampler: impl Sampler, device: &Device) -> Result<()> {
    let finish = |chain: Chain| chain.dist(0).readback(Readback::default().distribution());
    let (with, without) = (finish(Chain::new().then(sampler)), finish(Chain::new()));
    for form in [Form::Auto, Form::Device] {
        let params = ContextParams::default().n_seq_max(N_ROWS).form(form);
        let mut ctx = Context::with_forward(Logits::scripted(device, N_VOCAB, test_logits), &with, params)?;
        let form = ctx.form();
        for seed in 0..N_BATCHES {
            let mut batch = Batch::new();
            for seq in 0..N_ROWS {
                ctx.clear(seq)?;
                // The power favours low ids, so that the history has repeats for penalties to act on.
                let token =
                    |i| (Key::new(seed, seq as u32, i, 0).uniform().powi(4) * N_VOCAB as f64) as Token;
                let history: Vec<_> = (0..HISTORY_LEN).map(token).collect();
                let (prompt, output) = history.split_at(PROMPT_LEN);
                batch.prefill(seq, prompt).extend(seq, &output[1..]).push(seq, output[0]);
            }
            // One row of each batch has a chain without the sampler, and so gets its neutral values.
            let neutral_seq = seed as usize % N_ROWS;
            ctx.set_chain(neutral_seq, Some(without.clone()))?;
            for (seq, output) in decode_sample(&mut ctx, &batch, &with)?.iter().enumerate() {
                let (neutral, history) = (seq == neutral_seq, ctx.history(seq)?);
                let found = output.as_ref().ok().and_then(|sample| sample.distribution());
                let expected = probs_on_host(if neutral { &without } else { &with }, history)?;
                for (token, expected) in expected.into_iter().enumerate() {
                    let found = found.map_or(0.0, |found| f64::from(found[token]));
                    if found.is_nan() || (found - expected).abs() > TOLERANCE {
                        let values = if neutral { "neutral values" } else { "its own values" };
                        return Err(Error::Mismatch(format!(
                            "with {values} in the {form} form, token {token} has probability {found}, \
                             but {expected} on the host"
                        )));
                    }
                }
            }
        }
    }
    Ok(())
}

/// The probability of each token after `history`, by the host form of `chain`.
fn probs_on_host(chain: &Chain, history: &[Token]) -> Result<Vec<f64>> {
    let (mut logits, mut probs) = (vec![0.0; N_VOCAB], vec![0.0; N_VOCAB]);
    test_logits(history, &mut logits);
    let candidates = chain.sample_on_host(Row::new(history).with_prompt_len(PROMPT_LEN), &logits)?.candidates;
    candidates
        .iter()
        .zip(candidates.probs())
        .for_each(|(candidate, prob)| probs[candidate.token as usize] = prob);
    Ok(probs)
}

/// Fills `logits` with random values that depend only on `history`. About half of all rows also have -inf and NaN.
fn test_logits(history: &[Token], logits: &mut [f32]) {
    let seed =
        history.iter().fold(0u64, |seed, &token| seed.wrapping_mul(1_000_003).wrapping_add(token.into()));
    let key = Key::new(seed, 0, 0, 0);
    let (scale, with_bans) = (0.5 + 2.5 * key.uniform(), seed % 2 == 0);
    for (token, logit) in (0..).zip(logits) {
        *logit = match token % 7 {
            3 if with_bans => f32::NEG_INFINITY,
            5 if with_bans => f32::NAN,
            _ => (key.gumbel(token) * scale - 2.0) as f32,
        };
    }
}
