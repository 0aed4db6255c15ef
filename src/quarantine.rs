//! Where condemned messages go, and what they say about themselves there.

use std::fmt;
use std::sync::Arc;

use lapin::BasicProperties;
use lapin::message::Delivery;
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::broker::{Channel, Connection, Envelope};
use crate::header::{self, Headers, Lookup};
use crate::policy::Counters;
use crate::topology::{DeadLetters, Destination, Start, Topology};
use crate::{Classifier, Error, Failure, HandlerError, Message, Rules, copy};

/// Where a message goes when it has no attempt left: by default to the queue `<q>.dlq`, with its original bytes and
/// the `dlq-` headers that explain it.
///
/// ```
/// use lapin_poison_guard::Quarantine;
///
/// let own_dlx = Quarantine::new()
///     .exchange("order.dlx")
///     .routing_key("order.failed")
///     .consumer_version(env!("CARGO_PKG_VERSION"));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Quarantine {
    exchange: Option<String>,
    routing_key: Option<String>,
    drop: bool,
    version: String,
    host: String,
}

impl Default for Quarantine {
    fn default() -> Self {
        let host = gethostname::gethostname().to_string_lossy().into();
        Self { exchange: None, routing_key: None, drop: false, version: "unknown".into(), host }
    }
}

impl Quarantine {
    /// The guard's own DLX and DLQ.
    pub fn new() -> Self {
        Self::default()
    }

    /// No DLQ: a message that has no attempt left is acked and **gone**. For telemetry that nobody would review.
    ///
    /// Drops are counted by error in the [`Summary`](crate::Summary) and the metrics, and a sample is logged.
    pub fn drop_and_count() -> Self {
        Self { drop: true, ..Self::default() }
    }

    /// Uses a DLX that you already have. The guard then declares no `<q>.dlx` or `<q>.dlq`.
    pub fn exchange(mut self, name: impl Into<String>) -> Self {
        self.exchange = Some(name.into());
        self
    }

    /// Sets the routing key for your [`exchange`](Self::exchange). By default a message keeps its own.
    pub fn routing_key(mut self, key: impl Into<String>) -> Self {
        self.routing_key = Some(key.into());
        self
    }

    /// Sets `dlq-consumer-version`, which tells the build that failed from the one that fixes it.
    pub fn consumer_version(mut self, version: impl Into<String>) -> Self {
        self.version = version.into();
        self
    }

    /// Sets `dlq-consumer-host`. The default is the machine's host name.
    pub fn consumer_host(mut self, host: impl Into<String>) -> Self {
        self.host = host.into();
        self
    }

    /// Sets up the quarantine of `queue` for a consumer loop of your own, with no guard.
    ///
    /// ```no_run
    /// # use futures_util::StreamExt;
    /// # use lapin_poison_guard::{Quarantine, lapin};
    /// # async fn run(connection: lapin::Connection, mut consumer: lapin::Consumer) -> anyhow::Result<()> {
    /// let quarantine = Quarantine::new().bind(&connection, "orders").await?;
    /// while let Some(delivery) = consumer.next().await {
    ///     let delivery = delivery?;
    ///     match serde_json::from_slice::<u32>(&delivery.data) {
    ///         Ok(_order) => _ = delivery.ack(Default::default()).await?,
    ///         Err(error) => _ = quarantine.send(&delivery, &error).await?,
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn bind<'c>(self, connection: &'c lapin::Connection, queue: &str) -> Result<BoundQuarantine<'c>, Error> {
        let topology = Topology { dead_letters: self.dead_letters()?, ..Topology::new(queue) };
        if self.drop {
            return Err(Error::Setting("`drop_and_count` needs a guard; in a loop of your own, just ack".into()));
        }
        topology.validate()?;
        let channel = topology.start(connection, Start::Quarantine).await?.channel;
        Ok(BoundQuarantine { settings: self, connection, topology, channel: Mutex::new(Some(channel)) })
    }

    pub(crate) fn dead_letters(&self) -> Result<DeadLetters, Error> {
        match (self.exchange.clone(), self.routing_key.clone()) {
            (Some(_), _) if self.drop => Err(Error::Setting("`drop_and_count` takes no `exchange`".into())),
            (Some(name), routing_key) => Ok(DeadLetters::Exchange { name, routing_key }),
            (None, Some(_)) => Err(Error::Setting("`Quarantine::routing_key` needs `Quarantine::exchange`".into())),
            (None, None) => Ok(if self.drop { DeadLetters::Dropped } else { DeadLetters::Own }),
        }
    }

    pub(crate) fn host(&self) -> &str {
        &self.host
    }

    /// Writes the diagnostics into a copy's headers. `now` is in Unix seconds.
    pub(crate) fn stamp(&self, failure: &Failure, attempts: u32, id: Uuid, now: u64, headers: &mut Headers) {
        headers.remove(crate::repair::REPAIRED);
        stamp_first_failure(headers, now);
        stamp_error(headers, failure)
            .set_text(header::ID, id.as_hyphenated().encode_lower(&mut Uuid::encode_buffer()))
            .set_text(header::CAUSE, failure.cause.as_str())
            .set_text(header::FAILURE_DETAIL, failure.detail.as_ref().unwrap_or(&failure.reason))
            .set_count(header::ATTEMPTS, attempts)
            .set_count(header::LAST_FAILURE_AT, now)
            .set_text(header::CONSUMER_VERSION, &self.version)
            .set_text(header::CONSUMER_HOST, &self.host);
    }
}

pub(crate) fn stamp_error<'h>(headers: &'h mut Headers, failure: &Failure) -> &'h mut Headers {
    headers
        .set_text(header::CLASSIFICATION, failure.class.as_str())
        .set_text(header::EXCEPTION_CLASS, &failure.name)
        .set_text(header::FAILURE_REASON, &failure.reason)
}

pub(crate) fn stamp_first_failure(headers: &mut Headers, now: u64) {
    let first = headers.count(header::FIRST_FAILURE_AT).unwrap_or(now);
    headers.set_count(header::FIRST_FAILURE_AT, first);
}

/// A copy of `message` for `destination`, which says where it first arrived and what `edit` adds.
pub(crate) fn copy_for(
    message: &Message,
    (topology, destination): (&Topology, Destination),
    frame_max: usize,
    edit: impl FnOnce(&mut Headers),
) -> Envelope {
    let properties: BasicProperties = copy::prepare(message.properties(), frame_max, |headers| {
        message.stamp_origin(&topology.queue, headers);
        if topology.prefix != topology.queue {
            headers.set_text(header::GUARD_EXCHANGE, &topology.guard_exchange());
        }
        edit(headers);
    });
    let (exchange, routing_key) = topology.route(destination, message.routing_key());
    Envelope { exchange, routing_key, properties, body: message.envelope().body.clone() }
}

/// A [`Quarantine`] for a consumer loop of your own. See [`Quarantine::bind`].
pub struct BoundQuarantine<'c> {
    settings: Quarantine,
    connection: &'c lapin::Connection,
    topology: Topology,
    /// Empty after a refusal, so that the next send declares again.
    channel: Mutex<Option<Arc<dyn Channel>>>,
}

impl BoundQuarantine<'_> {
    /// Publishes a copy of `delivery` that explains `error`, waits for the broker to confirm it, and then acks
    /// `delivery`. Returns the copy's `dlq-id`.
    ///
    /// On an error the delivery is not acked. Keep it, and call this again after a pause.
    pub async fn send<Kind, E: HandlerError<Kind>>(&self, delivery: &Delivery, error: &E) -> Result<String, Error> {
        let envelope = Envelope {
            exchange: delivery.exchange.clone(),
            routing_key: delivery.routing_key.clone(),
            properties: delivery.properties.clone(),
            body: delivery.data.clone().into(),
        };
        let counters = Counters::read(&delivery.properties, delivery.redelivered, &self.topology.queue);
        let class = Rules::new().classify(error.as_error());
        let mut failure = Failure::of_error(error.as_error(), std::any::type_name::<E>(), class);
        failure.add_detail(error);
        let id = Uuid::now_v7();
        let to = (&self.topology, Destination::DeadLetters);
        let copy = copy_for(&Message::new(envelope, counters, None), to, self.connection.frame_max(), |headers| {
            self.settings.stamp(&failure, counters.attempt(), id, header::unix_time(), headers);
        });

        let mut slot = self.channel.lock().await;
        let channel = match slot.take().filter(|channel| channel.is_open()) {
            Some(channel) => channel,
            None => self.open().await?,
        };
        for verdict in channel.publish(&[copy]).await {
            let destination = || self.topology.describe(Destination::DeadLetters);
            verdict.map_err(|refusal| Error::Refused { destination: destination(), reason: refusal.to_string() })?;
        }
        *slot = Some(channel);
        drop(slot);
        if !delivery.ack(Default::default()).await? {
            let closed = lapin::ErrorKind::InvalidChannelState(lapin::ChannelState::Closed, "the original's ack");
            return Err(Error::Disconnected(closed.into()));
        }
        Ok(id.to_string())
    }

    async fn open(&self) -> Result<Arc<dyn Channel>, Error> {
        let objects = self.topology.objects_for(Destination::DeadLetters);
        Ok(self.topology.restore(self.connection, &objects).await?.channel)
    }
}

impl fmt::Debug for BoundQuarantine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoundQuarantine").field("queue", &self.topology.queue).finish_non_exhaustive()
    }
}
