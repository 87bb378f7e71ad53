//! The device form's inputs, in one array for one upload.
//!
//! Computing a scalar is free on the host but costs a GPU a kernel launch, so the host extends each row's header with
//! values that it derives for each op. The lists of edits are placed right before the headers, so that everything in
//! use is one contiguous range.

use parking_lot::Mutex;

use super::masks::Masks;
use super::ops::{n_derived, write_derived};
use crate::graph::{Buffer, Index, Tensor, View};
use crate::program::inputs::{LIST_BLOCK, PackedEdit, RowInputs, Staging};
use crate::program::{Op, Program};
use crate::{Device, Result};

const EDITS_IN_BLOCK: usize = LIST_BLOCK / 4;
/// An edit that changes nothing.
const NO_EDIT: PackedEdit = [0.0, 1.0, 0.0, 0.0];

/// The most blocks that an op's edits take in one row.
fn n_blocks(op: Op) -> usize {
    if let Op::Edit { capacity, .. } = op { capacity.max(1).div_ceil(EDITS_IN_BLOCK) } else { 0 }
}

/// The device buffers that hold the inputs.
pub(super) struct Feed {
    /// The room for lists of edits, then the headers. The last block of that room holds edits that change nothing.
    buffer: Buffer,
    /// The number of blocks before the headers.
    n_list_blocks: usize,
    header_width: usize,
    n_rows_max: usize,
    pub masks: Option<Masks>,
    scratch: Mutex<Vec<f32>>,
}

impl Feed {
    pub(super) fn new(device: &Device, program: &Program, n_rows_max: usize) -> Result<Self> {
        let ops = || program.ops.iter().copied();
        let width = program.header_width() + ops().map(|op| n_derived(op, program.n_tokens)).sum::<usize>();
        let n_list_blocks = match ops().map(n_blocks).sum::<usize>() {
            0 => 0,
            n => n * n_rows_max + 1,
        };
        let n_masks = ops().filter(|op| matches!(op, Op::Mask(_))).count() * n_rows_max;
        let n_blocks = n_list_blocks + (width * n_rows_max).div_ceil(LIST_BLOCK);
        Ok(Self {
            buffer: Buffer::new(device, "inputs", [LIST_BLOCK, n_blocks])?,
            n_list_blocks,
            header_width: width,
            n_rows_max,
            masks: (n_masks > 0).then(|| Masks::new(device, program.n_tokens, n_masks)).transpose()?,
            scratch: Mutex::default(),
        })
    }

    pub(super) fn n_bytes(&self) -> usize {
        self.buffer.n_bytes() + self.masks.as_ref().map_or(0, Masks::n_bytes)
    }

    /// The header of each row of logits. `rows` gives each its row of inputs.
    pub(super) fn headers<'g>(&self, logits: Tensor<'g>, rows: Option<Index<'g>>) -> Tensor<'g> {
        let (graph, offset) = (logits.graph(), self.n_list_blocks * LIST_BLOCK);
        if let Some(masks) = &self.masks {
            masks.admit(graph);
        }
        let shape = [self.header_width, self.n_rows_max];
        graph.scope("inputs", || graph.load_rows(&self.buffer, offset, shape, logits.n_rows(), rows))
    }

    /// Gathers an op's edits at their full capacity, as `[values, rows]`. For each row, `last` is the list's last block
    /// and `span` its number of blocks less one. Reading past a list's end repeats its last block, so only the blocks
    /// in use need to be uploaded.
    pub(super) fn edits<'g>(&self, op: Op, last: View<'g>, span: View<'g>, logits: Tensor<'g>) -> Tensor<'g> {
        let (graph, n_rows, n_blocks) = (logits.graph(), logits.n_rows(), n_blocks(op));
        let wanted = graph.arange(n_blocks).repeat([n_blocks, n_rows]);
        let blocks = ((wanted - span).clamp(f32::MIN, 0.0) + last).clamp_to_index(self.n_list_blocks);
        let all = graph.load(&self.buffer, [LIST_BLOCK, self.n_list_blocks]).named("lists");
        all.select_rows(blocks).reshape([n_blocks * LIST_BLOCK, n_rows])
    }

    /// Packs and uploads a step's inputs. Returns the bytes written.
    pub(super) fn upload(&self, program: &Program, staging: &Staging) -> Result<usize> {
        let blocks_of = |row: RowInputs<'_>, op| match op {
            Op::Edit { edits, .. } => row.edits(edits).len().div_ceil(EDITS_IN_BLOCK),
            _ => 0,
        };
        let n_live: usize =
            staging.rows().flat_map(|row| program.ops.iter().map(move |&op| blocks_of(row, op))).sum();
        let n_blocks = self.n_list_blocks.min(n_live + 1);

        let data = &mut *self.scratch.lock();
        data.clear();
        data.resize(n_blocks * LIST_BLOCK + staging.rows().len() * self.header_width, 0.0);
        let (lists, headers) = data.split_at_mut(n_blocks * LIST_BLOCK);
        let edits = lists.as_chunks_mut().0;
        edits[n_live * EDITS_IN_BLOCK..].fill(NO_EDIT);
        let first_block = self.n_list_blocks - n_blocks;
        let mut lists = Lists { edits, first_block, n_used: 0, masks: Vec::new() };
        for (row, mut header) in staging.rows().zip(headers.chunks_mut(self.header_width)) {
            let mut take = |n| header.split_off_mut(..n).expect("the header has every op's columns");
            take(row.header.len()).copy_from_slice(row.header);
            program
                .ops
                .iter()
                .for_each(|&op| write_derived(op, row, take(n_derived(op, row.n_tokens)), &mut lists));
        }

        let mask_bytes = self.masks.as_ref().map_or(Ok(0), |masks| masks.upload(&lists.masks))?;
        self.buffer.write(first_block * LIST_BLOCK, data)?;
        Ok(size_of_val(&data[..]) + mask_bytes)
    }
}

/// The lists of a step, while they are filled.
pub(super) struct Lists<'a> {
    edits: &'a mut [PackedEdit],
    /// The block of the buffer at which `edits` starts.
    first_block: usize,
    /// The number of blocks that are filled.
    n_used: usize,
    pub masks: Vec<&'a [u32]>,
}

impl Lists<'_> {
    /// Appends a list, and returns its last block and its number of blocks less one. An empty list gets the block of
    /// edits that change nothing.
    pub(super) fn add_edits(&mut self, edits: &[PackedEdit]) -> [usize; 2] {
        let Some(&last) = edits.last() else {
            return [self.first_block + self.edits.len() / EDITS_IN_BLOCK - 1, 0];
        };
        let n_blocks = edits.len().div_ceil(EDITS_IN_BLOCK);
        let blocks = &mut self.edits[self.n_used * EDITS_IN_BLOCK..][..n_blocks * EDITS_IN_BLOCK];
        blocks[..edits.len()].copy_from_slice(edits);
        // Applying an edit twice is harmless, so the last edit is repeated to fill its block.
        blocks[edits.len()..].fill(last);
        self.n_used += n_blocks;
        [self.first_block + self.n_used - 1, n_blocks - 1]
    }
}
