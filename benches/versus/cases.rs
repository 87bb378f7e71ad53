//! What is timed: chains, the shapes of their rows, and sizes.

use Step::*;

pub const SEED: u32 = 42;
/// How many tokens the penalties see.
pub const PENALTY_WINDOW: usize = 64;

/// A sampler that both libraries have.
#[derive(Clone, Copy)]
pub enum Step {
    Penalties { repetition: f32, frequency: f32, presence: f32 },
    Dry { multiplier: f32 },
    TopNSigma(f32),
    TopK(usize),
    Typical(f32),
    TopP(f32),
    MinP(f32),
    Xtc { probability: f32, threshold: f32 },
    Temperature(f32),
    DynamicTemperature { temperature: f32, range: f32 },
    Greedy,
    Dist,
    Mirostat { tau: f32, eta: f32 },
    MirostatV2 { tau: f32, eta: f32 },
    AdaptiveP { target: f32, decay: f32 },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Recorded,
    /// Halved, as by a temperature of 2.
    Flat,
    /// Rising with the id, so that every logit is the best so far.
    Sorted,
    /// -inf in 99 places of 100.
    Masked,
}

pub struct Case {
    pub name: String,
    pub steps: Vec<Step>,
    pub shape: Shape,
    pub vocab: usize,
    pub rows: usize,
}

const DEFAULT: &[Step] = &[TopK(40), TopP(0.95), MinP(0.05), Temperature(0.8), Dist];
const TOP_P: &[Step] = &[TopP(0.95), Temperature(0.8), Dist];
const TEMPERATURE: &[Step] = &[Temperature(0.8), Dist];

fn grid(chains: &[(&str, &[Step])], shape: Shape, vocab: usize, rows: &[usize]) -> Vec<Case> {
    let prefix = match shape {
        Shape::Recorded => "",
        Shape::Flat => "flat_",
        Shape::Sorted => "sorted_",
        Shape::Masked => "masked_",
    };
    let cells = chains.iter().flat_map(|chain| rows.iter().map(move |&rows| (chain, rows)));
    cells
        .map(|((name, steps), rows)| Case {
            name: format!("{prefix}{name}"),
            steps: steps.to_vec(),
            shape,
            vocab,
            rows,
        })
        .collect()
}

/// The chains that most requests use.
pub fn usual() -> Vec<Case> {
    let penalties = [&[Penalties { repetition: 1.1, frequency: 0.1, presence: 0.1 }], DEFAULT].concat();
    let chains = [
        ("default", DEFAULT),
        ("penalties", &penalties),
        ("top_p", TOP_P),
        ("temperature", TEMPERATURE),
        ("greedy", &[Greedy]),
    ];
    [49_152, 151_936, 262_144]
        .into_iter()
        .flat_map(|vocab| grid(&chains, Shape::Recorded, vocab, &[1, 8, 32]))
        .collect()
}

/// The other samplers, each on the whole vocabulary, and rows that are hard for one method or another.
pub fn more() -> Vec<Case> {
    let dry = [&[Dry { multiplier: 0.8 }], DEFAULT].concat();
    let samplers: [(&str, &[Step]); 9] = [
        ("typical", &[Typical(0.9), Temperature(0.8), Dist]),
        ("top_n_sigma", &[TopNSigma(1.0), Temperature(0.8), Dist]),
        ("xtc", &[Xtc { probability: 1.0, threshold: 0.1 }, Temperature(0.8), Dist]),
        ("dynamic_temperature", &[DynamicTemperature { temperature: 0.8, range: 0.5 }, Dist]),
        ("dry", &dry),
        ("mirostat", &[Temperature(0.8), Mirostat { tau: 5.0, eta: 0.1 }]),
        ("mirostat_v2", &[Temperature(0.8), MirostatV2 { tau: 5.0, eta: 0.1 }]),
        ("adaptive_p", &[Temperature(0.8), AdaptiveP { target: 0.5, decay: 0.9 }]),
        // `default`, with every other sampler of llama.cpp's order present and switched off.
        (
            "neutral",
            &[
                Penalties { repetition: 1.0, frequency: 0.0, presence: 0.0 },
                Dry { multiplier: 0.0 },
                TopNSigma(0.0),
                TopK(40),
                Typical(1.0),
                TopP(0.95),
                MinP(0.05),
                Xtc { probability: 0.0, threshold: 0.1 },
                DynamicTemperature { temperature: 0.8, range: 0.0 },
                Dist,
            ],
        ),
    ];
    let mut cases = grid(&samplers, Shape::Recorded, 151_936, &[1, 8]);
    let chains = [("default", DEFAULT), ("top_p", TOP_P), ("temperature", TEMPERATURE)];
    for shape in [Shape::Flat, Shape::Sorted, Shape::Masked] {
        cases.extend([151_936, 262_144].into_iter().flat_map(|vocab| grid(&chains, shape, vocab, &[1])));
    }
    cases
}
