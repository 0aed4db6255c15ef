//! Keeps a handler under a rate, such as a partner's quota.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Interval, MissedTickBehavior};

/// Lets one caller through each period, first come first served. Clones share it; other processes do not.
#[derive(Clone, Debug)]
pub struct RateLimit(Arc<Mutex<Interval>>);

impl RateLimit {
    /// At most so many calls a second.
    pub fn per_second(calls: u32) -> Self {
        let mut interval = tokio::time::interval(Duration::from_secs(1) / calls);
        // By default, a quiet spell would be made up for with a burst.
        interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self(Arc::new(Mutex::new(interval)))
    }

    /// Call this first in the handler. The wait counts towards its time-out, and is at most concurrency / rate.
    pub async fn wait(&self) {
        self.0.lock().await.tick().await;
    }
}
