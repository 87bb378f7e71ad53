//! The tokens of one forward pass.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::prompt::Span;
use crate::{Prompt, Readback, Token};

/// The role of a token in its sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Part of the prompt. Everything before it counts as prompt too.
    Prompt,
    /// Part of the output. If the sequence's constraint refuses it, the batch is an error.
    Output,
    /// A guess at the output. If the constraint refuses it, only the rows from it on fail.
    Draft,
}

/// What an output row is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Draw a token with the sequence's chain and constraint.
    Draw,
    /// Give the raw log-probability and the rank of `token`, and the `n_top` best tokens.
    Score { token: Token, n_top: usize },
    /// Give the read-back for a token that is already decided, as if a mask allowed no other and no sampler applied.
    Force { token: Token, readback: Readback },
    /// Measure the probability of all tokens that the sequence's constraint and its chain's bans and biases allow, with
    /// [`Readback::weighing`]. Healing needs this.
    Weigh,
}

/// One token of a batch.
#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub token: Token,
    pub seqs: SmallVec<[usize; 2]>,
    pub role: Role,
    /// The index of the output row after this token, if it has one.
    pub output: Option<usize>,
    pub purpose: Purpose,
    /// Where the row's mask lies in the batch's `masks`.
    mask: Option<Range<usize>>,
}

/// Tokens to decode, and where to sample. Each token follows the last one of its sequences, so
/// there are no positions to get wrong. A batch is checked when it is decoded.
///
/// ```
/// # use ggml_sampler::Batch;
/// let mut batch = Batch::new();
/// batch.prompt(0, &[5, 6, 7]).push(1, 42).draft(&[1], 43);
/// assert_eq!((batch.len(), batch.n_outputs()), (5, 3));
/// ```
#[derive(Debug, Clone, Default)]
pub struct Batch {
    entries: Vec<Entry>,
    masks: Vec<u32>,
    /// For a multi-token-prediction layer, the hidden state before each token. Otherwise empty.
    pub(crate) states: Vec<f32>,
    /// The image spans that the batch's placeholders stand for.
    pub(crate) spans: Vec<Arc<Span>>,
    n_outputs: usize,
    /// The first call that made no sense, to be reported when the batch is decoded.
    misuse: Option<&'static str>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds prompt tokens, and samples after the last.
    pub fn prompt(&mut self, seq: usize, tokens: &[Token]) -> &mut Self {
        match tokens.split_last() {
            Some((&last, rest)) => self.prefill(seq, rest).add(last, &[seq], Role::Prompt, true),
            None => self.misused("a prompt needs at least one token to sample after"),
        }
    }

    /// Adds prompt tokens without sampling, as for all but the last chunk of a long prompt.
    pub fn prefill(&mut self, seq: usize, tokens: &[Token]) -> &mut Self {
        tokens.iter().fold(self, |batch, &token| batch.add(token, &[seq], Role::Prompt, false))
    }

    /// Lets the batch hold placeholders of the images in `prompt`, whose tokens are then added like any others.
    ///
    /// An image is part of a prompt, and nothing is sampled after one of its tokens. It may be spread over several
    /// batches, except for a model such as Gemma 3, where each token of a span sees the later ones.
    /// [`Context::prefill`](crate::Context::prefill) takes care of that.
    pub fn images(&mut self, prompt: &Prompt) -> &mut Self {
        self.spans.extend_from_slice(&prompt.spans);
        self
    }

    /// Adds an output token, usually the one drawn last, and samples after it.
    pub fn push(&mut self, seq: usize, token: Token) -> &mut Self {
        self.add(token, &[seq], Role::Output, true)
    }

    /// Adds output tokens without sampling, as for text that a grammar forces.
    pub fn extend(&mut self, seq: usize, tokens: &[Token]) -> &mut Self {
        tokens.iter().fold(self, |batch, &token| batch.add(token, &[seq], Role::Output, false))
    }

    /// Adds a draft token to every branch in `seqs`, and samples after it.
    pub fn draft(&mut self, seqs: &[usize], token: Token) -> &mut Self {
        self.add(token, seqs, Role::Draft, true)
    }

    /// Adds one token to several sequences, whose histories must be equal up to it. If it is
    /// sampled after, the row uses the chain and constraint of the first.
    pub fn add(&mut self, token: Token, seqs: &[usize], role: Role, sample: bool) -> &mut Self {
        let output = sample.then_some(self.n_outputs);
        self.n_outputs += usize::from(sample);
        self.entries.push(Entry {
            token,
            seqs: seqs.into(),
            role,
            output,
            purpose: Purpose::Draw,
            mask: None,
        });
        self
    }

    /// Limits the last output row to the tokens in `allowed`: bit `id % 32` of word `id / 32`,
    /// where 1 is allowed. A constraint on the sequence applies as well.
    pub fn mask(&mut self, allowed: &[u32]) -> &mut Self {
        match self.entries.iter_mut().rfind(|entry| entry.output.is_some()) {
            Some(Entry { mask: mask @ None, purpose: Purpose::Draw, .. }) => {
                *mask = Some(self.masks.len()..self.masks.len() + allowed.len());
                self.masks.extend_from_slice(allowed);
                self
            }
            _ => self.misused("a mask needs an output row that draws, and has none yet"),
        }
    }

    /// Makes the last output row score `token` in place of a draw. Its [`Sample`](crate::Sample) has the token's
    /// [`Raw`](crate::Ranking::Raw) log-probability and its rank, which no chain or constraint affects. The layout
    /// needs [`scoring`](crate::Layout::scoring).
    ///
    /// ```
    /// use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Layout, Logits, Ranking, decode_sample};
    ///
    /// let layout = Layout::default().scoring(0);
    /// let mut ctx = Context::with_forward(Logits::new(&Device::cpu(), 3), layout, ContextParams::default())?;
    /// ctx.load_logits(&[0.7, 0.1, 0.2].map(f32::ln))?;
    /// let outputs = decode_sample(&mut ctx, Batch::new().prompt(0, &[0]).score(2), &Chain::new())?;
    /// let sample = outputs[0].clone()?;
    /// assert_eq!(sample.rank(), Some(2));
    /// assert!((sample.logprob(Ranking::Raw).unwrap().exp() - 0.2).abs() < 1e-6);
    /// # Ok::<(), ggml_sampler::Error>(())
    /// ```
    pub fn score(&mut self, token: Token) -> &mut Self {
        self.score_with_top(token, 0)
    }

    /// As [`score`](Self::score), and also reads back the model's best `n_top` tokens.
    pub fn score_with_top(&mut self, token: Token, n_top: usize) -> &mut Self {
        self.purpose(Purpose::Score { token, n_top })
    }

    /// Sets the purpose of the last output row.
    pub(crate) fn purpose(&mut self, new: Purpose) -> &mut Self {
        match self.entries.iter_mut().rfind(|entry| entry.output.is_some()) {
            Some(Entry { mask: None, purpose: purpose @ Purpose::Draw, .. }) => {
                *purpose = new;
                self
            }
            _ => self.misused("a token to score needs an output row that has neither one yet, nor a mask"),
        }
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) -> &mut Self {
        self.entries.clear();
        self.masks.clear();
        self.states.clear();
        self.spans.clear();
        (self.n_outputs, self.misuse) = (0, None);
        self
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The number of output rows.
    pub fn n_outputs(&self) -> usize {
        self.n_outputs
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(crate) fn mask_of(&self, entry: &Entry) -> Option<&[u32]> {
        entry.mask.clone().map(|range| &self.masks[range])
    }

    pub(crate) fn misuse(&self) -> Option<&'static str> {
        self.misuse
    }

    fn misused(&mut self, rule: &'static str) -> &mut Self {
        self.misuse.get_or_insert(rule);
        self
    }
}
