//! Whose turn it is in each key. This does no I/O: it says what to do, as [`Step`]s.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::RangeInclusive;

use tokio::time::Instant;

use super::record::Record;
use crate::broker::Envelope;
use crate::guard::job::{Job, Key};

/// Behind this many parked messages, new ones are parked too, or they would fill the prefetch for long.
const CROWD: usize = 256;

pub(in crate::guard) enum Step {
    Run(Job),
    /// Run a parked message, as a suspect if `suspect`.
    Unpark {
        key: Key,
        position: u64,
        envelope: Box<Envelope>,
        suspect: bool,
    },
    /// Park these messages of a key, at these positions.
    Park(Key, VecDeque<Job>, RangeInclusive<u64>),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Turn {
    #[default]
    Nobody,
    /// Its message would be redelivered behind the parked ones, so nothing may be parked now.
    Unrecorded,
    /// Its message is parked, or a marker holds its place.
    Recorded,
}

/// The messages of one key: first the one that is away, then the parked ones, then those in memory.
#[derive(Default)]
struct Line {
    turn: Turn,
    /// The token of the message that is in a delay queue, among the suspects or in the DLQ.
    away: Option<u64>,
    /// What must be in the parked queue before this turn's message is acked.
    owed: Option<Record>,
    /// The turn's message is back for good, unless it is copied again.
    returning: bool,
    /// Position and size.
    parked: VecDeque<(u64, usize)>,
    waiting: VecDeque<Job>,
    /// Messages and notes that claim to be the one that is away.
    claimants: VecDeque<Job>,
    /// The first parked message may have killed the consumer before this one.
    tainted: bool,
}

#[derive(Default)]
pub(in crate::guard) struct Lines {
    lines: HashMap<Key, Line>,
    pub steps: VecDeque<Step>,
    /// The last position or token given out.
    pub(super) last: u64,
    /// The positions that are parked and not finished, and whether their whole batch is confirmed.
    pub(super) positions: HashMap<u64, bool>,
    /// Parked messages that have been read back.
    pub(super) shelf: HashMap<u64, Box<Envelope>>,
    /// Keys whose next message is parked and not on the shelf.
    pub(super) hungry: HashSet<Key>,
    pub(super) away: usize,
    /// About how many markers and releases are void, and still to be acked.
    pub(super) litter: usize,
    /// Deliveries that arrived before this time have waited too long.
    pub(super) overdue: Option<Instant>,
    /// There is one key, so a full prefetch holds up no other.
    pub(super) single: bool,
}

impl Lines {
    pub(super) fn admit(&mut self, key: Key, job: Job) {
        let line = self.lines.entry(key.clone()).or_default();
        if job.claim().is_some() { &mut line.claimants } else { &mut line.waiting }.push_back(job);
        self.advance(&key);
    }

    /// Gives a fetched suspect its key's turn. If the key does not wait for it, it is a duplicate, and needs none.
    pub fn resume(&mut self, job: &mut Job) {
        let Some((key, token)) = job.claim() else { return };
        if let Some(line) = self.lines.get_mut(key).filter(|line| line.away == token && line.turn == Turn::Nobody) {
            line.welcome_back();
            job.turn = Some(key.into());
        }
    }

    /// Makes the key wait for a copy of the turn's message, and returns the token for that copy.
    pub fn hold(&mut self, key: &Key) -> u64 {
        let line = self.lines.entry(key.clone()).or_default();
        (line.returning, line.owed) = (false, None);
        *line.away.get_or_insert_with(|| {
            self.last += 1;
            self.away += 1;
            line.owed = Some(Record::Marker(self.last));
            self.last
        })
    }

    pub(super) fn take_owed(&mut self, key: &Key) -> Option<Record> {
        self.lines.get_mut(key)?.owed.take()
    }

    pub fn end_turn(&mut self, key: &Key) {
        let Some(line) = self.lines.get_mut(key) else { return };
        line.turn = Turn::Nobody;
        if std::mem::take(&mut line.returning) {
            line.away = None;
            self.away -= 1;
            self.litter += 2;
        }
        self.advance(key);
    }

    pub(super) fn advance(&mut self, key: &Key) {
        let Some(line) = self.lines.get_mut(key) else { return };
        let run = |job| Step::Run(Job { turn: Some(key.clone()), ..job });
        while line.turn == Turn::Nobody
            && let Some(job) = line.claimants.pop_front()
        {
            // A note with no token frees the key whatever it waits for.
            if line.away.is_some() && job.claim().is_some_and(|(_, token)| token.is_none() || token == line.away) {
                line.welcome_back();
                self.steps.push_back(run(job));
            } else if job.is_note() {
                self.steps.push_back(Step::Run(job));
            } else {
                line.waiting.push_back(job);
            }
        }

        let ends = || line.waiting.front().into_iter().chain(line.waiting.back());
        let behind_parked = line.turn == Turn::Recorded || !line.parked.is_empty();
        let must_not_wait = line.away.is_some()
            || (line.parked.len() > CROWD && !self.single)
            // A suspect that waits has its count raised by each crash.
            || ends().any(|job| Some(job.arrived) <= self.overdue || (job.suspect && behind_parked));
        let parking = line.parked.back().is_some_and(|(position, _)| !self.positions[position]);
        if must_not_wait && line.turn != Turn::Unrecorded && !parking && !line.waiting.is_empty() {
            let first = self.last + 1;
            for job in &line.waiting {
                self.last += 1;
                self.positions.insert(self.last, false);
                line.parked.push_back((self.last, super::record::footprint(job.message.envelope())));
            }
            self.steps.push_back(Step::Park(key.clone(), std::mem::take(&mut line.waiting), first..=self.last));
        }

        if line.turn != Turn::Nobody || line.away.is_some() {
            return;
        }
        if let Some(&(position, _)) = line.parked.front() {
            if let Some(envelope) = self.shelf.remove(&position) {
                line.parked.pop_front();
                line.turn = Turn::Recorded;
                let suspect = std::mem::take(&mut line.tainted);
                self.steps.push_back(Step::Unpark { key: key.clone(), position, envelope, suspect });
            } else if self.positions.get(&position) == Some(&true) {
                self.hungry.insert(key.clone());
            }
        } else if let Some(job) = line.waiting.pop_front() {
            line.turn = Turn::Unrecorded;
            self.steps.push_back(run(job));
        } else {
            self.lines.remove(key);
        }
    }

    pub(super) fn advance_all(&mut self) {
        self.hungry.clear();
        let mut keys: Vec<_> =
            self.lines.iter().map(|(key, line)| (line.parked.front().copied(), key.clone())).collect();
        keys.sort_unstable();
        keys.iter().for_each(|(_, key)| self.advance(key));
    }

    pub(super) fn waits_for(&self, key: &str, token: u64) -> bool {
        self.lines.get(key).is_some_and(|line| line.away == Some(token))
    }

    /// Takes over a marker that an earlier consumer left. Of two for one key, the later one holds.
    pub(super) fn adopt_marker(&mut self, key: Key, token: u64) {
        let line = self.lines.entry(key).or_default();
        self.away += usize::from(line.away.is_none());
        line.away = line.away.max(Some(token));
    }

    /// Takes over a message that an earlier consumer parked. Call it in the order of their positions.
    pub(super) fn adopt_parked(&mut self, key: Key, position: u64, size: usize) {
        let line = self.lines.entry(key).or_default();
        line.tainted |= line.away.is_none() && line.parked.is_empty();
        line.parked.insert(line.parked.partition_point(|(other, _)| *other < position), (position, size));
        self.positions.insert(position, true);
    }

    /// The parked messages to read back next: an even share of `budget` bytes for each key that can run.
    pub(super) fn wanted(&self, budget: usize) -> HashSet<u64> {
        let runnable = || self.lines.values().filter(|line| line.away.is_none() && !line.parked.is_empty());
        let share = budget / runnable().count().max(1);
        let (mut wanted, mut total) = (HashSet::new(), 0);
        for line in runnable() {
            let limit = budget.min(total + share.max(1));
            for (position, size) in line.parked.iter().take_while(|(position, _)| self.positions[position]) {
                if total >= limit {
                    break;
                }
                wanted.insert(*position);
                total += size;
            }
        }
        wanted
    }
}

impl Line {
    fn welcome_back(&mut self) {
        self.turn = Turn::Recorded;
        self.returning = true;
        self.owed = self.away.map(Record::Release);
    }
}
