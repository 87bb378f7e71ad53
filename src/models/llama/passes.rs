//! Splitting a step into forward passes, for the memories on which llama.cpp's own split does harm.
//!
//! To see whether a batch fits, llama.cpp first places all of its micro-batches as a trial. In a sliding-window cache
//! that trial evicts cells for good, including some that the first micro-batch attends to. In a recurrent memory, a
//! micro-batch of several sequences moves other sequences' states aside without their snapshots.
//!
//! On any memory, each span of an image gets passes of its own, for two reasons. The span's tokens may all have to
//! attend to each other. And on a device, a pass that mixes embeddings with tokens has other nodes than those that
//! memory was reserved for.

use super::memory::MemoryKind;
use crate::StepToken;

/// Cuts `tokens` into passes that llama.cpp will not split any further. Each sequence's tokens stay in order. Tokens
/// that a host may want to rewind, such as drafts, come last, so that no later pass overwrites what the rewind needs.
pub(super) fn split<'a>(
    tokens: impl Iterator<Item = StepToken<'a>>,
    kind: MemoryKind,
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
    // A group is cut from its end, so that its last pass is a full one.
    groups.flat_map(|group| group.rchunks(n_ubatch).rev().map(<[_]>::to_vec).collect::<Vec<_>>()).collect()
}

/// Divides the tokens in two, keeping their order. The first part has the spans and all that precedes a span in its
/// sequences, and the second has the rest.
fn spans_first(tokens: Vec<StepToken<'_>>, n_seq_max: usize) -> (Vec<StepToken<'_>>, Vec<StepToken<'_>>) {
    let mut has_later_span = vec![false; n_seq_max];
    let (mut early, mut late): (Vec<_>, Vec<_>) = tokens.into_iter().rev().partition(|token| {
        let is_early = token.span.is_some() || token.seqs.iter().any(|&seq| has_later_span[seq]);
        token.seqs.iter().for_each(|&seq| has_later_span[seq] = is_early);
        is_early
    });
    early.reverse();
    late.reverse();
    (early, late)
}

/// Makes one group, in which each sequence's first output and the tokens after it are moved to the end.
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

/// Makes one group of all sequences that have a single token, followed by a group for each other sequence.
fn by_sequence<'a>(tokens: impl Iterator<Item = StepToken<'a>>, n_seq_max: usize) -> Vec<Vec<StepToken<'a>>> {
    let mut groups = vec![Vec::new(); n_seq_max];
    tokens.for_each(|token| groups[token.seqs[0]].push(token));
    let singles = groups.extract_if(.., |group| group.len() == 1).flatten().collect();
    groups.insert(0, singles);
    groups
}
