//! The DLQ together with a running guard.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin_poison_guard::dlq::{Filter, Halt, Health, Layout, Replay};
use lapin_poison_guard::testing::QueueType;
use lapin_poison_guard::{Message, PoisonGuard, RetryPolicy};
use serde_json::json;

use crate::changing::canary;
use crate::support::{Running, wait_until};
use crate::world::{World, numbers};

on_both! {
    a_replayed_message_gets_fresh_attempts_and_one_that_fails_again_is_not_replayed_again,
    canaries_that_come_back_stop_the_replay,
    canaries_that_wait_for_a_retry_stop_the_replay,
    canaries_that_succeed_let_the_rest_follow,
    a_check_finds_what_is_missing_and_reports_depths,
}

/// The route and attempt of each call of the handler.
type Calls = Arc<Mutex<Vec<(String, String, u32)>>>;

fn twice() -> RetryPolicy {
    RetryPolicy::new().max_attempts(2).delays([Duration::from_millis(10)])
}

/// Starts a guard whose handler always fails, or never does.
async fn start(world: &World, policy: RetryPolicy, fails: bool) -> (Running, Calls) {
    let calls = Calls::default();
    let seen = calls.clone();
    let guard = PoisonGuard::new(move |message: Message| {
        seen.lock().unwrap().push((message.exchange().into(), message.routing_key().into(), message.attempt()));
        async move { if fails { Err(anyhow::anyhow!("still broken")) } else { Ok(()) } }
    });
    let (endpoint, queue) = (world.endpoint(), world.queue.clone());
    let guard = guard.retry(policy);
    let layout = Layout::of(&guard, &queue).unwrap();
    let running = Running::spawn(guard, async move |guard| guard.consume(endpoint, &queue).await);
    let consuming = async || layout.check(world.endpoint(), 0).await.unwrap()[0].consumers == Some(1);
    wait_until("the guard consumes", consuming).await;
    (running, calls)
}

async fn a_replayed_message_gets_fresh_attempts_and_one_that_fails_again_is_not_replayed_again(world: World) {
    let dlq = world.with([world.failure(1)]).await;
    let (guard, calls) = start(&world, twice(), true).await;
    for replays in 1..=2 {
        let (first, stale) = (dlq.plan(Filter::default()).await.unwrap(), dlq.plan(Filter::default()).await.unwrap());
        assert_eq!(dlq.replay(first, &Replay::default(), "").await.unwrap().changed, 1);
        world.wait_for(&world.dlq, |depth| depth == 1).await;
        assert_eq!(dlq.replay(stale, &Replay::default(), "").await.unwrap().changed, 0);
        let entry = world.entries(&world.dlq).await.remove(0);
        assert_eq!((entry.replays, entry.attempts, entry.reason.as_deref()), (replays, Some(2), Some("still broken")));
    }
    guard.stop().await;
    assert_eq!(*calls.lock().unwrap(), [1, 2, 1, 2].map(|attempt| ("shop".into(), "order.1".into(), attempt)));
}

async fn canaries_that_come_back_stop_the_replay(world: World) {
    let dlq = world.with_failures(10).await;
    let (guard, calls) = start(&world, twice(), true).await;
    let plan = dlq.plan(Filter::default()).await.unwrap();
    let outcome = dlq.replay(plan, &canary(2, Duration::from_secs(60)), "").await.unwrap();
    assert!(matches!(outcome.halt, Some(Halt::CameBack(1..=2))) && outcome.changed == 2, "{outcome:?}");
    world.wait_for(&world.dlq, |depth| depth == 10).await;
    guard.stop().await;
    assert_eq!(world.bodies(&world.dlq).await[..8], numbers(2..10));
    assert_eq!(calls.lock().unwrap().len(), 4);
}

async fn canaries_that_wait_for_a_retry_stop_the_replay(world: World) {
    let dlq = world.with_failures(10).await;
    let (guard, _) = start(&world, RetryPolicy::new().delays([Duration::from_secs(600)]), true).await;
    let plan = dlq.plan(Filter::default()).await.unwrap();
    let outcome = dlq.replay(plan, &canary(2, Duration::from_secs(8)), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.halt), (2, Some(Halt::Retrying(format!("{}.retry.10m", world.queue)))));
    guard.stop().await;
}

async fn canaries_that_succeed_let_the_rest_follow(world: World) {
    let dlq = world.with_failures(10).await;
    let (guard, calls) = start(&world, twice(), false).await;
    let plan = dlq.plan(Filter::default()).await.unwrap();
    let outcome = dlq.replay(plan, &canary(2, Duration::from_secs(3)), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.halt), (10, None));
    wait_until("all are handled", async || calls.lock().unwrap().len() == 10).await;
    guard.stop().await;
}

async fn a_check_finds_what_is_missing_and_reports_depths(world: World) {
    start(&world, twice(), false).await.0.stop().await;
    let faults = async |policy: RetryPolicy, max_dead| {
        let findings = Layout::new(&world.queue).retry(&policy).check(world.endpoint(), max_dead).await.unwrap();
        let faults = findings.into_iter().filter(|finding| finding.health != Health::Ok);
        json!(Vec::from_iter(faults.map(|it| json!([it.name.replace(&world.queue, "q"), it.health, it.ready]))))
    };
    assert_eq!(faults(twice(), 0).await, json!([]));
    world.publish(&world.dlq, json!({}), "dead").await;
    assert_eq!(faults(twice(), 1).await, json!([]));
    assert_eq!(faults(twice(), 0).await, json!([["q.dlq", "warning", 1]]));
    let slower = || twice().delays([Duration::from_secs(5)]);
    assert_eq!(faults(slower(), 1).await, json!([["q.retry.5s", "critical", null]]));
    world.declare(&format!("{}.retry.5s", world.queue), QueueType::Classic).await;
    world.publish(&world.queue, json!({}), "waiting").await;
    assert_eq!(faults(slower(), 1).await, json!([["q", "warning", 1], ["q.retry.5s", "warning", 0]]));
}
