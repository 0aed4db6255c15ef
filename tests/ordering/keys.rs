//! What each policy does with a poison message, in one process.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::BasicProperties;
use lapin_poison_guard::dlq::Dlq;
use lapin_poison_guard::{Error, Marked, Message, OnPoison, Outcome, PoisonGuard, ResultExt, json};

use crate::operate;
use crate::support::{Kind, Mode, Rig, Running, header, table, text, unique, url, wait_until};

/// A key, a number within it, and how many attempts fail. More than 3 is non-retryable.
type Entry = (char, u32, u32);

#[derive(Clone, Default)]
struct Applied {
    entries: Arc<Mutex<Vec<(char, u32)>>>,
    fixed: Arc<Mutex<bool>>,
}

impl Applied {
    fn guard(&self, rig: &Rig, policy: OnPoison) -> PoisonGuard<Marked> {
        let this = self.clone();
        let handle = move |(key, number, failures): Entry, message: Message| async move {
            tokio::task::yield_now().await;
            let failure = Err(std::io::Error::other("it failed"));
            if message.attempt() <= failures && !*this.fixed.lock().unwrap() {
                return if failures > 3 { failure.non_retryable() } else { failure.transient() };
            }
            this.entries.lock().unwrap().push((key, number));
            Ok(())
        };
        let key = |message: &Message| Some(serde_json::from_slice::<Entry>(message.body()).ok()?.0.to_string());
        PoisonGuard::new(json(handle)).retry(rig.quick_retries(3)).concurrency(4).ordered_by(key, policy)
    }

    fn of(&self, key: char) -> Vec<u32> {
        self.entries.lock().unwrap().iter().filter(|entry| entry.0 == key).map(|entry| entry.1).collect()
    }

    async fn reach(&self, key: char, count: usize) {
        wait_until(&format!("{key} has {count} entries"), async || self.of(key).len() >= count).await;
    }
}

/// Starts a guard on a queue that it has to declare.
async fn start(applied: &Applied, policy: OnPoison) -> (Rig, Running) {
    let rig = Rig::at(&url(), &unique("ordered")).await;
    let running = rig.start(Mode::Consume, applied.guard(&rig, policy));
    wait_until("it consumes", async || rig.inspect(&rig.queue).await.is_some_and(|queue| queue.1 == 1)).await;
    (rig, running)
}

async fn publish(rig: &Rig, entries: impl IntoIterator<Item = Entry>) {
    let bodies = entries.into_iter().map(|entry| serde_json::to_vec(&entry).unwrap());
    let mut confirms = Vec::new();
    for body in bodies {
        let queue = rig.queue.as_str().into();
        confirms.push(rig.channel.basic_publish("".into(), queue, Default::default(), &body, Default::default()).await);
    }
    for confirm in confirms {
        assert!(confirm.unwrap().await.unwrap().is_ack());
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn skip_keeps_order_across_retries_and_goes_on_past_a_poison_message() {
    let applied = Applied::default();
    let (rig, running) = start(&applied, OnPoison::Skip).await;
    let failures = [0, 2, 0, 9, 0, 3, 1, 0];
    publish(&rig, (0..).zip(failures).flat_map(|(number, failures)| [('a', number, failures), ('b', number, 0)])).await;
    applied.reach('a', 6).await;
    applied.reach('b', 8).await;
    let summary = running.stop().await;

    assert_eq!(applied.of('a'), [0, 1, 2, 4, 6, 7]);
    assert_eq!(applied.of('b'), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!((summary.retried, summary.quarantined), (5, 2));
    let quarantined = rig.drain(&rig.dlq()).await;
    assert!(quarantined.iter().all(|copy| header(&copy.properties, "dlq-order-key").is_none()));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn park_holds_far_more_than_a_prefetch_while_other_keys_flow_and_a_replay_frees_them_in_order() {
    let applied = Applied::default();
    let (rig, running) = start(&applied, OnPoison::Park).await;
    publish(&rig, (0..3000).map(|number| ('a', number, if number == 0 { 9 } else { 0 })).chain([('b', 0, 0)])).await;
    applied.reach('b', 1).await;
    rig.wait_for_depth(&rig.name("parked"), 3000).await;
    assert_eq!(applied.of('a'), [0u32; 0]);

    *applied.fixed.lock().unwrap() = true;
    operate(&rig, |_| true).await;
    publish(&rig, [('a', 3000, 0)]).await;
    applied.reach('a', 3001).await;
    assert_eq!(applied.of('a'), (0..=3000).collect::<Vec<_>>());
    wait_until("nothing is parked", async || rig.inspect(&rig.name("parked")).await == Some((0, 0))).await;
    running.stop().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn block_lets_nothing_past_through_25_restarts_tells_a_human_and_a_discard_frees_the_queue() {
    let applied = Applied::default();
    let rig = Rig::at(&url(), &unique("ordered")).await;
    let single = ("x-single-active-consumer", lapin::types::AMQPValue::Boolean(true));
    rig.declare(&rig.queue, Kind::Quorum, [single, ("x-delivery-limit", lapin::types::AMQPValue::LongInt(5))]).await;
    publish(&rig, [('a', 0, 0), ('a', 1, 9), ('b', 0, 0), ('a', 2, 0)]).await;

    let (told, mut events) = tokio::sync::mpsc::unbounded_channel();
    let guard = applied.guard(&rig, OnPoison::Block).on_event(move |event| async move { told.send(event).unwrap() });
    let running = rig.start(Mode::Consume, guard);
    let outcome = events.recv().await.unwrap().outcome;
    assert!(matches!(&outcome, Outcome::Quarantined { parked_key: Some(key), .. } if key == "*"), "{outcome:?}");
    rig.wait_for_depth(&rig.name("parked"), 3).await;
    running.stop().await;
    for _ in 0..25 {
        let running = rig.start(Mode::Consume, applied.guard(&rig, OnPoison::Block));
        tokio::time::sleep(Duration::from_millis(200)).await;
        running.stop().await;
    }
    assert_eq!(*applied.entries.lock().unwrap(), [('a', 0)]);

    let running = rig.start(Mode::Consume, applied.guard(&rig, OnPoison::Block));
    operate(&rig, |_| false).await;
    applied.reach('a', 2).await;
    running.stop().await;
    assert_eq!(*applied.entries.lock().unwrap(), [('a', 0), ('b', 0), ('a', 2)]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_release_frees_a_key_whose_message_was_taken_from_the_dlq_by_hand() {
    let applied = Applied::default();
    let (rig, running) = start(&applied, OnPoison::Park).await;
    publish(&rig, [('a', 0, 9), ('a', 1, 0), ('a', 2, 0)]).await;
    rig.wait_for_depth(&rig.name("parked"), 3).await;
    assert_eq!(rig.drain(&rig.dlq()).await.len(), 1);

    let dlq = Dlq::connect(&rig.url, &rig.dlq()).await.unwrap();
    dlq.release(&rig.queue, "a", "it was purged").await.unwrap();
    applied.reach('a', 2).await;
    running.stop().await;
    assert_eq!(applied.of('a'), [1, 2]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_standby_runs_parked_messages_that_the_active_consumer_left_though_the_queue_is_empty() {
    let rig = Rig::at(&url(), &unique("ordered")).await;
    let (stuck, mut is_stuck) = tokio::sync::mpsc::unbounded_channel();
    let handle = move |(_, number, _): Entry, message: Message| async move {
        if number == 1 {
            stuck.send(()).unwrap();
            std::future::pending::<()>().await;
        }
        if message.attempt() == 1 { Err(std::io::Error::other("it failed")) } else { Ok(()) }
    };
    let policy = lapin_poison_guard::RetryPolicy::new().delays([Duration::from_secs(1)]);
    let active = PoisonGuard::new(json(handle)).retry(policy).shutdown_grace(Duration::ZERO);
    let active = rig.start(Mode::Consume, active.ordered_by(|_: &Message| Some("a".into()), OnPoison::Park));
    wait_until("it consumes", async || rig.inspect(&rig.queue).await.is_some_and(|queue| queue.1 == 1)).await;
    let applied = Applied::default();
    let standby = rig.start(Mode::Consume, applied.guard(&rig, OnPoison::Park));
    publish(&rig, (0..5).map(|number| ('a', number, 0))).await;
    is_stuck.recv().await;
    assert_eq!(applied.of('a'), [0u32; 0]);

    active.stop().await;
    applied.reach('a', 4).await;
    standby.stop().await;
    assert_eq!(applied.of('a'), [1, 2, 3, 4]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn wrap_refuses_to_keep_order_and_points_to_consume() {
    let rig = Rig::new(Kind::Quorum).await;
    let error = rig.start(Mode::Wrap, Applied::default().guard(&rig, OnPoison::Skip)).ended().await.unwrap_err();
    assert!(matches!(&error, Error::Setting(text) if text.contains("`consume`")), "{error}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn parked_copies_behind_a_gap_are_removed_and_the_rest_of_a_whole_batch_runs() {
    let applied = Applied::default();
    let (rig, running) = start(&applied, OnPoison::Park).await;
    running.stop().await;
    // The first copy of a's batch was refused, so its originals are still queued. The first of b's has been run.
    let parked = rig.name("parked");
    for (key, number, position, last) in
        [('a', 1, 11, Some(13)), ('a', 2, 12, Some(13)), ('b', 1, 21, Some(22)), ('b', 2, 22, None)]
    {
        let headers = [("dlq-order-key", text(&key.to_string())), ("dlq-order-position", i32::into(position))];
        let headers = table(headers.into_iter().chain(last.map(|last: i32| ("dlq-order-last", last.into()))));
        let body = serde_json::to_vec(&(key, number, 0)).unwrap();
        rig.publish_to("", &parked, body, BasicProperties::default().with_headers(headers)).await;
    }
    publish(&rig, (0..4).map(|number| ('a', number, 0)).chain([('b', 3, 0)])).await;

    let running = rig.start(Mode::Consume, applied.guard(&rig, OnPoison::Park));
    applied.reach('a', 4).await;
    applied.reach('b', 3).await;
    running.stop().await;
    assert_eq!((applied.of('a'), applied.of('b')), (vec![0, 1, 2, 3], vec![1, 2, 3]));
    assert!(rig.drain(&parked).await.iter().all(|record| record.data.is_empty()));
}
