//! Models that build their own graph: the example's decoder, small odd ones, and a raw ggml host.

#[path = "../../examples/own_model/cells.rs"]
mod cells;
#[path = "../common/mod.rs"]
mod common;
#[path = "../../examples/own_model/llama.rs"]
mod llama;
#[path = "../common/peer.rs"]
mod peer;
#[path = "../common/relay.rs"]
mod relay;
#[path = "../common/server.rs"]
mod server;

mod codebooks;
mod decoder;
mod faults;
mod gguf;
mod layers;
mod plans;
mod queue;
mod raw;
mod support;
