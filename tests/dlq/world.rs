//! A broker for one test, real or fake, with names of the test's own.

#![allow(dead_code, reason = "the CLI's tests use a part, and need a feature")]

use std::io::Cursor;

use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Connection};
use lapin_poison_guard::dlq::{Dlq, Entry, Filter, Layout, Uuid};
use lapin_poison_guard::testing::{FakeBroker, QueueType};
use lapin_poison_guard::{Endpoint, PoisonGuard};
use serde_json::{Value, json};

use crate::support::{Running, connect, unique, url, wait_until};

/// The names that tests use, after the work queue's.
const SUFFIXES: &str = " .guard .dlx .suspects .parked .dlq .dlq.in .dlq.audit .retry.1s .retry.5s .retry.1m \
                        .retry.10m .retry.10ms .other .other.in .other.audit .other.dlq .other.dlq.in \
                        .other.dlq.audit .shop .guarded .other.guard .other.dlx .other.suspects";

pub struct World {
    /// The work queue.
    pub queue: String,
    pub dlq: String,
    /// A name for one more queue.
    pub other: String,
    pub fake: FakeBroker,
    /// Empty on the fake.
    pub url: String,
    real: Option<(Connection, Channel)>,
}

impl World {
    pub fn fake() -> Self {
        let queue = unique("dlq-test");
        let (dlq, other) = (format!("{queue}.dlq"), format!("{queue}.other"));
        Self { queue, dlq, other, fake: FakeBroker::new(), url: String::new(), real: None }
    }

    pub async fn real() -> Self {
        Self::at(&url()).await
    }

    pub async fn at(url: &str) -> Self {
        let connection = connect(url).await;
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        let mut world = Self::fake();
        (world.real, world.url) = (Some((connection, channel)), url.into());
        world
    }

    pub fn endpoint(&self) -> Endpoint {
        if self.real.is_some() { self.url.as_str().into() } else { (&self.fake).into() }
    }

    pub fn user(&self) -> String {
        self.url.parse::<AMQPUri>().unwrap().authority.userinfo.username
    }

    pub fn vhost(&self) -> String {
        self.url.parse::<AMQPUri>().unwrap().vhost
    }

    /// Runs a guard just long enough for it to declare what it needs.
    pub async fn set_up(&self, guard: PoisonGuard<anyhow::Error>) {
        let (endpoint, queue) = (self.endpoint(), self.queue.clone());
        let running = Running::spawn(guard, async move |guard| guard.consume(endpoint, &queue).await);
        let layout = Layout::new(&self.queue);
        let consuming = async || layout.check(self.endpoint(), 0).await.unwrap()[0].consumers == Some(1);
        wait_until("the guard consumes", consuming).await;
        running.stop().await;
    }

    pub async fn delete(&self, queue: &str) {
        if self.real.is_some() {
            self.channel().queue_delete(queue.into(), Default::default()).await.unwrap();
        }
    }

    pub fn channel(&self) -> &Channel {
        &self.real.as_ref().expect("the broker is real").1
    }

    pub async fn new_channel(&self) -> Channel {
        self.real.as_ref().expect("the broker is real").0.create_channel().await.unwrap()
    }

    pub async fn open(&self, name: &str) -> Dlq {
        Dlq::connect(self.endpoint(), name).await.unwrap()
    }

    /// Declares a classic work queue, and fills the DLQ with these lines of an export.
    pub async fn with(&self, lines: impl IntoIterator<Item = Value>) -> Dlq {
        self.declare(&self.queue, QueueType::Classic).await;
        let dlq = self.open(&self.dlq).await;
        let file: String = lines.into_iter().map(|line| format!("{line}\n")).collect();
        dlq.import(&Filter::default(), Cursor::new(file), "").await.unwrap();
        dlq
    }

    /// Fills the DLQ with the bodies "0", "1" and so on.
    pub async fn with_failures(&self, count: u64) -> Dlq {
        self.with((0..count).map(|number| self.failure(number))).await
    }

    /// A line of an export, of the class `Even` or `Odd`, that failed `number` minutes after [`EPOCH`].
    pub fn failure(&self, number: u64) -> Value {
        json!({
            "routing_key": "order.created",
            "properties": { "correlation_id": format!("c{number}") },
            "headers": {
                "dlq-id": id(number),
                "dlq-original-queue": self.queue,
                "dlq-original-exchange": "shop",
                "dlq-original-routing-key": format!("order.{}", number % 3),
                "dlq-exception-class": if number.is_multiple_of(2) { "Even" } else { "Odd" },
                "dlq-failure-reason": format!("order {number} failed"),
                "dlq-cause": if number < 4 { "exhausted" } else { "panic" },
                "dlq-consumer-version": if number < 8 { "1.0" } else { "1.1" },
                "dlq-attempts": 5,
                "dlq-last-failure-at": EPOCH + number * 60,
                "tenant": { "$i32": number % 5 },
            },
            "body": number.to_string(),
        })
    }

    pub async fn declare(&self, queue: &str, kind: QueueType) {
        if self.real.is_none() {
            return self.fake.declare(queue, kind);
        }
        let kind = if kind == QueueType::Quorum { "quorum" } else { "classic" };
        self.declare_with(queue, json!({ "x-queue-type": kind })).await;
    }

    pub async fn declare_with(&self, queue: &str, arguments: Value) {
        self.channel().queue_declare(queue.into(), QueueDeclareOptions::durable(), table(&arguments)).await.unwrap();
    }

    pub async fn publish(&self, queue: &str, headers: Value, body: &str) {
        let properties = BasicProperties::default().with_headers(table(&headers));
        self.publish_with(queue, properties, body.as_bytes()).await;
    }

    pub async fn publish_with(&self, queue: &str, properties: BasicProperties, body: &[u8]) {
        if self.real.is_none() {
            return self.fake.publish_with(queue, queue, properties, body.to_vec());
        }
        let publish = self.channel().basic_publish("".into(), queue.into(), Default::default(), body, properties);
        assert!(publish.await.unwrap().await.unwrap().is_ack());
    }

    pub async fn depth(&self, queue: &str) -> usize {
        if self.real.is_none() {
            return self.fake.messages(queue).len();
        }
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        self.channel().queue_declare(queue.into(), passive, Default::default()).await.unwrap().message_count() as usize
    }

    pub async fn wait_for(&self, queue: &str, depth: impl Fn(usize) -> bool) {
        wait_until(&format!("{queue} has the right depth"), async || depth(self.depth(queue).await)).await;
    }

    pub async fn entries(&self, queue: &str) -> Vec<Entry> {
        let mut entries = Vec::new();
        let view = self.open(queue).await.browse(&Filter::default(), |entry| entries.push(entry)).await.unwrap();
        assert!(view.complete);
        entries
    }

    pub async fn bodies(&self, queue: &str) -> Vec<String> {
        self.entries(queue).await.iter().map(body).collect()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let clean = async {
            let connection = Connection::connect(&self.url, Default::default()).await?;
            let channel = connection.create_channel().await?;
            for suffix in SUFFIXES.split(' ') {
                channel.queue_delete(format!("{}{suffix}", self.queue).into(), Default::default()).await?;
                channel.exchange_delete(format!("{}{suffix}", self.queue).into(), Default::default()).await?;
            }
            connection.close(200, "OK".into()).await
        };
        if self.real.is_some() {
            std::thread::scope(|scope| _ = scope.spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(clean)));
        }
    }
}

/// 2026-03-01T00:00:00Z
pub const EPOCH: u64 = 1_772_323_200;

pub fn id(number: u64) -> Uuid {
    Uuid::from_u64_pair(7, number)
}

pub fn class(name: &str) -> Filter {
    Filter::default().error_name(name)
}

pub fn body(entry: &Entry) -> String {
    String::from_utf8_lossy(entry.body()).into()
}

pub fn numbers(numbers: impl IntoIterator<Item = u64>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}

pub fn table(object: &Value) -> FieldTable {
    fn value(json: &Value) -> AMQPValue {
        match json {
            Value::String(text) => AMQPValue::LongString(text.as_str().into()),
            Value::Number(number) => number.as_i64().unwrap().into(),
            Value::Bool(value) => (*value).into(),
            Value::Array(values) => AMQPValue::FieldArray(values.iter().map(value).collect::<Vec<_>>().into()),
            Value::Object(_) => AMQPValue::FieldTable(table(json)),
            Value::Null => AMQPValue::Void,
        }
    }
    let entries = object.as_object().unwrap().iter().map(|(name, json)| (name.as_str().into(), value(json)));
    entries.collect::<std::collections::BTreeMap<_, _>>().into()
}
