//! Models, contexts and threads that share a server give the tokens that the local CPU gives.

use std::thread;

use ggml_sampler::{
    Chain, Context, ContextParams, Device, Error, Irreproducible, Model, ModelParams, SplitMode, Token,
};
use testkit::server::Server;
use testkit::{Arch, Tiny};

use crate::{Stream, load, load_with};

fn local(seed: u64, n: usize) -> Vec<Token> {
    Stream::new(&load(&Tiny::new(Arch::Dense).path(), Vec::new()), seed).take(n)
}

#[test]
fn freeing_remote_memory_does_not_abort_another_context() {
    let server = Server::start_with(1, 2);
    let (path, devices) = (Tiny::new(Arch::Dense).path(), server.devices());
    let model = load(&path, vec![devices[0].clone()]);
    // Work on the second device leaves the client's note of the first device's graph as it is.
    let other_model = load(&path, vec![devices[1].clone()]);
    let (neighbour, mut distant) = (Stream::new(&model, 1), Stream::new(&other_model, 2));
    let mut stream = Stream::new(&model, 0);

    // After three steps the server holds the graph, and is only told to run it again.
    let mut tokens = stream.take(3);
    drop(neighbour);
    tokens.extend(stream.take(3));
    distant.chain = Chain::new().greedy();
    distant.ctx.set_layout(&distant.chain).unwrap();
    tokens.extend(stream.take(3));
    distant.take(1);
    tokens.extend(stream.take(3));
    drop(distant);
    tokens.extend(stream.take(3));
    drop(other_model);
    tokens.extend(stream.take(3));
    assert!(
        Model::load_with(&path, ModelParams::default().devices(devices).on_progress(|done| done < 0.5))
            .is_err()
    );
    tokens.extend(stream.take(3));
    assert_eq!(tokens, local(0, 21));
}

#[test]
fn threads_share_a_server() {
    let server = Server::start();
    let (path, endpoint) = (Tiny::new(Arch::Dense).path(), server.endpoint());
    // Each thread connects, loads, decodes and frees while the others do.
    let run = |seed| {
        for _ in 0..3 {
            let model = load(&path, Device::rpc(&endpoint).unwrap());
            assert_eq!(Stream::new(&model, seed).take(40), local(seed, 40));
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || run(seed))));
}

#[test]
fn any_placement_gives_the_same_tokens() {
    let (first, second) = (Server::start(), Server::start());
    let devices = [first.devices(), second.devices()].concat();
    let both = || ModelParams::default().devices(devices.clone());
    for params in [
        both(),
        both().tensor_split([1.0, 2.0]),
        both().n_gpu_layers(0),
        both().n_gpu_layers(1),
        both().split_mode(SplitMode::None).main_gpu(1),
        both().override_tensor("ffn_", Device::cpu()),
        both().override_tensor("token_embd|output", Device::cpu()),
        both().n_gpu_layers(0).override_tensor("token_embd|output", devices[0].clone()),
    ] {
        let model = load_with(&Tiny::new(Arch::Dense).path(), params.clone());
        assert_eq!(Stream::new(&model, 0).take(20), local(0, 20), "{params:?}");
    }
}

#[test]
fn a_bad_placement_is_invalid() {
    let server = Server::start();
    let device = server.devices().remove(0);
    let on = |n| ModelParams::default().devices(vec![device.clone(); n]);
    for params in [
        on(2),
        on(1).tensor_split([f32::NAN]),
        on(1).tensor_split([0.0]),
        on(0).override_tensor("ffn_", device.clone()),
    ] {
        let result = Model::load_with(Tiny::new(Arch::Dense).path(), params);
        assert!(matches!(result, Err(Error::Invalid { .. })), "{result:?}");
    }
}

#[test]
fn a_remote_model_cannot_be_reproducible() {
    let server = Server::start();
    let model = load(&Tiny::new(Arch::Dense).path(), server.devices());
    let context = Context::new(&model, &Chain::new().greedy(), ContextParams::default().reproducible(true));
    assert!(matches!(context, Err(Error::Irreproducible(Irreproducible::Device))));
}
