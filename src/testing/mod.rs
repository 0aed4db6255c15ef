//! A broker in memory, for unit tests. The guard runs its real loop on it, with no network.

#[cfg(test)]
mod contract;
mod death;
mod process;
mod queue;
mod report;
mod state;
mod wire;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};

pub use report::{Failed, Report};

use crate::broker::{Envelope, Object};
use crate::header::{self, Headers, Lookup};
use crate::policy::Counters;
use crate::{Endpoint, Error, Message, PoisonGuard, topology};

/// A broker in memory. Clones share it.
///
/// Pass a reference wherever a URI goes, as in `guard.consume(&broker, "orders")`. It models direct and fanout
/// exchanges, quorum and classic queues with their counters, redelivery, delivery limits, length limits, TTLs, consumer
/// time-outs and dead-lettering. All connections are those of the user `guest`.
#[derive(Clone, Default)]
pub struct FakeBroker(Arc<process::Client>);

/// One of several programs on a [`FakeBroker`]. Pass a reference wherever a URI goes.
///
/// ```
/// # use lapin_poison_guard::{Message, PoisonGuard, testing::FakeBroker};
/// # #[tokio::main] async fn main() {
/// let broker = FakeBroker::new();
/// let replica = broker.process();
/// let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(()));
/// let task = tokio::spawn(guard.consume(lapin_poison_guard::Endpoint::from(&replica), "orders"));
/// replica.kill();
/// task.abort();
/// # }
/// ```
#[derive(Clone)]
pub struct FakeProcess(Arc<process::Client>);

/// The release of RabbitMQ that a [`FakeBroker`] behaves as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Version {
    /// A quorum queue has no delivery limit by default.
    V3_13,
    /// Each requeue counts towards the delivery limit, and a consumer time-out closes the channel.
    V4_2,
    /// A nack or a consumer time-out raises only `x-acquired-count`. A time-out cancels the consumer and takes back
    /// one message, and classic queues have none.
    #[default]
    V4_3,
}

/// What an operator's policy can set on a queue. See [`FakeBroker::set_policy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// `max-length`. Beyond it the oldest message is dead-lettered, unless the queue was declared to refuse the newest.
    MaxLength(u32),
    /// `message-ttl`, for messages that arrive from now on.
    MessageTtl(Duration),
}

/// How another client gives back what it has looked at. See [`FakeBroker::look`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Requeue {
    /// It closes its channel, or sends `basic.reject`.
    Close,
    /// It sends `basic.nack`.
    Nack,
}

/// The type of a queue, which decides what a redelivery tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueType {
    /// Counts redeliveries in `x-delivery-count`, and since RabbitMQ 4 discards a message after 21 deliveries.
    Quorum,
    /// Only flags a redelivery.
    Classic,
}

/// Something that goes wrong once. See [`FakeBroker::fail_next`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// A publish is refused, as by a full queue.
    Nack,
    /// A publish is returned, as when no queue is bound.
    Return,
    /// A publish is neither stored nor answered, as by a queue with no leader. The guard waits a minute for it.
    Ignore,
    /// The process's connections drop before a publish arrives.
    LosePublish,
    /// The process's connections drop after a publish is stored, and before its confirm.
    LoseConfirm,
    /// The process's connections drop before an ack arrives.
    LoseAck,
}

impl FakeBroker {
    /// An empty broker.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty broker that behaves as another release than the newest.
    pub fn with_version(version: Version) -> Self {
        let broker = Self::new();
        broker.0.broker.with(|state| state.version = version);
        broker
    }

    /// Runs `guard` on `queue` until no message is left to run or to wait for.
    ///
    /// Retry delays pass at once. Handler time-outs and reconnection pauses follow tokio's clock, which
    /// `#[tokio::test(start_paused = true)]` makes instant too.
    pub async fn run_until_idle<E>(&self, guard: PoisonGuard<E>, queue: &str) -> Result<Report, Error>
    where
        E: fmt::Debug + Send + 'static,
    {
        let (on_idle, idle) = tokio::sync::oneshot::channel();
        (*self.0.on_idle.lock().unwrap(), *self.0.report.lock().unwrap()) = (Some(on_idle), Some(Report::default()));
        let result = guard.shutdown_on(async { _ = idle.await }).consume(self, queue).await;
        self.0.on_idle.lock().unwrap().take();
        let report = self.0.report.lock().unwrap().take().unwrap_or_default();
        Ok(Report { summary: result?, ..report })
    }

    /// Fixes the date that guards see, and their ids and jitter. On one thread, with tokio's clock paused, a test then
    /// runs the same way each time.
    pub fn seed(&self, seed: u64) {
        *self.0.broker.entropy.lock().unwrap() =
            process::Entropy::seeded(seed, self.0.broker.with(|state| state.now()));
    }

    /// A further process. Guards that are given the broker itself all run in one.
    pub fn process(&self) -> FakeProcess {
        FakeProcess(Arc::new(process::Client::new(self.0.broker.clone())))
    }

    /// Sets the broker's `consumer_timeout` for deliveries from now on. By default the fake has none.
    pub fn set_consumer_timeout(&self, timeout: Duration) {
        self.0.broker.with(|state| state.consumer_timeout = Some(timeout));
    }

    /// Adds to the policy of a queue, which need not exist yet.
    pub fn set_policy(&self, queue: &str, policy: Policy) {
        let (name, value) = match policy {
            Policy::MaxLength(length) => ("x-max-length", length.into()),
            Policy::MessageTtl(ttl) => ("x-message-ttl", ttl.as_millis().try_into().unwrap_or(i64::MAX)),
        };
        self.0.broker.with(|state| {
            let policy = state.policies.entry(queue.into()).or_default();
            policy.insert(name.into(), AMQPValue::LongLongInt(value));
            state.queues.entry(queue.into()).and_modify(|queue| queue.policy = policy.clone());
        });
    }

    /// Fetches all that is ready in a queue and gives it back, as another client would. This raises the counters.
    pub fn look(&self, queue: &str, requeue: Requeue) {
        self.0.broker.with(|state| state.look(queue, requeue == Requeue::Close));
    }

    /// Declares a queue with no DLX, unless the name is taken.
    pub fn declare(&self, queue: &str, kind: QueueType) {
        let kind = if kind == QueueType::Quorum { "quorum" } else { "classic" };
        let arguments = Headers::default().set_text("x-queue-type", kind).take();
        let _taken = self.0.broker.with(|state| state.declare(&Object::Queue { name: queue.into(), arguments }));
    }

    /// Sends all that is published to `exchange` to `queue`, as for a DLX of your own. Both are declared if missing.
    pub fn bind(&self, exchange: &str, queue: &str) {
        self.declare(queue, QueueType::Quorum);
        for object in topology::fanout(exchange.into(), queue.into()) {
            let _taken = self.0.broker.with(|state| state.declare(&object));
        }
    }

    /// Deletes a queue with its messages and bindings, and cancels its consumers.
    pub fn delete(&self, queue: &str) {
        self.0.broker.with(|state| state.delete(queue));
    }

    /// Puts a message in a queue, which is declared as a quorum queue if it is missing.
    ///
    /// # Panics
    /// If the queue is full, and refuses it.
    pub fn publish(&self, queue: &str, body: impl Into<Vec<u8>>) {
        self.publish_with(queue, queue, BasicProperties::default(), body);
    }

    /// Like [`publish`](Self::publish), with a routing key and properties.
    pub fn publish_with(&self, queue: &str, routing_key: &str, properties: BasicProperties, body: impl Into<Vec<u8>>) {
        let routing_key = ShortString::truncated(routing_key);
        let envelope = Envelope { routing_key, properties, body: body.into().into(), ..Envelope::default() };
        self.declare(queue, QueueType::Quorum);
        assert!(self.0.broker.with(|state| state.enqueue(queue, envelope, false)), "{queue:?} is full");
    }

    /// The messages that wait in a queue, oldest first. This changes nothing.
    pub fn messages(&self, queue: &str) -> Vec<Message> {
        let view = |stored: &queue::Stored| {
            let properties = &stored.envelope.properties;
            let counters = Counters::read(properties, false, properties.text(header::ORIGINAL_QUEUE).unwrap_or(queue));
            Message::new(stored.envelope.clone(), counters, None)
        };
        self.0
            .broker
            .with(|state| state.queues.get(queue).iter().flat_map(|queue| queue.ready.values()).map(view).collect())
    }

    /// How many deliveries are neither acked nor requeued.
    pub fn unacked(&self) -> usize {
        self.0.broker.with(|state| {
            state
                .channels
                .values()
                .flat_map(|channel| channel.unacked.values())
                .filter(|held| held.message.is_some())
                .count()
        })
    }

    /// Makes the guard's next publish or ack fail. Faults strike in the order they were added.
    pub fn fail_next(&self, fault: Fault) {
        self.0.broker.with(|state| state.faults.push_back(fault));
    }

    /// Drops all connections now, so that what was not acked is redelivered.
    pub fn drop_connections(&self) {
        self.0.broker.with(|state| state.disconnect(|_, _| true));
    }

    /// Raises or clears an alarm. While it is raised, publishes wait, as when the broker is short of memory.
    pub fn set_alarm(&self, raised: bool) {
        self.0.broker.blocked.store(raised, Relaxed);
        self.0.broker.unblocked.notify_waiters();
    }
}

impl FakeProcess {
    /// Drops this process's connections, so that what it had not acked is redelivered. It may connect again.
    pub fn drop_connections(&self) {
        self.0.broker.with(|state| self.0.disconnect(state));
    }

    /// Drops its connections for good, as a SIGKILL does. Abort its tasks too, to end its handlers.
    pub fn kill(&self) {
        self.0.killed.store(true, Relaxed);
        self.drop_connections();
    }
}

impl From<&FakeProcess> for Endpoint {
    fn from(process: &FakeProcess) -> Self {
        Self::fake(process.0.clone())
    }
}

impl fmt::Debug for FakeProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FakeProcess").field("killed", &self.0.killed).finish_non_exhaustive()
    }
}

impl From<&FakeBroker> for Endpoint {
    fn from(broker: &FakeBroker) -> Self {
        Self::fake(broker.0.clone())
    }
}

impl fmt::Debug for FakeBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.broker.with(|state| {
            f.debug_map().entries(state.queues.iter().map(|(name, queue)| (name, queue.ready.len()))).finish()
        })
    }
}
