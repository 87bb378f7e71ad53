//! The interface between a generator and whatever guesses its next tokens.

use super::acceptance::Acceptance;
use super::{Speculation, Tree};
use crate::constraint::Constraint;
use crate::{Chain, Context, Layout, Result, Token};

/// Guesses the tokens that the target will sample. A wrong guess costs time. Given equal logits, it never
/// changes the output.
///
/// ```
/// use ggml_sampler::generate::{Draft, Drafter};
///
/// /// Guesses that the newest token repeats.
/// struct Echo;
///
/// impl Drafter for Echo {
///     fn draft(&mut self, drafts: &mut [Draft<'_>]) -> ggml_sampler::Result<()> {
///         for draft in drafts {
///             let token = draft.history()[draft.history().len() - 1];
///             let mut parent = None;
///             while let Some(node) = draft.push(parent, token, 0.5) {
///                 parent = Some(node);
///             }
///         }
///         Ok(())
///     }
/// }
/// ```
pub trait Drafter: Send {
    /// Called once, before anything else. Slots will be numbered below `n_slots`.
    ///
    /// # Errors
    /// If the drafter cannot serve this target.
    fn attach(&mut self, target: &Context, speculation: &Speculation, n_slots: usize) -> Result<()> {
        let _ = (target, speculation, n_slots);
        Ok(())
    }

    /// Called before the target changes to `layout`, which covers every sample that has begun.
    ///
    /// # Errors
    /// If the drafter cannot follow. The target then keeps its layout.
    fn set_layout(&mut self, layout: &Layout) -> Result<()> {
        let _ = layout;
        Ok(())
    }

    /// Called when a sample starts in `slot`. Until the sample ends, its history only grows. It may end and start
    /// again, for example after it has waited for another sample to decode a common prefix.
    ///
    /// # Errors
    /// An error ends that sample.
    fn begin(
        &mut self,
        slot: usize,
        prompt: &[Token],
        chain: &Chain,
        constraint: Option<&dyn Constraint>,
    ) -> Result<()> {
        let _ = (slot, prompt, chain, constraint);
        Ok(())
    }

    /// Adds guesses to each draft, likeliest first, or leaves it empty. Steps may pass without a call.
    ///
    /// # Errors
    /// After an error, each sample is drafted for on its own, and those that fail again are ended.
    fn draft(&mut self, drafts: &mut [Draft<'_>]) -> Result<()>;

    /// Called after the target has decoded a batch and dropped the wrong guesses in it. A drafter that wraps another
    /// must pass this call on: an MTP layer drafts nothing without it.
    fn follow(&mut self, target: &Context) {
        let _ = target;
    }

    /// Called with the output of a sample that has finished, but not for one that failed or was cancelled.
    fn learn(&mut self, prompt: &[Token], output: &[Token]) {
        let _ = (prompt, output);
    }

    /// Called when a sample leaves `slot`.
    fn end(&mut self, slot: usize) {
        let _ = slot;
    }
}

impl<D: Drafter + ?Sized> Drafter for Box<D> {
    fn attach(&mut self, target: &Context, speculation: &Speculation, n_slots: usize) -> Result<()> {
        (**self).attach(target, speculation, n_slots)
    }

    fn set_layout(&mut self, layout: &Layout) -> Result<()> {
        (**self).set_layout(layout)
    }

    fn begin(
        &mut self,
        slot: usize,
        prompt: &[Token],
        chain: &Chain,
        constraint: Option<&dyn Constraint>,
    ) -> Result<()> {
        (**self).begin(slot, prompt, chain, constraint)
    }

    fn draft(&mut self, drafts: &mut [Draft<'_>]) -> Result<()> {
        (**self).draft(drafts)
    }

    fn follow(&mut self, target: &Context) {
        (**self).follow(target);
    }

    fn learn(&mut self, prompt: &[Token], output: &[Token]) {
        (**self).learn(prompt, output);
    }

    fn end(&mut self, slot: usize) {
        (**self).end(slot);
    }
}

/// The limits on one draft's tree.
#[derive(Debug, Clone, Copy)]
pub(super) struct DraftBudget<'a> {
    pub(super) nodes: usize,
    pub(super) depth: usize,
    pub(super) branches: usize,
    pub(super) n_vocab: usize,
    /// For a tree of each size, the least chance of acceptance at which another node is worth drafting.
    pub(super) min_chances: &'a [f32],
}

/// The tree of guesses for one sample. Nodes are numbered from 0 as they are added, and a parent of
/// `None` is the end of the history.
#[derive(Debug)]
pub struct Draft<'a> {
    pub(super) slot: usize,
    pub(super) history: &'a [Token],
    pub(super) budget: DraftBudget<'a>,
    pub(super) acceptance: &'a Acceptance,
    pub(super) tree: &'a mut Tree,
}

impl<'a> Draft<'a> {
    /// The sample's slot.
    pub fn slot(&self) -> usize {
        self.slot
    }

    /// The sample's prompt and its output so far.
    pub fn history(&self) -> &'a [Token] {
        self.history
    }

    /// Whether the draft would take a new child of `parent`. Ask before spending time on one.
    pub fn can_extend(&self, parent: Option<usize>) -> bool {
        let Self { tree, budget, .. } = self;
        // The child is not known yet, so assume that the drafter will be confident of it.
        let is_promising =
            || tree.chance(parent) * self.acceptance.confident_chance() >= budget.min_chances[tree.len()];
        tree.len() < budget.nodes
            && parent.is_none_or(|node| node < tree.len() && is_promising())
            && tree.depth(parent) < budget.depth
            && tree.next_branch(parent) < budget.branches
    }

    /// Guesses that `token` follows `parent`, and returns its node, which may be there already.
    /// `None` if the draft [takes no more](Self::can_extend) there, or the target has no such token.
    ///
    /// `probability` estimates the chance that the token is accepted if its parent is. It may be rough, since the
    /// generator calibrates it against measured acceptance.
    pub fn push(&mut self, parent: Option<usize>, token: Token, probability: f32) -> Option<usize> {
        self.tree.child(parent, token).or_else(|| {
            let probability = if probability.is_nan() { 0.0 } else { probability.clamp(0.0, 1.0) };
            ((token as usize) < self.budget.n_vocab && self.can_extend(parent))
                .then(|| self.tree.push(parent, token, probability, self.acceptance.chance(probability)))
        })
    }
}
