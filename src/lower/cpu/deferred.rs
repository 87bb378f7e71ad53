//! Steps that are put off, because most draws can be made without applying them to the row.
//!
//! Top-k, top-p and min-p each keep a best-first prefix, and the noise does not depend on which
//! tokens are alive. So the winner among the tokens above min-p's floor is the chain's winner too,
//! provided that it is inside the other prefixes, which is cheap to confirm for nearly every draw.
//! An edit of a token below that floor makes no difference either.

use super::block::DEAD;
use super::row::KernelRow;
use super::softmax::Softmax;

/// The deferred steps. The fields are in the order in which the steps apply: edits, top-k, top-p, and a floor.
pub(super) struct Deferred<'a> {
    patches: &'a mut Vec<Patch>,
    /// The largest [`Patch::reach`].
    reach: f32,
    pub(super) top_k: Option<usize>,
    pub(super) nucleus: Option<Nucleus>,
    /// The lowest logit that stays.
    pub(super) floor: f32,
}

/// An edit of one live logit.
#[derive(Clone, Copy)]
pub(super) struct Patch {
    position: u32,
    logit: f32,
    /// The larger of the old logit and the new one.
    reach: f32,
}

/// A top-p cut. It is worth deferring, because making it takes an exponential of every logit.
#[derive(Clone, Copy)]
pub(super) struct Nucleus {
    pub(super) temperature: f64,
    /// The sum of the weights before the cut, once it is known.
    pub(super) total: Option<f64>,
    pub(super) p: f64,
    pub(super) min_keep: usize,
}

impl<'a> Deferred<'a> {
    pub(super) fn new(patches: &'a mut Vec<Patch>) -> Self {
        patches.clear();
        Self { patches, reach: DEAD, top_k: None, nucleus: None, floor: DEAD }
    }

    pub(super) fn has_cuts(&self) -> bool {
        self.top_k.is_some() || self.nucleus.is_some() || self.floor > DEAD
    }

    /// Defers a change of the live logit `old`. Its position must have no patch yet, and no cut may be deferred.
    pub(super) fn edit(&mut self, position: usize, old: f32, logit: f32) {
        let reach = old.max(logit);
        self.patches.push(Patch { position: position as u32, logit, reach });
        self.reach = self.reach.max(reach);
    }

    /// Applies the patches whose old or new logit is at least `floor`. Returns whether there were any.
    pub(super) fn patch(&mut self, row: &mut KernelRow, floor: f32) -> bool {
        if self.patches.is_empty() || self.reach < floor {
            return false;
        }
        self.reach = DEAD;
        // Few patches are due, so `swap_remove` moves less memory than keeping the order would.
        for i in (0..self.patches.len()).rev() {
            let Patch { position, logit, reach } = self.patches[i];
            if reach >= floor {
                row.set(position as usize, logit);
                self.patches.swap_remove(i);
            } else if reach > self.reach {
                self.reach = reach;
            }
        }
        true
    }

    /// The largest live logit, which no cut removes.
    pub(super) fn best(&mut self, row: &mut KernelRow) -> Option<f32> {
        // Each round costs a pass over the patches. If the best tokens keep changing, apply all patches at once.
        for _ in 0..3 {
            let best = row.best()?;
            if !self.patch(row, best) {
                return Some(best);
            }
        }
        self.patch(row, DEAD);
        row.best()
    }

    /// Whether the tokens with this logit are in the nucleus, by a margin larger than any rounding. The tokens above
    /// the floor must already be patched, and be inside the top-k.
    pub(super) fn nucleus_holds(&mut self, row: &KernelRow, best: f32, logit: f32) -> bool {
        let Some(nucleus) = &mut self.nucleus else { return true };
        let is_first = self.top_k.is_none() && self.patches.is_empty();
        // If other deferred steps precede top-p, only the tokens above the floor are sure to count towards the total.
        let counted = if is_first { row.floor } else { row.floor.max(self.floor) };
        let softmax = Softmax::above(counted, best, nucleus.temperature);
        let (through, behind) = softmax.total_through(row, logit);
        // The token is in the nucleus if the total exceeds `needed`. Try the cheap lower bound on the total first.
        let needed = (through * (1.0 + 1e-5) - softmax.nats(logit).exp()) / nucleus.p;
        if needed < through + behind {
            return true;
        }
        let total = nucleus.total.unwrap_or_else(|| softmax.total(row));
        nucleus.total = is_first.then_some(total);
        needed < total
    }
}
