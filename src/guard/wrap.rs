//! A guard around a consumer that the program already has.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, future, stream};
use lapin::ErrorKind;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::driver::Driver;
use super::link::{CLOSING, Consumer};
use super::run::Run;
use crate::broker::amqp::AmqpChannel;
use crate::broker::{Channel, Connection, Envelope, PRECONDITION_FAILED, reply_code};
use crate::topology::{Destination, Start};
use crate::{Error, State, Summary, note};

pub(super) async fn wrap(
    (run, signals): (Run, Vec<BoxFuture<'static, ()>>),
    connection: &lapin::Connection,
    channel: lapin::Channel,
    consumer: lapin::Consumer,
) -> Result<Summary, Error> {
    let (requests, inbox) = flume::unbounded();
    let borrowed =
        Arc::new(Borrowed { requests, frame_max: connection.frame_max(), status: connection.status().clone() });
    let lend = inbox.into_stream().for_each_concurrent(None, |reply: oneshot::Sender<_>| async move {
        let _no_longer_wanted = reply.send(connection.channel().await);
    });
    let running = run.spawn(signals, |mut run| async move {
        let known = run.consumer_timeout;
        let result = sessions(&mut run, borrowed.clone(), channel, consumer).await;
        if result.is_err() && run.consumer_timeout != known {
            let _lost = timeout(CLOSING, pass_on_consumer_timeout(&run, &*borrowed)).await;
        }
        (run, result)
    });
    tokio::select! {
        biased;
        result = running => result,
        never = async { lend.await; std::future::pending().await } => never,
    }
}

async fn sessions(
    run: &mut Run,
    connection: Arc<Borrowed>,
    channel: lapin::Channel,
    mut users_consumer: lapin::Consumer,
) -> Result<(), Error> {
    let (context, stop) = (run.context.clone(), run.stop.clone());
    let queue = &context.topology.queue;
    let prefetch = channel.status().qos().prefetch_count.unwrap_or_default();
    if prefetch == 0 {
        tracing::warn!(queue, "the channel has no prefetch, so the whole queue may enter memory; call `basic_qos`");
    }
    let mut earlier: Option<Arc<AmqpChannel>> = None;
    // A pause cancels the user's consumer, so the guard then starts its own.
    let (mut was_paused, mut lost) = (false, false);
    loop {
        let session = async {
            let set_up = context
                .topology
                .start(&*connection, if earlier.is_some() { Start::Again } else { Start::Wrap })
                .await?;
            run.report_lost(set_up.lost);
            run.observer.summary().reconnects += u64::from(std::mem::take(&mut lost));
            run.announce();
            let (connection, publisher) = (connection.clone(), connection.clone());
            let mut consumer = Consumer { connection, publisher, channel: set_up.channel, prefetch };
            if was_paused {
                let deliveries = consumer.start(&context).await?;
                let result = Driver::run(run, consumer.clone(), deliveries).await;
                let _blocked = timeout(CLOSING, consumer.channel.close()).await;
                return result;
            }
            let life = Arc::new(AmqpChannel::new(channel.clone()));
            let mut deliveries = life.deliveries(users_consumer.clone(), earlier.replace(life.clone()).as_deref());
            let mut recovered = life.clone().recovered().boxed().fuse();
            let deliveries = stream::poll_fn(move |cx| match deliveries.poll_next_unpin(cx) {
                Poll::Pending => recovered.poll_unpin(cx).map(|error| Some(Err(error))),
                ready => ready,
            });
            consumer.channel = life;
            Driver::run(run, consumer, deliveries.boxed()).await
        };
        let source = match session.await {
            Err(Error::Disconnected(source)) => source,
            Ok(()) if run.resumed().await => {
                was_paused = true;
                continue;
            }
            other => return other,
        };
        lost = true;
        run.observer.enter(State::Reconnecting);
        while connection.status.reconnecting() || channel.status().reconnecting() {
            if stop.run_until_cancelled(sleep(Duration::from_millis(50))).await.is_none() {
                return Ok(());
            }
        }
        if !channel.status().connected() {
            // At start-up, a declaration only echoes the cause, and lapin may tell the consumer a moment later.
            let mut errors = users_consumer.by_ref().filter_map(|item| future::ready(item.err()));
            let cause = timeout(CLOSING, errors.next()).await;
            return Err(explain(queue, cause.ok().flatten().unwrap_or(source)));
        }
        if source.is_amqp_soft_error() || matches!(source.kind(), ErrorKind::ChannelsLimitReached) {
            return Err(source.into());
        }
    }
}

/// The broker's consumer time-out has ended this guard. The next one must know of it, or the same handler would run
/// into it for ever.
async fn pass_on_consumer_timeout(run: &Run, connection: &dyn Connection) -> Option<()> {
    let topology = &run.context.topology;
    let properties = note::consumer_timeout(&topology.queue, run.consumer_timeout.limit(true)?);
    let (exchange, routing_key) = topology.route(Destination::Suspects, "");
    let note = Envelope { exchange, routing_key, properties, ..Envelope::default() };
    connection.channel().await.ok()?.publish(&[note]).await.pop()?.ok().map(drop)
}

fn explain(queue: &str, source: lapin::Error) -> Error {
    if matches!(source.kind(), ErrorKind::ParsingError(_)) {
        Error::Unparsable { queue: queue.into(), source }
    } else if reply_code(&source) == Some(PRECONDITION_FAILED) && source.to_string().contains("unknown delivery tag") {
        Error::Setting(format!("the broker refused an ack on {queue:?}; start the consumer with `no_ack: false`"))
    } else {
        Error::Disconnected(source)
    }
}

/// The user's connection, as the guard's task sees it. lapin's is not `Clone`, so `wrap` opens channels on request.
struct Borrowed {
    requests: flume::Sender<oneshot::Sender<lapin::Result<Arc<dyn Channel>>>>,
    frame_max: usize,
    status: lapin::ConnectionStatus,
}

#[async_trait]
impl Connection for Borrowed {
    async fn channel(&self) -> lapin::Result<Arc<dyn Channel>> {
        let (reply, channel) = oneshot::channel();
        let _wrap_was_dropped = self.requests.send(reply);
        channel.await.map_err(std::io::Error::other)?
    }

    fn frame_max(&self) -> usize {
        self.frame_max
    }

    /// Only the consumer says that this connection is lost, since it knows the cause.
    fn is_open(&self) -> bool {
        true
    }

    fn is_blocked(&self) -> bool {
        self.status.blocked()
    }

    async fn close(&self) {}
}
