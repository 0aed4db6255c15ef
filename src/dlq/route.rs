//! The ways into a work queue and into a DLQ.

use std::collections::HashMap;

use lapin::BasicProperties;
use lapin::types::ShortString;

use super::kind::Kind;
use super::{Dlq, Entry, Error, names};
use crate::broker::Envelope;
use crate::topology;

/// The queue that a message failed in, and its guard's exchange if that has an unusual name.
pub(super) type Origin = (Option<String>, Option<String>);

pub(super) fn origin(entry: &Entry) -> Origin {
    (entry.queue.clone(), entry.guard_exchange().map(Into::into))
}

/// A route that reaches one queue and no other.
#[derive(Clone)]
pub(super) struct Route {
    pub exchange: ShortString,
    /// `None` if the exchange takes any key, so that a message can keep its own.
    pub key: Option<ShortString>,
}

impl Route {
    pub fn carry(&self, entry: &Entry, properties: BasicProperties) -> Envelope {
        let kept = || ShortString::truncated(entry.envelope.routing_key.as_str().replace('\0', "\u{fffd}"));
        let (exchange, routing_key) = (self.exchange.clone(), self.key.clone().unwrap_or_else(kept));
        Envelope { exchange, routing_key, properties, body: entry.envelope.body.clone() }
    }

    /// The work queue that it leads to.
    pub fn queue(&self) -> &str {
        self.key.as_ref().map_or("", ShortString::as_str)
    }
}

/// The routes to work queues, each looked up once.
#[derive(Default)]
pub(super) struct Routes(HashMap<Origin, Option<Route>>);

impl Routes {
    /// The route to a work queue, or `None` if there is no such queue.
    pub async fn to(&mut self, dlq: &Dlq, origin: &Origin) -> Result<Option<&Route>, Error> {
        if !self.0.contains_key(origin) {
            self.0.insert(origin.clone(), dlq.route_to(origin).await?);
        }
        Ok(self.0[origin].as_ref())
    }
}

impl Dlq {
    /// Without a guard, the route is the default exchange.
    async fn route_to(&self, (queue, exchange): &Origin) -> Result<Option<Route>, Error> {
        let Some(queue) = queue.as_deref().filter(|queue| super::check_name(queue).is_ok()) else { return Ok(None) };
        if self.state(queue).await?.is_none() {
            return Ok(None);
        }
        // A header must not send a copy to an exchange that others subscribe to.
        let named = exchange.clone().filter(|name| names::prefix_of_exchange(name).is_some());
        let guards = named.unwrap_or_else(|| names::exchange(queue));
        let exchange = if self.has_exchange(&guards).await? { guards.into() } else { ShortString::default() };
        Ok(Some(Route { exchange, key: Some(queue.into()) }))
    }

    /// The route into this queue. The DLX would also reach whatever else is bound to it.
    pub(super) async fn inlet(&self, kind: Kind) -> Result<Route, Error> {
        if kind != Kind::Guards {
            return Ok(Route { exchange: ShortString::default(), key: Some(self.name.as_str().into()) });
        }
        self.provide(&topology::inlet_objects(&self.name)).await?;
        Ok(Route { exchange: ShortString::truncated(topology::inlet(&self.name)), key: None })
    }
}
