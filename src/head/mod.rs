//! One chain on one tensor of logits: the unit that every engine is built on.

mod outputs;
mod params;
mod subgraph;

use std::sync::Arc;

use outputs::Details;
pub use outputs::{Outputs, RowError, Sample, TokenLogprob};
pub(crate) use params::MAX_ROWS;
pub use params::{Cost, Form, HeadParams};
pub(crate) use subgraph::N_LEAFS;
pub use subgraph::Subgraph;

use crate::candidates::Staging;
use crate::graph::{Buffer, Index, Tensor};
use crate::kernels::program::{WANTS_DISTRIBUTION, WANTS_FEEDBACK};
use crate::noise::Key;
use crate::samplers::{Dist, Row, Sampler, State, Traits};
use crate::{Chain, Device, Error, Layout, Ranking, Readback, Result, Token};

/// A layout's subgraph on one tensor of logits, with its inputs and results.
///
/// A [`Context`](crate::Context) has one, and does all of this by itself. A host needs its own for
/// each further codebook of a speech model, or to sample in a raw ggml graph. Each step goes:
/// [`clear`](Self::clear), [`stage`](Self::stage) for each row, [`upload`](Self::upload), run the
/// graph, [`read`](Self::read).
pub struct Head {
    subgraph: Subgraph,
    staging: Staging,
    /// The rows since the last `clear`. Those from `first_row` on belong to the step being staged.
    rows: Vec<Staged>,
    first_row: usize,
    scratch: [Vec<f32>; 2],
    pub(crate) bytes_written: usize,
    pub(crate) bytes_read: usize,
}

/// What reading a row back needs.
struct Staged {
    readback: Readback,
    key: Option<Key>,
    learner: Option<Learner>,
}

struct Learner {
    sampler: Arc<dyn Sampler>,
    state: Option<State>,
}

impl Head {
    /// Allocates the inputs and results, and asks the device about every node.
    ///
    /// # Errors
    /// If a size is out of range, a sampler cannot be built, or the device cannot run a node or has
    /// no room.
    pub fn new(device: &Device, layout: &Layout, params: HeadParams) -> Result<Self> {
        let subgraph = Subgraph::new(device, layout, &params)?;
        let portable = subgraph.0.kernels.is_none();
        let staging = Staging::new(&subgraph.0.fields.concat(), params.n_tokens, params.n_rows_max, portable);
        Ok(Self {
            subgraph,
            staging,
            rows: Vec::new(),
            first_row: 0,
            scratch: Default::default(),
            bytes_written: 0,
            bytes_read: 0,
        })
    }

    /// The graph side of the head.
    pub fn subgraph(&self) -> Subgraph {
        self.subgraph.clone()
    }

    /// The nodes that [`attach`](Self::attach) adds to a graph.
    pub fn n_nodes(&self) -> usize {
        self.subgraph.n_nodes()
    }

    /// What [`attach`](Self::attach) takes of [`Forward::n_nodes`](crate::Forward::n_nodes), which
    /// counts tensors whether they run or not.
    pub fn n_tensors(&self) -> usize {
        self.subgraph.n_tensors()
    }

    /// Adds the nodes after `logits`, and returns the drawn tokens as `[1, rows]` for later nodes to
    /// use. A row that has no token gives 0 there.
    ///
    /// # Panics
    /// If the logits are not `[n_logits, rows]`, or have too many rows.
    pub fn attach<'g>(&'g self, logits: Tensor<'g>) -> Index<'g> {
        self.subgraph.attach(logits, None)
    }

    /// Forgets the staged rows.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.next_step();
    }

    /// Writes the inputs of the next row.
    ///
    /// # Errors
    /// If the chain is invalid or the layout does not cover it, the row has a mask but the chain no
    /// [`Bitmask`](crate::samplers::Bitmask), or there are too many rows.
    pub fn stage(&mut self, chain: &Chain, row: Row<'_>) -> Result<()> {
        let shared = &*self.subgraph.0;
        let (index, n_rows_max) = (self.rows.len() - self.first_row, shared.params.n_rows_max);
        if index == n_rows_max {
            return Err(Error::invalid(
                "outputs",
                index + 1,
                format_args!("n_sampling_outputs_max is {n_rows_max}"),
            ));
        }
        chain.check(shared.params.n_tokens)?;
        let places = shared.layout.fit(chain)?;
        if row.mask().is_some() && !chain.has_bitmask() {
            return Err(Error::invalid("chain", "no bitmask", "a row with a mask or a constraint needs one"));
        }

        let (row, readback) = (chain.bind(row, shared.params.n_tokens), chain.get_readback());
        let stateful = chain.stages.iter().find(|stage| stage.has(Traits::STATEFUL));
        let wants = readback.sections().fold(0, |wants, (ranking, ..)| wants | 1 << ranking as u32)
            | if readback.get_distribution() { WANTS_DISTRIBUTION } else { 0 }
            | if stateful.is_some() { WANTS_FEEDBACK } else { 0 };
        let mark = self.staging.data().len();
        let common = [self.rows.len(), row.min_keep().min(row.n_vocab() + 1), wants as usize];
        let mut values = self.staging.row(index, common.map(|value| value as f32));
        let mut own = places.iter().zip(&chain.stages).peekable();
        let suppress = shared.suppress.iter().map(|stage| (stage, Some(stage)));
        let stages = shared.layout.stages.iter().enumerate();
        let stages = stages
            .map(|(place, slot)| (slot, own.next_if(|&(&own, _)| own == place).map(|(_, stage)| stage)));
        let written = suppress.chain(stages).zip(&shared.fields).try_for_each(|((slot, stage), fields)| {
            values.sampler(slot.sampler.name(), fields, |values| {
                stage.into_iter().for_each(|stage| stage.sampler.write(&row, values))
            })
        });
        written.inspect_err(|_| self.staging.truncate(mark))?;

        self.rows.push(Staged {
            readback,
            key: chain.stages.iter().any(|stage| stage.is::<Dist>()).then(|| row.draw_key()),
            learner: stateful.map(|stage| Learner { sampler: stage.sampler.clone(), state: row.state() }),
        });
        Ok(())
    }

    /// Sends the staged rows to the device, in one write.
    ///
    /// # Errors
    /// If the device fails.
    pub fn upload(&mut self) -> Result<()> {
        if self.rows.len() > self.first_row {
            self.subgraph.0.inputs.write(0, self.staging.data())?;
            self.bytes_written += size_of_val(self.staging.data());
        }
        Ok(())
    }

    /// Reads the staged rows' results. Tokens alone take one read.
    ///
    /// # Errors
    /// If the device fails.
    pub fn read(&mut self) -> Result<Outputs> {
        let Self { subgraph, rows, scratch: [tokens, logprobs], bytes_read, .. } = self;
        let tables = &subgraph.0.tables;
        let mut read = |table: &Buffer, first: usize, n_rows: usize, values: &mut Vec<f32>| {
            values.resize(table.shape()[0] * n_rows, 0.0);
            *bytes_read += size_of_val(&values[..]);
            if n_rows == 0 { Ok(()) } else { table.read(table.shape()[0] * first, values) }
        };
        read(&tables.tokens, 0, rows.len(), tokens)?;
        if let Some(table) = &tables.logprobs {
            read(
                table,
                0,
                rows.iter().rposition(|row| row.readback.has_tops()).map_or(0, |last| last + 1),
                logprobs,
            )?;
        }

        let mut outputs = Outputs::default();
        for (slot, (row, report)) in rows.iter().zip(tokens.chunks(tables.tokens.shape()[0])).enumerate() {
            if !(0.0..subgraph.0.params.n_tokens as f32).contains(&report[0]) {
                outputs.0.push(Err(RowError::NoCandidates));
                continue;
            }
            let mut details = (row.readback != Readback::default()).then(Box::<Details>::default);
            if let Some(details) = &mut details {
                for (ranking, _, columns) in tables.readback.sections() {
                    let section = |n| {
                        row.ranking(ranking, &logprobs[slot * tables.readback.table_width()..][columns], n)
                    };
                    details.rankings[ranking as usize] = row.readback.get_top(ranking).map(section);
                }
                if let Some(table) = tables.distribution.as_ref().filter(|_| row.readback.get_distribution())
                {
                    read(table, slot, 1, details.distribution.insert(Vec::new()))?;
                }
            }
            let state = row
                .learner
                .as_ref()
                .map(|learner| learner.sampler.next_state(learner.state, report[1].into()));
            outputs.0.push(Ok(Sample { token: report[0] as Token, seq: slot, state, details }));
        }
        Ok(outputs)
    }

    /// The steps whose results can wait for one read.
    pub(crate) fn n_steps(&self) -> usize {
        self.subgraph.0.params.n_steps
    }

    /// Starts staging another step, whose results come after those of the steps before it.
    pub(crate) fn next_step(&mut self) {
        self.first_row = self.rows.len();
        self.staging.clear();
    }
}

impl Staged {
    /// One section of the table, sorted, since `TOP_K` gives no order.
    fn ranking(&self, ranking: Ranking, section: &[f32], n: usize) -> (f32, Vec<TokenLogprob>) {
        let (ids, logprobs) = section[1..].split_at(section.len() / 2);
        let present = ids.iter().zip(logprobs).filter(|&(&id, _)| id >= 0.0);
        let mut top: Vec<_> =
            present.map(|(&id, &logprob)| TokenLogprob { token: id as Token, logprob }).collect();
        let key = self.key.filter(|_| ranking == Ranking::Drawn);
        let score =
            |entry: &TokenLogprob| f64::from(entry.logprob) + key.map_or(0.0, |key| key.gumbel(entry.token));
        top.sort_by(|a, b| score(b).total_cmp(&score(a)).then(a.token.cmp(&b.token)));
        top.truncate(n);
        (section[0], top)
    }
}
