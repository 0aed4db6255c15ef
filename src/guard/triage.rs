//! Sees whether a delivery may run, and sends it elsewhere if not.

use std::time::Duration;

use super::job::{Job, Ticket};
use super::session::Session;
use super::settle::Proof;
use crate::broker::{Delivery, Envelope};
use crate::header::{self, Lookup};
use crate::policy::Counters;
use crate::topology::{DeadLetters, Destination};
use crate::{Cause, Failure, Message, repair};

impl Session<'_> {
    /// Takes in a delivery of the work queue.
    pub fn receive(&mut self, Delivery { receipt, redelivered, envelope }: Delivery) {
        self.acks.unacked += 1;
        let mut counters = Counters::read(&envelope.properties, redelivered, &self.context.topology.queue);
        // A first redelivery is most likely innocent. A classic queue has no count, so there any may be a second.
        let suspect = redelivered && envelope.properties.count(header::DELIVERY_COUNT) != Some(1);
        if redelivered {
            self.isolation.redelivered_at = self.now;
        }
        if self.order.is_some() {
            // An ordered guard cannot hand back at shutdown, so a deploy redelivers, and must cost no attempt.
            counters.deliveries = 0;
        }
        // On a classic queue, a count of 1 from an earlier life would make each redelivery look like the first.
        let stale_count = !redelivered && envelope.properties.count(header::DELIVERY_COUNT) == Some(1);
        let job = Job { suspect, ..self.job(envelope, counters, Ticket::Work(receipt)) };
        if self.order.is_some() {
            self.line_up(Job { suspect: suspect || stale_count, ..job });
        } else if let Some(job) = self.triage(job) {
            if stale_count { self.hand_back(job) } else { self.ready.push_back(job) }
        }
    }

    pub fn job(&self, envelope: Envelope, counters: Counters, ticket: Ticket) -> Job {
        let message = Message::new(envelope, counters, Some(self.context.messages.clone()));
        Job { message, ticket, arrived: self.now, suspect: false, turn: None }
    }

    /// Returns the job if its handler is to run.
    pub fn triage(&mut self, job: Job) -> Option<Job> {
        let message = &job.message;
        let (size, limit) = (message.body().len(), message.max_body_size());
        let own = |name| message.counters().own.then(|| message.properties().count(name)).flatten();
        if job.is_note() {
            self.conclude(job, Proof::Note);
        } else if self.came_back_from_dlx(message) {
            let (queue, to) = (&self.context.topology.queue, self.context.topology.describe(Destination::DeadLetters));
            let instead = self.context.topology.describe(Destination::LastResort);
            tracing::error!(queue, "{to} leads back to the work queue, in a loop; this message goes to {instead}");
            self.forward_condemned(job, Destination::LastResort);
        } else if own(header::PENDING).is_some() {
            self.forward_condemned(job, Destination::DeadLetters);
        } else if let Some(flaw) = message.header(repair::REPAIRED) {
            let failure = Failure::new(Cause::Undecodable, "Undecodable", format_args!("{flaw}"));
            self.give_up(job, failure);
        } else if size > limit {
            let failure = Failure::new(
                Cause::TooLarge,
                "TooLarge",
                format_args!("the body has {size} bytes, over the limit of {limit}"),
            );
            self.give_up(job, failure);
        } else if let Some(millis) = own(header::WAIT_MS) {
            self.delay(job, Duration::from_millis(millis), None);
        } else if job.suspect {
            // Nothing may start, and perhaps crash, until this one is moved.
            self.isolation.expect_suspects();
            self.set_aside(job);
        } else {
            return Some(job);
        }
        None
    }

    /// Whether a quarantined copy has returned from the user's DLX, at once or through a queue with a TTL.
    fn came_back_from_dlx(&self, message: &Message) -> bool {
        let DeadLetters::Exchange { name, routing_key } = &self.context.topology.dead_letters else { return false };
        let sent_there =
            |exchange: &str, key: &str| exchange == name && routing_key.as_ref().is_none_or(|ours| ours == key);
        let died_there = |death: &lapin::types::FieldTable| {
            let keys =
                death.value("routing-keys").and_then(|keys| keys.as_array()?.as_slice().first()?.as_long_string());
            death.text("exchange").zip(keys).is_some_and(|(exchange, key)| sent_there(exchange, &key.to_string()))
        };
        let Envelope { exchange, routing_key: key, properties, .. } = message.envelope();
        message.own_header(header::ID).is_some()
            && (sent_there(exchange.as_str(), key.as_str()) || properties.tables(header::DEATH).any(died_there))
    }
}
