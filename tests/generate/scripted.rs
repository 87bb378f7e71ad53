//! Models whose logits depend only on the history, and drafters to test with.

// The soak uses a part of this module.
#![allow(dead_code)]

use std::collections::BTreeMap;

use ggml_sampler::TokenKind::{Control, End, Text};
use ggml_sampler::constraint::{Constraint, Grammar, GrammarCache};
use ggml_sampler::generate::{Completion, Draft, Drafter, Event, Generator, Request, RequestId};
use ggml_sampler::graph::Device;
use ggml_sampler::{Chain, Context, ContextParams, Layout, Logits, Result, Token, Vocabulary};

pub const N_VOCAB: usize = 16;
pub const END: Token = 14;

pub fn vocabulary() -> Vocabulary {
    let text: [&[u8]; 13] =
        [b"a", b"b", b"c", b"d", b"bc", b"ab", b" ", b"{", b"}", b",", b"\xc3", b"\xa9", b"dd"];
    let special: [(&[u8], _); 3] = [(b"<call>", Control), (b"</s>", End), (b"<eot>", End)];
    Vocabulary::from_pieces(text.map(|piece| (piece, Text)).into_iter().chain(special))
}

pub fn lark(vocabulary: &Vocabulary, source: &str) -> Box<dyn Constraint> {
    let cache = GrammarCache::new(vocabulary, 1).unwrap();
    Box::new(cache.checkout(&Grammar::lark(source).unwrap()).unwrap())
}

pub fn mix(a: u64, b: u64) -> u64 {
    let x = (a ^ b.rotate_left(32) ^ 0x9e37_79b9_7f4a_7c15).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let x = (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    x ^ x >> 32
}

/// Logits that follow the last token loosely and the whole history closely, so that text repeats
/// itself at times, and any wrong token in a cache shows. `error` blurs them, for a draft model.
pub fn babble(error: f32) -> impl Fn(&[Token], &mut [f32]) + Send + Sync + 'static {
    move |history, logits| {
        let whole = history.iter().fold(0, |hash, &token| mix(hash, token.into()));
        let last = history[history.len() - 1].into();
        for (id, logit) in (0..).zip(logits) {
            let unit = |key| (mix(key, id) >> 40) as f32 / (1 << 24) as f32;
            *logit = 4.0 * unit(last) + 2.0 * unit(whole) + error * unit(!whole);
            *logit -= if id >= END.into() { 3.0 } else { 0.0 };
        }
    }
}

/// A context on `script` with this vocabulary.
pub fn context_with(
    vocabulary: Vocabulary,
    script: impl Fn(&[Token], &mut [f32]) + Send + Sync + 'static,
    layout: impl Into<Layout>,
    params: ContextParams,
) -> Context {
    let model = Logits::scripted(&Device::cpu(), vocabulary.n_tokens(), script).with_vocabulary(vocabulary);
    Context::with_forward(model, layout, params.threads(1)).unwrap()
}

pub fn context(error: f32, layout: impl Into<Layout>, params: ContextParams) -> Context {
    context_with(vocabulary(), babble(error), layout, params)
}

/// A context without a vocabulary, whose every row is `row`.
pub fn constant(row: &[f32], layout: impl Into<Layout>, params: ContextParams) -> Context {
    let (n_vocab, row) = (row.len(), row.to_vec());
    let model = Logits::scripted(&Device::cpu(), n_vocab, move |_: &[Token], logits: &mut [f32]| {
        logits.copy_from_slice(&row);
    });
    Context::with_forward(model, layout, params.threads(1)).unwrap()
}

/// A model that says `tokens` after a prompt of one token, and then repeats the last.
pub fn recite(tokens: &[Token]) -> impl Fn(&[Token], &mut [f32]) + Send + Sync + 'static {
    let tokens = tokens.to_vec();
    move |history, logits| {
        logits.fill(0.0);
        logits[tokens[history.len().min(tokens.len()) - 1] as usize] = 9.0;
    }
}

pub fn complete(generator: &mut Generator, request: Request) -> Completion {
    generator.complete(request).unwrap().remove(0)
}

/// The events of each sample, joined.
#[derive(Debug, Default)]
pub struct Transcript(pub BTreeMap<(RequestId, usize), Event>);

impl Transcript {
    pub fn step(&mut self, generator: &mut Generator) {
        for event in generator.step() {
            let event = event.unwrap();
            let Some(whole) = self.0.get_mut(&(event.request, event.index)) else {
                self.0.insert((event.request, event.index), event);
                continue;
            };
            assert!(whole.finish.is_none(), "an event after the last");
            whole.text += &event.text;
            whole.tokens.extend(event.tokens);
            whole.samples.extend(event.samples);
            whole.finish = event.finish;
        }
    }

    pub fn drain(mut self, generator: &mut Generator) -> Self {
        for _ in 0..100_000 {
            if generator.is_idle() {
                return self;
            }
            self.step(generator);
        }
        panic!("the generator makes no progress");
    }

    pub fn of(&self, request: RequestId) -> &Event {
        &self.0[&(request, 0)]
    }
}

/// A drafter from a function.
pub struct Guesses<F>(pub F);

impl<F: FnMut(&mut Draft<'_>) + Send> Drafter for Guesses<F> {
    fn draft(&mut self, drafts: &mut [Draft<'_>]) -> Result<()> {
        drafts.iter_mut().for_each(&mut self.0);
        Ok(())
    }
}

/// Always drafts these paths.
pub fn paths(paths: &[&[Token]]) -> impl Drafter + use<> {
    let paths: Vec<_> = paths.iter().map(|path| path.to_vec()).collect();
    Guesses(move |draft: &mut Draft<'_>| {
        for path in &paths {
            path.iter().try_fold(None, |parent, &token| draft.push(parent, token, 0.9).map(Some));
        }
    })
}

/// Pushes anything anywhere: tokens and parents that do not exist, and probabilities that are none.
pub fn adversary(mut state: u64) -> impl Drafter {
    Guesses(move |draft: &mut Draft<'_>| {
        for _ in 0..40 {
            state = mix(state, 1);
            let parent = (state as usize % 8).checked_sub(2);
            let probability = [0.5, 1.0, 0.0, -1.0, f32::NAN, f32::INFINITY][(state >> 16) as usize % 6];
            draft.push(parent, (state >> 32) as Token % (N_VOCAB as Token + 2), probability);
        }
    })
}

pub fn sampled(seed: u64) -> Chain {
    Chain::new().top_k(8).temperature(0.9).dist(seed)
}
