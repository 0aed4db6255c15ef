//! Publishes from a handler, so that the message is acked only once the broker has what it caused.

use std::sync::Arc;

use anyhow::ensure;
use lapin_poison_guard::lapin::options::BasicPublishOptions;
use lapin_poison_guard::lapin::{BasicProperties, Channel, Confirmation, Connection};
use lapin_poison_guard::{Message, ResultExt};
use tokio::sync::Mutex;

/// A connection of its own, since a broker alarm blocks one that publishes. Clones share it.
#[derive(Clone)]
pub struct Publisher {
    uri: Arc<str>,
    link: Arc<Mutex<Option<(Connection, Channel)>>>,
}

impl Publisher {
    /// It connects when it is first used, and again after a failure.
    pub fn new(uri: &str) -> Self {
        Self { uri: uri.into(), link: Arc::default() }
    }

    /// Publishes what follows from `cause`. A failure is transient.
    ///
    /// A retry publishes again, so the id is made from that of `cause`, for the receiver to drop duplicates by.
    pub async fn follow_up(&self, cause: &Message, exchange: &str, key: &str, body: &[u8]) -> anyhow::Result<()> {
        let mut properties = BasicProperties::default().with_delivery_mode(2);
        if let Some(id) = cause.idempotency_key() {
            let id = lapin_poison_guard::lapin::types::ShortString::try_new(format!("{id}/{key}")).non_retryable()?;
            properties = properties.with_message_id(id);
        }
        Ok(self.publish(exchange, key, body, properties).await.transient()?)
    }

    /// Returns once a queue has the message.
    pub async fn publish(
        &self,
        exchange: &str,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> anyhow::Result<()> {
        // One at a time: with several in flight, lapin may pair a returned message with another's confirm. The link
        // is put back only after a success, so the next call never hears the answer to one that was cancelled.
        let mut slot = self.link.lock().await;
        let (connection, channel) = match slot.take().filter(|(_, channel)| channel.status().connected()) {
            Some(link) => link,
            None => self.connect().await?,
        };
        let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
        let confirm = channel.basic_publish(exchange.into(), key.into(), mandatory, body, properties).await?.await?;
        // `is_ack()` is true for a message that no queue took, too.
        ensure!(matches!(confirm, Confirmation::Ack(None)), "no queue took the message for {key:?}");
        *slot = Some((connection, channel));
        Ok(())
    }

    async fn connect(&self) -> anyhow::Result<(Connection, Channel)> {
        let connection = Connection::connect(&self.uri, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok((connection, channel))
    }
}
