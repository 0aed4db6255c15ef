//! Removes messages for good, and frees the keys that waited for them.

use super::change::{Change, Fate, Work};
use super::route::{Route, Routes, origin};
use super::trail::Trail;
use super::{ActionKind, Dlq, Entry, Error, Outcome, Plan, Uuid, names};
use crate::broker::Envelope;
use crate::note;

struct Discard<'a> {
    dlq: &'a Dlq,
    routes: Routes,
}

impl Work for Discard<'_> {
    /// Nothing is copied but notes, which do no harm twice.
    const BATCH: usize = crate::broker::MAX_IN_FLIGHT / 2;

    async fn decide(&mut self, entry: &Entry, _: &mut Trail) -> Result<Fate, Error> {
        let Some(key) = &entry.parked_key else { return Ok(Fate::Remove) };
        Ok(match self.routes.to(self.dlq, &origin(entry)).await? {
            Some(route) => Fate::Release(release(route, key, entry.order_token().as_deref(), entry.id)),
            // No key waits in a queue that is gone.
            None => Fate::Remove,
        })
    }
}

/// The note that tells an ordered queue's guard to stop waiting for a message.
fn release(route: &Route, key: &str, token: Option<&str>, id: Uuid) -> Envelope {
    let properties = note::release_note(route.queue(), key, token, &id.to_string());
    Envelope { exchange: route.exchange.clone(), routing_key: route.queue().into(), properties, ..Envelope::default() }
}

impl Dlq {
    /// Removes the planned messages for good. A key that waited for one of them goes on without it.
    pub async fn discard(&self, plan: Plan, why: &str) -> Result<Outcome, Error> {
        if plan.stats.view.selected == 0 {
            return Ok(Outcome::default());
        }
        let kind = self.permit_look(&self.name).await?;
        let mut work = Discard { dlq: self, routes: Routes::default() };
        for origin in plan.parked.keys() {
            work.routes.to(self, origin).await?;
        }
        let trail = self.begin(ActionKind::Discard, &plan.filter.describe(), why).await?;
        Change::new(self, (&self.name, kind), plan, trail).complete(&mut work).await
    }

    /// Lets a key of the ordered `queue` go on when the message that it waits for is gone, as after a purge.
    pub async fn release(&self, queue: &str, key: &str, why: &str) -> Result<(), Error> {
        if key.len() > self.connection.frame_max() / 2 {
            return Err(crate::Error::Setting("the key is too long for a header".into()).into());
        }
        self.refuse_as_work_queue(queue).await?;
        let origin = (Some(queue.into()), names::prefix_of_dlq(&self.name).map(names::exchange));
        let mut routes = Routes::default();
        // Any other consumer would take the note for a message.
        let route = routes.to(self, &origin).await?.filter(|route| !route.exchange.is_empty());
        let route = route.ok_or_else(|| Error::NoRoute(format!("there is no guarded queue {queue:?}")))?;
        let trail = self.begin(ActionKind::Release, &format!("queue={queue:?} key={key:?}"), why).await?;
        let sent = trail.publish(&[release(route, key, None, trail.id)]).await;
        trail.end(Outcome::default(), sent.map(|()| None)).await.map(drop)
    }
}
