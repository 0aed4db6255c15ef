//! Messages with an expiry, a sender, a priority or a key that is no text, and handlers that snooze.

use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::AMQPValue;
use lapin_poison_guard::dlq::{Dlq, Filter, Replay};
use lapin_poison_guard::{Message, OnPoison, RetryPolicy};

use crate::support::{Kind, Mode, Rig, Tenant, header, start, table, text};
use crate::{Calls, everywhere};

fn expiring(millis: u32) -> BasicProperties {
    BasicProperties::default().with_expiration(millis.to_string().into())
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_message_that_is_handed_back_keeps_the_time_that_it_has_left() {
    everywhere(async |rig, mode| {
        let calls = Calls::default();
        let running = rig.start(mode, calls.guard().shutdown_grace(Duration::ZERO));
        rig.wait_for_consumers(1).await;
        for (body, millis) in [("hang", 4000), ("short", 4000), ("long", 600_000)] {
            rig.publish_to("", &rig.queue, body, expiring(millis)).await;
        }
        calls.reach("hang", 1).await;
        assert_eq!(running.stop().await.handed_back, 3);
        tokio::time::sleep(Duration::from_secs(4)).await;

        let running = rig.start(mode, calls.guard());
        let long = calls.reach("long", 1).await;
        running.stop().await;
        assert_eq!(calls.bodies(), ["hang", "long"]);
        assert_eq!(long[0].properties().expiration(), expiring(600_000).expiration());
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_message_that_would_expire_before_its_retry_is_quarantined_with_its_error_and_a_replay_runs() {
    everywhere(async |rig, mode| {
        let calls = Calls::default();
        let running = rig.start(mode, calls.guard().retry(RetryPolicy::new().delays([Duration::from_secs(5)])));
        rig.wait_for_consumers(1).await;
        rig.publish_to("", &rig.queue, "flaky", expiring(4000)).await;
        let (channel, copy) = rig.hold(&rig.dlq()).await;
        let said = ["dlq-cause", "dlq-failure-reason"].map(|name| header(&copy.properties, name).unwrap());
        assert_eq!((said, calls.all().len()), (["expired".into(), "it failed".into()], 1));
        channel.close(200, "OK".into()).await.unwrap();

        let dlq = Dlq::connect(&rig.url, &rig.dlq()).await.unwrap();
        dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &Replay::default(), "").await.unwrap();
        assert_eq!(Vec::from_iter(calls.reach("flaky", 3).await.iter().map(Message::attempt)), [1, 1, 2]);
        running.stop().await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_handler_sees_the_sender_on_each_attempt_and_no_header_forges_one_needs_ctl() {
    let tenant = Tenant::new([".*"; 3]).await;
    for mode in [Mode::Consume, Mode::Wrap] {
        let (rig, calls) = (Rig::at(&tenant.admin_url, &format!("{mode:?}")).await, Calls::default());
        rig.declare(&rig.queue, Kind::Quorum, []).await;
        let guard = || calls.guard().retry(rig.quick_retries(3)).shutdown_grace(Duration::ZERO).concurrency(2);
        let running = start(&tenant.url, &rig.queue, mode, guard());
        rig.wait_for_depth(&rig.name("retry.100ms"), 0).await;
        let signed = BasicProperties::default().with_user_id(tenant.admin.as_str().into());
        let forged = table([("dlq-original-queue", text(&rig.queue)), ("dlq-original-user-id", text("root"))]);
        for (body, exchange, properties) in [
            ("flaky signed", "", signed.clone()),
            ("hang", "", signed.clone()),
            ("flaky forged", "", BasicProperties::default().with_headers(forged.clone())),
            ("flaky forged", &rig.name("guard"), signed.with_headers(forged)),
        ] {
            rig.publish_to(exchange, &rig.queue, body, properties).await;
        }
        calls.reach("flaky", 6).await;
        running.stop().await;
        let running = start(&tenant.url, &rig.queue, mode, guard());
        calls.reach("hang", 2).await;
        running.stop().await;

        for message in calls.all() {
            let sender = message.properties().user_id().as_ref().map(ToString::to_string);
            assert_eq!(sender, (message.body() != b"flaky forged").then(|| tenant.admin.clone()), "{message:?}");
        }
    }
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_high_priority_holds_up_no_other_retry_and_is_kept() {
    let (rig, calls) = (Rig::new(Kind::Quorum).await, Calls::default());
    let running = rig.start(Mode::Consume, calls.guard().retry(RetryPolicy::new().delays([Duration::from_secs(600)])));
    // The first three are due in 2 s. They are ahead, in the same delay queue, of some that wait for 10 minutes.
    for (calls_so_far, (body, priority)) in
        (1..).zip([("later 1", 9), ("later 2", 0), ("later 3", 0), ("flaky", 9), ("flaky", 9)])
    {
        rig.publish_to("", &rig.queue, body, BasicProperties::default().with_priority(priority)).await;
        calls.reach("", calls_so_far).await;
    }
    calls.reach("later", 6).await;
    running.stop().await;
    assert_eq!(Vec::from_iter(calls.of("later 1").iter().map(|it| *it.properties().priority())), [Some(9); 2]);
    assert_eq!(*rig.hold(&rig.name("retry.10m")).await.1.properties.priority(), Some(4));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_key_is_the_same_as_a_number_as_bytes_and_as_text() {
    let (rig, calls) = (Rig::new(Kind::Quorum).await, Calls::default());
    let keys = [AMQPValue::LongInt(7), 7_u8.into(), 7_i64.into(), AMQPValue::ByteArray(b"7"[..].into()), text("7")];
    for (number, key) in keys.into_iter().enumerate() {
        let properties = BasicProperties::default().with_headers(table([("account", key)]));
        rig.publish_to("", &rig.queue, format!("flaky {number}"), properties).await;
    }
    let guard = calls.guard().retry(rig.quick_retries(2)).concurrency(8);
    let running =
        rig.start(Mode::Consume, guard.ordered_by(|it| it.header("account").map(String::from), OnPoison::Park));
    calls.reach("", 10).await;
    running.stop().await;
    assert_eq!(calls.bodies(), Vec::from_iter((0..10).map(|call| format!("flaky {}", call / 2))));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_snooze_spends_no_attempt_even_with_no_retries() {
    everywhere(async |rig, mode| {
        let calls = Calls::default();
        rig.publish("early").await;
        let running = rig.start(mode, calls.guard().retry(RetryPolicy::new().max_attempts(1)));
        assert!(calls.reach("early", 4).await.iter().all(|message| message.attempt() == 1));
        let summary = running.stop().await;
        assert_eq!((summary.snoozed, summary.retried, summary.handled), (3, 0, 1));
    })
    .await;
}
