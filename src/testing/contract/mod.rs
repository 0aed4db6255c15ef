//! What the guard relies on in a broker. Each case runs on the fake and on RabbitMQ, so that the two cannot drift.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::BasicNackOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, ExchangeKind};
use tokio::time::{Instant, timeout};

use super::{FakeBroker, Requeue, Version};
use crate::Endpoint;
use crate::broker::{
    Channel, Connection, Deliveries, Delivery, Envelope, Object, Receipt, Refusal, authenticated_user, reply_code,
};
use crate::header::{DEATH, DELIVERY_COUNT, Lookup};
use crate::support::{PATIENCE, Rig, table, text, unique, url, wait_until};
use crate::topology::is_absent;

const KINDS: [&str; 2] = ["quorum", "classic"];

enum Broker {
    Fake(FakeBroker),
    Real(Box<Rig>),
}

struct World {
    broker: Broker,
    version: Version,
    connection: Arc<dyn Connection>,
}

struct Reader {
    channel: Arc<dyn Channel>,
    deliveries: Deliveries,
}

impl World {
    async fn new(broker: Broker, version: Version) -> Self {
        let endpoint: Endpoint = match &broker {
            Broker::Fake(fake) => fake.into(),
            Broker::Real(rig) => (&rig.url).into(),
        };
        Self { broker, version, connection: endpoint.connect().await.unwrap() }
    }

    fn name(&self, suffix: &str) -> String {
        match &self.broker {
            Broker::Fake(_) => suffix.into(),
            Broker::Real(rig) => rig.name(suffix),
        }
    }

    async fn channel(&self) -> Arc<dyn Channel> {
        self.connection.channel().await.unwrap()
    }

    async fn queue(&self, suffix: &str, kind: &str, arguments: &[(&str, AMQPValue)]) -> String {
        let arguments = table(arguments.iter().cloned().chain([("x-queue-type", text(kind))]));
        self.channel().await.declare(&Object::Queue { name: self.name(suffix), arguments }).await.unwrap();
        self.name(suffix)
    }

    /// A queue that the direct exchange of the same name reaches with the key "in".
    async fn bound_queue(&self, suffix: &str) -> String {
        let (name, channel) = (self.queue(suffix, "quorum", &[]).await, self.channel().await);
        channel.declare(&Object::Exchange { name: name.clone(), kind: ExchangeKind::Direct }).await.unwrap();
        let binding = Object::Binding { queue: name.clone(), exchange: name.clone(), key: "in".into() };
        channel.declare(&binding).await.unwrap();
        name
    }

    async fn send(&self, batch: &[Envelope]) {
        assert!(self.channel().await.publish(batch).await.iter().all(Result::is_ok));
    }

    /// Publishes one message for each byte.
    async fn fill(&self, queue: &str, bodies: &str) {
        self.send(&bodies.bytes().map(|body| envelope("", queue, body)).collect::<Vec<_>>()).await;
    }

    async fn read(&self, queue: &str, prefetch: u16) -> Reader {
        let channel = self.channel().await;
        Reader { deliveries: channel.consume(queue, prefetch, FieldTable::default()).await.unwrap(), channel }
    }

    /// Waits until the queue has so many ready messages and consumers.
    async fn expect(&self, queue: &str, ready: u32, consumers: u32) {
        let channel = self.channel().await;
        wait_until(&format!("{queue} has {ready} ready and {consumers} consumers"), async || {
            let state = channel.inspect(queue).await.unwrap();
            (state.ready, state.consumers) == (ready, consumers)
        })
        .await;
    }

    /// Gives back the `count` messages of a queue, as another client that looks at them does.
    async fn look(&self, queue: &str, count: u32, requeue: Requeue) {
        match &self.broker {
            Broker::Fake(fake) => fake.look(queue, requeue),
            Broker::Real(rig) => {
                let channel = rig.connection.create_channel().await.unwrap();
                for _ in 0..count {
                    channel.basic_get(queue.into(), Default::default()).await.unwrap().unwrap();
                }
                if requeue == Requeue::Nack {
                    channel.basic_nack(count.into(), BasicNackOptions { multiple: true, requeue: true }).await.unwrap();
                    self.expect(queue, count, 0).await;
                }
                channel.close(200, "OK".into()).await.unwrap();
            }
        }
    }

    /// The counters that this version shows after so many requeues, of which so many were failures.
    fn counters(&self, requeues: u64, failures: u64) -> [Option<u64>; 2] {
        let counts = if self.version == Version::V4_3 { [failures, requeues] } else { [requeues, 0] };
        counts.map(|count| (count > 0).then_some(count))
    }

    /// Closes a reader, and waits for the requeue that leaves `ready` messages.
    async fn close(&self, reader: Reader, queue: &str, ready: u32) {
        reader.channel.close().await;
        self.expect(queue, ready, 0).await;
    }
}

impl Reader {
    async fn item(&mut self) -> Option<lapin::Result<Delivery>> {
        timeout(PATIENCE, self.deliveries.next()).await.expect("the consumer hears something")
    }

    async fn next(&mut self) -> Delivery {
        self.item().await.unwrap().unwrap()
    }

    async fn bodies(&mut self, count: usize) -> String {
        let mut bodies = String::new();
        for _ in 0..count {
            bodies.push(self.next().await.envelope.body[0].into());
        }
        bodies
    }
}

fn envelope(exchange: &str, key: &str, body: u8) -> Envelope {
    Envelope { exchange: exchange.into(), routing_key: key.into(), body: vec![body].into(), ..Envelope::default() }
}

fn dead_letters_to(exchange: &str, and: (&'static str, AMQPValue)) -> [(&'static str, AMQPValue); 5] {
    [
        ("x-dead-letter-exchange", text(exchange)),
        ("x-dead-letter-routing-key", text("in")),
        ("x-dead-letter-strategy", text("at-least-once")),
        ("x-overflow", text("reject-publish")),
        and,
    ]
}

/// The queue, reason and count of each `x-death` entry.
fn deaths(delivery: &Delivery) -> Vec<(&str, &str, u64)> {
    let entries = delivery.envelope.properties.tables(DEATH);
    entries.filter_map(|death| Some((death.text("queue")?, death.text("reason")?, death.count("count")?))).collect()
}

/// `x-delivery-count` and `x-acquired-count`.
fn counters(delivery: &Delivery) -> [Option<u64>; 2] {
    [DELIVERY_COUNT, "x-acquired-count"].map(|name| delivery.envelope.properties.count(name))
}

fn real_version() -> Version {
    let version = std::env::var("RABBITMQ_VERSION").unwrap_or("4.3".into());
    match version.split('.').take(2).map(|part| part.parse().unwrap()).collect::<Vec<u32>>()[..] {
        [3, _] => Version::V3_13,
        [4, ..=2] => Version::V4_2,
        _ => Version::V4_3,
    }
}

macro_rules! contract {
    ($(async fn $name:ident($world:ident) $body:block)*) => {
        $(async fn $name($world: World) $body)*

        mod on_the_fake {
            use super::*;
            $(#[tokio::test(start_paused = true)]
            async fn $name() {
                for version in [Version::V3_13, Version::V4_2, Version::V4_3] {
                    super::$name(World::new(Broker::Fake(FakeBroker::with_version(version)), version).await).await;
                }
            })*
        }

        mod on_rabbitmq {
            use super::*;
            $(#[tokio::test]
            #[ignore = "needs RabbitMQ: run scripts/test"]
            async fn $name() {
                let rig = Rig::at(&url(), &unique("contract")).await;
                super::$name(World::new(Broker::Real(rig.into()), real_version()).await).await;
            })*
        }
    };
}

mod limits;
mod messages;

#[tokio::test(start_paused = true)]
async fn a_process_loses_only_its_own_connections_and_a_killed_one_gets_no_more() {
    let broker = FakeBroker::new();
    broker.publish("orders", "a");
    let (cut, other) = (broker.process(), broker.process());
    let connect = async |process| timeout(PATIENCE, Endpoint::from(process).connect()).await.map(Result::unwrap);
    let (first, second) = (connect(&cut).await.unwrap(), connect(&other).await.unwrap());
    let channel = first.channel().await.unwrap();
    channel.get("orders").await.unwrap().unwrap();
    cut.drop_connections();
    assert!(!first.is_open() && second.is_open() && broker.messages("orders").len() == 1);
    let third = connect(&cut).await.unwrap();
    cut.kill();
    assert!(!third.is_open() && second.is_open() && connect(&cut).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_policy_and_the_brokers_time_out_act_as_the_arguments_do() {
    let broker = FakeBroker::with_version(Version::V4_2);
    broker.set_policy("orders", super::Policy::MaxLength(2));
    broker.set_consumer_timeout(Duration::from_secs(5));
    ["a", "b", "c"].into_iter().for_each(|body| broker.publish("orders", body));
    broker.set_policy("orders", super::Policy::MessageTtl(Duration::from_secs(1)));
    let world = World::new(Broker::Fake(broker.clone()), Version::V4_2).await;
    let mut reader = world.read("orders", 2).await;
    assert_eq!(reader.bodies(2).await, "bc");
    broker.publish("orders", "d");
    world.expect("orders", 0, 1).await;
    assert_eq!(reply_code(&reader.item().await.unwrap().unwrap_err()), Some(406));
}
