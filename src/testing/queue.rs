//! One queue of the fake: its order, limits and counters.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use lapin::Result;
use lapin::types::{AMQPValue, FieldTable};
use tokio::time::Instant;

use super::Version;
use super::state::{ChannelId, precondition_failed};
use crate::broker::{Delivery, Envelope};
use crate::header::Lookup;

/// Where the positions of fresh messages start. Those below are for what a quorum queue has had requeued.
const FRESH: u64 = 1 << 48;

#[derive(Default)]
pub(super) struct Queue {
    pub arguments: FieldTable,
    /// By position. A classic queue puts a requeued message back in its place, and a quorum queue behind those that
    /// were requeued before it.
    pub ready: BTreeMap<u64, Stored>,
    pub consumers: VecDeque<Consumer>,
    /// What policies set, under the names of the arguments.
    pub policy: FieldTable,
    published: u64,
    requeued: u64,
}

#[derive(Clone, Default)]
pub(super) struct Stored {
    pub envelope: Envelope,
    /// Its `x-death` header is the broker's own, and not one that a client sent.
    pub dead_lettered: bool,
    /// How often it came back, for any reason.
    acquired: u64,
    /// How many of those times count towards the delivery limit.
    failed: u64,
    due: Option<Instant>,
}

pub(super) struct Consumer {
    pub id: u64,
    pub channel: ChannelId,
    pub prefetch: usize,
    pub held: usize,
    /// Deliveries that timed out on RabbitMQ 4.3. It gets no others until it has acked these.
    pub timed_out: usize,
    pub timeout: Option<Duration>,
    /// For a stream, which keeps what it delivers: the last position sent.
    pub offset: u64,
    /// `None` once the client has been told of a cancel.
    pub sender: Option<flume::Sender<Result<Delivery>>>,
}

impl Stored {
    pub fn new(envelope: Envelope, dead_lettered: bool) -> Self {
        Self { envelope, dead_lettered, ..Self::default() }
    }
}

impl Queue {
    pub fn new(arguments: FieldTable, policy: FieldTable) -> Self {
        Self { arguments, policy, ..Self::default() }
    }

    pub fn is(&self, kind: &str) -> bool {
        self.kind() == kind
    }

    fn kind(&self) -> &str {
        self.arguments.text("x-queue-type").unwrap_or("classic")
    }

    pub fn has_single_active_consumer(&self) -> bool {
        self.arguments.contains_key("x-single-active-consumer")
    }

    /// The lower of an argument and a policy's value.
    fn limit(&self, name: &str) -> Option<u64> {
        self.arguments.count(name).into_iter().chain(self.policy.count(name)).min()
    }

    /// The first argument in which a declaration differs from this queue.
    pub fn difference(&self, arguments: &FieldTable) -> Option<String> {
        let (ours, theirs) = (self.arguments.inner(), arguments.inner());
        let names = ours.keys().chain(theirs.keys());
        names.filter(|name| ours.get(*name) != theirs.get(*name)).min().map(ToString::to_string)
    }

    pub fn check_consumer(&self, name: &str, arguments: &FieldTable, version: Version) -> Result<()> {
        let (kind, has) = (self.kind(), |argument| arguments.contains_key(argument));
        let refused = match kind {
            "stream" if !has("x-stream-offset") => "x-priority",
            "quorum" | "classic" if has("x-stream-offset") => "x-stream-offset",
            "classic" if version == Version::V4_3 && has("x-consumer-timeout") => "x-consumer-timeout",
            _ => return Ok(()),
        };
        let text = format!("invalid arg '{refused}' for queue '{name}' in vhost '/' of queue type rabbit_{kind}_queue");
        Err(precondition_failed(text))
    }

    /// Whether it refuses a message. A quorum queue does so only once it is over its limit.
    pub fn is_full(&self) -> bool {
        let room = self.limit("x-max-length").map(|limit| limit + u64::from(self.is("quorum")));
        self.rejects_publishes() && room.is_some_and(|room| self.ready.len() as u64 >= room)
    }

    fn rejects_publishes(&self) -> bool {
        self.arguments.text("x-overflow") == Some("reject-publish")
    }

    pub fn push(&mut self, mut message: Stored, now: Instant) {
        let own = message.envelope.properties.expiration().as_ref().and_then(|millis| millis.as_str().parse().ok());
        let ttl = self.limit("x-message-ttl").into_iter().chain(own).min();
        message.due = ttl.and_then(|ttl| now.checked_add(Duration::from_millis(ttl)));
        self.ready.insert(FRESH + self.published, message);
        self.published += 1;
    }

    /// When the next message expires. Only the head of a queue can.
    pub fn due(&self) -> Option<Instant> {
        self.ready.first_key_value()?.1.due
    }

    pub fn pop_expired(&mut self, now: Instant) -> Option<Stored> {
        self.due().filter(|due| *due <= now)?;
        Some(self.ready.pop_first()?.1)
    }

    pub fn pop_overflow(&mut self) -> Option<Stored> {
        self.limit("x-max-length").filter(|limit| self.ready.len() as u64 > *limit && !self.rejects_publishes())?;
        Some(self.ready.pop_first()?.1)
    }

    /// Puts a message back, or returns it if it has passed the delivery limit. RabbitMQ 4.3 counts only a `failure`.
    pub fn requeue(&mut self, position: u64, mut message: Stored, failure: bool, version: Version) -> Option<Stored> {
        message.acquired += 1;
        message.failed += u64::from(failure || version != Version::V4_3);
        let limit = self.limit("x-delivery-limit").or((version != Version::V3_13).then_some(20));
        if self.is("quorum") && limit.is_some_and(|limit| message.failed > limit) {
            return Some(message);
        }
        if !self.is("stream") {
            self.requeued += 1;
            self.ready.insert(if self.is("quorum") { self.requeued } else { position }, message);
        }
        None
    }

    /// Takes the next message for the next consumer that has room, and returns that consumer's id with it.
    pub fn dispatch(&mut self) -> Option<(u64, u64, Stored)> {
        let single = self.has_single_active_consumer();
        // A consumer that timed out stays the active one only while it holds a message.
        let candidates = self.consumers.iter().enumerate().filter(|(_, it)| it.timed_out == 0 || it.held > 0);
        let (index, (&position, _)) =
            candidates.take(if single { 1 } else { usize::MAX }).find_map(|(index, it)| {
                (it.timed_out == 0 && it.held < it.prefetch).then_some(())?;
                Some((index, self.ready.range(it.offset + 1..).next()?))
            })?;
        let mut consumer = self.consumers.remove(index)?;
        let message = if self.is("stream") {
            consumer.offset = position;
            self.ready[&position].clone()
        } else {
            self.ready.remove(&position)?
        };
        consumer.held += 1;
        let id = consumer.id;
        self.consumers.insert(if single { 0 } else { self.consumers.len() }, consumer);
        Some((id, position, message))
    }

    pub fn consumer(&mut self, id: Option<u64>) -> Option<&mut Consumer> {
        self.consumers.iter_mut().find(|consumer| Some(consumer.id) == id)
    }

    /// A message as it is delivered, with its counters, and whether it is a redelivery.
    pub fn present(&self, position: u64, message: &Stored, version: Version) -> (Envelope, bool) {
        let counted = |name, count| (self.is("quorum") && count > 0).then_some((name, count));
        let added = [
            self.is("stream").then(|| ("x-stream-offset", position - FRESH)),
            counted("x-delivery-count", message.failed),
            counted("x-acquired-count", message.acquired).filter(|_| version == Version::V4_3),
        ];
        let mut envelope = message.envelope.clone();
        for (name, count) in added.into_iter().flatten() {
            let mut headers = envelope.properties.headers().clone().unwrap_or_default();
            headers.insert(name.into(), AMQPValue::LongLongInt(count as i64));
            envelope.properties = envelope.properties.with_headers(headers);
        }
        (envelope, message.acquired > 0)
    }
}
