//! Finds the message that kills the process: says which suspects may run now, and whether anything else may.
//!
//! Suspects are fetched only to start at once, so a crash strikes none but those that ran. Each strike divides the
//! number of messages that may run beside one by eight. Strikes never condemn, since a kill from outside, a lost
//! connection or a look gives them too. What condemns is the loss of a last chance: a second run alone, on a copy that
//! is marked just then, on a connection that has been up for a while, with no other handler of the process running.

mod moves;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;
use uuid::Uuid;

pub(super) use moves::Moves;

use super::job::Job;
use super::strikes::{SUSPECT, State};

const SHRINK: usize = 8;
/// How long the connection must be up for a last chance, so that a process in a crash loop gives none.
const STABLE: Duration = Duration::from_secs(10);
/// The same, once this guard has lost a connection.
const STABLE_AGAIN: Duration = Duration::from_secs(30);
/// A suspect that has waited this long gets its last chance anyway, so that it still ends.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// Bounded, in case the suspect is what breaks the connection.
const MAX_PARDONS: u32 = 3;
/// Redeliveries come in a burst. All must be moved before a suspect runs, or its crash raises their counts unseen.
const QUIET: Duration = Duration::from_millis(100);
/// The most suspects that are held while their copies await a confirm.
const MAX_SETTLING: usize = 256;
/// How many duplicates may be ahead of a marked copy, beyond one for each suspect.
const SPARE_REPEATS: usize = 32;

/// What a guard remembers from one connection to the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct History {
    lost_connection: bool,
    /// The last chance that the guard outlived, and how often it has.
    interrupted: Option<(Uuid, u32)>,
}

#[derive(Debug)]
pub(super) enum Action {
    Run(Vec<Job>),
    Request(Request),
}

#[derive(Debug)]
pub(super) enum Request {
    /// Get a suspect, and answer with [`Isolation::fetched`].
    Fetch,
    /// Wait until no handler of the process runs, let none start, and answer with [`Isolation::locked`].
    Lock,
    Unlock,
    /// Copy a suspect to the end of its queue, marked with `last_chance`.
    Requeue {
        job: Job,
        last_chance: Option<Uuid>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// Suspects run in groups. Those that are due for a last chance go to the end of the queue.
    Groups,
    /// Only those are left, and the connection is too young.
    Waiting,
    /// A last chance is due, and this guard's handlers are finishing.
    Draining,
    /// Those of the process's other guards are.
    Locking,
    /// The next one that is due will be marked.
    Locked,
    /// The copy with this id is on its way through the queue.
    Marked(Uuid),
    Running(Uuid),
    /// It has run, and the broker must have its ack before anything else does.
    Settling(Uuid),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Queue {
    Empty,
    MayHaveMore,
    /// `again` is set if a suspect was stored after the request left.
    Fetching {
        again: bool,
    },
}

/// What the rest of the guard allows.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    /// The messages that are in the pool, suspects included.
    pub running: usize,
    /// A worker is idle, and the breaker lets a message through.
    pub may_start: bool,
    /// No redelivery is still being moved.
    pub moved: bool,
}

pub(super) struct Isolation {
    /// The size of the first group.
    capacity: usize,
    batch_size: usize,
    history: History,
    stable_at: Instant,
    quiet_at: Instant,
    stage: Stage,
    queue: Queue,
    stopping: bool,
    /// Fetched and not acked.
    unacked: usize,
    /// Those of them that wait to start.
    held: VecDeque<Job>,
    /// Those that run, counted by the size of their group.
    running: BTreeMap<usize, usize>,
    /// The ids that were sent to the end of the queue. When one comes again, the whole queue has been seen.
    passed: HashSet<Uuid>,
    repeats: usize,
    requests: VecDeque<Request>,
}

impl Isolation {
    pub fn new(capacity: usize, batch_size: usize, history: History, now: Instant) -> Self {
        Self {
            capacity,
            batch_size,
            history,
            stable_at: now + if history.lost_connection { STABLE_AGAIN } else { STABLE },
            quiet_at: now + QUIET,
            stage: Stage::Groups,
            queue: Queue::Empty,
            stopping: false,
            unacked: 0,
            held: VecDeque::new(),
            running: BTreeMap::new(),
            passed: HashSet::new(),
            repeats: 0,
            requests: VecDeque::new(),
        }
    }

    /// What to start the next session with.
    pub fn into_history(self, lost_connection: bool) -> History {
        let mut history = self.history;
        history.lost_connection |= lost_connection;
        if let Stage::Marked(id) | Stage::Running(id) | Stage::Settling(id) = self.stage {
            let earlier = history.interrupted.filter(|(other, _)| *other == id).map_or(0, |(_, times)| times);
            history.interrupted = Some((id, earlier + 1));
        }
        history
    }

    pub fn saw_redelivery(&mut self, now: Instant) {
        self.quiet_at = now + QUIET;
    }

    /// The queue has suspects that this guard may not have seen.
    pub fn expect(&mut self) {
        if self.stage == Stage::Waiting {
            self.enter(Stage::Groups);
        }
        self.fetch_again();
    }

    /// Takes the answer to [`Request::Fetch`]. A last chance that this guard knows not to have crashed is not lost.
    pub fn fetched(&mut self, job: Option<&mut Job>) {
        let again = job.is_some() || self.queue == Queue::Fetching { again: true };
        self.queue = if again { Queue::MayHaveMore } else { Queue::Empty };
        let Some(job) = job else { return };
        self.unacked += 1;
        let Some(id) = job.suspect_id().filter(|_| job.strikes.state == State::LastChanceLost) else { return };
        let outlived = self.history.interrupted.is_some_and(|(other, times)| other == id && times <= MAX_PARDONS);
        if self.stage == Stage::Marked(id) {
            self.enter(Stage::Groups);
        } else if !outlived {
            return;
        }
        job.strikes.state = State::Unstored;
    }

    /// Takes a suspect that may run. `wall_clock` is in Unix milliseconds, and `new_id` is for one that has none.
    pub fn admit(&mut self, job: Job, now: Instant, wall_clock: u64, new_id: impl FnOnce() -> Uuid) {
        let (id, marked) = (job.suspect_id(), job.strikes.state == State::LastChance);
        let due = job.strikes.count > SUSPECT && self.group_size(job.strikes.count - 1) == 1;
        let since =
            id.and_then(|id| id.get_timestamp()).map_or(wall_clock, |time| time.to_unix().0.saturating_mul(1000));
        let fair = due && since < self.last_chance_before(now, wall_clock);
        let seen = |passed: &mut HashSet<_>| id.is_some_and(|id| !passed.insert(id));
        let mut last_chance = None;
        match self.stage {
            Stage::Marked(ours) if marked && id == Some(ours) => {
                if !self.stopping {
                    self.stage = Stage::Running(ours);
                    return self.held.push_back(job);
                }
                self.enter(Stage::Groups);
            }
            Stage::Locked if fair => {
                let id = id.unwrap_or_else(new_id);
                last_chance = Some(id);
                self.passed.clear();
                (self.stage, self.repeats) = (Stage::Marked(id), 0);
            }
            Stage::Locked | Stage::Marked(_) if seen(&mut self.passed) => {
                // Duplicates share an id, so it takes more to show that another guard has the one that is wanted.
                self.repeats += 1;
                if self.repeats > self.passed.len() + SPARE_REPEATS {
                    self.enter(Stage::Groups);
                }
            }
            _ if self.stopping => {}
            Stage::Groups | Stage::Waiting if !due && !marked => return self.held.push_back(job),
            // In a crash loop there may be no time for a second pass.
            Stage::Groups if fair && now < self.stable_at && self.held.is_empty() => self.enter(Stage::Draining),
            Stage::Groups if seen(&mut self.passed) => {
                self.enter(if fair && self.held.is_empty() { Stage::Draining } else { Stage::Waiting })
            }
            _ => {}
        }
        self.requests.push_back(Request::Requeue { job, last_chance });
    }

    pub fn locked(&mut self) {
        if self.stage == Stage::Locking {
            self.stage = Stage::Locked;
            self.fetch_again();
        } else {
            self.requests.push_back(Request::Unlock);
        }
    }

    pub fn ran(&mut self, job: &Job) {
        let size = self.group_size(job.strikes.count);
        self.running.entry(size).and_modify(|count| *count -= 1);
        self.running.retain(|_, count| *count > 0);
        if let Stage::Running(id) = self.stage
            && job.strikes.state == State::LastChance
        {
            self.stage = Stage::Settling(id);
        }
    }

    /// A suspect was acked. Its copy may be in the queue.
    pub fn acked(&mut self) {
        self.unacked -= 1;
        self.fetch_again();
    }

    /// Runs no more suspects. A marked copy is still fetched and unmarked, or a look at the queue would condemn it.
    pub fn stop(&mut self) {
        self.stopping = true;
        if matches!(self.stage, Stage::Draining | Stage::Locking | Stage::Locked) || !self.held.is_empty() {
            self.enter(Stage::Groups);
        }
        self.requests.extend(self.held.drain(..).map(|job| Request::Requeue { job, last_chance: None }));
    }

    pub fn poll(&mut self, now: Instant, conditions: Conditions) -> Option<Action> {
        let gone = self.queue == Queue::Empty && conditions.moved;
        match self.stage {
            Stage::Waiting if self.stable_at <= now && self.held.is_empty() => self.expect(),
            Stage::Draining if conditions.running == 0 => {
                self.stage = Stage::Locking;
                self.requests.push_back(Request::Lock);
            }
            Stage::Settling(_) if conditions.moved => self.enter(Stage::Groups),
            Stage::Locked | Stage::Marked(_) if gone => self.enter(Stage::Groups),
            Stage::Groups if gone => self.passed.clear(),
            _ => {}
        }
        if let Some(request) = self.requests.pop_front() {
            return Some(Action::Request(request));
        }
        if !self.has_work() || now < self.quiet_at || !(conditions.may_start || self.stopping) {
            return None;
        }
        let (fit, room) = self.room(conditions.running);
        if self.wants_to_fetch() && (self.stopping || (room && self.held.len() < self.batch_size)) {
            if self.queue != Queue::MayHaveMore {
                return None;
            }
            self.queue = Queue::Fetching { again: false };
            return Some(Action::Request(Request::Fetch));
        }
        if fit == 0 || !conditions.moved {
            return None;
        }
        let jobs: Vec<_> = self.held.drain(..fit.min(self.batch_size)).collect();
        for job in &jobs {
            *self.running.entry(self.group_size(job.strikes.count)).or_default() += 1;
        }
        Some(Action::Run(jobs))
    }

    /// Whether messages of the work queue must wait.
    pub fn holds_back(&self) -> bool {
        self.has_work()
            || self.running.first_key_value().is_some_and(|(size, _)| *size < self.capacity)
            || !matches!(self.stage, Stage::Groups | Stage::Waiting)
    }

    pub fn is_idle(&self) -> bool {
        self.stage == Stage::Groups && self.queue == Queue::Empty && self.unacked == 0
    }

    pub fn is_running(&self) -> bool {
        !self.running.is_empty() || !self.held.is_empty()
    }

    /// A last chance is fair now for a message that has waited since before this time. Both are in Unix milliseconds.
    pub fn last_chance_before(&self, now: Instant, wall_clock: u64) -> u64 {
        if self.stable_at <= now { u64::MAX } else { wall_clock.saturating_sub(LONGEST_WAIT.as_millis() as u64) }
    }

    pub fn holds_deliveries(&self) -> bool {
        self.unacked > 0
    }

    /// Whether a session that is stopping must still wait for it.
    pub fn is_settling(&self) -> bool {
        matches!(self.queue, Queue::Fetching { .. }) || matches!(self.stage, Stage::Marked(_))
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let quiet = self.has_work().then_some(self.quiet_at);
        let stable = (self.stage == Stage::Waiting).then_some(self.stable_at);
        quiet.into_iter().chain(stable).filter(|time| now < *time).min()
    }

    fn has_work(&self) -> bool {
        !self.held.is_empty() || self.wants_to_fetch()
    }

    fn wants_to_fetch(&self) -> bool {
        let settling = || self.unacked - self.held.len() - self.running.values().sum::<usize>();
        let stage_fetches = match self.stage {
            Stage::Marked(_) => true,
            Stage::Groups | Stage::Locked => !self.stopping,
            _ => false,
        };
        self.queue != Queue::Empty && stage_fetches && settling() < MAX_SETTLING
    }

    /// How many of the held suspects may start beside `running` messages, and whether one more then might.
    fn room(&self, running: usize) -> (usize, bool) {
        let mut limit = self.running.first_key_value().map_or(self.capacity, |(size, _)| *size);
        for (ahead, job) in self.held.iter().enumerate() {
            limit = limit.min(self.group_size(job.strikes.count));
            if running + ahead >= limit {
                return (ahead, false);
            }
        }
        (self.held.len(), running + self.held.len() < limit)
    }

    /// The most messages that may run while one with so many strikes does, itself included.
    fn group_size(&self, strikes: u32) -> usize {
        self.capacity.div_ceil(SHRINK.saturating_pow(strikes.saturating_sub(SUSPECT)))
    }

    fn fetch_again(&mut self) {
        self.queue = match self.queue {
            Queue::Fetching { .. } => Queue::Fetching { again: true },
            _ => Queue::MayHaveMore,
        };
    }

    fn enter(&mut self, stage: Stage) {
        if !matches!(self.stage, Stage::Groups | Stage::Waiting | Stage::Draining | Stage::Locking) {
            self.requests.push_back(Request::Unlock);
        }
        self.passed.clear();
        (self.stage, self.repeats) = (stage, 0);
    }
}
