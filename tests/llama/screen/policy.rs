//! When a context screens, and what it says when it does not.

use ggml_sampler::candidates::{Candidates, HostCandidates, Inputs, Values};
use ggml_sampler::{
    Chain, Context, ContextParams, Device, Error, Form, Logits, Row, Sampler, Screen, Unscreened,
};
use testkit::{Arch, Tiny};

use super::{N_VOCAB, Pair, params, tiny};
use crate::load;

fn greedy() -> Chain {
    Chain::new().greedy()
}

#[test]
fn it_is_off_unless_it_is_asked_for() {
    let ctx = Context::new(&load(&tiny().path()), &greedy(), ContextParams::default()).unwrap();
    assert_eq!(ctx.screening(), Err(Unscreened::Off));
}

#[test]
fn auto_waits_before_it_makes_the_copy_which_later_contexts_share() {
    let model = load(&tiny().path());
    let mut pair = Pair::new(&model, greedy(), Screen::Auto);
    let stats = pair.run(32);
    assert_eq!(
        (pair.screened.screening(), stats.whole_rows, pair.share()),
        (Err(Unscreened::NotYet), 0, 1.0)
    );
    assert!(pair.run(1).head_rows - stats.head_rows < N_VOCAB / 10);
    assert_eq!(pair.screened.screening().unwrap().n_bytes * 8, N_VOCAB * 64 * 7 / 2);

    let mut second = Pair::new(&model, greedy(), Screen::Auto);
    assert!(second.screened.screening().is_ok() && second.run(1).head_rows < N_VOCAB / 10);
}

#[test]
fn auto_leaves_alone_a_layer_that_is_a_small_part_of_its_model() {
    let model = load(&Tiny::new(Arch::Dense).size(256, 16).n_vocab(260).path());
    let mut pair = Pair::new(&model, greedy(), Screen::Auto);
    pair.run(2);
    assert_eq!(pair.screened.screening(), Err(Unscreened::NoGain));
    assert_eq!(Pair::new(&model, greedy(), Screen::On).run(5).whole_rows, 0);
}

/// At this temperature a draw comes from anywhere, and whether it is in the nucleus takes most of the row.
#[test]
fn auto_pauses_while_the_bounds_prove_nothing_and_then_tries_again() {
    let (model, hopeless) = (load(&tiny().path()), Chain::new().temperature(50.0).top_p(0.5).dist(1));
    let wasted = |screen| {
        let mut pair = Pair::new(&model, hopeless.clone(), screen);
        let stats = pair.run(200);
        assert!(stats.whole_rows > 190, "{stats:?}");
        (stats.head_rows - stats.whole_rows * N_VOCAB, pair)
    };
    let ((on, _), (auto, mut pair)) = (wasted(Screen::On), wasted(Screen::Auto));
    assert!(auto < on / 15, "{auto} rows against {on}");
    pair.chain = Chain::new().temperature(0.0).dist(1);
    let before = pair.run(60).whole_rows;
    assert_eq!(pair.run(20).whole_rows, before);
}

#[test]
fn a_batch_that_is_too_wide_takes_the_real_head_and_the_next_does_not() {
    let mut pair = Pair::new(&load(&tiny().path()), greedy(), Screen::On);
    [16, 17, 1, 20, 16].into_iter().for_each(|n_outputs| pair.step(n_outputs, None));
    assert_eq!(pair.screened.stats().whole_rows, 17 + 20);
}

#[derive(Debug, Clone)]
struct TakesTensors;

impl Sampler for TakesTensors {
    fn name(&self) -> &'static str {
        "takes_tensors"
    }

    fn build<'g>(&self, _: &mut Inputs<'g>, mut candidates: Candidates<'g>) -> Candidates<'g> {
        let probs = candidates.probs();
        candidates.keep(probs.ge(probs))
    }

    fn write(&self, _: &Row<'_>, _: &mut Values<'_>) {}

    fn apply(&self, _: &Row<'_>, _: &mut HostCandidates) {}
}

#[test]
fn a_layout_can_rule_it_out_and_another_bring_it_back() {
    let (model, tensors) = (load(&tiny().path()), Chain::new().then(TakesTensors).greedy());
    let refusal = |result: Result<(), Error>| match result {
        Err(Error::Unscreened(reason)) => reason,
        other => panic!("{other:?}"),
    };
    let on = |chain: &Chain, form| Context::new(&model, chain, params(Screen::On).form(form)).map(drop);
    assert_eq!(refusal(on(&tensors, Form::Auto)), Unscreened::Tensors);
    assert_eq!(
        [Form::Device, Form::Shortlist].map(|form| refusal(on(&greedy(), form))),
        [Unscreened::Form, Unscreened::Form]
    );

    let mut pair = Pair::new(&model, greedy(), Screen::On);
    assert_eq!(refusal(pair.screened.set_layout(&tensors)), Unscreened::Tensors);
    assert_eq!(pair.run(3).whole_rows, 0);

    let mut pair = Pair::new(&model, tensors, Screen::Auto);
    pair.run(3);
    assert_eq!((pair.screened.screening(), pair.share()), (Err(Unscreened::Tensors), 1.0));
    pair.chain = greedy();
    [&mut pair.screened, &mut pair.plain].into_iter().for_each(|ctx| ctx.set_layout(&greedy()).unwrap());
    assert!(pair.run(3).head_rows < 4 * N_VOCAB && pair.screened.screening().is_ok());
}

#[test]
fn only_llama_cpp_has_it() {
    let new = |screen| {
        Context::with_forward(
            Logits::new(&Device::cpu(), 8),
            &greedy(),
            ContextParams::default().screen(screen),
        )
    };
    assert!(matches!(new(Screen::On), Err(Error::Unscreened(Unscreened::Engine))));
    assert_eq!(new(Screen::Auto).unwrap().screening(), Err(Unscreened::Engine));
}
