//! Which form is built.

use ggml_sampler::candidates::{Candidates, HostCandidates, Inputs, Values};
use ggml_sampler::*;

use crate::device;

/// Gives each token a logit that follows from its place among the living, which shows the order of the tensors.
#[derive(Debug)]
struct ByPlace;

impl Sampler for ByPlace {
    fn name(&self) -> &'static str {
        "by_place"
    }

    fn build<'g>(&self, _: &mut Inputs<'g>, mut candidates: Candidates<'g>) -> Candidates<'g> {
        let n_before = candidates.alive().cumsum();
        candidates.with_logits(n_before / 4.0)
    }

    fn write(&self, _: &Row<'_>, _: &mut Values<'_>) {}

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        let ids: Vec<_> = candidates.iter().map(|candidate| candidate.token).collect();
        candidates.map_logits(|own| ids.iter().filter(|&&id| id <= own.token).count() as f64 / 4.0);
    }
}

fn form(chain: &Chain, params: HeadParams) -> Result<Form> {
    Ok(Head::new(&device(), &chain.into(), params)?.form())
}

#[test]
fn auto_takes_the_shortlist_only_where_a_gpu_would_work_on_whole_rows() {
    let (params, wide) = (HeadParams::new(5000, 2).uses_drawn_tokens(false), Chain::new().top_k(40).dist(0));
    for (chain, params, on_a_gpu) in [
        (wide.clone(), params.clone(), Form::Shortlist),
        (Chain::new().temperature(0.8).dist(0), params.clone(), Form::Shortlist),
        (wide.clone(), HeadParams::new(5000, 2), Form::Device),
        (Chain::new().top_p(0.9).top_k(9).max_top_k(9).dist(0), params.clone(), Form::Shortlist),
        (wide.max_top_k(64), params.clone(), Form::Device),
        (Chain::new().bitmask().greedy(), params.clone(), Form::Device),
        (Chain::new().then(ByPlace).dist(0), params, Form::Device),
    ] {
        let expected = if device().is_cpu() { Form::Kernel } else { on_a_gpu };
        assert_eq!(form(&chain, params).unwrap(), expected, "{chain:?}");
    }
}

#[test]
fn a_form_that_cannot_be_built_is_an_error() {
    let params = |form| HeadParams::new(5000, 2).form(form);
    let error = form(&Chain::new().then(ByPlace).dist(0), params(Form::Shortlist)).unwrap_err().to_string();
    assert!(error.contains("shortlist") && error.contains("takes tensors"), "{error}");
    assert_eq!(form(&Chain::new().greedy(), params(Form::Kernel)).is_ok(), device().is_cpu());
    assert_eq!(form(&Chain::new().greedy(), params(Form::Portable)).unwrap(), Form::Device);
}

#[test]
fn a_sampler_gets_a_window_in_id_order_after_any_cut() {
    let chain = Chain::new().top_k(30).max_top_k(40).then(ByPlace).top_p(0.9).then(ByPlace).min_p(0.2);
    for chain in [chain.clone(), Chain::new().top_k(30).max_top_k(40).top_p(0.9).then(ByPlace)] {
        let chain = chain.dist(0).readback(Readback::default().distribution());
        let logits = testkit::compare::Random(1).logits(5000);
        let host = chain.sample_on_host(Row::new(&[0]), &logits).unwrap().candidates;
        let params = ContextParams::default().form(Form::Device);
        let mut ctx = Context::with_forward(Logits::new(&device(), 5000), &chain, params).unwrap();
        ctx.load_logits(&logits).unwrap();
        let outputs = decode_sample(&mut ctx, Batch::new().prompt(0, &[0]), &chain).unwrap();
        let probs = outputs[0].as_ref().unwrap().distribution().unwrap();
        for (candidate, prob) in host.iter().zip(host.probs()) {
            assert!((f64::from(probs[candidate.token as usize]) - prob).abs() < 1e-5);
        }
    }
}
