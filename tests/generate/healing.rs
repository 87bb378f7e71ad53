//! Prompts that end inside a token.

use std::collections::BTreeMap;

use ggml_sampler::TokenKind::{Control, End, Text};
use ggml_sampler::generate::{
    Completion, FinishReason, Generator, ModelDrafter, NgramDrafter, Request, Speculation,
};
use ggml_sampler::{Chain, Context, ContextParams, Form, Layout, Token, Vocabulary};
use testkit::{Arch, Tiny, Vocab};

use crate::memories;
use crate::scripted::*;

const PIECES: [&str; 13] = ["<s>", "</s>", " ", "a", "b", "c", " a", " ab", " abc", "ac", "ba", "bc", "cab"];
const START: Token = 0;
const STOP: Token = 1;

fn words() -> Vocabulary {
    Vocabulary::from_pieces(
        (0..).zip(PIECES).map(|(id, piece)| (piece, *[Control, End].get(id).unwrap_or(&Text))),
    )
}

fn tokens(text: &str) -> Vec<Token> {
    [vec![START], words().tokenize(text).unwrap()].concat()
}

/// A model that gives the tokenizer's own spellings any logits, and other spellings `stray` less.
fn model(stray: f32) -> impl Fn(&[Token], &mut [f32]) + Send + Sync + 'static {
    let words = words();
    move |history, logits| {
        let whole = history.iter().fold(0, |hash, &token| mix(hash, token.into()));
        for (id, logit) in (0..).zip(logits) {
            let spelt = [&history[1..], &[id]].concat();
            let is_usual = id == STOP || words.tokenize(words.text(&spelt)).unwrap() == spelt;
            *logit = 3.0 * (mix(whole, id.into()) >> 40) as f32 / (1 << 24) as f32
                - if is_usual { 0.0 } else { stray };
            *logit -= [f32::INFINITY, 9.0].get(id as usize).unwrap_or(&0.0);
        }
    }
}

fn healer(stray: f32, chain: &Chain, params: ContextParams) -> Context {
    context_with(words(), model(stray), Layout::from(chain).healing(), params)
}

type Distribution = BTreeMap<Vec<Token>, f64>;

/// Adds every way in which the model can go on from `history` and spell `rest`, up to the token with its last byte.
/// With `by_masks`, each step is normalised by itself, as a mask would do it.
fn enumerate(
    stray: f32,
    history: &[Token],
    rest: &str,
    weight: f64,
    by_masks: bool,
    into: &mut Distribution,
) {
    let mut logits = [0.0; PIECES.len()];
    model(stray)(history, &mut logits);
    let fits = |piece: &str| piece.starts_with(rest) || rest.starts_with(piece);
    let weights = || (0..).zip(PIECES).zip(logits.map(|logit| f64::from(logit).exp()));
    let total: f64 =
        weights().filter(|((_, piece), _)| !by_masks || fits(piece)).map(|(_, weight)| weight).sum();
    for ((id, piece), own) in weights().filter(|&((_, piece), own)| fits(piece) && own > 0.0) {
        let (history, weight) = ([history, &[id]].concat(), weight * own / total);
        match rest.get(piece.len()..).filter(|rest| !rest.is_empty()) {
            Some(rest) => enumerate(stray, &history, rest, weight, by_masks, into),
            None => *into.entry(history).or_default() += weight,
        }
    }
}

/// The total variation distance.
fn distance(a: &Distribution, b: &Distribution) -> f64 {
    let [total_a, total_b] = [a, b].map(|weights| weights.values().sum::<f64>());
    1.0 - a
        .iter()
        .map(|(key, weight)| (weight / total_a).min(b.get(key).unwrap_or(&0.0) / total_b))
        .sum::<f64>()
}

/// How far healing is from the exact distribution, and how far masks alone would be, at most over some prompts.
fn gaps(stray: f32) -> [f64; 2] {
    let chain = Chain::new().dist(1);
    let mut generator = Generator::new(healer(stray, &chain, ContextParams::default().n_seq_max(64)));
    let gaps = [" ", " a", " ab", "ca", "b ab", "bca", "acab"].map(|text| {
        let [exact, masked] = [false, true].map(|by_masks| {
            let mut found = Distribution::new();
            enumerate(stray, &[START], text, 1.0, by_masks, &mut found);
            found
        });
        let mut healed = Distribution::new();
        for stream in [0, 4096, 8192] {
            let request =
                Request::new(tokens(text), chain.clone().stream(stream)).heal(true).max_tokens(1).n(4096);
            for sample in generator.complete(request).unwrap() {
                let prompt = sample.healed_prompt.unwrap_or_else(|| tokens(text));
                let is_whole = words().text(&prompt) == text;
                *healed
                    .entry([prompt, if is_whole { vec![] } else { sample.tokens }].concat())
                    .or_default() += 1.0;
            }
        }
        [distance(&healed, &exact), distance(&masked, &exact)]
    });
    let gaps = [0, 1].map(|i| gaps.iter().map(|gaps| gaps[i]).fold(0.0, f64::max));
    println!(
        "other spellings {stray} nats less likely: healing is {:.3} from exact, and masks {:.3}",
        gaps[0], gaps[1]
    );
    gaps
}

#[test]
fn the_distribution_is_exact_but_for_spellings_that_the_tokenizer_never_makes() {
    // 12,288 draws are about 0.01 from their own distribution.
    let [healed, masked] = gaps(f32::INFINITY);
    assert!(healed < 0.02 && masked > 0.2, "{healed} and {masked}");
    let [healed, masked] = gaps(5.0);
    assert!(healed < 0.1 && masked > 0.2, "{healed} and {masked}");
}

fn heal(
    generator: &mut Generator,
    text: &str,
    chain: &Chain,
    adjust: impl Fn(Request) -> Request,
) -> Completion {
    let done =
        complete(generator, adjust(Request::new(tokens(text), chain.clone()).heal(true).max_tokens(12)));
    let whole = words().text(&[done.healed_prompt.clone().unwrap(), done.tokens.clone()].concat());
    assert!(
        whole.starts_with(&format!("{text}{}", done.text)),
        "{whole:?} is not {text:?} and {:?}",
        done.text
    );
    done
}

#[test]
fn text_grammars_and_stops_begin_after_the_prompts_last_byte() {
    let chain = |seed| Chain::new().dist(seed);
    let mut generator = Generator::new(healer(5.0, &chain(0), ContextParams::default()));
    let mut firsts = Vec::new();
    for seed in 0..40 {
        let grammar = || lark(&words(), r#"start: "bc" "a"{3} /[bc]/"#);
        let done = heal(&mut generator, " a", &chain(seed), |request| request.constraint(grammar()));
        assert!(["bcaaab", "bcaaac"].contains(&&*done.text) && done.finish.stats.forced > 0, "{done:?}");
        firsts.push(PIECES[done.tokens[0] as usize]);

        let whole = heal(&mut generator, " a", &chain(seed), |request| request).text;
        let stopped = heal(&mut generator, " a", &chain(seed), |request| request.stop([" a"]));
        assert_eq!(stopped.text, whole.split(" a").next().unwrap());
        // The first token always adds something.
        let done = heal(&mut generator, "c ", &chain(seed), |request| request.max_tokens(1));
        assert!(!done.text.is_empty() || done.tokens == [STOP], "{done:?}");
    }
    firsts.sort_unstable();
    firsts.dedup();
    assert!(firsts.contains(&" ab") && firsts.contains(&" abc"), "{firsts:?}");
}

#[test]
fn a_spelling_weighs_only_what_the_constraint_and_the_chain_let_follow_it() {
    // A space is most likely a token of its own, and then comes before `c`. Next comes ` ab`, and then ` a`.
    let script = |history: &[Token], logits: &mut [f32]| {
        logits.fill(-20.0);
        match history.last() {
            Some(2) => logits[5] = 0.0,
            _ => (logits[2], logits[7], logits[6]) = (0.0, -1.0, -2.0),
        }
    };
    let first_text = |biases: &[(Token, f32)], grammar: Option<&str>| {
        let chain = Chain::new().logit_bias(biases.to_vec()).greedy();
        let ctx = context_with(words(), script, Layout::from(&chain).healing(), ContextParams::default());
        let request = Request::new([START, 2], chain).heal(true).max_tokens(1);
        let request =
            grammar.into_iter().fold(request, |request, source| request.constraint(lark(&words(), source)));
        complete(&mut Generator::new(ctx), request).text
    };
    let (words_alone, ban) = (Some("start: /[ab]+/"), f32::NEG_INFINITY);
    assert_eq!(first_text(&[], None), "c");
    assert_eq!(first_text(&[], words_alone), "ab");
    assert_eq!(first_text(&[(6, 3.0)], None), "a");
    assert_eq!(first_text(&[(6, 3.0), (4, 100.0)], None), "b");
    // The prompt's own token is not subject to the chain.
    assert_eq!(first_text(&[(2, ban)], None), "c");
    for low in [ban, -100.0] {
        assert_eq!(first_text(&[(6, low), (7, low), (8, low)], words_alone), "a");
    }
}

#[test]
fn the_output_does_not_depend_on_drafts_forms_limits_or_the_cache() {
    let chain = |seed| Chain::new().top_k(3).max_top_k(4).temperature(1.5).dist(seed);
    let (params, speculation) =
        (ContextParams::default, Speculation::default().max_tokens(4).branches(2).fixed(true));
    let target = |params| healer(5.0, &chain(0), params);
    let draft = healer(3.0, &chain(0), speculation.draft_params(params(), 1));
    let mut generators = [
        Generator::new(target(params().n_sampling_outputs_max(8).form(Form::Device))),
        Generator::new(target(params().n_batch(2).form(Form::Shortlist))),
        Generator::speculative(
            target(speculation.target_params(params(), 1)),
            ModelDrafter::new(draft),
            speculation,
        )
        .unwrap(),
        Generator::speculative(
            target(speculation.target_params(params(), 1)),
            NgramDrafter::default(),
            speculation,
        )
        .unwrap(),
    ];
    let mut n_accepted = 0;
    for seed in 0..40 {
        let text = ["cab cab ca", "cab cab ab"][seed as usize % 2];
        let adjust = |request: Request| match seed % 4 {
            0 | 1 => request,
            _ => request.constraint(lark(&words(), "start: /[bc]+( [abc]+)*/")),
        };
        let expected = heal(&mut Generator::new(target(params())), text, &chain(seed), adjust);
        for generator in &mut generators {
            let done = heal(generator, text, &chain(seed), adjust);
            assert_eq!((&done.healed_prompt, &done.tokens), (&expected.healed_prompt, &expected.tokens));
            assert!(seed == 0 || done.finish.stats.cached_tokens >= 3, "{done:?}");
            n_accepted += done.finish.stats.accepted;
        }
    }
    assert!(n_accepted > 100);
}

#[test]
fn a_prompt_with_nothing_to_take_back_stays_and_what_cannot_heal_is_refused() {
    let chain = Chain::new().greedy();
    let mut generator = Generator::new(healer(5.0, &chain, ContextParams::default()));
    for (prompt, max_tokens) in [(vec![6], 3), (vec![6, START], 3), (vec![START, 6], 0)] {
        let request = || Request::new(&prompt[..], chain.clone()).max_tokens(max_tokens);
        let (plain, healed) =
            (complete(&mut generator, request()), complete(&mut generator, request().heal(true)));
        assert_eq!(
            (healed.healed_prompt, healed.tokens, healed.finish.reason),
            (None, plain.tokens, FinishReason::Length)
        );
    }
    let refusal = |ctx| {
        Generator::new(ctx).submit(Request::new([0, 1], chain.clone()).heal(true)).unwrap_err().to_string()
    };
    assert!(
        refusal(context(0.0, &chain.clone().constrained(), ContextParams::default())).contains("`healing()`")
    );
    assert!(
        refusal(constant(&[0.0; 2], Layout::from(&chain).healing(), ContextParams::default()))
            .contains("no text")
    );
}

#[test]
fn every_kind_of_memory_reads_a_healed_prompt_once() {
    for arch in Arch::ALL {
        let model = memories::load(Tiny::new(arch));
        let (text, chain) = (format!("{} ab", "the cat sat ".repeat(20)), memories::chain(1));
        let generator = |n_slots| {
            let params = memories::params().n_batch(16).n_seq_max(n_slots).n_sampling_outputs_max(4);
            Generator::new(Context::new(&model, Layout::from(&chain).healing(), params).unwrap())
        };
        let prompt = model.tokenize(&text).unwrap();
        let request =
            |stream| Request::new(&prompt[..], chain.clone().stream(stream)).heal(true).max_tokens(3);
        for (stream, sample) in (0..).zip(generator(3).complete(request(0).n(3)).unwrap()) {
            let alone = complete(&mut generator(1), request(stream));
            let n_weighed = alone.finish.stats.head_rows / model.vocabulary().n_tokens() - 3;
            assert!(
                n_weighed > 1 && alone.finish.stats.forward_passes <= prompt.len() / 16 + 5 + n_weighed,
                "{arch:?}: {alone:?}"
            );
            assert_eq!(
                (&sample.healed_prompt, &sample.tokens),
                (&alone.healed_prompt, &alone.tokens),
                "{arch:?}"
            );
            let whole = model.vocabulary().text(&[sample.healed_prompt.unwrap(), sample.tokens].concat());
            assert_eq!(whole, format!("{text}{}", sample.text));
            // The cache would not hold three copies of the prompt.
            assert!(
                sample.finish.stats.preemptions == 0 && prompt.len() > 256 / 3,
                "{arch:?}: {}",
                prompt.len()
            );
        }
    }
}

#[test]
fn the_middle_is_asked_for_with_the_models_markers_and_goes_on_from_the_prefix() {
    let markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"];
    for (vocab, start) in [(Vocab::ByteLevel, "<|fim_prefix|>"), (Vocab::SentencePiece, "<s><|fim_prefix|> ")]
    {
        let model = memories::load(Tiny::new(Arch::Dense).vocab(vocab).controls(&markers));
        let vocabulary = model.vocabulary();
        let show = |tokens: &[Token]| {
            String::from_utf8_lossy(
                &tokens
                    .iter()
                    .flat_map(|&token| vocabulary.bytes(token).unwrap().to_vec())
                    .collect::<Vec<_>>(),
            )
            .into_owned()
        };
        let hostile = model.infill_prompt(markers[2], markers[0]).unwrap();
        let n_markers = hostile.iter().filter(|&&token| markers.contains(&&*show(&[token]))).count();
        assert_eq!(n_markers, 3);

        let prompt = model.infill_prompt("f(1, ", ");").unwrap();
        assert_eq!(show(&prompt), format!("{start}f(1, <|fim_suffix|>);<|fim_middle|>"));
        let chain = memories::chain(1);
        let mut generator =
            Generator::new(Context::new(&model, Layout::from(&chain).healing(), memories::params()).unwrap());
        let done = complete(&mut generator, Request::new(prompt, chain).heal(true).max_tokens(1));
        let whole = show(&[done.healed_prompt.unwrap(), done.tokens].concat());
        assert_eq!(whole, format!("{start}f(1,<|fim_suffix|>);<|fim_middle|> {}", done.text));
    }
    let error = memories::load(Tiny::new(Arch::Dense)).infill_prompt("a", "b").unwrap_err();
    assert!(error.to_string().contains("no markers"), "{error}");
}
