//! The forms that handlers, errors and settings can take.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use lapin_poison_guard::testing::FakeBroker;
use lapin_poison_guard::{Class, Message, OnPoison, PoisonGuard, Quarantine, RetryPolicy, Summary, json};

use crate::{AppError, last_attempt, refused, run, with_messages};

#[derive(serde::Deserialize)]
struct Order {
    id: u32,
}

async fn handle(order: Order, message: Message) -> anyhow::Result<()> {
    anyhow::ensure!(message.attempt() >= order.id);
    Ok(())
}

fn my_classifier(_: &(dyn Error + 'static)) -> Class {
    Class::Transient
}

async fn around_a_consumer(
    connection: lapin::Connection,
    channel: lapin::Channel,
    consumer: lapin::Consumer,
) -> anyhow::Result<()> {
    PoisonGuard::new(json(handle)).wrap(&connection, &channel, consumer).await?;
    Ok(())
}

async fn with_each_setting(uri: &str) -> Result<Summary, lapin_poison_guard::Error> {
    let summary = PoisonGuard::new(json(handle))
        .classifier(my_classifier)
        .retry(RetryPolicy::new().max_attempts(3).delays([Duration::from_millis(100)]))
        .quarantine(Quarantine::new().consumer_version(env!("CARGO_PKG_VERSION")))
        .concurrency(8)
        .prefetch(64)
        .timeout(Duration::from_secs(30))
        .ordered_by(
            |message: &Message| -> Option<String> { message.header("customer").map(Into::into) },
            OnPoison::Park,
        )
        .shutdown_on(async { std::future::pending().await })
        .consume(uri, "orders")
        .await?;
    Ok(summary)
}

#[tokio::test]
async fn the_futures_of_wrap_and_consume_can_be_spawned() {
    let _compiles = |connection, channel, consumer| tokio::spawn(around_a_consumer(connection, channel, consumer));
    let error = tokio::spawn(with_each_setting("not a URI")).await.unwrap().unwrap_err();
    assert!(error.to_string().contains("amqp[s]://user:password@host:port/vhost"), "{error}");
}

#[tokio::test]
async fn each_kind_of_error_needs_no_annotation_and_shows_its_root_to_the_classifier() {
    async fn plain(_: Message) -> std::io::Result<()> {
        Err(refused())
    }
    async fn own(_: Message) -> Result<(), AppError> {
        Err(AppError::Database(refused()))
    }
    async fn with_anyhow(_: Message) -> anyhow::Result<()> {
        Err(refused())?
    }
    async fn with_eyre(_: Message) -> eyre::Result<()> {
        Err(refused())?
    }
    async fn boxed(_: serde_json::Value, _: Message) -> Result<(), Box<dyn Error + Send + Sync>> {
        Err(refused())?
    }
    for last in [
        last_attempt(PoisonGuard::new(plain)).await,
        last_attempt(PoisonGuard::new(own)).await,
        last_attempt(PoisonGuard::new(with_anyhow)).await,
        last_attempt(PoisonGuard::new(with_eyre)).await,
        last_attempt(PoisonGuard::new(json(boxed))).await,
    ] {
        assert_eq!((last.failure.class, last.message.attempt()), (Class::Transient, 5), "{last:?}");
    }
}

#[tokio::test]
async fn a_closure_shares_state_with_no_second_clone() {
    let total = Arc::new(AtomicUsize::new(0));
    let pool = total.clone();
    let guard = PoisonGuard::new(json(move |order: Order, _| async move {
        pool.fetch_add(order.id as usize, SeqCst);
        anyhow::Ok(())
    }));
    run(guard, &[r#"{"id":2}"#, r#"{"id":40}"#]).await;
    assert_eq!(total.load(SeqCst), 42);
}

#[tokio::test(start_paused = true)]
async fn one_message_runs_at_a_time_and_in_order_unless_the_concurrency_allows_more() {
    let bodies: Vec<_> = (0..50).map(|n| n.to_string()).collect();
    let bodies: Vec<_> = bodies.iter().map(String::as_str).collect();
    for concurrency in [None, Some(8)] {
        let counts = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
        let shared = counts.clone();
        let guard = PoisonGuard::new(async move |_: Message| {
            let [running, most] = &*shared;
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            tokio::time::sleep(Duration::from_millis(10)).await;
            running.fetch_sub(1, SeqCst);
            anyhow::Ok(())
        });
        let report = run(concurrency.into_iter().fold(guard, PoisonGuard::concurrency), &bodies).await;
        assert_eq!((counts[1].load(SeqCst), report.handled.len()), (concurrency.unwrap_or(1), 50));
        let in_order = report.handled.iter().map(Message::body).eq(bodies.iter().map(|body| body.as_bytes()));
        assert!(in_order || concurrency.is_some());
    }
}

#[tokio::test]
async fn a_setting_that_cannot_work_is_refused_by_name_before_any_message_is_touched() {
    let (guard, policy) = (|| PoisonGuard::new(json(handle)), RetryPolicy::new);
    for (guard, name) in [
        (guard().concurrency(0), "`concurrency`"),
        (guard().prefetch(0), "`prefetch`"),
        (guard().timeout(Duration::ZERO), "`timeout`"),
        (guard().breaker(0), "`breaker`"),
        (guard().retry(policy().max_attempts(0)), "`max_attempts`"),
        (guard().retry(policy().delays([])), "`delays`"),
        (guard().retry(policy().delays([Duration::MAX])), "30 days"),
        (guard().retry(policy().delays((1..=33).map(Duration::from_secs))), "32 different delays"),
        (guard().retry(policy().jitter(f64::NAN)), "`jitter`"),
        (guard().quarantine(Quarantine::new().routing_key("failed")), "`Quarantine::exchange`"),
        (guard().quarantine(Quarantine::new().exchange("x".repeat(256))), "255 bytes"),
        (guard().quarantine(Quarantine::drop_and_count().exchange("dlx")), "`drop_and_count`"),
        (guard().name_prefix("amq"), "`name_prefix`"),
    ] {
        let broker = with_messages(&["{}"]);
        let error = broker.run_until_idle(guard, "orders").await.unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
        assert_eq!(broker.messages("orders").len(), 1);
    }
}

#[tokio::test]
async fn the_idempotency_key_is_the_header_or_else_the_message_id_on_every_attempt() {
    let text = |text: &str| AMQPValue::LongString(text.into());
    for (name, value, id, key) in [
        ("x-idempotency-key", text("key"), "id", Some("key")),
        ("request", text("key"), "id", Some("key")),
        ("request", (-12).into(), "id", Some("-12")),
        ("request", AMQPValue::ByteArray(vec![0xff, 0x01].into()), "id", Some("ff01")),
        ("request", text(""), "id", Some("id")),
        ("request", AMQPValue::Void, "id", Some("id")),
        ("request", text(""), "", None),
    ] {
        let (broker, mut headers) = (FakeBroker::new(), FieldTable::default());
        headers.insert(name.into(), value);
        let properties = BasicProperties::default().with_message_id(id.into()).with_headers(headers);
        broker.publish_with("orders", "orders", properties, r#"{"id":2}"#);
        let guard = PoisonGuard::new(json(handle));
        let guard = if name == "request" { guard.idempotency_header(name) } else { guard };
        let report = broker.run_until_idle(guard, "orders").await.unwrap();
        assert_eq!((report.retried[0].message.idempotency_key(), report.handled[0].idempotency_key()), (key, key));
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_for_no_guards_is_refused_by_name() {
    let endpoint = lapin_poison_guard::Endpoint::from(&with_messages(&["{}"])).guards_per_connection(0);
    let guard = PoisonGuard::new(json(handle)).shutdown_on(tokio::time::sleep(std::time::Duration::from_secs(1)));
    let error = guard.consume(&endpoint, "orders").await.unwrap_err();
    assert!(error.to_string().contains("`guards_per_connection`"), "{error}");
}
