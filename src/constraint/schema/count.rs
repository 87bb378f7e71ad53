//! Bounds on a number of characters, items or properties.

use std::fmt;

/// An inclusive range of counts. A `max` of `None` means that there is no upper bound.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Count {
    pub min: usize,
    pub max: Option<usize>,
}

impl Count {
    /// The largest count that Lark can state. No context holds that much text.
    pub(super) const LIMIT: usize = i32::MAX as usize - 1;

    pub(super) fn exactly(n: usize) -> Self {
        Self { min: n, max: Some(n) }
    }

    /// The bounds of a repetition in a parsed regular expression.
    pub(super) fn from_repetition(min: u32, max: Option<u32>) -> Self {
        Self { min: min as usize, max: max.map(|max| max as usize) }
    }

    /// The counts that are in both ranges.
    pub(super) fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub(super) fn is_empty(self) -> bool {
        self.max.is_some_and(|max| max < self.min)
    }

    pub(super) fn contains(self, n: usize) -> bool {
        !self.and(Self::exactly(n)).is_empty()
    }

    /// The bounds on how many more may follow the first `n`. `None` if `n` is already too many.
    pub(super) fn after(self, n: usize) -> Option<Self> {
        let max = match self.max {
            Some(max) => Some(max.checked_sub(n)?),
            None => None,
        };
        Some(Self { min: self.min.saturating_sub(n), max })
    }

    /// Lark for this many repetitions of `item`. Lark has no `{0,0}`, so that becomes an empty string.
    pub(super) fn of(self, item: impl fmt::Display) -> String {
        if self.max == Some(0) { "\"\"".to_owned() } else { format!("{item}{self}") }
    }
}

/// Writes `{min,max}`, as in a regular expression.
impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.max {
            Some(max) => write!(f, "{{{},{max}}}", self.min),
            None => write!(f, "{{{},}}", self.min),
        }
    }
}
