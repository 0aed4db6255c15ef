//! A ledger: no entry is first applied before the one ahead of it is resolved.

use std::collections::HashSet;
use std::time::Duration;

use lapin_poison_guard::lapin::BasicProperties;
use lapin_poison_guard::lapin::types::AMQPValue;
use lapin_poison_guard::testing::{Fault, QueueType};
use lapin_poison_guard::{Marked, Message, OnPoison, PoisonGuard};

use crate::world::{Entry, FAULTS, Fate, Kind, QUEUE, World, entries, seeds};

const BAD: [Kind; 6] = [Kind::Flaky, Kind::Flaky, Kind::Failing, Kind::Invalid, Kind::Hanging, Kind::Killer];

fn ordered(world: &World, policy: OnPoison) -> PoisonGuard<Marked> {
    world.guard().ordered_by(|message: &Message| Some(Entry::of(message).key.to_string()), policy)
}

/// Replays or discards all that is in the DLQ, as the CLI does, and returns the ids that it discarded.
fn operate(world: &World, rng: &mut fastrand::Rng) -> Vec<usize> {
    let quarantined = world.quarantined();
    world.broker.delete("orders.dlq");
    let mut discarded = Vec::new();
    for copy in quarantined {
        let mut headers = copy.properties().headers().clone().unwrap();
        let id = Entry::of(&copy).id;
        let body = if rng.bool() {
            world.log.lock().unwrap().fixed.push(id);
            copy.body()
        } else {
            discarded.push(id);
            headers.insert("dlq-order-release".into(), AMQPValue::LongString("".into()));
            &[]
        };
        world.broker.publish_with(QUEUE, QUEUE, BasicProperties::default().with_headers(headers), body);
    }
    discarded
}

async fn ledger(policy: OnPoison, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let keys = rng.usize(1..6);
    let entries = entries(&mut rng, 40, keys, &BAD);
    let world = World::default();
    world.broker.declare(QUEUE, if rng.bool() { QueueType::Quorum } else { QueueType::Classic });
    entries.iter().for_each(|entry| world.broker.publish(QUEUE, entry.body()));
    let (concurrency, prefetch) = (rng.usize(1..9), rng.u16(1..50));
    let guard = || ordered(&world, policy).concurrency(concurrency).prefetch(prefetch);

    // Each id, and how many entries had been applied when an operator discarded it.
    let mut discards = Vec::new();
    for round in 0.. {
        assert!(round < 200, "seed {seed}: it never ends");
        for _ in 0..rng.usize(..4) {
            (0..rng.usize(..3)).for_each(|_| world.broker.fail_next(rng.choice(FAULTS).unwrap()));
            let fate = if rng.bool() { Fate::Kill } else { Fate::Deploy };
            world.live(guard(), Duration::from_millis(rng.u64(..400)), fate).await;
        }
        world.finish(guard).await;
        if policy == OnPoison::Skip || world.quarantined().is_empty() {
            break;
        }
        let applied = world.log.lock().unwrap().applied.len();
        discards.extend(operate(&world, &mut rng).into_iter().map(|id| (id, applied)));
    }

    world.assert_drained(seed);
    assert_eq!(
        world.broker.messages("orders.parked").iter().filter(|m| !m.body().is_empty()).count(),
        0,
        "seed {seed}"
    );
    let skipped: Vec<_> = world.quarantined().iter().map(|copy| Entry::of(copy).id).collect();
    let log = world.log.lock().unwrap();
    let applied_at = |id| log.applied.iter().position(|applied| *applied == id);
    let resolved_at = |id| {
        let discarded_at = discards.iter().find(|discard| discard.0 == id).map(|discard| discard.1);
        applied_at(id).map(|index| index + 1).into_iter().chain(discarded_at).min()
    };
    for entry in &entries {
        assert!(resolved_at(entry.id).is_some() || skipped.contains(&entry.id), "seed {seed}: {entry:?} is lost");
        let Some(time) = applied_at(entry.id) else { continue };
        let same_line = |ahead: &&Entry| policy == OnPoison::Block || ahead.key == entry.key;
        for ahead in entries[..entry.id].iter().filter(same_line).filter(|ahead| !skipped.contains(&ahead.id)) {
            assert!(resolved_at(ahead.id) <= Some(time), "seed {seed}: {entry:?} passed {ahead:?}: {:?}", log.applied);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn park_keeps_each_key_in_order_through_faults_kills_and_operators() {
    for seed in seeds(200) {
        ledger(OnPoison::Park, seed).await;
    }
}

#[tokio::test(start_paused = true)]
async fn block_keeps_the_whole_queue_in_order_through_faults_kills_and_operators() {
    for seed in seeds(200) {
        ledger(OnPoison::Block, seed).await;
    }
}

#[tokio::test(start_paused = true)]
async fn skip_keeps_the_rest_of_each_key_in_order_through_faults_and_kills() {
    for seed in seeds(200) {
        ledger(OnPoison::Skip, seed).await;
    }
}

#[tokio::test(start_paused = true)]
async fn other_keys_flow_past_a_parked_one_which_then_runs_in_order_and_leaves_nothing_behind() {
    let world = World::default();
    let entry = |id| Entry { id, key: id % 2, kind: if id == 0 { Kind::Invalid } else { Kind::Healthy }, millis: 0 };
    (0..2000).for_each(|id| world.broker.publish(QUEUE, entry(id).body()));
    world.finish(|| ordered(&world, OnPoison::Park)).await;
    assert_eq!(world.log.lock().unwrap().applied, (1..2000).step_by(2).collect::<Vec<_>>());

    operate(&world, &mut fastrand::Rng::with_seed(0));
    world.broker.publish(QUEUE, entry(2000).body());
    world.finish(|| ordered(&world, OnPoison::Park)).await;
    assert!(world.log.lock().unwrap().applied.ends_with(&(2..=2000).step_by(2).collect::<Vec<_>>()));
    assert_eq!(world.broker.messages("orders.parked").len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_kill_after_any_one_copy_was_refused_lets_no_parked_message_pass_another() {
    let entry = |id| Entry { id, key: 0, kind: if id == 0 { Kind::Invalid } else { Kind::Healthy }, millis: 0 };
    for turns in 0..60 {
        let world = World::default();
        let guard = || ordered(&world, OnPoison::Park);
        (0..8).for_each(|id| world.broker.publish(QUEUE, entry(id).body()));
        let refuse = async {
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
            world.broker.fail_next(Fault::Nack);
        };
        tokio::join!(world.live(guard(), Duration::from_millis(10), Fate::Kill), refuse);
        world.finish(guard).await;
        while !world.quarantined().is_empty() {
            operate(&world, &mut fastrand::Rng::with_seed(0));
            world.finish(guard).await;
        }

        let mut seen = HashSet::from([0]);
        let mut firsts = world.log.lock().unwrap().applied.clone();
        firsts.retain(|id| seen.insert(*id));
        assert_eq!(firsts, Vec::from_iter(1..8), "refused after {turns} turns");
        assert_eq!(world.broker.messages("orders.parked").len(), 0, "refused after {turns} turns");
    }
}

#[tokio::test(start_paused = true)]
async fn ordered_deploys_repeat_nothing_and_spend_neither_an_attempt_nor_the_delivery_limit() {
    for seed in seeds(20) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let world = World::default();
        for id in 0..150 {
            world.broker.publish(QUEUE, Entry { id, key: id % 3, kind: Kind::Healthy, millis: 300 }.body());
        }
        for _ in 0..40 {
            world.live(ordered(&world, OnPoison::Park), Duration::from_millis(rng.u64(1..400)), Fate::Deploy).await;
        }
        world.finish(|| ordered(&world, OnPoison::Park)).await;

        let mut calls = world.log.lock().unwrap().calls.clone();
        calls.sort_by_key(|call| call.0 % 3);
        let expected: Vec<_> = (0..3).flat_map(|key| (key..150).step_by(3)).map(|id| (id, 1)).collect();
        assert_eq!(calls, expected, "seed {seed}");
    }
}
