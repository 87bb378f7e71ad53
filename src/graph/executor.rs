//! Runs a few nodes on the CPU right away, without a scheduler or an allocator. The caller provides their memory.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};

use ggml_sys as sys;
use parking_lot::Mutex;

use super::stream::Stream;
use super::threads::cpu_function;
use super::{Device, Threads};
use crate::error::panic_message;
use crate::{Error, Result};

/// The most nodes in one run.
pub(super) const MAX_NODES: usize = 16;

/// A private CPU backend, with a small graph that is refilled for each run.
pub(crate) struct Executor {
    stream: Stream,
    context: NonNull<sys::ggml_context>,
    cgraph: *mut sys::ggml_cgraph,
    /// The pool of an executor that was made by [`alone`](Self::alone). It is declared last so that it outlives the
    /// stream.
    own_threads: Option<Threads>,
}

// SAFETY: the context and its graph are plain memory, which only this value refers to.
unsafe impl Send for Executor {}

impl Executor {
    /// An executor that computes on `threads`.
    ///
    /// # Safety
    /// The result is dropped before `threads`, and runs only while they are idle.
    pub(super) unsafe fn new(threads: &Threads) -> Result<Self> {
        let stream = Stream::new(&Device::try_cpu()?)?;
        // SAFETY: the backend is the CPU's. The context has room for the graph and for one tensor.
        unsafe {
            threads.attach(stream.backend);
            let mem_size =
                sys::ggml_graph_overhead_custom(MAX_NODES, false) + 2 * sys::ggml_tensor_overhead();
            let params = sys::ggml_init_params { mem_size, mem_buffer: ptr::null_mut(), no_alloc: false };
            let context = NonNull::new(sys::ggml_init(params)).expect("ggml aborts if it has no memory");
            let cgraph = sys::ggml_new_graph_custom(context.as_ptr(), MAX_NODES, false);
            Ok(Self { stream, context, cgraph, own_threads: None })
        }
    }

    /// An executor that computes on the calling thread alone, so it can be used from inside a node of another graph.
    pub(crate) fn alone() -> Result<Self> {
        let threads = Threads::new(1, false)?;
        // SAFETY: nothing else has these threads, and they are dropped last.
        let mut executor = unsafe { Self::new(&threads) }?;
        executor.own_threads = Some(threads);
        Ok(executor)
    }

    /// Makes ggml use its reference kernels in place of those that it picks for large shapes. Repacked weights keep
    /// their own kernels.
    pub(crate) fn with_reference_kernels(self) -> Result<Self> {
        type SetUseRef = unsafe extern "C-unwind" fn(sys::ggml_backend_t, bool);
        // SAFETY: the type is that in ggml-cpu.h, and the backend is the CPU's.
        unsafe { cpu_function::<SetUseRef>(c"ggml_backend_cpu_set_use_ref")?(self.stream.backend, true) };
        Ok(self)
    }

    /// Computes `nodes` in order.
    ///
    /// # Safety
    /// There are at most [`MAX_NODES`] nodes, and the CPU can run each. The nodes and their sources are live, and have
    /// their data.
    pub(crate) unsafe fn run(&mut self, nodes: impl Iterator<Item = *mut sys::ggml_tensor>) -> Result<()> {
        // SAFETY: as the caller promises.
        let status = self.stream.launch(|| unsafe {
            sys::ggml_graph_clear(self.cgraph);
            for node in nodes {
                (*node).flags |= sys::GGML_TENSOR_FLAG_COMPUTE as i32;
                sys::ggml_graph_add_node(self.cgraph, node);
            }
            sys::ggml_backend_graph_compute(self.stream.backend, self.cgraph)
        })?;
        match status {
            sys::GGML_STATUS_SUCCESS => Ok(()),
            status => Err(Error::Backend(format!("a graph on the CPU failed with status {status}"))),
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // SAFETY: the context is ours.
        unsafe { sys::ggml_free(self.context.as_ptr()) }
    }
}

impl Threads {
    /// Calls `job` for each index below `n`, on all threads of the pool, and returns the results in order. A panic in a
    /// job becomes an error.
    ///
    /// The jobs run inside a custom ggml node. Threads of our own would have to compete for the processors with the
    /// pool's, which spin between graphs.
    pub(crate) fn map<T: Send>(&mut self, n: usize, job: impl Fn(usize) -> T + Sync) -> Result<Vec<T>> {
        type Work<'a> = &'a (dyn Fn() + Sync);
        unsafe extern "C-unwind" fn call(_: *mut sys::ggml_tensor, _: c_int, _: c_int, work: *mut c_void) {
            // SAFETY: `work` points to the closure below, which outlives the run of the graph.
            unsafe { (*work.cast::<Work<'_>>())() }
        }
        let (next, done) = (AtomicUsize::new(0), Mutex::new(Vec::with_capacity(n)));
        let work: Work<'_> = &|| {
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                if index >= n {
                    break;
                }
                let result = catch_unwind(AssertUnwindSafe(|| job(index)));
                done.lock().push((index, result));
            }
        };
        // SAFETY: the threads are borrowed throughout. The node has no sources, and `call` does not unwind.
        unsafe {
            let mut executor = Executor::new(self)?;
            let (context, data) = (executor.context.as_ptr(), ptr::from_ref(&work).cast_mut().cast());
            let (kind, none, all) = (sys::GGML_TYPE_F32, ptr::null_mut(), sys::GGML_N_TASKS_MAX);
            let node = sys::ggml_custom_4d(context, kind, 1, 1, 1, 1, none, 0, Some(call), all, data);
            executor.run([node].into_iter())?;
        }
        let mut done = done.into_inner();
        done.sort_unstable_by_key(|&(index, _)| index);
        let panicked =
            |payload: Box<_>| Error::Backend(format!("a job panicked: {}", panic_message(&*payload)));
        done.into_iter().map(|(_, result)| result.map_err(panicked)).collect()
    }
}
