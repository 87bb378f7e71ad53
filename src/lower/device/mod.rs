//! The device form: a program in stock ggml ops, which every backend can run.

mod draw;
mod feed;
mod gumbel;
mod masks;
mod ops;
mod reduce;
mod rows;
mod score;
mod shortlist;
mod sieve;

use draw::Observed;
use feed::Feed;
pub(crate) use rows::DeviceRows;
pub(super) use score::Scorer;
pub(super) use shortlist::Packer;

use super::tables::Tables;
use crate::graph::{Index, Tensor, View, Weights};
use crate::program::inputs::Staging;
use crate::program::{HeadParams, Op, Program};
use crate::{Device, Result};

/// The device memory of this form: its inputs, its noise table and its result tables.
pub(crate) struct DeviceForm {
    feed: Feed,
    noise_table: Option<Weights>,
    pub(super) tables: Tables,
}

impl DeviceForm {
    pub(super) fn new(device: &Device, program: &Program, params: &HeadParams) -> Result<Self> {
        Ok(Self {
            feed: Feed::new(device, program, params.n_rows_max)?,
            noise_table: program.has_noise().then(|| gumbel::table(device)).transpose()?,
            tables: Tables::new(device, program, params)?,
        })
    }

    pub(super) fn n_bytes(&self) -> usize {
        self.feed.n_bytes() + self.noise_table.as_ref().map_or(0, Weights::n_bytes) + self.tables.n_bytes()
    }

    pub(super) fn upload(&self, program: &Program, staging: &Staging) -> Result<usize> {
        self.feed.upload(program, staging)
    }
}

/// Builds the device form's nodes, one op at a time.
pub(super) struct DeviceNodes<'g> {
    form: &'g DeviceForm,
    program: &'g Program,
    /// The model's logits.
    raw: Tensor<'g>,
    /// Maps each row of logits to its row of inputs. Without it, they are in the same order.
    input_rows: Option<Index<'g>>,
    pub header: Tensor<'g>,
    /// The ops that are yet to be lowered.
    ops: &'g [Op],
    /// The first of the next op's derived columns in the header.
    next_column: usize,
    pub rows: DeviceRows<'g>,
    /// Each row's shifts of the noise table.
    shifts: Option<View<'g>>,
    observed: Option<Observed<'g>>,
}

impl<'g> DeviceNodes<'g> {
    pub(super) fn new(
        form: &'g DeviceForm,
        program: &'g Program,
        raw: Tensor<'g>,
        input_rows: Option<Index<'g>>,
    ) -> Self {
        let (header, ops, next_column) =
            (form.feed.headers(raw, input_rows), &program.ops[..], program.header_width());
        let rows = DeviceRows::new(raw, program.n_tokens);
        Self { form, program, raw, input_rows, header, ops, next_column, rows, shifts: None, observed: None }
    }
}
