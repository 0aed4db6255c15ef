//! Says what may start now: suspects first, then the backlog, as far as moves and the outage breaker allow.

use tokio::time::Instant;

use super::backlog::{Backlog, Demand};
use super::isolation::{self, History, Isolation, Moves};
use super::job::Job;
use super::settings::Settings;
use super::strikes::State;
use super::worker::Verdict;
use crate::Cause;
use crate::policy::Breaker;
use crate::process::Process;

/// Suspects are fetched by a get each, and a quorum queue answers ever more slowly while thousands of those are held.
const MAX_SUSPECT_BATCH: usize = 256;

#[derive(Debug)]
pub(super) enum Action {
    Run(Vec<Job>),
    /// Take back what waits in the pool, and answer with [`Scheduler::put_back`].
    Recall,
    /// Send all acks with a barrier behind them, and answer with [`Moves::barrier_passed`].
    Barrier,
    /// Pass on a request of the isolation's.
    Isolate(isolation::Request),
}

/// What a guard remembers from one connection to the next.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    history: History,
    breaker: Breaker,
}

impl Memory {
    pub fn new(settings: &Settings) -> Self {
        Self { history: History::default(), breaker: Breaker::new(settings.breaker) }
    }
}

pub(super) struct Scheduler {
    backlog: Backlog,
    moves: Moves,
    isolation: Isolation,
    breaker: Breaker,
    /// Batches may be waiting in the pool for a worker.
    queued: bool,
    stopped: bool,
}

impl Scheduler {
    pub fn new(settings: &Settings, Memory { history, breaker }: Memory, now: Instant) -> Self {
        let batch = settings.batch.0.min(MAX_SUSPECT_BATCH);
        let isolation = Isolation::new(settings.concurrency.saturating_mul(batch), batch, history, now);
        Self {
            backlog: Backlog::new(settings.batch),
            moves: Moves::default(),
            isolation,
            breaker,
            queued: false,
            stopped: false,
        }
    }

    pub fn into_memory(self, lost_connection: bool) -> Memory {
        Memory { history: self.isolation.into_history(lost_connection), breaker: self.breaker }
    }

    pub fn isolation(&mut self) -> &mut Isolation {
        &mut self.isolation
    }

    pub fn moves(&mut self) -> &mut Moves {
        &mut self.moves
    }

    /// The messages that may run, and are not in the pool.
    pub fn waiting(&self) -> usize {
        self.backlog.len()
    }

    pub fn breaker_is_open(&self) -> bool {
        self.breaker.is_open()
    }

    pub fn is_idle(&self) -> bool {
        self.backlog.len() == 0 && self.isolation.is_idle() && self.moves.is_idle()
    }

    /// Takes a message that may run.
    pub fn admit(&mut self, job: Job, now: Instant, process: &dyn Process) {
        match job.is_suspect() {
            true => self.isolation.admit(job, now, process.unix_millis(), || process.new_id()),
            false => self.backlog.push(job),
        }
    }

    pub fn put_back(&mut self, jobs: Vec<Job>) {
        self.backlog.put_back(jobs);
    }

    /// Lets no handler start until the broker has the ack of `job`.
    pub fn wait_for(&mut self, job: &mut Job, now: Instant) {
        if !std::mem::replace(&mut job.moving, true) {
            self.moves.start(now);
        }
    }

    pub fn ran(&mut self, job: &mut Job, verdict: &Verdict, now: Instant) {
        if job.is_suspect() {
            self.isolation.ran(job);
        }
        if job.strikes.state == State::LastChance {
            self.wait_for(job, now);
        }
        match verdict {
            Verdict::Handled(_) => self.breaker.succeeded(),
            Verdict::Failed(failure) if failure.cause == Cause::Exhausted && failure.snooze.is_none() => {
                self.breaker.failed(job.message.counters().retries)
            }
            _ => {}
        }
    }

    pub fn acked(&mut self, job: &Job, now: Instant) {
        if job.moving {
            self.moves.finish(now);
        }
        if job.is_suspect() {
            self.isolation.acked();
        }
    }

    /// Takes out what has waited since this time, to be handed back.
    pub fn take_overdue(&mut self, time: Instant) -> impl Iterator<Item = Job> + use<> {
        self.backlog.take_overdue(time).into_iter()
    }

    /// Starts nothing more. What has not started is left for [`take_unrun`](Self::take_unrun).
    pub fn stop(&mut self) {
        self.stopped = true;
        self.isolation.stop();
    }

    pub fn take_unrun(&mut self) -> Option<Job> {
        self.backlog.pop()
    }

    /// `running` is the number of messages in the pool.
    pub fn poll(&mut self, now: Instant, running: usize, demand: Demand) -> Option<Action> {
        if self.moves.take_barrier() {
            return Some(Action::Barrier);
        }
        let moved = self.moves.holds_until(now).is_none();
        let held_back = |this: &Self| this.stopped || !moved || this.isolation.holds_back();
        if self.queued && (held_back(self) || self.breaker.is_open()) {
            self.queued = false;
            return Some(Action::Recall);
        }
        let may_start = demand.idle_worker && self.breaker.allows(now);
        let jobs = match self.isolation.poll(now, isolation::Conditions { running, may_start, moved }) {
            Some(isolation::Action::Run(suspects)) => suspects,
            Some(isolation::Action::Request(request)) => return Some(Action::Isolate(request)),
            None if held_back(self) => return None,
            None if self.breaker.is_open() => vec![may_start.then(|| self.backlog.pop())??],
            None => self.backlog.next_batch(now, demand).inspect(|_| self.queued = true)?,
        };
        self.breaker.started(now);
        Some(Action::Run(jobs))
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let times = [
            self.moves.holds_until(now),
            self.isolation.wake_at(now),
            self.backlog.due_at(),
            self.breaker.next_probe(),
        ];
        times.into_iter().flatten().filter(|time| now < *time).min()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::job::tests::{bodies, job};
    use super::*;
    use crate::Failure;
    use crate::process::ThisProcess;

    const SECOND: Duration = Duration::from_secs(1);

    fn scheduler(breaker: Option<u32>, bodies: &[&str], now: Instant) -> Scheduler {
        let settings = Settings { breaker, ..Settings::default() };
        let mut scheduler = Scheduler::new(&settings, Memory::new(&settings), now);
        bodies.iter().for_each(|body| scheduler.admit(job(body, &[], now), now, &ThisProcess));
        scheduler
    }

    fn actions(scheduler: &mut Scheduler, now: Instant) -> Vec<String> {
        let describe = |action| if let Action::Run(jobs) = action { bodies(&jobs) } else { format!("{action:?}") };
        std::iter::from_fn(|| scheduler.poll(now, 0, Demand { idle_worker: true, nothing_coming: false }))
            .map(describe)
            .collect()
    }

    #[test]
    fn a_move_recalls_what_is_queued_and_holds_it_until_the_barrier_has_passed() {
        let now = Instant::now();
        let (mut scheduler, mut redelivery) = (scheduler(None, &["a", "b"], now), job("r", &[], now));
        assert_eq!(actions(&mut scheduler, now), ["a", "b"]);
        (0..2).for_each(|_| scheduler.wait_for(&mut redelivery, now));
        assert_eq!(actions(&mut scheduler, now), ["Recall"]);
        scheduler.put_back(vec![job("b", &[], now)]);
        scheduler.acked(&redelivery, now);
        assert_eq!(actions(&mut scheduler, now), ["Barrier"]);
        scheduler.moves().barrier_passed(now);
        assert!(!scheduler.is_idle() && actions(&mut scheduler, now) == ["b"] && scheduler.is_idle());
    }

    #[test]
    fn an_open_breaker_lets_one_message_through_each_second_and_outlasts_the_connection() {
        let now = Instant::now();
        let mut scheduler = scheduler(Some(1), &["a", "b", "c"], now);
        scheduler.ran(&mut job("x", &[], now), &Verdict::Failed(Failure::of_timeout(SECOND).into()), now);
        assert_eq!((actions(&mut scheduler, now), scheduler.wake_at(now)), (vec!["a".into()], Some(now + SECOND)));
        assert_eq!(actions(&mut scheduler, now + SECOND), ["b"]);
        assert!(Scheduler::new(&Settings::default(), scheduler.into_memory(true), now).breaker_is_open());
    }

    #[test]
    fn once_stopped_it_starts_nothing() {
        let now = Instant::now();
        let mut scheduler = scheduler(None, &["a"], now);
        scheduler.isolation().expect();
        scheduler.stop();
        assert_eq!((actions(&mut scheduler, now + SECOND), bodies(&scheduler.take_unrun())), (vec![], "a".into()));
    }

    #[test]
    fn only_a_failure_that_may_be_an_outage_counts_towards_the_breaker_and_a_probe_needs_an_idle_worker() {
        let now = Instant::now();
        let (mut scheduler, mut snooze) = (scheduler(Some(1), &["a"], now), Failure::of_timeout(SECOND));
        snooze.snooze = Some(SECOND);
        for (failure, open) in [(Failure::of_panic(&()), false), (snooze, false), (Failure::of_timeout(SECOND), true)] {
            scheduler.ran(&mut job("x", &[], now), &Verdict::Failed(failure.into()), now);
            assert_eq!(scheduler.breaker_is_open(), open);
        }
        assert!(scheduler.poll(now, 1, Demand::default()).is_none());
    }

    #[test]
    fn nothing_starts_until_the_broker_has_the_ack_of_a_last_chance() {
        let now = Instant::now();
        let (mut scheduler, mut job) = (scheduler(None, &[], now), job("x", &[], now));
        job.strikes.state = State::LastChance;
        scheduler.ran(&mut job, &Verdict::CutShort, now);
        assert!(job.moving && !scheduler.is_idle());
    }

    #[test]
    fn the_backlog_waits_while_suspects_are_fetched() {
        let now = Instant::now();
        let mut scheduler = scheduler(None, &[], now);
        scheduler.isolation().expect();
        assert!(!scheduler.is_idle());
        scheduler.admit(job("a", &[], now), now, &ThisProcess);
        assert_eq!(actions(&mut scheduler, now + SECOND), ["Isolate(Fetch)"]);
        scheduler.isolation().fetched(None);
        assert_eq!(actions(&mut scheduler, now + SECOND), ["a"]);
    }
}
