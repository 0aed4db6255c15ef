//! Keeps order within a key, across retries, crashes and failovers, with no store but the broker.
//!
//! When a key's message goes away (to a delay queue, the suspects or the DLQ), its copy is confirmed first, then a
//! marker in the parked queue, and only then is it acked. The key's later messages follow the marker there. When the
//! message comes back and is resolved, a release is confirmed before its ack, and the parked ones are read back.
//! A consumer that becomes active reads the parked queue before it runs anything. A crash between any two of these
//! steps leaves a duplicate, never a gap.
//!
//! In a guard with no ordering no message has a key, so each passes straight through.

mod batch;
mod key_check;
mod parked;
mod queues;
mod record;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

pub(super) use record::{ANSWER, Record, Scan, Search, scan};

use super::job::{Job, Key, Source};
use super::republish::Republish;
use super::settings::OnPoison;
use super::strikes::Strikes;
use crate::broker::{Envelope, Receipt};
use batch::Batch;
use key_check::{Allowed, KeyCheck};
use parked::Parked;
use queues::{KeyQueues, Step, UNKNOWN};

/// The most memory for parked messages that are read back.
const READ_BACK_BYTES: usize = 64 << 20;
const KEY_BYTES: usize = 255;
/// The key of all messages under [`OnPoison::Block`].
const WHOLE_QUEUE: &str = "*";

#[derive(Debug)]
pub(super) enum Action {
    /// It is this message's turn.
    Run(Job),
    /// Call the key function, and answer with [`Order::keyed`].
    FindKey(Job),
    /// The key function kills the process on this message.
    Condemn(Job),
    /// Make a job of a parked message, and answer with [`Order::unparked`].
    Unpark {
        key: Key,
        position: u64,
        envelope: Box<Envelope>,
        strikes: Strikes,
    },
    /// Answer each confirm with [`Order::parked`].
    Park(Job, Republish),
    /// Answer the confirm with [`Order::stored`].
    Store(Key, Record),
    /// Close the reader, if there is one, and read again.
    Scan(Search),
    /// On the reader's channel.
    Ack(Receipt),
    CloseReader,
}

/// What the rest of the guard is doing.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    pub ending: bool,
    /// No message waits to run, runs or is being copied.
    pub idle: bool,
    /// More than a prefetch of messages wait to run.
    pub crowded: bool,
    /// No suspect of this process has its last chance.
    pub may_call: bool,
    /// No redelivery is still being moved.
    pub moved: bool,
    /// A marker from before this time, in Unix microseconds, may be followed by a last chance.
    pub last_chance_before: u64,
    /// How long a delivery may be held.
    pub max_wait: Duration,
}

/// `P` is the proof that a copy is stored.
pub(super) struct Order<P> {
    on_poison: Option<OnPoison>,
    /// Deliveries that wait for the first reading of the parked queue. `None` once that is done.
    early: Option<Vec<Job>>,
    key_check: KeyCheck,
    queues: KeyQueues,
    parked: Parked,
    /// By their first position.
    batches: HashMap<u64, Batch<P>>,
    /// The parked queue holds less than it should.
    verify: bool,
    expected_depth: usize,
    actions: VecDeque<Action>,
}

impl<P> Order<P> {
    pub fn new(on_poison: Option<OnPoison>) -> Self {
        let (key_check, parked, batches, actions) = Default::default();
        let (early, queues) = (on_poison.map(|_| Vec::new()), KeyQueues::new(on_poison.unwrap_or(OnPoison::Skip)));
        Self { on_poison, early, key_check, queues, parked, batches, verify: false, expected_depth: 0, actions }
    }

    /// Whether this is the queue's active consumer, and knows what is parked.
    pub fn is_active(&self) -> bool {
        self.early.is_none()
    }

    pub fn is_idle(&self) -> bool {
        self.parked.is_closed() && !self.queues.needs_bodies() && !self.awaits_keys() && !self.verify
    }

    pub fn awaits_keys(&self) -> bool {
        !self.key_check.is_empty()
    }

    /// The keys that wait, and the messages behind them.
    pub fn waiting(&self) -> (usize, usize) {
        (self.queues.away(), self.parked.len())
    }

    /// Puts a delivery behind the earlier ones of its key, or returns it if it has none.
    pub fn admit(&mut self, job: Job) -> Option<Job> {
        let Some(on_poison) = self.on_poison else { return Some(job) };
        if let Some(early) = &mut self.early {
            early.push(job);
            return None;
        }
        let distrust_keys = || self.key_check.is_suspected() && job.strikes.must_be_copied();
        let key = match job.claim() {
            // A suspect that its key does not wait for is a duplicate.
            Some((key, token)) if job.is_suspect() && !self.queues.waits_for(key, token) => return Some(job),
            Some((key, token)) if token.is_some() || on_poison != OnPoison::Block => key,
            None if job.is_note() || job.is_suspect() => return Some(job),
            _ if on_poison == OnPoison::Block => WHOLE_QUEUE,
            _ if distrust_keys() || self.queues.has(UNKNOWN) => UNKNOWN,
            _ => {
                self.key_check.push(job);
                return None;
            }
        };
        self.queues.admit(shorten(key), job, &mut self.parked);
        None
    }

    /// Takes the key of a message, and returns the message if it has none.
    pub fn keyed(&mut self, mut job: Job, key: Option<&str>) -> Option<Job> {
        let unknown = job.turn.take();
        let keyless = match key {
            Some(key) => {
                self.queues.admit(shorten(key), job, &mut self.parked);
                None
            }
            None => Some(job),
        };
        if let Some(key) = unknown {
            self.queues.end_turn(&key, &mut self.parked)
        }
        keyless
    }

    /// Takes the job of a parked message, and returns it if it may run.
    pub fn unparked(&mut self, job: Job) -> Option<Job> {
        if job.turn.as_deref() != Some(UNKNOWN) {
            return Some(job);
        }
        self.key_check.push(job);
        None
    }

    /// Makes the key of `job` wait for this copy, if it must, and returns the key and token for the copy to carry.
    pub fn claim(&mut self, job: &Job, copy: &Republish) -> Option<(Key, u64)> {
        let goes_on = |key: &&Key| copy.is_final() && (self.on_poison == Some(OnPoison::Skip) || ***key == *UNKNOWN);
        let key = job.turn.as_ref().filter(|key| !goes_on(key))?;
        Some((key.clone(), self.queues.hold(key, &mut self.parked)))
    }

    /// What must be in the parked queue before `job` is acked.
    pub fn take_owed(&mut self, job: &Job) -> Option<(Key, Record)> {
        let key = job.turn.as_ref()?;
        Some((key.clone(), self.queues.take_owed(key)?))
    }

    /// A message is done with. Returns its source, unless that is the parked queue, which is acked from here.
    pub fn finish(&mut self, job: Job) -> Option<Source> {
        let source = match job.source {
            Source::Parked(position) => {
                self.actions.extend(self.parked.finish(position).map(Action::Ack));
                None
            }
            source => Some(source),
        };
        if let Some(key) = job.turn {
            self.queues.end_turn(&key, &mut self.parked)
        }
        source
    }

    /// The broker has closed the reader's channel, as at a consumer time-out, so its receipts are worthless.
    pub fn reader_closed(&mut self) {
        if self.parked.open_since().is_some() {
            self.parked.close()
        }
    }

    /// Takes the confirm of a parked copy, and returns the originals that may now be acked.
    pub fn parked(&mut self, batch: u64, job: Job, proof: P) -> Vec<(Job, P)> {
        let Some(pending) = self.batches.get_mut(&batch) else { return Vec::new() };
        self.actions.extend(pending.confirmed(job, proof).map(|(job, copy)| Action::Park(job, copy)));
        let stored = pending.is_stored().then(|| self.batches.remove(&batch)).flatten();
        let Some((key, positions, originals)) = stored.map(Batch::finish) else { return Vec::new() };
        self.parked.stored(positions);
        self.queues.advance(&key, &mut self.parked);
        originals
    }

    pub fn stored(&mut self, record: Record) {
        self.key_check.stored(record);
        matches!(record, Record::Release(_)).then(|| self.parked.marker_released());
    }

    /// Takes a reading. Returns the deliveries that waited for it, to be admitted again, and how many parked messages
    /// are lost. `clock` is in Unix microseconds.
    pub fn scanned(&mut self, scan: Scan, now: Instant, clock: u64) -> (Vec<Job>, usize) {
        let (first, exhaustive) = (!self.is_active(), scan.exhaustive);
        self.parked.number_from(clock);
        let mut findings = self.parked.absorb(scan, now);
        let mut tokens = HashSet::new();
        for (key, token, receipt) in findings.markers {
            let holds = match KeyCheck::position_in(&key) {
                Some(position) => {
                    first.then(|| self.key_check.adopt(position, token));
                    self.key_check.is_using(token)
                        || position.is_some_and(|position| self.parked.state(position).is_some())
                }
                None if first => {
                    self.queues.adopt_marker(key, token);
                    true
                }
                None => self.queues.waits_for(&key, Some(token)),
            };
            tokens.insert(token);
            findings.void.extend((!holds).then_some(receipt));
        }
        findings.messages.into_iter().for_each(|(key, position, size)| self.queues.adopt_parked(key, position, size));
        self.actions.extend(findings.void.into_iter().map(Action::Ack));
        if exhaustive {
            self.queues.renew_markers(&tokens);
        }
        self.queues.advance_all(None, &mut self.parked);
        (self.early.take().unwrap_or_default(), findings.lost)
    }

    /// Parks the deliveries that arrived by this time, and still wait for their turn.
    pub fn park_overdue(&mut self, time: Option<Instant>) {
        self.queues.advance_all(time, &mut self.parked);
    }

    /// The broker is being asked for the parked queue's depth. What is parked from now on may not be in its answer.
    pub fn expect_depth(&mut self) {
        self.expected_depth = self.parked.least_depth(self.queues.away());
    }

    pub fn check_depth(&mut self, depth: u32) {
        let least = self.expected_depth.min(self.parked.least_depth(self.queues.away()));
        self.verify |= self.parked.has_unseen() || (depth as usize) < least;
    }

    pub fn poll(&mut self, now: Instant, conditions: Conditions) -> Option<Action> {
        self.on_poison?;
        loop {
            if let Some(action) = self.actions.pop_front() {
                return Some(action);
            }
            match self.queues.next_step() {
                Some(Step::Run(job)) if job.turn.as_deref() == Some(UNKNOWN) => self.key_check.push(job),
                Some(Step::Run(job)) => return Some(Action::Run(job)),
                Some(Step::Mark(key, token)) => return Some(Action::Store(key, Record::Marker(token))),
                Some(Step::Unpark { key, position, envelope, tainted }) => {
                    // Any message with no key may have been running under its own.
                    let strikes = if tainted || &*key == UNKNOWN { Strikes::TAINTED } else { Strikes::default() };
                    return Some(Action::Unpark { key, position, envelope, strikes });
                }
                Some(Step::Park(key, jobs, first)) => {
                    let (batch, copies) = Batch::start(key, jobs, first);
                    self.batches.insert(first, batch);
                    self.actions.extend(copies.into_iter().map(|(job, copy)| Action::Park(job, copy)));
                }
                None if conditions.ending => return None,
                None => return self.check_keys(conditions).or_else(|| self.read(now, conditions)),
            }
        }
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        self.parked.keep_until().filter(|time| now < *time)
    }

    fn check_keys(&mut self, conditions: Conditions) -> Option<Action> {
        let last_chance_before = if conditions.idle { conditions.last_chance_before } else { 0 };
        let allowed = Allowed { calls: conditions.may_call, parked: conditions.moved, last_chance_before };
        let step = self.key_check.poll(allowed, || self.parked.next_number())?;
        Some(match step {
            key_check::Step::Call(job) => Action::FindKey(job),
            key_check::Step::Store(key, record) => Action::Store(key, record),
            key_check::Step::Condemn(job) => Action::Condemn(job),
        })
    }

    fn read(&mut self, now: Instant, Conditions { idle, crowded, max_wait, .. }: Conditions) -> Option<Action> {
        let idle = idle && !self.awaits_keys();
        let exhaustive = self.verify || self.early.as_ref().is_some_and(|early| !early.is_empty());
        let all = exhaustive || self.parked.wants_sweep(idle);
        if self.parked.is_reading() {
            None
        } else if all || (self.queues.needs_bodies() && !crowded) {
            if !idle && self.wake_at(now).is_some() {
                return None;
            }
            self.verify = false;
            self.parked.start_reading(now, all);
            Some(Action::Scan(Search { wanted: self.queues.wanted(READ_BACK_BYTES, &self.parked), all, exhaustive }))
        } else if self.parked.open_since().is_some_and(|since| idle || since + max_wait <= now) {
            self.parked.close();
            Some(Action::CloseReader)
        } else {
            None
        }
    }
}

fn shorten(key: &str) -> Key {
    key[..key.floor_char_boundary(KEY_BYTES)].into()
}
