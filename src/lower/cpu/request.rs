//! Decides, before the forward pass, what the host asks the device to put in a row's shortlist.

use super::race::luckiest;
use super::simd::Isa;
use super::survivors::may_raise;
use crate::program::inputs::RowInputs;
use crate::program::{self, N_GROUPS, Op, Shortlist, ShortlistRequest, noise};

/// Beyond this temperature and its reciprocal, the device's sum is no longer accurate.
const MAX_SUM_TEMPERATURE: f64 = 1e6;

/// Fills `request` for one row.
pub(crate) fn plan(request: &mut ShortlistRequest, shortlist: &Shortlist, ops: &[Op], row: RowInputs<'_>) {
    program::leading_mask(ops, row, &mut request.mask);
    let (n_leading, ops) = (program::leading(ops, row).count(), program::active(ops, row));
    let factor = |op| if let Op::Temperature(t) = op { f64::from(row[t]) } else { 1.0 };
    let temperature: f64 = ops.clone().take(n_leading).map(factor).product();
    request.temperature = temperature.clamp(MAX_SUM_TEMPERATURE.recip(), MAX_SUM_TEMPERATURE);
    request.is_masked_later = ops.clone().skip(n_leading).any(|op| matches!(op, Op::Mask(_)));

    let ShortlistRequest { gathered, luck, .. } = request;
    let room = |gathered: &[u32]| shortlist.n_gathered - gathered.len();
    let edits =
        ops.clone().flat_map(|op| if let Op::Edit { edits, .. } = op { row.edits(edits) } else { &[] });
    gathered.clear();
    gathered.extend(shortlist.n_covered() as u32..shortlist.n_tokens as u32);
    // A token that an edit raises can win from any rank, so its logit is needed.
    gathered
        .extend(edits.clone().filter(|edit| may_raise(edit)).map(|edit| edit[0] as u32).take(room(gathered)));

    // The list already holds every survivor of a greedy cut, and of a small top-k unless edits push tokens out of it.
    let is_short = |op: Op| matches!(op, Op::KeepBest { k, .. } if (row[k] as usize) < N_GROUPS);
    let is_held = ops.clone().any(|op| op.is_greedy(row) || is_short(op) && edits.clone().next().is_none());
    *luck = noise::gumbel(0, 0);
    if !is_held {
        // Lowering a token whose logit is unknown would loosen the bounds on the sum.
        let n_lowered = if shortlist.has_sum { room(gathered) / 2 } else { 0 };
        gathered.extend(edits.filter(|edit| !may_raise(edit)).map(|edit| edit[0] as u32).take(n_lowered));
        // The noise is known before the logits are. Only the tokens with the most noise can win from far behind, so ask
        // for those.
        if let Some(key) =
            ops.filter_map(|op| if let Op::Noise(noise) = op { row.key(noise) } else { None }).last()
        {
            *luck = luckiest(Isa::widest(), key, shortlist.n_covered(), room(gathered), gathered)
                .unwrap_or(*luck);
        }
    }
    // The ids form a few sorted runs, for which the stable sort is the faster one.
    gathered.sort();
    gathered.dedup();
}
