//! Models that build their own graph: the example's decoder, small odd ones, and a raw ggml host.

mod codebooks;
mod decoder;
mod faults;
mod gguf;
mod layers;
mod plans;
mod queue;
mod raw;
mod support;

use testkit::server;

#[test]
#[ignore = "the entry point of a server's process"]
fn server_child() {
    server::serve_if_child();
}
