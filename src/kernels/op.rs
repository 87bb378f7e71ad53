//! The kernels as a ggml custom op. A whole chain is one node.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ggml_sys::ggml_tensor;
use parking_lot::Mutex;

use super::program::{self, RowInputs, Step, WANTS_DISTRIBUTION, column};
use super::{BLOCK, Survivors, Workspace, scan};
use crate::graph::{Argument, Buffer, CustomOp, Index, Tensor};
use crate::{Device, Ranking, Readback, Result};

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
    n_tokens: usize,
    /// For each row, the maxima of its blocks; and then those of the model's logits, if they differ.
    pub maxima: Buffer,
    programs: Mutex<Vec<Arc<Program>>>,
    workspaces: Arc<Mutex<Vec<Workspace>>>,
}

/// Where a kernel finds its rows' values.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a, 'g> {
    pub inputs: &'a Buffer,
    pub header_width: usize,
    /// For each row of logits, its row of inputs; or they are in order.
    pub rows: Option<Index<'g>>,
}

/// The sources of a node. Only a draw has those from `RAW` on.
mod source {
    pub const LOGITS: usize = 0;
    pub const MAXIMA: usize = 1;
    pub const INPUTS: usize = 2;
    pub const ROWS: usize = 3;
    pub const RAW: usize = 4;
    pub const TOKENS: usize = 5;
    pub const LOGPROBS: usize = 6;
    pub const DISTRIBUTION: usize = 7;
}

impl Kernels {
    pub(crate) fn new(device: &Device, n_tokens: usize, n_rows_max: usize) -> Result<Self> {
        let maxima = Buffer::new(device, "maxima", [2 * n_tokens.div_ceil(BLOCK), n_rows_max])?;
        Ok(Self { n_tokens, maxima, programs: Mutex::default(), workspaces: Arc::default() })
    }

    /// The logits after `steps`, with -inf for tokens that are gone.
    pub(crate) fn logits<'g>(&self, from: Tensor<'g>, source: Source<'_, 'g>, steps: &[Step]) -> Tensor<'g> {
        self.node(from, source, steps, None, &[]).named("logits")
    }

    /// Runs `steps`, draws, and fills the tables. The result is a column of tokens.
    pub(crate) fn draw<'g>(
        &self,
        from: Tensor<'g>,
        raw: Tensor<'g>,
        source: Source<'_, 'g>,
        steps: &[Step],
        tables: &Tables,
    ) -> Tensor<'g> {
        // A table that the layout lacks is never touched, so any other can stand in its place.
        let [logprobs, distribution] = [&tables.logprobs, &tables.distribution]
            .map(|table| Argument::Buffer(table.as_ref().unwrap_or(&tables.tokens)));
        let more = [Argument::Tensor(raw), Argument::Buffer(&tables.tokens), logprobs, distribution];
        self.node(from, source, steps, Some(tables.readback), &more).named("draw")
    }

    fn node<'g>(
        &self,
        from: Tensor<'g>,
        Source { inputs, header_width, rows }: Source<'_, 'g>,
        steps: &[Step],
        draw: Option<Readback>,
        more: &[Argument<'_, 'g>],
    ) -> Tensor<'g> {
        let (n_tokens, n_rows) = (self.n_tokens, from.n_rows());
        assert!(from.width() >= n_tokens && n_rows <= self.maxima.shape()[1]);
        let program = self.program(Spec {
            n_tokens,
            header_width,
            indexed: rows.is_some(),
            steps: steps.to_vec(),
            draw,
        });
        let inputs = Argument::Buffer(inputs);
        let rows = rows.map_or(inputs, Argument::Index);
        let arguments =
            [&[Argument::Tensor(from), Argument::Buffer(&self.maxima), inputs, rows], more].concat();
        let width = if draw.is_some() { 1 } else { n_tokens };
        from.graph().custom(&program, [width, n_rows], &arguments)
    }

    fn program(&self, spec: Spec) -> Arc<Program> {
        let mut programs = self.programs.lock();
        programs.iter().find(|program| program.spec == spec).cloned().unwrap_or_else(|| {
            let scanned = (0..self.maxima.shape()[1]).map(|_| AtomicUsize::new(0)).collect();
            programs.push(Arc::new(Program { spec, scanned, workspaces: self.workspaces.clone() }));
            programs[programs.len() - 1].clone()
        })
    }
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
    /// For each row that threads share, the blocks scanned so far. Between runs it is 0.
    scanned: Box<[AtomicUsize]>,
    workspaces: Arc<Mutex<Vec<Workspace>>>,
}

impl CustomOp for Program {
    /// The threads share the blocks of all rows evenly. Whichever scans the last of a row's blocks goes
    /// on to run its steps, so no thread waits, and a row is still in the cache when it is read again.
    unsafe fn run(&self, node: &ggml_tensor, thread: usize, n_threads: usize) {
        let (n_tokens, n_rows) = (self.spec.n_tokens, Matrix(node).shape()[1]);
        let n_blocks = n_tokens.div_ceil(BLOCK);
        // SAFETY: the logits are a source of the node.
        let logits = unsafe { Matrix::source(node, source::LOGITS) };
        // A lone row that the host has just written is in the first thread's cache, and reading it
        // there takes less time than moving a share of it to another core.
        let sharers = if n_rows == 1 && !logits.is_computed() { 1 } else { n_threads };
        let [mut next, end] =
            [thread, thread + 1].map(|thread| n_blocks * n_rows * thread.min(sharers) / sharers);
        let mut workspace = None;
        while next < end {
            let (row, first) = (next / n_blocks, next % n_blocks);
            let last = n_blocks.min(first + end - next);
            next += last - first;
            // SAFETY: the logits are only read, and the threads' shares of the blocks are disjoint.
            unsafe {
                let logits = &logits.row(row)[..n_tokens.min(last * BLOCK)];
                scan(
                    &logits[first * BLOCK..],
                    Matrix::source(node, source::MAXIMA).part_mut(row, first..last),
                );
            }
            if last - first < n_blocks {
                if self.scanned[row].fetch_add(last - first, Ordering::AcqRel) + last - first < n_blocks {
                    continue;
                }
                self.scanned[row].store(0, Ordering::Relaxed);
            }
            let workspace = workspace.get_or_insert_with(|| {
                let spare = self.workspaces.lock().pop();
                spare.unwrap_or_else(|| Workspace::new(n_tokens))
            });
            // SAFETY: the node is ours, and every other thread is done with this row.
            let run = || unsafe { self.spec.run_row(node, row, workspace) };
            // A panic must not unwind into ggml. The row's token stays -1, so the row fails.
            drop(catch_unwind(AssertUnwindSafe(run)));
        }
        if let Some(workspace) = workspace {
            self.workspaces.lock().push(workspace);
        }
    }
}

impl Spec {
    /// # Safety
    /// `node` is running with the sources that [`Kernels`] gave it, and `row` is scanned and is this
    /// thread's.
    unsafe fn run_row(&self, node: &ggml_tensor, row: usize, workspace: &mut Workspace) {
        // SAFETY: logits, inputs and row indices are only read. Rows of logits have distinct rows of
        // inputs, so each has its own row of the result, of the maxima and of each table.
        unsafe {
            let matrix = |index| Matrix::source(node, index);
            let logits = &matrix(source::LOGITS).row(row)[..self.n_tokens];
            let (maxima, spare) =
                matrix(source::MAXIMA).row_mut(row).split_at_mut(logits.len().div_ceil(BLOCK));
            let out = Matrix(node).row_mut(row);
            out[0] = -1.0;
            let input_row =
                if self.indexed { matrix(source::ROWS).values::<i32>()[row] as usize } else { row };
            let all: &[f32] = matrix(source::INPUTS).values();
            let inputs =
                RowInputs { header: &all[input_row * self.header_width..][..self.header_width], all };
            let Some(readback) = self.draw else {
                let mut survivors = workspace.row(logits, maxima);
                program::run(&self.steps, inputs, &mut survivors, self.n_tokens);
                return survivors.logits(out);
            };
            let raw = &matrix(source::RAW).row(row)[..self.n_tokens];
            let raw_maxima = if readback.get_top(Ranking::Raw).is_some() && !std::ptr::eq(raw, logits) {
                scan(raw, spare);
                spare
            } else {
                &*maxima
            };
            let slot = all[column::SLOT] as usize + input_row;
            let report = Report {
                token: matrix(source::TOKENS).row_mut(slot),
                logprobs: if readback.has_tops() { matrix(source::LOGPROBS).row_mut(slot) } else { &mut [] },
                distribution: readback
                    .get_distribution()
                    .then(|| matrix(source::DISTRIBUTION).row_mut(input_row)),
            };
            out[0] = self.draw(readback, inputs, [(logits, maxima), (raw, raw_maxima)], workspace, report);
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
