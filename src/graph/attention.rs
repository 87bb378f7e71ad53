//! A cache of keys and values, and attention over it.

use std::fmt;

use ggml_sys as sys;

use super::builder::Raw;
use super::{Buffer, Device, Graph, Index, Tensor};
use crate::{Error, Result};

const F16_SIZE: usize = 2;

/// One layer's keys and values, as F16, in cells of one token each. The model decides which token
/// goes to which cell. Like a [`Buffer`], it belongs to the first context whose graph uses it.
pub struct KvCache {
    keys: Buffer,
    values: Buffer,
    head_size: usize,
}

/// What attention adds to its scores, as `[extent, n_tokens]`: 0 where a token sees a cell, and -∞
/// where it does not. Attention looks at the first `extent` cells only.
#[derive(Clone, Copy)]
pub struct AttentionMask<'g> {
    graph: &'g Graph,
    raw: Raw,
    shape: [usize; 2],
}

impl<'g> Tensor<'g> {
    /// Converts a matrix to an attention mask, which every layer can share.
    ///
    /// # Panics
    /// If it is not a matrix.
    pub fn to_mask(self) -> AttentionMask<'g> {
        let shape = self.matrix("to_mask");
        // SAFETY: every backend copies F32 to F16.
        let raw = self.graph.node(|context| unsafe { sys::ggml_cast(context, self.raw, sys::GGML_TYPE_F16) });
        AttentionMask { graph: self.graph, raw, shape }
    }
}

impl KvCache {
    /// A zeroed cache of `[head_size, n_heads, n_cells]`.
    ///
    /// # Errors
    /// If a size is 0 or too large, or the device has no room.
    pub fn new(device: &Device, name: &str, shape: [usize; 3]) -> Result<Self> {
        let [head_size, n_heads, n_cells] = shape;
        if shape.iter().any(|n| !(1..=1 << 24).contains(n)) {
            return Err(Error::invalid(name, format_args!("{shape:?}"), "each size must be from 1 to 2^24"));
        }
        let matrix = [head_size.saturating_mul(n_heads), n_cells];
        let buffer = |part| Buffer::of_type(device, &format!("{name}.{part}"), sys::GGML_TYPE_F16, matrix);
        Ok(Self { keys: buffer("keys")?, values: buffer("values")?, head_size })
    }

    /// The size of a head, the number of heads, and the number of cells.
    pub fn shape(&self) -> [usize; 3] {
        let [width, n_cells] = self.keys.shape();
        [self.head_size, width / self.head_size, n_cells]
    }

    /// Writes each token's keys and values, both `[head_size, n_heads, n_tokens]`, to its cell. Call
    /// it before [`attend`](Self::attend). If a cell comes twice, it gets a mix of the values.
    ///
    /// The values must be finite in F16, whose largest number is 65,504. In a wide batch, a value that overflows can
    /// turn the results of other tokens into NaN, even where its cell is masked.
    ///
    /// # Panics
    /// If the shapes differ, the cells may be out of bounds, or the cache is on another device or
    /// belongs to another context.
    pub fn store<'g>(&self, cells: Index<'g>, keys: Tensor<'g>, values: Tensor<'g>) {
        let [head_size, n_heads, n_cells] = self.shape();
        let shape = [head_size, n_heads, cells.len(), 1];
        assert!(
            keys.shape() == shape && values.shape() == shape && cells.bound() <= n_cells,
            "store: {keys:?} and {values:?} by {cells:?} into {self:?}"
        );
        for (buffer, rows) in [(&self.keys, keys), (&self.values, values)] {
            keys.graph.store_rows(buffer, cells, rows.reshape([head_size * n_heads, cells.len()]));
        }
    }

    /// `softmax(scale * queries · keys + mask) · values`, by ggml's flash attention.
    ///
    /// The queries are `[head_size, n_query_heads, n_tokens]`, and consecutive query heads share a
    /// head of the cache. The result is `[head_size * n_query_heads, n_tokens]`. A token that sees no
    /// cell gets unspecified values.
    ///
    /// # Panics
    /// If the shapes do not fit, the scale is not finite, and as [`store`](Self::store).
    pub fn attend<'g>(&self, queries: Tensor<'g>, mask: AttentionMask<'g>, scale: f32) -> Tensor<'g> {
        let (graph, [head_size, n_heads, n_cells]) = (queries.graph, self.shape());
        let (n_query_heads, [extent, n_tokens]) = (queries.shape()[1], mask.shape);
        assert!(
            queries.shape() == [head_size, n_query_heads, n_tokens, 1]
                && n_query_heads > 0
                && n_query_heads.is_multiple_of(n_heads)
                && extent <= n_cells,
            "attend: {queries:?} with {mask:?} over {self:?}"
        );
        assert!(scale.is_finite(), "attend: the scale {scale} is not finite");
        assert!(std::ptr::eq(graph, mask.graph), "the mask belongs to another graph");

        // ggml wants the heads outermost.
        let [keys, values] = [&self.keys, &self.values].map(|buffer| {
            let (leaf, head_bytes) = (graph.import(buffer), head_size * F16_SIZE);
            let ne = [head_size, extent, n_heads].map(|n| n as i64);
            // SAFETY: the view is the first `extent` cells of the buffer.
            graph.node(|context| unsafe {
                sys::ggml_view_3d(context, leaf, ne[0], ne[1], ne[2], head_bytes * n_heads, head_bytes, 0)
            })
        });
        // SAFETY: the axes are a permutation.
        let queries = graph.node(|context| unsafe { sys::ggml_permute(context, queries.raw, 0, 2, 1, 3) });
        // SAFETY: the shapes agree, and the mask is contiguous F16 with a value for each token and cell.
        let attended = graph.tensor(|context| unsafe {
            let node = sys::ggml_flash_attn_ext(context, queries, keys, values, mask.raw, scale, 0.0, 0.0);
            sys::ggml_prec_set_acc(node, sys::GGML_PREC_F32);
            node
        });
        attended.reshape([head_size * n_query_heads, n_tokens])
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KvCache{:?}", self.shape())
    }
}

impl fmt::Debug for AttentionMask<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AttentionMask{:?}", self.shape)
    }
}
