//! What the shortlist form sends back for a row. The device packs it, and the kernel unpacks it.

use super::{MAX_FAN, Need, Op, Program, Sieve};
use crate::{Ranking, Token};

/// The most values that come back for a row: 8,000 bytes.
const MAX_VALUES: usize = 2000;
/// The groups of 16 tokens in a list.
pub(crate) const N_GROUPS: usize = 64;
/// The most groups in the list that a masked row has of the model's own logits.
const MAX_RAW_GROUPS: usize = 24;
/// The most tokens that the host may ask for by id, beyond those that the sieve does not cover.
const MAX_CHOSEN: usize = 384;

/// The parts of a shortlist, in the order in which they are packed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shortlist {
    pub n_tokens: usize,
    /// Picks the groups with the best logits that the row's mask allows.
    pub sieve: Sieve,
    /// The same without the mask, if rows may have one and also want the model's own ranking.
    pub raw_sieve: Option<Sieve>,
    /// The logits that the host asks for by id.
    pub n_gathered: usize,
    /// Whether the device sums the weights of the allowed tokens, at a temperature that the host gives.
    pub has_sum: bool,
    /// Whether it sums those of the model's own logits.
    pub has_raw_sum: bool,
    pub has_mask: bool,
}

/// What the host asks of one row's shortlist.
#[derive(Default)]
pub(crate) struct Request {
    /// The tokens to send whatever their logits, by rising id.
    pub gathered: Vec<Token>,
    /// No token that is not gathered has more noise.
    pub luck: f64,
    /// The mask that the device applies. It is empty if there is none.
    pub mask: Vec<u32>,
    /// Whether a further mask follows a cut, so that the device cannot apply it.
    pub is_masked_later: bool,
    /// The temperature of the sum.
    pub temperature: f64,
}

impl Request {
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
    /// Each level's picks, from the top down. Below the top, they count the members of those above.
    picks: &'a [f32],
}

impl Shortlist {
    /// `None` if whole rows are no longer than a shortlist.
    pub(crate) fn new(program: &Program) -> Option<Self> {
        let Program { n_tokens, readback, feedback, ops, .. } = program;
        if *n_tokens <= MAX_VALUES {
            return None;
        }
        // A third level would leave up to 4,095 tokens uncovered, so the widest rows sort more instead.
        let sieve = Sieve::new(*n_tokens, N_GROUPS);
        let sieve = Sieve { depth: sieve.depth.min(2), ..sieve };
        let has_mask = ops.iter().any(|op| matches!(op, Op::Mask(_)));
        let raw_top = readback.get_top(Ranking::Raw);
        // One group more than tokens, since the worst group only bounds the tokens outside the list.
        let raw_sieve =
            raw_top.filter(|_| has_mask).map(|n| Sieve { keep: (n + 1).clamp(2, MAX_RAW_GROUPS), ..sieve });

        // After a top-k that the list holds, every sum is over known tokens. A layout that starts with one
        // does without the device's sum, and rows that skip it make do with bounds.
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

    /// The tokens in whole groups of the top level. The sieves and the sums leave out the rest, which the
    /// host therefore asks for.
    pub(crate) fn n_covered(&self) -> usize {
        self.n_tokens - self.n_tokens % self.sieve.span()
    }

    /// The values that come back for a row.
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
            let (mut first, mut size) = (0, MAX_FAN);
            for level in (1..depth).rev() {
                let member = pick(level, place);
                (first, size, place) = (first + member % MAX_FAN * size, size * MAX_FAN, member / MAX_FAN);
            }
            (first + pick(0, place) * size, logits)
        })
    }
}
