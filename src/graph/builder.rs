//! A graph under construction. It counts the tensors that are created, and keeps alive the buffers that they use.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use ggml_sys as sys;

use super::memory::Allocation;
use super::stream::Stream;
use super::tensor::MAX_EXACT_INTEGER;
use super::{Buffer, Device, Index, Tensor};

pub(super) type Raw = *mut sys::ggml_tensor;

/// A ggml graph for one device.
///
/// Mistakes are caught before ggml can abort on them. A wrong shape, a tensor of another graph or device, or more nodes
/// than were declared is a panic that names the mistake.
pub struct Graph {
    pub(super) context: *mut sys::ggml_context,
    pub(super) cgraph: *mut sys::ggml_cgraph,
    /// Whether the context is ours to free. It is not if the graph is [borrowed](Self::borrow).
    owned: bool,
    device: Device,
    /// The stream that the graph's buffers are bound to. `None` if the graph is borrowed or never runs.
    stream: Option<Arc<Stream>>,
    /// The most tensors that may be created.
    budget: Cell<usize>,
    n_created: Cell<usize>,
    max_leafs: usize,
    /// The buffers and weights that the graph uses, which it keeps alive.
    leafs: RefCell<Vec<Arc<Allocation>>>,
    /// Whether new leafs are refused. See [`sealed`](Self::sealed).
    sealed: Cell<bool>,
    /// Tensors that will never have values, each with the reason.
    unavailable: RefCell<Vec<(Raw, &'static str)>>,
    /// The prefix of new nodes' names, such as `top_p/`.
    scope: RefCell<String>,
    /// What the graph's custom ops point to.
    keep_alive: RefCell<Vec<Arc<dyn Any + Send + Sync>>>,
}

// SAFETY: a ggml context is plain memory, and `Graph` is not `Sync`.
unsafe impl Send for Graph {}

/// A graph has room for one leaf for each node, and for this many more.
const SPARE_LEAFS: usize = 64;

impl Graph {
    /// The size of ggml graph that holds `budget` nodes and their leafs.
    pub(super) fn size_for(budget: usize) -> usize {
        budget + SPARE_LEAFS
    }

    /// A graph of up to `budget` nodes that is only inspected, and never run.
    pub(crate) fn new(device: &Device, budget: usize) -> Self {
        Self::on_stream(device, None, budget)
    }

    /// A graph of up to `budget` nodes, whose buffers are bound to `stream` if one is given.
    pub(super) fn on_stream(device: &Device, stream: Option<Arc<Stream>>, budget: usize) -> Self {
        let size = Self::size_for(budget);
        // SAFETY: the context is sized for the graph and for `budget` tensors, which `node` enforces.
        let mut graph = unsafe {
            let mem_size =
                sys::ggml_tensor_overhead() * budget + sys::ggml_graph_overhead_custom(size, false);
            let context = new_context(mem_size);
            Self::borrow(device, context, sys::ggml_new_graph_custom(context, size, false), budget)
        };
        (graph.owned, graph.stream) = (true, stream);
        graph
    }

    /// Wraps a ggml graph that someone else owns, so that nodes can be added to it.
    ///
    /// # Safety
    /// Both pointers stay valid, and have room for `budget` tensors and their leafs.
    pub(super) unsafe fn borrow(
        device: &Device,
        context: *mut sys::ggml_context,
        cgraph: *mut sys::ggml_cgraph,
        budget: usize,
    ) -> Self {
        Self {
            context,
            cgraph,
            owned: false,
            device: device.clone(),
            stream: None,
            budget: Cell::new(budget),
            n_created: Cell::new(0),
            max_leafs: Self::size_for(budget),
            leafs: RefCell::default(),
            sealed: Cell::new(false),
            unavailable: RefCell::default(),
            scope: RefCell::default(),
            keep_alive: RefCell::default(),
        }
    }

    /// The device that the graph runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of nodes that will run.
    pub fn n_nodes(&self) -> usize {
        // SAFETY: the graph is live.
        unsafe { sys::ggml_graph_n_nodes(self.cgraph) as usize }
    }

    /// The number of tensors created so far, including those that will never run.
    pub(crate) fn n_created(&self) -> usize {
        self.n_created.get()
    }

    /// Calls `build`, and names the nodes that it adds `name/…` in dumps and errors.
    pub fn scope<T>(&self, name: &str, build: impl FnOnce() -> T) -> T {
        let outer = self.scope.borrow().len();
        self.scope.borrow_mut().extend([name, "/"]);
        let result = build();
        self.scope.borrow_mut().truncate(outer);
        result
    }

    /// Calls `build`, and panics if it uses a buffer or weights that the graph does not use already. A borrowed graph
    /// could neither keep such a leaf alive nor order the host's access to it.
    pub(crate) fn sealed<T>(&self, build: impl FnOnce() -> T) -> T {
        let outer = self.sealed.replace(true);
        let result = build();
        self.sealed.set(outer);
        result
    }

    /// Registers a buffer with the graph ahead of its use, so that [`sealed`](Self::sealed) code may use it.
    pub(crate) fn admit(&self, buffer: &Buffer) {
        self.import(buffer);
    }

    /// `0, 1, … n - 1`, as one row.
    ///
    /// # Panics
    /// Unless `n` is from 1 to 2²⁴. F32 cannot hold every whole number beyond that.
    pub fn arange(&self, n: usize) -> Tensor<'_> {
        assert!((1..=MAX_EXACT_INTEGER).contains(&n), "arange: {n} is not from 1 to 2^24");
        self.ramp(n, 1.0)
    }

    /// `0, step, … (n - 1) · step`, as one row. `step` must be a power of 2, so that the values are exact.
    pub(crate) fn ramp(&self, n: usize, step: f32) -> Tensor<'_> {
        assert!(n > 0 && step > 0.0);
        // SAFETY: the range is not empty.
        self.tensor(|context| unsafe { sys::ggml_arange(context, 0.0, n as f32 * step, step) })
    }

    /// Adds `tensor` and its sources to the nodes that will run, ahead of any later store.
    pub(crate) fn require<'g>(&'g self, tensor: Tensor<'g>) {
        self.expand(self.own(tensor));
    }

    /// As [`require`](Self::require), for indices.
    pub(crate) fn require_index(&self, index: Index<'_>) {
        self.expand(index.raw);
    }

    /// A stand-in for a column of indices that this graph cannot have. Adding a node that uses it panics with `reason`.
    pub(crate) fn unavailable(&self, n_rows: usize, bound: usize, reason: &'static str) -> Index<'_> {
        let column = self.placeholder_index("unavailable", n_rows, bound).reshape([1, n_rows]);
        self.unavailable.borrow_mut().push((column.raw, reason));
        column
    }

    /// Sets the most tensors that may be created, within what the graph was made for.
    pub(crate) fn set_budget(&self, budget: usize) {
        assert!(Self::size_for(budget) <= self.max_leafs, "the budget exceeds the graph's memory");
        self.budget.set(budget);
    }

    /// Keeps `data` alive for as long as the graph.
    pub(super) fn keep(&self, data: Arc<dyn Any + Send + Sync>) {
        self.keep_alive.borrow_mut().push(data);
    }

    /// Calls `create`, which must make exactly one tensor. The tensor counts against the budget, and is named after the
    /// current scope.
    pub(super) fn node(&self, create: impl FnOnce(*mut sys::ggml_context) -> Raw) -> Raw {
        assert!(
            self.n_created.get() < self.budget.get(),
            "the graph has more nodes than were declared in n_nodes"
        );
        self.n_created.set(self.n_created.get() + 1);
        let raw = create(self.context);
        // SAFETY: the tensor was just created.
        unsafe { set_name(raw, &self.scope.borrow(), "") };
        raw
    }

    /// A view of some columns of a tensor of four-byte values, which keeps its strides.
    ///
    /// # Safety
    /// The tensor is this graph's, and has those columns.
    pub(super) unsafe fn columns(&self, raw: Raw, columns: Range<usize>) -> Raw {
        // SAFETY: as the caller promises.
        self.node(|context| unsafe {
            let (ne, nb) = ((*raw).ne, (*raw).nb);
            let (width, offset) = (columns.len() as i64, columns.start * size_of::<f32>());
            sys::ggml_view_4d(context, raw, width, ne[1], ne[2], ne[3], nb[1], nb[2], nb[3], offset)
        })
    }

    /// As [`node`](Self::node), for a contiguous F32 result.
    pub(super) fn tensor(&self, create: impl FnOnce(*mut sys::ggml_context) -> Raw) -> Tensor<'_> {
        Tensor { graph: self, raw: self.node(create) }
    }

    pub(super) fn rename(&self, raw: Raw, name: &str) {
        // SAFETY: the tensor is live. Leafs are shared between graphs, so they keep their names.
        unsafe {
            if (*raw).op != sys::GGML_OP_NONE {
                set_name(raw, &self.scope.borrow(), name);
            }
        }
    }

    /// The tensor's pointer, after a check that it belongs to this graph.
    pub(super) fn own(&self, tensor: Tensor<'_>) -> Raw {
        assert!(ptr::eq(self, tensor.graph), "the tensor belongs to another graph");
        tensor.raw
    }

    /// Appends a node to the graph after its sources, in the order that ggml would. `ggml_build_forward_expand` alone
    /// would recurse, and overflow the stack on a long chain of nodes.
    pub(super) fn expand(&self, raw: Raw) {
        let mut path = vec![raw];
        while let Some(&node) = path.last() {
            if let Some((_, reason)) = self.unavailable.borrow().iter().find(|&&(raw, _)| raw == node) {
                panic!("{reason}");
            }
            // SAFETY: sources are null or live. `node` and `leaf` keep the counts within the graph's size.
            unsafe {
                let is_new = |source: &sys::ggml_tensor| {
                    source.op != sys::GGML_OP_NONE
                        && source.flags & sys::GGML_TENSOR_FLAG_COMPUTE as i32 == 0
                        && !ptr::eq(source, node)
                };
                match (*node).src.into_iter().find(|source| source.as_ref().is_some_and(is_new)) {
                    Some(source) => path.push(source),
                    None => {
                        sys::ggml_build_forward_expand(self.cgraph, node);
                        path.pop();
                    }
                }
            }
        }
    }

    /// Makes a buffer a leaf of this graph, and binds it to the graph's stream.
    pub(super) fn import(&self, buffer: &Buffer) -> Raw {
        let is_ours = self.stream.as_ref().is_none_or(|stream| buffer.bind(stream));
        assert!(is_ours, "the buffer belongs to another context");
        self.leaf(&buffer.allocation)
    }

    /// Makes a tensor on the graph's device a leaf, which the graph then keeps alive.
    pub(super) fn leaf(&self, allocation: &Arc<Allocation>) -> Raw {
        let (theirs, ours) = (&allocation.device, &self.device);
        assert!(theirs == ours, "a tensor on {} in a graph for {}", theirs.name(), ours.name());
        let mut leafs = self.leafs.borrow_mut();
        if !leafs.iter().any(|leaf| Arc::ptr_eq(leaf, allocation)) {
            assert!(
                !self.sealed.get(),
                "a sampler takes its values from Inputs, not from buffers or weights"
            );
            assert!(leafs.len() < self.max_leafs, "the graph has far more weights than declared nodes");
            leafs.push(allocation.clone());
        }
        allocation.tensor
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = &sys::ggml_tensor> {
        // SAFETY: the index is in range, and nodes live as long as the graph.
        (0..self.n_nodes()).map(|i| unsafe { &*sys::ggml_graph_node(self.cgraph, i as i32) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: every `Tensor` borrows the graph, so none is left.
            unsafe { sys::ggml_free(self.context) }
        }
    }
}

/// A ggml context of `mem_size` bytes, which holds tensors and graphs but not their data. The caller frees it.
pub(super) fn new_context(mem_size: usize) -> *mut sys::ggml_context {
    // SAFETY: with a null buffer, ggml allocates the memory itself.
    unsafe { sys::ggml_init(sys::ggml_init_params { mem_size, mem_buffer: ptr::null_mut(), no_alloc: true }) }
}

/// Names a tensor `scope` followed by `name`, truncated to the length that ggml has room for.
///
/// # Safety
/// Nothing else refers to the tensor's name.
pub(super) unsafe fn set_name(tensor: Raw, scope: &str, name: &str) {
    // SAFETY: as the caller promises.
    let target = unsafe { &mut (*tensor).name };
    let text = scope.bytes().chain(name.bytes()).take(target.len() - 1).chain([0]);
    target.iter_mut().zip(text).for_each(|(to, byte)| *to = byte as _);
}
