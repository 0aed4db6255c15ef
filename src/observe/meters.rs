//! The metrics, which cost nothing without the `metrics` feature. docs/monitoring.md describes each.

/// What the guard's gauges show.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Levels {
    pub in_flight: usize,
    pub breaker_open: bool,
    pub parked_keys: usize,
    pub parked_messages: usize,
    pub stalled: usize,
}

#[cfg(feature = "metrics")]
pub(crate) use real::Meters;

#[cfg(feature = "metrics")]
mod real {
    use std::time::Duration;

    use metrics::{Counter, Gauge, Histogram, SharedString, Unit, counter, gauge, histogram};

    use super::Levels;
    use crate::{Cause, Class};

    const MESSAGES: &str = "poison_guard_messages_total";
    const BLOCKED: &str = "poison_guard_blocked_keys_total";
    const DROPPED: &str = "poison_guard_dropped_total";
    const QUEUES_LOST: &str = "poison_guard_queues_lost_total";
    const DLQ_DEPTH: &str = "poison_guard_dlq_depth";

    pub(crate) struct Meters {
        queue: SharedString,
        handled: Counter,
        blocked: Counter,
        handler_time: Histogram,
        confirm_time: Histogram,
        levels: [Gauge; 5],
        suspects: Gauge,
        queues_lost: Counter,
    }

    impl Meters {
        pub fn new(queue: &str) -> Self {
            let queue = SharedString::from_shared(queue.into());
            let gauge = |name: &'static str, help: &'static str| {
                metrics::describe_gauge!(name, help);
                gauge!(name, "queue" => queue.clone())
            };
            let seconds = |name: &'static str, help: &'static str| {
                metrics::describe_histogram!(name, Unit::Seconds, help);
                histogram!(name, "queue" => queue.clone())
            };
            metrics::describe_counter!(MESSAGES, "Attempts, by how they ended");
            metrics::describe_counter!(BLOCKED, "Quarantines that left a key waiting for an operator");
            metrics::describe_counter!(DROPPED, "Dropped messages, by the name of their error");
            metrics::describe_counter!(QUEUES_LOST, "Queues of the guard that were found missing");
            metrics::describe_gauge!(DLQ_DEPTH, "Messages that are ready in the DLQ");
            register_failures(&queue);
            Self {
                handled: attempts(&queue, "handled", "", ""),
                blocked: counter!(BLOCKED, "queue" => queue.clone()),
                handler_time: seconds("poison_guard_handler_seconds", "Time of one attempt"),
                confirm_time: seconds(
                    "poison_guard_confirm_seconds",
                    "Time for the broker to confirm a batch of copies",
                ),
                levels: [
                    gauge("poison_guard_in_flight", "Messages that are waiting, running or being copied"),
                    gauge("poison_guard_breaker_open", "1 while the outage breaker is open"),
                    gauge("poison_guard_parked_keys", "Keys that wait for a retried or quarantined message"),
                    gauge("poison_guard_parked_messages", "Messages parked behind their key"),
                    gauge("poison_guard_stalled", "Destinations that refuse copies or do not confirm them"),
                ],
                suspects: gauge("poison_guard_suspects", "Messages that wait in the suspects' queue"),
                queues_lost: counter!(QUEUES_LOST, "queue" => queue.clone()),
                queue,
            }
        }

        pub fn handled(&self) {
            self.handled.increment(1);
        }

        pub fn failed(&self, outcome: &'static str, class: &'static str, cause: &'static str) {
            attempts(&self.queue, outcome, class, cause).increment(1);
        }

        pub fn blocked(&self) {
            self.blocked.increment(1);
        }

        pub fn dropped(&self, error: &str) {
            counter!(DROPPED, "queue" => self.queue.clone(), "error" => error.to_owned()).increment(1);
        }

        pub fn handler_time(&self, time: Duration) {
            self.handler_time.record(time);
        }

        pub fn confirm_time(&self, time: Duration) {
            self.confirm_time.record(time);
        }

        /// Guards of one queue share their gauges, so each adds its own change.
        pub fn levels(&self, before: Levels, now: Levels) {
            let values = |l: Levels| [l.in_flight, l.breaker_open.into(), l.parked_keys, l.parked_messages, l.stalled];
            for ((gauge, before), now) in self.levels.iter().zip(values(before)).zip(values(now)) {
                if before != now {
                    gauge.increment(now as f64 - before as f64);
                }
            }
        }

        pub fn suspects(&self, depth: u32) {
            self.suspects.set(depth);
        }

        pub fn queue_lost(&self) {
            self.queues_lost.increment(1);
        }

        pub fn dlq_depth(&self, depth: u32) {
            gauge!(DLQ_DEPTH, "queue" => self.queue.clone()).set(depth);
        }
    }

    fn attempts(queue: &SharedString, outcome: &'static str, class: &'static str, cause: &'static str) -> Counter {
        counter!(MESSAGES, "queue" => queue.clone(), "outcome" => outcome, "class" => class, "cause" => cause)
    }

    /// Prometheus's `increase` misses the first burst of a series that it never saw at 0.
    fn register_failures(queue: &SharedString) {
        let retryable = [Class::Transient, Class::Unknown];
        attempts(queue, "snoozed", "", "").increment(0);
        for class in retryable {
            attempts(queue, "retried", class.as_str(), "").increment(0);
        }
        let classes = |cause| {
            if matches!(cause, Cause::Exhausted | Cause::Expired) { &retryable[..] } else { &[Class::NonRetryable] }
        };
        for (class, cause) in
            Cause::ALL.into_iter().flat_map(|cause| classes(cause).iter().map(move |class| (class, cause)))
        {
            for outcome in ["quarantined", "dropped"] {
                attempts(queue, outcome, class.as_str(), cause.as_str()).increment(0);
            }
        }
    }
}

#[cfg(not(feature = "metrics"))]
pub(crate) struct Meters;

#[cfg(not(feature = "metrics"))]
impl Meters {
    pub fn new(_: &str) -> Self {
        Self
    }
    pub fn handled(&self) {}
    pub fn failed(&self, _: &str, _: &str, _: &str) {}
    pub fn blocked(&self) {}
    pub fn dropped(&self, _: &str) {}
    pub fn handler_time(&self, _: std::time::Duration) {}
    pub fn confirm_time(&self, _: std::time::Duration) {}
    pub fn levels(&self, _: Levels, _: Levels) {}
    pub fn suspects(&self, _: u32) {}
    pub fn queue_lost(&self) {}
    pub fn dlq_depth(&self, _: u32) {}
}
