//! A ggml threadpool for llama.cpp as it comes. Its functions are looked up at run time, because the
//! CPU backend may be a library that is loaded then.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};

use ggml_sampler::{Device, sys};

pub struct Pool {
    pub raw: sys::ggml_threadpool_t,
    n_threads: c_int,
}

impl Pool {
    /// Idle threads that `poll` hold up whichever contender runs next.
    pub fn new(n_threads: usize, poll: bool) -> Self {
        type New = unsafe extern "C" fn(*mut sys::ggml_threadpool_params) -> sys::ggml_threadpool_t;
        let n_threads = n_threads as c_int;
        // SAFETY: the type is that in ggml-cpu.h.
        let raw = unsafe {
            let mut params = sys::ggml_threadpool_params_default(n_threads);
            params.poll *= u32::from(poll);
            cpu_function::<New>(c"ggml_threadpool_new")(&mut params)
        };
        assert!(!raw.is_null(), "ggml could not start {n_threads} threads");
        Self { raw, n_threads }
    }

    /// A new CPU backend on these threads, which the caller frees before the pool.
    pub fn backend(&self) -> sys::ggml_backend_t {
        type SetPool = unsafe extern "C" fn(sys::ggml_backend_t, sys::ggml_threadpool_t);
        type SetCount = unsafe extern "C" fn(sys::ggml_backend_t, c_int);
        // SAFETY: the types are those in ggml-cpu.h, and the backend is the CPU's.
        unsafe {
            let backend = sys::ggml_backend_init_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU, std::ptr::null());
            cpu_function::<SetPool>(c"ggml_backend_cpu_set_threadpool")(backend, self.raw);
            cpu_function::<SetCount>(c"ggml_backend_set_n_threads")(backend, self.n_threads);
            backend
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        type Free = unsafe extern "C" fn(sys::ggml_threadpool_t);
        // SAFETY: the type is that in ggml-cpu.h, and the pool is ours.
        unsafe { cpu_function::<Free>(c"ggml_threadpool_free")(self.raw) }
    }
}

/// # Safety
/// `F` is the pointer type of the CPU backend's function `name`.
unsafe fn cpu_function<F>(name: &CStr) -> F {
    // This loads the backend.
    Device::cpu();
    // SAFETY: the backend is registered, and the caller vouches for the type.
    unsafe {
        let registry = sys::ggml_backend_reg_by_name(c"CPU".as_ptr());
        let address = sys::ggml_backend_reg_get_proc_address(registry, name.as_ptr());
        assert!(!address.is_null(), "the CPU backend has no {name:?}");
        std::mem::transmute_copy(&address)
    }
}
