//! A running guard's status, and the switch that pauses it.

use std::time::SystemTime;

use serde::{Serialize, Serializer};
use tokio::sync::watch;

use super::Summary;

/// Watches and pauses a guard. Get one from [`PoisonGuard::control`](crate::PoisonGuard::control). Cloning is cheap.
///
/// ```
/// # use lapin_poison_guard::{Message, PoisonGuard, State, testing::FakeBroker};
/// # #[tokio::main] async fn main() {
/// # let broker = FakeBroker::new();
/// let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(()));
/// let control = guard.control();
/// tokio::spawn(async move { guard.consume(&broker, "orders").await });
///
/// control.wait_for(|status| status.is_ready()).await;
/// control.pause();
/// // No handler runs from here on.
/// control.wait_for(|status| status.state == State::Paused).await;
/// control.resume();
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Control {
    status: watch::Receiver<Status>,
    paused: watch::Sender<bool>,
}

/// What a guard is doing. It serialises, for the body of a health check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The state.
    pub state: State,
    /// When that state began. It serialises in RFC 3339.
    #[serde(serialize_with = "rfc_3339")]
    pub since: SystemTime,
    /// The last thing that went wrong with the broker. It stays after the guard has recovered.
    pub last_error: Option<String>,
    /// The counts so far.
    pub summary: Summary,
}

/// See [`Status`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// It has not started to consume, or not since a pause.
    Starting,
    /// It consumes.
    Running,
    /// It is paused, no handler runs, and it holds no message.
    Paused,
    /// It consumes, and runs the suspects of a crash first.
    Isolating,
    /// It has lost its connection, and tries for another.
    Reconnecting,
    /// The broker does not store its copies, as under an alarm. Healthy messages flow while the prefetch lasts.
    Blocked,
    /// It has ended, for good.
    Stopped,
}

impl Status {
    /// Whether the guard is running or isolating, as a readiness probe asks.
    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Running | State::Isolating)
    }
}

impl Control {
    /// Also returns the guard's ends of it.
    pub(crate) fn new() -> (Self, watch::Sender<Status>, watch::Receiver<bool>) {
        let starting =
            Status { state: State::Starting, since: SystemTime::now(), last_error: None, summary: Summary::default() };
        let ((sender, status), (paused, receiver)) = (watch::channel(starting), watch::channel(false));
        (Self { status, paused }, sender, receiver)
    }

    /// The status now.
    pub fn status(&self) -> Status {
        let status = self.status.borrow().clone();
        // A guard that is dropped, or whose settings are refused, has no chance to say so.
        if self.status.has_changed().is_err() { Status { state: State::Stopped, ..status } } else { status }
    }

    /// Waits until the state or the last error differs from what this handle was last given here. Changes that come
    /// quickly count as one. `None` once the guard has stopped, and this handle has seen that.
    pub async fn changed(&mut self) -> Option<Status> {
        self.status.changed().await.ok().map(|()| self.status())
    }

    /// Waits until the status meets `condition`, or the guard has stopped. It asks at each change of the state or the
    /// last error, and not of the counts.
    pub async fn wait_for(&self, condition: impl FnMut(&Status) -> bool) -> Status {
        let met = self.status.clone().wait_for(condition).await.map(|status| status.clone());
        met.unwrap_or_else(|_| self.status())
    }

    /// Has the guard finish what runs, and leave the rest in the queue at no cost in attempts or order. It returns at
    /// once. Other replicas go on, and the standby of an ordered queue takes over.
    pub fn pause(&self) {
        self.paused.send_replace(true);
    }

    /// Ends a pause. It returns at once.
    pub fn resume(&self) {
        self.paused.send_replace(false);
    }
}

fn rfc_3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
}
