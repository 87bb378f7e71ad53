//! What a sampler knows about one output row.

use crate::Token;
use crate::program::noise::Key;

/// What a stateful sampler carries from one token to the next.
pub type State = [f64; 2];

/// What a sampler knows about one output row. A sampler's inputs depend only on its own fields and on the row, so draft
/// rows and tree branches need no special case.
#[derive(Debug, Clone, Copy)]
pub struct Row<'a> {
    history: &'a [Token],
    prompt_len: usize,
    mask: Option<&'a [u32]>,
    state: Option<State>,
    /// The furthest that [`last`](Self::last) looks back. Inputs have room for one context's worth of tokens, and the
    /// history can be longer than that after a context shift.
    pub(crate) reach: usize,
    pub(crate) seed: u64,
    pub(crate) stream: u32,
    pub(crate) min_keep: usize,
    pub(crate) n_vocab: usize,
}

impl<'a> Row<'a> {
    /// The row that draws the token after `history`, all of which counts as output.
    pub fn new(history: &'a [Token]) -> Self {
        Self {
            history,
            prompt_len: 0,
            mask: None,
            state: None,
            reach: usize::MAX,
            seed: 0,
            stream: 0,
            min_keep: 1,
            n_vocab: 0,
        }
    }

    /// Counts the first `len` tokens as prompt, or all of them if there are fewer.
    #[must_use]
    pub fn with_prompt_len(self, len: usize) -> Self {
        Self { prompt_len: len.min(self.history.len()), ..self }
    }

    /// Sets the mask that a [`Bitmask`](super::Bitmask) applies.
    #[must_use]
    pub fn with_mask(self, mask: Option<&'a [u32]>) -> Self {
        Self { mask, ..self }
    }

    /// Sets the state that a stateful sampler had after the previous token.
    #[must_use]
    pub fn with_state(self, state: Option<State>) -> Self {
        Self { state, ..self }
    }

    /// Every token before the one to be drawn. It includes [discarded](crate::Context::discard) tokens, but not images.
    pub fn history(&self) -> &'a [Token] {
        self.history
    }

    /// The last `n` tokens of the history, or all of it, but no more than the context holds.
    pub fn last(&self, n: usize) -> &'a [Token] {
        &self.history[self.history.len().saturating_sub(n.min(self.reach))..]
    }

    /// The history after the prompt.
    pub fn output(&self) -> &'a [Token] {
        &self.history[self.prompt_len..]
    }

    /// The tokens that the row's constraint allows, if it has one.
    pub fn mask(&self) -> Option<&'a [u32]> {
        self.mask
    }

    /// A stateful sampler's state. `None` for the first token after a prompt.
    pub fn state(&self) -> Option<State> {
        self.state
    }

    /// The fewest tokens that a truncating sampler may leave.
    pub fn min_keep(&self) -> usize {
        self.min_keep
    }

    /// The number of tokens in the vocabulary.
    pub fn n_vocab(&self) -> usize {
        self.n_vocab
    }

    /// A uniform value in `[0, 1)` that depends only on the seed, the stream, the position and `purpose`. It is
    /// independent of the draw, and of the values for other purposes. [`Xtc`](super::Xtc) uses the purpose 0.
    pub fn uniform(&self, purpose: u16) -> f64 {
        Key::new(self.seed, self.stream, self.history.len(), 1 + u32::from(purpose)).uniform()
    }

    /// The key of the noise for this row's draw.
    pub(crate) fn draw_key(&self) -> Key {
        Key::new(self.seed, self.stream, self.history.len(), 0)
    }
}
