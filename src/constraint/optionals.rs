//! Finds the regular expressions that the lexer's fuel does not protect against.
//!
//! Fuel is checked between bytes. In a run of optional parts, such as `a?b*c?`, one byte may belong to any of
//! them, and trying it takes time in the square of their number.

use llguidance::derivre::ExprRef;
use llguidance::derivre::raw::ExprSet;

/// The first parts of a run are not counted, so that any number of short runs pass.
const N_FREE: usize = 16;
/// Pairs of parts that share a run: some 1,400 in one, which takes about half a mask's default budget.
pub(super) const MAX_PAIRS: usize = 1_000_000;

pub(super) const TOO_MANY: &str =
    "a regular expression has too many optional parts in a row; use a count, as in `a{0,5000}`";

/// The pairs of optional parts that share a long run.
pub(super) fn n_pairs(exprs: &ExprSet) -> usize {
    // For each expression, the longest run that it starts with. Its parts are numbered before it, from 1.
    let mut runs = vec![0usize];
    for expr in (1..exprs.len() as u32).map(ExprRef::new) {
        let parts = exprs.get_args(expr);
        let longest = |parts: &[ExprRef]| parts.iter().map(|part| runs[part.as_usize()]).max().unwrap_or(0);
        let is_sequence = exprs.iter_concat(expr).nth(1).is_some();
        let run = match *parts {
            _ if !is_sequence => longest(parts),
            [head, _] if exprs.is_nullable(head) => 1 + longest(parts),
            [head, _] => longest(&[head]),
            // It starts with fixed bytes.
            _ => 0,
        };
        runs.push(run);
    }
    runs.iter().map(|run| run.saturating_sub(N_FREE)).sum()
}
