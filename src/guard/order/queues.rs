//! Whose turn it is in each key.

use std::collections::{HashMap, HashSet, VecDeque};

use tokio::time::Instant;

use super::parked::{Parked, Position};
use super::record::{Record, footprint};
use crate::broker::Envelope;
use crate::guard::job::{Job, Key};
use crate::guard::settings::OnPoison;

/// Behind this many parked messages, new ones are parked too, or they would fill the prefetch for long.
const MANY_PARKED: usize = 256;

/// The key of messages whose own key is not known yet.
pub(super) const UNKNOWN: &str = "\0unknown";

pub(super) enum Step {
    Run(Job),
    /// Run a parked message. If it is `tainted`, it may have killed the consumer before this one.
    Unpark {
        key: Key,
        position: u64,
        envelope: Box<Envelope>,
        tainted: bool,
    },
    /// Park these messages of a key, from this position on.
    Park(Key, VecDeque<Job>, u64),
    /// Store a marker with this token.
    Mark(Key, u64),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Turn {
    #[default]
    Nobody,
    /// Its message would be redelivered behind the parked ones, so nothing may be parked now.
    Unrecorded,
    /// Its message is parked, or a marker holds its place.
    Recorded,
    /// Its message was away, and is back for good unless it is copied again.
    Returned,
}

/// The messages of one key: first the one that is away, then the parked ones, then those in memory.
#[derive(Default)]
struct KeyQueue {
    turn: Turn,
    /// The token of the message that is in a delay queue, among the suspects or in the DLQ.
    away: Option<u64>,
    /// What must be in the parked queue before this turn's message is acked.
    owed: Option<Record>,
    /// Position and size.
    parked: VecDeque<(u64, usize)>,
    waiting: VecDeque<Job>,
    /// Messages and notes that claim to be the one that is away.
    claimants: VecDeque<Job>,
    /// An earlier consumer may have been running the first parked message.
    tainted: bool,
}

pub(super) struct KeyQueues {
    on_poison: OnPoison,
    queues: HashMap<Key, KeyQueue>,
    steps: VecDeque<Step>,
    /// Keys whose next message is parked, and has not been read back.
    unread: HashSet<Key>,
    away: usize,
    /// Deliveries that arrived by this time have waited too long.
    overdue: Option<Instant>,
}

impl KeyQueues {
    pub fn new(on_poison: OnPoison) -> Self {
        let (queues, steps, unread) = Default::default();
        Self { on_poison, queues, steps, unread, away: 0, overdue: None }
    }

    pub fn next_step(&mut self) -> Option<Step> {
        self.steps.pop_front()
    }

    /// The keys that wait for a message that is away.
    pub fn away(&self) -> usize {
        self.away
    }

    pub fn has(&self, key: &str) -> bool {
        self.queues.contains_key(key)
    }

    pub fn needs_bodies(&self) -> bool {
        !self.unread.is_empty()
    }

    pub fn waits_for(&self, key: &str, token: Option<u64>) -> bool {
        self.queues.get(key).is_some_and(|queue| token.is_some() && queue.away == token)
    }

    pub fn admit(&mut self, key: Key, job: Job, parked: &mut Parked) {
        let queue = self.queues.entry(key.clone()).or_default();
        if job.claim().is_some() { &mut queue.claimants } else { &mut queue.waiting }.push_back(job);
        self.advance(&key, parked);
    }

    /// Makes the key wait for a copy of the turn's message, and returns the token for that copy.
    pub fn hold(&mut self, key: &Key, parked: &mut Parked) -> u64 {
        let queue = self.queues.entry(key.clone()).or_default();
        if queue.turn == Turn::Returned {
            (queue.turn, queue.owed) = (Turn::Recorded, None);
        }
        *queue.away.get_or_insert_with(|| {
            let token = parked.next_number();
            self.away += 1;
            queue.owed = Some(Record::Marker(token));
            token
        })
    }

    pub fn take_owed(&mut self, key: &Key) -> Option<Record> {
        self.queues.get_mut(key)?.owed.take()
    }

    pub fn end_turn(&mut self, key: &Key, parked: &mut Parked) {
        let Some(queue) = self.queues.get_mut(key) else { return };
        if std::mem::take(&mut queue.turn) == Turn::Returned {
            queue.away = None;
            self.away -= 1;
            parked.marker_released();
        }
        self.advance(key, parked);
    }

    pub fn advance(&mut self, key: &Key, parked: &mut Parked) {
        let Some(queue) = self.queues.get_mut(key) else { return };
        queue.settle_claims(key, parked, &mut self.steps);
        if queue.must_park(key, self.on_poison, self.overdue, parked) {
            // A batch relies on its last message being finished last, and those of different keys finish in any order.
            let count = if &**key == UNKNOWN { 1 } else { queue.waiting.len() };
            let jobs: VecDeque<_> = queue.waiting.drain(..count).collect();
            for job in &jobs {
                let position = parked.next_number();
                parked.sent(position);
                queue.parked.push_back((position, footprint(job.message.envelope())));
            }
            self.steps.push_back(Step::Park(key.clone(), jobs, queue.parked[queue.parked.len() - count].0));
        }
        while queue.turn == Turn::Nobody && queue.away.is_none() {
            let Some(&(position, _)) = queue.parked.front() else {
                let Some(job) = queue.waiting.pop_front() else { return drop(self.queues.remove(key)) };
                queue.turn = Turn::Unrecorded;
                return self.steps.push_back(Step::Run(Job { turn: Some(key.clone()), ..job }));
            };
            if let Some(envelope) = parked.take_body(position) {
                queue.turn = Turn::Recorded;
                let tainted = std::mem::take(&mut queue.tainted);
                self.steps.push_back(Step::Unpark { key: key.clone(), position, envelope, tainted });
            } else if parked.state(position) == Some(Position::Lost) {
                // It is in the DLQ, so the key does as for any message that is quarantined.
                parked.forget(position);
                if self.on_poison != OnPoison::Skip && &**key != UNKNOWN {
                    (queue.away, self.away) = (Some(position), self.away + 1);
                    self.steps.push_back(Step::Mark(key.clone(), position));
                }
            } else {
                let readable = matches!(parked.state(position), Some(Position::Stored(_)));
                return self.unread.extend(readable.then(|| key.clone()));
            }
            queue.parked.pop_front();
        }
    }

    /// Advances each key, the one with the oldest parked message first.
    pub fn advance_all(&mut self, overdue: Option<Instant>, parked: &mut Parked) {
        self.overdue = overdue.or(self.overdue);
        self.unread.clear();
        let mut keys: Vec<_> =
            self.queues.iter().map(|(key, queue)| (queue.parked.front().copied(), key.clone())).collect();
        keys.sort_unstable();
        keys.iter().for_each(|(_, key)| self.advance(key, parked));
    }

    /// Takes over a marker that an earlier consumer left. Of two for one key, the later one holds.
    pub fn adopt_marker(&mut self, key: Key, token: u64) {
        let queue = self.queues.entry(key).or_default();
        self.away += usize::from(queue.away.is_none());
        queue.away = queue.away.max(Some(token));
    }

    /// Takes over a message that an earlier consumer parked. Call it in the order of their positions.
    pub fn adopt_parked(&mut self, key: Key, position: u64, size: usize) {
        let queue = self.queues.entry(key).or_default();
        queue.tainted |= queue.away.is_none() && queue.parked.is_empty();
        queue.parked.insert(queue.parked.partition_point(|(other, _)| *other < position), (position, size));
    }

    /// Stores again the markers whose tokens are not `present`, so that the next consumer also knows that they wait.
    pub fn renew_markers(&mut self, present: &HashSet<u64>) {
        let waiting = self.queues.iter().filter(|(_, queue)| queue.turn == Turn::Nobody);
        let mut gone: Vec<_> = waiting.filter_map(|(key, queue)| Some((queue.away?, key.clone()))).collect();
        gone.retain(|(token, _)| !present.contains(token));
        gone.sort_unstable();
        self.steps.extend(gone.into_iter().map(|(token, key)| Step::Mark(key, token)));
    }

    /// The parked messages to read back next: an even share of `budget` bytes for each key that can run.
    pub fn wanted(&self, budget: usize, parked: &Parked) -> HashSet<u64> {
        let mut runnable: Vec<_> =
            self.queues.values().filter(|queue| queue.away.is_none()).map(|queue| &queue.parked).collect();
        runnable.retain(|positions| !positions.is_empty());
        runnable.sort_unstable_by_key(|positions| positions[0]);
        let share = budget / runnable.len().max(1);
        let (mut wanted, mut total) = (HashSet::new(), 0);
        for positions in runnable {
            let limit = budget.min(total + share.max(1));
            for (position, size) in positions {
                if total >= limit || !matches!(parked.state(*position), Some(Position::Stored(_))) {
                    break;
                }
                wanted.insert(*position);
                total += size;
            }
        }
        wanted
    }
}

impl KeyQueue {
    fn settle_claims(&mut self, key: &Key, parked: &mut Parked, steps: &mut VecDeque<Step>) {
        while self.turn == Turn::Nobody
            && let Some(job) = self.claimants.pop_front()
        {
            let token = job.claim().and_then(|(_, token)| token);
            let lost = token.filter(|position| parked.state(*position) == Some(Position::Lost));
            let lost = lost.and_then(|position| self.parked.binary_search_by_key(&position, |(other, _)| *other).ok());
            // A note with no token frees the key whatever it waits for.
            if self.away.is_some() && (token.is_none() || token == self.away) {
                (self.turn, self.owed) = (Turn::Returned, self.away.map(Record::Release));
                steps.push_back(Step::Run(Job { turn: Some(key.clone()), ..job }));
            } else if job.is_note() || job.is_suspect() {
                // A suspect that its key does not wait for is a duplicate, and needs no turn.
                if let Some((position, _)) = lost.and_then(|index| self.parked.remove(index)) {
                    parked.forget(position)
                }
                steps.push_back(Step::Run(job));
            } else if let Some((position, _)) = lost.map(|index| self.parked[index]) {
                // An operator has replayed it ahead of its turn.
                parked.sent(position);
                steps.push_back(Step::Park(key.clone(), [job].into(), position));
            } else {
                self.waiting.push_back(job);
            }
        }
    }

    fn must_park(&self, key: &str, on_poison: OnPoison, overdue: Option<Instant>, parked: &Parked) -> bool {
        let parking =
            || self.parked.back().is_some_and(|(position, _)| parked.state(*position) == Some(Position::Sent));
        if self.waiting.is_empty() || self.turn == Turn::Unrecorded || parking() {
            return false;
        }
        // A redelivery that waits has its count raised by each crash.
        let cannot_run = self.turn != Turn::Nobody || !self.parked.is_empty() || key == UNKNOWN;
        let mut ends = self.waiting.front().into_iter().chain(self.waiting.back());
        self.away.is_some()
            // With one key, a full prefetch holds up no other.
            || (self.parked.len() > MANY_PARKED && on_poison != OnPoison::Block)
            || ends.any(|job| Some(job.arrived) <= overdue || (job.strikes.must_be_copied() && cannot_run))
    }
}
