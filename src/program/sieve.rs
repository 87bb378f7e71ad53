//! The shape of a sieve, which finds a row's best tokens without sorting it.
//!
//! The best `k` tokens lie in the `k` groups that have the largest maxima, and those groups in the `k` best
//! groups of groups, and so on. So each level has only `k · fan` maxima to sort.

/// The most columns that a GPU sorts in one launch.
const SORT_WIDTH: usize = 1024;
/// The most members of a group. A GPU takes the maximum of a group on one thread.
pub(crate) const MAX_FAN: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sieve {
    /// The number of groups that each level keeps.
    pub keep: usize,
    /// The number of members in a group.
    pub fan: usize,
    /// The number of levels above the tokens. It is 0 if the row is narrow enough to sort directly.
    pub depth: usize,
}

impl Sieve {
    /// The shallowest sieve that finds the best `keep` of `width` tokens with narrow sorts alone.
    pub(crate) fn new(width: usize, keep: usize) -> Self {
        let fan = 1 << (SORT_WIDTH / keep).clamp(4, MAX_FAN).ilog2();
        let mut sieve = Self { keep, fan, depth: 0 };
        while width.div_ceil(sieve.span()) > SORT_WIDTH.max(keep * fan) {
            sieve.depth += 1;
        }
        sieve
    }

    /// The number of tokens under one group of the top level.
    pub(crate) fn span(self) -> usize {
        self.fan.pow(self.depth as u32)
    }
}
