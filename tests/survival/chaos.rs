//! Everything at once, on a three-node cluster. `scripts/chaos` runs it.

use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::sleep;

use crate::consumer::{Act, Entry};
use crate::nodes::{Alarm, Broker};
use crate::proxy::Proxy;
use crate::scene::Scene;
use crate::support::{Rig, env, header};

/// A quorum queue that could not dead-letter a message, as while a leader is away, looks every 180 s for those that
/// are 180 s old, and tries them again.
const PATIENCE: Duration = Duration::from_secs(400);
const TIME_LIMIT: Duration = Duration::from_secs(20 * 60);
const FAULTS: u32 = 24;

#[derive(Debug)]
enum Fault {
    Sigkill,
    Cut,
    Alarm,
    DeleteDlq,
    KillLeader,
    /// The kill comes a second after the DLQ is declared again.
    DeleteDlqAndKillLeader,
}

fn fault(step: u32, early_kill: bool) -> Fault {
    match step {
        3 if early_kill => Fault::DeleteDlqAndKillLeader,
        17 if early_kill => Fault::Cut,
        // Far apart, since RabbitMQ may not recover a queue that was being declared when a node was killed.
        3 => Fault::DeleteDlq,
        17 => Fault::KillLeader,
        // Last, since healthy messages flow during it and would use up a short backlog.
        23 => Fault::Alarm,
        _ if step.is_multiple_of(2) => Fault::Sigkill,
        _ => Fault::Cut,
    }
}

#[tokio::test]
#[ignore = "needs a cluster of its own: run scripts/chaos"]
async fn no_message_is_lost_needs_chaos() {
    let messages: u32 = env("CHAOS_MESSAGES").parse().unwrap();
    let version = std::env::var("CHAOS_VERSION").ok();
    let version = version.iter().flat_map(|version| ["--version", version]);
    let broker = Broker::start(&["--nodes", "3"].into_iter().chain(version).collect::<Vec<_>>()).await;
    let started = Instant::now();
    let mut scene = Scene::without_queue(&broker.urls[0], Entry::Consume).await.busy();
    (scene.patience, scene.deadline) = (PATIENCE, started + TIME_LIMIT);
    scene.plan.keys = std::env::var_os("CHAOS_ORDERED").map(|_| 500);

    // A queue's leader is on the node that it is declared through. That must not be node 1, which this test uses.
    scene.plan.urls = vec![broker.urls[1].clone()];
    scene.start_consuming().await;
    scene.terminate().await;
    let act = |id| match id % 100 {
        _ if id % (messages / 3) == messages / 6 => Act::Abort,
        1 => Act::Reject,
        2 | 3 => Act::Flake,
        _ => Act::Succeed,
    };
    scene.send(messages, 5, act).await;

    let proxies = futures_util::future::join_all(broker.urls.iter().map(|url| Proxy::to(url))).await;
    scene.plan.urls = proxies.iter().map(|proxy| proxy.url.clone()).collect();
    for entry in [Entry::Wrap, Entry::Consume, Entry::Consume] {
        scene.plan.entry = if scene.plan.keys.is_some() { Entry::Consume } else { entry };
        scene.start();
        scene.plan.urls.rotate_left(1);
    }

    let mut restart = None;
    for step in 0..FAULTS {
        scene.until_successes(((step + 1) * (messages * 3 / 4 / FAULTS)) as usize).await;
        let (fault, backlog) =
            (fault(step, std::env::var_os("CHAOS_EARLY_KILL").is_some()), scene.unaccounted().count());
        println!("{:>4} s  {backlog:>7} to go  {fault:?}", started.elapsed().as_secs());
        let target = step as usize / 2 % 3;
        match fault {
            Fault::Sigkill => scene.signal(target, "KILL"),
            Fault::Cut => proxies[target].cut(),
            Fault::Alarm => {
                let reports = scene.logged("may be under an alarm");
                paused(&mut scene, async |_| broker.alarm(Alarm::Memory, true).await).await;
                scene.until_logged("may be under an alarm", reports + 1).await;
                paused(&mut scene, async |_| broker.alarm(Alarm::Memory, false).await).await;
            }
            Fault::DeleteDlq => paused(&mut scene, delete_dlq).await,
            Fault::KillLeader | Fault::DeleteDlqAndKillLeader => {
                let leader = paused(&mut scene, async |scene| leader(&broker, &scene.rig).await).await;
                if matches!(fault, Fault::DeleteDlqAndKillLeader) {
                    paused(&mut scene, delete_dlq).await;
                    scene.until_logged("was missing", 1).await;
                    sleep(Duration::from_secs(1)).await;
                }
                broker.node("kill", leader).await;
                restart = Some(tokio::spawn(broker.node("restart", leader)));
            }
        }
    }
    restart.unwrap().await.unwrap();
    // It gives up on a lost message, and the report is then wanted most.
    let finished = AssertUnwindSafe(scene.finish()).catch_unwind().await;
    if finished.is_err() {
        // A stuck message is still in a queue, and a lost one is not.
        println!("{}", broker.ctl(&["list_queues", "name", "messages", "messages_unacknowledged", "leader"]).await);
    }
    report(&scene, started);
    assert!(finished.is_ok(), "the run did not finish");
    scene.assert_keys_kept_order();
}

/// Stops the consumers during a slow step, so that the backlog is still there for the fault.
async fn paused<T>(scene: &mut Scene, step: impl AsyncFnOnce(&mut Scene) -> T) -> T {
    scene.signal_all("STOP");
    let result = step(scene).await;
    scene.signal_all("CONT");
    result
}

/// What is in a queue is deleted with it, so it is counted first.
async fn delete_dlq(scene: &mut Scene) {
    sleep(Duration::from_secs(2)).await;
    scene.collect().await;
    let destroyed = scene.rig.channel.queue_delete(scene.dlq.as_str().into(), Default::default()).await.unwrap();
    assert_eq!(destroyed, 0, "a copy arrived while the consumers were stopped");
}

async fn leader(broker: &Broker, rig: &Rig) -> usize {
    let listing = broker.ctl(&["list_queues", "name", "leader"]).await;
    let node = listing.lines().find_map(|line| line.strip_prefix(&format!("{}\trabbit", rig.queue)));
    let node = node.and_then(|node| node[..1].parse().ok()).unwrap_or_else(|| panic!("no leader in {listing}"));
    assert_ne!(node, 1, "the leader has moved to the node that the test is connected to");
    node
}

fn report(scene: &Scene, started: Instant) {
    let (ledger, quarantined) = (&scene.ledger, &scene.quarantined);
    let wrong: Vec<_> = quarantined.iter().filter(|(id, _)| !scene.sent[**id as usize].is_poison()).collect();
    let lost = scene.unaccounted().count();
    let rows = [
        ("messages", scene.sent.len()),
        ("handled", ledger.successes.len()),
        ("rightly quarantined", quarantined.len() - wrong.len()),
        ("wrongly quarantined", wrong.len()),
        ("lost or stuck", lost),
        ("duplicate successes", ledger.successes.values().map(|times| *times as usize - 1).sum()),
        ("duplicates in the DLQ", quarantined.values().map(|copies| copies.len() - 1).sum()),
        ("process deaths", scene.deaths as usize),
        ("seconds", started.elapsed().as_secs() as usize),
    ];
    rows.iter().for_each(|(name, value)| println!("{name:<22}{value:>8}"));
    for (id, copies) in wrong {
        let reason = header(&copies[0].properties, "dlq-failure-reason");
        println!("message {id} was wrongly quarantined: {}", reason.as_deref().unwrap_or("by the broker"));
    }
    assert_eq!(lost, 0);
}
