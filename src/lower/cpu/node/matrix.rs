//! Access to the tensors of a running custom op, as slices.

use std::slice;

use ggml_sys::ggml_tensor;

/// A contiguous matrix of four-byte values in host memory.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a>(pub &'a ggml_tensor);

impl<'a> Matrix<'a> {
    /// # Safety
    /// The node has this source, and is running.
    pub(super) unsafe fn source(node: &'a ggml_tensor, index: usize) -> Self {
        // SAFETY: as the caller promises.
        Self(unsafe { &*node.src[index] })
    }

    pub(super) fn shape(self) -> [usize; 2] {
        [self.0.ne[0] as usize, self.0.ne[1] as usize]
    }

    /// Whether a node of the graph wrote the values.
    pub(super) fn is_computed(self) -> bool {
        // SAFETY: a view's base outlives it.
        unsafe { self.0.view_src.as_ref() }.unwrap_or(self.0).op != ggml_sys::GGML_OP_NONE
    }

    /// # Safety
    /// No thread writes to the matrix while the node runs.
    pub(super) unsafe fn values<T>(self) -> &'a [T] {
        // SAFETY: the data has this many values, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.0.data.cast(), self.shape().iter().product()) }
    }

    /// # Safety
    /// As [`values`](Self::values).
    pub(super) unsafe fn row(self, row: usize) -> &'a [f32] {
        // SAFETY: as the caller promises.
        unsafe { &self.values()[row * self.shape()[0]..][..self.shape()[0]] }
    }

    /// # Safety
    /// Nothing else refers to this part of the matrix while the result lives.
    pub(super) unsafe fn part_mut(self, row: usize, columns: std::ops::Range<usize>) -> &'a mut [f32] {
        let [width, n_rows] = self.shape();
        assert!(row < n_rows && columns.end <= width);
        // SAFETY: the part is in bounds, and the caller rules out other references.
        unsafe {
            slice::from_raw_parts_mut(
                self.0.data.cast::<f32>().add(row * width + columns.start),
                columns.len(),
            )
        }
    }

    /// # Safety
    /// As [`part_mut`](Self::part_mut).
    pub(super) unsafe fn row_mut(self, row: usize) -> &'a mut [f32] {
        // SAFETY: as the caller promises.
        unsafe { self.part_mut(row, 0..self.shape()[0]) }
    }
}
