//! Token healing: one sample's choice among the ways to spell the end of its prompt in tokens.
//!
//! A prompt that ends inside a token can be cut at several places, with the next token made to spell the rest. A mask
//! alone would give a token that stops short of the prompt's end all of its probability, however unlikely the rest of
//! the prompt is after it. So each spelling is *weighed*: the model gives the probability of its tokens, and of all the
//! tokens that may follow them. One spelling is then drawn by those weights, and generation starts from it.

use std::sync::Arc;

use crate::batch::Purpose;
use crate::constraint::Constraint;
use crate::constraint::healing::{Cuts, Healing, Rest};
use crate::prompt::text_of;
use crate::samplers::Traits;
use crate::{Chain, Context, Ranking, Readback, Result, Row, RowError, Sample, Token};

/// One way to spell the prompt: its tokens up to a cut, and the remaining bytes, which the next token must start with.
struct Spelling {
    prompt: Arc<[Token]>,
    rest: Arc<Rest>,
}

/// Weighs the spellings of one sample's prompt in turn, and then chooses one.
#[derive(Clone)]
pub(super) struct Healer {
    spellings: Arc<[Spelling]>,
    /// How many tokens at the start all spellings have in common.
    n_kept: usize,
    /// The request's own constraint.
    inner: Option<Box<dyn Constraint>>,
    /// The weight of each spelling that is done: the log-probability of its tokens followed by any allowed token.
    weights: Vec<f32>,
    /// The weight so far of the spelling that is being weighed.
    weight: f32,
    /// How many rows have been added to `weight`.
    n_rows: usize,
    chosen: Option<usize>,
}

impl Healer {
    /// `None` if no token of the prompt can be taken back.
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

    /// The prompt in the present spelling.
    pub(super) fn prompt(&self) -> &Arc<[Token]> {
        &self.spelling().prompt
    }

    /// The constraint on what follows the present spelling: first the rest of the prompt, and then the request's own.
    pub(super) fn constraint(&self) -> Option<Box<dyn Constraint>> {
        match self.n_known() {
            0 => self.inner.clone(),
            _ => Some(Box::new(Healing::new(self.spelling().rest.clone(), self.inner.clone()))),
        }
    }

    /// How many bytes at the start of the first output token still belong to the request's prompt.
    pub(super) fn n_known(&self) -> usize {
        self.spelling().rest.bytes.len()
    }

    /// Forgets the rows of a spelling that was being weighed.
    pub(super) fn restart(&mut self) {
        (self.weight, self.n_rows) = (0.0, 0);
    }

    /// The index of the first token that needs an output row, which is the last that all spellings have in common.
    pub(super) fn first_row(&self) -> usize {
        self.n_kept - 1
    }

    /// The index of the token whose row comes next.
    pub(super) fn next_row(&self) -> usize {
        self.first_row() + self.n_rows
    }

    /// What the row of the prompt's token `i` is for.
    pub(super) fn purpose(&self, i: usize) -> Purpose {
        let readback = Readback::default().top(Ranking::Raw, 0);
        self.prompt().get(i + 1).map_or(Purpose::Weigh, |&token| Purpose::Force { token, readback })
    }

    /// Adds the next row to the present spelling's weight. Returns whether that completes the spelling.
    pub(super) fn take(
        &mut self,
        row: Result<Sample, RowError>,
        chain: &Chain,
        n_vocab: usize,
    ) -> Result<bool> {
        let logprob = |sample: &Sample, ranking| sample.logprob(ranking).expect("the row has asked for it");
        self.weight += match row {
            Ok(sample) if self.next_row() + 1 < self.prompt().len() => logprob(&sample, Ranking::Raw),
            // Every token may follow, so their probability is 1. The row would give less, since it keeps the chain's
            // top-k.
            Ok(_) if self.n_known() == 0 && self.inner.is_none() && !has_biases(chain) => 0.0,
            // A token's probability before the mask, divided by that after it, is the mass that the mask allows.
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

    /// Draws a spelling as if it were a token with its weight for a logit, using only the samplers that do not look at
    /// token ids. The noise is that of a position within the prompt, which no other draw uses.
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

/// Whether a chain has a sampler that bans or favours tokens, other than by a constraint's mask.
fn has_biases(chain: &Chain) -> bool {
    chain.samplers().any(|sampler| sampler.traits() & (Traits::MASKS | Traits::CONSTRAINS) == Traits::MASKS)
}

fn prompt_row(prompt: &[Token]) -> Row<'_> {
    Row::new(prompt).with_prompt_len(prompt.len())
}
