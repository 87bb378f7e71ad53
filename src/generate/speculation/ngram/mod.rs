//! Drafts that copy what followed the same tokens earlier.

mod archive;
mod index;

use archive::{Archive, MIN_CAPACITY, SEPARATOR};
use index::{MAX_MATCH_LEN, Match, NgramIndex};

use super::frontier::{Frontier, Guess};
use super::{Draft, Drafter, Speculation};
use crate::constraint::Constraint;
use crate::{Chain, Context, Error, Result, Token};

/// Looks the newest tokens up in the prompt and the output, and guesses that the same follows again.
///
/// It needs no second model, and suits edits, quotations and repetitive formats.
#[derive(Debug)]
pub struct NgramDrafter {
    min_match: usize,
    /// The capacity of the archive, or 0 for none.
    n_shared: usize,
    /// An index of each slot's history.
    indices: Vec<NgramIndex>,
    archive: Option<Archive>,
}

impl Default for NgramDrafter {
    fn default() -> Self {
        Self { min_match: 2, n_shared: 0, indices: Vec::new(), archive: None }
    }
}

impl NgramDrafter {
    /// How many tokens must match, from 1 to 32. Longer matches always count for more. Default: 2.
    #[must_use]
    pub fn min_match(mut self, n: usize) -> Self {
        self.min_match = n;
        self
    }

    /// Also drafts from the outputs of samples that have finished, and keeps at most `n_tokens` of the newest
    /// for that: 0 (the default) or at least 128. A token takes up to about 100 bytes. One output, with the last 32
    /// tokens of its prompt, gets at most half of the room, and loses its end beyond that.
    ///
    /// **This tells one request something of another's text.** A request runs faster where it repeats an
    /// earlier output, its statistics count those tokens, and [`Event::draft`](crate::generate::Event::draft)
    /// shows how that output went on. It can also confirm a guess at the last 32 tokens of that output's prompt.
    /// Share a generator only among users who may see each other's text.
    #[must_use]
    pub fn share_outputs(mut self, n_tokens: usize) -> Self {
        self.n_shared = n_tokens;
        self
    }
}

impl Drafter for NgramDrafter {
    fn attach(&mut self, _: &Context, _: &Speculation, n_slots: usize) -> Result<()> {
        let Self { min_match, n_shared, .. } = *self;
        if !(1..=MAX_MATCH_LEN).contains(&min_match) {
            return Err(Error::invalid("min_match", min_match, format!("must be from 1 to {MAX_MATCH_LEN}")));
        }
        if (1..MIN_CAPACITY).contains(&n_shared) {
            let rule = format!("must be 0, or at least {MIN_CAPACITY} tokens");
            return Err(Error::invalid("share_outputs", n_shared, rule));
        }
        self.indices.resize_with(n_slots, || NgramIndex::new(min_match));
        self.archive = (n_shared > 0).then(|| Archive::new(n_shared, min_match));
        Ok(())
    }

    fn begin(&mut self, slot: usize, _: &[Token], _: &Chain, _: Option<&dyn Constraint>) -> Result<()> {
        self.indices[slot] = NgramIndex::new(self.min_match);
        Ok(())
    }

    fn draft(&mut self, drafts: &mut [Draft<'_>]) -> Result<()> {
        for draft in drafts {
            let (history, index) = (draft.history(), &mut self.indices[draft.slot()]);
            index.extend(history, 0);
            let mut matches = index.matches(history, history);
            matches.extend(self.archive.iter().flat_map(|archive| archive.matches(history)));

            let mut frontier = Frontier::new();
            frontier.offer(continuations(&matches));
            while let Some(grown) = frontier.grow(draft) {
                frontier.offer(continuations(&grown.guess.state));
            }
        }
        Ok(())
    }

    fn learn(&mut self, prompt: &[Token], output: &[Token]) {
        if let Some(archive) = &mut self.archive {
            archive.add(prompt, output);
        }
    }
}

/// The tokens that follow `matches`, each with the matches that it extends. A token's probability is its share of the
/// matches' votes, discounted if even its longest match is short.
fn continuations<'a>(matches: &[Match<'a>]) -> Vec<Guess<Vec<Match<'a>>>> {
    // Each matching token doubles a match's vote.
    let vote = |found: &Match| (found.len.min(MAX_MATCH_LEN) as f32).exp2();
    let mut guesses: Vec<Guess<Vec<Match>>> = Vec::new();
    let mut total = 0.0;
    for found in matches {
        let Some((&token, rest)) = found.rest.split_first().filter(|next| *next.0 != SEPARATOR) else {
            continue;
        };
        let i = guesses.iter().position(|guess| guess.token == token).unwrap_or_else(|| {
            guesses.push(Guess { token, probability: 0.0, state: Vec::new() });
            guesses.len() - 1
        });
        guesses[i].probability += vote(found);
        guesses[i].state.push(Match { len: found.len + 1, rest });
        total += vote(found);
    }
    for guess in &mut guesses {
        let longest = guess.state.iter().map(|found| found.len).max().unwrap_or(0) as f32;
        guess.probability *= (longest - 1.0) / (longest + 1.0) / total;
    }
    guesses
}
