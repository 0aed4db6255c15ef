//! Builds each kind of copy. None has I/O.

use std::time::Duration;

use uuid::Uuid;

use super::job::{Job, Key};
use super::settings::Context;
use crate::broker::Envelope;
use crate::header::{self, Headers, Lookup};
use crate::policy::Hop;
use crate::quarantine::{copy_for, stamp_error, stamp_first_failure};
use crate::topology::Destination;
use crate::{Failure, Outcome};

/// RabbitMQ 4.0 to 4.2 keep higher priorities in a list of their own, and a delay queue then releases the others late.
const NORMAL_PRIORITY: u8 = 4;

/// Why a message is copied.
#[derive(Debug)]
pub(super) enum Republish {
    /// To the end of the work queue, unrun. A requeue would raise its count.
    HandBack,
    /// The same, to store a first strike.
    Strike,
    /// To the suspects. `last_chance` is the id by which the copy for one is recognised.
    Suspect {
        strikes: u32,
        last_chance: Option<Uuid>,
    },
    Retry {
        wait: Duration,
        failure: Box<Failure>,
    },
    Snooze {
        wait: Duration,
        total: Duration,
    },
    /// For the rest of a wait that is longer than the longest delay.
    Wait(Duration),
    Quarantine(Box<Failure>),
    /// It carries its diagnostics already.
    Forward(Destination),
    /// Condemned, to the work queue, as the quarantine refuses it. With no failure it carries its diagnostics.
    Pending(Option<Box<Failure>>),
    /// Behind its key. `batch` is the position of its batch's first message, and `last` is [`header::ORDER_LAST`].
    Park {
        key: Key,
        batch: u64,
        position: u64,
        last: Option<u64>,
    },
}

impl Republish {
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Quarantine(_) | Self::Forward(_))
    }
}

pub(super) struct Copier<'a> {
    pub context: &'a Context,
    pub frame_max: usize,
    /// The `user_id` that vouches for the sender's name in a copy.
    pub signer: Option<&'a str>,
}

impl Copier<'_> {
    /// `claim` is the key and token by which an ordered key knows the copy when it comes back.
    pub fn copy(&self, job: &Job, why: &Republish, claim: Option<(Key, u64)>) -> (Destination, Envelope) {
        let hop = match *why {
            Republish::Retry { wait, .. } => self.context.settings.retry.hop(wait),
            Republish::Snooze { wait, .. } | Republish::Wait(wait) => self.context.settings.retry.snooze_hop(wait),
            _ => Hop::default(),
        };
        let destination = match *why {
            Republish::Suspect { .. } => Destination::Suspects,
            Republish::Park { .. } => Destination::Parked,
            Republish::Quarantine(_) => Destination::DeadLetters,
            Republish::Forward(destination) => destination,
            _ if hop.queue.is_zero() => Destination::Work,
            _ => Destination::Delay(hop.queue),
        };
        let original = job.message.properties();
        let priority = original.priority().filter(|priority| *priority > NORMAL_PRIORITY && !hop.queue.is_zero());
        let mut copy = copy_for(&job.message, (&self.context.topology, destination), self.frame_max, |headers| {
            if let Some((key, token)) = &claim {
                headers.set_text(header::ORDER_KEY, key).set_text(header::ORDER_TOKEN, &token.to_string());
            }
            set(headers, header::ORIGINAL_PRIORITY, priority.map(u64::from));
            set(headers, header::WAIT_MS, Some(hop.remaining.as_millis() as u64).filter(|millis| *millis > 0));
            self.stamp(job, why, headers);
        });

        // The broker may expire a message that has never run, as its publisher asked. One that has failed, or that a
        // key waits for, must come back to the guard.
        let unrun = matches!(why, Republish::HandBack | Republish::Strike) && job.message.counters().carried() == 0;
        let time_left = |time: u64| u128::from(time.saturating_sub(self.context.process.unix_millis()));
        let time_left = job.expires_at.filter(|_| unrun && claim.is_none()).map(time_left);
        if let Some(millis) = hop.leave_after.map(|time| time.as_millis()).or(time_left) {
            copy.properties = copy.properties.with_expiration(millis.to_string().into());
        }
        if priority.is_some() {
            copy.properties = copy.properties.with_priority(NORMAL_PRIORITY);
        }
        if let Some(signer) = self.signer.filter(|_| original.user_id().is_some()) {
            copy.properties = copy.properties.with_user_id(lapin::types::ShortString::truncated(signer));
        }
        (destination, copy)
    }

    fn stamp(&self, job: &Job, why: &Republish, headers: &mut Headers) {
        let (counters, process) = (job.message.counters(), &*self.context.process);
        let now = || process.unix_millis() / 1000;
        if !matches!(why, Republish::Quarantine(_) | Republish::Forward(_) | Republish::Pending(_)) {
            set(headers, header::RETRY_COUNT, Some(counters.carried().into()).filter(|carried| *carried > 0));
            set(headers, header::EXPIRES_AT, job.expires_at);
            set(headers, header::SNOOZED_MS, job.own_count(header::SNOOZED_MS));
        }
        match why {
            Republish::HandBack | Republish::Strike => {
                set(headers, header::STRIKES, Some(job.strikes.count.into()).filter(|count| *count > 0));
            }
            Republish::Suspect { strikes, last_chance } => {
                let id = last_chance.or(job.suspect_id()).unwrap_or_else(|| process.new_id());
                headers.set_count(header::STRIKES, *strikes).set_text(header::SUSPECT_ID, &id.to_string());
                set(headers, header::LAST_CHANCE, last_chance.map(|_| 1));
            }
            Republish::Retry { failure, .. } => {
                stamp_first_failure(headers.set_count(header::RETRY_COUNT, counters.attempt()), now());
                if job.expires_at.is_some() {
                    // It may come back too late to run, and is then quarantined with this error.
                    stamp_error(headers, failure);
                }
            }
            Republish::Snooze { total, .. } => _ = headers.set_count(header::SNOOZED_MS, total.as_millis()),
            Republish::Quarantine(failure) | Republish::Pending(Some(failure)) => {
                self.context.settings.quarantine.stamp(failure, counters.attempt(), process.new_id(), now(), headers);
            }
            Republish::Park { key, position, last, .. } => {
                headers.set_text(header::ORDER_KEY, key).set_count(header::ORDER_POSITION, *position);
                set(headers, header::ORDER_LAST, *last);
            }
            Republish::Wait(_) | Republish::Forward(_) | Republish::Pending(None) => {}
        }
        set(headers, header::PENDING, matches!(why, Republish::Pending(_)).then_some(1));
    }
}

fn set(headers: &mut Headers, name: &str, count: Option<u64>) {
    count.map(|count| headers.set_count(name, count));
}

/// What to tell the user of a copy that the broker has confirmed, if it was made for a failure.
pub(super) fn report(why: Republish, copy: &Envelope) -> Option<(Failure, Outcome)> {
    let failure = match why {
        Republish::Retry { wait, failure } => return Some((*failure, Outcome::Retried { delay: wait })),
        Republish::Quarantine(failure) => *failure,
        // One that came back from the user's DLX was reported when it was sent there.
        Republish::Forward(Destination::DeadLetters) => Failure::of_headers(&copy.properties),
        _ => return None,
    };
    let id = copy.properties.text(header::ID).unwrap_or_default().into();
    let parked_key = copy.properties.text(header::ORDER_KEY).map(Into::into);
    let cause = failure.cause;
    Some((failure, Outcome::Quarantined { id, cause, parked_key }))
}
