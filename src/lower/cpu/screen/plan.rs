//! Decides from a row's inputs, before the forward pass, whether a screen can serve the row and how.

use crate::Token;
use crate::lower::cpu::block::Bitmap;
use crate::lower::cpu::select::SHORT_LIST;
use crate::lower::cpu::survivors::{compose_temperatures, may_raise};
use crate::program::inputs::{RowInputs, Wants};
use crate::program::noise::{BLOCK, Key};
use crate::program::{self, Need, Op};

/// Below this temperature the noise hardly ever decides the draw, and ranking the bounds under the noise would mean
/// computing it for every token.
const MIN_TEMPERATURE: f64 = 1e-3;

/// How the screen serves one row.
pub(crate) struct Plan {
    pub(super) n_tokens: usize,
    /// The intersection of the masks that come before any cut. It is empty if there are none.
    pub(super) mask: Vec<u32>,
    /// The tokens to compute whatever their bounds, by rising id.
    pub(super) wanted: Vec<Token>,
    /// How to search the bounds. It is `None` if `wanted` has every token that the mask allows, so that no bounds are
    /// needed.
    pub(super) search: Option<BoundSearch>,
}

/// The values that decide which tokens could still win, given their bounds.
#[derive(Clone, Copy)]
pub(super) struct BoundSearch {
    /// The product of the row's temperatures.
    pub temperature: f64,
    /// The key of the row's noise, unless the row has none or the temperature makes it negligible.
    pub key: Option<Key>,
    /// See [`Unseen::needs_top_k`](crate::lower::cpu::unseen::Unseen::needs_top_k).
    pub needs_top_k: bool,
}

impl Plan {
    /// Plans a row, or returns `None` if it needs every logit. A mask that allows at most `n_few` tokens needs no
    /// bounds.
    pub(crate) fn new(ops: &[Op], row: RowInputs<'_>, n_few: usize) -> Option<Self> {
        let wants = if row.wants().contains(Wants::ESTIMATES) { Wants::empty() } else { row.wants() };
        let (n_tokens, mut mask) = (row.n_tokens, Vec::new());
        if wants.intersects(Wants::RAW | Wants::SCORE) {
            return None;
        }
        program::leading_mask(ops, row, &mut mask);
        let n_allowed: usize = mask.iter().map(|word| word.count_ones() as usize).sum();
        let mut plan = Self { n_tokens, mask, wanted: Vec::new(), search: None };
        if !plan.mask.is_empty() && n_allowed <= n_few {
            let ids = |b| plan.allowed(b).map(move |j| (b * BLOCK + j) as Token);
            return Some(Self { wanted: (0..n_tokens.div_ceil(BLOCK)).flat_map(ids).collect(), ..plan });
        }

        let ops = program::active(ops, row);
        let mut search =
            BoundSearch { temperature: 1.0, key: None, needs_top_k: needs_top_k(ops.clone(), row, wants)? };
        for op in ops {
            if let Some(t) = op.temperature(row) {
                search.temperature = compose_temperatures(search.temperature, t);
            } else if let Op::Noise(noise) = op {
                search.key = row.key(noise);
            } else if let Op::Edit { edits, .. } = op {
                // A token that an edit raises can win from any rank, so its logit is needed.
                let raised = row.edits(edits).iter().filter(|edit| may_raise(edit));
                plan.wanted.extend(raised.map(|edit| edit[0] as Token));
            }
        }
        search.key = search.key.filter(|_| search.temperature >= MIN_TEMPERATURE);
        plan.wanted.sort_unstable();
        plan.wanted.dedup();
        Some(Self { search: Some(search), ..plan })
    }

    /// Whether the row needs bounds.
    pub(crate) fn scans(&self) -> bool {
        self.search.is_some()
    }

    /// The tokens of block `b` that exist and that the mask allows.
    pub(in crate::lower::cpu) fn allowed(&self, b: usize) -> Bitmap {
        let present = match self.n_tokens - b * BLOCK {
            BLOCK.. => Bitmap::ALL,
            n => Bitmap::from_offsets(0..n),
        };
        if self.mask.is_empty() { present } else { present & Bitmap::of_mask(&self.mask, b) }
    }
}

/// Whether every token of the row's first top-k must be known. Returns `None` if even that would not be enough.
///
/// Bounds can prove a draw under top-k, top-p and min-p, with a margin for rounding. Any other sum over the candidates,
/// for an op or for a log-probability, needs exactly the list that the real head would leave, or it could round
/// differently.
fn needs_top_k(ops: impl Iterator<Item = Op> + Clone, row: RowInputs<'_>, wants: Wants) -> Option<bool> {
    let mut cuts = ops.filter(|op| op.need_in(row) > Need::Nothing);
    let are_simple = cuts.clone().all(|op| op.need_in(row) == Need::Best || matches!(op, Op::KeepMass(_)));
    // A greedy row has one token left, so its log-probabilities involve no sum.
    if are_simple && (wants.is_empty() || cuts.clone().any(|op| op.is_greedy(row))) {
        return Some(false);
    }
    let is_short =
        |op: &Op| op.is_greedy(row) || matches!(op, Op::KeepBest { k, .. } if row[*k] as usize <= SHORT_LIST);
    cuts.next().filter(is_short).map(|_| true)
}
