//! [`Head`] samples from one tensor of logits: it stages each row's inputs, uploads them, and reads the results. Every
//! engine is built on it.

mod outputs;
mod subgraph;

use std::sync::Arc;

use outputs::{Details, RankingLogprobs};
pub use outputs::{Outputs, Sample, TokenLogprob};
pub use subgraph::Subgraph;

use crate::candidates::{Compiled, Edits, Values};
use crate::graph::{Index, Tensor};
use crate::lower::Reports;
use crate::program::LIMIT;
use crate::program::inputs::{Staging, Wants};
use crate::program::noise::Key;
use crate::samplers::{Row, Sampler, Stage, State, Traits, require_tokens};
use crate::{Chain, Device, Error, Form, HeadParams, Layout, Ranking, Readback, Result, RowError, Token};

/// A layout's subgraph on one tensor of logits, with its inputs and results.
///
/// A [`Context`](crate::Context) has one, and does all of this by itself. A host needs its own for
/// each further codebook of a speech model, or to sample in a raw ggml graph. Each step goes:
/// [`clear`](Self::clear), [`stage`](Self::stage) for each row, [`upload`](Self::upload), run the
/// graph, [`read`](Self::read).
pub struct Head {
    subgraph: Subgraph,
    layout: Layout,
    /// The bans that come before the layout's samplers.
    suppress: Option<Stage>,
    /// The inputs of the step that is being staged.
    pub(crate) staging: Staging,
    edits: Edits,
    /// The rows of all steps since the last `clear`.
    rows: Vec<StagedRow>,
    /// What each of `rows` asks to have back.
    asked: Vec<Readback>,
    pub(crate) bytes_written: usize,
    pub(crate) reports: Reports,
}

/// What is needed to turn a row's results into a [`Sample`].
struct StagedRow {
    scored: Option<Token>,
    key: Option<Key>,
    learner: Option<Learner>,
}

/// A row's stateful sampler, and its state before the draw.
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
        let compiled = layout.compile(device, &params)?;
        Ok(Self {
            layout: layout.clone(),
            suppress: Stage::suppressing(&params),
            staging: Staging::new(&compiled.program, params.n_rows_max),
            edits: Edits::default(),
            rows: Vec::new(),
            asked: Vec::new(),
            bytes_written: 0,
            reports: Reports::default(),
            subgraph: Subgraph(Arc::new(compiled)),
        })
    }

    /// The graph side of the head.
    pub fn subgraph(&self) -> Subgraph {
        self.subgraph.clone()
    }

    /// The form that was built: [`Form::Kernel`], [`Form::Device`] or [`Form::Shortlist`].
    pub fn form(&self) -> Form {
        self.subgraph.0.lowering.form()
    }

    /// The nodes that [`attach`](Self::attach) adds to a graph.
    pub fn n_nodes(&self) -> usize {
        self.subgraph.n_nodes()
    }

    /// How much of [`Forward::n_nodes`](crate::Forward::n_nodes) [`attach`](Self::attach) uses. That limit counts
    /// tensors, whether they run or not.
    pub fn n_tensors(&self) -> usize {
        self.subgraph.n_tensors()
    }

    /// Adds the nodes after `logits`, and returns the drawn tokens as `[1, rows]` for later nodes to
    /// use. A row that has no token gives 0 there.
    ///
    /// # Panics
    /// If the logits are not `[n_logits, rows]`, or have too many rows. In [`Form::Shortlist`], a node
    /// that uses the tokens is a panic when it is added to the graph.
    pub fn attach<'g>(&'g self, logits: Tensor<'g>) -> Index<'g> {
        self.subgraph.0.attach(logits, None)
    }

    /// Forgets the staged rows.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.asked.clear();
        self.reports.whole_rows.clear();
        self.reports.head_rows.clear();
        self.next_step();
    }

    /// Writes the inputs of the next row.
    ///
    /// # Errors
    /// If the chain is invalid or the layout does not cover it, the row has a mask but the chain no
    /// sampler that [applies it](Traits::CONSTRAINS), or there are too many rows.
    pub fn stage(&mut self, chain: &Chain, row: Row<'_>) -> Result<()> {
        self.check_room()?;
        chain.check(self.staging.n_tokens)?;
        let places = self.layout.fit(chain)?;
        if row.mask().is_some() && !chain.has_bitmask() {
            return Err(Error::invalid("chain", "no bitmask", "a row with a mask or a constraint needs one"));
        }
        self.add_row(chain, &places, row, None)
    }

    /// Makes the next row score `token` in place of a draw, as [`Batch::score_with_top`](crate::Batch::score_with_top)
    /// does. The token that [`attach`](Self::attach) gives later nodes for this row means nothing.
    ///
    /// # Errors
    /// If there is no such token, the layout lacks [`scoring(n_top)`](Layout::scoring), or there are too many rows.
    pub fn stage_score(&mut self, token: Token, n_top: usize) -> Result<()> {
        self.check_room()?;
        require_tokens("token to score", [token], self.staging.n_tokens)?;
        self.layout.covers_scoring(n_top)?;
        self.add_row(&Chain::new().readback(Readback::scoring(n_top)), &[], Row::new(&[]), Some(token))
    }

    fn check_room(&self) -> Result<()> {
        match self.subgraph.0.params.n_rows_max {
            n if n > self.staging.rows().len() => Ok(()),
            n => Err(Error::invalid("outputs", n + 1, format_args!("n_sampling_outputs_max is {n}"))),
        }
    }

    /// Writes a row's header and lists. `places` has the index in the layout of each of the chain's samplers.
    fn add_row(
        &mut self,
        chain: &Chain,
        places: &[usize],
        row: Row<'_>,
        scored: Option<Token>,
    ) -> Result<()> {
        let program = &self.subgraph.0.program;
        let (row, readback) = (chain.bind(row, program.n_tokens), chain.get_readback());
        let stateful = chain.stages.iter().find(|stage| stage.has(Traits::STATEFUL));
        let mut wants = Wants::new(readback, stateful.is_some());
        wants.set(Wants::ESTIMATES, chain.allows_estimates && stateful.is_none());
        let common = [self.rows.len(), row.min_keep().min(row.n_vocab() + 1), wants.bits() as usize];
        // Pairs each sampler of the layout with the chain's sampler in that place, if the chain has one.
        let mut placed = places.iter().zip(&chain.stages).peekable();
        let stages = self.layout.stages.iter().enumerate().map(|(place, in_layout)| {
            (in_layout, placed.next_if(|&(&at, _)| at == place).map(|(_, stage)| stage))
        });
        let suppress = self.suppress.iter().map(|stage| (stage, Some(stage)));
        self.staging.add_row(common.map(|value| value as f32), |staging| {
            let mut values = Values::new(staging, &mut self.edits);
            for ((in_layout, in_chain), fields) in suppress.chain(stages).zip(&program.fields) {
                values.sampler(in_layout.sampler.name(), fields, |values| {
                    if let Some(stage) = in_chain {
                        stage.sampler.write(&row, values);
                    }
                })?;
            }
            if program.readback.score {
                staging.value(scored.unwrap_or(0) as f32);
            }
            Ok::<_, Error>(())
        })?;

        self.asked.push(readback);
        self.rows.push(StagedRow {
            scored,
            key: chain.stages.iter().any(|stage| stage.has(Traits::RANDOM)).then(|| row.draw_key()),
            learner: stateful.map(|stage| Learner { sampler: stage.sampler.clone(), state: row.state() }),
        });
        Ok(())
    }

    /// Sends the staged rows to the device. That takes one write, and a second if any row has a mask.
    ///
    /// # Errors
    /// If the device fails.
    pub fn upload(&mut self) -> Result<()> {
        let Compiled { program, lowering, .. } = &*self.subgraph.0;
        if self.staging.rows().len() > 0 {
            self.bytes_written += lowering.upload(program, &self.staging)?;
        }
        Ok(())
    }

    /// Reads the staged rows' results. If only tokens are asked for, that takes one read. In [`Form::Shortlist`], each
    /// row whose shortlist cannot prove its token takes one more.
    ///
    /// # Errors
    /// If the device fails.
    pub fn read(&mut self) -> Result<Outputs> {
        let Compiled { program, lowering, .. } = &*self.subgraph.0;
        lowering.read(program, &self.staging, &self.asked, &mut self.reports)?;
        let Reports { tokens, logprobs, distributions, .. } = &mut self.reports;
        let (mut outputs, mut distributions) = (Outputs::default(), distributions.drain(..));
        for (slot, report) in tokens.chunks(program.report_width()).enumerate() {
            let (row, asked) = (&self.rows[slot], self.asked[slot]);
            let distribution = asked.get_distribution().then(|| distributions.next()).flatten();
            let score = row.scored.and(report.last_chunk().copied());
            let has_candidates = match score {
                Some([_, rank]) => rank >= 1.0,
                None => (0.0..program.n_tokens as f32).contains(&report[0]),
            };
            if !has_candidates {
                outputs.0.push(Err(RowError::NoCandidates));
                continue;
            }
            let details = (asked != Readback::default()).then(|| {
                let mut details = Box::new(Details { distribution, ..Details::default() });
                for (ranking, _, columns) in program.readback.sections() {
                    if let Some(n) = asked.get_top(ranking) {
                        let section = &logprobs[slot * program.readback.table_width()..][columns];
                        details.rankings[ranking as usize] = Some(row.ranking(ranking, section, n));
                    }
                }
                if let Some([logprob, rank]) = score {
                    details.rank = Some(rank as usize);
                    // The device form has no infinities, and gives a banned token a value below any live one's.
                    details.rankings[Ranking::Raw as usize].get_or_insert_default().own =
                        if logprob < -LIMIT * 10.0 { f32::NEG_INFINITY } else { logprob };
                }
                details
            });
            let state = row
                .learner
                .as_ref()
                .map(|learner| learner.sampler.next_state(learner.state, report[1].into()));
            outputs.0.push(Ok(Sample {
                token: row.scored.unwrap_or(report[0] as Token),
                seq: slot,
                state,
                details,
            }));
        }
        Ok(outputs)
    }

    /// The number of steps whose results can be collected by a single read.
    pub(crate) fn n_steps(&self) -> usize {
        self.subgraph.0.params.n_steps
    }

    /// Starts staging another step, whose results come after those of the steps before it.
    pub(crate) fn next_step(&mut self) {
        self.staging.clear();
    }
}

impl StagedRow {
    /// Decodes one section of the log-probability table, and keeps its best `n` tokens. They need sorting, because a
    /// device lists them in no order.
    fn ranking(&self, ranking: Ranking, section: &[f32], n: usize) -> RankingLogprobs {
        let (ids, logprobs) = section[1..].split_at(section.len() / 2);
        let present = ids.iter().zip(logprobs).filter(|&(&id, _)| id >= 0.0);
        let mut top: Vec<_> =
            present.map(|(&id, &logprob)| TokenLogprob { token: id as Token, logprob }).collect();
        let key = self.key.filter(|_| ranking == Ranking::Drawn);
        let score =
            |entry: &TokenLogprob| f64::from(entry.logprob) + key.map_or(0.0, |key| key.gumbel(entry.token));
        top.sort_by(|a, b| score(b).total_cmp(&score(a)).then(a.token.cmp(&b.token)));
        top.truncate(n);
        RankingLogprobs { own: section[0], top }
    }
}
