//! The kernels as ggml custom ops. A whole chain is two nodes: one finds each block's maximum with
//! all threads, and one runs the steps and the draw, a row to a thread.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::Arc;

use ggml_sys::ggml_tensor;
use parking_lot::Mutex;

use super::program::{self, RowInputs, Step, WANTS_DISTRIBUTION, column};
use super::{BLOCK, Survivors, Workspace, scan};
use crate::graph::{Argument, Buffer, CustomOp, Index, Tensor};
use crate::{Ranking, Readback};

/// The tables that a draw fills.
pub(crate) struct Tables {
    /// For each slot the token, or -1; and with a stateful sampler, a log-probability for it.
    pub tokens: Buffer,
    /// For each slot, the sections of [`Readback::sections`].
    pub logprobs: Option<Buffer>,
    /// For each row, the distribution.
    pub distribution: Option<Buffer>,
    pub readback: Readback,
}

/// What the ops of one head share. It outlives every graph that points to them.
pub(crate) struct Kernels {
    scan: Arc<Scan>,
    programs: Mutex<Vec<Arc<Program>>>,
    workspaces: Arc<Mutex<Vec<Workspace>>>,
}

/// Logits with the maxima of their blocks.
#[derive(Clone, Copy)]
pub(crate) struct Scanned<'g> {
    logits: Tensor<'g>,
    maxima: Tensor<'g>,
}

/// Where a kernel finds its rows' values.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a, 'g> {
    pub inputs: &'a Buffer,
    pub header_width: usize,
    /// For each row of logits, its row of inputs; or they are in order.
    pub rows: Option<Index<'g>>,
}

impl Kernels {
    pub(crate) fn new(n_tokens: usize) -> Self {
        Self { scan: Arc::new(Scan { n_tokens }), programs: Mutex::default(), workspaces: Arc::default() }
    }

    pub(crate) fn scan<'g>(&self, logits: Tensor<'g>) -> Scanned<'g> {
        assert!(logits.width() >= self.scan.n_tokens);
        let shape = [self.scan.n_tokens.div_ceil(BLOCK), logits.n_rows()];
        let maxima = logits.graph().custom(&self.scan, shape, &[Argument::Tensor(logits)]).named("scan");
        Scanned { logits, maxima }
    }

    /// The logits after `steps`, with -inf for tokens that are gone.
    pub(crate) fn logits<'g>(&self, from: Scanned<'g>, source: Source<'_, 'g>, steps: &[Step]) -> Tensor<'g> {
        let (program, shape) =
            (self.program(source, steps, None), [self.scan.n_tokens, from.logits.n_rows()]);
        from.logits.graph().custom(&program, shape, &arguments(from, source)).named("logits")
    }

    /// Runs `steps`, draws, and fills the tables. The result is a column of tokens.
    pub(crate) fn draw<'g>(
        &self,
        from: Scanned<'g>,
        raw: Scanned<'g>,
        source: Source<'_, 'g>,
        steps: &[Step],
        tables: &Tables,
    ) -> Tensor<'g> {
        let mut arguments = arguments(from, source).to_vec();
        arguments.extend([raw.logits, raw.maxima].map(Argument::Tensor));
        // A table that the layout lacks is never touched, so any other can stand in its place.
        let others =
            [&tables.logprobs, &tables.distribution].map(|table| table.as_ref().unwrap_or(&tables.tokens));
        arguments.extend([&tables.tokens, others[0], others[1]].map(Argument::Buffer));
        let program = self.program(source, steps, Some(tables.readback));
        from.logits.graph().custom(&program, [1, from.logits.n_rows()], &arguments).named("draw")
    }

    fn program(&self, source: Source<'_, '_>, steps: &[Step], draw: Option<Readback>) -> Arc<Program> {
        let (n_tokens, header_width, indexed) =
            (self.scan.n_tokens, source.header_width, source.rows.is_some());
        let spec = Spec { n_tokens, header_width, indexed, steps: steps.to_vec(), draw };
        let mut programs = self.programs.lock();
        programs.iter().find(|program| program.spec == spec).cloned().unwrap_or_else(|| {
            programs.push(Arc::new(Program { spec, workspaces: self.workspaces.clone() }));
            programs[programs.len() - 1].clone()
        })
    }
}

fn arguments<'a, 'g>(from: Scanned<'g>, source: Source<'a, 'g>) -> [Argument<'a, 'g>; 4] {
    let inputs = Argument::Buffer(source.inputs);
    [
        Argument::Tensor(from.logits),
        Argument::Tensor(from.maxima),
        inputs,
        source.rows.map_or(inputs, Argument::Index),
    ]
}

/// A contiguous matrix of four-byte values in host memory.
#[derive(Clone, Copy)]
struct Matrix<'a>(&'a ggml_tensor);

impl<'a> Matrix<'a> {
    /// # Safety
    /// The node has this source, and is running.
    unsafe fn source(node: &'a ggml_tensor, index: usize) -> Self {
        // SAFETY: as the caller promises.
        Self(unsafe { &*node.src[index] })
    }

    fn shape(self) -> [usize; 2] {
        [self.0.ne[0] as usize, self.0.ne[1] as usize]
    }

    /// Whether a node of the graph wrote the values.
    fn is_computed(self) -> bool {
        // SAFETY: a view's base outlives it.
        unsafe { self.0.view_src.as_ref() }.unwrap_or(self.0).op != ggml_sys::GGML_OP_NONE
    }

    /// # Safety
    /// No thread writes to the matrix while the node runs.
    unsafe fn values<T>(self) -> &'a [T] {
        // SAFETY: the data has this many values, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.0.data.cast(), self.shape().iter().product()) }
    }

    /// # Safety
    /// As [`values`](Self::values).
    unsafe fn row(self, row: usize) -> &'a [f32] {
        // SAFETY: as the caller promises.
        unsafe { &self.values()[row * self.shape()[0]..][..self.shape()[0]] }
    }

    /// # Safety
    /// Nothing else refers to this part of the matrix while the result lives.
    unsafe fn part_mut(self, row: usize, columns: std::ops::Range<usize>) -> &'a mut [f32] {
        let [width, n_rows] = self.shape();
        assert!(row < n_rows && columns.end <= width);
        // SAFETY: the part is in bounds, and the caller rules out other references.
        unsafe {
            slice::from_raw_parts_mut(
                self.0.data.cast::<f32>().add(row * width + columns.start),
                columns.len(),
            )
        }
    }

    /// # Safety
    /// As [`part_mut`](Self::part_mut).
    unsafe fn row_mut(self, row: usize) -> &'a mut [f32] {
        // SAFETY: as the caller promises.
        unsafe { self.part_mut(row, 0..self.shape()[0]) }
    }
}

struct Scan {
    n_tokens: usize,
}

impl CustomOp for Scan {
    unsafe fn run(&self, node: &ggml_tensor, thread: usize, n_threads: usize) {
        let [n_blocks, n_rows] = Matrix(node).shape();
        // SAFETY: the logits are the node's first source.
        let logits = unsafe { Matrix::source(node, 0) };
        // A lone row that the host has just written is in the first thread's cache, and reading it
        // there takes less time than moving a share of it to another core.
        let sharers = if n_rows == 1 && !logits.is_computed() { 1 } else { n_threads };
        let share = |thread: usize| n_blocks * n_rows * thread.min(sharers) / sharers;
        let (mut next, end) = (share(thread), share(thread + 1));
        while next < end {
            let (row, first) = (next / n_blocks, next % n_blocks);
            let last = n_blocks.min(first + end - next);
            // SAFETY: the logits are only read, and the threads' shares of the blocks are disjoint.
            let (logits, maxima) = unsafe { (logits.row(row), Matrix(node).part_mut(row, first..last)) };
            scan(&logits[first * BLOCK..self.n_tokens.min(last * BLOCK)], maxima);
            next += last - first;
        }
    }
}

#[derive(PartialEq)]
struct Spec {
    n_tokens: usize,
    header_width: usize,
    indexed: bool,
    steps: Vec<Step>,
    /// What a draw reports. Without one, the node's result is the logits after the steps.
    draw: Option<Readback>,
}

struct Program {
    spec: Spec,
    workspaces: Arc<Mutex<Vec<Workspace>>>,
}

impl CustomOp for Program {
    unsafe fn run(&self, node: &ggml_tensor, thread: usize, n_threads: usize) {
        let share = |thread: usize| (Matrix(node).shape()[1] * thread).div_ceil(n_threads);
        let rows = share(thread)..share(thread + 1);
        if rows.is_empty() {
            return;
        }
        let spare = self.workspaces.lock().pop();
        let mut workspace = spare.unwrap_or_else(|| Workspace::new(self.spec.n_tokens));
        for row in rows {
            // SAFETY: the node is ours, and no other thread has this row.
            let run = || unsafe { self.spec.run_row(node, row, &mut workspace) };
            // A panic must not unwind into ggml. The row's token stays -1, so the row fails.
            drop(catch_unwind(AssertUnwindSafe(run)));
        }
        self.workspaces.lock().push(workspace);
    }
}

impl Spec {
    /// # Safety
    /// `node` is running with the sources that [`Kernels`] gave it, and `row` is this thread's.
    unsafe fn run_row(&self, node: &ggml_tensor, row: usize, workspace: &mut Workspace) {
        // SAFETY: sources 0 to 5 are only read. Rows of logits have distinct rows of inputs, so each
        // has its own row of the result and of each table.
        unsafe {
            let source = |index| Matrix::source(node, index);
            let scanned = |index| (&source(index).row(row)[..self.n_tokens], source(index + 1).row(row));
            let out = Matrix(node).row_mut(row);
            out[0] = -1.0;
            let input_row = if self.indexed { source(3).values::<i32>()[row] as usize } else { row };
            let all: &[f32] = source(2).values();
            let inputs =
                RowInputs { header: &all[input_row * self.header_width..][..self.header_width], all };
            let Some(readback) = self.draw else {
                let (logits, maxima) = scanned(0);
                let mut survivors = workspace.row(logits, maxima);
                program::run(&self.steps, inputs, &mut survivors, self.n_tokens);
                return survivors.logits(out);
            };
            let slot = all[column::SLOT] as usize + input_row;
            let report = Report {
                token: source(6).row_mut(slot),
                logprobs: if readback.has_tops() { source(7).row_mut(slot) } else { &mut [] },
                distribution: readback.get_distribution().then(|| source(8).row_mut(input_row)),
            };
            out[0] = self.draw(readback, inputs, [scanned(0), scanned(4)], workspace, report);
        }
    }

    fn draw(
        &self,
        readback: Readback,
        inputs: RowInputs<'_>,
        [from, raw]: [(&[f32], &[f32]); 2],
        workspace: &mut Workspace,
        report: Report<'_>,
    ) -> f32 {
        report.token[0] = -1.0;
        let wants = inputs.header[column::WANTS] as u32;
        let wanted = || readback.sections().filter(|&(ranking, ..)| wants & 1 << ranking as u32 != 0);
        let top = |survivors: &mut Survivors<'_>, key, section: &mut [f32]| {
            let (ids, logprobs) = {
                let n = section.len() / 2;
                section[1..].split_at_mut(n)
            };
            if !ids.is_empty() {
                survivors.top(key, ids, logprobs);
            }
        };

        let raw_normalizer = wanted().find(|section| section.0 == Ranking::Raw).map(|(.., columns)| {
            let mut survivors = workspace.row(raw.0, raw.1);
            top(&mut survivors, None, &mut report.logprobs[columns]);
            survivors.log_normalizer()
        });
        let mut survivors = workspace.row(from.0, from.1);
        let draw = program::run(&self.steps, inputs, &mut survivors, self.n_tokens);
        let Some(token) = survivors.draw(draw.key) else { return -1.0 };

        for (ranking, _, columns) in wanted() {
            let section = &mut report.logprobs[columns];
            section[0] = match raw_normalizer.filter(|_| ranking == Ranking::Raw) {
                Some(normalizer) => normalizer.logprob(raw.0[token as usize]),
                None => {
                    top(&mut survivors, draw.key.filter(|_| ranking == Ranking::Drawn), section);
                    survivors.logprob(token)
                }
            };
        }
        if let Some(distribution) = report.distribution.filter(|_| wants & WANTS_DISTRIBUTION != 0) {
            survivors.probabilities(distribution);
        }
        if let Some(feedback) = report.token.get_mut(1).filter(|_| wants & program::WANTS_FEEDBACK != 0) {
            *feedback = if draw.adaptive {
                survivors.logprob_before_adaptive(token)
            } else {
                survivors.logprob(token)
            };
        }
        report.token[0] = token as f32;
        token as f32
    }
}

/// One row's share of the [`Tables`].
struct Report<'a> {
    token: &'a mut [f32],
    logprobs: &'a mut [f32],
    distribution: Option<&'a mut [f32]>,
}
