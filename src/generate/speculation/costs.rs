//! How long a target pass takes at each batch width.

use std::collections::BTreeMap;

/// Passes after which an unused width is measured afresh, so one slow moment does not bar it for good.
const LIFETIME: u64 = 256;
/// The guess at what a token adds to a pass of one token. It is low, so that new widths get tried.
const UNTRIED_SLOPE: f64 = 0.15;
/// The most that a token of an untried whole tile is guessed to cost, against one of the narrowest pass.
const TILE_SHARE: f64 = 0.6;
/// The narrowest pass that is likely to pay on a CPU, so a trial need not go through those below it.
const FIRST_TILE: usize = 4;

#[derive(Debug, Default)]
struct Width {
    /// The last three times, divided by the pace at their moment.
    times: Vec<f64>,
    last_used: u64,
}

impl Width {
    /// The lower median: noise only ever adds time.
    fn time(&self) -> f64 {
        match self.times[..] {
            [a, b, c] => a.min(b).max(a.max(b).min(c)),
            _ => self.times.iter().copied().fold(f64::INFINITY, f64::min),
        }
    }
}

/// A table, because the cost of width is neither linear nor even monotone: matrix kernels work in tiles.
#[derive(Debug)]
pub(super) struct Costs {
    widths: BTreeMap<usize, Width>,
    /// What slows all widths alike: a growing cache, a busy machine.
    pace: f64,
    /// The most that a token adds, from one measured width to the next, before the pace.
    steepest: f64,
    clock: u64,
}

impl Default for Costs {
    fn default() -> Self {
        Self { widths: BTreeMap::new(), pace: 1.0, steepest: 0.0, clock: 0 }
    }
}

impl Costs {
    pub(super) fn record(&mut self, width: usize, seconds: f64) {
        let seconds = seconds.max(1e-9);
        self.clock += 1;
        let entry = self.widths.entry(width).or_default();
        if entry.times.len() == 3 {
            self.pace *= (seconds / (self.pace * entry.time())).clamp(0.5, 2.0).powf(0.25);
            entry.times.remove(0);
        }
        entry.times.push(seconds / self.pace);
        entry.last_used = self.clock;
        self.widths.retain(|_, width| self.clock - width.last_used < LIFETIME);
        let measured = || self.widths.keys().filter_map(|&width| Some((width as f64, self.measured(width)?)));
        let slopes = measured().zip(measured().skip(1)).map(|(a, b)| (b.1 - a.1) / (b.0 - a.0));
        self.steepest = slopes.fold(0.0, f64::max) / self.pace;
    }

    /// Seconds at `width`, once it has been measured twice.
    pub(super) fn measured(&self, width: usize) -> Option<f64> {
        self.widths.get(&width).filter(|width| width.times.len() >= 2).map(|width| self.pace * width.time())
    }

    /// Seconds at `width`, or a guess from a narrower one. There is none beyond the first tile or
    /// twice the width that has been measured, which bounds what a trial can lose.
    ///
    /// The guess is hopeful at a power of two, which fills whole tiles. Elsewhere each token is taken to
    /// add the most that one has been seen to, since a partial tile can take a whole pass over the weights.
    pub(super) fn estimate(&self, width: usize) -> Option<f64> {
        let (below, seconds) =
            self.widths.range(..=width).rev().find_map(|(&w, _)| Some((w, self.measured(w)?)))?;
        let hopeful = seconds * UNTRIED_SLOPE / below as f64;
        let guess = |slope: f64| seconds + slope * (width - below) as f64;
        if width == below || width > FIRST_TILE.max(2 * below) {
            return (width == below).then_some(seconds);
        }
        if !width.is_power_of_two() {
            return Some(guess(hopeful.max(self.pace * self.steepest)));
        }
        let narrowest = self.widths.keys().find_map(|&w| Some(self.measured(w)? / w as f64))?;
        Some(guess(hopeful).min(TILE_SHARE * narrowest * width as f64))
    }
}
