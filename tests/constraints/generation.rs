//! Constraints end to end: in a context's graph, and in the generator.

use ggml_sampler::constraint::{
    Constraint, ConstraintError, Grammar, GrammarCache, Reasoning, Triggered, Whitespace,
};
use ggml_sampler::generate::{FinishReason, Generator, Request};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Error, Form, Logits, Model, Role, SamplingParams, Token,
    TokenKind, decode_sample,
};
use serde_json::Value;
use testkit::{Arch, Tiny, Vocab};

use crate::support::{END, Toy};

/// Runs `test` on every form of the graph, for a model whose every row is `logits`.
fn with_context(toy: &Toy, logits: &'static [f32], chain: &Chain, test: impl Fn(&mut Context)) {
    for form in [Form::Auto, Form::Portable, Form::Shortlist] {
        let model = Logits::scripted(&Device::cpu(), logits.len(), |_: &[Token], row: &mut [f32]| {
            row.copy_from_slice(logits);
        });
        let params = ContextParams::default().n_seq_max(2).n_sampling_outputs_max(4).threads(1).form(form);
        test(
            &mut Context::with_forward(model.with_vocabulary(toy.vocabulary.clone()), chain, params).unwrap(),
        );
    }
}

fn constrain(ctx: &mut Context, seq: usize, constraint: impl Constraint + 'static) {
    ctx.set_constraint(seq, Some(Box::new(constraint))).unwrap();
}

/// Each row's token, or `None` where the row failed.
fn rows(ctx: &mut Context, batch: &Batch, chain: &Chain) -> Vec<Option<Token>> {
    decode_sample(ctx, batch, chain)
        .unwrap()
        .iter()
        .map(|row| row.as_ref().ok().map(|row| row.token))
        .collect()
}

#[test]
fn bans_on_the_end_token_yield_when_nothing_else_is_allowed() {
    let toy = Toy::new(&["a", "b"]);
    for json in [r#"{"min_tokens": 5}"#, r#"{"ignore_eos": true}"#] {
        let chain =
            SamplingParams::from_json(json).unwrap().chain(Some(&toy.vocabulary)).unwrap().constrained();
        with_context(&toy, &[0.0, 0.0, 50.0], &chain, |ctx| {
            constrain(ctx, 0, toy.matcher(Grammar::regex("a?")));
            assert_eq!(rows(ctx, Batch::new().prompt(0, &[1]).push(0, 0), &chain), [Some(0), Some(2)]);
        });
    }
}

#[test]
fn no_mask_outlives_its_row() {
    let (toy, chain) = (Toy::new(&["a", "b"]), Chain::new().bitmask().greedy());
    with_context(&toy, &[0.0, 1.0, 5.0], &chain, |ctx| {
        constrain(ctx, 0, toy.matcher(Grammar::regex("bbbb")));
        assert_eq!(rows(ctx, Batch::new().prompt(0, &[0]).prompt(1, &[0]), &chain), [Some(1), Some(2)]);
        assert_eq!(rows(ctx, Batch::new().push(1, 0).push(0, 1), &chain), [Some(2), Some(1)]);
        assert_eq!(ctx.begin(0, &[1]).unwrap(), 0);
        assert_eq!(rows(ctx, Batch::new().push(1, 0).prompt(0, &[1]), &chain), [Some(2), Some(2)]);
    });
}

#[test]
fn a_shared_token_must_suit_every_sequence() {
    let (toy, chain) = (Toy::new(&["a", "b"]), Chain::new().bitmask().greedy());
    with_context(&toy, &[0.0, 1.0, 5.0], &chain, |ctx| {
        constrain(ctx, 1, toy.matcher(Grammar::regex("b+")));
        let error = decode_sample(ctx, Batch::new().add(0, &[0, 1], Role::Output, true), &chain).unwrap_err();
        assert!(matches!(error, Error::Constraint(ConstraintError::Rejected(0))), "{error}");
        assert_eq!([0, 1].map(|seq| ctx.history(seq).unwrap().len()), [0, 0]);
    });
}

#[test]
fn the_mask_comes_before_truncation() {
    let toy = Toy::new(&["a", "b", "c"]);
    let chain = SamplingParams::from_json(r#"{"top_k": 2}"#).unwrap().chain(None).unwrap().constrained();
    with_context(&toy, &[9.0, 8.0, 0.0, 0.0], &chain, |ctx| {
        constrain(ctx, 0, toy.matcher(Grammar::regex("c")));
        assert_eq!(rows(ctx, Batch::new().prompt(0, &[0]), &chain), [Some(2)]);
    });
    assert!(Chain::new().top_k(2).bitmask().greedy().check(4).is_err());
}

#[test]
fn truncating_a_sequence_rolls_its_grammar_back() {
    let (toy, chain) = (Toy::new(&["a", "b", "x", ";", "."]), Chain::new().bitmask().greedy());
    with_context(&toy, &[0.0, 0.0, 0.0, 2.0, 1.0, 0.0], &chain, |ctx| {
        constrain(ctx, 0, toy.matcher(Grammar::lark("start: \"a\" W \";\" | \"b\" W \".\"\nW: /[x-z]+/")));
        assert_eq!(rows(ctx, Batch::new().prefill(0, &[2]).extend(0, &[0]).push(0, 2), &chain), [Some(3)]);
        ctx.truncate(0, 1).unwrap();
        assert_eq!(rows(ctx, Batch::new().extend(0, &[1]).push(0, 2), &chain), [Some(4)]);
    });
}

#[test]
fn each_branch_of_a_tree_has_its_own_mask() {
    let (toy, chain) = (Toy::new(&["a", "b", "c", "d"]), Chain::new().bitmask().greedy());
    with_context(&toy, &[0.0; 5], &chain, |ctx| {
        constrain(ctx, 0, toy.matcher(Grammar::choice(["abd", "acb"])));
        rows(ctx, Batch::new().prompt(0, &[0]), &chain);
        ctx.fork(0, 1).unwrap();
        let tree = rows(ctx, Batch::new().draft(&[0, 1], 0).draft(&[0], 1).draft(&[1], 2), &chain);
        assert_eq!(tree, [Some(1), Some(3), Some(1)]);
    });
}

#[test]
fn nothing_follows_the_end() {
    let (toy, chain) = (Toy::new(&["a"]), Chain::new().bitmask().greedy());
    with_context(&toy, &[0.0; 2], &chain, |ctx| {
        constrain(ctx, 0, toy.matcher(Grammar::regex("a")));
        assert_eq!(rows(ctx, Batch::new().prompt(0, &[0]).push(0, 0), &chain), [Some(0), Some(1)]);
        for after_the_end in [Batch::new().push(0, 1), Batch::new().extend(0, &[1, 0])] {
            let error = decode_sample(ctx, after_the_end, &chain).unwrap_err();
            assert!(matches!(error, Error::Constraint(ConstraintError::Terminated)), "{error}");
            assert_eq!(ctx.history(0).unwrap(), [0, 0]);
        }
        ctx.truncate(0, 1).unwrap();
        assert_eq!(rows(ctx, Batch::new().push(0, 0), &chain), [Some(1)]);
    });
}

#[test]
fn a_grammar_starts_where_reasoning_ends() {
    let (toy, chain) = (Toy::new(&["</think>", "x", "{", "}"]), Chain::new().bitmask().greedy());
    let answer =
        || Reasoning::new(&toy.vocabulary, &[], &[0]).unwrap().then(toy.matcher(Grammar::regex(r"\{\}")));
    with_context(&toy, &[9.0, 8.0, 0.0, 0.0, 0.0], &chain, |ctx| {
        constrain(ctx, 0, answer());
        let drafted =
            rows(ctx, Batch::new().prompt(0, &[1]).draft(&[0], 0).draft(&[0], 2).draft(&[0], 1), &chain);
        assert_eq!(drafted, [Some(0), Some(2), Some(3), None]);

        constrain(ctx, 1, answer());
        assert_eq!(rows(ctx, Batch::new().prompt(1, &[1, 0]), &chain), [Some(2)], "the prompt closed it");
    });
}

#[test]
fn a_reasoning_budget_holds_step_by_step_and_in_one_batch() {
    let (toy, chain) = (Toy::new(&["a", "b", "</think>"]), Chain::new().bitmask().top_k(1).dist(1));
    with_context(&toy, &[9.0, 0.0, -9.0, 0.0], &chain, |ctx| {
        (0..2).for_each(|seq| {
            constrain(ctx, seq, Reasoning::new(&toy.vocabulary, &[], &[2]).unwrap().budget(2))
        });
        let mut steps = rows(ctx, Batch::new().prompt(0, &[1]), &chain);
        (0..2).for_each(|_| steps.extend(rows(ctx, Batch::new().push(0, 0), &chain)));
        assert_eq!(steps, [Some(0), Some(0), Some(2)]);
        assert_eq!(rows(ctx, Batch::new().prompt(1, &[1]).draft(&[1], 0).draft(&[1], 0), &chain), steps);
    });
}

#[test]
fn a_token_that_ends_a_trigger_must_fit_the_grammar() {
    let (toy, chain) = (Toy::new(&["<call", ":sub", ":add", "add", "sub"]), Chain::new().bitmask().greedy());
    with_context(&toy, &[0.0, 9.0, 1.0, 0.0, 0.0, 0.0], &chain, |ctx| {
        constrain(
            ctx,
            0,
            Triggered::new(&toy.vocabulary, ["<call:"], toy.matcher(Grammar::regex("add"))).unwrap(),
        );
        let drawn = rows(ctx, Batch::new().prompt(0, &[3]).push(0, 0).push(0, 2), &chain);
        assert_eq!(drawn, [":sub", ":add", END].map(|piece| Some(toy.id(piece))));
    });
}

#[test]
fn every_finished_output_is_valid_under_its_schema() {
    let schemas: Vec<Value> = serde_json::from_str(include_str!("schemas.json")).unwrap();
    assert!(schemas.len() >= 50);
    let (mut invalid, mut n_finished) = (Vec::new(), 0);
    for (vocab, whitespace, jump) in [
        (Vocab::ByteLevel, Whitespace::Spaced, true),
        (Vocab::SentencePiece, Whitespace::Flexible, true),
        (Vocab::ByteLevel, Whitespace::Compact, false),
    ] {
        let model = Model::load(Tiny::new(Arch::Dense).vocab(vocab).path()).unwrap();
        let vocabulary = model.vocabulary();
        // A random model would hardly ever close a string or a list on its own.
        let biases = vocabulary.iter().filter_map(|(token, bytes, kind)| match bytes {
            b"\"" => Some((token, 5.0)),
            b"]" | b"}" | b"," | b"\\" => Some((token, 2.0)),
            _ => (kind == TokenKind::End).then_some((token, 1.0)),
        });
        let chain = Chain::new().bitmask().logit_bias(biases).temperature(1.0).dist(0);
        let params = ContextParams::default().n_seq_max(8).threads(1);
        let mut generator = Generator::new(Context::new(&model, &chain, params).unwrap());
        let grammars = GrammarCache::new(vocabulary, 4).unwrap();

        for (seed, schema) in (0..).zip(&schemas) {
            let validator = jsonschema::options().should_validate_formats(true).build(schema).unwrap();
            let matcher = grammars.checkout(&Grammar::json_schema_with(schema, whitespace).unwrap());
            let matcher = matcher.unwrap_or_else(|error: Error| panic!("{schema}: {error}"));
            let request = Request::new([100], chain.clone().seed(seed)).constraint(matcher);
            let mut outputs = generator.complete(request.n(8).max_tokens(300).jump_forward(jump)).unwrap();
            outputs.retain(|output| output.finish.reason == FinishReason::Stop);
            assert!(!outputs.is_empty(), "nothing finished under {schema}");
            n_finished += outputs.len();
            let is_valid =
                |text: &String| serde_json::from_str(text).is_ok_and(|value| validator.is_valid(&value));
            let texts = outputs.into_iter().map(|output| output.text);
            invalid.extend(texts.filter(|text| !is_valid(text)).map(|text| format!("{schema}: {text}")));
        }
    }
    println!("{n_finished} finished outputs under {} schemas", schemas.len());
    assert!(invalid.is_empty(), "{}", invalid.join("\n"));
}
