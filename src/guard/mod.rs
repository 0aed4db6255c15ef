//! The guard: its settings here, and its loop in the files beside this one.
//!
//! A failing message goes through them in this order: `session` receives it, `triage` sees whether it may run,
//! `worker` runs it and decides, `settle` makes its copy, `outbox` has that confirmed, and `settle` acks it.

mod acking;
mod consume;
mod gate;
mod isolation;
mod job;
mod lookout;
mod order;
mod outbox;
mod run;
mod session;
mod settle;
mod shutdown;
mod triage;
mod worker;
mod wrap;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

pub use order::OnPoison;

use crate::failure::OfAnyError;
use crate::observe::{HookFn, Observer, Tap};
use crate::topology::{DeadLetters, Topology};
use crate::{Error, Event, Handler, HandlerError, IntoClassifier, Message, Quarantine, RetryPolicy, Rules};
use run::{Context, Run};
use worker::Judge;

/// Stands in for "never", and is safe to add to a clock.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Runs a handler on each message of a queue, and sees that each failure ends in a retry or the quarantine.
///
/// `E` is the handler's error type. Each setting is optional. Start it with [`consume`](Self::consume) or
/// [`wrap`](Self::wrap), on a tokio runtime.
#[must_use = "a guard does nothing until `consume` or `wrap` is awaited"]
pub struct PoisonGuard<E> {
    judge: Judge<E>,
    settings: Settings,
    shutdown: Vec<BoxFuture<'static, ()>>,
    hook: Option<HookFn>,
    pub(crate) tap: Option<Tap>,
}

#[derive(Debug)]
struct Settings {
    retry: RetryPolicy,
    quarantine: Quarantine,
    concurrency: usize,
    prefetch: Option<u16>,
    timeout: Duration,
    shutdown_grace: Duration,
    consumer_timeout: Duration,
    max_body_size: usize,
    breaker: Option<u32>,
    ordering: Option<order::Ordering>,
    idempotency_header: String,
    declare: bool,
    name_prefix: Option<String>,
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
        let settings = Settings {
            retry: RetryPolicy::new(),
            quarantine: Quarantine::new(),
            concurrency: 1,
            prefetch: None,
            timeout: Duration::from_secs(600),
            shutdown_grace: Duration::from_secs(25),
            consumer_timeout: Duration::from_secs(1800),
            max_body_size: 16 << 20,
            breaker: None,
            ordering: None,
            idempotency_header: crate::message::DEFAULT_IDEMPOTENCY_HEADER.into(),
            declare: true,
            name_prefix: None,
        };
        let judge = Judge { handler: Box::new(handler), as_error: E::as_error, classify: Box::new(classify) };
        Self { judge, settings, shutdown: Vec::new(), hook: None, tap: None }
    }

    /// Sets what judges errors: [`Rules`], a closure, or another [`Classifier`](crate::Classifier).
    ///
    /// A closure over the handler's own error type can `match` on it, and so sees through `#[error(transparent)]`.
    pub fn classifier<Kind>(mut self, classifier: impl IntoClassifier<E, Kind>) -> Self {
        self.judge.classify = Box::new(move |own, error| classifier.judge(own, error));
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

    /// Sets how many messages may run at once, on all the runtime's threads. The default is 1, in arrival order.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.settings.concurrency = handlers;
        self
    }

    /// Sets how many unacked messages the broker may send ahead, which bounds the guard's memory.
    ///
    /// The default is 32, or twice the concurrency if that is more. [`wrap`](Self::wrap) keeps the channel's own.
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
    /// rest back at no cost in attempts, and returns its [`Summary`](crate::Summary).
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
    /// The guard hands a waiting delivery back well before that time, at no cost in attempts. `consume` also learns
    /// a shorter one when it first strikes.
    pub fn consumer_timeout(mut self, limit: Duration) -> Self {
        self.settings.consumer_timeout = limit.min(FOREVER);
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
        self.settings.ordering = Some(order::Ordering { key: Box::new(key), on_poison });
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
    /// that falls 10,000 events behind misses the later ones.
    pub fn on_event<F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(Event) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.hook = Some(Box::new(move |event| Box::pin(hook.clone()(event))));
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

    /// Checks the settings, and readies the guard for `queue`.
    fn prepare(self, queue: &str) -> Result<(Run, Vec<BoxFuture<'static, ()>>), Error> {
        let Self { judge, settings, shutdown, hook, tap } = self;
        let topology = Topology {
            queue: queue.into(),
            prefix: settings.name_prefix.clone().unwrap_or_else(|| queue.into()),
            delays: settings.retry.queues(),
            dead_letters: settings.quarantine.dead_letters()?,
            ordered: settings.ordering.is_some(),
            provisioned: !settings.declare,
        };
        settings.validate(&topology)?;
        let observer = Observer::new(queue, hook, tap);
        let messages = Arc::new(crate::message::MessageSettings {
            idempotency_header: settings.idempotency_header.clone(),
            max_body_size: settings.max_body_size,
            max_attempts: settings.retry.max_attempts,
        });
        let context =
            Context { messages, meters: observer.meters.clone(), worker: Arc::new(judge), settings, topology };
        Ok((Run::new(context, observer), shutdown))
    }
}

impl Settings {
    fn validate(&self, topology: &Topology) -> Result<(), Error> {
        self.retry.validate()?;
        topology.validate()?;
        let parks = self.ordering.as_ref().is_some_and(|ordering| ordering.on_poison != OnPoison::Skip);
        let faults = [
            (self.concurrency == 0, "`concurrency` is 0; use at least 1"),
            (self.prefetch == Some(0), "`prefetch` is 0, which would let the whole queue into memory; use at least 1"),
            (self.timeout.is_zero(), "`timeout` is 0, so no handler could finish"),
            (self.consumer_timeout.is_zero(), "`consumer_timeout` is 0; give the broker's setting"),
            (self.breaker == Some(0), "`breaker` is 0; give the number of failures that open it, such as 20"),
            (
                parks && topology.dead_letters == DeadLetters::Dropped,
                "`OnPoison::Park` and `Block` wait for a quarantined message, so they cannot go with `drop_and_count`",
            ),
        ];
        if let Some((_, problem)) = faults.into_iter().find(|(found, _)| *found) {
            return Err(Error::Setting(problem.into()));
        }
        if self.timeout >= self.consumer_timeout {
            tracing::warn!("`timeout` is not below `consumer_timeout`, so the broker may take back a running message");
        }
        Ok(())
    }
}

impl<E> fmt::Debug for PoisonGuard<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PoisonGuard").field(&self.settings).finish()
    }
}
