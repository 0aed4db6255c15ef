//! Operators' policies and limits that take messages, or queues, from a running guard.

use std::time::Duration;

use lapin_poison_guard::dlq::{Dlq, Filter, Replay};
use lapin_poison_guard::{OnPoison, RetryPolicy};

use crate::support::{Kind, Mode, Rig, ctl, wait_until};
use crate::{Calls, log};

async fn set_policy(rig: &Rig, suffixes: &str, definition: &str) {
    ctl(&["set_policy", "--apply-to", "queues", &rig.queue, &format!(r"^{}\.({suffixes})$", rig.queue), definition])
        .await;
}

async fn logs_error(words: &[&str]) {
    let found = async || log::lines(words).iter().any(|line| line.contains("ERROR"));
    crate::wait_until(&format!("the log has {words:?}"), found).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn parked_messages_that_expire_reach_the_dlq_and_their_key_waits_for_them_needs_ctl() {
    log::record();
    let (rig, calls) = (Rig::new(Kind::Quorum).await, Calls::default());
    set_policy(&rig, "parked", r#"{"message-ttl":1000}"#).await;
    let bodies: Vec<_> = (1..=10).map(|number| format!("good {number}")).collect();
    for body in ["bad"].into_iter().chain(bodies[..9].iter().map(String::as_str)) {
        rig.publish(body).await;
    }
    let running = rig.start(Mode::Consume, calls.guard().ordered_by(|_| Some("key".into()), OnPoison::Park));
    logs_error(&["count=9", &rig.name("parked"), "poison-guard topology"]).await;
    ctl(&["clear_policy", &rig.queue]).await;
    rig.publish(&bodies[9]).await;

    let dlq = Dlq::connect(&rig.url, &rig.dlq()).await.unwrap();
    let with_body = |text: &str| Filter::default().body(text);
    assert_eq!(dlq.discard(dlq.plan(with_body("bad")).await.unwrap(), "").await.unwrap().changed, 1);
    wait_until("the note is taken", async || rig.depth(&rig.queue).await == 0).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(calls.bodies(), ["bad"]);
    assert_eq!(
        dlq.replay(dlq.plan(with_body("good")).await.unwrap(), &Replay::default(), "").await.unwrap().changed,
        9
    );
    calls.reach("good", 10).await;
    running.stop().await;
    assert_eq!(calls.bodies()[1..], bodies);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn suspects_that_expire_reach_the_dlq_with_an_error_in_the_log_needs_ctl() {
    log::record();
    let (rig, calls) = (Rig::new(Kind::Quorum).await, Calls::default());
    set_policy(&rig, "suspects", r#"{"message-ttl":3000}"#).await;
    for body in ["hang", "good"] {
        rig.publish(body).await;
    }
    for _ in 0..2 {
        rig.wait_for_depth(&rig.queue, 2).await;
        let (channel, _first) = rig.hold(&rig.queue).await;
        channel.basic_get(rig.queue.as_str().into(), Default::default()).await.unwrap().unwrap();
        channel.close(200, "OK".into()).await.unwrap();
    }
    let running = rig.start(Mode::Consume, calls.guard().shutdown_grace(Duration::ZERO));
    logs_error(&[&rig.name("suspects"), "poison-guard topology"]).await;
    assert!(rig.drain(&rig.dlq()).await.iter().any(|copy| copy.data == b"good"));
    running.stop().await;
    ctl(&["clear_policy", &rig.queue]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_queue_that_an_expires_policy_deletes_is_an_error_that_names_the_cure_needs_ctl() {
    log::record();
    let (rig, calls) = (Rig::new(Kind::Quorum).await, Calls::default());
    let guard = calls.guard().retry(RetryPolicy::new().delays([Duration::from_secs(600)]));
    let (control, running) = (guard.control(), rig.start(Mode::Consume, guard));
    rig.publish("flaky").await;
    rig.wait_for_depth(&rig.name("retry.10m"), 1).await;
    set_policy(&rig, r"dlq|retry\..*", r#"{"expires":1000}"#).await;
    for queue in [rig.dlq(), rig.name("retry.10m")] {
        logs_error(&[&queue, "was missing", &format!("{}-guard", rig.queue)]).await;
    }
    let shown = async || control.status().last_error.is_some_and(|error| error.contains("was missing"));
    wait_until("the status shows it", shown).await;
    ctl(&["clear_policy", &rig.queue]).await;
    running.stop().await;
}
