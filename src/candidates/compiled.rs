//! Turns a layout's samplers into a program, lowers it for one device, and checks the resulting nodes.

use super::{Candidates, Inputs};
use crate::error::within;
use crate::graph::{Graph, Index, Tensor, try_build};
use crate::lower::{Lowering, N_LEAFS, Nodes};
use crate::program::inputs::Field;
use crate::program::{Cost, HeadParams, Program};
use crate::{Device, Error, Result};

/// The most tensors that a layout may create.
const MAX_TENSORS: usize = 16_384;

/// A function that adds one sampler's ops to the candidates.
pub(crate) type Build = Box<dyn for<'g> Fn(&mut Inputs<'g>, Candidates<'g>) -> Candidates<'g> + Send + Sync>;

/// A layout's nodes, and the device memory that they read and write.
pub(crate) struct Compiled {
    pub device: Device,
    pub params: HeadParams,
    pub program: Program,
    pub lowering: Lowering,
    samplers: Vec<Build>,
    /// The number of nodes that the layout adds to a graph.
    pub n_nodes: usize,
    /// The room that a ggml context and a ggml graph each need for those nodes, in tensors.
    pub n_tensors: usize,
}

impl Compiled {
    /// Compiles `samplers`. `outline` is the program without its ops and fields, which come from a first, trial build
    /// of the samplers.
    pub(crate) fn new(
        device: &Device,
        params: &HeadParams,
        outline: Program,
        samplers: Vec<Build>,
    ) -> Result<Self> {
        within("n_sampling_outputs_max", params.n_rows_max, crate::program::MAX_ROWS)?;
        let (graph, n_tokens) = (Graph::new(device, MAX_TENSORS), outline.n_tokens);
        let program = try_build(|| {
            let logits = graph.placeholder("logits", [params.width, 1]);
            let trial = Nodes::trial(logits, n_tokens, !params.form.is_kernel_on(device));
            let (nodes, fields) = build(&samplers, trial, n_tokens);
            Program { ops: nodes.ops, fields, ..outline }
        })?;
        let lowering = Lowering::new(device, &program, params)?;
        let (device, params) = (device.clone(), params.clone());
        let compiled = Self { device, params, program, lowering, samplers, n_nodes: 0, n_tensors: 0 };

        let HeadParams { n_rows_max, indexed, allow_cpu_fallback, .. } = compiled.params;
        let full = compiled.rehearse(n_rows_max, indexed)?;
        full.check_support(allow_cpu_fallback)?;
        for n_rows in [0, 1] {
            if !full.plan().holds(&compiled.rehearse(n_rows, indexed)?.plan()) {
                return Err(Error::Graph(
                    "a sampler builds other nodes for another number of rows".to_owned(),
                ));
            }
        }
        // Row indices take a few more tensors, and a raw graph may pass them even if `indexed` is not set.
        let n_tensors = compiled.rehearse(n_rows_max, true)?.n_created() + N_LEAFS;
        Ok(Self { n_nodes: full.n_nodes(), n_tensors, ..compiled })
    }

    /// Adds the nodes, and returns a column of tokens, with 0 for a row that has none.
    pub(crate) fn attach<'g>(&'g self, logits: Tensor<'g>, rows: Option<Index<'g>>) -> Index<'g> {
        let (HeadParams { width, n_rows_max, .. }, program) = (&self.params, &self.program);
        assert!(
            logits.shape() == [*width, logits.n_rows(), 1, 1] && logits.n_rows() <= *n_rows_max,
            "the logits are {:?}, not [{width}, up to {n_rows_max} rows]",
            logits.shape()
        );
        let nodes = Nodes::new(&self.lowering, program, logits, rows);
        let (nodes, fields) = build(&self.samplers, nodes, program.n_tokens);
        assert!(
            fields == program.fields && nodes.ops == program.ops,
            "a sampler declares other inputs or steps each time that it is built"
        );
        let Some(token) = nodes.draw() else {
            let reason = "a node uses the drawn tokens, which the graph never has in the shortlist form";
            return logits.graph().unavailable(logits.n_rows(), program.n_tokens, reason);
        };
        logits.graph().require(token);
        // These two nodes run only if something uses the tokens.
        token.clamp_to_index(program.n_tokens)
    }

    /// A graph of just the sampling nodes, for the most rows, on placeholder logits.
    pub(crate) fn largest(&self) -> Result<Graph> {
        self.rehearse(self.params.n_rows_max, self.params.indexed)
    }

    pub(crate) fn cost(&self) -> Result<Cost> {
        let (graph, params) = (self.largest()?, &self.params);
        let logits = params.width * params.n_rows_max * size_of::<f32>();
        Ok(Cost {
            form: self.lowering.form(),
            n_nodes: graph.n_nodes(),
            n_launches: graph.n_launches(),
            n_wide_passes: graph.n_passes_over(params.n_tokens * params.n_rows_max),
            device_bytes: self.lowering.n_bytes() + graph.scratch_bytes()?.saturating_sub(logits),
        })
    }

    /// Builds the nodes for `n_rows` rows of placeholder logits, in a graph that never runs.
    fn rehearse(&self, n_rows: usize, indexed: bool) -> Result<Graph> {
        let graph = Graph::new(&self.device, MAX_TENSORS);
        try_build(|| {
            let rows = indexed.then(|| graph.placeholder_index("rows", n_rows, self.params.n_rows_max));
            self.attach(graph.placeholder("logits", [self.params.width, n_rows]), rows);
        })?;
        Ok(graph)
    }
}

/// Lets each sampler add its ops. Also returns the inputs that each has declared.
fn build<'g>(samplers: &[Build], nodes: Nodes<'g>, n_tokens: usize) -> (Nodes<'g>, Vec<Vec<Field>>) {
    let (mut inputs, mut fields) = (Inputs::new(nodes.header, n_tokens), Vec::new());
    let mut candidates = Candidates(nodes);
    for sampler in samplers {
        candidates = inputs.graph().sealed(|| sampler(&mut inputs, candidates));
        fields.push(std::mem::take(&mut inputs.fields));
    }
    (candidates.0, fields)
}
