//! Runs a guard on the fake until nothing is left to do, and says what became of each message.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::FakeBroker;
use crate::{Cause, Error, Event, Failure, Message, Outcome, PoisonGuard, Summary};

/// What became of each attempt during [`FakeBroker::run_until_idle`], in the order that it was settled.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Attempts that succeeded and were acked.
    pub handled: Vec<Message>,
    /// Attempts that failed and were followed by a delay.
    pub retried: Vec<Failed>,
    /// Last attempts. [`FakeBroker::messages`] shows their copies in the DLQ, with the headers.
    pub quarantined: Vec<Failed>,
    /// Last attempts under [`Quarantine::drop_and_count`](crate::Quarantine::drop_and_count).
    pub dropped: Vec<Failed>,
    /// What the guard returned.
    pub summary: Summary,
}

/// An attempt that failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failed {
    /// The message, as the handler got it.
    pub message: Message,
    /// Its class, name and reason.
    pub failure: Failure,
    /// Why it was the last attempt, if it was.
    pub cause: Option<Cause>,
    /// The wait before the next attempt, if there was one.
    pub delay: Option<std::time::Duration>,
}

impl FakeBroker {
    /// Runs `guard` on `queue` until no message is left to run or to wait for.
    ///
    /// Retry delays pass at once. Handler time-outs and reconnection pauses follow tokio's clock, which
    /// `#[tokio::test(start_paused = true)]` makes instant too.
    pub async fn run_until_idle<E>(&self, mut guard: PoisonGuard<E>, queue: &str) -> Result<Report, Error>
    where
        E: fmt::Debug + Send + 'static,
    {
        let report = Arc::new(Mutex::new(Report::default()));
        let tapped = report.clone();
        guard.tap = Some(Box::new(move |message, event| tapped.lock().unwrap().add(message.clone(), event)));
        let (on_idle, idle) = tokio::sync::oneshot::channel();
        *self.0.broker.on_idle.lock().unwrap() = Some(on_idle);
        let result = guard.shutdown_on(async { _ = idle.await }).consume(self, queue).await;
        self.0.broker.on_idle.lock().unwrap().take();
        let report = std::mem::take(&mut *report.lock().unwrap());
        Ok(Report { summary: result?, ..report })
    }
}

impl Report {
    fn add(&mut self, message: Message, event: Option<&Event>) {
        let Some(Event { failure, outcome, .. }) = event else { return self.handled.push(message) };
        let (list, cause, delay) = match *outcome {
            Outcome::Retried { delay } => (&mut self.retried, None, Some(delay)),
            Outcome::Quarantined { cause, .. } => (&mut self.quarantined, Some(cause), None),
            Outcome::Dropped { cause } => (&mut self.dropped, Some(cause), None),
        };
        list.push(Failed { message, failure: failure.clone(), cause, delay });
    }
}
