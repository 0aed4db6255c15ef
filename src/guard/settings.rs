//! What the user has set, and what follows from it for as long as a guard runs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lapin::types::{FieldTable, is_sendable_short_string};

use crate::header::Lookup;
use crate::message::{DEFAULT_IDEMPOTENCY_HEADER, DEFAULT_MAX_BODY_SIZE, MessageSettings};
use crate::observe::Meters;
use crate::process::Process;
use crate::topology::{DeadLetters, Topology};
use crate::{Error, Message, Quarantine, RetryPolicy};

/// Stands in for "never", and is safe to add to a clock.
pub(super) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// What an ordered key does when one of its messages is quarantined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnPoison {
    /// The key goes on without it.
    Skip,
    /// The whole queue waits until an operator replays the message with success, or discards it. All messages count
    /// as one key, so they run one at a time.
    Block,
    /// That key waits in the same way, with its later messages kept on the broker, while other keys flow.
    Park,
}

/// A function of the user's, in a struct that derives `Debug`.
pub(super) struct Callback<F: ?Sized>(pub Box<F>);

impl<F: ?Sized> fmt::Debug for Callback<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

type KeyFn = dyn Fn(&Message) -> Option<String> + Send + Sync;
type RedactFn = dyn Fn(&str) -> String + Send + Sync;

#[derive(Debug)]
pub(super) struct Settings {
    pub retry: RetryPolicy,
    pub quarantine: Quarantine,
    pub concurrency: usize,
    /// The most messages for one call of the handler, and how long the first waits for the others.
    pub batch: (usize, Duration),
    pub prefetch: Option<u16>,
    pub timeout: Duration,
    pub shutdown_grace: Duration,
    pub startup_timeout: Duration,
    pub consumer_timeout: Option<Duration>,
    pub consumer_tag: Option<String>,
    pub consumer_arguments: FieldTable,
    pub max_body_size: usize,
    pub breaker: Option<u32>,
    pub ordering: Option<(Callback<KeyFn>, OnPoison)>,
    pub redact: Option<Callback<RedactFn>>,
    pub idempotency_header: String,
    pub declare: bool,
    pub name_prefix: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            retry: RetryPolicy::new(),
            quarantine: Quarantine::new(),
            concurrency: 1,
            batch: (1, Duration::ZERO),
            prefetch: None,
            timeout: Duration::from_secs(600),
            shutdown_grace: Duration::from_secs(25),
            startup_timeout: Duration::from_secs(10),
            consumer_timeout: None,
            consumer_tag: None,
            consumer_arguments: FieldTable::default(),
            max_body_size: DEFAULT_MAX_BODY_SIZE,
            breaker: None,
            ordering: None,
            redact: None,
            idempotency_header: DEFAULT_IDEMPOTENCY_HEADER.into(),
            declare: true,
            name_prefix: None,
        }
    }
}

impl Settings {
    pub fn prefetch(&self) -> u16 {
        let running = self.concurrency.saturating_mul(self.batch.0);
        self.prefetch.unwrap_or(running.saturating_mul(2).clamp(32, u16::MAX.into()) as u16)
    }

    pub fn on_poison(&self) -> Option<OnPoison> {
        Some(self.ordering.as_ref()?.1)
    }

    /// Fails if a setting cannot work.
    pub fn topology(&self, queue: &str) -> Result<Topology, Error> {
        let topology = Topology {
            queue: queue.into(),
            prefix: self.name_prefix.clone().unwrap_or_else(|| queue.into()),
            delays: self.retry.queues(),
            dead_letters: self.quarantine.dead_letters()?,
            ordered: self.ordering.is_some(),
            provisioned: !self.declare,
        };
        self.validate(&topology)?;
        Ok(topology)
    }

    fn validate(&self, topology: &Topology) -> Result<(), Error> {
        self.retry.validate()?;
        topology.validate()?;
        let parks = self.on_poison().is_some_and(|policy| policy != OnPoison::Skip);
        let bad_tag = |tag: &String| tag.is_empty() || !is_sendable_short_string(tag);
        let faults = [
            (self.concurrency == 0, "`concurrency` is 0; use at least 1"),
            (!(1..=u16::MAX.into()).contains(&self.batch.0), "a batch's `size` must be from 1 to 65,535"),
            (self.prefetch == Some(0), "`prefetch` is 0, which would let the whole queue into memory; use at least 1"),
            (self.timeout.is_zero(), "`timeout` is 0, so no handler could finish"),
            (self.consumer_timeout == Some(Duration::ZERO), "`consumer_timeout` is 0; give the broker's setting"),
            (self.consumer_tag.as_ref().is_some_and(bad_tag), "`consumer_tag` must have 1 to 255 bytes and no NUL"),
            (self.breaker == Some(0), "`breaker` is 0; give the number of failures that open it, such as 20"),
            (
                parks && topology.dead_letters == DeadLetters::Dropped,
                "`OnPoison::Park` and `Block` wait for a quarantined message, so they cannot go with `drop_and_count`",
            ),
        ];
        faults.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, fault)| Err(Error::Setting(fault.into())))
    }
}

/// What does not change while a guard runs.
pub(super) struct Context {
    pub settings: Settings,
    pub topology: Topology,
    pub messages: Arc<MessageSettings>,
    pub meters: Arc<Meters>,
    pub process: Arc<dyn Process>,
}

impl Context {
    pub fn new(mut settings: Settings, queue: &str, process: Arc<dyn Process>) -> Result<Self, Error> {
        let argument = settings.consumer_arguments.count("x-consumer-timeout").map(Duration::from_millis);
        settings.consumer_timeout = settings.consumer_timeout.or(argument.map(|limit| limit.min(FOREVER)));
        let topology = settings.topology(queue)?;
        let messages = Arc::new(MessageSettings {
            idempotency_header: settings.idempotency_header.clone(),
            max_body_size: settings.max_body_size,
            max_attempts: settings.retry.max_attempts,
        });
        Ok(Self { settings, topology, messages, meters: Arc::new(Meters::new(queue)), process })
    }
}
