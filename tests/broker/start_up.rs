//! A guard that cannot work says so at once, and names the object and the fix.

use std::time::Duration;

use futures_util::future::join_all;
use lapin::options::{BasicConsumeOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::uri::AMQPUri;
use lapin::{ExchangeKind, types::FieldTable};
use lapin_poison_guard::{Error, Quarantine, RetryPolicy};

use crate::log;
use crate::script::{Script, quarantined};
use crate::support::{
    Kind, Mode, Rig, Running, Tenant, connect, ctl, everywhere, start, table, text, unique, url, wait_until,
};

#[track_caller]
pub fn assert_says(error: &Error, phrases: &[&str]) {
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}\n{error:?}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_wrong_password_or_vhost_is_named_and_the_password_is_not_shown() {
    let AMQPUri { authority: to, .. } = url().parse().unwrap();
    let (user, address) = (&to.userinfo.username, format!("{}:{}", to.host, to.port));
    let refusal = async |url: String| start(&url, "orders", Mode::Consume, Script::default().guard()).ended().await;

    let error = refusal(format!("amqp://{user}:hunter2@{address}/%2f")).await.unwrap_err();
    assert_says(&error, &[&address, user, "check the user name and password"]);
    assert!(!format!("{error} {error:?}").contains("hunter2"));

    let error = refusal(format!("amqp://{user}:{}@{address}/nowhere", to.userinfo.password)).await.unwrap_err();
    assert_says(&error, &["vhost \"nowhere\"", "check that the vhost exists"]);
    assert!(format!("{error:?}").starts_with(&format!("{error} (")), "`main` would print {error:?}");

    let error = refusal(format!("amqp://{user}:{}@{address}/", to.userinfo.password)).await.unwrap_err();
    assert_says(&error, &["a final `/`", "`/%2f`"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_plain_uri_for_a_tls_port_is_told_to_use_amqps_needs_tls() {
    let url = std::env::var("AMQPS_URL").unwrap().replace("amqps:", "amqp:");
    let error = start(&url, "orders", Mode::Consume, Script::default().guard()).ended().await.unwrap_err();
    assert_says(&error, &["not AMQP", "`amqps://`"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_name_that_something_else_has_is_reported_with_the_setting_to_change() {
    everywhere(async |rig, mode| {
        let refusal = async || rig.start(mode, Script::default().guard()).ended().await.unwrap_err();
        for (suffix, fix) in [("dlx", "`Quarantine::exchange`"), ("guard", "`name_prefix`")] {
            let name = rig.name(suffix);
            rig.bind(&rig.queue, (&name, ExchangeKind::Topic), "#").await;
            assert_says(&refusal().await, &[&format!("exchange {name:?}"), "other settings", fix]);
            rig.channel.exchange_delete(name.into(), Default::default()).await.unwrap();
        }
        for (suffix, fix) in [("dlq", "`Quarantine::exchange`"), ("retry.1s", "`name_prefix`")] {
            let name = rig.name(suffix);
            rig.channel.queue_delete(name.as_str().into(), Default::default()).await.unwrap();
            rig.declare(&name, Kind::Classic, []).await;
            assert_says(&refusal().await, &[&format!("queue {name:?}"), "other settings", fix]);
            rig.channel.queue_delete(name.into(), Default::default()).await.unwrap();
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_missing_dlx_and_zero_attempts_are_refused() {
    everywhere(async |rig, mode| {
        let (guard, dlx) = (|| Script::default().guard(), rig.name("nowhere"));
        let error = rig.start(mode, guard().quarantine(Quarantine::new().exchange(&dlx))).ended().await.unwrap_err();
        assert_says(&error, &[&format!("exchange {dlx:?}"), "does not exist", "`Quarantine::exchange`"]);

        let error = rig.start(mode, guard().retry(RetryPolicy::new().max_attempts(0))).ended().await.unwrap_err();
        assert_says(&error, &["`max_attempts` is 0", "use 1"]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_queue_name_that_cannot_take_the_suffixes_is_refused_and_works_with_a_prefix() {
    for mode in [Mode::Wrap, Mode::Consume] {
        let (long, short) = (Rig::at(&url(), &unique(&"q".repeat(240))).await, Rig::at(&url(), &unique("short")).await);
        long.declare(&long.queue, Kind::Classic, []).await;
        let error = long.start(mode, Script::default().guard()).ended().await.unwrap_err();
        assert_says(&error, &[&long.queue, "255 bytes", "`name_prefix`"]);

        long.publish("transient").await;
        let guard = Script::default().guard().retry(short.quick_retries(2)).name_prefix(&short.queue);
        let running = long.start(mode, guard);
        short.wait_for_depth(&short.dlq(), 1).await;
        running.stop().await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_consumer_that_needs_no_acks_is_reported_on_its_first_message() {
    for kind in [Kind::Quorum, Kind::Classic] {
        let rig = Rig::new(kind).await;
        rig.publish("good").await;
        let connection = connect(&url()).await;
        let channel = connection.create_channel().await.unwrap();
        let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consumer = channel.basic_consume(rig.queue.as_str().into(), "".into(), no_ack, FieldTable::default());
        let consumer = consumer.await.unwrap();
        let guard = Script::default().guard().retry(rig.quick_retries(2));
        let running = Running::spawn(guard, async move |guard| guard.wrap(&connection, &channel, consumer).await);
        assert_says(&running.ended().await.unwrap_err(), &[&rig.queue, "`no_ack: false`"]);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_name_that_leaves_no_room_for_the_audit_stream_is_refused() {
    let rig = Rig::at(&url(), &unique(&"q".repeat(233))).await;
    assert_eq!(rig.queue.len(), 246);
    let guard = Script::default().guard().retry(RetryPolicy::new().delays([Duration::from_secs(1)]));
    assert_says(&rig.start(Mode::Consume, guard).ended().await.unwrap_err(), &[".dlq.audit", "`name_prefix`"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_stream_is_refused_as_a_work_queue() {
    let rig = Rig::at(&url(), &unique("stream")).await;
    let stream = table([("x-queue-type", text("stream"))]);
    rig.channel.queue_declare(rig.queue.as_str().into(), QueueDeclareOptions::durable(), stream).await.unwrap();
    for mode in [Mode::Wrap, Mode::Consume] {
        let error = rig.start(mode, Script::default().guard().retry(rig.quick_retries(2))).ended().await.unwrap_err();
        assert_says(&error, &[&rig.queue, "it is a stream"]);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_internal_dlx_is_refused_and_checking_a_sound_one_sends_it_nothing() {
    everywhere(async |rig, mode| {
        let (internal, sound) = (rig.name("internal"), rig.name("sound"));
        let options = ExchangeDeclareOptions { durable: true, internal: true, ..Default::default() };
        let declare = rig.channel.exchange_declare(internal.as_str().into(), ExchangeKind::Fanout, options, table([]));
        declare.await.unwrap();
        let guard =
            |dlx| Script::default().guard().retry(rig.quick_retries(2)).quarantine(Quarantine::new().exchange(dlx));
        assert_says(&rig.start(mode, guard(&internal)).ended().await.unwrap_err(), &[&internal, "it is internal"]);

        rig.declare(&rig.dlq(), Kind::Quorum, []).await;
        rig.bind(&rig.dlq(), (&sound, ExchangeKind::Fanout), "").await;
        rig.publish("invalid").await;
        assert_eq!(quarantined(&rig, mode, guard(&sound), 1).await[0].data, b"invalid");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_vhost_at_its_queue_limit_is_named_as_the_cause_needs_ctl() {
    let tenant = Tenant::new([".*"; 3]).await;
    ctl(&["set_vhost_limits", "-p", &tenant.name, r#"{"max-queues": 1}"#]).await;
    let error = start(&tenant.url, "orders", Mode::Consume, Script::default().guard()).ended().await.unwrap_err();
    assert_says(&error, &["queue limit", "`max-queues`"]);
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn with_no_declaring_a_missing_write_permission_is_found_at_start_up_needs_ctl() {
    for (permitted, refused) in [("guard", "orders.dlx"), ("dlx", "orders.guard")] {
        let tenant = Tenant::new(["^$", &format!(r"^orders\.{permitted}$"), "^orders"]).await;
        let rig = Rig::at(&tenant.admin_url, "orders").await;
        let guard = || Script::default().guard().retry(rig.quick_retries(2));
        let provisioning = rig.start(Mode::Consume, guard());
        rig.wait_for_consumers(1).await;
        provisioning.stop().await;
        // With a backlog, `wrap` checks in another way.
        for backlog in [0, 70] {
            join_all((0..backlog).map(|_| rig.publish("hang"))).await;
            for mode in [Mode::Wrap, Mode::Consume] {
                let error = start(&tenant.url, "orders", mode, guard().declare(false)).ended().await.unwrap_err();
                assert_says(&error, &[refused, "write permission"]);
            }
        }
        drop(rig);
        tenant.remove().await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn lapins_errors_at_a_first_start_are_announced_and_a_second_start_has_none() {
    log::record();
    let rig = Rig::at(&url(), &unique("quiet")).await;
    let (script, mut errors) = (Script::default(), Vec::new());
    for _ in 0..2 {
        let running = rig.start(Mode::Consume, script.guard());
        // Asking whether the queue exists yet would log an error of its own.
        let publish = async || {
            rig.channel
                .basic_publish("".into(), rig.queue.as_str().into(), Default::default(), b"good", Default::default())
                .await
        };
        let before = script.calls("good").len();
        wait_until("it consumes", async || publish().await.is_ok() && script.calls("good").len() > before).await;
        running.stop().await;
        errors.push(log::lines(&[&rig.queue, "ERROR"]).len());
    }
    let lines = log::lines(&[&rig.queue]);
    assert!(lines[0].contains("INFO") && lines[0].contains("error from lapin is expected"), "{lines:#?}");
    assert!(errors[0] == errors[1] && log::lines(&[&rig.queue, "WARN"]).is_empty(), "{lines:#?}");
}
