//! A chain as data: a list of [`Op`]s, and the inputs that each row gives them.
//!
//! Samplers write a program, and each [`Form`] lowers it to graph nodes. Nothing here depends on a backend.

mod form;
pub(crate) mod inputs;
pub(crate) mod noise;
mod op;
mod readback;
mod screen;
mod shortlist;
mod sieve;
mod sizes;

pub use form::Form;
use inputs::{Field, RowInputs};
pub(crate) use op::{ADAPTIVE_SHARPNESS, ADAPTIVE_WIDTH, LIMIT, MIROSTAT_TOKENS, Need, Op, neutral};
pub(crate) use readback::SCORE_WIDTH;
pub use readback::{Ranking, Readback};
pub use screen::{Screen, Screening};
pub(crate) use shortlist::{Groups, N_GROUPS, Packed, Shortlist, ShortlistRequest};
pub(crate) use sieve::{MAX_FAN, Sieve};
pub(crate) use sizes::MAX_ROWS;
pub use sizes::{Cost, HeadParams};

/// What a layout does to every row of logits. The draw follows the last op.
#[derive(Debug, Clone, Default)]
pub(crate) struct Program {
    pub n_tokens: usize,
    pub ops: Vec<Op>,
    /// The inputs of each sampler.
    pub fields: Vec<Vec<Field>>,
    /// The most that a row may ask to have back.
    pub readback: Readback,
    /// Whether a row may have a `min_keep` above 1.
    pub min_keep: bool,
    /// Whether a sampler learns from the log-probability of the drawn token.
    pub feedback: bool,
}

impl Program {
    /// The number of values in a row's header: the common columns, the samplers' inputs, and any token to score.
    pub(crate) fn header_width(&self) -> usize {
        let n_fields: usize = self.fields.iter().flatten().map(|field| field.n_columns()).sum();
        inputs::column::COUNT + n_fields + usize::from(self.readback.score)
    }

    /// The number of values in a row of the token table: the token, then its log-probability if the program has
    /// feedback, then a score if rows may ask for one.
    pub(crate) fn report_width(&self) -> usize {
        1 + usize::from(self.feedback) + if self.readback.score { SCORE_WIDTH } else { 0 }
    }

    /// Whether a draw can be random.
    pub(crate) fn has_noise(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Noise(_)))
    }
}

/// The ops that are not neutral in this row.
pub(crate) fn active<'a>(ops: &'a [Op], row: RowInputs<'a>) -> impl Iterator<Item = Op> + Clone + 'a {
    ops.iter().copied().filter(move |op| !op.is_neutral(row))
}

/// The active ops before the row's first cut. Their order does not affect which tokens stay alive.
pub(crate) fn leading<'a>(ops: &'a [Op], row: RowInputs<'a>) -> impl Iterator<Item = Op> + 'a {
    active(ops, row).take_while(move |op| op.need() == Need::Nothing && !op.is_greedy(row))
}

/// Sets `mask` to the intersection of the row's [`leading`] masks, or empties it if there are none.
pub(crate) fn leading_mask(ops: &[Op], row: RowInputs<'_>, mask: &mut Vec<u32>) {
    mask.clear();
    for op in leading(ops, row) {
        if let Op::Mask(list) = op {
            mask.resize(row.mask(list).len(), u32::MAX);
            mask.iter_mut().zip(row.mask(list)).for_each(|(word, allowed)| *word &= allowed);
        }
    }
}
