//! llama.cpp loads and runs the tiny models that other tests use.

use testkit::peer::Peer;
use testkit::{Arch, Tiny, Vocab};

#[test]
fn every_architecture_gives_varied_logits_that_depend_on_the_history() {
    for arch in Arch::ALL {
        let peer = Peer::load(&Tiny::new(arch).path());
        let (logits, other) = (peer.logits(&[5, 300, 700]), peer.logits(&[5, 301, 700]));
        let deviation = (logits.iter().map(|logit| logit * logit).sum::<f32>() / 1024.0).sqrt();
        assert!((1.5..5.0).contains(&deviation), "{arch:?}: {deviation}");
        assert!(logits.iter().zip(&other).any(|(a, b)| (a - b).abs() > 0.1), "{arch:?}");
    }
}

#[test]
fn both_vocabularies_spell_any_text() {
    let bytes = Peer::load(&Tiny::new(Arch::Dense).path());
    assert_eq!(bytes.tokenize("<|im_start|>A aé"), [1, 3 + 0x41, 259, 3 + 0xc3, 3 + 0xa9]);
    let pieces = Peer::load(&Tiny::new(Arch::Dense).vocab(Vocab::SentencePiece).path());
    assert_eq!(pieces.tokenize("aé<|im_end|>"), [1, 356, 3 + 0xc3, 3 + 0xa9, 260]);
}

#[test]
fn the_vocabulary_can_be_wide() {
    let peer = Peer::load(&Tiny::new(Arch::Dense).n_vocab(151_936).path());
    assert_eq!(peer.logits(&[151_935]).len(), 151_936);
}
