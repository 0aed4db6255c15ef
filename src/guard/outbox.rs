//! Has copies confirmed, and holds on to those that the broker refuses.

use std::borrow::Borrow;
use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use lapin::types::ShortString;
use tokio::sync::mpsc;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::settings::Context;
use crate::Error;
use crate::broker::{Channel, Confirmed, Connection, Envelope, Flight, MAX_IN_FLIGHT, Refusal, authenticated_user};
use crate::policy::Backoff;
use crate::topology::Destination;

/// A confirm that takes this long is reported. The broker may be under an alarm.
const SLOW_CONFIRM: Duration = Duration::from_secs(5);
/// Without an alarm, a confirm that takes this long will not come.
const LOST_CONFIRM: Duration = Duration::from_secs(60);
/// How often an ending session sends a refused copy, with no pause, before it gives up.
const LAST_TRIES: usize = 3;
/// The most memory for copies that are too large for the broker, beyond the prefetch.
const TOO_LARGE_BYTES: usize = 256 << 20;

pub(super) struct PendingCopy<T> {
    pub destination: Destination,
    pub copy: Envelope,
    pub on_confirm: T,
    /// If it is still refused at this time, it comes back as [`Report::Refused`].
    pub deadline: Option<Instant>,
}

impl<T> Borrow<Envelope> for PendingCopy<T> {
    fn borrow(&self) -> &Envelope {
        &self.copy
    }
}

pub(super) enum Report<T> {
    Confirmed(Vec<(PendingCopy<T>, Confirmed)>),
    Refused(Box<PendingCopy<T>>),
    /// Why a destination takes no copies, or `None` once it does again.
    Stalled(Destination, Option<Stall>),
    /// These queues were missing, and are declared again.
    Lost(Vec<String>),
    /// The broker knows the guard's user by this name.
    User(String),
    Broken(Error),
}

pub(super) struct Stall {
    pub reason: String,
    /// The held copies that are over the broker's size limit, and their bytes.
    pub too_large: (usize, usize),
}

type Inbox<T> = mpsc::UnboundedReceiver<PendingCopy<T>>;

/// Each destination has a publisher of its own, so that a broken one holds up no other.
pub(super) struct Outbox<T> {
    context: Arc<Context>,
    connection: Arc<dyn Connection>,
    reports: mpsc::UnboundedSender<Report<T>>,
    ending: CancellationToken,
    publishers: HashMap<Destination, mpsc::UnboundedSender<PendingCopy<T>>>,
    tasks: JoinSet<()>,
    stalls: HashMap<Destination, (usize, usize)>,
    load: usize,
}

impl<T: Send + Sync + 'static> Outbox<T> {
    pub fn new(context: Arc<Context>, connection: Arc<dyn Connection>) -> (Self, mpsc::UnboundedReceiver<Report<T>>) {
        let (reports, receiver) = mpsc::unbounded_channel();
        let (ending, publishers, tasks, stalls) = Default::default();
        (Self { context, connection, reports, ending, publishers, tasks, stalls, load: 0 }, receiver)
    }

    pub fn send(&mut self, pending: PendingCopy<T>) {
        self.load += 1;
        let publisher = self.publishers.entry(pending.destination).or_insert_with(|| {
            let (sender, inbox) = mpsc::unbounded_channel();
            let publisher = Publisher {
                context: self.context.clone(),
                connection: self.connection.clone(),
                reports: self.reports.clone(),
                ending: self.ending.clone(),
                destination: pending.destination,
                channel: None,
                held: VecDeque::new(),
                size_limit: usize::MAX,
            };
            self.tasks.spawn(publisher.run(inbox));
            sender
        });
        let _session_over = publisher.send(pending);
    }

    pub fn count(&mut self, report: &Report<T>) {
        match report {
            Report::Confirmed(copies) => self.load -= copies.len(),
            Report::Refused(_) => self.load -= 1,
            Report::Stalled(destination, Some(stall)) => _ = self.stalls.insert(*destination, stall.too_large),
            Report::Stalled(destination, None) => _ = self.stalls.remove(destination),
            _ => {}
        }
    }

    /// The copies that are neither confirmed nor given up.
    pub fn load(&self) -> usize {
        self.load
    }

    /// The destinations that refuse copies, or do not confirm them.
    pub fn stalled(&self) -> usize {
        self.stalls.len()
    }

    /// Whether copies that are over the broker's size limit leave under half a `prefetch` to so many `consumers`,
    /// and there is memory for more.
    pub fn is_crowded(&self, prefetch: u16, consumers: usize) -> bool {
        let (count, bytes) = self.stalls.values().fold((0, 0), |sum, stall| (sum.0 + stall.0, sum.1 + stall.1));
        prefetch > 0 && count * 2 >= usize::from(prefetch) * (2 * consumers - 1) && bytes < TOO_LARGE_BYTES
    }

    /// Why one of its tasks has ended, which none should.
    pub fn failure(&mut self) -> Option<JoinError> {
        self.tasks.try_join_next()?.err()
    }

    /// From now on, a refused copy is not held for long.
    pub fn end(&self) {
        self.ending.cancel();
    }
}

struct Publisher<T> {
    context: Arc<Context>,
    connection: Arc<dyn Connection>,
    reports: mpsc::UnboundedSender<Report<T>>,
    ending: CancellationToken,
    destination: Destination,
    channel: Option<Arc<dyn Channel>>,
    held: VecDeque<PendingCopy<T>>,
    /// The broker's `max_message_size`, once it has refused a body. Sending another would close the channel under the
    /// copies that fit.
    size_limit: usize,
}

impl<T: Send + Sync + 'static> Publisher<T> {
    async fn run(mut self, mut inbox: Inbox<T>) {
        let mut stall: Option<(Backoff, Instant, Refusal)> = None;
        let mut last_tries = LAST_TRIES;
        if !self.context.topology.declares(self.destination) {
            self.declare().await;
        }
        loop {
            let (mut batch, held) = (Vec::new(), self.held.len());
            let retry_at = stall.as_ref().map(|(_, at, _)| *at);
            let refusal = tokio::select! {
                biased;
                Some(_) = async { Some(self.ending.run_until_cancelled(sleep_until(retry_at?)).await) } => {
                    self.retry().await
                }
                1.. = inbox.recv_many(&mut batch, MAX_IN_FLIGHT) => {
                    self.hold_too_large(&mut batch);
                    self.publish(batch, Some(&mut inbox)).await.filter(|_| stall.is_none())
                }
                else => return,
            };

            let now = Instant::now();
            last_tries -= usize::from(self.ending.is_cancelled() && last_tries > 0 && !self.held.is_empty());
            for pending in std::mem::take(&mut self.held) {
                if last_tries == 0 || pending.deadline.is_some_and(|deadline| deadline <= now) {
                    self.report(Report::Refused(pending.into()));
                } else {
                    self.held.push_back(pending);
                }
            }
            if self.held.is_empty() {
                self.size_limit = usize::MAX;
                if stall.take().is_some() {
                    self.report(Report::Stalled(self.destination, None));
                }
            } else if let Some(refusal) = refusal {
                let mut backoff = stall.take().map(|(backoff, ..)| backoff).unwrap_or_default();
                let retry_at = now + backoff.next(self.context.process.random());
                let reason = self.report_refusal(&refusal);
                tracing::error!(queue = self.context.topology.queue, held = self.held.len(), "{reason}");
                stall = Some((backoff, retry_at, refusal));
            } else if let Some((.., refusal)) = stall.as_ref().filter(|_| self.held.len() != held) {
                self.report_refusal(refusal);
            }
        }
    }

    /// Declares again, and tries one copy before the rest, so that a lasting fault makes no duplicates.
    async fn retry(&mut self) -> Option<Refusal> {
        self.declare().await;
        let mut rest = Vec::from(std::mem::take(&mut self.held));
        let first = rest.remove(rest.iter().position(|pending| self.fits(pending)).unwrap_or(0));
        if !self.fits(&first) {
            // The limit may have been raised.
            self.size_limit = usize::MAX;
        }
        let refusal = self.publish(vec![first], None).await;
        if refusal.is_some() {
            // The fault may be this copy's own, so another goes first next time.
            rest.extend(self.held.drain(..));
            self.held = rest.into();
            return refusal;
        }
        self.hold_too_large(&mut rest);
        let too_large = (!self.held.is_empty()).then_some(Refusal::TooLarge(self.size_limit));
        self.publish(rest, None).await.or(too_large)
    }

    fn fits(&self, pending: &PendingCopy<T>) -> bool {
        pending.copy.body.len() <= self.size_limit
    }

    fn hold_too_large(&mut self, batch: &mut Vec<PendingCopy<T>>) {
        let limit = self.size_limit;
        self.held.extend(batch.extract_if(.., |pending| pending.copy.body.len() > limit));
    }

    /// Reports the confirmed copies, and holds the others. While none is held, it also sends what `more` brings, so
    /// that the broker always has work.
    async fn publish(&mut self, mut batch: Vec<PendingCopy<T>>, mut more: Option<&mut Inbox<T>>) -> Option<Refusal> {
        let channel = match self.channel().await {
            Ok(channel) => channel,
            Err(error) => {
                self.held.extend(batch);
                return Some(Refusal::Lost(error));
            }
        };
        let mut flight = Flight::new(&*channel);
        let (mut oldest, mut refusal) = ((!batch.is_empty()).then(Instant::now), None);
        while let Some(since) = oldest {
            more = more.filter(|_| self.held.is_empty());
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
            for (pending, verdict) in landed {
                match verdict {
                    Ok(proof) => confirmed.push((pending, proof)),
                    Err(this) => {
                        let this = this.or_too_large();
                        refusal =
                            if matches!(this, Refusal::TooLarge(_)) { Some(this) } else { refusal.or(Some(this)) };
                        self.held.push_back(pending);
                    }
                }
            }
            self.report(Report::Confirmed(confirmed));
            oldest = flight.since();
        }
        if matches!(refusal, Some(Refusal::Nacked)) {
            // RabbitMQ 3.13 goes on refusing this channel if the queue's length limit is removed.
            self.channel = None;
        }
        refusal.inspect(|refusal| self.learn_from(refusal))
    }

    fn learn_from(&mut self, refusal: &Refusal) {
        if let Refusal::TooLarge(limit) = refusal {
            self.size_limit = *limit;
        } else if let Refusal::Lost(error) = refusal
            && let Some(user) = authenticated_user(error)
        {
            for copy in
                self.held.iter_mut().map(|held| &mut held.copy).filter(|copy| copy.properties.user_id().is_some())
            {
                copy.properties = std::mem::take(&mut copy.properties).with_user_id(ShortString::truncated(&user));
            }
            self.report(Report::User(user));
        }
    }

    /// Waits for the confirm of a copy sent at `since`, unless it is lost.
    async fn watch<C>(&self, since: Instant, confirm: impl Future<Output = C>) -> Option<C> {
        let mut confirm = pin!(confirm);
        let (mut slow, mut excused_at) = (false, Instant::now());
        let landed = loop {
            if let Ok(landed) = timeout(SLOW_CONFIRM, &mut confirm).await {
                self.context.meters.confirm_time(since.elapsed());
                break Some(landed);
            }
            if !std::mem::replace(&mut slow, true) {
                let to = self.context.topology.describe(self.destination);
                let reason = format!("copies for {to} are not being confirmed; the broker may be under an alarm");
                tracing::error!(queue = self.context.topology.queue, "{reason}");
                self.report_stall(reason);
            }
            if self.connection.is_blocked() {
                // Sending them again would only make duplicates.
                excused_at = Instant::now();
            } else if excused_at.elapsed() >= LOST_CONFIRM {
                break None;
            }
        };
        if slow && self.held.is_empty() {
            self.report(Report::Stalled(self.destination, None));
        }
        landed
    }

    async fn channel(&mut self) -> lapin::Result<Arc<dyn Channel>> {
        let opened = self.connection.reuse(self.channel.take()).await.inspect_err(|error| {
            if !self.connection.is_open() {
                self.report(Report::Broken(error.clone().into()));
            }
        });
        Ok(self.channel.insert(opened?).clone())
    }

    async fn declare(&mut self) {
        let topology = &self.context.topology;
        match topology.restore(&*self.connection, &topology.objects_for(self.destination)).await {
            Ok(restored) => self.report(Report::Lost(restored.lost)),
            Err(_) if !self.connection.is_open() => {}
            Err(error) => {
                let error = &error as &dyn std::error::Error;
                tracing::error!(queue = topology.queue, error, "cannot mend the topology");
            }
        }
    }

    fn report_refusal(&self, refusal: &Refusal) -> String {
        let to = self.context.topology.describe(self.destination);
        let reason = format!("a copy for {to} was not stored, and will be sent again: {refusal}");
        self.report_stall(reason.clone());
        reason
    }

    fn report_stall(&self, reason: String) {
        let sizes = self.held.iter().filter(|held| !self.fits(held)).map(|held| held.copy.body.len());
        let too_large = sizes.fold((0, 0), |(count, bytes), size| (count + 1, bytes + size));
        self.report(Report::Stalled(self.destination, Some(Stall { reason, too_large })));
    }

    fn report(&self, report: Report<T>) {
        let _session_over = self.reports.send(report);
    }
}
