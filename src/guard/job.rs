//! A message in the guard's hands, and what its headers say of its past.

use std::sync::Arc;

use tokio::time::Instant;
use uuid::Uuid;

use super::settings::Context;
use super::strikes::{SUSPECT, State, Strikes};
use crate::broker::{Envelope, Receipt};
use crate::header::{self, Lookup};
use crate::policy::Counters;
use crate::{Message, copy};

/// An ordering key.
pub(super) type Key = Arc<str>;

#[derive(Debug)]
pub(super) struct Job {
    pub message: Message,
    pub source: Source,
    pub arrived: Instant,
    pub strikes: Strikes,
    /// When its `expiration` runs out, in Unix milliseconds.
    pub expires_at: Option<u64>,
    /// Set while it is this message's turn in an ordered key.
    pub turn: Option<Key>,
    /// No handler starts until this delivery is acked.
    pub moving: bool,
}

/// Where a job came from, and so how it is acked.
#[derive(Debug)]
pub(super) enum Source {
    Work(Receipt),
    Suspects(Receipt),
    /// Its position among the parked messages.
    Parked(u64),
}

/// Makes jobs of deliveries.
pub(super) struct Intake<'a> {
    pub context: &'a Context,
    /// The `user_id` of the guard's own copies.
    pub signer: Option<&'a str>,
    pub now: Instant,
}

impl Intake<'_> {
    pub fn job(&self, mut envelope: Envelope, redelivered: bool, source: Source) -> Job {
        let topology = &self.context.topology;
        let mut counters = Counters::read(&envelope.properties, redelivered, &topology.queue);
        let strikes = match source {
            Source::Work(_) => Strikes::of_work(&envelope.properties, redelivered, topology.ordered),
            Source::Suspects(_) => Strikes::of_suspect(&envelope.properties, redelivered),
            Source::Parked(_) => Strikes::default(),
        };
        counters.deliveries = match strikes.state {
            // The runs that it lost as a suspect. It does not run on this delivery.
            State::LastChanceLost => strikes.count - SUSPECT - 1,
            // An ordered guard cannot hand back at shutdown, so a deploy redelivers, and must cost no attempt.
            _ if topology.ordered || !matches!(source, Source::Work(_)) => 0,
            _ => counters.deliveries,
        };
        let mut expires_at = None;
        if counters.own {
            expires_at = envelope.properties.count(header::EXPIRES_AT);
            envelope.properties = copy::restore(envelope.properties, self.signer);
        }
        // AMQP does not tell how long it has been in the queue, so the time counts from now.
        let expires_at = expires_at.or_else(|| {
            let millis: u64 = envelope.properties.expiration().as_ref()?.as_str().parse().ok()?;
            Some(self.context.process.unix_millis().saturating_add(millis))
        });
        let message = Message::new(envelope, counters, Some(self.context.messages.clone()));
        Job { message, source, arrived: self.now, strikes, expires_at, turn: None, moving: false }
    }
}

impl Job {
    /// A number that the guard of this queue wrote.
    pub fn own_count(&self, name: &str) -> Option<u64> {
        self.message.counters().own.then(|| self.message.properties().count(name)).flatten()
    }

    /// Whether it is one of [`crate::note`]. A marker gets here only if it expired, and someone moved it back.
    pub fn is_note(&self) -> bool {
        self.message.counters().own && self.message.body().is_empty() && (self.is_release() || self.is_marker())
    }

    fn is_release(&self) -> bool {
        self.message.properties().value(header::ORDER_RELEASE).is_some()
    }

    fn is_marker(&self) -> bool {
        let has = |name| self.message.properties().value(name).is_some();
        has(header::ORDER_KEY) && !has(header::ORIGINAL_EXCHANGE) && !self.is_release()
    }

    /// The key and token of a message that an ordered key may be waiting for. A parked message that the broker
    /// dead-lettered has its position as its token.
    pub fn claim(&self) -> Option<(&str, Option<u64>)> {
        let key = self.message.own_header(header::ORDER_KEY).filter(|_| !self.is_marker())?;
        let position = || self.own_count(header::ORDER_POSITION).filter(|_| matches!(self.source, Source::Work(_)));
        let token = self.own_count(header::ORDER_TOKEN).or_else(position);
        (token.is_some() || self.is_note()).then_some((key, token))
    }

    pub fn is_suspect(&self) -> bool {
        matches!(self.source, Source::Suspects(_))
    }

    pub fn suspect_id(&self) -> Option<Uuid> {
        self.message.own_header(header::SUSPECT_ID)?.parse().ok()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use lapin::BasicProperties;

    use super::*;
    use crate::support::{table, text};

    /// A first delivery from the queue "q", with these headers written by its guard.
    pub fn job(body: &str, headers: &[(&str, &str)], arrived: Instant) -> Job {
        let origin = [(header::ORIGINAL_QUEUE, "q"), (header::ORIGINAL_EXCHANGE, "")];
        let headers = table(origin.iter().chain(headers).map(|(name, value)| (*name, text(value))));
        let properties = BasicProperties::default().with_headers(headers);
        let counters = Counters::read(&properties, false, "q");
        let envelope = Envelope { properties, body: body.to_owned().into(), ..Envelope::default() };
        let (message, source) = (Message::new(envelope, counters, None), Source::Work(Receipt(1)));
        Job { message, source, arrived, strikes: Strikes::default(), expires_at: None, turn: None, moving: false }
    }

    pub fn bodies<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> String {
        jobs.into_iter().map(|job| str::from_utf8(job.message.body()).unwrap()).collect()
    }
}
