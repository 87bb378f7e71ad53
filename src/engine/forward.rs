//! The trait for models that the host writes on ggml itself.

use std::any::Any;
use std::cell::Cell;

use super::{Step, StepToken};
use crate::graph::{Buffer, Graph, Index, Tensor};
use crate::{Device, Error, Head, Limits, Result, Vocabulary};

/// A model whose graph the host builds, for [`Context::with_forward`](crate::Context::with_forward).
///
/// The context builds the largest graph once and reserves memory for it. After that it builds a
/// graph only when a step's shape differs from the last one's.
pub trait Forward: Send + Any {
    /// Where the model's tensors are.
    fn device(&self) -> &Device;

    /// The width of the logits, with any padding.
    fn n_logits(&self) -> usize;

    /// The most tensors that [`build`](Self::build) creates, apart from [`Pass`]'s own: from 1 to
    /// 32,768. It is asked once, after [`reserve`](Self::reserve). A generous guess costs little.
    fn n_nodes(&self) -> usize;

    /// Allocates the model's inputs and memory. It may lower `n_ctx`, `n_batch` and `max_rewind`, and clear
    /// `can_branch`. It is called once, before any graph is built.
    ///
    /// # Errors
    /// If the model cannot meet the limits.
    fn reserve(&mut self, limits: &mut Limits) -> Result<()>;

    /// Adds the model's nodes, and calls [`Pass::sample`] once on its logits.
    ///
    /// The nodes may depend on nothing but the pass's three sizes, and only in their shapes. A
    /// graph with other nodes still runs, but is planned anew and counted in
    /// [`Stats::replans`](crate::Stats::replans). A panic becomes [`Error::Graph`].
    fn build<'g>(&'g self, pass: &Pass<'g>);

    /// Writes the model's inputs for a step, and notes its tokens in the model's memory. Returns the
    /// step's [extent](Pass::extent).
    ///
    /// # Errors
    /// [`Error::CacheFull`], with nothing changed, if the memory has no room. After any other error
    /// the context truncates the step's sequences.
    fn write(&mut self, step: &Step<'_>) -> Result<usize>;

    /// Reads the model's own outputs, after a step that was not queued.
    ///
    /// # Errors
    /// If the device fails.
    fn read(&mut self, _step: &Step<'_>) -> Result<()> {
        Ok(())
    }

    /// Drops a sequence's tokens from `len` on, and returns how many are really left.
    fn truncate(&mut self, seq: usize, len: usize) -> usize;

    /// Makes the empty sequence `to` a copy of `from`.
    ///
    /// # Errors
    /// By default, always.
    fn fork(&mut self, _from: usize, _to: usize) -> Result<()> {
        Err(Error::Unsupported("this model cannot fork a sequence"))
    }

    /// A sequence's memory, for a [`Checkpoint`](crate::Checkpoint).
    ///
    /// # Errors
    /// By default, always.
    fn save(&mut self, _seq: usize) -> Result<Vec<u8>> {
        Err(Error::Unsupported("this model cannot checkpoint a sequence"))
    }

    /// Fills an empty sequence from what [`save`](Self::save) returned.
    ///
    /// # Errors
    /// By default, always.
    fn load(&mut self, _seq: usize, _state: &[u8]) -> Result<()> {
        Err(Error::Unsupported("this model cannot restore a sequence"))
    }

    /// A text that identifies the weights, and anything else that gives the bytes from [`save`](Self::save) their
    /// meaning. [`Context::save`](crate::Context::save) needs it, and a file is loaded only by a model with the same
    /// fingerprint.
    fn fingerprint(&self) -> Option<String> {
        None
    }

    /// The model's tokens, which text and grammars need. Logits beyond them are padding.
    fn vocabulary(&self) -> Option<&Vocabulary> {
        None
    }

    /// Whether several steps may be queued without waiting for their tokens. That requires that the graph takes its
    /// tokens from [`Pass::tokens`], that `write` does not look at token ids, which are then placeholders, and that
    /// `read` is not needed.
    ///
    /// In [`Form::Shortlist`](crate::Form::Shortlist), steps are never queued.
    fn can_queue(&self) -> bool {
        false
    }

    /// Whether a node may use the tokens that [`Pass::sample`] returns. If none does, and steps are not
    /// queued, [`Form::Auto`](crate::Form::Auto) may pick the shortlist.
    fn uses_drawn_tokens(&self) -> bool {
        true
    }
}

/// The sizes that a graph is built for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct GraphShape {
    pub n_tokens: usize,
    pub n_outputs: usize,
    pub extent: usize,
}

/// An input that the engine uploads for each step, if the model's graph uses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum BatchInput {
    Tokens,
    Positions,
    Outputs,
}

/// For each of [`BatchInput::ALL`], whether a graph uses it.
pub(super) type UsedInputs = [bool; 3];

impl BatchInput {
    pub(super) const ALL: [Self; 3] = [Self::Tokens, Self::Positions, Self::Outputs];

    pub(super) fn name(self) -> &'static str {
        ["batch_tokens", "batch_positions", "batch_outputs"][self as usize]
    }

    /// The value for a step's `i`th token, if it has one.
    pub(super) fn value(self, i: usize, token: StepToken<'_>) -> Option<usize> {
        match self {
            Self::Tokens => Some(token.token as usize),
            Self::Positions => Some(token.position),
            Self::Outputs => token.output.map(|_| i),
        }
    }
}

/// The number of tensors that it takes to load one input, or to feed the drawn tokens back.
const INPUT_TENSORS: usize = 3;
/// The most tensors that a [`Pass`] adds, apart from those of its head.
pub(super) const PASS_TENSORS: usize = (BatchInput::ALL.len() + 1) * INPUT_TENSORS;

/// One graph of a [`Forward`] model, while it is built.
pub struct Pass<'g> {
    graph: &'g Graph,
    head: &'g Head,
    shape: GraphShape,
    limits: Limits,
    buffers: &'g [Buffer; 3],
    /// The inputs that the model has asked for.
    inputs: [Cell<Option<Index<'g>>>; 3],
    drawn: Cell<Option<Index<'g>>>,
    /// How many tensors the graph may hold: those that the model declared, and those that the pass has added.
    budget: Cell<usize>,
}

impl<'g> Pass<'g> {
    /// A pass in which the model may create `n_nodes` tensors.
    pub(super) fn new(
        graph: &'g Graph,
        head: &'g Head,
        buffers: &'g [Buffer; 3],
        shape: GraphShape,
        limits: Limits,
        n_nodes: usize,
    ) -> Self {
        graph.set_budget(n_nodes);
        let (inputs, drawn, budget) = (Default::default(), Cell::new(None), Cell::new(n_nodes));
        Self { graph, head, shape, limits, buffers, inputs, drawn, budget }
    }

    /// The context's limits, as [`Forward::reserve`] left them.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The graph to add nodes to.
    pub fn graph(&self) -> &'g Graph {
        self.graph
    }

    /// The number of tokens.
    pub fn n_tokens(&self) -> usize {
        self.shape.n_tokens
    }

    /// The number of output rows, which may be 0.
    pub fn n_outputs(&self) -> usize {
        self.shape.n_outputs
    }

    /// A size of the model's own choosing, such as how much of its cache attention looks at. It is
    /// what [`Forward::write`] returned, and `n_ctx` in the largest graph. Round it up, so that
    /// consecutive steps share a graph.
    pub fn extent(&self) -> usize {
        self.shape.extent
    }

    /// The token ids, as `[1, n_tokens]`.
    pub fn tokens(&self) -> Index<'g> {
        self.input(BatchInput::Tokens, self.shape.n_tokens, self.limits.n_vocab)
    }

    /// Each token's position in its sequence, as `[1, n_tokens]`.
    pub fn positions(&self) -> Index<'g> {
        self.input(BatchInput::Positions, self.shape.n_tokens, self.limits.n_ctx)
    }

    /// For each output row, which of the tokens it follows, as `[1, n_outputs]`.
    pub fn outputs(&self) -> Index<'g> {
        self.input(BatchInput::Outputs, self.shape.n_outputs, self.shape.n_tokens)
    }

    /// Attaches the context's chain to `[n_logits, n_outputs]` logits. Returns the drawn tokens, as
    /// `[1, n_outputs]`, for later nodes to use. In [`Form::Shortlist`](crate::Form::Shortlist), using
    /// them is an [`Error::Graph`].
    ///
    /// # Panics
    /// If the logits have another shape, or on a second call.
    pub fn sample(&self, logits: Tensor<'g>) -> Index<'g> {
        assert!(self.drawn.get().is_none(), "build calls Pass::sample twice");
        assert!(
            logits.n_rows() == self.n_outputs(),
            "the logits are {logits:?}, for {} outputs",
            self.n_outputs()
        );
        let drawn = self.outside_budget(self.head.n_tensors(), || self.head.attach(logits));
        self.drawn.set(Some(drawn));
        drawn
    }

    /// Ends the graph, and returns which inputs it uses. With `feed_back`, the graph stores the drawn tokens in the
    /// buffer of input tokens, where the next queued step reads them.
    pub(super) fn finish(&self, feed_back: bool) -> UsedInputs {
        let drawn = self.drawn.get().expect("build never calls Pass::sample");
        let used = self.inputs.each_ref().map(|input| input.get().is_some());
        if feed_back {
            assert!(used[BatchInput::Tokens as usize], "a model that can queue must use Pass::tokens");
            let tokens = &self.buffers[BatchInput::Tokens as usize];
            self.outside_budget(INPUT_TENSORS, || {
                self.graph.scope("feed_back", || self.graph.store(tokens, drawn.to_tensor()));
            });
        }
        used
    }

    /// Loads an input of `len` indices below `bound`, or returns the one that is loaded already.
    fn input(&self, input: BatchInput, len: usize, bound: usize) -> Index<'g> {
        let (buffer, known) = (&self.buffers[input as usize], &self.inputs[input as usize]);
        let index = known.get().unwrap_or_else(|| {
            self.outside_budget(INPUT_TENSORS, || self.graph.load(buffer, [1, len]).clamp_to_index(bound))
        });
        // Put the load into the graph here, so that it runs before the drawn tokens overwrite the buffer.
        self.graph.require_index(index);
        known.set(Some(index));
        index
    }

    /// Calls `build`, which creates up to `n` tensors that the model did not have to declare.
    fn outside_budget<T>(&self, n: usize, build: impl FnOnce() -> T) -> T {
        let before = self.graph.n_created();
        self.graph.set_budget(self.budget.get() + n);
        let result = build();
        self.budget.set(self.budget.get() + self.graph.n_created() - before);
        self.graph.set_budget(self.budget.get());
        result
    }
}
