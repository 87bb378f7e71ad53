//! What crosses the network for each token, counted by a relay.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use ggml_sampler::generate::{Generator, Scoring};
use ggml_sampler::{Context, ContextParams, Device, Form, Layout};
use testkit::relay::{Link, Relay, Traffic};
use testkit::server::Server;
use testkit::stock::{self, Sampler, Stock};
use testkit::{Arch, Tiny};

use crate::{Stream, load};

/// SmolLM2's vocabulary.
const N_VOCAB: usize = 49_152;

#[test]
fn a_token_comes_back_instead_of_its_logits() {
    let server = Server::start();
    let relay = Relay::start(server.address);
    let model =
        load(&Tiny::new(Arch::Dense).n_vocab(N_VOCAB).path(), Device::rpc(&relay.endpoint()).unwrap());

    let mut stream = Stream::new(&model, 0);
    stream.take(2);
    relay.take_traffic();
    for _ in 0..32 {
        stream.take(1);
        let traffic = relay.take_traffic();
        assert!((1..=256).contains(&traffic.to_client), "{traffic:?}");
        // The graph is not sent again, which would take about 300 bytes for each of its tensors.
        assert!(traffic.to_server < 16_384, "{traffic:?}");
    }

    let (mut stock, mut sampler) = (Stock::new(&model, stock::params(256, 1, 1)), Sampler::usual(0.8, 0));
    relay.take_traffic();
    stock.decode(0, &[5], 1);
    stock.sample(&mut sampler);
    assert!(relay.take_traffic().to_client >= 4 * N_VOCAB as u64);
}

#[test]
fn at_most_sixteen_bytes_come_back_for_a_scored_token() {
    let server = Server::start();
    let relay = Relay::start(server.address);
    let path = Tiny::new(Arch::Dense).n_vocab(N_VOCAB).path();
    let (local, remote) =
        (load(&path, vec![Device::cpu()]), load(&path, Device::rpc(&relay.endpoint()).unwrap()));
    let tokens: Vec<_> = (0..=500).map(|i| i * 97).collect();
    let score = |model, layout: Layout, form| {
        let params = ContextParams::default().n_ctx(512).n_sampling_outputs_max(128).threads(1).form(form);
        let mut generator = Generator::new(Context::new(model, layout.scoring(0), params).unwrap());
        relay.take_traffic();
        let scores = generator.score(Scoring::text(&tokens[..])).unwrap().remove(0);
        (scores.perplexity(), relay.take_traffic().to_client)
    };
    let (expected, _) = score(&local, Layout::default(), Form::Auto);
    for (layout, form) in [(Layout::default(), Form::Auto), (Layout::from(&crate::usual(0)), Form::Shortlist)]
    {
        let (perplexity, n_bytes) = score(&remote, layout, form);
        println!("{form}: {n_bytes} bytes for 500 tokens");
        assert!(
            (perplexity / expected).ln().abs() < 1e-3 && n_bytes <= 16 * 500,
            "{perplexity}, {n_bytes} bytes"
        );
    }
}

#[test]
fn the_relay_counts_and_is_never_faster_than_its_link() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let relay = Relay::start(listener.local_addr().unwrap());
    relay.set_link(Link { bits_per_second: Some(8e6), delay: Duration::from_millis(20) });
    let mut client = TcpStream::connect(relay.endpoint()).unwrap();
    let (mut server, _) = listener.accept().unwrap();

    let start = Instant::now();
    client.write_all(&[1; 30_000]).unwrap();
    server.read_exact(&mut [0; 30_000]).unwrap();
    server.write_all(&[2; 5]).unwrap();
    client.read_exact(&mut [0; 5]).unwrap();
    assert!(start.elapsed() >= Duration::from_millis(30 + 2 * 20));
    assert_eq!(relay.take_traffic(), Traffic { to_server: 30_000, to_client: 5 });
}
