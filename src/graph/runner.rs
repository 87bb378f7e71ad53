//! Runs the crate's own graphs on one device, in memory that is reserved once.

use std::ptr;
use std::sync::Arc;

use ggml_sys as sys;

use super::inspect::MemoryPlan;
use super::stream::{Stream, lock_remote};
use super::{Device, Graph, Threads, backend_call, rpc};
use crate::{Error, Result};

/// A scheduler, its backends, and the graph that it holds.
pub(crate) struct Runner {
    scheduler: sys::ggml_backend_sched_t,
    graph: Option<Graph>,
    /// The plan of the graph that memory was last reserved for.
    plan: MemoryPlan,
    replans: usize,
    /// The most nodes in a graph that the scheduler was made for.
    budget: usize,
    allow_cpu_fallback: bool,
    device: Device,
    /// The device's backend, followed by the CPU's unless the device is the CPU.
    streams: Vec<Arc<Stream>>,
    /// Declared after the streams, so that the pool outlives the backend that uses it.
    _threads: Threads,
}

// SAFETY: a scheduler may be used from any thread, and `Runner` is not `Sync`.
unsafe impl Send for Runner {}

impl Runner {
    /// A runner that needs a [`resize`](Self::resize) before it takes a graph.
    pub(crate) fn new(device: &Device, threads: Threads, allow_cpu_fallback: bool) -> Result<Self> {
        let _remote = lock_remote(device);
        let mut streams = vec![Arc::new(Stream::new(device)?)];
        if !device.is_cpu() {
            streams.push(Arc::new(Stream::new(&Device::cpu())?));
        }
        // SAFETY: the last backend is the CPU's, and the pool outlives it.
        unsafe { threads.attach(streams[streams.len() - 1].backend) };
        Ok(Self {
            scheduler: ptr::null_mut(),
            graph: None,
            plan: MemoryPlan::default(),
            replans: 0,
            budget: 0,
            allow_cpu_fallback,
            device: device.clone(),
            streams,
            _threads: threads,
        })
    }

    /// Starts over with a scheduler for graphs of up to `budget` nodes.
    pub(crate) fn resize(&mut self, budget: usize) -> Result<()> {
        let _remote = lock_remote(&self.device);
        let mut backends: Vec<_> = self.streams.iter().map(|stream| stream.backend).collect();
        let (n, size) = (backends.len() as i32, 2 * Graph::size_for(budget));
        self.unload()?;
        // SAFETY: the last backend is the CPU's, as ggml requires.
        let new = backend_call(|| unsafe {
            sys::ggml_backend_sched_new(backends.as_mut_ptr(), ptr::null_mut(), n, size, false, false)
        })?;
        self.replace_scheduler(new);
        (self.budget, self.plan) = (budget, MemoryPlan::default());
        Ok(())
    }

    /// An empty graph for [`reserve`](Self::reserve) or [`load`](Self::load).
    pub(crate) fn new_graph(&self) -> Graph {
        assert!(!self.scheduler.is_null(), "a runner is sized before it takes a graph");
        Graph::on_stream(&self.device, Some(self.streams[0].clone()), self.budget)
    }

    /// Plans and allocates memory for `graph`, and so for any smaller one of its topology.
    pub(crate) fn reserve(&mut self, graph: Graph) -> Result<()> {
        graph.check_support(self.allow_cpu_fallback)?;
        let _remote = lock_remote(&self.device);
        self.unload()?;
        let plan = graph.plan();
        self.plan = MemoryPlan::default();
        // SAFETY: the graph fits the scheduler, and each node has a backend that runs it.
        let reserved =
            backend_call(|| unsafe { sys::ggml_backend_sched_reserve(self.scheduler, graph.cgraph) });
        rpc::forget_graphs([&self.device]);
        self.check_memory(reserved?)?;
        self.plan = plan;
        Ok(())
    }

    /// Allocates the graph that `build` returns, so that [`run`](Self::run) runs it, and passes on `build`'s other
    /// result. If the graph does not fit the reserved memory, this reserves again and calls `build` a second time.
    pub(crate) fn load<T>(&mut self, build: impl Fn(&Self) -> Result<(Graph, T)>) -> Result<T> {
        let (mut graph, mut extra) = build(self)?;
        if !self.plan.holds(&graph.plan()) {
            self.replans += 1;
            // Reserving rewrites a graph's sources, so that graph cannot run afterwards and must be built again.
            self.reserve(graph)?;
            (graph, extra) = build(self)?;
            if !self.plan.holds(&graph.plan()) {
                return Err(Error::invalid("graph", "built twice", "must be the same for the same shape"));
            }
        }
        graph.check_support(self.allow_cpu_fallback)?;
        let _remote = lock_remote(&self.device);
        self.unload()?;
        // SAFETY: as in `reserve`; the graph stays in `self` until the scheduler is reset.
        let allocated =
            backend_call(|| unsafe { sys::ggml_backend_sched_alloc_graph(self.scheduler, graph.cgraph) });
        self.check_memory(allocated?)?;
        self.graph = Some(graph);
        Ok(extra)
    }

    /// Starts the loaded graph. Reading one of its buffers waits for it.
    pub(crate) fn run(&mut self) -> Result<()> {
        let graph = self.graph.as_ref().expect("a graph is loaded before it runs");
        let _remote = lock_remote(&self.device);
        // SAFETY: the scheduler holds this graph, and the stream keeps others from its buffers.
        let compute = || unsafe { sys::ggml_backend_sched_graph_compute_async(self.scheduler, graph.cgraph) };
        match self.streams[0].launch(compute)? {
            sys::GGML_STATUS_SUCCESS => Ok(()),
            status => {
                Err(Error::Backend(format!("{} failed to compute, with status {status}", self.device.name())))
            }
        }
    }

    /// How many times a graph did not fit the reserved memory, so that [`load`](Self::load) had to reserve again.
    pub(crate) fn replans(&self) -> usize {
        self.replans
    }

    /// Waits for running work, and releases the loaded graph.
    fn unload(&mut self) -> Result<()> {
        drop(self.streams[0].wait()?);
        if !self.scheduler.is_null() {
            // SAFETY: nothing is running.
            unsafe { sys::ggml_backend_sched_reset(self.scheduler) };
        }
        self.graph = None;
        Ok(())
    }

    /// Frees the scheduler, and installs `new`. The runner must be unloaded, and the RPC lock held.
    fn replace_scheduler(&mut self, new: sys::ggml_backend_sched_t) {
        // SAFETY: nothing is running, the backends are still alive, and null is allowed.
        unsafe { sys::ggml_backend_sched_free(std::mem::replace(&mut self.scheduler, new)) };
        rpc::forget_graphs([&self.device]);
    }

    fn check_memory(&self, allocated: bool) -> Result<()> {
        if allocated {
            return Ok(());
        }
        Err(Error::OutOfMemory { device: self.device.name().to_string(), what: "the graph".to_owned() })
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let _remote = lock_remote(&self.device);
        // A device that has failed may still be using the graph's memory, so that is leaked and not freed.
        if self.unload().is_err() {
            return std::mem::forget(self.graph.take());
        }
        self.replace_scheduler(ptr::null_mut());
    }
}
