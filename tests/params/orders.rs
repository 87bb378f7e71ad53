//! What the parameters do.

use ggml_sampler::{
    Batch, Capacities, Chain, Context, ContextParams, Device, Form, Logits, Order, Row, SamplingParams,
    Token, decode_sample,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{params, probs, vocabulary};

fn chain(json: &Value) -> Chain {
    params(json).chain(Some(&vocabulary())).unwrap()
}

fn names(json: &Value) -> String {
    chain(json).samplers().map(|sampler| sampler.name()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    let close = |(a, e): (&f32, &f32)| (a - e).abs() < 1e-5 && (*a == 0.0) == (*e == 0.0);
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(close),
        "{actual:?}, not {expected:?}"
    );
}

fn softmax(logits: [f32; 5]) -> [f32; 5] {
    logits.map(|logit| logit.exp() / logits.iter().map(|logit| logit.exp()).sum::<f32>())
}

/// Each group switches one sampler on.
fn groups() -> Vec<Value> {
    vec![
        json!({"allowed_token_ids": [0, 1, 2, 4]}),
        json!({"logit_bias": {"1": 0.5, "3": "-inf"}}),
        json!({"bad_words_ids": [[0, 2]]}),
        json!({"ignore_eos": true}),
        json!({"min_tokens": 3, "stop_token_ids": [2]}),
        json!({"repetition_penalty": 1.3, "frequency_penalty": 0.1}),
        json!({"dry_multiplier": 0.8, "dry_penalty_last_n": -1, "dry_sequence_breakers": [":"]}),
        json!({"top_n_sigma": 2}),
        json!({"top_k": 3}),
        json!({"typical_p": 0.9}),
        json!({"top_p": 0.9, "min_keep": 2}),
        json!({"min_p": 0.1}),
        json!({"xtc_probability": 0.5}),
        json!({"temperature": 0.7}),
    ]
}

fn merged(groups: impl IntoIterator<Item = Value>) -> Value {
    groups.into_iter().flat_map(|group| group.as_object().unwrap().clone()).collect()
}

#[test]
fn the_three_orders() {
    for (order, expected) in [
        ("llama.cpp", "top_k typical top_p min_p xtc temperature"),
        ("vllm", "temperature min_p top_k typical top_p xtc"),
        ("transformers", "temperature top_k top_p min_p typical xtc"),
    ] {
        let first =
            "allowed_tokens logit_bias banned_sequences min_tokens min_tokens penalties dry top_n_sigma";
        let all = merged(groups().into_iter().chain([json!({"order": order})]));
        assert_eq!(names(&all), format!("{first} {expected} dist"));
    }
    assert_eq!(
        names(&json!({"order": "vllm", "dynatemp_range": 0.2, "top_k": 2})),
        "dynamic_temperature top_k dist"
    );
    assert_eq!(names(&json!({"mirostat": 2, "temperature": 0.5})), "temperature mirostat_v2 dist");
    assert_eq!(names(&json!({"adaptive_target": 0.3, "min_p": 0.1})), "min_p adaptive_p dist");
}

#[test]
fn neutral_values_add_no_sampler() {
    let neutral = json!({
        "temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "min_keep": 0, "typical_p": 1, "top_n_sigma": -1,
        "xtc_probability": 0, "xtc_threshold": 0.3, "dynatemp_range": 0, "repeat_penalty": 1, "repeat_last_n": 8,
        "presence_penalty": 0, "frequency_penalty": null, "dry_multiplier": 0, "dry_sequence_breakers": ["\n"],
        "mirostat": 0, "mirostat_tau": 5, "adaptive_target": -1, "logit_bias": {}, "bad_words": [], "min_tokens": 0,
        "ignore_eos": false, "stop": null,
    });
    assert_eq!(names(&neutral), "dist");
    assert_eq!(names(&json!({})), "dist");
}

/// The values are those of transformers 5.27's own processors, as its `generate` puts them together.
#[test]
fn agrees_with_transformers() {
    #[derive(Deserialize)]
    struct Case {
        params: SamplingParams,
        prompt: Vec<Token>,
        generated: Vec<Token>,
        logits: Vec<f32>,
        probs: Vec<f32>,
    }
    for line in include_str!("transformers.jsonl").lines() {
        let case: Case = serde_json::from_str(line).unwrap();
        assert_close(
            &probs(case.params.chain(None).unwrap(), &case.logits, &case.prompt, &case.generated),
            &case.probs,
        );
    }
}

#[test]
fn what_the_penalties_see() {
    let penalties = json!({"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25});
    // Token 0 lies outside the last 64.
    let prompt = [vec![0], vec![3; 62], vec![1]].concat();
    for (extra, expected) in [
        (json!({}), [2.0, -2.75, 0.0, -15.75, 0.0]),
        (json!({"repeat_last_n": -1}), [0.25, -2.75, 0.0, -16.0, 0.0]),
        (json!({"repeat_last_n": 1}), [2.0, -1.0, 0.25, 0.0, 0.0]),
        (json!({"order": "vllm"}), [1.0, -2.0, 0.0, 0.0, 0.0]),
        (json!({"order": "transformers"}), [1.0, -2.0, 0.0, 0.0, 0.0]),
    ] {
        let chain = chain(&merged([penalties.clone(), extra]));
        assert_close(&probs(chain, &[2.0, -1.0, 2.0, 0.0, 0.0], &prompt, &[2, 2]), &softmax(expected));
    }
}

#[test]
fn text_and_end_tokens_come_from_the_vocabulary() {
    let alive = |json: Value, generated: &[Token]| {
        let probs = probs(chain(&json), &[0.0; 5], &[3], generated);
        (0..5).filter(|&token| probs[token] > 0.0).collect::<Vec<_>>()
    };
    assert_eq!(alive(json!({"bad_words": ["a"]}), &[]), [1, 3, 4]);
    assert_eq!(alive(json!({"bad_words": ["ab"]}), &[2]), [0, 2, 3, 4]);
    assert_eq!(alive(json!({"min_tokens": 2, "stop_token_ids": [0]}), &[1]), [1, 2, 3]);
    assert_eq!(
        alive(json!({"min_tokens": 2, "stop_token_ids": [0], "ignore_eos": true}), &[1, 1]),
        [0, 1, 2, 3]
    );
    let repeat = [0, 3, 1, 0, 3];
    assert_eq!(alive(json!({"dry_multiplier": 1000}), &repeat), [0, 2, 3, 4]);
    assert_eq!(
        alive(json!({"dry_multiplier": 1000, "dry_sequence_breakers": [":"]}), &repeat),
        [0, 1, 2, 3, 4]
    );
}

#[test]
fn an_absent_seed_is_drawn() {
    let seed = |json| chain(&json).get_seed();
    assert_eq!(seed(json!({"seed": u64::MAX})), u64::MAX);
    assert_ne!(seed(json!({})), seed(json!({})));
    assert_ne!(seed(json!({"seed": -1})), seed(json!({"seed": -1})));
}

#[test]
fn survives_a_round_trip_and_other_editors() {
    let original = params(&merged(groups().into_iter().chain([json!({"stop": "x", "order": "vllm"})])));
    let text = serde_json::to_string_pretty(&original).unwrap();
    assert_eq!(
        SamplingParams::from_json(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(),
        original
    );
}

#[test]
fn a_whole_number_may_have_a_point() {
    assert_eq!(
        params(&json!({"seed": 12.0, "top_k": -1.0, "n": 2.0})),
        params(&json!({"seed": 12, "top_k": -1, "n": 2}))
    );
    assert!(SamplingParams::from_json(r#"{"seed": 9007199254740993.0}"#).is_err());
}

#[test]
fn a_servers_layout_has_the_stated_capacities() {
    let mut capacities = Capacities::default();
    let layout = Order::LlamaCpp.layout(&capacities);
    let biased = |n: u32| Chain::new().logit_bias((0..n).map(|token| (token, 1.0))).dist(0);
    assert!(layout.covers(&biased(1024)).is_ok() && layout.covers(&biased(1025)).is_err());
    for (json, fits) in [
        (json!({"logprobs": 20, "post_sampling_probs": true}), true),
        (json!({"repeat_penalty": 2, "repeat_last_n": -1}), true),
        (json!({"logprobs": 21}), false),
        (json!({"return_pdfs": true}), false),
        (json!({"order": "vllm", "temperature": 2, "top_k": 2}), false),
    ] {
        assert_eq!(layout.covers(&chain(&json)).is_ok(), fits, "{json}");
    }
    capacities.max_top_k = Some(3);
    let narrow = Order::LlamaCpp.layout(&capacities);
    assert_eq!([0, 3, 4].map(|k| narrow.covers(&chain(&json!({"top_k": k}))).is_ok()), [false, true, false]);
}

#[test]
fn a_servers_layout_serves_greedy_chains_beside_others() {
    let (logits, prompt) = ([1.0, 0.3, 1.1, -0.4, 0.1], [0]);
    let chains =
        [Chain::new().greedy(), Chain::new().logit_bias([(4, 2.0)]).top_k(3).greedy(), Chain::new().dist(5)];
    let expected = chains
        .each_ref()
        .map(|chain| chain.sample_on_host(Row::new(&prompt), &logits).unwrap().token.unwrap());
    assert_eq!(expected[..2], [2, 4]);
    for order in [Order::LlamaCpp, Order::Vllm, Order::Transformers] {
        for form in [Form::Auto, Form::Device, Form::Shortlist] {
            let (layout, params) =
                (order.layout(&Capacities::default()), ContextParams::default().n_seq_max(3).form(form));
            let mut ctx =
                Context::with_forward(Logits::new(&Device::cpu(), 5), layout, params.threads(1)).unwrap();
            ctx.load_logits(&logits.repeat(3)).unwrap();
            let mut batch = Batch::new();
            for (seq, chain) in chains.iter().enumerate() {
                ctx.set_chain(seq, Some(chain.clone())).unwrap();
                batch.prompt(seq, &prompt);
            }
            assert_eq!(
                decode_sample(&mut ctx, &batch, &chains[0]).unwrap().tokens().unwrap(),
                expected,
                "{order:?} {form}"
            );
        }
    }
}

fn request() -> impl Strategy<Value = Value> {
    let draws = vec![
        json!({}),
        json!({"dynatemp_range": 0.3}),
        json!({"adaptive_target": 0.3}),
        json!({"temperature": 0}),
    ];
    prop_oneof![
        4 => (prop::sample::subsequence(groups(), 0..=14), prop::sample::select(draws))
            .prop_map(|(groups, draw)| merged(groups.into_iter().chain([draw]))),
        1 => (1..=2).prop_map(|version| json!({"mirostat": version, "temperature": 0.9, "ignore_eos": true})),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_servers_layout_serves_any_mix(
        order in prop::sample::select(vec![Order::LlamaCpp, Order::Vllm, Order::Transformers]),
        requests in prop::collection::vec((request(), any::<u64>()), 16),
    ) {
        let (logits, prompt) = ([1.0, 0.3, 0.8, -0.4, 0.1], [0, 1, 2, 0, 1]);
        let context = ContextParams::default().n_seq_max(16).threads(1);
        let mut ctx = Context::with_forward(Logits::new(&Device::cpu(), 5), order.layout(&Capacities::default()), context).unwrap();
        ctx.load_logits(&logits.repeat(16)).unwrap();
        let (mut batch, mut expected) = (Batch::new(), Vec::new());
        for (seq, (json, seed)) in requests.into_iter().enumerate() {
            let chain = chain(&merged([json, json!({"order": order, "seed": seed})])).constrained();
            expected.extend(chain.sample_on_host(Row::new(&prompt).with_prompt_len(5), &logits).unwrap().token);
            ctx.set_chain(seq, Some(chain)).unwrap();
            batch.prompt(seq, &prompt);
        }
        prop_assert_eq!(decode_sample(&mut ctx, &batch, &Chain::new().dist(0)).unwrap().tokens().unwrap(), expected);
    }
}
