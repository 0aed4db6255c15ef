//! What the active consumer knows of the parked queue, and when it reads it again.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use super::record::{Found, Record, Scan};
use crate::broker::{Envelope, Receipt};
use crate::guard::job::Key;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Position {
    /// Its batch is not confirmed yet.
    Sent,
    /// Confirmed after this many readings had started.
    Stored(u64),
    /// One reading did not find it. Another reader may have been holding it.
    Unseen,
    /// Two did not. The broker has dead-lettered it, or someone has purged it.
    Lost,
}

#[derive(Default)]
enum Reader {
    #[default]
    Closed,
    Reading {
        since: Instant,
    },
    /// All that was found is held unacked.
    Open {
        receipts: HashMap<u64, Receipt>,
        since: Instant,
        /// Reading again is costly, so a reader that still has work is kept until this time.
        keep_until: Instant,
    },
}

#[derive(Default)]
pub(super) struct Parked {
    /// The last position or token given out.
    last: u64,
    /// Those that are parked and not finished.
    positions: HashMap<u64, Position>,
    /// Parked messages that have been read back.
    bodies: HashMap<u64, Box<Envelope>>,
    /// Positions that were finished while no reader held them, and are still to be acked.
    finished: HashSet<u64>,
    /// About how many markers and releases are void, and still to be acked.
    void_records: usize,
    reader: Reader,
    readings: u64,
}

/// What a reading showed.
#[derive(Default)]
pub(super) struct Findings {
    /// The markers that are not released, by their tokens.
    pub markers: Vec<(Key, u64, Receipt)>,
    /// Key, position and size of the messages that were not known, by their positions.
    pub messages: Vec<(Key, u64, usize)>,
    /// What is void, and is to be acked.
    pub void: Vec<Receipt>,
    /// How many messages turned out to be lost.
    pub lost: usize,
}

impl Parked {
    pub fn next_number(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    /// Keeps new numbers apart from those of an earlier consumer's copies that are still away.
    pub fn number_from(&mut self, clock: u64) {
        self.last = self.last.max(clock);
    }

    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn state(&self, position: u64) -> Option<Position> {
        self.positions.get(&position).copied()
    }

    pub fn sent(&mut self, position: u64) {
        self.positions.insert(position, Position::Sent);
    }

    pub fn stored(&mut self, positions: impl IntoIterator<Item = u64>) {
        self.positions.extend(positions.into_iter().map(|position| (position, Position::Stored(self.readings))));
    }

    pub fn forget(&mut self, position: u64) {
        self.positions.remove(&position);
    }

    pub fn take_body(&mut self, position: u64) -> Option<Box<Envelope>> {
        self.bodies.remove(&position)
    }

    /// Returns the receipt to ack, if a reader holds the message.
    pub fn finish(&mut self, position: u64) -> Option<Receipt> {
        self.forget(position);
        let receipt =
            if let Reader::Open { receipts, .. } = &mut self.reader { receipts.remove(&position) } else { None };
        self.finished.extend(receipt.is_none().then_some(position));
        receipt
    }

    pub fn marker_released(&mut self) {
        self.void_records += 2;
    }

    /// The least depth that the queue should report, with so many `markers`. What a reader holds is not counted.
    pub fn least_depth(&self, markers: usize) -> usize {
        let stored = || self.positions.values().filter(|state| matches!(state, Position::Stored(_))).count();
        if self.is_closed() { stored() + markers } else { 0 }
    }

    pub fn has_unseen(&self) -> bool {
        self.positions.values().any(|state| *state == Position::Unseen)
    }

    /// Removing what is void reads everything, so it waits until it is worth that.
    pub fn wants_sweep(&self, idle: bool) -> bool {
        let void = self.void_records + self.finished.len();
        void > self.positions.len() / 4 && (idle || void > 10_000) || idle && !self.finished.is_empty()
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.reader, Reader::Closed)
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.reader, Reader::Reading { .. })
    }

    /// The time before which the reader should not be replaced.
    pub fn keep_until(&self) -> Option<Instant> {
        let Reader::Open { keep_until, .. } = self.reader else { return None };
        Some(keep_until).filter(|_| !self.bodies.is_empty())
    }

    pub fn open_since(&self) -> Option<Instant> {
        if let Reader::Open { since, .. } = self.reader { Some(since) } else { None }
    }

    pub fn close(&mut self) {
        self.bodies.clear();
        self.reader = Reader::Closed;
    }

    pub fn start_reading(&mut self, now: Instant, all: bool) {
        self.bodies.clear();
        self.reader = Reader::Reading { since: now };
        self.readings += 1;
        if all {
            self.void_records = 0;
        }
    }

    pub fn absorb(&mut self, Scan { mut found, complete, exhaustive }: Scan, now: Instant) -> Findings {
        found.sort_unstable_by_key(|found| found.record);
        // A batch's last message names no other, so most messages need not be collected.
        let ends: HashSet<_> = found.iter().filter(|found| found.last.is_none()).map(|found| found.record).collect();
        let (mut findings, mut receipts, mut swept) = (Findings::default(), HashMap::new(), Vec::new());
        for Found { record, key, size, last, receipt, envelope } in found {
            let (Record::Release(number) | Record::Marker(number) | Record::Message(number)) = record;
            self.last = self.last.max(last.unwrap_or(number));
            let known = |position| self.positions.contains_key(&position);
            let spare =
                |last| !(known(number) || known(number.saturating_sub(1)) || ends.contains(&Record::Message(last)));
            match record {
                // Only once its marker is known to be gone, or a crash could revive that.
                Record::Release(_) if complete && !ends.contains(&Record::Marker(number)) => {
                    findings.void.push(receipt)
                }
                Record::Release(_) => self.void_records += usize::from(complete),
                Record::Marker(_) if ends.contains(&Record::Release(number)) => findings.void.push(receipt),
                Record::Marker(_) => findings.markers.push((key, number, receipt)),
                // It follows a gap, or has been run. Either way it is a duplicate.
                Record::Message(_) if last.is_some_and(spare) => findings.void.extend(complete.then_some(receipt)),
                Record::Message(position) => {
                    self.bodies.extend(envelope.map(|envelope| (position, envelope)));
                    if self.finished.contains(&position) || receipts.contains_key(&position) {
                        swept.push(position);
                        findings.void.push(receipt);
                        continue;
                    }
                    let state = self.state(position);
                    findings.messages.extend(state.is_none().then_some((key, position, size)));
                    if state != Some(Position::Sent) {
                        self.stored([position]);
                    }
                    receipts.insert(position, receipt);
                }
            }
        }
        swept.iter().for_each(|position| _ = self.finished.remove(position));
        if complete {
            // The rest are no longer in the queue, or will be taken for duplicates.
            self.finished.clear();
        }
        for state in self.positions.values_mut().filter(|_| exhaustive) {
            match *state {
                Position::Stored(reading) if reading < self.readings => *state = Position::Unseen,
                Position::Unseen => (*state, findings.lost) = (Position::Lost, findings.lost + 1),
                _ => {}
            }
        }
        let since = if let Reader::Reading { since } = self.reader { since } else { now };
        let keep_until = now + Duration::from_millis(200).max((now - since) * 4);
        self.reader = Reader::Open { receipts, since, keep_until };
        findings
    }
}
