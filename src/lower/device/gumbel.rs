//! The keyed noise in stock ggml ops. Every step up to the uniform value is exact in F32.

use super::sieve::TAG;
use crate::graph::{Graph, Tensor, View, Weights};
use crate::program::noise::{self, BLOCK, Key, MODULUS, TABLE_ROWS};
use crate::{Device, Result};

/// A 23-bit term as a fraction of 1.
fn unit(bits: u32) -> f32 {
    bits as f32 / MODULUS as f32
}

/// The table of uniform values, on a device.
pub(super) fn table(device: &Device) -> Result<Weights> {
    let values: Vec<_> = noise::table().into_iter().map(unit).collect();
    Weights::new(device, "noise_table", BLOCK, &values)
}

/// The number of values that [`write_shifts`] writes.
pub(super) fn n_shifts(n_tokens: usize) -> usize {
    2 * (BLOCK + n_tokens.div_ceil(BLOCK))
}

/// Writes what a key adds to the table: each lane's shift, each lane's low bits, each block's shift, and
/// each block's row of the table.
pub(super) fn write_shifts(key: Key, out: &mut [f32]) {
    let (lanes, blocks) = out.split_at_mut(2 * BLOCK);
    for lane in 0..BLOCK {
        let (shift, low) = key.lane(lane);
        (lanes[lane], lanes[BLOCK + lane]) = (unit(shift), (unit(low) + unit(1) / 2.0) * unit(1));
    }
    let n_blocks = blocks.len() / 2;
    for block in 0..n_blocks {
        let (shift, row) = key.block(block);
        // Subtracting 1 keeps the sum of all three terms below 2, where it is exact in F32.
        (blocks[block], blocks[n_blocks + block]) = (unit(shift) - 1.0, row as f32);
    }
}

/// Minus the Gumbel noise of the tokens with these tags, or of the whole vocabulary.
pub(super) fn negated_noise<'g>(
    graph: &'g Graph,
    shifts: View<'g>,
    table: &Weights,
    tags: Option<Tensor<'g>>,
    n_tokens: usize,
) -> Tensor<'g> {
    let n_blocks = n_tokens.div_ceil(BLOCK);
    let [lane_shift, low] = [0, BLOCK].map(|start| shifts.view(start..start + BLOCK));
    let [block_shift, table_row] =
        [0, n_blocks].map(|start| shifts.view(2 * BLOCK + start..2 * BLOCK + start + n_blocks));
    let index = |values: Tensor<'g>, bound| View::from(values).trusted_index(bound);

    let uniform = match tags {
        Some(tags) => {
            // The whole part is a token's block, and the fraction is its lane.
            let blocks = (tags / (TAG * BLOCK as f32)).clamp(0.0, (n_tokens - 1) as f32 / BLOCK as f32);
            let lanes = blocks.fract();
            let (by_block, by_lane) = (index(blocks, n_blocks), index(lanes * BLOCK as f32, BLOCK));
            let place = index((table_row.gather(by_block) + lanes) * BLOCK as f32, TABLE_ROWS * BLOCK);
            let base = graph.constant(table).reshape([1, TABLE_ROWS * BLOCK]).select_rows(place);
            let sum = base.reshape(place.shape()) + block_shift.gather(by_block) + lane_shift.gather(by_lane);
            sum.fract() + low.gather(by_lane)
        }
        None => {
            let rows = table_row.trusted_index(TABLE_ROWS);
            let n_rows = rows.shape()[1];
            let base = graph.lookup(table, rows).reshape([BLOCK, n_blocks, n_rows]);
            let [lane_shift, low] = [lane_shift, low].map(|lanes| lanes.copy().reshape([BLOCK, 1, n_rows]));
            let sum = base + block_shift.copy().reshape([1, n_blocks, n_rows]) + lane_shift;
            (sum.fract() + low).reshape([BLOCK * n_blocks, n_rows]).slice(0..n_tokens)
        }
    };
    exponential(uniform.named("uniform")).ln().named("noise")
}

/// Computes `-ln(1 - u)`. Winners have a `u` near 0, which `1 - u` would round away. So the part of `u` below `SPLIT`
/// goes through the approximation `u / (1 - u/2)`, which is within 2·10⁻⁵ in that range.
fn exponential(u: Tensor<'_>) -> Tensor<'_> {
    const SPLIT: f32 = 1.0 / 64.0;
    let small = u.clamp(0.5f32.powi(48), SPLIT);
    let rest = u.affine(-(1.0 - SPLIT).recip(), (1.0 - SPLIT).recip()).clamp(f32::EPSILON / 2.0, 1.0);
    small / small.affine(-0.5, 1.0) - rest.ln()
}
