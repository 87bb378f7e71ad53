//! The shortlist form: the graph sends back a few kilobytes of each row, and the kernel proves the token
//! from them, or else reads that one row.
//!
//! The kernel runs after the read, not as a node: a node on the CPU would make every micro-batch of a
//! prompt wait for the device.

use parking_lot::Mutex;

use super::cpu::{self, Finisher, Reply, Report};
use super::device::Packer;
use super::tables::Reports;
use crate::graph::{Buffer, Index, Tensor};
use crate::program::inputs::Staging;
use crate::program::{HeadParams, Program, Request, Shortlist};
use crate::{Device, Readback, Result};

pub(crate) struct ShortlistForm {
    /// Each row's logits. The model's own are overwritten by its next micro-batch.
    kept: Buffer,
    /// `None` if whole rows are short enough to send.
    packer: Option<Packer>,
    host: Mutex<Host>,
}

struct Host {
    finisher: Finisher,
    /// What the last upload asked of each row.
    requests: Vec<Request>,
    /// What the last read brought.
    values: Vec<f32>,
}

impl ShortlistForm {
    pub(super) fn new(device: &Device, program: &Program, params: &HeadParams) -> Result<Self> {
        let packer = Shortlist::new(program).map(|shortlist| Packer::new(device, shortlist, params));
        let finisher = Finisher::new(program.n_tokens);
        Ok(Self {
            kept: Buffer::new(device, "kept", [program.n_tokens, params.n_rows_max])?,
            packer: packer.transpose()?,
            host: Mutex::new(Host { finisher, requests: Vec::new(), values: Vec::new() }),
        })
    }

    pub(super) fn n_bytes(&self) -> usize {
        self.kept.n_bytes() + self.packer.as_ref().map_or(0, Packer::n_bytes)
    }

    /// Adds the nodes. `rows` gives each row of logits its row of inputs and results.
    pub(super) fn attach<'g>(&self, logits: Tensor<'g>, rows: Option<Index<'g>>) {
        let (graph, [n_tokens, _]) = (logits.graph(), self.kept.shape());
        let logits = logits.truncate(n_tokens);
        graph.scope("keep", || graph.store_at(&self.kept, rows, logits));
        self.packer.iter().for_each(|packer| packer.pack(logits, rows));
    }

    /// Returns the bytes written.
    pub(super) fn upload(&self, program: &Program, staging: &Staging) -> Result<usize> {
        let Some(packer) = &self.packer else { return Ok(0) };
        let requests = &mut self.host.lock().requests;
        requests.resize_with(staging.rows().len(), Request::default);
        for (request, row) in requests.iter_mut().zip(staging.rows()) {
            cpu::plan(request, &packer.shortlist, &program.ops, row);
        }
        packer.upload(requests)
    }

    pub(super) fn read(
        &self,
        program: &Program,
        staging: &Staging,
        asked: &[Readback],
        reports: &mut Reports,
    ) -> Result<()> {
        let Host { finisher, requests, values } = &mut *self.host.lock();
        let table = self.packer.as_ref().map_or(&self.kept, |packer| &packer.lists);
        reports.bytes_read += Reports::fetch(table, 0, asked.len(), values)?;

        let Reports { tokens, logprobs, distributions, bytes_read, whole_rows, .. } = reports;
        whole_rows.clear();
        let (n_tokens, layout) = (program.n_tokens, program.readback);
        tokens.resize(asked.len() * program.report_width(), 0.0);
        logprobs.resize(asked.len() * layout.table_width(), 0.0);
        for (index, (inputs, values)) in staging.rows().zip(values.chunks(table.shape()[0])).enumerate() {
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
