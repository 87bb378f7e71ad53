//! Which adapters have the context, when requests want different ones.
//!
//! llama.cpp applies adapters to a whole batch, and reserves its graph again for each change. So sets of adapters take
//! turns. In a turn, only the jobs that agree with the context start and run, and the others wait in their slots or in
//! the queue.

use super::job::{Job, Seniority};
use super::queue::Queue;
use super::slots::Slots;
use crate::Adapters;

pub(super) struct Turns {
    /// For how many steps a job may be overtaken in the queue, and for how many it may wait for a turn to end.
    pub patience: u64,
    /// The steps so far.
    clock: u64,
    /// The steps of this turn in which a job could have run under other adapters.
    n_contested: u64,
    /// The first job in the queue, and since when only its adapters have kept it from a free slot.
    blocked: Option<(Seniority, u64)>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { patience: 256, clock: 0, n_contested: 0, blocked: None }
    }
}

impl Turns {
    /// Begins a step. Returns the adapters whose turn it is, unless they are the `current` ones.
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

    fn blocked_since(&mut self, first: &Job) -> u64 {
        self.blocked.take_if(|(job, _)| *job != first.seniority());
        self.blocked.get_or_insert((first.seniority(), self.clock)).1
    }
}
