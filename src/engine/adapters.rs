//! The LoRA adapters that a context or a request uses together.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[cfg(feature = "llama")]
use crate::models::llama::Adapter;

/// LoRA adapters, each with a scale. The default is none. Cheap to clone.
///
/// Two sets are equal if they have files of the same contents at the same scales, in any order.
#[derive(Clone, Default)]
#[must_use]
pub struct Adapters {
    pub(crate) names: AdapterNames,
    /// The adapters themselves, in the same order as `names`.
    #[cfg(feature = "llama")]
    pub(crate) loaded: Arc<[Adapter]>,
}

impl Adapters {
    /// The most adapters in use at once. For some architectures, llama.cpp's graphs have no room for many more.
    pub const MAX: usize = 8;

    /// No adapter.
    pub fn none() -> Self {
        Self::default()
    }

    /// Adds an adapter, whose change to the weights is multiplied by `scale`. If the set has the adapter already, the
    /// scales are added, and an adapter at a scale of 0 is left out. The set is checked when a context or a generator
    /// is given it.
    #[cfg(feature = "llama")]
    pub fn with(self, adapter: &Adapter, scale: f32) -> Self {
        let mut all: Vec<_> = self.names.0.iter().cloned().zip(self.loaded.iter().cloned()).collect();
        let name = adapter.name(scale);
        match all.binary_search_by(|(other, _)| other.fingerprint.cmp(&name.fingerprint)) {
            Ok(index) => all[index].0.scale += scale,
            Err(index) => all.insert(index, (name, adapter.clone())),
        }
        let (names, loaded): (Vec<_>, Vec<_>) = all.into_iter().filter(|(name, _)| name.scale != 0.0).unzip();
        Self { names: AdapterNames(names.into()), loaded: loaded.into() }
    }

    /// Whether there is no adapter.
    pub fn is_empty(&self) -> bool {
        self.names.0.is_empty()
    }
}

/// The adapter alone, at a scale of 1.
#[cfg(feature = "llama")]
impl From<&Adapter> for Adapters {
    fn from(adapter: &Adapter) -> Self {
        Self::none().with(adapter, 1.0)
    }
}

impl PartialEq for Adapters {
    fn eq(&self, other: &Self) -> bool {
        self.names == other.names
    }
}

impl fmt::Debug for Adapters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Adapters({})", self.names)
    }
}

/// Identifies the adapters that a cache was decoded under, without keeping their weights loaded. Sorted by fingerprint.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct AdapterNames(pub Arc<[AdapterName]>);

/// Identifies one adapter and its scale. The names of these fields are part of the format of saved sequences.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AdapterName {
    /// The adapter's file, which is used only in messages.
    pub file: String,
    pub fingerprint: String,
    pub scale: f32,
}

impl PartialEq for AdapterName {
    fn eq(&self, other: &Self) -> bool {
        (self.scale, &self.fingerprint) == (other.scale, &other.fingerprint)
    }
}

impl fmt::Display for AdapterNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each =
            self.0.iter().map(|name| format!("{} ({:.8}) at {}", name.file, name.fingerprint, name.scale));
        f.write_str(&each.reduce(|all, next| format!("{all} and {next}")).unwrap_or("no adapter".into()))
    }
}
