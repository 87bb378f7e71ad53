//! The graph against llama.cpp's host samplers, on up to 1,024 candidates.

#![allow(unsafe_code)]

use std::ffi::CString;

use ggml_sampler::samplers::{Breakers, Dry, Penalties};
use ggml_sampler::*;
use testkit::compare::Random;

/// A chain of llama.cpp's samplers.
struct Peer(*mut sys::llama_sampler);

impl Peer {
    fn new() -> Self {
        // SAFETY: the call takes only values.
        Self(unsafe { sys::llama_sampler_chain_init(sys::llama_sampler_chain_default_params()) })
    }

    fn accept(&self, token: Token) {
        // SAFETY: the chain is live.
        unsafe { sys::llama_sampler_accept(self.0, token as i32) }
    }

    /// Every token's probability after the chain, and the token that it selected, if any.
    fn apply(&self, logits: &[f32]) -> (Vec<f64>, Option<Token>) {
        let mut data: Vec<_> =
            (0..).zip(logits).map(|(id, &logit)| sys::llama_token_data { id, logit, p: 0.0 }).collect();
        let mut array = sys::llama_token_data_array {
            data: data.as_mut_ptr(),
            size: data.len(),
            selected: -1,
            sorted: false,
        };
        // SAFETY: the array describes `data` before the call, and a part of it afterwards.
        let left = unsafe {
            sys::llama_sampler_apply(self.0, &raw mut array);
            std::slice::from_raw_parts(array.data, array.size)
        };
        let best = left.iter().map(|entry| f64::from(entry.logit)).fold(f64::MIN, f64::max);
        let mut probs = vec![0.0; logits.len()];
        left.iter().for_each(|entry| probs[entry.id as usize] = (f64::from(entry.logit) - best).exp());
        let total: f64 = probs.iter().sum();
        (
            probs.iter().map(|prob| prob / total).collect(),
            left.get(array.selected as usize).map(|entry| entry.id as Token),
        )
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // SAFETY: the chain is live, and owns its samplers.
        unsafe { sys::llama_sampler_free(self.0) }
    }
}

const N_KINDS: usize = 11;
const TOP_N_SIGMA: usize = 9;
const BIAS: usize = 10;

/// Adds the same sampler, with random values, to both chains.
fn add(kind: usize, random: &mut Random, model: &Model, chain: Chain, peer: &Peer, min_keep: usize) -> Chain {
    let (u, n_vocab) = (random.uniform(), model.vocabulary().n_tokens() as i32);
    let (k, last_n, breakers) = (1 + random.below(100), 4 + random.below(40), ["\n", "ab"]);
    let texts = breakers.map(|text| CString::new(text).unwrap());
    // SAFETY: the pointers outlive the calls, which copy what they need.
    let (chain, sampler) = unsafe {
        match kind {
            0 => (chain.top_k(k), sys::llama_sampler_init_top_k(k as i32)),
            1 => (chain.top_p(0.99 * u), sys::llama_sampler_init_top_p(0.99 * u, min_keep)),
            2 => (chain.min_p(0.5 * u), sys::llama_sampler_init_min_p(0.5 * u, min_keep)),
            3 => (chain.typical(0.99 * u), sys::llama_sampler_init_typical(0.99 * u, min_keep)),
            4 => (chain.temperature(0.5 + u), sys::llama_sampler_init_temp(0.5 + u)),
            5 => (
                chain.dynamic_temperature(1.0, 0.5 * u, 0.5 + u),
                sys::llama_sampler_init_temp_ext(1.0, 0.5 * u, 0.5 + u),
            ),
            6 => (chain.xtc(1.0, 0.2 * u), sys::llama_sampler_init_xtc(1.0, 0.2 * u, min_keep, 0)),
            7 => (
                chain.penalties(Penalties {
                    repetition: 0.8 + u,
                    presence: 0.5 - u,
                    frequency: 0.3 * u,
                    last_n,
                    count_prompt: true,
                }),
                sys::llama_sampler_init_penalties(n_vocab, last_n as i32, 0.8 + u, 0.3 * u, 0.5 - u),
            ),
            8 => {
                let (breakers, allowed_length) =
                    (Breakers::from_text(model.vocabulary(), breakers).unwrap(), 1 + k % 3);
                let (vocab, mut texts) =
                    (sys::llama_model_get_vocab(model.as_raw()), texts.each_ref().map(|text| text.as_ptr()));
                (
                    chain.dry(Dry { multiplier: u, base: 1.0 + u, allowed_length, last_n, breakers }),
                    sys::llama_sampler_init_dry(
                        vocab,
                        u,
                        1.0 + u,
                        allowed_length as i32,
                        last_n as i32,
                        texts.as_mut_ptr(),
                        2,
                    ),
                )
            }
            TOP_N_SIGMA => {
                (chain.top_n_sigma(0.2 + 3.0 * u), sys::llama_sampler_init_top_n_sigma(0.2 + 3.0 * u))
            }
            _ => {
                let bias = sys::llama_logit_bias { token: k as i32, bias: 12.0 * u - 2.0 };
                (
                    chain.logit_bias([(k as Token, bias.bias)]),
                    sys::llama_sampler_init_logit_bias(n_vocab, 1, &raw const bias),
                )
            }
        }
    };
    // SAFETY: the chain takes over the new sampler.
    unsafe { sys::llama_sampler_chain_add(peer.0, sampler) };
    chain
}

fn context(chain: &Chain, n_vocab: usize, form: Form) -> Context {
    Context::with_forward(
        Logits::new(&Device::cpu(), n_vocab),
        chain,
        ContextParams::default().form(form).threads(1),
    )
    .unwrap()
}

/// Whether the same tokens survive, with probabilities within 1e-5.
fn agree(ours: &[f32], theirs: &[f64]) -> bool {
    let same = |(&ours, &theirs): (&f32, &f64)| {
        (f64::from(ours) - theirs).abs() <= 1e-5
            && ((ours > 0.0) == (theirs > 0.0) || (0.0 < theirs && theirs < 1e-30))
    };
    ours.iter().zip(theirs).all(same)
}

#[test]
fn each_sampler_and_random_chains_match() {
    let model = Model::load(testkit::Tiny::new(testkit::Arch::Dense).n_vocab(1024).path()).unwrap();
    let alphabet = ["a", "b", "c", "\n"].map(|text| model.vocabulary().tokenize(text).unwrap()[0]);
    let (mut random, mut n_on_boundary) = (Random(3), 0);
    for case in 0..900 {
        let mut kinds: Vec<_> =
            if case < 440 { vec![case % N_KINDS] } else { (0..4).map(|_| random.below(N_KINDS)).collect() };
        // Biases go first. Top-n-sigma goes last, since llama.cpp goes on counting what it bans.
        kinds.sort_by_key(|&kind| (kind != BIAS, kind == TOP_N_SIGMA));
        let (peer, min_keep) = (Peer::new(), [1, 1, 4][case % 3]);
        let chain = kinds
            .iter()
            .fold(Chain::new(), |chain, &kind| add(kind, &mut random, &model, chain, &peer, min_keep));
        let chain = chain.min_keep(min_keep).dist(0).readback(Readback::default().distribution());
        let history: Vec<_> = (0..48).map(|_| alphabet[random.below(4).min(random.below(5))]).collect();
        history.iter().for_each(|&token| peer.accept(token));
        let mut logits = random.logits(1024);
        alphabet.iter().for_each(|&token| logits[token as usize] = 8.0 + 3.0 * random.uniform());

        let mut ctx = context(&chain, 1024, [Form::Auto, Form::Portable][case / N_KINDS % 2]);
        ctx.load_logits(&logits).unwrap();
        let sample =
            decode_sample(&mut ctx, Batch::new().prompt(0, &history), &chain).unwrap()[0].clone().unwrap();
        let (ours, theirs) = (sample.distribution().unwrap(), peer.apply(&logits).0);
        if !agree(ours, &theirs) {
            let crossed =
                ours.iter().zip(&theirs).filter(|&(&ours, &theirs)| (ours > 0.0) != (theirs > 0.0)).count();
            assert_eq!(crossed, 1, "case {case}: {chain:?}");
            n_on_boundary += 1;
        }
    }
    assert!(n_on_boundary <= 4, "{n_on_boundary} rows differ by a token on a boundary");
}

/// llama.cpp draws with another generator, so our state follows its tokens.
#[test]
fn stateful_samplers_match_step_by_step() {
    let n_vocab = 512;
    // SAFETY: the calls take only values.
    let cases = unsafe {
        [
            (Chain::new().mirostat(3.0, 0.2, 0), sys::llama_sampler_init_mirostat(n_vocab, 1, 3.0, 0.2, 100)),
            (Chain::new().mirostat_v2(3.0, 0.2, 0), sys::llama_sampler_init_mirostat_v2(1, 3.0, 0.2)),
            (Chain::new().adaptive_p(0.3, 0.8, 0), sys::llama_sampler_init_adaptive_p(0.3, 0.8, 1)),
        ]
    };
    for (chain, sampler) in cases {
        let (peer, mut random, mut state) = (Peer(sampler), Random(8), None);
        let ours = chain.samplers().next().unwrap();
        for step in 0..60 {
            let logits = random.logits(n_vocab as usize);
            let (theirs, token) = peer.apply(&logits);
            let after = chain.sample_on_host(Row::new(&[]).with_state(state), &logits).unwrap().candidates;
            let mut probs = vec![0.0; logits.len()];
            after
                .iter()
                .zip(after.probs())
                .for_each(|(candidate, prob)| probs[candidate.token as usize] = prob as f32);
            assert!(agree(&probs, &theirs), "{} at step {step}", ours.name());

            let observed =
                if ours.name() == "adaptive_p" { candidates::HostCandidates::new(&logits) } else { after };
            let rank = observed.iter().position(|candidate| Some(candidate.token) == token).unwrap();
            state = Some(ours.next_state(state, observed.logprobs()[rank]));
            peer.accept(token.unwrap());
        }
    }
}
