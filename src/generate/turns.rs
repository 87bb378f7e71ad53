//! Decides which adapters the context runs under, when requests want different ones.
//!
//! llama.cpp applies adapters to a whole batch, and reserves its graph again for each change. So sets of adapters take
//! turns. During a turn, only jobs with the context's adapters start and run, and the others wait in their slots or in
//! the queue.

use super::job::{Job, Seniority};
use super::queue::Queue;
use super::slots::Slots;
use crate::Adapters;

const DEFAULT_PATIENCE: u64 = 256;

pub(super) struct AdapterTurns {
    /// For how many steps a job may be overtaken in the queue, and for how many it may wait for a turn to end.
    pub patience: u64,
    /// The steps so far.
    clock: u64,
    /// For how many steps of this turn a job with other adapters has been ready to run.
    n_contested: u64,
    blocked: Option<BlockedJob>,
}

/// The first job in the queue, when only its adapters keep it from a free slot.
struct BlockedJob {
    job: Seniority,
    /// The step at which it was first blocked.
    since: u64,
}

impl Default for AdapterTurns {
    fn default() -> Self {
        Self { patience: DEFAULT_PATIENCE, clock: 0, n_contested: 0, blocked: None }
    }
}

impl AdapterTurns {
    /// Begins a step. Returns the adapters to switch to, if the turn of the `current` ones is over. The next turn goes
    /// to the job that has waited longest.
    pub(super) fn step(
        &mut self,
        current: &Adapters,
        slots: &mut Slots,
        queue: &Queue,
        has_room: bool,
    ) -> Option<Adapters> {
        self.clock += 1;
        let first = queue.peek().filter(|job| has_room && job.adapters != *current);
        let first = first.map(|job| (self.blocked_since(job), job));
        let paused =
            slots.running().map(|(_, job)| (job.paused_at, job)).filter(|(_, job)| job.adapters != *current);
        let Some((_, rival)) = paused.chain(first).min_by_key(|(since, job)| (*since, job.seniority()))
        else {
            self.n_contested = 0;
            return None;
        };
        let next = rival.adapters.clone();
        let running = slots.by_seniority(|slot| slots.job(slot).adapters == *current);
        let has_work = !running.is_empty() || (has_room && self.next_job(current, queue).is_some());
        self.n_contested += 1;
        if has_work && self.n_contested <= self.patience {
            return None;
        }
        running.into_iter().for_each(|slot| slots.job_mut(slot).paused_at = self.clock);
        self.n_contested = 0;
        Some(next)
    }

    /// The job that may take a free slot under the `current` adapters.
    pub(super) fn next_job(&mut self, current: &Adapters, queue: &Queue) -> Option<Seniority> {
        let first = queue.peek()?;
        if first.adapters == *current {
            return Some(first.seniority());
        }
        let may_overtake = self.clock - self.blocked_since(first) < self.patience && !queue.is_congested();
        queue.iter().take_while(|_| may_overtake).find(|job| job.adapters == *current).map(Job::seniority)
    }

    /// The step since which `first` has been blocked. That is the present step if it was not blocked before.
    fn blocked_since(&mut self, first: &Job) -> u64 {
        self.blocked.take_if(|blocked| blocked.job != first.seniority());
        self.blocked.get_or_insert(BlockedJob { job: first.seniority(), since: self.clock }).since
    }
}
