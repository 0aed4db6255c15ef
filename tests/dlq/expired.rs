//! What a policy expires from a guard's own queues into its DLQ, and what a replay takes off.

use lapin::BasicProperties;
use lapin_poison_guard::dlq::{Edit, Filter, Replay};
use lapin_poison_guard::testing::QueueType;
use lapin_poison_guard::{Message, OnPoison, PoisonGuard};
use serde_json::{Value, json};

use crate::world::{World, table};

/// An ordered guard's DLQ, with two parked messages and a marker that have expired into it.
async fn scene() -> World {
    let world = World::real().await;
    // A quorum queue with a single active consumer would refuse the test's `basic.get`.
    world.declare(&world.queue, QueueType::Classic).await;
    let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(()));
    world.set_up(guard.ordered_by(|_| Some("k".into()), OnPoison::Park)).await;
    let parked = format!("{}.parked", world.queue);
    world.channel().queue_purge(world.queue.as_str().into(), Default::default()).await.unwrap();
    let message = |position: u64| {
        json!({
            "dlq-original-queue": world.queue, "dlq-original-exchange": "shop", "dlq-original-routing-key": "order",
            "dlq-order-key": "k", "dlq-order-position": position, "dlq-order-last": 9,
            "dlq-expires-at": 1, "dlq-strikes": 2, "x-retry-count": 3,
        })
    };
    let marker = json!({ "dlq-original-queue": world.queue, "dlq-order-key": "k", "dlq-order-token": "6" });
    for (headers, body) in [(marker, ""), (message(7), "first"), (message(8), "")] {
        let properties = BasicProperties::default().with_headers(table(&headers)).with_expiration("1".into());
        let (exchange, key) = (format!("{}.guard", world.queue).into(), parked.as_str().into());
        let sent = world.channel().basic_publish(exchange, key, Default::default(), body.as_bytes(), properties);
        sent.await.unwrap().await.unwrap();
    }
    world.wait_for(&world.dlq, |depth| depth == 3).await;
    world
}

async fn take_headers(world: &World) -> Vec<Value> {
    let mut all = Vec::new();
    while let Some(got) = world.channel().basic_get(world.queue.as_str().into(), Default::default()).await.unwrap() {
        got.ack(Default::default()).await.unwrap();
        let names = got.properties.headers().iter().flatten().map(|(name, _)| name.as_str());
        let names = names
            .filter(|name| !["dlq-original-", "dlq-replay", "dlq-edit"].iter().any(|start| name.starts_with(start)));
        all.push(names.map(|name| (name, crate::support::header(&got.properties, name))).collect());
    }
    all
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_replay_keeps_the_key_and_position_alone_and_sends_no_marker() {
    let world = scene().await;
    let dlq = world.open(&world.dlq).await;
    let facts = async || {
        let entries = world.entries(&world.dlq).await;
        json!(Vec::from_iter(entries.iter().map(|it| json!([it.is_note(), it.cause, it.queue, it.parked_key]))))
    };
    let (note, message) = (json!([true, "expired", world.queue, null]), json!([false, "expired", world.queue, "k"]));
    assert_eq!(facts().await, json!([note, message, message]));
    // Neither an edit nor a trip through a file changes what they are.
    let outcome = dlq.edit_all(dlq.plan_all().await.unwrap(), &Edit::default().set_header("a", "b"), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.unchanged), (2, 1));
    let mut file = Vec::new();
    dlq.export(&Filter::default(), &mut file).await.unwrap();
    world.channel().queue_purge(world.dlq.as_str().into(), Default::default()).await.unwrap();
    dlq.import(&Filter::default(), std::io::Cursor::new(file), "").await.unwrap();
    assert_eq!(facts().await, json!([note, message, message]));

    let outcome = dlq.replay(dlq.plan_all().await.unwrap(), &Replay::default(), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.notes, outcome.skipped, world.depth(&world.dlq).await), (2, 1, 0, 0));
    let sent = ["7", "8"].map(|position| json!({ "a": "b", "dlq-order-key": "k", "dlq-order-position": position }));
    assert_eq!(take_headers(&world).await, sent);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_discard_releases_each_position_and_nothing_for_a_marker() {
    let world = scene().await;
    let dlq = world.open(&world.dlq).await;
    let plan = dlq.plan(Filter::default()).await.unwrap();
    assert_eq!(Vec::from_iter(plan.parked_keys()), ["k"]);
    let outcome = dlq.discard(plan, "").await.unwrap();
    assert_eq!((outcome.changed, outcome.released), (3, 2));
    let notes = take_headers(&world).await;
    let tokens = notes.iter().map(|note| json!([note["dlq-order-token"], note["dlq-order-release"].is_string()]));
    assert_eq!(json!(Vec::from_iter(tokens)), json!([["7", true], ["8", true]]));
}
