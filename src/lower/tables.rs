//! The device buffers in which a graph leaves its results, and their copies on the host.

use crate::graph::Buffer;
use crate::program::{HeadParams, Program};
use crate::{Device, Readback, Result};

/// The tables that a draw in the graph fills.
pub(crate) struct Tables {
    /// A row of [`Program::report_width`] values for each slot. The token is negative if the row has none.
    pub tokens: Buffer,
    /// For each slot, the sections of [`Readback::sections`].
    pub logprobs: Option<Buffer>,
    /// For each row, the distribution.
    pub distribution: Option<Buffer>,
}

/// The rows of the [`Tables`] that were asked for, and what it took to get them.
#[derive(Default)]
pub(crate) struct Reports {
    pub tokens: Vec<f32>,
    pub logprobs: Vec<f32>,
    /// One for each row that asked, in order.
    pub distributions: Vec<Vec<f32>>,
    pub bytes_read: usize,
    /// The rows that needed all of their logits, because a shortlist or a screen was not enough. They are in order.
    pub whole_rows: Vec<usize>,
    /// For each row, how many rows of the output layer were computed. It is empty if the whole layer was.
    pub head_rows: Vec<usize>,
}

impl Reports {
    /// How many rows of an output layer of `n_tokens` were computed for these rows of the batch.
    pub(crate) fn n_head_rows(&self, rows: std::ops::Range<usize>, n_tokens: usize) -> usize {
        rows.map(|row| self.head_rows.get(row).copied().unwrap_or(n_tokens)).sum()
    }

    /// Replaces `values` by `n_rows` rows of a table, from row `first` on. Returns the bytes read.
    pub(super) fn fetch(table: &Buffer, first: usize, n_rows: usize, values: &mut Vec<f32>) -> Result<usize> {
        let [width, _] = table.shape();
        values.resize(width * n_rows, 0.0);
        if n_rows > 0 {
            table.read(width * first, values)?;
        }
        Ok(size_of_val(&values[..]))
    }
}

impl Tables {
    pub(super) fn new(device: &Device, program: &Program, params: &HeadParams) -> Result<Self> {
        let (readback, n_slots) = (program.readback, params.n_rows_max * params.n_steps);
        let table = |needed: bool, name, shape| needed.then(|| Buffer::new(device, name, shape)).transpose();
        Ok(Self {
            tokens: Buffer::new(device, "tokens", [program.report_width(), n_slots])?,
            logprobs: table(readback.has_tops(), "logprobs", [readback.table_width(), n_slots])?,
            distribution: table(
                readback.get_distribution(),
                "distribution",
                [program.n_tokens, params.n_rows_max],
            )?,
        })
    }

    pub(super) fn n_bytes(&self) -> usize {
        [&self.tokens].into_iter().chain(&self.logprobs).chain(&self.distribution).map(Buffer::n_bytes).sum()
    }

    /// Reads what each slot asks for. Tokens alone take one read.
    pub(super) fn read(&self, asked: &[Readback], reports: &mut Reports) -> Result<()> {
        reports.bytes_read += Reports::fetch(&self.tokens, 0, asked.len(), &mut reports.tokens)?;
        if let Some(table) = &self.logprobs {
            let n_rows = asked.iter().rposition(Readback::has_tops).map_or(0, |last| last + 1);
            reports.bytes_read += Reports::fetch(table, 0, n_rows, &mut reports.logprobs)?;
        }
        if let Some(table) = &self.distribution {
            for slot in (0..asked.len()).filter(|&slot| asked[slot].get_distribution()) {
                let mut distribution = Vec::new();
                reports.bytes_read += Reports::fetch(table, slot, 1, &mut distribution)?;
                reports.distributions.push(distribution);
            }
        }
        Ok(())
    }
}
