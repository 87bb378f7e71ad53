//! The [`Sampler`] trait, and the samplers that come with the crate.

mod adaptive_p;
mod allowed_tokens;
mod banned_sequences;
mod bitmask;
mod breakers;
mod dist;
mod dry;
mod dynamic_temperature;
mod logit_bias;
mod min_p;
mod min_tokens;
mod mirostat;
mod penalties;
mod row;
mod stage;
mod temperature;
mod top_k;
mod top_n_sigma;
mod top_p;
mod typical;
mod xtc;

use std::any::Any;
use std::fmt::Debug;
use std::ops::RangeBounds;

pub use adaptive_p::AdaptiveP;
pub use allowed_tokens::AllowedTokens;
pub use banned_sequences::BannedSequences;
pub use bitmask::Bitmask;
pub use breakers::Breakers;
pub use dist::{Dist, Greedy};
pub use dry::Dry;
pub use dynamic_temperature::DynamicTemperature;
pub use logit_bias::LogitBias;
pub use min_p::MinP;
pub use min_tokens::MinTokens;
pub use mirostat::{Mirostat, MirostatV2};
pub use penalties::Penalties;
pub use row::{Row, State};
pub(crate) use stage::Stage;
pub use temperature::Temperature;
pub use top_k::TopK;
pub use top_n_sigma::TopNSigma;
pub use top_p::TopP;
pub use typical::Typical;
pub use xtc::Xtc;

use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::{Device, Error, HeadParams, Readback, Result, Token};

bitflags::bitflags! {
    /// What a chain and a context need to know about a sampler.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Traits: u32 {
        /// It bans or favours given tokens, so it must come before any truncation.
        const MASKS = 1;
        /// It drops tokens by their rank or probability.
        const TRUNCATES = 1 << 1;
        /// It has a [`State`], so it must come right before the draw, and a batch may have only one output for each
        /// sequence.
        const STATEFUL = 1 << 2;
        /// Its inputs do not depend on which tokens the history holds, so steps can be queued.
        const TOKEN_BLIND = 1 << 3;
        /// It edits the logits of tokens in the history, so its capacity is a window that need not exceed the context's
        /// length.
        const PENALISES = 1 << 4;
        /// It applies the row's [mask](Row::mask), which a constraint needs.
        const CONSTRAINS = 1 << 5;
        /// It leaves at most its capacity of tokens, so a chain that lacks it fits a layout only if that capacity is
        /// unlimited.
        const NARROWS = 1 << 6;
    }
}

/// Traits that only the crate's own samplers can have, since they need ops that are not public.
impl Traits {
    /// It is [`STATEFUL`](Self::STATEFUL), and learns from the drawn token's probability as it was before this sampler
    /// changed the logits.
    pub(crate) const RESHAPES: Self = Self::from_bits_retain(1 << 29);
    /// It leaves one token, and so ends a chain.
    pub(crate) const DRAWS: Self = Self::from_bits_retain(1 << 30);
    /// It [`DRAWS`](Self::DRAWS) at random, using the row's noise.
    pub(crate) const RANDOM: Self = Self::from_bits_retain(1 << 31);
}

/// One step of a [`Chain`](crate::Chain), in two forms that must agree: nodes in the graph, and
/// plain code on one row. [`check_sampler`](crate::check_sampler) compares them.
///
/// The nodes may depend on the sampler's type and on [`Inputs::capacity`], but not on its fields:
/// one graph serves every row, and each row may have another value of this type.
pub trait Sampler: Any + Debug + Send + Sync {
    /// Its name in dumps and errors.
    fn name(&self) -> &'static str;

    /// Declares the inputs, and adds the nodes.
    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g>;

    /// Writes one row's inputs.
    fn write(&self, row: &Row<'_>, values: &mut Values<'_>);

    /// The host form: what the sampler does to one row.
    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates);

    /// What kind of sampler this is.
    fn traits(&self) -> Traits {
        Traits::empty()
    }

    /// Checks the fields, for a vocabulary of this size.
    ///
    /// # Errors
    /// An [`Error::invalid`] that names the field.
    fn check(&self, _n_vocab: usize) -> Result<()> {
        Ok(())
    }

    /// The capacity that a layout needs to run this sampler with its current fields, such as a number of edits.
    fn size(&self) -> usize {
        0
    }

    /// The capacity that this sampler gets in a layout that is made from it. It may exceed [`size`](Self::size), to
    /// leave room for other rows' values.
    fn capacity(&self) -> usize {
        self.size()
    }

    /// The number of output tokens before which this sampler keeps generation from ending. Stop strings are ignored
    /// until then too.
    fn min_output(&self) -> usize {
        0
    }

    /// For a [`STATEFUL`](Traits::STATEFUL) sampler, the state after a token with this
    /// log-probability was drawn in `state`.
    fn next_state(&self, state: Option<State>, _logprob: f64) -> State {
        state.unwrap_or_default()
    }

    /// The number of nodes in a subgraph that applies this sampler and draws. It is the same for any number of rows and
    /// any values.
    ///
    /// # Errors
    /// If the subgraph cannot be built on this device.
    fn n_nodes(&self, device: &Device, params: &HeadParams) -> Result<usize>
    where
        Self: Clone,
    {
        Ok(Stage::compile(&[Stage::new(self.clone())], Readback::default(), false, device, params)?.n_nodes)
    }
}

/// Requires a finite value in `range`, which `rule` puts in words.
fn require(name: &str, value: f32, range: impl RangeBounds<f32>, rule: &str) -> Result<()> {
    if value.is_finite() && range.contains(&value) {
        Ok(())
    } else {
        Err(Error::invalid(name, value, format_args!("must be {rule}")))
    }
}

fn require_fraction(name: &str, value: f32) -> Result<()> {
    require(name, value, 0.0..=1.0, "from 0 to 1")
}

fn require_not_negative(name: &str, value: f32) -> Result<()> {
    require(name, value, 0.0.., "finite and at least 0")
}

pub(crate) fn require_tokens(
    name: &str,
    tokens: impl IntoIterator<Item = Token>,
    n_vocab: usize,
) -> Result<()> {
    match tokens.into_iter().find(|&token| token as usize >= n_vocab) {
        Some(token) => Err(Error::invalid(name, token, format_args!("a token id must be below {n_vocab}"))),
        None => Ok(()),
    }
}
