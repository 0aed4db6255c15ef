//! From a verdict to the ack: where the copy goes, and what follows when the broker refuses it.

use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use lapin_poison_guard::testing::{FakeBroker, Fault, QueueType, Requeue};
use lapin_poison_guard::{Marked, Message, OnPoison, PoisonGuard, Quarantine, ResultExt, RetryPolicy, Summary};
use tokio::time::{Instant, sleep};

use crate::{failing, refused, run, with_messages};

const MINUTE: Duration = Duration::from_secs(60);

/// Does as the body's first word says.
pub fn guard() -> PoisonGuard<Marked> {
    PoisonGuard::new(async |message: Message| match message.body().split(|byte| *byte == b' ').next() {
        Some(b"bad") => Err(refused()).non_retryable(),
        Some(b"slow") => {
            sleep(Duration::from_secs(1)).await;
            Err(refused()).non_retryable()
        }
        Some(b"flaky") if message.attempt() == 1 => Err(refused()).transient(),
        Some(b"busy") if message.attempt() == 1 => Err(refused()).retry_after(MINUTE * 25),
        _ => Ok(()),
    })
}

pub fn nack(broker: &FakeBroker, publishes: usize) {
    (0..publishes).for_each(|_| broker.fail_next(Fault::Nack));
}

fn bodies(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(|message| str::from_utf8(message.body()).unwrap()).collect()
}

fn has(message: &Message, header: &str) -> bool {
    message.properties().headers().as_ref().is_some_and(|headers| headers.contains_key(header))
}

fn with_headers(headers: &[(&str, &str)], body: &str) -> FakeBroker {
    let (broker, mut table) = (FakeBroker::new(), FieldTable::default());
    for (name, text) in headers {
        table.insert((*name).into(), AMQPValue::LongString((*text).into()));
    }
    broker.publish_with("orders", "orders", BasicProperties::default().with_headers(table), body);
    broker
}

#[tokio::test(start_paused = true)]
async fn a_wait_beyond_the_longest_delay_is_kept_in_hops_that_cost_one_attempt() {
    for (minutes, handled) in [(24, 0), (26, 1)] {
        let broker = with_messages(&["busy"]);
        let summary = guard().shutdown_on(sleep(MINUTE * minutes)).consume(&broker, "orders").await.unwrap();
        assert_eq!((summary.retried, summary.handled), (1, handled), "after {minutes} minutes");
    }
    let report = with_messages(&["busy"]).run_until_idle(guard(), "orders").await.unwrap();
    assert_eq!(report.handled[0].attempt(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_dlx_that_leads_back_ends_in_the_guards_own_dlq_with_one_report() {
    let broker = with_messages(&["bad"]);
    broker.bind("theirs", "orders");
    let guard = guard().quarantine(Quarantine::new().exchange("theirs"));
    let began = Instant::now();
    let report = broker.run_until_idle(guard, "orders").await.unwrap();

    assert_eq!((report.quarantined.len(), bodies(&broker.messages("orders.dlq"))), (1, vec!["bad"]));
    assert_eq!(began.elapsed().as_millis() / 50, 0, "the paused clock shows that a copy was refused");
}

#[tokio::test(start_paused = true)]
async fn a_condemned_message_in_the_work_queue_is_quarantined_or_dropped_unrun() {
    let condemned = || with_headers(&[("dlq-original-queue", "orders"), ("dlq-pending", "1")], "good");
    let report = condemned().run_until_idle(guard(), "orders").await.unwrap();
    assert_eq!((report.handled.len(), report.quarantined.len(), report.dropped.len()), (0, 1, 0));
    let report = condemned().run_until_idle(guard().quarantine(Quarantine::drop_and_count()), "orders").await.unwrap();
    assert_eq!((report.handled.len(), report.quarantined.len(), report.dropped.len()), (0, 0, 1));
}

#[tokio::test(start_paused = true)]
async fn the_attempts_on_a_copy_are_the_calls_of_the_handler_even_for_a_killer() {
    let broker = with_messages(&["bad"]);
    broker.run_until_idle(guard(), "orders").await.unwrap();

    broker.publish("orders", "killer");
    let killed = std::sync::Arc::new(tokio::sync::Notify::new());
    loop {
        let (victim, kill) = (broker.clone(), killed.clone());
        let guard = PoisonGuard::new(async move |_: Message| {
            victim.drop_connections();
            kill.notify_one();
            std::future::pending::<anyhow::Result<()>>().await
        });
        tokio::select! {
            () = killed.notified() => sleep(Duration::from_millis(1)).await,
            report = broker.run_until_idle(guard, "orders") => break drop(report.unwrap()),
        }
    }

    let attempts = |copy: &Message| copy.properties().headers().as_ref().unwrap().inner()["dlq-attempts"].clone();
    // The two crashes before it was set aside may have been a neighbour's.
    assert_eq!(broker.messages("orders.dlq").iter().map(attempts).collect::<Vec<_>>(), [1_i64.into(), 2_i64.into()]);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_is_handed_back_keeps_its_attempts_and_gains_none() {
    for (headers, attempt) in [(&[][..], 1), (&[("x-retry-count", "2")], 3)] {
        let broker = with_headers(headers, "good");
        let slow = PoisonGuard::new(|_: Message| std::future::pending::<anyhow::Result<()>>());
        let summary = slow.shutdown_on(sleep(MINUTE)).consume(&broker, "orders").await.unwrap();

        let [copy] = &broker.messages("orders")[..] else { panic!("{broker:?}") };
        assert_eq!((summary.handed_back, copy.attempt(), has(copy, "x-retry-count")), (1, attempt, attempt > 1));
    }
}

#[tokio::test(start_paused = true)]
async fn each_redelivery_that_is_set_aside_is_counted() {
    let broker = FakeBroker::new();
    broker.declare("orders", QueueType::Classic);
    (0..3).for_each(|_| broker.publish("orders", "good"));
    broker.fail_next(Fault::LoseAck);
    assert_eq!(broker.run_until_idle(guard(), "orders").await.unwrap().summary.isolated, 3);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_dlq_or_delay_queue_is_declared_again() {
    let broker = with_messages(&[]);
    let operator = async {
        sleep(MINUTE).await;
        ["orders.dlq", "orders.retry.1s"].into_iter().for_each(|queue| broker.delete(queue));
        ["bad", "flaky"].into_iter().for_each(|body| broker.publish("orders", body));
    };
    let (summary, ()) = tokio::join!(guard().shutdown_on(sleep(MINUTE * 2)).consume(&broker, "orders"), operator);
    assert_eq!((summary.unwrap().handled, bodies(&broker.messages("orders.dlq"))), (1, vec!["bad"]));
}

#[tokio::test(start_paused = true)]
async fn a_return_counts_against_each_copy_on_its_route() {
    let broker = with_messages(&["bad 1", "bad 2"]);
    broker.fail_next(Fault::Return);
    broker.run_until_idle(guard(), "orders").await.unwrap();
    assert_eq!(bodies(&broker.messages("orders.dlq")), ["bad 2", "bad 1", "bad 2"]);
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_is_refused_again_lets_another_go_first_and_holds_up_no_confirmed_one() {
    for (nacks, stored) in [(1, ["bad 2", "bad 1"]), (2, ["bad 1", "bad 2"]), (3, ["bad 2", "bad 1"])] {
        let broker = with_messages(&["bad 1", "bad 2"]);
        nack(&broker, nacks);
        broker.run_until_idle(guard(), "orders").await.unwrap();
        assert_eq!(bodies(&broker.messages("orders.dlq")), stored, "after {nacks} nacks");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_copy_does_not_wait_for_a_refused_one() {
    let broker = with_messages(&["bad 1"]);
    nack(&broker, 1);
    let publisher = async {
        sleep(Duration::from_millis(20)).await;
        broker.publish("orders", "bad 2");
    };
    let (summary, ()) = tokio::join!(guard().shutdown_on(sleep(MINUTE)).consume(&broker, "orders"), publisher);
    assert_eq!((summary.unwrap().quarantined, bodies(&broker.messages("orders.dlq"))), (2, vec!["bad 2", "bad 1"]));
}

/// Stops a guard whose first copy has been refused once, and will be three times more.
async fn stop_while_refused(guard: PoisonGuard<Marked>, body: &str) -> (FakeBroker, Summary) {
    let broker = FakeBroker::new();
    broker.publish_with("orders", "order.created", BasicProperties::default(), body);
    nack(&broker, 4);
    let summary = guard.shutdown_on(sleep(Duration::from_millis(20))).consume(&broker, "orders").await.unwrap();
    (broker, summary)
}

#[tokio::test(start_paused = true)]
async fn at_shutdown_a_refused_quarantine_copy_waits_in_the_work_queue() {
    let (broker, summary) = stop_while_refused(guard(), "bad").await;
    let [copy] = &broker.messages("orders")[..] else { panic!("{broker:?}") };
    assert_eq!((has(copy, "dlq-pending"), copy.header("dlq-cause")), (true, Some("non-retryable")));
    assert_eq!((summary.handed_back, summary.quarantined), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn at_shutdown_a_refused_retry_goes_to_the_work_queue_with_its_attempt_spent_and_no_expiration() {
    let (broker, summary) = stop_while_refused(guard().retry(RetryPolicy::new().jitter(0.5)), "flaky").await;
    let [copy] = &broker.messages("orders")[..] else { panic!("{broker:?}") };
    assert_eq!((summary.retried, copy.attempt(), copy.properties().expiration()), (1, 2, &None));
}

#[tokio::test(start_paused = true)]
async fn an_ordered_message_whose_copy_is_refused_keeps_its_place() {
    let (broker, summary) = stop_while_refused(guard().ordered_by(|_| Some("key".into()), OnPoison::Skip), "bad").await;
    let [original] = &broker.messages("orders")[..] else { panic!("{broker:?}") };
    assert_eq!((summary.handed_back, original.properties().headers()), (0, &None));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_parked_ahead_of_a_refused_record() {
    for nacks in 1..8 {
        let broker = with_messages(&["bad"]);
        let guard = guard().ordered_by(|_| Some("key".into()), OnPoison::Park);
        let publisher = async {
            sleep(MINUTE).await;
            nack(&broker, nacks);
            ["1", "2"].into_iter().for_each(|body| broker.publish("orders", body));
            sleep(Duration::from_millis(20)).await;
            broker.publish("orders", "3");
        };
        let (summary, ()) = tokio::join!(guard.shutdown_on(sleep(MINUTE * 2)).consume(&broker, "orders"), publisher);
        summary.unwrap();

        assert_eq!(bodies(&broker.messages("orders.parked")), ["", "1", "2", "3"], "after {nacks} nacks");
    }
}

#[tokio::test(start_paused = true)]
async fn a_parked_queue_that_refuses_at_shutdown_takes_nothing_later() {
    let broker = with_messages(&["bad"]);
    let publisher = async {
        sleep(MINUTE).await;
        nack(&broker, 4);
        broker.publish("orders", "1");
        sleep(Duration::from_millis(20)).await;
    };
    let guard = guard().ordered_by(|_| Some("key".into()), OnPoison::Park);
    let guard = guard.shutdown_on(sleep(MINUTE + Duration::from_millis(30)));
    let (summary, ()) = tokio::join!(guard.consume(&broker, "orders"), async {
        publisher.await;
        broker.publish("orders", "2");
    });
    summary.unwrap();
    assert_eq!(bodies(&broker.messages("orders")), ["1", "2"]);
    assert_eq!(bodies(&broker.messages("orders.parked")), [""]);
}

#[tokio::test(start_paused = true)]
async fn if_all_copies_are_refused_a_shutdown_leaves_the_originals() {
    let broker = with_messages(&["bad", "slow"]);
    nack(&broker, 100);
    guard().shutdown_on(sleep(Duration::from_millis(20))).consume(&broker, "orders").await.unwrap();
    assert_eq!(bodies(&broker.messages("orders")), ["bad", "slow"]);
}

#[tokio::test(start_paused = true)]
async fn a_suspect_that_deploys_cut_short_is_not_taken_for_a_killer() {
    let broker = FakeBroker::new();
    broker.publish("orders", "good");
    (0..2).for_each(|_| broker.look("orders", Requeue::Close));
    for _ in 0..4 {
        let slow = PoisonGuard::new(|_: Message| std::future::pending::<anyhow::Result<()>>());
        slow.shutdown_on(sleep(MINUTE)).consume(&broker, "orders").await.unwrap();
        assert_eq!(bodies(&broker.messages("orders.suspects")), ["good"]);
    }
    assert_eq!(broker.run_until_idle(guard(), "orders").await.unwrap().handled[0].attempt(), 1);
}

#[tokio::test(start_paused = true)]
async fn quick_tries_are_one_attempt() {
    let (began, policy) = (Instant::now(), RetryPolicy::new().max_attempts(1).in_process(2, MINUTE));
    let report = run(failing(refused).retry(policy), &["{}"]).await;
    assert_eq!((report.quarantined[0].message.attempt(), began.elapsed().as_secs() / 60), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn an_ordered_message_that_a_shutdown_cuts_short_returns_to_its_place_uncopied() {
    let broker = with_messages(&["1", "2"]);
    let slow = PoisonGuard::new(|_: Message| std::future::pending::<anyhow::Result<()>>());
    let guard = slow.ordered_by(|_| Some("key".into()), OnPoison::Park).shutdown_on(sleep(MINUTE));
    let summary = guard.consume(&broker, "orders").await.unwrap();
    assert_eq!((summary.handed_back, bodies(&broker.messages("orders"))), (0, vec!["1", "2"]));
}
