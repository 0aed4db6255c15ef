//! Snoozes, and messages whose time runs out.

use std::time::Duration;

use lapin::BasicProperties;
use lapin_poison_guard::testing::{FakeBroker, Version};
use lapin_poison_guard::{Cause, Marked, Message, PoisonGuard, ResultExt, RetryPolicy};
use tokio::time::{Instant, sleep};

use crate::settling::guard;
use crate::{failing, refused, run, with_messages};

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test(start_paused = true)]
async fn a_handler_that_always_snoozes_still_ends() {
    for (wait, snoozes) in [(MINUTE, 10), (Duration::ZERO, 600)] {
        let snoozing = PoisonGuard::new(async move |_: Message| Err::<(), _>(refused()).snooze(wait));
        let summary = run(snoozing.retry(RetryPolicy::new().max_snooze(10 * MINUTE)), &["{}"]).await.summary;
        assert_eq!((summary.snoozed, summary.retried, summary.quarantined), (snoozes, 4, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_snooze_waits_even_under_a_policy_with_no_delay() {
    let (broker, began) = (with_messages(&["{}"]), Instant::now());
    let early = PoisonGuard::new(
        async move |_: Message| if began.elapsed() < MINUTE { Err(Marked::snooze(MINUTE * 5 / 2)) } else { Ok(()) },
    );
    let guard = early.retry(RetryPolicy::new().max_attempts(1).delays([])).shutdown_on(sleep(3 * MINUTE));
    let summary = guard.consume(&broker, "orders").await.unwrap();
    assert_eq!((summary.snoozed, summary.handled), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_comes_back_too_late_is_quarantined_unrun_with_its_last_error() {
    let broker = FakeBroker::new();
    broker.publish_with("orders", "orders", BasicProperties::default().with_expiration("30000".into()), "flaky");
    guard().shutdown_on(sleep(Duration::from_millis(20))).consume(&broker, "orders").await.unwrap();
    sleep(MINUTE).await;
    let report = broker.run_until_idle(guard(), "orders").await.unwrap();
    let expired = &report.quarantined[0];
    assert_eq!(
        (expired.cause, &*expired.failure.name, report.handled.len()),
        (Some(Cause::Expired), "io::ConnectionRefused", 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_outlasts_the_consumer_time_out_ends_once_and_says_so() {
    for version in [Version::V3_13, Version::V4_2, Version::V4_3] {
        let broker = FakeBroker::with_version(version);
        broker.set_consumer_timeout(MINUTE);
        ["75", "1", "50", "1"].into_iter().for_each(|seconds| broker.publish("orders", seconds));
        let slow = PoisonGuard::new(async |message: Message| {
            sleep(Duration::from_secs(message.json()?)).await;
            anyhow::Ok(())
        });
        let report = broker.run_until_idle(slow, "orders").await.unwrap();
        let [copy] = &broker.messages("orders.dlq")[..] else { panic!("{version:?}: {broker:?}") };
        // Its first run may finish, but too late to be acked.
        let others = report.handled.iter().filter(|message| message.body() != b"75").count();
        assert_eq!((copy.body(), others), (&b"75"[..], 3), "{version:?}");
        assert!(copy.header("dlq-failure-reason").unwrap().contains("consumer time-out of 60.0s"), "{version:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_handler_can_tell_its_last_attempt() {
    let report = run(failing(refused).retry(RetryPolicy::new().max_attempts(2)), &["{}"]).await;
    assert!(!report.retried[0].message.is_last_attempt() && report.quarantined[0].message.is_last_attempt());
}
