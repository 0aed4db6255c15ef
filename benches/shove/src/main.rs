//! shove as a contender, with its handler time-out and size limit off, and its own (classic) delay queue.
//!
//! One shove consumer awaits each ack and each confirm in turn, so it is also run as 16 consumers that share the
//! prefetch, and as a batch consumer. That one acks a batch at once, but cannot fail a single message.

#[path = "../../speed/work.rs"]
mod work;

use anyhow::Result;
use shove::rabbitmq::{RabbitMqClient, RabbitMqConfig, RabbitMqConsumer};
use shove::{
    BatchConsumerOptions, BatchMessageHandler, Broker, ConsumerOptions, MessageHandler, MessageMetadata, Outcome,
    RabbitMq, TopologyBuilder, define_topic,
};
use tokio::task::JoinSet;
use work::{Contender, DONE, JOB, LONG_DELAY, Order};

define_topic!(
    Orders,
    Order,
    TopologyBuilder::new(&JOB.queue).hold_queue(JOB.load.retry_after.unwrap_or(LONG_DELAY)).dlq().build()
);

struct Handler;

impl MessageHandler<Orders> for Handler {
    type Context = ();

    async fn handle(&self, order: Order, metadata: MessageMetadata, _: &()) -> Outcome {
        match work::handle(order, metadata.retry_count + 1).await {
            true => Outcome::Ack,
            false => Outcome::Retry,
        }
    }
}

impl BatchMessageHandler<Orders> for Handler {
    type Context = ();

    async fn handle_batch(&self, batch: Vec<(Order, MessageMetadata)>, _: &()) -> Outcome {
        let orders: Vec<_> = batch.into_iter().map(|(order, _)| order).collect();
        assert!(work::handle_batch(&orders).await, "a batch takes no failures");
        Outcome::Ack
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = RabbitMqClient::connect(&RabbitMqConfig::new(&JOB.url)).await?;
    let broker = Broker::<RabbitMq>::from_client(client.clone());
    let mut consumers = JoinSet::new();
    if JOB.contender == Contender::ShoveBatch {
        let options = BatchConsumerOptions::new()
            .with_max_batch_size(JOB.load.batch.into())
            .with_max_batch_age(JOB.load.batch_wait())
            .without_handler_timeout()
            .with_shutdown(DONE.clone());
        let consumer = broker.batch_consumer();
        consumers.spawn(async move { consumer.run::<Orders, _>(Handler, (), options).await });
    } else {
        let count = if JOB.contender == Contender::Shove16 { 16 } else { 1 };
        for _ in 0..count {
            let options = ConsumerOptions::new()
                .with_prefetch_count(JOB.load.prefetch / count)
                .with_concurrent_processing(true)
                .without_handler_timeout()
                .without_message_size_limit()
                .with_shutdown(DONE.clone());
            let consumer = RabbitMqConsumer::new(client.clone());
            consumers.spawn(async move { consumer.run::<Orders, _>(Handler, (), options).await });
        }
    }
    for result in consumers.join_all().await {
        result?;
    }
    // Closing sleeps first, so it is off the clock.
    work::finish(None)?;
    broker.close().await;
    Ok(())
}
