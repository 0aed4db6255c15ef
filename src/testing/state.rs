//! The fake's model of RabbitMQ: routing, channels, time-outs and dead-lettering.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use lapin::protocol::AMQPError;
use lapin::types::{FieldTable, ShortString};
use lapin::{ErrorKind, ExchangeKind, Result};
use tokio::time::Instant;

use super::queue::{Consumer, Queue, Stored};
use super::{Fault, Version, death};
use crate::broker::{ACCESS_REFUSED, Delivery, Envelope, NOT_FOUND, Object, PRECONDITION_FAILED, QueueState, Receipt};
use crate::header::Lookup;

/// The one user that every connection has.
pub(super) const USER: &str = "guest";
/// The Unix time at which each fake starts, so that a run does not depend on the wall clock.
const EPOCH: u64 = 1_800_000_000;

pub(super) type ChannelId = u64;

#[derive(Default)]
pub(super) struct State {
    pub version: Version,
    pub consumer_timeout: Option<Duration>,
    pub queues: BTreeMap<String, Queue>,
    /// By the queue's name. A policy outlives its queue.
    pub policies: BTreeMap<String, FieldTable>,
    pub exchanges: BTreeMap<String, Exchange>,
    /// The open connections, each with its process.
    pub connections: BTreeMap<u64, u64>,
    pub channels: BTreeMap<ChannelId, ChannelState>,
    pub faults: VecDeque<Fault>,
    /// How far the clock has jumped.
    pub skipped: Duration,
    /// When deliveries time out, with their channels and tags.
    deadlines: BTreeSet<(Instant, ChannelId, u64)>,
    /// What at-least-once dead-lettering has not delivered yet, with the queue that keeps it meanwhile.
    undelivered: Vec<(String, Stored)>,
    started: Option<Instant>,
    last_id: u64,
}

pub(super) struct Exchange {
    kind: ExchangeKind,
    pub internal: bool,
    /// Routing key and queue.
    bindings: Vec<(String, String)>,
}

#[derive(Default)]
pub(super) struct ChannelState {
    connection: u64,
    last_tag: u64,
    pub unacked: BTreeMap<u64, Held>,
}

pub(super) struct Held {
    queue: String,
    position: u64,
    consumer: Option<u64>,
    timeout: Option<Duration>,
    /// `None` once RabbitMQ 4.3 has taken it back for a time-out. The tag can still be acked, to no effect on it.
    pub message: Option<Stored>,
}

fn refusal(code: u16, text: String) -> lapin::Error {
    let error = AMQPError::from_id(code, ShortString::truncated(text)).expect("the code is one of AMQP's");
    ErrorKind::ProtocolError(error).into()
}

pub(super) fn precondition_failed(text: String) -> lapin::Error {
    refusal(PRECONDITION_FAILED, format!("PRECONDITION_FAILED - {text}"))
}

pub(super) fn missing(kind: &str, name: &str) -> lapin::Error {
    refusal(NOT_FOUND, format!("NOT_FOUND - no {kind} '{name}'"))
}

impl State {
    /// Processes, connections, channels and consumers take their ids from this.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn now(&self) -> Instant {
        Instant::now() + self.skipped
    }

    /// The next fault, if it is of the kind that can strike here.
    pub fn take_fault(&mut self, strikes: impl Fn(Fault) -> bool) -> Option<Fault> {
        strikes(*self.faults.front()?).then(|| self.faults.pop_front())?
    }

    fn queue(&mut self, name: &str) -> Result<&mut Queue> {
        self.queues.get_mut(name).ok_or_else(|| missing("queue", name))
    }

    /// On a quorum queue, a channel counts as a consumer for as long as it holds a message, and a standby does not.
    pub fn inspect(&mut self, name: &str) -> Result<QueueState> {
        let queue = self.queues.get(name).ok_or_else(|| missing("queue", name))?;
        let only_holds = |(id, channel): &(&ChannelId, &ChannelState)| {
            queue.is("quorum")
                && queue.consumers.iter().all(|consumer| consumer.channel != **id)
                && channel.unacked.values().any(|held| held.queue == name && held.message.is_some())
        };
        let counted = match queue.is("quorum") && queue.has_single_active_consumer() {
            true => queue.consumers.iter().any(|consumer| consumer.timed_out == 0 || consumer.held > 0).into(),
            false => queue.consumers.len(),
        };
        let consumers = counted + self.channels.iter().filter(only_holds).count();
        Ok(QueueState { ready: queue.ready.len() as u32, consumers: consumers as u32 })
    }

    pub fn declare(&mut self, object: &Object) -> Result<()> {
        let different = match object {
            Object::Exchange { name, kind } => {
                let new = || Exchange { kind: kind.clone(), internal: false, bindings: Vec::new() };
                (self.exchanges.entry(name.clone()).or_insert_with(new).kind != *kind).then(|| "type".to_owned())
            }
            Object::Queue { name, arguments } => {
                let new = || Queue::new(arguments.clone(), self.policies.get(name).cloned().unwrap_or_default());
                self.queues.entry(name.clone()).or_insert_with(new).difference(arguments)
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
        different.map_or(Ok(()), |name| Err(precondition_failed(format!("inequivalent arg '{name}' for {object}"))))
    }

    pub fn delete(&mut self, queue: &str) {
        self.queues.remove(queue);
        self.undelivered.retain(|(source, _)| source != queue);
        // What consumers hold can still be acked, but must not return to a new queue of the same name.
        let held = self.channels.values_mut().flat_map(|channel| channel.unacked.values_mut());
        held.filter(|held| held.queue == queue).for_each(|held| held.queue.clear());
        self.exchanges.values_mut().for_each(|exchange| exchange.bindings.retain(|(_, bound)| bound != queue));
    }

    /// The queues that a client's publish is routed to.
    pub fn admit(&self, envelope: &Envelope) -> Result<Vec<String>> {
        let name = envelope.exchange.as_str();
        if self.exchanges.get(name).is_some_and(|exchange| exchange.internal) {
            return Err(refusal(
                ACCESS_REFUSED,
                format!("ACCESS_REFUSED - cannot publish to internal exchange '{name}'"),
            ));
        }
        if let Some(user) = envelope.properties.user_id().as_ref().filter(|user| user.as_str() != USER) {
            return Err(precondition_failed(format!(
                "user_id property set to '{user}' but authenticated user was '{USER}'"
            )));
        }
        self.route(envelope)
    }

    fn route(&self, envelope: &Envelope) -> Result<Vec<String>> {
        let (name, key) = (envelope.exchange.as_str(), envelope.routing_key.as_str());
        if name.is_empty() {
            return Ok(self.queues.contains_key(key).then(|| key.to_owned()).into_iter().collect());
        }
        let exchange = self.exchanges.get(name).ok_or_else(|| missing("exchange", name))?;
        let matching =
            exchange.bindings.iter().filter(|(bound, _)| exchange.kind == ExchangeKind::Fanout || bound == key);
        Ok(matching.map(|(_, queue)| queue.clone()).collect())
    }

    /// Returns whether the queue took the message.
    pub fn enqueue(&mut self, name: &str, envelope: Envelope, dead_lettered: bool) -> bool {
        let now = self.now();
        self.started.get_or_insert(now);
        let queue = self.queues.get_mut(name).filter(|queue| !queue.is_full());
        queue.map(|queue| queue.push(Stored::new(envelope, dead_lettered), now)).is_some()
    }

    /// When a message next leaves a delay queue.
    pub fn next_retry(&self) -> Option<Instant> {
        self.queues.values().filter(|queue| queue.arguments.contains_key("x-message-ttl")).filter_map(Queue::due).min()
    }

    /// When [`pump`](Self::pump) next has something to do, if nothing else happens.
    pub fn next_due(&self) -> Option<Instant> {
        self.queues.values().filter_map(Queue::due).chain(self.deadlines.first().map(|first| first.0)).min()
    }

    /// Expires and times out what is due, and gives consumers what their prefetch allows.
    pub fn pump(&mut self) {
        let now = self.now();
        while let Some(&(due, channel, tag)) = self.deadlines.first() {
            let held = self.channels.get(&channel).is_some_and(|channel| channel.unacked.contains_key(&tag));
            if held && due > now {
                break;
            }
            self.deadlines.pop_first();
            self.time_out(channel, tag);
        }
        loop {
            for (source, message) in std::mem::take(&mut self.undelivered) {
                self.forward(source, message);
            }
            let mut dead = Vec::new();
            let mut dispatched = Vec::new();
            for (name, queue) in &mut self.queues {
                loop {
                    if let Some(message) = queue.pop_expired(now) {
                        dead.push((name.clone(), message, "expired"));
                    } else if let Some(next) = queue.dispatch() {
                        dispatched.push((name.clone(), next));
                    } else if let Some(message) = queue.pop_overflow() {
                        dead.push((name.clone(), message, "maxlen"));
                    } else {
                        break;
                    }
                }
            }
            let settled = dead.is_empty() && (dispatched.is_empty() || self.undelivered.is_empty());
            for (name, (consumer, position, message)) in dispatched {
                self.deliver(&name, consumer, position, message);
            }
            dead.into_iter().for_each(|(name, message, reason)| self.dead_letter(name, message, reason));
            if settled {
                return;
            }
        }
    }

    pub fn open_channel(&mut self, connection: u64) -> ChannelId {
        let id = self.next_id();
        self.channels.insert(id, ChannelState { connection, ..ChannelState::default() });
        id
    }

    pub fn consume(
        &mut self,
        channel: ChannelId,
        name: &str,
        prefetch: u16,
        arguments: &FieldTable,
    ) -> Result<flume::Receiver<Result<Delivery>>> {
        let (id, version, (sender, receiver)) = (self.next_id(), self.version, flume::unbounded());
        let queue = self.queue(name)?;
        queue.check_consumer(name, arguments, version)?;
        queue.consumers.push_back(Consumer {
            id,
            channel,
            prefetch: if prefetch == 0 { usize::MAX } else { prefetch.into() },
            held: 0,
            timed_out: 0,
            timeout: arguments
                .count("x-consumer-timeout")
                .filter(|_| version == Version::V4_3)
                .map(Duration::from_millis),
            offset: 0,
            sender: Some(sender),
        });
        Ok(receiver)
    }

    fn deliver(&mut self, name: &str, id: u64, position: u64, message: Stored) {
        let consumer =
            self.queues.get_mut(name).and_then(|queue| queue.consumer(Some(id))).expect("it was just picked");
        let (channel, timeout, sender) = (consumer.channel, consumer.timeout, consumer.sender.clone());
        let held = Held { queue: name.into(), position, consumer: Some(id), timeout, message: None };
        let delivery = self.hold(channel, held, message);
        let _heard = sender.is_some_and(|sender| sender.send(Ok(delivery)).is_ok());
    }

    pub fn get(&mut self, channel: ChannelId, name: &str) -> Result<Option<Delivery>> {
        let now = self.now();
        while let Some(message) = self.queue(name)?.pop_expired(now) {
            self.dead_letter(name.into(), message, "expired");
        }
        let Some((position, message)) = self.queue(name)?.ready.pop_first() else { return Ok(None) };
        let held = Held { queue: name.into(), position, consumer: None, timeout: None, message: None };
        Ok(Some(self.hold(channel, held, message)))
    }

    fn hold(&mut self, id: ChannelId, held: Held, message: Stored) -> Delivery {
        let (queue, now) = (&self.queues[&held.queue], self.now());
        let (envelope, redelivered) = queue.present(held.position, &message, self.version);
        let timeout = held.timeout.or(queue.arguments.count("x-consumer-timeout").map(Duration::from_millis));
        let timeout = timeout.or(self.consumer_timeout).filter(|_| queue.is("quorum") || self.version != Version::V4_3);
        let channel = self.channels.get_mut(&id).expect("a consumer ends with its channel");
        channel.last_tag += 1;
        channel.unacked.insert(channel.last_tag, Held { timeout, message: Some(message), ..held });
        self.deadlines.extend(timeout.and_then(|timeout| Some((now.checked_add(timeout)?, id, channel.last_tag))));
        Delivery { receipt: Receipt(channel.last_tag), redelivered, envelope }
    }

    /// RabbitMQ 4.3 takes back only that message, and cancels its consumer if it has one. Else the channel closes.
    fn time_out(&mut self, channel: ChannelId, tag: u64) {
        let Some(held) = self.channels.get_mut(&channel).and_then(|channel| channel.unacked.get_mut(&tag)) else {
            return;
        };
        let mut millis = held.timeout.unwrap_or_default().as_millis().to_string();
        if self.version == Version::V4_3 {
            let Some((queue, message)) = self.queues.get_mut(&held.queue).zip(held.message.take()) else { return };
            queue.requeue(held.position, message, false, self.version);
            if let Some(consumer) = queue.consumer(held.consumer) {
                (consumer.held, consumer.timed_out, consumer.sender) =
                    (consumer.held - 1, consumer.timed_out + 1, None);
                return;
            }
            millis = "-1".into();
        }
        let text = format!("delivery acknowledgement on channel {channel} timed out. Timeout value used: {millis} ms.");
        self.close(channel, Some(&precondition_failed(text)));
    }

    pub fn ack(&mut self, channel: ChannelId, tag: u64, multiple: bool) -> Result<()> {
        let Some(channel) = self.channels.get_mut(&channel) else { return Ok(()) };
        let unknown = || precondition_failed(format!("unknown delivery tag {tag}"));
        let mut acked = vec![channel.unacked.remove(&tag).ok_or_else(unknown)?];
        while let Some(earlier) = channel.unacked.first_entry().filter(|first| multiple && *first.key() < tag) {
            acked.push(earlier.remove());
        }
        for held in acked {
            if let Some(consumer) = self.queues.get_mut(&held.queue).and_then(|queue| queue.consumer(held.consumer)) {
                *(if held.message.is_some() { &mut consumer.held } else { &mut consumer.timed_out }) -= 1;
            }
        }
        Ok(())
    }

    /// Ends a channel's consumers, with `error` if it did not ask for that itself.
    pub fn cancel(&mut self, channel: ChannelId, error: Option<&lapin::Error>) {
        for queue in self.queues.values_mut() {
            let ended = queue.consumers.iter().filter(|consumer| consumer.channel == channel);
            for (sender, error) in ended.filter_map(|consumer| consumer.sender.as_ref().zip(error)) {
                let _gone = sender.send(Err(error.clone()));
            }
            queue.consumers.retain(|consumer| consumer.channel != channel);
        }
    }

    /// Closes a channel, and requeues what it held.
    pub fn close(&mut self, channel: ChannelId, error: Option<&lapin::Error>) {
        self.cancel(channel, error);
        for held in self.channels.remove(&channel).unwrap_or_default().unacked.into_values() {
            held.message.into_iter().for_each(|message| self.requeue(&held.queue, held.position, message, true));
        }
    }

    /// Takes all that is ready in a queue, and puts it back.
    pub fn look(&mut self, name: &str, failure: bool) {
        let taken = self.queues.get_mut(name).filter(|queue| !queue.is("stream"));
        for (position, message) in taken.map(|queue| std::mem::take(&mut queue.ready)).unwrap_or_default() {
            self.requeue(name, position, message, failure);
        }
    }

    fn requeue(&mut self, name: &str, position: u64, message: Stored, failure: bool) {
        let queue = self.queues.get_mut(name);
        if let Some(spent) = queue.and_then(|queue| queue.requeue(position, message, failure, self.version)) {
            self.dead_letter(name.into(), spent, "delivery_limit");
        }
    }

    /// Closes the connections that `which` picks by their id and their process.
    pub fn disconnect(&mut self, which: impl Fn(u64, u64) -> bool) {
        self.connections.retain(|connection, process| !which(*connection, *process));
        let error = std::io::Error::from(std::io::ErrorKind::ConnectionReset).into();
        let orphans = self.channels.iter().filter(|(_, channel)| !self.connections.contains_key(&channel.connection));
        for channel in Vec::from_iter(orphans.map(|(id, _)| *id)) {
            self.close(channel, Some(&error));
        }
    }

    /// Sends a message on to its queue's DLX, or discards it if there is none.
    fn dead_letter(&mut self, source: String, mut message: Stored, reason: &str) {
        let arguments = &self.queues[&source].arguments;
        let Some(exchange) = arguments.text("x-dead-letter-exchange") else { return };
        let time = EPOCH + self.started.map_or(0, |started| (self.now() - started).as_secs());
        death::record(&mut message, &source, reason, time, self.version);
        message.envelope.exchange = exchange.into();
        if let Some(key) = arguments.text("x-dead-letter-routing-key") {
            message.envelope.routing_key = key.into();
        }
        self.forward(source, message);
    }

    /// RabbitMQ tries again only every three minutes, and the fake at each change.
    fn forward(&mut self, source: String, message: Stored) {
        let targets = self.route(&message.envelope).unwrap_or_default();
        let targets = Vec::from_iter(targets.into_iter().filter(|target| !death::is_cycle(&message, target)));
        let safe = self.queues[&source].arguments.text("x-dead-letter-strategy") == Some("at-least-once");
        if safe && (targets.is_empty() || targets.iter().any(|target| self.queues[target].is_full())) {
            return self.undelivered.push((source, message));
        }
        for target in targets {
            self.enqueue(&target, message.envelope.clone(), true);
        }
    }
}
