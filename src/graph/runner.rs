//! Runs graphs of the crate's own on one device, in memory that is reserved once.

use std::ptr;
use std::sync::Arc;

use ggml_sys as sys;

use super::inspect::Plan;
use super::stream::{Stream, lock_remote};
use super::{Device, Graph, Threads, backend_call, rpc};
use crate::{Error, Result};

/// A scheduler, its backends, and the graph that it holds.
pub(crate) struct Runner {
    scheduler: sys::ggml_backend_sched_t,
    graph: Option<Graph>,
    plan: Plan,
    replans: usize,
    budget: usize,
    allow_cpu_fallback: bool,
    device: Device,
    /// The device's backend, then the CPU's if that is another. The threads outlive them.
    streams: Vec<Arc<Stream>>,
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
            plan: Plan::default(),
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
        (self.budget, self.plan) = (budget, Plan::default());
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
        self.plan = Plan::default();
        // SAFETY: the graph fits the scheduler, and each node has a backend that runs it.
        let reserved =
            backend_call(|| unsafe { sys::ggml_backend_sched_reserve(self.scheduler, graph.cgraph) });
        rpc::forget_graphs([&self.device]);
        self.check_memory(reserved?)?;
        self.plan = plan;
        Ok(())
    }

    /// Makes the graph that `build` returns the one that [`run`](Self::run) runs.
    pub(crate) fn load<T>(&mut self, build: impl Fn(&Self) -> Result<(Graph, T)>) -> Result<T> {
        let (mut graph, mut extra) = build(self)?;
        if !self.plan.holds(&graph.plan()) {
            self.replans += 1;
            // Reserving rewrites a graph's sources, so it cannot run afterwards.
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

    /// Graphs that did not fit the plan before them.
    pub(crate) fn replans(&self) -> usize {
        self.replans
    }

    fn unload(&mut self) -> Result<()> {
        drop(self.streams[0].wait()?);
        if !self.scheduler.is_null() {
            // SAFETY: nothing is running.
            unsafe { sys::ggml_backend_sched_reset(self.scheduler) };
        }
        self.graph = None;
        Ok(())
    }

    /// The runner is unloaded, and the RPC lock is held.
    fn replace_scheduler(&mut self, new: sys::ggml_backend_sched_t) {
        // SAFETY: nothing is running, the backends are still alive, and null is allowed.
        unsafe { sys::ggml_backend_sched_free(std::mem::replace(&mut self.scheduler, new)) };
        rpc::forget_graphs([&self.device]);
    }

    fn check_memory(&self, allocated: bool) -> Result<()> {
        let error =
            || Error::OutOfMemory { device: self.device.name().to_string(), what: "the graph".to_owned() };
        allocated.then_some(()).ok_or_else(error)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let _remote = lock_remote(&self.device);
        // Memory that a failed device may still use is leaked.
        if self.unload().is_err() {
            return std::mem::forget(self.graph.take());
        }
        self.replace_scheduler(ptr::null_mut());
    }
}
