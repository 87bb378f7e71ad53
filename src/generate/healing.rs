//! One sample's choice among the ways to spell the end of its prompt.
//!
//! A mask alone would give a token that stops short of the prompt's end all of its probability, however unlikely the
//! rest of the prompt is after it. So the model is asked about each spelling, and one is drawn by those answers.

use std::sync::Arc;

use crate::batch::Purpose;
use crate::constraint::Constraint;
use crate::constraint::healing::{Cuts, Healing, Rest};
use crate::prompt::text_of;
use crate::samplers::Traits;
use crate::{Chain, Context, Ranking, Readback, Result, Row, RowError, Sample, Token};

/// A prompt up to a cut, and what the next token must spell of it.
struct Spelling {
    prompt: Arc<[Token]>,
    rest: Arc<Rest>,
}

#[derive(Clone)]
pub(super) struct Healer {
    spellings: Arc<[Spelling]>,
    /// The tokens that they all start with.
    n_kept: usize,
    /// The request's own constraint.
    inner: Option<Box<dyn Constraint>>,
    /// The log-probability of each spelling that has been weighed: of its tokens, and then of any that may follow.
    weights: Vec<f32>,
    /// The same so far for the next spelling, and how many of its rows that covers.
    weight: f32,
    n_rows: usize,
    chosen: Option<usize>,
}

impl Healer {
    /// `None` if the prompt has nothing to take back.
    pub(super) fn new(ctx: &Context, prompt: &[Token], inner: Option<&dyn Constraint>) -> Option<Self> {
        let (vocabulary, whole) = (ctx.vocabulary()?, Arc::<[Token]>::from(prompt));
        let Cuts { kept, cuts } = Cuts::new(vocabulary, prompt)?;
        let fitting = cuts.into_iter().filter(|cut| kept.len() + cut.tokens.len() < ctx.limits().n_ctx);
        let spellings: Arc<[_]> = fitting
            .map(|cut| Spelling {
                prompt: [&kept[..], &cut.tokens].concat().into(),
                rest: Arc::new(Rest::new(vocabulary, whole.clone(), cut.rest)),
            })
            .collect();
        Some(Self {
            spellings,
            n_kept: kept.len(),
            inner: inner.map(Constraint::fork),
            weights: Vec::new(),
            weight: 0.0,
            n_rows: 0,
            chosen: None,
        })
    }

    pub(super) fn is_weighing(&self) -> bool {
        self.chosen.is_none()
    }

    /// The spelling that was chosen, or else the one that is being weighed.
    fn spelling(&self) -> &Spelling {
        &self.spellings[self.chosen.unwrap_or(self.weights.len())]
    }

    /// That spelling's prompt.
    pub(super) fn prompt(&self) -> &Arc<[Token]> {
        &self.spelling().prompt
    }

    /// The constraint after it.
    pub(super) fn constraint(&self) -> Option<Box<dyn Constraint>> {
        match self.n_known() {
            0 => self.inner.clone(),
            _ => Some(Box::new(Healing::new(self.spelling().rest.clone(), self.inner.clone()))),
        }
    }

    /// The bytes of the first token after it that are still the request's prompt.
    pub(super) fn n_known(&self) -> usize {
        self.spelling().rest.bytes.len()
    }

    /// Forgets the rows of a spelling that was being weighed.
    pub(super) fn restart(&mut self) {
        (self.weight, self.n_rows) = (0.0, 0);
    }

    /// The first token of any spelling that has a row.
    pub(super) fn first_row(&self) -> usize {
        self.n_kept - 1
    }

    /// The token of the prompt that has the next row.
    pub(super) fn next_row(&self) -> usize {
        self.first_row() + self.n_rows
    }

    /// What the row of the prompt's token `i` is for.
    pub(super) fn purpose(&self, i: usize) -> Purpose {
        let readback = Readback::default().top(Ranking::Raw, 0);
        self.prompt().get(i + 1).map_or(Purpose::Weigh, |&token| Purpose::Force { token, readback })
    }

    /// Takes the next row. Returns whether it was the last of its spelling.
    pub(super) fn take(
        &mut self,
        row: Result<Sample, RowError>,
        chain: &Chain,
        n_vocab: usize,
    ) -> Result<bool> {
        let logprob = |sample: &Sample, ranking| sample.logprob(ranking).expect("the row has asked for it");
        self.weight += match row {
            Ok(sample) if self.next_row() + 1 < self.prompt().len() => logprob(&sample, Ranking::Raw),
            // Any token may follow as it is, so the row's top-k must not count against this spelling.
            Ok(_) if self.n_known() == 0 && self.inner.is_none() && !has_biases(chain) => 0.0,
            Ok(sample) => {
                logprob(&sample, Ranking::Raw) + self.bias(sample.token, chain, n_vocab)?
                    - logprob(&sample, Ranking::Final)
            }
            Err(RowError::NoCandidates) => f32::NEG_INFINITY,
            Err(error) => return Err(error.into()),
        };
        self.n_rows += 1;
        if self.next_row() < self.prompt().len() {
            return Ok(false);
        }
        self.weights.push(self.weight);
        self.restart();
        if self.weights.len() == self.spellings.len() {
            self.chosen = Some(self.draw(chain, n_vocab)?);
        }
        Ok(true)
    }

    /// What the chain's biases add to the logit of a token after the prompt.
    fn bias(&self, token: Token, chain: &Chain, n_vocab: usize) -> Result<f32> {
        let mut logits = vec![f32::NEG_INFINITY; n_vocab];
        logits[token as usize] = 0.0;
        let text = text_of(self.prompt());
        let (biases, row) = (chain.bare(Traits::MASKS, Readback::default()), prompt_row(&text));
        Ok(biases
            .sample_on_host(row, &logits)?
            .candidates
            .first()
            .map_or(0.0, |candidate| candidate.logit as f32))
    }

    /// Draws a spelling as if it were a token, by those samplers that go by probabilities alone. The noise is that
    /// of a position within the prompt, which no other draw has.
    fn draw(&self, chain: &Chain, n_vocab: usize) -> Result<usize> {
        let chain =
            chain.only(|traits| traits.contains(Traits::TOKEN_BLIND) && !traits.contains(Traits::MASKS));
        let mut logits = self.weights.clone();
        logits.resize(n_vocab.max(logits.len()), f32::NEG_INFINITY);
        let drawn = chain
            .sample_on_host(prompt_row(&text_of(&self.spellings[0].prompt[..self.first_row()])), &logits)?
            .token;
        Ok(drawn.ok_or(RowError::NoCandidates)? as usize)
    }
}

/// Whether a chain bans or favours tokens of its own accord.
fn has_biases(chain: &Chain) -> bool {
    chain.samplers().any(|sampler| sampler.traits() & (Traits::MASKS | Traits::CONSTRAINS) == Traits::MASKS)
}

fn prompt_row(prompt: &[Token]) -> Row<'_> {
    Row::new(prompt).with_prompt_len(prompt.len())
}
