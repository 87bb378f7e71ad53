//! This library, through its public API.

use ggml_sampler::samplers::{Dry, Penalties};
use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Logits, decode_sample};

use crate::cases::{Case, PENALTY_WINDOW, SEED, Step};
use crate::{Contender, TURN_STEPS};

/// One sequence per row, each of which goes on with the token that it drew.
pub struct Ours {
    context: Context,
    chain: Chain,
    batch: Batch,
    tokens: Vec<u32>,
}

impl Ours {
    pub fn new(case: &Case, history: &[u32], threads: usize) -> Self {
        let chain = case.steps.iter().fold(Chain::new(), |chain, &step| extend(chain, step, history.len()));
        let params = ContextParams::default()
            .n_ctx(case.rows * (history.len() + 2 * TURN_STEPS))
            .n_seq_max(case.rows)
            .n_sampling_outputs_max(case.rows)
            .threads(threads);
        let mut context =
            Context::with_forward(Logits::new(&Device::cpu(), case.vocab), &chain, params).unwrap();
        let (mut batch, (&last, earlier)) = (Batch::new(), history.split_last().unwrap());
        for seq in 0..case.rows {
            context.set_chain(seq, Some(chain.clone().stream(seq as u32))).unwrap();
            batch.clear();
            batch.extend(seq, earlier);
            decode_sample(&mut context, &batch, &chain).unwrap();
        }
        Self { context, chain, batch, tokens: vec![last; case.rows] }
    }
}

impl Contender for Ours {
    fn load(&mut self, logits: &[f32]) {
        self.context.load_logits(logits).unwrap();
    }

    fn step(&mut self) -> &[u32] {
        self.batch.clear();
        for (seq, &token) in self.tokens.iter().enumerate() {
            self.batch.push(seq, token);
        }
        let outputs = decode_sample(&mut self.context, &self.batch, &self.chain).unwrap();
        for (token, output) in self.tokens.iter_mut().zip(outputs.iter()) {
            *token = output.as_ref().unwrap().token;
        }
        &self.tokens
    }
}

fn extend(chain: Chain, step: Step, dry_window: usize) -> Chain {
    let seed = u64::from(SEED);
    match step {
        Step::Penalties { repetition, frequency, presence } => chain.penalties(Penalties {
            repetition,
            frequency,
            presence,
            last_n: PENALTY_WINDOW,
            ..Penalties::default()
        }),
        Step::Dry { multiplier } => chain.dry(Dry { multiplier, last_n: dry_window, ..Dry::default() }),
        Step::TopNSigma(n) => chain.top_n_sigma(n),
        Step::TopK(k) => chain.top_k(k),
        Step::Typical(p) => chain.typical(p),
        Step::TopP(p) => chain.top_p(p),
        Step::MinP(p) => chain.min_p(p),
        Step::Xtc { probability, threshold } => chain.xtc(probability, threshold),
        Step::Temperature(t) => chain.temperature(t),
        Step::DynamicTemperature { temperature, range } => chain.dynamic_temperature(temperature, range, 1.0),
        Step::Greedy => chain.greedy(),
        Step::Dist => chain.dist(seed),
        Step::Mirostat { tau, eta } => chain.mirostat(tau, eta, seed),
        Step::MirostatV2 { tau, eta } => chain.mirostat_v2(tau, eta, seed),
        Step::AdaptiveP { target, decay } => chain.adaptive_p(target, decay, seed),
    }
}
