//! The seam between the guard and a broker. It has two implementations: lapin, and the fake.

pub(crate) mod acks;
pub(crate) mod amqp;
mod flight;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use lapin::types::{FieldTable, ShortString};
use lapin::{BasicProperties, ErrorKind, ExchangeKind, Result};

pub(crate) use flight::{Confirmed, Flight, MAX_IN_FLIGHT};

/// The `delivery_mode` of a message that the broker writes to disk.
pub(crate) const PERSISTENT: u8 = 2;

pub(crate) const ACCESS_REFUSED: u16 = 403;
pub(crate) const NOT_FOUND: u16 = 404;
pub(crate) const RESOURCE_LOCKED: u16 = 405;
pub(crate) const PRECONDITION_FAILED: u16 = 406;
pub(crate) const NOT_ALLOWED: u16 = 530;

/// A message and the route that it came by, or is to take.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Envelope {
    pub exchange: ShortString,
    pub routing_key: ShortString,
    pub properties: BasicProperties,
    pub body: Bytes,
}

/// The right to ack one delivery. It is not `Clone`, so that no delivery is settled twice.
#[derive(Debug)]
pub(crate) struct Receipt(pub u64);

#[derive(Debug)]
pub(crate) struct Delivery {
    pub receipt: Receipt,
    pub redelivered: bool,
    pub envelope: Envelope,
}

/// What a channel heard about one publish.
#[derive(Debug)]
pub(crate) enum Reply {
    Confirm {
        acked: bool,
        /// The exchange and routing key of a returned message, which may be another one in flight.
        returned: Option<(ShortString, ShortString)>,
    },
    Lost(lapin::Error),
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the broker returned it, since no queue is bound to that route")]
    Returned,
    #[error("the broker refused it, as it does when a queue is full")]
    Nacked,
    #[error("the broker did not answer, as when a queue has no leader")]
    Unanswered,
    #[error("a body is over the broker's `max_message_size` of {0} bytes; raise that limit")]
    TooLarge(usize),
    #[error("{0}")]
    Lost(lapin::Error),
}

impl Refusal {
    /// The broker closes the channel on a body over its limit, and so refuses all that are in flight with it.
    pub fn or_too_large(self) -> Self {
        let limit =
            |text: String| text.split_once("max size ")?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        match &self {
            Self::Lost(error) if reply_code(error) == Some(PRECONDITION_FAILED) => {
                limit(error.to_string()).map_or(self, Self::TooLarge)
            }
            _ => self,
        }
    }
}

/// Something to declare. All are durable.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Object {
    Exchange { name: String, kind: ExchangeKind },
    Queue { name: String, arguments: FieldTable },
    Binding { queue: String, exchange: String, key: String },
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueState {
    /// Messages that no consumer holds.
    pub ready: u32,
    pub consumers: u32,
}

/// Ends when the consumer is cancelled, by either side.
pub(crate) type Deliveries = BoxStream<'static, Result<Delivery>>;

#[async_trait]
pub(crate) trait Connection: Send + Sync {
    async fn channel(&self) -> Result<Arc<dyn Channel>>;

    /// `kept`, unless an error has closed it, or else a new channel.
    async fn reuse(&self, kept: Option<Arc<dyn Channel>>) -> Result<Arc<dyn Channel>> {
        match kept.filter(|channel| channel.is_open()) {
            Some(channel) => Ok(channel),
            None => self.channel().await,
        }
    }

    /// The most that one frame, and so a message's properties, may take.
    fn frame_max(&self) -> usize;

    fn is_open(&self) -> bool;

    /// Whether the broker has stopped reading from it, under an alarm.
    fn is_blocked(&self) -> bool;

    async fn close(&self);
}

/// As in AMQP, an error closes the channel, and closing or dropping it requeues what was not acked.
#[async_trait]
pub(crate) trait Channel: Send + Sync {
    async fn declare(&self, object: &Object) -> Result<()>;

    async fn inspect(&self, queue: &str) -> Result<QueueState>;

    async fn find_exchange(&self, name: &str) -> Result<()>;

    /// Declares a fanout exchange that takes no publish. The broker names its `alternate` to whoever declares it without.
    async fn declare_internal_exchange(&self, name: &str, alternate: Option<&str>) -> Result<()>;

    /// Fails unless the user may write to `exchange`, and may read the name `readable`. It publishes nothing.
    async fn may_publish(&self, exchange: &str, readable: &str) -> Result<()>;

    /// Fails as a publish would, but no queue gets the message. The channel is good for nothing else afterwards.
    async fn try_publish(&self, exchange: &str, user_id: Option<&str>) -> Result<()>;

    /// The user name in the connection's URI. Under a token or a certificate the broker knows the user by another.
    fn login(&self) -> String;

    /// Fails on a stream, unless `arguments` has an `x-stream-offset`.
    async fn consume(&self, queue: &str, prefetch: u16, arguments: FieldTable) -> Result<Deliveries> {
        self.consume_as(None, queue, prefetch, arguments).await
    }

    /// A channel's later consumers have a number after the `tag`.
    async fn consume_as(
        &self,
        tag: Option<&str>,
        queue: &str,
        prefetch: u16,
        arguments: FieldTable,
    ) -> Result<Deliveries>;

    /// Stops the channel's consumers. What they were sent still arrives.
    async fn cancel(&self) -> Result<()>;

    async fn get(&self, queue: &str) -> Result<Option<Delivery>>;

    /// Queues an ack behind the earlier ones. It does nothing on a closed channel.
    fn ack(&self, receipt: Receipt, and_all_before: bool);

    /// Returns once the broker has read all that was sent before.
    async fn barrier(&self) -> Result<()>;

    /// Publishes a batch as mandatory and in order, and returns the replies to come. Use a [`Flight`].
    async fn transmit(&self, batch: &[&Envelope]) -> Vec<BoxFuture<'static, Reply>>;

    fn is_open(&self) -> bool;

    async fn close(&self);
}

/// The AMQP reply code, if it was the broker that raised the error.
pub(crate) fn reply_code(error: &lapin::Error) -> Option<u16> {
    match error.kind() {
        ErrorKind::ProtocolError(error) => Some(error.get_id()),
        _ => None,
    }
}

/// The user's real name, if the broker refused a publish for its `user_id`.
pub(crate) fn authenticated_user(error: &lapin::Error) -> Option<String> {
    let ErrorKind::ProtocolError(error) = error.kind() else { return None };
    let (_, name) = error.get_message().as_str().split_once("' but authenticated user was '")?;
    Some(name.strip_suffix('\'')?.into())
}
