//! Keeps order within a key, across retries, crashes and failovers, with no store but the broker.
//!
//! When a key's message goes away (to a delay queue, the suspects or the DLQ), its copy is confirmed first, then a
//! marker in the parked queue, and only then is it acked. The key's later messages follow the marker there. When the
//! message comes back and is resolved, a release is confirmed before its ack, and the parked ones are read back.
//! A consumer that becomes active reads the parked queue before it runs anything. A crash between any two of these
//! steps leaves a duplicate, never a gap.

mod batch;
mod lines;
mod record;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tokio::time::Instant;

pub(super) use record::{Scan, let_go};

use super::job::{Job, Key, Ticket};
use super::session::{News, Session};
use super::settle::Purpose;
use crate::broker::{Channel, Envelope, Receipt};
use crate::policy::Counters;
use crate::topology::Destination;
use crate::{Failure, Message};
use batch::Batch;
use lines::{Lines, Step};
use record::{Found, Record, Search};

/// The most memory for parked messages that are read back.
const SHELF_BYTES: usize = 64 << 20;
const KEY_BYTES: usize = 255;
/// The key of all messages under [`OnPoison::Block`].
const WHOLE_QUEUE: &str = "*";

/// What an ordered key does when one of its messages is quarantined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnPoison {
    /// The key goes on without it.
    Skip,
    /// The whole queue waits until an operator replays the message with success, or discards it. All messages count
    /// as one key, so they run one at a time.
    Block,
    /// That key waits in the same way, with its later messages kept on the broker, while other keys flow.
    Park,
}

type KeyFn = Box<dyn Fn(&Message) -> Option<String> + Send + Sync>;

pub(super) struct Ordering {
    pub key: KeyFn,
    pub on_poison: OnPoison,
}

impl fmt::Debug for Ordering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.on_poison.fmt(f)
    }
}

#[derive(Default)]
pub(super) struct Order {
    pub lines: Lines,
    batches: HashMap<Key, Batch>,
    /// Deliveries that wait for the first reading of the parked queue. `None` once that is done.
    early: Option<Vec<Job>>,
    reader: Option<Reader>,
    /// The last reader's channel. A shutdown may interrupt its closing, and must then see that through.
    pub retired: Option<Arc<dyn Channel>>,
    scanning_since: Option<Instant>,
    /// Positions that were finished while no reader held them, and are still to be acked.
    finished: HashSet<u64>,
}

struct Reader {
    channel: Arc<dyn Channel>,
    receipts: HashMap<u64, Receipt>,
    opened: Instant,
    /// Reading again is costly, so a reader that still has work is kept until this time.
    keep_until: Instant,
}

impl Order {
    pub fn new(on_poison: OnPoison) -> Self {
        let mut order = Self { early: Some(Vec::new()), ..Self::default() };
        order.lines.single = on_poison == OnPoison::Block;
        order
    }

    /// Whether this is the queue's active consumer, and knows what is parked.
    pub fn is_active(&self) -> bool {
        self.early.is_none()
    }

    pub fn is_quiet(&self) -> bool {
        self.scanning_since.is_none() && self.reader.is_none() && self.lines.hungry.is_empty()
    }

    /// The keys that wait, and the messages behind them.
    pub fn parked(&self) -> (usize, usize) {
        (self.lines.away, self.lines.positions.len())
    }

    pub fn take_reader(&mut self) -> Option<Arc<dyn Channel>> {
        self.lines.shelf.clear();
        self.reader.take().map(|reader| self.retired.insert(reader.channel).clone())
    }

    /// Learns from a reading, acks what is void, and keeps the receipts of the rest.
    fn absorb(&mut self, Scan { channel, mut found, complete }: Scan, started: Instant, now: Instant) {
        found.sort_unstable_by_key(|found| found.record);
        let tokens = |pick: fn(Record) -> Option<u64>| found.iter().filter_map(|found| pick(found.record)).collect();
        let released: HashSet<_> =
            tokens(|record| if let Record::Release(token) = record { Some(token) } else { None });
        let marked: HashSet<_> = tokens(|record| if let Record::Marker(token) = record { Some(token) } else { None });
        // A batch's last message names no other, so most need not be collected.
        let ends: HashSet<_> = found.iter().filter(|found| found.last.is_none()).map(|found| found.record).collect();
        // The clock keeps new numbers apart from those of copies that are still away.
        self.lines.last = self.lines.last.max(UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64);
        let mut receipts = HashMap::new();
        let mut swept = Vec::new();
        for Found { record, key, size, last, receipt, envelope } in found {
            let (Record::Release(number) | Record::Marker(number) | Record::Message(number)) = record;
            self.lines.last = self.lines.last.max(last.unwrap_or(number));
            match record {
                // Only once its marker is known to be gone, or a crash could revive that.
                Record::Release(token) if complete && !marked.contains(&token) => channel.ack(receipt, false),
                Record::Release(_) => self.lines.litter += usize::from(complete),
                Record::Marker(token) if !self.is_active() && !released.contains(&token) => {
                    self.lines.adopt_marker(key, token)
                }
                Record::Marker(token) if self.lines.waits_for(&key, token) => {}
                Record::Marker(_) => channel.ack(receipt, false),
                // It follows a gap, or has been run. Either way it is a duplicate.
                Record::Message(position)
                    if last.is_some_and(|last| {
                        let known = |position| self.lines.positions.contains_key(&position);
                        !(known(position) || known(position.saturating_sub(1)) || ends.contains(&Record::Message(last)))
                    }) =>
                {
                    if complete {
                        channel.ack(receipt, false);
                    }
                }
                Record::Message(position) => {
                    self.lines.shelf.extend(envelope.map(|envelope| (position, envelope)));
                    if self.finished.contains(&position) || receipts.contains_key(&position) {
                        swept.push(position);
                        channel.ack(receipt, false);
                        continue;
                    }
                    if !self.lines.positions.contains_key(&position) {
                        self.lines.adopt_parked(key, position, size);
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
        let keep_until = now + Duration::from_millis(200).max((now - started) * 4);
        self.reader = Some(Reader { channel, receipts, opened: started, keep_until });
        self.lines.advance_all();
    }
}

impl Session<'_> {
    /// Puts a delivery behind the earlier ones of its key.
    pub fn line_up(&mut self, job: Job) {
        let Some((ordering, order)) = self.context.settings.ordering.as_ref().zip(self.order.as_mut()) else { return };
        if let Some(early) = &mut order.early {
            return early.push(job);
        }
        let key = match job.claim() {
            Some((key, token)) if token.is_some() || !order.lines.single => Ok(Some(key.to_owned())),
            None if job.is_note() => Ok(None),
            _ if order.lines.single => Ok(Some(WHOLE_QUEUE.into())),
            // The key function might parse the body.
            _ if job.message.body().len() > self.context.settings.max_body_size => {
                let envelope = Envelope { body: Default::default(), ..job.message.envelope().clone() };
                let headless = Message::new(envelope, job.message.counters(), Some(self.context.messages.clone()));
                Ok(catch_unwind(AssertUnwindSafe(|| (ordering.key)(&headless))).unwrap_or_default())
            }
            _ => catch_unwind(AssertUnwindSafe(|| (ordering.key)(&job.message))),
        };
        match key {
            Ok(Some(key)) => order.lines.admit(key[..key.floor_char_boundary(KEY_BYTES)].into(), job),
            Ok(None) => order.lines.steps.push_back(Step::Run(job)),
            Err(panic) => self.give_up(job, Failure::of_panic(&*panic)),
        }
    }

    /// Takes the steps that the lines ask for, and reads the parked queue when they need it.
    pub fn keep_order(&mut self) {
        while let Some(step) = self.order.as_mut().and_then(|order| order.lines.steps.pop_front()) {
            let job = match step {
                Step::Run(job) => job,
                Step::Unpark { key, position, envelope, suspect } => {
                    let counters = Counters::read(&envelope.properties, false, &self.context.topology.queue);
                    Job { suspect, turn: Some(key), ..self.job(*envelope, counters, Ticket::Parked(position)) }
                }
                Step::Park(key, jobs, positions) => {
                    self.park(key, jobs, positions);
                    continue;
                }
            };
            let job = self.triage(job);
            self.ready.extend(job);
        }
        if self.ending.is_none() {
            self.read_parked();
        }
    }

    fn read_parked(&mut self) {
        let running = self.ready.len() + self.pool.load;
        let Some(order) = self.order.as_mut().filter(|order| order.scanning_since.is_none()) else { return };
        let idle = running + self.outbox.load == 0;
        let first = order.early.as_ref().is_some_and(|early| !early.is_empty());
        let hungry = !order.lines.hungry.is_empty() && running <= self.link.prefetch.into();
        // Sweeping reads everything, so it waits until it is worth that.
        let litter = order.lines.litter + order.finished.len();
        let sweep =
            litter > order.lines.positions.len() / 4 && (idle || litter > 10_000) || idle && !order.finished.is_empty();
        let keep_until =
            order.reader.as_ref().filter(|_| !order.lines.shelf.is_empty() && !idle).map(|reader| reader.keep_until);
        let wanted = first || hungry || sweep;
        if let Some(time) = keep_until.filter(|time| wanted && self.now < *time) {
            return self.wake_at(time);
        }
        let stale = order.reader.as_ref().is_some_and(|reader| idle || reader.opened + self.patience <= self.now);
        if !wanted && !stale {
            return;
        }
        let earlier = order.take_reader();
        let (connection, queue) = (self.link.connection.clone(), self.context.topology.queue_of(Destination::Parked));
        if !wanted {
            self.tasks.spawn(async move {
                futures_util::future::OptionFuture::from(earlier.as_ref().map(|channel| let_go(&**channel, &queue)))
                    .await;
            });
            return;
        }
        order.scanning_since = Some(self.now);
        if sweep {
            order.lines.litter = 0;
        }
        let search = Search { wanted: order.lines.wanted(SHELF_BYTES), all: first || sweep, first };
        self.spawn(async move {
            if let Some(channel) = earlier {
                let_go(&*channel, &queue).await;
            }
            record::scan(&*connection, &queue, search)
                .await
                .map_or_else(News::Broken, |scan| News::Scanned(scan.into()))
        });
    }

    pub fn scanned(&mut self, scan: Scan) {
        let Some(order) = &mut self.order else { return };
        let started = order.scanning_since.take().unwrap_or(self.now);
        order.absorb(scan, started, self.now);
        let Some(early) = order.early.take() else { return };
        let (keys, messages) = order.parked();
        if keys > 0 {
            let queue = &self.context.topology.queue;
            tracing::warn!(queue, keys, messages, "keys are waiting for a retried or quarantined message");
        }
        early.into_iter().for_each(|job| self.line_up(job));
        self.look();
    }

    pub fn order_tick(&mut self) {
        if let Some(order) = &mut self.order {
            order.lines.overdue = self.now.checked_sub(self.patience);
            order.lines.advance_all();
        }
    }

    /// A consumer learns that it is the active one only from a delivery. So if the work queue is empty while
    /// messages are set aside, one that is not yet active sends a note through it.
    pub fn ask_if_active(&mut self) {
        if self.order.as_ref().is_some_and(|order| !order.is_active()) && self.ending.is_none() && self.outbox.load == 0
        {
            let note = record::note(&self.context.topology, Destination::Work, None);
            self.send(Destination::Work, note, None, Purpose::Routine);
        }
    }

    /// The key that must wait if this job is quarantined.
    pub fn parked_by(&self, job: &Job) -> Option<String> {
        let parks = self.context.settings.ordering.as_ref()?.on_poison != OnPoison::Skip;
        job.turn.as_deref().filter(|_| parks).map(Into::into)
    }

    pub fn record_owed(&mut self, key: &Key) -> Option<Envelope> {
        let order = self.order.as_mut()?;
        let record = order.lines.take_owed(key)?;
        Some(record::note(&self.context.topology, Destination::Parked, Some((key, record))))
    }

    pub fn ack_parked(&mut self, position: u64) {
        let Some(order) = &mut self.order else { return };
        order.lines.positions.remove(&position);
        match order.reader.as_mut().and_then(|reader| Some((reader.receipts.remove(&position)?, &reader.channel))) {
            Some((receipt, channel)) => channel.ack(receipt, false),
            None => _ = order.finished.insert(position),
        }
    }
}
