//! Runs a program on one row: applies its ops, draws a token, and reports what the row asks for.

use super::block::DEAD;
use super::source::{Known, Scanned, Source};
use super::{Survivors, Workspace};
use crate::program::inputs::{RowInputs, Wants};
use crate::program::{Op, SCORE_WIDTH};
use crate::{Ranking, Readback, Token};

/// One row's share of the result tables.
pub(crate) struct Report<'a> {
    /// The readback that the table is laid out for, which fixes the sections of `logprobs`.
    pub layout: Readback,
    /// The readback that says how many tokens to list in each section.
    pub asked: Readback,
    pub token: &'a mut [f32],
    pub logprobs: &'a mut [f32],
    pub distribution: Option<&'a mut [f32]>,
}

/// A token's log-probability and rank among the model's own logits.
pub(super) fn score(
    Scanned { logits, maxima }: Scanned<'_>,
    token: Token,
    workspace: &mut Workspace,
) -> [f32; SCORE_WIDTH] {
    let mut survivors = workspace.row(Known::Whole { logits, maxima });
    let logit = survivors.row.get(token).map_or(DEAD, |(_, logit)| logit);
    let rank = survivors.row.count(logit.next_up()) + usize::from(survivors.row.best().is_some());
    [survivors.logprob(token), rank as f32]
}

/// Applies `ops` to a source's row, draws, and fills the report. The token is -1 if there is none.
pub(super) fn draw<S: Source>(
    ops: &[Op],
    inputs: RowInputs<'_>,
    source: &mut S,
    workspace: &mut Workspace,
    report: &mut Report<'_>,
) -> Result<(), S::Error> {
    while !try_draw(ops, inputs, source, workspace, report) {
        source.reveal()?;
    }
    Ok(())
}

/// Draws from the logits that the source has so far. Returns whether they prove everything in the report.
fn try_draw(
    ops: &[Op],
    inputs: RowInputs<'_>,
    source: &impl Source,
    workspace: &mut Workspace,
    report: &mut Report<'_>,
) -> bool {
    report.token[0] = -1.0;
    let (wants, layout, asked) = (inputs.wants(), report.layout, report.asked);
    let wanted = || layout.sections().filter(|&(ranking, ..)| wants.contains(Wants::ranking(ranking)));
    let top = |survivors: &mut Survivors<'_>, ranking, key, section: &mut [f32]| {
        let room = section.len() / 2;
        let (ids, logprobs) = section[1..].split_at_mut(room);
        ids.fill(-1.0);
        if let n @ 1.. = asked.get_top(ranking).unwrap_or(0).min(room) {
            survivors.top(key, &mut ids[..n], &mut logprobs[..n]);
        }
    };

    let mut raw_normalizer = None;
    if let Some((.., columns)) = wanted().find(|&(ranking, ..)| ranking == Ranking::Raw) {
        let mut survivors = workspace.row(source.raw());
        top(&mut survivors, Ranking::Raw, None, &mut report.logprobs[columns]);
        raw_normalizer = Some(survivors.log_normalizer());
        if !survivors.is_proven() {
            return false;
        }
    }
    let mut survivors = workspace.row(source.input());
    let key = super::ops::apply(ops, inputs, &mut survivors);
    let Some(token) = survivors.draw(key).filter(|_| survivors.is_proven()) else {
        return survivors.is_proven();
    };

    for (ranking, _, columns) in wanted() {
        let section = &mut report.logprobs[columns];
        section[0] = match raw_normalizer.filter(|_| ranking == Ranking::Raw) {
            Some(normalizer) => normalizer.logprob(source.raw_logit(token)),
            None => {
                top(&mut survivors, ranking, key.filter(|_| ranking == Ranking::Drawn), section);
                survivors.logprob(token)
            }
        };
    }
    if let Some(distribution) = report.distribution.as_mut().filter(|_| wants.contains(Wants::DISTRIBUTION)) {
        survivors.probabilities(distribution);
    }
    if let Some(feedback) = report.token.get_mut(1).filter(|_| wants.contains(Wants::FEEDBACK)) {
        *feedback = survivors.logprob_before_adaptive(token);
    }
    report.token[0] = token as f32;
    survivors.is_proven()
}
