//! The screen as two nodes, which run before the output layer.
//!
//! The first node, *scan*, writes a bound on every logit. The second, *settle*, draws from those bounds. If that
//! settles every output, it switches off the output layer and the kernel's own node. Otherwise they run as if there
//! were no screen.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ggml_sys::ggml_tensor;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use super::{KernelForm, KernelNode, Matrix, NodeSpec, argument};
use crate::graph::{Bypass, CustomOp, Index, Tensor};
use crate::lower::cpu::BLOCK;
use crate::lower::cpu::block::{self, Bitmap};
use crate::lower::cpu::screen::{Attempt, Ending, MAX_OUTPUTS, Output, Plan, ScreenWorker, Spent, Task};
use crate::lower::cpu::simd::Isa;
use crate::program::Op;

/// The largest value that an adapter may add to a logit. A larger one, or a NaN, makes the real head take over.
const MAX_TERM: f32 = 1e15;

/// The screen's nodes for one context. They get a [`Task`] before a batch, and report their [`Attempt`]s after it.
pub(crate) struct Screener {
    shared: Arc<ScreenShared>,
    scan: Arc<ScreenStage>,
    settle: Arc<ScreenStage>,
}

#[derive(Default)]
struct ScreenShared {
    /// The graph that was built last: the kernel's node in it, and what the screen can switch off.
    graph: RwLock<Option<(Arc<KernelNode>, Bypass)>>,
    run: RwLock<Option<RunningTask>>,
    workers: Mutex<Vec<ScreenWorker>>,
}

/// A task, and how far the threads have come with it.
struct RunningTask {
    task: Task,
    next_chunk: AtomicUsize,
    next_row: AtomicUsize,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// One attempt for each pass so far. The last belongs to the running pass, as do the fields below.
    attempts: Vec<Attempt>,
    /// The Euclidean length of each hidden state that was scanned.
    lengths: [f32; MAX_OUTPUTS],
    n_settled: usize,
    has_given_up: bool,
}

/// A value for each output of a pass.
type PerOutput<T> = SmallVec<[T; MAX_OUTPUTS]>;

/// The custom op of one of the two nodes.
struct ScreenStage {
    shared: Arc<ScreenShared>,
    /// Whether this is the scan node, and not the settle node.
    scans: bool,
}

impl Screener {
    /// The number of tensors that [`attach`](Self::attach) creates.
    pub(crate) const N_TENSORS: usize = 2;

    pub(crate) fn new() -> Self {
        let shared = Arc::<ScreenShared>::default();
        let stage = |scans| Arc::new(ScreenStage { shared: shared.clone(), scans });
        let (scan, settle) = (stage(true), stage(false));
        Self { shared, scan, settle }
    }

    /// Adds the nodes. They do nothing until [`arm`](Self::arm).
    pub(crate) fn attach<'g>(&self, form: &KernelForm, hidden: Tensor<'g>, rows: Option<Index<'g>>) {
        let (graph, Self { scan, settle, .. }) = (hidden.graph(), self);
        // Both nodes take the kernel's arguments. The hidden states stand in for the model's logits, and in the second
        // node the bounds stand in for the kernel's input.
        let more = form.draw_arguments(hidden);
        let shape = [form.n_tokens.next_multiple_of(BLOCK), hidden.n_rows().min(MAX_OUTPUTS)];
        let bounds = graph.custom(scan, shape, &form.arguments(hidden, rows, &more)).named("screen/bounds");
        graph.require(
            graph.custom(settle, [1, shape[1]], &form.arguments(bounds, rows, &more)).named("screen/draw"),
        );
    }

    /// Tells the nodes of the newest graph what they replace: a kernel node that runs `ops`, and the nodes in `bypass`.
    ///
    /// # Safety
    /// Until the next call, the only graph that runs these nodes is the one that `bypass` is from.
    pub(crate) unsafe fn arm(&self, form: &KernelForm, ops: &[Op], bypass: Bypass) {
        let KernelForm { n_tokens, header_width, readback, .. } = *form;
        let spec =
            NodeSpec { n_tokens, header_width, indexed: true, ops: ops.to_vec(), draw: Some(readback) };
        *self.shared.graph.write() = Some((form.intern(spec), bypass));
    }

    /// Forgets the graph.
    pub(crate) fn disarm(&self) {
        *self.shared.graph.write() = None;
    }

    /// Gives a task to the passes of the coming batch.
    pub(crate) fn start(&self, task: Task) {
        *self.shared.run.write() = Some(RunningTask {
            task,
            next_chunk: AtomicUsize::new(0),
            next_row: AtomicUsize::new(0),
            progress: Mutex::default(),
        });
    }

    /// Ends the task, if there is one, and returns an attempt for each pass that had plans for all of its outputs.
    pub(crate) fn finish(&self) -> Vec<Attempt> {
        self.shared.run.write().take().map_or_else(Vec::new, |run| run.progress.into_inner().attempts)
    }
}

impl CustomOp for ScreenStage {
    unsafe fn run(&self, node: &ggml_tensor, thread: usize, _: usize) {
        let (graph, run) = (self.shared.graph.read(), self.shared.run.read());
        let Some((kernel, bypass)) = &*graph else { return };
        // SAFETY: this is the stage's node, and it is running. In each stage only one thread sets the switch.
        kernel.shared.catch(|| unsafe {
            if self.scans && thread == 0 {
                bypass.skip(false);
            }
            let Some(run) = &*run else { return };
            let Some(plans) = run.admit(&kernel.spec, node, self.scans && thread == 0) else { return };
            // Each stage resets the counter that the other stage uses.
            if self.scans {
                run.next_row.store(0, Ordering::Relaxed);
                run.scan(&plans, node, bypass, thread);
            } else {
                run.next_chunk.store(0, Ordering::Relaxed);
                if run.settle(&plans, &kernel.spec, node, bypass, &self.shared.workers) {
                    bypass.skip(true);
                }
            }
        });
    }
}

impl RunningTask {
    /// The plans of the pass's outputs, if the screen can serve them all. Every thread calls this in both stages, and
    /// exactly one call for each pass sets `records`, which adds the pass's [`Attempt`].
    ///
    /// # Safety
    /// `node` is a running stage.
    unsafe fn admit(&self, spec: &NodeSpec, node: &ggml_tensor, records: bool) -> Option<PerOutput<&Plan>> {
        // SAFETY: as the caller promises.
        let n_outputs = unsafe { Matrix::source(node, argument::RAW) }.shape()[1];
        let is_bit_equal = *self.task.is_bit_equal.get(n_outputs)?;
        // SAFETY: as above.
        let rows = (0..n_outputs).map(|row| unsafe { spec.input_row(node, row) });
        let plans: PerOutput<_> =
            rows.clone().map(|row| self.task.plans[row].as_ref()).collect::<Option<_>>()?;
        let scans = plans.iter().any(|plan| plan.scans());
        let is_prepared = is_bit_equal && (self.task.sketch.is_some() || !scans);
        if records {
            let outputs = rows.map(|row| (row, Spent::default())).collect();
            let ending = if is_prepared { Ending::GaveUp } else { Ending::Unprepared };
            let mut progress = self.progress.lock();
            progress.attempts.push(Attempt { outputs, scans, ending });
            (progress.n_settled, progress.has_given_up) = (0, false);
        }
        is_prepared.then_some(plans)
    }

    /// Writes the bounds of the rows that need them, and the maxima of their blocks, a chunk at a time.
    ///
    /// # Safety
    /// `node` is the running first stage, and has a row for each plan.
    unsafe fn scan(&self, plans: &[&Plan], node: &ggml_tensor, bypass: &Bypass, thread: usize) {
        let rows: PerOutput<_> = (0..plans.len()).filter(|&row| plans[row].scans()).collect();
        let Some(sketch) = self.task.sketch.as_ref().filter(|_| !rows.is_empty()) else { return };
        // SAFETY: the hidden states are only read.
        let (hidden, maxima) =
            unsafe { (Matrix::source(node, argument::RAW).values(), Matrix::source(node, argument::MAXIMA)) };
        let queries = sketch.queries(&self.task.layer, hidden, &rows);
        if thread == 0 {
            let mut progress = self.progress.lock();
            match &queries {
                Some(queries) => {
                    (0..).zip(&rows).for_each(|(query, &row)| progress.lengths[row] = queries.length(query))
                }
                None => progress.has_given_up = true,
            }
        }
        let Some(queries) = queries else { return };
        // SAFETY: the stage is running.
        let terms: PerOutput<_> = rows.iter().map(|&row| unsafe { bypass.terms(row) }).collect();
        let isa = Isa::widest();
        while let Some(chunk) = claim(&self.next_chunk, sketch.n_chunks()) {
            let tokens = sketch.chunk_tokens(chunk);
            let blocks = tokens.start / BLOCK..tokens.end / BLOCK;
            // SAFETY: the chunk is this thread's, and the rows are distinct.
            let part = |&row: &usize| unsafe { Matrix(node).part_mut(row, tokens.clone()) };
            let mut bounds: PerOutput<_> = rows.iter().map(part).collect();
            queries.scan(chunk, &terms, &mut bounds);
            let is_tame = |term: &&[f32]| {
                term.iter().take(tokens.end).skip(tokens.start).all(|value| value.abs() < MAX_TERM)
            };
            if !terms.iter().flatten().all(is_tame) {
                self.progress.lock().has_given_up = true;
            }
            for (&row, bounds) in rows.iter().zip(bounds) {
                // SAFETY: as above.
                let maxima = unsafe { maxima.part_mut(row, blocks.clone()) };
                for ((b, block), maximum) in blocks.clone().zip(bounds.as_chunks_mut().0).zip(maxima) {
                    match plans[row].allowed(b) {
                        Bitmap::ALL => block::scan(isa, block, slice::from_mut(maximum)),
                        allowed => *maximum = block::filter(isa, None, allowed, block),
                    }
                }
            }
        }
    }

    /// Claims and draws rows until none is left. Returns true on the thread that settles the pass's last output.
    ///
    /// # Safety
    /// `node` is the running second stage, and has a row for each plan.
    unsafe fn settle(
        &self,
        plans: &[&Plan],
        spec: &NodeSpec,
        node: &ggml_tensor,
        bypass: &Bypass,
        workers: &Mutex<Vec<ScreenWorker>>,
    ) -> bool {
        let (task, readback) = (&self.task, spec.draw.expect("the kernel's node draws"));
        while let Some(row) = claim(&self.next_row, plans.len()) {
            let length = match &*self.progress.lock() {
                progress if progress.has_given_up => break,
                progress => progress.lengths[row],
            };
            let spare = workers.lock().pop();
            let Some(mut worker) = spare.or_else(|| ScreenWorker::new(spec.n_tokens).ok()) else { break };
            // SAFETY: the hidden states are only read. This row of the bounds, the maxima and the tables is this
            // thread's, and no other node reads the bounds.
            let (is_settled, spent) = unsafe {
                let matrix = |index| Matrix::source(node, index);
                let output = Output {
                    task,
                    plan: plans[row],
                    hidden: matrix(argument::RAW).values(),
                    index: row,
                    length,
                    terms: bypass.terms(row),
                    bounds: matrix(argument::LOGITS).row_mut(row),
                    maxima: matrix(argument::MAXIMA).part_mut(row, 0..spec.n_tokens.div_ceil(BLOCK)),
                };
                let mut report = spec.report(node, row, readback);
                worker.settle(&spec.ops, spec.inputs(node, row), output, &mut report)
            };
            workers.lock().push(worker);
            let Progress { attempts, n_settled, has_given_up, .. } = &mut *self.progress.lock();
            let attempt = attempts.last_mut().expect("the first stage has recorded the pass");
            attempt.outputs[row].1 = spent;
            *has_given_up |= !is_settled;
            *n_settled += usize::from(is_settled);
            if *n_settled == plans.len() {
                attempt.ending = Ending::Settled;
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
