//! Builds a program's graph nodes, in whichever form, as the samplers add their ops one by one.

use super::Lowering;
use super::cpu::KernelForm;
use super::device::{DeviceNodes, DeviceRows};
use super::shortlist::ShortlistForm;
use crate::graph::{Index, Tensor};
use crate::program::{Op, Program};

/// The most header columns that samplers may declare.
const MAX_COLUMNS: usize = 1024;

/// A builder that takes a program's ops in order, and ends with the draw.
pub(crate) struct Nodes<'g> {
    /// The model's logits, which are never written.
    logits: Tensor<'g>,
    n_tokens: usize,
    /// Each row's header, as `[width, rows]`.
    pub header: Tensor<'g>,
    /// The ops so far.
    pub ops: Vec<Op>,
    target: Target<'g>,
}

/// The form that the nodes are built for.
enum Target<'g> {
    /// A trial build, which only lists the ops. `width` is the width of the tensors that a sampler would get.
    Trial {
        width: usize,
        narrows: bool,
        tensors: Option<DeviceRows<'g>>,
    },
    /// The ops from index `first` on are pending, and will become one node that reads the logits `from`. `tensors` is
    /// set while a sampler is adding stock ops of its own.
    Kernel {
        form: &'g KernelForm,
        rows: Option<Index<'g>>,
        from: Tensor<'g>,
        first: usize,
        tensors: Option<DeviceRows<'g>>,
    },
    Device(DeviceNodes<'g>),
    /// The kernel runs the ops after the read, so they add no nodes.
    Shortlist {
        form: &'g ShortlistForm,
        rows: Option<Index<'g>>,
    },
}

impl<'g> Nodes<'g> {
    /// Starts a trial build, which finds out a program's ops in a graph that never runs. `narrows` says whether the
    /// real form will narrow the tensors at a bounded top-k.
    pub(crate) fn trial(logits: Tensor<'g>, n_tokens: usize, narrows: bool) -> Self {
        let header = logits.graph().placeholder("header", [MAX_COLUMNS, logits.n_rows()]);
        let target = Target::Trial { width: n_tokens, narrows, tensors: None };
        Self { logits, n_tokens, header, ops: Vec::new(), target }
    }

    /// Starts a real build. `rows` maps each row of logits to its row of inputs; without it, they are in the same
    /// order.
    pub(crate) fn new(
        lowering: &'g Lowering,
        program: &'g Program,
        logits: Tensor<'g>,
        rows: Option<Index<'g>>,
    ) -> Self {
        let (header, target) = match lowering {
            Lowering::Kernel(form) => (
                form.header(logits, rows),
                Target::Kernel { form, rows, from: logits, first: 0, tensors: None },
            ),
            Lowering::Device(form) => {
                let nodes = DeviceNodes::new(form, program, logits, rows);
                (nodes.header, Target::Device(nodes))
            }
            Lowering::Shortlist(form) => {
                let header = logits.graph().placeholder("header", [program.header_width(), logits.n_rows()]);
                (header, Target::Shortlist { form, rows })
            }
        };
        Self { logits, n_tokens: program.n_tokens, header, ops: Vec::new(), target }
    }

    pub(crate) fn push(&mut self, op: Op) {
        self.take_back_tensors();
        match &mut self.target {
            Target::Trial { width, narrows: true, .. } => {
                *width = op.window().map_or(*width, |window| window.min(*width))
            }
            Target::Trial { .. } | Target::Kernel { .. } | Target::Shortlist { .. } => {}
            Target::Device(nodes) => nodes.lower(op),
        }
        self.ops.push(op);
    }

    /// The candidates in stock ops, for a sampler to add its own to.
    pub(crate) fn tensors(&mut self) -> &mut DeviceRows<'g> {
        if self.ops.last() != Some(&Op::Tensors) {
            self.push(Op::Tensors);
        }
        let Self { logits, n_tokens, ops, target, .. } = self;
        match target {
            Target::Trial { width, tensors, .. } => tensors.get_or_insert_with(|| {
                DeviceRows::new(logits.graph().placeholder("candidates", [*width, logits.n_rows()]), *width)
            }),
            Target::Kernel { form, rows, from, first, tensors } => tensors.get_or_insert_with(|| {
                DeviceRows::new(form.logits(*from, *rows, &ops[*first..ops.len() - 1]), *n_tokens)
            }),
            Target::Device(nodes) => &mut nodes.rows,
            Target::Shortlist { .. } => {
                panic!("a sampler takes tensors, but did not when it was first built")
            }
        }
    }

    /// Adds the draw, and returns a column of tokens, which is negative for a row that has none. Returns `None` if the
    /// graph never holds the tokens, as in the shortlist form.
    pub(crate) fn draw(mut self) -> Option<Tensor<'g>> {
        self.take_back_tensors();
        let (logits, graph) = (self.logits, self.logits.graph());
        match self.target {
            Target::Trial { .. } => None,
            Target::Kernel { form, rows, from, first, .. } => {
                // Noise belongs to the draw, even if a sampler has taken tensors since.
                let noise = self.ops[..first].iter().filter(|op| matches!(op, Op::Noise(_)));
                let ops: Vec<_> = noise.chain(&self.ops[first..]).copied().collect();
                Some(graph.scope("draw", || form.draw(from, logits, rows, &ops)))
            }
            Target::Device(nodes) => Some(graph.scope("draw", || nodes.draw())),
            Target::Shortlist { form, rows } => {
                form.attach(logits, rows);
                None
            }
        }
    }

    /// Ends a sampler's use of tensors, so that the next op starts from the logits that it has left.
    fn take_back_tensors(&mut self) {
        match &mut self.target {
            Target::Trial { tensors, .. } => *tensors = None,
            Target::Kernel { from, first, tensors, .. } => {
                if let Some(rows) = tensors.take() {
                    (*from, *first) = (rows.with_infinities(), self.ops.len());
                }
            }
            Target::Device(_) | Target::Shortlist { .. } => {}
        }
    }
}
