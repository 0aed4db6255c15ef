//! How long a failed message waits. Only lower bounds are asserted, since a busy machine makes any wait longer.

use std::time::Duration;

use lapin_poison_guard::{Outcome, RetryPolicy};

use crate::script::{Script, dlq, quarantined};
use crate::support::{Kind, Mode, Rig, everywhere};

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The broker counts in whole milliseconds, at each hop.
fn assert_waited(gaps: Vec<Duration>, least: &[Duration]) {
    let long_enough = gaps.iter().zip(least).all(|(gap, least)| *gap + millis(5) >= *least);
    assert!(gaps.len() == least.len() && long_enough, "waited {gaps:?}, and not {least:?}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn exponential_delays_double_up_to_the_longest_in_one_queue_each() {
    everywhere(async |rig, mode| {
        let queues = ["retry.200ms", "retry.400ms", "retry.500ms"].map(|suffix| rig.name(suffix));
        rig.publish("transient").await;
        let (script, policy) = (Script::default(), RetryPolicy::new().exponential(millis(200), millis(500)));
        quarantined(&rig, mode, script.guard().retry(policy), 1).await;
        assert_waited(script.gaps("transient"), &[200, 400, 500, 500].map(millis));
        for queue in queues {
            assert_eq!(rig.depth(&queue).await, 0);
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_waiting_message_is_held_by_the_broker_and_blocks_no_other() {
    everywhere(async |rig, mode| {
        for body in std::iter::repeat_n("transient", 70).chain(["good"]) {
            rig.publish(body).await;
        }
        let script = Script::default();
        let running = rig.start(mode, script.guard().retry(RetryPolicy::new().delays([Duration::from_secs(600)])));
        script.wait_for("good", 1).await;
        assert_eq!(running.stop().await.retried, 70);
        assert_eq!((rig.depth(&rig.queue).await, rig.depth(&rig.name("retry.10m")).await), (0, 70));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn jitter_spreads_the_waits_within_its_bounds_and_leaves_no_expiration_behind() {
    everywhere(async |rig, mode| {
        let bodies: Vec<_> = (0..10).map(|n| format!("transient {n}")).collect();
        for body in &bodies {
            rig.publish(body).await;
        }
        let (script, (sender, delays)) = (Script::default(), flume::unbounded());
        let policy = RetryPolicy::new().max_attempts(2).delays([millis(1000)]).jitter(0.5);
        let guard = script.guard().retry(policy).on_event(async move |event| {
            if let Outcome::Retried { delay, .. } = event.outcome {
                sender.send(delay).unwrap();
            }
        });
        let copies = quarantined(&rig, mode, guard, 10).await;

        let delays: Vec<_> = delays.drain().collect();
        assert!(delays.len() == 10 && delays.iter().any(|delay| *delay != delays[0]), "{delays:?}");
        for (body, delay) in bodies.iter().zip(delays) {
            assert!((millis(500)..=millis(1000)).contains(&delay), "{delay:?}");
            assert_waited(script.gaps(body), &[delay]);
        }
        for copy in copies {
            assert_eq!((copy.properties.expiration(), dlq(&copy, ["original-expiration"])), (&None, ["-".into()]));
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_requested_wait_is_kept_and_ends_long_before_the_queue_that_holds_it_would() {
    everywhere(async |rig, mode| {
        rig.publish("busy 700").await;
        let (script, policy) = (Script::default(), rig.quick_retries(3).delays([millis(100), millis(600_000)]));
        let running = rig.start(mode, script.guard().retry(policy));
        script.wait_for("busy 700", 2).await;
        assert_eq!(running.stop().await.handled, 1);
        assert_waited(script.gaps("busy 700"), &[millis(700)]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_requested_wait_past_the_longest_delay_is_kept_and_costs_one_attempt() {
    everywhere(async |rig, mode| {
        rig.publish("busy 1250").await;
        let script = Script::default();
        let running = rig.start(mode, script.guard().retry(rig.quick_retries(2)));
        script.wait_for("busy 1250", 2).await;
        let summary = running.stop().await;
        assert_eq!((summary.retried, summary.handled, script.attempts("busy 1250")), (1, 1, vec![1, 2]));
        assert_waited(script.gaps("busy 1250"), &[millis(1240)]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn tries_in_process_belong_to_one_attempt_and_skip_what_cannot_succeed() {
    everywhere(async |rig, mode| {
        rig.publish("transient").await;
        rig.publish("invalid").await;
        let (script, policy) = (Script::default(), rig.quick_retries(2).in_process(2, millis(20)));
        quarantined(&rig, mode, script.guard().retry(policy), 2).await;
        assert_eq!((script.attempts("transient"), script.attempts("invalid")), (vec![1, 1, 1, 2, 2, 2], vec![1]));
        assert_waited(script.gaps("transient"), &[20, 20, 100, 20, 20].map(millis));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_message_in_the_delay_queue_of_an_earlier_deploy_still_comes_back() {
    everywhere(async |rig, mode| {
        rig.publish("flaky").await;
        let (old, new) = (Script::default(), Script::default());
        let running = rig.start(mode, old.guard().retry(RetryPolicy::new().delays([Duration::from_secs(5)])));
        old.wait_for("flaky", 1).await;
        running.stop().await;

        let running = rig.start(mode, new.guard().retry(rig.quick_retries(3)));
        new.wait_for("flaky", 2).await;
        assert_eq!(running.stop().await.handled, 1);
        assert_eq!((old.attempts("flaky"), new.attempts("flaky")), (vec![1], vec![2, 3]));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn versions_with_different_delays_share_a_queue_and_count_attempts_together() {
    let (rig, script) = (Rig::new(Kind::Quorum).await, Script::default());
    let old = rig.start(Mode::Wrap, script.guard().retry(rig.quick_retries(3).delays([millis(1000)])));
    let new = rig.start(Mode::Consume, script.guard().retry(rig.quick_retries(3)));
    rig.wait_for_consumers(2).await;
    let bodies: Vec<_> = (0..20).map(|n| format!("flaky {n}")).collect();
    for body in &bodies {
        rig.publish(body).await;
    }
    for body in &bodies {
        script.wait_for(body, 3).await;
        assert_eq!(script.attempts(body), [1, 2, 3]);
    }
    let (old, new) = (old.stop().await, new.stop().await);
    assert!(old.retried > 0 && new.retried > 0, "{old:?} {new:?}");
    assert_eq!((old.handled + new.handled, old.retried + new.retried), (20, 40));
}
