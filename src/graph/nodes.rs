//! Helpers for the raw nodes of a graph that someone else, such as llama.cpp, has built.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use ggml_sys as sys;

/// The graph's list of nodes, in the order in which they run.
///
/// # Safety
/// The graph is valid, and nothing else refers to its list of nodes while the result lives.
pub(crate) unsafe fn all_nodes<'a>(cgraph: *mut sys::ggml_cgraph) -> &'a mut [*mut sys::ggml_tensor] {
    // SAFETY: as the caller promises.
    unsafe {
        slice::from_raw_parts_mut(sys::ggml_graph_nodes(cgraph), sys::ggml_graph_n_nodes(cgraph) as usize)
    }
}

/// A copy of a C string, with invalid UTF-8 replaced.
///
/// # Safety
/// `name` is a C string.
pub(crate) unsafe fn text(name: *const c_char) -> String {
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
}

pub(crate) fn tensor_name(tensor: &sys::ggml_tensor) -> &CStr {
    CStr::from_bytes_until_nul(bytemuck::cast_slice(&tensor.name)).unwrap_or_default()
}

/// A copy of the tensor `like` that describes a contiguous matrix at `data`. It has no sources, and is not a view.
pub(crate) fn matrix_like(
    like: &sys::ggml_tensor,
    data: *const u8,
    [width, n_rows]: [usize; 2],
    row_bytes: usize,
) -> sys::ggml_tensor {
    sys::ggml_tensor {
        ne: [width as i64, n_rows as i64, 1, 1],
        nb: [like.nb[0], row_bytes, n_rows * row_bytes, n_rows * row_bytes],
        data: data.cast_mut().cast(),
        src: [ptr::null_mut(); sys::GGML_MAX_SRC as usize],
        view_src: ptr::null_mut(),
        ..*like
    }
}

/// Whether a tensor is one of the two factors of a LoRA adapter.
pub(crate) fn is_adapter_factor(tensor: &sys::ggml_tensor) -> bool {
    let name = tensor_name(tensor).to_bytes();
    tensor.op == sys::GGML_OP_NONE && (name.ends_with(b".lora_a") || name.ends_with(b".lora_b"))
}

/// The nodes of `scale * B * (A * input)`, which a LoRA adapter adds to a product.
#[derive(Clone, Copy)]
pub(crate) struct AdapterTerm {
    /// `A * input`.
    pub down: *mut sys::ggml_tensor,
    /// `B * down`.
    pub up: *mut sys::ggml_tensor,
    /// `scale * up`, which is the term's value.
    pub scale: *mut sys::ggml_tensor,
}

impl AdapterTerm {
    /// The term that `node` adds to its first source. `None` if the node is not such an addition.
    ///
    /// # Safety
    /// The node's sources are null or live, and so are theirs.
    pub(crate) unsafe fn added_by(node: &sys::ggml_tensor) -> Option<Self> {
        if node.op != sys::GGML_OP_ADD {
            return None;
        }
        // SAFETY: as the caller promises, and a `SCALE` node has a source.
        unsafe {
            let up = node.src[1].as_ref().filter(|scale| scale.op == sys::GGML_OP_SCALE)?.src[0];
            let [factor, down, ..] = (*up).src;
            is_adapter_factor(factor.as_ref()?).then_some(Self { down, up, scale: node.src[1] })
        }
    }
}

/// How many consecutive rows of these weights ggml has interleaved in memory, which is 1 unless it has repacked them. A
/// product over part of the weights must take whole groups of this many rows.
///
/// The error names the weights' storage, if it is one whose rows cannot be taken apart.
///
/// # Safety
/// The weights' buffer is null or live.
pub(crate) unsafe fn interleaved_rows(weights: &sys::ggml_tensor) -> Result<usize, String> {
    if weights.buffer.is_null() || weights.data.is_null() {
        return Err("weights that are not loaded".into());
    }
    // SAFETY: as the caller promises.
    let name = unsafe {
        let kind = sys::ggml_backend_buffer_get_type(weights.buffer);
        if sys::ggml_backend_buft_is_host(kind) && weights.extra.is_null() {
            return Ok(1);
        }
        text(sys::ggml_backend_buft_name(kind))
    };
    // Repacking interleaves 4 or 8 rows, or on RISC-V 16, and only if their number divides that of all rows.
    let most = if cfg!(target_arch = "riscv64") { 16 } else { 8 };
    if name == "CPU_REPACK" && weights.ne[1] % 4 == 0 {
        Ok(most.min(1 << weights.ne[1].trailing_zeros()))
    } else {
        Err(name)
    }
}
