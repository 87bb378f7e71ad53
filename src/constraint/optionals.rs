//! Detects regular expressions that would stall the lexer in spite of its limit on work.
//!
//! llguidance's lexer checks that limit, its *fuel*, only between bytes. In a run of optional parts, such as `a?b*c?`,
//! one byte may belong to any of the parts, so a single byte takes time in the square of their number.

use llguidance::derivre::ExprRef;
use llguidance::derivre::raw::ExprSet;

/// This many parts of each run are not counted, so that an expression may have any number of short runs.
const N_FREE: usize = 16;
/// The limit on [`n_pairs`]. A single run of some 1,400 parts reaches it, and takes about half of a mask's default
/// budget.
pub(super) const MAX_PAIRS: usize = 1_000_000;

pub(super) const TOO_MANY: &str =
    "a regular expression has too many optional parts in a row; use a count, as in `a{0,5000}`";

/// Counts the pairs of optional parts that lie in the same long run, as a measure of the time for one byte.
pub(super) fn n_pairs(exprs: &ExprSet) -> usize {
    // For each expression, the length of the longest run that it starts with. Expressions are numbered from 1, and
    // after their parts, so one pass is enough.
    let mut runs = vec![0usize];
    for expr in (1..exprs.len() as u32).map(ExprRef::new) {
        let parts = exprs.get_args(expr);
        let longest = |parts: &[ExprRef]| parts.iter().map(|part| runs[part.as_usize()]).max().unwrap_or(0);
        let is_sequence = exprs.iter_concat(expr).nth(1).is_some();
        let run = match *parts {
            _ if !is_sequence => longest(parts),
            [head, _] if exprs.is_nullable(head) => 1 + longest(parts),
            [head, _] => longest(&[head]),
            // The sequence starts with fixed bytes.
            _ => 0,
        };
        runs.push(run);
    }
    // Every tail of a run is an expression of its own, so this sum grows with the square of the run's length.
    runs.iter().map(|run| run.saturating_sub(N_FREE)).sum()
}
