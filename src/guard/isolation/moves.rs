//! Holds back all handlers while redeliveries are being copied with their strikes.
//!
//! A crash before the broker has the acks of their originals would spend their delivery limit unseen, and leave a
//! killer in two queues.

use std::time::Duration;

use tokio::time::Instant;

/// If the copies make no progress for this long, handlers go on.
const STUCK: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(in crate::guard) struct Moves {
    pending: usize,
    acks: Acks,
    stuck_at: Option<Instant>,
}

#[derive(Debug, Default, PartialEq)]
enum Acks {
    #[default]
    Received,
    Unsent,
    /// Sent, with a barrier behind them. Others may have been settled since.
    Sent {
        and_unsent: bool,
    },
}

impl Moves {
    pub fn start(&mut self, now: Instant) {
        self.pending += 1;
        self.progress(now);
    }

    pub fn progress(&mut self, now: Instant) {
        self.stuck_at = (self.pending > 0 || self.acks != Acks::Received).then(|| now + STUCK);
    }

    pub fn finish(&mut self, now: Instant) {
        self.pending -= 1;
        self.acks = if matches!(self.acks, Acks::Sent { .. }) { Acks::Sent { and_unsent: true } } else { Acks::Unsent };
        self.progress(now);
    }

    /// Whether to send all acks now, and a barrier behind them.
    pub fn take_barrier(&mut self) -> bool {
        let due = self.pending == 0 && self.acks == Acks::Unsent;
        if due {
            self.acks = Acks::Sent { and_unsent: false };
        }
        due
    }

    pub fn barrier_passed(&mut self, now: Instant) {
        self.acks = if self.acks == (Acks::Sent { and_unsent: false }) { Acks::Received } else { Acks::Unsent };
        self.progress(now);
    }

    /// The time until which handlers must wait, if they must.
    pub fn holds_until(&self, now: Instant) -> Option<Instant> {
        self.stuck_at.filter(|time| now < *time)
    }

    pub fn is_idle(&self) -> bool {
        self.stuck_at.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handlers_wait_until_the_broker_has_the_ack_of_each_move() {
        let (mut moves, now) = (Moves::default(), Instant::now());
        (0..2).for_each(|_| moves.start(now));
        moves.finish(now);
        assert!(!moves.take_barrier());
        moves.finish(now);
        assert!(moves.take_barrier() && !moves.take_barrier());
        // This ack is behind the barrier, and needs another.
        moves.start(now);
        moves.finish(now);
        assert!(!moves.take_barrier());
        moves.barrier_passed(now);
        assert!(moves.holds_until(now).is_some() && moves.take_barrier());
        moves.barrier_passed(now);
        assert!(moves.holds_until(now).is_none() && moves.is_idle());
    }

    #[test]
    fn a_move_that_is_stuck_holds_them_for_a_short_time_only() {
        let (mut moves, now) = (Moves::default(), Instant::now());
        moves.start(now);
        assert_eq!((moves.holds_until(now), moves.holds_until(now + STUCK)), (Some(now + STUCK), None));
    }

    #[test]
    fn each_move_that_finishes_is_progress() {
        let (mut moves, now) = (Moves::default(), Instant::now());
        (0..2).for_each(|_| moves.start(now));
        moves.finish(now + STUCK);
        assert_eq!(moves.holds_until(now + STUCK), Some(now + 2 * STUCK));
    }
}
