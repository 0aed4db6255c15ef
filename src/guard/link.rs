//! A session's channels, and the requests that are under way on them. Each runs as a task, so the driver never waits.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, maybe_done};
use lapin::types::ShortString;
use tokio::sync::OwnedRwLockWriteGuard;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{sleep, timeout};

use super::consumer_timeout::ConsumerTimeout;
use super::monitor::{self, Question, Survey};
use super::order::{self, Scan, Search};
use super::settings::Context;
use crate::Error;
use crate::broker::{Channel, Connection, Deliveries, Delivery, Receipt};
use crate::topology::Destination;

pub(super) const CLOSING: Duration = Duration::from_secs(1);
/// While this many acks are on their way to a quorum queue, the broker's channel keeps further ones back, and drops
/// them if it is closed.
const BUSY: u16 = 32;
/// Time for the queue to catch up. Only a cancel, or a request that takes a message, would wait for it.
const CATCHING_UP: Duration = Duration::from_secs(1);
/// A handler that blocks its thread would otherwise hold up all guards of the process for good.
const LONGEST_LOCKING: Duration = Duration::from_secs(900);

/// Where the work queue is consumed.
#[derive(Clone)]
pub(super) struct Consumer {
    pub connection: Arc<dyn Connection>,
    /// For copies. An alarm blocks a connection that publishes, acks and all.
    pub publisher: Arc<dyn Connection>,
    pub channel: Arc<dyn Channel>,
    /// 0 if there is no limit.
    pub prefetch: u16,
}

impl Consumer {
    pub async fn start(&self, context: &Context) -> Result<Deliveries, Error> {
        let Context { settings, topology, .. } = context;
        let (tag, arguments) = (settings.consumer_tag.as_deref(), settings.consumer_arguments.clone());
        self.channel.consume_as(tag, &topology.queue, self.prefetch, arguments).await.map_err(|source| {
            let named = |(name, _): (&ShortString, _)| source.to_string().contains(name.as_str());
            if (&settings.consumer_arguments).into_iter().any(named) {
                return Error::Setting(format!("the broker refused a `consumer_argument`: {source}"));
            }
            topology.explain(&topology.work_queue(), source)
        })
    }
}

pub(super) enum Reply {
    Fetched(Option<Box<Delivery>>),
    BarrierPassed,
    Locked,
    Scanned(Scan),
    Surveyed(Option<monitor::QueueDepths>, Vec<String>),
    Consuming(Deliveries),
    Failed(Error),
}

/// A reply, with what the link keeps of it.
enum Done {
    Fetched(Option<Arc<dyn Channel>>, Option<Box<Delivery>>),
    Locked(Option<OwnedRwLockWriteGuard<()>>),
    Scanned(Arc<dyn Channel>, Scan),
    Surveyed(Option<Survey>),
    Reply(Reply),
    Nothing,
}

pub(super) struct Link {
    context: Arc<Context>,
    consumer: Consumer,
    /// Frames that the work queue may not have worked through: all since the start, or since the cancel.
    acks_under_way: usize,
    suspects: Option<Arc<dyn Channel>>,
    parked: Option<Arc<dyn Channel>>,
    /// The last reader. A shutdown may interrupt its closing, and must then see that through.
    retired: Option<Arc<dyn Channel>>,
    monitor: Option<Arc<dyn Channel>>,
    exclusive: Option<OwnedRwLockWriteGuard<()>>,
    tasks: JoinSet<Done>,
}

impl Link {
    pub fn new(context: Arc<Context>, consumer: Consumer) -> Self {
        let (suspects, parked, retired, monitor, exclusive, tasks) = Default::default();
        Self { context, consumer, acks_under_way: 0, suspects, parked, retired, monitor, exclusive, tasks }
    }

    pub fn consumer(&self) -> &Consumer {
        &self.consumer
    }

    pub fn holds_suspects(&self) -> bool {
        self.suspects.as_ref().is_some_and(|channel| channel.is_open())
    }

    pub fn holds_parked(&self) -> bool {
        self.parked.as_ref().is_some_and(|channel| channel.is_open())
    }

    pub fn ack_work(&mut self, receipt: Receipt, multiple: bool) {
        self.acks_under_way += 1;
        self.consumer.channel.ack(receipt, multiple);
    }

    pub fn ack_suspect(&self, receipt: Receipt) {
        if let Some(channel) = self.suspects.as_ref() {
            channel.ack(receipt, false)
        }
    }

    pub fn ack_parked(&self, receipt: Receipt) {
        if let Some(channel) = self.parked.as_ref() {
            channel.ack(receipt, false)
        }
    }

    /// Gets a suspect. A channel that `holds` some is never replaced, since their receipts would name others there.
    pub fn fetch(&mut self, holds: bool) {
        let (connection, kept) = (self.consumer.connection.clone(), self.suspects.clone());
        let queue = self.context.topology.queue_of(Destination::Suspects);
        self.tasks.spawn(async move {
            let channel = if holds { kept } else { connection.reuse(kept).await.ok() };
            let delivery = OptionFuture::from(channel.as_ref().map(|channel| channel.get(&queue))).await;
            Done::Fetched(channel, delivery.and_then(Result::ok).flatten().map(Box::new))
        });
    }

    /// Finds out when the broker has the acks that were sent so far.
    pub fn barrier(&mut self) {
        let channels: Vec<_> = [&self.consumer.channel].into_iter().chain(&self.suspects).cloned().collect();
        self.tasks.spawn(async move {
            futures_util::future::join_all(channels.iter().map(|channel| channel.barrier())).await;
            Done::Reply(Reply::BarrierPassed)
        });
    }

    pub fn lock(&mut self) {
        let handlers = self.context.process.handlers().clone();
        self.tasks.spawn(async move { Done::Locked(timeout(LONGEST_LOCKING, handlers.write_owned()).await.ok()) });
    }

    pub fn unlock(&mut self) {
        self.exclusive = None;
    }

    /// Closes the parked queue's reader, and with a `search` reads again.
    pub fn read_parked(&mut self, search: Option<Search>) {
        // Taken, so that two tasks never use and close it at once.
        let (connection, earlier) = (self.consumer.connection.clone(), self.parked.take());
        self.retired = earlier.clone().or(self.retired.take());
        let queue = self.context.topology.queue_of(Destination::Parked);
        self.tasks.spawn(async move {
            let _next_reading_waits_for_it = timeout(order::ANSWER, close_reader(earlier, &queue)).await;
            let Some(search) = search else { return Done::Nothing };
            match order::scan(&*connection, &queue, search).await {
                Ok((channel, scan)) => Done::Scanned(channel, scan),
                Err(error) => Done::Reply(Reply::Failed(error)),
            }
        });
    }

    pub fn survey(&mut self, question: Question) {
        let (context, connection, kept) = (self.context.clone(), self.consumer.connection.clone(), self.monitor.take());
        self.tasks.spawn(async move {
            let survey = monitor::survey(&context, &*connection, kept, question).await;
            let refusal = survey.as_ref().err().filter(|error| matches!(error, Error::Topology { .. }));
            if let Some(error) = refusal.map(|error| error as &dyn std::error::Error) {
                tracing::error!(queue = context.topology.queue, error, "cannot mend the topology");
            }
            Done::Surveyed(survey.ok())
        });
    }

    /// Starts one more consumer on the work channel, which gets a prefetch of its own.
    pub fn consume_more(&mut self) {
        let (context, consumer) = (self.context.clone(), self.consumer.clone());
        self.tasks.spawn(async move {
            Done::Reply(consumer.start(&context).await.map_or_else(Reply::Failed, Reply::Consuming))
        });
    }

    pub fn cancel(&mut self) {
        let channel = self.consumer.channel.clone();
        // The first poll sends the cancel, so it is ahead of the acks that follow.
        let mut cancel = Box::pin(maybe_done(async move { channel.cancel().await }));
        cancel.as_mut().now_or_never();
        self.tasks.spawn(cancel.map(|()| Done::Nothing));
        self.acks_under_way = 0;
    }

    /// `None` if no request is under way. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Reply> {
        loop {
            return Some(match self.tasks.join_next().await? {
                Ok(Done::Fetched(channel, delivery)) => {
                    self.suspects = channel;
                    Reply::Fetched(delivery)
                }
                Ok(Done::Locked(exclusive)) => {
                    self.exclusive = exclusive;
                    Reply::Locked
                }
                Ok(Done::Scanned(channel, scan)) => {
                    self.parked = Some(channel);
                    Reply::Scanned(scan)
                }
                Ok(Done::Surveyed(Some(Survey { depths, lost, channel }))) => {
                    self.monitor = Some(channel);
                    Reply::Surveyed(depths, lost)
                }
                Ok(Done::Surveyed(None)) => Reply::Surveyed(None, Vec::new()),
                Ok(Done::Reply(reply)) => reply,
                Ok(Done::Nothing) => continue,
                Err(error) => Reply::Failed(task_failed(error)),
            });
        }
    }

    /// Learns from `error` what it shows of the broker's consumer time-out. `oldest` is the age of the oldest delivery.
    pub async fn examine(&self, error: &Error, oldest: Duration, consumer_timeout: &mut ConsumerTimeout) {
        if let Error::Disconnected(source) = error
            && let Some(limit) = ConsumerTimeout::named_in(source)
        {
            *consumer_timeout = ConsumerTimeout::Known(limit);
        } else if timeout(CLOSING, self.was_timed_out(error)).await == Ok(true) {
            consumer_timeout.guess(oldest);
        }
    }

    /// Whether the broker took deliveries back, for no reason that it gave, from a queue that is in order.
    async fn was_timed_out(&self, error: &Error) -> bool {
        let taken_back = match (error, &self.suspects) {
            (Error::Cancelled { .. }, _) => true,
            (Error::Disconnected(source), _) if ConsumerTimeout::caused(source) => true,
            // A channel that lapin has recovered still answers.
            (_, Some(channel)) => self.consumer.channel.is_open() && channel.barrier().await.is_err(),
            _ => false,
        };
        let inspect = async { self.consumer.connection.channel().await?.inspect(&self.context.topology.queue).await };
        taken_back && inspect.await.is_ok()
    }

    /// Sees the last acks through to the broker.
    pub async fn close(mut self) -> Result<(), Error> {
        let result = self.see_acks_through().await;
        if self.context.topology.ordered {
            let _blocked = timeout(CLOSING, self.consumer.channel.close()).await;
        }
        result
    }

    async fn see_acks_through(&mut self) -> Result<(), Error> {
        let closing = async {
            self.tasks.shutdown().await;
            OptionFuture::from(self.suspects.as_ref().map(|channel| channel.close())).await;
            close_reader(
                self.parked.take().or(self.retired.take()),
                &self.context.topology.queue_of(Destination::Parked),
            )
            .await;
            self.consumer.channel.barrier().await
        };
        let Ok(closed) = timeout(CLOSING, closing).await else {
            tracing::warn!(queue = self.context.topology.queue, "the broker may not have had the last acks");
            return Ok(());
        };
        self.unlock();
        // No more than a prefetch can be on their way. Half of `BUSY` leaves room for those from before the cancel.
        if closed.is_ok()
            && !(1..=BUSY).contains(&self.consumer.prefetch)
            && self.acks_under_way > usize::from(BUSY / 2)
        {
            sleep(CATCHING_UP).await;
        }
        Ok(closed?)
    }
}

/// It must be dropped before the deliveries are. lapin cancels a consumer that is dropped, and the standby of an
/// ordered queue would then get later messages ahead of those that this channel holds.
impl Drop for Link {
    fn drop(&mut self) {
        if self.context.topology.ordered {
            // The first poll sends the frame.
            self.consumer.channel.close().now_or_never();
        }
    }
}

/// The broker's channel holds acks back while a quorum queue is busy, and drops them if it is closed meanwhile. A get
/// is answered only when the queue has caught up, which sets them free.
async fn close_reader(channel: Option<Arc<dyn Channel>>, queue: &str) {
    if let Some(channel) = channel.filter(|channel| channel.is_open()) {
        let _returns_on_close = channel.get(queue).await;
        channel.close().await;
    }
}

/// A panic in the guard's own code goes on to its caller. Otherwise the runtime is shutting down.
pub(super) fn task_failed(error: JoinError) -> Error {
    match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(error) => lapin::Error::from(std::io::Error::from(error)).into(),
    }
}
