//! Engines, which run the forward pass and own the model's memory: llama.cpp, or a graph that the host builds.

mod adapters;
mod forward;
mod hidden;
mod logits;
mod own_graph;
mod params;
mod raw;
mod rope;

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;

pub use adapters::Adapters;
pub(crate) use adapters::{AdapterName, AdapterNames};
pub use forward::{Forward, Pass};
pub(crate) use hidden::HiddenStates;
pub use logits::Logits;
pub(crate) use own_graph::{MAX_QUEUED, OwnGraph};
pub(crate) use params::MAX_TOKENS;
pub use params::{CacheType, ContextParams, Limits};
pub use rope::{RopeParams, RopeScaling};

use crate::batch::Batch;
use crate::head::Head;
use crate::prompt::{Span, find_span};
use crate::{Error, Layout, Result, Screening, Token, Unscreened, Vocabulary};

/// A model and its memory, with a [`Head`] on its logits.
///
/// A `len` here counts positions, which are fewer than the tokens after an image under M-RoPE.
pub(crate) trait Engine: Send + Any {
    fn limits(&self) -> Limits;

    fn vocabulary(&self) -> Option<&Vocabulary>;

    fn head(&mut self) -> &mut Head;

    /// Replaces the head and reserves again. On an error the old head stays.
    fn set_layout(&mut self, layout: &Layout) -> Result<()>;

    /// Uploads the head's rows, runs a step that the context has checked, and waits for it. After an error other than a
    /// full cache, the context truncates the step's sequences.
    fn decode(&mut self, step: &Step<'_>) -> Result<()>;

    /// Whether [`enqueue`](Self::enqueue) may be called.
    fn can_queue(&self) -> bool {
        false
    }

    /// Like [`decode`](Self::decode), but does not wait. With `feed_back`, the step's tokens are
    /// placeholders for those that the step before it drew.
    fn enqueue(&mut self, step: &Step<'_>, _feed_back: bool) -> Result<()> {
        self.decode(step)
    }

    /// Drops a sequence's tokens from `len` on, and returns how many are really left.
    fn truncate(&mut self, seq: usize, len: usize) -> usize;

    /// Whether the memory holds a recurrent state, which can be rewound only within the last batch.
    fn is_recurrent(&self) -> bool {
        false
    }

    /// Makes the empty sequence `to` a copy of `from`.
    fn fork(&mut self, from: usize, to: usize) -> Result<()>;

    /// All that the memory holds of a sequence, as bytes for [`load`](Self::load).
    fn save(&mut self, seq: usize) -> Result<Vec<u8>>;

    /// Fills an empty sequence from what [`save`](Self::save) returned on an engine of the same identity.
    /// `positions` are those of its tokens.
    fn load(&mut self, seq: usize, state: &[u8], positions: &[usize]) -> Result<()>;

    fn identity(&self) -> Result<Identity>;

    /// Checks that the engine can discard tokens which have `n_following` tokens after them.
    fn check_discard(&self, _n_following: usize) -> Result<()> {
        Err(Error::Unmovable("only a llama.cpp context can do that"))
    }

    /// Takes a range of positions out of a sequence, and moves the later ones down to close the gap. `is_shared` says
    /// that other sequences may share those later cells. After an error, the context clears the sequence.
    fn discard(&mut self, _seq: usize, _range: Range<usize>, _is_shared: bool) -> Result<()> {
        self.check_discard(0)
    }

    /// Checks that the model can read an image's span.
    fn check_span(&self, _span: &Span) -> Result<()> {
        Err(Error::Unsupported("only a llama.cpp context reads images"))
    }

    /// Checks that the model can run under `adapters`.
    fn check_adapters(&self, adapters: &Adapters) -> Result<()> {
        if adapters.is_empty() {
            Ok(())
        } else {
            Err(Error::Unsupported("only a llama.cpp context takes adapters"))
        }
    }

    /// Applies checked adapters to the steps that follow. Returns whether the graph must be reserved again.
    fn set_adapters(&mut self, _adapters: &Adapters) -> bool {
        false
    }

    /// What [`rewind`](Self::rewind) needs to bring a sequence back to its present length.
    fn save_state(&mut self, seq: usize) -> Result<Vec<u8>> {
        self.save(seq)
    }

    /// Drops a sequence's tokens from `len` on, given its state at that length. An error leaves it empty.
    fn rewind(&mut self, seq: usize, len: usize, state: &[u8]) -> Result<()> {
        self.truncate(seq, 0);
        self.load(seq, state, &Vec::from_iter(0..len))
    }

    fn screening(&self) -> Result<Screening, Unscreened> {
        Err(Unscreened::Engine)
    }

    /// The hidden states of the last batch, if the engine keeps them.
    fn hidden_states(&self) -> Option<&HiddenStates> {
        None
    }

    /// How many graphs did not fit the reserved plan.
    fn replans(&self) -> usize {
        0
    }
}

/// Everything that must match for one engine to load the memory that another saved.
pub(crate) struct Identity {
    /// The model's name, which is used only in messages.
    pub name: String,
    pub fingerprint: String,
    /// The settings that shape the memory, where they differ from their defaults.
    pub settings: BTreeMap<String, String>,
}

/// Where a token of a batch lies in its sequences.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "llama"), allow(dead_code))]
pub(crate) struct Place {
    /// The token's index in the history.
    pub index: usize,
    /// The position that the model gives the token. Under M-RoPE it is less than the index after an image.
    pub position: usize,
    /// For a placeholder, the row of its span's embeddings that it stands for. Otherwise 0.
    pub row: usize,
}

/// A checked batch, with each token's position.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub(crate) batch: &'a Batch,
    pub(crate) places: &'a [Place],
    pub(crate) histories: &'a [Vec<Token>],
}

/// One token of a [`Step`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct StepToken<'a> {
    /// The token.
    pub token: Token,
    /// Its index in the history of each of its sequences.
    pub position: usize,
    /// The sequences that it belongs to.
    pub seqs: &'a [usize],
    /// Its output row, if a token is drawn after it.
    pub output: Option<usize>,
    /// Its history, which ends with the token itself.
    pub history: &'a [Token],
    /// For a multi-token-prediction layer, the hidden state of the token before. Otherwise empty.
    #[cfg_attr(not(feature = "llama"), allow(dead_code))]
    pub(crate) state: &'a [f32],
    #[cfg_attr(not(feature = "llama"), allow(dead_code))]
    pub(crate) place: Place,
    /// The span that the token stands for, if it is a placeholder.
    #[cfg_attr(not(feature = "llama"), allow(dead_code))]
    pub(crate) span: Option<&'a Span>,
}

impl<'a> Step<'a> {
    /// The number of tokens.
    pub fn n_tokens(&self) -> usize {
        self.batch.len()
    }

    /// The number of output rows.
    pub fn n_outputs(&self) -> usize {
        self.batch.n_outputs()
    }

    /// The tokens, in batch order.
    pub fn tokens(&self) -> impl ExactSizeIterator<Item = StepToken<'a>> + Clone + use<'a> {
        let Self { batch, places, histories } = *self;
        let width = batch.states.len() / batch.len().max(1);
        batch.entries().iter().zip(places).enumerate().map(move |(index, (entry, &place))| StepToken {
            token: entry.token,
            position: place.index,
            place,
            span: find_span(&batch.spans, entry.token),
            seqs: &entry.seqs,
            output: entry.output,
            history: &histories[entry.seqs[0]][..=place.index],
            state: &batch.states[index * width..][..width],
        })
    }
}
