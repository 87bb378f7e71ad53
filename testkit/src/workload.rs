//! Random mixed work for a context: prompts, drafts and trees, between rewinds, forks and checkpoints.

use ggml_sampler::{
    Batch, Chain, Checkpoint, Context, ContextParams, Limits, Ranking, Readback, Role, Sample, Token,
    decode_sample,
};

use ggml_sampler::samplers::Penalties;

use crate::uniform;

const N_SEQS: usize = 4;
/// A sequence that has grown past this starts again.
const LONG: usize = 300;
const LONGEST_DRAFT: usize = 3;

/// A context for a [`Workload`]. Its micro-batches are short, so that batches get split.
pub fn params() -> ContextParams {
    ContextParams::default().n_ctx(2048).n_ubatch(32).n_seq_max(N_SEQS).n_sampling_outputs_max(16).threads(1)
}

/// One layout, with values that follow from `seed`.
pub fn chain(mut seed: u64) -> Chain {
    let mut between = |low: f32, high: f32| low + (high - low) * uniform(&mut seed);
    let penalties =
        Penalties { repetition: between(1.0, 1.5), frequency: between(0.0, 0.5), ..Penalties::default() };
    Chain::new()
        .logit_bias([(between(3.0, 200.0) as Token, between(-5.0, 5.0))])
        .penalties(penalties)
        .top_k(between(1.0, 60.0) as usize)
        .top_p(between(0.7, 1.0))
        .min_p(between(0.0, 0.05))
        .temperature(between(-0.3, 2.0).max(0.0))
        .max_top_k(64)
        .readback(Readback::default().top(Ranking::Raw, 4))
        .dist(seed)
}

/// An output row, and what it should have been drawn from.
pub struct Row {
    pub history: Vec<Token>,
    pub chain: Chain,
    pub sample: Sample,
}

/// How often each kind of work was done.
#[derive(Debug, Default)]
pub struct Counts {
    pub without_outputs: usize,
    pub long_prompts: usize,
    pub trees: usize,
    pub rewinds: usize,
    pub forks: usize,
    pub restores: usize,
}

#[derive(Clone)]
struct Sequence {
    history: Vec<Token>,
    chain: Chain,
}

/// A token to add: its sequences, its role, and whether it is sampled after.
type Planned = (Vec<usize>, Role, bool);

pub struct Workload {
    pub ctx: Context,
    pub counts: Counts,
    limits: Limits,
    /// What the context should hold, kept apart from it.
    sequences: Vec<Sequence>,
    saved: Option<(Checkpoint, Vec<Token>)>,
    random: u64,
}

impl Workload {
    pub fn new(ctx: Context, seed: u64) -> Self {
        let sequences = vec![Sequence { history: Vec::new(), chain: chain(0) }; N_SEQS];
        Self { limits: ctx.limits(), ctx, counts: Counts::default(), sequences, saved: None, random: seed }
    }

    /// Edits some sequences, decodes one batch, and takes back some of its draft tokens.
    pub fn step(&mut self) -> Vec<Row> {
        (0..N_SEQS).for_each(|seq| self.edit(seq));
        let mut lanes = Vec::new();
        let mut free = 0..N_SEQS;
        if self.limits.can_branch && self.below(4) == 0 {
            lanes.push(self.tree());
            free.start = 3;
        }
        lanes.extend(free.map(|seq| self.lane(seq)));
        lanes.retain(|lane| !lane.is_empty());
        if lanes.is_empty() {
            return self.step();
        }

        let mut batch = Batch::new();
        let mut expected = Vec::new();
        let mut n_drafted = [0; N_SEQS];
        while !lanes.is_empty() {
            // Interleaved lanes make llama.cpp reorder the batch.
            let lane = self.below(lanes.len());
            let (seqs, role, sample) = lanes[lane].remove(0);
            lanes.retain(|lane| !lane.is_empty());
            let token = self.below(self.limits.n_vocab) as Token;
            batch.add(token, &seqs, role, sample);
            for &seq in &seqs {
                self.sequences[seq].history.push(token);
                n_drafted[seq] += usize::from(role == Role::Draft);
            }
            expected.extend(sample.then(|| self.sequences[seqs[0]].clone()));
        }
        self.counts.without_outputs += usize::from(expected.is_empty());
        let outputs = decode_sample(&mut self.ctx, &batch, &chain(0)).unwrap();
        assert_eq!(outputs.len(), expected.len());
        let row = |(Sequence { history, chain }, sample): (_, &Result<Sample, _>)| Row {
            history,
            chain,
            sample: sample.clone().unwrap(),
        };
        let rows = expected.into_iter().zip(outputs.iter()).map(row).collect();

        for (seq, n_drafted) in n_drafted.into_iter().enumerate() {
            let n_rejected = self.below(n_drafted.min(self.limits.max_rewind) + 1);
            let len = self.sequences[seq].history.len() - n_rejected;
            assert_eq!(self.truncate(seq, len), len, "a rewind within max_rewind lost tokens");
            assert_eq!(self.ctx.history(seq).unwrap(), self.sequences[seq].history);
        }
        rows
    }

    fn below(&mut self, n: usize) -> usize {
        (uniform(&mut self.random) * n as f32) as usize
    }

    fn edit(&mut self, seq: usize) {
        let len = self.sequences[seq].history.len();
        match self.below(40) {
            _ if len > LONG => _ = self.truncate(seq, 0),
            0 => _ = self.truncate(seq, 0),
            1 | 2 => {
                let reach = [3, 40][self.below(2)];
                let wanted = len - self.below(reach.min(len + 1));
                self.truncate(seq, wanted);
            }
            3 | 4 => {
                let from = (seq + 1 + self.below(N_SEQS - 1)) % N_SEQS;
                if self.sequences[from].history.len() <= LONG {
                    self.fork(from, seq);
                }
            }
            5 => self.saved = Some((self.ctx.checkpoint(seq).unwrap(), self.sequences[seq].history.clone())),
            6 => {
                if let Some((checkpoint, history)) = &self.saved {
                    self.ctx.restore(seq, checkpoint).unwrap();
                    self.sequences[seq].history.clone_from(history);
                    self.counts.restores += 1;
                    self.set_chain(seq);
                }
            }
            7..20 => self.set_chain(seq),
            _ => {}
        }
    }

    fn set_chain(&mut self, seq: usize) {
        self.sequences[seq].chain = chain(self.below(1 << 20) as u64);
        self.ctx.set_chain(seq, Some(self.sequences[seq].chain.clone())).unwrap();
    }

    fn truncate(&mut self, seq: usize, len: usize) -> usize {
        let kept = self.ctx.truncate(seq, len).unwrap();
        assert!(kept == len || (kept == 0 && self.limits.max_rewind != usize::MAX), "kept {kept} of {len}");
        self.counts.rewinds += usize::from((1..self.sequences[seq].history.len()).contains(&kept));
        self.sequences[seq].history.truncate(kept);
        kept
    }

    fn fork(&mut self, from: usize, to: usize) {
        self.ctx.fork(from, to).unwrap();
        self.sequences[to] = self.sequences[from].clone();
        self.counts.forks += 1;
    }

    /// One sequence's part of a batch.
    fn lane(&mut self, seq: usize) -> Vec<Planned> {
        let (n_prompt, n_outputs) = match self.below(24) {
            0..10 => (0, 0),
            10 => (70 + self.below(80), 1),
            11..14 => (self.below(12), 1),
            14..17 => (1 + self.below(12), 0),
            17..20 => (0, 1),
            _ => (0, 2 + self.below(LONGEST_DRAFT)),
        };
        self.counts.long_prompts += usize::from(n_prompt >= 70);
        let mut lane = vec![(vec![seq], Role::Prompt, false); n_prompt];
        lane.extend(
            (0..n_outputs)
                .map(|index| (vec![seq], if index == 0 { Role::Output } else { Role::Draft }, true)),
        );
        lane
    }

    /// A tree with three leaves, on copies of sequence 0.
    fn tree(&mut self) -> Vec<Planned> {
        self.fork(0, 1);
        self.fork(0, 2);
        // A row follows its first sequence's chain.
        self.set_chain(2);
        self.counts.trees += 1;
        let drafts = [vec![2, 0], vec![1], vec![0], vec![2], vec![1], vec![1], vec![0]];
        let drafts = drafts.into_iter().map(|seqs| (seqs, Role::Draft, true));
        [(vec![0, 1, 2], Role::Output, true)].into_iter().chain(drafts).collect()
    }
}
