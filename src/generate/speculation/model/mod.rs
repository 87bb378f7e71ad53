//! Drafts from a smaller model, which samples with the target's chain, noise and constraint.

mod mtp;

use std::sync::Arc;

use self::mtp::MtpLink;
use super::frontier::{Frontier, Grown, Guess};
use super::narrowed::NarrowedConstraint;
use super::{Draft, Drafter, Speculation};
use crate::constraint::Constraint;
use crate::generate::slots::{self, MIN_SAVED, common_prefix};
use crate::{
    Batch, Chain, Context, Error, Layout, Outputs, Ranking, Result, Role, Sample, Token, decode_sample,
};

/// The estimated chance that the target draws the draft model's best token is `BASE_CHANCE + CHANCE_SLOPE * p`, where
/// `p` is the token's probability. The noise that favoured a token here favours it in the target too, so even an
/// unlikely winner is often accepted. A token that the draft model is certain of is still sometimes wrong.
const BASE_CHANCE: f32 = 0.35;
const CHANCE_SLOPE: f32 = 0.6;

/// Drafts with a smaller model of the same vocabulary, or with the target's own multi-token-prediction layer.
///
/// It draws under the target's noise, so the two agree almost as often as their distributions allow.
/// Make its context with [`Speculation::draft_layout`] and [`Speculation::draft_params`]. Where that
/// context ends or is full, or a request names a token that only the target has, drafts shrink to nothing.
pub struct ModelDrafter {
    ctx: Context,
    p_min: f32,
    p_split: f32,
    speculation: Speculation,
    n_vocab_target: usize,
    slots: Vec<Option<DraftSlot>>,
    batch: Batch,
    /// `Some` if `ctx` runs an MTP layer.
    mtp: Option<MtpLink>,
}

/// What the drafter keeps for a sample that is running.
struct DraftSlot {
    chain: Chain,
    n_prompt: usize,
    /// How many of the slot's sequences hold branches of the last draft.
    n_branches: usize,
}

/// The hidden state that an MTP layer reads along with a token. It is empty for any other draft model.
type HiddenState = Arc<[f32]>;

impl ModelDrafter {
    /// A drafter that runs in `ctx`.
    pub fn new(ctx: Context) -> Self {
        let (speculation, slots, batch, mtp) = Default::default();
        Self { ctx, p_min: 0.0, p_split: 0.0, speculation, n_vocab_target: 0, slots, batch, mtp }
    }

    /// Stops a branch where the token that the draft model drew has a probability below `p`. Default: 0.
    #[must_use]
    pub fn p_min(mut self, p: f32) -> Self {
        self.p_min = p;
        self
    }

    /// Starts a further branch only on a token whose probability in the draft model is at least `p`. Default: 0.
    #[must_use]
    pub fn p_split(mut self, p: f32) -> Self {
        self.p_split = p;
        self
    }

    /// The draft model's context.
    pub fn context(&self) -> &Context {
        &self.ctx
    }

    /// The first of a slot's sequences, which holds its history.
    fn seq(&self, slot: usize) -> usize {
        slot * self.speculation.get_branches()
    }

    fn slot(&mut self, slot: usize) -> &mut DraftSlot {
        self.slots[slot].as_mut().expect("a sample begins before it is drafted for")
    }

    /// Drops the part of the last draft that is not in `history`, and moves the rest to the slot's first sequence.
    /// Returns how many tokens of `history` are then decoded.
    fn rewind(&mut self, slot: usize, history: &[Token]) -> Result<usize> {
        let seq = self.seq(slot);
        let branches = seq + 1..seq + std::mem::replace(&mut self.slot(slot).n_branches, 1);
        let (mut best, mut n_shared) = (seq, common_prefix(self.ctx.history(seq)?, history));
        for branch in branches.clone() {
            let n = common_prefix(self.ctx.history(branch)?, history);
            if n > n_shared {
                (best, n_shared) = (branch, n);
            }
        }
        if best != seq {
            self.ctx.fork(best, seq)?;
        }
        slots::clear(&mut self.ctx, branches);
        self.ctx.truncate(seq, n_shared)
    }

    /// Brings the draft model up to date with each history. The last token of each is left in the batch with an output
    /// row, along with any tokens that have not filled a batch.
    fn catch_up(&mut self, drafts: &[&mut Draft<'_>]) -> Result<()> {
        let n_batch = self.ctx.limits().n_batch;
        self.batch.clear();
        for (index, draft) in drafts.iter().enumerate() {
            let (slot, history) = (draft.slot(), draft.history());
            let n_decoded = self.rewind(slot, &history[..history.len() - 1])?;
            for i in self.share_prompt(draft, n_decoded, &drafts[..index])?..history.len() - 1 {
                self.add(slot, history, i, false, &[]);
                if self.batch.len() + drafts.len() > n_batch {
                    self.decode(slot)?;
                }
            }
        }
        for draft in drafts {
            let last = draft.history().len() - 1;
            let state = self.state_before(draft.slot(), last).unwrap_or_default();
            self.add(draft.slot(), draft.history(), last, true, &state);
        }
        Ok(())
    }

    /// Copies the start of a draft's prompt from another slot, if that saves enough over the `n_decoded` tokens that
    /// its own slot has. The `earlier` drafts count with the tokens that are still in the batch. Returns how many
    /// tokens of the history are then decoded.
    fn share_prompt(
        &mut self,
        draft: &Draft<'_>,
        n_decoded: usize,
        earlier: &[&mut Draft<'_>],
    ) -> Result<usize> {
        let (slot, limits) = (draft.slot(), self.ctx.limits());
        let prompt = &draft.history()[..self.slot(slot).n_prompt - 1];
        if n_decoded + MIN_SAVED > prompt.len() || !limits.can_branch || limits.max_rewind < usize::MAX {
            return Ok(n_decoded);
        }
        let held = |other: usize| match earlier.iter().find(|draft| draft.slot() == other) {
            Some(draft) => &draft.history()[..draft.history().len() - 1],
            None => self.ctx.history(self.seq(other)).unwrap_or_default(),
        };
        let best = (0..self.slots.len()).map(|other| (common_prefix(held(other), prompt), other)).max();
        let Some((len, source)) = best.filter(|&(len, _)| len >= n_decoded + MIN_SAVED) else {
            return Ok(n_decoded);
        };
        if !self.batch.is_empty() {
            self.decode(slot)?;
        }
        let (seq, chain) = (self.seq(slot), self.slot(slot).chain.clone());
        let constraint = self.ctx.fork_constraint(seq)?;
        // A model that cannot fork is left with an empty sequence, and reads the prompt itself.
        let len = self.ctx.fork(self.seq(source), seq).map_or(0, |()| len);
        let n_kept = self.ctx.restart(seq, len)?;
        self.ctx.set_chain(seq, Some(chain))?;
        self.ctx.set_constraint(seq, constraint)?;
        Ok(n_kept)
    }

    /// Adds token `i` of a slot's history to the batch.
    fn add(&mut self, slot: usize, history: &[Token], i: usize, sample: bool, state: &[f32]) {
        let role = if i < self.slot(slot).n_prompt { Role::Prompt } else { Role::Output };
        self.batch.add(history[i], &[self.seq(slot)], role, sample);
        self.batch.states.extend_from_slice(state);
    }

    /// Runs and empties the batch. `slot` is any slot that has begun: its chain is only a default, which no row uses.
    fn decode(&mut self, slot: usize) -> Result<Outputs> {
        let chain = &self.slots[slot].as_ref().expect("the slot has begun").chain;
        let outputs = decode_sample(&mut self.ctx, &self.batch, chain);
        self.batch.clear();
        outputs
    }

    /// Grows all the trees side by side: each pass evaluates the best new node of each.
    fn grow(&mut self, drafts: Vec<&mut Draft<'_>>) -> Result<()> {
        self.catch_up(&drafts)?;
        let mut growing: Vec<_> = drafts.into_iter().map(|draft| (draft, Frontier::new())).collect();
        while let Some((first, _)) = growing.first() {
            let outputs = self.decode(first.slot())?;
            for (row, (draft, mut frontier)) in outputs.iter().zip(std::mem::take(&mut growing)) {
                // A row that failed offers no children. If the failure matters, the target's own row reports it.
                frontier.offer(row.iter().flat_map(|sample| self.guesses(sample)));
                if self.add_next_node(draft, &mut frontier)? {
                    growing.push((draft, frontier));
                }
            }
        }
        Ok(())
    }

    /// Puts the next node that needs children into the batch. Returns false if the tree is complete.
    fn add_next_node(&mut self, draft: &mut Draft<'_>, frontier: &mut Frontier<HiddenState>) -> Result<bool> {
        let first_seq = self.seq(draft.slot());
        while let Some(Grown { parent, node, guess }) = frontier.grow(draft) {
            let position = draft.history().len() + draft.tree.depth(parent);
            if position >= self.ctx.limits().n_ctx {
                continue;
            }
            let (from, branch) = (draft.tree.branch(parent), draft.tree.branch(Some(node)));
            if branch != from {
                let slot = self.slot(draft.slot());
                slot.n_branches = slot.n_branches.max(branch + 1);
                self.ctx.fork(first_seq + from, first_seq + branch)?;
                if self.ctx.truncate(first_seq + branch, position)? < position {
                    continue;
                }
            }
            self.batch.draft(&[first_seq + branch], guess.token);
            self.batch.states.extend_from_slice(&guess.state);
            return Ok(true);
        }
        Ok(false)
    }

    /// A row's best tokens under the shared noise, each with its chance of being the target's draw.
    fn guesses(&self, sample: &Sample) -> Vec<Guess<HiddenState>> {
        let states = self.ctx.engine.hidden_states().filter(|_| self.mtp.is_some());
        let state: HiddenState =
            states.and_then(|states| states.last_of(sample.seq)).unwrap_or_default().into();
        let (drawn, raw) = (sample.top(Ranking::Drawn), sample.top(Ranking::Raw));
        // Greedy sampling leaves one token however unsure the model is, so the raw ranking is used instead.
        let is_greedy = drawn.len() < 2 && raw.first().is_some_and(|best| best.token == sample.token);
        let ranked = if is_greedy { raw } else { drawn };

        let (mut mass_left, mut chance_left) = (1.0f32, 1.0f32);
        let mut guesses = Vec::new();
        for (rank, entry) in ranked.iter().take(self.speculation.get_branches()).enumerate() {
            let p = entry.logprob.exp();
            if rank == 0 && p < self.p_min {
                break;
            }
            // Each lower rank gets its share of the chance and of the probability that the higher ranks have left.
            let chance = chance_left * (BASE_CHANCE + CHANCE_SLOPE * (p / mass_left).min(1.0));
            (mass_left, chance_left) = ((mass_left - p).max(f32::EPSILON), chance_left - chance);
            // Nothing follows an end token, so its row would be wasted.
            let is_end = self.ctx.vocabulary().is_some_and(|vocabulary| vocabulary.is_end(entry.token));
            if !is_end && (rank == 0 || p >= self.p_split) {
                guesses.push(Guess { token: entry.token, probability: chance, state: state.clone() });
            }
        }
        guesses
    }

    /// Whether the draft model can read `draft`'s history. The target's vocabulary may be wider.
    fn can_read(&self, draft: &Draft<'_>) -> bool {
        let (limits, history) = (self.ctx.limits(), draft.history());
        // An MTP layer needs the target's hidden state for the previous token, and must have read all earlier tokens.
        let is_up_to_date = || {
            let (known, read) = (&history[..history.len() - 1], self.ctx.history(self.seq(draft.slot())));
            self.state_before(draft.slot(), known.len()).is_some()
                && read.is_ok_and(|read| read.starts_with(known))
        };
        self.slots[draft.slot()].is_some()
            && (self.mtp.is_none() || is_up_to_date())
            && history.len() <= limits.n_ctx
            && (limits.n_vocab >= draft.budget.n_vocab
                || history.iter().all(|&t| (t as usize) < limits.n_vocab))
    }

    /// Clears the caches that idle slots keep for later prompts.
    fn clear_idle(&mut self) {
        tracing::debug!("the draft model's cache is full");
        let idle: Vec<_> =
            (0..self.slots.len()).filter(|&i| self.slots[i].is_none()).map(|i| self.seq(i)).collect();
        slots::clear(&mut self.ctx, idle);
    }
}

impl Drafter for ModelDrafter {
    fn attach(&mut self, target: &Context, speculation: &Speculation, n_slots: usize) -> Result<()> {
        for (name, p) in [("p_min", self.p_min), ("p_split", self.p_split)] {
            if !(0.0..=1.0).contains(&p) {
                return Err(Error::invalid(name, p, "must be from 0 to 1"));
            }
        }
        if self.p_split > 0.0 && speculation.get_branches() == 1 {
            return Err(Error::invalid("p_split", self.p_split, "has no effect on a draft of one branch"));
        }
        let limits = self.ctx.limits();
        speculation.check("draft", limits, n_slots)?;
        if self.ctx.engine.is_recurrent() {
            let rule = "a draft takes a batch for each token, and a state rewinds only within the last";
            return Err(Error::invalid("draft model", "recurrent", rule));
        }
        for (name, n) in
            [("n_sampling_outputs_max", limits.n_sampling_outputs_max), ("n_batch", limits.n_batch)]
        {
            if n < n_slots {
                return Err(Error::invalid(
                    name,
                    n,
                    format!("the draft context needs one for each of {n_slots} slots"),
                ));
            }
        }
        compare_vocabularies(&self.ctx, target)?;
        self.mtp.iter_mut().try_for_each(|link| link.attach(target, n_slots))?;
        slots::clear(&mut self.ctx, 0..limits.n_seq_max);
        (self.speculation, self.n_vocab_target) = (*speculation, target.limits().n_vocab);
        self.slots.resize_with(n_slots, || None);
        self.set_layout(target.layout())
    }

    fn set_layout(&mut self, layout: &Layout) -> Result<()> {
        let layout = self.speculation.draft_layout(layout);
        if self.ctx.layout().same_as(&layout) { Ok(()) } else { self.ctx.set_layout(layout) }
    }

    fn begin(
        &mut self,
        slot: usize,
        prompt: &[Token],
        chain: &Chain,
        constraint: Option<&dyn Constraint>,
    ) -> Result<()> {
        let (seq, limits) = (self.seq(slot), self.ctx.limits());
        let mut chain = self.speculation.draft_chain(chain);
        // Estimated probabilities are good enough, since they only shape the draft. But fixed drafts promise the same
        // batches in every run, so they allow estimates only where probabilities have no effect on the shape.
        let Speculation { fixed, branches, .. } = self.speculation;
        chain.allows_estimates = !fixed || (branches == 1 && self.p_min == 0.0);
        let is_narrower = limits.n_vocab < self.n_vocab_target;
        if is_narrower && chain.check(limits.n_vocab).is_err() {
            tracing::debug!("the request names a token that the draft model lacks");
            return Ok(());
        }
        if prompt.len() >= limits.n_ctx || prompt.iter().any(|&token| token as usize >= limits.n_vocab) {
            self.ctx.clear(seq)?;
        } else if self.mtp.is_some() {
            self.begin_from_any_slot(slot, prompt)?;
        } else {
            self.ctx.begin(seq, prompt)?;
        }
        self.ctx.set_chain(seq, Some(chain.clone()))?;
        let constraint = constraint.map(Constraint::fork).map(|constraint| {
            if is_narrower {
                Box::new(NarrowedConstraint::new(constraint, self.n_vocab_target))
            } else {
                constraint
            }
        });
        self.ctx.set_constraint(seq, constraint)?;
        self.slots[slot] = Some(DraftSlot { chain, n_prompt: prompt.len(), n_branches: 1 });
        Ok(())
    }

    fn draft(&mut self, drafts: &mut [Draft<'_>]) -> Result<()> {
        let readable = drafts.iter_mut().filter(|draft| self.can_read(draft)).collect();
        match self.grow(readable) {
            // An MTP layer's cache follows the target's, which is about to make room.
            Err(Error::CacheFull) if self.mtp.is_some() => Ok(()),
            Err(Error::CacheFull) => {
                self.clear_idle();
                Ok(())
            }
            result => result,
        }
    }

    fn follow(&mut self, target: &Context) {
        if self.mtp.is_some() {
            match self.read_along(target) {
                Ok(()) | Err(Error::CacheFull) => {}
                Err(error) => tracing::error!(%error, "the MTP layer could not read the target's batch"),
            }
        }
    }

    fn end(&mut self, slot: usize) {
        let seq = self.seq(slot);
        let n_branches = self.slots[slot].take().map_or(1, |slot| slot.n_branches);
        // The slot's first sequence stays cached, since a later prompt may continue it.
        let keeps_cache = self.ctx.set_constraint(seq, None).and(self.ctx.set_chain(seq, None)).is_ok();
        slots::clear(&mut self.ctx, seq + usize::from(keeps_cache)..seq + n_branches);
    }
}

impl std::fmt::Debug for ModelDrafter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ModelDrafter")
            .field("p_min", &self.p_min)
            .field("p_split", &self.p_split)
            .finish_non_exhaustive()
    }
}

/// Checks that every id which both models have stands for the same bytes. The vocabularies may differ in size.
fn compare_vocabularies(draft: &Context, target: &Context) -> Result<()> {
    let (Some(draft), Some(target)) = (draft.vocabulary(), target.vocabulary()) else { return Ok(()) };
    let Some(((id, ours, _), (_, theirs, _))) = draft.iter().zip(target.iter()).find(|(a, b)| a.1 != b.1)
    else {
        return Ok(());
    };
    let value = format!("token {id} is \"{}\"", ours.escape_ascii());
    let rule = format!("must be the target's, where it is \"{}\"", theirs.escape_ascii());
    Err(Error::invalid("draft vocabulary", value, rule))
}
