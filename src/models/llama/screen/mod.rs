//! Decides which batches of a context are screened.
//!
//! A screen scans a low-bit copy of the output layer, the [`Sketch`], for bounds on the logits, and computes exact
//! logits only for the tokens that the bounds cannot rule out. That does not always pay, so [`ScreenPolicy`] keeps
//! account of what it saves. Costs here are measured in passes of the *real head*, which is the model's whole output
//! layer.

mod copy;
mod nodes;

use std::sync::Arc;

pub(super) use copy::SharedSketch;
pub(super) use nodes::{ScreenNodes, kernel_of};

use super::Model;
use crate::graph::{OutputLayer, Threads};
use crate::head::Head;
use crate::lower::Reports;
use crate::lower::cpu::Screener;
use crate::lower::cpu::screen::{self, Attempt, Ending, MAX_OUTPUTS, Plan, Sketch, Task};
use crate::{Screen, Screening, Unscreened};

/// [`Screen::Auto`] screens only if scanning the copy in place of the real head saves this share of the model's bytes.
const MIN_GAIN: f64 = 0.03;
/// [`Screen::Auto`] makes the copy after this many passes that would have used it, so that a short answer never pays
/// for it.
const PASSES_BEFORE_COPY: usize = 32;
/// A row of weights that is fetched alone costs this many times as much as a row that is read in sequence.
const ROW_COST: f64 = 3.0;
/// The tokens that a mask allows are computed without a scan if that costs at most this share of the real head.
const MAX_MASKED_COST: f64 = 0.2;
/// The screen gives up on an output once its exact rows have taken this share of the real head's time for one.
const MAX_EXACT_COST: f64 = 0.75;
/// An output may always take this many rows, however small the layer is.
const MIN_EXACT_ROWS: usize = 512;
/// The cap on the credit, so that old savings cannot pay for a long run of losses.
const MAX_CREDIT: f64 = 4.0;
/// A paused screen gains this much credit for each pass, so that it tries again in time. In the long run it therefore
/// loses at most this share of the real head's time.
const PAUSE_CREDIT: f64 = 0.02;

/// Decides what a context's screen may do in each batch, and keeps account of how that goes.
pub(super) struct ScreenPolicy {
    mode: Screen,
    model: Model,
    n_threads: usize,
    layer: Arc<OutputLayer>,
    /// The copy, or why there is none.
    sketch: Result<Arc<Sketch>, Unscreened>,
    /// The number of passes that would have used the copy before it was made.
    n_waited: usize,
    /// For each number of outputs, whether the screen's exact logits have the real head's bits. `None` until that is
    /// checked.
    is_bit_equal: [Option<bool>; MAX_OUTPUTS + 1],
    /// What the screen has saved recently, in passes of the real head. [`Screen::Auto`] pauses while this is negative.
    credit: f64,
    /// The numbers of outputs that passes have had, and for which `is_bit_equal` is to be checked before the next
    /// batch.
    unchecked: Vec<usize>,
    /// See [`Screening::largest_error`].
    largest_error: f32,
}

impl ScreenPolicy {
    /// Fails if screening this layer cannot pay. Makes the copy at once if `mode` is [`Screen::On`].
    pub(super) fn new(
        mode: Screen,
        model: &Model,
        layer: Arc<OutputLayer>,
        threads: &mut Threads,
    ) -> Result<Self, Unscreened> {
        let row_bytes = Sketch::row_bytes(layer.width());
        // The copy may take at most 3.5 bits a weight, which a narrow layer exceeds through its padding and scales.
        if 16 * row_bytes > 7 * layer.width() {
            return Err(Unscreened::Narrow(layer.width()));
        }
        let saved = layer.row_bytes().saturating_sub(row_bytes) * layer.n_rows();
        if mode == Screen::Auto && (saved as f64) < MIN_GAIN * model.n_bytes() as f64 {
            return Err(Unscreened::NoGain);
        }
        let mut policy = Self {
            mode,
            model: model.clone(),
            n_threads: threads.count(),
            layer,
            sketch: Err(Unscreened::NotYet),
            n_waited: 0,
            is_bit_equal: Default::default(),
            credit: MAX_CREDIT,
            unchecked: Vec::new(),
            largest_error: 0.0,
        };
        if mode == Screen::On || model.sketch().is_made(&policy.layer) {
            policy.sketch = Ok(policy.make_sketch(threads)?);
        }
        Ok(policy)
    }

    /// Makes the copy, or takes the model's, after checking that exact logits have the real head's bits.
    fn make_sketch(&mut self, threads: &mut Threads) -> Result<Arc<Sketch>, Unscreened> {
        if self.check_bits(1, threads) {
            self.model.sketch().get(&self.layer, threads)
        } else {
            Err(Unscreened::Inexact)
        }
    }

    pub(super) fn screening(&self) -> Result<Screening, Unscreened> {
        Ok(Screening { n_bytes: self.sketch.clone()?.n_bytes(), largest_error: self.largest_error })
    }

    /// Gives the screen its task for the rows that `head` has staged, and makes the copy if that is due.
    pub(super) fn begin_batch(&mut self, screener: &Screener, head: &Head, threads: &mut Threads) {
        if self.sketch.as_ref().is_err_and(|reason| *reason == Unscreened::NotYet)
            && (self.n_waited >= PASSES_BEFORE_COPY || self.model.sketch().is_made(&self.layer))
        {
            self.sketch = self.make_sketch(threads);
        }
        let sketch = self.sketch.clone().ok().filter(|_| self.mode == Screen::On || self.credit >= 0.0);
        let affordable = |share: f64| (share / self.row_cost(1)) as usize;
        let (n_few, budget) =
            (affordable(MAX_MASKED_COST) / self.layer.group, affordable(MAX_EXACT_COST).max(MIN_EXACT_ROWS));
        let subgraph = head.subgraph();
        let plans: Vec<_> =
            head.staging.rows().map(|row| Plan::new(&subgraph.0.program.ops, row, n_few)).collect();
        // Most batches run as a single pass, whose number of outputs is known already. Checking that number here lets
        // this batch be screened, and not only the next.
        let can_serve = |plan: &Plan| sketch.is_some() || !plan.scans();
        if (1..=MAX_OUTPUTS).contains(&plans.len())
            && plans.iter().all(|plan| plan.as_ref().is_some_and(can_serve))
        {
            self.unchecked.push(plans.len());
        }
        while let Some(n_outputs) = self.unchecked.pop() {
            self.check_bits(n_outputs, threads);
        }
        let is_bit_equal = self.is_bit_equal.map(|is_equal| is_equal == Some(true));
        screener.start(Task { layer: self.layer.clone(), sketch, is_bit_equal, plans, budget });
    }

    /// Reports how many rows of the output layer each of a batch's `n_outputs` took, and updates the policy from the
    /// batch's `attempts`.
    pub(super) fn end_batch(&mut self, attempts: &[Attempt], n_outputs: usize, reports: &mut Reports) {
        let (n_rows, mut is_whole) = (self.layer.n_rows(), vec![true; n_outputs]);
        reports.head_rows.resize(n_outputs, n_rows);
        for attempt in attempts {
            for &(row, spent) in &attempt.outputs {
                is_whole[row] = attempt.ending != Ending::Settled;
                reports.head_rows[row] = spent.n_rows + if is_whole[row] { n_rows } else { 0 };
                self.largest_error = self.largest_error.max(spent.largest_error);
            }
            self.record_attempt(attempt);
        }
        if self.sketch.is_ok() {
            reports.whole_rows.extend((0..n_outputs).filter(|&row| is_whole[row]));
        }
    }

    /// Updates the policy after one pass. A pass that scanned changes the credit by what it saved or wasted. An
    /// unprepared pass lacked the copy, was paused, or had a number of outputs that was not checked yet.
    fn record_attempt(&mut self, &Attempt { ref outputs, scans, ending }: &Attempt) {
        match (ending, scans) {
            (Ending::Unprepared, true) if self.sketch.is_err() => self.n_waited += 1,
            (Ending::Unprepared, true) if self.mode == Screen::Auto && self.credit < 0.0 => {
                self.credit += PAUSE_CREDIT
            }
            (Ending::Unprepared, _) => self.unchecked.push(outputs.len()),
            (Ending::GaveUp | Ending::Settled, true) => {
                let scan = Sketch::row_bytes(self.layer.width()) as f64 / self.layer.row_bytes() as f64;
                let n_exact: usize = outputs.iter().map(|(_, spent)| spent.n_rows).sum();
                let saved = if ending == Ending::Settled { 1.0 } else { 0.0 };
                let gain = saved - scan - n_exact as f64 * self.row_cost(outputs.len());
                self.credit = (self.credit + gain).min(MAX_CREDIT);
            }
            (Ending::GaveUp | Ending::Settled, false) => {}
        }
    }

    /// What one exact row costs, in passes of the real head. Each output's rows are computed by one thread.
    fn row_cost(&self, n_outputs: usize) -> f64 {
        ROW_COST * (self.n_threads as f64 / n_outputs as f64).max(1.0) / self.layer.n_rows() as f64
    }

    /// Whether the screen's exact logits have the real head's bits in a pass of `n_outputs`. Each number is checked
    /// only once.
    fn check_bits(&mut self, n_outputs: usize, threads: &mut Threads) -> bool {
        // A reproducible graph gives each output the bits that it would get alone.
        let n_checked = if self.layer.is_reproducible { 1 } else { n_outputs };
        let check = || screen::is_bit_equal(&self.layer, threads, n_checked).unwrap_or(false);
        let is_equal = *self.is_bit_equal[n_checked].get_or_insert_with(check);
        *self.is_bit_equal[n_outputs].insert(is_equal)
    }
}
