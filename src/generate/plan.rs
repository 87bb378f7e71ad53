//! How the running jobs share one batch.

use super::pass::Entry;
use super::slots::Slots;
use crate::Context;

/// Shares out a batch among `running`, which come oldest first. Whoever lacks only its newest token gets that. The
/// room that is left goes to the shortest backlogs of output, and then to those who read a prompt or a text to score.
/// While any generate, that room is at most `prompt_chunk`, or one span that cannot be divided. Each is sure of one row, and further ones go in that order.
pub(super) fn plan(ctx: &Context, slots: &Slots, running: &[usize], prompt_chunk: usize) -> Vec<Entry> {
    let mut entries: Vec<_> =
        running.iter().map(|&slot| Entry::new(slot, slots.backlog(ctx, slot))).collect();
    entries.retain(|entry| !entry.tokens.is_empty());
    let is_reading = |entry: &Entry| {
        let job = slots.job(entry.slot);
        entry.tokens.start + 1 < job.prompt().len() || job.is_scoring()
    };
    entries.sort_by_key(|entry| if is_reading(entry) { usize::MAX } else { entry.tokens.len() });

    let n_current = entries.iter().filter(|entry| !is_reading(entry) && entry.tokens.len() == 1).count();
    let mut room = ctx.limits().n_batch - n_current;
    let mut spare = room;
    let mut spare_rows = ctx.limits().n_sampling_outputs_max - entries.len();
    if entries.len() > 1 && !entries.iter().all(is_reading) {
        spare = spare.min(prompt_chunk);
    }
    for entry in &mut entries[n_current..] {
        let (job, start) = (slots.job(entry.slot), entry.tokens.start);
        let first_row = job.rows().start;
        let end = entry.tokens.end.min(start + spare).min(first_row + 1 + spare_rows);
        entry.tokens.end = job.end_of_batch(start..end, start + room);
        (spare, room) = (spare.saturating_sub(entry.tokens.len()), room - entry.tokens.len());
        spare_rows -= entry.tokens.end.saturating_sub(first_row + 1);
    }
    entries.retain(|entry| !entry.tokens.is_empty());
    entries
}
