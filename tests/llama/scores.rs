//! Scores, against those worked out from llama.cpp's own logits.

use ggml_sampler::generate::{Generator, Scoring};
use ggml_sampler::{Context, ContextParams, Form, Layout, Model, Screen, Token};
use testkit::stock::{self, Stock};
use testkit::{Arch, Tiny};

use crate::load;

/// Requires the scores of `tokens` that a log-softmax gives on the host, when all are one batch.
fn assert_scores(model: &Model, tokens: &[Token], params: ContextParams) {
    let (n, context) = (tokens.len() - 1, &tokens[..tokens.len() - 1]);
    let params = params.n_ctx(512).n_sampling_outputs_max(n).threads(1);
    let mut generator = Generator::new(Context::new(model, Layout::default().scoring(0), params).unwrap());
    let scores = generator.score(Scoring::text(tokens)).unwrap().remove(0).tokens;

    let mut raw = stock::params(512, 1, 1);
    (raw.n_outputs_max, raw.n_outputs_max_per_seq) = (n as u32, n as u32);
    let mut stock = Stock::new(model, raw);
    stock.decode(0, context, n);
    assert_eq!(scores.len(), n);
    for (score, logits) in scores.iter().zip(stock.rows(n).chunks(model.vocabulary().n_tokens())) {
        let own = logits[score.token as usize];
        let total: f64 = logits.iter().map(|&logit| f64::from(logit - own).exp()).sum();
        assert!((f64::from(score.logprob) + total.ln()).abs() < 1e-4, "{score:?} for {}", -total.ln());
        assert_eq!(score.rank, 1 + logits.iter().filter(|&&logit| logit > own).count());
    }
}

#[test]
fn every_form_and_architecture_scores_the_models_own_logits() {
    let tokens: Vec<_> = (0..60).map(|i| i * 37 % 2500).collect();
    for arch in Arch::ALL {
        // A suppressed token is never drawn, but it has a probability.
        let model = load(&Tiny::new(arch).n_vocab(2500).suppress(&[37]).path());
        for form in [Form::Kernel, Form::Device, Form::Shortlist] {
            assert_scores(&model, &tokens, ContextParams::default().form(form));
        }
    }
}

#[test]
fn a_screen_leaves_a_score_to_the_real_head() {
    let model = load(&Tiny::new(Arch::Dense).size(256, 1).n_vocab(4096).path());
    assert_scores(&model, &[5, 900, 33, 4000, 7], ContextParams::default().screen(Screen::On));
}

#[test]
fn five_hundred_tokens_of_a_real_model() {
    use testkit::{Quant, Size, smollm2};

    let path = smollm2(Size::M135, Quant::F16);
    let model = load(&path);
    let tokens = model.tokenize(include_str!("../../README.md")).unwrap();
    assert_scores(&model, &tokens[..501], ContextParams::default());
}
