//! The builder that users call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use lapin::types::{AMQPValue, ShortString};
use tokio::sync::watch;

use super::run::Run;
use super::settings::{Callback, Context, FOREVER, OnPoison, Settings};
use super::worker::TypedHandler;
use super::{consume, wrap};
use crate::failure::OfAnyError;
use crate::observe::{HookFn, Observer};
use crate::process::{Process, ThisProcess};
use crate::topology::Topology;
use crate::{
    Control, Endpoint, Error, Event, Handler, HandlerError, IntoClassifier, Message, Quarantine, RetryPolicy, Rules,
    Status, Summary,
};

/// Runs a handler on each message of a queue, and sees that each failure ends in a retry or the quarantine.
///
/// `E` is the handler's error type. Each setting is optional. Start it with [`consume`](Self::consume) or
/// [`wrap`](Self::wrap), on a tokio runtime.
#[must_use = "a guard does nothing until `consume` or `wrap` is awaited"]
pub struct PoisonGuard<E> {
    handler: TypedHandler<E>,
    settings: Settings,
    shutdown: Vec<BoxFuture<'static, ()>>,
    hook: Option<HookFn>,
    control: (Control, watch::Sender<Status>, watch::Receiver<bool>),
}

impl<E: fmt::Debug + Send + 'static> PoisonGuard<E> {
    /// A guard around `handler`, with the default settings.
    pub fn new<Kind>(
        // The compiler quotes the next line, and drops the trait's own notes, if the arguments do not fit.
        handler: impl Handler<Error = E>, // Pass an `async fn(T, Message)` as `json(handler)`.
    ) -> Self
    where
        E: HandlerError<Kind>,
    {
        let classify = |own: Option<&E>, error: &_| IntoClassifier::<E, OfAnyError>::judge(&Rules::new(), own, error);
        let (size, wait) = handler.as_batch().map_or((1, Duration::ZERO), |batch| batch.limits());
        let settings = Settings { batch: (size, wait.min(FOREVER)), ..Settings::default() };
        let handler = TypedHandler { handler: Box::new(handler), as_error: E::as_error, classify: Box::new(classify) };
        Self { handler, settings, shutdown: Vec::new(), hook: None, control: Control::new() }
    }

    /// A handle that tells the guard's status, and pauses it.
    pub fn control(&self) -> Control {
        self.control.0.clone()
    }

    /// Sets what judges errors: [`Rules`], a closure, or another [`Classifier`](crate::Classifier).
    ///
    /// A closure over the handler's own error type can `match` on it, and so sees through `#[error(transparent)]`.
    pub fn classifier<Kind>(mut self, classifier: impl IntoClassifier<E, Kind>) -> Self {
        self.handler.classify = Box::new(move |own, error| classifier.judge(own, error));
        self
    }

    /// Sets the attempts and the delays between them.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.settings.retry = policy;
        self
    }

    /// Sets where a message goes when it has no attempt left.
    pub fn quarantine(mut self, quarantine: Quarantine) -> Self {
        self.settings.quarantine = quarantine;
        self
    }

    /// Sets how many messages, or batches, may run at once, on all the runtime's threads. The default is 1, in
    /// arrival order.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.settings.concurrency = handlers;
        self
    }

    /// Sets how many unacked messages the broker may send ahead, which bounds the guard's memory.
    ///
    /// The default is 32, or twice the messages that may run at once if that is more. [`wrap`](Self::wrap) keeps the
    /// channel's own.
    pub fn prefetch(mut self, messages: u16) -> Self {
        self.settings.prefetch = Some(messages);
        self
    }

    /// Sets how long one attempt may take before its future is dropped and it counts as a transient failure.
    ///
    /// The default is 10 minutes. A handler that blocks its thread cannot be stopped.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.settings.timeout = limit.min(FOREVER);
        self
    }

    /// Sets the size in bytes past which a body is quarantined as `too-large`, unread. The default is 16 MiB.
    pub fn max_body_size(mut self, bytes: usize) -> Self {
        self.settings.max_body_size = bytes;
        self
    }

    /// Shuts down when `signal` completes: the guard takes no more messages, lets running handlers finish, hands the
    /// rest back at no cost in attempts, and returns its [`Summary`].
    ///
    /// The library installs no signal handler. Given several signals, it stops on the first.
    pub fn shutdown_on(mut self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.shutdown.push(Box::pin(signal));
        self
    }

    /// Sets how long running handlers get to finish at shutdown. The default is 25 s.
    ///
    /// Closing takes at most 5 s more, even if the broker does not answer.
    pub fn shutdown_grace(mut self, limit: Duration) -> Self {
        self.settings.shutdown_grace = limit.min(FOREVER);
        self
    }

    /// Tells the guard the broker's `consumer_timeout`, if it is not the default of 30 minutes.
    ///
    /// The guard hands a waiting delivery back well before that time, at no cost in attempts, and stops a handler that
    /// would outlast it. If it is not told, it learns the limit when that first strikes.
    pub fn consumer_timeout(mut self, limit: Duration) -> Self {
        self.settings.consumer_timeout = Some(limit.min(FOREVER));
        self
    }

    /// Sets how long [`consume`](Self::consume) tries at start-up to reach a broker, which may be starting too. The
    /// default is 10 s.
    pub fn startup_timeout(mut self, limit: Duration) -> Self {
        self.settings.startup_timeout = limit.min(FOREVER);
        self
    }

    /// Sets the consumer's tag, which the management UI shows.
    ///
    /// Under [`wrap`](Self::wrap), this and the [arguments](Self::consumer_argument) are for the consumer that the
    /// guard starts after a pause.
    pub fn consumer_tag(mut self, tag: impl Into<String>) -> Self {
        self.settings.consumer_tag = Some(tag.into());
        self
    }

    /// Adds an argument to the consumer.
    ///
    /// ```
    /// # use lapin_poison_guard::{Message, PoisonGuard};
    /// # let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(()));
    /// let preferred = guard.consumer_argument("x-priority", 10).consumer_tag("billing-1");
    /// ```
    ///
    /// `x-consumer-timeout`, in milliseconds, works on the quorum queues of RabbitMQ 4.3. The guard takes it as its
    /// [`consumer_timeout`](Self::consumer_timeout), unless that is set.
    pub fn consumer_argument(mut self, name: &str, value: impl Into<AMQPValue>) -> Self {
        self.settings.consumer_arguments.insert(ShortString::truncated(name), value.into());
        self
    }

    /// Turns on the outage breaker. After `failures` different messages in a row (20, say) fail as transient or
    /// unknown, the guard slows to one message a second until one succeeds. The backlog so stays in the work queue.
    ///
    /// It is off by default, since it can make healthy messages wait behind failing ones.
    pub fn breaker(mut self, failures: u32) -> Self {
        self.settings.breaker = Some(failures);
        self
    }

    /// Runs the messages of one key one at a time and in order, also across retries, while other keys run
    /// concurrently. A message with no key keeps no order. Keys count as equal if their first 255 bytes are.
    ///
    /// It needs [`consume`](Self::consume), and a queue with a single active consumer, which is how `consume`
    /// declares a missing one.
    pub fn ordered_by(
        mut self,
        key: impl Fn(&Message) -> Option<String> + Send + Sync + 'static,
        on_poison: OnPoison,
    ) -> Self {
        self.settings.ordering = Some((Callback(Box::new(key)), on_poison));
        self
    }

    /// Sets the header that [`Message::idempotency_key`] reads. The default is `x-idempotency-key`.
    pub fn idempotency_header(mut self, name: &str) -> Self {
        self.settings.idempotency_header = name.into();
        self
    }

    /// Calls `hook` after each retry, quarantine and drop, one event at a time, in a task of its own.
    ///
    /// It cannot hold up or lose a message. A call that panics or takes over 30 s is logged and abandoned, and a hook
    /// that falls 10,000 events, or 64 MiB of bodies, behind misses the later ones.
    pub fn on_event<F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(Event) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.hook = Some(Box::new(move |event| Box::pin(hook.clone()(event))));
        self
    }

    /// Rewrites each text of a failure before it reaches a header, the log or an event.
    ///
    /// ```
    /// # use lapin_poison_guard::{Message, PoisonGuard};
    /// # let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(()));
    /// let guard = guard.redact(|text| text.replace(|c: char| c.is_ascii_digit(), "#"));
    /// ```
    ///
    /// The text may have been cut to its limit already. The body, and what Rust's panic hook prints, stay as they are.
    pub fn redact(mut self, rewrite: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.settings.redact = Some(Callback(Box::new(rewrite)));
        self
    }

    /// With `false`, declares nothing and only checks that the names exist, for a broker that operators provision.
    /// `poison-guard topology` prints what they need.
    pub fn declare(mut self, declare: bool) -> Self {
        self.settings.declare = declare;
        self
    }

    /// Names the guard's queues and exchanges `<prefix>.dlq` and so on, in place of `<queue>.dlq`.
    /// Each work queue needs a prefix of its own.
    pub fn name_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.name_prefix = Some(prefix.into());
        self
    }

    /// Consumes `queue` until [`shutdown_on`](Self::shutdown_on) fires. `broker` is a URI or an [`Endpoint`].
    ///
    /// It opens two connections, so that a broker alarm cannot stall its acks, and restores them when they drop.
    /// Guards can [share them](Endpoint::guards_per_connection). It declares a missing `queue` as a quorum queue, and
    /// leaves an existing one as it is.
    ///
    /// # Errors
    /// At start-up: a bad setting, password, vhost, permission or name, at once, or a broker that cannot be reached
    /// within the [`startup_timeout`](Self::startup_timeout). Later: [`Error::Cancelled`] if the queue is deleted,
    /// and [`Error::Connect`] if the broker has refused the login for a minute.
    pub async fn consume(self, broker: impl Into<Endpoint>, queue: &str) -> Result<Summary, Error> {
        let endpoint = broker.into();
        let (run, signals) = self.prepare(queue, endpoint.process())?;
        run.spawn(signals, |mut run| async move {
            let result = consume::sessions(&mut run, endpoint).await;
            (run, result)
        })
        .await
    }

    /// Takes over `consumer`, which was started on `channel` of `connection`, until
    /// [`shutdown_on`](Self::shutdown_on) fires.
    ///
    /// The guard opens further channels on `connection` for its copies. It acks only this consumer's deliveries, so
    /// the channel may be shared, and it closes nothing of yours. Set a prefetch with `basic_qos` before you start
    /// the consumer. If lapin's auto-recovery is on, the guard goes on after a recovery.
    ///
    /// # Errors
    /// A bad setting, permission or name at start-up. Later, [`Error::Disconnected`], [`Error::Cancelled`] or
    /// [`Error::Unparsable`]. Close the channel then, and the broker redelivers what was not acked.
    pub async fn wrap(
        self,
        connection: &lapin::Connection,
        channel: &lapin::Channel,
        consumer: lapin::Consumer,
    ) -> Result<Summary, Error> {
        if self.settings.ordering.is_some() {
            return Err(Error::Setting("`ordered_by` needs `consume`, which owns its channels, not `wrap`".into()));
        }
        let prepared = self.prepare(consumer.queue().as_str(), Arc::new(ThisProcess))?;
        wrap::wrap(prepared, connection, channel.clone(), consumer).await
    }

    /// Checks the settings, and readies the guard for `queue`.
    fn prepare(self, queue: &str, process: Arc<dyn Process>) -> Result<(Run, Vec<BoxFuture<'static, ()>>), Error> {
        let Self { handler, settings, shutdown, hook, control } = self;
        let context = Context::new(settings, queue, process)?;
        let observer = Observer::new(queue, context.meters.clone(), hook, control.1);
        Ok((Run::new(context, Arc::new(handler), observer, control.2), shutdown))
    }
}

impl<E> PoisonGuard<E> {
    pub(crate) fn topology(&self, queue: &str) -> Result<Topology, Error> {
        self.settings.topology(queue)
    }
}

impl<E> fmt::Debug for PoisonGuard<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PoisonGuard").field(&self.settings).finish()
    }
}
