//! Finds the output layer in a raw graph, and lets nodes that run before it switch it off.

use std::ops::RangeInclusive;

use ggml_sys as sys;

use super::{OutputLayer, Precision, Terms, Transform};
use crate::error::Unscreened;
use crate::graph::builder::Raw;
use crate::graph::executor::MAX_NODES;
use crate::graph::nodes::{AdapterTerm, all_nodes, interleaved_rows, text};

/// A scale outside this range could make a finite product overflow or underflow.
const SCALE_RANGE: RangeInclusive<f32> = 1e-6..=1e6;

/// The place of the output layer in one particular graph.
pub(crate) struct Site {
    cgraph: *mut sys::ggml_cgraph,
    /// The layer's nodes, the product first.
    nodes: Vec<Raw>,
    /// What adapters add to the product, in order.
    terms: Vec<AdapterTerm>,
    /// How many nodes the graph had when the layer was found.
    n_model_nodes: usize,
    /// The hidden states, which are the layer's input.
    pub hidden: Raw,
}

impl Site {
    /// Follows `logits` back to the product that they come from. Fails, with the reason, if the screen could not
    /// reproduce the nodes in between or if another node uses them.
    ///
    /// # Safety
    /// `logits` is a node of `cgraph`, and both are valid while the site is used. The weights outlive the
    /// layer.
    pub(crate) unsafe fn find(
        cgraph: *mut sys::ggml_cgraph,
        logits: Raw,
    ) -> Result<(Self, OutputLayer), Unscreened> {
        // SAFETY: as the caller promises. A node's sources are null or live.
        unsafe {
            // Walk back over the scales and the soft cap.
            let (mut nodes, mut node) = (vec![logits], &*logits);
            while node.op != sys::GGML_OP_MUL_MAT && AdapterTerm::added_by(node).is_none() {
                let is_tanh =
                    node.op == sys::GGML_OP_UNARY && sys::ggml_get_unary_op(node) == sys::GGML_UNARY_OP_TANH;
                if !(is_tanh || node.op == sys::GGML_OP_SCALE) || nodes.len() == MAX_NODES {
                    return Err(Unscreened::Operation(text(sys::ggml_op_desc(node))));
                }
                nodes.insert(0, node.src[0]);
                node = &*node.src[0];
            }
            // Walk back over the additions of adapters' terms. These get no copies, and the product takes the first
            // place.
            let (mut copies, mut terms) = (Vec::from_iter(nodes.iter().map(|&node| *node)), Vec::new());
            while let Some(term) = AdapterTerm::added_by(node) {
                terms.insert(0, term);
                nodes.insert(0, node.src[0]);
                node = &*node.src[0];
            }
            if node.op != sys::GGML_OP_MUL_MAT {
                return Err(Unscreened::Operation(text(sys::ggml_op_desc(node))));
            }
            copies[0] = *node;
            let [weights, hidden, ..] = node.src;
            // The layer can be switched off only if no other node reads its results.
            let all = all_nodes(cgraph);
            let uses_layer = |other: &&Raw| (***other).src.iter().any(|source| nodes.contains(source));
            if let Some(&other) = all.iter().filter(|other| !nodes.contains(other)).find(uses_layer) {
                return Err(Unscreened::Operation(text(sys::ggml_op_desc(other))));
            }
            let is_matrix =
                |tensor: Raw| sys::ggml_is_contiguous(tensor) && matches!((*tensor).ne, [_, _, 1, 1]);
            if !(is_matrix(weights) && is_matrix(hidden) && (*weights).op == sys::GGML_OP_NONE)
                || ((*hidden).type_, (*hidden).view_offs) != (sys::GGML_TYPE_F32, 0)
            {
                return Err(Unscreened::Operation("a product of another shape".into()));
            }

            let unknown_type = || Unscreened::Storage(text(sys::ggml_type_name((*weights).type_)));
            let layer = OutputLayer {
                weights: *weights,
                group: interleaved_rows(&*weights).map_err(Unscreened::Storage)?,
                precision: Precision::for_weights((*weights).type_).ok_or_else(unknown_type)?,
                transform: transform_of(&copies[1..])?,
                is_reproducible: false,
                nodes: copies,
            };
            Ok((Self { cgraph, nodes, terms, n_model_nodes: all.len(), hidden }, layer))
        }
    }

    /// Calls `add`, and moves the nodes that it adds to just before the layer. The returned [`Bypass`] covers the
    /// layer, and all nodes that were added between [`find`](Self::find) and this call.
    ///
    /// # Safety
    /// The graph is not allocated yet, and the new nodes use none of the nodes that the bypass covers.
    pub(crate) unsafe fn precede<T, E>(self, add: impl FnOnce() -> Result<T, E>) -> Result<Bypass, E> {
        // SAFETY: the graph is valid, and no other reference to its list of nodes is alive.
        let followers = unsafe { all_nodes(self.cgraph) }[self.n_model_nodes..].to_vec();
        add()?;
        // SAFETY: as above. The new order is still one in which each node follows its sources.
        let all = unsafe { all_nodes(self.cgraph) };
        let n_added = all.len() - self.n_model_nodes - followers.len();
        let first = all.iter().position(|&node| node == self.nodes[0]).expect("the layer is in the graph");
        all[first..].rotate_right(n_added);
        // The new nodes read the adapters' terms, so a stable sort moves those ahead of them. The terms need only the
        // hidden states, and their memory is not reused until the layer has added them.
        all[first..].sort_by_key(|node| {
            !self.terms.iter().any(|term| [term.down, term.up, term.scale].contains(node))
        });
        Ok(Bypass {
            nodes: [self.nodes, followers].concat(),
            terms: self.terms.iter().map(|term| term.scale).collect(),
        })
    }
}

/// Nodes that an earlier node of their graph can switch off.
pub(crate) struct Bypass {
    nodes: Vec<Raw>,
    /// The adapters' terms. They are computed before the node that does the switching, and are never switched off.
    terms: Vec<Raw>,
}

// SAFETY: the pointers are followed only while the graph runs. Only `skip` writes through them, and its caller has the
// nodes to itself.
unsafe impl Send for Bypass {}
// SAFETY: as above.
unsafe impl Sync for Bypass {}

impl Bypass {
    /// What each adapter adds to the products of one output, in order.
    ///
    /// # Safety
    /// The CPU is running a node that [`Site::precede`] has placed, and the result is dropped before that node ends.
    pub(crate) unsafe fn terms<'a>(&self, output: usize) -> Terms<'a> {
        // SAFETY: each term has been computed, as contiguous rows of F32, and nothing writes to it now.
        let row = |&term: &Raw| unsafe {
            let [n_rows, n_outputs, ..] = (*term).ne.map(|n| n as usize);
            &std::slice::from_raw_parts((*term).data.cast::<f32>(), n_rows * n_outputs)[output * n_rows..]
                [..n_rows]
        };
        self.terms.iter().map(row).collect()
    }

    /// Sets whether the CPU skips the nodes, through their `COMPUTE` flags. This does not race, since a thread reads a
    /// node's flag only on reaching it, which is after all threads have left the node before.
    ///
    /// # Safety
    /// One thread calls this, from a node that [`Site::precede`] has placed, while the CPU runs that node.
    pub(crate) unsafe fn skip(&self, skip: bool) {
        let flag = sys::GGML_TENSOR_FLAG_COMPUTE as i32;
        for &node in &self.nodes {
            // SAFETY: as the caller promises.
            unsafe { (*node).flags = if skip { (*node).flags & !flag } else { (*node).flags | flag } };
        }
    }
}

/// The combined effect of a series of `SCALE` and `TANH` nodes.
fn transform_of(nodes: &[sys::ggml_tensor]) -> Result<Transform, Unscreened> {
    let mut transform = Transform { scale: 1.0, cap: None };
    for node in nodes {
        let [factor, bias] = [0, 1].map(|index| f32::from_bits(node.op_params[index] as u32));
        match (node.op, &mut transform.cap) {
            (sys::GGML_OP_UNARY, None) => transform.cap = Some(1.0),
            (sys::GGML_OP_SCALE, None) if bias == 0.0 => transform.scale *= factor,
            (sys::GGML_OP_SCALE, Some(cap)) if bias == 0.0 => *cap *= factor,
            _ => return Err(Unscreened::Operation("a bias or a second cap".into())),
        }
        if !(SCALE_RANGE.contains(&transform.scale) && SCALE_RANGE.contains(&transform.cap.unwrap_or(1.0))) {
            return Err(Unscreened::Operation(format!("a scale of {factor}")));
        }
    }
    Ok(transform)
}
