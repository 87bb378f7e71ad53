//! Reads a raw graph that someone else has built.

use std::ffi::{CStr, c_char};
use std::slice;

use ggml_sys as sys;

/// # Safety
/// The graph is valid, and nothing else refers to its list of nodes while the result lives.
pub(crate) unsafe fn all_nodes<'a>(cgraph: *mut sys::ggml_cgraph) -> &'a mut [*mut sys::ggml_tensor] {
    // SAFETY: as the caller promises.
    unsafe {
        slice::from_raw_parts_mut(sys::ggml_graph_nodes(cgraph), sys::ggml_graph_n_nodes(cgraph) as usize)
    }
}

/// # Safety
/// `name` is a C string.
pub(crate) unsafe fn text(name: *const c_char) -> String {
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
}

/// Whether a tensor is one of the two factors of a LoRA adapter.
pub(crate) fn is_adapters(tensor: &sys::ggml_tensor) -> bool {
    let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&tensor.name)).unwrap_or_default().to_bytes();
    tensor.op == sys::GGML_OP_NONE && (name.ends_with(b".lora_a") || name.ends_with(b".lora_b"))
}

/// The nodes of `scale * B * (A * input)`, which a LoRA adapter adds to a product.
#[derive(Clone, Copy)]
pub(crate) struct AdapterTerm {
    pub down: *mut sys::ggml_tensor,
    pub up: *mut sys::ggml_tensor,
    pub scale: *mut sys::ggml_tensor,
}

impl AdapterTerm {
    /// The term that `node` adds to its first source, if that is what it does.
    ///
    /// # Safety
    /// Its sources are null or live, and so are theirs.
    pub(crate) unsafe fn added_by(node: &sys::ggml_tensor) -> Option<Self> {
        // SAFETY: as the caller promises, and a scale has a source.
        unsafe {
            let is_sum =
                |scale: &&sys::ggml_tensor| (node.op, scale.op) == (sys::GGML_OP_ADD, sys::GGML_OP_SCALE);
            let up = node.src[1].as_ref().filter(is_sum)?.src[0];
            is_adapters((*up).src[0].as_ref()?).then_some(Self { down: (*up).src[1], up, scale: node.src[1] })
        }
    }
}

/// How many consecutive rows of weights must stay together for ggml to multiply any of them. The error names a way of
/// storing them in which rows cannot be taken apart.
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
