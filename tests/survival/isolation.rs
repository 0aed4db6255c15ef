//! What must not be taken for a crash, and crashes that are not the handler's.

use std::time::Duration;

use lapin::types::AMQPValue;
use tokio::time::sleep;

use crate::consumer::{Act, Entry};
use crate::proxy::Proxy;
use crate::scene::{MATRIX, Scene, for_each};
use crate::support::{Kind, header, url};

/// Each way to start a guard on each kind of queue, and then `consume` with ordering.
fn cases() -> impl Iterator<Item = (Entry, Kind, Option<u32>)> {
    let ordered = [Kind::Quorum, Kind::Classic].map(|kind| (Entry::Consume, kind, Some(8)));
    MATRIX.into_iter().map(|(entry, kind)| (entry, kind, None)).chain(ordered)
}

async fn scene((entry, kind, keys): (Entry, Kind, Option<u32>)) -> Scene {
    let mut scene = Scene::without_queue(&url(), entry).await.busy();
    scene.rig.declare(&scene.rig.queue, kind, [("x-single-active-consumer", keys.is_some().into())]).await;
    scene.plan.keys = keys;
    scene
}

/// Fetches all the suspects and puts them back, as the management UI does.
async fn look(scene: &Scene) {
    let channel = scene.rig.connection.create_channel().await.unwrap();
    while channel.basic_get(scene.rig.name("suspects").into(), Default::default()).await.unwrap().is_some() {}
    channel.close(200, "OK".into()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn twenty_kills_from_outside_and_looks_at_the_suspects_blame_no_message() {
    for_each(cases(), async |case| {
        let mut scene = scene(case).await;
        scene.send(12, 1500, |_| Act::Succeed).await;
        for kill in 0..20 {
            scene.start_consuming().await;
            sleep(Duration::from_millis(kill * 20)).await;
            look(&scene).await;
            scene.signal(0, "KILL");
            scene.ended().await;
            look(&scene).await;
        }
        scene.start();
        scene.finish().await;
        assert!(scene.quarantined.is_empty(), "{case:?}: {:?}", scene.quarantined.keys());
        assert!(scene.logged("isolating") > 0, "{case:?}");
        scene.assert_keys_kept_order();
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn ten_cut_connections_under_three_replicas_blame_no_message() {
    for_each(
        [cases().next().unwrap(), (Entry::WrapWithRecovery, Kind::Classic, None), cases().last().unwrap()],
        async |case| {
            let mut scene = scene(case).await;
            let proxies = [Proxy::to(&url()).await, Proxy::to(&url()).await, Proxy::to(&url()).await];
            for proxy in &proxies {
                scene.plan.urls = vec![proxy.url.clone()];
                scene.start_consuming().await;
            }
            for proxy in proxies.iter().cycle().take(10) {
                scene.send(1, 6000, |_| Act::Succeed).await;
                scene.send(8, 300, |_| Act::Succeed).await;
                sleep(Duration::from_secs(4)).await;
                proxy.cut();
            }
            scene.finish().await;
            assert!(scene.quarantined.is_empty(), "{case:?}: {:?}", scene.quarantined.keys());
            scene.assert_keys_kept_order();
        },
    )
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_killer_in_an_ordered_queue_is_quarantined_alone_whether_in_the_handler_or_the_key_function() {
    let kinds = [Kind::Quorum, Kind::Classic];
    for_each(kinds.into_iter().flat_map(|kind| [(kind, Act::Abort), (kind, Act::AbortInKey)]), async |(kind, act)| {
        let mut scene = scene((Entry::Consume, kind, Some(8))).await;
        scene.send(50, 5, act.every(50)).await;
        scene.start();
        scene.finish().await;
        println!("{act:?}, ordered, {kind:?}: {} deaths", scene.deaths);
        scene.assert_only_poison_is_quarantined("crash");
        scene.assert_keys_kept_order();
        assert!(scene.deaths <= 6, "{} deaths by {act:?} on {kind:?}", scene.deaths);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_killer_is_found_within_nine_deaths_at_a_concurrency_of_a_thousand() {
    for_each([MATRIX[0], MATRIX[3]], async |(entry, kind)| {
        let mut scene = Scene::new(entry, kind).await;
        (scene.plan.concurrency, scene.plan.prefetch) = (Some(1000), Some(1000));
        scene.send(100, 50, Act::Abort.every(100)).await;
        scene.start();
        scene.finish().await;
        println!("concurrency 1,000, {entry:?}, {kind:?}: {} deaths", scene.deaths);
        scene.assert_only_poison_is_quarantined("crash");
        assert!(scene.deaths <= 9, "{} deaths", scene.deaths);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_handler_that_outlasts_the_consumer_time_out_ends_once_with_that_reason() {
    for_each(cases().filter(|(_, kind, _)| kind.has_consumer_timeout()), async |(entry, kind, keys)| {
        let mut scene = Scene::without_queue(&url(), entry).await.busy();
        scene.rig.declare(&scene.rig.queue, kind, [("x-consumer-timeout", AMQPValue::LongInt(10_000))]).await;
        (scene.plan.keys, scene.plan.grace_millis, scene.plan.attempts) = (keys, Some(500), Some(2));
        scene.send(1, 3_600_000, |_| Act::Succeed).await;
        scene.send(20, 5, |_| Act::Succeed).await;
        scene.start();
        scene.finish().await;
        assert_eq!(Vec::from_iter(scene.quarantined.iter().map(|(id, copies)| (*id, copies.len()))), [(0, 1)]);
        let said =
            ["dlq-cause", "dlq-failure-reason"].map(|name| header(&scene.quarantined[&0][0].properties, name).unwrap());
        assert!(said[0] == "exhausted" && said[1].contains("consumer time-out of"), "{entry:?}, {kind:?}: {said:?}");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_rolling_deploy_with_a_large_prefetch_keeps_order() {
    for_each([Kind::Quorum, Kind::Classic], async |kind| {
        let mut scene = scene((Entry::Consume, kind, Some(500))).await;
        (scene.plan.concurrency, scene.plan.prefetch) = (Some(64), Some(1000));
        scene.send(3000, 200, |_| Act::Succeed).await;
        scene.start_consuming().await;
        for _ in 0..2 {
            sleep(Duration::from_secs(1)).await;
            scene.start_consuming().await;
            scene.terminate().await;
        }
        scene.until_successes(3000).await;
        scene.finish().await;
        scene.assert_keys_kept_order();
    })
    .await;
}
