//! Has copies confirmed, and holds on to those that the broker refuses.

use std::borrow::Borrow;
use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::run::Context;
use super::session::News;
use super::settle::Errand;
use crate::broker::{Channel, Connection, Envelope, Flight, MAX_IN_FLIGHT, Refusal};
use crate::policy::Backoff;
use crate::topology::Destination;

/// A confirm that takes this long is reported. The broker may be under an alarm.
const SLOW_CONFIRM: Duration = Duration::from_secs(5);
/// Without an alarm, a confirm that takes this long will not come.
const LOST_CONFIRM: Duration = Duration::from_secs(60);

/// How often an ending session sends a refused copy, with no pause, before it gives up.
const LAST_TRIES: usize = 3;

/// A copy, and what is to follow its confirm.
pub(super) struct Parcel {
    pub destination: Destination,
    pub copy: Envelope,
    pub errand: Errand,
    /// If it is still refused at this time, it comes back as [`News::Refused`].
    pub deadline: Option<Instant>,
}

impl Borrow<Envelope> for Parcel {
    fn borrow(&self) -> &Envelope {
        &self.copy
    }
}

type Inbox = mpsc::UnboundedReceiver<Parcel>;

/// Each destination has its own lane, so that a broken one holds up no other.
pub(super) struct Outbox {
    template: Lane,
    lanes: HashMap<Destination, mpsc::UnboundedSender<Parcel>>,
    /// Parcels that are neither confirmed nor given up.
    pub load: usize,
}

impl Outbox {
    pub fn new(
        context: Arc<Context>,
        connection: Arc<dyn Connection>,
        news: mpsc::UnboundedSender<News>,
        ending: CancellationToken,
    ) -> Self {
        let template = Lane { context, connection, news, ending, destination: Destination::Work, channel: None };
        Self { template, lanes: HashMap::new(), load: 0 }
    }

    pub fn send(&mut self, parcel: Parcel, tasks: &mut JoinSet<()>) {
        self.load += 1;
        let lane = self.lanes.entry(parcel.destination).or_insert_with(|| {
            let (lane, inbox) = mpsc::unbounded_channel();
            tasks.spawn(Lane { destination: parcel.destination, ..self.template.clone() }.run(inbox));
            lane
        });
        let _session_over = lane.send(parcel);
    }
}

#[derive(Clone)]
struct Lane {
    context: Arc<Context>,
    connection: Arc<dyn Connection>,
    news: mpsc::UnboundedSender<News>,
    /// Once the session is ending, a refused copy is not held for long.
    ending: CancellationToken,
    destination: Destination,
    channel: Option<Arc<dyn Channel>>,
}

/// Shows in the metrics for as long as it lives.
struct Stall(Arc<Context>);

impl Stall {
    fn new(context: &Arc<Context>) -> Self {
        context.meters.stalled(1.0);
        Self(context.clone())
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.meters.stalled(-1.0);
    }
}

impl Lane {
    async fn run(mut self, mut inbox: Inbox) {
        // A gap among the parked messages would break their order, so there nothing passes a refused one.
        let strict = self.destination == Destination::Parked;
        let mut held: VecDeque<Parcel> = VecDeque::new();
        let mut stall: Option<(Stall, Backoff, Instant)> = None;
        let mut last_tries = LAST_TRIES;
        if self.destination == Destination::LastResort {
            self.declare().await;
        }
        loop {
            let mut batch = Vec::new();
            let retry_at = stall.as_ref().map(|(_, _, at)| *at);
            let refusal = tokio::select! {
                1.. = inbox.recv_many(&mut batch, MAX_IN_FLIGHT) => {
                    if strict && !held.is_empty() {
                        held.extend(batch);
                        continue;
                    }
                    self.publish(batch, Some(&mut inbox), &mut held).await.filter(|_| stall.is_none())
                }
                Some(_) = async { Some(self.ending.run_until_cancelled(sleep_until(retry_at?)).await) } => {
                    self.retry(&mut held).await
                }
                else => return,
            };

            let now = Instant::now();
            last_tries -= usize::from(self.ending.is_cancelled() && last_tries > 0 && !held.is_empty());
            let ending = last_tries == 0;
            for parcel in std::mem::take(&mut held) {
                if ending || parcel.deadline.is_some_and(|deadline| deadline <= now) {
                    let _session_over = self.news.send(News::Refused(parcel.into()));
                } else {
                    held.push_back(parcel);
                }
            }
            if ending && strict {
                // What follows must not be published either.
                while let Some(parcel) = inbox.recv().await {
                    let _session_over = self.news.send(News::Refused(parcel.into()));
                }
            }
            if held.is_empty() {
                stall = None;
            } else if let Some(refusal) = refusal {
                let (_, backoff, at) =
                    stall.get_or_insert_with(|| (Stall::new(&self.context), Backoff::default(), now));
                *at = now + backoff.next(fastrand::f64());
                let topology = &self.context.topology;
                let (queue, to) = (&topology.queue, topology.describe(self.destination));
                tracing::error!(
                    queue,
                    held = held.len(),
                    "a copy for {to} was not stored, and will be sent again: {refusal}"
                );
            }
        }
    }

    /// Declares again, and tries one copy before the rest, so that a lasting fault makes no duplicates.
    async fn retry(&mut self, held: &mut VecDeque<Parcel>) -> Option<Refusal> {
        self.declare().await;
        let mut rest = held.split_off(1);
        let refusal = self.publish(held.drain(..).collect(), None, held).await;
        if refusal.is_none() {
            return self.publish(rest.into(), None, held).await;
        }
        // The fault may be this copy's own, so another goes first next time.
        if self.destination != Destination::Parked {
            std::mem::swap(held, &mut rest);
        }
        held.append(&mut rest);
        refusal
    }

    /// Reports the confirmed parcels, and adds the others to `held`. While none is held, it also sends what `more`
    /// brings, so that the broker always has work.
    async fn publish(
        &mut self,
        mut batch: Vec<Parcel>,
        mut more: Option<&mut Inbox>,
        held: &mut VecDeque<Parcel>,
    ) -> Option<Refusal> {
        let channel = match self.channel().await {
            Ok(channel) => channel,
            Err(error) => {
                held.extend(batch);
                return Some(Refusal::Lost(error));
            }
        };
        let mut flight = Flight::new(&*channel);
        let (mut oldest, mut refusal) = (Some(Instant::now()), None);
        while let Some(since) = oldest {
            more = more.filter(|_| held.is_empty());
            let landing = async {
                loop {
                    flight.send(batch.drain(..)).await;
                    let room = flight.room();
                    tokio::select! {
                        biased;
                        landed = flight.land() => break landed,
                        Some(1..) = async { Some(more.as_mut()?.recv_many(&mut batch, room).await) } => {}
                    }
                }
            };
            let landed = self.watch(since, landing).await.unwrap_or_else(|| {
                self.channel = None;
                flight.give_up()
            });
            let mut confirmed = Vec::with_capacity(landed.len());
            for (parcel, verdict) in landed {
                match verdict {
                    Ok(proof) if refusal.is_none() || self.destination != Destination::Parked => {
                        confirmed.push((parcel.errand, proof));
                    }
                    verdict => {
                        refusal = refusal.or(verdict.err());
                        held.push_back(parcel);
                    }
                }
            }
            let _session_over = self.news.send(News::Confirmed(confirmed));
            oldest = flight.since();
        }
        refusal
    }

    /// Waits for the confirm of a copy sent at `since`, unless it is lost.
    async fn watch<T>(&self, since: Instant, confirm: impl Future<Output = T>) -> Option<T> {
        let mut confirm = pin!(confirm);
        let (mut stall, mut excused_at) = (None, Instant::now());
        loop {
            if let Ok(landed) = timeout(SLOW_CONFIRM, &mut confirm).await {
                self.context.meters.confirm_time(since.elapsed());
                return Some(landed);
            }
            stall.get_or_insert_with(|| {
                let topology = &self.context.topology;
                let (queue, to) = (&topology.queue, topology.describe(self.destination));
                tracing::error!(queue, "copies for {to} are not being confirmed; the broker may be under an alarm");
                Stall::new(&self.context)
            });
            if self.connection.is_blocked() {
                // Sending them again would only make duplicates.
                excused_at = Instant::now();
            } else if excused_at.elapsed() >= LOST_CONFIRM {
                return None;
            }
        }
    }

    async fn channel(&mut self) -> lapin::Result<Arc<dyn Channel>> {
        let opened = self.connection.reuse(self.channel.take()).await.inspect_err(|error| {
            if !self.connection.is_open() {
                let _session_over = self.news.send(News::Broken(error.clone().into()));
            }
        });
        Ok(self.channel.insert(opened?).clone())
    }

    async fn declare(&mut self) {
        let Ok(channel) = self.channel().await else { return };
        let topology = &self.context.topology;
        if let Err(error) = topology.provide(&*channel, &topology.objects_for(self.destination)).await {
            tracing::error!(
                queue = topology.queue,
                error = &error as &dyn std::error::Error,
                "cannot mend the topology"
            );
        }
    }
}
