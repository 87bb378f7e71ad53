//! Dot products of 3-bit weights with 8-bit queries, in each instruction set.
//!
//! Each 32-bit lane of a register belongs to one row of weights, and holds four of its values. So a lane sums
//! one row's products, and no sum ever crosses lanes. The file uses nothing else of the crate, so that
//! `scripts/test-aarch64.sh` can run its tests alone.

#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// The rows in a [`Tile`].
pub(super) const ROWS: usize = 16;
/// The columns in a [`Tile`].
pub(super) const COLUMNS: usize = 32;
/// How many tiles ahead to prefetch. The processor's own prefetching stops at the end of each page.
const AHEAD: usize = 16;

/// A query's values for the columns of one tile.
pub(super) type Piece = [i8; COLUMNS];

/// 16 rows by 32 columns of codes from 0 to 7, in three cache lines.
///
/// The columns form 8 runs of 4, and a lane's 4 bytes are a run's 4 columns. Each line has one run in bits 0 to
/// 2 of its bytes, and the next in bits 3 to 5. The top bits of all three lines make up runs 6 and 7.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Tile([[u32; ROWS]; 3]);

impl Tile {
    /// Packs a tile. `runs` has a word for each run and row, with one code in each byte.
    #[inline(always)]
    pub(super) fn pack(runs: &[[u32; ROWS]; 8]) -> Self {
        let (mut lines, low, high) = ([[0; ROWS]; 3], 0x0303_0303, 0x0404_0404);
        for row in 0..ROWS {
            let (sixth, seventh) = (runs[6][row], runs[7][row]);
            lines[0][row] = runs[0][row] | runs[1][row] << 3 | (sixth & low) << 6;
            lines[1][row] = runs[2][row] | runs[3][row] << 3 | (seventh & low) << 6;
            lines[2][row] = runs[4][row] | runs[5][row] << 3 | (sixth & high) << 4 | (seventh & high) << 5;
        }
        Self(lines)
    }
}

/// A kernel that this CPU can run.
#[derive(Clone, Copy)]
pub(super) struct Dot(Kernel);

type Kernel = unsafe fn(&[Tile], &[Piece], &mut [[i32; ROWS]]);

impl Dot {
    /// The kernels that this CPU can run, fastest first.
    fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        let kernels: [(bool, Kernel); _] = [
            #[cfg(target_arch = "x86_64")]
            (has!("avx512bw") && has!("avx512vnni"), avx512_vnni),
            #[cfg(target_arch = "x86_64")]
            (has!("avx512bw"), avx512),
            #[cfg(target_arch = "x86_64")]
            (has!("avxvnni"), avx_vnni),
            #[cfg(target_arch = "x86_64")]
            (has!("avx2"), avx2),
            #[cfg(target_arch = "aarch64")]
            (std::arch::is_aarch64_feature_detected!("dotprod"), neon_dotprod),
            #[cfg(target_arch = "aarch64")]
            (std::arch::is_aarch64_feature_detected!("neon"), neon),
            (true, portable),
        ];
        kernels.into_iter().filter_map(|(is_there, kernel)| is_there.then_some(Self(kernel)))
    }

    pub(super) fn fastest() -> Self {
        Self::available().next().unwrap_or(Self(portable))
    }

    /// Writes each row's sum of products with each query. `pieces` has all queries' pieces for the first tile,
    /// then those for the second, and so on.
    #[inline]
    pub(super) fn run(self, tiles: &[Tile], pieces: &[Piece], sums: &mut [[i32; ROWS]]) {
        assert_eq!(pieces.len(), tiles.len() * sums.len());
        // SAFETY: `available` has found the kernel's instructions.
        unsafe { self.0(tiles, pieces, sums) }
    }
}

/// Defines a kernel from an instruction set's operations on registers of `$lanes` 32-bit lanes.
///
/// `$products` takes 8 registers of codes and 8 of a query, and gives each lane's sum of 32 products.
macro_rules! kernel {
    (
        $(#[$attribute:meta])* fn $name:ident, $register:ty, $lanes:literal, $products:ident;
        $splat:expr, $add:expr, $and:expr, $or:expr, |$x:ident, $n:ident| $shift:expr
    ) => {
        $(#[$attribute])*
        fn $name(tiles: &[Tile], pieces: &[Piece], sums: &mut [[i32; ROWS]]) {
            macro_rules! field {
                ($line:expr, $by:literal, $mask:literal) => {{
                    const $n: i32 = $by;
                    let $x = $line;
                    $and($shift, $splat($mask * 0x0101_0101))
                }};
            }
            sums.fill([0; ROWS]);
            for (tile, pieces) in tiles.iter().zip(pieces.chunks_exact(sums.len().max(1))) {
                prefetch(std::ptr::from_ref(tile).wrapping_add(AHEAD));
                for at in (0..ROWS).step_by($lanes) {
                    // SAFETY: a register's lanes from `at` on lie within a line.
                    let line = |index: usize| unsafe {
                        tile.0[index].as_ptr().add(at).cast::<$register>().read()
                    };
                    let (a, b, c, seven) = (line(0), line(1), line(2), $splat(0x0707_0707));
                    let codes = [
                        $and(a, seven),
                        field!(a, 3, 7),
                        $and(b, seven),
                        field!(b, 3, 7),
                        $and(c, seven),
                        field!(c, 3, 7),
                        $or(field!(a, 6, 3), field!(c, 4, 4)),
                        $or(field!(b, 6, 3), field!(c, 5, 4)),
                    ];
                    for (piece, sum) in pieces.iter().zip(&mut *sums) {
                        let mut query = codes;
                        for (run, bytes) in query.iter_mut().zip(piece.as_chunks::<4>().0) {
                            *run = $splat(i32::from_le_bytes(bytes.map(i8::cast_unsigned)));
                        }
                        // SAFETY: as above, within a row of sums.
                        unsafe {
                            let sum = sum.as_mut_ptr().add(at).cast::<$register>();
                            sum.write_unaligned($add(sum.read_unaligned(), $products(codes, query)));
                        }
                    }
                }
            }
        }
    };
}

#[inline(always)]
fn prefetch(tile: *const Tile) {
    for line in 0..3 {
        let _address = tile.cast::<[u32; ROWS]>().wrapping_add(line);
        // SAFETY: a prefetch of any address has no effect on the program.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(_address.cast());
        }
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!(
                "prfm pldl1keep, [{}]",
                in(reg) _address,
                options(readonly, nostack, preserves_flags),
            );
        }
    }
}

/// Defines the two kernels for one width of x86 register: with a dot-product instruction, and without.
#[cfg(target_arch = "x86_64")]
macro_rules! x86 {
    (
        $plain:ident, $plain_products:ident, $plain_features:literal,
        $vnni:ident, $vnni_products:ident, $vnni_features:literal, $register:ty, $lanes:literal;
        $splat:ident, $add:ident, $and:ident, $or:ident, $shift:ident,
        $add16:ident, $maddubs:ident, $madd:ident, $dpbusd:ident
    ) => {
        #[inline]
        #[target_feature(enable = $plain_features)]
        fn $plain_products(codes: [$register; 8], query: [$register; 8]) -> $register {
            // 16 products of at most 7 × 128 fit in 16 bits.
            let mut pairs = $splat(0);
            for run in 0..8 {
                pairs = $add16(pairs, $maddubs(codes[run], query[run]));
            }
            $madd(pairs, $splat(0x0001_0001))
        }

        #[inline]
        #[target_feature(enable = $vnni_features)]
        fn $vnni_products(codes: [$register; 8], query: [$register; 8]) -> $register {
            let mut sum = $splat(0);
            for run in 0..8 {
                sum = $dpbusd(sum, codes[run], query[run]);
            }
            sum
        }

        kernel! {
            #[target_feature(enable = $plain_features)] fn $plain, $register, $lanes, $plain_products;
            $splat, $add, $and, $or, |x, N| $shift::<{ N as _ }>(x)
        }
        kernel! {
            #[target_feature(enable = $vnni_features)] fn $vnni, $register, $lanes, $vnni_products;
            $splat, $add, $and, $or, |x, N| $shift::<{ N as _ }>(x)
        }
    };
}

#[cfg(target_arch = "x86_64")]
x86! {
    avx512, avx512_products, "avx512bw",
    avx512_vnni, avx512_vnni_products, "avx512bw,avx512vnni", __m512i, 16;
    _mm512_set1_epi32, _mm512_add_epi32, _mm512_and_si512, _mm512_or_si512, _mm512_srli_epi32,
    _mm512_add_epi16, _mm512_maddubs_epi16, _mm512_madd_epi16, _mm512_dpbusd_epi32
}

#[cfg(target_arch = "x86_64")]
x86! {
    avx2, avx2_products, "avx2", avx_vnni, avx_vnni_products, "avxvnni", __m256i, 8;
    _mm256_set1_epi32, _mm256_add_epi32, _mm256_and_si256, _mm256_or_si256, _mm256_srli_epi32,
    _mm256_add_epi16, _mm256_maddubs_epi16, _mm256_madd_epi16, _mm256_dpbusd_avx_epi32
}

#[cfg(target_arch = "aarch64")]
#[inline]
#[target_feature(enable = "neon")]
fn neon_products(codes: [int32x4_t; 8], query: [int32x4_t; 8]) -> int32x4_t {
    let (mut low, mut high) = (vdupq_n_s16(0), vdupq_n_s16(0));
    for run in 0..8 {
        let (codes, query) = (vreinterpretq_s8_s32(codes[run]), vreinterpretq_s8_s32(query[run]));
        low = vmlal_s8(low, vget_low_s8(codes), vget_low_s8(query));
        high = vmlal_high_s8(high, codes, query);
    }
    vpaddlq_s16(vpaddq_s16(low, high))
}

#[cfg(target_arch = "aarch64")]
#[inline]
#[target_feature(enable = "dotprod")]
fn neon_dotprod_products(codes: [int32x4_t; 8], query: [int32x4_t; 8]) -> int32x4_t {
    let mut sum = vdupq_n_s32(0);
    for run in 0..8 {
        // SAFETY: the instruction touches only these registers. Its intrinsic is not in stable Rust.
        unsafe {
            std::arch::asm!(
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sum, in(vreg) codes[run], in(vreg) query[run],
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }
    sum
}

#[cfg(target_arch = "aarch64")]
kernel! {
    #[target_feature(enable = "neon")] fn neon, int32x4_t, 4, neon_products;
    vdupq_n_s32, vaddq_s32, vandq_s32, vorrq_s32, |x, N| vshrq_n_s32::<N>(x)
}

#[cfg(target_arch = "aarch64")]
kernel! {
    #[target_feature(enable = "dotprod")] fn neon_dotprod, int32x4_t, 4, neon_dotprod_products;
    vdupq_n_s32, vaddq_s32, vandq_s32, vorrq_s32, |x, N| vshrq_n_s32::<N>(x)
}

fn portable_products(codes: [i32; 8], query: [i32; 8]) -> i32 {
    let bytes =
        |runs: [i32; 8]| runs.into_iter().flat_map(i32::to_le_bytes).map(|byte| i32::from(byte as i8));
    bytes(codes).zip(bytes(query)).map(|(code, value)| code * value).sum()
}

kernel! {
    fn portable, i32, 1, portable_products;
    i32::from, i32::wrapping_add, std::ops::BitAnd::bitand, std::ops::BitOr::bitor, |x, N| x >> N
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pack(columns: &[[u32; ROWS]; COLUMNS]) -> Tile {
        let word = |run: usize, row| {
            u32::from_le_bytes(std::array::from_fn(|byte| columns[4 * run + byte][row] as u8))
        };
        Tile::pack(&std::array::from_fn(|run| std::array::from_fn(|row| word(run, row))))
    }

    /// The extremes are the largest sums of either sign, which would overflow a narrow lane first.
    #[test]
    fn every_kernel_gives_the_plain_sums() {
        let mut state = 1u64;
        let mut random = || {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            (state >> 33) as u32
        };
        for (n_tiles, n_queries, extreme) in
            [(1, 1, None), (18, 3, None), (256, 1, Some(127)), (256, 8, Some(-128))]
        {
            let mut code = || extreme.map_or_else(|| random() % 8, |_| 7);
            let codes: Vec<[[u32; ROWS]; COLUMNS]> =
                (0..n_tiles).map(|_| [(); COLUMNS].map(|()| [(); ROWS].map(|()| code()))).collect();
            let mut value = || extreme.unwrap_or_else(|| random() as i8);
            let pieces: Vec<Piece> =
                (0..n_tiles * n_queries).map(|_| [(); COLUMNS].map(|()| value())).collect();

            let mut expected = vec![[0; ROWS]; n_queries];
            for (index, piece) in pieces.iter().enumerate() {
                for (column, &value) in codes[index / n_queries].iter().zip(piece) {
                    for (sum, &code) in expected[index % n_queries].iter_mut().zip(column) {
                        *sum += code as i32 * i32::from(value);
                    }
                }
            }
            let tiles: Vec<_> = codes.iter().map(pack).collect();
            for (index, dot) in Dot::available().enumerate() {
                let mut sums = vec![[1; ROWS]; n_queries];
                dot.run(&tiles, &pieces, &mut sums);
                assert_eq!(sums, expected, "kernel {index}, {n_tiles} tiles");
            }
        }
        println!("{} kernels", Dot::available().count());
    }
}
