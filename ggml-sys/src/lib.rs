//! Raw bindings to ggml and, with the `llama` feature, to llama.cpp.
//!
//! With `llama` (the default) both libraries come from `llama-cpp-sys-2`, so a program that also
//! uses `llama-cpp-2` holds one ggml. Without it, the crate binds an installed ggml: the one under
//! `GGML_PREFIX`, or else the one that pkg-config knows.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;

// Links the libraries that the bindings name.
#[cfg(feature = "llama")]
extern crate llama_cpp_sys_2;

#[allow(nonstandard_style, unnecessary_transmutes, clippy::all, rustdoc::all)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}
pub use bindings::*;

/// Where the build put its loadable backends, under the `dynamic-backends` feature.
pub const BACKENDS_DIR: Option<&str> = option_env!("GGML_SYS_BACKENDS_DIR");

unsafe extern "C-unwind" {
    fn ggml_sys_try(
        body: unsafe extern "C-unwind" fn(*mut c_void),
        data: *mut c_void,
        message: *mut c_char,
        capacity: usize,
    ) -> c_int;

    safe fn ggml_sys_throw_on_abort(throws: bool) -> bool;
}

#[cfg(feature = "llama")]
unsafe extern "C-unwind" {
    /// `llama_graph_reserve`: builds a context's graph for these sizes, and does not run it. Null on failure. The graph is
    /// valid until the next one is built.
    pub fn ggml_sys_graph_reserve(
        context: *mut llama_context,
        n_tokens: u32,
        n_seqs: u32,
        n_outputs: u32,
    ) -> *mut ggml_cgraph;

    /// `llama_set_embeddings_nextn`: whether a context keeps the hidden states that a multi-token-prediction layer
    /// reads, for each token or only for each output.
    pub fn ggml_sys_set_embeddings_nextn(context: *mut llama_context, on: bool, outputs_only: bool);

    /// `llama_get_embeddings_nextn`: those states for the last batch, in its order. Null if none are kept.
    pub fn ggml_sys_get_embeddings_nextn(context: *mut llama_context) -> *const f32;
}

/// The text of a C++ exception.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exception(pub String);

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Exception {}

/// Runs `body`, and returns a `std::exception` thrown under it as an error.
///
/// The exception unwinds through `body`, so under `panic = "abort"` it ends the process instead.
pub fn catch<T, F: FnOnce() -> T>(body: F) -> Result<T, Exception> {
    unsafe extern "C-unwind" fn call<T, F: FnOnce() -> T>(data: *mut c_void) {
        // SAFETY: `data` is the pair that `catch` passes, and nothing else refers to it.
        let (body, result) = unsafe { &mut *data.cast::<(Option<F>, Option<T>)>() };
        *result = body.take().map(|body| body());
    }
    let mut state = (Some(body), None);
    let mut message = [0u8; 256];
    // SAFETY: `state` has the type that `call` expects, and the shim writes within `message`.
    let status = unsafe {
        ggml_sys_try(call::<T, F>, (&raw mut state).cast(), message.as_mut_ptr().cast(), message.len())
    };
    state.1.filter(|_| status == 0).ok_or_else(|| {
        let text = CStr::from_bytes_until_nul(&message).unwrap_or_default();
        Exception(text.to_string_lossy().into_owned())
    })
}

/// As [`catch`], and a failed `GGML_ASSERT` on this thread throws instead of ending the process.
///
/// llama.cpp checks much of a model's file with assertions. It catches exceptions while it loads a model or
/// makes a context, so this one may come back as its usual failure. The first call installs ggml's abort
/// callback, which passes other aborts on to the one that was there before.
///
/// # Safety
/// Whatever `body` was building or changing when an assertion failed must never be used again.
pub unsafe fn catch_assertions<T>(body: impl FnOnce() -> T) -> Result<T, Exception> {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            ggml_sys_throw_on_abort(self.0);
        }
    }
    let _restore = Restore(ggml_sys_throw_on_abort(true));
    catch(body)
}

#[cfg(all(test, feature = "llama"))]
mod tests {
    use std::ptr;

    use super::*;

    #[test]
    fn a_value_passes_through() {
        assert_eq!(catch(|| 7), Ok(7));
    }

    #[test]
    fn a_cpp_exception_becomes_an_error() {
        // SAFETY: llama.cpp sizes a vector for the messages before it reads any, and that throws.
        let result = catch(|| unsafe {
            llama_chat_apply_template(ptr::null(), ptr::null(), usize::MAX, false, ptr::null_mut(), 0)
        });
        assert!(result.unwrap_err().0.contains("vector"));
    }

    #[test]
    fn a_failed_assertion_becomes_an_error() {
        // SAFETY: the strings are C strings, and the call changes nothing.
        let result = unsafe { catch_assertions(|| ggml_abort(c"here".as_ptr(), 7, c"failed".as_ptr())) };
        assert_eq!(result.unwrap_err().0, "here:7: failed");
    }

    #[test]
    fn a_panic_stays_a_panic() {
        assert!(std::panic::catch_unwind(|| catch(|| panic!("inside"))).is_err());
    }
}
