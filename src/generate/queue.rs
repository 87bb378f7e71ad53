//! The samples that wait for a slot, and which of them may start.

use std::collections::BTreeMap;

use super::RequestId;
use super::job::{Job, Seniority};

/// The state of the queue after the cache has overflowed. It lasts until one of the jobs that filled the cache ends.
/// Meanwhile nothing is drafted, and a job starts only if it surely fits, so each preemption brings that end closer.
#[derive(Default)]
struct Congestion {
    /// The tokens of the cache that are known to be free: what was given up, less what `admitted` jobs may need.
    room: usize,
    /// The jobs that started during the congestion, because they fit in `room` even at their longest.
    admitted: Vec<Seniority>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Jobs that gave up their cache. They start before the fresh ones, since they have already had their turn.
    preempted: BTreeMap<Seniority, Job>,
    /// Jobs that have not started yet.
    fresh: BTreeMap<Seniority, Job>,
    congestion: Option<Congestion>,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.preempted.len() + self.fresh.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Job> {
        self.preempted.values().chain(self.fresh.values())
    }

    pub(super) fn extend(&mut self, jobs: impl Iterator<Item = Job>) {
        self.fresh.extend(jobs.map(|job| (job.seniority(), job)));
    }

    pub(super) fn is_congested(&self) -> bool {
        self.congestion.is_some()
    }

    /// Notes that the cache has overflowed.
    pub(super) fn congest(&mut self) {
        self.congestion.get_or_insert_default().room = 0;
    }

    /// Takes back a job that has given up `n_tokens` of the cache.
    pub(super) fn put_back(&mut self, job: Job, n_tokens: usize) {
        let congestion = self.congestion.get_or_insert_default();
        congestion.room = n_tokens;
        congestion.admitted.retain(|&other| other != job.seniority());
        self.preempted.insert(job.seniority(), job);
    }

    /// Notes that a running job has ended, leaving `n_running` others. That ends a congestion, unless the job was
    /// admitted during it and others still run.
    pub(super) fn job_ended(&mut self, job: &Job, n_running: usize) {
        if n_running > 0
            && let Some(congestion) = &mut self.congestion
            && let Some(index) = congestion.admitted.iter().position(|&other| other == job.seniority())
        {
            congestion.admitted.remove(index);
            congestion.room += job.max_cached();
        } else {
            self.congestion = None;
        }
    }

    /// The job that starts next, if one may.
    pub(super) fn peek(&self) -> Option<&Job> {
        match &self.congestion {
            None => self.iter().next(),
            // A job with a stateful chain is not admitted: it could not be preempted if the cache overflowed again.
            Some(congestion) => {
                let fits = |job: &&Job| job.max_cached() <= congestion.room && !job.chain.is_stateful();
                self.fresh.values().next().filter(fits)
            }
        }
    }

    /// Takes a job out to start it. While the cache is congested, it must be the one that [`peek`](Self::peek) gives.
    pub(super) fn take(&mut self, seniority: Seniority) -> Option<Job> {
        let job = self.preempted.remove(&seniority).or_else(|| self.fresh.remove(&seniority))?;
        if let Some(congestion) = &mut self.congestion {
            congestion.room -= job.max_cached();
            congestion.admitted.push(seniority);
        }
        Some(job)
    }

    /// Drops a request's jobs. Returns whether it had any in the queue.
    pub(super) fn cancel(&mut self, request: RequestId) -> bool {
        let drop_from = |jobs: &mut BTreeMap<_, _>| {
            jobs.extract_if((request, 0)..=(request, usize::MAX), |_, _| true).count() > 0
        };
        let was_preempted = drop_from(&mut self.preempted);
        if was_preempted && self.preempted.is_empty() {
            self.congestion = None;
        }
        drop_from(&mut self.fresh) || was_preempted
    }
}
