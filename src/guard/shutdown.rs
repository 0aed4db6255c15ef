//! Ends a session, on request or after an error, so that no message pays for it.

use std::time::Duration;

use tokio::time::Instant;

use crate::Error;

/// The longest wait for deliveries that are already on their way.
const LAST_DELIVERIES: Duration = Duration::from_millis(500);
/// Time for the last copies, after the grace period.
const LAST_COPIES: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Shutdown {
    ordered: bool,
    consumer: Consumer,
    /// The consumers on the channel whose deliveries have not ended.
    consumers: usize,
    /// Set once the session is ending. Handlers that still run at this time are cut short.
    grace_until: Option<Instant>,
    failure: Option<Breakdown>,
}

#[derive(Debug)]
pub(super) struct Breakdown {
    pub error: Error,
    at: Instant,
    /// How long the oldest delivery had been held by then.
    pub oldest: Duration,
}

#[derive(Debug, PartialEq)]
enum Consumer {
    Running,
    /// A quorum queue requeues, and counts, a delivery that a cancel overtakes. So acks are held, which lets the
    /// prefetch fill up, and the cancel waits for that or for this time.
    Filling(Instant),
    Cancelling,
    Ended,
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    /// Cancel the consumer, and then send the acks that were held.
    Cancel,
    /// Ask again at this time, or when something has changed. With `cut`, stop the running handlers.
    Wait {
        until: Instant,
        cut: bool,
    },
    Close,
}

/// What a session still has in hand.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub prefetch_is_full: bool,
    pub handlers_running: bool,
    pub settling: bool,
    /// Acks still reach the broker.
    pub can_ack: bool,
}

impl Shutdown {
    pub fn new(ordered: bool) -> Self {
        Self { ordered, consumer: Consumer::Running, consumers: 1, grace_until: None, failure: None }
    }

    /// Starts to end on request, or shortens the grace period. If the guard is not `busy`, nothing is on its way.
    pub fn request(&mut self, now: Instant, grace: Duration, busy: bool) {
        if self.consumer == Consumer::Running {
            let filling = Consumer::Filling(now + if busy { LAST_DELIVERIES } else { Duration::ZERO });
            // A cancel would activate an ordered queue's standby while handlers still run here.
            self.consumer = if self.ordered { Consumer::Ended } else { filling };
        }
        self.grace_until = self.grace_until.into_iter().chain([now + grace]).min();
    }

    pub fn fail(&mut self, now: Instant, grace: Duration, error: Error) {
        self.consumer = Consumer::Ended;
        // The standby of an ordered queue may already be running these keys.
        self.request(now, if self.ordered { Duration::ZERO } else { grace }, false);
        self.failure.get_or_insert(Breakdown { error, at: now, oldest: Duration::ZERO });
    }

    /// The guard still held a delivery that `arrived` at this time.
    pub fn was_holding(&mut self, arrived: Instant) {
        if let Some(failure) = &mut self.failure {
            failure.oldest = failure.oldest.max(failure.at.saturating_duration_since(arrived));
        }
    }

    pub fn consumers(&self) -> usize {
        self.consumers
    }

    pub fn add_consumer(&mut self) {
        self.consumers += 1;
    }

    /// Returns whether that was to be expected.
    pub fn consumer_ended(&mut self) -> bool {
        self.consumers -= 1;
        let expected = self.consumer == Consumer::Cancelling || self.has_failed();
        if self.consumers == 0 && expected {
            self.consumer = Consumer::Ended;
        }
        expected
    }

    pub fn has_begun(&self) -> bool {
        self.grace_until.is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn is_receiving(&self) -> bool {
        self.consumer != Consumer::Ended
    }

    /// After RabbitMQ 4.3 has cancelled a consumer for its time-out, an ack removes nothing, and makes the broker
    /// deliver to that consumer again.
    pub fn was_cancelled(&self) -> bool {
        matches!(self.failure, Some(Breakdown { error: Error::Cancelled { .. }, .. }))
    }

    pub fn holds_acks(&self) -> bool {
        matches!(self.consumer, Consumer::Filling(_)) || self.was_cancelled()
    }

    /// `None` if it has not begun.
    pub fn poll(&mut self, now: Instant, work: Work) -> Option<Action> {
        let grace_until = self.grace_until?;
        let (cut, give_up_at) = (grace_until <= now, grace_until + LAST_COPIES);
        let waiting = work.handlers_running || (work.can_ack && (work.settling || self.is_receiving()));
        Some(match self.consumer {
            Consumer::Filling(until) if now < until && !work.prefetch_is_full => Action::Wait { until, cut: false },
            Consumer::Filling(_) => {
                self.consumer = Consumer::Cancelling;
                Action::Cancel
            }
            _ if waiting && now < give_up_at => Action::Wait { until: if cut { give_up_at } else { grace_until }, cut },
            _ => Action::Close,
        })
    }

    pub fn into_failure(self) -> Option<Breakdown> {
        self.failure
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(25);
    const IDLE: Work = Work { prefetch_is_full: false, handlers_running: false, settling: false, can_ack: true };
    const RUNNING: Work = Work { handlers_running: true, ..IDLE };

    fn requested(ordered: bool, now: Instant, busy: bool) -> Shutdown {
        let mut shutdown = Shutdown::new(ordered);
        assert_eq!(shutdown.poll(now, IDLE), None);
        shutdown.request(now, GRACE, busy);
        shutdown
    }

    #[test]
    fn the_cancel_waits_for_a_full_prefetch_and_the_close_for_the_end_of_each_consumer() {
        let now = Instant::now();
        let mut shutdown = requested(false, now, true);
        shutdown.add_consumer();
        assert_eq!(shutdown.poll(now, IDLE), Some(Action::Wait { until: now + LAST_DELIVERIES, cut: false }));
        assert!(shutdown.holds_acks());
        assert_eq!(shutdown.poll(now, Work { prefetch_is_full: true, ..IDLE }), Some(Action::Cancel));
        for _ in 0..2 {
            assert_eq!(shutdown.poll(now, IDLE), Some(Action::Wait { until: now + GRACE, cut: false }));
            assert!(shutdown.consumer_ended() && !shutdown.holds_acks());
        }
        assert_eq!(shutdown.poll(now, IDLE), Some(Action::Close));

        assert_eq!(requested(false, now, false).poll(now, IDLE), Some(Action::Cancel));
        assert_eq!(requested(false, now, true).poll(now + LAST_DELIVERIES, IDLE), Some(Action::Cancel));
        assert_eq!(requested(true, now, true).poll(now, IDLE), Some(Action::Close));
    }

    #[test]
    fn handlers_are_cut_after_the_shortest_grace_period_and_their_copies_get_a_little_longer() {
        let now = Instant::now();
        let (mut shutdown, give_up_at) = (requested(true, now, true), now + GRACE + LAST_COPIES);
        shutdown.request(now, 2 * GRACE, true);
        assert_eq!(shutdown.poll(now + GRACE, RUNNING), Some(Action::Wait { until: give_up_at, cut: true }));
        assert_eq!(shutdown.poll(give_up_at, RUNNING), Some(Action::Close));
        assert_ne!(shutdown.poll(now, Work { settling: true, ..IDLE }), Some(Action::Close));
        assert_eq!(shutdown.poll(now, Work { settling: true, can_ack: false, ..IDLE }), Some(Action::Close));
    }

    #[test]
    fn a_cancel_by_the_broker_stops_the_acks_and_cuts_an_ordered_guards_handlers_at_once() {
        for ordered in [false, true] {
            let (mut shutdown, start) = (Shutdown::new(ordered), Instant::now());
            assert!(!shutdown.consumer_ended() && shutdown.is_receiving());
            shutdown.add_consumer();
            shutdown.fail(start + GRACE, GRACE, Error::Cancelled { queue: "q".into() });
            [start + GRACE / 2, start, start + GRACE].into_iter().for_each(|arrived| shutdown.was_holding(arrived));
            assert!(matches!(shutdown.poll(start + GRACE, RUNNING), Some(Action::Wait { cut, .. }) if cut == ordered));
            assert!(shutdown.consumer_ended());
            assert!(shutdown.holds_acks() && shutdown.into_failure().unwrap().oldest == GRACE);
        }
    }
}
