//! Alarms and restarts, on a broker that only these tests use.

use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use crate::connections::mixed;
use crate::consumer::{Act, Entry};
use crate::nodes::{Alarm, Broker};
use crate::scene::{Scene, for_each};
use crate::support::{Kind, Rig, env};

/// One broker of the version under test, for one test at a time.
async fn broker() -> MappedMutexGuard<'static, Broker> {
    static BROKER: Mutex<Option<Broker>> = Mutex::const_new(None);
    let mut slot = BROKER.lock().await;
    if slot.is_none() {
        let version = env("RABBITMQ_VERSION");
        *slot = Some(Broker::start(&["--version", version.rsplit_once('.').unwrap().0]).await);
    }
    MutexGuard::map(slot, |slot| slot.as_mut().unwrap())
}

/// Starts a consumer of a backlog under an alarm, and waits until its copies are stuck.
async fn stall(broker: &Broker, alarm: Alarm, scenes: &mut [Scene]) {
    for scene in scenes.iter_mut() {
        scene.send(200, 0, mixed).await;
    }
    broker.alarm(alarm, true).await;
    for_each(scenes, async |scene| {
        scene.start();
        scene.until_logged("may be under an alarm", 1).await;
    })
    .await;
}

async fn scenes<const N: usize>(broker: &Broker, entries: [Entry; N]) -> Vec<Scene> {
    let scene = async |entry| Scene::on(&broker.urls[0], entry, Kind::Quorum).await.busy();
    futures_util::future::join_all(entries.map(scene)).await
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn under_an_alarm_the_guard_waits_and_makes_no_duplicate_needs_ctl() {
    let broker = broker().await;
    let mut scenes = scenes(&broker, [Entry::Consume, Entry::Wrap]).await;
    stall(&broker, Alarm::Memory, &mut scenes).await;
    // `consume` acks on a connection that does not publish, so its healthy messages still flow.
    scenes[0].until_successes(180).await;
    broker.alarm(Alarm::Memory, false).await;
    for_each(&mut scenes, async |scene| {
        scene.finish().await;
        scene.assert_only_poison_is_quarantined("non-retryable");
        scene.assert_no_repeats();
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_shutdown_under_an_alarm_ends_and_loses_nothing_needs_ctl() {
    let broker = broker().await;
    let mut scenes = scenes(&broker, [Entry::Consume, Entry::Wrap]).await;
    scenes.iter_mut().for_each(|scene| scene.plan.grace_millis = Some(1000));
    stall(&broker, Alarm::Disk, &mut scenes).await;
    for_each(&mut scenes, async |scene| assert!(scene.terminate().await.success())).await;
    broker.alarm(Alarm::Disk, false).await;
    for_each(&mut scenes, async |scene| {
        scene.start();
        scene.finish().await;
        scene.assert_only_poison_is_quarantined("non-retryable");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn consume_resumes_after_the_broker_is_killed_and_restarted_needs_ctl() {
    let broker = broker().await;
    let scene = async |kind| Scene::on(&broker.urls[0], Entry::Consume, kind).await.busy();
    let mut scenes = [scene(Kind::Quorum).await, scene(Kind::Classic).await];
    for_each(&mut scenes, async |scene| scene.send(220, 100, mixed).await).await;
    for_each(&mut scenes, async |scene| {
        scene.start();
        // RabbitMQ does not recover a quorum queue that was declared in the last moments before it was killed.
        scene.until_successes(150).await;
    })
    .await;
    broker.node("restart", 1).await;
    for_each(&mut scenes, async |scene| {
        let rig = Rig::at(&scene.rig.url, &scene.rig.queue).await;
        // Dropping the old one would delete the queues.
        std::mem::forget(std::mem::replace(&mut scene.rig, rig));
        scene.until("it is back", async |scene| scene.logged("consuming;") > 1).await;
        scene.send(1, 0, |_| Act::Succeed).await;
        scene.finish().await;
        scene.assert_only_poison_is_quarantined("non-retryable");
        assert!(scene.ledger.reconnects > 0 && scene.ledger.errors.is_empty());
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn copies_over_a_lowered_size_limit_hold_up_no_healthy_message_and_are_stored_once_it_is_raised_needs_ctl() {
    let broker = broker().await;
    let limit = async |bytes: u32| {
        // RabbitMQ 3.13 reads it from the first place, and later releases from the second.
        let script = format!(
            "application:set_env(rabbit, max_message_size, {bytes}), persistent_term:put(max_message_size, {bytes})."
        );
        broker.ctl(&["eval", &script]).await;
    };
    let mut scenes = scenes(&broker, [Entry::Consume, Entry::Wrap]).await;
    for scene in &mut scenes {
        scene.padding = 20_000;
        scene.send(150, 0, |_| Act::Reject).await;
        scene.padding = 0;
        scene.send(100, 0, mixed).await;
    }
    limit(10_000).await;
    for_each(&mut scenes, async |scene| {
        scene.start();
        scene.until_successes(95).await;
        scene.until_logged("`max_message_size` of 10000 bytes", 1).await;
        scene.rig.wait_for_depth(&scene.dlq, 5).await;
    })
    .await;
    limit(16 << 20).await;
    for_each(&mut scenes, async |scene| {
        scene.finish().await;
        scene.assert_only_poison_is_quarantined("non-retryable");
    })
    .await;
}
