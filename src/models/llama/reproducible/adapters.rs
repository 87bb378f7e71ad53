//! Puts the terms that several adapters add to one product into a fixed order.
//!
//! llama.cpp adds them in the order of a hash table of addresses, which differs from one process to the next, and the
//! rounding of a sum depends on the order of its terms.

use std::{ptr, slice};

use ggml_sys as sys;

use crate::graph::nodes::AdapterTerm;

type Node = *mut sys::ggml_tensor;

/// Sorts each chain of additions of adapters' terms by the terms' scales and weights.
///
/// # Safety
/// The nodes are those of a graph that is not allocated yet, with their weights in the CPU's memory. Nothing else is
/// using them.
pub(super) unsafe fn sort_terms(nodes: &[Node]) {
    let (mut sum, mut terms) = (ptr::null_mut(), Vec::new());
    for &node in nodes {
        // SAFETY: as the caller promises. The terms of one sum have the same input, and results of the same shape.
        unsafe {
            let Some(term) = AdapterTerm::added_by(&*node) else { continue };
            if (*node).src[0] != sum
                || terms.last().is_some_and(|last: &AdapterTerm| last.input() != term.input())
            {
                terms.clear();
            }
            sum = node;
            terms.push(term);
            // An insertion sort, in which the nodes keep their places in the graph and swap their weights.
            for pair in terms.windows(2).rev().take_while(|pair| pair[0].key() > pair[1].key()) {
                pair[0].swap_with(pair[1]);
            }
        }
    }
}

/// Each method has the same safety requirements as [`sort_terms`].
impl AdapterTerm {
    unsafe fn input(self) -> Node {
        // SAFETY: the node is live.
        unsafe { (*self.down).src[1] }
    }

    /// A sort key of all that decides the term's value: its scale and the bytes of its two factors. Terms with equal
    /// keys are equal, so their order does not matter.
    unsafe fn key<'a>(self) -> (i32, [&'a [u8]; 2]) {
        // SAFETY: the first source of either product is an adapter's weights, which outlive the graph.
        unsafe {
            let bytes =
                |weights: Node| slice::from_raw_parts((*weights).data.cast(), sys::ggml_nbytes(weights));
            ((*self.scale).op_params[0], [self.up, self.down].map(|product| bytes((*product).src[0])))
        }
    }

    unsafe fn swap_with(self, other: Self) {
        // SAFETY: the nodes are live. The two `down` nodes have the same input, so they can be swapped whole.
        unsafe {
            ptr::swap(self.down, other.down);
            ptr::swap(&raw mut (*self.up).src[0], &raw mut (*other.up).src[0]);
            ptr::swap(&raw mut (*self.scale).op_params, &raw mut (*other.scale).op_params);
        }
    }
}
