//! What the guard knows of the broker's consumer time-out, after which a delivery that is not acked is taken back.

use std::time::Duration;

use super::job::{Job, Source};

const DEFAULT: Duration = Duration::from_secs(1800);
/// A delivery that is younger than this was not timed out.
const SHORTEST: Duration = Duration::from_secs(1);

/// The broker's words, as it closes the channel.
const BEFORE_LIMIT: &str = "timed out. Timeout value used: ";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ConsumerTimeout {
    Assumed,
    /// RabbitMQ 4.3 does not name the limit. This is the age of the oldest delivery when it seemed to strike.
    Guessed(Duration),
    Known(Duration),
}

impl ConsumerTimeout {
    /// Whether the broker closed a channel for it. RabbitMQ 4.3 may name no limit then.
    pub fn caused(error: &lapin::Error) -> bool {
        error.to_string().contains(BEFORE_LIMIT)
    }

    /// Reads the limit from the error with which the broker closed a channel.
    pub fn named_in(error: &lapin::Error) -> Option<Duration> {
        let millis = error.to_string().split_once(BEFORE_LIMIT)?.1.split_once(" ms")?.0.parse().ok()?;
        Some(Duration::from_millis(millis)).filter(|limit| !limit.is_zero())
    }

    /// The broker took back a delivery of this age, and gave no reason. Twice is no accident.
    pub fn guess(&mut self, age: Duration) {
        *self = match *self {
            _ if age < SHORTEST => return,
            Self::Assumed => Self::Guessed(age),
            Self::Guessed(limit) | Self::Known(limit) => Self::Known(limit.min(age)),
        };
    }

    /// How long a delivery may wait, and still be run for `handler_timeout` and settled.
    pub fn max_wait(self, handler_timeout: Duration) -> Duration {
        let limit = self.limit(true).unwrap_or(DEFAULT);
        (limit.saturating_sub(handler_timeout) / 2).max(limit / 4)
    }

    /// The limit for a run of these messages. Parked ones have none, since their reader is replaced in time.
    pub fn limit_for(self, jobs: &[Job]) -> Option<Duration> {
        let mut held = jobs.iter().filter(|job| !matches!(job.source, Source::Parked(_))).peekable();
        held.peek()?;
        self.limit(held.any(|job| job.strikes.count > 0 || job.message.attempt() > 1))
    }

    /// The limit that a handler is stopped ahead of. A guess may be wrong, so it applies only to a message that has
    /// `failed_before`.
    pub fn limit(self, failed_before: bool) -> Option<Duration> {
        match self {
            Self::Assumed => None,
            Self::Guessed(limit) => Some(limit).filter(|_| failed_before),
            Self::Known(limit) => Some(limit),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn one_guess_stops_only_handlers_of_messages_that_failed_before_and_a_second_stops_all() {
        let mut timeout = ConsumerTimeout::Assumed;
        timeout.guess(SHORTEST / 2);
        assert_eq!((timeout.limit(true), timeout.max_wait(10 * MINUTE)), (None, 10 * MINUTE));
        timeout.guess(2 * MINUTE);
        assert_eq!((timeout.limit(false), timeout.limit(true)), (None, Some(2 * MINUTE)));
        timeout.guess(MINUTE);
        assert_eq!((timeout.limit(false), timeout.max_wait(10 * MINUTE)), (Some(MINUTE), MINUTE / 4));
    }
}
