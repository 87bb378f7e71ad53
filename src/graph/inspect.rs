//! Inspects a graph: its dump, its costs, whether its device can run it, and what its memory plan depends on.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fmt::Write;

use ggml_sys as sys;

use super::{Graph, backend_call, rpc};
use crate::{Error, Result};

/// The most results of a pooling node on Vulkan, which puts them on one axis of its grid and aborts if that is too
/// long.
const MAX_VULKAN_POOL: usize = 65_535 * 512;

/// How a graph is printed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum DumpFormat {
    /// One line for each node, without addresses.
    #[default]
    Text,
    /// Graphviz's DOT language.
    Graphviz,
}

fn name(tensor: &sys::ggml_tensor) -> String {
    // SAFETY: ggml keeps names terminated.
    let name = unsafe { CStr::from_ptr(tensor.name.as_ptr()) }.to_string_lossy();
    // ggml numbers the nodes that have no name.
    if name.starts_with("node_") { String::new() } else { name.trim_end_matches('/').to_owned() }
}

fn op(tensor: &sys::ggml_tensor) -> String {
    // SAFETY: the result is a static string.
    unsafe { CStr::from_ptr(sys::ggml_op_desc(tensor)) }.to_string_lossy().into_owned()
}

/// The dimensions without trailing 1s, but at least two of them.
fn shape(tensor: &sys::ggml_tensor) -> &[i64] {
    let n_dims = tensor.ne.iter().rposition(|&n| n != 1).map_or(0, |last| last + 1);
    &tensor.ne[..n_dims.max(2)]
}

fn sources(tensor: &sys::ggml_tensor) -> impl Iterator<Item = &sys::ggml_tensor> {
    // SAFETY: a node's sources live as long as it does.
    tensor
        .src
        .iter()
        .filter_map(|source| unsafe { source.as_ref() })
        .filter(move |&source| !std::ptr::eq(source, tensor))
}

fn is_view(tensor: &sys::ggml_tensor) -> bool {
    [sys::GGML_OP_VIEW, sys::GGML_OP_RESHAPE, sys::GGML_OP_PERMUTE, sys::GGML_OP_NONE].contains(&tensor.op)
}

fn n_values(tensor: &sys::ggml_tensor) -> usize {
    tensor.ne.iter().product::<i64>() as usize
}

impl Graph {
    /// Prints the nodes, in the order in which they run.
    pub fn dump(&self, format: DumpFormat) -> String {
        let numbers: HashMap<_, _> = self.nodes().map(std::ptr::from_ref).zip(0usize..).collect();
        let label = |tensor: &sys::ggml_tensor| match numbers.get(&std::ptr::from_ref(tensor)) {
            Some(number) => format!("%{number}"),
            None => name(tensor),
        };
        let mut out = String::new();
        for node in self.nodes() {
            let (id, op, shape, name) = (label(node), op(node), shape(node), name(node));
            let from: Vec<_> = sources(node).map(label).collect();
            // Writing to a string cannot fail.
            let _ = match format {
                DumpFormat::Text => {
                    let line =
                        format!("{:<48} {name}", format!("{id} = {op}({}) {shape:?}", from.join(", ")));
                    writeln!(out, "{}", line.trim_end())
                }
                DumpFormat::Graphviz => {
                    let edges: String = from.iter().map(|from| format!(" {from:?} -> {id:?};")).collect();
                    writeln!(
                        out,
                        "  {id:?} [shape=box, label={:?}];{edges}",
                        format!("{name}\n{op} {shape:?}")
                    )
                }
            };
        }
        match format {
            DumpFormat::Text => out,
            DumpFormat::Graphviz => format!("digraph ggml {{\n{out}}}\n"),
        }
    }

    /// The number of nodes that are not views. A GPU launches a kernel for each.
    pub(crate) fn n_launches(&self) -> usize {
        self.nodes().filter(|node| !is_view(node)).count()
    }

    /// The number of nodes that read or write about `size` values or more.
    pub(crate) fn n_passes_over(&self, size: usize) -> usize {
        let touched = |node: &sys::ggml_tensor| match node.op {
            sys::GGML_OP_GET_ROWS => n_values(node),
            sys::GGML_OP_SET_ROWS => sources(node).next().map_or(0, n_values),
            _ => sources(node).next().map_or(0, n_values).max(n_values(node)),
        };
        // A pass that leaves out a last partial block still counts.
        self.nodes().filter(|node| !is_view(node) && touched(node) >= size - size / 8).count()
    }

    /// The bytes that the nodes' results need, given that the allocator reuses memory between them.
    pub(crate) fn scratch_bytes(&self) -> Result<usize> {
        let _remote = rpc::lock();
        let mut size = 0;
        // SAFETY: a spare allocator with one buffer type measures, and allocates nothing.
        backend_call(|| unsafe {
            let allocator = sys::ggml_gallocr_new(sys::ggml_backend_dev_buffer_type(self.device().raw()));
            sys::ggml_gallocr_reserve_n_size(
                allocator,
                self.cgraph,
                std::ptr::null(),
                std::ptr::null(),
                &raw mut size,
            );
            sys::ggml_gallocr_free(allocator);
        })?;
        Ok(size)
    }

    /// Fails if the device cannot run some node and the node cannot fall back to the CPU. A node that writes in place
    /// never can.
    pub(crate) fn check_support(&self, allow_cpu_fallback: bool) -> Result<()> {
        let device = self.device();
        for node in self.nodes().filter(|node| !is_view(node) && n_values(node) > 0) {
            // SAFETY: the device and the node are live.
            let supported =
                backend_call(|| unsafe { sys::ggml_backend_dev_supports_op(device.raw(), node) })?;
            let is_too_large = node.op == sys::GGML_OP_POOL_1D && n_values(node) > MAX_VULKAN_POOL;
            let supported = supported && !(is_too_large && device.name().starts_with("Vulkan"));
            if !supported && (!allow_cpu_fallback || device.is_cpu() || !node.view_src.is_null()) {
                let op = format!("{} {:?}", op(node), shape(node));
                return Err(Error::UnsupportedOp {
                    device: device.name().to_string(),
                    op,
                    scope: name(node),
                });
            }
        }
        Ok(())
    }

    /// What the allocator's plan for this graph depends on.
    pub(crate) fn plan(&self) -> MemoryPlan {
        let mut numbers: HashMap<_, _> = self.nodes().map(std::ptr::from_ref).zip(0usize..).collect();
        let mut plan = MemoryPlan::default();
        for node in self.nodes() {
            plan.topology.extend([usize::MAX, node.op as usize]);
            for source in sources(node) {
                let next = numbers.len();
                plan.topology.push(*numbers.entry(source).or_insert(next));
            }
            plan.sizes.push(if node.view_src.is_null() { n_values(node) } else { 0 });
            let is_binary =
                [sys::GGML_OP_ADD, sys::GGML_OP_SUB, sys::GGML_OP_MUL, sys::GGML_OP_DIV].contains(&node.op);
            plan.broadcasts
                .push(is_binary && n_values(node) > 0 && sources(node).any(|source| source.ne != node.ne));
        }
        plan
    }
}

/// What the allocator's placement of tensors depends on: a graph's topology and sizes.
///
/// To decide whether its placement still fits, ggml compares only the counts and sizes of nodes. So it would give a
/// different graph addresses that were planned for tensors with other lifetimes.
#[derive(Debug, Default)]
pub(crate) struct MemoryPlan {
    /// For each node: a separator, its operation, and the numbers of its sources.
    topology: Vec<usize>,
    /// The number of values in each node, or 0 for a view.
    sizes: Vec<usize>,
    /// Whether each node broadcasts an operand. A node that does not may be given that operand's memory for its result.
    broadcasts: Vec<bool>,
}

impl MemoryPlan {
    /// Whether memory that was planned for this graph also serves the graph of `other`.
    pub(crate) fn holds(&self, other: &Self) -> bool {
        self.topology == other.topology
            && self.sizes.iter().zip(&other.sizes).all(|(ours, theirs)| theirs <= ours)
            && self.broadcasts.iter().zip(&other.broadcasts).all(|(ours, theirs)| theirs <= ours)
    }
}
