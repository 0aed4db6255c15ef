//! What takes hours: an outage, slow handlers, and a quarantine that stays broken.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use lapin_poison_guard::testing::{FakeBroker, Fault};
use lapin_poison_guard::{Marked, Message, PoisonGuard, ResultExt};
use tokio::time::{Instant, sleep};

use crate::world::QUEUE;

const HOUR: Duration = Duration::from_secs(3600);

/// A guard whose dependency is down for an hour, and the number of its calls in that hour.
fn outage(broker: &FakeBroker, messages: usize) -> (PoisonGuard<Marked>, Arc<AtomicUsize>) {
    (0..messages).for_each(|id| broker.publish(QUEUE, id.to_string()));
    let (over, calls) = (Instant::now() + HOUR, Arc::new(AtomicUsize::new(0)));
    let counted = calls.clone();
    let guard = PoisonGuard::new(move |_: Message| async move {
        if Instant::now() >= over {
            return Ok(());
        }
        counted.fetch_add(1, Relaxed);
        Err(std::io::Error::other("the database is down")).transient()
    });
    (guard.shutdown_on(sleep(HOUR + HOUR / 4)), calls)
}

#[tokio::test(start_paused = true)]
async fn with_the_breaker_an_hour_of_outage_quarantines_under_one_percent() {
    let broker = FakeBroker::new();
    let (guard, calls) = outage(&broker, 10_000);
    let summary = guard.breaker(20).concurrency(8).consume(&broker, QUEUE).await.unwrap();

    assert!(summary.quarantined < 100, "{summary:?}");
    assert_eq!(summary.handled + summary.quarantined, 10_000);
    assert!((3500..3700).contains(&calls.load(Relaxed)), "{calls:?} calls, not about one a second");
}

#[tokio::test(start_paused = true)]
async fn without_the_breaker_an_outage_leaves_all_in_the_dlq() {
    let broker = FakeBroker::new();
    let (guard, calls) = outage(&broker, 200);
    guard.consume(&broker, QUEUE).await.unwrap();

    assert_eq!(broker.messages("orders.dlq").len(), 200);
    assert_eq!(calls.load(Relaxed), 200 * 5);
}

#[tokio::test(start_paused = true)]
async fn a_few_messages_that_always_fail_do_not_trip_the_breaker() {
    let broker = FakeBroker::new();
    (0..19).for_each(|_| broker.publish(QUEUE, "bad"));
    let guard = PoisonGuard::new(|_: Message| async { Err(std::io::Error::other("bad")) }).breaker(20);
    let started = Instant::now();
    let report = broker.run_until_idle(guard, QUEUE).await.unwrap();

    assert_eq!((report.retried.len(), report.quarantined.len()), (19 * 4, 19));
    assert!(started.elapsed() < Duration::from_secs(1), "the paused clock shows that the guard slowed down");
}

#[tokio::test(start_paused = true)]
async fn deliveries_that_wait_behind_slow_handlers_are_handed_back_at_no_cost() {
    let broker = FakeBroker::new();
    (0..20).for_each(|id| broker.publish(QUEUE, id.to_string()));
    let guard = PoisonGuard::new(|_: Message| async {
        sleep(Duration::from_secs(9 * 60)).await;
        Ok::<_, Marked>(())
    });
    let report = broker.run_until_idle(guard, QUEUE).await.unwrap();

    assert_eq!(report.handled.iter().map(Message::attempt).collect::<Vec<_>>(), [1; 20]);
    assert!(report.summary.handed_back >= 17, "{:?}", report.summary);
}

#[tokio::test(start_paused = true)]
async fn a_quarantine_that_refuses_for_an_hour_causes_no_second_call_and_no_hot_loop() {
    let broker = FakeBroker::new();
    broker.publish(QUEUE, "bad");
    (0..500).for_each(|_| broker.fail_next(Fault::Nack));
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let guard = PoisonGuard::new(move |_: Message| async move {
        counted.fetch_add(1, Relaxed);
        Err(std::io::Error::other("bad")).non_retryable()
    });
    let started = Instant::now();
    let report = broker.run_until_idle(guard, QUEUE).await.unwrap();

    assert!(started.elapsed() > HOUR / 2);
    assert_eq!((calls.load(Relaxed), report.quarantined.len()), (1, 1));
    let [copy] = &broker.messages("orders.dlq")[..] else { panic!("{broker:?}") };
    assert_eq!((copy.body(), copy.header("dlq-failure-reason")), (&b"bad"[..], Some("bad")));
    assert!(!copy.properties().headers().as_ref().unwrap().contains_key("dlq-pending"));
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_is_never_answered_is_sent_again_but_one_under_an_alarm_is_waited_for() {
    let broker = FakeBroker::new();
    let guard = || PoisonGuard::new(|_: Message| async { Err(std::io::Error::other("bad")).non_retryable() });
    broker.publish(QUEUE, "ignored");
    broker.fail_next(Fault::Ignore);
    let report = tokio::time::timeout(HOUR, broker.run_until_idle(guard(), QUEUE)).await.expect("it ends").unwrap();
    assert_eq!((report.quarantined.len(), report.summary.handed_back), (1, 0));

    // A copy that was given up on would come back through the work queue.
    broker.publish(QUEUE, "blocked");
    broker.set_alarm(true);
    let clear = async {
        sleep(HOUR / 3).await;
        broker.set_alarm(false);
    };
    let (report, ()) = tokio::join!(broker.run_until_idle(guard(), QUEUE), clear);
    assert_eq!(report.unwrap().summary.handed_back, 0);
    assert_eq!(broker.messages("orders.dlq").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_copy_is_sent_while_an_earlier_one_awaits_its_confirm() {
    let broker = FakeBroker::new();
    let guard = PoisonGuard::new(|_: Message| async { Err(std::io::Error::other("bad")).non_retryable() });
    let stored = || Vec::from_iter(broker.messages("orders.dlq").iter().map(|copy| copy.body().to_vec()));
    broker.publish(QUEUE, "unanswered");
    broker.fail_next(Fault::Ignore);
    let follow = async {
        sleep(Duration::from_secs(1)).await;
        broker.publish(QUEUE, "next");
        sleep(Duration::from_secs(1)).await;
        assert_eq!(stored(), [b"next"]);
    };
    let (report, ()) = tokio::join!(broker.run_until_idle(guard, QUEUE), follow);
    assert_eq!((report.unwrap().quarantined.len(), broker.unacked()), (2, 0));
    assert!(stored().contains(&b"unanswered".to_vec()));
}
