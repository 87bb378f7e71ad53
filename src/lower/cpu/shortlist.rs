//! The source that knows a row from its shortlist, and reads the whole row from the device if that is not enough.

use super::block::DEAD;
use super::kernel::{self, Report};
use super::source::{Known, Source};
use super::unseen::{Mass, Unseen};
use super::{BLOCK, Workspace, scan};
use crate::program::inputs::{RowInputs, Wants, allows};
use crate::program::{Groups, LIMIT, MAX_FAN, Op, Packed, Shortlist, ShortlistRequest};
use crate::{Error, Result, Token};

/// The relative error that is allowed for in a device's sum. It covers the exponentials and two levels of F32
/// additions.
const SUM_ERROR: f64 = 1e-5;
/// The further relative error for each nat between the sum and 1, which comes from rounding the exponents.
const ERROR_PER_NAT: f64 = 4e-7;
/// An upper bound on a weight that a device's exponential flushes to 0.
const FLUSHED_WEIGHT: f64 = 1e-37;
/// Stands for the key of a masked token, which is below every other.
const MASKED: f32 = f32::MIN;

/// The host's half of the shortlist form, with memory that every row reuses.
pub(crate) struct Finisher {
    workspace: Workspace,
    listings: Listings,
    logits: Vec<f32>,
    maxima: Vec<f32>,
}

/// A row's shortlist, with what was asked of it.
pub(crate) struct Reply<'a> {
    pub shortlist: &'a Shortlist,
    pub request: &'a ShortlistRequest,
    pub packed: Packed<'a>,
}

impl Finisher {
    pub(crate) fn new(n_tokens: usize) -> Self {
        let (logits, maxima) = (vec![0.0; n_tokens], vec![0.0; n_tokens.div_ceil(BLOCK)]);
        Self { workspace: Workspace::new(n_tokens), listings: Default::default(), logits, maxima }
    }

    /// Runs the kernel on a row. It calls `read` for all of the row's logits if there is no reply, or if the reply
    /// cannot prove the result.
    pub(crate) fn finish(
        &mut self,
        ops: &[Op],
        inputs: RowInputs<'_>,
        reply: Option<Reply<'_>>,
        read: impl FnMut(&mut [f32]) -> Result<()>,
        report: &mut Report<'_>,
    ) -> Result<()> {
        let Self { workspace, listings, logits, maxima } = self;
        if let Some(reply) = &reply {
            reply.list(listings, inputs.wants().contains(Wants::RAW));
        }
        let mut source = Shortlisted { listings: Some(listings), logits, maxima, read };
        if reply.is_none() {
            source.reveal()?;
        }
        kernel::draw(ops, inputs, &mut source, workspace, report)
    }
}

struct Shortlisted<'a, F> {
    /// `None` once the row has been read.
    listings: Option<&'a Listings>,
    logits: &'a mut [f32],
    maxima: &'a mut [f32],
    read: F,
}

impl<F> Shortlisted<'_, F> {
    fn known(&self, listing: fn(&Listings) -> &Listing) -> Known<'_> {
        match self.listings.map(listing) {
            Some(Listing { ids, logits, unseen, .. }) => {
                Known::Listed { n_tokens: self.logits.len(), ids, logits, unseen: *unseen }
            }
            None => Known::Whole { logits: self.logits, maxima: self.maxima },
        }
    }
}

impl<F: FnMut(&mut [f32]) -> Result<()>> Source for Shortlisted<'_, F> {
    type Error = Error;

    fn input(&self) -> Known<'_> {
        self.known(|listings| &listings.input)
    }

    fn raw(&self) -> Known<'_> {
        self.known(|listings| &listings.raw)
    }

    fn raw_logit(&self, token: Token) -> f32 {
        match self.input() {
            Known::Listed { ids, logits, .. } => {
                ids.binary_search(&token).map_or(DEAD, |place| logits[place])
            }
            Known::Whole { logits, .. } => logits[token as usize],
        }
    }

    fn reveal(&mut self) -> Result<()> {
        (self.read)(self.logits)?;
        scan(self.logits, self.maxima);
        self.listings = None;
        Ok(())
    }
}

#[derive(Default)]
struct Listings {
    /// The listing of the tokens that the row's mask allows.
    input: Listing,
    /// The listing that ignores the mask. It is filled only for a row that wants the model's own ranking.
    raw: Listing,
}

/// The known tokens of a row, by rising id, and the bounds on all others.
#[derive(Default)]
struct Listing {
    ids: Vec<Token>,
    logits: Vec<f32>,
    unseen: Option<Unseen>,
    /// Scratch space for sorting the tokens.
    unsorted: Vec<(Token, f32)>,
}

/// A list, and the mask under which the device picked it.
#[derive(Clone, Copy)]
struct Picked<'a> {
    groups: Groups<'a>,
    mask: Option<&'a [u32]>,
}

impl Picked<'_> {
    fn allows(self, id: usize) -> bool {
        self.mask.is_none_or(|mask| allows(mask, id as Token))
    }

    /// A bit for each allowed token of the group that starts at `first`.
    fn allowed(self, first: usize) -> u16 {
        self.mask
            .map_or(u16::MAX, |mask| mask.get(first / 32).map_or(0, |word| (word >> (first % 32)) as u16))
    }

    /// The largest key in each group, as the device computed it. It is `None` for a group with a NaN, which a backend
    /// may clamp to either limit, or ignore in a maximum.
    fn maxima(self) -> impl Iterator<Item = Option<f32>> {
        self.groups.iter().map(move |(first, logits)| {
            let allowed = self.allowed(first);
            let is_allowed = |lane: usize| allowed >> lane & 1 == 1;
            // Nearly every group has no masked token, and then this is a few vector instructions.
            let keys: [f32; MAX_FAN] = match allowed {
                u16::MAX => *logits,
                _ => std::array::from_fn(|lane| if is_allowed(lane) { logits[lane] } else { DEAD }),
            };
            let has_nan = keys.iter().fold(false, |any, key| any | key.is_nan());
            let larger = |a: f32, b: f32| if a > b { a } else { b };
            let quarters: [f32; 4] = std::array::from_fn(|i| {
                larger(larger(keys[i], keys[i + 4]), larger(keys[i + 8], keys[i + 12]))
            });
            let best = quarters.into_iter().fold(DEAD, larger).clamp(-LIMIT, LIMIT);
            (!has_nan).then_some(if allowed == 0 { MASKED } else { best })
        })
    }

    /// An upper bound on the allowed logits outside the list, or -inf if there are none. A larger logit's group would
    /// have displaced the worst group in the list.
    fn ceiling(self) -> f32 {
        match self.maxima().flatten().fold(LIMIT, f32::min) {
            LIMIT => f32::INFINITY,
            MASKED => DEAD,
            // A GPU compares denormals as 0.
            least if !least.is_normal() => f32::MIN_POSITIVE,
            least => least,
        }
    }

    /// The key that the device subtracted before it summed, unless a limit or a NaN has spoilt the sums.
    fn reference(self) -> Option<f32> {
        let best = self.maxima().try_fold(MASKED, |best, maximum| Some(best.max(maximum?)))?;
        (best.abs() < LIMIT / 2.0).then_some(best)
    }
}

/// The device's sum of `exp((logit - reference) / temperature)` over the tokens that its sieve covers.
#[derive(Clone, Copy)]
struct DeviceSum {
    reference: f32,
    temperature: f64,
    total: f32,
}

impl Reply<'_> {
    /// Decodes the shortlist into the listings that the kernel reads.
    fn list(&self, Listings { input, raw }: &mut Listings, wants_raw: bool) {
        let Self { request, packed, .. } = self;
        let list = Picked { groups: packed.list, mask: request.mask() };
        let raw_list = packed.raw_list.map(|groups| Picked { groups, mask: None });
        let reference = packed.sum.or(packed.raw_sum).and_then(|_| raw_list.unwrap_or(list).reference());
        let device_sum = |total: Option<f32>, temperature| {
            Some(DeviceSum { reference: reference?, temperature, total: total? })
        };

        self.fill(input, list, device_sum(packed.sum, request.temperature));
        if let Some(unseen) = input.unseen.as_mut().filter(|_| request.is_masked_later) {
            unseen.thin();
        }
        if wants_raw {
            // If the row has no mask, the main list is of the model's own logits too, and it is the longer one.
            let list = raw_list.filter(|_| list.mask.is_some()).unwrap_or(list);
            self.fill(raw, list, device_sum(packed.raw_sum, 1.0));
        }
    }

    /// Fills a listing from one list, the gathered logits, and the device's sum if there is one.
    fn fill(&self, listing: &mut Listing, list: Picked<'_>, sum: Option<DeviceSum>) {
        let Listing { ids, logits, unseen, unsorted } = listing;
        let (ceiling, n_covered) = (list.ceiling(), self.shortlist.n_covered());
        unsorted.clear();
        for (first, group) in list.groups.iter().filter(|&(first, _)| first < n_covered) {
            let above = group.iter().rev().fold(0, |bits, &logit| bits << 1 | u16::from(logit > ceiling));
            let mut lanes = above & list.allowed(first);
            while lanes != 0 {
                let lane = lanes.trailing_zeros() as usize;
                unsorted.push(((first + lane) as Token, group[lane]));
                lanes &= lanes - 1;
            }
        }
        // A masked token that was asked for is listed as dead, so that an edit of it is known to have no effect.
        let gathered = self.request.gathered.iter().zip(self.packed.gathered);
        unsorted
            .extend(gathered.map(|(&id, &logit)| (id, if list.allows(id as usize) { logit } else { DEAD })));
        // The stable sort is the faster one here, because the gathered ids are already in order.
        unsorted.sort_by_key(|&(id, _)| id);
        unsorted.dedup_by_key(|&mut (id, _)| id);
        ids.clear();
        logits.clear();
        ids.extend(unsorted.iter().map(|&(id, _)| id));
        logits.extend(unsorted.iter().map(|&(_, logit)| logit));

        let count = self.shortlist.n_tokens - ids.len();
        let mass =
            sum.filter(|sum| sum.total.is_finite()).map(|DeviceSum { reference, temperature, total }| {
                let (reference, total) = (f64::from(reference), f64::from(total));
                let covered =
                    unsorted.iter().filter(|&&(id, logit)| (id as usize) < n_covered && !logit.is_nan());
                let known: f64 =
                    covered.map(|&(_, logit)| ((f64::from(logit) - reference) / temperature).exp()).sum();
                let error = (SUM_ERROR + ERROR_PER_NAT * total.max(FLUSHED_WEIGHT).ln().abs()) * total
                    + count as f64 * FLUSHED_WEIGHT;
                let [low, high] = [-error, error].map(|error| (total - known + error).max(0.0));
                Mass { reference, temperature, low, high }
            });
        let luck = self.request.luck;
        *unseen = (ceiling > DEAD).then_some(Unseen { count, ceiling, luck, mass, needs_top_k: false });
    }
}
