//! The messages that may run and have not started. It forms them into batches.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::job::{Job, Source};

pub(super) struct Backlog {
    jobs: VecDeque<Job>,
    size: usize,
    wait: Duration,
}

/// What the pool and the broker allow.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    pub idle_worker: bool,
    /// The prefetch is full, and no ack is on its way.
    pub nothing_coming: bool,
}

impl Backlog {
    pub fn new((size, wait): (usize, Duration)) -> Self {
        Self { jobs: VecDeque::new(), size, wait }
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn push(&mut self, job: Job) {
        self.jobs.push_back(job);
    }

    pub fn put_back(&mut self, jobs: Vec<Job>) {
        jobs.into_iter().rev().for_each(|job| self.jobs.push_front(job));
    }

    pub fn pop(&mut self) -> Option<Job> {
        self.jobs.pop_front()
    }

    /// A full batch, or a smaller one if waiting is over or cannot help. While all workers are busy it may still fill.
    pub fn next_batch(&mut self, now: Instant, demand: Demand) -> Option<Vec<Job>> {
        let due = self.due_at()? <= now || demand.nothing_coming;
        let size = self.size.min(self.jobs.len());
        (size == self.size || (due && demand.idle_worker)).then(|| self.jobs.drain(..size).collect())
    }

    pub fn due_at(&self) -> Option<Instant> {
        Some(self.jobs.front()?.arrived + self.wait)
    }

    /// Takes out the deliveries of the work queue that arrived by this time.
    pub fn take_overdue(&mut self, time: Instant) -> VecDeque<Job> {
        let overdue = |job: &Job| matches!(job.source, Source::Work(_)) && job.arrived <= time;
        let (taken, kept) = std::mem::take(&mut self.jobs).into_iter().partition(overdue);
        self.jobs = kept;
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::super::job::tests::{bodies, job};
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn backlog(start: Instant) -> Backlog {
        let mut backlog = Backlog::new((3, SECOND));
        (0..).zip(["a", "b", "c", "d", "e"]).for_each(|(n, body)| backlog.push(job(body, &[], start + n * SECOND)));
        backlog
    }

    #[test]
    fn a_full_batch_goes_at_once_and_a_smaller_one_when_a_worker_is_idle_and_waiting_is_over() {
        let start = Instant::now();
        for (seconds, idle_worker, nothing_coming, rest) in
            [(3, true, false, None), (4, true, false, Some("de")), (3, true, true, Some("de")), (9, false, true, None)]
        {
            let (mut backlog, demand) = (backlog(start), Demand { idle_worker, nothing_coming });
            assert_eq!(bodies(&backlog.next_batch(start, Demand::default()).unwrap()), "abc");
            assert_eq!(backlog.next_batch(start + seconds * SECOND, demand).map(|jobs| bodies(&jobs)).as_deref(), rest);
        }
    }

    #[test]
    fn recalled_messages_keep_their_place_and_only_overdue_ones_are_taken_out() {
        let start = Instant::now();
        let mut backlog = backlog(start);
        let recalled = backlog.next_batch(start, Demand::default()).unwrap();
        backlog.put_back(recalled);
        backlog.push(Job { source: Source::Parked(1), ..job("f", &[], start) });
        assert_eq!(
            (bodies(&backlog.take_overdue(start + SECOND)), bodies(&backlog.jobs)),
            ("ab".into(), "cdef".into())
        );
    }
}
