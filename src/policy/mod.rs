//! Decides what follows a failure. Nothing here does I/O or reads a clock.

mod attempts;
mod backoff;
mod breaker;
#[cfg(test)]
mod tests;

use std::time::Duration;

use lapin::message::Delivery;

pub(crate) use attempts::Counters;
pub(crate) use backoff::Backoff;
pub(crate) use breaker::Breaker;

use crate::{Class, Error};

/// Each delay is a queue on the broker.
const MAX_DELAYS: usize = 32;
const LONGEST_DELAY: Duration = Duration::from_secs(30 * 24 * 3600);
/// The most that an error may ask for, so that a wild `Retry-After` cannot bury a message.
const LONGEST_REQUEST: Duration = Duration::from_secs(24 * 3600);
/// What a shorter snooze counts as, so that the total bounds their number too.
const SHORTEST_SNOOZE: Duration = Duration::from_secs(1);
/// The delay queue for snoozes, under a policy that has none.
const SNOOZE_QUEUE: Duration = Duration::from_secs(60);

/// How often a failing message is tried, and how long it waits between attempts.
///
/// The default is 5 attempts, 1 s, 5 s, 1 min and 10 min apart. The broker holds a waiting message, in one queue
/// for each delay, so it blocks no other and survives a restart.
///
/// ```
/// use lapin_poison_guard::RetryPolicy;
/// use std::time::Duration;
///
/// let policy = RetryPolicy::new()
///     .max_attempts(8)
///     .exponential(Duration::from_secs(1), Duration::from_secs(60))
///     .jitter(0.2);
/// ```
///
/// # Counting
/// The attempt is `1 + R + max(D, X)`:
/// - `D` is `x-delivery-count` if the delivery is flagged as redelivered (1 if the header is absent), else 0.
/// - `R` is `x-retry-count`, unless `dlq-original-queue` names another queue.
/// - `X` is the count in the `x-death` entry for this queue with the reason `rejected`.
///
/// The limit applies after a failure, so a count alone never condemns a message.
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryPolicy {
    pub(crate) max_attempts: u32,
    delays: Vec<Duration>,
    jitter: f64,
    max_snooze: Duration,
    pub(crate) quick_tries: u32,
    pub(crate) quick_pause: Duration,
}

/// A stay in one delay queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Hop {
    /// The queue's delay. Zero means straight back to the work queue.
    pub queue: Duration,
    /// The message's own expiration, if it is to leave sooner than the queue's delay.
    pub leave_after: Option<Duration>,
    /// What is still to wait after this hop.
    pub remaining: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        let delays = [1, 5, 60, 600].map(Duration::from_secs).into();
        Self {
            max_attempts: 5,
            delays,
            jitter: 0.0,
            max_snooze: LONGEST_REQUEST,
            quick_tries: 0,
            quick_pause: Duration::ZERO,
        }
    }
}

impl RetryPolicy {
    /// The default policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how often a message is tried, the first time included. With 1 there are no retries.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// Sets the waits after the first attempt, the second and so on. The last one repeats.
    ///
    /// They are rounded up to milliseconds. There may be 32 different ones, of up to 30 days each.
    pub fn delays(mut self, delays: impl IntoIterator<Item = Duration>) -> Self {
        self.delays = delays.into_iter().map(whole_millis).collect();
        self
    }

    /// Doubles the wait after each attempt, from `first` up to `longest`.
    pub fn exponential(self, first: Duration, longest: Duration) -> Self {
        let double = |delay: &Duration| (*delay < longest).then(|| delay.saturating_mul(2).min(longest));
        self.delays(std::iter::successors(Some(first.max(Duration::from_millis(1)).min(longest)), double))
    }

    /// Shortens each wait by a random part of up to `fraction`, from 0 to 1, to spread a burst of retries.
    ///
    /// A queue releases only its oldest message, so waits stay within these bounds but tend to bunch.
    pub fn jitter(mut self, fraction: f64) -> Self {
        self.jitter = fraction;
        self
    }

    /// After a transient or unknown error, calls the handler up to `tries` more times, `pause` apart, before the
    /// message goes to the broker to wait.
    ///
    /// These calls are all one attempt: they share its number and its time-out, and keep its concurrency slot. An
    /// error that asks for a wait of its own gets no quick try.
    pub fn in_process(mut self, tries: u32, pause: Duration) -> Self {
        self.quick_tries = tries;
        self.quick_pause = pause;
        self
    }

    /// Sets how long a handler may [snooze](crate::ResultExt::snooze) a message in all. The default is 24 hours.
    ///
    /// Past that, a snooze is a transient failure, and spends an attempt. Each counts as a second or more.
    pub fn max_snooze(mut self, total: Duration) -> Self {
        self.max_snooze = total;
        self
    }

    /// Which attempt a delivery from `queue` is on, for a loop of your own.
    pub fn attempt(delivery: &Delivery, queue: &str) -> u32 {
        Counters::read(&delivery.properties, delivery.redelivered, queue).attempt()
    }

    /// The wait before the next attempt, or `None` if the message has had its last.
    ///
    /// `requested` is what the error asked for, and `luck` a random number from 0 to 1.
    pub(crate) fn decide(
        &self,
        attempt: u32,
        class: Class,
        requested: Option<Duration>,
        luck: f64,
    ) -> Option<Duration> {
        if class == Class::NonRetryable || attempt >= self.max_attempts {
            return None;
        }
        let delay = self.delays.get(attempt as usize - 1).or(self.delays.last())?;
        let jittered = delay.saturating_sub(delay.mul_f64(self.jitter * luck));
        Some(whole_millis(jittered.max(requested.unwrap_or_default().min(LONGEST_REQUEST))))
    }

    /// The first stay of a wait: in the shortest queue that is long enough, or else in the longest.
    pub(crate) fn hop(&self, wait: Duration) -> Hop {
        let long_enough = self.delays.iter().filter(|delay| **delay >= wait).min();
        let queue = long_enough.or(self.delays.iter().max()).copied().filter(|_| !wait.is_zero()).unwrap_or_default();
        let remaining = if queue.is_zero() { Duration::ZERO } else { wait.min(LONGEST_REQUEST).saturating_sub(queue) };
        Hop { queue, leave_after: (wait < queue).then_some(wait), remaining }
    }

    /// The total after one more snooze, unless that is over the limit.
    pub(crate) fn snooze(&self, so_far: Duration, wait: Duration) -> Option<Duration> {
        Some(so_far.saturating_add(whole_millis(wait).max(SHORTEST_SNOOZE))).filter(|total| *total <= self.max_snooze)
    }

    /// Like [`hop`](Self::hop), but it waits even if retries do not.
    pub(crate) fn snooze_hop(&self, wait: Duration) -> Hop {
        match self.hop(whole_millis(wait)) {
            hop if hop.queue.is_zero() => Self::new().delays([SNOOZE_QUEUE]).hop(whole_millis(wait)),
            hop => hop,
        }
    }

    /// The delays that need a queue.
    pub(crate) fn queues(&self) -> Vec<Duration> {
        let needed = self.delays.iter().filter(|delay| self.max_attempts > 1 && !delay.is_zero());
        needed.copied().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let problem = if self.max_attempts == 0 {
            "`max_attempts` is 0; use 1 for no retries"
        } else if self.max_attempts > 1 && self.delays.is_empty() {
            "`delays` is empty; give at least one, or set `max_attempts(1)` for no retries"
        } else if self.queues().len() > MAX_DELAYS {
            "there are more than 32 different delays, and each needs a queue"
        } else if self.delays.iter().any(|delay| *delay > LONGEST_DELAY) {
            "a delay is longer than 30 days"
        } else if !(0.0..=1.0).contains(&self.jitter) {
            "`jitter` must be from 0 to 1"
        } else {
            return Ok(());
        };
        Err(Error::Setting(problem.into()))
    }
}

fn whole_millis(delay: Duration) -> Duration {
    Duration::from_millis(delay.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
}
