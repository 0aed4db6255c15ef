//! The seam, on lapin.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, future, stream};
use lapin::options::{
    BasicAckOptions, BasicCancelOptions, BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions,
};
use lapin::types::{FieldTable, ShortString};
use lapin::{Acker, BasicProperties, ChannelState, ErrorKind, ExchangeKind, PublisherConfirm, Result};

use super::{Channel, Connection, Deliveries, Delivery, Envelope, Object, QueueState, Receipt, Reply};

const SUCCESS: u16 = 200;

#[async_trait]
impl Connection for lapin::Connection {
    async fn channel(&self) -> Result<Arc<dyn Channel>> {
        Ok(Arc::new(AmqpChannel { login: self.status().username(), ..AmqpChannel::new(self.create_channel().await?) }))
    }

    fn frame_max(&self) -> usize {
        self.configuration().frame_max() as usize
    }

    fn is_open(&self) -> bool {
        self.status().connected()
    }

    fn is_blocked(&self) -> bool {
        self.status().blocked()
    }

    async fn close(&self) {
        let _already_closed = self.close(SUCCESS, "OK".into()).await;
    }
}

/// One life of a channel. lapin's auto-recovery starts another, in which the same tags name other messages.
pub(crate) struct AmqpChannel {
    channel: lapin::Channel,
    login: String,
    consumers: Mutex<Vec<ShortString>>,
    tags: AtomicU64,
    life: Arc<Life>,
}

#[derive(Default)]
struct Life {
    /// The first delivery's acker, which is poisoned once this life is over.
    witness: OnceLock<Acker>,
    /// Deliveries that belong to the next life.
    early: Mutex<Vec<lapin::message::Delivery>>,
}

impl AmqpChannel {
    pub fn new(channel: lapin::Channel) -> Self {
        Self { channel, login: String::new(), consumers: Mutex::default(), tags: 1.into(), life: Arc::default() }
    }

    /// The deliveries of a consumer of this channel, which was `earlier` before a recovery.
    pub fn deliveries(&self, consumer: lapin::Consumer, earlier: Option<&Self>) -> Deliveries {
        self.consumers.lock().unwrap().push(consumer.tag());
        let early = earlier.map(|channel| std::mem::take(&mut *channel.life.early.lock().unwrap()));
        let life = self.life.clone();
        let admit = move |item: Result<_>| future::ready(item.and_then(|delivery| life.admit(delivery)).transpose());
        stream::iter(early.into_iter().flatten().map(Ok)).chain(consumer).filter_map(admit).boxed()
    }

    /// Completes once the next life has begun. lapin does not tell a consumer that gets no further delivery.
    pub async fn recovered(self: Arc<Self>) -> lapin::Error {
        while !(self.life.is_over() && self.channel.status().connected()) {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        life_is_over()
    }
}

impl Life {
    fn is_over(&self) -> bool {
        self.witness.get().is_some_and(Acker::poisoned)
    }

    /// `None` for a delivery that the broker has already taken back.
    fn admit(&self, delivery: lapin::message::Delivery) -> Result<Option<Delivery>> {
        let over = self.is_over();
        if delivery.acker.poisoned() {
            return Ok(None);
        }
        if over {
            self.early.lock().unwrap().push(delivery);
            return Err(life_is_over());
        }
        let lapin::message::Delivery { delivery_tag, exchange, routing_key, redelivered, properties, data, acker } =
            delivery;
        self.witness.get_or_init(|| acker);
        let envelope = Envelope { exchange, routing_key, properties, body: data.into() };
        Ok(Some(Delivery { receipt: Receipt(delivery_tag), redelivered, envelope }))
    }
}

fn life_is_over() -> lapin::Error {
    ErrorKind::InvalidChannelState(ChannelState::Reconnecting, "a delivery").into()
}

/// Names reach here from users, and `ShortString::from` would panic on a long one.
fn short(name: &str) -> Result<ShortString> {
    ShortString::try_new(name).map_err(|error| std::io::Error::new(std::io::ErrorKind::InvalidInput, error).into())
}

async fn reply(sent: Result<PublisherConfirm>) -> Reply {
    match async { sent?.await }.await {
        Ok(confirmation) => {
            let acked = confirmation.is_ack();
            let returned = confirmation.take_message().map(|returned| returned.delivery);
            Reply::Confirm { acked, returned: returned.map(|message| (message.exchange, message.routing_key)) }
        }
        Err(error) => Reply::Lost(error),
    }
}

#[async_trait]
impl Channel for AmqpChannel {
    async fn declare(&self, object: &Object) -> Result<()> {
        let none = FieldTable::default();
        match object {
            Object::Exchange { name, kind } => {
                let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
                self.channel.exchange_declare(short(name)?, kind.clone(), options, none).await
            }
            Object::Queue { name, arguments } => {
                let options = QueueDeclareOptions::durable();
                self.channel.queue_declare(short(name)?, options, arguments.clone()).await.map(drop)
            }
            Object::Binding { queue, exchange, key } => {
                self.channel.queue_bind(short(queue)?, short(exchange)?, short(key)?, Default::default(), none).await
            }
        }
    }

    async fn inspect(&self, queue: &str) -> Result<QueueState> {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = self.channel.queue_declare(short(queue)?, options, FieldTable::default()).await?;
        Ok(QueueState { ready: queue.message_count(), consumers: queue.consumer_count() })
    }

    async fn find_exchange(&self, name: &str) -> Result<()> {
        let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
        self.channel.exchange_declare(short(name)?, ExchangeKind::Direct, options, FieldTable::default()).await
    }

    async fn declare_internal_exchange(&self, name: &str, alternate: Option<&str>) -> Result<()> {
        let mut arguments = FieldTable::default();
        if let Some(alternate) = alternate {
            arguments.insert("alternate-exchange".into(), lapin::types::AMQPValue::LongString(alternate.into()));
        }
        let options = ExchangeDeclareOptions { durable: true, internal: true, ..Default::default() };
        self.channel.exchange_declare(short(name)?, ExchangeKind::Fanout, options, arguments).await
    }

    async fn may_publish(&self, exchange: &str, readable: &str) -> Result<()> {
        // Removing a binding that does not exist takes the same permission as a publish, and changes nothing.
        let (to, from, key) = (short(exchange)?, short(readable)?, "poison-guard-probe".into());
        self.channel.exchange_unbind(to, from, key, Default::default(), FieldTable::default()).await
    }

    async fn try_publish(&self, exchange: &str, user_id: Option<&str>) -> Result<()> {
        let properties = BasicProperties::default();
        let properties = if let Some(user) = user_id { properties.with_user_id(short(user)?) } else { properties };
        self.channel.tx_select().await?;
        // lapin tells the cause of a channel's end only to a call that is waiting then, so both are sent at once.
        let publish = self.channel.basic_publish(short(exchange)?, "".into(), Default::default(), &[], properties);
        let (published, rolled_back) = future::join(publish, self.channel.tx_rollback()).await;
        published.and(rolled_back)
    }

    fn login(&self) -> String {
        self.login.clone()
    }

    async fn consume_as(
        &self,
        tag: Option<&str>,
        queue: &str,
        prefetch: u16,
        mut arguments: FieldTable,
    ) -> Result<Deliveries> {
        if !arguments.contains_key("x-stream-offset") && !arguments.contains_key("x-priority") {
            // It is the default, and only a stream refuses it.
            arguments.insert("x-priority".into(), 0.into());
        }
        self.channel.basic_qos(prefetch, Default::default()).await?;
        // Each delivery carries the tag, and one that the broker makes up has 31 bytes.
        let tag = match (tag, self.tags.fetch_add(1, Relaxed)) {
            (Some(tag), 1) => short(tag)?,
            (tag, number) => short(&format!("{:.60}-{number}", tag.unwrap_or("guard")))?,
        };
        let consumer = self.channel.basic_consume(short(queue)?, tag, Default::default(), arguments).await?;
        Ok(self.deliveries(consumer, None))
    }

    async fn cancel(&self) -> Result<()> {
        let consumers = std::mem::take(&mut *self.consumers.lock().unwrap());
        for tag in consumers {
            self.channel.basic_cancel(tag, BasicCancelOptions::default()).await?;
        }
        Ok(())
    }

    async fn get(&self, queue: &str) -> Result<Option<Delivery>> {
        let message = self.channel.basic_get(short(queue)?, Default::default()).await?;
        message.map_or(Ok(None), |message| self.life.admit(message.delivery))
    }

    fn ack(&self, receipt: Receipt, multiple: bool) {
        if self.is_open() {
            // The first poll queues the frame, in order. `Acker::ack` would let one ack overtake another.
            let _queued = self.channel.basic_ack(receipt.0, BasicAckOptions { multiple }).now_or_never();
        }
    }

    async fn barrier(&self) -> Result<()> {
        // Cancelling an unknown consumer is a round trip that needs no permission and changes nothing.
        self.channel.basic_cancel("poison-guard-barrier".into(), BasicCancelOptions::default()).await
    }

    async fn transmit(&self, batch: &[&Envelope]) -> Vec<BoxFuture<'static, Reply>> {
        if !self.channel.status().confirm()
            && let Err(error) = self.channel.confirm_select(Default::default()).await
        {
            return batch.iter().map(|_| reply(Err(error.clone())).boxed()).collect();
        }
        // Each is polled once here, so that the frames leave in the batch's order.
        let mut sending = Vec::with_capacity(batch.len());
        for copy in batch {
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            let (exchange, key) = (copy.exchange.clone(), copy.routing_key.clone());
            let publish = self.channel.basic_publish(exchange, key, options, &copy.body, copy.properties.clone());
            let mut publish = Box::pin(future::maybe_done(publish));
            publish.as_mut().now_or_never();
            sending.push(publish);
        }
        let mut replies = Vec::with_capacity(batch.len());
        for mut publish in sending {
            publish.as_mut().await;
            replies.push(reply(publish.as_mut().take_output().expect("it was just awaited")).boxed());
        }
        replies
    }

    fn is_open(&self) -> bool {
        self.channel.status().connected() && !self.life.is_over()
    }

    async fn close(&self) {
        let _already_closed = self.channel.close(SUCCESS, "OK".into()).await;
    }
}
