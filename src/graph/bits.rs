//! Rows of bits on a device, as ggml's one-bit type, so that a graph expands a row in one node.

use ggml_sys as sys;

use super::{Buffer, Device, Graph, Index, Tensor};
use crate::Result;

/// A block of ggml's `Q1_0` is an F16 scale followed by this many 32-bit words.
const BLOCK_WORDS: usize = 4;
/// A scale of 1, as an F16.
const UNIT_SCALE: [u8; 2] = 0x3c00u16.to_ne_bytes();

/// A matrix of bits that the host writes and graphs read.
pub(crate) struct Bits {
    pub buffer: Buffer,
}

impl Bits {
    /// A zeroed matrix of `n_rows` rows. Each has `n_bits` bits, rounded up to whole blocks.
    pub(crate) fn new(device: &Device, name: &str, [n_bits, n_rows]: [usize; 2]) -> Result<Self> {
        let shape = [n_bits.next_multiple_of(32 * BLOCK_WORDS), n_rows];
        Ok(Self { buffer: Buffer::of_type(device, name, sys::GGML_TYPE_Q1_0, shape)? })
    }

    /// Overwrites the rows from `first` on, in one write. Returns the bytes written.
    ///
    /// Bit `i` of a row is bit `i % 32` of word `i / 32`, and bits beyond the words are 0.
    pub(crate) fn write<'a>(&self, first: usize, rows: impl Iterator<Item = &'a [u32]>) -> Result<usize> {
        let [n_bits, n_rows] = self.buffer.shape();
        let mut bytes = Vec::new();
        for words in rows {
            let mut words = words.iter().copied();
            for _ in 0..n_bits / (32 * BLOCK_WORDS) {
                let block: [u32; BLOCK_WORDS] = std::array::from_fn(|_| words.next().unwrap_or(0));
                bytes.extend(UNIT_SCALE);
                bytes.extend_from_slice(block.map(u32::to_le_bytes).as_flattened());
            }
        }
        self.buffer.write_bytes(first * (self.buffer.n_bytes() / n_rows), &bytes)?;
        Ok(bytes.len())
    }
}

impl Graph {
    /// The given rows, with 1 for a bit that is set and -1 for one that is clear.
    pub(crate) fn expand_bits<'g>(&'g self, bits: &Bits, rows: Index<'g>) -> Tensor<'g> {
        self.get_rows(self.import(&bits.buffer), bits.buffer.shape(), rows)
    }
}
