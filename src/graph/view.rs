//! A view of some columns of a matrix, which can be used without a copy.
//!
//! On a GPU each copy costs a kernel launch. But only the operations in this file respect a tensor's strides on every
//! backend, which is why a [`View`] is not a [`Tensor`].

use std::ops::{Add, Div, Mul, Range, Sub};

use ggml_sys as sys;

use super::{Index, Tensor};

/// A matrix whose rows are contiguous, but may lie apart and be unaligned.
#[derive(Clone, Copy)]
pub(crate) struct View<'g>(Tensor<'g>);

impl<'g> Tensor<'g> {
    /// As [`slice`](Self::slice), without the copy.
    pub(crate) fn view(self, columns: Range<usize>) -> View<'g> {
        View(self).view(columns)
    }
}

impl<'g> From<Tensor<'g>> for View<'g> {
    fn from(tensor: Tensor<'g>) -> Self {
        Self(tensor)
    }
}

impl<'g> View<'g> {
    pub(crate) fn view(self, columns: Range<usize>) -> Self {
        Self(Tensor { raw: self.0.strided(columns), ..self.0 })
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self(self.0.named(name))
    }

    pub(crate) fn copy(self) -> Tensor<'g> {
        self.0.unary(sys::ggml_cont)
    }

    /// As [`Tensor::repeat`].
    pub(crate) fn repeat(self, shape: [usize; 2]) -> Tensor<'g> {
        self.0.repeat(shape)
    }

    /// As [`Tensor::gather`].
    pub(crate) fn gather(self, columns: Index<'g>) -> Tensor<'g> {
        self.gather_groups(1, columns)
    }

    /// Cuts each row into groups of `size` consecutive values, and concatenates the groups at that row's indices.
    /// Values beyond the last whole group cannot be gathered.
    pub(crate) fn gather_groups(self, size: usize, groups: Index<'g>) -> Tensor<'g> {
        let Tensor { graph, raw } = self.0;
        let ([width, n_rows], shape) = (self.0.matrix("gather"), groups.shape());
        assert!(
            shape[1] == n_rows && groups.bound <= width / size,
            "gather: {groups:?} in groups of {size} from [{width}, {n_rows}]"
        );
        // SAFETY: each group becomes a ggml row, and all lie inside the tensor.
        let from = graph.node(|context| unsafe {
            let (size, n_groups) = (size as i64, (width / size) as i64);
            let strides = [size as usize * size_of::<f32>(), (*raw).nb[1]];
            sys::ggml_view_3d(context, raw, size, n_groups, n_rows as i64, strides[0], strides[1], 0)
        });
        let groups = groups.within(graph);
        // SAFETY: the indices are in bounds, and have a row for each of the tensor's.
        graph
            .tensor(|context| unsafe { sys::ggml_get_rows(context, from, groups) })
            .reshape([size * shape[0], n_rows])
    }

    /// The values as indices, rounded down. Nothing clamps them, so they must come from the crate itself,
    /// and be in `0..bound` whenever the graph runs.
    pub(crate) fn trusted_index(self, bound: usize) -> Index<'g> {
        let Tensor { graph, raw } = self.0;
        self.0.matrix("to_index");
        // SAFETY: every backend copies F32 to I32, with any strides.
        let raw = graph.node(|context| unsafe { sys::ggml_cast(context, raw, sys::GGML_TYPE_I32) });
        Index { graph, raw, bound }
    }
}

/// Implements an operator whose right operand is a view.
macro_rules! operator {
    ($trait:ident, $method:ident) => {
        impl<'g> $trait<View<'g>> for Tensor<'g> {
            type Output = Self;
            fn $method(self, other: View<'g>) -> Self {
                $trait::$method(self, other.0)
            }
        }
        impl<'g> $trait for View<'g> {
            type Output = Tensor<'g>;
            fn $method(self, other: Self) -> Tensor<'g> {
                $trait::$method(self.0, other.0)
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);
