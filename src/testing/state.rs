//! The fake's model of RabbitMQ: exchanges, queues, counters, expiry and dead-lettering.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use lapin::protocol::AMQPError;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{ErrorKind, ExchangeKind, Result};
use tokio::time::Instant;

use super::Fault;
use crate::broker::{Delivery, Envelope, NOT_FOUND, Object, PRECONDITION_FAILED, QueueState, Receipt};
use crate::copy;
use crate::header::{self, Headers, Lookup};

/// What RabbitMQ 4 gives a quorum queue that sets none.
const DEFAULT_DELIVERY_LIMIT: u64 = 20;

/// Where the positions of fresh messages start. Those below are for what a quorum queue has had requeued.
const FRESH: u64 = 1 << 48;

pub(super) type ChannelId = u64;

#[derive(Default)]
pub(super) struct State {
    pub queues: BTreeMap<String, Queue>,
    pub exchanges: HashMap<String, Exchange>,
    pub channels: HashMap<ChannelId, ChannelState>,
    /// Connections and channels take their ids from this.
    pub last_id: u64,
    /// Connections up to this id have been dropped.
    pub dropped_up_to: u64,
    pub faults: VecDeque<Fault>,
    /// How far the clock has jumped.
    pub skipped: Duration,
}

pub(super) struct Exchange {
    kind: ExchangeKind,
    /// Routing key and queue.
    pub bindings: Vec<(String, String)>,
}

#[derive(Default)]
pub(super) struct Queue {
    pub arguments: FieldTable,
    /// By position. A classic queue puts a requeued message back in its place, and a quorum queue behind those that
    /// were requeued before it.
    pub ready: BTreeMap<u64, Stored>,
    published: u64,
    requeued: u64,
    pub consumers: VecDeque<Consumer>,
}

#[derive(Clone)]
pub(super) struct Stored {
    pub envelope: Envelope,
    deliveries: u64,
    due: Option<Instant>,
}

pub(super) struct Consumer {
    pub id: u64,
    pub channel: ChannelId,
    pub credit: usize,
    /// For a stream, which keeps what it delivers: the last position sent.
    pub offset: u64,
    pub sender: flume::Sender<Result<Delivery>>,
}

#[derive(Default)]
pub(super) struct ChannelState {
    pub connection: u64,
    last_tag: u64,
    pub unacked: BTreeMap<u64, Held>,
}

pub(super) struct Held {
    pub queue: String,
    position: u64,
    consumer: Option<u64>,
    message: Stored,
}

pub(super) fn refusal(code: u16, text: String) -> lapin::Error {
    let error = AMQPError::from_id(code, ShortString::truncated(text)).expect("the code is one of AMQP's");
    ErrorKind::ProtocolError(error).into()
}

pub(super) fn missing(kind: &str, name: &str) -> lapin::Error {
    refusal(NOT_FOUND, format!("NOT_FOUND - no {kind} '{name}'"))
}

impl Queue {
    fn is(&self, kind: &str) -> bool {
        self.arguments.text("x-queue-type") == Some(kind)
    }

    pub fn check_consumer(&self, name: &str, arguments: &FieldTable) -> Result<()> {
        let refused = match (self.is("stream"), arguments.contains_key("x-stream-offset")) {
            (true, false) => "x-priority",
            (false, true) => "x-stream-offset",
            _ => return Ok(()),
        };
        let kind = self.arguments.text("x-queue-type").unwrap_or("classic");
        let text = format!("invalid arg '{refused}' for queue '{name}' in vhost '/' of queue type rabbit_{kind}_queue");
        Err(refusal(PRECONDITION_FAILED, format!("PRECONDITION_FAILED - {text}")))
    }
}

impl State {
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The next fault, if it is of the kind that can strike here.
    pub fn take_fault(&mut self, strikes: impl Fn(Fault) -> bool) -> Option<Fault> {
        strikes(*self.faults.front()?).then(|| self.faults.pop_front())?
    }

    pub fn queue(&mut self, name: &str) -> Result<&mut Queue> {
        self.queues.get_mut(name).ok_or_else(|| missing("queue", name))
    }

    /// On a quorum queue, a channel counts as a consumer for as long as it holds a message, and a standby does not.
    pub fn inspect(&mut self, name: &str) -> Result<QueueState> {
        let queue = self.queues.get(name).ok_or_else(|| missing("queue", name))?;
        let only_holds = |(id, channel): &(&ChannelId, &ChannelState)| {
            queue.is("quorum")
                && queue.consumers.iter().all(|consumer| consumer.channel != **id)
                && channel.unacked.values().any(|held| held.queue == name)
        };
        let single = queue.is("quorum") && queue.arguments.contains_key("x-single-active-consumer");
        let counted = queue.consumers.len().min(if single { 1 } else { usize::MAX });
        let consumers = counted + self.channels.iter().filter(only_holds).count();
        Ok(QueueState { ready: queue.ready.len() as u32, consumers: consumers as u32 })
    }

    pub fn declare(&mut self, object: &Object) -> Result<()> {
        let different = match object {
            Object::Exchange { name, kind } => {
                let new = || Exchange { kind: kind.clone(), bindings: Vec::new() };
                (self.exchanges.entry(name.clone()).or_insert_with(new).kind != *kind).then(|| "type".to_owned())
            }
            Object::Queue { name, arguments } => {
                let new = || Queue { arguments: arguments.clone(), ..Queue::default() };
                let (ours, theirs) =
                    (self.queues.entry(name.clone()).or_insert_with(new).arguments.inner(), arguments.inner());
                let names = ours.keys().chain(theirs.keys());
                names.filter(|name| ours.get(*name) != theirs.get(*name)).min().map(ToString::to_string)
            }
            Object::Binding { queue, exchange, key } => {
                self.queue(queue)?;
                let bindings =
                    &mut self.exchanges.get_mut(exchange).ok_or_else(|| missing("exchange", exchange))?.bindings;
                let binding = (key.clone(), queue.clone());
                if !bindings.contains(&binding) {
                    bindings.push(binding);
                }
                None
            }
        };
        let text = |name| format!("PRECONDITION_FAILED - inequivalent arg '{name}' for {object}");
        different.map_or(Ok(()), |name| Err(refusal(PRECONDITION_FAILED, text(name))))
    }

    /// The queues that a message is routed to.
    pub fn route(&self, envelope: &Envelope) -> Result<Vec<String>> {
        let (name, key) = (envelope.exchange.as_str(), envelope.routing_key.as_str());
        if name.is_empty() {
            return Ok(self.queues.contains_key(key).then(|| key.to_owned()).into_iter().collect());
        }
        let exchange = self.exchanges.get(name).ok_or_else(|| missing("exchange", name))?;
        let matching =
            exchange.bindings.iter().filter(|(bound, _)| exchange.kind == ExchangeKind::Fanout || bound == key);
        Ok(matching.map(|(_, queue)| queue.clone()).collect())
    }

    /// Stores a message, and returns how long it may stay if the queue has a TTL.
    pub fn enqueue(&mut self, name: &str, envelope: Envelope) -> Option<Duration> {
        let queue = self.queues.get_mut(name)?;
        let own = envelope.properties.expiration().as_ref().and_then(|millis| millis.as_str().parse().ok());
        let ttl = queue.arguments.count("x-message-ttl").map(|ttl| Duration::from_millis(own.unwrap_or(ttl).min(ttl)));
        let due = ttl.map(|ttl| Instant::now() + self.skipped + ttl);
        queue.ready.insert(FRESH + queue.published, Stored { envelope, deliveries: 0, due });
        queue.published += 1;
        ttl
    }

    /// How long until the next message expires. Only the head of a queue can.
    pub fn next_due(&self) -> Option<Duration> {
        let due = self.queues.values().filter_map(|queue| queue.ready.first_key_value()?.1.due).min()?;
        Some(due.saturating_duration_since(Instant::now() + self.skipped))
    }

    /// Expires what is due, and gives consumers what their prefetch allows.
    pub fn pump(&mut self) {
        let now = Instant::now() + self.skipped;
        let mut expired = Vec::new();
        for (name, queue) in &mut self.queues {
            while let Some(head) = queue.ready.first_entry().filter(|head| head.get().due.is_some_and(|due| due <= now))
            {
                expired.push((name.clone(), head.remove()));
            }
        }
        for (queue, message) in expired {
            self.dead_letter(&queue, message.envelope, "expired");
        }
        for (name, queue) in &mut self.queues {
            let single = queue.arguments.contains_key("x-single-active-consumer");
            let stream = queue.is("stream");
            loop {
                let eligible = if single { 1 } else { usize::MAX };
                let hungry = |consumer: &Consumer| {
                    consumer.credit > 0 && queue.ready.range(consumer.offset + 1..).next().is_some()
                };
                let Some(index) = queue.consumers.iter().take(eligible).position(hungry) else { break };
                let mut consumer = queue.consumers.remove(index).expect("it was just found");
                consumer.credit -= 1;
                let next = if stream {
                    queue
                        .ready
                        .range(consumer.offset + 1..)
                        .next()
                        .map(|(position, message)| (*position, message.clone()))
                } else {
                    queue.ready.pop_first()
                };
                let (position, message) = next.expect("the queue has a message");
                consumer.offset = if stream { position } else { 0 };
                let held = Held { queue: name.clone(), position, consumer: Some(consumer.id), message };
                let channel = self.channels.get_mut(&consumer.channel).expect("a consumer ends with its channel");
                let _gone = consumer.sender.send(Ok(channel.hold(held, queue)));
                queue.consumers.insert(if single { 0 } else { queue.consumers.len() }, consumer);
            }
        }
    }

    pub fn get(&mut self, channel: ChannelId, name: &str) -> Result<Option<Delivery>> {
        let Some((position, message)) = self.queue(name)?.ready.pop_first() else { return Ok(None) };
        let held = Held { queue: name.into(), position, consumer: None, message };
        Ok(self.channels.get_mut(&channel).map(|channel| channel.hold(held, &self.queues[name])))
    }

    pub fn ack(&mut self, channel: ChannelId, tag: u64, multiple: bool) -> Result<()> {
        let Some(channel) = self.channels.get_mut(&channel) else { return Ok(()) };
        let unknown = || refusal(PRECONDITION_FAILED, format!("PRECONDITION_FAILED - unknown delivery tag {tag}"));
        let mut acked = vec![channel.unacked.remove(&tag).ok_or_else(unknown)?];
        while let Some(earlier) = channel.unacked.first_entry().filter(|first| multiple && *first.key() < tag) {
            acked.push(earlier.remove());
        }
        for held in acked {
            let mut consumers = self.queues.get_mut(&held.queue).into_iter().flat_map(|queue| &mut queue.consumers);
            if let Some(consumer) = consumers.find(|consumer| Some(consumer.id) == held.consumer) {
                consumer.credit += 1;
            }
        }
        Ok(())
    }

    /// Ends a channel's consumers, with `error` if it did not ask for that itself.
    pub fn cancel(&mut self, channel: ChannelId, error: Option<&lapin::Error>) {
        for queue in self.queues.values_mut() {
            queue.consumers.retain(|consumer| {
                if let Some(error) = error.filter(|_| consumer.channel == channel) {
                    let _gone = consumer.sender.send(Err(error.clone()));
                }
                consumer.channel != channel
            });
        }
    }

    /// Closes a channel, and requeues what it held, at the cost of one delivery each.
    pub fn close(&mut self, channel: ChannelId, error: Option<&lapin::Error>) {
        self.cancel(channel, error);
        for mut held in self.channels.remove(&channel).unwrap_or_default().unacked.into_values() {
            let Some(queue) = self.queues.get_mut(&held.queue).filter(|queue| !queue.is("stream")) else { continue };
            held.message.deliveries += 1;
            let limit = queue.arguments.count("x-delivery-limit").unwrap_or(DEFAULT_DELIVERY_LIMIT);
            if queue.is("quorum") && held.message.deliveries > limit {
                self.dead_letter(&held.queue, held.message.envelope, "delivery_limit");
            } else {
                queue.requeued += 1;
                queue.ready.insert(if queue.is("quorum") { queue.requeued } else { held.position }, held.message);
            }
        }
    }

    /// Closes the channels of the connections that `which` picks.
    pub fn disconnect(&mut self, which: impl Fn(u64) -> bool) {
        let error = std::io::Error::from(std::io::ErrorKind::ConnectionReset).into();
        let mut channels: Vec<_> =
            self.channels.iter().filter(|(_, c)| which(c.connection)).map(|(id, _)| *id).collect();
        channels.sort_unstable();
        channels.into_iter().for_each(|channel| self.close(channel, Some(&error)));
    }

    pub fn drop_connections(&mut self) {
        self.dropped_up_to = self.last_id;
        self.disconnect(|_| true);
    }

    /// Sends a message on to its queue's DLX, or discards it if there is none.
    fn dead_letter(&mut self, name: &str, mut envelope: Envelope, reason: &str) {
        let arguments = &self.queues[name].arguments;
        let Some(exchange) = arguments.text("x-dead-letter-exchange") else { return };
        let keys = vec![AMQPValue::LongString(envelope.routing_key.as_str().into())];
        let mut death = Headers::default();
        death.set_text("queue", name).set_text("reason", reason).set_count("count", 1);
        death.set_text("exchange", envelope.exchange.as_str()).set("routing-keys", AMQPValue::FieldArray(keys.into()));
        death.set("time", AMQPValue::Timestamp(header::unix_time()));
        // As on the broker, the expiration comes off. It was the queue's doing, so it is not kept.
        let expiration = envelope.properties.value(header::ORIGINAL_EXPIRATION).cloned();
        envelope.properties = copy::prepare(&envelope.properties, 0, |headers| {
            headers.remove(header::ORIGINAL_EXPIRATION);
            headers.0.extend(expiration.map(|value| (header::ORIGINAL_EXPIRATION.into(), value)));
            headers.set(header::DEATH, AMQPValue::FieldArray(vec![AMQPValue::FieldTable(death.take())].into()));
        });
        envelope.exchange = exchange.into();
        if let Some(key) = arguments.text("x-dead-letter-routing-key") {
            envelope.routing_key = key.into();
        }
        for queue in self.route(&envelope).unwrap_or_default() {
            self.enqueue(&queue, envelope.clone());
        }
    }
}

impl ChannelState {
    fn hold(&mut self, held: Held, queue: &Queue) -> Delivery {
        self.last_tag += 1;
        let Stored { mut envelope, deliveries, .. } = held.message.clone();
        let added = match deliveries {
            _ if queue.is("stream") => Some(("x-stream-offset", held.position - FRESH)),
            1.. if queue.is("quorum") => Some((header::DELIVERY_COUNT, deliveries)),
            _ => None,
        };
        if let Some((name, count)) = added {
            let mut headers = envelope.properties.headers().clone().unwrap_or_default();
            headers.insert(name.into(), AMQPValue::LongLongInt(count as i64));
            envelope.properties = envelope.properties.with_headers(headers);
        }
        self.unacked.insert(self.last_tag, held);
        Delivery { receipt: Receipt(self.last_tag), redelivered: deliveries > 0, envelope }
    }
}
