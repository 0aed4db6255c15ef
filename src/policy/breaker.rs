//! Tells an outage from a few bad messages, and lets few messages through during one.

use std::time::Duration;

use tokio::time::Instant;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Opens after a run of different messages fail with no success between, and closes on the first success.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Breaker {
    /// With none it never opens.
    threshold: Option<u32>,
    run: u32,
    next_probe: Option<Instant>,
}

impl Breaker {
    pub fn new(threshold: Option<u32>) -> Self {
        Self { threshold, run: 0, next_probe: None }
    }

    pub fn is_open(&self) -> bool {
        self.threshold.is_some_and(|threshold| self.run >= threshold)
    }

    pub fn succeeded(&mut self) {
        (self.run, self.next_probe) = (0, None);
    }

    /// Only a message's first failure counts, so a few that always fail cannot add up to a run.
    pub fn failed(&mut self, retries: u32) {
        self.run = self.run.saturating_add(u32::from(retries == 0));
    }

    /// Whether a message may start.
    pub fn allows(&self, now: Instant) -> bool {
        self.next_probe.is_none_or(|time| time <= now)
    }

    pub fn started(&mut self, now: Instant) {
        self.next_probe = self.is_open().then(|| now + PROBE_INTERVAL);
    }

    pub fn next_probe(&self) -> Option<Instant> {
        self.next_probe
    }
}
