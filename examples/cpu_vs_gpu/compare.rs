//! Draws from equal logits in every form, and decides whether rounding explains each difference.

use std::time::{Duration, Instant};

use ggml_sampler::samplers::{Breakers, Dry, Penalties};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Form, Logits, Result, Row, Token, decode_sample,
};

/// Each sampler alone, and the usual chains. Every id is below 64.
pub fn chains() -> Vec<(&'static str, Chain)> {
    let new = Chain::new;
    let penalties = Penalties { repetition: 1.2, presence: 0.3, frequency: 0.2, ..Penalties::default() };
    let dry = Dry {
        multiplier: 0.8,
        allowed_length: 1,
        last_n: 64,
        breakers: Breakers::from_tokens([vec![9]]),
        ..Dry::default()
    };
    let usual = |chain: Chain| chain.top_k(40).top_p(0.95).min_p(0.05).temperature(0.8);
    vec![
        ("greedy", new().greedy()),
        ("dist", new().dist(0)),
        ("temperature", new().temperature(0.8).dist(0)),
        ("top_k", new().top_k(40).dist(0)),
        ("top_p", new().top_p(0.9).dist(0)),
        ("min_p", new().min_p(0.05).dist(0)),
        ("min_keep", new().min_p(0.5).min_keep(5).dist(0)),
        ("typical", new().typical(0.9).dist(0)),
        ("top_n_sigma", new().top_n_sigma(2.0).dist(0)),
        ("xtc", new().xtc(0.7, 0.05).dist(0)),
        ("dynamic_temperature", new().dynamic_temperature(1.0, 0.5, 1.3).dist(0)),
        ("mirostat", new().mirostat(3.0, 0.1, 0)),
        ("mirostat_v2", new().mirostat_v2(3.0, 0.1, 0)),
        ("adaptive_p", new().adaptive_p(0.3, 0.9, 0)),
        ("logit_bias", new().logit_bias([(1, 4.0), (2, -3.0), (3, f32::NEG_INFINITY)]).dist(0)),
        ("penalties", new().penalties(penalties).dist(0)),
        ("dry", new().dry(dry.clone()).dist(0)),
        ("allowed_tokens", new().allowed_tokens((0..64).step_by(3)).dist(0)),
        ("banned_sequences", new().banned_sequences(vec![vec![0], vec![1, 2], vec![2, 2, 3]]).dist(0)),
        ("min_tokens", new().min_tokens(100, [0, 1]).dist(0)),
        ("default", usual(new()).dist(0)),
        ("default_narrow", usual(new()).max_top_k(64).dist(0)),
        ("default_penalties", usual(new().penalties(penalties)).max_top_k(64).dist(0)),
        ("vllm", new().penalties(penalties).temperature(0.8).min_p(0.02).top_k(100).top_p(0.9).dist(0)),
        (
            "everything",
            usual(new().bitmask().penalties(penalties).dry(dry).top_n_sigma(4.0))
                .typical(0.98)
                .xtc(0.5, 0.1)
                .dist(0),
        ),
    ]
}

/// A small seeded generator.
pub struct Random(pub u64);

impl Random {
    /// A value in (0, 1).
    pub fn uniform(&mut self) -> f32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 31).wrapping_mul(0xd6e8_feb8_6659_fd93);
        (((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 41) as f32 + 0.5) / (1 << 23) as f32
    }

    /// A value below `n`.
    pub fn below(&mut self, n: usize) -> usize {
        (self.uniform() * n as f32) as usize % n
    }

    /// Logits like a language model's: a broad body, and a few low ids far above it.
    pub fn logits(&mut self, n_vocab: usize) -> Vec<f32> {
        let mut logits: Vec<_> =
            (0..n_vocab).map(|_| 4.0 * (self.uniform() + self.uniform() + self.uniform()) - 9.0).collect();
        for _ in 0..48 {
            let token = self.below(n_vocab).min(self.below(n_vocab)) >> self.below(12);
            logits[token] = 6.0 - 1.5 * self.uniform().ln() + (n_vocab as f32).ln() / 3.0;
        }
        logits
    }
}

/// A kind of row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    /// As [`Random::logits`].
    Usual,
    /// Rounded to whole numbers, so that ties lie across every cut and the edge of every list.
    Tied,
    /// All equal.
    Flat,
    /// With NaN and -inf in places, and in some rows +inf.
    NotFinite,
    /// -inf in all but about 30 places.
    Sparse,
}

impl Rows {
    pub const ALL: [Self; 5] = [Self::Usual, Self::Tied, Self::Flat, Self::NotFinite, Self::Sparse];

    fn logits(self, random: &mut Random, n_vocab: usize) -> Vec<f32> {
        let mut logits = random.logits(n_vocab);
        match self {
            Self::Usual => {}
            Self::Tied => logits.iter_mut().for_each(|logit| *logit = logit.round()),
            Self::Flat => logits.fill(-3.0),
            Self::NotFinite => {
                let odd = [f32::NAN, f32::NEG_INFINITY].repeat([3, 300][random.below(2)]);
                for logit in odd.into_iter().chain(vec![f32::INFINITY; random.below(3)]) {
                    logits[random.below(n_vocab)] = logit;
                }
            }
            Self::Sparse => {
                logits.iter_mut().filter(|_| random.below(n_vocab) >= 30).for_each(|x| *x = f32::NEG_INFINITY)
            }
        }
        logits
    }
}

/// Whether the host form draws each of `tokens` from logits within 2·10⁻⁴ of these. If so, the
/// difference between them is a near tie, or one of them lies on a cut-off.
pub fn rounding_explains(
    chain: &Chain,
    row: Row<'_>,
    logits: &[f32],
    tokens: [Option<Token>; 2],
) -> Result<bool> {
    let (mut missing, mut random) = (tokens.to_vec(), Random(1));
    for trial in 0..48 {
        let (size, stretch) = (f32::from(trial > 0) * 2e-4, 1e-5 * (random.uniform() - 0.5));
        let mut nearby: Vec<_> = logits.iter().map(|&x| x + size * (random.uniform() - 0.5)).collect();
        nearby.iter_mut().filter(|_| trial > 0).for_each(|x| *x *= 1.0 + stretch);
        let token = chain.sample_on_host(row, &nearby)?.token;
        missing.retain(|&other| other != token);
        if missing.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The forms that [`compare`] holds against the kernel.
pub const FORMS: [Form; 2] = [Form::Device, Form::Shortlist];

/// What [`compare`] saw of one form.
#[derive(Debug, Default, Clone, Copy)]
pub struct Tally {
    pub draws: usize,
    pub differences: usize,
    pub unexplained: usize,
    pub whole_rows: usize,
    /// The median step, with the kernel and in this form.
    pub step: [Duration; 2],
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.draws += other.draws;
        self.differences += other.differences;
        self.whole_rows += other.whole_rows;
        self.unexplained += other.unexplained;
    }
}

/// Draws `n_steps` batches with the CPU's kernel and in each of [`FORMS`] on `device`. Every row
/// has a new seed, and new logits come every eight steps.
pub fn compare(
    device: &Device,
    chain: &Chain,
    params: ContextParams,
    rows: Rows,
    [n_vocab, n_rows, n_steps]: [usize; 3],
) -> Result<[Tally; 2]> {
    let params = params.n_seq_max(n_rows);
    let context = |device: &Device, form| {
        Context::with_forward(Logits::new(device, n_vocab), chain, params.clone().form(form))
    };
    let mut sides =
        [context(&Device::cpu(), Form::Kernel)?, context(device, FORMS[0])?, context(device, FORMS[1])?];
    let (mut random, mut logits) = (Random((n_vocab * n_rows) as u64), Vec::new());
    let (mut tallies, mut times) = ([Tally::default(); 2], [Vec::new(), Vec::new(), Vec::new()]);
    for step in 0..n_steps {
        if step % 8 == 0 {
            logits = (0..n_rows).flat_map(|_| rows.logits(&mut random, n_vocab)).collect();
            sides.iter_mut().try_for_each(|ctx| ctx.load_logits(&logits))?;
        }
        let chain_of = |seq| chain.clone().seed((step * n_rows + seq) as u64);
        let mut batch = Batch::new();
        for seq in 0..n_rows {
            let history: [Token; 12] = std::array::from_fn(|_| random.below(n_vocab.min(6)) as Token);
            batch.extend(seq, &history[1..]).push(seq, history[0]);
        }
        let mut outputs = Vec::new();
        for (ctx, times) in sides.iter_mut().zip(&mut times) {
            (0..n_rows)
                .try_for_each(|seq| ctx.clear(seq).and_then(|()| ctx.set_chain(seq, Some(chain_of(seq)))))?;
            let start = Instant::now();
            outputs.push(decode_sample(ctx, &batch, chain)?);
            times.push(start.elapsed());
        }
        for (seq, logits) in logits.chunks(n_vocab).enumerate() {
            let row = Row::new(sides[0].history(seq)?);
            for (tally, other) in tallies.iter_mut().zip(&outputs[1..]) {
                let tokens = [&outputs[0], other].map(|outputs| outputs.token(seq).ok());
                tally.draws += 1;
                if tokens[0] != tokens[1] {
                    tally.differences += 1;
                    tally.unexplained +=
                        usize::from(!rounding_explains(&chain_of(seq), row, logits, tokens)?);
                }
            }
        }
    }
    let medians = times.map(|mut times| *times.select_nth_unstable(n_steps / 2).1);
    for (side, tally) in (1..).zip(&mut tallies) {
        (tally.step, tally.whole_rows) = ([medians[0], medians[side]], sides[side].stats().whole_rows);
    }
    Ok(tallies)
}
