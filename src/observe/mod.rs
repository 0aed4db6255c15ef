//! Tells what became of messages: in the summary, the logs, the metrics and the user's hook.

mod hook;
mod meters;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::field::Empty;
use tracing::{Span, error, info_span, warn};

pub(crate) use hook::HookFn;
pub(crate) use meters::{Levels, Meters};

use crate::{Cause, Failure, Message};

/// Repeats of one failure are logged this far apart.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Further error names are counted and sampled together, as "other".
const MAX_NAMES: usize = 100;

/// What a guard did, from its start to its end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Attempts that succeeded.
    pub handled: u64,
    /// Attempts that failed and were sent to wait for another.
    pub retried: u64,
    /// Messages sent to the quarantine.
    pub quarantined: u64,
    /// Messages dropped under [`Quarantine::drop_and_count`](crate::Quarantine::drop_and_count).
    pub dropped: u64,
    /// The same, by [`Failure::name`]. After 100 names, further ones are counted as `other`.
    pub dropped_by_error: BTreeMap<String, u64>,
    /// Deliveries put back in the work queue, at no cost in attempts.
    pub handed_back: u64,
    /// Redeliveries set aside to run alone.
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
    /// The attempt that failed, from 1.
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

/// Sees each message with its failure, if it had one. The fake builds its report with this.
pub(crate) type Tap = Box<dyn FnMut(&Message, Option<&Event>) + Send + Sync>;

pub(crate) struct Observer {
    pub summary: Summary,
    pub meters: Arc<Meters>,
    queue: String,
    hook: Option<hook::Hook>,
    tap: Option<Tap>,
    levels: Levels,
    /// For each error name and outcome: when it may next be logged, and the repeats left out since the last line.
    samples: HashMap<String, [(Option<Instant>, u64); 3]>,
}

impl Observer {
    pub fn new(queue: &str, hook: Option<HookFn>, tap: Option<Tap>) -> Self {
        Self {
            summary: Summary::default(),
            meters: Arc::new(Meters::new(queue)),
            queue: queue.into(),
            hook: hook.map(hook::Hook::start),
            tap,
            levels: Levels::default(),
            samples: HashMap::new(),
        }
    }

    pub fn handled(&mut self, message: &Message) {
        self.summary.handled += 1;
        self.meters.handled();
        if let Some(tap) = &mut self.tap {
            tap(message, None);
        }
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

        if self.hook.is_some() || self.tap.is_some() {
            let event = Event {
                queue: queue.into(),
                message: message.clone(),
                message_id: message_id.map(Into::into),
                attempt,
                failure,
                outcome,
            };
            if let Some(tap) = &mut self.tap {
                tap(message, Some(&event));
            }
            if let Some(hook) = &mut self.hook {
                hook.send(event);
            }
        }
    }

    pub fn levels(&mut self, levels: Levels) {
        self.meters.levels(std::mem::replace(&mut self.levels, levels), levels);
    }

    pub async fn finish(&mut self) -> Summary {
        if let Some(hook) = self.hook.take() {
            hook.finish().await;
        }
        std::mem::take(&mut self.summary)
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.levels(Levels::default());
    }
}

/// The span of one attempt, after OpenTelemetry's conventions for messaging.
pub(crate) fn span(queue: &str, message: &Message) -> Span {
    info_span!(
        "process",
        otel.name = format_args!("process {queue}"),
        otel.kind = "consumer",
        otel.status_code = Empty,
        "error.type" = Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.destination.name = destination(queue, message),
        messaging.destination.template = queue,
        messaging.rabbitmq.destination.routing_key = Some(message.routing_key()).filter(|key| !key.is_empty()),
        messaging.message.id = message.id(),
        messaging.message.conversation_id = message.properties().correlation_id().as_ref().map(|id| id.as_str()),
        // OpenTelemetry has no unsigned integers, and would export these as text.
        messaging.message.body.size = message.body().len() as i64,
        traceparent = message.header("traceparent"),
        attempt = i64::from(message.attempt()),
    )
}

/// `exchange:key:queue`, without the parts that are empty, and without a queue that repeats the key.
fn destination(queue: &str, message: &Message) -> String {
    let key = message.routing_key();
    let parts = [message.exchange(), key, if key == queue { "" } else { queue }];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(":")
}
