//! A server that cannot be used is an error. ggml alone would abort or hang.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::thread;

use ggml_sampler::{Device, Error, graph};
use testkit::server::Server;

fn listener() -> TcpListener {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()
}

fn refusal(address: SocketAddr) -> String {
    match Device::rpc(&address.to_string()) {
        Err(Error::Rpc { endpoint, reason }) if endpoint == address.to_string() => reason,
        other => panic!("expected an RPC error, got {other:?}"),
    }
}

/// Why a server that answers the greeting with `reply`, and hangs up, is refused.
fn refusal_of_reply(reply: Vec<u8>) -> String {
    let listener = listener();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        client.read_exact(&mut [0; 33]).unwrap();
        client.write_all(&reply).unwrap();
    });
    refusal(address)
}

#[test]
fn a_malformed_endpoint_is_invalid() {
    for endpoint in ["", "localhost", ":50052", "localhost:http", "localhost:65536"] {
        assert!(matches!(Device::rpc(endpoint), Err(Error::Invalid { .. })), "{endpoint:?}");
    }
}

#[test]
fn a_closed_port_is_an_error() {
    // A client's own port is taken, and nothing listens on it.
    let listener = listener();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    assert!(refusal(client.local_addr().unwrap()).contains("refused"));
}

#[test]
fn another_protocol_is_an_error() {
    let greeting = |major, minor| [&28u64.to_ne_bytes()[..], &[major, minor], &[0; 26]].concat();
    assert!(refusal_of_reply(b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec()).contains("not a ggml RPC server"));
    assert!(refusal_of_reply(Vec::new()).contains("hung up"));
    assert!(refusal_of_reply(greeting(6, 0)).contains("protocol 6.0"));
    assert!(refusal_of_reply(greeting(7, 1)).contains("protocol 7.1"));
}

#[test]
fn a_busy_server_is_an_error_until_its_client_leaves() {
    let server = Server::start();
    let other_client = TcpStream::connect(server.address).unwrap();
    assert!(refusal(server.address).contains("busy"));
    drop(other_client);
    assert_eq!(server.devices().len(), 1);
}

#[test]
fn a_server_is_connected_once_and_released_with_its_last_device() {
    let server = Server::start_with(1, 2);
    let devices = server.devices();
    assert_eq!(Device::rpc(&format!("localhost:{}", server.address.port())).unwrap(), devices);
    assert!(devices.len() == 2 && devices[0] != devices[1]);
    assert!(devices[0].is_remote() && !devices[0].is_cpu() && devices[0].memory().total > 0);
    assert_eq!(devices[1].description(), server.endpoint());

    // Connecting again starts with a greeting, which the server answers only if it was released.
    drop(devices);
    assert_eq!(server.devices().len(), 2);
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let taken = listener();
    let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, taken.local_addr().unwrap().port());
    let cpu = [Device::cpu()];
    let Err(error) = graph::serve(address, &cpu, 1, None);
    assert!(matches!(&error, Error::Rpc { reason, .. } if reason.contains("cannot listen")), "{error}");
    assert!(matches!(graph::serve(address, &[], 1, None), Err(Error::Invalid { .. })));
    assert!(matches!(graph::serve(address, &cpu, 0, None), Err(Error::Invalid { .. })));
}
