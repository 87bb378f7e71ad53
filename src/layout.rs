//! [`Layout`]: the part of a chain that fixes the graph, and how a chain's samplers are matched to a layout's.

use std::borrow::Borrow;

use smallvec::SmallVec;

use crate::samplers::{Bitmask, Stage, Traits};
use crate::{Chain, Error, Readback, Result};

/// Which samplers a graph has, in which order, and with which capacities. Everything else is data.
///
/// A layout covers every chain whose samplers appear in it in the same order and fit its capacities.
/// For a row with such a chain, the samplers that the chain lacks are neutral.
///
/// ```
/// use ggml_sampler::{Chain, Layout};
///
/// let (creative, exact) = (Chain::new().top_p(0.9).temperature(1.2).dist(1), Chain::new().greedy());
/// let layout = Layout::covering([&creative, &exact]);
/// assert!(layout.covers(&Chain::new().temperature(0.5).dist(2)).is_ok());
/// assert!(layout.covers(&Chain::new().temperature(0.5).top_p(0.9).dist(2)).is_err());
/// ```
#[derive(Debug, Clone, Default)]
pub struct Layout {
    pub(crate) stages: Vec<Stage>,
    pub(crate) readback: Readback,
    /// Whether a chain may have a `min_keep` above 1.
    pub(crate) min_keep: bool,
}

/// For each sampler of a chain, the index of its stage in a layout.
pub(crate) type Places = SmallVec<[usize; 16]>;

impl Layout {
    /// A layout that covers all of `chains`. It is narrow only if every chain has a `max_top_k`, and their top-k
    /// samplers fall on the same place in the layout.
    pub fn covering(chains: impl IntoIterator<Item = impl Borrow<Chain>>) -> Self {
        let chains: Vec<_> = chains.into_iter().collect();
        let chains = || chains.iter().map(Borrow::borrow);
        let mut layout = Self::default();
        for chain in chains() {
            layout.merge(&chain.stages);
            layout.readback = layout.readback.union(chain.get_readback());
            layout.min_keep |= chain.min_keep > 1;
        }
        // A stateful sampler must see the final candidates, so those samplers move to the end, just before the draws.
        // The sort is stable, and leaves the others in order.
        layout.stages.sort_by_key(|stage| {
            [Traits::DRAWS, Traits::RESHAPES, Traits::STATEFUL].map(|traits| stage.has(traits))
        });
        layout.stages.iter_mut().for_each(|stage| stage.capacity = 0);
        // Each stage gets the largest capacity that any chain needs there.
        for chain in chains() {
            // A chain whose order does not fit the layout is refused later, when it is used.
            let Ok(places) = layout.places(chain) else { continue };
            for (place, slot) in layout.stages.iter_mut().enumerate() {
                let absent = slot.size_if_absent();
                let own = places.iter().position(|&own| own == place);
                slot.capacity = slot.capacity.max(own.map_or(absent, |own| chain.stages[own].capacity));
            }
        }
        layout
    }

    /// Adds room for rows that [score](crate::Batch::score) a token. Each may also read back the model's best `n_top`
    /// tokens. `Layout::default().scoring(0)` is enough for a context that only scores.
    #[must_use]
    pub fn scoring(self, n_top: usize) -> Self {
        Self { readback: self.readback.union(Readback::scoring(n_top)), ..self }
    }

    /// Adds room for requests that [heal](crate::generate::Request::heal): a bitmask, and the drawn token's
    /// log-probabilities.
    #[must_use]
    pub fn healing(mut self) -> Self {
        if !self.has_bitmask() {
            self.stages.insert(0, Stage::new(Bitmask));
        }
        Self { readback: self.readback.union(Readback::weighing()), ..self }
    }

    /// Checks that rows can use `chain` in this layout.
    ///
    /// # Errors
    /// [`Error::Layout`], which says what is missing.
    pub fn covers(&self, chain: &Chain) -> Result<()> {
        self.fit(chain).map(drop)
    }

    pub(crate) fn covers_scoring(&self, n_top: usize) -> Result<()> {
        let missing =
            || Error::Layout(format!("scoring needs a layout that was made with `scoring({n_top})`"));
        self.reads_back(Readback::scoring(n_top)).then_some(()).ok_or_else(missing)
    }

    pub(crate) fn covers_healing(&self) -> Result<()> {
        let missing = || Error::Layout("healing needs a layout that was made with `healing()`".to_owned());
        (self.has_bitmask() && self.reads_back(Readback::weighing())).then_some(()).ok_or_else(missing)
    }

    pub(crate) fn has_bitmask(&self) -> bool {
        self.stages.iter().any(|stage| stage.has(Traits::CONSTRAINS))
    }

    /// Whether the layout can read back everything that `readback` asks for.
    fn reads_back(&self, readback: Readback) -> bool {
        self.readback.union(readback) == self.readback
    }

    /// Whether the two layouts give the same graph.
    pub(crate) fn same_as(&self, other: &Self) -> bool {
        let same = |(a, b): (&Stage, &Stage)| a.same_type(b) && a.capacity == b.capacity;
        (self.stages.len(), self.readback, self.min_keep)
            == (other.stages.len(), other.readback, other.min_keep)
            && self.stages.iter().zip(&other.stages).all(same)
    }

    /// Finds the places of the chain's samplers, and checks that the layout has room for their values and for what the
    /// chain reads back.
    pub(crate) fn fit(&self, chain: &Chain) -> Result<Places> {
        let places = self.places(chain)?;
        let mut own = places.iter().zip(&chain.stages).peekable();
        for (place, slot) in self.stages.iter().enumerate() {
            let absent = slot.size_if_absent();
            let size =
                own.next_if(|&(&own, _)| own == place).map_or(absent, |(_, stage)| stage.sampler.size());
            if size > slot.capacity {
                let needed = if size == usize::MAX { "no limit".to_owned() } else { size.to_string() };
                return Err(Error::Layout(format!(
                    "{} has room for {}, and the chain needs {needed}",
                    slot.sampler.name(),
                    slot.capacity
                )));
            }
        }
        if !self.reads_back(chain.get_readback()) {
            return Err(Error::Layout(format!(
                "it has {:?}, and the chain asks for {:?}",
                self.readback,
                chain.get_readback()
            )));
        }
        if chain.min_keep > 1 && !self.min_keep {
            return Err(Error::Layout(format!("it has no min_keep, and the chain's is {}", chain.min_keep)));
        }
        Ok(places)
    }

    /// Matches each of the chain's samplers to the next stage of the same type, without looking at capacities.
    fn places(&self, chain: &Chain) -> Result<Places> {
        let mut slots = self.stages.iter().enumerate();
        let place = |stage: &Stage| {
            slots.find(|(_, slot)| slot.same_type(stage)).map(|(place, _)| place).ok_or_else(|| {
                let names: Vec<_> = self.stages.iter().map(|slot| slot.sampler.name()).collect();
                Error::Layout(format!(
                    "[{}] has no place for the chain's {}",
                    names.join(", "),
                    stage.sampler.name()
                ))
            })
        };
        chain.stages.iter().map(place).collect()
    }

    /// Replaces the stages with a shortest common supersequence of them and `new`, comparing samplers by type.
    fn merge(&mut self, new: &[Stage]) {
        let old = std::mem::take(&mut self.stages);
        // shared[i][j] is the length of the longest common subsequence of old[i..] and new[j..].
        let mut shared = vec![vec![0; new.len() + 1]; old.len() + 1];
        for i in (0..old.len()).rev() {
            for j in (0..new.len()).rev() {
                let skip = shared[i + 1][j].max(shared[i][j + 1]);
                shared[i][j] = if old[i].same_type(&new[j]) { shared[i + 1][j + 1] + 1 } else { skip };
            }
        }
        let (mut i, mut j) = (0, 0);
        while i < old.len() && j < new.len() {
            let same = old[i].same_type(&new[j]);
            // Where the order is free, masks go first and penalties next, as they do in a chain.
            let earliness = |stage: &Stage| (stage.has(Traits::MASKS), stage.has(Traits::PENALISES));
            let take_old =
                same || (shared[i + 1][j], earliness(&old[i])) >= (shared[i][j + 1], earliness(&new[j]));
            self.stages.push(if take_old { &old[i] } else { &new[j] }.clone());
            i += usize::from(take_old);
            j += usize::from(same || !take_old);
        }
        self.stages.extend(old[i..].iter().chain(&new[j..]).cloned());
    }
}

impl From<&Chain> for Layout {
    fn from(chain: &Chain) -> Self {
        Self { stages: chain.stages.clone(), readback: chain.get_readback(), min_keep: chain.min_keep > 1 }
    }
}

impl From<&Layout> for Layout {
    fn from(layout: &Layout) -> Self {
        layout.clone()
    }
}
