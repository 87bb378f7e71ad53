//! What the tests and benchmarks share: models to run, llama.cpp to compare with, and servers on loopback.

pub mod companions;
pub mod derived;
pub mod peer;
pub mod pool;
pub mod predictor;
mod published;
pub mod random_schemas;
pub mod relay;
pub mod safetensors;
pub mod server;
pub mod stock;
mod tiny;
pub mod workload;

// The examples hold all of their own code, so that each can be read alone. The tests check that same code.
#[path = "../../examples/own_model/cells.rs"]
pub mod cells;
#[path = "../../examples/cpu_vs_gpu/compare.rs"]
pub mod compare;
#[path = "../../examples/own_model/llama.rs"]
pub mod llama;

pub use ggml_sampler::convert::Quant;
pub use published::{Size, smollm2, smolvlm};
pub use tiny::{Arch, CHATML, Output, Tiny, Vocab, uniform};
