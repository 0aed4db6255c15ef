//! The connections that `consume` opens, and the channel that `wrap` borrows.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use lapin::ConnectionProperties;
use lapin::options::QueueDeclareOptions;
use lapin::tcp::OwnedTLSConfig;
use lapin_poison_guard::Endpoint;

use crate::script::{Script, dlq};
use crate::support::{Kind, Mode, Rig, Running, connect, env, listed, start, table, text, unique, url, wait_until};

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_endpoint_sets_the_authority_and_the_name_of_both_connections_needs_tls_needs_ctl() {
    let (rig, script) = (Rig::new(Kind::Quorum).await, Script::default());
    let tls = OwnedTLSConfig { cert_chain: Some(std::fs::read_to_string(env("AMQPS_CA")).unwrap()), identity: None };
    let properties = ConnectionProperties::default().with_connection_name(rig.queue.as_str().into());
    let (endpoint, queue) = (Endpoint::new(env("AMQPS_URL")).tls(tls).properties(properties), rig.queue.clone());
    let guard = script.guard().retry(rig.quick_retries(3));
    let running = Running::spawn(guard, async move |guard| guard.consume(endpoint, &queue).await);
    rig.publish("flaky").await;
    script.wait_for("flaky", 3).await;

    let ours = listed(&["list_connections", "ssl", "client_properties"], &rig.queue, 2).await;
    assert!(ours.iter().all(|line| line.starts_with("true")), "{ours:?}");
    assert_eq!(running.stop().await.handled, 1);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_broker_with_an_unknown_certificate_is_refused_needs_tls() {
    let error = Script::default().guard().consume(env("AMQPS_URL"), "orders").await.unwrap_err();
    crate::start_up::assert_says(&error, &["TLS settings"]);
    assert!(format!("{:#}", anyhow::Error::from(error)).contains("certificate"));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_deliveries_of_another_consumer_of_the_channel_are_never_acked() {
    for kind in [Kind::Quorum, Kind::Classic] {
        let (rig, script) = (Rig::new(kind).await, Script::default());
        let other = rig.name("other");
        rig.declare(&other, kind, []).await;
        let connection = Arc::new(connect(&url()).await);
        let channel = connection.create_channel().await.unwrap();
        channel.basic_qos(64, Default::default()).await.unwrap();
        let consume = async |queue: &str| {
            channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await.unwrap()
        };
        let (consumer, mut stranger) = (consume(&rig.queue).await, consume(&other).await);
        // The stranger's tags lie between the guard's.
        for _ in 0..5 {
            for body in ["good", "good", "invalid", "good"] {
                rig.publish(body).await;
            }
            rig.publish_to("", &other, "not for the guard", Default::default()).await;
        }
        let (lent, shared) = (connection.clone(), channel.clone());
        let guard = script.guard().retry(rig.quick_retries(2)).concurrency(4);
        let running = Running::spawn(guard, async move |guard| guard.wrap(&lent, &shared, consumer).await);
        script.wait_for("good", 15).await;
        rig.wait_for_depth(&rig.dlq(), 5).await;
        running.stop().await;

        rig.publish_to("", &other, "the channel is still in use", Default::default()).await;
        assert_eq!(stranger.by_ref().take(6).map(Result::unwrap).count().await, 6);
        channel.close(200, "OK".into()).await.unwrap();
        wait_until("the stranger's deliveries are requeued", async || rig.depth(&other).await == 6).await;
        assert_eq!(rig.depth(&rig.queue).await, 0);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_exclusive_queue_is_refused_by_consume_and_can_be_wrapped_even_with_no_prefetch() {
    let (rig, script) = (Rig::at(&url(), &unique("prefix")).await, Script::default());
    let guard = || script.guard().retry(rig.quick_retries(3)).name_prefix(&rig.queue);
    let channel = rig.connection.create_channel().await.unwrap();
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let queue = channel.queue_declare("".into(), exclusive, Default::default()).await.unwrap().name().clone();

    let error = guard().consume(&rig.url, queue.as_str()).await.unwrap_err();
    crate::start_up::assert_says(&error, &[queue.as_str(), "exclusive", "`wrap`"]);

    rig.publish_to("", queue.as_str(), "flaky", Default::default()).await;
    let consumer = channel.basic_consume(queue, "".into(), Default::default(), Default::default()).await.unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let wrapped = guard().shutdown_on(async { _ = stopped.await }).wrap(&rig.connection, &channel, consumer);
    let summary = tokio::join!(wrapped, script.wait_for("flaky", 3).map(|()| stop.send(()))).0.unwrap();
    assert_eq!((summary.handled, summary.retried), (1, 2));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn copies_fit_the_smallest_frame_that_the_broker_allows() {
    for mode in [Mode::Wrap, Mode::Consume] {
        let (rig, script) = (Rig::new(Kind::Quorum).await, Script::default());
        let wordy = format!("unknown {}", "語".repeat(9000));
        let sent = lapin::BasicProperties::default().with_headers(table([("large", text(&"x".repeat(8000)))]));
        rig.publish_to("", &rig.queue, &wordy, sent).await;
        let guard = script.guard().retry(rig.quick_retries(3));
        let running = start(&format!("{}?frame_max=8192", rig.url), &rig.queue, mode, guard);
        let (_channel, copy) = rig.hold(&rig.dlq()).await;
        assert_eq!((running.stop().await.reconnects, script.attempts(&wordy)), (0, vec![1, 2, 3]));
        let [cut, reason] = dlq(&copy, ["truncated", "failure-reason"]);
        assert!(cut.contains("large") && reason.chars().count() == 500, "{cut} {reason}");
    }
}
