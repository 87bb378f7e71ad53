//! A model's memory, its sequences and its sampling graph.

mod decode;
#[cfg(feature = "llama")]
mod llama;
mod queue;
mod sequence;
mod stats;

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

pub use decode::decode_sample;
pub use queue::{Queueing, Run, decode_sample_n};
use sequence::{Follower, Sequence};
pub use stats::Stats;

use crate::constraint::Constraint;
use crate::engine::{Engine, OwnGraph};
use crate::graph::DumpFormat;
use crate::{Chain, ContextParams, Error, Form, Forward, Layout, Limits, Logits, Result, Token, Vocabulary};

/// A model's memory and its sampling graph, reserved once.
///
/// Each sequence has a history, and may have a chain and a constraint of its own. Truncating,
/// forking and clearing move all of these together with the model's memory. Every method that takes
/// a sequence fails if it is not below `n_seq_max`.
pub struct Context {
    pub(crate) engine: Box<dyn Engine>,
    pub(crate) id: u64,
    layout: Layout,
    form: Form,
    limits: Limits,
    histories: Vec<Vec<Token>>,
    sequences: Vec<Sequence>,
    scratch: decode::Scratch,
    stats: Stats,
}

/// A place to which a sequence can go back, in a memory that cannot simply be truncated.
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
            histories: vec![Vec::new(); limits.n_seq_max],
            sequences: vec![Sequence::default(); limits.n_seq_max],
            scratch: decode::Scratch::default(),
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

    /// Builds the graph for another layout and reserves again, which llama.cpp leaves to the next
    /// batch. Sequences stay as they are.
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
        self.stats.sampling_nodes = self.engine.head().n_nodes();
        (self.layout, self.form) = (layout, self.engine.head().form());
        Ok(())
    }

    /// The tokens that a sequence has decoded. A token that was only drawn is not among them.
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
        let old = std::mem::replace(&mut self.sequences[seq].constraint, constraint.map(Follower::new));
        Ok(old.map(|follower| follower.constraint))
    }

    /// A copy of a sequence's constraint, for another sequence or context. `None` if there is none.
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn fork_constraint(&self, seq: usize) -> Result<Option<Box<dyn Constraint>>> {
        Ok(self.sequences[self.check_seq(seq)?]
            .constraint
            .as_ref()
            .map(|follower| follower.constraint.fork()))
    }

    /// The bytes that a sequence's constraint forces after its history and the `pending` tokens.
    ///
    /// # Errors
    /// If the constraint refuses one of those tokens.
    pub fn forced_bytes(&mut self, seq: usize, pending: &[Token]) -> Result<Vec<u8>> {
        let (seq, start) = (self.check_seq(seq)?, Instant::now());
        let (history, sequence) = (&mut self.histories[seq], &mut self.sequences[seq]);
        let Some(follower) = &mut sequence.constraint else { return Ok(Vec::new()) };
        let len = history.len();
        history.extend(pending);
        let forced =
            follower.follow(history, sequence.prompt_len).and_then(|constraint| constraint.forced_bytes());
        history.truncate(len);
        sequence.truncate(len);
        self.stats.constraints += start.elapsed();
        Ok(forced?)
    }

    /// Drops a sequence's tokens from `len` on, and returns how many are left. That is fewer than
    /// `len` if the model's memory cannot rewind so far; see [`Limits::max_rewind`].
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn truncate(&mut self, seq: usize, len: usize) -> Result<usize> {
        let current = self.history(seq)?.len();
        let kept = if len < current { self.engine.truncate(seq, len) } else { current };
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
        let shared = self.history(seq)?.iter().zip(prompt).take_while(|(a, b)| a == b).count();
        self.restart(seq, shared.min(prompt.len().saturating_sub(1)))
    }

    /// Keeps up to `len` tokens of a sequence as a prompt, and nothing else of it. Returns how many.
    pub(crate) fn restart(&mut self, seq: usize, len: usize) -> Result<usize> {
        let kept = self.truncate(seq, len)?;
        self.sequences[seq] = Sequence::default();
        self.sequences[seq].prompt_len = kept;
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

    /// Makes any sequence what `checkpoint` holds.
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
        self.engine.load(seq, &checkpoint.memory)?;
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

    /// Truncates a sequence that has only grown since its bookmark. An error leaves it empty.
    pub(crate) fn return_to(&mut self, seq: usize, bookmark: &Bookmark) -> Result<()> {
        self.check_seq(seq)?;
        let result = self.engine.rewind(seq, bookmark.len, &bookmark.state);
        self.forget(seq, if result.is_ok() { bookmark.len } else { 0 });
        result
    }

    /// Gives a [`Logits`] model the rows for the next batches' outputs, one after another.
    ///
    /// # Errors
    /// If the model is another, or `rows` is not a whole number of rows that fits.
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

    /// Truncates all but the model's memory.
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
