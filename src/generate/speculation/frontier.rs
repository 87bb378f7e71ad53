//! Grows a draft's tree best-first, for any drafter that can rank the tokens after a node.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::Draft;
use crate::Token;

/// A token that could join a draft, with what its drafter needs to go on from it.
pub(super) struct Guess<T> {
    pub(super) token: Token,
    /// The chance that the token is accepted if its parent is.
    pub(super) probability: f32,
    pub(super) state: T,
}

/// A guess that has joined the draft as `node`.
pub(super) struct Grown<T> {
    pub(super) parent: Option<usize>,
    pub(super) node: usize,
    pub(super) guess: Guess<T>,
}

/// A guess that waits in the frontier. Offers are ordered by the probability of their path, and ties go to the lower
/// id.
struct Offer<T> {
    path_probability: f32,
    parent: Option<usize>,
    guess: Guess<T>,
}

/// The guesses that have not joined the draft yet, likeliest path first. No path is likelier than its prefix, so taking
/// them in this order maximises the expected number of accepted tokens.
pub(super) struct Frontier<T> {
    offers: BinaryHeap<Offer<T>>,
    /// The node whose children are offered next.
    parent: Option<usize>,
    /// The probability of the path to `parent`.
    parent_probability: f32,
}

impl<T> Frontier<T> {
    pub(super) fn new() -> Self {
        Self { offers: BinaryHeap::new(), parent: None, parent_probability: 1.0 }
    }

    /// Offers children of the node that [`grow`](Self::grow) last returned, or at first of the root.
    pub(super) fn offer(&mut self, guesses: impl IntoIterator<Item = Guess<T>>) {
        let (parent, path) = (self.parent, self.parent_probability);
        let offer = |guess: Guess<T>| Offer { path_probability: path * guess.probability, parent, guess };
        self.offers.extend(guesses.into_iter().map(offer));
    }

    /// Adds the best offers to `draft` until one becomes a node that may have children. Returns that node with its
    /// guess, or `None` if the offers run out.
    pub(super) fn grow(&mut self, draft: &mut Draft<'_>) -> Option<Grown<T>> {
        while let Some(Offer { path_probability, parent, guess }) = self.offers.pop() {
            let node = draft.push(parent, guess.token, guess.probability);
            if let Some(node) = node.filter(|&node| draft.can_extend(Some(node))) {
                (self.parent, self.parent_probability) = (Some(node), path_probability);
                return Some(Grown { parent, node, guess });
            }
        }
        None
    }
}

impl<T> Ord for Offer<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.path_probability
            .total_cmp(&other.path_probability)
            .then(other.guess.token.cmp(&self.guess.token))
    }
}

impl<T> PartialOrd for Offer<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Offer<T> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<T> Eq for Offer<T> {}
