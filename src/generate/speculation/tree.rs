//! The tree of draft tokens for one sample. Where a node is an `Option`, `None` is the root: the history's last token.

use crate::Token;

/// One token of a verified draft.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct DraftNode {
    /// The token.
    pub token: Token,
    /// The index of the node that it follows, or `None` if it follows the history.
    pub parent: Option<usize>,
    /// The drafter's estimate that it would be accepted if its parent was.
    pub probability: f32,
    /// Whether it became output.
    pub accepted: bool,
}

#[derive(Debug)]
struct Node {
    draft: DraftNode,
    depth: usize,
    /// Which of the slot's sequences holds the node. A first child stays on its parent's branch, and each later child
    /// starts a new branch.
    branch: usize,
    /// The measured chance that the whole path to here is accepted.
    chance: f32,
}

/// A draft's nodes in the order that they were added, so parents come first. The target verifies a prefix of them.
#[derive(Debug, Default)]
pub(in crate::generate) struct Tree {
    nodes: Vec<Node>,
    n_verified: usize,
}

impl Tree {
    /// The limit lets a `u64` hold the set of branches that run through a node.
    pub const MAX_BRANCHES: usize = u64::BITS as usize;

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn n_verified(&self) -> usize {
        self.n_verified
    }

    /// Makes the target verify only the first `n` nodes.
    pub fn cut(&mut self, n: usize) {
        self.n_verified = n;
    }

    pub fn depth(&self, node: Option<usize>) -> usize {
        node.map_or(0, |node| self.nodes[node].depth)
    }

    pub fn branch(&self, node: Option<usize>) -> usize {
        node.map_or(0, |node| self.nodes[node].branch)
    }

    pub fn chance(&self, node: Option<usize>) -> f32 {
        node.map_or(1.0, |node| self.nodes[node].chance)
    }

    /// The children of `parent`, verified or not.
    pub fn children(&self, parent: Option<usize>) -> impl Iterator<Item = (usize, &DraftNode)> {
        self.nodes.iter().map(|node| &node.draft).enumerate().filter(move |(_, node)| node.parent == parent)
    }

    pub fn child(&self, parent: Option<usize>, token: Token) -> Option<usize> {
        self.children(parent).find(|(_, node)| node.token == token).map(|(i, _)| i)
    }

    /// The branch that a new child of `parent` would be on.
    pub fn next_branch(&self, parent: Option<usize>) -> usize {
        if self.children(parent).next().is_none() { self.branch(parent) } else { self.n_branches() }
    }

    /// Adds a node. `probability` is the drafter's estimate of its acceptance, and `measured` is that estimate
    /// calibrated.
    pub fn push(&mut self, parent: Option<usize>, token: Token, probability: f32, measured: f32) -> usize {
        self.nodes.push(Node {
            draft: DraftNode { token, parent, probability, accepted: false },
            depth: self.depth(parent) + 1,
            branch: self.next_branch(parent),
            chance: self.chance(parent) * measured,
        });
        self.n_verified = self.len();
        self.len() - 1
    }

    /// Marks and returns the verified child of `parent` that holds `token`.
    pub fn accept(&mut self, parent: Option<usize>, token: Token) -> Option<usize> {
        let child = self.child(parent, token).filter(|&child| child < self.n_verified)?;
        self.nodes[child].draft.accepted = true;
        Some(child)
    }

    pub fn verified(&self) -> impl Iterator<Item = DraftNode> {
        self.nodes[..self.n_verified].iter().map(|node| node.draft)
    }

    /// The number of branches that the verified nodes are on, or 1 if there are none.
    pub fn n_branches(&self) -> usize {
        self.nodes[..self.n_verified].iter().map(|node| node.branch).max().unwrap_or(0) + 1
    }

    /// The depth of the deepest verified node.
    pub fn height(&self) -> usize {
        self.nodes[..self.n_verified].iter().map(|node| node.depth).max().unwrap_or(0)
    }

    /// Each verified token, with the branches that run through it.
    pub fn tokens_with_branches(&self) -> impl Iterator<Item = (Token, impl Iterator<Item = usize>)> {
        let nodes = &self.nodes[..self.n_verified];
        let mut below: Vec<u64> = nodes.iter().map(|node| 1 << node.branch).collect();
        for (i, node) in nodes.iter().enumerate().rev() {
            if let Some(parent) = node.draft.parent {
                below[parent] |= below[i];
            }
        }
        let bits = |set: u64| (0..Self::MAX_BRANCHES).filter(move |bit| set >> bit & 1 == 1);
        nodes.iter().zip(below).map(move |(node, set)| (node.draft.token, bits(set)))
    }
}
