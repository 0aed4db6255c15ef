//! Plain lapin loops. A failure is a confirmed copy to a delay queue or the DLQ, then an ack.

use std::io::Read;
use std::panic::AssertUnwindSafe;
use std::pin::pin;

use anyhow::{Context, Result, ensure};
use flate2::bufread::GzDecoder;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicPublishOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection, Consumer};
use tokio::task::JoinSet;

use crate::queues;
use crate::work::{self, Contender, JOB};

pub async fn run() -> Result<()> {
    let (connection, channel, consumer) = subscribe().await?;
    match JOB.contender {
        Contender::Pipeline => pipeline(&channel, consumer).await?,
        _ => one_by_one(&channel, consumer).await?,
    }
    work::finish(None)?;
    // A close would drop the acks that a busy quorum queue has not taken yet. A get waits for it.
    channel.basic_get(JOB.queue.as_str().into(), Default::default()).await?;
    Ok(connection.close(200, "".into()).await?)
}

async fn one_by_one(channel: &Channel, mut consumer: Consumer) -> Result<()> {
    let mut tasks = JoinSet::new();
    for _ in 0..JOB.load.messages {
        let delivery = consumer.next().await.context("the consumer ended")??;
        match JOB.contender {
            Contender::NoAcks => ensure!(handle(&delivery).await?, "cannot fail without acks"),
            Contender::RareAcks => {
                ensure!(handle(&delivery).await?, "cannot fail one message of many");
                let tag = delivery.delivery_tag;
                if tag.is_multiple_of(u64::from(JOB.load.prefetch / 2)) || tag == JOB.load.messages {
                    // The first poll queues the frame, and nothing waits for it to be written.
                    channel.basic_ack(tag, BasicAckOptions { multiple: true }).now_or_never();
                }
            }
            Contender::Serial => settle(channel, delivery).await?,
            _ => {
                let channel = channel.clone();
                tasks.spawn(async move { settle(&channel, delivery).await });
                while let Some(result) = tasks.try_join_next() {
                    result??;
                }
            }
        }
    }
    tasks.join_all().await.into_iter().collect()
}

/// The least that a consumer which acks can do: all confirms in flight at once, and one ack for all that is ready.
/// Its copies count no attempts, and one slow message would hold back each ack.
async fn pipeline(channel: &Channel, consumer: Consumer) -> Result<()> {
    let window = JOB.load.prefetch.into();
    let work = |delivery: lapin::Result<Delivery>| async move {
        let delivery = delivery?;
        handle_or_copy(channel, &delivery).await.map(|()| delivery.delivery_tag)
    };
    let mut runs = pin!(consumer.take(JOB.load.messages as usize).map(work).buffered(window).try_ready_chunks(window));
    while let Some(tags) = runs.try_next().await.map_err(|error| error.1)? {
        channel.basic_ack(tags[tags.len() - 1], BasicAckOptions { multiple: true }).await?;
    }
    Ok(())
}

pub async fn subscribe() -> Result<(Connection, Channel, Consumer)> {
    let connection = Connection::connect(&JOB.url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    if JOB.contender != Contender::Wrap {
        channel.confirm_select(Default::default()).await?;
    }
    channel.basic_qos(JOB.load.prefetch, Default::default()).await?;
    let options = BasicConsumeOptions { no_ack: JOB.contender == Contender::NoAcks, ..Default::default() };
    let consumer = channel.basic_consume(JOB.queue.as_str().into(), "".into(), options, Default::default()).await?;
    Ok((connection, channel, consumer))
}

async fn handle(delivery: &Delivery) -> Result<bool> {
    let mut plain = Vec::new();
    if JOB.load.gzip {
        GzDecoder::new(&*delivery.data).read_to_end(&mut plain)?;
    }
    Ok(work::handle(serde_json::from_slice(if JOB.load.gzip { &plain } else { &delivery.data })?, 1).await)
}

async fn settle(channel: &Channel, delivery: Delivery) -> Result<()> {
    handle_or_copy(channel, &delivery).await?;
    delivery.ack(Default::default()).await?;
    Ok(())
}

async fn handle_or_copy(channel: &Channel, delivery: &Delivery) -> Result<()> {
    let (to, properties) = if JOB.load.poison.is_some() {
        let Err(properties) = handle_or_describe(delivery).await else { return Ok(()) };
        (queues::dlq(&JOB), *properties)
    } else if handle(delivery).await? {
        return Ok(());
    } else {
        (queues::delay_queue(&JOB), delivery.properties.clone())
    };
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let confirm = channel.basic_publish("".into(), to.into(), options, &delivery.data, properties).await?;
    ensure!(matches!(confirm.await?, Confirmation::Ack(None)), "the copy was refused");
    Ok(())
}

/// Fails with the properties of a quarantined copy, which has the headers that the guard writes.
async fn handle_or_describe(delivery: &Delivery) -> Result<(), Box<BasicProperties>> {
    work::start_clock();
    let (cause, class, reason) = match serde_json::from_slice(&delivery.data) {
        Err(error) => ("non-retryable", "Decode::Syntax", format!("the body is not JSON: {error}")),
        Ok(order) => match AssertUnwindSafe(work::handle(order, 1)).catch_unwind().await {
            Ok(true) => return Ok(()),
            Ok(false) => ("non-retryable", "Refused", "the order was refused".into()),
            Err(panic) => {
                ("panic", "Panic", panic.downcast_ref::<&str>().map(|text| (*text).into()).unwrap_or_default())
            }
        },
    };
    let (id, now) = (uuid::Uuid::now_v7().to_string(), std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    let mut headers = FieldTable::default();
    for (name, text) in [
        ("dlq-id", &*id),
        ("dlq-cause", cause),
        ("dlq-classification", "non-retryable"),
        ("dlq-exception-class", class),
        ("dlq-failure-reason", &reason),
        ("dlq-failure-detail", &reason),
        ("dlq-consumer-version", "unknown"),
        ("dlq-consumer-host", "localhost"),
        ("dlq-original-exchange", delivery.exchange.as_str()),
        ("dlq-original-routing-key", delivery.routing_key.as_str()),
        ("dlq-original-queue", &JOB.queue),
    ] {
        headers.insert(name.into(), AMQPValue::LongString(text.into()));
    }
    for (name, number) in [("dlq-attempts", 1), ("dlq-first-failure-at", now), ("dlq-last-failure-at", now)] {
        headers.insert(name.into(), AMQPValue::LongLongInt(number as i64));
    }
    Err(delivery.properties.clone().with_headers(headers).into())
}
