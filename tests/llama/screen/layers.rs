//! Each kind of output layer, and hidden states that are hard for the bounds.

use std::path::Path;

use ggml_sampler::{Chain, Context, Error, Ranking, Readback, Screen, Unscreened, sys};
use tempfile::{NamedTempFile, TempPath};
use testkit::derived;
use testkit::{Arch, Output, Tiny};

use super::{N_VOCAB, Pair, params, tiny, usual};
use crate::{load, on_cpu};

/// The log-probabilities of a top-k show every bit of its logits.
fn telling() -> Chain {
    Chain::new().top_k(3).dist(1).readback(Readback::default().top(Ranking::Final, 3))
}

fn derive(write: impl FnOnce(&Path)) -> TempPath {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    write(&path);
    path
}

fn quantized(tiny: &Tiny, kind: sys::ggml_type) -> TempPath {
    // That keeps llama.cpp's log quiet.
    _ = on_cpu();
    derive(|path| derived::quantize(&tiny.path(), path, kind))
}

#[track_caller]
fn assert_screened(path: &Path, widths: impl Iterator<Item = usize>, case: &str) {
    let mut pair = Pair::new(&load(path), telling(), Screen::On);
    for n_outputs in widths {
        let n_whole = pair.screened.stats().whole_rows;
        let is_screened = (0..4).any(|attempt| {
            pair.step(n_outputs, None);
            pair.screened.stats().whole_rows == n_whole + attempt * n_outputs
        });
        assert!(is_screened, "{case}: {n_outputs} outputs always take the real head");
    }
    let screening = pair.screened.screening().unwrap();
    assert!((1.0..6.0).contains(&screening.largest_error), "{case}: {screening:?}");
}

#[test]
fn every_type_of_weights_gives_the_real_heads_bits() {
    use sys::*;
    let kinds = [
        GGML_TYPE_F16,
        GGML_TYPE_BF16,
        GGML_TYPE_Q8_0,
        GGML_TYPE_Q5_0,
        GGML_TYPE_Q4_0,
        GGML_TYPE_IQ4_NL,
        GGML_TYPE_IQ4_XS,
        GGML_TYPE_Q2_K,
        GGML_TYPE_Q3_K,
        GGML_TYPE_Q4_K,
        GGML_TYPE_Q5_K,
        GGML_TYPE_Q6_K,
    ];
    for (index, kind) in kinds.into_iter().enumerate() {
        let tiny = tiny().size(256, 1).output([Output::Tied, Output::Separate][index % 2]);
        assert_screened(
            &quantized(&tiny, kind),
            [1, 2, 3, 4, 5, 8, 9, 16].into_iter(),
            &format!("type {kind}"),
        );
    }
}

/// ggml picks other kernels for these, and repacks none of them.
#[test]
fn a_vocabulary_of_any_length() {
    for n_vocab in N_VOCAB + 1..=N_VOCAB + 4 {
        for kind in [sys::GGML_TYPE_F16, sys::GGML_TYPE_Q4_0] {
            let case = format!("{n_vocab} tokens of type {kind}");
            assert_screened(&quantized(&tiny().n_vocab(n_vocab), kind), [1, 2, 5].into_iter(), &case);
        }
    }
}

#[test]
fn every_architecture_with_its_scale_or_soft_cap() {
    let others = [Output::Separate, Output::Divided(2)].map(|output| tiny().output(output));
    for tiny in Arch::ALL.map(|arch| Tiny::new(arch).n_vocab(N_VOCAB)).iter().chain(&others) {
        assert_screened(&tiny.path(), [1, 1, 3].into_iter(), &format!("{tiny:?}"));
    }
}

/// The last norm's weights multiply the hidden state.
#[test]
fn hidden_states_that_are_hard_for_the_bounds() {
    type Edit = fn(&mut [f32]);
    let cases: [(&str, Edit, bool); 5] = [
        ("one huge coordinate", |norm| norm[5] = 1e4, false),
        ("a lone coordinate", |norm| norm[1..].fill(0.0), false),
        ("zero", |norm| norm.fill(0.0), true),
        ("beyond any range", |norm| norm.fill(1e30), true),
        // With no signs, the state is close to the input token's own row of the layer.
        ("a row of the layer", |norm| norm.fill(1.0), false),
    ];
    for (case, edit, takes_real_head) in cases {
        let edited = derive(|path| derived::edit(&tiny().path(), path, c"output_norm.weight", edit));
        for kind in [sys::GGML_TYPE_F32, sys::GGML_TYPE_Q8_0] {
            let (_, path) = (on_cpu(), derive(|path| derived::quantize(&edited, path, kind)));
            for chain in [Chain::new().greedy(), usual(Chain::new()), Chain::new().temperature(0.8).dist(2)] {
                let mut pair = Pair::new(&load(&path), chain, Screen::On);
                let stats = pair.run(20);
                assert!(pair.screened.screening().unwrap().largest_error < 6.0, "{case}");
                assert!(!takes_real_head || stats.whole_rows == 20, "{case}: {stats:?}");
                assert!(takes_real_head || stats.head_rows != 20 * N_VOCAB, "{case} was never tried");
            }
        }
    }
}

fn refusal(path: &Path) -> Unscreened {
    let model = load(path);
    let Err(Error::Unscreened(reason)) = Context::new(&model, &telling(), params(Screen::On)) else {
        panic!("the model was screened")
    };
    // Left to itself, the context finds the same in time, and decodes as ever.
    let mut pair = Pair::new(&model, telling(), Screen::Auto);
    let stats = pair.run(40);
    assert_eq!((stats.whole_rows, pair.share()), (0, 1.0));
    assert_eq!(pair.screened.screening(), Err(reason.clone()));
    reason
}

#[test]
fn a_layer_that_cannot_be_screened_says_why() {
    assert_eq!(refusal(&tiny().output(Output::Biased).path()), Unscreened::Operation("ADD".into()));
    assert_eq!(
        refusal(&tiny().output(Output::Divided(-2)).path()),
        Unscreened::Operation("a scale of -0.5".into())
    );
    assert_eq!(refusal(&quantized(&tiny(), sys::GGML_TYPE_Q5_1)), Unscreened::Storage("q5_1".into()));
    let separate = tiny().output(Output::Separate).path();
    let broken =
        derive(|path| derived::edit(&separate, path, c"output.weight", |weights| weights[6400] = f32::NAN));
    assert_eq!(refusal(&broken), Unscreened::Weights);
}

/// Where ggml repacks Q4_0, as it does with AVX2 and with ARM's dot products, the copy comes from the file.
#[test]
fn repacked_weights_are_read_from_their_own_shard() {
    let (directory, tiny) = (tempfile::tempdir().unwrap(), tiny().output(Output::Separate));
    let path = quantized(&tiny, sys::GGML_TYPE_Q4_0);
    assert_screened(&derived::shard(&path, directory.path(), c"output.weight"), 1..=2, "shards");
}

/// Windows does not let a file be replaced while a model has it open.
#[cfg(unix)]
#[test]
fn repacked_weights_are_not_read_from_a_file_that_was_replaced() {
    let tiny = tiny().output(Output::Separate);
    let path = quantized(&tiny, sys::GGML_TYPE_Q4_0);
    let model = load(&path);
    let screen = || Context::new(&model, &telling(), params(Screen::On)).map(drop);
    std::fs::rename(quantized(&tiny.seed(1), sys::GGML_TYPE_Q4_0), &path).unwrap();
    assert!(matches!(screen(), Err(Error::Unscreened(Unscreened::Replaced))), "{:?}", screen());
    std::fs::remove_file(&path).unwrap();
    assert!(matches!(screen(), Err(Error::Unscreened(Unscreened::Replaced))), "{:?}", screen());
}
