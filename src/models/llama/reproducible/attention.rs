//! Replaces a `FLASH_ATTN_EXT` node: shares its queries among the threads, and hands their keys and values to the
//! [`Mixer`].

use std::ops::Range;
use std::slice;

use ggml_sys as sys;
use smallvec::SmallVec;

use super::mixer::{Cache, Mixer, Query, Scoring};
use super::{ThreadShare, row_at, shape};
use crate::Irreproducible;

/// Minus infinity as an F16. A mask has this value for each cell that a token does not attend to.
const MASKED: u16 = 0xfc00;

/// The parameters of an attention node, which are overwritten when it is turned into a custom node.
#[derive(Clone, Copy)]
pub(super) struct Attention {
    scoring: Scoring,
    /// ALiBi's maximum bias, or 0 if the model does not use ALiBi.
    max_bias: f32,
}

impl Attention {
    /// Reads the parameters of a node that is to be replaced. Fails if its tensors have types or shapes that are not
    /// handled here.
    ///
    /// # Safety
    /// The node's sources are null or live.
    pub(super) unsafe fn take_over(node: &sys::ggml_tensor) -> Result<Self, Irreproducible> {
        // SAFETY: as the caller promises.
        let is_usual = match node.src.map(|source| unsafe { source.as_ref() }) {
            [Some(q), Some(k), Some(v), Some(mask), ..] => {
                // SAFETY: the types are ggml's.
                let is_decodable = |tensor: &sys::ggml_tensor| unsafe {
                    tensor.nb[0] == sys::ggml_type_size(tensor.type_)
                        && (*sys::ggml_get_type_traits(tensor.type_)).to_float.is_some()
                };
                (q.type_, q.nb[0]) == (sys::GGML_TYPE_F32, size_of::<f32>())
                    && (mask.type_, mask.ne[2]) == (sys::GGML_TYPE_F16, 1)
                    && k.ne[1..] == v.ne[1..]
                    && k.ne[3] == q.ne[3]
                    && [k, v, mask].into_iter().all(is_decodable)
            }
            _ => false,
        };
        if !is_usual {
            return Err(Irreproducible::Operation("attention of an unusual shape".into()));
        }
        let [scale, max_bias, cap] = [0, 1, 2].map(|index| f32::from_bits(node.op_params[index] as u32));
        Ok(Self { scoring: Scoring { scale, cap }, max_bias })
    }

    /// Computes one thread's share of the queries.
    ///
    /// # Safety
    /// `node` is running, `self` came from [`take_over`](Self::take_over) on it, and no other thread has the same
    /// share.
    pub(super) unsafe fn run(self, node: &sys::ggml_tensor, share: ThreadShare, mixer: &mut Mixer) {
        // SAFETY: `take_over` has checked that these sources exist.
        let ([_, n_tokens, n_heads, n_streams], n_cache_heads) =
            unsafe { (shape(&*node.src[0]), shape(&*node.src[1])[2]) };
        // The heads of one token that share keys form a group. The groups are numbered so that all tokens' groups for
        // the same keys are consecutive, which keeps those keys in the CPU's cache. Threads take whole groups in turn,
        // or if there are few groups, equal runs of queries.
        let (n_queries, per_group) = (n_streams * n_tokens * n_heads, n_heads / n_cache_heads);
        let per_turn = if n_queries < 4 * per_group * share.n_threads {
            n_queries.div_ceil(share.n_threads)
        } else {
            per_group
        };
        for turn in (share.thread * per_turn..n_queries).step_by(share.n_threads * per_turn) {
            let (mut next, end) = (turn, n_queries.min(turn + per_turn));
            while next < end {
                let (group, n) = (next / per_group, (end - next).min(per_group - next % per_group));
                let (token, cache_head, stream) =
                    (group % n_tokens, group / n_tokens % n_cache_heads, group / n_tokens / n_cache_heads);
                let first = cache_head * per_group + next % per_group;
                // SAFETY: the indices are in range, and these queries are this thread's.
                unsafe {
                    self.attend(node, HeadGroup { stream, token, cache_head, heads: first..first + n }, mixer)
                };
                next += n;
            }
        }
    }

    /// Computes attention for one group of heads.
    ///
    /// # Safety
    /// As for [`run`](Self::run). The group is within the node, and nothing else touches its results.
    unsafe fn attend(self, node: &sys::ggml_tensor, group: HeadGroup, mixer: &mut Mixer) {
        let HeadGroup { stream, token, cache_head, heads } = group;
        // SAFETY: `take_over` has checked the types and the strides, and ggml the shapes.
        unsafe {
            let ([q, k, v, mask], sinks) =
                ([0, 1, 2, 3].map(|index| &*node.src[index]), node.src[4].as_ref());
            let mask = row_at(mask, [token, 0, stream % shape(mask)[3]]).cast::<u16>();
            let cells = slice::from_raw_parts(mask, shape(k)[1]).iter().enumerate();
            let bias = |bits| if bits == 0 { 0.0 } else { sys::ggml_fp16_to_fp32(bits) };
            mixer.set_cells(
                cells.filter(|(_, bits)| **bits != MASKED).map(|(cell, &bits)| (cell, bias(bits))),
            );

            let query = |head| Query {
                values: slice::from_raw_parts(row_at(q, [token, head, stream]).cast(), shape(q)[0]),
                slope: self.slope(head, shape(q)[2]),
                sink: sinks.map_or(f32::NEG_INFINITY, |sinks| sinks.data.cast::<f32>().add(head).read()),
                out: slice::from_raw_parts_mut(row_at(node, [head, token, stream]).cast(), shape(v)[0]),
            };
            let mut queries: SmallVec<[_; 8]> = heads.map(query).collect();
            let [keys, values] = [k, v].map(|tensor| CacheHead { tensor, head: cache_head, stream });
            mixer.mix(self.scoring, &keys, &values, &mut queries);
        }
    }

    /// What ALiBi multiplies a head's mask by (Press and others, 2022).
    fn slope(self, head: usize, n_heads: usize) -> f32 {
        // The heads beyond a power of two take the slopes between those of the others.
        let n_first = 1 << n_heads.ilog2();
        let rank = if head < n_first { head as f32 + 1.0 } else { (head - n_first) as f32 + 0.5 };
        (-self.max_bias * rank / n_first as f32).exp2()
    }
}

/// Some heads of one token, which share their keys and values.
struct HeadGroup {
    stream: usize,
    token: usize,
    cache_head: usize,
    heads: Range<usize>,
}

/// One head's keys or values, in a running node.
struct CacheHead<'a> {
    tensor: &'a sys::ggml_tensor,
    head: usize,
    stream: usize,
}

impl Cache for CacheHead<'_> {
    fn width(&self) -> usize {
        shape(self.tensor)[0]
    }

    fn decode(&self, cells: &[usize], rows: slice::ChunksExactMut<'_, f32>) {
        let Self { tensor, head, stream } = *self;
        let ([width, n_cells, ..], first) = (shape(tensor), row_at(tensor, [0, head, stream]));
        let rows = cells.iter().zip(rows).map(|(&cell, row)| {
            assert!(cell < n_cells);
            (first.wrapping_byte_add(cell * tensor.nb[1]), &mut row[..width])
        });
        // ggml's own fast conversion from F16 cannot be linked to, as its CPU backend may be loaded only at run time.
        #[cfg(target_arch = "x86_64")]
        if tensor.type_ == sys::GGML_TYPE_F16 && width.is_multiple_of(8) && is_x86_feature_detected!("f16c") {
            // SAFETY: the CPU has the instruction, and each address is that of a row of this width.
            return unsafe { f16_rows_to_f32(rows) };
        }
        // SAFETY: the type is ggml's.
        let to_float =
            unsafe { (*sys::ggml_get_type_traits(tensor.type_)).to_float }.expect("it was checked");
        // SAFETY: each address is that of a row of this type and width.
        rows.for_each(|(from, row)| unsafe { to_float(from, row.as_mut_ptr(), width as i64) });
    }
}

/// Converts the F16 values at each address into the row that comes with it.
///
/// # Safety
/// Each address has as many F16s as its row has room for, which is a multiple of 8.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx,f16c")]
unsafe fn f16_rows_to_f32<'a>(rows: impl Iterator<Item = (*mut std::ffi::c_void, &'a mut [f32])>) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm256_cvtph_ps, _mm256_storeu_ps};
    for (from, row) in rows {
        for (index, floats) in row.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            // SAFETY: as the caller promises.
            unsafe {
                let halves = _mm_loadu_si128(from.cast::<__m128i>().add(index));
                _mm256_storeu_ps(floats.as_mut_ptr(), _mm256_cvtph_ps(halves));
            }
        }
    }
}

#[cfg(test)]
mod tests;
