//! Gumbel noise as a pure function of (seed, stream, position, token id).
//!
//! ggml has no random or integer op, so a token's uniform is a sum modulo 2²³, which is exact in
//! F32, of three 23-bit terms: an entry of a fixed [`table`], a shift for the token's lane
//! (`id % BLOCK`) and a shift for its block (`id / BLOCK`). The lane adds 23 low bits, so that a
//! long tail is drawn at its true rate. A device holds the table, and needs only the shifts.
//!
//! The map from seed to token is a public promise: nothing here may ever change its values.

/// Consecutive token ids that share a shift and a table row.
pub(crate) const BLOCK: usize = 256;
/// Rows of the table, each of [`BLOCK`] values.
pub(crate) const TABLE_ROWS: usize = 512;
/// The modulus of every shift and table value.
pub(crate) const MODULUS: u32 = 1 << 23;

/// SplitMix64's increment, which is 2⁶⁴ over the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser, a bijection.
#[inline(always)]
const fn mix(z: u64) -> u64 {
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The seed of all the random numbers for one purpose at one position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub u64);

impl Key {
    /// `purpose` gives independent keys to different uses of randomness at one position. The draw uses 0.
    pub(crate) fn new(seed: u64, stream: u32, position: usize, purpose: u32) -> Self {
        let words = [seed, (u64::from(purpose) << 32) | u64::from(stream), position as u64];
        Self(words.into_iter().fold(0, |state, word| mix(mix(state).wrapping_add(GOLDEN) ^ word)))
    }

    /// The key's `counter`-th random word. Word 0 is for [`uniform`](Self::uniform), the next [`BLOCK`] words are for
    /// the lanes, and the rest for the blocks.
    #[inline(always)]
    fn word(self, counter: usize) -> u64 {
        mix(self.0.wrapping_add(GOLDEN.wrapping_mul(counter as u64 + 1)))
    }

    /// A uniform value in `[0, 1)`, for a sampler that tosses a coin.
    pub(crate) fn uniform(self) -> f64 {
        (self.word(0) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// The shift and the low bits of the ids with `id % BLOCK == j`.
    #[inline(always)]
    pub(crate) fn lane(self, j: usize) -> (u32, u32) {
        let word = self.word(1 + j);
        ((word >> 41) as u32, word as u32 % MODULUS)
    }

    /// The shift and the table row of the ids with `id / BLOCK == b`.
    #[inline(always)]
    pub(crate) fn block(self, b: usize) -> (u32, u32) {
        let word = self.word(1 + BLOCK + b);
        ((word >> 41) as u32, word as u32 % TABLE_ROWS as u32)
    }

    /// The high 23 bits of a token's uniform.
    #[inline]
    pub(crate) fn high_bits(self, id: u32) -> u32 {
        let (b, j) = (id as usize / BLOCK, id as usize % BLOCK);
        let (shift, row) = self.block(b);
        (table_value(row as usize * BLOCK + j) + self.lane(j).0 + shift) % MODULUS
    }

    /// The noise of a token. The draw is the largest `logit + gumbel`, ties to the lowest id.
    pub(crate) fn gumbel(self, id: u32) -> f64 {
        gumbel(self.high_bits(id), self.lane(id as usize % BLOCK).1)
    }
}

/// The Gumbel variate of a uniform that is given as its high and low 23 bits. Small uniforms give the largest noise, so
/// that winners fall where floats are most precise.
pub(crate) fn gumbel(high: u32, low: u32) -> f64 {
    let modulus = f64::from(MODULUS);
    let u = (f64::from(high) + (f64::from(low) + 0.5) / modulus) / modulus;
    -(-(-u.min(1.0 - 0.5 / modulus)).ln_1p()).ln()
}

/// `TABLE_ROWS * BLOCK` fixed 23-bit values, row by row.
pub(crate) fn table() -> Vec<u32> {
    (0..TABLE_ROWS * BLOCK).map(table_value).collect()
}

/// One value of the [`table`]. Computing it takes less time than a cache miss.
#[inline(always)]
fn table_value(index: usize) -> u32 {
    (Key(u64::from_be_bytes(*b"gumbel23")).word(index) >> 41) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values come from a separate implementation, in Python.
    #[test]
    fn the_noise_never_changes() {
        let key = Key::new(42, 1, 7, 0);
        assert_eq!(key, Key(0xa37b86628217198f));
        assert_eq!(key.lane(3), (898402, 5390178));
        assert_eq!(key.block(600), (6885121, 48));
        assert_eq!(key.uniform(), 0.09941261112398836);
        assert_eq!(table().iter().map(|&t| u64::from(t)).sum::<u64>(), 549580802413);
        assert!((key.gumbel(151_935) - 0.2553113690944156).abs() < 1e-12);
    }

    #[test]
    fn every_part_of_the_key_matters() {
        let keys: std::collections::HashSet<u64> = (0..4096u32)
            .map(|i| Key::new(u64::from(i & 7), (i >> 3) & 7, (i as usize >> 6) & 7, i >> 9).0)
            .collect();
        assert_eq!(keys.len(), 4096);
    }

    #[test]
    fn the_end_points_are_finite_and_less_than_50_apart() {
        let (largest, smallest) = (gumbel(0, 0), gumbel(MODULUS - 1, MODULUS - 1));
        assert!((largest - 47.0 * 2f64.ln()).abs() < 1e-9);
        assert!((smallest + (24.0 * 2f64.ln()).ln()).abs() < 1e-9);
    }

    /// The four corners share two lane shifts and two block shifts, the least independent case.
    #[test]
    fn tokens_that_share_shifts_win_at_their_rates() {
        let (ids, probs) = ([0, 1, 256, 257], [0.4f64, 0.3, 0.2, 0.1]);
        let mut wins = [0.0; 4];
        for seed in 0..100_000 {
            let score = |i: &usize| probs[*i].ln() + Key::new(seed, 0, 0, 0).gumbel(ids[*i]);
            wins[(0..4).max_by(|a, b| score(a).total_cmp(&score(b))).unwrap()] += 1.0;
        }
        let chi_square: f64 = wins.iter().zip(probs).map(|(n, p)| (n - 1e5 * p).powi(2) / (1e5 * p)).sum();
        assert!(chi_square < 16.27, "{wins:?}");
    }
}
