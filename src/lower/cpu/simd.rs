//! One vector type over AVX-512, AVX2, NEON and plain scalars, chosen at run time.

use std::ops::{Add, Div, Mul, Sub};

#[cfg(target_arch = "aarch64")]
use pulp::aarch64::Neon;
#[cfg(target_arch = "x86_64")]
use pulp::x86::{V3, V4};
use pulp::{Scalar, Simd};

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(V3),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Scalar(Scalar),
}

impl Isa {
    /// The instruction sets that this CPU has, widest first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            V3::try_new().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::try_new().map(Self::Neon),
            Some(Self::Scalar(Scalar)),
        ];
        detected.into_iter().flatten()
    }

    pub(crate) fn widest() -> Self {
        Self::available().next().unwrap_or(Self::Scalar(Scalar))
    }
}

/// Compiles `$body` once for each instruction set, and runs the one for `$isa`.
///
/// Only inlined code gets the instruction set, so whatever touches a [`Vector`] must be
/// `#[inline(always)]`, and loops must be plain `for` loops.
macro_rules! vectorize {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) => vectorize!(@run simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd) => vectorize!(@run simd, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => vectorize!(@run simd, $simd, $body),
            Isa::Scalar(simd) => {
                let $simd = simd;
                $body
            }
        }
    };
    (@run $token:ident, $simd:pat_param, $body:expr) => {
        $token.vectorize(
            #[inline(always)]
            move || {
                let $simd = $token;
                $body
            },
        )
    };
}
pub(crate) use vectorize;

/// What the kernels need beyond [`Simd`].
pub(crate) trait Lanes: Simd {
    /// Packs a mask into an integer, where bit `i` is lane `i`.
    fn bits(self, mask: Self::m32s) -> u32;

    /// Interleaves the lanes of `a` and `b`, which fills two vectors.
    #[cfg(feature = "llama")]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2];

    #[inline(always)]
    fn lanes(self) -> usize {
        Self::F32_LANES
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        Vector(self, self.splat_f32s(value))
    }

    /// The vector that starts at `values[at]`.
    #[inline(always)]
    fn load(self, values: &[f32], at: usize) -> Vector<Self> {
        Vector(self, Self::as_simd_f32s(&values[at..at + Self::F32_LANES]).0[0])
    }

    /// The inverse of [`Lanes::bits`]. Bits beyond the lanes are ignored.
    #[inline(always)]
    fn mask(self, bits: u32) -> Self::m32s {
        const LANE_BITS: [u32; 8] = [1, 2, 4, 8, 16, 32, 64, 128];
        let lane_bits = Self::as_simd_u32s(&LANE_BITS).0[0];
        self.equal_u32s(self.and_u32s(self.splat_u32s(bits), lane_bits), lane_bits)
    }

    /// The larger of each pair, and `b` where `a` is NaN.
    #[inline(always)]
    fn larger(self, a: Self::f32s, b: Self::f32s) -> Self::f32s {
        self.select_f32s(self.greater_than_f32s(a, b), a, b)
    }

    /// Moves the lanes in `bits` to the front. The rest are unspecified.
    #[inline(always)]
    fn pack(self, values: Self::f32s, bits: u32) -> Self::f32s {
        let (mut packed, mut n) = ([0.0; MAX_LANES], 0);
        let values: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&values));
        for (lane, &value) in values.iter().enumerate() {
            packed[n % MAX_LANES] = value;
            n += (bits >> lane) as usize & 1;
        }
        self.load(&packed, 0).1
    }

    /// `2^y` for `y` in `-125..=127`.
    #[inline(always)]
    fn exp2(self, y: Vector<Self>) -> Vector<Self> {
        // Adding this leaves the nearest integer, plus the exponent's bias, in the low bits.
        let rounder = self.splat(12_582_912.0 + 127.0);
        let rounded = y + rounder;
        let power = self.wrapping_dyn_shl_u32s(self.transmute_u32s_f32s(rounded.1), self.splat_u32s(23));
        exp2_near_zero(y - (rounded - rounder)) * Vector(self, self.transmute_f32s_u32s(power))
    }
}

/// A polynomial for `2^r` on `-0.5..=0.5`: exact at 0, and within 3e-7 elsewhere.
#[inline(always)]
fn exp2_near_zero<S: Lanes>(r: Vector<S>) -> Vector<S> {
    let s = r.0;
    r.mul_add(s.splat(0.001_326_472_7), s.splat(0.009_671_513))
        .mul_add(r, s.splat(0.055_507_336))
        .mul_add(r, s.splat(0.240_222_42))
        .mul_add(r, s.splat(std::f32::consts::LN_2))
        .mul_add(r, s.splat(1.0))
}

#[cfg(target_arch = "x86_64")]
impl Lanes for V4 {
    #[inline(always)]
    fn bits(self, mask: pulp::b16) -> u32 {
        mask.0.into()
    }

    #[cfg(feature = "llama")]
    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        let low = pulp::u32x16(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let (a, b, high) = (pulp::cast(a), pulp::cast(b), self.add_u32s(low, self.splat_u32s(8)));
        pulp::cast([
            self.avx512f._mm512_permutex2var_ps(a, pulp::cast(low), b),
            self.avx512f._mm512_permutex2var_ps(a, pulp::cast(high), b),
        ])
    }

    #[inline(always)]
    fn mask(self, bits: u32) -> pulp::b16 {
        pulp::b16(bits as u16)
    }

    #[inline(always)]
    fn larger(self, a: Self::f32s, b: Self::f32s) -> Self::f32s {
        pulp::cast(self.avx512f._mm512_max_ps(pulp::cast(a), pulp::cast(b)))
    }

    #[inline(always)]
    fn pack(self, values: Self::f32s, bits: u32) -> Self::f32s {
        pulp::cast(self.avx512f._mm512_maskz_compress_ps(bits as u16, pulp::cast(values)))
    }

    #[inline(always)]
    fn exp2(self, y: Vector<Self>) -> Vector<Self> {
        let whole = self.avx512f._mm512_roundscale_ps::<0>(pulp::cast(y.1));
        let fraction = exp2_near_zero(y - Vector(self, pulp::cast(whole)));
        Vector(self, pulp::cast(self.avx512f._mm512_scalef_ps(pulp::cast(fraction.1), whole)))
    }
}

#[cfg(target_arch = "x86_64")]
impl Lanes for V3 {
    #[inline(always)]
    fn bits(self, mask: Self::m32s) -> u32 {
        self.avx._mm256_movemask_ps(pulp::cast(mask)) as u32
    }

    #[cfg(feature = "llama")]
    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        let (a, b) = (pulp::cast(a), pulp::cast(b));
        let (low, high) = (self.avx._mm256_unpacklo_ps(a, b), self.avx._mm256_unpackhi_ps(a, b));
        pulp::cast([
            self.avx._mm256_permute2f128_ps::<0x20>(low, high),
            self.avx._mm256_permute2f128_ps::<0x31>(low, high),
        ])
    }

    #[inline(always)]
    fn larger(self, a: Self::f32s, b: Self::f32s) -> Self::f32s {
        pulp::cast(self.avx._mm256_max_ps(pulp::cast(a), pulp::cast(b)))
    }

    #[inline(always)]
    fn pack(self, values: Self::f32s, bits: u32) -> Self::f32s {
        static SET_LANES: [[u32; 8]; 256] = {
            let (mut table, mut bits) = ([[0; 8]; 256], 0);
            while bits < 256 {
                let (mut rest, mut n) = (bits, 0);
                while rest != 0 {
                    table[bits][n] = usize::trailing_zeros(rest);
                    (rest, n) = (rest & (rest - 1), n + 1);
                }
                bits += 1;
            }
            table
        };
        let lanes = pulp::cast(SET_LANES[bits as usize % 256]);
        pulp::cast(self.avx2._mm256_permutevar8x32_ps(pulp::cast(values), lanes))
    }
}

#[cfg(target_arch = "aarch64")]
impl Lanes for Neon {
    #[inline(always)]
    fn bits(self, mask: Self::m32s) -> u32 {
        let lane_bits = self.and_u32s(pulp::cast(mask), pulp::u32x4(1, 2, 4, 8));
        self.neon.vaddvq_u32(pulp::cast(lane_bits))
    }

    #[cfg(feature = "llama")]
    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        [pulp::f32x4(a.0, b.0, a.1, b.1), pulp::f32x4(a.2, b.2, a.3, b.3)]
    }
}

impl Lanes for Scalar {
    #[inline(always)]
    fn bits(self, mask: bool) -> u32 {
        mask.into()
    }

    #[cfg(feature = "llama")]
    #[inline(always)]
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        [a, b]
    }
}

/// A register of `f32`s. Comparisons are false for NaN.
#[derive(Clone, Copy)]
pub(crate) struct Vector<S: Simd>(S, pub(super) S::f32s);

impl<S: Lanes> Vector<S> {
    #[inline(always)]
    pub(crate) fn store(self, out: &mut [f32], at: usize) {
        S::as_mut_simd_f32s(&mut out[at..at + S::F32_LANES]).0[0] = self.1;
    }

    /// Writes the lanes in `mask` from `out[at]` on, and returns the index after them.
    /// It overwrites a whole vector.
    #[inline(always)]
    pub(crate) fn store_packed(self, mask: S::m32s, out: &mut [f32], at: usize) -> usize {
        let bits = self.0.bits(mask);
        Self(self.0, self.0.pack(self.1, bits)).store(out, at);
        at + bits.count_ones() as usize
    }

    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.1, factor.1, term.1))
    }

    #[inline(always)]
    pub(crate) fn abs(self) -> Self {
        Self(self.0, self.0.abs_f32s(self.1))
    }

    /// The larger value in each lane, and `other` where `self` is NaN.
    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        Self(self.0, self.0.larger(self.1, other.1))
    }

    #[inline(always)]
    pub(crate) fn ge(self, bound: f32) -> S::m32s {
        self.0.greater_than_or_equal_f32s(self.1, self.0.splat_f32s(bound))
    }

    #[inline(always)]
    pub(crate) fn gt(self, bound: f32) -> S::m32s {
        self.0.greater_than_f32s(self.1, self.0.splat_f32s(bound))
    }

    #[inline(always)]
    pub(crate) fn lt(self, bound: f32) -> S::m32s {
        self.0.less_than_f32s(self.1, self.0.splat_f32s(bound))
    }

    #[inline(always)]
    pub(crate) fn eq(self, value: f32) -> S::m32s {
        self.0.equal_f32s(self.1, self.0.splat_f32s(value))
    }

    /// `self` in the lanes of `mask`, and `otherwise` in the rest.
    #[inline(always)]
    pub(crate) fn keep(self, mask: S::m32s, otherwise: f32) -> Self {
        Self(self.0, self.0.select_f32s(mask, self.1, self.0.splat_f32s(otherwise)))
    }

    #[inline(always)]
    pub(crate) fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    /// The largest lane. No lane may be NaN.
    #[inline(always)]
    pub(crate) fn largest(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $simd_method:ident),*) => {$(
        impl<S: Lanes> $operator for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$simd_method(self.1, other.1))
            }
        }
    )*};
}
operators!(Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s);
