//! Queues that a look or a change would harm, and those that only seem so.

use std::io::Cursor;
use std::time::Duration;

use lapin_poison_guard::dlq::{Error, Filter, Layout, Replay};
use lapin_poison_guard::testing::QueueType;
use lapin_poison_guard::{Message, OnPoison, PoisonGuard, RetryPolicy};
use serde_json::json;

use crate::support::{ctl, env};
use crate::world::{World, class};

on_both! {
    a_guard_s_other_queues_are_refused_for_every_use_with_the_name_of_its_dlq,
    the_work_queue_of_a_guard_with_a_prefix_is_refused,
    a_dlq_named_in_place_of_its_work_queue_gets_the_right_name_back,
    a_queue_that_only_has_such_a_name_is_looked_at,
}

fn ordered() -> PoisonGuard<anyhow::Error> {
    let retry = RetryPolicy::new().delays([Duration::from_secs(600)]);
    PoisonGuard::new(async |_: Message| anyhow::Ok(())).retry(retry).ordered_by(|_| Some("k".into()), OnPoison::Park)
}

/// The error of each way to read from a queue, or to put messages into it as if it were a DLQ.
async fn refusals(world: &World, queue: &str) -> Vec<String> {
    let (all, wrong) = (Filter::default(), world.open(queue).await.risk_delivery_limit(true));
    let right = world.open(&world.dlq).await.risk_delivery_limit(true);
    let results = [
        wrong.browse(&all, drop).await.map(drop),
        wrong.plan(class("A")).await.map(drop),
        wrong.plan_all().await.map(drop),
        wrong.audit(&all).await.map(drop),
        wrong.import(&all, Cursor::new(r#"{"body":"x"}"#), "").await.map(drop),
        wrong.adopt(&world.dlq, &all, "").await.map(drop),
        right.adopt(queue, &all, "").await.map(drop),
        right.adopt(queue, &class("A"), "").await.map(drop),
    ];
    results.into_iter().map(|result| result.unwrap_err().to_string()).collect()
}

async fn a_guard_s_other_queues_are_refused_for_every_use_with_the_name_of_its_dlq(world: World) {
    world.set_up(ordered()).await;
    let dlq = world.open(&world.dlq).await;
    world.publish(&world.dlq, json!({}), "dead").await;
    for suffix in ["", ".parked", ".suspects", ".retry.10m"] {
        let queue = format!("{}{suffix}", world.queue);
        let before = world.depth(&queue).await;
        world.publish(&queue, json!({}), "healthy").await;
        for error in refusals(&world, &queue).await {
            assert!(error.contains(&format!("{:?}", world.dlq)), "{error}");
        }
        if !suffix.is_empty() {
            let replay = Replay::default().to(queue.clone());
            let result = dlq.replay(dlq.plan_all().await.unwrap(), &replay, "").await;
            assert!(matches!(result, Err(Error::NotDeadLetters { .. })), "{result:?}");
        }
        assert_eq!((world.depth(&queue).await, world.depth(&world.dlq).await), (before + 1, 1));
    }
}

async fn the_work_queue_of_a_guard_with_a_prefix_is_refused(world: World) {
    world.declare(&world.queue, QueueType::Classic).await;
    let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(())).retry(RetryPolicy::new().max_attempts(1));
    world.set_up(guard.name_prefix(&world.other)).await;
    world.with_failures(1).await;
    world.publish(&world.queue, json!({}), "healthy").await;
    for error in refusals(&world, &world.queue).await {
        // The fake's exchanges have no arguments to read the prefix from.
        let prefix = if world.url.is_empty() { "<name_prefix>" } else { &world.other };
        assert!(error.contains(&format!("{prefix}.dlq")), "{error}");
    }
    assert_eq!(world.depth(&world.queue).await, 1);
}

async fn a_dlq_named_in_place_of_its_work_queue_gets_the_right_name_back(world: World) {
    world.set_up(ordered()).await;
    let checked = Layout::new(&world.dlq).check(world.endpoint(), 0).await.map(drop);
    let released = world.open(&format!("{}.dlq", world.dlq)).await.release(&world.dlq, "k", "").await;
    for result in [checked, released] {
        assert!(matches!(&result, Err(Error::NotWorkQueue { prefix, .. }) if *prefix == world.queue), "{result:?}");
    }
}

async fn a_queue_that_only_has_such_a_name_is_looked_at(world: World) {
    let parked = format!("{}.parked", world.queue);
    world.declare(&parked, QueueType::Classic).await;
    world.publish(&parked, json!({}), "a parking lot").await;
    assert_eq!(world.bodies(&parked).await, ["a parking lot"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_classic_dlq_is_looked_at_whatever_its_arguments_and_a_stream_is_not() {
    let world = World::real().await;
    // As dramatiq declares its `.XQ`.
    world.declare_with(&world.other, json!({ "x-message-ttl": 604_800_000, "x-max-priority": 3 })).await;
    world.publish(&world.other, json!({}), "task").await;
    for _look in 0..2 {
        assert_eq!(world.bodies(&world.other).await, ["task"]);
    }
    world.declare_with(&world.dlq, json!({ "x-queue-type": "stream" })).await;
    let error = world.open(&world.dlq).await.risk_delivery_limit(true).plan_all().await.unwrap_err();
    assert!(error.to_string().contains("is a stream"), "{error}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn relaxed_checks_on_redeclaration_do_not_pass_a_quorum_queue_off_as_classic_needs_ctl() {
    let relax = async |on: bool| {
        ctl(&["eval", &format!("application:set_env(rabbit, quorum_relaxed_checks_on_redeclaration, {on}).")]).await
    };
    let world = World::real().await;
    world.declare(&world.other, QueueType::Quorum).await;
    world.publish(&world.other, json!({}), "precious").await;
    relax(true).await;
    // This is what the setting allows.
    world.declare(&world.other, QueueType::Classic).await;
    let (dlq, mut refused) = (world.open(&world.other).await, 0);
    for _ in 0..22 {
        refused += u32::from(matches!(dlq.browse(&Filter::default(), drop).await, Err(Error::UnknownLimit(_))));
    }
    relax(false).await;
    assert_eq!((refused, world.depth(&world.other).await), (22, 1));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_delayed_retry_policy_hides_nothing_in_a_new_dlq_and_is_named_in_one_of_format_1_needs_ctl() {
    if !env("RABBITMQ_VERSION").starts_with("4.") || env("RABBITMQ_VERSION").starts_with("4.2") {
        // Earlier brokers refuse the policy.
        return;
    }
    let world = World::real().await;
    let keys = r#"{"delayed-retry-type":"failed","delayed-retry-min":600000}"#;
    ctl(&["set_policy", "--apply-to", "quorum_queues", &world.queue, &format!("^{}", world.queue), keys]).await;
    world.with_failures(3).await;
    world.declare_with(&world.other, json!({ "x-queue-type": "quorum", "x-delivery-limit": i32::MAX })).await;
    world.publish(&world.other, json!({}), "old").await;
    let looks = [world.bodies(&world.dlq).await.len(), world.bodies(&world.dlq).await.len()];
    let planned = world.open(&world.other).await.plan(Filter::default()).await;
    ctl(&["clear_policy", &world.queue]).await;
    assert_eq!(looks, [3, 3]);
    assert!(matches!(&planned, Err(error @ Error::Vanished(_)) if error.to_string().contains("delayed-retry")));
}
