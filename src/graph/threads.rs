//! A pool of CPU threads. Without one, ggml starts and joins its threads for every graph.

use std::ffi::{CStr, c_int};

use ggml_sys as sys;

use super::Device;
use crate::{Error, Result};

type NewPool = unsafe extern "C-unwind" fn(*mut sys::ggml_threadpool_params) -> sys::ggml_threadpool_t;
type FreePool = unsafe extern "C-unwind" fn(sys::ggml_threadpool_t);
type SetPool = unsafe extern "C-unwind" fn(sys::ggml_backend_t, sys::ggml_threadpool_t);
type SetCount = unsafe extern "C-unwind" fn(sys::ggml_backend_t, c_int);

/// A ggml threadpool. It runs one graph at a time.
pub(crate) struct Threads {
    raw: sys::ggml_threadpool_t,
    count: c_int,
    free: FreePool,
    set_pool: SetPool,
    set_count: SetCount,
}

// SAFETY: the thread that starts a graph is the pool's first worker, whichever it is.
unsafe impl Send for Threads {}

impl Threads {
    /// A pool of `n` threads, the caller's included. With `poll`, they spin for a while between graphs.
    pub(crate) fn new(n: usize, poll: bool) -> Result<Self> {
        let count = Self::check(n)?;
        // SAFETY: the types are those in ggml-cpu.h, and the count is in range.
        unsafe {
            let new: NewPool = cpu_function(c"ggml_threadpool_new")?;
            let free = cpu_function(c"ggml_threadpool_free")?;
            let set_pool = cpu_function(c"ggml_backend_cpu_set_threadpool")?;
            let set_count = cpu_function(c"ggml_backend_set_n_threads")?;
            let mut params = sys::ggml_threadpool_params_default(count);
            if !poll {
                params.poll = 0;
            }
            let raw = new(&mut params);
            if raw.is_null() {
                return Err(Error::Backend(format!("could not start {n} threads")));
            }
            Ok(Self { raw, count, free, set_pool, set_count })
        }
    }

    /// Checks that ggml can run `n` threads, and returns that number as ggml takes it.
    pub(crate) fn check(n: usize) -> Result<c_int> {
        let max = sys::GGML_MAX_N_THREADS as usize;
        if !(1..=max).contains(&n) {
            return Err(Error::invalid("threads", n, format!("must be from 1 to {max}")));
        }
        Ok(n as c_int)
    }

    #[cfg(feature = "llama")]
    pub(crate) fn count(&self) -> usize {
        self.count as usize
    }

    #[cfg(feature = "llama")]
    pub(crate) fn raw(&self) -> sys::ggml_threadpool_t {
        self.raw
    }

    /// Makes `backend` compute on all of these threads.
    ///
    /// # Safety
    /// `backend` must be a CPU backend, and must not be used once the pool is dropped.
    pub(crate) unsafe fn attach(&self, backend: sys::ggml_backend_t) {
        // SAFETY: by the caller's promise.
        unsafe {
            (self.set_pool)(backend, self.raw);
            (self.set_count)(backend, self.count);
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // SAFETY: the pool is ours, and idle, because CPU graphs run synchronously.
        unsafe { (self.free)(self.raw) }
    }
}

/// Looks up a function of the CPU backend by name, since that backend may be loaded only at run time.
///
/// # Safety
/// `F` must be the pointer type of the CPU backend's function `name`.
pub(super) unsafe fn cpu_function<F: Copy>(name: &CStr) -> Result<F> {
    // SAFETY: by the caller's promise.
    unsafe { Device::try_cpu()?.function(name) }
        .ok_or_else(|| Error::Backend(format!("the CPU backend has no {}", name.to_string_lossy())))
}
