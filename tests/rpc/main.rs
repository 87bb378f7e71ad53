//! Models on ggml's RPC backend. Every server is a child process on loopback.

#[path = "../common/mod.rs"]
mod common;
#[cfg(all(feature = "images", feature = "grammar"))]
#[path = "../common/companions.rs"]
mod companions;
#[path = "../common/relay.rs"]
mod relay;
#[path = "../common/server.rs"]
mod server;
#[path = "../common/stock.rs"]
mod stock;
#[path = "../common/workload.rs"]
mod workload;

mod connections;
#[cfg(all(feature = "images", feature = "grammar"))]
mod everything;
mod reallocation;
mod sharing;
mod traffic;

use std::path::Path;
use std::sync::Once;

use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Model, ModelParams, Token, decode_sample, graph,
};

fn load(path: &Path, devices: Vec<Device>) -> Model {
    load_with(path, ModelParams::default().devices(devices))
}

fn load_with(path: &Path, params: ModelParams) -> Model {
    static QUIET: Once = Once::new();
    QUIET.call_once(graph::log_to_tracing);
    Model::load_with(path, params).unwrap()
}

fn usual(seed: u64) -> Chain {
    Chain::new().top_k(40).top_p(0.95).min_p(0.05).temperature(0.8).max_top_k(64).dist(seed)
}

/// One sequence, generating from a fixed prompt.
struct Stream {
    ctx: Context,
    chain: Chain,
    batch: Batch,
}

impl Stream {
    fn new(model: &Model, seed: u64) -> Self {
        let ctx = Context::new(model, &usual(seed), ContextParams::default().n_ctx(256).threads(1)).unwrap();
        let mut batch = Batch::new();
        batch.prompt(0, &[5, 6, 7]);
        Self { ctx, chain: usual(seed), batch }
    }

    fn take(&mut self, n: usize) -> Vec<Token> {
        let next = |_| {
            let token = decode_sample(&mut self.ctx, &self.batch, &self.chain).unwrap().token(0).unwrap();
            self.batch.clear().push(0, token);
            token
        };
        (0..n).map(next).collect()
    }
}
