//! Bounds on a number of characters, items or properties.

use std::fmt;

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

    pub(super) fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub(super) fn is_empty(self) -> bool {
        self.max.is_some_and(|max| max < self.min)
    }

    pub(super) fn contains(self, n: usize) -> bool {
        !self.and(Self::exactly(n)).is_empty()
    }

    /// What may follow the first `n`, unless `n` is too many.
    pub(super) fn after(self, n: usize) -> Option<Self> {
        let max = self.max.map_or(Some(None), |max| max.checked_sub(n).map(Some))?;
        Some(Self { min: self.min.saturating_sub(n), max })
    }

    /// This many of `item`, in Lark, which has no `{0,0}`.
    pub(super) fn of(self, item: impl fmt::Display) -> String {
        if self.max == Some(0) { "\"\"".to_owned() } else { format!("{item}{self}") }
    }
}

/// As in a regular expression.
impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.max {
            Some(max) => write!(f, "{{{},{max}}}", self.min),
            None => write!(f, "{{{},}}", self.min),
        }
    }
}
