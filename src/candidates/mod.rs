//! What samplers are written against: [`Candidates`] in the graph, and [`HostCandidates`] on one row.

mod draw;
pub(crate) mod gumbel;
mod host;
mod inputs;
pub(crate) mod portable;
mod values;

pub use host::{Candidate, HostCandidates};
pub use inputs::{EditsInput, Inputs, MaskInput, PerRow};
pub(crate) use inputs::{Field, NoiseInput};
use portable::{LIMIT, Portable};
pub(crate) use values::Staging;
pub use values::{Edit, Edits, Values};

use crate::graph::{Index, Tensor, Weights};
use crate::kernels::op::{Kernels, Source};
use crate::kernels::program::{Step, column};

/// What every sampler of one subgraph shares.
#[derive(Clone, Copy)]
pub(crate) struct Env<'g> {
    /// The model's logits, which are never written.
    pub logits: Tensor<'g>,
    pub n_tokens: usize,
    pub header: Tensor<'g>,
    pub rows: Option<Index<'g>>,
    /// Whether a row may have a `min_keep` above 1, which makes a threshold need a sort.
    pub min_keep: bool,
    pub noise_table: Option<&'g Weights>,
    /// On the local CPU: the kernels, and their inputs.
    pub kernels: Option<(&'g Kernels, Source<'g, 'g>)>,
}

enum State<'g> {
    /// Steps that a kernel will run on `from`.
    Kernel {
        from: Tensor<'g>,
        steps: Vec<Step>,
    },
    Portable(Portable<'g>),
}

/// The tokens that each row can still draw, in the graph.
///
/// The methods that take inputs are the primitives. On the local CPU any run of them becomes a
/// single kernel, which skips a row whose value is neutral; elsewhere they are stock ggml ops.
///
/// For anything else, take a tensor such as [`probs`](Self::probs), compute with it, and give the
/// result to [`keep`](Self::keep) or [`with_logits`](Self::with_logits). Such tensors are
/// `[width, rows]` and in id order. The width is the vocabulary's, or that of a narrow window.
#[must_use]
pub struct Candidates<'g> {
    env: Env<'g>,
    state: State<'g>,
    noise: Option<NoiseInput<'g>>,
    /// The log-probabilities that a stateful sampler learns from, if not the final ones.
    observed: Option<Tensor<'g>>,
}

impl<'g> Candidates<'g> {
    pub(crate) fn new(env: Env<'g>) -> Self {
        let state = match env.kernels {
            Some(_) => State::Kernel { from: env.logits, steps: Vec::new() },
            None => State::Portable(Portable::new(env.logits, env.n_tokens)),
        };
        Self { env, state, noise: None, observed: None }
    }

    /// Changes the logits of a few tokens.
    pub fn edit(self, edits: EditsInput<'g>) -> Self {
        self.fuse(Step::Edit(edits.0.column), |row| row.edit(edits.0))
    }

    /// Drops the tokens that a bitmask does not allow.
    pub fn mask(self, mask: MaskInput<'g>) -> Self {
        self.fuse(Step::Mask(mask.0.column), |row| row.mask(mask.0))
    }

    /// Keeps the best `k` tokens, and at least one. No row's `k` may exceed `capacity`; a small
    /// capacity makes the portable form narrow.
    pub fn keep_best(self, k: PerRow<'g>, capacity: usize) -> Self {
        self.fuse(Step::KeepBest(k.column), |row| row.keep_best(*k, capacity))
    }

    /// Keeps the shortest best-first prefix whose mass reaches `p`, and at least the row's
    /// `min_keep`. 1 is neutral.
    pub fn keep_mass(self, p: PerRow<'g>) -> Self {
        let min_keep = self.min_keep();
        self.fuse(Step::KeepMass(p.column), |row| row.keep_mass(*p, min_keep))
    }

    /// Keeps the tokens whose logit is at most `gap` below the best, and at least the row's
    /// `min_keep`. 10³⁰ is neutral.
    pub fn keep_within(self, gap: PerRow<'g>) -> Self {
        let min_keep = self.env.min_keep.then(|| self.min_keep());
        self.fuse(Step::KeepWithin(gap.column), |row| row.keep_within(*gap, min_keep))
    }

    /// Divides the logits by `t`. 0 keeps only the best token, and 1 is neutral.
    pub fn temperature(self, t: PerRow<'g>) -> Self {
        self.fuse(Step::Temperature(t.column), |row| row.divide(*t))
    }

    /// The logits, within ±10¹⁵. Those of tokens that are gone mean nothing.
    pub fn logits(&mut self) -> Tensor<'g> {
        self.portable().scaled()
    }

    /// 1 for a token that can still be drawn, and 0 for one that is gone.
    pub fn alive(&mut self) -> Tensor<'g> {
        self.portable().alive()
    }

    /// The log-probabilities. They are finite, and hugely negative for tokens that are gone.
    pub fn logprobs(&mut self) -> Tensor<'g> {
        self.portable().logprobs()
    }

    /// The probabilities, which are 0 for tokens that are gone.
    pub fn probs(&mut self) -> Tensor<'g> {
        self.logprobs().exp()
    }

    /// The token id of each candidate.
    pub fn ids(&mut self) -> Tensor<'g> {
        let row = self.portable();
        row.window().unwrap_or_else(|| row.columns())
    }

    /// Keeps the tokens where `keep` is above 0.
    pub fn keep(mut self, keep: Tensor<'g>) -> Self {
        self.check_shape("keep", keep).keep(keep.step());
        self
    }

    /// Gives the tokens that are alive new logits, which saturate at ±10¹⁵.
    pub fn with_logits(mut self, logits: Tensor<'g>) -> Self {
        self.check_shape("with_logits", logits).replace(logits.finite(LIMIT));
        self
    }

    /// The fewest tokens that a cut may leave in each row, as a column.
    pub fn min_keep(&self) -> Tensor<'g> {
        self.env.header.column(column::MIN_KEEP).named("min_keep")
    }

    /// Makes the draw random.
    pub(crate) fn with_noise(mut self, noise: NoiseInput<'g>) -> Self {
        self.noise = Some(noise);
        self.fuse(Step::Noise(noise.0.column), |_| ())
    }

    /// Reports the drawn token's log-probability as it is here. The kernel does so by itself.
    pub(crate) fn observe(mut self) -> Self {
        if self.env.kernels.is_none() {
            self.observed = Some(self.logprobs());
        }
        self
    }

    /// A step that has a kernel, with its portable form.
    pub(crate) fn fuse(mut self, step: Step, portable: impl FnOnce(&mut Portable<'g>)) -> Self {
        self.resume_kernels();
        match &mut self.state {
            State::Kernel { steps, .. } => steps.push(step),
            State::Portable(row) => portable(row),
        }
        self
    }

    /// Goes back to the kernels after stock ops, where there are kernels.
    fn resume_kernels(&mut self) {
        if let (Some(_), State::Portable(row)) = (self.env.kernels, &self.state) {
            self.state = State::Kernel { from: row.with_infinities(), steps: Vec::new() };
        }
    }

    fn portable(&mut self) -> &mut Portable<'g> {
        if let (Some((kernels, source)), State::Kernel { from, steps }) = (self.env.kernels, &self.state) {
            self.state =
                State::Portable(Portable::new(kernels.logits(*from, source, steps), self.env.n_tokens));
        }
        match &mut self.state {
            State::Portable(row) => row,
            State::Kernel { .. } => unreachable!("there are kernel steps only where there are kernels"),
        }
    }

    fn check_shape(&mut self, op: &str, tensor: Tensor<'g>) -> &mut Portable<'g> {
        let row = self.portable();
        let [width, n_rows] = row.shape();
        assert!(
            tensor.shape() == [width, n_rows, 1, 1],
            "{op}: {tensor:?} for candidates of [{width}, {n_rows}]"
        );
        row
    }
}
