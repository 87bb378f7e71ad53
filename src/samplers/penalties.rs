use std::collections::HashMap;

use super::{Row, Sampler, Traits, require};
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::{Result, Token};

/// Makes recent tokens less likely.
///
/// `repetition` divides a positive logit and multiplies a negative one, once for each distinct
/// token. Then `count * frequency + presence` is subtracted.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Penalties {
    /// The factor by which a seen token's logit is penalised. It must be above 0, and 1 turns it off.
    pub repetition: f32,
    /// Subtracted once from a token that was seen.
    pub presence: f32,
    /// Subtracted for each time that a token was seen.
    pub frequency: f32,
    /// How far back to look. `usize::MAX` is the whole history.
    pub last_n: usize,
    /// Whether `presence` and `frequency` see the prompt, as in llama.cpp. `repetition` always does.
    pub count_prompt: bool,
}

impl Default for Penalties {
    /// No penalty, over the last 64 tokens.
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0, last_n: 64, count_prompt: true }
    }
}

impl Penalties {
    /// The tokens that `presence` and `frequency` count.
    fn counted<'a>(&self, row: &Row<'a>) -> &'a [Token] {
        row.last(if self.count_prompt { self.last_n } else { self.last_n.min(row.output().len()) })
    }
}

impl Sampler for Penalties {
    fn name(&self) -> &'static str {
        "penalties"
    }

    fn traits(&self) -> Traits {
        Traits::PENALISES
    }

    fn check(&self, _: usize) -> Result<()> {
        require("repetition_penalty", self.repetition, f32::MIN_POSITIVE.., "finite and above 0")?;
        require("presence_penalty", self.presence, .., "finite")?;
        require("frequency_penalty", self.frequency, .., "finite")
    }

    fn size(&self) -> usize {
        self.last_n
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        candidates.edit(inputs.edits())
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        values.edits(|edits| {
            let is_counting = self.presence != 0.0 || self.frequency != 0.0;
            let counted = if is_counting { self.counted(row) } else { &[] };
            // Count in place, then turn each count into its penalty.
            counted.iter().for_each(|&token| edits.entry(token).add += 1.0);
            for edit in edits.iter_mut() {
                edit.add = -(edit.add * self.frequency + self.presence).min(f32::MAX);
                edit.shrink = self.repetition;
            }
            if self.repetition != 1.0 {
                let window = row.last(self.last_n);
                let uncounted = &window[..window.len() - counted.len()];
                uncounted.iter().for_each(|&token| edits.entry(token).shrink = self.repetition);
            }
        });
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        let mut counts: HashMap<Token, f64> =
            row.last(self.last_n).iter().map(|&token| (token, 0.0)).collect();
        self.counted(row).iter().for_each(|&token| *counts.entry(token).or_default() += 1.0);
        let [repetition, presence, frequency] =
            [self.repetition, self.presence, self.frequency].map(f64::from);
        candidates.map_logits(|candidate| {
            let Some(&count) = counts.get(&candidate.token) else { return candidate.logit };
            let logit = if candidate.logit > 0.0 {
                candidate.logit / repetition
            } else {
                candidate.logit * repetition
            };
            if count > 0.0 { logit - (count * frequency + presence) } else { logit }
        });
    }
}
