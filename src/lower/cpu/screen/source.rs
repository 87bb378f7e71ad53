//! The screen's source. It starts from bounds alone, and computes more logits whenever they cannot prove the result.

use super::plan::{BoundSearch, Plan};
use super::{Sketch, Task};
use crate::graph::{Product, Terms};
use crate::lower::cpu::block::DEAD;
use crate::lower::cpu::kernel::{self, Report};
use crate::lower::cpu::source::{Known, Plain, Scanned, Source};
use crate::lower::cpu::unseen::Unseen;
use crate::lower::cpu::{BLOCK, Workspace, scan};
use crate::program::inputs::{RowInputs, Wants, allows};
use crate::program::{Op, noise};
use crate::{Readback, Result, Token};

/// How many of the best bounds the first round takes. Each further round doubles the known tokens.
const FIRST_ROUND: usize = 32;
/// For every this many tokens that a round takes by their bounds, it takes one more by its score under the noise.
const PER_LUCKY: usize = 4;

/// One thread's memory for drawing screened rows.
pub(in crate::lower::cpu) struct ScreenWorker {
    workspace: Workspace,
    memory: SearchMemory,
}

/// The buffers of a search among bounds, which are reused from one output to the next.
struct SearchMemory {
    /// A second workspace, in which the row of bounds is searched like a row of logits.
    workspace: Workspace,
    product: Product,
    /// The tokens of the current round, with their bounds.
    taken: Vec<(Token, f32)>,
    /// The tokens whose logits are known, by rising id.
    known: Vec<(Token, f32)>,
    /// Between rounds, `ids` and `logits` are `known` as two lists for the kernel. During a round, they hold the tokens
    /// that are being picked or computed.
    ids: Vec<Token>,
    logits: Vec<f32>,
}

/// The work that one output took.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Spent {
    /// The number of rows of weights that were multiplied.
    pub n_rows: usize,
    /// The largest error of an estimate among the computed logits, in standard deviations.
    pub largest_error: f32,
}

/// One output of a screened batch.
pub(in crate::lower::cpu) struct Output<'a> {
    pub task: &'a Task,
    pub plan: &'a Plan,
    /// All of the batch's hidden states.
    pub hidden: &'a [f32],
    /// The index of this output's hidden state.
    pub index: usize,
    /// The Euclidean length of this output's hidden state.
    pub length: f32,
    pub terms: Terms<'a>,
    /// The bounds, padded to whole blocks, if the plan scans. Otherwise this and `maxima` are scratch space of the same
    /// size.
    pub bounds: &'a mut [f32],
    pub maxima: &'a mut [f32],
}

/// The real head has to take over.
struct GaveUp;

impl ScreenWorker {
    pub(in crate::lower::cpu) fn new(n_tokens: usize) -> Result<Self> {
        let memory = SearchMemory {
            workspace: Workspace::new(n_tokens),
            product: Product::new()?,
            taken: Vec::new(),
            known: Vec::new(),
            ids: Vec::new(),
            logits: Vec::new(),
        };
        Ok(Self { workspace: Workspace::new(n_tokens), memory })
    }

    /// Runs the kernel on an output. Returns whether the report was filled, and the work that was done.
    pub(in crate::lower::cpu) fn settle(
        &mut self,
        ops: &[Op],
        inputs: RowInputs<'_>,
        output: Output<'_>,
        report: &mut Report<'_>,
    ) -> (bool, Spent) {
        let (Self { workspace, memory }, mut spent) = (self, Spent::default());
        let result = match output.task.sketch.as_deref().zip(output.plan.search) {
            Some((sketch, search)) => {
                let mut source = Screened { output, sketch, search, memory, unseen: None, spent: &mut spent };
                source.draw(ops, inputs, workspace, report)
            }
            None => output.allowed_row(memory, &mut spent).map(|mut source| {
                let Ok(()) = kernel::draw(ops, inputs, &mut source, workspace, report);
            }),
        };
        (result.is_ok(), spent)
    }
}

impl<'a> Output<'a> {
    /// The bounds, as if they were logits.
    fn bounds_as_row(&self) -> Known<'_> {
        Known::Whole { logits: self.bounds, maxima: self.maxima }
    }

    /// Computes the logits of `memory.ids` into `memory.logits`.
    fn compute(&self, memory: &mut SearchMemory, spent: &mut Spent) -> Result<(), GaveUp> {
        let SearchMemory { product, ids, logits, .. } = memory;
        logits.clear();
        spent.n_rows += product
            .logits(&self.task.layer, self.hidden, self.index, &self.terms, ids, logits)
            .or(Err(GaveUp))?;
        Ok(())
    }

    /// Computes every token that the mask allows, and returns them as a whole row in which the others are dead. After
    /// the mask, the kernel gets the same results from it as from the real row.
    fn allowed_row(self, memory: &mut SearchMemory, spent: &mut Spent) -> Result<Plain<'a>, GaveUp> {
        memory.ids.clone_from(&self.plan.wanted);
        self.compute(memory, spent)?;
        // The kernel never reads a block whose maximum is dead.
        self.maxima.fill(DEAD);
        let mut logits = memory.logits.iter();
        for ids in memory.ids.chunk_by(in_same_block) {
            let b = ids[0] as usize / BLOCK;
            let block = &mut self.bounds[b * BLOCK..][..BLOCK];
            block.fill(DEAD);
            ids.iter().zip(&mut logits).for_each(|(&id, &logit)| block[id as usize % BLOCK] = logit);
            scan(block, &mut self.maxima[b..=b]);
        }
        let row = Scanned { logits: &self.bounds[..self.plan.n_tokens], maxima: self.maxima };
        Ok(Plain { input: row, raw: row })
    }
}

/// The source for a row with bounds. A token's bound is set to dead once its logit is known, or if it is masked.
struct Screened<'a> {
    output: Output<'a>,
    sketch: &'a Sketch,
    search: BoundSearch,
    memory: &'a mut SearchMemory,
    unseen: Option<Unseen>,
    spent: &'a mut Spent,
}

impl Screened<'_> {
    fn draw(
        &mut self,
        ops: &[Op],
        inputs: RowInputs<'_>,
        workspace: &mut Workspace,
        report: &mut Report<'_>,
    ) -> Result<(), GaveUp> {
        self.start()?;
        if inputs.wants().contains(Wants::ESTIMATES) {
            // First prove the token alone. It then also wins among the known tokens, which stand in for the whole row
            // when the rankings are estimated.
            let (layout, token) = (Readback::default(), &mut *report.token);
            let mut token = Report { layout, asked: layout, token, logprobs: &mut [], distribution: None };
            kernel::draw(ops, inputs, self, workspace, &mut token)?;
            self.unseen = None;
        }
        kernel::draw(ops, inputs, self, workspace, report)
    }

    /// Runs the first round, which includes the tokens that the plan wants.
    fn start(&mut self) -> Result<(), GaveUp> {
        let (Plan { wanted, mask, .. }, SearchMemory { known, ids, .. }) =
            (self.output.plan, &mut *self.memory);
        known.clear();
        ids.clear();
        for &id in wanted {
            // A masked token is listed as dead, so that an edit of it is known to have no effect.
            if mask.is_empty() || allows(mask, id) { ids.push(id) } else { known.push((id, DEAD)) }
        }
        if ids.len() > self.output.task.budget { Err(GaveUp) } else { self.round(FIRST_ROUND) }
    }

    /// Computes the logits of `memory.ids`, of the `n` tokens with the best bounds, and of some that the noise favours.
    fn round(&mut self, n: usize) -> Result<(), GaveUp> {
        let SearchMemory { workspace, ids, taken, .. } = &mut *self.memory;
        taken.clear();
        ids.extend(workspace.row(self.output.bounds_as_row()).leaders(n, None).iter().map(|token| token.id));
        self.take_ids();
        self.unseen = self.bound_the_rest(n / PER_LUCKY);
        self.take_ids();

        let SearchMemory { ids, taken, .. } = &mut *self.memory;
        taken.sort_by_key(|&(id, _)| id);
        ids.extend(taken.iter().map(|&(id, _)| id));
        self.output.compute(self.memory, self.spent)?;
        self.learn()
    }

    /// Moves the tokens in `memory.ids` to `memory.taken`, and removes them from the row of bounds.
    fn take_ids(&mut self) {
        let (SearchMemory { ids, taken, .. }, Output { bounds, maxima, .. }) =
            (&mut *self.memory, &mut self.output);
        ids.sort_unstable();
        ids.dedup();
        for ids in ids.chunk_by(in_same_block) {
            let b = ids[0] as usize / BLOCK;
            taken.extend(ids.iter().map(|&id| (id, std::mem::replace(&mut bounds[id as usize], DEAD))));
            scan(&bounds[b * BLOCK..][..BLOCK], &mut maxima[b..=b]);
        }
        ids.clear();
    }

    /// Puts the `n_lucky` tokens whose bounds score best under the noise in `memory.ids`, and returns bounds on all
    /// others. One search gives both, because the next token in line has the best score that is left.
    fn bound_the_rest(&mut self, n_lucky: usize) -> Option<Unseen> {
        let BoundSearch { temperature, key, needs_top_k } = self.search;
        let SearchMemory { workspace, known, taken, ids, .. } = &mut *self.memory;
        let mut bounds = workspace.row(self.output.bounds_as_row());
        bounds.temperature = temperature;
        let (ceiling, mut luck) = (bounds.softmax()?.best, noise::gumbel(0, 0));
        if key.is_some() {
            let leaders = bounds.leaders(n_lucky + 1, key);
            ids.extend(leaders.iter().take(n_lucky).map(|token| token.id));
            luck = leaders.get(n_lucky)?.score;
        }
        let count = self.output.plan.n_tokens - known.len() - taken.len() - ids.len();
        Some(Unseen { count, ceiling, luck, mass: None, needs_top_k })
    }

    /// Adds the tokens that were just computed to the known ones, unless a bound was wrong.
    fn learn(&mut self) -> Result<(), GaveUp> {
        let SearchMemory { known, taken, ids, logits, .. } = &mut *self.memory;
        let Output { task, length, .. } = self.output;
        for (&(id, bound), &logit) in taken.iter().zip(&*logits) {
            let error = self.sketch.error(task.layer.transform, length, id, bound, logit);
            self.spent.largest_error = self.spent.largest_error.max(error.map_or(0.0, f32::abs));
            if logit > bound || logit.is_nan() {
                return Err(GaveUp);
            }
            known.push((id, logit));
        }
        // The stable sort is the faster one here, because there are two sorted runs.
        known.sort_by_key(|&(id, _)| id);
        ids.clear();
        logits.clear();
        ids.extend(known.iter().map(|&(id, _)| id));
        logits.extend(known.iter().map(|&(_, logit)| logit));
        Ok(())
    }
}

impl Source for Screened<'_> {
    type Error = GaveUp;

    fn input(&self) -> Known<'_> {
        let SearchMemory { ids, logits, .. } = &*self.memory;
        Known::Listed { n_tokens: self.output.plan.n_tokens, ids, logits, unseen: self.unseen }
    }

    /// Only a row that allows estimates asks for this.
    fn raw(&self) -> Known<'_> {
        self.input()
    }

    fn raw_logit(&self, token: Token) -> f32 {
        self.memory.ids.binary_search(&token).map_or(DEAD, |place| self.memory.logits[place])
    }

    fn reveal(&mut self) -> Result<(), GaveUp> {
        self.memory.ids.clear();
        // Where ggml has repacked the weights, each token takes several rows.
        let (n_known, n_rows) = (self.memory.known.len(), self.spent.n_rows);
        let n_affordable = self.output.task.budget.saturating_sub(n_rows) * n_known / n_rows.max(1);
        if n_affordable < FIRST_ROUND {
            Err(GaveUp)
        } else {
            self.round(n_known.clamp(FIRST_ROUND, n_affordable))
        }
    }
}

fn in_same_block(a: &Token, b: &Token) -> bool {
    *a as usize / BLOCK == *b as usize / BLOCK
}
