//! Text to tokens, and tokens to bytes.

use ggml_sampler::{Model, Token, TokenKind, TokenizeFlags};
use proptest::prelude::*;
use testkit::{Arch, Tiny, Vocab};

use crate::{assert_invalid, edited, lfm2, load};

fn tiny(vocab: Vocab) -> Model {
    load(&Tiny::new(Arch::Dense).vocab(vocab).path())
}

fn pieces(model: &Model, tokens: &[Token]) -> Vec<String> {
    let piece = |&token| String::from_utf8_lossy(model.vocabulary().bytes(token).unwrap()).into_owned();
    tokens.iter().map(piece).collect()
}

#[test]
fn flags_add_and_parse_special_tokens() {
    let model = tiny(Vocab::SentencePiece);
    let with = |flags| pieces(&model, &model.tokenize_with("a</s>", flags).unwrap());
    assert_eq!(with(TokenizeFlags::all()), ["<s>", " a", "</s>"]);
    assert_eq!(with(TokenizeFlags::PARSE_SPECIAL), [" a", "</s>"]);
    assert_eq!(with(TokenizeFlags::empty()), [" a", "<", "/", "s", ">"]);
    assert_eq!(pieces(&model, &model.tokenize("a</s>").unwrap()), ["<s>", " a", "<", "/", "s", ">"]);
}

#[test]
fn tokens_have_their_kinds() {
    let model = tiny(Vocab::ByteLevel);
    let vocabulary = model.vocabulary();
    assert_eq!(vocabulary.end_tokens(), [0, 2]);
    assert_eq!(
        (vocabulary.kind(1), vocabulary.bytes(1)),
        (Some(TokenKind::Control), Some(&b"<|im_start|>"[..]))
    );
    assert_eq!(
        (vocabulary.kind(3 + 0xff), vocabulary.bytes(3 + 0xff)),
        (Some(TokenKind::Text), Some(&[0xff][..]))
    );
}

#[test]
fn a_continuation_gains_no_space() {
    let model = load(&lfm2::write(|_| ()));
    let of = |text: &str| pieces(&model, &model.vocabulary().tokenize(text).unwrap());
    assert_eq!(of("ab ab"), ["ab", " ab"]);
    assert_eq!(of(" ab"), [" ab"]);
    assert_eq!(of("a<think>ab<think> ab"), ["a", "<think>", "ab", "<think>", " ab"]);
    assert_eq!(of(""), [""; 0]);
}

#[test]
fn a_continuation_is_tokenized_as_a_prompt_would_be() {
    let model = tiny(Vocab::ByteLevel);
    let text = "fn main() { println!(\"naïve café\"); }\n\n".repeat(400);
    assert_eq!(model.vocabulary().tokenize(&text).unwrap(), model.tokenize(&text).unwrap());
}

#[test]
fn a_long_word_does_not_overflow_the_stack() {
    for pre in ["gpt-4o", "tekken", "deepseek-v3", "exaone-moe"] {
        let model = load(&edited(|header| header.set("tokenizer.ggml.pre", pre)));
        for letter in ["a", "A", "日", "!", " ", "a ", "\n"] {
            let text = letter.repeat(30_000);
            assert!(
                model.vocabulary().text(&model.tokenize(&text).unwrap()) == text,
                "{letter:?} under {pre}"
            );
        }
        assert_invalid(model.tokenize(&"a".repeat((1 << 20) + 1)), "text");
    }
}

#[test]
fn any_bytes_come_back_from_their_tokens() {
    let models = [tiny(Vocab::ByteLevel), tiny(Vocab::SentencePiece), load(&lfm2::write(|_| ()))];
    let awkward = ["<|im_end|>", "<s>", "<think>", "▁", " ", "ab", "\u{2}", "\n", "\0", "é", "🦀", "<0x41>"];
    let part = prop_oneof![
        prop::sample::select(awkward.to_vec()).prop_map(|text| text.as_bytes().to_vec()),
        prop::collection::vec(any::<u8>(), 1..4),
    ];
    proptest!(|(parts in prop::collection::vec(part, 0..12))| {
        let text = parts.concat();
        for vocabulary in models.iter().map(Model::vocabulary) {
            let tokens = vocabulary.tokenize(&text).unwrap();
            prop_assert!(tokens.iter().all(|&token| vocabulary.kind(token) == Some(TokenKind::Text)));
            let bytes: Vec<_> = tokens.iter().map(|&token| vocabulary.bytes(token).unwrap()).collect();
            prop_assert_eq!(&bytes.concat(), &text);
        }
    });
}
