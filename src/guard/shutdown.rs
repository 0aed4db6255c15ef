//! Ends a session, on request or after an error, so that no message pays for it.

use std::time::Duration;

use tokio::time::Instant;

/// The longest wait for deliveries that are already on their way.
const LAST_DELIVERIES: Duration = Duration::from_millis(500);
/// Time for the last copies, after the grace period.
const LAST_COPIES: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Shutdown {
    consumer: Consumer,
    /// Handlers that still run at this time are cut short.
    grace_until: Instant,
}

#[derive(Debug, PartialEq)]
enum Consumer {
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
    /// For a guard that cancels its consumer and hands back the rest. If it is not `busy`, nothing is on its way.
    pub fn cancelling(now: Instant, grace: Duration, busy: bool) -> Self {
        let consumer = Consumer::Filling(now + if busy { LAST_DELIVERIES } else { Duration::ZERO });
        Self { consumer, grace_until: now + grace }
    }

    /// For a guard that takes no more deliveries, and leaves the rest to the closing of its channel.
    pub fn closing(now: Instant, grace: Duration) -> Self {
        Self { consumer: Consumer::Ended, grace_until: now + grace }
    }

    pub fn shorten_grace(&mut self, until: Instant) {
        self.grace_until = self.grace_until.min(until);
    }

    /// Returns whether the guard had asked for that.
    pub fn consumer_ended(&mut self) -> bool {
        std::mem::replace(&mut self.consumer, Consumer::Ended) == Consumer::Cancelling
    }

    pub fn is_receiving(&self) -> bool {
        self.consumer != Consumer::Ended
    }

    pub fn holds_acks(&self) -> bool {
        matches!(self.consumer, Consumer::Filling(_))
    }

    pub fn poll(&mut self, now: Instant, work: Work) -> Action {
        if let Consumer::Filling(until) = self.consumer {
            if now < until && !work.prefetch_is_full {
                return Action::Wait { until, cut: false };
            }
            self.consumer = Consumer::Cancelling;
            return Action::Cancel;
        }
        let (cut, give_up_at) = (self.grace_until <= now, self.grace_until + LAST_COPIES);
        if now < give_up_at && (work.handlers_running || (work.can_ack && (work.settling || self.is_receiving()))) {
            Action::Wait { until: if cut { give_up_at } else { self.grace_until }, cut }
        } else {
            Action::Close
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(25);
    const IDLE: Work = Work { prefetch_is_full: false, handlers_running: false, settling: false, can_ack: true };

    #[test]
    fn the_cancel_waits_for_a_full_prefetch_and_the_close_for_the_end_of_the_consumer() {
        let now = Instant::now();
        let mut shutdown = Shutdown::cancelling(now, GRACE, true);
        assert_eq!(shutdown.poll(now, IDLE), Action::Wait { until: now + LAST_DELIVERIES, cut: false });
        assert!(shutdown.holds_acks());
        assert_eq!(shutdown.poll(now, Work { prefetch_is_full: true, ..IDLE }), Action::Cancel);
        assert_eq!(shutdown.poll(now, IDLE), Action::Wait { until: now + GRACE, cut: false });
        assert!(shutdown.consumer_ended() && !shutdown.holds_acks());
        assert_eq!(shutdown.poll(now, IDLE), Action::Close);

        assert_eq!(Shutdown::cancelling(now, GRACE, false).poll(now, IDLE), Action::Cancel);
        assert_eq!(Shutdown::cancelling(now, GRACE, true).poll(now + LAST_DELIVERIES, IDLE), Action::Cancel);
    }

    #[test]
    fn handlers_are_cut_after_the_grace_period_and_their_copies_get_a_little_longer() {
        let now = Instant::now();
        let (mut shutdown, running) = (Shutdown::closing(now, 2 * GRACE), Work { handlers_running: true, ..IDLE });
        shutdown.shorten_grace(now + GRACE);
        let give_up_at = now + GRACE + LAST_COPIES;
        assert_eq!(shutdown.poll(now + GRACE, running), Action::Wait { until: give_up_at, cut: true });
        assert_eq!(shutdown.poll(give_up_at, running), Action::Close);
        assert_ne!(shutdown.poll(now, Work { settling: true, ..IDLE }), Action::Close);
        assert_eq!(shutdown.poll(now, Work { settling: true, can_ack: false, ..IDLE }), Action::Close);
    }
}
