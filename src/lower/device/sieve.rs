//! A [`Sieve`] in stock ops. The device form and the shortlist form both use it to narrow a row.

use crate::graph::{Index, Tensor, View};
use crate::program::Sieve;

/// A token's tag is its id times this. Tags are exact in F32 and below 0.6, so subtracting them from signs (-1, 0 or 1)
/// breaks ties by id without reordering different signs.
pub(super) const TAG: f32 = 1.0 / (1 << 21) as f32;
/// The value that pads the last group of a row. It is below any token's logit, even after many bans have lowered it.
pub(super) const PADDING: f32 = -1e37;

/// The groups that each level of a sieve has picked, from the top down.
pub(super) struct SievePath<'g> {
    fan: usize,
    pub picks: Vec<Index<'g>>,
    /// The maxima of the top level.
    pub top: Tensor<'g>,
}

impl<'g> SievePath<'g> {
    /// Descends a sieve of one level or more. `pick` chooses among a level's maxima, and is told how many
    /// tokens each stands for. Tokens beyond the last whole group of the top level take no part.
    pub(super) fn descend(
        keys: Tensor<'g>,
        Sieve { fan, depth, .. }: Sieve,
        mut pick: impl FnMut(Tensor<'g>, usize) -> Index<'g>,
    ) -> Self {
        let mut levels = vec![keys.pool_max(fan)];
        while levels.len() < depth {
            levels.push(levels[levels.len() - 1].pool_max(fan));
        }
        let mut path = Self { fan, picks: Vec::new(), top: levels[depth - 1] };
        for (level, &maxima) in levels.iter().enumerate().rev() {
            path.picks.push(pick(path.members(maxima), fan.pow(level as u32 + 1)));
        }
        path
    }

    /// Gathers the members of the groups picked so far, from a row of the level just below them.
    pub(super) fn members(&self, row: Tensor<'g>) -> Tensor<'g> {
        let sizes = (1..=self.picks.len() as u32).rev().map(|level| self.fan.pow(level));
        self.picks
            .iter()
            .zip(sizes)
            .fold(row, |row, (&picks, size)| View::from(row).gather_groups(size, picks))
    }
}

/// Narrows each row to a few times `keep` logits that include the best `keep`, and returns them with their tags. Ties
/// go to the lowest id at every level, so this holds however many tokens tie.
pub(super) fn candidates(logits: Tensor<'_>, keep: usize) -> (Tensor<'_>, Tensor<'_>) {
    let (graph, width, n_rows) = (logits.graph(), logits.width(), logits.n_rows());
    let sieve @ Sieve { fan, depth, .. } = Sieve::new(width, keep);
    if depth == 0 {
        return (logits, graph.ramp(width, TAG).repeat([width, n_rows]));
    }
    graph.scope("sieve", || {
        let logits = logits.pad_with(width.next_multiple_of(sieve.span()), PADDING);
        // The tag of a group is that of its first token.
        let mut tags = None;
        let path = SievePath::descend(logits, sieve, |maxima, size| {
            let step = size as f32 * TAG;
            let picks = best(maxima, tags.unwrap_or_else(|| graph.ramp(maxima.width(), step)), keep);
            let picked = tags.map_or_else(|| picks.to_tensor() * step, |tags: Tensor<'_>| tags.gather(picks));
            let members = picked.reshape([1, keep * n_rows]).repeat([fan, keep * n_rows]);
            tags = Some((members + graph.ramp(fan, step / fan as f32)).reshape([fan * keep, n_rows]));
            picks
        });
        (path.members(logits), tags.expect("the sieve has a level"))
    })
}

/// The columns of the best `n` values, where ties go to the lowest tag.
pub(super) fn best<'g>(values: Tensor<'g>, tags: Tensor<'g>, n: usize) -> Index<'g> {
    let threshold = values.gather(values.ranks(n - 1..n));
    by_threshold(values, tags, threshold, n)
}

/// The first `n` columns in this order: values above `threshold`, values equal to it, then the rest, each by rising
/// tag. No two sort keys are equal, so every backend gives the same result.
pub(super) fn by_threshold<'g>(
    values: Tensor<'g>,
    tags: Tensor<'g>,
    threshold: Tensor<'g>,
    n: usize,
) -> Index<'g> {
    ((values - threshold).sign() - tags).ranks(0..n)
}
