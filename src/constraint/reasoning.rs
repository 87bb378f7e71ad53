//! A budget for a model's reasoning, and a constraint on the answer after it.

use std::fmt;
use std::sync::Arc;

use super::{Constraint, ConstraintError, MaskState, check_marker, mask, remaining};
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
/// | is missing | with reasoning or the answer, as the model likes; inside reasoning if there is no opening marker |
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
    close_text: Arc<CloseText>,
    budget: usize,
    answer: Option<Box<dyn Constraint>>,
    /// The state before the first token, which depends on the prompt.
    start: ReasoningState,
    /// The state after each token.
    states: Vec<ReasoningState>,
}

/// Where the output stands after some tokens.
#[derive(Debug, Clone, Copy)]
struct ReasoningState {
    phase: ReasoningPhase,
    /// How many tokens of the next marker, opening or closing, the output ends with.
    matched: usize,
    /// How many bytes of the [`CloseText`] the output ends with.
    matched_bytes: usize,
    /// Tokens of reasoning so far.
    spent: usize,
    /// Tokens that the answer's constraint has taken.
    answered: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ReasoningPhase {
    /// Outside a reasoning block, where one may open.
    Outside,
    /// Inside a reasoning block.
    Inside,
    /// Under the answer's constraint.
    Answer,
    /// After an end token.
    Ended,
}

impl ReasoningState {
    fn at(phase: ReasoningPhase) -> Self {
        Self { phase, matched: 0, matched_bytes: 0, spent: 0, answered: 0 }
    }
}

/// The text of a closing marker that has several tokens, since the model may split that text into other tokens. It is
/// empty for a marker of one token, which is only matched as that token.
#[derive(Default)]
struct CloseText {
    bytes: Vec<u8>,
    /// The tokens that contain the text's last byte before their own end. Only these can run past the marker.
    straddlers: Vec<Token>,
}

impl CloseText {
    fn new(vocabulary: &Vocabulary, close: &[Token]) -> Self {
        let bytes: Vec<_> =
            close.iter().flat_map(|&token| vocabulary.bytes(token)).flatten().copied().collect();
        let Some(last) = bytes.last().filter(|_| close.len() > 1) else { return Self::default() };
        let straddles = |piece: &[u8]| piece.split_last().is_some_and(|(_, rest)| rest.contains(last));
        let straddlers = vocabulary.iter().filter(|(_, piece, _)| straddles(piece)).map(|(token, ..)| token);
        Self { straddlers: straddlers.collect(), bytes }
    }

    /// Reads the bytes of one token, when the output before it ends with `matched_bytes` of the text.
    fn read(&self, mut matched_bytes: usize, piece: &[u8]) -> CloseProgress {
        if self.bytes.is_empty() {
            return CloseProgress::Open(matched_bytes);
        }
        for (i, &byte) in piece.iter().enumerate() {
            matched_bytes = extend_match(&self.bytes, matched_bytes, byte);
            if matched_bytes == self.bytes.len() {
                return if i + 1 == piece.len() { CloseProgress::Closed } else { CloseProgress::Overrun };
            }
        }
        CloseProgress::Open(matched_bytes)
    }
}

/// What one token does towards the [`CloseText`].
#[derive(PartialEq)]
enum CloseProgress {
    /// The block is still open, and the output ends with this many bytes of the text.
    Open(usize),
    /// The text ends exactly where the token does.
    Closed,
    /// The text ends in the middle of the token, so the rest of the token would escape the answer's constraint.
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
            check_marker(vocabulary, "reasoning marker", token)?;
        }
        let phase = if open.is_empty() { ReasoningPhase::Inside } else { ReasoningPhase::Outside };
        Ok(Self {
            vocabulary: vocabulary.clone(),
            open: open.to_vec(),
            close: close.to_vec(),
            close_text: Arc::new(CloseText::new(vocabulary, close)),
            budget: usize::MAX,
            answer: None,
            start: ReasoningState::at(phase),
            states: Vec::new(),
        })
    }

    /// Forces the closing marker after `n_tokens` of reasoning in the output.
    #[must_use]
    pub fn budget(mut self, n_tokens: usize) -> Self {
        self.budget = n_tokens;
        self
    }

    /// Constrains the answer that follows the reasoning. The output then cannot end before it has an answer.
    #[must_use]
    pub fn then(mut self, answer: impl Constraint + 'static) -> Self {
        self.answer = Some(Box::new(answer));
        self
    }

    fn state(&self) -> ReasoningState {
        self.states.last().copied().unwrap_or(self.start)
    }

    fn after_reasoning(&self) -> ReasoningPhase {
        if self.answer.is_some() { ReasoningPhase::Answer } else { ReasoningPhase::Outside }
    }

    fn progress(&self, state: ReasoningState, token: Token) -> CloseProgress {
        self.close_text.read(state.matched_bytes, self.vocabulary.bytes(token).unwrap_or_default())
    }

    /// The only token that may come next, if a marker is being forced. The closing marker is forced once the budget is
    /// spent. An opening marker that has begun must be finished, since the answer's constraint has not seen its tokens.
    fn forced(&self, state: ReasoningState) -> Option<Token> {
        match state.phase {
            ReasoningPhase::Inside if state.spent >= self.budget => Some(self.close[state.matched]),
            ReasoningPhase::Outside if state.matched > 0 && self.answer.is_some() => {
                Some(self.open[state.matched])
            }
            _ => None,
        }
    }

    /// The state after `token`. If the token is part of the answer, this also advances the answer's constraint.
    fn state_after(
        &mut self,
        mut state: ReasoningState,
        token: Token,
    ) -> Result<ReasoningState, ConstraintError> {
        let is_end = self.vocabulary.is_end(token);
        let opens = state.phase == ReasoningPhase::Outside && self.open.get(state.matched) == Some(&token);
        if state.phase == ReasoningPhase::Ended {
            return Err(ConstraintError::Terminated);
        }
        let is_forced = self.forced(state).is_some();
        if self.forced(state).is_some_and(|forced| forced != token)
            || state.phase == ReasoningPhase::Inside && is_end && self.answer.is_some()
        {
            return Err(ConstraintError::Rejected(token));
        }
        if state.phase == ReasoningPhase::Inside {
            state.spent += 1;
            state.matched = extend_match(&self.close, state.matched, token);
            match self.progress(state, token) {
                CloseProgress::Overrun if self.answer.is_some() && !is_forced => {
                    return Err(ConstraintError::Rejected(token));
                }
                CloseProgress::Open(matched_bytes) if state.matched < self.close.len() => {
                    state.matched_bytes = matched_bytes
                }
                _ => (state.phase, state.matched, state.matched_bytes) = (self.after_reasoning(), 0, 0),
            }
        } else if !opens && let Some(answer) = &mut self.answer {
            answer.advance(token)?;
            (state.phase, state.answered) = (ReasoningPhase::Answer, state.answered + 1);
        } else if !self.open.is_empty() {
            state.matched = extend_match(&self.open, state.matched, token);
            if state.matched == self.open.len() {
                (state.phase, state.matched) = (ReasoningPhase::Inside, 0);
            }
        }
        Ok(if is_end { ReasoningState { phase: ReasoningPhase::Ended, ..state } } else { state })
    }
}

/// Given a text that ends with the first `matched` items of `marker`, returns how many items of `marker` it ends with
/// once `next` is appended.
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
        self.start = ReasoningState::at(match (last(&self.open), last(&self.close)) {
            (None, None) if self.open.is_empty() => ReasoningPhase::Inside,
            (None, None) => ReasoningPhase::Outside,
            (open, close) if open > close => ReasoningPhase::Inside,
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
            (ReasoningPhase::Ended, _) => Ok(MaskState::Terminated),
            (_, None) => Ok(MaskState::Unconstrained),
            (ReasoningPhase::Answer, Some(answer)) => answer.fill_mask(mask),
            (ReasoningPhase::Outside, Some(answer)) => {
                let state = answer.fill_mask(mask)?;
                self.open.iter().take(1).for_each(|&first| mask::set(mask, first, true));
                Ok(state)
            }
            (ReasoningPhase::Inside, Some(_)) => {
                mask::allow_all_but(mask, &self.vocabulary, self.vocabulary.end_tokens());
                for &token in &self.close_text.straddlers {
                    if self.progress(state, token) == CloseProgress::Overrun {
                        mask::set(mask, token, false);
                    }
                }
                Ok(MaskState::Constrained)
            }
        }
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        let state = self.state_after(self.state(), token)?;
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
            (ReasoningPhase::Answer, Some(answer)) => answer.forced_bytes(),
            _ => Ok(Vec::new()),
        }
    }
}

impl fmt::Debug for Reasoning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reasoning").field("state", &self.state()).finish_non_exhaustive()
    }
}
