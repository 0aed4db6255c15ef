//! Acts on a verdict: makes the copy, and acks the original once that is confirmed.

use std::time::Duration;

use super::job::{Job, Key, Ticket};
use super::outbox::Parcel;
use super::session::Session;
use super::worker::Verdict;
use crate::broker::{Confirmed, Envelope};
use crate::header::{self, Headers, Lookup};
use crate::quarantine::{copy_for, stamp_first_failure};
use crate::topology::{DeadLetters, Destination};
use crate::{Cause, Failure, Outcome, copy};

/// The only reasons to ack. A failure has none but a confirm, or the user's choice to drop.
pub(super) enum Proof {
    Handled,
    Copied(Confirmed),
    Dropped,
    /// It was no message of the user's.
    Note,
}

/// What follows a confirm.
pub(super) struct Errand {
    /// The delivery to ack. A note has none.
    pub job: Option<Job>,
    pub purpose: Purpose,
}

pub(super) enum Purpose {
    Report(Box<(Failure, Outcome)>),
    HandBack,
    SetAside,
    Park(Key),
    /// Nothing to tell.
    Routine,
}

impl Session<'_> {
    pub fn settle(&mut self, job: Job, verdict: Verdict) {
        self.tell_breaker(&job, &verdict);
        match verdict {
            Verdict::Handled => {
                self.run.observer.handled(&job.message);
                self.conclude(job, Proof::Handled);
            }
            Verdict::Failed(failure, Some(wait)) => self.delay(job, wait, Some(*failure)),
            Verdict::Failed(failure, None) => self.give_up(job, *failure),
            Verdict::CutShort => self.abandon(job),
        }
    }

    fn tell_breaker(&mut self, job: &Job, verdict: &Verdict) {
        let Some(breaker) = &mut self.run.breaker else { return };
        let was_open = breaker.is_open();
        match verdict {
            Verdict::Handled => breaker.succeeded(),
            Verdict::Failed(failure, _) if failure.cause == Cause::Exhausted => {
                breaker.failed(job.message.counters().retries)
            }
            _ => {}
        }
        let queue = &self.context.topology.queue;
        match (was_open, breaker.is_open()) {
            (false, true) => tracing::error!(queue, "many messages in a row have failed; slowing to one a second"),
            (true, false) => tracing::info!(queue, "a message has succeeded; back to full speed"),
            _ => {}
        }
    }

    /// Sends a message to wait: after `failure`, or else for the rest of a long wait.
    pub fn delay(&mut self, job: Job, wait: Duration, failure: Option<Failure>) {
        let hop = self.context.settings.retry.hop(wait);
        let destination = if hop.queue.is_zero() { Destination::Work } else { Destination::Delay(hop.queue) };
        let counters = job.message.counters();
        let mut copy = self.copy(&job, destination, true, |headers| {
            stamp_first_failure(headers);
            headers.set_count(
                header::RETRY_COUNT,
                if failure.is_some() { counters.attempt() } else { counters.carried() },
            );
            if !hop.remaining.is_zero() {
                headers.set_count(header::WAIT_MS, hop.remaining.as_millis());
            }
        });
        if let Some(time) = hop.leave_after {
            copy.properties = copy.properties.with_expiration(time.as_millis().to_string().into());
        }
        let report = |failure| Purpose::Report((failure, Outcome::Retried { delay: wait }).into());
        self.send(destination, copy, Some(job), failure.map_or(Purpose::Routine, report));
    }

    pub fn give_up(&mut self, job: Job, failure: Failure) {
        let (context, cause) = (self.context.clone(), failure.cause);
        if context.topology.dead_letters == DeadLetters::Dropped {
            self.run.observer.failed(&job.message, failure, Outcome::Dropped { cause });
            return self.conclude(job, Proof::Dropped);
        }
        // A killer is not run on the delivery that condemns it.
        let attempts = job.message.attempt() - u32::from(cause == Cause::Crash);
        let parked_key = self.parked_by(&job);
        let mut id = String::new();
        let copy = self.copy(&job, Destination::DeadLetters, parked_key.is_some(), |headers| {
            id = context.settings.quarantine.stamp(&failure, attempts, headers);
        });
        let report = Purpose::Report((failure, Outcome::Quarantined { id, cause, parked_key }).into());
        self.send(Destination::DeadLetters, copy, Some(job), report);
    }

    /// Sends on a message that already carries its diagnostics, with no second call of the handler.
    pub fn forward_condemned(&mut self, job: Job, destination: Destination) {
        let failure = Failure::of_headers(job.message.properties());
        if self.context.topology.dead_letters == DeadLetters::Dropped {
            return self.give_up(job, failure);
        }
        let parked_key = self.parked_by(&job);
        let copy = self.copy(&job, destination, parked_key.is_some(), |_| ());
        let id = job.message.header(header::ID).unwrap_or_default().into();
        let outcome = Outcome::Quarantined { id, cause: failure.cause, parked_key };
        // One that came back from the user's DLX was reported when it was sent there.
        let purpose = if destination == Destination::LastResort {
            Purpose::Routine
        } else {
            Purpose::Report((failure, outcome).into())
        };
        self.send(destination, copy, Some(job), purpose);
    }

    /// Puts an unrun delivery back as a fresh copy. A requeue would raise its count.
    pub fn hand_back(&mut self, job: Job) {
        let copy = self.unrun_copy(&job, Destination::Work, |_| ());
        self.send(Destination::Work, copy, Some(job), Purpose::HandBack);
    }

    pub fn set_aside(&mut self, job: Job) {
        let copy = self.unrun_copy(&job, Destination::Suspects, |_| ());
        self.send(Destination::Suspects, copy, Some(job), Purpose::SetAside);
    }

    /// Lets go of a job that the ending session will not run.
    pub fn abandon(&mut self, job: Job) {
        match job.ticket {
            Ticket::Suspect(_) => self.set_aside(job),
            Ticket::Work(_) if self.order.is_none() => self.hand_back(job),
            // Closing the channel puts it back in its place.
            _ => {}
        }
    }

    pub fn unrun_copy(&mut self, job: &Job, destination: Destination, edit: impl FnOnce(&mut Headers)) -> Envelope {
        let carried = job.message.counters().carried();
        self.copy(job, destination, true, |headers| {
            if carried > 0 {
                headers.set_count(header::RETRY_COUNT, carried);
            }
            edit(headers);
        })
    }

    /// With `keeps_turn`, an ordered key waits until the copy comes back.
    fn copy(
        &mut self,
        job: &Job,
        destination: Destination,
        keeps_turn: bool,
        edit: impl FnOnce(&mut Headers),
    ) -> Envelope {
        let claim = job.turn.as_ref().filter(|_| keeps_turn).zip(self.order.as_mut());
        let claim = claim.map(|(key, order)| (key, order.lines.hold(key)));
        copy_for(&job.message, (&self.context.topology, destination), self.link.publisher.frame_max(), |headers| {
            if let Some((key, token)) = claim {
                headers.set_text(header::ORDER_KEY, key).set_text(header::ORDER_TOKEN, &token.to_string());
            }
            edit(headers);
        })
    }

    pub fn send(&mut self, destination: Destination, copy: Envelope, job: Option<Job>, purpose: Purpose) {
        // The broker has taken the original back, so a copy would only be a duplicate.
        if self.ending.is_some() && !self.link.channel.is_open() {
            return;
        }
        // The work queue is the way out for the others, unless that would break an order.
        let may_reroute = destination != Destination::Work && self.order.is_none();
        let deadline = job.as_ref().filter(|_| may_reroute).map(|job| job.arrived + self.patience);
        self.outbox.send(Parcel { destination, copy, errand: Errand { job, purpose }, deadline }, &mut self.tasks);
    }

    /// Sends a refused copy to wait in the work queue, as its original cannot be held much longer.
    pub fn reroute(&mut self, Parcel { destination, copy, errand, deadline }: Parcel) {
        let (Some(job), Some(_)) = (errand.job, deadline) else { return };
        let (copy, purpose) = match destination {
            Destination::DeadLetters | Destination::LastResort => {
                let pending = |headers: &mut Headers| _ = headers.set_count(header::PENDING, 1);
                let properties = copy::prepare(&copy.properties, self.link.publisher.frame_max(), pending);
                let (exchange, routing_key) = self.context.topology.route(Destination::Work, "");
                (Envelope { exchange, routing_key, properties, ..copy }, Purpose::HandBack)
            }
            Destination::Delay(_) => {
                let retries = copy.properties.count(header::RETRY_COUNT).unwrap_or_default();
                let count =
                    |headers: &mut Headers| stamp_first_failure(headers.set_count(header::RETRY_COUNT, retries));
                (self.unrun_copy(&job, Destination::Work, count), errand.purpose)
            }
            _ => return self.hand_back(job),
        };
        self.send(Destination::Work, copy, Some(job), purpose);
    }

    pub fn confirmed(&mut self, Errand { job, purpose }: Errand, proof: Confirmed) {
        let Some(job) = job else { return };
        match purpose {
            Purpose::Report(report) => self.run.observer.failed(&job.message, report.0, report.1),
            Purpose::HandBack => self.run.observer.summary.handed_back += 1,
            Purpose::SetAside => {
                self.run.observer.summary.isolated += 1;
                self.isolation.expect_suspects();
            }
            Purpose::Park(key) => return self.parked(&key, job, proof),
            Purpose::Routine => {}
        }
        self.conclude(job, Proof::Copied(proof));
    }

    /// The one place where a delivery is acked.
    pub fn conclude(&mut self, job: Job, _: Proof) {
        if let Some(record) = job.turn.as_ref().and_then(|key| self.record_owed(key)) {
            return self.send(Destination::Parked, record, Some(job), Purpose::Routine);
        }
        match job.ticket {
            Ticket::Work(receipt) => self.acks.window.settle(receipt),
            Ticket::Suspect(receipt) => self.ack_suspect(receipt),
            Ticket::Parked(position) => self.ack_parked(position),
        }
        if let Some((key, order)) = job.turn.zip(self.order.as_mut()) {
            order.lines.end_turn(&key);
        }
    }
}
