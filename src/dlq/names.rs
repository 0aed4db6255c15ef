//! Reads the names that a guard gives its queues and exchanges back into their parts.

use std::time::Duration;

use crate::topology::{Destination, Topology};

/// The prefix of a guard's names, from the name of its exchange.
pub(super) fn prefix_of_exchange(exchange: &str) -> Option<&str> {
    exchange.strip_suffix(&Topology::default().guard_exchange())
}

/// The prefix of a guard's names, and what the queue is for, if a guard could have named it.
pub(super) fn parse_queue(queue: &str) -> Option<(&str, Destination)> {
    let delay = queue.rsplit('.').next().and_then(|label| humantime::parse_duration(label).ok());
    let delay = delay.filter(|delay| *delay > Duration::ZERO).map(Destination::Delay);
    let mut destinations =
        [Destination::DeadLetters, Destination::Suspects, Destination::Parked].into_iter().chain(delay);
    destinations.find_map(|to| Some((queue.strip_suffix(&Topology::default().queue_of(to))?, to)))
}

/// The prefix, if a guard could have given this name to its DLQ.
pub(super) fn prefix_of_dlq(queue: &str) -> Option<&str> {
    parse_queue(queue).filter(|(_, to)| *to == Destination::DeadLetters).map(|(prefix, _)| prefix)
}

/// The prefix, if a guard could have given this name to a queue whose messages are still on their way.
pub(super) fn prefix_of_waiting(queue: &str) -> Option<&str> {
    parse_queue(queue).filter(|(_, to)| *to != Destination::DeadLetters).map(|(prefix, _)| prefix)
}

pub(super) fn dlq(prefix: &str) -> String {
    Topology::new(prefix).queue_of(Destination::DeadLetters)
}

pub(super) fn exchange(prefix: &str) -> String {
    Topology::new(prefix).guard_exchange()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_reads_back_and_lookalikes_do_not() {
        let mut rng = fastrand::Rng::with_seed(1);
        for prefix in ["orders", "a.retry.5s", "a.dlq", "é.guard"] {
            let delays = (0..200).map(|_| Duration::from_millis(rng.u64(1..100) * 10u64.pow(rng.u32(..7))));
            for to in delays.map(Destination::Delay).chain([Destination::Parked, Destination::DeadLetters]) {
                assert_eq!(parse_queue(&Topology::new(prefix).queue_of(to)), Some((prefix, to)));
            }
            assert_eq!(prefix_of_exchange(&exchange(prefix)), Some(prefix));
        }
        for name in ["orders", "orders.retry", "orders.retry.5sec", "orders.5s", "orders.retry.0s", "parked", ""] {
            assert_eq!(parse_queue(name), None, "{name}");
        }
    }
}
