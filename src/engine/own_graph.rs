//! The engine for a [`Forward`] model, whose graph the host builds.

use std::any::Any;

use super::forward::{BatchInput, GraphShape, PASS_TENSORS, UsedInputs};
use super::{Engine, Forward, Identity, Logits, Pass, Step};
use crate::error::within;
use crate::graph::{Buffer, DumpFormat, Graph, Runner, try_build};
use crate::{ContextParams, Error, Form, Head, HeadParams, Layout, Limits, Result, Vocabulary};

/// The most steps that are queued before the host reads.
pub(crate) const MAX_QUEUED: usize = 64;
/// The most nodes that a model may declare. ggml's scheduler reserves about 40 kB of address space for each node, and
/// aborts if it cannot get that.
const MAX_NODES: usize = 1 << 15;

pub(crate) struct OwnGraph {
    // This field comes first so that it is dropped first: it waits for the device, which may still use the model's
    // buffers.
    runner: Runner,
    model: HostModel,
    params: ContextParams,
    /// The shape of the graph that the runner holds, and which of the inputs that graph uses.
    loaded: Option<(GraphShape, UsedInputs)>,
    scratch: Vec<f32>,
}

/// The host's model, with all else that is needed to build its graph.
struct HostModel {
    forward: Box<dyn Forward>,
    head: Head,
    limits: Limits,
    inputs: [Buffer; 3],
    n_nodes: usize,
}

impl OwnGraph {
    pub(crate) fn new(
        mut forward: Box<dyn Forward>,
        layout: &Layout,
        params: &ContextParams,
    ) -> Result<Self> {
        params.check_without_llama()?;
        let asked = params.limits(forward.vocabulary().map_or(forward.n_logits(), Vocabulary::n_tokens))?;
        let mut given = asked;
        let head = new_head(&*forward, asked, layout, params)?;
        forward.reserve(&mut given)?;
        let limits = Limits {
            n_ctx: within("n_ctx", given.n_ctx, asked.n_ctx)?,
            n_batch: within("n_batch", given.n_batch, asked.n_batch)?,
            max_rewind: given.max_rewind,
            can_branch: given.can_branch,
            ..asked
        };
        let n_nodes = within("n_nodes", forward.n_nodes(), MAX_NODES)?;
        let [tokens, positions, outputs] =
            BatchInput::ALL.map(|input| Buffer::new(forward.device(), input.name(), [1, limits.n_batch]));
        // Logits from the host are sampled a row to a thread, and a thread with no row only adds barriers.
        let from_host = (&*forward as &dyn Any).is::<Logits>();
        let threads =
            params.start_threads(if from_host { limits.n_sampling_outputs_max } else { usize::MAX })?;
        let runner = Runner::new(forward.device(), threads, params.allow_cpu_fallback)?;
        let model = HostModel { forward, head, limits, inputs: [tokens?, positions?, outputs?], n_nodes };
        let mut engine = Self { runner, model, params: params.clone(), loaded: None, scratch: Vec::new() };
        engine.reserve()?;
        Ok(engine)
    }

    /// Reserves memory for the largest graph.
    fn reserve(&mut self) -> Result<()> {
        self.loaded = None;
        self.runner.resize(self.model.n_nodes + self.model.head.n_tensors() + PASS_TENSORS)?;
        let (graph, _) = self.model.build(&self.runner, self.model.largest())?;
        self.runner.reserve(graph)
    }

    pub(crate) fn forward(&self) -> &dyn Any {
        &*self.model.forward
    }

    pub(crate) fn forward_mut(&mut self) -> &mut dyn Any {
        &mut *self.model.forward
    }

    /// Makes the next step build its graph anew.
    pub(crate) fn forget_graph(&mut self) {
        self.loaded = None;
    }

    pub(crate) fn dump(&self, format: DumpFormat) -> Result<String> {
        Ok(self.model.build(&self.runner, self.model.largest())?.0.dump(format))
    }
}

fn new_head(forward: &dyn Forward, limits: Limits, layout: &Layout, params: &ContextParams) -> Result<Head> {
    let mut head = HeadParams::new(forward.n_logits(), limits.n_sampling_outputs_max);
    let queues = forward.can_queue() && params.form != Form::Shortlist;
    head.n_steps = if queues { MAX_QUEUED } else { 1 };
    let head = head.uses_drawn_tokens(queues || forward.uses_drawn_tokens());
    let head = head.n_vocab(limits.n_vocab).n_ctx(limits.n_ctx).form(params.form);
    Head::new(forward.device(), layout, head.allow_cpu_fallback(params.allow_cpu_fallback))
}

impl HostModel {
    fn largest(&self) -> GraphShape {
        let Limits { n_batch, n_sampling_outputs_max, n_ctx, .. } = self.limits;
        GraphShape { n_tokens: n_batch, n_outputs: n_sampling_outputs_max.min(n_batch), extent: n_ctx }
    }

    fn can_queue(&self) -> bool {
        self.head.n_steps() == MAX_QUEUED
    }

    /// Builds the graph for `shape`, and returns it with the inputs that it uses.
    fn build(&self, runner: &Runner, shape: GraphShape) -> Result<(Graph, UsedInputs)> {
        let graph = runner.new_graph();
        let used = try_build(|| {
            let pass = Pass::new(&graph, &self.head, &self.inputs, shape, self.limits, self.n_nodes);
            self.forward.build(&pass);
            pass.finish(self.can_queue())
        })?;
        Ok((graph, used))
    }
}

impl Engine for OwnGraph {
    fn limits(&self) -> Limits {
        self.model.limits
    }

    fn vocabulary(&self) -> Option<&Vocabulary> {
        self.model.forward.vocabulary()
    }

    fn head(&mut self) -> &mut Head {
        &mut self.model.head
    }

    fn set_layout(&mut self, layout: &Layout) -> Result<()> {
        let head = new_head(&*self.model.forward, self.model.limits, layout, &self.params)?;
        let old = std::mem::replace(&mut self.model.head, head);
        self.reserve().inspect_err(|_| {
            self.model.head = old;
            // If this fails too, the next step tries again, as a re-plan.
            let _ = self.reserve();
        })
    }

    fn decode(&mut self, step: &Step<'_>) -> Result<()> {
        self.enqueue(step, false)?;
        self.model.forward.read(step)
    }

    fn can_queue(&self) -> bool {
        self.model.can_queue() && self.model.forward.can_queue()
    }

    fn enqueue(&mut self, step: &Step<'_>, feed_back: bool) -> Result<()> {
        let extent = self.model.forward.write(step)?;
        let shape = GraphShape { n_tokens: step.n_tokens(), n_outputs: step.n_outputs(), extent };
        let used = match self.loaded.take() {
            Some((loaded, used)) if loaded == shape => used,
            _ => self.runner.load(|runner| self.model.build(runner, shape))?,
        };
        self.loaded = Some((shape, used));
        for input in BatchInput::ALL {
            if used[input as usize] && !(feed_back && input == BatchInput::Tokens) {
                let values = step.tokens().enumerate().filter_map(|(i, token)| input.value(i, token));
                self.scratch.clear();
                self.scratch.extend(values.map(|value| value as f32));
                self.model.inputs[input as usize].write(0, &self.scratch)?;
            }
        }
        self.model.head.upload()?;
        self.runner.run()
    }

    fn truncate(&mut self, seq: usize, len: usize) -> usize {
        self.model.forward.truncate(seq, len).min(len)
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        self.model.forward.fork(from, to)
    }

    fn save(&mut self, seq: usize) -> Result<Vec<u8>> {
        self.model.forward.save(seq)
    }

    fn load(&mut self, seq: usize, state: &[u8], _positions: &[usize]) -> Result<()> {
        self.model.forward.load(seq, state)
    }

    fn identity(&self) -> Result<Identity> {
        let unknown =
            Error::Unsupported("a sequence is kept on disk only for a model that has a fingerprint");
        let fingerprint = self.model.forward.fingerprint().ok_or(unknown)?;
        Ok(Identity { name: "the host's own".into(), fingerprint, settings: Default::default() })
    }

    fn replans(&self) -> usize {
        self.runner.replans()
    }
}
