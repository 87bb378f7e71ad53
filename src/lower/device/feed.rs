//! The device form's inputs.
//!
//! A list's two header columns are its last block and its number of blocks less one. Reading past the end
//! repeats the last block, so a list uploads only what is live.

use super::DeviceNodes;
use crate::graph::{Buffer, Index, Tensor};
use crate::program::inputs::{LIST_BLOCK, List, Staging};
use crate::program::noise::BLOCK;
use crate::program::{Op, Program};
use crate::{Device, Result};

/// Mask bits in each F32.
pub(super) const MASK_BITS: usize = 16;

pub(super) struct Feed {
    buffer: Buffer,
    n_rows_max: usize,
}

/// The list that an op reads, and the most blocks that it takes in one row.
fn list_of(op: Op, n_tokens: usize) -> Option<(List, usize)> {
    let (list, len) = match op {
        Op::Edit { edits, capacity } => (edits, 4 * capacity.max(1)),
        Op::Mask(mask) => (mask, n_tokens.div_ceil(32) * (32 / MASK_BITS)),
        Op::Noise(noise) => (noise, 2 * (BLOCK + n_tokens.div_ceil(BLOCK))),
        _ => return None,
    };
    Some((list, len.div_ceil(LIST_BLOCK)))
}

impl Feed {
    pub(super) fn new(device: &Device, program: &Program, n_rows_max: usize) -> Result<Self> {
        let lists: usize =
            program.ops.iter().filter_map(|&op| list_of(op, program.n_tokens)).map(|list| list.1).sum();
        let n_blocks = (program.header_width() * n_rows_max).div_ceil(LIST_BLOCK) + 2 + lists * n_rows_max;
        Ok(Self { buffer: Buffer::new(device, "inputs", [LIST_BLOCK, n_blocks])?, n_rows_max })
    }

    pub(super) fn n_bytes(&self) -> usize {
        self.buffer.n_bytes()
    }

    /// The rows' headers, and all blocks.
    pub(super) fn load<'g>(
        &self,
        program: &Program,
        logits: Tensor<'g>,
        rows: Option<Index<'g>>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        let graph = logits.graph();
        let header = graph.scope("inputs", || {
            graph.load_rows(&self.buffer, [program.header_width(), self.n_rows_max], logits.n_rows(), rows)
        });
        (header, graph.load(&self.buffer, self.buffer.shape()).named("lists"))
    }

    /// Uploads the headers, two constant blocks for empty lists, then the live lists.
    pub(super) fn upload(&self, program: &Program, staging: &Staging) -> Result<usize> {
        let (header_width, n_blocks) = (program.header_width(), program.n_tokens.div_ceil(BLOCK));
        let zero_block = (header_width * self.n_rows_max).div_ceil(LIST_BLOCK);
        let mut data = vec![0.0; (zero_block + 1) * LIST_BLOCK];
        data.extend([[0.0, 1.0, 0.0, 0.0]; LIST_BLOCK / 4].as_flattened());
        for (index, row) in staging.rows().enumerate() {
            data[index * header_width..][..header_width].copy_from_slice(row.header);
            for (op, (list, _)) in
                program.ops.iter().filter_map(|&op| Some((op, list_of(op, program.n_tokens)?)))
            {
                let start = data.len();
                if let Op::Edit { .. } = op {
                    // Writing one edit twice is harmless, so the last fills its block.
                    let edits = row.edits(list);
                    let padded = edits.iter().chain(edits.last().into_iter().cycle());
                    data.extend(padded.take(edits.len().next_multiple_of(LIST_BLOCK / 4)).flatten());
                } else if let Op::Mask(_) = op {
                    // Inverted, so that the block of zeros allows everything.
                    let pieces = row.mask(list).iter().flat_map(|word| [!word & 0xffff, !word >> MASK_BITS]);
                    data.extend(pieces.map(|piece| piece as f32));
                } else if let Some(key) = row.key(list) {
                    data.resize(start + 2 * (BLOCK + n_blocks), 0.0);
                    super::gumbel::write_shifts(key, &mut data[start..]);
                }
                data.resize(data.len().next_multiple_of(LIST_BLOCK), 0.0);
                let columns = match (data.len() - start) / LIST_BLOCK {
                    0 => [zero_block + usize::from(matches!(op, Op::Edit { .. })), 0],
                    n => [data.len() / LIST_BLOCK - 1, n - 1],
                };
                data[index * header_width + list.0..][..2]
                    .copy_from_slice(&columns.map(|value| value as f32));
            }
        }
        self.buffer.write(0, &data)?;
        Ok(size_of_val(&data[..]))
    }
}

/// A list for each row.
#[derive(Clone, Copy)]
pub(super) struct Lists<'g> {
    column: usize,
    header: Tensor<'g>,
    blocks: Tensor<'g>,
    n_blocks: usize,
}

impl<'g> DeviceNodes<'g> {
    pub(super) fn lists(&self, op: Op) -> Lists<'g> {
        let (List(column), n_blocks) = list_of(op, self.program.n_tokens).expect("the op reads a list");
        Lists { column, header: self.header, blocks: self.blocks, n_blocks }
    }
}

impl<'g> Lists<'g> {
    /// The lists at their full capacity, as `[values, rows]`.
    pub(super) fn fetch(self) -> Tensor<'g> {
        let (last, span) = (self.header.column(self.column), self.header.column(self.column + 1));
        let n_rows = self.header.n_rows();
        let wanted = self.header.graph().arange(self.n_blocks).repeat([self.n_blocks, n_rows]);
        let blocks = (wanted - span).clamp(f32::MIN, 0.0) + last;
        self.blocks
            .select_rows(blocks.clamp_to_index(self.blocks.n_rows()))
            .reshape([self.n_blocks * LIST_BLOCK, n_rows])
    }
}
