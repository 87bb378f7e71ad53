//! Which batches of a context are screened.

mod copy;
mod nodes;

use std::sync::Arc;

pub(super) use nodes::{ScreenNodes, kernel_of};

use super::Model;
use crate::candidates::Compiled;
use crate::graph::{OutputLayer, Threads};
use crate::head::Head;
use crate::lower::Reports;
use crate::lower::cpu::screen::{self, MAX_OUTPUTS, Plan, Sketch, Task};
use crate::lower::cpu::{Outcome, Screener};
use crate::{Screen, Screening, Unscreened};

/// [`Screen::Auto`] wants the copy to save at least this share of the model's bytes in each step.
const MIN_GAIN: f64 = 0.03;
/// It makes the copy after so many batches that would have used it, so that a short answer never pays for it.
const PATIENCE: usize = 32;
/// What a row of weights costs when it is fetched alone, if one that is read in order costs 1.
const ROW_COST: f64 = 3.0;
/// An output may always take this many rows, however small the layer is.
const MIN_BUDGET: usize = 512;
/// The most savings, in passes of the real head, that can make up for later losses.
const MAX_CREDIT: f64 = 4.0;
/// What a paused screen is credited for each batch. In the long run it loses at most this share of the head's time.
const PAUSE_CREDIT: f64 = 0.02;

/// A context's screen, as the host sees it.
pub(super) struct Gate {
    mode: Screen,
    model: Model,
    n_threads: usize,
    layer: Arc<OutputLayer>,
    /// The copy, or why there is none.
    sketch: Result<Arc<Sketch>, Unscreened>,
    n_waited: usize,
    /// For each number of outputs that has been tried, whether logits come out with the real head's bits.
    is_bit_equal: [Option<bool>; MAX_OUTPUTS + 1],
    /// What the screen has saved of late, in passes of the real head. [`Screen::Auto`] pauses while it is negative.
    credit: f64,
    /// Whether the batch that is running scans the copy.
    scans: bool,
    largest_error: f32,
}

impl Gate {
    /// Makes the copy now if `mode` is [`Screen::On`].
    pub(super) fn new(
        mode: Screen,
        model: &Model,
        layer: Arc<OutputLayer>,
        threads: &mut Threads,
    ) -> Result<Self, Unscreened> {
        let row_bytes = Sketch::row_bytes(layer.width());
        if 16 * row_bytes > 7 * layer.width() {
            return Err(Unscreened::Narrow(layer.width()));
        }
        let saved = layer.row_bytes().saturating_sub(row_bytes) * layer.n_rows();
        if mode == Screen::Auto && (saved as f64) < MIN_GAIN * model.n_bytes() as f64 {
            return Err(Unscreened::NoGain);
        }
        let mut gate = Self {
            mode,
            model: model.clone(),
            n_threads: threads.count(),
            layer,
            sketch: model.made_sketch().ok_or(Unscreened::NotYet),
            n_waited: 0,
            is_bit_equal: Default::default(),
            credit: MAX_CREDIT,
            scans: false,
            largest_error: 0.0,
        };
        if mode == Screen::On {
            gate.sketch = Ok(model.sketch(&gate.layer, threads)?);
            gate.check_bits(1, threads);
            gate.screening()?;
        }
        Ok(gate)
    }

    pub(super) fn screening(&self) -> Result<Screening, Unscreened> {
        if self.is_bit_equal[1] == Some(false) {
            return Err(Unscreened::Inexact);
        }
        Ok(Screening { n_bytes: self.sketch.clone()?.n_bytes(), largest_error: self.largest_error })
    }

    /// Gives the screen its task, if it can serve all of the rows that `head` has staged.
    pub(super) fn open(&mut self, screener: &Screener, head: &Head, threads: &mut Threads) {
        let (rows, subgraph) = (head.staging.rows(), head.subgraph());
        let (n_outputs, Compiled { program, .. }) = (rows.len(), &*subgraph.0);
        if !(1..=MAX_OUTPUTS).contains(&n_outputs) {
            return;
        }
        let Some(plans) = rows.map(|row| Plan::new(&program.ops, row)).collect::<Option<Vec<_>>>() else {
            return;
        };
        self.scans = plans.iter().any(Plan::scans);
        if (!self.scans || self.may_scan(threads)) && self.check_bits(n_outputs, threads) {
            // At the budget, the exact rows have taken about three quarters of the real head's time.
            let budget = (0.75 / self.row_cost(n_outputs)) as usize / n_outputs;
            let sketch = self.sketch.clone().ok().filter(|_| self.scans);
            screener.start(Task { layer: self.layer.clone(), sketch, plans, budget: budget.max(MIN_BUDGET) });
        }
    }

    /// Takes note of how a batch of `n_outputs` went.
    pub(super) fn close(&mut self, outcome: Option<Outcome>, n_outputs: usize, reports: &mut Reports) {
        let is_settled = outcome.as_ref().is_some_and(|outcome| outcome.n_settled == n_outputs);
        if !is_settled && self.sketch.is_ok() {
            reports.whole_rows.extend(0..n_outputs);
        }
        let Some(outcome) = outcome else { return };
        let (spent, whole) = (&outcome.spent[..n_outputs], if is_settled { 0 } else { self.layer.n_rows() });
        reports.head_rows.extend(spent.iter().map(|spent| spent.n_rows + whole));
        self.largest_error = spent.iter().map(|spent| spent.largest_error).fold(self.largest_error, f32::max);
        if self.scans {
            let scan = Sketch::row_bytes(self.layer.width()) as f64 / self.layer.row_bytes() as f64;
            let rows =
                spent.iter().map(|spent| spent.n_rows).sum::<usize>() as f64 * self.row_cost(n_outputs);
            self.credit = (self.credit + f64::from(u8::from(is_settled)) - scan - rows).min(MAX_CREDIT);
        }
    }

    /// What one exact row costs, in passes of the real head. Each output's rows are computed by one thread.
    fn row_cost(&self, n_outputs: usize) -> f64 {
        ROW_COST * (self.n_threads as f64 / n_outputs as f64).max(1.0) / self.layer.n_rows() as f64
    }

    fn may_scan(&mut self, threads: &mut Threads) -> bool {
        if matches!(self.sketch, Err(Unscreened::NotYet)) {
            self.n_waited += 1;
            if self.n_waited > PATIENCE || self.model.made_sketch().is_some() {
                self.sketch = self.model.sketch(&self.layer, threads);
            }
        }
        let is_paused = self.mode == Screen::Auto && self.credit < 0.0;
        self.credit += if is_paused { PAUSE_CREDIT } else { 0.0 };
        self.sketch.is_ok() && !is_paused
    }

    fn check_bits(&mut self, n_outputs: usize, threads: &mut Threads) -> bool {
        let check = || screen::is_bit_equal(&self.layer, threads, n_outputs).unwrap_or(false);
        *self.is_bit_equal[n_outputs].get_or_insert_with(check)
    }
}
