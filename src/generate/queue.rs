//! The samples that wait for a slot, and which of them may start.

use std::collections::BTreeMap;

use super::RequestId;
use super::job::{Job, Seniority};

/// The cache has overflowed. Until one of the jobs that filled it ends, nothing is drafted and little
/// starts, so each preemption brings that end closer.
#[derive(Default)]
struct Congestion {
    /// The tokens that preempted jobs gave up, less those promised to `guests`.
    room: usize,
    /// The jobs that started meanwhile, since they fit in that room to their end.
    guests: Vec<Seniority>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Jobs that gave up their cache. They are older than the others, or were let past them.
    preempted: BTreeMap<Seniority, Job>,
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
        congestion.guests.retain(|&guest| guest != job.seniority());
        self.preempted.insert(job.seniority(), job);
    }

    /// Notes that a job which was running has ended, and how many still run.
    pub(super) fn job_ended(&mut self, job: &Job, n_running: usize) {
        let guest = self.congestion.as_mut().filter(|_| n_running > 0).and_then(|congestion| {
            congestion.room += job.max_cached();
            congestion.guests.extract_if(.., |&mut guest| guest == job.seniority()).next()
        });
        self.congestion.take_if(|_| guest.is_none());
    }

    /// The job that starts next, if one may.
    pub(super) fn peek(&self) -> Option<&Job> {
        match &self.congestion {
            None => self.iter().next(),
            // A job that could not resume must not be the youngest when the cache overflows again.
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
            congestion.guests.push(seniority);
        }
        Some(job)
    }

    /// Drops a request's jobs. False if it has none here.
    pub(super) fn cancel(&mut self, request: RequestId) -> bool {
        let drop_from = |jobs: &mut BTreeMap<_, _>| {
            jobs.extract_if((request, 0)..=(request, usize::MAX), |_, _| true).count() > 0
        };
        let was_preempted = drop_from(&mut self.preempted);
        self.congestion.take_if(|_| was_preempted && self.preempted.is_empty());
        drop_from(&mut self.fresh) || was_preempted
    }
}
