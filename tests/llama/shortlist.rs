//! How often a shortlist is enough, on the text of a real model.

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::{
    Capacities, Chain, Context, ContextParams, Form, Layout, Model, Order, Ranking, Readback,
};
use testkit::{Quant, Size, smollm2};

use crate::load;

const PROMPTS: [&str; 8] = [
    "Write a story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Give me ten unusual names for a bakery, with a reason for each.",
    "Explain how a bill becomes a law.",
    "Write a poem about the first snow.",
    "What should I cook tonight? I have eggs, rice and leeks.",
    "Describe a city as it might be in a thousand years.",
];
const N_TOKENS: usize = 256;

/// The share of draws that read a whole row.
fn share_of_whole_rows(model: &Model, name: &str, layout: Layout, chain: &Chain) -> f64 {
    let params = ContextParams::default().n_seq_max(PROMPTS.len()).form(Form::Shortlist).threads(1);
    let mut generator = Generator::new(Context::new(model, layout, params).unwrap());
    for (seed, prompt) in (0..).zip(PROMPTS) {
        let prompt = model.chat(&[ggml_sampler::chat::Message::user(prompt)]).unwrap();
        generator.submit(Request::new(prompt, chain.clone().seed(seed)).max_tokens(N_TOKENS)).unwrap();
    }
    let (mut n_draws, mut n_whole) = (0, 0);
    while !generator.is_idle() {
        for finish in generator.step().into_iter().filter_map(|event| event.unwrap().finish) {
            n_draws += finish.stats.output_tokens;
            n_whole += finish.stats.whole_rows;
        }
    }
    let stats = generator.context().stats();
    let bytes = (stats.bytes_read - n_whole * 4 * model.vocabulary().n_tokens()) / n_draws;
    println!("{name}: {n_whole} of {n_draws} rows read whole, and {bytes} bytes for each besides");
    assert!(n_draws > 1000 && n_whole == stats.whole_rows && bytes <= 8000);
    n_whole as f64 / n_draws as f64
}

#[test]
fn few_rows_are_read_whole() {
    let model = load(&smollm2(Size::M135, Quant::Q8_0));
    let default = Chain::new().top_k(40).top_p(0.95).min_p(0.05).temperature(0.8).dist(0);
    let (temperature, top_p) = (Chain::new().temperature(0.8).dist(0), Chain::new().top_p(0.95).dist(0));
    let logprobs = Chain::new().dist(0).readback(Readback::default().top(Ranking::Raw, 20));
    for (name, layout, chain, limit) in [
        ("default", Layout::from(&default), &default, 0.001),
        ("temperature 0.8", Layout::from(&temperature), &temperature, 0.1),
        ("top-p 0.95", Layout::from(&top_p), &top_p, 0.1),
        (
            "temperature 1 and log-probabilities",
            Order::LlamaCpp.layout(&Capacities::default()),
            &logprobs,
            0.1,
        ),
    ] {
        assert!(share_of_whole_rows(&model, name, layout, chain) < limit, "{name}");
    }
}
