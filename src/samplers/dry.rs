use std::cell::RefCell;
use std::collections::HashMap;

use super::{Breakers, Row, Sampler, Traits, require, require_not_negative, require_tokens};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::{Result, Token};

/// "Don't repeat yourself": penalises a token that would extend a repeat of earlier text.
///
/// If the last `n` tokens were seen before, and `n` is at least `allowed_length`, the token that
/// followed them then loses `multiplier * base^(n - allowed_length)`.
#[derive(Debug, Clone, PartialEq)]
pub struct Dry {
    /// The penalty for extending a repeat of exactly `allowed_length` tokens. 0 turns the sampler off.
    pub multiplier: f32,
    /// The factor by which the penalty grows with each further token of the repeat. At least 1.
    pub base: f32,
    /// The length from which extending a repeat is penalised.
    pub allowed_length: usize,
    /// How far back to look. `usize::MAX` is the whole history, and is the default here, while
    /// [`SamplingParams`](crate::SamplingParams) defaults to 64.
    pub last_n: usize,
    /// The token sequences that a repeat cannot reach across.
    pub breakers: Breakers,
}

impl Default for Dry {
    /// Off, with a base of 1.75, an allowed length of 2, the whole history and no breakers.
    fn default() -> Self {
        Self {
            multiplier: 0.0,
            base: 1.75,
            allowed_length: 2,
            last_n: usize::MAX,
            breakers: Breakers::default(),
        }
    }
}

impl Dry {
    /// Calls `penalise` for each earlier occurrence of the history's ending, with the token that followed it and that
    /// token's penalty. A token may be reported several times.
    fn repeats(&self, row: &Row<'_>, mut penalise: impl FnMut(Token, f64)) {
        thread_local!(static LENGTHS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });
        let window = row.last(self.last_n);
        if self.multiplier == 0.0 || window.len() <= self.allowed_length {
            return;
        }
        let limit = self.breakers.tokens_after(window);
        let back = |distance: usize| window[window.len() - 1 - distance];
        // This is the Z algorithm, run from the end of the window. `lengths[shift]` is how many of the last tokens
        // match the tokens `shift` places earlier, and `matched` is the match that reaches furthest back.
        LENGTHS.with_borrow_mut(|lengths| {
            lengths.clear();
            lengths.push(0);
            let mut matched = 0..0;
            for shift in 1..window.len() {
                let mut len = if shift < matched.end {
                    lengths[shift - matched.start].min(matched.end - shift)
                } else {
                    0
                };
                while shift + len < window.len() && back(len) == back(shift + len) {
                    len += 1;
                }
                lengths.push(len);
                if shift + len > matched.end {
                    matched = shift..shift + len;
                }
                let (next, excess) = (back(shift - 1), len.min(limit).checked_sub(self.allowed_length));
                if let Some(excess) = excess.filter(|_| !self.breakers.is_breaker(next)) {
                    let penalty = f64::from(self.multiplier) * f64::from(self.base).powi(excess as i32);
                    penalise(next, penalty.min(f32::MAX.into()));
                }
            }
        });
    }
}

impl Sampler for Dry {
    fn name(&self) -> &'static str {
        "dry"
    }

    fn traits(&self) -> Traits {
        Traits::PENALISES
    }

    fn check(&self, n_vocab: usize) -> Result<()> {
        require_not_negative("dry_multiplier", self.multiplier)?;
        require("dry_base", self.base, 1.0.., "finite and at least 1")?;
        require_tokens("dry_sequence_breakers", self.breakers.largest, n_vocab)
    }

    fn size(&self) -> usize {
        self.last_n
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.edit(inputs.edits())
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.edits(|edits| {
            self.repeats(row, |token, penalty| {
                let edit = edits.entry(token);
                edit.add = edit.add.min(-penalty as f32);
            });
        });
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let mut penalties = HashMap::<Token, f64>::new();
        self.repeats(row, |token, penalty| {
            let longest = penalties.entry(token).or_default();
            *longest = longest.max(penalty);
        });
        candidates.map_logits(|candidate| candidate.logit - penalties.get(&candidate.token).unwrap_or(&0.0));
    }
}
