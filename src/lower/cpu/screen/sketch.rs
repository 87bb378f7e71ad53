//! The low-bit copy of an output layer's weights.
//!
//! Each row has the mean row subtracted, is rotated, and is rounded to 8 levels. It is then scaled so that its error
//! `e` is orthogonal to the original row, as in RaBitQ (Gao and Long, 2024). The rotation leaves `e` pointing anywhere
//! among the other `d - 1` directions, so its product with any hidden state `h` has a standard deviation of at most
//! `|e| |h| / √(d - 1)`.

use std::ops::Range;

use super::dot::{COLUMNS, ROWS, Tile};
use super::rotation::{Column, Rotation};
use crate::error::Unscreened;
use crate::graph::Threads;
use crate::lower::cpu::block::for_vectors;
use crate::lower::cpu::simd::{Isa, Lanes, MAX_LANES, vectorize};
use crate::program::noise::BLOCK;

/// The number of rows that a thread takes at a time, both to make the copy and to scan it.
pub(super) const CHUNK: usize = 4 * BLOCK;
/// A code from 0 to 7 stands for `code - MIDDLE` steps.
pub(super) const MIDDLE: f32 = 3.5;
/// The step between 8 levels that gives the least error on normally distributed values, in standard deviations.
const STEP: f32 = 0.586;
/// A further error, as a share of a row's length, that allows for rounding the query to bytes and for ggml's own
/// rounding.
const ROUNDING: f32 = 0.02;
/// A row whose squared length is below this counts as zero. A row whose squared length is above its reciprocal is
/// refused.
const TINY: f32 = 1e-30;
/// The mean row is estimated from up to this many runs of 16 rows. The bounds hold for any vector in its place.
const N_MEAN_RUNS: usize = 64;

/// Decodes some rows of weights into a slice of their size.
pub(crate) type Decode<'a> = &'a (dyn Fn(Range<usize>, &mut [f32]) -> Result<(), Unscreened> + Sync);

/// A row's step as an F32, whose lowest byte holds the error of its values, in 128ths of that step.
#[derive(Clone, Copy, Default)]
pub(super) struct Scale(u32);

impl Scale {
    /// The byte adds at most 3·10⁻⁵ to the step, which [`ROUNDING`] allows for.
    #[inline(always)]
    pub(super) fn step(self) -> f32 {
        f32::from_bits(self.0)
    }

    /// The root mean square of the error in the row's values.
    #[inline(always)]
    fn error(self) -> f32 {
        self.step() * (self.0 & 0xff) as i32 as f32 / 128.0
    }
}

/// Up to [`CHUNK`] rows, in panels of 16. The last panel is padded with unspecified rows.
pub(super) struct Chunk {
    pub tiles: Vec<Tile>,
    pub scales: Vec<[Scale; ROWS]>,
}

/// An output layer's weights at 3 bits each, and 32 bits for each row.
pub(crate) struct Sketch {
    pub(super) isa: Isa,
    pub(super) n_rows: usize,
    /// The number of columns in the copy: the layer's width, padded to whole tiles.
    pub(super) width: usize,
    pub(super) mean: Vec<f32>,
    pub(super) rotation: Rotation,
    pub(super) chunks: Vec<Chunk>,
    /// A variance that every estimate has, for each unit of `|h|²`, because the product with the mean row is rounded.
    least_variance: f32,
}

impl Sketch {
    /// The bytes that the copy takes for each row of `width` weights.
    pub(crate) fn row_bytes(width: usize) -> usize {
        width.div_ceil(COLUMNS) * size_of::<Tile>() / ROWS + size_of::<Scale>()
    }

    /// Quantises a matrix of `[width, n_rows]` weights, whose rows `decode` provides.
    pub(crate) fn new(
        threads: &mut Threads,
        shape: [usize; 2],
        decode: Decode<'_>,
    ) -> Result<Self, Unscreened> {
        Self::with_isa(Isa::widest(), threads, shape, decode)
    }

    pub(super) fn with_isa(
        isa: Isa,
        threads: &mut Threads,
        [width, n_rows]: [usize; 2],
        decode: Decode<'_>,
    ) -> Result<Self, Unscreened> {
        let (mean, padded) = (mean_row([width, n_rows], decode)?, width.next_multiple_of(COLUMNS));
        let least_variance =
            (ROUNDING.powi(2) * mean.iter().map(|x| x * x).sum::<f32>() + 100.0 * TINY) / (padded - 1) as f32;
        if !(0.0..TINY.recip()).contains(&least_variance) {
            return Err(Unscreened::Weights);
        }
        let rotation = Rotation::new(padded);
        let mut sketch =
            Self { isa, n_rows, width: padded, mean, rotation, chunks: Vec::new(), least_variance };
        let chunks = threads.map(n_rows.div_ceil(CHUNK), |index| sketch.chunk(index, decode))?;
        sketch.chunks = chunks.into_iter().collect::<Result<_, _>>()?;
        Ok(sketch)
    }

    pub(crate) fn n_bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| size_of_val(&chunk.tiles[..]) + size_of_val(&chunk.scales[..])).sum()
    }

    /// The standard deviation of a row's estimate, for a hidden state of length 1.
    #[inline(always)]
    pub(super) fn deviation(&self, scale: Scale) -> f32 {
        let width = self.width as f32;
        (scale.error() * scale.error() * (width / (width - 1.0)) + self.least_variance).sqrt()
    }

    pub(in crate::lower::cpu) fn n_chunks(&self) -> usize {
        self.chunks.len()
    }

    /// The tokens of a chunk, padded to whole blocks.
    pub(in crate::lower::cpu) fn chunk_tokens(&self, chunk: usize) -> Range<usize> {
        chunk * CHUNK..self.n_rows.next_multiple_of(BLOCK).min((chunk + 1) * CHUNK)
    }

    pub(super) fn scale(&self, row: usize) -> Scale {
        self.chunks[row / CHUNK].scales[row % CHUNK / ROWS][row % ROWS]
    }

    fn chunk(&self, index: usize, decode: Decode<'_>) -> Result<Chunk, Unscreened> {
        let (start, end, width) = (index * CHUNK, self.n_rows.min((index + 1) * CHUNK), self.mean.len());
        let n_panels = (end - start).div_ceil(ROWS);
        let tiles = Vec::with_capacity(n_panels * self.width / COLUMNS);
        let mut chunk = Chunk { tiles, scales: Vec::with_capacity(n_panels) };
        let mut rows = vec![0.0; ROWS * width];
        let mut columns = vec![Column::default(); self.width];
        for first in (start..end).step_by(ROWS) {
            let panel = first..end.min(first + ROWS);
            decode(panel.clone(), &mut rows[..panel.len() * width])?;
            let (rows, columns, tiles) = (&rows, &mut columns, &mut chunk.tiles);
            let scales = vectorize!(self.isa, |s| {
                transpose(s, rows, &self.mean, columns);
                self.rotation.apply(s, columns);
                quantize(s, columns, tiles)
            });
            chunk.scales.push(scales.ok_or(Unscreened::Weights)?);
        }
        Ok(chunk)
    }
}

fn mean_row([width, n_rows]: [usize; 2], decode: Decode<'_>) -> Result<Vec<f32>, Unscreened> {
    let (mut sum, mut rows, mut count) = (vec![0.0; width], vec![0.0; ROWS * width], 0);
    for first in (0..n_rows).step_by(n_rows.div_ceil(N_MEAN_RUNS).max(ROWS)) {
        let run = first..n_rows.min(first + ROWS);
        let rows = &mut rows[..run.len() * width];
        count += run.len();
        decode(run, rows)?;
        rows.chunks_exact(width).for_each(|row| sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += x));
    }
    Ok(sum.into_iter().map(|sum| sum / count as f32).collect())
}

/// Subtracts the mean from 16 rows, and transposes them into columns. Columns beyond the rows' end are 0.
#[inline(always)]
fn transpose<S: Lanes>(s: S, rows: &[f32], mean: &[f32], columns: &mut [Column]) {
    let (width, n) = (mean.len(), s.lanes());
    let n_whole = width / n * n;
    for first in (0..n_whole).step_by(n) {
        for_vectors!(s, at in ROWS, {
            let mut square = [s.splat(0.0); MAX_LANES];
            for (row, values) in square[..n].iter_mut().enumerate() {
                *values = s.load(rows, (at + row) * width + first) - s.load(mean, first);
            }
            // Repeating a perfect shuffle log2(n) times transposes an n × n square.
            for _ in 0..n.ilog2() {
                let before = square;
                for pair in 0..n / 2 {
                    [square[2 * pair].1, square[2 * pair + 1].1] =
                        s.zip(before[pair].1, before[pair + n / 2].1);
                }
            }
            for (values, column) in square.iter().zip(&mut columns[first..first + n]) {
                values.store(&mut column.0, at);
            }
        });
    }
    for (at, column) in columns.iter_mut().enumerate().skip(n_whole) {
        column.0 = std::array::from_fn(|row| mean.get(at).map_or(0.0, |mean| rows[row * width + at] - mean));
    }
}

/// Appends the tiles of 16 rotated rows, and returns their scales. `None` if a row is not finite, or is huge.
#[inline(always)]
fn quantize<S: Lanes>(s: S, columns: &[Column], tiles: &mut Vec<Tile>) -> Option<[Scale; ROWS]> {
    let width = columns.len() as f32;
    // For each row: its squared length, its product with its levels, and their squared length.
    let [mut squares, mut products, mut level_squares] = [[0.0f32; ROWS]; 3];
    for_vectors!(s, at in ROWS, {
        let mut sums = [s.splat(0.0); 4];
        for columns in columns.as_chunks::<4>().0 {
            for (sum, column) in sums.iter_mut().zip(columns) {
                *sum = s.load(&column.0, at).mul_add(s.load(&column.0, at), *sum);
            }
        }
        (sums[0] + sums[1] + sums[2] + sums[3]).store(&mut squares, at);
    });
    let per_step = squares.map(|square| (STEP * (square.max(TINY) / width).sqrt()).recip());

    // Adding this rounds to a whole number, and leaves that in the lowest bits.
    let (rounder, middle) = (s.splat((1 << 23) as f32), s.splat(MIDDLE));
    for columns in columns.as_chunks::<COLUMNS>().0 {
        let mut runs = [[0; ROWS]; COLUMNS / 4];
        for_vectors!(s, at in ROWS, {
            let (mut product, mut level_square) = (s.splat(0.0), s.splat(0.0));
            for (run, columns) in runs.iter_mut().zip(columns.as_chunks::<4>().0) {
                let mut word = s.splat_u32s(0);
                for (byte, column) in (0..).zip(columns) {
                    let value = s.load(&column.0, at);
                    let code = value.mul_add(s.load(&per_step, at), middle).max(s.splat(0.0));
                    let code = code.keep(code.lt(7.0), 7.0) + rounder;
                    let level = code - rounder - middle;
                    product = level.mul_add(value, product);
                    level_square = level.mul_add(level, level_square);
                    let bits = s.and_u32s(s.transmute_u32s_f32s(code.1), s.splat_u32s(7));
                    word = s.or_u32s(word, s.wrapping_dyn_shl_u32s(bits, s.splat_u32s(8 * byte)));
                }
                S::as_mut_simd_u32s(&mut run[at..]).0[0] = word;
            }
            (s.load(&products, at) + product).store(&mut products, at);
            (s.load(&level_squares, at) + level_square).store(&mut level_squares, at);
        });
        tiles.push(Tile::pack(&runs));
    }

    let mut scales = [Scale::default(); ROWS];
    for (row, scale) in scales.iter_mut().enumerate().filter(|&(row, _)| !(0.0..TINY).contains(&squares[row]))
    {
        let step = squares[row] / products[row];
        // The copy is the row plus an orthogonal error, so the squares of their lengths add up.
        let error = level_squares[row] - (1.0 - ROUNDING.powi(2)) * (squares[row] / step / step);
        let byte = (128.0 * (error / width).sqrt()).ceil();
        if !(squares[row] < TINY.recip() && byte < 256.0) {
            return None;
        }
        *scale = Scale(step.to_bits() & !0xff | byte as u32);
    }
    Some(scales)
}
