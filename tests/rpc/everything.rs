//! An adapter, an image, a cached prefix, a grammar, penalties and n-gram drafts, all at once.

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, NgramDrafter, Request, Speculation};
use ggml_sampler::samplers::{Dry, Penalties};
use ggml_sampler::{Chain, Context, ContextParams, Device, Form, Model, ModelParams, Prompt, Screen, Token};
use testkit::companions::{Lora, Sight, WIDTH, picture};

use crate::load;
use crate::reallocation::never_reallocates;

/// Wide enough for a screen, and for both levels of a sieve.
const N_VOCAB: usize = 17_000;

fn chain() -> Chain {
    let penalties = Penalties { repetition: 1.1, frequency: 0.05, ..Penalties::default() };
    let dry = Dry { multiplier: 0.05, allowed_length: 6, last_n: 64, ..Dry::default() };
    Chain::new().constrained().penalties(penalties).dry(dry).top_k(20).max_top_k(32).temperature(0.7).dist(1)
}

/// The answers to two questions about one image, with drafts and a cache or with neither.
fn answers(model: &Model, params: ContextParams, is_plain: bool) -> [Vec<Token>; 2] {
    let (projector, adapter) =
        (Sight::Tiles.load(model), Lora::new(1, 4).on("output.weight", [WIDTH, N_VOCAB]).load(model));
    let grammar = Grammar::regex("(( a| b| c) d e( f| g),){12}").unwrap();
    let matcher = GrammarCache::new(model.vocabulary(), 1).unwrap().checkout(&grammar).unwrap();
    let (params, speculation) =
        (params.n_ctx(256).threads(1), Speculation::default().max_tokens(4).branches(2).fixed(true));
    let context = |params| Context::new(model, &chain(), params).unwrap();
    let mut drafting = (!is_plain).then(|| {
        let target = context(speculation.target_params(params.clone(), 1));
        Generator::speculative(target, NgramDrafter::default(), speculation).unwrap()
    });
    [" a b", " c d"].map(|question| {
        let image = Prompt::from([1]).then(projector.prompt(&picture(1)).unwrap());
        let (n_image, prompt) = (image.tokens().len(), image.then(model.tokenize(question).unwrap()));
        let request = Request::new(prompt, chain()).constraint(matcher.clone()).adapters(&adapter);
        let Some(generator) = &mut drafting else {
            return Generator::new(context(params.clone())).complete(request).unwrap().remove(0).tokens;
        };
        let answer = generator.complete(request).unwrap().remove(0);
        let stats = answer.finish.stats;
        assert!(stats.accepted > 5 && stats.drafted > stats.accepted, "{stats:?}");
        assert_eq!(stats.cached_tokens, if question == " a b" { 0 } else { n_image });
        assert_eq!((generator.context().stats().reserves, projector.n_encoded()), (1, 5));
        answer.tokens
    })
}

#[test]
fn each_form_gives_plain_decodings_tokens_and_never_reallocates() {
    never_reallocates(|devices| {
        let path = Sight::Tiles.tiny().n_vocab(N_VOCAB).path();
        let (local, offloaded) = (load(&path, vec![Device::cpu()]), load(&path, devices));
        let (usual, reproducible) = (ContextParams::default(), ContextParams::default().reproducible(true));
        let expected = answers(&local, reproducible.clone(), true);
        assert!(expected[0] != expected[1] && expected[0].len() > 40);
        assert_eq!(answers(&local, reproducible.clone().screen(Screen::On), false), expected);
        for form in [Form::Kernel, Form::Device, Form::Shortlist] {
            assert_eq!(answers(&local, reproducible.clone().form(form), false), expected, "{form}");
        }
        // A device has no reproducible mode. It rounds otherwise, but no draw of this seed is that close.
        for form in [Form::Device, Form::Shortlist] {
            assert_eq!(answers(&offloaded, usual.clone().form(form), false), expected, "{form}, offloaded");
        }
    });
}

#[test]
fn a_sequence_on_a_device_is_shifted_and_its_adapters_switched() {
    let server = testkit::server::Server::start();
    let path = Sight::Tiles.tiny().path();
    let [local, remote] = [vec![Device::cpu()], server.devices()].map(|devices| {
        let model = load(&path, devices);
        let mut generator = Generator::new(
            Context::new(&model, &crate::usual(1), ContextParams::default().n_ctx(32).threads(1)).unwrap(),
        );
        [1, 2].map(|seed| {
            let request = Request::new([500, 600], crate::usual(1)).context_shift(1).max_tokens(60);
            let answer =
                generator.complete(request.adapters(&Lora::new(seed, 4).load(&model))).unwrap().remove(0);
            assert!(answer.finish.stats.discarded > 0);
            answer.tokens
        })
    });
    assert_eq!(local, remote);
}

#[test]
fn an_adapter_holds_on_a_model_that_is_split_between_backends() {
    let (server, path) = (testkit::server::Server::start(), Sight::Tiles.tiny().path());
    let split = ModelParams::default().devices(server.devices()).n_gpu_layers(2);
    let [local, split] = [load(&path, vec![Device::cpu()]), crate::load_with(&path, split)].map(|model| {
        // The last product before the boundary runs on the other backend, with a copy of its factor.
        let adapter = Lora::new(1, 4).load(&model);
        let ctx =
            Context::new(&model, &crate::usual(1), ContextParams::default().n_ctx(64).threads(1)).unwrap();
        let request = Request::new([500, 600], crate::usual(1)).max_tokens(20).adapters(&adapter);
        Generator::new(ctx).complete(request).unwrap().remove(0).tokens
    });
    assert_eq!(local, split);
}
