//! The broker's side of a run: declare, publish, check that all was settled, and remove.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Connection, PublisherConfirm, Queue};

use crate::scenarios::Scenario;
use crate::work::{Contender, Job, LONG_DELAY, Order, Poison};

pub struct Queues<'a> {
    channel: Channel,
    scenario: &'a Scenario,
    job: &'a Job,
}

pub fn delay_queue(job: &Job) -> String {
    match (job.contender.is_guard(), job.load.retry_after) {
        (true, None) => format!("{}.retry.{}m", job.queue, LONG_DELAY.as_secs() / 60),
        (true, Some(delay)) => format!("{}.retry.{}ms", job.queue, delay.as_millis()),
        (false, _) => format!("{}-hold-{}s", job.queue, LONG_DELAY.as_secs()),
    }
}

pub fn dlq(job: &Job) -> String {
    format!("{}.dlq", job.queue)
}

pub async fn inspect(channel: &Channel, name: &str) -> Result<Queue> {
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    Ok(channel.queue_declare(name.into(), options, Default::default()).await?)
}

impl<'a> Queues<'a> {
    pub async fn declare(connection: &Connection, scenario: &'a Scenario, job: &'a Job) -> Result<Self> {
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        let queues = Self { channel, scenario, job };
        let mut arguments = FieldTable::default();
        arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(job.load.keys.is_some()));
        queues.create(&job.queue, scenario.quorum, arguments).await?;
        if !job.contender.is_guard() && job.load.failures() > 0 {
            let mut arguments = FieldTable::default();
            let ttl = AMQPValue::LongLongInt(LONG_DELAY.as_millis().try_into()?);
            arguments.insert("x-message-ttl".into(), ttl);
            arguments.insert("x-dead-letter-exchange".into(), text(""));
            arguments.insert("x-dead-letter-routing-key".into(), text(&job.queue));
            // shove would declare a classic one. The plain loops get the guard's kind.
            let quorum = !job.contender.is_shove() || job.contender == Contender::ShoveQuorum;
            queues.create(&delay_queue(job), quorum, arguments).await?;
        }
        if !job.contender.is_guard() && job.load.poisoned() > 0 {
            queues.create(&dlq(job), true, FieldTable::default()).await?;
        }
        Ok(queues)
    }

    async fn create(&self, name: &str, quorum: bool, mut arguments: FieldTable) -> Result<()> {
        let kind = if quorum { "quorum" } else { "classic" };
        arguments.insert("x-queue-type".into(), text(kind));
        let options = QueueDeclareOptions::durable();
        self.channel.queue_declare(name.into(), options, arguments).await?;
        Ok(())
    }

    async fn publish(&self, id: u64) -> Result<PublisherConfirm> {
        let Scenario { body, headers, .. } = *self.scenario;
        let note = "x".repeat(body.saturating_sub(format!(r#"{{"id":{id},"note":""}}"#).len()));
        let mut json = serde_json::to_vec(&Order { id, note })?;
        json.resize(body.max(json.len()), b' ');
        if self.job.load.poison_of(id) == Some(Poison::Malformed) {
            json.truncate(json.len() - 2);
        }

        let mut properties = BasicProperties::default().with_delivery_mode(2);
        if self.job.load.gzip {
            let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
            gzip.write_all(&json)?;
            (json, properties) = (gzip.finish()?, properties.with_content_encoding("gzip".into()));
        }
        if self.scenario.stamped {
            let user = self.job.url.parse::<AMQPUri>().map_err(anyhow::Error::msg)?.authority.userinfo.username;
            properties = properties.with_user_id(user.into()).with_expiration("3600000".into()).with_priority(9);
        }
        if let Some(keys) = self.job.load.keys {
            properties = properties.with_correlation_id((id % keys).to_string().into());
        }
        if headers > 0 {
            let mut table = FieldTable::default();
            for n in 0..headers {
                table.insert(format!("header-{n}").into(), text("a short value"));
            }
            properties = properties.with_headers(table);
        }
        let to = self.job.queue.as_str().into();
        Ok(self.channel.basic_publish("".into(), to, Default::default(), &json, properties).await?)
    }

    /// Publishes the whole backlog.
    pub async fn fill(&self) -> Result<()> {
        stream::iter(0..self.job.load.messages)
            .map(|id| async move {
                ensure!(self.publish(id).await?.await?.is_ack(), "the broker refused a message");
                Ok(())
            })
            .buffered(1000)
            .try_collect()
            .await
    }

    /// Publishes to a consumer that is up and idle, a message each `gap`. Returns when each was sent.
    pub async fn trickle(&self, gap: Duration) -> Result<Vec<Instant>> {
        while inspect(&self.channel, &self.job.queue).await?.consumer_count() == 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        let mut ticks = tokio::time::interval(gap);
        let mut sent = Vec::new();
        for id in 0..self.job.load.messages {
            ticks.tick().await;
            sent.push(Instant::now());
            self.publish(id).await?;
        }
        Ok(sent)
    }

    /// With the consumer gone, whatever it did not ack is back in the work queue.
    pub async fn check(&self) -> Result<()> {
        self.ensure_drained(&self.job.queue).await?;
        if self.job.load.keys.is_some() {
            self.ensure_drained(&format!("{}.parked", self.job.queue)).await?;
        }
        let due = self.job.load.failures();
        if due > 0 && self.job.load.retry_after.is_none() {
            let copies = inspect(&self.channel, &delay_queue(self.job)).await?.message_count();
            ensure!(u64::from(copies) == due, "{copies} copies for {due} failures");
        }
        if self.job.load.poisoned() > 0 {
            let (copies, due) =
                (inspect(&self.channel, &dlq(self.job)).await?.message_count(), self.job.load.poisoned());
            ensure!(u64::from(copies) == due, "{copies} dead letters for {due} poison messages");
        }
        Ok(())
    }

    async fn ensure_drained(&self, queue: &str) -> Result<()> {
        while inspect(&self.channel, queue).await?.consumer_count() > 0 {}
        while let Some(left) = self.channel.basic_get(queue.into(), Default::default()).await? {
            // An ordered guard's own notes are empty.
            ensure!(left.data.is_empty(), "{} messages in {queue} were not settled", left.message_count + 1);
            left.ack(Default::default()).await?;
        }
        Ok(())
    }

    /// Takes a new channel, since a failed run may have closed this one.
    pub async fn remove(self, connection: &Connection) -> Result<()> {
        let channel = connection.create_channel().await?;
        let name = |suffix: &str| format!("{}{suffix}", self.job.queue);
        let queues = ["", ".dlq", ".dlq.audit", ".suspects", ".parked"].map(name);
        for queue in queues.into_iter().chain([delay_queue(self.job)]) {
            channel.queue_delete(queue.as_str().into(), Default::default()).await?;
            channel.exchange_delete(queue.into(), Default::default()).await?;
        }
        for exchange in [".dlx", ".dlq.in", ".guard"].map(name) {
            channel.exchange_delete(exchange.into(), Default::default()).await?;
        }
        Ok(())
    }
}

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}
