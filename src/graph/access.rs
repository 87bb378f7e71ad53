//! Nodes that read and write what outlives a graph: buffers and weights.

use ggml_sys as sys;

use super::builder::Raw;
use super::tensor::dims;
use super::{Buffer, Graph, Index, Tensor, Weights};

/// A view that starts at a multiple of this many values is aligned on every backend.
const OFFSET_ALIGNMENT: usize = 64;

impl Graph {
    /// A buffer's first values, in the given shape.
    ///
    /// The result is a view: a node that runs after a store to the buffer sees the new values. To keep
    /// the old ones, compute what is stored from a [`slice`](Tensor::slice) of them, which is a copy.
    ///
    /// # Panics
    /// If the buffer is too small, is on another device or belongs to another context.
    pub fn load<const N: usize>(&self, buffer: &Buffer, shape: [usize; N]) -> Tensor<'_> {
        self.load_at(buffer, 0, shape)
    }

    /// As [`load`](Self::load), from the value at `offset`, which must be a multiple of [`OFFSET_ALIGNMENT`].
    fn load_at<const N: usize>(&self, buffer: &Buffer, offset: usize, shape: [usize; N]) -> Tensor<'_> {
        let ([width, n_rows], ne) = (buffer.shape(), dims(shape));
        assert!(
            offset.is_multiple_of(OFFSET_ALIGNMENT)
                && offset + ne.iter().product::<i64>() as usize <= width * n_rows,
            "load: {shape:?} from [{width}, {n_rows}]"
        );
        let leaf = self.import(buffer);
        let nb = |dim: usize| ne[..dim].iter().product::<i64>() as usize * size_of::<f32>();
        // SAFETY: the view is contiguous and inside the buffer.
        self.tensor(|context| unsafe {
            sys::ggml_view_4d(
                context,
                leaf,
                ne[0],
                ne[1],
                ne[2],
                ne[3],
                nb(1),
                nb(2),
                nb(3),
                offset * size_of::<f32>(),
            )
        })
    }

    /// Rows of the matrix at `offset` in a buffer: those at `rows`, or else the first `n_rows`.
    pub(crate) fn load_rows<'g>(
        &'g self,
        buffer: &Buffer,
        offset: usize,
        shape: [usize; 2],
        n_rows: usize,
        rows: Option<Index<'g>>,
    ) -> Tensor<'g> {
        match rows {
            Some(rows) => self.load_at(buffer, offset, shape).select_rows(rows),
            None => self.load_at(buffer, offset, [shape[0], n_rows]),
        }
    }

    /// Writes `values` to the start of a buffer. The write runs after every node that earlier stores depend on.
    ///
    /// # Panics
    /// As [`load`](Self::load).
    pub fn store<'g>(&'g self, buffer: &Buffer, values: Tensor<'g>) {
        let (from, to) = (self.copy_if_view_of(buffer, values), self.load(buffer, values.shape()).raw);
        // SAFETY: both are F32 and have one shape.
        self.expand(self.node(|context| unsafe { sys::ggml_cpy(context, from, to) }));
    }

    /// Writes row `i` of `values` to row `rows[i]` of a buffer, in the same order as [`store`](Self::store). If an
    /// index occurs twice, its row gets a mix of the values.
    ///
    /// # Panics
    /// If the shapes differ or the indices may be out of bounds, and as [`load`](Self::load).
    pub fn store_rows<'g>(&'g self, buffer: &Buffer, rows: Index<'g>, values: Tensor<'g>) {
        let [width, n_rows] = buffer.shape();
        assert!(
            values.shape() == [width, rows.len(), 1, 1] && rows.bound() <= n_rows,
            "store_rows: {:?} by {rows:?} into [{width}, {n_rows}]",
            values.shape()
        );
        let (to, from, rows) = (self.import(buffer), self.copy_if_view_of(buffer, values), rows.flat(self));
        // SAFETY: the shapes agree, and the indices are in bounds.
        self.expand(self.node(|context| unsafe { sys::ggml_set_rows(context, to, from, rows) }));
    }

    /// Calls [`store_rows`](Self::store_rows) if `rows` is given, and [`store`](Self::store) otherwise.
    pub(crate) fn store_at<'g>(&'g self, buffer: &Buffer, rows: Option<Index<'g>>, values: Tensor<'g>) {
        match rows {
            Some(rows) => self.store_rows(buffer, rows, values),
            None => self.store(buffer, values),
        }
    }

    /// The given rows of a matrix, as `[width, rows.len()]`.
    ///
    /// # Panics
    /// If the indices may be out of bounds, or the matrix is on another device.
    pub fn lookup<'g>(&'g self, table: &Weights, rows: Index<'g>) -> Tensor<'g> {
        self.get_rows(self.leaf(&table.0), table.shape(), rows)
    }

    /// The given rows of `table`, converted to F32. The table is a matrix of this `shape`, and may have any type.
    pub(super) fn get_rows<'g>(&'g self, table: Raw, shape: [usize; 2], rows: Index<'g>) -> Tensor<'g> {
        assert!(rows.bound() <= shape[1], "lookup: {rows:?} in {shape:?}");
        dims([shape[0], rows.len()]);
        let rows = rows.flat(self);
        // SAFETY: the indices are one row, and in bounds.
        self.tensor(|context| unsafe { sys::ggml_get_rows(context, table, rows) })
    }

    /// F32 weights as a tensor.
    ///
    /// # Panics
    /// If they have another type, or are on another device.
    pub fn constant(&self, weights: &Weights) -> Tensor<'_> {
        assert!(weights.0.kind() == sys::GGML_TYPE_F32, "constant: the weights are not F32");
        dims(weights.shape());
        Tensor { graph: self, raw: self.leaf(&weights.0) }
    }

    /// `values`, or a copy if they are a view of the buffer that they are to be written to.
    fn copy_if_view_of(&self, buffer: &Buffer, values: Tensor<'_>) -> Raw {
        let raw = self.own(values);
        // SAFETY: the tensor is live.
        let overlaps = unsafe { (*raw).view_src } == buffer.allocation.tensor;
        if overlaps { values.unary(sys::ggml_cont).raw } else { raw }
    }
}
