//! The kernel as a ggml custom op. A whole chain is one node.

#![allow(unsafe_code)]

mod matrix;
#[cfg(feature = "llama")]
mod screen;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ggml_sys::ggml_tensor;
use matrix::Matrix;
use parking_lot::Mutex;
#[cfg(feature = "llama")]
pub(crate) use screen::Screener;

use super::kernel::{self, Report};
use super::source::{Known, Plain, Scanned};
use super::{BLOCK, Workspace, scan};
use crate::error::panic_message;
use crate::graph::{Argument, Buffer, CustomOp, Index, Tensor};
use crate::lower::tables::Tables;
use crate::program::inputs::{LIST_BLOCK, RowInputs, Staging, Wants, column};
use crate::program::{HeadParams, Op, Program};
use crate::{Device, Error, Readback, Result};

/// The kernel form's buffers and custom ops, for one head. It outlives every graph that points to them.
pub(crate) struct KernelForm {
    n_tokens: usize,
    header_width: usize,
    readback: Readback,
    inputs: Buffer,
    /// For each row, the block maxima of the node's input, then room for those of the model's logits if they differ.
    maxima: Buffer,
    pub tables: Tables,
    nodes: Mutex<Vec<Arc<KernelNode>>>,
    shared: Arc<KernelShared>,
}

/// What all nodes of one head share while they run.
#[derive(Default)]
struct KernelShared {
    workspaces: Mutex<Vec<Workspace>>,
    /// The message of the first panic since the last check. A panic is caught, since it must not unwind into ggml.
    panic: Mutex<Option<String>>,
}

impl KernelShared {
    fn catch(&self, work: impl FnOnce()) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(work)) {
            self.panic.lock().get_or_insert_with(|| panic_message(&*payload));
        }
    }
}

/// The indices of a node's arguments. Only a node that draws has those from `RAW` on.
mod argument {
    pub const LOGITS: usize = 0;
    pub const MAXIMA: usize = 1;
    pub const INPUTS: usize = 2;
    pub const ROWS: usize = 3;
    pub const RAW: usize = 4;
    pub const TOKENS: usize = 5;
    pub const LOGPROBS: usize = 6;
    pub const DISTRIBUTION: usize = 7;
}

impl KernelForm {
    pub(crate) fn new(device: &Device, program: &Program, params: &HeadParams) -> Result<Self> {
        let (n_tokens, n_rows_max) = (program.n_tokens, params.n_rows_max);
        Ok(Self {
            n_tokens,
            header_width: program.header_width(),
            readback: program.readback,
            inputs: Buffer::new(device, "inputs", [LIST_BLOCK, Staging::n_blocks(program, n_rows_max)])?,
            maxima: Buffer::new(device, "maxima", [2 * n_tokens.div_ceil(BLOCK), n_rows_max])?,
            tables: Tables::new(device, program, params)?,
            nodes: Mutex::default(),
            shared: Arc::default(),
        })
    }

    pub(crate) fn n_bytes(&self) -> usize {
        self.inputs.n_bytes() + self.maxima.n_bytes() + self.tables.n_bytes()
    }

    /// The kernel reads the inputs just as they were staged. Returns the bytes written.
    pub(crate) fn upload(&self, staging: &Staging) -> Result<usize> {
        self.inputs.write(0, staging.data())?;
        Ok(size_of_val(staging.data()))
    }

    /// Fails if a node has panicked since the last call, which leaves old values in the tables.
    pub(crate) fn check(&self) -> Result<()> {
        let Some(message) = self.shared.panic.lock().take() else { return Ok(()) };
        // The thread that panicked left its share of the work unfinished, so the counters need a reset.
        for node in self.nodes.lock().iter() {
            node.scanned.iter().chain([&node.claims]).for_each(|count| count.store(0, Ordering::Relaxed));
        }
        Err(Error::Backend(format!("the sampling kernel panicked: {message}")))
    }

    /// The header of each row of logits. Here and below, `rows` maps each row of logits to its row of inputs.
    pub(crate) fn header<'g>(&self, logits: Tensor<'g>, rows: Option<Index<'g>>) -> Tensor<'g> {
        let (graph, shape) = (logits.graph(), [self.header_width, self.maxima.shape()[1]]);
        // A sampler that takes tensors adds a kernel node while the graph is sealed, so register its buffer first.
        graph.admit(&self.maxima);
        graph.scope("inputs", || graph.load_rows(&self.inputs, 0, shape, logits.n_rows(), rows))
    }

    /// The logits after `ops`, with -inf for tokens that are gone.
    pub(crate) fn logits<'g>(&self, from: Tensor<'g>, rows: Option<Index<'g>>, ops: &[Op]) -> Tensor<'g> {
        self.node(from, rows, ops, None, &[]).named("logits")
    }

    /// Runs `ops`, draws, and fills the tables. The result is a column of tokens.
    pub(crate) fn draw<'g>(
        &self,
        from: Tensor<'g>,
        raw: Tensor<'g>,
        rows: Option<Index<'g>>,
        ops: &[Op],
    ) -> Tensor<'g> {
        self.node(from, rows, ops, Some(self.readback), &self.draw_arguments(raw)).named("draw")
    }

    /// The arguments from [`argument::RAW`] on.
    fn draw_arguments<'g>(&self, raw: Tensor<'g>) -> [Argument<'_, 'g>; 4] {
        let Tables { tokens, logprobs, distribution } = &self.tables;
        // A table that the layout lacks is never touched, so any other can stand in its place.
        let [logprobs, distribution] =
            [logprobs, distribution].map(|table| Argument::Buffer(table.as_ref().unwrap_or(tokens)));
        [Argument::Tensor(raw), Argument::Buffer(tokens), logprobs, distribution]
    }

    /// All of a node's arguments.
    fn arguments<'a, 'g>(
        &'a self,
        from: Tensor<'g>,
        rows: Option<Index<'g>>,
        more: &[Argument<'a, 'g>],
    ) -> Vec<Argument<'a, 'g>> {
        let inputs = Argument::Buffer(&self.inputs);
        let rows = rows.map_or(inputs, Argument::Index);
        [&[Argument::Tensor(from), Argument::Buffer(&self.maxima), inputs, rows], more].concat()
    }

    /// Adds a node that runs `ops` on the logits `from`, and then draws if `draw` is given.
    fn node<'g>(
        &self,
        from: Tensor<'g>,
        rows: Option<Index<'g>>,
        ops: &[Op],
        draw: Option<Readback>,
        more: &[Argument<'_, 'g>],
    ) -> Tensor<'g> {
        let (n_tokens, header_width, n_rows) = (self.n_tokens, self.header_width, from.n_rows());
        assert!(from.width() >= n_tokens && n_rows <= self.maxima.shape()[1]);
        let node = self.intern(NodeSpec {
            n_tokens,
            header_width,
            indexed: rows.is_some(),
            ops: ops.to_vec(),
            draw,
        });
        let width = if draw.is_some() { 1 } else { n_tokens };
        from.graph().custom(&node, [width, n_rows], &self.arguments(from, rows, more))
    }

    /// The shared op for `spec`. The form keeps it alive, because a host's graph holds only a raw pointer to it.
    fn intern(&self, spec: NodeSpec) -> Arc<KernelNode> {
        let mut nodes = self.nodes.lock();
        if let Some(node) = nodes.iter().find(|node| node.spec == spec) {
            return node.clone();
        }
        let scanned = (0..self.maxima.shape()[1]).map(|_| AtomicUsize::new(0)).collect();
        let node =
            Arc::new(KernelNode { spec, scanned, claims: AtomicUsize::new(0), shared: self.shared.clone() });
        nodes.push(node.clone());
        node
    }
}

/// What one kernel node computes.
#[derive(PartialEq)]
struct NodeSpec {
    n_tokens: usize,
    header_width: usize,
    indexed: bool,
    ops: Vec<Op>,
    /// What the node's draw reports. `None` means that it does not draw, and its result is the logits after the ops.
    draw: Option<Readback>,
}

/// A custom op, with the counters by which its threads divide the work.
struct KernelNode {
    spec: NodeSpec,
    /// For each row that threads share, the blocks scanned so far. Between runs it is 0.
    scanned: Box<[AtomicUsize]>,
    /// How many times threads have tried to claim a whole row. Between runs it is 0.
    claims: AtomicUsize,
    shared: Arc<KernelShared>,
}

impl CustomOp for KernelNode {
    unsafe fn run(&self, node: &ggml_tensor, thread: usize, n_threads: usize) {
        // SAFETY: as the caller promises.
        self.shared.catch(|| unsafe { self.share(node, thread, n_threads) });
    }
}

impl KernelNode {
    /// Does one thread's share of the node's work.
    ///
    /// With few rows, the threads split the blocks evenly. The thread that scans the last of a row's blocks goes on to
    /// run its ops, so no thread waits, and the row is still in the cache when it is read again.
    ///
    /// With many rows, each thread claims the next row when it is free. Rows that the host has written are in the
    /// caches of the host's core. A core that shares none of those caches reads several times slower, so it should take
    /// fewer rows.
    ///
    /// # Safety
    /// As [`CustomOp::run`].
    unsafe fn share(&self, node: &ggml_tensor, thread: usize, n_threads: usize) {
        let (n_tokens, n_rows) = (self.spec.n_tokens, Matrix(node).shape()[1]);
        let n_blocks = n_tokens.div_ceil(BLOCK);
        // SAFETY: the logits are a source of the node.
        let logits = unsafe { Matrix::source(node, argument::LOGITS) };
        // A lone row that the host has just written is in the first thread's cache, and reading it
        // there takes less time than moving a share of it to another core.
        let sharers = if n_rows == 1 && !logits.is_computed() { 1 } else { n_threads };
        let takes_rows = n_rows >= 2 * n_threads;
        // `next..end` is this thread's range of blocks, counted through all rows.
        let [mut next, mut end] = match takes_rows {
            true => [0, 0],
            false => [thread, thread + 1].map(|thread| n_blocks * n_rows * thread.min(sharers) / sharers),
        };
        let mut workspace = None;
        loop {
            if next == end {
                let Some(row) = takes_rows.then(|| self.claim(n_rows, n_threads)).flatten() else { break };
                [next, end] = [row, row + 1].map(|row| row * n_blocks);
            }
            let (row, first) = (next / n_blocks, next % n_blocks);
            let last = n_blocks.min(first + end - next);
            next += last - first;
            // SAFETY: the logits are only read, and the threads' shares of the blocks are disjoint.
            unsafe {
                let logits = &logits.row(row)[..n_tokens.min(last * BLOCK)];
                scan(
                    &logits[first * BLOCK..],
                    Matrix::source(node, argument::MAXIMA).part_mut(row, first..last),
                );
            }
            if last - first < n_blocks {
                if self.scanned[row].fetch_add(last - first, Ordering::AcqRel) + last - first < n_blocks {
                    continue;
                }
                self.scanned[row].store(0, Ordering::Relaxed);
            }
            let workspace = workspace.get_or_insert_with(|| {
                let spare = self.shared.workspaces.lock().pop();
                spare.unwrap_or_else(|| Workspace::new(n_tokens))
            });
            // SAFETY: the node is ours, and every other thread is done with this row.
            unsafe { self.spec.run_row(node, row, workspace) };
        }
        if let Some(workspace) = workspace {
            self.shared.workspaces.lock().push(workspace);
        }
    }

    /// Claims the next row that no thread has. Every thread calls this until it gets `None`, so the number of calls is
    /// known, and the last one resets the counter.
    fn claim(&self, n_rows: usize, n_threads: usize) -> Option<usize> {
        let index = self.claims.fetch_add(1, Ordering::Relaxed);
        if index + 1 == n_rows + n_threads {
            self.claims.store(0, Ordering::Relaxed);
        }
        (index < n_rows).then_some(index)
    }
}

impl NodeSpec {
    /// The row of inputs that belongs to a row of logits.
    ///
    /// # Safety
    /// `node` is running with the sources that [`KernelForm`] gave it.
    unsafe fn input_row(&self, node: &ggml_tensor, row: usize) -> usize {
        if !self.indexed {
            return row;
        }
        // SAFETY: row indices are only read.
        unsafe { Matrix::source(node, argument::ROWS).values::<i32>()[row] as usize }
    }

    /// # Safety
    /// As [`input_row`](Self::input_row).
    unsafe fn inputs<'a>(&self, node: &'a ggml_tensor, row: usize) -> RowInputs<'a> {
        // SAFETY: inputs are only read.
        unsafe {
            let all = Matrix::source(node, argument::INPUTS).values();
            RowInputs::new(all, self.header_width, self.n_tokens, self.input_row(node, row))
        }
    }

    /// # Safety
    /// As [`input_row`](Self::input_row), for a node that draws. Only this thread has `row`.
    unsafe fn report<'a>(&self, node: &'a ggml_tensor, row: usize, readback: Readback) -> Report<'a> {
        // SAFETY: rows of logits have distinct rows of inputs, so each has its own row of each table.
        unsafe {
            let (matrix, input_row) = (|index| Matrix::source(node, index), self.input_row(node, row));
            let slot = matrix(argument::INPUTS).values::<f32>()[column::SLOT] as usize + input_row;
            Report {
                layout: readback,
                asked: readback,
                token: matrix(argument::TOKENS).row_mut(slot),
                logprobs: if readback.has_tops() {
                    matrix(argument::LOGPROBS).row_mut(slot)
                } else {
                    &mut []
                },
                distribution: readback
                    .get_distribution()
                    .then(|| matrix(argument::DISTRIBUTION).row_mut(input_row)),
            }
        }
    }

    /// # Safety
    /// `node` is running with the sources that [`KernelForm`] gave it, and `row` is scanned and is this
    /// thread's.
    unsafe fn run_row(&self, node: &ggml_tensor, row: usize, workspace: &mut Workspace) {
        // SAFETY: logits are only read, and this row of the result and of the maxima is this thread's.
        unsafe {
            let matrix = |index| Matrix::source(node, index);
            let logits = &matrix(argument::LOGITS).row(row)[..self.n_tokens];
            let (maxima, spare) =
                matrix(argument::MAXIMA).row_mut(row).split_at_mut(logits.len().div_ceil(BLOCK));
            let out = Matrix(node).row_mut(row);
            out[0] = -1.0;
            let inputs = self.inputs(node, row);
            let Some(readback) = self.draw else {
                let mut survivors = workspace.row(Known::Whole { logits, maxima });
                super::ops::apply(&self.ops, inputs, &mut survivors);
                return survivors.logits(out);
            };
            let raw = &matrix(argument::RAW).row(row)[..self.n_tokens];
            let reads_raw = inputs.wants().intersects(Wants::RAW | Wants::SCORE);
            let raw_maxima = if reads_raw && !std::ptr::eq(raw, logits) {
                scan(raw, spare);
                spare
            } else {
                &*maxima
            };
            let mut report = self.report(node, row, readback);
            let mut plain =
                Plain { input: Scanned { logits, maxima }, raw: Scanned { logits: raw, maxima: raw_maxima } };
            if let Some((token, score)) = inputs.scored().zip(report.token.last_chunk_mut()) {
                *score = kernel::score(plain.raw, token, workspace);
            }
            if inputs.draws() {
                let Ok(()) = kernel::draw(&self.ops, inputs, &mut plain, workspace, &mut report);
                out[0] = report.token[0];
            }
        }
    }
}
