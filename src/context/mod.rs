//! A model's memory, its sequences and its sampling graph.

mod decode;
mod discard;
#[cfg(feature = "llama")]
mod llama;
mod queue;
mod saved;
mod sequence;
mod stats;
mod transcript;

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

pub use decode::decode_sample;
pub use queue::{Queueing, Run, decode_sample_n};
use sequence::{Sequence, TrackedConstraint};
pub use stats::Stats;

use crate::constraint::Constraint;
use crate::engine::{Engine, OwnGraph};
use crate::graph::DumpFormat;
use crate::prompt::end_of_batch;
use crate::{
    Adapters, Batch, Chain, ContextParams, Error, Form, Forward, Layout, Limits, Logits, Prompt, Result,
    Token, Vocabulary,
};

/// A model's memory and its sampling graph, reserved once.
///
/// Each sequence has a history, and may have a chain and a constraint of its own. Truncating,
/// forking and clearing move all of these together with the model's memory. Every method that takes
/// a sequence fails if it is not below `n_seq_max`.
pub struct Context {
    pub(crate) engine: Box<dyn Engine>,
    /// Unique in the process, so that a checkpoint or an MTP drafter can tell its own context.
    pub(crate) id: u64,
    layout: Layout,
    form: Form,
    limits: Limits,
    adapters: Adapters,
    histories: Vec<Vec<Token>>,
    sequences: Vec<Sequence>,
    scratch: decode::DecodeScratch,
    stats: Stats,
}

/// A saved state that lets a sequence return to a length of `len`, in a memory that cannot simply be truncated.
pub(crate) struct Bookmark {
    pub len: usize,
    state: Vec<u8>,
}

/// A sequence as it once was, in memory: the model's state, history, chain and constraint.
pub struct Checkpoint {
    context: u64,
    memory: Vec<u8>,
    history: Vec<Token>,
    sequence: Sequence,
}

impl Checkpoint {
    /// The sequence's tokens.
    pub fn history(&self) -> &[Token] {
        &self.history
    }
}

impl Context {
    /// A context on a model whose graph the host builds, or on [`Logits`].
    ///
    /// # Errors
    /// If a parameter is out of range or is llama.cpp's alone, the graph cannot be built, or the
    /// device cannot run it or has no room.
    pub fn with_forward(
        forward: impl Forward,
        layout: impl Into<Layout>,
        params: ContextParams,
    ) -> Result<Self> {
        let layout = layout.into();
        Ok(Self::from_engine(Box::new(OwnGraph::new(Box::new(forward), &layout, &params)?), layout))
    }

    pub(crate) fn from_engine(mut engine: Box<dyn Engine>, layout: Layout) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let limits = engine.limits();
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            stats: Stats { sampling_nodes: engine.head().n_nodes(), ..Stats::default() },
            form: engine.head().form(),
            engine,
            layout,
            limits,
            adapters: Adapters::none(),
            histories: vec![Vec::new(); limits.n_seq_max],
            sequences: vec![Sequence::default(); limits.n_seq_max],
            scratch: decode::DecodeScratch::default(),
        }
    }

    /// What the context holds and can do.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// What the context has done so far.
    pub fn stats(&self) -> Stats {
        Stats { replans: self.engine.replans(), ..self.stats }
    }

    /// How the [screen](ContextParams::screen) is doing.
    ///
    /// # Errors
    /// The reason why the context does not screen, or not yet.
    pub fn screening(&self) -> Result<crate::Screening, crate::Unscreened> {
        self.engine.screening()
    }

    /// The nodes that sampling adds to each graph.
    pub fn n_nodes(&self) -> usize {
        self.stats.sampling_nodes
    }

    /// The form that the layout was built in: [`Form::Kernel`], [`Form::Device`] or [`Form::Shortlist`].
    pub fn form(&self) -> Form {
        self.form
    }

    /// The model's tokens, if it has any.
    pub fn vocabulary(&self) -> Option<&Vocabulary> {
        self.engine.vocabulary()
    }

    /// The layout that the graph has.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Builds the graph for another layout, and reserves memory again. On llama.cpp, the next batch does the reserving.
    /// Sequences stay as they are.
    ///
    /// # Errors
    /// If it does not cover a sequence's own chain, and as when the context was created.
    pub fn set_layout(&mut self, layout: impl Into<Layout>) -> Result<()> {
        let layout = layout.into();
        self.sequences
            .iter()
            .flat_map(|sequence| &sequence.chain)
            .try_for_each(|chain| layout.covers(chain))?;
        self.engine.set_layout(&layout)?;
        self.stats.reserves += 1;
        self.stats.sampling_nodes = self.engine.head().n_nodes();
        (self.layout, self.form) = (layout, self.engine.head().form());
        Ok(())
    }

    /// The adapters that batches are decoded under.
    pub fn adapters(&self) -> &Adapters {
        &self.adapters
    }

    /// Decodes the batches that follow under other adapters. The next batch [reserves](Stats::reserves) the graph
    /// again.
    ///
    /// Sequences keep their memory, but each can go on only under the adapters that it was decoded with. Under other
    /// adapters, a batch that uses it is refused, and [`begin`](Self::begin) starts it afresh.
    ///
    /// # Errors
    /// If an adapter was loaded for another model, a scale is not finite, or there are more than [`Adapters::MAX`].
    pub fn set_adapters(&mut self, adapters: impl Into<Adapters>) -> Result<()> {
        let adapters = adapters.into();
        self.engine.check_adapters(&adapters).map(|()| self.switch_adapters(adapters))
    }

    /// As [`set_adapters`](Self::set_adapters), for adapters that have been checked already.
    pub(crate) fn switch_adapters(&mut self, adapters: Adapters) {
        self.stats.reserves += usize::from(self.engine.set_adapters(&adapters));
        self.adapters = adapters;
    }

    /// The tokens that a sequence has decoded, with [placeholders](Prompt) for its images, and without those that were
    /// [discarded](Self::discard). A token that was only drawn is not among them.
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn history(&self, seq: usize) -> Result<&[Token]> {
        Ok(&self.histories[self.check_seq(seq)?])
    }

    /// Gives a sequence values of its own, in place of the chain that [`decode_sample`] is given.
    ///
    /// # Errors
    /// If the chain is invalid, or the layout does not cover it.
    pub fn set_chain(&mut self, seq: usize, chain: Option<Chain>) -> Result<()> {
        self.check_seq(seq)?;
        if let Some(chain) = &chain {
            chain.check(self.limits.n_vocab)?;
            self.layout.covers(chain)?;
        }
        self.sequences[seq].chain = chain;
        Ok(())
    }

    /// Constrains all of a sequence's output since its prompt, and returns the constraint it had.
    ///
    /// # Errors
    /// If the layout has no [`Bitmask`](crate::samplers::Bitmask).
    pub fn set_constraint(
        &mut self,
        seq: usize,
        constraint: Option<Box<dyn Constraint>>,
    ) -> Result<Option<Box<dyn Constraint>>> {
        self.check_seq(seq)?;
        if constraint.is_some() && !self.layout.has_bitmask() {
            return Err(Error::Layout("it has no bitmask, which a constraint needs".to_owned()));
        }
        let old =
            std::mem::replace(&mut self.sequences[seq].constraint, constraint.map(TrackedConstraint::new));
        Ok(old.map(|tracked| tracked.constraint))
    }

    /// A copy of a sequence's constraint, for another sequence or context. `None` if there is none.
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn fork_constraint(&self, seq: usize) -> Result<Option<Box<dyn Constraint>>> {
        Ok(self.sequences[self.check_seq(seq)?].constraint.as_ref().map(|tracked| tracked.constraint.fork()))
    }

    /// The bytes that a sequence's constraint forces after its history and the `pending` tokens.
    ///
    /// # Errors
    /// If the constraint refuses one of those tokens.
    pub fn forced_bytes(&mut self, seq: usize, pending: &[Token]) -> Result<Vec<u8>> {
        let (seq, start) = (self.check_seq(seq)?, Instant::now());
        let (history, sequence) = (&self.histories[seq], &mut self.sequences[seq]);
        let Some(tracked) = &mut sequence.constraint else { return Ok(Vec::new()) };
        let text = [sequence.transcript.text(history), pending].concat();
        let forced =
            tracked.follow(&text, sequence.prompt_len).and_then(|constraint| constraint.forced_bytes());
        sequence.truncate(history.len());
        self.stats.constraints += start.elapsed();
        Ok(forced?)
    }

    /// Drops a sequence's tokens from `len` on, and returns how many are left. That is fewer than `len` if the model's
    /// memory cannot rewind so far (see [`Limits::max_rewind`]), or if `len` is inside an image and the model cannot
    /// keep part of one.
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn truncate(&mut self, seq: usize, len: usize) -> Result<usize> {
        let (current, kept) = (self.history(seq)?.len(), self.take_back(seq, len)?);
        // Tokens that were discarded just before the first dropped token are dropped from the text as well.
        let sequence = &mut self.sequences[seq];
        sequence.transcript.gaps.retain(|gap| gap.index < kept || kept == current);
        sequence.truncate(kept);
        Ok(kept)
    }

    /// Returns a sequence to its state at `len` tokens. Unlike [`truncate`](Self::truncate), this keeps a gap at the
    /// new end. Returns how many tokens are left, which may be fewer.
    fn take_back(&mut self, seq: usize, len: usize) -> Result<usize> {
        let current = self.history(seq)?.len();
        let kept = if len < current { self.cut_memory(seq, len) } else { current };
        self.forget(seq, kept);
        Ok(kept)
    }

    /// Empties a sequence, and drops its chain and constraint.
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn clear(&mut self, seq: usize) -> Result<()> {
        self.restart(seq, 0).map(drop)
    }

    /// Makes `to` a copy of `from`, in place of what it was.
    ///
    /// # Errors
    /// If the model cannot fork. `to` is then empty.
    pub fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        if self.check_seq(from)? != self.check_seq(to)? {
            self.clear(to)?;
            self.engine.fork(from, to)?;
            let [from_history, to_history] =
                self.histories.get_disjoint_mut([from, to]).expect("two sequences");
            to_history.clone_from(from_history);
            self.sequences[to] = self.sequences[from].clone();
        }
        Ok(())
    }

    /// Starts a new request on a sequence: keeps the longest cached prefix of `prompt`, counts it as
    /// prompt, and drops the chain, the constraint and any sampler state. Returns the number of
    /// tokens kept. At least one is left to decode, so that there is a row to sample.
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn begin(&mut self, seq: usize, prompt: &[Token]) -> Result<usize> {
        self.check_seq(seq)?;
        let shared = self.cached(seq).iter().zip(prompt).take_while(|(a, b)| a == b).count();
        self.restart(seq, shared.min(prompt.len().saturating_sub(1)))
    }

    /// As [`begin`](Self::begin), and then decodes all but the last token of `prompt`, in as many batches as that
    /// takes. Returns how many tokens were cached already.
    ///
    /// # Errors
    /// As [`decode_sample`]. The sequence keeps the batches before the one that failed.
    pub fn prefill(&mut self, seq: usize, prompt: &Prompt) -> Result<usize> {
        let (tokens, mut batch) = (prompt.tokens(), Batch::new());
        let n_cached = self.begin(seq, tokens)?;
        let mut start = n_cached;
        while start + 1 < tokens.len() {
            let end = (start + self.limits.n_batch).min(tokens.len() - 1);
            // A span that is too long for any batch is added all the same, so that decoding reports the error.
            let end = end_of_batch(tokens, &prompt.spans, start..end, tokens.len());
            decode_sample(
                self,
                batch.clear().images(prompt).prefill(seq, &tokens[start..end]),
                &Chain::new(),
            )?;
            start = end;
        }
        Ok(n_cached)
    }

    /// The prefix of a sequence's history that can be reused, because the memory holds what decoding it afresh would
    /// give. It ends at the first discard, and is empty if the sequence was decoded under other adapters.
    pub(crate) fn cached(&self, seq: usize) -> &[Token] {
        self.cached_under(seq, &self.adapters)
    }

    /// As [`cached`](Self::cached), if the context had `adapters`.
    pub(crate) fn cached_under(&self, seq: usize, adapters: &Adapters) -> &[Token] {
        let (history, sequence) = (&self.histories[seq], &self.sequences[seq]);
        let n_intact = sequence.transcript.gaps.first().map_or(history.len(), |gap| gap.index);
        if sequence.adapters == adapters.names { &history[..n_intact] } else { &[] }
    }

    /// Whether tokens have been discarded from a sequence.
    pub(crate) fn has_gaps(&self, seq: usize) -> bool {
        !self.sequences[seq].transcript.gaps.is_empty()
    }

    /// Whether a sequence has no image, and has had nothing discarded.
    pub(crate) fn is_plain(&self, seq: usize) -> bool {
        self.sequences[seq].transcript.is_plain()
    }

    /// Truncates a sequence to `len` tokens, counts them as prompt, and drops its chain, constraint and sampler state.
    /// Returns how many tokens are left.
    pub(crate) fn restart(&mut self, seq: usize, len: usize) -> Result<usize> {
        let kept = self.truncate(seq, len)?;
        let Sequence { transcript, adapters, .. } = std::mem::take(&mut self.sequences[seq]);
        let transcript = transcript.without_gaps(&self.histories[seq]);
        self.sequences[seq] =
            Sequence { prompt_len: transcript.text_len(kept), transcript, adapters, ..Sequence::default() };
        Ok(kept)
    }

    /// Copies a sequence to host memory.
    ///
    /// # Errors
    /// If the model cannot do that.
    pub fn checkpoint(&mut self, seq: usize) -> Result<Checkpoint> {
        let history = self.history(seq)?.to_vec();
        Ok(Checkpoint {
            context: self.id,
            memory: self.engine.save(seq)?,
            history,
            sequence: self.sequences[seq].clone(),
        })
    }

    /// Replaces a sequence with the one in `checkpoint`, which may have been taken from another sequence.
    ///
    /// # Errors
    /// If the checkpoint is another context's; or if the cache has no room, which leaves the
    /// sequence empty.
    pub fn restore(&mut self, seq: usize, checkpoint: &Checkpoint) -> Result<()> {
        if checkpoint.context != self.id {
            return Err(Error::invalid(
                "checkpoint",
                "of another context",
                "only its own context can restore it",
            ));
        }
        self.clear(seq)?;
        let positions =
            (0..checkpoint.history.len()).map(|index| checkpoint.sequence.transcript.position(index));
        self.engine.load(seq, &checkpoint.memory, &positions.collect::<Vec<_>>())?;
        self.histories[seq].clone_from(&checkpoint.history);
        self.sequences[seq] = checkpoint.sequence.clone();
        Ok(())
    }

    /// Whether a sequence needs a [`Bookmark`] to go back over more than one batch.
    pub(crate) fn needs_bookmarks(&self) -> bool {
        self.engine.is_recurrent() || self.limits.max_rewind == 0
    }

    pub(crate) fn bookmark(&mut self, seq: usize) -> Result<Bookmark> {
        Ok(Bookmark { len: self.history(seq)?.len(), state: self.engine.save_state(seq)? })
    }

    /// Returns a sequence to `bookmark`. It must only have grown since then. An error leaves it empty.
    pub(crate) fn return_to(&mut self, seq: usize, bookmark: &Bookmark) -> Result<()> {
        self.check_seq(seq)?;
        let result =
            self.engine.rewind(seq, self.sequences[seq].transcript.end(bookmark.len), &bookmark.state);
        self.forget(seq, if result.is_ok() { bookmark.len } else { 0 });
        result
    }

    /// Gives a [`Logits`] model the rows for the next batches' outputs, one after another.
    ///
    /// # Errors
    /// If the model is not a [`Logits`] that takes its rows from the host, or `rows` is not a whole number of rows that
    /// fits.
    pub fn load_logits(&mut self, rows: &[f32]) -> Result<()> {
        let logits = self.own_graph().and_then(|engine| engine.forward_mut().downcast_mut::<Logits>());
        logits.ok_or(Error::Unsupported("only a Logits model takes logits"))?.load(rows)
    }

    /// The model, if it is an `F`.
    pub fn forward<F: Forward>(&self) -> Option<&F> {
        (&*self.engine as &dyn Any).downcast_ref::<OwnGraph>()?.forward().downcast_ref()
    }

    /// The model, if it is an `F`. Its graph is built anew for the next step, in case it changed.
    pub fn forward_mut<F: Forward>(&mut self) -> Option<&mut F> {
        let engine = self.own_graph()?;
        engine.forget_graph();
        engine.forward_mut().downcast_mut()
    }

    /// The largest graph of a [`Forward`] model, with the samplers.
    ///
    /// # Errors
    /// If the model is llama.cpp's.
    pub fn dump(&mut self, format: DumpFormat) -> Result<String> {
        self.own_graph().ok_or(Error::Unsupported("llama.cpp does not show its graph"))?.dump(format)
    }

    fn own_graph(&mut self) -> Option<&mut OwnGraph> {
        (&mut *self.engine as &mut dyn Any).downcast_mut()
    }

    /// Truncates the model's memory alone, and returns how many tokens it really has left.
    fn cut_memory(&mut self, seq: usize, len: usize) -> usize {
        let transcript = &self.sequences[seq].transcript;
        let len = transcript.cut(len);
        let end = self.engine.truncate(seq, transcript.end(len));
        (0..=len).rfind(|&kept| transcript.end(kept) <= end).unwrap_or(0)
    }

    /// Truncates a sequence's history and what follows from it, but not the model's memory.
    fn forget(&mut self, seq: usize, len: usize) {
        self.histories[seq].truncate(len);
        self.sequences[seq].truncate(len);
    }

    fn check_seq(&self, seq: usize) -> Result<usize> {
        let n_seq_max = self.limits.n_seq_max;
        if seq < n_seq_max {
            Ok(seq)
        } else {
            Err(Error::invalid("sequence", seq, format_args!("must be below n_seq_max ({n_seq_max})")))
        }
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context")
            .field("limits", &self.limits)
            .field("stats", &self.stats)
            .finish_non_exhaustive()
    }
}
