//! The screened head: whatever it draws, the real head draws too.

mod chains;
mod layers;
mod policy;

use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Model, Outputs, Screen, Stats, Token, decode_sample,
};
use testkit::{Arch, Tiny};

const N_VOCAB: usize = 20_000;

fn tiny() -> Tiny {
    Tiny::new(Arch::Dense).n_vocab(N_VOCAB).size(64, 1)
}

fn params(screen: Screen) -> ContextParams {
    ContextParams::default().n_ctx(1024).n_sampling_outputs_max(20).threads(1).screen(screen)
}

fn usual(first: Chain) -> Chain {
    first.top_k(40).top_p(0.95).min_p(0.05).temperature(0.8).dist(1)
}

/// A screened context and a plain one, which are given the same batches.
struct Pair {
    screened: Context,
    plain: Context,
    chain: Chain,
    next: Token,
}

impl Pair {
    fn new(model: &Model, chain: Chain, screen: Screen) -> Self {
        let [screened, plain] =
            [screen, Screen::Off].map(|screen| Context::new(model, &chain, params(screen)).unwrap());
        Self { screened, plain, chain, next: 200 }
    }

    /// Decodes the last token that was drawn and some drafts, each under `mask`.
    fn outputs(&mut self, n_outputs: usize, mask: Option<&[u32]>) -> [Outputs; 2] {
        let mut batch = Batch::new();
        for index in 0..n_outputs as Token {
            if index == 0 {
                batch.push(0, self.next)
            } else {
                batch.draft(&[0], (self.next + 7 * index) % 1000)
            };
            mask.into_iter().for_each(|mask| _ = batch.mask(mask));
        }
        let outputs =
            [&mut self.screened, &mut self.plain].map(|ctx| decode_sample(ctx, &batch, &self.chain).unwrap());
        self.next = outputs[1].token(n_outputs - 1).unwrap_or(0);
        outputs
    }

    /// The same, and all that comes back must be equal to the bit.
    #[track_caller]
    fn step(&mut self, n_outputs: usize, mask: Option<&[u32]>) {
        let [screened, plain] = self.outputs(n_outputs, mask);
        assert_eq!(screened, plain, "{:?}, {n_outputs} outputs", self.chain);
    }

    #[track_caller]
    fn run(&mut self, n_steps: usize) -> Stats {
        (0..n_steps).for_each(|_| self.step(1, None));
        self.screened.stats()
    }

    /// The share of the layer's rows that the screened context has computed.
    fn share(&self) -> f64 {
        self.screened.stats().head_rows as f64 / self.plain.stats().head_rows as f64
    }
}
