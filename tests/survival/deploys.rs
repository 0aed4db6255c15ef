//! Messages that the guard holds and will not run: at SIGTERM, and ahead of `consumer_timeout`.

use lapin::types::AMQPValue;

use crate::consumer::{Act, Entry};
use crate::scene::{MATRIX, Scene, for_each};
use crate::support::{Kind, url};

async fn deploy_25_times(entry: Entry, kind: Kind, millis: u64) {
    let mut scene = Scene::new(entry, kind).await.busy();
    for deploy in 0..25 {
        let backlog = scene.rig.depth(&scene.rig.queue).await;
        scene.send(120u32.saturating_sub(backlog), millis, |_| Act::Succeed).await;
        let begun = scene.ledger.calls.len();
        scene.start();
        scene.until("it is at work", async |scene| scene.ledger.calls.len() > begun).await;
        let status = scene.terminate().await;
        assert!(status.success(), "deploy {deploy}: {status}");
    }
    (scene.plan.concurrency, scene.plan.prefetch) = (Some(128), Some(128));
    scene.start();
    scene.finish().await;
    println!("{millis} ms, {entry:?}, {kind:?}: {} sent, {} handed back", scene.sent.len(), scene.ledger.handed_back);
    assert!(scene.ledger.handed_back > 0);
    scene.assert_no_repeats();
    assert!(scene.quarantined.is_empty());
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn twenty_five_deploys_with_fast_handlers_repeat_nothing_and_spend_no_attempt() {
    for_each(MATRIX, |(entry, kind)| deploy_25_times(entry, kind, 20)).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn twenty_five_deploys_with_slow_handlers_repeat_nothing_and_spend_no_attempt() {
    for_each(MATRIX, |(entry, kind)| deploy_25_times(entry, kind, 2000)).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn rolling_deploys_under_a_trickle_of_messages_repeat_nothing() {
    for_each(MATRIX, async |(entry, kind)| {
        let mut scene = Scene::new(entry, kind).await.busy();
        scene.start_consuming().await;
        for _ in 0..10 {
            scene.start_consuming().await;
            // The prefetch is not full, so deliveries are on their way when the old process cancels.
            for step in 0..30 {
                scene.send(2, 1, |_| Act::Succeed).await;
                if step == 10 {
                    scene.signal(0, "TERM");
                }
            }
            assert!(scene.ended().await.success());
        }
        scene.finish().await;
        // A quorum queue requeues and counts a delivery that the cancel overtakes, and no client can stop it.
        let most = if kind == Kind::Quorum { 2 } else { 1 };
        for (id, attempts) in &scene.ledger.calls {
            assert!(attempts.len() == 1 && attempts[0] <= most, "message {id} ran as attempts {attempts:?}");
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_handler_that_outlasts_the_grace_period_spends_no_attempt() {
    for_each(MATRIX, async |(entry, kind)| {
        let mut scene = Scene::new(entry, kind).await;
        scene.plan.grace_millis = Some(100);
        scene.send(1, 3_600_000, |_| Act::Succeed).await;
        for deploy in 1..=6 {
            scene.start();
            scene.until("it runs", async |scene| scene.ledger.calls.values().flatten().count() == deploy).await;
            assert!(scene.terminate().await.success());
        }
        assert_eq!(scene.ledger.calls[&0], [1; 6]);
        scene.rig.wait_for_depth(&scene.rig.queue, 1).await;
    })
    .await;
}

/// All of the backlog is prefetched, it takes 16 s, and the broker allows a delivery 6 s.
async fn slower_than_the_consumer_timeout(entry: Entry, kind: Kind, told: Option<u64>) -> Scene {
    let mut scene = Scene::without_queue(&url(), entry).await;
    scene.rig.declare(&scene.rig.queue, kind, [("x-consumer-timeout", AMQPValue::LongInt(6000))]).await;
    (scene.plan.consumer_timeout_millis, scene.plan.prefetch) = (told, Some(64));
    scene.send(40, 400, |_| Act::Succeed).await;
    scene.start();
    scene.finish().await;
    assert!(scene.quarantined.is_empty());
    scene
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn prefetched_messages_are_handed_back_ahead_of_the_consumer_timeout_at_no_cost() {
    for_each(MATRIX.into_iter().filter(|(_, kind)| kind.has_consumer_timeout()), async |(entry, kind)| {
        let scene = slower_than_the_consumer_timeout(entry, kind, Some(6000)).await;
        scene.assert_no_repeats();
        assert!(scene.ledger.handed_back > 0 && scene.ledger.errors.is_empty() && scene.ledger.reconnects == 0);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn consume_learns_a_short_consumer_timeout_when_it_first_strikes() {
    let scene = slower_than_the_consumer_timeout(Entry::Consume, Kind::Quorum, None).await;
    assert_eq!(scene.ledger.reconnects, 1);
}
