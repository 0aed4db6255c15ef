//! The queues and exchanges around a work queue, and where each kind of copy goes.

mod declare;
mod explain;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use lapin::ExchangeKind;
use lapin::types::{AMQPValue, ShortString, is_sendable_short_string};

pub(crate) use declare::Start;
pub(crate) use explain::is_absent;

use crate::Error;
use crate::broker::Object;
use crate::header::Headers;

/// `-1` means unlimited on RabbitMQ 4, but discards on 3.13.
const NO_DELIVERY_LIMIT: i32 = i32::MAX;
/// At 0 it overrules a `delayed-retry` policy, which on RabbitMQ 4.3 hides what a reader has put back.
const NO_DELAYED_RETRY: &str = "x-delayed-retry-min";
/// The limit of a work queue that the guard declares, for whatever else may consume from it.
pub(crate) const BACKSTOP_DELIVERY_LIMIT: i32 = 20;

/// Where a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Destination {
    Work,
    Delay(Duration),
    Suspects,
    Parked,
    /// The guard's DLX, or the user's.
    DeadLetters,
    /// The guard's own DLQ, when the user's DLX leads back to the work queue.
    LastResort,
}

/// What becomes of a message that has no attempt left.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum DeadLetters {
    #[default]
    Own,
    Exchange {
        name: String,
        routing_key: Option<String>,
    },
    Dropped,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Topology {
    pub queue: String,
    /// Stands in for `queue` in the other names.
    pub prefix: String,
    pub delays: Vec<Duration>,
    pub dead_letters: DeadLetters,
    pub ordered: bool,
    /// Operators provide the objects, and the guard only checks that they exist.
    pub provisioned: bool,
}

impl Topology {
    pub fn new(queue: &str) -> Self {
        Self { queue: queue.into(), prefix: queue.into(), ..Self::default() }
    }

    pub fn guard_exchange(&self) -> String {
        format!("{}.guard", self.prefix)
    }

    pub fn dlx(&self) -> String {
        format!("{}.dlx", self.prefix)
    }

    pub fn queue_of(&self, destination: Destination) -> String {
        let prefix = &self.prefix;
        match destination {
            Destination::Work => self.queue.clone(),
            Destination::Delay(delay) => format!("{prefix}.retry.{}", label(delay)),
            Destination::Suspects => format!("{prefix}.suspects"),
            Destination::Parked => format!("{prefix}.parked"),
            Destination::DeadLetters | Destination::LastResort => format!("{prefix}.dlq"),
        }
    }

    /// The exchange and routing key of a copy whose original had the routing key `original`.
    pub fn route(&self, destination: Destination, original: &str) -> (ShortString, ShortString) {
        let kept = || original.replace('\0', "\u{fffd}");
        let (exchange, key) = match (destination, &self.dead_letters) {
            (Destination::DeadLetters, DeadLetters::Exchange { name, routing_key }) => {
                (name.clone(), routing_key.clone().unwrap_or_else(kept))
            }
            (Destination::DeadLetters | Destination::LastResort, _) => (self.dlx(), kept()),
            _ => (self.guard_exchange(), self.queue_of(destination)),
        };
        (ShortString::truncated(exchange), ShortString::truncated(key))
    }

    /// Names a destination in a log or an error.
    pub fn describe(&self, destination: Destination) -> String {
        match (destination, &self.dead_letters) {
            (Destination::DeadLetters, DeadLetters::Exchange { name, routing_key }) => {
                let key = routing_key.as_ref().map_or("the original routing key".into(), |key| format!("key {key:?}"));
                format!("exchange {name:?} with {key}")
            }
            _ => format!("queue {:?}", self.queue_of(destination)),
        }
    }

    /// What copies for `destination` need, in the order to declare it. The work queue itself is not among it.
    pub fn objects_for(&self, destination: Destination) -> Vec<Object> {
        let queue = self.queue_of(destination);
        let mut arguments = quorum(NO_DELIVERY_LIMIT);
        let (exchange, kind, key) = match destination {
            Destination::DeadLetters if self.dead_letters != DeadLetters::Own => return Vec::new(),
            Destination::DeadLetters | Destination::LastResort => (self.dlx(), ExchangeKind::Fanout, String::new()),
            _ => (self.guard_exchange(), ExchangeKind::Direct, queue.clone()),
        };
        let mut objects = vec![Object::Exchange { name: exchange.clone(), kind }];
        if let Destination::Delay(delay) = destination {
            // The way back must be there before a copy starts to wait.
            objects = self.objects_for(Destination::Work);
            arguments.set_count("x-message-ttl", delay.as_millis());
            dead_letter(&mut arguments, &exchange, Some(&self.queue));
        } else {
            arguments = keeping();
        }
        if matches!(destination, Destination::Suspects | Destination::Parked) {
            self.dead_letter_to_quarantine(&mut arguments);
        }
        if destination != Destination::Work {
            objects.push(Object::Queue { name: queue.clone(), arguments: arguments.take() });
        }
        objects.push(Object::Binding { queue, exchange, key });
        objects
    }

    /// All that the guard needs beside the work queue.
    pub fn objects(&self) -> Vec<Object> {
        let delays = self.delays.iter().copied().map(Destination::Delay);
        let destinations = [Destination::DeadLetters, Destination::Work, Destination::Suspects].into_iter();
        let mut objects = Vec::new();
        for destination in destinations.chain(delays).chain(self.ordered.then_some(Destination::Parked)) {
            for object in self.objects_for(destination) {
                if !objects.contains(&object) {
                    objects.push(object);
                }
            }
        }
        objects
    }

    /// The work queue, as the guard declares a missing one.
    pub fn work_queue(&self) -> Object {
        // Dead-lettering a message of an ordered queue would let the later ones pass it. With no DLX, a limit would
        // discard a message uncounted.
        let unlimited = self.ordered || self.dead_letters == DeadLetters::Dropped;
        let mut arguments = quorum(if unlimited { NO_DELIVERY_LIMIT } else { BACKSTOP_DELIVERY_LIMIT });
        self.dead_letter_to_quarantine(&mut arguments);
        if self.ordered {
            arguments.set("x-single-active-consumer", AMQPValue::Boolean(true));
        }
        Object::Queue { name: self.queue.clone(), arguments: arguments.take() }
    }

    pub fn validate(&self) -> Result<(), Error> {
        let invalid = |problem: String| Err(Error::Setting(problem));
        if self.queue.is_empty() || !is_sendable_short_string(&self.queue) {
            return invalid(format!("the queue name {:?} must have 1 to 255 bytes and no NUL", self.queue));
        }
        if let DeadLetters::Exchange { name, routing_key } = &self.dead_letters
            && let Some(text) = routing_key.iter().chain([name]).find(|text| !is_sendable_short_string(text))
        {
            return invalid(format!("the quarantine's route {text:?} must have at most 255 bytes and no NUL"));
        }
        let mut objects = [self.objects(), self.objects_for(Destination::LastResort)].concat();
        if self.dead_letters == DeadLetters::Own {
            // Without it, operators could not replay.
            objects.extend(audit_objects(&self.queue_of(Destination::DeadLetters)));
        }
        for object in &objects {
            if let Object::Queue { name, .. } | Object::Exchange { name, .. } = object
                && (!is_sendable_short_string(name) || name.starts_with("amq."))
            {
                return invalid(format!(
                    "the guard needs the name {name:?}, but a name has at most 255 bytes and no NUL, and may not \
                     start with \"amq.\"; pick other names with `name_prefix`"
                ));
            }
        }
        Ok(())
    }

    /// Whether `destination` is among the [`objects`](Self::objects). The others are declared on first use.
    pub fn declares(&self, destination: Destination) -> bool {
        match destination {
            Destination::Delay(delay) => self.delays.contains(&delay),
            other => other != Destination::LastResort,
        }
    }

    fn users_dlx(&self) -> Option<&str> {
        if let DeadLetters::Exchange { name, .. } = &self.dead_letters { Some(name) } else { None }
    }

    /// Whether `queue` is one of the two whose arguments depend on the quarantine's route.
    fn dead_letters_to_quarantine(&self, queue: &str) -> bool {
        [Destination::Suspects, Destination::Parked].into_iter().any(|to| self.queue_of(to) == queue)
    }

    fn dead_letter_to_quarantine(&self, arguments: &mut Headers) {
        match &self.dead_letters {
            DeadLetters::Own => dead_letter(arguments, &self.dlx(), None),
            DeadLetters::Exchange { name, routing_key } => dead_letter(arguments, name, routing_key.as_deref()),
            DeadLetters::Dropped => {}
        }
    }
}

/// A DLQ as the guard declares it.
pub(crate) fn dlq(name: &str) -> Object {
    Object::Queue { name: name.into(), arguments: keeping().take() }
}

/// One of the guard's queues as format 1 declares it, if that differs. Delay queues are the same in both formats.
pub(crate) fn format_1(queue: &Object) -> Option<Object> {
    match queue {
        Object::Queue { name, arguments } if arguments.contains_key(NO_DELAYED_RETRY) => {
            Some(Object::Queue { name: name.clone(), arguments: quorum(NO_DELIVERY_LIMIT).take() })
        }
        _ => None,
    }
}

/// The exchange that shows a queue to be a work queue, when `name_prefix` has moved all the other names away.
/// Its alternate exchange is the guard's, which tells the prefix.
pub(crate) fn marker(queue: &str) -> String {
    format!("{queue}.guarded")
}

/// The exchange by which operators reach a DLQ alone. Only the guard's DLQs have one, which tells a user who may
/// not declare that looking is harmless.
pub(crate) fn inlet(dlq: &str) -> String {
    format!("{dlq}.in")
}

pub(crate) fn inlet_objects(dlq: &str) -> Vec<Object> {
    fanout(inlet(dlq), dlq.into()).into()
}

/// The stream of operators' actions on a DLQ, and the exchange that leads to it.
pub(crate) fn audit(dlq: &str) -> String {
    format!("{dlq}.audit")
}

pub(crate) fn audit_objects(dlq: &str) -> Vec<Object> {
    let arguments = Headers::default().set_text("x-queue-type", "stream").take();
    [Object::Queue { name: audit(dlq), arguments }].into_iter().chain(fanout(audit(dlq), audit(dlq))).collect()
}

pub(crate) fn fanout(exchange: String, queue: String) -> [Object; 2] {
    let declared = Object::Exchange { name: exchange.clone(), kind: ExchangeKind::Fanout };
    [declared, Object::Binding { queue, exchange, key: String::new() }]
}

fn quorum(delivery_limit: i32) -> Headers {
    let mut arguments = Headers::default();
    arguments.set_text("x-queue-type", "quorum").set_count("x-delivery-limit", delivery_limit);
    arguments
}

/// For a queue that keeps messages until they are fetched. Under a policy's length limit it refuses the newest, and
/// does not discard the oldest.
fn keeping() -> Headers {
    let mut arguments = quorum(NO_DELIVERY_LIMIT);
    arguments.set_text("x-overflow", "reject-publish").set_count(NO_DELAYED_RETRY, 0);
    arguments
}

/// RabbitMQ dead-letters with confirms only under this strategy and this overflow behaviour together.
fn dead_letter(arguments: &mut Headers, exchange: &str, routing_key: Option<&str>) {
    arguments.set_text("x-dead-letter-strategy", "at-least-once").set_text("x-overflow", "reject-publish");
    arguments.set_text("x-dead-letter-exchange", exchange);
    if let Some(key) = routing_key {
        arguments.set_text("x-dead-letter-routing-key", key);
    }
}

/// A delay in the largest unit that measures it exactly: `1500ms`, `5s`, `10m`, `2h`.
fn label(delay: Duration) -> String {
    let millis = delay.as_millis();
    let units = [(3_600_000, "h"), (60_000, "m"), (1000, "s")];
    let (size, unit) = units.into_iter().find(|(size, _)| millis.is_multiple_of(*size)).unwrap_or((1, "ms"));
    format!("{}{unit}", millis / size)
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exchange { name, .. } => write!(f, "exchange {name:?}"),
            Self::Queue { name, .. } => write!(f, "queue {name:?}"),
            Self::Binding { queue, exchange, .. } => write!(f, "the binding of queue {queue:?} to {exchange:?}"),
        }
    }
}
