//! Splitting a step into forward passes, for the memories on which llama.cpp's own split does harm.
//!
//! To see whether a batch fits, llama.cpp first places all of its micro-batches. In a sliding-window
//! cache that trial evicts cells for good, among them some that the first micro-batch attends to. And
//! a micro-batch of several sequences moves other recurrent states aside without their snapshots.
//!
//! On any memory, an image's spans get passes of their own. Their tokens may all have to see each other. And for a pass
//! that mixes embeddings with tokens, a device's graph has other nodes than those that were reserved.

use super::memory::Kind;
use crate::StepToken;

/// Passes that llama.cpp does not split any further. Each sequence's tokens stay in order, and those
/// that a host may want to take back come last, where no later pass can spoil that.
pub(super) fn split<'a>(
    tokens: impl Iterator<Item = StepToken<'a>>,
    kind: Kind,
    n_seq_max: usize,
    n_ubatch: usize,
) -> Vec<Vec<StepToken<'a>>> {
    let (early, late) = spans_first(tokens.collect(), n_seq_max);
    let in_one_pass = |a: &StepToken<'_>, b: &StepToken<'_>| match b.span {
        Some(_) => a.token == b.token && b.place.row > 0,
        None => a.span.is_none(),
    };
    let groups = early.chunk_by(in_one_pass).chain([&late[..]]).flat_map(|run| match run.iter().copied() {
        tokens if kind.mixes_lengths() => outputs_last(tokens, n_seq_max),
        tokens => by_sequence(tokens, n_seq_max),
    });
    groups.flat_map(|group| group.rchunks(n_ubatch).rev().map(<[_]>::to_vec).collect::<Vec<_>>()).collect()
}

/// The spans, with all that comes before them in their sequences, and then the other tokens.
fn spans_first(tokens: Vec<StepToken<'_>>, n_seq_max: usize) -> (Vec<StepToken<'_>>, Vec<StepToken<'_>>) {
    let mut is_awaited = vec![false; n_seq_max];
    let (mut early, mut late): (Vec<_>, Vec<_>) = tokens.into_iter().rev().partition(|token| {
        let is_early = token.span.is_some() || token.seqs.iter().any(|&seq| is_awaited[seq]);
        token.seqs.iter().for_each(|&seq| is_awaited[seq] = is_early);
        is_early
    });
    early.reverse();
    late.reverse();
    (early, late)
}

/// One group, which ends with every token from its sequences' first output on.
fn outputs_last<'a>(
    tokens: impl Iterator<Item = StepToken<'a>>,
    n_seq_max: usize,
) -> Vec<Vec<StepToken<'a>>> {
    let mut has_output = vec![false; n_seq_max];
    let (late, mut early): (Vec<_>, Vec<_>) = tokens.partition(|token| {
        let late = token.output.is_some() || token.seqs.iter().any(|&seq| has_output[seq]);
        token.seqs.iter().for_each(|&seq| has_output[seq] = late);
        late
    });
    early.extend(late);
    vec![early]
}

/// The sequences with a single token together, then each of the others alone.
fn by_sequence<'a>(tokens: impl Iterator<Item = StepToken<'a>>, n_seq_max: usize) -> Vec<Vec<StepToken<'a>>> {
    let mut groups = vec![Vec::new(); n_seq_max];
    tokens.for_each(|token| groups[token.seqs[0]].push(token));
    let singles = groups.extract_if(.., |group| group.len() == 1).flatten().collect();
    groups.insert(0, singles);
    groups
}
