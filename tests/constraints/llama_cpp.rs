//! GBNF masks, step by step beside llama.cpp's own grammar sampler.

use std::path::Path;

use ggml_sampler::constraint::{Constraint, Grammar, GrammarCache};
use ggml_sampler::{Model, Token, TokenKind};
use llama_cpp_2::sampling::LlamaSampler;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token::data::LlamaTokenData;
use llama_cpp_2::token::data_array::LlamaTokenDataArray;
use testkit::peer::Peer;
use testkit::{Arch, Tiny, Vocab, uniform};

use crate::gbnf::{ARITHMETIC, JSON, LIST, NON_ASCII};
use crate::support::allowed;

fn compare(path: &Path, walks: u64, steps: usize) {
    let (peer, model) = (Peer::load(path), Model::load(path).unwrap());
    let vocabulary = model.vocabulary();
    let cache = GrammarCache::new(vocabulary, 4).unwrap();
    for (source, mut seed) in
        [JSON, ARITHMETIC, LIST, NON_ASCII].into_iter().flat_map(|g| (0..walks).map(move |s| (g, s)))
    {
        let mut ours = cache.checkout(&Grammar::gbnf(source).unwrap()).unwrap();
        let mut theirs = LlamaSampler::grammar(&peer.0, source, "root").unwrap();
        let mut text = Vec::new();
        for _ in 0..steps {
            // llama.cpp takes a control token's name for text, stops reading a token at a NUL, and lets
            // some broken UTF-8 through. None of that is in the grammar's language.
            let is_comparable = |&token: &Token| {
                let bytes = vocabulary.bytes(token).unwrap();
                let whole = str::from_utf8(&text).map_or_else(|error| error.valid_up_to(), str::len);
                let is_utf8 = str::from_utf8(&[&text[whole..], bytes].concat())
                    .err()
                    .is_none_or(|e| e.error_len().is_none());
                vocabulary.is_end(token)
                    || vocabulary.kind(token) == Some(TokenKind::Text) && is_utf8 && !bytes.contains(&0)
            };
            let all =
                (0..vocabulary.n_tokens() as i32).map(|id| LlamaTokenData::new(LlamaToken(id), 0.0, 0.0));
            let mut candidates = LlamaTokenDataArray::from_iter(all, false);
            theirs.apply(&mut candidates);
            let alive = candidates.data.iter().filter(|candidate| candidate.logit().is_finite());
            let expected: Vec<_> =
                alive.map(|candidate| candidate.id().0 as Token).filter(is_comparable).collect();

            let mut mask = allowed(&mut ours, vocabulary);
            mask.retain(|&token| !vocabulary.bytes(token).unwrap().contains(&0));
            let piece = |token: &Token| vocabulary.bytes(*token).unwrap().escape_ascii().to_string();
            let only = |a: &[Token], b: &[Token]| {
                a.iter().filter(|t| b.binary_search(t).is_err()).map(piece).collect::<Vec<_>>()
            };
            let (extra, missing) = (only(&mask, &expected), only(&expected, &mask));
            assert!(
                mask == expected,
                "{source}after {}: extra {extra:?}, missing {missing:?}",
                text.escape_ascii()
            );

            // Words far outnumber punctuation, and would never leave a string or a name.
            let is_punctuation =
                |token: &&Token| !piece(token).contains(char::is_alphanumeric) || piece(token) == "\\n";
            let punctuation: Vec<_> = mask.iter().filter(is_punctuation).copied().collect();
            let choices =
                if punctuation.is_empty() || uniform(&mut seed) < 0.4 { &mask } else { &punctuation };
            let token = choices[(uniform(&mut seed) * choices.len() as f32) as usize];
            if vocabulary.is_end(token) {
                break;
            }
            ours.advance(token).unwrap();
            theirs.accept(LlamaToken(token as i32));
            text.extend(vocabulary.bytes(token).unwrap());
        }
    }
}

#[test]
fn masks_agree_on_byte_level_tokens() {
    compare(&Tiny::new(Arch::Dense).path(), 20, 100);
}

#[test]
fn masks_agree_on_sentencepiece_tokens() {
    compare(&Tiny::new(Arch::Dense).vocab(Vocab::SentencePiece).path(), 20, 100);
}

#[test]
fn masks_agree_on_a_real_vocabulary() {
    use testkit::{Quant, Size, smollm2};
    compare(&smollm2(Size::M135, Quant::Q8_0), 2, 30);
}
