//! Runs a few nodes on the CPU at once, without a scheduler or an allocator.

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

/// A CPU backend of its own, and a graph to list nodes in.
pub(crate) struct Executor {
    stream: Stream,
    context: NonNull<sys::ggml_context>,
    cgraph: *mut sys::ggml_cgraph,
    /// Dropped after the stream.
    own_threads: Option<Threads>,
}

// SAFETY: the context and its graph are plain memory, which only this value refers to.
unsafe impl Send for Executor {}

impl Executor {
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

    /// One that computes on the calling thread alone, which may be running a node of another graph.
    pub(crate) fn alone() -> Result<Self> {
        let threads = Threads::new(1, false)?;
        // SAFETY: nothing else has these threads, and they are dropped last.
        let mut executor = unsafe { Self::new(&threads) }?;
        executor.own_threads = Some(threads);
        Ok(executor)
    }

    /// Has it leave out the kernels that ggml picks for large shapes, apart from those for repacked weights.
    pub(crate) fn with_reference_kernels(self) -> Result<Self> {
        type SetUseRef = unsafe extern "C-unwind" fn(sys::ggml_backend_t, bool);
        // SAFETY: the type is that in ggml-cpu.h, and the backend is the CPU's.
        unsafe { cpu_function::<SetUseRef>(c"ggml_backend_cpu_set_use_ref")?(self.stream.backend, true) };
        Ok(self)
    }

    /// Computes `nodes` in order.
    ///
    /// # Safety
    /// There are at most [`MAX_NODES`], and the CPU can run each. They and their sources are live, and have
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
    /// The results of `job` for each index below `n`, worked out on all threads.
    ///
    /// Threads of our own would have to share the processors with these, which spin between graphs.
    pub(crate) fn map<T: Send>(&mut self, n: usize, job: impl Fn(usize) -> T + Sync) -> Result<Vec<T>> {
        type Share<'a> = &'a (dyn Fn() + Sync);
        unsafe extern "C-unwind" fn call(_: *mut sys::ggml_tensor, _: c_int, _: c_int, share: *mut c_void) {
            // SAFETY: this is the pointer from below, and the graph runs within its lifetime.
            unsafe { (*share.cast::<Share<'_>>())() }
        }
        let (next, done) = (AtomicUsize::new(0), Mutex::new(Vec::with_capacity(n)));
        let share: Share<'_> = &|| {
            while let Some(index) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < n) {
                let result = catch_unwind(AssertUnwindSafe(|| job(index)));
                done.lock().push((index, result));
            }
        };
        // SAFETY: the threads are borrowed throughout. The node has no sources, and `call` does not unwind.
        unsafe {
            let mut executor = Executor::new(self)?;
            let (context, data) = (executor.context.as_ptr(), ptr::from_ref(&share).cast_mut().cast());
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
