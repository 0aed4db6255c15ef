//! Tells what became of messages: in the summary, the logs, the metrics and the user's hook.

mod control;
mod hook;
mod meters;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::field::Empty;
use tracing::{Span, error, info, info_span, warn};

pub use control::{Control, State, Status};
pub(crate) use hook::HookFn;
pub(crate) use meters::{Levels, Meters};

use crate::{Cause, Failure, Message};

/// Repeats of one failure are logged this far apart.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Further error names are counted and sampled together, as "other".
const MAX_NAMES: usize = 100;

/// What a guard did, from its start to its end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Attempts that succeeded.
    pub handled: u64,
    /// Attempts that failed and were sent to wait for another.
    pub retried: u64,
    /// Times that the handler had a message wait, at no cost in attempts.
    pub snoozed: u64,
    /// Messages sent to the quarantine.
    pub quarantined: u64,
    /// Messages dropped under [`Quarantine::drop_and_count`](crate::Quarantine::drop_and_count).
    pub dropped: u64,
    /// The same, by [`Failure::name`]. After 100 names, further ones are counted as `other`.
    pub dropped_by_error: BTreeMap<String, u64>,
    /// Deliveries put back in the work queue, at no cost in attempts.
    pub handed_back: u64,
    /// Redeliveries that were copied with a strike, since they may have caused a crash.
    pub isolated: u64,
    /// Times that the guard resumed after losing its connection.
    pub reconnects: u64,
}

/// A retry, quarantine or drop, as [`on_event`](crate::PoisonGuard::on_event) sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The work queue.
    pub queue: String,
    /// The message, as the handler got it.
    pub message: Message,
    /// The message's `message_id` property.
    pub message_id: Option<String>,
    /// The attempt that failed, from 1. For a quarantine it is the `dlq-attempts` header.
    pub attempt: u32,
    /// What went wrong.
    pub failure: Failure,
    /// What the guard did about it.
    pub outcome: Outcome,
}

/// What the guard did about a failure.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The message waits for its next attempt.
    #[non_exhaustive]
    Retried {
        /// The least that it waits.
        delay: Duration,
    },
    /// The message is in the quarantine.
    #[non_exhaustive]
    Quarantined {
        /// Its `dlq-id`, which the CLI selects by.
        id: String,
        /// Why it is there.
        cause: Cause,
        /// The ordering key that now waits for an operator. It is `*` under [`OnPoison::Block`](crate::OnPoison).
        parked_key: Option<String>,
    },
    /// The message is gone.
    #[non_exhaustive]
    Dropped {
        /// Why it was dropped.
        cause: Cause,
    },
}

pub(crate) struct Observer {
    summary: Summary,
    meters: Arc<Meters>,
    queue: String,
    hook: Option<hook::Hook>,
    status: watch::Sender<Status>,
    levels: Levels,
    isolating: bool,
    /// For each error name and outcome: when it may next be logged, and the repeats left out since the last line.
    samples: HashMap<String, [(Option<Instant>, u64); 3]>,
}

impl Observer {
    pub fn new(queue: &str, meters: Arc<Meters>, hook: Option<HookFn>, status: watch::Sender<Status>) -> Self {
        let (summary, levels, samples) = Default::default();
        Self {
            summary,
            meters,
            queue: queue.into(),
            hook: hook.map(hook::Hook::start),
            status,
            levels,
            isolating: false,
            samples,
        }
    }

    pub fn summary(&mut self) -> &mut Summary {
        &mut self.summary
    }

    pub fn handled(&mut self) {
        self.summary.handled += 1;
        self.meters.handled();
    }

    pub fn snoozed(&mut self) {
        self.summary.snoozed += 1;
        self.meters.failed("snoozed", "", "");
    }

    /// Reports a failure, once its outcome is safe on the broker.
    pub fn failed(&mut self, message: &Message, failure: Failure, outcome: Outcome) {
        let known = self.samples.len() < MAX_NAMES || self.samples.contains_key(&failure.name);
        let group = if known { &failure.name } else { "other" };
        let (kind, label, cause, id, count) = match &outcome {
            Outcome::Retried { .. } => (0, "retried", "", None, &mut self.summary.retried),
            Outcome::Quarantined { cause, id, .. } => {
                (1, "quarantined", cause.as_str(), Some(id), &mut self.summary.quarantined)
            }
            Outcome::Dropped { cause } => {
                *self.summary.dropped_by_error.entry(group.into()).or_default() += 1;
                self.meters.dropped(group);
                (2, "dropped", cause.as_str(), None, &mut self.summary.dropped)
            }
        };
        *count += 1;
        self.meters.failed(label, failure.class.as_str(), cause);

        let (queue, message_id, attempt) = (self.queue.as_str(), message.id(), message.attempt());
        let (next, left_out) = &mut self.samples.entry(group.into()).or_default()[kind];
        let now = Instant::now();
        if next.is_none_or(|next| next <= now) {
            *next = Some(now + LOG_INTERVAL);
            let (error, reason, repeats) = (&failure.name, failure.loggable_reason(), std::mem::take(left_out));
            match id {
                Some(id) => {
                    error!(queue, message_id, attempt, cause, id, error, reason, repeats, "message quarantined")
                }
                None => warn!(queue, message_id, attempt, error, reason, repeats, "message {label}"),
            }
        } else {
            *left_out += 1;
        }
        if let Outcome::Quarantined { parked_key: Some(_), .. } = outcome {
            self.meters.blocked();
            error!(queue, id, "later messages of this key are held until an operator replays or discards this one");
        }

        if let Some(hook) = &mut self.hook {
            let message_id = message_id.map(Into::into);
            hook.send(Event { queue: queue.into(), message: message.clone(), message_id, attempt, failure, outcome });
        }
    }

    pub fn isolating(&mut self, isolating: bool) {
        match (std::mem::replace(&mut self.isolating, isolating), isolating) {
            (false, true) => {
                warn!(queue = self.queue, "isolating: messages that were never settled run in small groups")
            }
            (true, false) => info!(queue = self.queue, "isolation has ended: no suspect is left"),
            _ => {}
        }
    }

    /// The guard has become an ordered queue's active consumer.
    pub fn took_over(&self, (keys, messages): (usize, usize)) {
        if keys > 0 {
            warn!(queue = self.queue, keys, messages, "keys are waiting for a retried or quarantined message");
        }
    }

    pub fn queue_lost(&self, name: &str) {
        self.meters.queue_lost();
        self.broker_error(format_args!("the queue {name:?} was missing"));
    }

    pub fn messages_lost(&self, count: u64, from: &str) {
        if count > 0 {
            error!(
                queue = self.queue,
                count,
                "messages have left {from:?} unrun: if a policy's TTL or length limit took them, they are in the DLQ, and \
                 `poison-guard topology {}` prints the policy that prevents it",
                self.queue
            );
        }
    }

    pub fn broker_error(&self, error: impl Display) {
        let error = Some(error.to_string());
        self.status.send_if_modified(|status| std::mem::replace(&mut status.last_error, error) != status.last_error);
    }

    /// Shows the state, with the counts so far.
    pub fn enter(&self, state: State) {
        self.status.send_if_modified(|status| {
            status.summary.clone_from(&self.summary);
            let changed = std::mem::replace(&mut status.state, state) != state;
            if changed {
                status.since = SystemTime::now();
            }
            changed
        });
    }

    pub fn show(&mut self, state: State, levels: Levels) {
        self.enter(if state == State::Running && self.isolating { State::Isolating } else { state });
        match (self.levels.breaker_open, levels.breaker_open) {
            (false, true) => error!(queue = self.queue, "many messages in a row have failed; slowing to one a second"),
            (true, false) => info!(queue = self.queue, "a message has succeeded; back to full speed"),
            _ => {}
        }
        self.meters.levels(std::mem::replace(&mut self.levels, levels), levels);
    }

    /// The session is over, and holds nothing.
    pub fn clear_levels(&mut self) {
        let levels = Levels { breaker_open: self.levels.breaker_open, ..Levels::default() };
        self.meters.levels(std::mem::replace(&mut self.levels, levels), levels);
    }

    pub async fn finish(&mut self) -> Summary {
        if let Some(hook) = self.hook.take() {
            hook.finish().await;
        }
        self.summary.clone()
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.meters.levels(self.levels, Levels::default());
        self.enter(State::Stopped);
    }
}

/// The span of one call of the handler, after OpenTelemetry's conventions for messaging. `first` is the first of
/// `count` messages.
pub(crate) fn span(queue: &str, first: &Message, count: usize) -> Span {
    let message = Some(first).filter(|_| count == 1);
    info_span!(
        "process",
        otel.name = format_args!("process {queue}"),
        otel.kind = "consumer",
        otel.status_code = Empty,
        "error.type" = Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.destination.name = message.map_or_else(|| queue.into(), |message| destination(queue, message)),
        messaging.destination.template = queue,
        messaging.rabbitmq.destination.routing_key = message.map(Message::routing_key).filter(|key| !key.is_empty()),
        messaging.message.id = message.and_then(Message::id),
        messaging.message.conversation_id =
            message.and_then(|it| Some(it.properties().correlation_id().as_ref()?.as_str())),
        // OpenTelemetry has no unsigned integers, and would export these as text.
        messaging.message.body.size = message.map(|message| message.body().len() as i64),
        messaging.batch.message_count = message.is_none().then_some(count as i64),
        traceparent = message.and_then(|message| message.header("traceparent")),
        attempt = message.map(|message| i64::from(message.attempt())),
    )
}

/// `exchange:key:queue`, without the parts that are empty, and without a queue that repeats the key.
fn destination(queue: &str, message: &Message) -> String {
    let key = message.routing_key();
    let parts = [message.exchange(), key, if key == queue { "" } else { queue }];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(":")
}
