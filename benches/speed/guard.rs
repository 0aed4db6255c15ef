//! The guard as a contender, with all its safety on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lapin::Connection;
use lapin_poison_guard::{
    Class, Marked, Message, OnPoison, PoisonGuard, RetryPolicy, Rules, State, batch, decode_message, json,
};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::work::{self, Contender, DONE, JOB, LONG_DELAY, Order, Poison};
use crate::{loops, queues};

#[derive(Debug, thiserror::Error)]
#[error("the order was refused")]
struct Refused(#[source] Option<Marked>);

async fn handle(order: Order, message: Message) -> Result<(), Refused> {
    let poison = JOB.load.park && order.id == 0 && message.header("dlq-id").is_none();
    let snoozed = JOB.load.snooze && message.header("dlq-snoozed-ms").is_some();
    let refused = || Refused(JOB.load.retry_after.filter(|_| JOB.load.snooze).map(Marked::snooze));
    (work::handle(order, message.attempt() + u32::from(snoozed)).await && !poison).then_some(()).ok_or_else(refused)
}

async fn handle_batch(messages: Vec<Message>) -> Result<(), Refused> {
    let orders: Vec<Order> = messages.iter().map(|message| message.json().expect("a batch has only orders")).collect();
    work::handle_batch(&orders).await.then_some(()).ok_or(Refused(None))
}

fn guard() -> PoisonGuard<Refused> {
    let guard = match (JOB.contender, JOB.load.poison) {
        (Contender::GuardBatch, _) => {
            PoisonGuard::new(batch(handle_batch).size(JOB.load.batch.into()).wait(JOB.load.batch_wait()))
        }
        // No handler is called, so the decoder starts the clock.
        (_, Some((_, Poison::Malformed))) => {
            let decode = |message: &Message| {
                work::start_clock();
                message.json()
            };
            PoisonGuard::new(decode_message(decode, handle)).prefetch(JOB.load.prefetch)
        }
        _ => PoisonGuard::new(json(handle)).prefetch(JOB.load.prefetch),
    };
    if JOB.load.poison.is_some() { guard.classifier(Rules::new().on::<Refused>(Class::NonRetryable)) } else { guard }
}

pub async fn run() -> Result<()> {
    let retry = RetryPolicy::new().delays([JOB.load.retry_after.unwrap_or(LONG_DELAY)]);
    let confirmed = Arc::new(Semaphore::new(0));
    let reported = confirmed.clone();
    let mut guard = guard()
        .retry(if JOB.load.park { retry.max_attempts(1) } else { retry })
        .concurrency(JOB.load.concurrency)
        .on_event(move |_| async move { reported.add_permits(1) })
        .shutdown_on(async move {
            if JOB.load.calls() > 0 {
                DONE.cancelled().await;
            }
            let events = if JOB.load.snooze { 0 } else { JOB.load.failures() + JOB.load.poisoned() };
            let _all = confirmed.acquire_many(events as u32).await;
            // The last ack may linger this long.
            sleep(Duration::from_millis(1)).await;
            work::stop_clock().expect("the handler has run");
        });
    if JOB.load.keys.is_some() {
        let key = |message: &Message| message.properties().correlation_id().as_ref().map(ToString::to_string);
        guard = guard.ordered_by(key, OnPoison::Park);
    }

    if JOB.contender == Contender::Wrap {
        let (connection, channel, consumer) = loops::subscribe().await?;
        guard.wrap(&connection, &channel, consumer).await?;
        connection.close(200, "".into()).await?;
        return work::finish(None);
    }
    let mut metrics = None;
    if JOB.contender == Contender::Observed {
        tracing_subscriber::fmt().with_max_level(tracing::Level::INFO).with_writer(std::io::sink).init();
        metrics = Some(PrometheusBuilder::new().install_recorder()?);
        guard = guard.redact(|text| text.replace(|c: char| c.is_ascii_digit(), "#"));
        let control = guard.control();
        tokio::spawn(async move {
            while std::hint::black_box(control.status()).state != State::Stopped {
                sleep(Duration::from_millis(10)).await;
            }
        });
    }
    let consume = async { Ok(guard.consume(&JOB.url, &JOB.queue).await?) };
    let (_, parked_at) = tokio::try_join!(consume, replay_once_parked())?;
    work::finish(parked_at)?;
    ensure!(metrics.is_none_or(|metrics| !metrics.render().is_empty()), "no metric was recorded");
    Ok(())
}

/// Plays the operator, if the job has one. Returns when all was parked.
async fn replay_once_parked() -> Result<Option<Instant>> {
    if !JOB.load.park {
        return Ok(None);
    }
    let connection = Connection::connect(&JOB.url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    let [parked, dlq] = ["parked", "dlq"].map(|suffix| format!("{}.{suffix}", JOB.queue));
    // The parked queue exists once the guard consumes. A marker in it stands for the first message.
    while queues::inspect(&channel, &JOB.queue).await?.consumer_count() == 0
        || u64::from(queues::inspect(&channel, &parked).await?.message_count()) < JOB.load.messages
    {
        sleep(Duration::from_millis(10)).await;
    }
    let parked_at = Instant::now();
    let head = channel.basic_get(dlq.into(), Default::default()).await?.context("nothing was quarantined")?;
    let to = JOB.queue.as_str().into();
    channel.basic_publish("".into(), to, Default::default(), &head.data, head.properties.clone()).await?;
    head.ack(Default::default()).await?;
    connection.close(200, "".into()).await?;
    Ok(Some(parked_at))
}
