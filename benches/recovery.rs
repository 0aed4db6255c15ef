//! How fast a backlog drains after crashes, deploys and broker restarts. Run it with `scripts/bench recovery`.

#![allow(dead_code, reason = "it uses a part of the survival tests' helpers")]

#[path = "../tests/survival/consumer.rs"]
mod consumer;
#[path = "../tests/survival/nodes.rs"]
mod nodes;
#[path = "../tests/survival/scene.rs"]
mod scene;
#[path = "../tests/support/mod.rs"]
mod support;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use consumer::{Act, Entry};
use futures_util::StreamExt;
use futures_util::future::join_all;
use lapin_poison_guard::{Message, PoisonGuard};
use nodes::Broker;
use scene::Scene;
use support::{Kind, Mode, Rig, unique};
use tokio::time::sleep;

const CASES: [(Kind, Option<u32>); 4] =
    [(Kind::Quorum, None), (Kind::Classic, None), (Kind::Quorum, Some(500)), (Kind::Classic, Some(500))];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Disturbance {
    None,
    Kills(u32),
    RollingDeploy,
    BrokerRestart,
    BrokerCrash,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let version = std::env::var("RABBITMQ_VERSION").unwrap_or("4.3".into());
    let broker = Broker::start(&["--version", &version]).await;
    println!(
        "RabbitMQ {version}\n\n| | Quorum | Classic | Quorum, 500 keys | Classic, 500 keys |\n|---|--:|--:|--:|--:|"
    );
    let undisturbed = drain(&broker, Disturbance::None).await;
    println!(
        "| Undisturbed | {} |",
        undisturbed.iter().map(|time| format!("{time:.1} s")).collect::<Vec<_>>().join(" | ")
    );
    use Disturbance::*;
    for disturbance in [Kills(1), Kills(2), Kills(3), RollingDeploy, BrokerRestart, BrokerCrash] {
        let times = drain(&broker, disturbance).await;
        let ratios: Vec<_> = times.iter().zip(&undisturbed).map(|(time, base)| format!("{:.2}", time / base)).collect();
        println!("| {disturbance:?} | {} |", ratios.join(" | "));
    }
    for _ in 0..3 {
        let [healthy, redelivered] = [rate(&broker, false).await, rate(&broker, true).await];
        println!(
            "A classic backlog of 100,000: {healthy:.0}/s, and {redelivered:.0}/s ({:.2}) if all is redelivered",
            redelivered / healthy
        );
    }
}

/// The seconds in which 3,000 messages of 200 ms drain, less those with no broker or process. All cases run at once.
async fn drain(broker: &Broker, disturbance: Disturbance) -> Vec<f64> {
    let mut scenes = Vec::new();
    for (kind, keys) in CASES {
        let mut scene = Scene::without_queue(&broker.urls[0], Entry::Consume).await;
        scene.rig.declare(&scene.rig.queue, kind, [("x-single-active-consumer", keys.is_some().into())]).await;
        (scene.plan.concurrency, scene.plan.prefetch, scene.plan.keys) = (Some(64), Some(1000), keys);
        scene.send(3000, 200, |_| Act::Succeed).await;
        scenes.push(scene);
    }
    let stopping = tokio::sync::Barrier::new(scenes.len());
    let stopped = tokio::sync::Barrier::new(scenes.len());
    join_all(scenes.into_iter().map(async |mut scene| {
        scene.start_consuming().await;
        let (began, mut down) = (Instant::now(), Duration::ZERO);
        match disturbance {
            Disturbance::None => {}
            Disturbance::Kills(kills) => {
                for _ in 0..kills {
                    sleep(Duration::from_secs(1)).await;
                    let killed = Instant::now();
                    scene.signal(0, "KILL");
                    scene.ended().await;
                    scene.start_consuming().await;
                    down += killed.elapsed();
                }
            }
            // One process is replaced twice, as the active consumer is in a deploy of two replicas.
            Disturbance::RollingDeploy => {
                for _ in 0..2 {
                    sleep(Duration::from_secs(1)).await;
                    scene.start_consuming().await;
                    scene.terminate().await;
                }
            }
            Disturbance::BrokerRestart | Disturbance::BrokerCrash => {
                sleep(Duration::from_secs(3)).await;
                let restarts = stopping.wait().await.is_leader();
                let restart = async {
                    if restarts && disturbance == Disturbance::BrokerRestart {
                        broker.ctl(&["eval", "rabbit:stop(), rabbit:start()."]).await;
                    } else if restarts {
                        broker.node("restart", 1).await;
                    }
                    stopped.wait().await;
                };
                let outage = async {
                    scene.until_logged("connecting again", 1).await;
                    let lost = Instant::now();
                    scene.until_logged("consuming;", 2).await;
                    down += lost.elapsed();
                    scene.until_successes(3000).await;
                    began.elapsed() - down
                };
                return tokio::join!(restart, outage).1.as_secs_f64();
            }
        }
        scene.until_successes(3000).await;
        let time = began.elapsed() - down;
        scene.assert_keys_kept_order();
        time.as_secs_f64()
    }))
    .await
}

/// Messages a second, with handlers that do nothing, from the guard's start to the last call.
async fn rate(broker: &Broker, redelivered: bool) -> f64 {
    const MESSAGES: u32 = 100_000;
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let rig = Rig::at(&broker.urls[0], &unique("backlog")).await;
    rig.declare(&rig.queue, Kind::Classic, []).await;
    let persistent = lapin::BasicProperties::default().with_delivery_mode(2);
    for _ in 0..MESSAGES / 1000 {
        join_all((0..1000).map(|_| rig.publish_to("", &rig.queue, [b'x'; 256], persistent.clone()))).await;
    }
    if redelivered {
        let channel = rig.connection.create_channel().await.unwrap();
        let consumer =
            channel.basic_consume(rig.queue.as_str().into(), "".into(), Default::default(), Default::default());
        consumer.await.unwrap().take(MESSAGES as usize).count().await;
        channel.close(200, "OK".into()).await.unwrap();
        rig.wait_for_depth(&rig.queue, MESSAGES).await;
    }
    CALLS.store(0, Relaxed);
    let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(_ = CALLS.fetch_add(1, Relaxed))).prefetch(256);
    let (control, running) = (guard.control(), rig.start(Mode::Consume, guard));
    control.wait_for(|status| status.is_ready()).await;
    let began = Instant::now();
    while CALLS.load(Relaxed) < MESSAGES {
        sleep(Duration::from_millis(5)).await;
    }
    let rate = f64::from(MESSAGES) / began.elapsed().as_secs_f64();
    running.stop().await;
    rate
}
