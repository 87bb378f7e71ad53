//! The screen as two nodes, which run before the output layer.
//!
//! The first writes bounds, and the second draws from them. If that settles every output, it switches off the
//! layer and the kernel's own node. Otherwise they run as if there were no screen.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ggml_sys::ggml_tensor;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use super::{KernelForm, Matrix, Node, Spec, argument};
use crate::graph::{Bypass, CustomOp, Index, Tensor};
use crate::lower::cpu::screen::{MAX_OUTPUTS, Output, Settler, Spent, Task};
use crate::lower::cpu::simd::Isa;
use crate::lower::cpu::{BLOCK, block};
use crate::program::Op;

/// One context's screen: what its nodes are told before a batch, and what they tell after it.
pub(crate) struct Screener {
    shared: Arc<Shared>,
    stages: [Arc<Stage>; 2],
}

/// What became of a [`Task`].
#[derive(Default)]
pub(crate) struct Outcome {
    /// For each output, what it took.
    pub spent: [Spent; MAX_OUTPUTS],
    /// How many outputs the screen has settled. Unless that is all of them, the real head has run.
    pub n_settled: usize,
    has_given_up: bool,
    /// For each hidden state that was scanned, its length.
    lengths: [f32; MAX_OUTPUTS],
}

#[derive(Default)]
struct Shared {
    /// The graph that was built last: the kernel's node in it, and what the screen can switch off.
    graph: RwLock<Option<(Arc<Node>, Bypass)>>,
    run: RwLock<Option<Run>>,
    settlers: Mutex<Vec<Settler>>,
}

/// A task, and how far the threads have come with it.
struct Run {
    task: Task,
    next_chunk: AtomicUsize,
    next_row: AtomicUsize,
    outcome: Mutex<Outcome>,
}

struct Stage {
    shared: Arc<Shared>,
    scans: bool,
}

impl Screener {
    /// The tensors that [`attach`](Self::attach) creates.
    pub(crate) const N_TENSORS: usize = 2;

    pub(crate) fn new() -> Self {
        let shared = Arc::<Shared>::default();
        Self { stages: [true, false].map(|scans| Arc::new(Stage { shared: shared.clone(), scans })), shared }
    }

    /// Adds the nodes. They do nothing until [`arm`](Self::arm).
    pub(crate) fn attach<'g>(&self, form: &KernelForm, hidden: Tensor<'g>, rows: Option<Index<'g>>) {
        let (graph, [scan, settle]) = (hidden.graph(), &self.stages);
        // The hidden states take the place of the model's logits, and the bounds that of the kernel's.
        let more = form.draw_arguments(hidden);
        let shape = [form.n_tokens.next_multiple_of(BLOCK), hidden.n_rows().min(MAX_OUTPUTS)];
        let bounds = graph.custom(scan, shape, &form.arguments(hidden, rows, &more)).named("screen/bounds");
        graph.require(
            graph.custom(settle, [1, shape[1]], &form.arguments(bounds, rows, &more)).named("screen/draw"),
        );
    }

    /// Tells the nodes of the newest graph what they stand in for: a kernel that runs `ops`, and all of `bypass`.
    ///
    /// # Safety
    /// No graph runs these nodes but the one that `bypass` is from, until the next call.
    pub(crate) unsafe fn arm(&self, form: &KernelForm, ops: &[Op], bypass: Bypass) {
        let KernelForm { n_tokens, header_width, readback, .. } = *form;
        let spec = Spec { n_tokens, header_width, indexed: true, ops: ops.to_vec(), draw: Some(readback) };
        *self.shared.graph.write() = Some((form.intern(spec), bypass));
    }

    /// Forgets the graph.
    pub(crate) fn disarm(&self) {
        *self.shared.graph.write() = None;
    }

    /// Gives a task to the graph that has all of its outputs, if the batch turns out to have such a graph.
    pub(crate) fn start(&self, task: Task) {
        assert!(task.plans.len() <= MAX_OUTPUTS);
        let (next_chunk, next_row, outcome) = Default::default();
        *self.shared.run.write() = Some(Run { task, next_chunk, next_row, outcome });
    }

    /// Ends the task, if there is one.
    pub(crate) fn finish(&self) -> Option<Outcome> {
        self.shared.run.write().take().map(|run| run.outcome.into_inner())
    }
}

impl CustomOp for Stage {
    unsafe fn run(&self, node: &ggml_tensor, thread: usize, _: usize) {
        let (graph, run) = (self.shared.graph.read(), self.shared.run.read());
        let Some((kernel, bypass)) = &*graph else { return };
        // SAFETY: the node has these sources. In each stage only one thread sets the switch.
        kernel.shared.catch(|| unsafe {
            if self.scans && thread == 0 {
                bypass.skip(false);
            }
            let n_rows = Matrix::source(node, argument::RAW).shape()[1];
            match run.as_ref().filter(|run| run.task.plans.len() == n_rows) {
                Some(run) if self.scans => run.scan(&kernel.spec, node, thread),
                Some(run) if run.settle(&kernel.spec, node, &self.shared.settlers) => bypass.skip(true),
                _ => {}
            }
        });
    }
}

impl Run {
    /// Writes the bounds of the rows that need them, and the maxima of their blocks, a chunk at a time.
    ///
    /// # Safety
    /// `node` is the running first stage, and has a row for each plan.
    unsafe fn scan(&self, spec: &Spec, node: &ggml_tensor, thread: usize) {
        let Task { layer, sketch: Some(sketch), plans, .. } = &self.task else { return };
        // SAFETY: as the caller promises.
        let plan = |row: usize| &plans[unsafe { spec.input_row(node, row) }];
        let rows: SmallVec<[_; MAX_OUTPUTS]> = (0..plans.len()).filter(|&row| plan(row).scans()).collect();
        // SAFETY: the hidden states are only read.
        let (hidden, maxima) =
            unsafe { (Matrix::source(node, argument::RAW).values(), Matrix::source(node, argument::MAXIMA)) };
        let Some(queries) = sketch.queries(layer, hidden, &rows) else {
            return self.outcome.lock().has_given_up = true;
        };
        if thread == 0 {
            let lengths = &mut self.outcome.lock().lengths;
            rows.iter().enumerate().for_each(|(query, &row)| lengths[row] = queries.length(query));
        }
        let isa = Isa::widest();
        while let Some(chunk) = claim(&self.next_chunk, sketch.n_chunks()) {
            queries.scan(chunk, |b, blocks| {
                for (&row, block) in rows.iter().zip(blocks) {
                    // SAFETY: the block is in this thread's chunk.
                    let (bounds, maximum) = unsafe {
                        (
                            Matrix(node).part_mut(row, b * BLOCK..(b + 1) * BLOCK),
                            maxima.part_mut(row, b..b + 1),
                        )
                    };
                    maximum[0] = block::filter(
                        isa,
                        Some(block),
                        plan(row).allowed(b),
                        &mut bounds.as_chunks_mut().0[0],
                    );
                }
            });
        }
    }

    /// Draws rows until none is left. Returns whether this thread has settled the last of them all.
    ///
    /// # Safety
    /// `node` is the running second stage, and has a row for each plan.
    unsafe fn settle(&self, spec: &Spec, node: &ggml_tensor, settlers: &Mutex<Vec<Settler>>) -> bool {
        let (task, readback) = (&self.task, spec.draw.expect("the kernel's node draws"));
        while let Some(row) = claim(&self.next_row, task.plans.len()) {
            let length = match &*self.outcome.lock() {
                outcome if outcome.has_given_up => break,
                outcome => outcome.lengths[row],
            };
            let spare = settlers.lock().pop();
            let Some(mut settler) = spare.or_else(|| Settler::new(spec.n_tokens).ok()) else { break };
            // SAFETY: the hidden states are only read. This row of the bounds, the maxima and the tables is this
            // thread's, and no other node reads the bounds.
            let (input_row, (is_settled, spent)) = unsafe {
                let (matrix, input_row) = (|index| Matrix::source(node, index), spec.input_row(node, row));
                let output = Output {
                    task,
                    plan: &task.plans[input_row],
                    hidden: matrix(argument::RAW).values(),
                    index: row,
                    length,
                    bounds: matrix(argument::LOGITS).row_mut(row),
                    maxima: matrix(argument::MAXIMA).part_mut(row, 0..spec.n_tokens.div_ceil(BLOCK)),
                };
                let mut report = spec.report(node, row, readback);
                (input_row, settler.settle(&spec.ops, spec.inputs(node, row), output, &mut report))
            };
            settlers.lock().push(settler);
            let mut outcome = self.outcome.lock();
            outcome.spent[input_row] = spent;
            outcome.has_given_up |= !is_settled;
            outcome.n_settled += usize::from(is_settled);
            if outcome.n_settled == task.plans.len() {
                return true;
            }
        }
        false
    }
}

/// The next of `n` pieces of work that no thread has taken.
fn claim(next: &AtomicUsize, n: usize) -> Option<usize> {
    Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < n)
}
