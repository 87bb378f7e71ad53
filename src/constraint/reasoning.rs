//! A budget for a model's reasoning, and a constraint on the answer after it.

use std::fmt;
use std::sync::Arc;

use super::{Constraint, ConstraintError, MaskState, marker, mask, remaining};
use crate::{Error, Result, Token, Vocabulary};

/// Follows a reasoning block such as `<think>…</think>`, to cap its length or to constrain the answer
/// that comes after it.
///
/// The prompt's last turn, which is whatever follows its last end token, tells where the output starts:
///
/// | The turn's last marker | The output starts |
/// |---|---|
/// | opens reasoning | inside it |
/// | closes reasoning | in the answer |
/// | is missing | with either, as the model likes; inside it if there is no opening marker |
///
/// ```
/// use ggml_sampler::constraint::{Constraint, Reasoning};
/// use ggml_sampler::{TokenKind::*, Vocabulary};
///
/// let vocabulary = Vocabulary::from_pieces([("hm", Text), ("<think>", Control), ("</think>", Control)]);
/// let mut reasoning = Reasoning::new(&vocabulary, &[1], &[2])?.budget(1);
/// reasoning.begin(&[1])?;
/// reasoning.advance(0)?;
///
/// let mut mask = [0];
/// reasoning.fill_mask(&mut mask)?;
/// assert_eq!(mask, [0b100]);
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
#[derive(Clone)]
pub struct Reasoning {
    vocabulary: Vocabulary,
    open: Vec<Token>,
    close: Vec<Token>,
    spelling: Arc<Spelling>,
    budget: usize,
    answer: Option<Box<dyn Constraint>>,
    start: State,
    /// The state after each token.
    states: Vec<State>,
}

#[derive(Debug, Clone, Copy)]
struct State {
    phase: Phase,
    /// How much of the next marker the output ends in.
    matched: usize,
    /// The same in bytes, for the closing marker's [`Spelling`].
    spelt: usize,
    /// Tokens of reasoning so far.
    spent: usize,
    /// Tokens that the answer's constraint has taken.
    answered: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Reasoning may open.
    Outside,
    Inside,
    /// Under the answer's constraint.
    Answer,
    Ended,
}

impl State {
    fn at(phase: Phase) -> Self {
        Self { phase, matched: 0, spelt: 0, spent: 0, answered: 0 }
    }
}

/// A closing marker of several tokens as text, since the model may split it in another way.
#[derive(Default)]
struct Spelling {
    bytes: Vec<u8>,
    /// The tokens that hold its last byte with more after it.
    straddlers: Vec<Token>,
}

impl Spelling {
    fn new(vocabulary: &Vocabulary, close: &[Token]) -> Self {
        let bytes: Vec<_> =
            close.iter().flat_map(|&token| vocabulary.bytes(token)).flatten().copied().collect();
        let Some(last) = bytes.last().filter(|_| close.len() > 1) else { return Self::default() };
        let straddles = |piece: &[u8]| piece.split_last().is_some_and(|(_, rest)| rest.contains(last));
        let straddlers = vocabulary.iter().filter(|token| straddles(token.1)).map(|token| token.0).collect();
        Self { bytes, straddlers }
    }

    /// Reads a token's bytes after `spelt` of the marker's.
    fn read(&self, mut spelt: usize, piece: &[u8]) -> Progress {
        for (i, &byte) in piece.iter().enumerate().filter(|_| !self.bytes.is_empty()) {
            spelt = extend_match(&self.bytes, spelt, byte);
            if spelt == self.bytes.len() {
                return if i + 1 == piece.len() { Progress::Closed } else { Progress::Overrun };
            }
        }
        Progress::Open(spelt)
    }
}

#[derive(PartialEq)]
enum Progress {
    Open(usize),
    Closed,
    /// Closed in the middle of the token, whose rest would escape the answer's constraint.
    Overrun,
}

impl Reasoning {
    /// Reasoning between the tokens `open` and the tokens `close`. `open` is empty for a model that
    /// always starts by reasoning.
    ///
    /// # Errors
    /// If `close` is empty, or a marker holds an end token or one that is not in the vocabulary.
    pub fn new(vocabulary: &Vocabulary, open: &[Token], close: &[Token]) -> Result<Self> {
        if close.is_empty() {
            return Err(Error::invalid("closing marker", "[]", "it needs at least one token"));
        }
        for &token in open.iter().chain(close) {
            marker(vocabulary, "reasoning marker", token)?;
        }
        Ok(Self {
            vocabulary: vocabulary.clone(),
            open: open.to_vec(),
            close: close.to_vec(),
            spelling: Arc::new(Spelling::new(vocabulary, close)),
            budget: usize::MAX,
            answer: None,
            start: State::at(if open.is_empty() { Phase::Inside } else { Phase::Outside }),
            states: Vec::new(),
        })
    }

    /// Forces the closing marker after `n_tokens` of reasoning in the output.
    #[must_use]
    pub fn budget(mut self, n_tokens: usize) -> Self {
        self.budget = n_tokens;
        self
    }

    /// Constrains the answer. The output then cannot end before it has one.
    #[must_use]
    pub fn then(mut self, answer: impl Constraint + 'static) -> Self {
        self.answer = Some(Box::new(answer));
        self
    }

    fn state(&self) -> State {
        self.states.last().copied().unwrap_or(self.start)
    }

    fn after_reasoning(&self) -> Phase {
        if self.answer.is_some() { Phase::Answer } else { Phase::Outside }
    }

    fn progress(&self, state: State, token: Token) -> Progress {
        self.spelling.read(state.spelt, self.vocabulary.bytes(token).unwrap_or_default())
    }

    /// The one token that may come next, if a marker is being forced.
    fn forced(&self, state: State) -> Option<Token> {
        match state.phase {
            Phase::Inside if state.spent >= self.budget => Some(self.close[state.matched]),
            Phase::Outside if state.matched > 0 && self.answer.is_some() => Some(self.open[state.matched]),
            _ => None,
        }
    }

    fn next(&mut self, mut state: State, token: Token) -> Result<State, ConstraintError> {
        let is_end = self.vocabulary.is_end(token);
        let opens = state.phase == Phase::Outside && self.open.get(state.matched) == Some(&token);
        if state.phase == Phase::Ended {
            return Err(ConstraintError::Terminated);
        }
        let is_forced = self.forced(state).is_some();
        if self.forced(state).is_some_and(|forced| forced != token)
            || state.phase == Phase::Inside && is_end && self.answer.is_some()
        {
            return Err(ConstraintError::Rejected(token));
        }
        if state.phase == Phase::Inside {
            state.spent += 1;
            state.matched = extend_match(&self.close, state.matched, token);
            match self.progress(state, token) {
                Progress::Overrun if self.answer.is_some() && !is_forced => {
                    return Err(ConstraintError::Rejected(token));
                }
                Progress::Open(spelt) if state.matched < self.close.len() => state.spelt = spelt,
                _ => (state.phase, state.matched, state.spelt) = (self.after_reasoning(), 0, 0),
            }
        } else if !opens && let Some(answer) = &mut self.answer {
            answer.advance(token)?;
            (state.phase, state.answered) = (Phase::Answer, state.answered + 1);
        } else if !self.open.is_empty() {
            state.matched = extend_match(&self.open, state.matched, token);
            if state.matched == self.open.len() {
                (state.phase, state.matched) = (Phase::Inside, 0);
            }
        }
        Ok(if is_end { State { phase: Phase::Ended, ..state } } else { state })
    }
}

/// The longest beginning of `marker` that ends its first `matched` items followed by `next`.
fn extend_match<T: PartialEq>(marker: &[T], matched: usize, next: T) -> usize {
    let fits = |&len: &usize| marker[len] == next && marker[..matched].ends_with(&marker[..len]);
    (0..=matched).rev().find(fits).map_or(0, |len| len + 1)
}

impl Constraint for Reasoning {
    fn begin(&mut self, prompt: &[Token]) -> Result<(), ConstraintError> {
        if let Some(answer) = &mut self.answer {
            answer.begin(prompt)?;
        }
        let turn = prompt.rsplit(|&token| self.vocabulary.is_end(token)).next().unwrap_or_default();
        let last = |marker: &[Token]| match marker.len() {
            0 => None,
            len => turn.windows(len).rposition(|window| window == marker),
        };
        self.start = State::at(match (last(&self.open), last(&self.close)) {
            (None, None) if self.open.is_empty() => Phase::Inside,
            (None, None) => Phase::Outside,
            (open, close) if open > close => Phase::Inside,
            _ => self.after_reasoning(),
        });
        self.states.clear();
        Ok(())
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        mask::check(mask, &self.vocabulary)?;
        let state = self.state();
        if let Some(token) = self.forced(state) {
            mask.fill(0);
            mask::set(mask, token, true);
            return Ok(MaskState::Constrained);
        }
        match (state.phase, &mut self.answer) {
            (Phase::Ended, _) => Ok(MaskState::Terminated),
            (_, None) => Ok(MaskState::Unconstrained),
            (Phase::Answer, Some(answer)) => answer.fill_mask(mask),
            (Phase::Outside, Some(answer)) => {
                let state = answer.fill_mask(mask)?;
                mask::set(mask, self.open[0], true);
                Ok(state)
            }
            (Phase::Inside, Some(_)) => {
                mask::allow_all_but(mask, &self.vocabulary, self.vocabulary.end_tokens());
                for &token in &self.spelling.straddlers {
                    if self.progress(state, token) == Progress::Overrun {
                        mask::set(mask, token, false);
                    }
                }
                Ok(MaskState::Constrained)
            }
        }
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        let state = self.next(self.state(), token)?;
        self.states.push(state);
        Ok(())
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        let kept = remaining(self.states.len(), n_tokens)?;
        let undone = self.state().answered - self.states[..kept].last().map_or(0, |state| state.answered);
        if let Some(answer) = &mut self.answer {
            answer.rollback(undone)?;
        }
        self.states.truncate(kept);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn forced_bytes(&mut self) -> Result<Vec<u8>, ConstraintError> {
        match (self.state().phase, &mut self.answer) {
            (Phase::Answer, Some(answer)) => answer.forced_bytes(),
            _ => Ok(Vec::new()),
        }
    }
}

impl fmt::Debug for Reasoning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reasoning").field("state", &self.state()).finish_non_exhaustive()
    }
}
