//! The operations that a chain is made of.

use super::inputs::{Column, List, RowInputs};
use crate::graph::MAX_GATHER;

/// The input values with which ops leave a row unchanged. A list is neutral when it is empty.
pub(crate) mod neutral {
    /// More tokens than any vocabulary holds.
    pub const COUNT: f32 = (1 << 24) as f32;
    /// All of the probability.
    pub const MASS: f32 = 1.0;
    /// A distance below the best logit, or a surprise, that no token exceeds.
    pub const GAP: f32 = 1e30;
    pub const TEMPERATURE: f32 = 1.0;
    /// Top-n-sigma is off at 0.
    pub const SIGMAS: f32 = 0.0;
    /// A probability that no token reaches.
    pub const THRESHOLD: f32 = 2.0;
    /// A negative target, which turns adaptive-p off.
    pub const AIM: f32 = -1.0;
}

/// The device form clamps logits to ± this value, so that a sum of their squares stays finite.
pub(crate) const LIMIT: f32 = 1e15;
/// How many of the best tokens mirostat fits its Zipf law to.
pub(crate) const MIROSTAT_TOKENS: usize = 100;
/// The distance in probability at which adaptive-p's logit turns from a parabola to a line.
pub(crate) const ADAPTIVE_WIDTH: f32 = 0.3;
/// The slope of that line, in logits for each [`ADAPTIVE_WIDTH`] of distance.
pub(crate) const ADAPTIVE_SHARPNESS: f32 = 10.0;

/// One operation on a row's candidates, with the header columns of its inputs. The host forms of the samplers define
/// what each op does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    /// Changes the logits of up to `capacity` tokens.
    Edit {
        edits: List,
        capacity: usize,
    },
    /// Drops the tokens whose bit is clear.
    Mask(List),
    /// Top-k, where no row's `k` exceeds `capacity`.
    KeepBest {
        k: Column,
        capacity: usize,
    },
    /// Top-p.
    KeepMass(Column),
    /// Min-p, as the largest distance below the best logit.
    KeepWithin(Column),
    /// Divides the logits. 0 keeps only the best token.
    Temperature(Column),
    Typical(Column),
    TopNSigma(Column),
    /// XTC with this threshold. The host tosses XTC's coin, and writes a neutral threshold to skip the op.
    Xtc(Column),
    DynamicTemperature {
        low: Column,
        high: Column,
        exponent: Column,
    },
    /// Mirostat's cut, with the surprise `mu` in this column.
    Mirostat(Column),
    MirostatV2(Column),
    /// Adaptive-p's transform, with the target probability in this column.
    Adaptive(Column),
    /// Makes the draw random. The list holds the key of the noise.
    Noise(List),
    /// A sampler takes the candidates as tensors here, and adds nodes of its own.
    Tensors,
}

/// How much of a row an op must know, beyond the logits that it changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Nothing,
    /// The best few logits.
    Best,
    /// The best few logits, and the sum of all tokens' weights.
    Mass,
    /// Every logit that is still alive.
    All,
}

impl Op {
    pub(crate) fn need(self) -> Need {
        match self {
            Self::Edit { .. } | Self::Mask(_) | Self::Temperature(_) | Self::Noise(_) => Need::Nothing,
            Self::KeepBest { .. } | Self::KeepWithin(_) => Need::Best,
            Self::KeepMass(_) | Self::Xtc(_) | Self::MirostatV2(_) => Need::Mass,
            Self::Typical(_) | Self::TopNSigma(_) | Self::DynamicTemperature { .. } => Need::All,
            Self::Mirostat(_) | Self::Adaptive(_) | Self::Tensors => Need::All,
        }
    }

    /// Whether the device form has to sort the candidates for this op.
    pub(crate) fn sorts(self) -> bool {
        matches!(
            self,
            Self::KeepBest { .. } | Self::KeepMass(_) | Self::Typical(_) | Self::Xtc(_) | Self::Mirostat(_)
        )
    }

    /// The most tokens that the op leaves in any row, if that is few enough for a GPU to gather into a narrow tensor.
    pub(crate) fn window(self) -> Option<usize> {
        match self {
            Self::KeepBest { capacity, .. } if capacity <= MAX_GATHER => Some(capacity.max(1)),
            _ => None,
        }
    }

    /// What the op divides this row's logits by, if that is all it does.
    pub(crate) fn temperature(self, row: RowInputs<'_>) -> Option<f32> {
        match self {
            Self::Temperature(t) => Some(row[t]),
            Self::DynamicTemperature { low, high, .. } if row[low] >= row[high] => Some(row[low]),
            _ => None,
        }
    }

    /// Whether the op is a temperature that keeps only the best token of this row.
    pub(crate) fn is_greedy(self, row: RowInputs<'_>) -> bool {
        self.temperature(row).is_some_and(|t| t <= 0.0)
    }

    /// As [`need`](Self::need), but for one row, where the op may amount to a fixed or a greedy temperature.
    #[cfg(feature = "llama")]
    pub(crate) fn need_in(self, row: RowInputs<'_>) -> Need {
        match self.temperature(row) {
            Some(t) if t > 0.0 => Need::Nothing,
            Some(_) => Need::Best,
            None => self.need(),
        }
    }

    /// Whether the op leaves this row as it is.
    #[inline]
    pub(crate) fn is_neutral(self, row: RowInputs<'_>) -> bool {
        match self {
            Self::Edit { edits: list, .. } | Self::Mask(list) | Self::Noise(list) => row.is_empty(list),
            Self::KeepBest { k, .. } => row[k] as usize >= row.n_tokens,
            Self::KeepMass(p) | Self::Typical(p) => row[p] >= neutral::MASS,
            Self::KeepWithin(gap) | Self::Mirostat(gap) | Self::MirostatV2(gap) => row[gap] >= neutral::GAP,
            Self::Temperature(t) => row[t] == neutral::TEMPERATURE,
            Self::TopNSigma(n) => row[n] <= neutral::SIGMAS,
            Self::Xtc(threshold) => row[threshold] >= neutral::THRESHOLD,
            Self::DynamicTemperature { low, high, .. } => [row[low], row[high]] == [neutral::TEMPERATURE; 2],
            Self::Adaptive(aim) => row[aim] <= neutral::AIM,
            Self::Tensors => false,
        }
    }
}
