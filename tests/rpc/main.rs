//! Models on ggml's RPC backend. Every server is a child process on loopback.

mod connections;
mod everything;
mod reallocation;
mod sharing;
mod traffic;

use std::path::Path;

use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Model, ModelParams, Token, decode_sample};
use testkit::server;

fn load(path: &Path, devices: Vec<Device>) -> Model {
    load_with(path, ModelParams::default().devices(devices))
}

fn load_with(path: &Path, params: ModelParams) -> Model {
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

#[test]
#[ignore = "the entry point of a server's process"]
fn server_child() {
    server::serve_if_child();
}
