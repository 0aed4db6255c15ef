//! The one loop that takes messages out of a queue.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep_until};

use super::kind::Kind;
use super::reader::Reader;
use super::trail::{Trail, refused};
use super::{Dlq, EDIT_ID, Entry, Error, Halt, Phase, Plan, REPLAY_ID, Uuid};
use crate::broker::{Envelope, Flight, Receipt, Refusal};
use crate::header::Lookup;

/// Two batches are in flight at once, so twice this is the most that a kill can leave in both queues.
pub(super) const BATCH: usize = 512;
/// A slow change lets go of the queue this often, long before the broker's `consumer_timeout`.
const LONGEST_PASS: Duration = Duration::from_secs(120);
/// Slow work, such as a command for each body, is saved and shown this often.
const LONGEST_BATCH: Duration = Duration::from_secs(1);

/// What a change did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The messages that were changed.
    pub changed: u64,
    /// Selected messages that were not reached: someone else had taken them, the change ended early, or an import
    /// found them in the queue.
    pub skipped: u64,
    /// Why it ended early.
    pub halt: Option<Halt>,
    /// Messages that an edit had nothing to change in.
    pub unchanged: u64,
    /// Messages that could not be changed, and stay as they were.
    pub failed: Vec<Skipped>,
    /// Changed messages that lost their `user_id`, since the broker does not let this user send it.
    pub unsigned: u64,
    /// Discarded messages that a key waited for.
    pub released: u64,
    /// The guard's own [notes](Entry::is_note) that a replay removed, and did not send.
    pub notes: u64,
}

/// A message that a change had to leave as it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Its id.
    pub id: Uuid,
    /// Why.
    pub problem: String,
}

/// What becomes of one selected message.
pub(super) enum Fate {
    /// It is removed once this copy is confirmed.
    Move(Envelope),
    /// The same, and it goes to the audit trail first.
    Replace(Envelope),
    /// It is removed once this note, which frees its key, is confirmed.
    Release(Envelope),
    Remove,
    /// It is removed, and counts as no message.
    RemoveNote,
    Unchanged,
    Failed(String),
}

/// What one kind of change does to each message.
pub(super) trait Work: Send {
    /// How many messages share one record in the audit trail, and one round of confirms.
    const BATCH: usize = BATCH;

    fn decide(&mut self, entry: &Entry, trail: &mut Trail) -> impl Future<Output = Result<Fate, Error>> + Send;
}

/// A message that is to be removed.
struct Removal {
    receipt: Receipt,
    id: Uuid,
    /// It must wait for a confirm.
    copied: bool,
    unsigned: bool,
    releases: bool,
    note: bool,
}

#[derive(Default)]
struct Batch {
    removals: Vec<Removal>,
    copies: Vec<Envelope>,
    originals: Vec<Entry>,
}

/// The copies on their way, and the verdicts that came ahead of their batch's turn.
struct Copies<'c> {
    flight: Flight<'c, Envelope>,
    verdicts: VecDeque<(Envelope, Result<(), Refusal>)>,
}

/// A change under way.
pub(super) struct Change<'a> {
    dlq: &'a Dlq,
    source: &'a str,
    kind: Kind,
    plan: Plan,
    trail: Trail,
    outcome: Outcome,
    pub rate: Option<NonZeroU32>,
    /// The source was not looked at, and may have a delivery limit: read no more of it than will be taken.
    pub blind: bool,
    /// How many of the planned messages have been taken in hand.
    taken: u64,
    /// How many more this run may change.
    quota: u64,
    /// When this pass must end.
    deadline: Option<Instant>,
    next_batch: Instant,
}

impl<'a> Change<'a> {
    pub fn new(dlq: &'a Dlq, (source, kind): (&'a str, Kind), plan: Plan, trail: Trail) -> Self {
        let (outcome, next_batch) = (Outcome::default(), Instant::now());
        Self {
            dlq,
            source,
            kind,
            plan,
            trail,
            outcome,
            rate: None,
            blind: false,
            taken: 0,
            quota: 0,
            deadline: None,
            next_batch,
        }
    }

    /// The planned messages that have not been dealt with.
    fn left(&self) -> u64 {
        let Outcome { changed, unchanged, notes, failed, .. } = &self.outcome;
        self.plan.stats.view.selected.saturating_sub(changed + unchanged + notes + failed.len() as u64)
    }

    /// Does all of the work, and records how it ended.
    pub async fn complete(mut self, work: &mut impl Work) -> Result<Outcome, Error> {
        let result = self.run(work, u64::MAX).await;
        self.end(result.map(|()| None)).await
    }

    /// Changes up to `quota` of the planned messages.
    pub async fn run(&mut self, work: &mut impl Work, quota: u64) -> Result<(), Error> {
        self.quota = quota.min(self.left());
        while self.wants_more() && self.pass(work).await? {}
        Ok(())
    }

    pub async fn end(mut self, result: Result<Option<Halt>, Error>) -> Result<Outcome, Error> {
        self.outcome.skipped = self.left();
        let stopped = (self.dlq.stop.is_cancelled() && self.outcome.skipped > 0).then_some(Halt::Stopped);
        self.trail.end(self.outcome, result.map(|halt| halt.or(stopped))).await
    }

    fn wants_more(&self) -> bool {
        self.quota > 0 && self.taken < self.plan.stats.view.selected && !self.dlq.stop.is_cancelled()
    }

    fn goes_on(&self) -> bool {
        self.wants_more() && self.deadline.is_none_or(|end| Instant::now() < end)
    }

    /// Reads the source once. Returns whether another pass may find more of the planned messages.
    async fn pass(&mut self, work: &mut impl Work) -> Result<bool, Error> {
        let (limit, sizes) = (self.blind.then_some(self.quota), std::mem::take(&mut self.plan.sizes));
        let mut reader = Reader::open(self.dlq, (self.source, self.kind), limit, sizes).await?;
        let channel = self.dlq.connection.channel().await?;
        let mut copies = Copies { flight: Flight::new(&*channel), verdicts: VecDeque::new() };
        // Without ids, a second pass could not tell a message that has failed again from one that is still to do.
        self.deadline = (!self.plan.unseen).then(|| Instant::now() + LONGEST_PASS);
        let (mut result, before, action) = (Ok(()), self.taken, self.trail.id.to_string());
        // When nothing more is to be taken it still reads to the end, which keeps the order of the queue.
        while ((result.is_ok() && self.goes_on()) || !self.blind) && reader.advance().await? {
            let mut chosen = VecDeque::new();
            while let Some((receipt, entry)) = reader.next().await? {
                // With a priority, a message that this change has edited or replayed comes back ahead of the rest.
                let own = [EDIT_ID, REPLAY_ID].iter().any(|name| entry.properties().text(name) == Some(&action));
                if own {
                    reader.extend();
                }
                if !own && result.is_ok() && self.plan.has(&entry) {
                    chosen.push_back((receipt, entry));
                } else {
                    self.plan.sizes.push(entry.weight());
                }
            }
            if !chosen.is_empty() && self.goes_on() {
                reader.seal().await?;
                result = self.settle(work, &mut chosen, &mut reader, &mut copies).await;
            }
            self.plan.sizes.extend(chosen.iter().map(|(_, entry)| entry.weight()));
        }
        result.and(reader.close().await).map(|_| !self.plan.unseen && self.taken > before)
    }

    /// Works through a window, batch by batch. The broker is busy with one batch while the next is prepared.
    async fn settle(
        &mut self,
        work: &mut impl Work,
        chosen: &mut VecDeque<(Receipt, Entry)>,
        reader: &mut Reader<'_>,
        copies: &mut Copies<'_>,
    ) -> Result<(), Error> {
        let (mut in_flight, mut result) = (Vec::new(), Ok(()));
        while result.is_ok() && !chosen.is_empty() && self.goes_on() {
            let start = Instant::now();
            let sent = self.send(work, chosen, copies).await;
            result = self.remove(std::mem::take(&mut in_flight), reader, copies).await;
            result = result.and(sent.map(|sent| in_flight = sent));
            if self.rate.is_some() || start.elapsed() >= LONGEST_BATCH {
                result = result.and(self.remove(std::mem::take(&mut in_flight), reader, copies).await);
            }
        }
        result.and(self.remove(in_flight, reader, copies).await)
    }

    /// Decides on the next batch, records the intent, and publishes the copies.
    async fn send<W: Work>(
        &mut self,
        work: &mut W,
        chosen: &mut VecDeque<(Receipt, Entry)>,
        copies: &mut Copies<'_>,
    ) -> Result<Vec<Removal>, Error> {
        let size = self.rate.map_or(W::BATCH, |rate| (rate.get() as usize / 10).clamp(1, W::BATCH));
        if self.rate.is_some() {
            sleep_until(self.next_batch).await;
        }
        let (mut batch, start) = (Batch::default(), Instant::now());
        while batch.removals.len() < size && start.elapsed() < LONGEST_BATCH && self.goes_on() {
            let Some((receipt, entry)) = chosen.pop_front() else { break };
            if self.plan.take(&entry) {
                self.taken += 1;
                let fate = work.decide(&entry, &mut self.trail).await?;
                self.add(&mut batch, receipt, entry, fate);
            }
        }
        if let Some(rate) = self.rate {
            self.next_batch = Instant::now() + Duration::from_secs(batch.removals.len() as u64) / rate.get();
        }
        self.trail.intend(batch.removals.iter().map(|removal| removal.id).collect(), &batch.originals).await?;
        copies.flight.send(batch.copies).await;
        Ok(batch.removals)
    }

    fn add(&mut self, batch: &mut Batch, receipt: Receipt, entry: Entry, fate: Fate) {
        let (id, releases, note) = (entry.id, matches!(fate, Fate::Release(_)), matches!(fate, Fate::RemoveNote));
        let unsigned = matches!(&fate, Fate::Move(copy) | Fate::Replace(copy) if entry.loses_user_id(copy));
        let copy = match fate {
            Fate::Move(copy) | Fate::Release(copy) => Some(copy),
            Fate::Replace(copy) => {
                batch.originals.push(entry);
                Some(copy)
            }
            Fate::Remove | Fate::RemoveNote => None,
            Fate::Unchanged => return self.outcome.unchanged += 1,
            Fate::Failed(problem) => return self.outcome.failed.push(Skipped { id, problem }),
        };
        self.quota -= u64::from(!note);
        batch.removals.push(Removal { receipt, id, copied: copy.is_some(), unsigned, releases, note });
        batch.copies.extend(copy);
    }

    /// Removes those of a batch whose copies the broker confirms, and records the result.
    async fn remove(
        &mut self,
        batch: Vec<Removal>,
        reader: &mut Reader<'_>,
        copies: &mut Copies<'_>,
    ) -> Result<(), Error> {
        let (mut result, mut removed, mut kept) = (Ok(()), Vec::new(), Vec::new());
        for removal in batch {
            if !removal.copied {
                removed.push(removal);
                continue;
            }
            match copies.next_verdict().await {
                (_, Ok(())) => removed.push(removal),
                (copy, Err(refusal)) => {
                    // Only a nack shows that no copy was stored: lapin may pin a return on the wrong copy.
                    kept.extend(matches!(refusal, Refusal::Nacked).then_some(removal.id));
                    result = result.and(Err(refused(refusal, &copy)));
                }
            }
        }
        let (mut receipts, mut done, mut counts) = (Vec::new(), Vec::new(), Outcome::default());
        for Removal { receipt, id, unsigned, releases, note, .. } in removed {
            receipts.push(receipt);
            done.push(id);
            *(if note { &mut counts.notes } else { &mut counts.changed }) += 1;
            counts.unsigned += u64::from(unsigned);
            counts.released += u64::from(releases);
        }
        if !receipts.is_empty() {
            reader.remove(receipts).await?;
        }
        self.outcome.changed += counts.changed;
        self.outcome.notes += counts.notes;
        self.outcome.unsigned += counts.unsigned;
        self.outcome.released += counts.released;
        let total = self.plan.stats.view.selected;
        self.dlq.report(Phase::Changing, total - self.left(), total);
        result.and(self.trail.confirm(done, kept).await)
    }
}

impl Copies<'_> {
    async fn next_verdict(&mut self) -> (Envelope, Result<(), Refusal>) {
        loop {
            if let Some(verdict) = self.verdicts.pop_front() {
                return verdict;
            }
            let landed = self.flight.land().await;
            self.verdicts.extend(landed.into_iter().map(|(copy, verdict)| (copy, verdict.map(drop))));
        }
    }
}
