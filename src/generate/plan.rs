//! How the running jobs share one batch.

use super::pass::JobBatch;
use super::slots::Slots;
use crate::Context;

/// Shares out a batch among the `running` slots, which come oldest first. Tokens go to jobs in this order:
///
/// 1. Jobs that only need their newest token decoded.
/// 2. Jobs that have more output to decode, such as forced text, shortest backlog first.
/// 3. Jobs that are reading a prompt or a text to score.
///
/// While a job is generating beside others, the last two groups together get at most `prompt_chunk` tokens, or one
/// image span that cannot be divided. One output row is set aside for every job, and the spare rows go out in the same
/// order.
pub(super) fn plan(ctx: &Context, slots: &Slots, running: &[usize], prompt_chunk: usize) -> Vec<JobBatch> {
    let mut entries: Vec<_> =
        running.iter().map(|&slot| JobBatch::new(slot, slots.backlog(ctx, slot))).collect();
    entries.retain(|entry| !entry.tokens.is_empty());
    let is_reading = |entry: &JobBatch| {
        let job = slots.job(entry.slot);
        entry.tokens.start + 1 < job.prompt().len() || job.is_scoring()
    };
    entries.sort_by_key(|entry| if is_reading(entry) { usize::MAX } else { entry.tokens.len() });

    let n_generating = entries.iter().filter(|entry| !is_reading(entry) && entry.tokens.len() == 1).count();
    // `room` is what the batch can still hold, and `spare` is the part of it that `prompt_chunk` allows.
    let mut room = ctx.limits().n_batch - n_generating;
    let mut spare = room;
    let mut spare_rows = ctx.limits().n_sampling_outputs_max - entries.len();
    if entries.len() > 1 && !entries.iter().all(is_reading) {
        spare = spare.min(prompt_chunk);
    }
    for entry in &mut entries[n_generating..] {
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
