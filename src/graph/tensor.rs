//! F32 tensors and their elementwise and shape operations.

use std::fmt;
use std::ops::{Add, Div, Mul, Neg, Range, Sub};

use ggml_sys as sys;

use super::Graph;
use super::builder::Raw;

/// A node of a [`Graph`], with up to four dimensions. Dimension 0 runs along a row.
///
/// Every tensor is F32, contiguous and aligned, which is the case that all backends compute correctly. In `a + b` the
/// result has `a`'s shape, and `b` is tiled to it. A wrong shape is a panic that names the operation and both shapes.
#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    pub(super) graph: &'g Graph,
    pub(super) raw: Raw,
}

/// F32 holds every whole number up to this one exactly.
pub(super) const MAX_EXACT_INTEGER: usize = 1 << 24;

type UnaryOp = unsafe extern "C-unwind" fn(*mut sys::ggml_context, Raw) -> Raw;
type BinaryOp = unsafe extern "C-unwind" fn(*mut sys::ggml_context, Raw, Raw) -> Raw;

/// Checks a shape, and returns it as ggml's four dimensions. A tensor may have no rows, but a row is never empty.
///
/// The number of values is limited to under 2³¹, because some of the CPU's kernels count them in an `int`.
pub(super) fn dims<const N: usize>(shape: [usize; N]) -> [i64; 4] {
    let size = shape.iter().try_fold(1usize, |size, &n| size.checked_mul(n.max(1)));
    assert!(
        (1..=4).contains(&N) && shape[0] > 0 && size.is_some_and(|size| size < 1 << 31),
        "{shape:?} is not a shape: it needs 1 to 4 dimensions, a width above 0 and under 2^31 values"
    );
    std::array::from_fn(|i| shape.get(i).map_or(1, |&n| n as i64))
}

/// Whether `tile` repeats a whole number of times along each dimension of `shape`.
fn tiles(tile: [usize; 4], shape: [usize; 4]) -> bool {
    tile.iter().zip(shape).all(|(&tile, n)| n.is_multiple_of(tile))
}

impl<'g> Tensor<'g> {
    /// The graph that the tensor belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// The four dimensions.
    pub fn shape(self) -> [usize; 4] {
        // SAFETY: the tensor lives as long as its graph.
        unsafe { (*self.raw).ne.map(|n| n as usize) }
    }

    /// The length of a row.
    pub fn width(self) -> usize {
        self.shape()[0]
    }

    /// The number of rows, which may be 0.
    pub fn n_rows(self) -> usize {
        self.shape()[1..].iter().product()
    }

    /// Names the node in dumps and errors.
    pub fn named(self, name: &str) -> Self {
        self.graph.rename(self.raw, name);
        self
    }

    /// `x * scale + offset`, in one node.
    pub fn affine(self, scale: f32, offset: f32) -> Self {
        // SAFETY: the tensor is contiguous F32.
        self.graph.tensor(|context| unsafe { sys::ggml_scale_bias(context, self.raw, scale, offset) })
    }

    /// Limits each value to `min..=max`. What NaN becomes depends on the backend.
    pub fn clamp(self, min: f32, max: f32) -> Self {
        // SAFETY: the tensor is contiguous F32.
        self.graph.tensor(|context| unsafe { sys::ggml_clamp(context, self.raw, min, max) })
    }

    /// Limits each value to `-limit..=limit`, and turns NaN into some value in that range wherever
    /// the backend's arithmetic allows it.
    pub fn finite(self, limit: f32) -> Self {
        let clamped = self.clamp(-limit, limit).raw;
        // A leaky ReLU of slope 1 is max(x, 0) + min(x, 0), and both drop a NaN.
        // SAFETY: the tensor is contiguous F32.
        self.graph.tensor(|context| unsafe { sys::ggml_leaky_relu(context, clamped, 1.0, false) })
    }

    /// A tensor of the same shape, with `value` everywhere.
    pub fn filled(self, value: f32) -> Self {
        // SAFETY: the tensor is contiguous F32.
        self.graph.tensor(|context| unsafe { sys::ggml_fill(context, self.raw, value) })
    }

    /// eˣ.
    pub fn exp(self) -> Self {
        self.unary(sys::ggml_exp)
    }

    /// The natural logarithm. Keep the values above 0: backends differ at 0.
    pub fn ln(self) -> Self {
        self.unary(sys::ggml_log)
    }

    /// The square root.
    pub fn sqrt(self) -> Self {
        self.unary(sys::ggml_sqrt)
    }

    /// The absolute value.
    pub fn abs(self) -> Self {
        self.unary(sys::ggml_abs)
    }

    /// -1, 0 or 1.
    pub fn sign(self) -> Self {
        self.unary(sys::ggml_sgn)
    }

    /// The largest whole number that is not above the value.
    pub fn floor(self) -> Self {
        self.unary(sys::ggml_floor)
    }

    /// `x - floor(x)`.
    pub fn fract(self) -> Self {
        self - self.floor()
    }

    /// `max(x, 0)`.
    pub fn relu(self) -> Self {
        self.unary(sys::ggml_relu)
    }

    /// 1 where the value is above 0, and 0 elsewhere and for NaN.
    pub fn step(self) -> Self {
        self.unary(sys::ggml_step)
    }

    /// 1 where `self > other`, else 0.
    pub fn gt(self, other: Self) -> Self {
        (self - other).step()
    }

    /// 1 where `self < other`, else 0.
    pub fn lt(self, other: Self) -> Self {
        (-(self - other)).step()
    }

    /// 1 where `self >= other`, else 0.
    pub fn ge(self, other: Self) -> Self {
        1.0 - self.lt(other)
    }

    /// 1 where `self <= other`, else 0.
    pub fn le(self, other: Self) -> Self {
        1.0 - self.gt(other)
    }

    /// The larger value, computed as `relu(self - other) + other`. That is exact for whole numbers from 0 to 2²⁴. Other
    /// values may be rounded, and infinite ones may give NaN.
    pub fn max(self, other: Self) -> Self {
        (self - other).relu() + other
    }

    /// The smaller value, computed as `self - relu(self - other)`. It has the same limits as [`max`](Self::max).
    pub fn min(self, other: Self) -> Self {
        self - (self - other).relu()
    }

    /// The same values in another shape.
    ///
    /// # Panics
    /// If the number of values differs.
    pub fn reshape<const N: usize>(self, shape: [usize; N]) -> Self {
        let ne = dims(shape);
        let same = ne.iter().product::<i64>() as usize == self.width() * self.n_rows();
        assert!(same, "reshape: {:?} to {shape:?}", self.shape());
        // SAFETY: the tensor is contiguous, and the sizes agree.
        self.graph
            .tensor(|context| unsafe { sys::ggml_reshape_4d(context, self.raw, ne[0], ne[1], ne[2], ne[3]) })
    }

    /// The values tiled to a larger shape.
    ///
    /// # Panics
    /// Unless each dimension of `shape` is a multiple of the tensor's.
    pub fn repeat<const N: usize>(self, shape: [usize; N]) -> Self {
        let ne = dims(shape);
        assert!(tiles(self.shape(), ne.map(|n| n as usize)), "repeat: {:?} to {shape:?}", self.shape());
        // SAFETY: the shape is a multiple of the tensor's.
        self.graph
            .tensor(|context| unsafe { sys::ggml_repeat_4d(context, self.raw, ne[0], ne[1], ne[2], ne[3]) })
    }

    /// A copy of some columns.
    ///
    /// # Panics
    /// If the range is empty or ends beyond the width.
    pub fn slice(self, columns: Range<usize>) -> Self {
        self.view(columns).copy()
    }

    /// The first `width` columns, which are copied only if there are more.
    pub(crate) fn truncate(self, width: usize) -> Self {
        if self.width() > width { self.slice(0..width) } else { self }
    }

    /// A ggml view of some columns.
    pub(super) fn strided(self, columns: Range<usize>) -> Raw {
        assert!(
            !columns.is_empty() && columns.end <= self.width(),
            "slice: {columns:?} of {:?}",
            self.shape()
        );
        // SAFETY: the columns lie inside the tensor.
        unsafe { self.graph.columns(self.raw, columns) }
    }

    /// A copy of one column.
    ///
    /// # Panics
    /// If there is no such column.
    pub fn column(self, column: usize) -> Self {
        self.slice(column..column.saturating_add(1))
    }

    /// Each row followed by the same row of `other`.
    ///
    /// # Panics
    /// If the shapes differ in more than their width.
    pub fn concat(self, other: Self) -> Self {
        assert!(
            self.shape()[1..] == other.shape()[1..],
            "concat: {:?} and {:?}",
            self.shape(),
            other.shape()
        );
        dims([self.width() + other.width(), self.n_rows()]);
        let other = self.graph.own(other);
        // SAFETY: the shapes differ only in dimension 0.
        self.graph.tensor(|context| unsafe { sys::ggml_concat(context, self.raw, other, 0) })
    }

    /// Each row of a matrix followed by zeros, up to `width`.
    ///
    /// # Panics
    /// If the tensor is not a matrix or has more than 65,535 rows, or `width` is below its own or above 2²⁴.
    pub fn pad(self, width: usize) -> Self {
        let [old_width, n_rows] = self.matrix("pad");
        // CUDA puts the rows on a grid axis of 65,535.
        assert!(
            (old_width..=1 << 24).contains(&width) && n_rows <= 65_535,
            "pad: [{old_width}, {n_rows}] to {width}"
        );
        dims([width, n_rows]);
        // SAFETY: the padding is not negative.
        self.graph.tensor(|context| unsafe {
            sys::ggml_pad(context, self.raw, (width - old_width) as i32, 0, 0, 0)
        })
    }

    /// Each row of a matrix followed by `value`, up to `width`. Unless `value` is 0, `width` may be at most twice the
    /// tensor's own.
    pub(crate) fn pad_with(self, width: usize, value: f32) -> Self {
        let [old_width, n_rows] = self.matrix("pad");
        if width == old_width {
            return self;
        } else if value == 0.0 {
            return self.pad(width);
        }
        assert!((old_width..=2 * old_width).contains(&width), "pad: [{old_width}, {n_rows}] to {width}");
        // `ggml_fill` takes its shape from a contiguous tensor, so it is given a view of this tensor's first values.
        // SAFETY: the view is contiguous, and no larger than the tensor.
        let tail = self.graph.tensor(|context| unsafe {
            let n = width - old_width;
            sys::ggml_view_2d(context, self.raw, n as i64, n_rows as i64, n * size_of::<f32>(), 0)
        });
        self.concat(tail.filled(value))
    }

    /// The width and the number of rows. Panics, naming `op`, if the tensor has more than two dimensions.
    pub(super) fn matrix(self, op: &str) -> [usize; 2] {
        let shape = self.shape();
        assert!(shape[2..] == [1, 1], "{op}: {shape:?} is not a matrix");
        [shape[0], shape[1]]
    }

    /// Applies `op`, which must accept any contiguous F32 tensor.
    pub(super) fn unary(self, op: UnaryOp) -> Self {
        // SAFETY: the tensor is contiguous F32.
        self.graph.tensor(|context| unsafe { op(context, self.raw) })
    }

    fn binary(self, name: &str, op: BinaryOp, other: Self) -> Self {
        assert!(tiles(other.shape(), self.shape()), "{name}: {:?} and {:?}", self.shape(), other.shape());
        let other = self.graph.own(other);
        // SAFETY: both are F32, and the second tiles the first.
        self.graph.tensor(|context| unsafe { op(context, self.raw, other) })
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor{:?}", self.shape())
    }
}

/// Implements an operator between two tensors, and between a tensor `x` and a constant `c` on its right or on its left.
macro_rules! operator {
    ($trait:ident, $method:ident, $op:path, |$x:ident, $c:ident| $right:expr, $left:expr) => {
        impl $trait for Tensor<'_> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.binary(stringify!($method), $op, other)
            }
        }
        impl $trait<f32> for Tensor<'_> {
            type Output = Self;
            fn $method(self, $c: f32) -> Self {
                let $x = self;
                $right
            }
        }
        impl<'g> $trait<Tensor<'g>> for f32 {
            type Output = Tensor<'g>;
            fn $method(self, $x: Tensor<'g>) -> Tensor<'g> {
                let $c = self;
                $left
            }
        }
    };
}

operator!(Add, add, sys::ggml_add, |x, c| x.affine(1.0, c), x.affine(1.0, c));
operator!(Sub, sub, sys::ggml_sub, |x, c| x.affine(1.0, -c), x.affine(-1.0, c));
operator!(Mul, mul, sys::ggml_mul, |x, c| x.affine(c, 0.0), x.affine(c, 0.0));
operator!(Div, div, sys::ggml_div, |x, c| x.affine(c.recip(), 0.0), x.filled(c).div(x));

impl Neg for Tensor<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.affine(-1.0, 0.0)
    }
}
