//! The engine behind a [`Forward`] model.

use std::any::Any;
use std::cell::{Cell, OnceCell};

use super::forward::Shape;
use super::{Engine, Forward, Pass, Step};
use crate::context::within;
use crate::graph::{Buffer, DumpFormat, Graph, Runner, try_build};
use crate::{ContextParams, Error, Head, HeadParams, Layout, Limits, Result, Vocabulary};

/// The most steps that are queued before the host reads.
pub(crate) const MAX_QUEUED: usize = 64;
/// Tensors that a [`Pass`] adds for its inputs and for feeding tokens back.
const PASS_TENSORS: usize = 12;

pub(crate) struct OwnGraph {
    // Dropped first: it waits for the device.
    runner: Runner,
    model: Model,
    params: ContextParams,
    /// The shape of the graph that the runner holds, and which of the inputs that graph uses.
    loaded: Option<(Shape, [bool; 3])>,
    scratch: Vec<f32>,
}

struct Model {
    forward: Box<dyn Forward>,
    head: Head,
    limits: Limits,
    inputs: [Buffer; 3],
}

impl OwnGraph {
    pub(crate) fn new(
        mut forward: Box<dyn Forward>,
        layout: &Layout,
        params: &ContextParams,
    ) -> Result<Self> {
        params.check_without_llama()?;
        let asked = params.limits(forward.vocabulary().map_or(forward.n_vocab(), Vocabulary::n_tokens))?;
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
        let input = |name| Buffer::new(forward.device(), name, [1, limits.n_batch]);
        let inputs = [input("batch_tokens")?, input("batch_positions")?, input("batch_outputs")?];
        let model = Model { forward, head, limits, inputs };
        Ok(Self {
            runner: model.reserve(params)?,
            model,
            params: params.clone(),
            loaded: None,
            scratch: Vec::new(),
        })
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
    let mut head = HeadParams::new(forward.n_vocab(), limits.n_sampling_outputs_max);
    head.n_steps = if forward.can_queue() { MAX_QUEUED } else { 1 };
    let head = head.n_tokens(limits.n_vocab).n_ctx(limits.n_ctx).form(params.form);
    Head::new(forward.device(), layout, head.allow_cpu_fallback(params.allow_cpu_fallback))
}

impl Model {
    fn largest(&self) -> Shape {
        let Limits { n_batch, n_sampling_outputs_max, n_ctx, .. } = self.limits;
        Shape { n_tokens: n_batch, n_outputs: n_sampling_outputs_max.min(n_batch), extent: n_ctx }
    }

    /// A runner with memory for the largest graph.
    fn reserve(&self, params: &ContextParams) -> Result<Runner> {
        let budget =
            within("n_nodes", self.forward.n_nodes(), 1 << 18)? + self.head.n_tensors() + PASS_TENSORS;
        let mut runner =
            Runner::new(self.forward.device(), budget, params.start_threads()?, params.allow_cpu_fallback)?;
        let (graph, _) = self.build(&runner, self.largest())?;
        runner.reserve(graph)?;
        Ok(runner)
    }

    fn build(&self, runner: &Runner, shape: Shape) -> Result<(Graph, [bool; 3])> {
        let graph = runner.new_graph();
        let used = try_build(|| {
            let (budget, inputs) = (
                Cell::new(self.forward.n_nodes()),
                self.inputs.each_ref().map(|input| (input, OnceCell::new())),
            );
            graph.set_budget(budget.get());
            let pass = Pass {
                graph: &graph,
                head: &self.head,
                shape,
                limits: self.limits,
                inputs,
                budget,
                sampled: Cell::new(false),
            };
            self.forward.build(&pass);
            assert!(pass.sampled.get(), "build never calls Pass::sample");
            pass.inputs.map(|(_, index)| index.get().is_some())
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
        let budget =
            self.model.forward.n_nodes() + self.model.head.n_tensors().max(old.n_tensors()) + PASS_TENSORS;
        self.loaded = None;
        let reserved = self.runner.resize(budget).and_then(|()| {
            let (graph, _) = self.model.build(&self.runner, self.model.largest())?;
            self.runner.reserve(graph)
        });
        reserved.inspect_err(|_| self.model.head = old)
    }

    fn decode(&mut self, step: &Step<'_>) -> Result<()> {
        self.enqueue(step, false)?;
        self.model.forward.read(step)
    }

    fn can_queue(&self) -> bool {
        self.model.forward.can_queue() && self.model.head.n_steps() == MAX_QUEUED
    }

    fn enqueue(&mut self, step: &Step<'_>, feed_back: bool) -> Result<()> {
        let extent = self.model.forward.write(step)?;
        let shape = Shape { n_tokens: step.n_tokens(), n_outputs: step.n_outputs(), extent };
        let used = match self.loaded.take() {
            Some((loaded, used)) if loaded == shape => used,
            _ => {
                let mut used = [false; 3];
                self.runner.load(|runner| {
                    self.model.build(runner, shape).map(|(graph, uses)| (graph, used = uses).0)
                })?;
                used
            }
        };
        self.loaded = Some((shape, used));
        if feed_back && !used[0] {
            return Err(Error::Graph(
                "a model that can queue must take its tokens from Pass::tokens".to_owned(),
            ));
        }
        for which in (usize::from(feed_back)..3).filter(|&which| used[which]) {
            self.scratch.clear();
            self.scratch.extend(step.tokens().enumerate().filter_map(|(i, token)| {
                [Some(token.token as usize), Some(token.position), token.output.map(|_| i)][which]
                    .map(|value| value as f32)
            }));
            self.model.inputs[which].write(0, &self.scratch)?;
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

    fn load(&mut self, seq: usize, state: &[u8]) -> Result<()> {
        self.model.forward.load(seq, state)
    }

    fn replans(&self) -> usize {
        self.runner.replans()
    }
}
