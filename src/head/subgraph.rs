//! A layout's nodes, and the device memory that they read and write.

use std::sync::Arc;

use super::{Cost, Form, HeadParams, MAX_ROWS};
use crate::candidates::{Candidates, Env, Field, Inputs, Staging, gumbel};
use crate::chain::{Stage, check_readback};
use crate::context::within;
use crate::graph::{Buffer, Graph, Index, Tensor, Weights, try_build};
use crate::kernels::op::{Kernels, Source, Tables};
use crate::kernels::program::LIST_BLOCK;
use crate::samplers::{Dist, LogitBias, Sampler, Traits};
use crate::{Device, Error, Layout, Result};

const MAX_LOGITS: usize = 1 << 20;
/// The most tensors that a layout may create.
const MAX_TENSORS: usize = 16_384;
/// Header columns that samplers may declare.
const MAX_COLUMNS: usize = 1024;
/// The inputs, the noise table or the kernels' maxima, three result tables and the row indices.
pub(crate) const N_LEAFS: usize = 6;

/// The graph side of a [`Head`](super::Head), for a host that builds its graph in a callback.
/// Cheap to clone.
#[derive(Clone)]
pub struct Subgraph(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub device: Device,
    pub layout: Layout,
    pub params: HeadParams,
    /// The bans that come before the layout's samplers.
    pub suppress: Option<Stage>,
    /// The inputs of each sampler, `suppress` first.
    pub fields: Vec<Vec<Field>>,
    header_width: usize,
    pub inputs: Buffer,
    pub tables: Tables,
    noise_table: Option<Weights>,
    pub kernels: Option<Kernels>,
    n_nodes: usize,
    n_created: usize,
}

impl Subgraph {
    pub(crate) fn new(device: &Device, layout: &Layout, params: &HeadParams) -> Result<Self> {
        let n_tokens = within("n_vocab", params.n_tokens, MAX_LOGITS)?;
        within("n_vocab", n_tokens, within("n_logits", params.width, MAX_LOGITS)?)?;
        let n_rows = within("n_sampling_outputs_max", params.n_rows_max, MAX_ROWS)?;
        check_readback(layout.readback)?;
        let bans = LogitBias::new(params.suppressed.iter().map(|&token| (token, f32::NEG_INFINITY)));
        bans.check(n_tokens)?;
        let (readback, n_slots) = (layout.readback.clipped(n_tokens), n_rows * params.n_steps);
        let stateful = layout.stages.iter().any(|stage| stage.has(Traits::STATEFUL));
        let on_cpu = device.is_cpu() && params.form == Form::Auto;
        let table = |needed: bool, name, shape| needed.then(|| Buffer::new(device, name, shape)).transpose();
        let mut shared = Shared {
            device: device.clone(),
            layout: layout.clone(),
            params: params.clone(),
            suppress: (bans.size() > 0).then(|| Stage { capacity: bans.size(), sampler: Arc::new(bans) }),
            fields: Vec::new(),
            header_width: MAX_COLUMNS,
            inputs: Buffer::new(device, "inputs", [LIST_BLOCK, MAX_COLUMNS / LIST_BLOCK])?,
            tables: Tables {
                tokens: Buffer::new(device, "tokens", [1 + usize::from(stateful), n_slots])?,
                logprobs: table(readback.has_tops(), "logprobs", [readback.table_width(), n_slots])?,
                distribution: table(readback.get_distribution(), "distribution", [n_tokens, n_rows])?,
                readback,
            },
            noise_table: (!on_cpu && layout.stages.iter().any(Stage::is::<Dist>))
                .then(|| gumbel::table(device))
                .transpose()?,
            kernels: on_cpu.then(|| Kernels::new(device, n_tokens, n_rows)).transpose()?,
            n_nodes: 0,
            n_created: 0,
        };

        // The samplers declare their inputs as they build, so a first build learns the sizes.
        let graph = Graph::new(device, MAX_TENSORS);
        shared.fields = try_build(|| shared.build(graph.placeholder("logits", [params.width, 1]), None).1)?;
        let fields = shared.fields.concat();
        let n_blocks = Staging::n_blocks(&fields, n_tokens, n_rows);
        if n_blocks > 1 << 24 {
            return Err(Error::invalid(
                "layout",
                format_args!("{n_rows} rows"),
                "its inputs would exceed 4 GiB",
            ));
        }
        shared.header_width = Staging::header_width(&fields);
        shared.inputs = Buffer::new(device, "inputs", [LIST_BLOCK, n_blocks])?;

        let full = shared.rehearse(n_rows, params.indexed)?;
        full.check_support(params.allow_cpu_fallback)?;
        for n_rows in [0, 1] {
            if !full.plan().holds(&shared.rehearse(n_rows, params.indexed)?.plan()) {
                return Err(Error::Graph(
                    "a sampler builds other nodes for another number of rows".to_owned(),
                ));
            }
        }
        shared.n_nodes = full.n_nodes();
        // Row indices take a few more tensors, and a raw graph may pass them unannounced.
        shared.n_created = shared.rehearse(n_rows, true)?.n_created();
        Ok(Self(Arc::new(shared)))
    }

    /// The nodes that the subgraph adds to a graph.
    pub fn n_nodes(&self) -> usize {
        self.0.n_nodes
    }

    /// The room that a ggml context and a ggml graph each need for it, in tensors.
    pub fn n_tensors(&self) -> usize {
        self.0.n_created + N_LEAFS
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn n_rows_max(&self) -> usize {
        self.0.params.n_rows_max
    }

    /// Adds the nodes, and returns a column of tokens, with 0 for a row that has none.
    pub(crate) fn attach<'g>(&'g self, logits: Tensor<'g>, rows: Option<Index<'g>>) -> Index<'g> {
        self.0.attach(logits, rows)
    }

    /// The nodes alone, on logits that do not exist.
    pub(crate) fn rehearse(&self, n_rows: usize) -> Result<Graph> {
        self.0.rehearse(n_rows, self.0.params.indexed)
    }

    pub(crate) fn cost(&self) -> Result<Cost> {
        let Shared { params, inputs, tables, noise_table, kernels, .. } = &*self.0;
        let graph = self.rehearse(params.n_rows_max)?;
        let buffers =
            [inputs, &tables.tokens].into_iter().chain(&tables.logprobs).chain(&tables.distribution);
        let buffers = buffers.chain(kernels.as_ref().map(|kernels| &kernels.maxima));
        let shapes = buffers.map(Buffer::shape).chain(noise_table.as_ref().map(Weights::shape));
        let kept: usize = shapes.map(|[width, n_rows]| width * n_rows * size_of::<f32>()).sum();
        let n_wide_passes = graph.n_passes_over(params.n_tokens * params.n_rows_max);
        let logits = params.width * params.n_rows_max * size_of::<f32>();
        Ok(Cost {
            n_nodes: graph.n_nodes(),
            n_wide_passes,
            device_bytes: kept + graph.scratch_bytes()?.saturating_sub(logits),
        })
    }
}

impl Shared {
    fn rehearse(&self, n_rows: usize, indexed: bool) -> Result<Graph> {
        let graph = Graph::new(&self.device, MAX_TENSORS);
        try_build(|| {
            let rows = indexed.then(|| graph.placeholder_index("rows", n_rows, self.params.n_rows_max));
            self.attach(graph.placeholder("logits", [self.params.width, n_rows]), rows);
        })?;
        Ok(graph)
    }

    fn attach<'g>(&'g self, logits: Tensor<'g>, rows: Option<Index<'g>>) -> Index<'g> {
        let (width, n_rows_max) = (self.params.width, self.params.n_rows_max);
        assert!(
            logits.shape() == [width, logits.n_rows(), 1, 1] && logits.n_rows() <= n_rows_max,
            "the logits are {:?}, not [{width}, up to {n_rows_max} rows]",
            logits.shape()
        );
        let (token, fields) = self.build(logits, rows);
        assert!(fields == self.fields, "a sampler declares other inputs each time that it is built");
        logits.graph().require(token);
        // These two nodes run only if something uses the tokens.
        token.clamp_to_index(self.params.n_tokens)
    }

    fn build<'g>(&'g self, logits: Tensor<'g>, rows: Option<Index<'g>>) -> (Tensor<'g>, Vec<Vec<Field>>) {
        let (graph, n_tokens, header_width) = (logits.graph(), self.params.n_tokens, self.header_width);
        let header = graph.scope("inputs", || match rows {
            Some(rows) => graph.load(&self.inputs, [header_width, self.params.n_rows_max]).select_rows(rows),
            None => graph.load(&self.inputs, [header_width, logits.n_rows()]),
        });
        let blocks = graph.load(&self.inputs, self.inputs.shape()).named("lists");
        let source = Source { inputs: &self.inputs, header_width, rows };
        let kernels = self.kernels.as_ref().map(|kernels| (kernels, source));
        let (min_keep, noise_table) = (self.layout.min_keep, self.noise_table.as_ref());
        let mut candidates =
            Candidates::new(Env { logits, n_tokens, header, rows, min_keep, noise_table, kernels });

        // A custom sampler can make a kernel run, while the graph is sealed.
        self.kernels.iter().for_each(|kernels| graph.admit(&kernels.maxima));
        let (mut inputs, mut fields) = (Inputs::new(header, blocks, n_tokens), Vec::new());
        for stage in self.suppress.iter().chain(&self.layout.stages) {
            let mut stage = stage.clone();
            if stage.is_penalty() {
                stage.capacity = stage.capacity.min(self.params.n_ctx);
            }
            candidates = graph.sealed(|| stage.build(&mut inputs, candidates));
            fields.push(std::mem::take(&mut inputs.fields));
        }
        (graph.scope("draw", || candidates.draw(&self.tables)), fields)
    }
}
