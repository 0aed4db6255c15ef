//! Sends messages back to the queues that they failed in.

use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::change::{Change, Fate, Work};
use super::kind::Kind;
use super::route::{Origin, Route, Routes, origin};
use super::trail::Trail;
use super::{ActionKind, Dlq, Entry, Error, Filter, Outcome, Phase, Plan, REPLAY_ID, names};
use crate::RetryPolicy;
use crate::topology::{Destination, Topology};

/// How to replay. The default is all at once, each message to the queue that it failed in.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Replay {
    /// At most this many messages a second.
    pub rate: Option<NonZeroU32>,
    /// Sends a few first, and the rest only if those go well.
    pub canary: Option<Canary>,
    /// Sends all to this queue, as is needed for messages that do not name theirs.
    pub to: Option<String>,
}

impl Replay {
    /// Sets the [`rate`](field@Self::rate).
    pub fn rate(self, rate: NonZeroU32) -> Self {
        Self { rate: Some(rate), ..self }
    }

    /// Sets the [`canary`](field@Self::canary).
    pub fn canary(self, count: NonZeroU32, watch: Duration) -> Self {
        Self { canary: Some(Canary { count, watch }), ..self }
    }

    /// Sets the queue to send all [`to`](field@Self::to).
    pub fn to(self, queue: impl Into<String>) -> Self {
        Self { to: Some(queue.into()), ..self }
    }
}

/// The first messages of a replay.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Canary {
    /// How many to send.
    pub count: NonZeroU32,
    /// How long to watch for them to come back. Allow for the consumer's retries.
    pub watch: Duration,
}

/// Why a change ended early: mostly, why a replay did not go on after its canary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Halt {
    /// This many are in the DLQ again.
    CameBack(u64),
    /// This work queue was never empty, so they may not have been tried.
    NotTaken(String),
    /// This delay queue grew, so they may have failed. Only the queues of the default delays are watched.
    Retrying(String),
    /// Another reader of the DLQ may hold some that came back.
    Hidden,
    /// It was told to stop. See [`Dlq::stop_on`].
    Stopped,
}

impl fmt::Display for Halt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CameBack(count) => write!(f, "{count} of the canaries came back"),
            Self::NotTaken(queue) => write!(f, "the canaries may still wait in {queue:?}; is its consumer running?"),
            Self::Retrying(queue) => write!(f, "{queue:?} grew, so the canaries may have failed and await a retry"),
            Self::Hidden => write!(f, "another reader of the DLQ may hold canaries that came back"),
            Self::Stopped => write!(f, "it was stopped"),
        }
    }
}

struct Replaying<'a> {
    dlq: &'a Dlq,
    to: Option<&'a String>,
    routes: Routes,
}

impl Replaying<'_> {
    /// The route for messages of this origin, or why they have none.
    async fn route(&mut self, origin: &Origin, parked: bool) -> Result<Result<&Route, String>, Error> {
        let elsewhere = self.to.filter(|to| Some(*to) != origin.0.as_ref()).map(|to| (Some(to.clone()), None));
        if elsewhere.is_some() && parked && self.routes.to(self.dlq, origin).await?.is_some() {
            return Ok(Err("are from an ordered queue that waits for them, and can go to no other".into()));
        }
        let target = elsewhere.as_ref().unwrap_or(origin);
        Ok(match (self.routes.to(self.dlq, target).await?, &target.0) {
            (_, None) => Err("do not name the queue that they failed in".into()),
            (None, Some(queue)) => Err(format!("would go to {queue:?}, which does not exist")),
            (_, Some(queue)) if *queue == self.dlq.name => Err("would go to the DLQ itself".into()),
            (Some(route), _) => Ok(route),
        })
    }

    /// The routes of all that is planned.
    async fn check(&mut self, plan: &Plan) -> Result<Vec<Route>, Error> {
        if let Some(queue) = self.to {
            self.dlq.refuse_waiting(queue).await?;
            if let Err(problem) = self.route(&(None, None), false).await? {
                return Err(Error::NoRoute(format!("the messages {problem}")));
            }
        }
        let mut routes = Vec::new();
        for (origin, count) in &plan.origins {
            let route = self.route(origin, plan.parked.contains_key(origin)).await?;
            routes.push(route.map_err(|problem| Error::NoRoute(format!("{count} of the messages {problem}")))?.clone());
        }
        Ok(routes)
    }
}

impl Work for Replaying<'_> {
    async fn decide(&mut self, entry: &Entry, trail: &mut Trail) -> Result<Fate, Error> {
        if entry.is_note() {
            return Ok(Fate::RemoveNote);
        }
        let frame_max = self.dlq.connection.frame_max();
        Ok(match self.route(&origin(entry), entry.parked_key.is_some()).await? {
            Ok(route) => {
                let signed = trail.may_sign(entry).await?;
                Fate::Move(route.carry(entry, entry.replayed(frame_max, signed, route.queue(), &trail.id.to_string())))
            }
            Err(problem) => Fate::Failed(format!("it is one of those that {problem}")),
        })
    }
}

impl Dlq {
    /// Sends each planned message to its own queue alone, with fresh attempts, and then removes it.
    ///
    /// If this is cut short nothing is lost, but up to 1,024 messages may be both sent and still here.
    pub async fn replay(&self, mut plan: Plan, replay: &Replay, why: &str) -> Result<Outcome, Error> {
        if replay.rate.is_some() || replay.canary.is_some() {
            plan = self.with_ids(plan).await?;
        }
        let total = plan.stats.view.selected;
        if total == 0 {
            return Ok(Outcome::default());
        }
        let kind = self.permit_look(&self.name).await?;
        let mut work = Replaying { dlq: self, to: replay.to.as_ref(), routes: Routes::default() };
        let routes = work.check(&plan).await?;
        let to = replay.to.as_ref().map(|queue| format!(" to={queue:?}")).unwrap_or_default();
        let trail = self.begin(ActionKind::Replay, &(plan.filter.describe() + &to), why).await?;
        let id = trail.id.to_string();
        let mut change = Change::new(self, (&self.name, kind), plan, trail);
        change.rate = replay.rate;
        let send = async {
            if let Some(canary) = replay.canary.filter(|canary| u64::from(canary.count.get()) < total) {
                let waiting = self.waiting(&routes).await?;
                change.run(&mut work, canary.count.get().into()).await?;
                if let Some(halt) = self.watch(&id, canary.watch, kind, &routes, waiting).await? {
                    return Ok(Some(halt));
                }
            }
            change.run(&mut work, u64::MAX).await.map(|()| None)
        };
        let result = send.await;
        change.end(result).await
    }

    /// Checks, with no change, that each planned message has a queue to go to. [`replay`](Self::replay) does so too.
    pub async fn check_routes(&self, plan: &Plan, replay: &Replay) -> Result<(), Error> {
        Replaying { dlq: self, to: replay.to.as_ref(), routes: Routes::default() }.check(plan).await.map(drop)
    }

    /// The depth of each delay queue behind these routes.
    async fn waiting(&self, routes: &[Route]) -> Result<Vec<(String, u32)>, Error> {
        let mut depths = Vec::new();
        for route in routes {
            let Some(prefix) = names::prefix_of_exchange(route.exchange.as_str()) else { continue };
            for delay in RetryPolicy::default().queues() {
                let queue = Topology::new(prefix).queue_of(Destination::Delay(delay));
                if let Ok(Some(state)) = self.state(&queue).await {
                    depths.push((queue, state.ready));
                }
            }
        }
        Ok(depths)
    }

    /// Waits for the canaries to come back, holding nothing.
    async fn watch(
        &self,
        replay: &str,
        time: Duration,
        kind: Kind,
        routes: &[Route],
        waiting: Vec<(String, u32)>,
    ) -> Result<Option<Halt>, Error> {
        let ours = Filter::default().header(REPLAY_ID, Some(replay));
        let mut backlogs: Vec<_> = routes.iter().map(Route::queue).collect();
        // Where a look may cost a delivery, there is only the one at the end.
        let harmless = kind != Kind::Unknown;
        // That no canary is in the DLQ is no mistake in a filter.
        let dlq = self.clone().on_unmatched(|_| {});
        let (start, mut seen) = (Instant::now(), None);
        loop {
            sleep(time.saturating_sub(start.elapsed()).min(Duration::from_millis(500))).await;
            if self.stop.is_cancelled() {
                return Ok(Some(Halt::Stopped));
            }
            let over = start.elapsed() >= time;
            self.report(Phase::Watching, start.elapsed().as_secs(), time.as_secs());
            let mut halt = None;
            for queue in std::mem::take(&mut backlogs) {
                if self.depth(queue).await? > 0 {
                    halt = Some(Halt::NotTaken(queue.into()));
                    backlogs.push(queue);
                }
            }
            for (queue, before) in waiting.iter().filter(|_| over) {
                if self.depth(queue).await? > u64::from(*before) {
                    halt = Some(Halt::Retrying(queue.clone()));
                }
            }
            if over || (harmless && seen != Some(self.depth(&self.name).await?)) {
                let view = dlq.browse(&ours, drop).await?;
                if view.selected > 0 {
                    return Ok(Some(Halt::CameBack(view.selected)));
                }
                seen = Some(view.seen);
                halt = halt.or((!view.complete).then_some(Halt::Hidden));
            }
            if over {
                return Ok(halt);
            }
        }
    }
}
