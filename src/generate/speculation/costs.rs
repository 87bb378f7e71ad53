//! How long a target pass takes at each batch width.

use std::collections::BTreeMap;

/// A width that goes unused for this many passes is forgotten, so that one slow measurement does not bar it for good.
const LIFETIME: u64 = 256;
/// For a width that has not been measured, each extra token is guessed to cost this share of a token in the nearest
/// narrower pass. The guess is low, so that new widths get tried.
const UNTRIED_SLOPE: f64 = 0.15;
/// In an unmeasured pass of whole tiles, a token is guessed to cost at most this share of a token in the narrowest
/// pass.
const TILE_SHARE: f64 = 0.6;
/// The narrowest pass with drafts that is likely to pay on a CPU. It may be tried without trying those below it first.
const FIRST_TILE: usize = 4;
/// The exponent that damps each update of the slowdown, so that a single odd pass moves it little.
const SLOWDOWN_DAMPING: f64 = 0.25;

/// The recent measurements at one width.
#[derive(Debug, Default)]
struct Timings {
    /// The last three times in seconds, each divided by the slowdown when it was measured.
    times: Vec<f64>,
    /// The clock at the last measurement.
    last_used: u64,
}

impl Timings {
    /// The median of three times, or the least of fewer, since noise only ever adds time.
    fn time(&self) -> f64 {
        match self.times[..] {
            [a, b, c] => a.min(b).max(a.max(b).min(c)),
            _ => self.times.iter().copied().fold(f64::INFINITY, f64::min),
        }
    }
}

/// The measured time of a pass at each width.
///
/// It is a table and not a fitted line, because matrix kernels work in tiles: a wider pass can even be faster.
#[derive(Debug)]
pub(super) struct PassTimes {
    widths: BTreeMap<usize, Timings>,
    /// A factor on all times, for what slows every width alike, such as a growing cache or a busy machine.
    slowdown: f64,
    /// The most time that a token adds between two neighbouring measured widths, divided by the slowdown.
    steepest_slope: f64,
    /// The number of passes recorded.
    clock: u64,
}

impl Default for PassTimes {
    fn default() -> Self {
        Self { widths: BTreeMap::new(), slowdown: 1.0, steepest_slope: 0.0, clock: 0 }
    }
}

impl PassTimes {
    pub(super) fn record(&mut self, width: usize, seconds: f64) {
        let seconds = seconds.max(1e-9);
        self.clock += 1;
        let entry = self.widths.entry(width).or_default();
        if entry.times.len() == 3 {
            self.slowdown *=
                (seconds / (self.slowdown * entry.time())).clamp(0.5, 2.0).powf(SLOWDOWN_DAMPING);
            entry.times.remove(0);
        }
        entry.times.push(seconds / self.slowdown);
        entry.last_used = self.clock;
        self.widths.retain(|_, width| self.clock - width.last_used < LIFETIME);
        let measured = || self.widths.keys().filter_map(|&width| Some((width as f64, self.measured(width)?)));
        let slopes = measured().zip(measured().skip(1)).map(|(a, b)| (b.1 - a.1) / (b.0 - a.0));
        self.steepest_slope = slopes.fold(0.0, f64::max) / self.slowdown;
    }

    /// The seconds of a pass at `width`, if that has been measured at least twice.
    pub(super) fn measured(&self, width: usize) -> Option<f64> {
        self.widths
            .get(&width)
            .filter(|width| width.times.len() >= 2)
            .map(|width| self.slowdown * width.time())
    }

    /// The seconds of a pass at `width`, as measured or as guessed from the nearest narrower measurement.
    ///
    /// `None` if `width` exceeds both [`FIRST_TILE`] and twice that narrower width. This bounds what trying a new width
    /// can lose.
    ///
    /// The guess is hopeful at a power of two, which fills whole tiles. At other widths it uses the steepest slope that
    /// has been seen, since a partial tile can take another whole pass over the weights.
    pub(super) fn estimate(&self, width: usize) -> Option<f64> {
        let (below, seconds) =
            self.widths.range(..=width).rev().find_map(|(&w, _)| Some((w, self.measured(w)?)))?;
        if width == below {
            return Some(seconds);
        }
        if width > FIRST_TILE.max(2 * below) {
            return None;
        }
        let hopeful = seconds * UNTRIED_SLOPE / below as f64;
        let guess = |slope: f64| seconds + slope * (width - below) as f64;
        if !width.is_power_of_two() {
            return Some(guess(hopeful.max(self.slowdown * self.steepest_slope)));
        }
        let narrowest = self.widths.keys().find_map(|&w| Some(self.measured(w)? / w as f64))?;
        Some(guess(hopeful).min(TILE_SHARE * narrowest * width as f64))
    }
}
