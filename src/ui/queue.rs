//! One DLQ: the look and the audit trail that all its viewers share.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::MutexGuard;

use super::Ui;
use super::cached::{Cached, State};
use super::problem::Problem;
use crate::dlq::snapshot::Snapshot;
use crate::dlq::{Action, Dlq, Filter, Phase};

pub struct Queue {
    pub name: String,
    /// That of the look, if one is being taken.
    pub progress: Progress,
    ui: Arc<Ui>,
    reading: tokio::sync::Mutex<()>,
    look: Cached<Snapshot>,
    audit: Cached<Vec<Action>>,
}

/// The latest report of [`Dlq::on_progress`].
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<(Step, u64, u64)>>);

#[derive(Clone, Copy, Default)]
pub enum Step {
    /// It waits for another look or change.
    Queued,
    #[default]
    Connecting,
    Working(Phase),
}

impl Progress {
    pub fn get(&self) -> (Step, u64, u64) {
        *self.0.lock().unwrap()
    }

    fn set(&self, work: Step, done: u64, total: u64) {
        *self.0.lock().unwrap() = (work, done, total);
    }
}

impl Queue {
    pub fn new(ui: Arc<Ui>, name: &str) -> Self {
        let (progress, reading, look, audit) = Default::default();
        Self { name: name.into(), ui, progress, reading, look, audit }
    }

    /// Connects once no other look or change of ours reads the queue: each would hide messages from the other.
    pub async fn open(&self, progress: &Progress) -> Result<(Dlq, MutexGuard<'_, ()>), Problem> {
        progress.set(Step::Queued, 0, 0);
        let reading = self.reading.lock().await;
        progress.set(Step::Connecting, 0, 0);
        let (dlq, progress) = (self.ui.connect(&self.name).await?, progress.clone());
        Ok((dlq.on_progress(move |work, done, total| progress.set(Step::Working(work), done, total)), reading))
    }

    /// The shared look. One is taken if there is none, or after a change unless it could spend a delivery limit.
    pub async fn look(self: &Arc<Self>) -> State<Snapshot> {
        let due = |look: &State<_>| look.is_missing() || (look.outdated && !self.ui.risk_delivery_limit);
        self.look.get(due, self.clone().take_look()).await
    }

    /// The look and its time, for a request that has no page to show progress on, and so waits for a first one.
    pub async fn snapshot(self: &Arc<Self>) -> Result<(Arc<Snapshot>, u64), Problem> {
        let look = self.look().await;
        let look = if look.value.is_some() { look } else { self.look.loaded().await };
        Ok((look.value.ok_or_else(|| look.problem.expect("a load ends with a value or a problem"))?, look.at))
    }

    /// Whether a look or a change of ours holds messages, which the broker then does not count.
    pub fn is_being_read(&self) -> bool {
        self.reading.try_lock().is_err()
    }

    pub async fn look_again(self: &Arc<Self>) {
        self.audit.set_outdated(true);
        self.look.get(|_| true, self.clone().take_look()).await;
    }

    /// The audit trail. Reading it touches no message, so it is read again once it has this age.
    pub async fn audit(self: &Arc<Self>, age: Duration) -> State<Vec<Action>> {
        let (ui, name) = (self.ui.clone(), self.name.clone());
        let read = async move {
            let dlq = ui.connect(&name).await?;
            let actions = dlq.audit(&Filter::default()).await;
            dlq.close().await;
            Ok(actions?)
        };
        self.audit.get(|audit| audit.is_missing() || audit.outdated || audit.is_older_than(age), read).await
    }

    pub fn record_change(&self, touched_messages: bool) {
        self.audit.set_outdated(true);
        if touched_messages {
            self.look.set_outdated(true);
        }
    }

    async fn take_look(self: Arc<Self>) -> Result<Snapshot, Problem> {
        let (dlq, _reading) = self.open(&self.progress).await?;
        // It sees the changes that it had to wait for.
        self.look.set_outdated(false);
        let snapshot = Snapshot::take(&dlq).await;
        dlq.close().await;
        Ok(snapshot?)
    }
}
