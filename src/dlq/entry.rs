//! A dead-lettered message, whoever put it there, and the copies that are made of it.

use std::fmt;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};
use serde::Serialize;

use super::writers::{Report, Writer};
use super::{DeadLetterCause, REPLAY_ID, REPLAYS, Uuid, names, printable, record};
use crate::broker::Envelope;
use crate::header::{self, Headers, Lookup};
use crate::{Class, copy, repair};

/// What a message keeps for as long as it belongs to the same work queue.
const OF_ONE_QUEUE: [&str; 5] =
    [header::GUARD_EXCHANGE, header::FIRST_FAILURE_AT, header::ORDER_KEY, header::ORDER_TOKEN, header::ORDER_POSITION];

/// The name and the reason that one of the guard's own notes is shown with.
const NOTE: (&str, &str) = ("GuardNote", "the guard's own record of a parked key, and no message of yours");

/// A message in a dead-letter queue. What its headers do not tell is `None`. It serializes without its body.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Entry {
    /// Its `dlq-id`, or else a hash of its content, which identical messages share.
    pub id: Uuid,
    /// When it last failed, in Unix seconds.
    pub failed_at: Option<u64>,
    /// Why it is here.
    pub cause: Option<DeadLetterCause>,
    /// Its [`Failure::name`](crate::Failure::name), or another library's exception class. It serialises as `class`,
    /// after the header `dlq-exception-class`.
    #[serde(rename = "class")]
    pub error_name: Option<String>,
    /// How the guard judged the error.
    pub classification: Option<Class>,
    /// The error's message.
    pub reason: Option<String>,
    /// The version of the consumer that it failed in.
    pub consumer_version: Option<String>,
    /// How often it was tried.
    pub attempts: Option<u64>,
    /// How often it was replayed.
    pub replays: u64,
    /// The queue that it failed in.
    pub queue: Option<String>,
    /// The exchange that it was first published to.
    pub exchange: String,
    /// The routing key that it was first published with.
    pub routing_key: String,
    /// The key of an ordered queue whose later messages wait for this one.
    pub parked_key: Option<String>,
    #[serde(skip)]
    pub(super) envelope: Envelope,
}

impl Entry {
    pub(super) fn read(envelope: Envelope) -> Self {
        let properties = &envelope.properties;
        let (library, broker) = (Report::of_library(properties), Report::of_broker(properties));
        let report = library.or(broker);
        let stamped = properties.text(header::ORIGINAL_QUEUE);
        // What expires from one of the guard's own queues belongs to its work queue.
        let died_in = || broker?.queue().filter(|queue| stamped.is_none() || names::prefix_of_waiting(queue).is_none());
        let queue = library.and_then(|report| report.queue()).or_else(died_in).or(stamped);
        // The guard of another queue may have left these.
        let own = |name| properties.text(name).filter(|_| stamped == queue);
        let route = |name, field: fn(&Writer) -> &'static str, delivered: &ShortString| {
            let written = own(name).or_else(|| library?.text(field)).or_else(|| broker?.text(field));
            written.unwrap_or(delivered.as_str()).to_owned()
        };
        let reason = report.and_then(|report| report.text(|writer| writer.reason));
        let cause = properties.text(header::CAUSE).or(library.map(|report| report.writer.name)).or(reason);
        let id = properties.text(header::ID).and_then(|id| id.parse().ok());
        let waited_for =
            [header::ORDER_TOKEN, header::ORDER_POSITION].iter().any(|name| properties.value(name).is_some());
        let note = is_note(&envelope).then_some(NOTE);
        Self {
            id: id.unwrap_or_else(|| record::fingerprint(&envelope)),
            failed_at: report.and_then(|report| report.time()).or_else(|| broker?.time()),
            cause: cause.map(Into::into),
            error_name: note.map(|(name, _)| name).or_else(|| report?.class()).map(Into::into),
            classification: properties.text(header::CLASSIFICATION).and_then(|class| class.parse().ok()),
            reason: note
                .map(|(_, reason)| reason)
                .or(reason)
                .or_else(|| properties.text(repair::REPAIRED))
                .map(Into::into),
            consumer_version: properties.text(header::CONSUMER_VERSION).map(Into::into),
            attempts: report.and_then(|report| report.attempts()),
            replays: properties.count(REPLAYS).unwrap_or(0),
            queue: queue.map(Into::into),
            exchange: route(header::ORIGINAL_EXCHANGE, |writer| writer.exchange, &envelope.exchange),
            routing_key: route(header::ORIGINAL_ROUTING_KEY, |writer| writer.routing_key, &envelope.routing_key),
            parked_key: own(header::ORDER_KEY).filter(|_| waited_for && note.is_none()).map(Into::into),
            envelope,
        }
    }

    /// The body's bytes.
    pub fn body(&self) -> &[u8] {
        &self.envelope.body
    }

    /// The properties and headers, as the broker delivered them.
    pub fn properties(&self) -> &BasicProperties {
        &self.envelope.properties
    }

    /// The whole message, as a line of an export has it.
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::to_value(record::Record::from(self)).expect("a record has only text keys")
    }

    /// The message as a line of an export, without the line break.
    pub fn to_line(&self) -> String {
        let line = serde_json::to_string(&record::Record::from(self)).expect("a record has only text keys");
        // Most lines are plain ASCII, which is much quicker to check.
        if line.is_ascii() && !line.contains('\x7f') { line } else { printable(&line).into() }
    }

    /// Whether it is one of the empty records that an ordered guard keeps, which a policy has expired into the DLQ.
    /// No key waits for it, and a replay removes it without sending it.
    pub fn is_note(&self) -> bool {
        is_note(&self.envelope)
    }

    pub(super) fn without_body(&self) -> Self {
        Self { envelope: Envelope { body: Default::default(), ..self.envelope.clone() }, ..self.clone() }
    }

    /// What its key waits for. A message that expired from the parked queue has only its position.
    pub(super) fn order_token(&self) -> Option<String> {
        let position = || self.properties().count(header::ORDER_POSITION).map(|position| position.to_string());
        self.properties().text(header::ORDER_TOKEN).map(Into::into).or_else(position)
    }

    pub(super) fn loses_user_id(&self, copy: &Envelope) -> bool {
        self.properties().user_id().is_some() && copy.properties.user_id().is_none()
    }

    /// The exchange by which the guard reaches the message's queue, if it is not the usual one.
    pub(super) fn guard_exchange(&self) -> Option<&str> {
        let own = || self.properties().text(header::ORIGINAL_QUEUE) == self.queue.as_deref();
        self.properties().text(header::GUARD_EXCHANGE).filter(|_| own())
    }

    /// The properties of a copy for a DLQ. They keep the id and the origin, which a move would change or hide.
    pub(super) fn filed(&self, frame_max: usize, signed: bool, edit: impl FnOnce(&mut Headers)) -> BasicProperties {
        self.copy(frame_max, signed, |headers| {
            // An origin would make a note pass for a message.
            if !self.is_note() {
                self.stamp_origin(self.queue.as_deref(), headers);
            }
            // A copy leaves out expiries from the guard's queues, but here one may be the only failure there is.
            if let Some(deaths) = self.properties().value(header::DEATH).filter(|_| self.classification.is_none())
                && headers.value(header::ORIGINAL_DEATHS).is_none()
            {
                headers.set(header::ORIGINAL_DEATHS, deaths.clone());
            }
            headers.set_text(header::ID, &self.id.to_string());
            edit(headers);
        })
    }

    /// The properties of a copy that starts afresh in `queue`: with no attempts, no strikes and no deadline.
    pub(super) fn replayed(&self, frame_max: usize, signed: bool, queue: &str, replay: &str) -> BasicProperties {
        self.copy(frame_max, signed, |headers| {
            self.stamp_origin(Some(queue), headers);
            if let Some(report) = Report::of_library(self.properties()) {
                report.writer.erase(headers);
            }
            let spent = header::OF_ONE_COPY.iter().filter(|name| !OF_ONE_QUEUE.contains(name));
            for name in header::DIAGNOSTICS.iter().chain(spent).chain(&[repair::REPAIRED]) {
                headers.remove(name);
            }
            headers.set_text(header::ORIGINAL_QUEUE, queue).set_text(REPLAY_ID, replay);
            headers.set_count(REPLAYS, self.replays.saturating_add(1));
        })
    }

    /// A guard believes `dlq-original-user-id` only on a message with its own `user_id`. So both stay as they are if
    /// the copy may be `signed`. If not, the header is only for people to read.
    fn copy(&self, frame_max: usize, signed: bool, edit: impl FnOnce(&mut Headers)) -> BasicProperties {
        let (user, sender) = (self.properties().user_id(), self.properties().value(header::ORIGINAL_USER_ID));
        let copy = copy::prepare(self.properties(), frame_max, |headers| {
            let unsigned = user.as_ref().filter(|_| !signed).map(|user| AMQPValue::LongString(user.as_str().into()));
            headers.remove(header::ORIGINAL_USER_ID);
            sender.cloned().or(unsigned).map(|sender| headers.set(header::ORIGINAL_USER_ID, sender));
            edit(headers);
        });
        match user {
            Some(user) if signed => copy.with_user_id(user.clone()),
            _ => copy,
        }
    }

    fn stamp_origin(&self, queue: Option<&str>, headers: &mut Headers) {
        if let Some(queue) = queue.filter(|queue| headers.text(header::ORIGINAL_QUEUE) != Some(queue)) {
            for name in OF_ONE_QUEUE {
                headers.remove(name);
            }
            headers.set_text(header::ORIGINAL_QUEUE, queue);
        }
        headers.set_text(header::ORIGINAL_EXCHANGE, &self.exchange);
        headers.set_text(header::ORIGINAL_ROUTING_KEY, &self.routing_key);
    }
}

/// Each copy of a user's message names the exchange that it first came by.
fn is_note(envelope: &Envelope) -> bool {
    let has = |name| envelope.properties.value(name).is_some();
    envelope.body.is_empty()
        && !has(header::ORIGINAL_EXCHANGE)
        && (has(header::ORDER_KEY) || has(header::ORDER_RELEASE))
}

/// Leaves out the body, the headers and the reason, which may be private.
impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry").field("id", &self.id).field("error_name", &self.error_name).finish_non_exhaustive()
    }
}
