//! What became of each message, in a run on the fake.

use crate::{Cause, Failure, Message, Outcome, Summary};

/// What became of each attempt during [`run_until_idle`](super::FakeBroker::run_until_idle), in the order that it was settled.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Attempts that succeeded and were acked.
    pub handled: Vec<Message>,
    /// Attempts that failed and were followed by a delay.
    pub retried: Vec<Failed>,
    /// Last attempts. [`messages`](super::FakeBroker::messages) shows their copies in the DLQ, with the headers.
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

impl Report {
    pub(super) fn add(&mut self, message: Message, failure: Option<(&Failure, &Outcome)>) {
        let Some((failure, outcome)) = failure else { return self.handled.push(message) };
        let (list, cause, delay) = match *outcome {
            Outcome::Retried { delay } => (&mut self.retried, None, Some(delay)),
            Outcome::Quarantined { cause, .. } => (&mut self.quarantined, Some(cause), None),
            Outcome::Dropped { cause } => (&mut self.dropped, Some(cause), None),
        };
        list.push(Failed { message, failure: failure.clone(), cause, delay });
    }
}
