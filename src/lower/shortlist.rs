//! The shortlist form: the graph sends back a few kilobytes of each row, and the kernel proves the token
//! from them, or else reads that one row.
//!
//! The kernel runs after the read, not as a node: a node on the CPU would make every micro-batch of a
//! prompt wait for the device.

use std::ops::Range;

use parking_lot::Mutex;

use super::cpu::{self, Finisher, Reply, Report};
use super::device::{Packer, Scorer};
use super::tables::Reports;
use crate::graph::{Buffer, Index, Tensor};
use crate::program::inputs::{RowInputs, Staging};
use crate::program::{HeadParams, Program, SCORE_WIDTH, Shortlist, ShortlistRequest};
use crate::{Device, Readback, Result};

pub(crate) struct ShortlistForm {
    /// A copy of each row's logits, in case the row must be read. The model's next micro-batch overwrites the
    /// originals.
    kept: Buffer,
    /// `None` if whole rows are short enough to send.
    packer: Option<Packer>,
    scorer: Option<Scorer>,
    host: Mutex<HostMemory>,
}

/// The host's memory, which every step reuses.
struct HostMemory {
    finisher: Finisher,
    /// What the last upload asked of each row.
    requests: Vec<ShortlistRequest>,
    /// The values of the last read from the device.
    values: Vec<f32>,
}

impl ShortlistForm {
    pub(super) fn new(device: &Device, program: &Program, params: &HeadParams) -> Result<Self> {
        let packer = Shortlist::new(program).map(|shortlist| Packer::new(device, shortlist, params));
        let finisher = Finisher::new(program.n_tokens);
        Ok(Self {
            kept: Buffer::new(device, "kept", [program.n_tokens, params.n_rows_max])?,
            packer: packer.transpose()?,
            scorer: program.readback.score.then(|| Scorer::new(device, params)).transpose()?,
            host: Mutex::new(HostMemory { finisher, requests: Vec::new(), values: Vec::new() }),
        })
    }

    pub(super) fn n_bytes(&self) -> usize {
        self.kept.n_bytes()
            + self.packer.as_ref().map_or(0, Packer::n_bytes)
            + self.scorer.as_ref().map_or(0, Scorer::n_bytes)
    }

    /// Adds the nodes. `rows` gives each row of logits its row of inputs and results.
    pub(super) fn attach<'g>(&self, logits: Tensor<'g>, rows: Option<Index<'g>>) {
        let (graph, [n_tokens, _]) = (logits.graph(), self.kept.shape());
        let logits = logits.truncate(n_tokens);
        graph.scope("keep", || graph.store_at(&self.kept, rows, logits));
        if let Some(packer) = &self.packer {
            packer.pack(logits, rows);
        }
        if let Some(scorer) = &self.scorer {
            scorer.attach(logits, rows);
        }
    }

    /// Plans each row's request, and uploads it with any tokens to score. Returns the bytes written.
    pub(super) fn upload(&self, program: &Program, staging: &Staging) -> Result<usize> {
        let scorer = self.scorer.as_ref().filter(|_| staging.rows().any(|row| row.scored().is_some()));
        let n_bytes = scorer.map_or(Ok(0), |scorer| scorer.upload(staging))?;
        let Some(packer) = &self.packer else { return Ok(n_bytes) };
        let requests = &mut self.host.lock().requests;
        requests.resize_with(staging.rows().len(), ShortlistRequest::default);
        for (request, row) in requests.iter_mut().zip(staging.rows()) {
            cpu::plan(request, &packer.shortlist, &program.ops, row);
        }
        Ok(n_bytes + packer.upload(requests)?)
    }

    /// Reads the shortlists, and runs the kernel on each row to fill `reports`.
    pub(super) fn read(
        &self,
        program: &Program,
        staging: &Staging,
        asked: &[Readback],
        reports: &mut Reports,
    ) -> Result<()> {
        let HostMemory { finisher, requests, values } = &mut *self.host.lock();
        let Reports { tokens, logprobs, distributions, bytes_read, whole_rows, .. } = reports;
        whole_rows.clear();
        let (n_tokens, layout) = (program.n_tokens, program.readback);
        tokens.resize(asked.len() * program.report_width(), 0.0);
        logprobs.resize(asked.len() * layout.table_width(), 0.0);
        if let Some(scorer) = &self.scorer {
            let rows = span(staging, |row| row.scored().is_some());
            *bytes_read += Reports::fetch(&scorer.scores, rows.start, rows.len(), values)?;
            let reports = tokens.chunks_mut(program.report_width()).skip(rows.start);
            for (report, score) in reports.zip(values.chunks(SCORE_WIDTH)) {
                report[program.report_width() - SCORE_WIDTH..].copy_from_slice(score);
            }
        }

        let table = self.packer.as_ref().map_or(&self.kept, |packer| &packer.lists);
        let rows = span(staging, |row| row.draws());
        *bytes_read += Reports::fetch(table, rows.start, rows.len(), values)?;
        let lists = staging.rows().enumerate().skip(rows.start).zip(values.chunks(table.shape()[0]));
        for ((index, inputs), values) in lists.filter(|((_, inputs), _)| inputs.draws()) {
            let reply =
                self.packer.as_ref().zip(requests.get(index)).map(|(Packer { shortlist, .. }, request)| {
                    Reply { shortlist, request, packed: shortlist.unpack(values) }
                });
            let read = |logits: &mut [f32]| {
                if self.packer.is_none() {
                    logits.copy_from_slice(values);
                    return Ok(());
                }
                whole_rows.push(index);
                *bytes_read += size_of_val(logits);
                self.kept.read(index * n_tokens, logits)
            };
            let mut distribution = asked[index].get_distribution().then(|| vec![0.0; n_tokens]);
            let mut report = Report {
                layout,
                asked: asked[index],
                token: &mut tokens[index * program.report_width()..][..program.report_width()],
                logprobs: &mut logprobs[index * layout.table_width()..][..layout.table_width()],
                distribution: distribution.as_deref_mut(),
            };
            finisher.finish(&program.ops, inputs, reply, read, &mut report)?;
            distributions.extend(distribution);
        }
        Ok(())
    }
}

/// The range from the first row that is `wanted` to the last, so that one read covers them all.
fn span(staging: &Staging, wanted: impl Fn(RowInputs<'_>) -> bool) -> Range<usize> {
    let mut rows = staging.rows().enumerate().filter(|&(_, row)| wanted(row)).map(|(index, _)| index);
    rows.next().map_or(0..0, |first| first..rows.last().unwrap_or(first) + 1)
}
