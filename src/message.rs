//! A delivery as a handler sees it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};

use crate::broker::Envelope;
use crate::header::{self, Headers, Lookup};
use crate::policy::Counters;

/// A message, as it was first published. Cloning one is cheap.
#[derive(Clone)]
pub struct Message(Arc<Inner>);

struct Inner {
    envelope: Envelope,
    counters: Counters,
    settings: Option<Arc<MessageSettings>>,
    /// The headers that are numbers or bytes, written out as text when the first is asked for.
    spelled: OnceLock<BTreeMap<ShortString, String>>,
}

/// The settings of a guard that its messages answer by.
#[derive(Debug)]
pub(crate) struct MessageSettings {
    pub idempotency_header: String,
    pub max_body_size: usize,
    pub max_attempts: u32,
}

pub(crate) const DEFAULT_IDEMPOTENCY_HEADER: &str = "x-idempotency-key";
pub(crate) const DEFAULT_MAX_BODY_SIZE: usize = 16 << 20;

impl Message {
    pub(crate) fn new(envelope: Envelope, counters: Counters, settings: Option<Arc<MessageSettings>>) -> Self {
        Self(Arc::new(Inner { envelope, counters, settings, spelled: OnceLock::new() }))
    }

    /// The body's bytes.
    pub fn body(&self) -> &[u8] {
        &self.0.envelope.body
    }

    /// The properties and headers.
    pub fn properties(&self) -> &BasicProperties {
        &self.0.envelope.properties
    }

    /// A header's value as text. A number is given in decimal, and bytes that are not UTF-8 in hexadecimal.
    ///
    /// A table, an array or a boolean reads as absent: [`properties`](Self::properties) has those.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.properties().text(name).or_else(|| {
            let headers = self.properties().headers().as_ref().filter(|headers| headers.value(name).is_some())?;
            let all = || headers.into_iter().filter_map(|(name, value)| Some((name.clone(), spell(value)?))).collect();
            self.0.spelled.get_or_init(all).get(name).map(String::as_str)
        })
    }

    /// Which attempt this is, from 1. [`RetryPolicy`](crate::RetryPolicy) says how attempts are counted.
    pub fn attempt(&self) -> u32 {
        self.0.counters.attempt()
    }

    /// Whether the message has no attempt left after this one, so that any failure now is final.
    ///
    /// ```
    /// # use lapin_poison_guard::Message;
    /// # async fn from_cache(_: &Message) -> anyhow::Result<()> { Ok(()) }
    /// # async fn from_partner(_: &Message) -> anyhow::Result<()> { Ok(()) }
    /// async fn quote(message: Message) -> anyhow::Result<()> {
    ///     if message.is_last_attempt() { from_cache(&message).await } else { from_partner(&message).await }
    /// }
    /// ```
    pub fn is_last_attempt(&self) -> bool {
        self.0.settings.as_ref().is_some_and(|settings| self.attempt() >= settings.max_attempts)
    }

    /// The exchange that the message was first published to, on every attempt.
    pub fn exchange(&self) -> &str {
        self.own_header(header::ORIGINAL_EXCHANGE).unwrap_or(self.0.envelope.exchange.as_str())
    }

    /// The routing key that the message was first published with, on every attempt.
    pub fn routing_key(&self) -> &str {
        self.own_header(header::ORIGINAL_ROUTING_KEY).unwrap_or(self.0.envelope.routing_key.as_str())
    }

    /// A key to record with the handler's side effect, the same across retries and replays.
    ///
    /// It is the [`header`](Self::header) named by [`idempotency_header`](crate::PoisonGuard::idempotency_header), or
    /// else the message id. An empty value is no key, since it would make all such messages look like one.
    pub fn idempotency_key(&self) -> Option<&str> {
        let name = self.0.settings.as_ref().map_or(DEFAULT_IDEMPOTENCY_HEADER, |settings| &settings.idempotency_header);
        let present = |key: &&str| !key.is_empty();
        self.header(name).filter(present).or(self.id().filter(present))
    }

    pub(crate) fn max_body_size(&self) -> usize {
        self.0.settings.as_ref().map_or(DEFAULT_MAX_BODY_SIZE, |settings| settings.max_body_size)
    }

    pub(crate) fn id(&self) -> Option<&str> {
        self.properties().message_id().as_ref().map(|id| id.as_str())
    }

    pub(crate) fn envelope(&self) -> &Envelope {
        &self.0.envelope
    }

    pub(crate) fn counters(&self) -> Counters {
        self.0.counters
    }

    /// A header that the guard of this queue wrote. Those left by another queue's guard do not count.
    pub(crate) fn own_header(&self, name: &str) -> Option<&str> {
        self.0.counters.own.then(|| self.properties().text(name)).flatten()
    }

    /// Writes into a copy's headers where the message first arrived, over what another queue may have left.
    pub(crate) fn stamp_origin(&self, queue: &str, headers: &mut Headers) {
        if !self.0.counters.own {
            headers.remove(header::FIRST_FAILURE_AT);
        }
        for name in header::OF_ONE_COPY {
            headers.remove(name);
        }
        headers.set_text(header::ORIGINAL_QUEUE, queue);
        headers.set_text(header::ORIGINAL_EXCHANGE, self.exchange());
        headers.set_text(header::ORIGINAL_ROUTING_KEY, self.routing_key());
    }
}

fn spell(value: &AMQPValue) -> Option<String> {
    let hex = |bytes: &[u8]| str::from_utf8(bytes).is_err().then(|| bytes.iter().map(|b| format!("{b:02x}")).collect());
    Some(match *value {
        AMQPValue::ByteArray(ref bytes) => hex(bytes.as_slice())?,
        AMQPValue::LongString(ref bytes) => hex(bytes.as_bytes())?,
        AMQPValue::ShortShortInt(number) => number.to_string(),
        AMQPValue::ShortShortUInt(number) => number.to_string(),
        AMQPValue::ShortInt(number) => number.to_string(),
        AMQPValue::ShortUInt(number) => number.to_string(),
        AMQPValue::LongInt(number) => number.to_string(),
        AMQPValue::LongUInt(number) => number.to_string(),
        AMQPValue::LongLongInt(number) => number.to_string(),
        AMQPValue::Timestamp(number) => number.to_string(),
        AMQPValue::Float(number) => number.to_string(),
        AMQPValue::Double(number) => number.to_string(),
        AMQPValue::DecimalValue(decimal) => (f64::from(decimal.value) / 10f64.powi(decimal.scale.into())).to_string(),
        _ => return None,
    })
}

/// Leaves out the body and the headers, which may be private.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id())
            .field("exchange", &self.exchange())
            .field("routing_key", &self.routing_key())
            .field("attempt", &self.attempt())
            .field("bytes", &self.body().len())
            .finish()
    }
}
