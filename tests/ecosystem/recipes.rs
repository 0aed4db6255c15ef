//! The recipes of the manual that need only light crates. The others are in docs/recipes.

use std::time::Duration;

use lapin_poison_guard::testing::FakeBroker;
use lapin_poison_guard::{Cause, Class, Message, PoisonGuard, ResultExt, RetryPolicy, Rules, decode, json};
use tower::{BoxError, ServiceBuilder, ServiceExt};

#[derive(Debug, PartialEq, serde::Deserialize, serde::Serialize)]
struct Order {
    quantity: u32,
}

#[tokio::test(start_paused = true)]
async fn a_tower_service_is_a_handler_and_errors_keep_their_class_through_its_layers() {
    async fn ship(order: Order) -> Result<(), BoxError> {
        match order.quantity {
            0 => Ok(Err(anyhow::anyhow!("nothing to ship")).non_retryable()?),
            1 => Ok(()),
            _ => std::future::pending().await,
        }
    }
    let service = ServiceBuilder::new().concurrency_limit(1).timeout(Duration::from_secs(5)).service_fn(ship);
    let guard = PoisonGuard::new(json(move |order: Order, _| service.oneshot(order)))
        .classifier(Rules::new().on::<tower::timeout::error::Elapsed>(Class::Transient))
        .retry(RetryPolicy::new().max_attempts(2))
        .concurrency(3);
    let broker = FakeBroker::new();
    (0..3).for_each(|quantity| broker.publish("orders", format!(r#"{{"quantity": {quantity}}}"#)));

    let report = broker.run_until_idle(guard, "orders").await.unwrap();

    assert_eq!(report.handled.iter().map(Message::body).collect::<Vec<_>>(), [br#"{"quantity": 1}"#]);
    let ends: Vec<_> = report.quarantined.iter().map(|end| (end.failure.class, end.message.attempt())).collect();
    assert_eq!(ends, [(Class::NonRetryable, 1), (Class::Transient, 2)]);
}

#[tokio::test(start_paused = true)]
async fn messagepack_that_does_not_decode_is_quarantined_on_its_first_attempt_with_its_bytes() {
    async fn handle(order: Order, _: Message) -> anyhow::Result<()> {
        assert_eq!(order, Order { quantity: 300 });
        Ok(())
    }
    let good = rmp_serde::to_vec_named(&Order { quantity: 300 }).unwrap();
    // The cut one fails with an `io::Error` inside, which must not pass for an outage.
    let bad = [good[..good.len() - 1].to_vec(), rmp_serde::to_vec("text").unwrap(), Vec::new()];
    let broker = FakeBroker::new();
    bad.iter().chain([&good]).for_each(|body| broker.publish("orders", body.clone()));

    let guard = PoisonGuard::new(decode(|body| rmp_serde::from_slice(body), handle));
    let report = broker.run_until_idle(guard, "orders").await.unwrap();

    assert_eq!((report.handled.len(), report.retried.len(), report.quarantined.len()), (1, 0, 3));
    for end in report.quarantined {
        assert_eq!((end.cause, end.failure.name.as_str()), (Some(Cause::NonRetryable), "Decode::Codec"));
    }
    assert_eq!(broker.messages("orders.dlq").iter().map(Message::body).collect::<Vec<_>>(), bad);
}
