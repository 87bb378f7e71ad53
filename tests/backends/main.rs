//! The device form and the shortlist against the kernel and the host form. They run on the CPU, or on
//! the device that `GGML_SAMPLER_TEST_DEVICE` names.

mod cases;
mod choice;
mod edges;
mod forms;
mod readback;
mod scores;

use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Form, Layout, Logits, Outputs, decode_sample,
};
use testkit::compare;
use testkit::compare::{Rows, Tally, chains, compare};

fn device() -> Device {
    std::env::var("GGML_SAMPLER_TEST_DEVICE")
        .map_or_else(|_| Device::cpu(), |name| Device::by_name(&name).unwrap())
}

/// The kernel, then the device form and the shortlist on the device under test.
fn forms() -> [(Device, Form); 3] {
    [(Device::cpu(), Form::Kernel), (device(), Form::Device), (device(), Form::Shortlist)]
}

fn contexts(layout: impl Into<Layout>, n_vocab: usize, params: ContextParams) -> [Context; 3] {
    let layout = layout.into();
    forms().map(|(device, form)| {
        Context::with_forward(Logits::new(&device, n_vocab), &layout, params.clone().form(form).threads(1))
            .unwrap()
    })
}

/// One batch with a row for each sequence, in every form.
fn sample(chain: &Chain, rows: &[&[f32]]) -> [Outputs; 3] {
    contexts(chain, rows[0].len(), ContextParams::default().n_seq_max(rows.len())).map(|mut ctx| {
        let mut batch = Batch::new();
        (0..rows.len()).fold(&mut batch, |batch, seq| batch.prompt(seq, &[0]));
        ctx.load_logits(&rows.concat()).unwrap();
        decode_sample(&mut ctx, &batch, chain).unwrap()
    })
}

/// How the device form and the shortlist compare with the kernel, over every chain.
fn agreement(shapes: &[[usize; 3]]) -> [Tally; 2] {
    let mut totals = [Tally::default(); 2];
    for (name, chain) in chains() {
        for &shape in shapes {
            let tallies =
                compare(&device(), &chain, ContextParams::default().threads(1), Rows::Usual, shape).unwrap();
            for (total, tally) in totals.iter_mut().zip(tallies) {
                assert_eq!(tally.unexplained, 0, "{name} at {shape:?}: {tallies:?}");
                *total += tally;
            }
        }
    }
    for (form, Tally { differences, draws, .. }) in compare::FORMS.into_iter().zip(totals) {
        println!("{}, {form} form, {shapes:?}: {differences} of {draws} draws differ", device().name());
    }
    totals
}

#[test]
fn at_most_one_draw_in_ten_thousand_differs() {
    // Up to 2,000 logits, a shortlist is the whole row.
    for shape in
        if device().is_cpu() { [[1000, 32, 128], [2500, 32, 32]] } else { [[1000, 32, 16], [2500, 32, 2]] }
    {
        for total in agreement(&[shape]) {
            assert!(total.differences * 10_000 <= total.draws, "{total:?}");
        }
    }
}

#[test]
fn draws_agree_at_real_widths() {
    for total in agreement(&[[50_257, 3, 2], [262_144, 1, 1]]) {
        assert!(total.differences <= 1, "{total:?}");
    }
}

#[test]
fn a_wrong_token_is_not_excused_as_rounding() {
    let (chain, row) = (Chain::new().greedy(), ggml_sampler::Row::new(&[]));
    let explains =
        |logits: &[f32]| compare::rounding_explains(&chain, row, logits, [Some(0), Some(1)]).unwrap();
    assert!(explains(&[1.0, 1.000_01]));
    assert!(!explains(&[1.0, 1.001]));
}
