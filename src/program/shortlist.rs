//! The format of a shortlist, which is what the shortlist form sends back for a row.
//!
//! A shortlist holds the groups of 16 consecutive tokens with the largest maxima, the logits of some tokens that the
//! host asked for by id, and sums of softmax weights. The device packs it, and the kernel unpacks it.

use super::{MAX_FAN, Need, Op, Program, Sieve};
use crate::{Ranking, Token};

/// The most values that come back for a row: 8,000 bytes.
const MAX_VALUES: usize = 2000;
/// The number of groups of 16 tokens in the main list.
pub(crate) const N_GROUPS: usize = 64;
/// The most groups in the second list, which ranks the model's own logits for rows that have a mask.
const MAX_RAW_GROUPS: usize = 24;
/// The most tokens that the host may ask for by id, beyond those that the sieve does not cover.
const MAX_CHOSEN: usize = 384;

/// The parts of a shortlist, in the order in which they are packed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shortlist {
    pub n_tokens: usize,
    /// Picks the groups with the best logits that the row's mask allows.
    pub sieve: Sieve,
    /// A sieve that ignores the mask. It is there if rows may have a mask and also want the model's own ranking.
    pub raw_sieve: Option<Sieve>,
    /// The number of logits that the host may ask for by id.
    pub n_gathered: usize,
    /// Whether the device sums the weights of the allowed tokens, at a temperature that the host gives.
    pub has_sum: bool,
    /// Whether the device also sums the weights of the model's own logits.
    pub has_raw_sum: bool,
    pub has_mask: bool,
}

/// What the host asks of one row's shortlist.
#[derive(Default)]
pub(crate) struct ShortlistRequest {
    /// The tokens to send whatever their logits, by rising id.
    pub gathered: Vec<Token>,
    /// An upper bound on the noise of every token that is not gathered.
    pub luck: f64,
    /// The mask that the device applies. It is empty if there is none.
    pub mask: Vec<u32>,
    /// Whether a further mask follows a cut, so that the device cannot apply it.
    pub is_masked_later: bool,
    /// The temperature at which the device sums the weights.
    pub temperature: f64,
}

impl ShortlistRequest {
    pub(crate) fn mask(&self) -> Option<&[u32]> {
        (!self.mask.is_empty()).then_some(&self.mask)
    }
}

/// One row's shortlist, as it came back.
pub(crate) struct Packed<'a> {
    pub list: Groups<'a>,
    pub raw_list: Option<Groups<'a>>,
    pub gathered: &'a [f32],
    pub sum: Option<f32>,
    pub raw_sum: Option<f32>,
}

/// The groups that a sieve has picked.
#[derive(Clone, Copy)]
pub(crate) struct Groups<'a> {
    sieve: Sieve,
    logits: &'a [f32],
    /// The indices that each level picked, from the top down. Below the top, they index the members of the groups that
    /// the level above picked.
    picks: &'a [f32],
}

impl Shortlist {
    /// Lays out the shortlist of a program. Returns `None` if a whole row is no longer than a shortlist.
    pub(crate) fn new(program: &Program) -> Option<Self> {
        let Program { n_tokens, readback, feedback, ops, .. } = program;
        if *n_tokens <= MAX_VALUES {
            return None;
        }
        // A third level would leave up to 4,095 tokens uncovered, so very wide rows get a wider top sort instead.
        let sieve = Sieve::new(*n_tokens, N_GROUPS);
        let sieve = Sieve { depth: sieve.depth.min(2), ..sieve };
        let has_mask = ops.iter().any(|op| matches!(op, Op::Mask(_)));
        let raw_top = readback.get_top(Ranking::Raw);
        // One group more than tokens, since the worst group only bounds the tokens outside the list.
        let raw_sieve =
            raw_top.filter(|_| has_mask).map(|n| Sieve { keep: (n + 1).clamp(2, MAX_RAW_GROUPS), ..sieve });

        // After a top-k that fits in the list, every sum is over known tokens. So a layout whose first cut is a top-k
        // needs no sum from the device, and rows that skip the top-k rely on bounds.
        let first_cut = ops.iter().find(|op| op.need() > Need::Nothing);
        let reports_logprobs = *feedback
            || [Ranking::Final, Ranking::Drawn].iter().any(|&ranking| readback.get_top(ranking).is_some());
        let needs_mass = reports_logprobs || ops.iter().any(|op| op.need() == Need::Mass);
        let has_sum = needs_mass && !matches!(first_cut, Some(Op::KeepBest { .. }));

        let has_raw_sum = raw_top.is_some();
        let shortlist =
            Self { n_tokens: *n_tokens, sieve, raw_sieve, n_gathered: 0, has_sum, has_raw_sum, has_mask };
        let edits = ops.iter().map(|op| if let Op::Edit { capacity, .. } = op { *capacity } else { 0 });
        let n_chosen = if program.has_noise() { MAX_CHOSEN } else { edits.sum::<usize>().min(MAX_CHOSEN) };
        let n_gathered = (n_tokens - shortlist.n_covered() + n_chosen).min(MAX_VALUES - shortlist.width());
        Some(Self { n_gathered, ..shortlist })
    }

    /// The number of tokens that lie in whole groups of the sieve's top level. The sieves and the sums leave out the
    /// tokens beyond them, so the host asks for those by id.
    pub(crate) fn n_covered(&self) -> usize {
        self.n_tokens - self.n_tokens % self.sieve.span()
    }

    /// The number of values that come back for a row.
    pub(crate) fn width(&self) -> usize {
        let lists =
            [self.sieve].into_iter().chain(self.raw_sieve).map(|sieve| sieve.keep * (MAX_FAN + sieve.depth));
        lists.sum::<usize>() + self.n_gathered + usize::from(self.has_sum) + usize::from(self.has_raw_sum)
    }

    pub(crate) fn unpack<'a>(&self, mut row: &'a [f32]) -> Packed<'a> {
        let mut take = |n| row.split_off(..n).expect("a row has every part");
        let logits = take(self.sieve.keep * MAX_FAN);
        let raw_logits = self.raw_sieve.map(|sieve| (sieve, take(sieve.keep * MAX_FAN)));
        let gathered = take(self.n_gathered);
        let [sum, raw_sum] = [self.has_sum, self.has_raw_sum].map(|has| has.then(|| take(1)[0]));
        let mut groups =
            |(sieve, logits): (Sieve, _)| Groups { sieve, logits, picks: take(sieve.keep * sieve.depth) };
        Packed {
            list: groups((self.sieve, logits)),
            raw_list: raw_logits.map(groups),
            gathered,
            sum,
            raw_sum,
        }
    }
}

impl<'a> Groups<'a> {
    /// The id of each group's first token, and the group's logits.
    pub(crate) fn iter(self) -> impl Iterator<Item = (usize, &'a [f32; MAX_FAN])> {
        let Sieve { keep, depth, .. } = self.sieve;
        let pick = move |level: usize, place: usize| self.picks[level * keep + place % keep] as u32 as usize;
        self.logits.as_chunks().0.iter().enumerate().map(move |(mut place, logits)| {
            // Follows the picks up from the lowest level, and adds the group's offset within each parent.
            let (mut first, mut size) = (0, MAX_FAN);
            for level in (1..depth).rev() {
                let member = pick(level, place);
                (first, size, place) = (first + member % MAX_FAN * size, size * MAX_FAN, member / MAX_FAN);
            }
            (first + pick(0, place) * size, logits)
        })
    }
}
