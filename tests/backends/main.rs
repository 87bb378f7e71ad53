//! The portable form against the CPU kernels and the host form. It runs on the CPU, or on the device
//! that `GGML_SAMPLER_TEST_DEVICE` names.

mod cases;
#[path = "../../examples/cpu_vs_gpu/compare.rs"]
#[allow(dead_code)]
mod compare;
mod forms;
mod readback;

use compare::{Tally, chains, compare};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Form, Layout, Logits, Outputs, decode_sample,
};

fn device() -> Device {
    std::env::var("GGML_SAMPLER_TEST_DEVICE")
        .map_or_else(|_| Device::cpu(), |name| Device::by_name(&name).unwrap())
}

/// The CPU kernels, and the portable form on the device under test.
fn contexts(layout: impl Into<Layout>, n_vocab: usize, params: ContextParams) -> [Context; 2] {
    let layout = layout.into();
    [(Device::cpu(), Form::Auto), (device(), Form::Portable)].map(|(device, form)| {
        Context::with_forward(Logits::new(&device, n_vocab), &layout, params.clone().form(form).threads(1))
            .unwrap()
    })
}

/// One batch with a row for each sequence, in both forms.
fn sample(chain: &Chain, rows: &[&[f32]]) -> [Outputs; 2] {
    contexts(chain, rows[0].len(), ContextParams::default().n_seq_max(rows.len())).map(|mut ctx| {
        let mut batch = Batch::new();
        (0..rows.len()).fold(&mut batch, |batch, seq| batch.prompt(seq, &[0]));
        ctx.load_logits(&rows.concat()).unwrap();
        decode_sample(&mut ctx, &batch, chain).unwrap()
    })
}

fn agreement(shapes: &[[usize; 3]]) -> Tally {
    let mut total = Tally::default();
    for (name, chain) in chains() {
        for &shape in shapes {
            let tally = compare(&device(), &chain, ContextParams::default().threads(1), shape).unwrap();
            assert_eq!(tally.unexplained, 0, "{name} at {shape:?}: {tally:?}");
            total += tally;
        }
    }
    println!("{}: {} of {} draws differ", device().name(), total.differences, total.draws);
    total
}

#[test]
fn at_most_one_draw_in_ten_thousand_differs() {
    let steps = if device().is_cpu() { 128 } else { 16 };
    let total = agreement(&[[1000, 32, steps]]);
    assert!(total.differences * 10_000 <= total.draws, "{total:?}");
}

#[test]
fn draws_agree_at_real_widths() {
    let total = agreement(&[[50_257, 3, 2], [262_144, 1, 1]]);
    assert!(total.differences <= 1, "{total:?}");
}

#[test]
fn a_wrong_token_is_not_excused_as_rounding() {
    let (chain, row) = (Chain::new().greedy(), ggml_sampler::Row::new(&[]));
    let explains =
        |logits: &[f32]| compare::rounding_explains(&chain, row, logits, [Some(0), Some(1)]).unwrap();
    assert!(explains(&[1.0, 1.000_01]));
    assert!(!explains(&[1.0, 1.001]));
}
